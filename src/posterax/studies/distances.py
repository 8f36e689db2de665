"""Distances between posteriors, for Lasanen's three modes of convergence.

`wasserstein` (weak convergence) and `setwise` compare the outputs of any two models. `variation`
requires the posteriors to have densities with respect to a common measure.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from posterax.model.problem import Data, Problem
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior
from posterax.stats.sort_keys import argsort_keys, to_sort_keys
from posterax.studies.coupling import (
    Estimate,
    PosteriorSample,
    ReweightedSample,
    estimate_log_evidence_ratio,
)
from posterax.tracing.program import jit_retracing
from posterax.tracing.user_code import call_traced
from posterax.utils import validation
from posterax.utils.pytree import PyTree, as_pytree_function, ravel_tree, unravel_tree

_MAX_LOG_DENSITY_RATIO = 600  # exp overflows float64 above 709
_BATCH_SIZE = 128  # draws evaluated at once, which bounds the forward model's memory


class Variation(NamedTuple):
    """The result of `variation`: two distances in [0, 1], each a `value` with its `error`.

    Attributes:
        total_variation: sup |P(A) - Q(A)| over events A.
        hellinger: sqrt(1 - int sqrt(p q)).
    """

    total_variation: Estimate
    hellinger: Estimate


class Stability(NamedTuple):
    """The result of `stability`, with one entry for each perturbation of the data.

    Attributes:
        size: the Euclidean norm of the perturbation.
        total_variation, hellinger: the distances between the posteriors, as in `Variation`.
    """

    size: np.ndarray
    total_variation: Estimate
    hellinger: Estimate

    @property
    def lipschitz(self) -> float:
        """The largest ratio of the Hellinger distance to the norm of the perturbation."""
        return float(np.max(self.hellinger.value / self.size))


class _MarginalDistances(NamedTuple):
    """Distances between two marginal CDFs, for each entry of a draw."""

    wasserstein: PyTree  # the area between them
    kolmogorov: PyTree  # their largest absolute difference


class _PooledDraws(NamedTuple):
    """The concatenated draws of two ensembles."""

    values: Array  # (entries, draws)
    signed_weights: Array  # normalized, and negated for the second ensemble
    sort_keys: Array  # of `values`


def wasserstein(first: Posterior | Ensemble, second: Posterior | Ensemble) -> PyTree:
    """Compute the 1-Wasserstein distance between the marginals of each entry.

        W = int |F(t) - G(t)| dt, for the weighted empirical CDFs F and G

    Sampling error alone contributes about 2 std / sqrt(ESS).

    Args:
        first, second: ensembles, or posteriors with kept draws, whose draws have the same shape.

    Returns:
        The distances, shaped like one draw.

    Examples:
        >>> float(wasserstein(Ensemble([0, 1]), Ensemble([0, 3])))
        1.0
    """
    return _compute_marginal_distances(*_validate_ensembles(first, second)).wasserstein


def setwise(
    first: Posterior | Ensemble,
    second: Posterior | Ensemble,
    events: Callable[[PyTree], PyTree] | None = None,
) -> PyTree:
    """Compute |P(A) - Q(A)| for each event A.

    Args:
        first, second: ensembles, or posteriors with kept draws.
        events: a JAX function from one draw to booleans. By default, the result for each entry
            is the supremum over half-lines (the Kolmogorov distance), to which sampling error
            alone contributes about 1 / sqrt(ESS).

    Returns:
        The distances, shaped like the value of `events`, or by default like one draw.

    Examples:
        >>> float(setwise(Ensemble([0, 1]), Ensemble([0, 3])))
        0.5
    """
    a, b = _validate_ensembles(first, second, require_same_shape=events is None)
    if events is None:
        return _compute_marginal_distances(a, b).kolmogorov
    return jax.tree.map(lambda p, q: abs(p - q), a.probability(events), b.probability(events))


def variation(
    first: tuple[Problem, ArrayLike],
    second: tuple[Problem, ArrayLike],
    *,
    key: Array,
    log_prior_ratio: Callable[[PyTree], Array] | None = None,
    **options: Any,
) -> Variation:
    """Estimate the total variation and Hellinger distances between two posteriors.

    With r the density of the second posterior with respect to the first, and E under the first,

        total variation = E max(1 - r, 0),    Hellinger^2 = 1 - E sqrt(r).

    Args:
        first, second: (problem, y) pairs. They may differ in forward model, noise and data.
        key: a JAX random key.
        log_prior_ratio: if the priors differ too, the normalized log-density of the second with
            respect to the first, a JAX function of x. It may return -inf.
        **options: passed to `solve`.

    Returns:
        A `Variation`.

    Examples:
        >>> import posterax as pax
        >>> problem = pax.Problem(pax.priors.Normal(), lambda x: x, pax.noise.Gaussian(1))
        >>> key = jax.random.key(0)
        >>> result = variation((problem, 1.0), (problem, 2.0), key=key)  # doctest: +SKIP
        >>> f"{result.total_variation.value:.1f}"  # doctest: +SKIP
        '0.3'
    """
    if log_prior_ratio is None and not _are_trees_equal(first[0].prior, second[0].prior):
        raise ValueError(
            "the priors differ, so the posteriors may have no common density: two truncations of "
            "a series are always at total variation one. Use wasserstein or setwise, or pass "
            "log_prior_ratio if there is such a density."
        )
    keys = jax.random.split(validation.as_key(key))
    first_run, second_run = (
        PosteriorSample.from_problem(*pair, _get_dummy_output, run_key, options)
        for pair, run_key in zip((first, second), keys, strict=True)
    )
    if log_prior_ratio is not None:
        log_prior_ratio = as_pytree_function("log_prior_ratio", log_prior_ratio)
    return _estimate_variation(first_run, second_run, log_prior_ratio)


def stability(problem: Problem, y: Data, others: Data, *, key: Array, **options: Any) -> Stability:
    """Measure well-posedness: the distance that the posterior moves when the data are perturbed.

    Args:
        problem: the inverse problem.
        y: the unperturbed data.
        others: the perturbed data sets, stacked along the first axis. Each must differ from `y`.
        key: a JAX random key.
        **options: passed to `solve`.

    Returns:
        A `Stability` with one entry for each row of `others`.

    Examples:
        >>> import posterax as pax
        >>> problem = pax.Problem(pax.priors.Normal(), lambda x: x, pax.noise.Gaussian(1))
        >>> result = stability(problem, 1.0, [1.01, 0.5], key=jax.random.key(0))  # doctest: +SKIP
        >>> round(result.lipschitz, 2)  # doctest: +SKIP
        0.25
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a posterax.Problem, got {type(problem).__name__}")
    flat, flat_y = problem.flatten_with_data(y)
    rows = flat.layout.flatten("others", others) if flat.layout else others
    rows = validation.as_observations("others", rows)
    validation.check_same_shape("a row of others", rows.shape[1:], flat_y.shape, "y")
    norms = np.sqrt([np.nansum(np.asarray(row - flat_y, float) ** 2) for row in rows])
    validation.as_positive("the distance of others from y", norms)
    keys = jax.random.split(validation.as_key(key), len(rows) + 1)
    baseline = PosteriorSample.from_problem(problem, y, _get_dummy_output, keys[0], options)
    perturbed_runs = (
        PosteriorSample.from_problem(
            problem, flat.unravel_data(row), _get_dummy_output, run_key, options
        )
        for row, run_key in zip(rows, keys[1:], strict=True)
    )
    variations = np.array([_estimate_variation(baseline, run, None) for run in perturbed_runs])
    return Stability(norms, *(Estimate(*fields) for fields in variations.transpose(1, 2, 0)))


