"""Runs all stages of `solve` on one data set, with progress reporting and checkpointing."""

from functools import partial

import jax

from posterax.inference.solver import checkpoint, driver
from posterax.inference.solver.result import SolvePosterior, finalize_posterior
from posterax.inference.solver.state import Settings, SolverState, Stage
from posterax.inference.solver.target import Target
from posterax.runtime.checkpoint import Checkpoint
from posterax.runtime.progress import ProgressCallback
from posterax.utils.pytree import PyTree, is_traced

_STAGE_LABELS = {
    Stage.SEARCH: "mode search",
    Stage.IMPORTANCE: "importance sampling",
    Stage.CHAINS: "HMC",
    Stage.PRIOR: "sampling from the prior",
    Stage.SMC: "SMC",
    Stage.EXACT: "exact sampling",
    Stage.MATRIX_FREE: "conjugate gradients",
    Stage.RANK_TEST: "rank test",
    Stage.DIAGONAL_CHAINS: "HMC",
}


def run_stages(
    target: Target,
    settings: Settings,
    state: SolverState,
    checkpointer: Checkpoint | None = None,
    report_progress: ProgressCallback | None = None,
) -> SolvePosterior:
    saved_stage, reported_count = None, 0
    if checkpointer is not None and checkpointer.position:
        saved_stage, state = (
            checkpointer.position[0],
            checkpoint.restore_state(checkpointer, target, state),
        )

    def on_step(stage: Stage, carry: tuple[SolverState, PyTree], is_last: bool = False) -> None:
        nonlocal reported_count
        if is_traced(carry[0].stage):
            return
        if checkpointer is not None:
            checkpoint.save_state(checkpointer, target, stage, carry, is_last)
        if report_progress is not None and not is_last:
            evaluation_count = int(carry[0].evaluation_count.to_integer())
            report_progress(
                evaluation_count - reported_count,
                partial(_describe_progress, stage, settings, carry[0]),
            )
            reported_count = evaluation_count

    for stage in driver.list_stages(target, settings):
        if not is_traced(state.stage) and int(state.stage) != stage:
            continue
        target = driver.select_target(stage, target, settings, state)
        stage_state = driver.STAGES[stage].init(target, settings, state)
        if checkpointer is not None and stage == saved_stage:
            stage_state = checkpoint.restore_stage_state(checkpointer, stage_state)
        carry = driver.run_stage(
            stage, target, settings, (state, stage_state), partial(on_step, stage)
        )
        on_step(stage, carry, is_last=True)
        state = carry[0]
        if stage == Stage.CHAINS:
            state = driver.handle_chain_failure(target, settings, state)
    if not is_traced(state.stage) and int(state.estimate_stage) == Stage.SMC:
        target = driver.select_target(Stage.SMC, target, settings, state)
    return finalize_posterior(target, settings, state).resolve_method()


def _describe_progress(
    stage: Stage, settings: Settings, state: SolverState
) -> tuple[str, float | None]:
    """Return the bar's label, and the projected evaluation count for its time estimate."""
    if int(state.estimate_stage) != stage or stage == Stage.SEARCH:
        return _STAGE_LABELS[stage], None
    ess = jax.device_get(state.statistics.compute_min_ess(state.estimates))
    total = min(float(state.assessment.projected_cost), float(settings.budget))
    return f"{_STAGE_LABELS[stage]}, ESS {ess:,.0f}", total
