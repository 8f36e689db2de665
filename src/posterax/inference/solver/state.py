"""The settings and the state that all stages share, and their common stopping rule."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.inference.solver.mixture import Mixture
from posterax.inference.solver.statistics import SolverStatistics
from posterax.noise.base import Likelihood
from posterax.numerics.compensated import CompensatedSum
from posterax.results.status import ROUNDING_LIMIT
from posterax.rng.counter import CounterRNG
from posterax.stats.accumulator import Estimates, safe_divide
from posterax.tracing.cache import jit_model
from posterax.utils.pytree import FrozenPyTree

MIN_PARTICLE_COUNT = 1024
LINEAR_METHODS = "exact", "cg"  # which draw from a linear Gaussian posterior
_MAX_EVIDENCE_COST = 4  # times the cost of the means, unless `evidence_tol` is binding
_MAX_BUDGET_OVERRUN = 4  # of the projected cost, beyond which a run stops early
_MIN_GROUP_ESS = 8  # below it, the standard errors are unreliable
_MAX_PROJECTION_TOL = 0.1  # so that the cost is then projected for an ESS of at least 100
_REFERENCE_MARGIN = 4.5  # standard errors
_ROUNDING_MARGIN = 4  # machine epsilons, of the log evidence


class Stage(IntEnum):
    """Checkpoints store these values."""

    SEARCH = 0
    IMPORTANCE = 1
    CHAINS = 2
    PRIOR = 3
    SMC = 4
    EXACT = 5
    DONE = 6
    MATRIX_FREE = 7
    RANK_TEST = 8
    DIAGONAL_CHAINS = 9


class Criterion(IntEnum):
    """The acceptance criterion that the estimates fail. Checkpoints store these values."""

    NONE = 0
    SEARCH = 1
    PLATEAU = 2
    MEANS = 3
    EVIDENCE = 4
    WEIGHTS = 5
    R_HAT = 6
    DRIFT = 7
    MISSED_MASS = 8
    LINEAR_SOLVE = 9
    WARMUP = 10


@dataclass(eq=False)
class Settings(FrozenPyTree):
    static = ("method", "particle_count", "keep", "is_batched")

    tol: Array
    evidence_tol: Array
    is_evidence_binding: Array | np.bool_
    budget: Array | np.floating
    drop_nan: Array | np.bool_
    method: str
    particle_count: int
    keep: int | None
    is_batched: bool = False  # one row of `solve_batch`, which stops before the Markov chains


class Assessment(NamedTuple):
    criterion: Array
    diagnostic: Array  # the value that fails `criterion`
    projected_cost: Array  # the evaluation count at which all criteria would be met


class SolverState(NamedTuple):
    stage: Array
    is_stopped: Array  # by the budget
    status: Array  # of a stage that determines its own
    rng: CounterRNG
    evaluation_count: CompensatedSum
    nan_count: Array
    likelihood: Likelihood
    mixture: Mixture
    has_gradient: Array
    has_all_modes: Array
    is_curved: Array  # whether a refit has shown a mode to lie on a curved ridge
    min_log_evidence: Array  # a lower confidence bound, from earlier stages
    statistics: SolverStatistics
    estimates: Estimates
    estimate_stage: Array  # the stage that `statistics` and `estimates` come from
    initial_cost: Array  # the evaluation count when `statistics` were last cleared
    mean_cost: Array  # the evaluation count when the means met `tol`
    assessment: Assessment

    def add_evaluations(self, count: Array | int) -> "SolverState":
        total = self.evaluation_count.add(
            CompensatedSum.from_value(jnp.asarray(count).astype(float))
        )
        return self._replace(evaluation_count=total)

    def get_remaining_budget(self, settings: Settings) -> Array:
        return (settings.budget - self.evaluation_count.high) - self.evaluation_count.low

    def is_in_stage(self, stage: Stage) -> Array:
        return self.stage == stage.value

    def set_stage_if(self, condition: Array | bool, stage: Stage) -> "SolverState":
        return self._replace(stage=jnp.where(condition, jnp.int32(stage), self.stage))

    def set_criterion_if(
        self, condition: Array, criterion: Criterion, diagnostic: Array
    ) -> "SolverState":
        new = self.assessment._replace(criterion=jnp.int32(criterion), diagnostic=diagnostic)
        return self._replace(assessment=select_tree(condition, new, self.assessment))

    def clear_statistics_if(self, condition: Array) -> "SolverState":
        return self._replace(
            statistics=self.statistics.clear_if(condition),
            initial_cost=jnp.where(condition, self.evaluation_count.value, self.initial_cost),
        )

    def is_failed(self, settings: Settings) -> Array:
        """Whether a NaN has made the failure of the run certain."""
        has_nan = (self.nan_count > 0) & ~settings.drop_nan
        return has_nan | jnp.isnan(self.likelihood.offset)

    @property
    def is_acceptable(self) -> Array:
        """Whether the estimates meet every binding criterion."""
        return self.assessment.criterion == Criterion.NONE.value

    @property
    def has_independent_draws(self) -> Array:
        """Whether the estimates come from importance sampling."""
        return (self.estimate_stage == Stage.IMPORTANCE.value) | (
            self.estimate_stage == Stage.PRIOR.value
        )

    @property
    def has_chain_draws(self) -> Array:
        """Whether the estimates come from many-chain HMC."""
        return (self.estimate_stage == Stage.CHAINS.value) | (
            self.estimate_stage == Stage.DIAGONAL_CHAINS.value
        )

    @property
    def is_imprecise(self) -> Array:
        return self.likelihood.estimate_rounding_error() > ROUNDING_LIMIT

    @property
    def has_missed_mass(self) -> Array:
        """Missed mass lowers an evidence, and only sampling error raises one."""
        margin = _REFERENCE_MARGIN * self.estimates.log_evidence_se
        return self.estimates.log_evidence + margin < self.min_log_evidence

    def raise_evidence_bound(self, log_evidence: Array, error: Array) -> "SolverState":
        """By Markov's inequality it holds even for an error of one, from one dominant weight."""
        error += _ROUNDING_MARGIN * jnp.finfo(error.dtype).eps * abs(log_evidence)
        bound = log_evidence - _REFERENCE_MARGIN * error * (1 + error)
        return self._replace(min_log_evidence=jnp.fmax(self.min_log_evidence, bound))


