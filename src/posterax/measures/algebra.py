"""Operations on measures: image, reciprocal image, intersection and conditioning.

They construct measures and draw no samples.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from posterax.measures.kinds import (
    COUNTING,
    LEBESGUE,
    Density,
    Discrete,
    EmptyIntersectionError,
    Relative,
    Set,
    Weighted,
)
from posterax.priors.base import Prior
from posterax.priors.maps import Mapped
from posterax.results.ensemble import Ensemble
from posterax.tracing.user_code import call_scalar, call_traced
from posterax.utils.pytree import (
    PyTree,
    Static,
    as_pytree_function,
    is_traced,
    ravel_tree,
    unravel_tree,
)

Measure = Prior | Ensemble | Density | Relative | Weighted
type BaseMeasure = Static | Density | Discrete
type Map = Callable[[PyTree], PyTree]


def image(measure: Measure, fn: Map, *, inverse: Map | None = None) -> Any:
    """Compute the pushforward of a measure: the distribution of `fn(x)`.

        image(A) = measure({x : fn(x) in A})

    The result does not depend on a base measure.

    Args:
        measure: the distribution of x.
        fn: a JAX function of x.
        inverse: the inverse of `fn`. A `Density` or a `Set` requires it, so `fn` must then be a
            bijection.

    Returns:
        A measure of the same type as `measure`.

    Examples:
        >>> image(Discrete([-1, 0, 1, 2]), jnp.abs).probabilities.round(2).tolist()
        [0.25, 0.5, 0.25]
    """
    measure, fn = validate_measure("measure", measure), as_pytree_function("fn", fn)
    if isinstance(measure, Prior):
        return Mapped(measure, fn)
    if isinstance(measure, Weighted):
        return measure._replace(report=Partial(_apply_composition, fn, measure.report))
    if isinstance(measure, Ensemble):
        mapped = Ensemble.create_unchecked(measure.map_draws("fn", fn), measure.log_weights)
        return _restore_type(measure, mapped)
    if inverse is None:
        raise ValueError(
            f"the image of a {type(measure).__name__} has no closed form unless fn is a bijection: "
            "pass inverse=, or first intersect it with a prior"
        )
    inverse = as_pytree_function("inverse", inverse)
    if isinstance(measure, Density):
        return Density(Partial(_compute_transformed_log_density, measure, inverse))
    if not isinstance(measure, Set):
        raise ValueError(
            "the image of a Relative depends on the base measure: first intersect it with the base"
        )
    return reciprocal_image(measure, inverse)


def reciprocal_image(measure: Measure, fn: Map, *, base: BaseMeasure | None = None) -> Relative:
    """Compute the pullback of a measure through `fn`.

    Its density with respect to the base measure of x is

        (d measure / d base)(fn(x)).

    Args:
        measure: a `Density`, a `Discrete`, a `Set` or a `Relative`.
        fn: a JAX function from x to the space of `measure`.
        base: the base measure of that space, for a `Density` or a `Discrete`. See `intersection`.

    Returns:
        A `Relative` on x, which is a `Set` if `measure` is one.

    Examples:
        >>> -1.0 in reciprocal_image(Set(lambda y: y < 4), jnp.square)
        True
    """
    relative = _to_relative(validate_measure("measure", measure), base)
    return relative._replace(
        function=Partial(_apply_composition, relative.function, as_pytree_function("fn", fn))
    )


def intersection(a: Measure, b: Measure, *, base: BaseMeasure | None = None) -> Any:
    """Intersect two measures, by multiplying their densities with respect to `base`.

        intersection(a, b) = (da / dbase) b, up to a constant

    The operation is symmetric in `a` and `b`.

    Args:
        a, b: the measures. At least one must have a density.
        base: the non-informative measure: `LEBESGUE` or a `Density` for densities, `COUNTING` or
            a `Discrete` for discrete measures. The result depends on it, so it is required
            unless `a` or `b` is a `Set` or a reciprocal image.

    Returns:
        A measure of the type of the operand that does not supply the density, or a `Weighted` if
        that operand is a prior.

    Examples:
        >>> uniform, skewed = Discrete([1, 2, 3]), Discrete([2, 3, 4], [1, 3, 9])
        >>> intersection(uniform, skewed, base=COUNTING).probabilities.round(2).tolist()
        [0.25, 0.75]
    """
    a, b = sorted([validate_measure("a", a), validate_measure("b", b)], key=_get_operand_rank)
    factor = _to_relative(a, base)
    if isinstance(b, Relative):
        log_product = Partial(_add_log_densities, factor.function, b.function)
        return (factor if isinstance(b, Set) else b)._replace(function=log_product)
    if isinstance(b, Density):
        return Density(Partial(_add_log_densities, factor.function, b.function))
    if isinstance(b, Prior):
        return Weighted(b, factor, Partial(_identity))
    if isinstance(b, Weighted):
        pullback = reciprocal_image(factor, b.report)
        return b._replace(factor=intersection(pullback, b.factor))
    return _restore_type(b, _reweight_ensemble(b, factor))


def conditional(measure: Measure, event: Callable[[PyTree], Array] | Set) -> Any:
    """Condition a measure on an event.

    Args:
        measure: the distribution of x.
        event: a JAX predicate of x, or a `Set`.

    Returns:
        The `intersection` of `measure` with the set on which `event` is true.

    Examples:
        >>> conditional(Discrete([1, 2, 3]), lambda x: x > 1).values.tolist()
        [2, 3]
    """
    return intersection(measure, event if isinstance(event, Set) else Set(event))


def validate_measure(name: str, measure: object) -> Measure:
    """Return `measure`, or raise a `TypeError` that refers to the argument as `name`."""
    if not isinstance(measure, Measure):
        raise TypeError(
            f"{name} must be a prior, an Ensemble or a measure from posterax.measures, got "
            f"{type(measure).__name__}; for a posterior, pass its draws"
        )
    return measure


def _get_operand_rank(measure: Measure) -> int:
    """Rank an operand of `intersection`. The one of lower rank supplies the density."""
    types = Relative, Density, Discrete, object
    return next(rank for rank, cls in enumerate(types) if isinstance(measure, cls))


def _to_relative(measure: Measure, base: BaseMeasure | None) -> Relative:
    """Express `measure` by its density with respect to `base`."""
    if isinstance(measure, Relative):
        return measure
    if not isinstance(measure, Density | Discrete):
        raise TypeError(
            "priors and ensembles have no density to reweight by: one measure must be a Density, "
            "a Discrete or a Set"
        )
    cls = Density if isinstance(measure, Density) else Discrete
    uniform_base, base_name = (LEBESGUE, "LEBESGUE") if cls is Density else (COUNTING, "COUNTING")
    log_density = Partial(cls.log_density, measure)
    if isinstance(base, cls):
        base_log_density = Partial(cls.log_density, base)
        return Relative(Partial(_subtract_log_densities, log_density, base_log_density))
    if isinstance(base, Static) and base.value == uniform_base.value:
        return Relative(log_density)
    raise TypeError(
        f"the result depends on the base measure: pass base={base_name}, or a {cls.__name__}"
    )


def _reweight_ensemble(ensemble: Ensemble, factor: Relative) -> Ensemble:
    has_weight = ensemble.log_weights > -jnp.inf
    log_factors = ensemble.map_draws("the measure", factor.log_factor)
    log_weights = jnp.where(has_weight, ensemble.log_weights + log_factors, ensemble.log_weights)
    if not is_traced(log_weights):
        if not np.all(log_weights < np.inf):
            raise ValueError(
                "the density is NaN or infinite at a point of nonzero weight: check the "
                "log-densities, and that the base has mass wherever the measures do"
            )
        if np.any(np.max(log_weights, axis=-1) == -np.inf):
            raise EmptyIntersectionError(
                f"the intersection is empty: none of the {len(ensemble):,} points has nonzero "
                "weight under both measures"
            )
    max_log_weight = jax.lax.stop_gradient(log_weights.max(-1, keepdims=True))
    return Ensemble.create_unchecked(ensemble.values, log_weights - max_log_weight)


def _restore_type(original: Ensemble, result: Ensemble) -> Ensemble:
    """Convert `result` to a `Discrete` if `original` is one and `result` is concrete."""
    if isinstance(original, Discrete) and not is_traced(result):
        return Discrete.from_ensemble(result)
    return result


def _identity(x: PyTree) -> PyTree:
    return x


def _apply_composition(outer: Map, inner: Map, x: PyTree) -> PyTree:
    return outer(call_traced("fn", inner, x))


def _add_log_densities(first: Map, second: Map, x: PyTree) -> Array:
    """Return -inf where either is -inf, since the other may be undefined there."""
    a, b = (call_scalar("a log-density", function, x) for function in (first, second))
    return jnp.where((a == -jnp.inf) | (b == -jnp.inf), -jnp.inf, a + b)


def _subtract_log_densities(log_numerator: Map, log_denominator: Map, x: PyTree) -> Array:
    return jnp.where((value := log_numerator(x)) == -jnp.inf, value, value - log_denominator(x))


def _compute_transformed_log_density(density: Density, inverse: Map, y: PyTree) -> Array:
    """Apply the change-of-variables formula."""
    jacobian = jax.jacfwd(lambda flat: ravel_tree(inverse(unravel_tree(flat, y))))(ravel_tree(y))
    if jacobian.shape[0] != jacobian.shape[1]:
        raise ValueError(
            f"inverse must preserve the dimension, but its Jacobian has shape {jacobian.shape}"
        )
    return density.log_density(inverse(y)) + jnp.linalg.slogdet(jacobian)[1]
