"""One independent replicate of the bootstrap particle filter: resample, propagate, reweight."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.filtering import lag
from posterax.filtering.batch_means import BATCH_COUNT, BatchMeans
from posterax.inference.inputs import estimate_output_unit
from posterax.model.state_space import StateSpaceModel
from posterax.noise.base import Likelihood
from posterax.numerics.compensated import CompensatedSum
from posterax.results.status import RECENTRING_THRESHOLD, ROUNDING_LIMIT
from posterax.rng.counter import CounterRNG
from posterax.runtime import control_flow, platform
from posterax.stats import resampling
from posterax.stats.accumulator import Accumulator, mask_nan_log_weights
from posterax.stats.replicates import compute_replicate_variance
from posterax.tracing.user_code import as_real_arrays, compute_output
from posterax.utils.autodiff import replace_tangent
from posterax.utils.pytree import PyTree, ravel_tree
from posterax.utils.xla import fast_matmul

# BATCH_COUNT times the sum of the groups' squared fractions. Above it, ancestor groups are reset.
_MAX_GROUP_IMBALANCE = 1.5


class FilterConfig(NamedTuple):
    """The model, the output function and the resampling threshold of a particle filter."""

    model: StateSpaceModel
    f: Callable[[PyTree], PyTree] | None
    resample_below: Array  # a threshold on ESS / particle count

    def compute_output(self, x: PyTree) -> PyTree:
        return compute_output(self.f, x)

    def compute_example_output(self) -> PyTree:
        prior = self.model.problem.prior
        return self.compute_output(as_real_arrays("initial", prior(jnp.full(prior.dim, 0.5))))

    def estimate_unit(self) -> Array:
        prior = self.model.problem.prior
        return estimate_output_unit(
            lambda z: self.compute_output(as_real_arrays("initial", prior(z))), prior.dim
        )

    @property
    def particle_axis(self) -> int:
        """The axis of the states that indexes the particles."""
        prior = self.model.problem.prior
        state_size = jax.eval_shape(
            lambda: ravel_tree(as_real_arrays("initial", prior(jnp.zeros(prior.dim))))
        ).size
        return -platform.choose_batch_axis(state_size)


class StepInfo(NamedTuple):
    """The statistics of one replicate at one step."""

    outputs: BatchMeans
    states: BatchMeans | None  # None if the states are the outputs
    offset: Array  # the constant omitted from the log-weights
    nan_count: Array
    is_imprecise: Array
    excess_variance: Array  # after the resampling that began the step

    @property
    def state_moments(self) -> Accumulator:
        return (self.outputs if self.states is None else self.states).accumulator


class _LogLikelihoods(NamedTuple):
    """The particles' log-likelihoods are `relative + offset`."""

    relative: Array
    offset: Array
    rounding_error: Array