def assess_estimates(
    state: SolverState, settings: Settings, stage: Stage, estimates: Estimates
) -> tuple[SolverState, Array]:
    """Record `estimates`, and return whether they need no more work to meet the tolerances."""
    tol, cost = settings.tol, state.evaluation_count.value
    max_error = jnp.maximum(tol * estimates.std, jnp.finfo(tol.dtype).eps * abs(estimates.mean))
    mean_ratio = safe_divide(estimates.mcse, max_error).max() ** 2
    few_groups_ratio = 1 / (estimates.ess * jnp.minimum(tol, _MAX_PROJECTION_TOL) ** 2)
    mean_ratio = jnp.where(estimates.ess >= _MIN_GROUP_ESS, mean_ratio, few_groups_ratio)
    evidence_ratio = (estimates.log_evidence_se / settings.evidence_tol) ** 2

    def project_cost(ratio: Array) -> Array:
        return state.initial_cost + (cost - state.initial_cost) * ratio

    needs_means = mean_ratio > 1  # values that are not finite fail later, with their own status
    mean_cost = jnp.where(needs_means, jnp.inf, jnp.minimum(state.mean_cost, cost))
    max_cost = jnp.minimum(_MAX_EVIDENCE_COST * mean_cost, settings.budget)
    is_required = settings.is_evidence_binding & ~(evidence_ratio <= 1)
    is_within_budget = (evidence_ratio > 1) & (project_cost(evidence_ratio) <= max_cost)
    ratio = jnp.fmax(mean_ratio, jnp.where(is_required, evidence_ratio, 0.0))
    assessment = Assessment(jnp.int32(Criterion.NONE), jnp.zeros(()), project_cost(ratio))
    state = state._replace(
        estimates=estimates,
        estimate_stage=jnp.int32(stage),
        mean_cost=mean_cost,
        assessment=assessment,
    )
    state = state.set_criterion_if(is_required, Criterion.EVIDENCE, estimates.log_evidence_se)
    state = state.set_criterion_if(needs_means, Criterion.MEANS, tol * jnp.sqrt(mean_ratio))
    return state, ~(needs_means | is_required | is_within_budget)


def stop_if_over_budget(state: SolverState, settings: Settings, condition: Array) -> SolverState:
    """`condition` is whether the stage has run long enough to project its cost."""
    is_over_budget = state.assessment.projected_cost > _MAX_BUDGET_OVERRUN * settings.budget
    return state._replace(is_stopped=state.is_stopped | (condition & is_over_budget))


def select_tree[T](condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def jit_step(function: Callable[..., Any], **options: Any) -> Any:
    """`jit_model` with no weak types in the results, so that a loop over it compiles once."""

    @functools.wraps(function)
    def call_function(*arguments: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), function(*arguments))

    return jit_model(call_function, **options)
