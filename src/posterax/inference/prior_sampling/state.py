"""The streaming state of `importance`, its conversion to a posterior, and merging of runs."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posterax.inference.precision import RoundingReport, check_outputs
from posterax.inference.prior_sampling import wide_pilot
from posterax.inference.prior_sampling.fingerprint import Fingerprint
from posterax.noise.base import Likelihood
from posterax.numerics.compensated import CompensatedSum
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import (
    Posterior,
    build_posterior,
    check_if_concrete,
    mark_transformed,
)
from posterax.results.status import Status, compute_sampling_status, compute_status
from posterax.rng.counter import DrawIndex
from posterax.stats import replicates
from posterax.stats.accumulator import Accumulator
from posterax.stats.pareto import TAIL_SIZE, estimate_pareto_k
from posterax.stats.top_k import TopK
from posterax.utils.pytree import get_array_module

type Accumulators = tuple[Accumulator, Accumulator | None]  # pooled, and per scramble with qmc


def merge_accumulators(a: Accumulators, b: Accumulators) -> Accumulators:
    return jax.tree.map(Accumulator.merge, a, b, is_leaf=lambda node: isinstance(node, Accumulator))


class ImportanceState(NamedTuple):
    """The running statistics of the draws. Their size is independent of the number of draws."""

    accumulator: Accumulator
    scrambles: Accumulator | None  # one accumulator per Sobol scramble
    nan_count: CompensatedSum
    tail: TopK  # the highest-weight draws
    sample: TopK  # a priority sample of the draws

    @staticmethod
    def init(output_count: int, keep: int, scramble_count: int) -> "ImportanceState":
        tail, sample = (TopK.empty(size + 1, DrawIndex.from_int(0)) for size in (TAIL_SIZE, keep))
        per_scramble = Accumulator.empty(output_count, scramble_count) if scramble_count else None
        return ImportanceState(
            Accumulator.empty(output_count),
            per_scramble,
            CompensatedSum.from_value(jnp.zeros(())),
            tail,
            sample,
        )

    def merge(self, other: "ImportanceState", slot_count: int | None = None) -> "ImportanceState":
        """Combine disjoint sets of draws. `slot_count` is the size of the merged sample."""
        return ImportanceState(
            *merge_accumulators(self[:2], other[:2]),
            self.nan_count.add(other.nan_count),
            self.tail.merge(other.tail),
            self.sample.merge(other.sample, slot_count),
        )

    def compute_top_weights(self) -> Array:
        """Return the normalized weights of the highest-weight draws."""
        total = self.accumulator.moments.total.value[0, 0]
        return jnp.exp(self.tail.scores - self.accumulator.max_log_weight) / total

    def shift_log_weights(self, constant: Array) -> "ImportanceState":
        return self._replace(
            accumulator=self.accumulator.shift_log_weights(constant),
            scrambles=self.scrambles and self.scrambles.shift_log_weights(constant[None]),
            tail=self.tail.shift_log_weights(constant),
            sample=self.sample.shift_log_weights(constant),
        )


class RunDiagnostics(NamedTuple):
    """The diagnostics that require the model, computed before it is discarded."""

    has_infinite_data: Array
    is_signal_imprecise: Array
    is_mismatched: Array  # true if incompatible runs were merged
    missed_log_evidence: Array
    rounding: RoundingReport


class ImportanceRun(NamedTuple):
    """A final state, with the data needed to compute its status and to merge it with another."""

    statistics: ImportanceState
    unit: Array
    offset: Array
    likelihood: Likelihood | None  # if stored, gives differences of offsets without cancellation
    fingerprint: Fingerprint
    min_ess: Array
    drop_nan: Array
    diagnostics: RunDiagnostics

    def build_posterior(
        self, streams: Array | None, keep: int, kept_count: int
    ) -> "ImportancePosterior":
        """Compute the posterior. Models with the same shapes share the compiled code."""
        stripped = self._replace(likelihood=None, fingerprint=None)  # type: ignore[arg-type]
        posterior = _compute_posterior(stripped, kept_count)
        return posterior._replace(run=self, streams=streams, keep=keep)


@partial(jax.jit, static_argnums=1)
def _compute_posterior(run: ImportanceRun, kept_count: int) -> "ImportancePosterior":
    statistics, diagnostics = run.statistics, run.diagnostics
    accumulator = statistics.accumulator
    estimates = accumulator.compute_estimates(run.offset, run.unit)
    if statistics.scrambles is not None:
        estimates = replicates.apply_scramble_errors(estimates, statistics.scrambles, run.unit)
    status = compute_sampling_status(
        estimates,
        is_invalid=diagnostics.has_infinite_data | jnp.isnan(run.offset),
        has_nan=(statistics.nan_count.high > 0) & ~run.drop_nan,
        is_imprecise=diagnostics.is_signal_imprecise,
        min_ess=run.min_ess,
    )
    has_missed_mass = wide_pilot.is_significant(diagnostics.missed_log_evidence, estimates)
    status = compute_status(
        {
            Status.NOT_CONVERGED: has_missed_mass,
            Status.INCOMPATIBLE_RUNS: diagnostics.is_mismatched,
        },
        status,
    )
    draws = Ensemble.create_unchecked(
        *jax.tree.map(lambda leaf: leaf[:kept_count], statistics.sample.get_priority_sample())
    )
    estimates, status, quantity = check_outputs(estimates, status, diagnostics.rounding, draws)
    return build_posterior(
        ImportancePosterior,
        estimates,
        status,
        like=draws.values,
        draws=draws if kept_count else None,
        draw_count=accumulator.size,
        nan_count=statistics.nan_count,
        method="importance",
        pareto_k=estimate_pareto_k(statistics.tail.scores, accumulator.size.value),
        imprecise_quantity=quantity,
        run=None,
        streams=None,
        keep=None,
    )


@dataclass(eq=False, repr=False)
class ImportancePosterior(Posterior):
    """The result of `importance`: a `Posterior` that can be merged with other runs.

    Attributes:
        run: the statistics that `merge` combines.
        streams: the random stream of each merged run, to detect a reused key.
        keep: the requested number of kept draws.
    """

    static = ("method", "keep")  # type: ignore[assignment]

    run: ImportanceRun
    streams: Array | None
    keep: int

    def merge(self, other: "ImportancePosterior", *, throw: bool = True) -> "ImportancePosterior":
        """Combine two runs into the result of one run over the draws of both.

        Runs that fail separately with a low effective sample size may be reliable together. The
        merged run uses the smaller `keep`, and the stricter `min_ess` and `drop_nan`.

        Args:
            other: a result of `importance` with the same problem, data and `f`, and another key.
            throw: raise `InferenceError` if the runs are incompatible or the merged run fails.

        Returns:
            The merged `ImportancePosterior`.
        """
        if not isinstance(other, ImportancePosterior):
            raise TypeError(f"other must be a result of importance, got {type(other).__name__}")
        if self.status.ndim or other.status.ndim:
            raise ValueError("merge takes single runs: use jax.vmap to merge batches row by row")
        if self.run.likelihood is None or other.run.likelihood is None:  # a file may omit it
            self, other = (
                post._replace(run=post.run._replace(likelihood=None)) for post in (self, other)
            )
        if self._get_signature() != other._get_signature():
            raise ValueError(
                "the runs differ in their noise, in qmc, or in the shapes of their data or f"
            )
        xp = get_array_module((self.streams, other.streams))
        own_streams, other_streams = xp.asarray(self.streams), xp.asarray(other.streams)
        has_shared_key = (own_streams[:, None] == other_streams[None, :]).all(axis=-1).any()
        keep = min(self.keep, other.keep)
        kept_count = min(keep, sum(len(post.draws or ()) for post in (self, other)))
        merged = _merge_runs(self.run, other.run, has_shared_key, keep, kept_count)
        merged = merged._replace(streams=xp.concatenate([own_streams, other_streams]))
        return check_if_concrete(mark_transformed(merged, self.is_transformed), throw)

    def _get_signature(self) -> object:
        """Return the tree structure, shapes and dtypes, which must be equal to merge runs."""
        leaves, structure = jax.tree.flatten(
            (self.mean, self.run.likelihood, self.run.statistics.scrambles)
        )
        return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


@partial(jax.jit, static_argnums=(3, 4))
def _merge_runs(
    a: ImportanceRun, b: ImportanceRun, has_shared_key: Array, keep: int, kept_count: int
) -> ImportancePosterior:
    # Keep the centre of the run with the higher maximum likelihood.
    use_a = (
        a.offset + a.statistics.accumulator.max_log_weight
        >= b.offset + b.statistics.accumulator.max_log_weight
    )
    offset, likelihood = jax.tree.map(
        partial(jnp.where, use_a), (a.offset, a.likelihood), (b.offset, b.likelihood)
    )

    def recentre_statistics(run: ImportanceRun) -> ImportanceState:
        shift = run.offset - offset if run.likelihood is None else likelihood(run.likelihood.centre)
        return run.statistics.shift_log_weights(jnp.where(jnp.isfinite(shift), shift, 0.0))

    diagnostics = jax.tree.map(jnp.maximum, a.diagnostics, b.diagnostics)
    is_mismatched = (
        diagnostics.is_mismatched | has_shared_key | ~a.fingerprint.matches(b.fingerprint)
    )
    slot_count = min(
        keep + 1, a.statistics.sample.scores.size + b.statistics.sample.scores.size - 1
    )
    return a._replace(
        statistics=recentre_statistics(a).merge(recentre_statistics(b), slot_count),
        offset=offset,
        likelihood=likelihood,
        min_ess=jnp.maximum(a.min_ess, b.min_ess),
        drop_nan=a.drop_nan & b.drop_nan,
        diagnostics=diagnostics._replace(is_mismatched=is_mismatched),
    ).build_posterior(None, keep, kept_count)
