"""`Ensemble`: weighted draws, with their moments, quantiles and resampling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from posterax.runtime import platform
from posterax.stats import quantiles
from posterax.stats.accumulator import Accumulator, compute_relative_weights, estimate_unit
from posterax.stats.output_tails import OutputTails, widen_errors, widen_event_errors
from posterax.stats.resampling import resample_systematic
from posterax.stats.sort_keys import argsort_keys, to_sort_keys
from posterax.tracing.user_code import as_real_arrays, call_traced
from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, PyTree, ravel_tree, unravel_tree
from posterax.utils.xla import fold_chunks

_CPU_CHUNK_ELEMENTS = 2**16  # a chunk of this many values stays in cache
_MIN_CHUNK_SIZE = 16  # draws, which bounds the loop overhead for large outputs
_UNIT_SAMPLE_COUNT = 5  # draws from which the scaling unit is estimated


class Ensemble(FrozenPyTree):
    """Weighted draws from a distribution.

    Args:
        values: an array, or a pytree of arrays, with one draw for each index of the first axis.
        log_weights: one for each draw, up to a constant; -inf is a zero weight. By default the
            weights are equal. With shape (rows, draws), and values with the same leading axes,
            every statistic is computed for each row.

    Examples:
        >>> ensemble = Ensemble([0, 10], log_weights=jnp.log(jnp.array([0.9, 0.1])))
        >>> round(float(ensemble.mean), 4), float(ensemble.quantile(0.5))
        (1.0, 0.0)
    """

    def __init__(self, values: PyTree, log_weights: Any = None) -> None:
        self.values = jax.tree.map(
            partial(validation.round_draws, "values"), validation.as_array_tree("values", values)
        )
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.values)]
        if log_weights is None:
            self.log_weights = jnp.zeros(shapes[0][:1])
        else:
            self.log_weights = validation.as_log_weights("log_weights", log_weights)
        leading_shape = self.log_weights.shape
        if (
            not leading_shape
            or 0 in leading_shape
            or any(shape[: len(leading_shape)] != leading_shape for shape in shapes)
        ):
            raise ValueError(
                f"values have shapes {shapes} and log_weights {leading_shape}: expected at least "
                "one draw, and the same number along the first axis of each"
            )

    @classmethod
    def create_unchecked(cls, values: PyTree, log_weights: Array) -> "Ensemble":
        """Build an ensemble without validating the shapes or normalizing `log_weights`."""
        return object.__new__(cls)._replace(values=values, log_weights=log_weights)

    def __len__(self) -> int:
        return self.log_weights.shape[-1]

    def __repr__(self) -> str:
        return f"Ensemble of {len(self)} draws, shapes {jax.tree.map(jnp.shape, self.values)}"

    @property
    def mean(self) -> PyTree:
        """The weighted mean of each entry."""
        return _compute_estimate(self, "mean")

    @property
    def std(self) -> PyTree:
        """The weighted standard deviation of each entry."""
        return _compute_estimate(self, "std")

    @property
    def mcse(self) -> PyTree:
        """The standard error of `mean`, if the draws are independent."""
        return _compute_estimate(self, "mcse")

    @property
    def ess(self) -> Array:
        """The effective sample size, sum(w)^2 / sum(w^2)."""
        return _compute_estimate(self, "ess")

    def expectation(self, f: Callable[[PyTree], PyTree]) -> PyTree:
        """Compute the weighted mean of a function of the draws.

        Args:
            f: a JAX function of one draw.

        Returns:
            sum(w f(x)) / sum(w), with the structure of the output of `f`.
        """
        return self._replace(values=self.map_draws("f", f)).mean

    def probability(self, event: Callable[[PyTree], PyTree]) -> PyTree:
        """Compute the probability of an event.

        Args:
            event: a JAX function from one draw to booleans.

        Returns:
            The fraction of the weight at which each boolean is true.
        """
        indicators = self.map_draws("event", event)
        if any(leaf.dtype != bool for leaf in jax.tree.leaves(indicators)):
            raise TypeError("event must return booleans; use expectation for numbers")
        return self._replace(values=indicators).mean

    def quantile(self, q: ArrayLike | Sequence[float]) -> PyTree:
        """Compute quantiles: for each entry, the smallest value where the weighted CDF reaches `q`.

        Args:
            q: a probability, or an array of probabilities.

        Returns:
            The quantiles. The axes of `q` precede those of one draw.
        """
        q = validation.as_probability("q", q)
        order = (
            argsort_keys(_compute_sort_keys(self))
            if q.size > quantiles.MAX_BISECTED_LEVELS
            else None
        )
        return _query_entries(self, quantiles.compute_quantile, q, order)

    def interval(self, p: ArrayLike = 0.95, shortest: bool = False) -> tuple[PyTree, PyTree]:
        """Compute a credible interval for each entry.

        Args:
            p: the probability that the interval holds.
            shortest: whether to return the shortest interval instead of the equal-tailed one.

        Returns:
            (low, high), each with the structure of one draw.
        """
        p = validation.as_scalar("p", validation.as_probability("p", p))
        if shortest:
            bounds = _query_entries(
                self, quantiles.compute_shortest_interval, p, argsort_keys(_compute_sort_keys(self))
            )
        else:
            bounds = _query_entries(self, quantiles.compute_equal_tailed_interval, p, None)
        axis = self.log_weights.ndim - 1
        low, high = (jax.tree.map(partial(jnp.take, indices=i, axis=axis), bounds) for i in (0, 1))
        return low, high

    def sample(self, key: Array, n: int) -> PyTree:
        """Resample systematically.

        Args:
            key: a JAX random key.
            n: the number of draws.

        Returns:
            `n` equally weighted draws, in random order.
        """
        return _resample(self, validation.as_key(key), validation.as_count("n", n))

    def map_draws(self, name: str, function: Callable[[PyTree], PyTree]) -> PyTree:
        """Apply `function` to each draw. Error messages refer to it as `name`."""

        def apply_to_draw(value: PyTree) -> PyTree:
            return as_real_arrays(name, call_traced(name, function, value))

        return self._vmap_rows(jax.vmap(apply_to_draw))(self.values)

    def _vmap_rows(self, function: Callable[..., Any]) -> Callable[..., Any]:
        for _ in self.log_weights.shape[:-1]:
            function = jax.vmap(function)
        return function


@partial(jax.jit, static_argnums=1)
def _compute_estimate(ensemble: Ensemble, name: str) -> PyTree:
    """Compute the field `name` of `Estimates`. XLA eliminates the work for the others."""
    batch_count = min(len(ensemble), _UNIT_SAMPLE_COUNT)

    def estimate_row(values: PyTree, log_weights: Array) -> PyTree:
        batches = log_weights[: log_weights.size // batch_count * batch_count].reshape(
            batch_count, -1
        )
        max_indices = jnp.argmax(batches, axis=1) + jnp.arange(batch_count) * batches.shape[1]
        max_indices = jnp.where(
            log_weights[max_indices] > -jnp.inf, max_indices, jnp.argmax(log_weights)
        )
        unit = estimate_unit(
            jax.vmap(ravel_tree)(jax.tree.map(lambda leaf: leaf[max_indices], values))
        )
        capacity = _CPU_CHUNK_ELEMENTS if platform.is_cpu() else platform.get_max_array_size()
        chunk_size = min(max(capacity // max(unit.size, 1), _MIN_CHUNK_SIZE), log_weights.size)

        def summarize_chunk(chunk: tuple[PyTree, Array], is_new: Array) -> Accumulator:
            flat, chunk_log_weights = (
                jax.vmap(ravel_tree)(chunk[0]),
                jnp.where(is_new, chunk[1], -jnp.inf),
            )
            return Accumulator.from_draws(
                chunk_log_weights, flat * (1 / unit)[None], count=is_new.sum()
            )

        total = fold_chunks(
            lambda total, chunk, _, is_new: total.merge(summarize_chunk(chunk, is_new)),
            Accumulator.empty(unit.size),
            (values, log_weights),
            chunk_size,
        )
        estimates = total.compute_estimates(unit=unit)
        if name == "mcse":
            tails = OutputTails.from_draws(jax.vmap(ravel_tree)(values), log_weights)
            mcse = widen_errors(estimates, tails).mcse
            estimates = estimates._replace(mcse=widen_event_errors(mcse, estimates.ess, values, 1))
        result = getattr(estimates, name) * _get_nan_mask(log_weights)
        return result if name == "ess" else unravel_tree(result, values, batch_ndim=1)

    return ensemble._vmap_rows(estimate_row)(ensemble.values, ensemble.log_weights)


@jax.jit
def _compute_sort_keys(ensemble: Ensemble) -> Array:
    def compute_row(values: PyTree, log_weights: Array) -> Array:
        return to_sort_keys(
            jax.vmap(ravel_tree, out_axes=1)(values), _compute_weights(log_weights)[None] > 0
        )

    return ensemble._vmap_rows(compute_row)(ensemble.values, ensemble.log_weights)


@partial(jax.jit, static_argnums=1)
def _query_entries(
    ensemble: Ensemble, query: Callable[..., Array], level: Array, order: Array | None
) -> PyTree:
    def query_row(values: PyTree, log_weights: Array, order: Array | None) -> PyTree:
        flat = jax.vmap(ravel_tree, out_axes=1)(values)
        results = jax.vmap(query, (0, None, 0, None), -1)(
            flat, _compute_weights(log_weights), order, level
        )
        return unravel_tree(results * _get_nan_mask(log_weights), values, batch_ndim=1)

    return ensemble._vmap_rows(query_row)(ensemble.values, ensemble.log_weights, order)


@partial(jax.jit, static_argnums=2)
def _resample(ensemble: Ensemble, key: Array, n: int) -> PyTree:
    def sample_row(values: PyTree, log_weights: Array, key: Array) -> PyTree:
        phase_key, order_key = jax.random.split(key)
        phase = jax.random.bits(phase_key, (), jnp.uint32)
        indices = jax.random.permutation(order_key, resample_systematic(phase, log_weights, n))
        # For an index out of range, `take` fills with NaN, or the minimum integer.
        indices = jnp.where(jnp.isnan(_get_nan_mask(log_weights)), log_weights.size, indices)
        return jax.tree.map(lambda leaf: jnp.take(leaf, indices, axis=0, mode="fill"), values)

    keys = jax.random.split(key, ensemble.log_weights.shape[:-1])
    return ensemble._vmap_rows(sample_row)(ensemble.values, ensemble.log_weights, keys)


def _compute_weights(log_weights: Array) -> Array:
    return compute_relative_weights(log_weights, jax.lax.stop_gradient(log_weights.max()))


def _get_nan_mask(log_weights: Array) -> Array:
    """Return one, or NaN if the weights cannot be normalized."""
    return jnp.where(jnp.isfinite(jnp.max(log_weights)), 1.0, jnp.nan)