class FilterReplicate(NamedTuple):
    """The state of one bootstrap filter.

    An ancestor group holds the descendants of one batch at some earlier step. The variance of the
    groups' weight fractions is the relative variance that the evidence has gained since then (Chan
    and Lai 2013). The groups are reset to equal batches before any can become empty.
    """

    states: PyTree
    log_weights: Array
    log_mean_weight: Array  # the next step subtracts it, which saves a pass over the weights
    ess: Array
    log_evidence: CompensatedSum
    group_edges: Array
    accumulated_variance: Array  # of the log evidence, up to the last reset of the groups
    excess_variance: Array  # see `lag`
    rng: CounterRNG

    @staticmethod
    def from_prior(config: FilterConfig, rng: CounterRNG, size: int) -> "FilterReplicate":
        """Draw `size` equally weighted particles from the initial distribution."""
        zero = jnp.zeros(())
        return FilterReplicate(
            states=config.model.sample_initial_states(rng, size, config.particle_axis),
            log_weights=jnp.zeros(size),
            log_mean_weight=zero,
            ess=zero + size,
            log_evidence=CompensatedSum.from_value(zero),
            group_edges=_make_equal_groups(size),
            accumulated_variance=zero,
            excess_variance=zero,
            rng=rng.advance(),
        )

    @property
    def normalized_log_weights(self) -> Array:
        """The log of weights whose mean is one."""
        return self.log_weights - self.log_mean_weight

    def resample(self, config: FilterConfig) -> tuple["FilterReplicate", Array]:
        """Resample if the ESS is below the threshold. Also return the ancestor indices."""
        size = self.log_weights.size
        is_due = self.ess < config.resample_below * size

        def resample_particles(
            unchanged: tuple[FilterReplicate, Array],
        ) -> tuple[FilterReplicate, Array]:
            old = unchanged[0]
            log_weights = old.normalized_log_weights
            cumulative_counts = resampling.compute_cumulative_counts(
                old.rng.draw_uint32(), lax.stop_gradient(log_weights), size
            )
            ancestors = resampling.compute_ancestors(cumulative_counts, size)
            edges = jnp.where(
                old.group_edges > 0, jnp.minimum(cumulative_counts[old.group_edges - 1], size), 0
            )
            fractions = jnp.diff(edges).astype(float) / size
            should_reset = BATCH_COUNT * jnp.sum(fractions**2) > _MAX_GROUP_IMBALANCE
            excess = old.compute_excess(_compute_group_variance(fractions))
            reset_variance = jnp.where(should_reset, _compute_group_variance(fractions), 0.0)
            # Resampling preserves the weights' derivatives (Scibior and Wood 2021).
            ancestor_log_weights = _gather_particles(log_weights, ancestors, 0)
            new = old._replace(
                states=jax.tree.map(
                    lambda leaf: _gather_particles(leaf, ancestors, config.particle_axis),
                    old.states,
                ),
                log_weights=replace_tangent(jnp.zeros(size), ancestor_log_weights),
                log_mean_weight=jnp.zeros(()),
                group_edges=jnp.where(should_reset, _make_equal_groups(size), edges),
                accumulated_variance=old.accumulated_variance + reset_variance,
                excess_variance=excess,
            )
            return jax.tree.map(
                lambda a, b: a if a is b else jnp.where(is_due, a, b), (new, ancestors), unchanged
            )

        return control_flow.update_if(
            is_due, resample_particles, (self, jnp.arange(size, dtype=jnp.int32))
        )

    def propagate(self, config: FilterConfig, t: Array) -> "FilterReplicate":
        """Apply the transition to step `t`. At step 0, keep the initial states."""
        next_states = config.model.sample_next_states(
            self.rng.advance(), self.states, jnp.maximum(t, 1), config.particle_axis
        )
        # A branch would leave XLA free to transpose the states.
        states = jax.tree.map(lambda a, b: jnp.where(t > 0, a, b), next_states, self.states)
        return self._replace(states=states, rng=self.rng.advance(2))

    def reweight(
        self, config: FilterConfig, y: Array, t: Array
    ) -> tuple["FilterReplicate", StepInfo]:
        """Multiply the weights by the likelihood of step `t`, and update the ESS and evidence."""
        log_likelihoods, offset, is_imprecise = _compute_log_likelihoods(config, self.states, y, t)
        log_weights = self.normalized_log_weights + mask_nan_log_weights(log_likelihoods)
        is_nan = jnp.where(log_likelihoods < jnp.inf, 0.0, 1.0)
        nan_count = (
            fast_matmul(is_nan, jnp.ones(log_likelihoods.size))
            if platform.is_cpu()
            else is_nan.sum()
        )
        output_batches, state_batches = _compute_batch_means(config, self.states, log_weights), None
        if config.f is not None:
            state_batches = _compute_batch_means(
                config._replace(f=None), *lax.stop_gradient((self.states, log_weights))
            )
        info = StepInfo(
            output_batches, state_batches, offset, nan_count, is_imprecise, self.excess_variance
        )
        estimates = output_batches.accumulator.compute_estimates()
        log_mean_weight = jnp.where(
            jnp.isfinite(estimates.log_evidence), estimates.log_evidence, 0.0
        )
        log_evidence = self.log_evidence.add(CompensatedSum.from_value(offset))
        log_evidence = log_evidence.add(CompensatedSum.from_value(log_mean_weight))
        ess = lax.stop_gradient(estimates.ess)
        updated = self._replace(log_weights=log_weights, log_mean_weight=log_mean_weight)
        return updated._replace(ess=ess, log_evidence=log_evidence), info

    def compute_excess(self, group_variance: Array) -> Array:
        """Compute `excess_variance` after a resampling that leaves `group_variance`."""
        size = self.log_weights.size
        fractions = jnp.diff(self.group_edges).astype(float) / size
        gain = group_variance - _compute_group_variance(fractions)
        max_weight = jnp.exp(self.normalized_log_weights.max()) / size
        return lag.update_excess(self.excess_variance, gain, self.ess, max_weight)

    def compute_variances(self, resample_below: Array | float) -> tuple[Array, Array]:
        """Return the log evidence's variance, and `excess_variance` after any due resampling."""
        weights = jnp.exp(lax.stop_gradient(self.normalized_log_weights))
        indices = jnp.arange(weights.size, dtype=jnp.int32)
        cumulative_weights = lax.map(
            lambda edge: jnp.where(indices < edge, weights, 0.0).sum(), self.group_edges
        )
        variance = _compute_group_variance(jnp.diff(cumulative_weights) / cumulative_weights[-1])
        is_due = self.ess < resample_below * weights.size
        excess = jnp.where(is_due, self.compute_excess(variance), self.excess_variance)
        return self.accumulated_variance + variance, excess


