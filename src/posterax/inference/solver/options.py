"""The validated options of `solve` and `solve_batch`."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from posterax.inference import linear_gaussian, precision
from posterax.inference.inputs import InferenceInputs
from posterax.inference.solver.state import LINEAR_METHODS, MIN_PARTICLE_COUNT, Settings
from posterax.runtime import threads
from posterax.tracing.cache import jit_model
from posterax.tracing.linearity import is_affine
from posterax.utils import validation
from posterax.utils.pytree import Static, ravel_tree
from posterax.utils.xla import next_power_of_two

type EvidenceTolerance = float | Literal["auto"] | None

METHODS = ("auto", "exact", "cg", "importance", "adaptive", "hmc", "tempering", "pcn")
CLOSED_FORM = "closed form"  # the method of a linear Gaussian problem whose outputs are linear too
DEFAULT_EVIDENCE_TOL = 0.1
_MAX_EXACT_RANK = 4096  # the smaller of the two dimensions, unless the caller requests the method
_MAX_EXACT_ELEMENTS = 2**27  # of the factorized matrix, likewise
_MAX_KEEP = 2**24
# The kept draws are copied at every step, so by default fewer are kept of a large output.
_MIN_IMAGE_SIZE, _MIN_IMAGE_KEEP, _MAX_IMAGE_ELEMENTS = 2**15, 48, 2**24


class _Structure(NamedTuple):
    is_linear: bool  # and Gaussian
    has_linear_outputs: bool
    has_linear_cost: bool  # in the larger dimension, for the closed form
    output_count: int


def create_settings(
    inputs: InferenceInputs,
    *,
    tol: float,
    evidence_tol: EvidenceTolerance,
    method: str,
    budget: int | float,
    num_particles: int,
    keep: int | None,
    drop_nan: bool,
) -> Settings:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, got {method!r}")
    dtype = validation.get_float_dtype().type
    is_binding = not (evidence_tol is None or isinstance(evidence_tol, str))
    if is_binding:
        evidence_limit: Any = validation.as_positive_scalar("evidence_tol", evidence_tol)
    elif evidence_tol in ("auto", None):
        evidence_limit = dtype(DEFAULT_EVIDENCE_TOL if evidence_tol else np.inf)
    else:
        raise ValueError(f"evidence_tol must be a number, 'auto' or None, got {evidence_tol!r}")
    budget_count = validation.as_count(
        "budget", budget, precision.EVALUATION_COUNT, validation.MAX_STREAMED_COUNT
    )
    keep = validation.as_optional_count("keep", keep, minimum=0, maximum=_MAX_KEEP)
    structure = _inspect_problem(inputs).value
    method = _select_method(inputs, method, structure)
    if keep is None and method != CLOSED_FORM and structure.output_count > _MIN_IMAGE_SIZE:
        keep = max(_MIN_IMAGE_KEEP, _MAX_IMAGE_ELEMENTS // structure.output_count)
    return Settings(
        tol=threads.commit_to_device(validation.as_positive_scalar("tol", tol)),
        evidence_tol=evidence_limit,
        is_evidence_binding=np.bool_(is_binding),
        budget=dtype(budget_count)
        if int(dtype(budget_count)) <= budget_count
        else np.nextafter(dtype(budget_count), dtype(0)),
        drop_nan=np.bool_(drop_nan),
        method=method,
        particle_count=next_power_of_two(
            max(validation.as_count("num_particles", num_particles), MIN_PARTICLE_COUNT)
        ),
        keep=keep,
    )


def _select_method(inputs: InferenceInputs, method: str, structure: _Structure) -> str:
    if method in LINEAR_METHODS and not structure.is_linear:
        raise ValueError(
            f"method={method!r} needs fixed Gaussian noise, and a prior and a forward model that "
            "are linear by their operations"
        )
    if method not in ("auto", "exact") or not structure.is_linear:
        return method
    rank, size = sorted([inputs.y.size, inputs.problem.prior.dim])
    is_small = rank <= _MAX_EXACT_RANK and rank * (rank + size) <= _MAX_EXACT_ELEMENTS
    if method == "auto" and not (is_small and structure.has_linear_cost):
        return "cg"
    return CLOSED_FORM if structure.has_linear_outputs else "exact"


@jit_model
def _inspect_problem(inputs: InferenceInputs) -> Static:
    origin = jnp.zeros(inputs.problem.prior.dim)
    is_linear = linear_gaussian.is_linear_gaussian(inputs.problem)
    has_linear_outputs = is_linear and is_affine(inputs.compute_output_from_z, origin)
    has_linear_cost = not has_linear_outputs or linear_gaussian.has_linear_cost(inputs)
    outputs = jax.eval_shape(lambda z: ravel_tree(inputs.compute_output_from_z(z)), origin)
    return Static(_Structure(is_linear, has_linear_outputs, has_linear_cost, outputs.size))
