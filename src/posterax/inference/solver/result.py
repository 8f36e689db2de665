"""The result of `solve`: from the final state to a posterior, or to the reason for a failure."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.inference.inputs import resolve_keep_count
from posterax.inference.precision import RoundingReport, check_outputs
from posterax.inference.solver.driver import NO_DERIVATIVE
from posterax.inference.solver.options import DEFAULT_EVIDENCE_TOL
from posterax.inference.solver.state import LINEAR_METHODS, Criterion, Settings, SolverState, Stage
from posterax.inference.solver.target import Target
from posterax.numerics.compensated import CompensatedSum
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior, build_posterior
from posterax.results.status import ROUNDING_LIMIT, Status, compute_status
from posterax.tracing.cache import jit_model
from posterax.utils.autodiff import forbid_derivative
from posterax.utils.pytree import PyTree, is_traced, unravel_tree
from posterax.utils.validation import get_float_dtype

METHOD_NAMES = {
    "exact": "exact sampling",
    "importance": "importance sampling from the prior",
    "adaptive": "adaptive importance sampling",
    "hmc": "many-chain HMC",
    "tempering": "tempered SMC with HMC moves",
    "pcn": "tempered SMC with pCN moves",
    "cg": "conjugate gradients",
}
_METHODS = list(METHOD_NAMES)
_MAX_DISPLAYED_MASSES = 8
_FAILURE_MESSAGES = {
    Criterion.SEARCH: "the mode search had not finished ({value:.0f} modes so far)",
    Criterion.PLATEAU: (
        "the signal is constant over nearly all of the prior, and none was found that fits the "
        "data, which would raise the log-likelihood by {value:.0f} or more. Narrow the prior, "
        "check the units of y, or mark channels that the model cannot fit as missing"
    ),
    Criterion.MEANS: "the largest mcse / std is {value:.2g}, above tol",
    Criterion.EVIDENCE: "log_evidence_se is {value:.2g}, above evidence_tol",
    Criterion.WEIGHTS: "the weights were rejected (ESS {ess:,.0f}, Pareto k {value:.2f})",
    Criterion.R_HAT: "the Markov chains had not mixed (R-hat {value:.2f})",
    Criterion.DRIFT: "further Markov moves had not been shown to leave the means unchanged",
    Criterion.WARMUP: "the Markov chains were still in warm-up",
    Criterion.LINEAR_SOLVE: (
        "a linear solve had not converged to tol after {value:,.0f} iterations. If the data are "
        "precise, use float64 (jax.config.update('jax_enable_x64', True))"
    ),
    Criterion.MISSED_MASS: (
        "part of the posterior was missed: the log evidence is at least {value:.2g} below that "
        "found from the modes. Leave the choice of method to solve, or raise num_particles"
    ),
}


class Unconverged(NamedTuple):
    """A run's last estimates and draws, whatever its status. They may be arbitrarily wrong."""

    mean: PyTree
    std: PyTree
    mcse: PyTree
    log_evidence: Array
    log_evidence_se: Array
    draws: Ensemble | None


class SolverDiagnostics(NamedTuple):
    method_index: Array
    criterion: Array
    value: Array  # that fails the criterion
    is_evidence_inaccurate: Array
    has_all_modes: Array


