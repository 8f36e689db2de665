"""State-space models: `StateSpaceModel`, and `Transition` for additive process noise."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from posterax.model.components import Matrix
from posterax.model.problem import Forward, NoiseOrFunction, Problem
from posterax.model.time_varying import StepArguments, TimeVarying
from posterax.noise.adapter import from_numpyro
from posterax.noise.base import Noise
from posterax.noise.radial import is_gaussian
from posterax.priors.adapter import as_prior
from posterax.priors.base import Prior
from posterax.rng.counter import CounterRNG
from posterax.rng.prng_impl import call_with_key, map_with_keys
from posterax.tracing.cache import jit_model
from posterax.tracing.program import get_abstract_array, jit_retracing, trace_function
from posterax.tracing.user_code import as_real_arrays, call_scalar, call_traced, trace_if_user_code
from posterax.utils import validation
from posterax.utils.numpyro_compat import is_distribution
from posterax.utils.pytree import FrozenPyTree, PyTree, Static, as_pytree_function, is_traced


class Transition(FrozenPyTree):
    """A transition with additive process noise, supported by every filter and smoother.

        x_t = mean(x_(t-1), t) + disturbance

    Args:
        mean: a JAX function of the previous state and the new step's index t, or a matrix.
        disturbance: a noise model, which gives the transition a density, or a prior, whose draws
            are added. A prior may be singular, or a pytree with the state's structure.

    Examples:
        >>> import posterax as pax
        >>> transition = Transition(lambda x, t: x / 2, pax.noise.Gaussian(0.1))
        >>> transition.mean(4.0, 1)
        2.0
    """

    def __init__(
        self, mean: Callable[[PyTree, Array], PyTree] | ArrayLike, disturbance: Noise | Prior
    ) -> None:
        disturbance = from_numpyro(disturbance) if is_distribution(disturbance) else disturbance
        if not isinstance(disturbance, Noise | Prior):
            raise TypeError(f"disturbance must be a noise or a prior, got {disturbance!r:.60}")
        self.mean_fn = as_pytree_function("mean", mean if callable(mean) else Matrix(mean, "mean"))
        self.disturbance = disturbance

    def mean(self, x: PyTree, t: Array) -> PyTree:
        """Evaluate the deterministic part of step `t` at the previous state `x`."""
        arguments = (x,) if isinstance(self.mean_fn, Matrix) else (x, t)
        result = call_traced("mean", self.mean_fn, *arguments)
        return (
            result.reshape(x.shape)
            if isinstance(self.mean_fn, Matrix) and result.size == x.size
            else result
        )

    def __call__(self, key: Array, x: PyTree, t: Array) -> PyTree:
        """Sample the state at step `t`, given the previous state `x`."""
        if isinstance(self.disturbance, Noise):
            return self.disturbance.sample(key, self.mean(x, t))
        return self.apply_white_noise(jax.random.normal(key, (self.disturbance.dim,)), x, t)

    def get_white_noise_dim(self, x: PyTree) -> int | None:
        """Return the length of one step's white noise, or None for a non-Gaussian `Noise`."""
        if isinstance(self.disturbance, Prior):
            return self.disturbance.dim
        return (
            sum(leaf.size for leaf in jax.tree.leaves(x)) if is_gaussian(self.disturbance) else None
        )

    def apply_white_noise(self, z: Array, x: PyTree, t: Array) -> PyTree:
        """Compute the state at step `t` from the previous state `x` and the white noise `z`."""
        mean, disturbance = self.mean(x, t), self.disturbance
        if isinstance(disturbance, Prior):
            return jax.tree.map(jnp.add, mean, disturbance.transform(z))
        assert is_gaussian(disturbance)
        if not isinstance(mean, Array):
            raise TypeError("a Noise disturbance needs an array state: use a Prior for a pytree")
        disturbance.whitening.check_shape(mean.shape)
        return mean + disturbance.whitening.colour_noise(z).reshape(mean.shape)

    def log_density(self, next_state: PyTree, x: PyTree, t: Array) -> Array:
        """Compute log p(next_state | x) at step `t`. The disturbance must be a `Noise`."""
        assert isinstance(self.disturbance, Noise)
        return self.disturbance.log_density(next_state, self.mean(x, t))


