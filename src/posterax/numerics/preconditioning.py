"""Diagonal and low-rank preconditioners for an operator A >= I, from its products alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.numerics.conjugate_gradients import Operator, Preconditioner, solve_rows
from posterax.numerics.low_rank_gaussian import RANK
from posterax.utils.xla import fast_matmul

_PROBE_COUNT, _SCALING_ROUND_COUNT = 16, 4
_MAX_BASIS_ELEMENTS = 2**24  # 64 MiB in float32
_SUBSPACE_ITERATION_COUNT = 2
_SUFFICIENT_ITERATION_COUNT = 12  # below it, another candidate would cost more than it could save
_MAX_TRIAL_ITERATIONS = 500
# Whether each candidate has the diagonal part, and the low-rank part.
_CANDIDATES = (True, False), (False, True), (True, True)
_MIN_BASIS_GAIN = 1.5  # in iterations: the low-rank part makes each about this much slower


class PreconditionerFit(NamedTuple):
    preconditioner: Preconditioner
    iteration_count: Array  # of a trial solve
    product_count: Array  # spent on the fit


def create_identity(dim: int) -> Preconditioner:
    rank = max(1, min(RANK, dim, _MAX_BASIS_ELEMENTS // dim))
    return Preconditioner(jnp.ones(dim), jnp.zeros((rank, dim)), jnp.ones(rank))


def count_max_products(dim: int) -> int:
    rank = jax.eval_shape(lambda: create_identity(dim)).factors.size
    candidate_cost = (_SUBSPACE_ITERATION_COUNT + 1) * rank + _MAX_TRIAL_ITERATIONS
    return _PROBE_COUNT * _SCALING_ROUND_COUNT + len(_CANDIDATES) * candidate_cost


def fit_preconditioner(
    operator: Operator, dim: int, tolerance: Array | float, batch_size: int
) -> PreconditionerFit:
    """Return the candidate that takes the fewest iterations to solve one system to `tolerance`.

    Scaling suits an operator that the prior's basis nearly diagonalizes, as for a blur. It degrades
    one that is the identity plus a low rank, as for a few sensors.
    """
    scale_key, basis_key, trial_key = jax.random.split(jax.random.key(0), 3)

    def apply_in_batches(rows: Array) -> Array:
        size = min(batch_size, len(rows))
        return lax.map(lambda row: operator(row[None])[0], rows, batch_size=size)

    identity = create_identity(dim)
    fitted_scale = _equilibrate(apply_in_batches, dim, scale_key)
    trial = jax.random.normal(trial_key, (1, dim)) / fitted_scale[None]

    def try_candidate(carry: tuple[Array, PreconditionerFit]) -> tuple[Array, PreconditionerFit]:
        index, best = carry
        has_scale, has_basis = jnp.array(_CANDIDATES)[index]
        diagonal = identity._replace(scale=jnp.where(has_scale, fitted_scale, 1.0))
        candidate = lax.cond(
            has_basis, lambda: _deflate(apply_in_batches, diagonal, basis_key), lambda: diagonal
        )
        gain = jnp.where((best.preconditioner.factors == 1).all(), _MIN_BASIS_GAIN, 1.0)
        limit = jnp.where(
            best.iteration_count > _MAX_TRIAL_ITERATIONS,
            _MAX_TRIAL_ITERATIONS,
            (best.iteration_count.astype(float) / gain).astype(jnp.int32),
        )
        solution = solve_rows(operator, candidate, trial, tolerance, limit)
        # If no candidate converges within the limit, the last and most complete one is kept.
        is_better = solution.is_converged[0] | (best.iteration_count > _MAX_TRIAL_ITERATIONS)
        count = solution.iteration_count + (~solution.is_converged[0]).astype(jnp.int32)
        basis_cost = jnp.where(has_basis, (_SUBSPACE_ITERATION_COUNT + 1) * len(identity.basis), 0)
        product_count = best.product_count + solution.iteration_count + basis_cost
        fit = lax.cond(is_better, lambda: PreconditionerFit(candidate, count, count), lambda: best)
        return index + 1, fit._replace(product_count=product_count)

    def should_continue(carry: tuple[Array, PreconditionerFit]) -> Array:
        index, best = carry
        return (index < len(_CANDIDATES)) & (best.iteration_count > _SUFFICIENT_ITERATION_COUNT)

    initial = PreconditionerFit(
        identity,
        jnp.int32(_MAX_TRIAL_ITERATIONS + 1),
        jnp.int32(_PROBE_COUNT * _SCALING_ROUND_COUNT),
    )
    return lax.while_loop(should_continue, try_candidate, (jnp.int32(0), initial))[1]


def _equilibrate(operator: Operator, dim: int, key: Array) -> Array:
    """Scale the rows to unit norm (Bradley and Murray 2011). A diagonal operator becomes I."""

    def update_scale(index: Array, scale: Array) -> Array:
        signs = jax.random.rademacher(jax.random.fold_in(key, index), (_PROBE_COUNT, dim), float)
        rows = scale[None] * operator(scale[None] * signs)
        return scale * jnp.mean(rows**2, axis=0) ** -0.25

    return lax.fori_loop(0, _SCALING_ROUND_COUNT, update_scale, jnp.ones(dim))


def _deflate(operator: Operator, diagonal: Preconditioner, key: Array) -> Preconditioner:
    """Reduce the leading eigenvalues of the scaled operator to the smallest of them, or to one."""
    scale = diagonal.scale[None]

    def apply_excess(rows: Array) -> Array:
        return scale * operator(scale * rows) - rows

    def iterate_subspace(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        basis = jnp.linalg.qr(carry[1].T)[0].T
        return basis, apply_excess(basis)

    start = jax.random.rademacher(key, diagonal.basis.shape, float)
    basis, products = lax.fori_loop(
        0, _SUBSPACE_ITERATION_COUNT + 1, iterate_subspace, (start, start)
    )
    excess, axes = jnp.linalg.eigh(fast_matmul(basis, products.T))
    eigenvalues = 1 + jnp.maximum(excess, 0.0)
    factors = jnp.sqrt(eigenvalues[0] / eigenvalues)
    return diagonal._replace(basis=fast_matmul(axes.T, basis), factors=factors)
