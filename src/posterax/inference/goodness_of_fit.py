"""Goodness-of-fit p-values for the rows of `weigh` and `solve_batch`.

Both compare a misfit with the distribution that the noise gives it at the true signal. A posterior
draw and the data have the joint distribution of the truth and the data, so a draw's misfit has
exactly that distribution, and the minimum over a table is smaller.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import Array, lax

from posterax.inference.solver.batch import BatchInputs, Rows, RowSource
from posterax.inference.table.finalize import TablePosterior
from posterax.inference.table.observations import Observations
from posterax.noise.base import ArrayOrNumPy, Noise
from posterax.noise.misfit_tail import compute_misfit_tail, compute_signal_tail
from posterax.noise.whitened import WhitenedNoise
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior
from posterax.results.status import Status
from posterax.runtime import platform
from posterax.tracing.cache import jit_model
from posterax.utils import validation
from posterax.utils.pytree import PyTree, get_array_module, unflatten_like
from posterax.utils.xla import next_power_of_two

_BLOCK_ELEMENTS = 2**22  # of the data that are read at once
_MAX_BLOCK_ROWS = 2**16
_DRAW_BLOCK_ROWS = 256  # each evaluates the forward model


def add_table_p_values(posterior: TablePosterior, observations: Observations) -> TablePosterior:
    """Set `p_value` from `best_misfit`, which is also defined where the weights collapsed."""
    xp = get_array_module((posterior, observations))
    misfits = posterior.best_misfit if xp is np else lax.stop_gradient(posterior.best_misfit)
    status, shape = xp.asarray(posterior.status), tuple(observations.ys.shape[1:])
    is_invalid = (status == Status.INVALID_INPUT.value) | (status == Status.NAN_LIKELIHOOD.value)
    misfits = xp.where(is_invalid, xp.nan, xp.asarray(misfits)).ravel()
    noise = observations.noise if xp is np else lax.stop_gradient(observations.noise)
    size = observations.size
    if xp is np:
        size = max(1, min(_BLOCK_ELEMENTS // math.prod(shape), _MAX_BLOCK_ROWS))
    blocks = []
    for start in range(0, observations.size, size):
        ys = observations.read(start, start + size)[0].reshape(-1, *shape)
        ys = ys if xp is np else lax.stop_gradient(ys)
        blocks.append(compute_misfit_tail(noise, ys, misfits[start : start + size]))
    p_values = xp.concatenate(blocks).astype(validation.get_float_dtype()).reshape(status.shape)
    return posterior._replace(p_value=jax.device_put(p_values))


def require_draw(batch: BatchInputs) -> BatchInputs:
    """Keep at least one draw of x for each row, which `add_draw_p_values` needs."""
    if batch.template.f is not None or batch.settings.keep:
        return batch
    return batch._replace(settings=batch.settings._replace(keep=1))


def restore_rows(like: Posterior, leaves: list[np.ndarray]) -> Posterior:
    """Unflatten a checkpoint's rows. If they were stored without draws, theirs have no weight."""
    if len(leaves) == len(jax.tree.leaves(like)):
        return unflatten_like(like, leaves)
    stored = unflatten_like(_remove_draws(like), leaves)

    def restore_node(template: PyTree, node: PyTree) -> PyTree:
        if not _is_ensemble(template):
            return node
        draws = jax.tree.map(lambda leaf: leaf[:1].repeat(len(stored.status), 0), template)
        return draws._replace(log_weights=np.full_like(draws.log_weights, np.nan))

    return jax.tree.map(restore_node, like, stored, is_leaf=_is_ensemble)


def add_draw_p_values(
    posterior: Posterior, batch: BatchInputs, source: RowSource, keep: int | None
) -> Posterior:
    """Set `p_value` from each row's first draw, and remove the draws if `keep` is 0.

    `posterior` holds NumPy arrays. Its draws are in priority order, so the first is distributed
    as the posterior, whatever the weights.
    """
    row_count, draws = len(posterior.status), posterior.draws
    p_values = np.full(row_count, np.nan, validation.get_float_dtype())
    if batch.template.f is None:
        assert draws is not None
        size = min(next_power_of_two(row_count), _DRAW_BLOCK_ROWS)
        for start in range(0, row_count, size):
            indices = np.arange(start, start + size).clip(max=row_count - 1)
            xs = jax.tree.map(lambda leaf, indices=indices: leaf[indices, 0], draws.values)
            p_values[indices] = _compute_draw_p_values(batch, source.read_rows(start, size), xs)
        p_values[~np.isfinite(np.asarray(draws.log_weights)[:, 0])] = np.nan
    return (posterior if keep else _remove_draws(posterior))._replace(p_value=p_values)


def _compute_draw_p_values(batch: BatchInputs, rows: Rows, xs: PyTree) -> ArrayOrNumPy:
    """Where the rows share one distribution, evaluate it on the host, which compiles nothing."""
    noise = batch.template.problem.noise
    if batch.build is not None or not isinstance(noise, WhitenedNoise):
        return _evaluate_draws(compute_signal_tail, batch, rows, xs)
    misfits = _evaluate_draws(type(noise).compute_misfit, batch, rows, xs)
    return compute_misfit_tail(noise, np.asarray(rows.y), misfits)


@partial(jit_model, static_argnums=0)
def _evaluate_draws(
    function: Callable[[Noise, Array, Array], Array], batch: BatchInputs, rows: Rows, xs: PyTree
) -> Array:
    """Compute `function(noise, y, signal)` for each row, at its draw in `xs`."""

    def evaluate_row(row: Rows, x: PyTree) -> Array:
        _, signal, noise = batch.build_row_inputs(row).problem.predict_from_unknown(x)
        return function(noise, row.y, signal)

    if platform.is_cpu():
        return lax.map(lambda operands: evaluate_row(*operands), (rows, xs))
    return jax.vmap(evaluate_row)(rows, xs)


def _is_ensemble(node: PyTree) -> bool:
    return isinstance(node, Ensemble)


def _remove_draws(posterior: Posterior) -> Posterior:
    return jax.tree.map(
        lambda node: None if _is_ensemble(node) else node, posterior, is_leaf=_is_ensemble
    )
