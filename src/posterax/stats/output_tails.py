"""Standard error corrections for rare events and heavy-tailed outputs."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from posterax.runtime import platform
from posterax.stats.accumulator import Estimates
from posterax.utils.pytree import PyTree
from posterax.utils.xla import any_across_vmap

MIN_DRAW_COUNT, MAX_DRAW_COUNT = 256, 4096

_TAIL_PROBABILITIES = np.float32(2.0) ** -np.arange(3, 8, dtype=np.float32)  # 1/8 to 1/128
_CENTRE_DRAW_COUNT = 15  # `centre` is the median of this many draws
_MAX_TAIL_SHAPE = 0.55  # a Pareto tail has no variance from 0.5, and no mean from 1
_MIN_EXTREME_SHAPE = 0.2  # beyond the smallest tail probability, where a bounded tail flattens
_MIN_RELATIVE_ERROR = 0.025  # of `scale`: a Cauchy mean's error stays above it for any sample size


class OutputTails(NamedTuple):
    """The location, scale and tail classification of each flattened output."""

    centre: Array
    scale: Array  # the distance from `centre` that a sixteenth of the weight exceeds
    is_heavy: Array

    @staticmethod
    def from_draws(
        values: Array, log_weights: Array | None, mcse: Array | None = None
    ) -> "OutputTails | None":
        """Classify the tails of flat draws along the first axis. Return None for too few draws.

        A Pareto tail of shape k grows by 2^k each time that its probability halves. Four halvings
        must show that, as the distance to a far mode spans only one or two. With few draws, one
        halving may fail by chance. Given `mcse`, the CPU skips the test if no error could change.
        """
        draw_count, values = len(values), lax.stop_gradient(values)
        if draw_count < MIN_DRAW_COUNT:
            return None
        indices = (
            np.arange(min(draw_count, MAX_DRAW_COUNT))
            * draw_count
            // min(draw_count, MAX_DRAW_COUNT)
        )
        uniforms = np.random.default_rng(0).uniform(size=indices.size).astype(np.float32)
        values = values if indices.size == draw_count else values[indices]
        weights = (
            jnp.ones(indices.size) if log_weights is None else jax.nn.softmax(log_weights[indices])
        )
        # Thinning leaves about as many equally weighted draws as are effective, with no copies.
        priorities = lax.stop_gradient(weights / jnp.average(weights, weights=weights))
        priorities = priorities.astype(jnp.float32) / uniforms
        subsample = values[lax.top_k(priorities, _CENTRE_DRAW_COUNT)[1]]
        centre = get_order_statistic(subsample, _CENTRE_DRAW_COUNT // 2)
        distances = jnp.where((priorities > 1)[None], abs(values - centre[None]).T, 0.0)
        ranks = (_TAIL_PROBABILITIES * jnp.sum(priorities > 1, dtype=jnp.float32)).astype(jnp.int32)
        measure_tails = partial(
            _measure_tails, centre, distances, ranks, draw_count < MAX_DRAW_COUNT
        )
        if mcse is None or not platform.is_cpu():
            return measure_tails()
        max_scale = lax.stop_gradient(mcse)[:, None] / _MIN_RELATIVE_ERROR
        needs_test = jnp.sum(distances > max_scale, axis=1, dtype=jnp.int32) <= ranks[1]
        light_tails = OutputTails(
            centre, jnp.full_like(centre, jnp.inf), jnp.zeros(centre.shape, bool)
        )
        return lax.cond(any_across_vmap(needs_test), measure_tails, lambda: light_tails)


def _measure_tails(
    centre: Array, distances: Array, ranks: ArrayLike, is_noisy: bool
) -> OutputTails:
    # The CPU has a fast selection for float32 only, whose range holds any logarithm.
    ranks, logarithms = jnp.asarray(ranks), jnp.log2(distances).astype(jnp.float32)
    largest = lax.top_k(logarithms, int(_TAIL_PROBABILITIES[0] * distances.shape[1]) + 1)[0]
    quantiles = largest[:, ranks].astype(float)
    is_steep = jnp.diff(quantiles, axis=1) > _MAX_TAIL_SHAPE
    is_heavy = jnp.sum(~is_steep, axis=1, dtype=jnp.int32) <= int(is_noisy)
    halving_count = jnp.log2(ranks[-1].astype(jnp.float32) + 1)
    is_heavy &= largest[:, 0] - largest[:, ranks[-1]] > _MIN_EXTREME_SHAPE * halving_count
    return OutputTails(centre, jnp.exp2(quantiles[:, 1]), is_heavy)


def widen_errors(
    estimates: Estimates, tails: OutputTails | None, jumps: Array | None = None
) -> Estimates:
    """Set `mcse` to inf where a heavy tail dominates. `jumps` are the sizes of rare events."""
    mcse = estimates.mcse
    if jumps is not None:
        is_rare = (estimates.std if tails is None else tails.scale) == 0
        mcse = _add_unseen_draw(mcse, jnp.where(is_rare, jumps, 0.0), estimates.ess)
    if tails is not None:
        centre, scale, is_heavy = (jnp.broadcast_to(part, mcse.shape) for part in tails)
        is_dominated = (mcse > _MIN_RELATIVE_ERROR * scale) & (
            estimates.std > abs(estimates.mean - centre)
        )
        mcse = mcse + jnp.where(is_heavy & is_dominated, jnp.inf, 0.0)
    return estimates._replace(mcse=mcse)


def widen_event_errors(mcse: Array, ess: Array, like: PyTree, leading_ndim: int) -> Array:
    """Widen `mcse` at the boolean leaves of `like`, for an unobserved jump of size one."""
    leaves = jax.tree.leaves(like)
    sizes = [math.prod(leaf.shape[leading_ndim:]) for leaf in leaves]
    is_event = np.repeat([leaf.dtype == bool for leaf in leaves], sizes)
    if not is_event.any():
        return mcse
    return _add_unseen_draw(mcse, jnp.broadcast_to(is_event.astype(mcse.dtype), mcse.shape), ess)


def _add_unseen_draw(mcse: Array, jumps: Array, ess: Array) -> Array:
    """Add the effect of one more effective draw that differs by `jumps`: about jumps / ess."""
    return add_in_quadrature(mcse, jumps / ess[..., None])


def add_in_quadrature(mcse: Array, extra: Array) -> Array:
    """Return hypot(mcse, extra). `extra` has no derivative, and is ignored unless positive."""
    extra = lax.stop_gradient(extra)
    return jnp.where(extra > 0, jnp.hypot(mcse, jnp.where(extra > 0, extra, 1.0)), mcse)


def get_order_statistic(values: Array, rank: int) -> Array:
    """Select by zero-based `rank` along a short first axis. Unlike a sort, XLA fuses it."""
    ranks = (values[None] < values[:, None]).sum(axis=1, dtype=jnp.int32)
    return jnp.where(ranks <= rank, values, -jnp.inf).max(axis=0)
