"""Runs the stages in order: in Python on concrete values, and as XLA loops inside `jit`."""

from collections.abc import Callable
from types import ModuleType

import jax.numpy as jnp
from jax import Array

from posterax.inference import precision
from posterax.inference.inputs import InferenceInputs
from posterax.inference.marginalization import MarginalModel
from posterax.inference.solver import (
    adaptive_importance,
    chains,
    diagonal_chains,
    exact_sampling,
    matrix_free_sampling,
    prior_importance,
    rank_test,
    search,
    smc,
)
from posterax.inference.solver.mixture import Mixture
from posterax.inference.solver.objective import get_rank
from posterax.inference.solver.pilot import is_bounded_by_data
from posterax.inference.solver.state import (
    LINEAR_METHODS,
    Assessment,
    Criterion,
    Settings,
    SolverState,
    Stage,
    jit_step,
)
from posterax.inference.solver.statistics import SolverStatistics
from posterax.inference.solver.target import Target
from posterax.numerics.compensated import CompensatedSum
from posterax.results.status import Status
from posterax.rng.counter import CounterRNG, derive_stream
from posterax.runtime import control_flow, platform
from posterax.utils.autodiff import forbid_derivative
from posterax.utils.pytree import PyTree, is_traced

NO_DERIVATIVE = (
    "only the exact method of solve can be differentiated: use importance for gradients, or fit to "
    "maximize the evidence"
)
STAGES: dict[Stage, ModuleType] = {
    Stage.SEARCH: search,
    Stage.IMPORTANCE: adaptive_importance,
    Stage.CHAINS: chains,
    Stage.PRIOR: prior_importance,
    Stage.SMC: smc,
    Stage.EXACT: exact_sampling,
    Stage.MATRIX_FREE: matrix_free_sampling,
    Stage.RANK_TEST: rank_test,
    Stage.DIAGONAL_CHAINS: diagonal_chains,
}
# The mixture's capacity in modes, and the limit on capacity times rank that sets it.
_MIN_SLOT_COUNT, _MAX_SLOT_COUNT, _MAX_SLOT_COORDINATES = 8, 32, 512
_CPU_FACTORIZATION_COUNT = 8  # marginal likelihoods at once, so that their matrices stay in cache


