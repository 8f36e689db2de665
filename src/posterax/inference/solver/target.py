"""The log-likelihood of a batch of white noise, and its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from posterax.inference import precision
from posterax.inference.inputs import InferenceInputs
from posterax.inference.marginalization import MarginalModel
from posterax.noise.base import Likelihood, validate_data_and_signal
from posterax.numerics.kinks import smooth_kinks
from posterax.rng.counter import CounterRNG
from posterax.runtime import platform, sharding
from posterax.runtime.executor import Step, TracedExecutor, select_executor
from posterax.runtime.jaxpr_analysis import has_reverse_only_rule, infer_layout
from posterax.stats.accumulator import mask_nan_log_weights
from posterax.tracing.cache import jit_model
from posterax.utils.pytree import FrozenPyTree, PyTree
from posterax.utils.xla import ceil_divide, next_power_of_two

_CPU_ARRAY_SIZE = 2**21  # elements of the largest intermediate array in one chunk
_MAX_GRADIENT = 1e30  # a larger component counts as not finite
_UNLIMITED_CHUNK_SIZE = 2**30


class Particles(NamedTuple):
    z: Array
    log_likelihood: Array  # minus the likelihood's offset; -inf for NaN
    gradient: Array | None


def concatenate_particles(parts: tuple[Particles, ...]) -> Particles:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def split_in_halves[T](tree: T) -> tuple[T, T]:
    first, second = (jax.tree.map(lambda leaf, i=i: jnp.split(leaf, 2)[i], tree) for i in (0, 1))
    return first, second


@dataclass(eq=False)
class Target(FrozenPyTree):
    """The density N(z; 0, I) exp(log_likelihood(z))."""

    static = ("chunk_size", "use_gradients", "has_forward_mode", "mesh")

    inputs: InferenceInputs
    likelihood: Likelihood
    chunk_size: int  # how many rows to vectorize at once
    use_gradients: bool
    has_forward_mode: bool
    mesh: Mesh | None = None
    kink_width: Array | None = None  # over which gradients are smoothed, in scales of the density
    marginal: MarginalModel | None = None  # if set, `inputs` is its problem for the hyperparameters

    @staticmethod
    def from_inputs(inputs: InferenceInputs, use_gradients: bool) -> "Target":
        """Centred on the data. `use_gradients` is cleared if JAX cannot differentiate the model."""
        dim = inputs.problem.prior.dim
        prediction = inputs.problem.predict(jnp.zeros(dim))
        validate_data_and_signal(inputs.y, prediction.signal, "the result of forward")
        likelihood = inputs.problem.centre_likelihood(inputs.y, prediction.noise, inputs.y)
        target = Target(inputs, likelihood, _UNLIMITED_CHUNK_SIZE, False, False)

        def measure_width(function: Callable[[Array], Array]) -> int:
            return infer_layout(lambda size: (function(jnp.zeros((size, dim))),)).width

        try:
            width = use_gradients and measure_width(lambda z: target._differentiate_chunk(z)[1])
        except (NotImplementedError, TypeError, ValueError):
            width = use_gradients = False
        width = width or measure_width(lambda z: target._evaluate_chunk(z)[:, None])
        jaxpr = jax.make_jaxpr(lambda z: inputs.problem.predict(z).signal)(jnp.zeros(dim))
        capacity = _CPU_ARRAY_SIZE if platform.is_cpu() else platform.get_max_array_size()
        return target._replace(
            chunk_size=next_power_of_two(capacity // width),
            use_gradients=use_gradients,
            has_forward_mode=use_gradients and not has_reverse_only_rule(jaxpr),
        )

    @property
    def dim(self) -> int:
        return self.inputs.problem.prior.dim

    @property
    def full_inputs(self) -> InferenceInputs:
        """The caller's inputs, which give the outputs."""
        return self.inputs if self.marginal is None else self.marginal.inputs

    def complete_draws(self, z: Array, rng: CounterRNG) -> Array:
        """Return the white noise of `full_inputs`, and draw its integrated part from `rng`."""
        return z if self.marginal is None else self.marginal.complete_draws(z, rng, self.chunk_size)

    def measure_rounding(self, likelihood: Likelihood | None, z: Array) -> precision.RoundingReport:
        """At complete draws `z`."""
        return precision.measure_rounding(
            self.full_inputs, likelihood if self.marginal is None else None, z
        )

    def with_likelihood(self, likelihood: Likelihood) -> "Target":
        return self._replace(likelihood=likelihood)

    def centre_at(self, z: Array) -> "Target":
        """The same density up to a constant, most accurate near z. It costs one evaluation."""
        _, signal, noise = self.inputs.problem.predict(z)
        likelihood = self.inputs.problem.centre_likelihood(self.inputs.y, noise, signal)
        return self.with_likelihood(likelihood)

    def compute_log_likelihood(self, z: Array) -> Array:
        """Return the log-likelihood of each row of `z`, with NaN not masked."""
        return self._map_chunks(Target._evaluate_chunk, z)

    def predict(self, z: Array) -> Array:
        """`Problem.compute_likelihood_input` of each row: the flat signal, for fixed noise."""
        return self._map_chunks(Target._predict_chunk, z)

    def create_particles(self, z: Array) -> Particles:
        if not self.use_gradients:
            return Particles(z, mask_nan_log_weights(self.compute_log_likelihood(z)), None)
        value, gradient = self._map_chunks(Target._differentiate_chunk, z)
        return Particles(z, mask_nan_log_weights(value), sanitize_gradient(gradient))

    def _predict_chunk(self, z: Array) -> Array:
        problem, y = self.inputs.problem, self.inputs.y
        return jax.vmap(lambda z: problem.compute_likelihood_input(y, problem.predict(z)))(z)

    def _evaluate_chunk(self, z: Array) -> Array:
        return self.inputs.problem.compute_log_weights(self.likelihood, self._predict_chunk(z), 0)

    def _differentiate_chunk(self, z: Array) -> tuple[Array, Array]:
        with smooth_kinks(self.kink_width):
            value, pullback = jax.vjp(self._evaluate_chunk, z)
        return value, pullback(jnp.ones_like(value))[0]

    def _map_chunks[T](self, function: Callable[["Target", Array], T], z: Array) -> T:
        """Map `function` over the rows of `z`: sharded over devices, and in chunks on each."""
        device_count = 1 if self.mesh is None else self.mesh.size
        if device_count == 1 and len(z) <= self.chunk_size:
            return function(self, z)
        size = min(self.chunk_size, ceil_divide(len(z), device_count))
        padded = jnp.pad(z, ((0, -len(z) % (size * device_count)), (0, 0)), "edge")
        chunks = padded.reshape(-1, size, self.dim)
        if self.mesh is None:
            results = lax.map(partial(function, self), chunks)
        else:
            results = sharding.map_shards(self.mesh, function, self, chunks)
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[: len(z)], results)


def map_halves(
    target: Target, step: Step, shared: PyTree, inputs: Sequence[PyTree]
) -> list[PyTree]:
    """Run a stateless executor step on each half of a population, on two threads if possible."""
    if target.mesh is not None:  # all devices must run their collectives in one order
        return _map_in_order(step, shared, inputs)
    return select_executor((shared, inputs), None).map(step, shared, inputs)


@partial(jit_model, static_argnums=0)
def _map_in_order(step: Step, shared: PyTree, inputs: Sequence[PyTree]) -> list[PyTree]:
    return TracedExecutor(None).map(step, shared, inputs)


def sanitize_gradient(gradient: Array) -> Array:
    """Zero where it is not finite. HMC is valid under any force that depends on position alone."""
    return jnp.where(abs(gradient) < _MAX_GRADIENT, gradient, 0.0)