def advance_replicate(
    config: FilterConfig, replicate: FilterReplicate, y: Array, t: Array
) -> tuple[FilterReplicate, StepInfo]:
    """Assimilate the observation `y` of step `t`."""
    return replicate.resample(config)[0].propagate(config, t).reweight(config, y, t)


def _compute_log_likelihoods(
    config: FilterConfig, states: PyTree, y: Array, t: Array
) -> tuple[Array, Array, Array]:
    """Return the log-likelihoods minus an offset, the offset, and whether they are imprecise."""
    problem, eps = config.model.get_problem(t), jnp.finfo(y.dtype).eps
    axis = platform.choose_batch_axis(y.size)
    evaluate = jax.vmap(
        lambda x: problem.compute_likelihood_input(y, problem.predict_from_unknown(x)),
        config.particle_axis,
        axis,
    )
    evaluated = evaluate(states)

    def evaluate_likelihood(likelihood: Likelihood) -> _LogLikelihoods:
        relative = problem.compute_log_weights(likelihood, evaluated, axis)
        best = jnp.max(mask_nan_log_weights(lax.stop_gradient(relative)))
        error = jnp.maximum(
            likelihood.estimate_rounding_error(), eps * abs(jnp.nan_to_num(best, neginf=0))
        )
        return _LogLikelihoods(relative, likelihood.offset, lax.stop_gradient(error))

    def recentre_on_best(initial: _LogLikelihoods) -> _LogLikelihoods:
        best_index = jnp.argmax(mask_nan_log_weights(initial.relative))
        _, signal, noise = problem.predict_from_unknown(
            jax.tree.map(lambda leaf: jnp.take(leaf, best_index, config.particle_axis), states)
        )
        return evaluate_likelihood(problem.centre_likelihood(y, noise, signal))

    first_state = jax.tree.map(lambda leaf: jnp.take(leaf, 0, config.particle_axis), states)
    noise = problem.predict_from_unknown(first_state).noise
    initial = evaluate_likelihood(problem.centre_likelihood(y, noise, y))
    needs_recentring = initial.rounding_error > RECENTRING_THRESHOLD
    relative, offset, error = control_flow.update_if(needs_recentring, recentre_on_best, initial)
    is_missing = jnp.isnan(y).all()
    return (
        jnp.where(is_missing, 0.0, relative),
        jnp.where(is_missing, 0.0, offset),
        ~is_missing & (error > ROUNDING_LIMIT),
    )


def _compute_batch_means(config: FilterConfig, states: PyTree, log_weights: Array) -> BatchMeans:
    values = jax.vmap(lambda x: ravel_tree(config.compute_output(x)), config.particle_axis, 1)(
        states
    )
    return BatchMeans.from_particles(log_weights, values / config.estimate_unit()[:, None])


def _gather_particles(leaf: Array, indices: Array, axis: int) -> Array:
    def gather(rows: Array) -> Array:
        return rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

    if axis == 0:
        return gather(leaf)
    return jnp.stack([gather(row) for row in leaf.reshape(-1, indices.size)]).reshape(leaf.shape)


def _make_equal_groups(size: int) -> Array:
    return jnp.arange(BATCH_COUNT + 1, dtype=jnp.int32) * (size // BATCH_COUNT)


def _compute_group_variance(fractions: Array) -> Array:
    return compute_replicate_variance(fractions - 1 / BATCH_COUNT)