@jit_step
def prepare_solver(inputs: InferenceInputs, settings: Settings) -> tuple[Target, SolverState]:
    is_linear = settings.method in LINEAR_METHODS
    inputs = forbid_derivative(inputs, NO_DERIVATIVE)
    marginal = MarginalModel.from_inputs(inputs) if settings.method == "auto" else None
    target = Target.from_inputs(
        inputs if marginal is None else marginal.build_reduced_inputs(),
        use_gradients=not is_linear and settings.method != "pcn",
    )._replace(marginal=marginal)
    if marginal is not None and platform.is_cpu():
        target = target._replace(chunk_size=min(target.chunk_size, _CPU_FACTORIZATION_COUNT))
    stages = list_stages(target, settings)
    rank = get_rank(target) if Stage.SEARCH in stages else 1
    slot_count = min(max(_MAX_SLOT_COORDINATES // rank, _MIN_SLOT_COUNT), _MAX_SLOT_COUNT)
    slot_count = _MIN_SLOT_COUNT if settings.is_batched else slot_count
    statistics = SolverStatistics.create_empty(inputs, settings.keep, slot_count)
    zero, stage = jnp.zeros(()), jnp.int32(stages[0])
    criterion = Criterion.SEARCH if Stage.SEARCH in stages else Criterion.MEANS
    return target, SolverState(
        stage=stage,
        is_stopped=jnp.array(False),
        status=jnp.int32(Status.OK),
        rng=CounterRNG(derive_stream(inputs.key), jnp.uint32(0)),
        evaluation_count=CompensatedSum.from_value(zero + precision.EVALUATION_COUNT),
        nan_count=jnp.int32(0),
        likelihood=target.likelihood,
        mixture=Mixture.create_empty(target.dim, rank, slot_count),
        has_gradient=jnp.array(False),
        has_all_modes=jnp.array(True),
        is_curved=jnp.array(False),
        min_log_evidence=zero - jnp.inf,
        statistics=statistics,
        estimates=statistics.compute_estimates(),
        estimate_stage=jnp.int32(Stage.SEARCH) if Stage.SEARCH in stages else stage,
        initial_cost=zero,
        mean_cost=zero + jnp.inf,
        assessment=Assessment(jnp.int32(criterion), zero, zero + jnp.inf),
    )


def list_stages(target: Target, settings: Settings) -> list[Stage]:
    if settings.method in LINEAR_METHODS:
        return [Stage.EXACT if settings.method == "exact" else Stage.MATRIX_FREE]
    if not (settings.method in ("auto", "hmc") and rank_test.can_have_high_rank(target)):
        return _list_low_rank_stages(target, settings)
    if target.dim > rank_test.MAX_LOW_RANK_DIM:
        return [Stage.DIAGONAL_CHAINS]
    high_rank_stages = [Stage.DIAGONAL_CHAINS] * (not settings.is_batched)
    return [Stage.RANK_TEST, *high_rank_stages, *_list_low_rank_stages(target, settings)]


def _list_low_rank_stages(target: Target, settings: Settings) -> list[Stage]:
    method = "adaptive" if settings.is_batched else settings.method
    stages = [Stage.SEARCH, Stage.IMPORTANCE]
    stages += [Stage.CHAINS] * (method in ("auto", "hmc") and target.use_gradients)
    stages += [Stage.PRIOR] * (
        method == "importance" or (method == "auto" and Stage.CHAINS in stages)
    )
    return stages + [Stage.SMC] * (method in ("auto", "tempering", "pcn"))


def run_stage(
    stage: Stage,
    target: Target,
    settings: Settings,
    carry: tuple[SolverState, PyTree],
    on_step: Callable[[tuple[SolverState, PyTree]], None] = lambda carry: None,
) -> tuple[SolverState, PyTree]:
    """Repeat the stage's step until the stage changes or the remaining budget is below its cost."""
    module = STAGES[stage]
    cost = module.count_step_cost(target, settings)

    def take_step(carry: tuple[SolverState, PyTree]) -> tuple[SolverState, PyTree]:
        carry = module.step(target, settings, *carry)
        on_step(carry)
        return carry

    def can_step(carry: tuple[SolverState, PyTree]) -> Array:
        state = carry[0]
        return _can_step(
            state.stage, state.is_stopped, state.evaluation_count, settings.budget, int(stage), cost
        )

    return control_flow.run_while(can_step, take_step, carry)


def handle_chain_failure(target: Target, settings: Settings, state: SolverState) -> SolverState:
    """If the chains failed: stop if rounding noise is the cause, or try the prior before SMC."""

    def check_rounding(state: SolverState) -> SolverState:
        z = state.statistics.probes.payload
        report = target.measure_rounding(state.likelihood, z)
        state = state.add_evaluations(precision.EVALUATION_COUNT)
        state = state.set_stage_if(is_bounded_by_data(target), Stage.PRIOR)
        return state.set_stage_if(report.is_likelihood_imprecise, Stage.DONE)

    has_budget = state.get_remaining_budget(settings) >= precision.EVALUATION_COUNT
    has_failed = state.is_in_stage(Stage.SMC) & (state.estimate_stage == Stage.CHAINS.value)
    return control_flow.run_if(has_failed & has_budget, check_rounding, state)


def select_target(stage: Stage, target: Target, settings: Settings, state: SolverState) -> Target:
    """SMC does not compute gradients that the search found to be zero, as for a level set."""
    if stage != Stage.SMC or settings.method != "auto" or is_traced(state.has_gradient):
        return target
    return target._replace(use_gradients=target.use_gradients and bool(state.has_gradient))


@jit_step
def _can_step(
    stage: Array,
    is_stopped: Array,
    evaluation_count: CompensatedSum,
    budget: Array,
    expected_stage: Array,
    cost: Array,
) -> Array:
    has_budget = jnp.asarray(cost, float) <= CompensatedSum.from_value(budget).subtract(
        evaluation_count
    )
    return (stage == jnp.int32(expected_stage)) & ~is_stopped & has_budget
