"""Tests whether the data inform more directions than the mode search and the mixture can hold."""

import jax.numpy as jnp

from posterax.inference.solver.objective import MAX_DENSE_DIM
from posterax.inference.solver.state import Settings, SolverState, Stage, jit_step
from posterax.inference.solver.target import Target
from posterax.numerics.low_rank_gaussian import RANK
from posterax.utils.validation import get_float_dtype

MAX_LOW_RANK_DIM = 2**15  # beyond it, the search's pilot alone takes gigabytes
_DRAW_COUNT = 3 * RANK // 2
_MIN_SCORE = 2.0  # the rms gradient along an informed direction; the prior's is one
_MIN_RELATIVE_SCORE = 64  # machine epsilons of the largest, below which a gradient is rounding


def can_have_high_rank(target: Target) -> bool:
    """The rank is at most the number of channels, unless the noise depends on x."""
    inputs = target.inputs
    max_rank = min(target.dim, inputs.y.size) if inputs.problem.has_fixed_noise else target.dim
    return target.use_gradients and max_rank > MAX_DENSE_DIM


def count_step_cost(target: Target, settings: Settings) -> int:
    return _DRAW_COUNT


def init(target: Target, settings: Settings, state: SolverState) -> tuple[()]:
    return ()


@jit_step
def step(
    target: Target, settings: Settings, state: SolverState, _: tuple[()]
) -> tuple[SolverState, tuple[()]]:
    """By the singular values of the likelihood's gradients at prior draws."""
    gradients = target.create_particles(state.rng.draw_normals(_DRAW_COUNT, target.dim)).gradient
    assert gradients is not None
    # Clipping each norm to the median keeps one extreme draw from hiding the others.
    norms = jnp.linalg.norm(gradients, axis=1)
    gradients *= jnp.nan_to_num(jnp.fmin(jnp.median(norms) / norms, 1.0))[:, None]
    scores = jnp.linalg.svdvals(jnp.linalg.qr(gradients.T, mode="r")) / _DRAW_COUNT**0.5
    threshold = jnp.maximum(
        _MIN_SCORE, _MIN_RELATIVE_SCORE * jnp.finfo(get_float_dtype()).eps * scores[0]
    )
    state = state._replace(rng=state.rng.advance()).add_evaluations(_DRAW_COUNT)
    state = state.set_stage_if(True, Stage.SEARCH)
    return state.set_stage_if(scores[RANK] > threshold, Stage.DIAGONAL_CHAINS), ()