class StateSpaceModel(FrozenPyTree):
    """A hidden Markov model with states x_t and observations y_t.

        x_0 ~ initial,    x_t = transition(key, x_(t-1), t),    y_t = forward(x_t) + noise

    Args:
        initial: the prior of x_0, the state at the first observation.
        transition: a `Transition`, or any JAX function (key, x, t) that samples x_t given x_(t-1).
        forward: a JAX function from one state to a signal, a matrix, or a `TimeVarying`.
        noise: the observation noise, a function of the state that returns it, or a `TimeVarying`.
            For joint data, `forward` and `noise` are as in `Problem`, and `ys` is a dict.
        transition_density: the function (x_t, x_(t-1), t) -> log p(x_t | x_(t-1)). Only smoothing
            needs it. A `Transition` whose disturbance is a noise model supplies it.

    Examples:
        >>> import posterax as pax
        >>> walk = Transition(lambda x, t: x, pax.noise.Gaussian(0.1))
        >>> model = StateSpaceModel(pax.priors.Normal(), walk, jnp.exp, pax.noise.Laplace(0.1))
        >>> states, ys = model.simulate(jax.random.key(0), 50)
        >>> ys.shape
        (50,)
    """

    static = ("step_count",)

    def __init__(
        self,
        initial: Prior,
        transition: Callable[[Array, PyTree, Array], PyTree],
        forward: Forward | TimeVarying | Mapping[str, Forward | TimeVarying],
        noise: NoiseOrFunction | TimeVarying | Mapping[str, NoiseOrFunction | TimeVarying],
        *,
        transition_density: Callable[[PyTree, PyTree, Array], Array] | None = None,
    ) -> None:
        initial, arguments = as_prior("initial", initial), StepArguments(forward, noise)
        varying_parts = arguments.find_varying_parts()
        # Step 0 gives the prior, the shapes and the type of the noise. See `get_problem`.
        self.problem = Problem(
            initial, *(arguments.bind_step(jnp.int32(0)) if varying_parts else (forward, noise))
        )
        # None, `StepArguments`, or after tracing a function from t to a `Problem` with no prior.
        self.varying: Any = arguments.adopt_constant_parts(self.problem) if varying_parts else None
        self.step_count = min(filter(None, (p.step_count for p in varying_parts)), default=None)
        self.transition = as_pytree_function("transition", transition)
        if transition_density is not None:
            transition_density = as_pytree_function("transition_density", transition_density)
        elif isinstance(transition, Transition) and isinstance(transition.disturbance, Noise):
            transition_density = jax.tree_util.Partial(Transition.log_density, transition)
        self.transition_density = transition_density

    def simulate(self, key: Array, steps: int) -> tuple[PyTree, PyTree]:
        """Sample a trajectory of states, and its observations.

        Args:
            key: a JAX random key.
            steps: the number of time steps.

        Returns:
            The pair (states, ys), each with a leading axis of length `steps`.
        """
        key, steps = validation.as_key(key), validation.as_count("steps", steps)
        if self.step_count is not None and steps > self.step_count:
            raise ValueError(f"steps is {steps}, but {_describe_step_limit(self)}")
        return _simulate(self, key, steps)

    def get_problem(self, t: Array) -> Problem:
        """Return the forward model and the noise of step `t`, with the initial state's prior."""
        if self.varying is None:
            return self.problem
        if isinstance(self.varying, StepArguments):
            return Problem(self.problem.prior, *self.varying.bind_step(t))
        return self.varying(t)._replace(prior=self.problem.prior)

    def trace_user_code(self, has_density: bool = False) -> "StateSpaceModel":
        """Return the model for inference, with the user's functions replaced by fresh traces."""
        problem, transition = self.problem.trace_user_code(), self.transition
        x, t = problem.prior.get_abstract_draw(), get_abstract_array((), jnp.int32)
        if isinstance(transition, Transition) and transition.get_white_noise_dim(x):
            disturbance = transition.disturbance
            transition = transition._replace(
                mean_fn=trace_if_user_code(partial(call_traced, "mean"), transition.mean_fn, x, t),
                disturbance=disturbance.trace_user_code()
                if isinstance(disturbance, Prior)
                else disturbance.trace_user_code(jax.tree.leaves(x)[0].shape),
            )
        else:
            key_data = get_abstract_array((2,), jnp.uint32)
            transition = trace_function(
                _sample_transition_from_key_data, transition, key_data, x, t
            )
        density = self.transition_density if has_density else None
        density = trace_if_user_code(partial(call_scalar, "transition_density"), density, x, x, t)
        varying = self.varying
        if isinstance(varying, StepArguments):
            varying = trace_function(partial(_trace_step_problem, problem.prior), varying, t)
        return self._replace(
            problem=problem, varying=varying, transition=transition, transition_density=density
        )

    def sample_initial_states(self, rng: CounterRNG, size: int, axis: int) -> PyTree:
        """Sample `size` initial states, stacked along `axis`."""
        prior = self.problem.prior
        states = jax.vmap(prior, axis, axis)(rng.draw_normals(size, prior.dim, axis=axis))
        return jax.tree.map(_drop_weak_type, as_real_arrays("initial", states))

    def sample_next_states(self, rng: CounterRNG, states: PyTree, t: Array, axis: int) -> PyTree:
        """Propagate `states`, stacked along `axis`, to step `t`. Call `trace_user_code` first."""
        size, transition = jax.tree.leaves(states)[0].shape[axis], self.transition
        state_spec = jax.eval_shape(
            partial(jax.tree.map, lambda leaf: jnp.take(leaf, 0, axis)), states
        )
        if isinstance(transition, Transition) and (
            dim := transition.get_white_noise_dim(state_spec)
        ):
            z = rng.draw_normals(size, dim, axis=axis)
            return jax.vmap(
                lambda z, x: _validate_next_state(x, transition.apply_white_noise(z, x, t)),
                axis,
                axis,
            )(z, states)

        return map_with_keys(lambda key_data, x: transition(key_data, x, t), rng, states, axis)