@dataclass(eq=False, repr=False)
class SolvePosterior(Posterior):
    """The result of a Monte Carlo method of `solve`. `num_draws` counts evaluations.

    Attributes:
        num_modes: how many modes of non-negligible mass the search found.
        mode_masses: the posterior mass nearest each, descending, and padded with zeros.
    """

    num_modes: Array
    mode_masses: Array
    diagnostics: SolverDiagnostics
    last_estimates: Unconverged

    @property
    def unconverged(self) -> Unconverged:
        """The estimates and draws without the NaN of a failure, for diagnosing it."""
        draws, last = self.draws, self.last_estimates
        if draws is None or last.draws is None:
            return last
        return last._replace(draws=Ensemble.create_unchecked(draws.values, last.draws.log_weights))

    def part(self, name: Hashable) -> Self:
        mean, std, mcse = (field[name] for field in self.last_estimates[:3])
        last = self.last_estimates._replace(mean=mean, std=std, mcse=mcse)
        return super().part(name)._replace(last_estimates=last)

    def row(self, index: Any) -> Self:
        return super().row(index).resolve_method()

    def resolve_method(self) -> Self:
        """With `method` set to the one that ran, if that is known."""
        index = self.diagnostics.method_index
        return self if is_traced(index) or index.ndim else self._replace(method=_METHODS[index])

    def explain_failure(self, row: tuple[int, ...] = ()) -> str:
        status = Status(int(self.status[row]))
        if status not in (Status.BUDGET_SPENT, Status.NOT_CONVERGED):
            return super().explain_failure(row)
        index, criterion, value, *_ = (np.asarray(leaf)[row] for leaf in self.diagnostics)
        cause = _FAILURE_MESSAGES[Criterion(criterion)].format(value=value, ess=self.ess[row])
        count, name = np.asarray(self.num_draws)[row], METHOD_NAMES[_METHODS[index]]
        stage_suffix = "" if criterion in (Criterion.SEARCH, Criterion.PLATEAU) else f" in {name}"
        if status == Status.NOT_CONVERGED:
            message = f"after {count:,} evaluations{stage_suffix}, {cause}."
        else:
            message = (
                f"the budget is too small: after {count:,} evaluations{stage_suffix}, {cause}. "
                "Raise budget or the tolerance, and check that the model can fit these data."
            )
        return f"{message} The posterior's `unconverged` holds the last estimates and draws."

    def _format_headline(self) -> list[str]:
        indices = np.asarray(self.diagnostics.method_index)
        counts = np.bincount(indices.ravel(), minlength=len(_METHODS))
        names = {
            METHOD_NAMES[name]: count for name, count in zip(_METHODS, counts, strict=True) if count
        }
        if indices.ndim:
            joined = ", ".join(f"{count} by {name}" for name, count in names.items())
            return [
                f"Posteriors: {np.sum(self.reliable)} of {indices.size} rows reliable ({joined})"
            ]
        lines = [
            f"Posterior by {next(iter(names))}: {self._format_summary()}",
            super()._format_headline()[1],
        ]
        if self.reliable and np.isnan(float(self.log_evidence)):
            lines[1] = "log evidence not estimated"
        elif self.reliable and self.diagnostics.is_evidence_inaccurate:
            lines[1] += " (less accurate than 0.1: set evidence_tol to require an accuracy)"
        return lines + self._describe_modes()

    def _format_summary(self) -> str:
        nan_count = f" ({self.num_nan:,} NaN)" if self.num_nan else ""
        pareto_k = f", Pareto k {self.pareto_k:.2f}" if np.isfinite(float(self.pareto_k)) else ""
        return f"{self.num_draws:,} evaluations{nan_count}, ESS {self.ess:,.0f}{pareto_k}"

    def _describe_modes(self) -> list[str]:
        count = int(self.num_modes)
        if not self.diagnostics.has_all_modes:
            return ["too many modes to list"]
        if count < 2 or not self.reliable:
            return [f"{count} mode{'s' * (count > 1)} found"] if count else []
        masses = [f"{mass:.3g}" for mass in np.asarray(self.mode_masses)[:count]]
        joined = ", ".join(masses[:_MAX_DISPLAYED_MASSES]) + ", ..." * (
            count > _MAX_DISPLAYED_MASSES
        )
        return [f"{count} modes found, of masses {joined}"]


def finalize_posterior(target: Target, settings: Settings, state: SolverState) -> SolvePosterior:
    likelihood = None if settings.method in LINEAR_METHODS else state.likelihood
    report = target.measure_rounding(likelihood, state.statistics.probes.payload)
    return _assemble_posterior(target.full_inputs.y, settings, state, report, target.use_gradients)


