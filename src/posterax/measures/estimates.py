"""Monte Carlo estimates of measures and of conditional expectations, computed with `solve`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from posterax.inference.solve import solve
from posterax.measures.algebra import (
    BaseMeasure,
    Map,
    Measure,
    image,
    intersection,
    reciprocal_image,
    validate_measure,
)
from posterax.measures.kinds import Discrete, EmptyIntersectionError, Relative, Weighted
from posterax.model.problem import Problem
from posterax.noise.custom import Custom
from posterax.priors.base import Prior
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior
from posterax.results.status import InferenceError, Status
from posterax.utils import validation
from posterax.utils.pytree import PyTree, as_pytree_function, ravel_tree

_PARTITION_ERROR = "given must assign every x to exactly one class, but it does not"
_UNIT_FACTOR = Relative(lambda x: jnp.zeros(()))
# With this noise model, the output of the forward model is the log-likelihood.
_PASS_THROUGH_NOISE = Custom(lambda y, log_factor: log_factor)


class ConditionalExpectation(NamedTuple):
    """The result of `conditional_expectation`, with one row for each class.

    Attributes:
        probability: the probability of the class.
        mean: the conditional mean of f. NaN for a class of probability zero.
        mcse: the Monte Carlo standard error of `mean`. NaN for a class of probability zero.
    """

    probability: Array
    mean: PyTree
    mcse: PyTree


class _ClassEstimate(NamedTuple):
    """The unnormalized log-mass of one class, and the conditional mean of f with its error."""

    log_mass: Array
    mean: PyTree
    mcse: PyTree


def estimate(measure: Prior | Weighted, *, key: Array, **options: Any) -> Posterior:
    """Estimate the moments of a prior, or of its intersection with other measures.

    Args:
        measure: a prior, or the result of intersecting one with other measures.
        key: a JAX random key.
        **options: passed to `solve`.

    Returns:
        A `Posterior` whose `log_evidence` is the log of the intersection's mass: for a set, the
        log of its prior probability.

    Raises:
        EmptyIntersectionError: if every prior draw has zero weight.

    Examples:
        >>> import posterax as pax
        >>> truncated = pax.measures.conditional(pax.priors.Normal(), lambda x: x > 1)
        >>> post = estimate(truncated, key=jax.random.key(0))
        >>> f"{post.mean:.1f} {post.log_evidence:.0f}"
        '1.5 -2'
    """
    if not isinstance(validate_measure("measure", measure), Prior | Weighted):
        raise TypeError(
            f"a {type(measure).__name__} cannot be sampled: intersect it with a prior. For an "
            "ensemble, use its .mean"
        )
    weighted = intersection(measure, _UNIT_FACTOR) if isinstance(measure, Prior) else measure
    if "f" in options:
        weighted = image(weighted, options.pop("f"))
    log_factor = Partial(Relative.log_factor, weighted.factor)
    problem = Problem(weighted.prior, log_factor, _PASS_THROUGH_NOISE)
    try:
        return solve(problem, 0.0, key=key, f=weighted.report, **options)
    except InferenceError as error:
        if error.status != Status.NO_LIVE_WEIGHT:
            raise
        raise EmptyIntersectionError(
            f"the intersection is empty, or its mass is too small to sample: none of "
            f"{error.posterior.num_draws:,} prior draws has nonzero weight under the other measures"
        ) from error


def inverse_problem(
    prior: Measure,
    forward: Map,
    observed: Measure,
    *,
    base: BaseMeasure | None = None,
    key: Array | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Compute the posteriors of the model x and of the observed quantity forward(x).

        model posterior    = intersection(prior, reciprocal_image(observed, forward))
        observed posterior = image(model posterior, forward)
                           = intersection(image(prior, forward), observed)

    Args:
        prior: the distribution of x before the measurement.
        forward: a JAX function from x to the observed quantity.
        observed: the distribution that the measurement assigns to forward(x).
        base: the base measure of the observed quantity. See `intersection`.
        key: a JAX random key. Required unless `prior` is an ensemble.
        **options: passed to `estimate`.

    Returns:
        The two posteriors: ensembles if `prior` is one, otherwise the two parts of one `estimate`.

    Examples:
        >>> from posterax.measures import Set
        >>> model, squares = inverse_problem(Discrete([-1, 1, 3]), jnp.square, Set(lambda y: y < 4))
        >>> model.values.tolist(), squares.values.tolist()
        ([-1, 1], [1])
    """
    forward = as_pytree_function("forward", forward)
    model = intersection(prior, reciprocal_image(observed, forward, base=base))
    if isinstance(model, Ensemble):
        return model, image(model, forward)
    joint = estimate(
        image(model, Partial(_pair_with_image, forward)), key=validation.as_key(key), **options
    )
    return joint.part(0), joint.part(1)


