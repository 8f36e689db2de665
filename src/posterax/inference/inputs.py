"""The validated inputs of an inference call: problem, data, output function and random key."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.model.problem import Data, Problem
from posterax.runtime import platform
from posterax.stats.accumulator import estimate_unit
from posterax.tracing.user_code import as_real_arrays, compute_output, trace_if_user_code
from posterax.utils import validation
from posterax.utils.pytree import PyTree, as_pytree_function, ravel_tree

_DEFAULT_KEEP = 2000
_MAX_KEPT_ELEMENTS = 2**26  # 256 MiB of kept draws in float32
_UNIT_PROBE_POINTS = 0.5, -0.5, 1.0, -1.0, 0.1  # typical white noise values of both signs


class InferenceInputs(NamedTuple):
    """The inputs that all inference methods share, with user code traced into pytrees."""

    problem: Problem
    y: Array
    f: Callable[[PyTree], PyTree] | None
    key: Array

    @staticmethod
    def from_arguments(
        problem: Problem, y: Data, f: Callable[[PyTree], PyTree] | None, key: Array
    ) -> "InferenceInputs":
        """Validate the arguments of a public call and trace the user code in them."""
        if not isinstance(problem, Problem):
            raise TypeError(f"problem must be a posterax.Problem, got {type(problem).__name__}")
        f = None if f is None else as_pytree_function("f", f)
        key, (problem, flat_y) = validation.as_key(key), problem.trace_with_data(y)
        if problem.layout is not None and flat_y.ndim > 1:
            raise ValueError(
                f"the parts of y have the leading axes {flat_y.shape[:-1]} before the shapes that "
                "forward returns: use solve_batch or jax.vmap for a batch"
            )
        if f is not None:
            f = trace_if_user_code(compute_output, f, problem.prior.get_abstract_draw())
        return InferenceInputs(problem, flat_y, f, key)

    def compute_output(self, x: PyTree) -> PyTree:
        """Return the output `f(x)`, or `x` if `f` is None."""
        return compute_output(self.f, x)

    def compute_output_from_z(self, z: Array) -> PyTree:
        """Return the output `f(prior(z))` for one draw of white noise."""
        return self.compute_output(as_real_arrays("the prior", self.problem.prior(z)))

    def estimate_unit(self) -> Array:
        """Estimate the typical magnitude of each flattened output."""
        return estimate_output_unit(self.compute_output_from_z, self.problem.prior.dim)

    def evaluate_draw(self, z: Array) -> tuple[Array, Array]:
        """Return one draw's input of `Problem.compute_log_weights`, and its flattened output."""
        x = as_real_arrays("the prior", self.problem.prior(z))
        # On an accelerator, the barrier materializes x once, in the kernel that generates z.
        prediction = self.problem.predict_from_unknown(
            x if platform.is_cpu() else lax.optimization_barrier(x)
        )
        return self.problem.compute_likelihood_input(self.y, prediction), ravel_tree(
            self.compute_output(prediction.x)
        )


def estimate_output_unit(function: Callable[[Array], PyTree], dim: int) -> Array:
    """Estimate the typical magnitude of each output of a function of `dim` standard normals."""
    z = jnp.broadcast_to(jnp.array(_UNIT_PROBE_POINTS)[:, None], (len(_UNIT_PROBE_POINTS), dim))
    return estimate_unit(jax.vmap(lambda z: ravel_tree(function(z)))(z))


def resolve_keep_count(keep: int | None, output_count: int) -> int:
    """Return `keep`, or its default, which decreases for a large `output_count`."""
    if keep is not None:
        return keep
    return max(1, min(_DEFAULT_KEEP, _MAX_KEPT_ELEMENTS // max(output_count, 1)))
