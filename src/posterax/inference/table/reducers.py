"""Each kernel as `init`, `update`, `merge` and `finalize`, for one tile of observations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.inference.precision import is_likelihood_imprecise
from posterax.inference.table.batched_kernel import (
    BatchedKernel,
    ReductionMode,
    estimate_relative_error,
)
from posterax.inference.table.block import Block
from posterax.inference.table.block_pass import accumulate_block, init_statistics
from posterax.inference.table.centred_kernel import CentredKernel
from posterax.inference.table.observations import ObservationBatch, replace_scale
from posterax.inference.table.profile import TileProfile
from posterax.inference.table.statistics import PartialStatistics
from posterax.noise.base import Noise
from posterax.noise.whitened import WhitenedNoise
from posterax.noise.whitening import Whitener
from posterax.results.status import ROUNDING_LIMIT, Status, compute_sampling_status
from posterax.runtime import platform
from posterax.stats.accumulator import Accumulator, Estimates, safe_divide
from posterax.utils.pytree import FrozenPyTree

_MAX_LOG_WEIGHT_ERROR = 0.004  # nats of rounding error, above which an observation is refined
_ESS_SENSITIVITY = 4  # a log-weight error of e changes the ESS by a factor of at most exp(4 e)
_MIN_VARIANCE_BITS = 9  # significant bits that must survive the cancellation in a variance


class TileTask(NamedTuple):
    """The constant operands of `update`, for one tile of observations."""

    kernel: Any  # of the reducer's own kernel type
    key: Array  # for sampling draws


class PassResult(NamedTuple):
    """The results of a pass over the table, with the observations along the first axis."""

    estimates: Estimates
    best_misfit: Array
    nan_count: Array
    status: Array
    sampled_indices: Array | None
    needs_refinement: Array  # by the centred kernel
    best_signal: Array | None  # the centre for that refinement


@dataclass(eq=False)
class ReducerConfig(FrozenPyTree):
    static = ("signal_shape", "draw_count")

    unit: Array  # of each output
    variance_floor: Array  # for each output, a variance so small that its rounding is irrelevant
    min_ess: Array
    signal_shape: tuple[int, ...]
    draw_count: int  # kept for each observation


@dataclass(eq=False)
class BatchedReducer(FrozenPyTree):
    """Reduces with `BatchedKernel`, and flags the observations with too much rounding error."""

    static = ("is_scale_shared", "has_missing", "mode")

    config: ReducerConfig
    noise: WhitenedNoise
    profile: TileProfile
    log_normalizers: Array  # that the profile omits, indexed by the number of observed channels
    is_scale_shared: bool
    has_missing: bool | None  # None if the observations are traced
    mode: ReductionMode

    def init(self, batch: ObservationBatch) -> tuple[BatchedKernel, PartialStatistics]:
        whitener = _build_whitener(batch)
        inverse_scale, is_shared = whitener.operator.T, None
        if self.is_scale_shared and self.has_missing is None:
            is_shared = whitener.observed.all()
        elif self.is_scale_shared and not self.has_missing:
            inverse_scale = inverse_scale[:, :1]
        observed_counts = whitener.observed.sum(axis=1, dtype=jnp.int32)
        y = jnp.where(whitener.observed, batch.y, 0.0).T
        kernel = BatchedKernel(
            self.noise, self.profile, y, inverse_scale, observed_counts, is_shared, self.mode
        )
        return kernel, init_statistics(kernel, self.config.unit.size, self.config.draw_count)

    @staticmethod
    def update(
        task: TileTask, statistics: PartialStatistics, block: Block
    ) -> tuple[PartialStatistics, None]:
        return accumulate_block(task.kernel, statistics, task.key, block), None

    merge = staticmethod(PartialStatistics.merge)

    def finalize(
        self, batch: ObservationBatch, kernel: BatchedKernel, statistics: PartialStatistics
    ) -> PassResult:
        config, whitener = self.config, _build_whitener(batch)
        offset = self.log_normalizers[kernel.observed_counts] - whitener.log_det
        estimates = jax.vmap(Accumulator.compute_estimates, (-1, 0, None))(
            statistics.accumulator, offset, config.unit
        )
        is_invalid = batch.is_invalid | jnp.isnan(offset)
        is_imprecise = (
            jax.vmap(Whitener.estimate_rounding_error)(whitener, batch.y) > ROUNDING_LIMIT
        )
        has_nan = jnp.zeros_like(is_invalid)
        status = jax.vmap(partial(compute_sampling_status, min_ess=config.min_ess))(
            estimates, is_invalid=is_invalid, has_nan=has_nan, is_imprecise=is_imprecise
        )

        min_misfit, eps = statistics.min_misfit, jnp.finfo(statistics.min_misfit.dtype).eps
        assert statistics.misfit_cancellation is not None
        assert statistics.variance_cancellation is not None
        magnitude = abs(min_misfit) + statistics.misfit_cancellation
        misfit_error = estimate_relative_error(batch.y.shape[1]) * magnitude
        error = self.profile.bound_error(min_misfit, kernel.observed_counts, misfit_error)
        error = jnp.maximum(error, eps * abs(statistics.accumulator.max_log_weight))
        is_below_min_ess = estimates.ess * jnp.exp(_ESS_SENSITIVITY * error) < config.min_ess
        variance = statistics.accumulator.moments.variance.value[0] + config.variance_floor[:, None]
        # The variance is a difference of squares of this magnitude.
        mean_square = safe_divide(statistics.variance_cancellation, statistics.total_weight[None])
        has_cancellation = (eps * mean_square > variance / 2**_MIN_VARIANCE_BITS).any(axis=0)
        is_accurate = is_below_min_ess | (
            (status == Status.OK.value) & (error <= _MAX_LOG_WEIGHT_ERROR) & ~has_cancellation
        )
        return PassResult(
            estimates,
            jnp.maximum(min_misfit, 0.0),
            jnp.zeros(is_invalid.size, jnp.int32),
            status,
            None if statistics.sampled_indices is None else statistics.sampled_indices.T,
            needs_refinement=(batch.needs_centred_kernel | ~is_accurate) & ~is_invalid,
            best_signal=None,
        )


@dataclass(eq=False)
class CentredReducer(FrozenPyTree):
    """Reduces with one `CentredKernel` for each observation."""

    config: ReducerConfig
    noise: Noise

    def init(self, batch: ObservationBatch) -> tuple[CentredKernel, PartialStatistics]:
        def init_observation(
            observation: ObservationBatch,
        ) -> tuple[CentredKernel, PartialStatistics]:
            noise, y = self._unflatten_observation(observation)
            centre = lax.stop_gradient(observation.centre).reshape(y.shape)
            kernel = CentredKernel(noise.centre_likelihood(y, centre))
            return kernel, init_statistics(kernel, self.config.unit.size, self.config.draw_count)

        return jax.vmap(init_observation)(batch)

    @staticmethod
    def update(
        task: TileTask, statistics: PartialStatistics, block: Block
    ) -> tuple[PartialStatistics, None]:
        """A CPU loops over the observations; an accelerator vectorizes over all of them."""

        def update_observation(
            operands: tuple[CentredKernel, PartialStatistics, Array],
        ) -> PartialStatistics:
            return accumulate_block(*operands, block)

        count = len(statistics.min_misfit)
        operands = task.kernel, statistics, jax.random.split(task.key, count)
        batch_size = None if platform.is_cpu() else count
        return lax.map(update_observation, operands, batch_size=batch_size), None

    @staticmethod
    def merge(a: PartialStatistics, b: PartialStatistics, key: Array) -> PartialStatistics:
        return jax.vmap(PartialStatistics.merge)(a, b, jax.random.split(key, len(a.min_misfit)))

    def finalize(
        self, batch: ObservationBatch, kernel: CentredKernel, statistics: PartialStatistics
    ) -> PassResult:
        def finalize_observation(
            observation: ObservationBatch, kernel: CentredKernel, statistics: PartialStatistics
        ) -> PassResult:
            statistics = jax.tree.map(lambda leaf: leaf[..., 0], statistics)
            likelihood, best_signal = kernel.likelihood, statistics.best_signal
            assert best_signal is not None and statistics.nan_count is not None
            estimates = statistics.accumulator.compute_estimates(
                likelihood.offset, self.config.unit
            )
            is_invalid = observation.is_invalid | jnp.isnan(likelihood.offset)
            error = abs(statistics.min_misfit) * estimate_relative_error(observation.y.size)
            is_off_centre = error > _MAX_LOG_WEIGHT_ERROR
            is_imprecise = is_off_centre | (likelihood.estimate_rounding_error() > ROUNDING_LIMIT)
            is_imprecise |= is_likelihood_imprecise(likelihood, best_signal)
            status = compute_sampling_status(
                estimates,
                is_invalid=is_invalid,
                has_nan=statistics.nan_count > 0,
                is_imprecise=is_imprecise,
                min_ess=self.config.min_ess,
            )
            noise, y = self._unflatten_observation(observation)
            misfit = lax.stop_gradient(noise.compute_misfit(y, best_signal.reshape(y.shape)))
            return PassResult(
                estimates,
                jnp.where(statistics.min_misfit < jnp.inf, misfit, jnp.inf),
                statistics.nan_count,
                status,
                statistics.sampled_indices,
                needs_refinement=status == Status.LOW_PRECISION.value,
                best_signal=best_signal,
            )

        return jax.vmap(finalize_observation)(batch, kernel, statistics)

    def compute_log_density(self, observation: ObservationBatch, signal: Array) -> Array:
        """log p(y | signal), for one observation and one flat signal."""
        noise, y = self._unflatten_observation(observation)
        return noise.log_density(y, signal.reshape(y.shape))

    def _unflatten_observation(self, observation: ObservationBatch) -> tuple[Noise, Array]:
        shape, scale = self.config.signal_shape, observation.scale
        noise = self.noise if scale is None else replace_scale(self.noise, scale.reshape(shape))
        return noise, observation.y.reshape(shape)


type Reducer = BatchedReducer | CentredReducer


def init_tile(
    reducer: Reducer, key: Array, batch: ObservationBatch, first_index: Array
) -> tuple[TileTask, PartialStatistics]:
    """The task and empty statistics of a tile whose first observation is `first_index`."""
    kernel, empty = reducer.init(batch)
    return TileTask(kernel, jax.random.fold_in(key, first_index)), empty


def finalize_tile(
    reducer: Reducer,
    batch: ObservationBatch,
    task: TileTask,
    partitions: Sequence[PartialStatistics],
) -> PassResult:
    """Merge the statistics of disjoint partitions of the table, and compute the results."""
    merged = partitions[0]
    for i, other in enumerate(partitions[1:], 1):
        merged = reducer.merge(merged, other, jax.random.fold_in(task.key, np.uint32(2**32 - i)))
    return reducer.finalize(batch, task.kernel, merged)


def _build_whitener(batch: ObservationBatch) -> Whitener:
    """One for each observation. A NaN scale reaches only its `log_det`, so it affects no other."""
    is_observed = ~jnp.isnan(batch.y)
    scale = jnp.where(is_observed, batch.scale, 1.0)
    is_valid = is_observed & ~jnp.isnan(scale)
    inverse_scale = jnp.where(is_valid, 1 / jnp.where(is_valid, scale, 1.0), 0.0)
    return Whitener(is_observed, inverse_scale, jnp.log(scale).sum(axis=1))