def _estimate_variation(
    first: PosteriorSample,
    second: PosteriorSample,
    log_prior_ratio: Callable[[PyTree], Array] | None,
) -> Variation:
    """Estimate the expectations in `variation` on the draws of `first`."""
    source, z, weights = first.inputs.problem, first.z, first.weights
    log_ratios = np.asarray(
        _compute_log_likelihoods(
            source, second.inputs.problem, second.inputs.y, z, log_prior_ratio
        ),
        float,
    )
    log_ratios -= np.asarray(
        _compute_log_likelihoods(source, source, first.inputs.y, z, None), float
    )
    if log_prior_ratio is not None and np.isnan(log_ratios).any():
        raise ValueError("log_prior_ratio is NaN at draws from the first posterior")
    reweighted = ReweightedSample.from_log_ratios(first, second, log_ratios)
    log_normalizer = (
        estimate_log_evidence_ratio(first, second) if reweighted is None else reweighted.log_ratio
    )
    log_density_ratio = np.nan_to_num(log_ratios, nan=-np.inf) - log_normalizer.value
    ratio = np.exp(np.minimum(log_density_ratio, _MAX_LOG_DENSITY_RATIO))

    def estimate_mean(terms: np.ndarray, derivative: float) -> Estimate:
        """Apply the delta method. `derivative` is that of the mean in `log_normalizer`."""
        influence = weights * (terms - weights @ terms)
        if reweighted is None:
            error = np.hypot(
                first.compute_standard_error(influence), derivative * log_normalizer.error
            )
        else:
            error = first.compute_standard_error(
                influence + derivative * (reweighted.weights - weights)
            )
        return Estimate(weights @ terms, error)

    total_variation = estimate_mean(np.maximum(1 - ratio, 0), weights @ (ratio * (ratio < 1)))
    squared_hellinger = estimate_mean(1 - np.sqrt(ratio), weights @ np.sqrt(ratio) / 2)
    hellinger = np.sqrt(np.clip(squared_hellinger.value, 0, 1))
    hellinger_error = np.sqrt(hellinger**2 + squared_hellinger.error) - hellinger
    return Variation(total_variation, Estimate(hellinger, hellinger_error))


