"""The ensemble Kalman filter, with inflation and localization, for high-dimensional states."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from posterax.model.state_space import StateSpaceModel, trace_model, validate_observations
from posterax.noise.radial import is_gaussian
from posterax.noise.whitened import compute_whitened_residual
from posterax.noise.whitening import DiagonalWhitening
from posterax.results.ensemble import Ensemble
from posterax.results.status import InferenceError, Status
from posterax.rng.counter import CounterRNG, derive_stream
from posterax.tracing.cache import jit_model
from posterax.utils import validation
from posterax.utils.pytree import PyTree, is_traced, ravel_tree, unravel_tree
from posterax.utils.xla import matmul

_MISFIT_DECAY = 0.8  # of the running sums of squared innovations and of channels, at each step
# The filter has diverged if the first sum exceeds ratio * the second + margin. The ratio allows
# for an underdispersed ensemble, and the margin for chi-square noise with few channels.
_MAX_MISFIT_RATIO, _MISFIT_MARGIN = 3, 40


class EnsembleEstimate(NamedTuple):
    """The result of `ensemble_kalman_filter`. Its Gaussian updates have an unknown error.

    Attributes:
        mean, std: the members' moments at each step.
        log_evidence: the sum of the Gaussian log-densities of the innovations.
        misfit: each step's mean squared innovation, in forecast sds. It should be near one.
        members: the ensemble at the last step.
    """

    mean: PyTree
    std: PyTree
    log_evidence: Array
    misfit: Array
    members: Ensemble


class _Locations(NamedTuple):
    """Coordinates in units of `radius`, one point in each row."""

    augmented: Array  # of the state's entries, and then of the channels
    channels: Array


class _EnsembleState(NamedTuple):
    members: Array  # (members, state entries)
    misfit_sums: Array  # decaying sums of the squared innovations, and of the channel counts


class _StepInfo(NamedTuple):
    mean: Array
    std: Array
    log_evidence: Array
    misfit: Array
    has_diverged: Array


class _Analysis(NamedTuple):
    """The augmented members after an update, and the statistics of the whitened innovations."""

    members: Array
    squared_innovation: Array
    log_det_variance: Array


def ensemble_kalman_filter(
    model: StateSpaceModel,
    ys: Any,
    *,
    key: Array,
    num_members: int = 100,
    inflation: ArrayLike = 1.0,
    locations: tuple[Any, Any] | None = None,
    radius: ArrayLike | None = None,
) -> EnsembleEstimate:
    """Run the serial square-root ensemble Kalman filter of Whitaker and Hamill (2002).

    It forms no covariance matrix.

    Args:
        model: with Gaussian noise that does not depend on the state. The transition and forward
            model may be nonlinear.
        ys, key: as for `particle_filter`.
        num_members: the ensemble size, at least 2.
        inflation: the factor on the members' deviations from their mean after each transition.
        locations: the coordinates of the flattened state's entries, and of the channels, for
            localization. They are needed if `num_members` is below the state's degrees of freedom.
        radius: the distance at which a channel's influence tapers to zero.

    Returns:
        An `EnsembleEstimate`.

    Raises:
        InferenceError: if the filter diverges from the data. Under `jit` the estimates are NaN
            from that step on instead.

    Examples:
        >>> import posterax as pax
        >>> transition = pax.filtering.Transition(lambda x, t: 0.9 * x, pax.noise.Gaussian(0.5))
        >>> noise = pax.noise.Gaussian(0.7)
        >>> model = StateSpaceModel(pax.priors.Normal(), transition, lambda x: x, noise)
        >>> ys = [jnp.nan, 0.5, -0.3, 1.2, 0.8, -0.1]
        >>> ensemble_kalman_filter(model, ys, key=jax.random.key(0)).mean.shape
        (6,)
    """
    model = trace_model(model)
    ys, noise = validate_observations(model, ys), model.problem.noise
    if not is_gaussian(noise):
        raise ValueError(
            "the ensemble Kalman filter needs Gaussian noise that does not depend on the state"
        )
    if (locations is None) != (radius is None):
        raise TypeError("give both locations and radius, or neither")
    coordinates = None
    if locations is not None:
        if not isinstance(noise.whitening, DiagonalWhitening):
            raise ValueError("locations need noise that is independent between channels")
        radius = validation.as_positive_scalar("radius", radius)
        states, channels = (validation.as_finite("locations", part) for part in locations)
        states, channels = (part.reshape(len(part), -1) / radius for part in (states, channels))
        coordinates = _Locations(jnp.concatenate([states, channels]), channels)
    member_count = validation.as_count("num_members", num_members, 2)
    inflation = validation.as_positive_scalar("inflation", inflation)
    result, has_diverged = _run_filter(
        model, ys, validation.as_key(key), inflation, coordinates, member_count
    )
    if not is_traced(has_diverged) and has_diverged.any():
        step = int(has_diverged.argmax())
        raise InferenceError(
            f"at step {step}, the ensemble Kalman filter diverged: "
            f"misfit={result.misfit[step]:.3g}, expected 1. Increase num_members or inflation, or "
            "set locations and radius, and check that the model is finite and can fit these data.",
            Status.NOT_CONVERGED,
        )
    return result


@partial(jit_model, static_argnums=5)
def _run_filter(
    model: StateSpaceModel,
    ys: Array,
    key: Array,
    inflation: Array,
    coordinates: _Locations | None,
    member_count: int,
) -> tuple[EnsembleEstimate, Array]:
    stream = derive_stream(key)
    initial_states = model.sample_initial_states(CounterRNG(stream, jnp.uint32(0)), member_count, 0)
    state_size = jax.vmap(ravel_tree)(initial_states).shape[1]
    if coordinates is not None:
        location_counts = (
            len(coordinates.augmented) - len(coordinates.channels),
            len(coordinates.channels),
        )
        validation.check_same_shape(
            "locations", location_counts, (state_size, ys[0].size), "(entries, channels)"
        )

    def propagate_members(flat: Array, t: Array) -> Array:
        rng = CounterRNG(stream, t.astype(jnp.uint32))
        flat = jax.vmap(ravel_tree)(
            model.sample_next_states(rng, unravel_tree(flat, initial_states, 1), t, 0)
        )
        mean = flat.mean(axis=0, keepdims=True)
        return mean + inflation * (flat - mean)

    def filter_step(
        state: _EnsembleState, inputs: tuple[Array, Array]
    ) -> tuple[_EnsembleState, _StepInfo]:
        y, t = inputs
        problem = model.get_problem(t)
        assert is_gaussian(problem.noise)
        flat = lax.cond(t > 0, lambda: propagate_members(state.members, t), lambda: state.members)
        signals = jax.vmap(lambda x: problem.predict_from_unknown(x).signal)(
            unravel_tree(flat, initial_states, 1)
        )
        whiten, _ = compute_whitened_residual(problem.noise.whitening, y, y)
        residuals = whiten((signals - y[None]).reshape(member_count, -1), 0)
        augmented, squared_innovation, log_det_variance = _update_members(
            jnp.concatenate([flat, residuals], axis=1), state_size, coordinates
        )
        channel_count, members = whiten.dimension.astype(float), augmented[:, :state_size]
        deviance = squared_innovation + channel_count * jnp.log(2 * jnp.pi) + log_det_variance
        sums = _MISFIT_DECAY * state.misfit_sums + jnp.stack([squared_innovation, channel_count])
        is_tracking = sums[0] <= _MAX_MISFIT_RATIO * sums[1] + _MISFIT_MARGIN
        info = _StepInfo(
            mean=members.mean(axis=0),
            std=members.std(axis=0, ddof=1),
            log_evidence=-deviance / 2 - whiten.log_det,
            misfit=squared_innovation / channel_count,
            has_diverged=~is_tracking | ~jnp.isfinite(members.sum()),
        )
        return _EnsembleState(members, sums), info

    initial = _EnsembleState(jax.vmap(ravel_tree)(initial_states), jnp.zeros(2))
    final, infos = lax.scan(filter_step, initial, (ys, jnp.arange(len(ys), dtype=jnp.int32)))
    nan_mask = jnp.where(jnp.cumsum(infos.has_diverged) > 0, jnp.nan, 1.0)
    mean, std = (
        unravel_tree(part * nan_mask[:, None], initial_states, 1)
        for part in (infos.mean, infos.std)
    )
    members = Ensemble.create_unchecked(
        unravel_tree(final.members, initial_states, 1), jnp.zeros(member_count) * nan_mask[-1]
    )
    log_evidence = infos.log_evidence.sum() * nan_mask[-1]
    return EnsembleEstimate(mean, std, log_evidence, infos.misfit, members), infos.has_diverged


def _update_members(members: Array, state_size: int, coordinates: _Locations | None) -> _Analysis:
    """Assimilate the channels one at a time.

    Columns from `state_size` on are whitened residuals, each observed as zero with unit noise.
    """
    member_count, mean = len(members), members.mean(axis=0)

    def assimilate_channel(
        state: tuple[Array, Array], i: Array
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        mean, anomalies = state
        channel_anomalies, innovation = anomalies[:, state_size + i], -mean[state_size + i]
        variance = matmul(channel_anomalies, channel_anomalies) / (member_count - 1) + 1
        gain = matmul(channel_anomalies, anomalies) / ((member_count - 1) * variance)
        if coordinates is not None:
            distances = jnp.linalg.norm(
                coordinates.augmented - coordinates.channels[i][None], axis=1
            )
            gain *= _compute_taper(distances)
        anomalies -= (channel_anomalies / (1 + lax.rsqrt(variance)))[:, None] * gain[None]
        return (mean + gain * innovation, anomalies), (innovation**2 / variance, jnp.log(variance))

    channels = jnp.arange(members.shape[1] - state_size)
    (mean, anomalies), (squares, log_variances) = lax.scan(
        assimilate_channel, (mean, members - mean[None]), channels
    )
    return _Analysis(mean[None] + anomalies, squares.sum(), log_variances.sum())


def _compute_taper(distance: Array) -> Array:
    """Evaluate Gaspari and Cohn's correlation function, which is zero from `distance` 1 on."""
    r = 2 * distance
    near = 1 + r**2 * (-5 / 3 + r * (5 / 8 + r * (1 / 2 - r / 4)))
    far = (2 - r) ** 4 * (r**2 + 2 * r - 0.5) / (12 * jnp.maximum(r, 1))
    return jnp.where(r < 1, near, jnp.where(r < 2, far, 0.0))
