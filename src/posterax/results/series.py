"""`SeriesPosterior`, the result of the filters and smoothers."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.numerics.compensated import CompensatedSum
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior, build_posterior
from posterax.results.status import EXPLANATIONS, ImpreciseQuantity, Status, add_failure
from posterax.stats.accumulator import Estimates
from posterax.utils.pytree import PyTree

_EXPLANATIONS = EXPLANATIONS | {
    Status.COLLAPSED: (
        "the particles collapsed: {num_draws:,} of them have an effective sample size of "
        "{ess:.1f}, below min_ess. Use more particles. If that observation is an outlier, or is "
        "far more precise than the forecast, use a noise with heavier tails, or mark it as "
        "missing. If a component of the state is nearly constant, it now descends from a few "
        "ancestors: increase its transition noise, or make it a parameter and compare evidences."
    ),
    Status.NOT_CONVERGED: (
        "the particles begin to lag behind the data: those that carry the weight descend from "
        "fewer than min_ess ancestors. The state jumps or drifts further than the transition "
        "expects. Give the transition more noise or heavier tails, or use more particles."
    ),
    Status.NAN_LIKELIHOOD: (
        "the likelihood is NaN or +inf at {num_nan:,} particles: the transition, the forward "
        "model or the noise fails there."
    ),
}


class StepFailure(NamedTuple):
    """The first failure of a filter."""

    status: Array
    step: Array  # -1 if no step has failed


@dataclass(eq=False, repr=False)
class SeriesPosterior(Posterior):
    """A `Posterior` whose `mean`, `std`, `mcse` and `ess` have a leading time axis.

    `log_evidence` is that of all the data so far, and `draws` are of the last step, or for a
    smoother whole paths. `pareto_k` is NaN.

    Attributes:
        failed_step: the first step that failed, or -1. A filter's earlier estimates stay valid.
        first_step: the step index of row 0.
    """

    failed_step: Array
    first_step: Array

    @staticmethod
    def from_steps(
        steps: Estimates,
        statuses: Array,
        like: PyTree,
        *,
        method: str,
        draws: tuple[PyTree, Array] | None,
        rounding: tuple[Array, Array],
        is_causal: bool = True,
        particle_count: int = 0,
        nan_count: Array | float = 0.0,
        first_step: Array | int = 0,
        earlier_failure: StepFailure | None = None,
    ) -> "SeriesPosterior":
        """Assemble the result from the estimates and status of each step.

        Args:
            steps: estimates with a leading time axis, and the total log evidence.
            statuses: one for each step.
            like: one output, which gives `mean` its structure.
            method: the name of the filter or smoother.
            draws: the values and log-weights to keep.
            rounding: whether the last step is imprecise, and in which quantity. If it is, every
                step is NaN.
            is_causal: whether estimates before a failure stay finite.
            particle_count: the total over all replicates.
            nan_count: the number of NaN likelihoods at each step.
            first_step: the step index of row 0.
            earlier_failure: from the steps before `first_step`.
        """
        is_imprecise = rounding[0] & (statuses == Status.OK.value).all()
        statuses = add_failure(statuses, Status.LOW_PRECISION, is_imprecise)
        quantity = jnp.where(is_imprecise, rounding[1], ImpreciseQuantity.SIGNAL.value)
        failed_row = jnp.argmax(statuses != Status.OK.value).astype(jnp.int32)
        status = statuses[failed_row]
        failed_step = jnp.where(status == Status.OK.value, -1, first_step + failed_row)
        if earlier_failure is not None:
            status, failed_step = (
                jnp.where(earlier_failure.step >= 0, *pair)
                for pair in zip(earlier_failure, (status, failed_step), strict=True)
            )
        is_before_failure = first_step + jnp.arange(len(statuses), dtype=jnp.int32) < failed_step
        step_statuses = jnp.where(is_before_failure & is_causal, jnp.int32(Status.OK), status)
        return build_posterior(
            SeriesPosterior,
            steps,
            status,
            like=jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype), like
            ),
            step_statuses=step_statuses,
            imprecise_quantity=quantity,
            draws=Ensemble.create_unchecked(*draws) if draws else None,
            draw_count=CompensatedSum.from_count(particle_count),
            nan_count=CompensatedSum.from_value(
                jnp.broadcast_to(nan_count, statuses.shape)[failed_row].astype(float)
            ),
            method=method,
            failed_step=failed_step,
            first_step=jnp.asarray(first_step, jnp.int32),
        )

    @property
    def steps(self) -> np.ndarray:
        """The step index of each row."""
        return np.min(np.asarray(self.first_step)) + np.arange(self.ess.shape[-1])

    def explain_failure(self, row: tuple[int, ...] = ()) -> str:
        step, first_step = int(self.failed_step[row]), int(self.first_step[row])
        status = Status(int(self.status[row]))
        if step < first_step:
            return f"the filter has already failed at step {step} ({status.name}): call init again."
        counts = {name: np.asarray(getattr(self, name))[row] for name in ("num_draws", "num_nan")}
        ess = self.ess[row][step - first_step]
        rounding = self._describe_rounding(self.imprecise_quantity[row][step - first_step])
        return f"at step {step}, " + _EXPLANATIONS[status].format(ess=ess, **counts, **rounding)

    def _format_summary(self) -> str:
        return f"{self.ess.size:,} steps, minimum ESS {np.min(self.ess):,.0f}"
