"""The precision A = I + B'B of a linear Gaussian posterior, as products with the model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posterax.inference.inputs import InferenceInputs
from posterax.inference.solver.target import Target
from posterax.noise.radial import RadialLikelihood
from posterax.rng.counter import CounterRNG


class LinearSystem(NamedTuple):
    """B is the whitened Jacobian of the signal with respect to z."""

    inputs: InferenceInputs
    likelihood: RadialLikelihood

    @staticmethod
    def from_target(target: Target) -> "LinearSystem":
        assert isinstance(target.likelihood, RadialLikelihood)
        return LinearSystem(target.inputs, target.likelihood)

    def compute_residual(self, z: Array) -> Array:
        signal = self.inputs.problem.predict(z).signal
        return self.likelihood.whitener((self.inputs.y - signal).reshape(1, -1), 0)[0]

    def apply_jacobian(self, z: Array) -> Array:
        return -jax.jvp(self.compute_residual, (jnp.zeros_like(z),), (z,))[1]

    def apply_transpose(self, residual: Array) -> Array:
        origin = jnp.zeros(self.inputs.problem.prior.dim)
        return -jax.vjp(self.compute_residual, origin)[1](residual)[0]

    def apply_precision(self, rows: Array) -> Array:
        return jax.vmap(lambda z: z + self.apply_transpose(self.apply_jacobian(z)))(rows)

    def draw_perturbations(self, rng: CounterRNG, size: int, start: Array | int = 0) -> Array:
        """Right-hand sides of covariance A."""
        dim = self.inputs.problem.prior.dim
        normals = rng.draw_normals(size, dim + self.likelihood.residual.size, start)
        return normals[:, :dim] + jax.vmap(self.apply_transpose)(normals[:, dim:])