@partial(jit_model, static_argnums=4)
def _assemble_posterior(
    y: Array, settings: Settings, state: SolverState, report: RoundingReport, use_gradients: bool
) -> SolvePosterior:
    state = forbid_derivative(state, NO_DERIVATIVE)
    statistics, estimates = state.statistics, state.estimates
    deficit = state.min_log_evidence - estimates.log_evidence
    has_missed_mass = state.has_missed_mass & (state.is_acceptable | state.is_in_stage(Stage.DONE))
    state = state.set_criterion_if(has_missed_mass, Criterion.MISSED_MASS, deficit)
    is_final = state.is_in_stage(Stage.DONE) | has_missed_mass
    has_weight = (state.min_log_evidence > -jnp.inf) | (statistics.draws.max_log_weight > -jnp.inf)
    max_log_weight = jnp.where(
        statistics.draws.max_log_weight > -jnp.inf, statistics.draws.max_log_weight, 0.0
    )
    is_off_centre = jnp.finfo(get_float_dtype()).eps * abs(max_log_weight) > ROUNDING_LIMIT
    is_searching = state.estimate_stage == Stage.SEARCH.value
    # Markov chains fail on a likelihood with rounding noise: `check_outputs` names that cause.
    uses_markov_chains = state.has_chain_draws | (state.estimate_stage == Stage.SMC.value)
    is_unconverged = ~state.is_acceptable & ~(uses_markov_chains & report.is_likelihood_imprecise)
    status = compute_status(
        {
            Status.INVALID_INPUT: jnp.isinf(y).any() | jnp.isnan(state.likelihood.offset),
            Status.NAN_LIKELIHOOD: (state.nan_count > 0) & ~settings.drop_nan,
            Status.BUDGET_SPENT: is_unconverged & ~is_final,
            Status.NO_LIVE_WEIGHT: ~has_weight,
            Status.LOW_PRECISION: state.is_imprecise | (is_off_centre & ~is_searching),
            Status.NOT_CONVERGED: is_unconverged,
            Status.NONFINITE_VALUES: ~jnp.isfinite(estimates.mean + estimates.std).all(),
        },
        state.status,
    )
    estimates = estimates._replace(
        ess=jnp.where(is_searching, 0.0, statistics.compute_min_ess(estimates))
    )
    draws = Ensemble.create_unchecked(*statistics.sample.get_priority_sample())
    checked_estimates, status, quantity = check_outputs(estimates, status, report, draws)
    mean, std, mcse = (unravel_tree(part, draws.values, 1) for part in estimates[:3])
    keep = resolve_keep_count(settings.keep, statistics.unit.size)
    values, log_weights = jax.tree.map(
        lambda leaf: leaf[: keep + 1], statistics.sample
    ).get_priority_sample()
    weights = Ensemble.create_unchecked(None, log_weights) if keep else None
    masses = jnp.sort(jax.nn.softmax(statistics.mode_log_weights), descending=True)
    is_inaccurate = ~(
        estimates.log_evidence_se <= jnp.maximum(settings.evidence_tol, DEFAULT_EVIDENCE_TOL)
    )
    return build_posterior(
        SolvePosterior,
        checked_estimates,
        status,
        like=draws.values,
        draws=Ensemble.create_unchecked(values, log_weights) if keep else None,
        imprecise_quantity=quantity,
        pareto_k=jnp.where(state.has_independent_draws, statistics.compute_pareto_k(), jnp.nan),
        draw_count=state.evaluation_count,
        nan_count=CompensatedSum.from_value(state.nan_count.astype(float)),
        method=settings.method,
        num_modes=_count_modes(state),
        mode_masses=masses,
        diagnostics=SolverDiagnostics(
            _get_method_index(state, use_gradients),
            state.assessment.criterion,
            state.assessment.diagnostic,
            is_inaccurate,
            state.has_all_modes,
        ),
        last_estimates=Unconverged(
            mean, std, mcse, estimates.log_evidence, estimates.log_evidence_se, weights
        ),
    )


def _count_modes(state: SolverState) -> Array:
    """Draws from the prior are not assigned to modes."""
    return jnp.where(state.estimate_stage == Stage.PRIOR.value, 0, state.mixture.mode_count)


def _get_method_index(state: SolverState, use_gradients: bool) -> Array:
    stage = state.estimate_stage
    conditions = {
        "exact": stage == Stage.EXACT.value,
        "cg": stage == Stage.MATRIX_FREE.value,
        "hmc": state.has_chain_draws,
        "tempering" if use_gradients else "pcn": stage == Stage.SMC.value,
        "importance": state.has_independent_draws & (_count_modes(state) == 0),
    }
    indices = [jnp.int32(_METHODS.index(name)) for name in (*conditions, "adaptive")]
    return jnp.select(list(conditions.values()), indices[:-1], indices[-1])
