"""`weigh`: importance reweighting of one table of simulations for many observations."""

from collections.abc import Mapping
from os import PathLike

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from posterax.inference.goodness_of_fit import add_table_p_values
from posterax.inference.table import eager_driver, traced_driver
from posterax.inference.table.finalize import (
    KeptDraws,
    OutputSummary,
    TablePosterior,
    assemble_posterior,
)
from posterax.inference.table.joint_inputs import (
    as_sliceable_parts,
    build_joint_observations,
    flatten_rows,
)
from posterax.inference.table.observations import Observations
from posterax.inference.table.plan import TablePlan
from posterax.inference.table.residency import Sliceable
from posterax.inference.table.source import Table
from posterax.noise.base import Noise
from posterax.results.posterior import check_if_concrete
from posterax.results.status import ImpreciseQuantity
from posterax.runtime import sharding
from posterax.runtime.executor import select_executor
from posterax.tracing.program import find_program_keys
from posterax.utils import validation
from posterax.utils.data_layout import DataLayout
from posterax.utils.pytree import PyTree


def weigh(
    signals: Sliceable,
    values: PyTree,
    noise: Noise | Mapping[str, Noise],
    ys: Sliceable,
    *,
    log_weights: Sliceable | None = None,
    keep: int = 0,
    key: Array | None = None,
    min_ess: float = 30,
    throw: bool = True,
    progress: bool = True,
    mesh: Mesh | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> TablePosterior:
    """Compute a posterior for each observation by reweighting one table of simulations.

    This is self-normalized importance sampling over the table's (signal, value) pairs:

        E[value | y] = sum_i w_i values[i] / sum_i w_i,    w_i = p(y | signals[i]) prior_i

    Every array may be any object that slices like one (a memmap, h5py, zarr), and is read in
    blocks. For joint data, `signals`, `noise` and `ys` are dicts with the same keys.

    Args:
        signals: the table's N signals, of shape (N, channels).
        values: the quantities to estimate, of shape (N, ...), or a pytree of such arrays. See
            `classes` for labels.
        noise: the noise model. Its scale may also have shape (B, channels) or (B, 1), for each
            observation. If B equals the number of channels, a per-channel scale must have shape
            (1, channels).
        ys: one observation, or B of them with shape (B, channels). NaN marks a missing value.
        log_weights: log prior weights of the table's rows, up to a constant.
        keep: the number of equally weighted posterior draws to keep for each observation.
        key: the PRNG key for sampling those draws. The default is a fixed key.
        min_ess: the minimum effective sample size. An observation with less fails.
        throw: whether to raise `InferenceError` if a single observation fails, and to warn once
            if observations of a batch do. Either way their estimates are NaN, and `status` gives
            the reason. The warning also counts poor fits (see `Posterior.p_value`).
        progress: whether to show a progress bar once a run has lasted two seconds.
        mesh: a one-axis device mesh to shard the table over. It does not change the estimates.
        checkpoint: a file path for saving progress. The same call resumes from it.

    Returns:
        A `TablePosterior`. For B observations, each of its arrays has a leading axis of length B.

    Examples:
        >>> import posterax as pax
        >>> problem = pax.Problem(pax.priors.Gaussian([0], 1), [[1]], pax.noise.Gaussian(1))
        >>> signals, values = problem.tabulate(jax.random.key(0), 100_000)
        >>> posterior = weigh(signals, values, problem.noise, [[1], [-2], [3]])
        >>> [round(float(mean), 1) for mean in posterior.mean[:, 0]]
        [0.5, -1.0, 1.5]
    """
    if isinstance(signals, Mapping):
        layout = DataLayout("signals", as_sliceable_parts("signals", signals), batch_ndim=1)
        table = Table.from_arrays(flatten_rows("signals", signals, layout), values, log_weights)
        flat_ys = flatten_rows("ys", ys, layout, allow_single=True)
        observations = build_joint_observations(flat_ys, noise, layout)
    elif isinstance(noise, Mapping) or isinstance(ys, Mapping):
        raise TypeError("noise or ys is a dict, so signals must be a dict with the same keys")
    else:
        table = Table.from_arrays(signals, values, log_weights)
        observations = Observations.from_inputs(ys, noise, tuple(table.signals.shape[1:]))
    key = validation.as_key_or_default(key)
    keep = validation.as_count("keep", keep, minimum=0)
    threshold = validation.as_threshold("min_ess", min_ess)
    executor = select_executor((table, observations, key, threshold), sharding.validate_mesh(mesh))
    plan = TablePlan.from_inputs(table, observations, key, keep, threshold, executor)

    kept_draws = None
    if executor.is_traced:
        if checkpoint is not None:
            raise TypeError("checkpoint requires concrete arrays: call weigh outside jit and vmap")
        if not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(table)):
            table.check_finite()
        result, draw_log_weights = traced_driver.run_plan(plan)
        if result.sampled_indices is not None:
            all_values, indices = table.read_rows(0, table.row_count).values, result.sampled_indices
            draw_values = jax.tree.map(lambda leaf: jnp.asarray(leaf)[indices], all_values)
            kept_draws = KeptDraws(draw_values, draw_log_weights)
    else:
        result = eager_driver.run_plan(plan, progress, checkpoint)
        if result.sampled_indices is not None:
            kept_draws = KeptDraws(table.read_values(result.sampled_indices), None)

    is_custom_noise = find_program_keys(observations.noise) and observations.scale is None
    posterior = assemble_posterior(
        result,
        table.read_rows(0, 1).values,
        kept_draws,
        plan.log_weight_summary and plan.log_weight_summary.log_mean_square,
        OutputSummary(plan.origins, plan.is_underflowing, table.read_value_sample()),
        rounded_quantity=int(
            ImpreciseQuantity.LIKELIHOOD if is_custom_noise else ImpreciseQuantity.SIGNAL
        ),
        row_count=table.row_count,
        is_single=observations.is_single,
    )
    return check_if_concrete(add_table_p_values(posterior, observations), throw)
