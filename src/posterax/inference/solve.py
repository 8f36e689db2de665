"""`solve`: the posterior of one data set, by the cheapest method that passes its diagnostics."""

from collections.abc import Callable
from contextlib import nullcontext
from os import PathLike

from jax import Array
from jax.sharding import Mesh

from posterax.inference import linear_gaussian
from posterax.inference.inputs import InferenceInputs
from posterax.inference.nan_search import raise_on_nan
from posterax.inference.solver import driver, options, runner
from posterax.inference.solver.checkpoint import open_checkpoint
from posterax.model.black_box import reraise_simulator_errors
from posterax.model.problem import Data, Problem
from posterax.results.posterior import Posterior, check_if_concrete, mark_transformed
from posterax.runtime import sharding, threads
from posterax.runtime.progress import progress_bar
from posterax.utils.pytree import PyTree

_NAN_SEARCH_FACTOR = 20  # the search uses different draws from the run, so it needs more


@reraise_simulator_errors()
def solve(
    problem: Problem,
    y: Data,
    *,
    key: Array,
    tol: float = 0.03,
    evidence_tol: options.EvidenceTolerance = "auto",
    f: Callable[[PyTree], PyTree] | None = None,
    method: str = "auto",
    budget: int | float = 10**8,
    num_particles: int = options.MIN_PARTICLE_COUNT,
    keep: int | None = None,
    drop_nan: bool = False,
    throw: bool = True,
    progress: bool = True,
    mesh: Mesh | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> Posterior:
    """Compute the posterior, to `mcse / std <= tol` in every output.

    Args:
        problem: the prior, forward model and noise.
        y: the data, shaped like a signal. NaN marks a missing channel.
        key: a JAX random key.
        tol: the Monte Carlo error allowed in a mean, in posterior standard deviations.
        evidence_tol: the error allowed in the log evidence. A number is a requirement, and None
            sets no limit. By default it is 0.1, unless that would cost four times as many
            evaluations as `tol` does.
        f: the output, a JAX function of x. By default x itself.
        method: "exact" for a linear Gaussian problem, or "cg" (conjugate gradients) for a large
            one; "adaptive" for importance sampling from a mixture at the modes; "hmc" for
            many-chain HMC; "tempering" for tempered SMC. By default the first of these that passes
            its diagnostics, after any field that is Gaussian given a few hyperparameters is
            integrated out. "pcn" is SMC without gradients, and "importance" samples from the prior.
        budget: the maximum number of likelihood evaluations. A gradient counts as one.
        num_particles: the size of the pilot sample and of each SMC population, rounded up to a
            power of two of at least 1024. More particles detect narrower modes.
        keep, drop_nan, throw, progress: as for `importance`.
        mesh: a one-axis mesh of devices to shard the likelihood evaluations over.
        checkpoint: a path to save progress at. The same call resumes from it, with any `budget`.

    Returns:
        A `Posterior`. Unless it is in closed form, it also has `num_modes`, `mode_masses` and
        `unconverged`.

    Raises:
        InferenceError: if the run fails and `throw` is true.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import posterax as pax
        >>> problem = pax.Problem(pax.priors.Gaussian(0, 1), jnp.exp, pax.noise.Gaussian(0.001))
        >>> post = solve(problem, 2.0, key=jax.random.key(0))
        >>> f"{post.method} {post.mean:.3f} {post.std:.4f}"
        'adaptive 0.693 0.0005'
    """
    inputs, mesh = InferenceInputs.from_arguments(problem, y, f, key), sharding.validate_mesh(mesh)
    settings = options.create_settings(
        inputs,
        tol=tol,
        evidence_tol=evidence_tol,
        method=method,
        budget=budget,
        num_particles=num_particles,
        keep=keep,
        drop_nan=drop_nan,
    )
    with threads.limit_blas_threads():
        if settings.method == options.CLOSED_FORM:
            posterior = linear_gaussian.compute_posterior(inputs, settings.keep)
        else:
            target, state = driver.prepare_solver(inputs, settings)
            if method in ("tempering", "hmc") and not target.use_gradients:
                raise ValueError(f"method={method!r} needs gradients: use 'pcn' for this model")
            checkpointer = None
            if checkpoint is not None:
                checkpointer = open_checkpoint(checkpoint, "solve", inputs, settings, (problem, f))
            if mesh is not None and settings.method not in options.LINEAR_METHODS:
                replicated = target._replace(mesh=mesh), settings, state
                target, settings, state = sharding.replicate(mesh, replicated)
            with (
                checkpointer or nullcontext(),
                progress_bar(None, "evaluations", progress) as report_progress,
            ):
                posterior = runner.run_stages(
                    target, settings, state, checkpointer, report_progress
                )
            posterior = posterior if mesh is None else sharding.to_local_arrays(posterior)
    if throw:
        raise_on_nan(posterior, inputs, problem, _NAN_SEARCH_FACTOR)
    return check_if_concrete(mark_transformed(posterior, f is not None), throw)