def trace_model(model: object, has_density: bool = False) -> StateSpaceModel:
    """Check the type of `model`, and trace its user code."""
    if not isinstance(model, StateSpaceModel):
        raise TypeError(f"model must be a posterax.StateSpaceModel, got {type(model).__name__}")
    return model.trace_user_code(has_density)


def flatten_observations(model: StateSpaceModel, ys: Any, name: str) -> Array:
    """Convert `ys` to an array for a traced model. Joint data are concatenated on the last axis."""
    if model.problem.layout is None and not isinstance(ys, Mapping):
        return validation.as_observations(name, ys)
    # Without the noise's check of missing values: a filter can skip a whole step under any noise.
    return model.problem._replace(noise=None).validate_data(ys)


def validate_observations(model: StateSpaceModel, ys: Any) -> Array:
    """Validate a whole series `ys`, with time on the first axis, against a traced model."""
    return validate_steps(model, flatten_observations(model, ys, "ys"), "ys", 0)


def validate_steps(model: StateSpaceModel, ys: Array, name: str, first_step: Array | int) -> Array:
    """Validate the shape and the length of flat observations that start at `first_step`."""
    shape = get_signal_shape(model).value
    if ys.shape[1:] != shape or ys.ndim == 0:
        raise ValueError(
            f"{name} has shape {ys.shape}: expected one row for each step, of the shape {shape} "
            "that forward returns (use jax.vmap for many series)"
        )
    if model.step_count is None:
        return ys
    if is_traced((ys, first_step)):  # an infinite observation gives the status INVALID_INPUT
        is_beyond = first_step + jnp.arange(len(ys), dtype=jnp.int32) >= model.step_count
        return jnp.where(is_beyond.reshape(-1, *[1] * len(shape)) & ~jnp.isnan(ys), jnp.inf, ys)
    observed_rows = np.nonzero(~np.isnan(np.asarray(ys)))[0]
    if observed_rows.size and (step := int(first_step) + observed_rows[-1]) >= model.step_count:
        raise ValueError(f"{name} has data at step {step}, but {_describe_step_limit(model)}")
    return ys


@jit_model
def get_signal_shape(model: StateSpaceModel) -> Static:
    return Static(model.problem.predict(jnp.zeros(model.problem.prior.dim)).signal.shape)


def _describe_step_limit(model: StateSpaceModel) -> str:
    return f"the values of a TimeVarying have only {model.step_count} rows, one for each step"


def _trace_step_problem(prior: Prior, arguments: StepArguments, t: Array) -> Problem:
    return Problem(prior, *arguments.bind_step(t)).trace_user_code()._replace(prior=None)


def _sample_transition_from_key_data(
    transition: Callable[[Array, PyTree, Array], PyTree], key_data: Array, x: PyTree, t: Array
) -> PyTree:
    return call_with_key(
        lambda key: _validate_next_state(x, call_traced("transition", transition, key, x, t)),
        key_data,
    )


def _drop_weak_type(leaf: Array) -> Array:
    return leaf.astype(leaf.dtype)


def _validate_next_state(state: PyTree, next_state: PyTree) -> PyTree:
    """Return `next_state` as arrays, if its structure, shapes and dtypes match `state`."""
    next_state = as_real_arrays("transition", next_state)
    old_types, new_types = (
        jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", x) for x in (state, next_state)
    )
    if old_types != new_types:
        raise ValueError(
            "transition must preserve the structure, shapes and dtypes of the state: "
            f"it maps {old_types} to {new_types}"
        )
    return jax.tree.map(_drop_weak_type, next_state)


@partial(jit_retracing, static_argnums=[2])
def _simulate(model: StateSpaceModel, key: Array, steps: int) -> tuple[PyTree, PyTree]:
    def simulate_step(x: PyTree, t: Array) -> tuple[PyTree, tuple[PyTree, Array]]:
        noise_key, transition_key = jax.random.split(jax.random.fold_in(key, t + 1))
        _, signal, noise = model.get_problem(t).predict_from_unknown(x)
        next_state = _validate_next_state(
            x, call_traced("transition", model.transition, transition_key, x, t + 1)
        )
        return next_state, (x, noise.sample(noise_key, signal))

    prior = model.problem.prior
    initial_state = as_real_arrays(
        "initial", prior(jax.random.normal(jax.random.fold_in(key, 0), (prior.dim,)))
    )
    states, ys = lax.scan(simulate_step, initial_state, jnp.arange(steps, dtype=jnp.int32))[1]
    return states, model.problem.unravel_data(ys)
