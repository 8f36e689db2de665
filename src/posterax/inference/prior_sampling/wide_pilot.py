"""An overdispersed pilot run that detects posterior mass in the far tails of the prior.

With heavy-tailed noise, prior draws can miss such mass while their weights look well behaved.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.inputs import InferenceInputs
from posterax.model.problem import Problem
from posterax.noise.base import Likelihood
from posterax.noise.joint import JointNoise
from posterax.noise.laplace import Laplace
from posterax.noise.poisson import Poisson
from posterax.noise.radial import is_gaussian
from posterax.rng.counter import CounterRNG
from posterax.stats.accumulator import Estimates, mask_nan_log_weights
from posterax.utils.xla import matmul

_MAX_DIRECTION_DRAWS = 64  # highest-weight draws that estimate the direction
_MAX_DIRECTION_ELEMENTS = 2**22  # bounds their memory
_DIRECTED_SCALE = 4.0  # the sd of the proposal along that direction, in prior sds
_MAX_COORDINATE = 10.0  # the prior's density there is e^-50 of its maximum
_DRAWS_PER_PILOT_DRAW = 256  # the pilot adds 0.4% to a long run
_MIN_DRAW_COUNT, _MAX_DRAW_COUNT = 1024, 2**15  # of the pilot
_RNG_COUNTER = 2**32 - 1  # selects draw indices that no run reaches
_MIN_ERROR_RATIO = 3  # of the missed evidence to the run's standard error


def is_needed(problem: Problem) -> bool:
    """Return False for log-concave noise, where mass in the tails makes the weights collapse."""
    parts = problem.noise.parts if isinstance(problem.noise, JointNoise) else [problem.noise]
    return not all(is_gaussian(part) or isinstance(part, Laplace | Poisson) for part in parts)


def count_direction_draws(dim: int) -> int:
    """Return how many highest-weight draws to average. Their mean points towards the data."""
    return min(max(_MAX_DIRECTION_ELEMENTS // dim, 1), _MAX_DIRECTION_DRAWS)


def count_chunks(num_draws: int, max_chunk_size: int) -> tuple[int, int]:
    """Return the number of the pilot's chunks, and their size."""
    size = min(max_chunk_size, _MIN_DRAW_COUNT, num_draws)
    count = max(num_draws // _DRAWS_PER_PILOT_DRAW, min(_MIN_DRAW_COUNT, num_draws))
    return math.ceil(min(count, _MAX_DRAW_COUNT) / size), size


def estimate_missed_evidence(
    inputs: InferenceInputs,
    likelihood: Likelihood,
    stream: Array,
    top_draws: tuple[Array, Array],
    chunks: tuple[Array, int],
) -> Array:
    """Estimate the log evidence in the prior's tails, where the likelihood exceeds a run's maximum.

    `top_draws` is the white noise of the run's highest-weight draws, and its maximum log-weight.
    `chunks` is the result of `count_chunks`. The proposal is a mixture: half is overdispersed along
    the mean direction of those draws, and half is overdispersed isotropically.
    """
    inputs, likelihood, (top_z, max_log_weight) = lax.stop_gradient((inputs, likelihood, top_draws))
    problem, (chunk_count, size), dim = inputs.problem, chunks, top_z.shape[1]
    direction = top_z.sum(axis=0)
    direction /= jnp.linalg.norm(direction)
    isotropic_scale = 1 + (_DIRECTED_SCALE - 1) / math.sqrt(dim)
    is_directed = (jnp.arange(size) % 2 == 0)[:, None]

    def add_chunk(index: Array, total: Array) -> Array:
        z = CounterRNG(stream, jnp.uint32(_RNG_COUNTER)).draw_normals(size, dim, index * size)
        directed = z + (_DIRECTED_SCALE - 1) * matmul(z, direction)[:, None] * direction[None]
        z = jnp.where(is_directed, directed, isotropic_scale * z)
        log_ratio = jnp.logaddexp(  # of the pilot's density to the prior's
            matmul(z, direction) ** 2 * (1 - _DIRECTED_SCALE**-2) / 2 - math.log(_DIRECTED_SCALE),
            jnp.sum(z**2, axis=1) * (1 - isotropic_scale**-2) / 2 - dim * math.log(isotropic_scale),
        ) - math.log(2)
        is_in_tail = (log_ratio > 0) & (abs(z) < _MAX_COORDINATE).all(axis=1)
        z = jnp.where(is_in_tail[:, None], z, top_z[:1])
        evaluated = jax.vmap(
            lambda z: problem.compute_likelihood_input(inputs.y, problem.predict(z))
        )(z)
        log_weights = mask_nan_log_weights(problem.compute_log_weights(likelihood, evaluated, 0))
        terms = jnp.where(
            is_in_tail & (log_weights > max_log_weight), log_weights - log_ratio, -jnp.inf
        )
        return jnp.logaddexp(total, jax.nn.logsumexp(terms))

    total = lax.fori_loop(jnp.int32(0), chunk_count, add_chunk, jnp.full((), -jnp.inf, float))
    return likelihood.offset + total - jnp.log((chunk_count * size).astype(float))


def is_significant(missed_log_evidence: Array, estimates: Estimates) -> Array:
    """Return whether the missed evidence is large relative to the standard error of the run."""
    error = jnp.maximum(estimates.log_evidence_se, lax.rsqrt(estimates.ess))
    return jnp.exp(missed_log_evidence - estimates.log_evidence) > _MIN_ERROR_RATIO * error