@jit_retracing
def _compute_log_likelihoods(
    source: Problem,
    problem: Problem,
    y: Array,
    z: Array,
    log_prior_ratio: Callable[[PyTree], Array] | None,
) -> Array:
    """Evaluate the log-likelihood of `problem`, plus `log_prior_ratio`, at x = source.prior(z)."""

    def evaluate_draw(z: Array) -> Array:
        x, signal, noise = problem._replace(prior=source.prior).predict(z)
        log_factor = (
            0.0 if log_prior_ratio is None else call_traced("log_prior_ratio", log_prior_ratio, x)
        )
        return noise.log_density(y, signal) + log_factor

    return jax.lax.map(evaluate_draw, z, batch_size=min(len(z), _BATCH_SIZE))


def _get_dummy_output(x: PyTree) -> Array:
    """Serve as `f` for runs of which only the draws and the evidence are used."""
    return jnp.zeros(())


def _are_trees_equal(a: PyTree, b: PyTree) -> bool:
    has_same_structure = len({jax.tree.structure(a), jax.tree.structure(b)}) == 1
    return has_same_structure and all(jax.tree.leaves(jax.tree.map(np.array_equal, a, b)))


def _validate_ensembles(
    first: Posterior | Ensemble, second: Posterior | Ensemble, require_same_shape: bool = True
) -> list[Ensemble]:
    """Return the draws of both arguments."""
    ensembles: list[Any] = [
        result.draws if isinstance(result, Posterior) else result for result in (first, second)
    ]
    if not all(isinstance(draws, Ensemble) and draws.log_weights.ndim == 1 for draws in ensembles):
        raise TypeError(
            "first and second must be ensembles or posteriors with kept draws, and not batches"
        )
    shapes = [jax.tree.map(lambda leaf: leaf.shape[1:], draws.values) for draws in ensembles]
    if require_same_shape and shapes[0] != shapes[1]:
        raise ValueError(
            f"the draws differ in shape, {shapes[0]} and {shapes[1]}: solve both with the same f"
        )
    return ensembles


def _compute_marginal_distances(a: Ensemble, b: Ensemble) -> _MarginalDistances:
    pooled = _pool_draws(a, b)
    return _compare_cdfs(
        pooled.values, pooled.signed_weights, argsort_keys(pooled.sort_keys), a.values
    )


@jax.jit
def _pool_draws(a: Ensemble, b: Ensemble) -> _PooledDraws:
    weights = jnp.concatenate([jax.nn.softmax(a.log_weights), -jax.nn.softmax(b.log_weights)])
    values = jnp.concatenate([jax.vmap(ravel_tree)(draws.values) for draws in (a, b)])
    # A draw of zero weight may be NaN, so it is replaced by one of nonzero weight.
    values = jnp.where(weights[:, None] == 0, values[jnp.argmax(weights)][None], values).T
    return _PooledDraws(values, weights, to_sort_keys(values, jnp.array(True)))


@jax.jit
def _compare_cdfs(
    values: Array, signed_weights: Array, sort_orders: Array, template: PyTree
) -> _MarginalDistances:
    def compare_entry(entry: tuple[Array, Array]) -> tuple[Array, Array]:
        entry_values, order = entry
        spacings = jnp.diff(entry_values[order])
        cdf_difference = abs(jnp.cumsum(signed_weights[order]))[:-1]
        return jnp.sum(spacings * cdf_difference), jnp.max(cdf_difference * jnp.sign(spacings))

    area, max_difference = jax.lax.map(compare_entry, (values, sort_orders))
    return _MarginalDistances(
        unravel_tree(area, template, 1), unravel_tree(max_difference, template, 1)
    )
