"""Integrates out the unknowns in which a problem is linear and Gaussian, given hyperparameters."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from posterax import noise, priors
from posterax.inference.inputs import InferenceInputs
from posterax.inference.linear_gaussian import LinearGaussianPosterior
from posterax.model.problem import Problem
from posterax.noise.radial import is_gaussian
from posterax.rng.counter import CounterRNG
from posterax.tracing.linearity import find_nonlinear_entries, fix_entries
from posterax.utils.pytree import FrozenPyTree

_MAX_HYPERPARAMETER_COUNT = 8
_MIN_LINEAR_COUNT = 16  # fewer cost less to sample than to integrate out
_MAX_FACTORIZATION_COST = 2**26  # the larger dimension times the square of the smaller


@dataclass(eq=False)
class MarginalModel(FrozenPyTree):
    """`hyper_indices` are the entries of z that are sampled. The others are Gaussian given them."""

    static = ("hyper_indices",)

    inputs: InferenceInputs
    hyper_indices: tuple[int, ...]

    @staticmethod
    def from_inputs(inputs: InferenceInputs) -> "MarginalModel | None":
        """Return None unless the structure is provable, and its factorization is affordable."""
        problem, origin = inputs.problem, jnp.zeros(inputs.problem.prior.dim)
        small, large = sorted([origin.size, inputs.y.size])
        if origin.size <= _MIN_LINEAR_COUNT or large * small**2 > _MAX_FACTORIZATION_COST:
            return None
        if not is_gaussian(jax.eval_shape(lambda z: problem.predict(z).noise, origin)):
            return None
        indices = find_nonlinear_entries(lambda z: problem.predict(z)[1:], origin)
        if not 0 < indices.size <= min(_MAX_HYPERPARAMETER_COUNT, origin.size - _MIN_LINEAR_COUNT):
            return None
        return MarginalModel(inputs, tuple(indices.tolist()))

    @property
    def linear_count(self) -> int:
        return self.inputs.problem.prior.dim - len(self.hyper_indices)

    def build_reduced_inputs(self) -> InferenceInputs:
        """The problem for the hyperparameters alone: no data, and the marginal as a factor."""
        base = priors.Normal(size=len(self.hyper_indices))
        prior = priors.Reweighted(base, Partial(_compute_log_marginal, self))
        problem = Problem(prior, np.zeros((1, base.dim)), noise.Gaussian(1.0))
        return InferenceInputs(
            problem.trace_user_code(), jnp.full(1, jnp.nan), None, self.inputs.key
        )

    def condition(self, hyper: Array) -> LinearGaussianPosterior:
        problem = self.inputs.problem
        origin = self.join_parts(hyper, jnp.zeros(self.linear_count))
        compute_signal = fix_entries(
            lambda z: problem.predict(z).signal, origin, np.array(self.hyper_indices)
        )
        conditional = problem._replace(
            prior=priors.Normal(size=self.linear_count),
            forward=lambda linear: compute_signal(self.join_parts(hyper, linear)),
            noise=problem.predict(origin).noise,
        )
        return LinearGaussianPosterior.from_problem(conditional, self.inputs.y)

    def join_parts(self, hyper: Array, linear: Array) -> Array:
        """Interleave the hyperparameters and the linear entries into z."""
        starts = np.array(self.hyper_indices) - np.arange(hyper.size)
        first, *others = jnp.split(linear, starts)
        pairs = zip(jnp.split(hyper, hyper.size), others, strict=True)
        parts = [first, *(part for pair in pairs for part in pair)]
        return jnp.concatenate([part for part in parts if part.size])

    def complete_draws(self, hyper: Array, rng: CounterRNG, chunk_size: int) -> Array:
        """Draw z given each row of `hyper`."""

        def complete_draw(row: tuple[Array, Array]) -> Array:
            return self.join_parts(row[0], self.condition(row[0])(row[1]))

        noise_dim = jax.eval_shape(self.condition, hyper[0]).noise_dim
        rows = hyper, rng.draw_normals(len(hyper), noise_dim)
        return lax.map(complete_draw, rows, batch_size=min(chunk_size, len(hyper)))


def _compute_log_marginal(model: MarginalModel, hyper: Array) -> Array:
    return model.condition(hyper).log_evidence