def conditional_expectation(
    measure: Measure,
    f: Map,
    given: Map | Sequence[Callable[[PyTree], Array]],
    *,
    values: Any = None,
    key: Array | None = None,
    **options: Any,
) -> ConditionalExpectation:
    """Compute E[f(x) | class] for each value of a discrete variable or event of a partition.

    Args:
        measure: an ensemble or a discrete measure, or with `key` any measure that `estimate` takes.
        f: a JAX function of x.
        given: a JAX function of x that returns one of `values`, or a list of predicates of which
            exactly one is true at each x.
        values: the possible values of `given`, if it is a function.
        key: a JAX random key. Required unless `measure` is an ensemble.
        **options: passed to `estimate`.

    Returns:
        A `ConditionalExpectation` with one row for each class.

    Examples:
        >>> die = Discrete([1, 2, 3, 4, 5, 6])
        >>> by_parity = conditional_expectation(die, lambda x: x, lambda x: x % 2, values=[0, 1])
        >>> [round(float(mean), 3) for mean in by_parity.mean]
        [4.0, 3.0]
    """
    if callable(given) == (values is None):
        raise TypeError("given must be a function with values=, or a list of events without it")
    if callable(given):
        labels, class_count = validation.as_finite("values", values), len(values)
        membership_fn = Partial(_match_labels, as_pytree_function("given", given), labels)
    else:
        class_count = len(given)
        events = [as_pytree_function("an event", event) for event in given]
        membership_fn = Partial(_evaluate_events, events)
    rows: list[_ClassEstimate | None] = []
    for class_index in range(class_count):
        try:
            rows.append(_estimate_class(measure, membership_fn, class_index, f, key, options))
        except EmptyIntersectionError:
            rows.append(None)
    if not any(rows):
        raise ValueError(_PARTITION_ERROR)
    nan_row = jax.tree.map(lambda leaf: leaf * jnp.nan, next(row for row in rows if row))
    filled_rows = (row or nan_row._replace(log_mass=jnp.array(-jnp.inf, float)) for row in rows)
    log_mass, mean, mcse = jax.tree.map(lambda *leaves: jnp.stack(leaves), *filled_rows)
    return ConditionalExpectation(jax.nn.softmax(log_mass), mean, mcse)


def _estimate_class(
    measure: Measure,
    membership_fn: Map,
    class_index: int,
    f: Map,
    key: Array | None,
    options: dict[str, Any],
) -> _ClassEstimate:
    """Condition on one class. `membership_fn(x)` returns one boolean for each class."""
    factor = Relative(Partial(_compute_class_log_indicator, membership_fn, np.int32(class_index)))
    if isinstance(measure, Ensemble):
        if measure.probability(lambda x: membership_fn(x).sum() != 1) > 0:
            raise ValueError(_PARTITION_ERROR)
        restricted = intersection(
            Ensemble.create_unchecked(measure.values, measure.log_weights), factor
        )
        outputs = image(restricted, f)
        is_exact = isinstance(measure, Discrete)
        mcse = jax.tree.map(jnp.zeros_like, outputs.mean) if is_exact else outputs.mcse
        log_mass = jnp.log(measure.probability(membership_fn)[class_index])
        return _ClassEstimate(log_mass, outputs.mean, mcse)
    try:
        key = jax.random.fold_in(validation.as_key(key), class_index)
        posterior = estimate(intersection(measure, factor), key=key, f=f, **options)
    except InferenceError as error:
        if error.status == Status.NAN_LIKELIHOOD:
            error.add_note(f"Another possible cause: {_PARTITION_ERROR}.")
        raise
    return _ClassEstimate(posterior.log_evidence, posterior.mean, posterior.mcse)


def _match_labels(label_fn: Map, labels: Array, x: PyTree) -> Array:
    return (labels.reshape(len(labels), -1) == ravel_tree(label_fn(x))[None]).all(axis=1)


def _evaluate_events(events: list[Map], x: PyTree) -> Array:
    return jnp.stack([validation.as_boolean("an event", event(x)) for event in events])


def _compute_class_log_indicator(membership_fn: Map, class_index: Array, x: PyTree) -> Array:
    """Return 0 inside the class, -inf outside it, and NaN unless `x` is in exactly one class."""
    is_member = membership_fn(x)
    return jnp.where(
        is_member.sum() == 1, jnp.where(is_member[class_index], 0.0, -jnp.inf), jnp.nan
    )


def _pair_with_image(forward: Map, x: PyTree) -> tuple[PyTree, PyTree]:
    return x, forward(x)
