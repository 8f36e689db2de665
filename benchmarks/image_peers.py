"""The peers of `benchmarks.images`: conjugate-gradient samplers, and NUTS with a chain per core."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import posterax as pax
from benchmarks.image_references import NOISE_SCALE
from benchmarks.solve import TOL, WARMUP_STEPS
from posterax.runtime import threads
from posterax.utils.pytree import ravel_tree
from posterax.utils.xla import outermost_jit

LINEAR_DRAW_COUNT = math.ceil(1 / (2 * TOL**2))  # for the sd, as the mean has its own solve
TIMED_DRAW_COUNT, NUTS_DRAW_COUNT = 16, 1000  # in all, and for each chain
RELATIVE_TOLERANCES = 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5  # tried in turn; the last is exact


class Estimate(NamedTuple):
    seconds: float
    mean: np.ndarray
    std: np.ndarray
    mcse: np.ndarray | float
    log_evidence: float = np.nan
    log_evidence_se: float = np.nan
    note: str = ""


def time_in_threads(function, arguments):
    """Return the results, one from each thread, and the seconds that they took together."""
    start_time = time.perf_counter()
    with ThreadPoolExecutor(threads.get_worker_count()) as pool:
        results = list(pool.map(lambda item: jax.block_until_ready(function(*item)), arguments))
    return results, time.perf_counter() - start_time


def select_tolerance(draw):
    """Return the loosest tolerance at which `draw(tolerance)` is within `TOL` sds, in rms."""
    exact = draw(RELATIVE_TOLERANCES[-1])
    return next(
        tolerance
        for tolerance in RELATIVE_TOLERANCES
        if np.std(draw(tolerance) - exact) <= TOL * np.std(exact)
    )


def build_jacobian(problem):
    """Return the whitened Jacobian in z and its transpose, as functions. Both maps are linear."""

    def apply_jacobian(z):
        return problem.forward(problem.prior(z)).ravel() / NOISE_SCALE

    origin = jnp.zeros(problem.prior.dim)
    return apply_jacobian, lambda residual: jax.vjp(apply_jacobian, origin)[1](residual)[0]


def summarize_linear(seconds, mean, deviations, tolerance):
    """Few draws are timed, so the std is pooled over the pixels."""
    std = np.sqrt(np.mean(np.square(deviations)))
    seconds *= LINEAR_DRAW_COUNT / TIMED_DRAW_COUNT
    return Estimate(seconds, np.ravel(mean), std, TOL * std, note=f"tolerance {tolerance}")


def run_jax_cg(problem, y):
    """Perturb the prior and the data, and solve by `jax.scipy.sparse.linalg.cg`, on every core."""
    apply_jacobian, apply_transpose = build_jacobian(problem)

    @outermost_jit
    def solve_system(prior_noise, data, tolerance):
        z, _ = jax.scipy.sparse.linalg.cg(
            lambda z: z + apply_transpose(apply_jacobian(z)),
            prior_noise + apply_transpose(data),
            tol=tolerance,
        )
        return problem.prior(z)

    def draw(seed, tolerance):
        normals = jax.random.normal(jax.random.key(seed), (problem.prior.dim + y.size,))
        return solve_system(normals[y.size :], normals[: y.size], tolerance)

    mean = solve_system(jnp.zeros(problem.prior.dim), y.ravel() / NOISE_SCALE, 1e-7)
    tolerance = select_tolerance(partial(draw, 99))
    draws, seconds = time_in_threads(draw, [(i, tolerance) for i in range(TIMED_DRAW_COUNT)])
    return summarize_linear(seconds, mean, np.array(draws), tolerance)


def run_cuqipy(problem, y):
    """In the prior's white noise, with the same compiled operators. It is given zero data."""
    import cuqi

    apply_jacobian, apply_transpose = map(jax.jit, build_jacobian(problem))
    model = cuqi.model.LinearModel(
        lambda z: np.asarray(apply_jacobian(np.asarray(z, np.float32)), float),
        lambda residual: np.asarray(apply_transpose(np.asarray(residual, np.float32)), float),
        range_geometry=y.size,
        domain_geometry=problem.prior.dim,
    )
    z = cuqi.distribution.Gaussian(np.zeros(problem.prior.dim), 1, name="z")
    data = cuqi.distribution.Gaussian(model @ z, 1, name="data")
    posterior = cuqi.distribution.JointDistribution(z, data)(data=np.zeros(y.size))

    def draw(count, tolerance):
        np.random.seed(0)
        sampler = cuqi.sampler.LinearRTO(posterior, maxit=10_000, tol=tolerance)
        return np.array(jax.vmap(problem.prior)(sampler.sample(count).get_samples().samples.T))

    tolerance = select_tolerance(partial(draw, 1))
    (draws,), seconds = time_in_threads(draw, [(TIMED_DRAW_COUNT, tolerance)])
    return summarize_linear(seconds, np.full(y.size, np.nan), draws, tolerance)


def build_numpyro_nuts(log_density, dim, is_dense):
    """Return a function from a key to the state after warm-up, and one transition."""
    from numpyro.infer.hmc import hmc

    init_kernel, sample_kernel = hmc(lambda z: -log_density(z))

    def warm_up(key):
        state = init_kernel(jnp.zeros(dim), WARMUP_STEPS, dense_mass=is_dense, rng_key=key)
        return jax.lax.fori_loop(0, WARMUP_STEPS, lambda _, state: sample_kernel(state), state)

    def take_transition(state, key):
        state = sample_kernel(state)
        return state, (state.z, state.num_steps)

    return warm_up, take_transition


def build_blackjax_nuts(log_density, dim, is_dense):
    import blackjax

    def warm_up(key):
        adaptation = blackjax.window_adaptation(blackjax.nuts, log_density, not is_dense)
        (state, parameters), _ = adaptation.run(key, jnp.zeros(dim), WARMUP_STEPS)
        return state, parameters["step_size"], parameters["inverse_mass_matrix"]

    def take_transition(carry, key):
        state, info = blackjax.nuts(log_density, *carry[1:]).step(key, carry[0])
        return (state, *carry[1:]), (state.position, info.num_integration_steps)

    return warm_up, take_transition


def run_nuts(build_nuts, is_dense, problem, y):
    from numpyro.diagnostics import effective_sample_size

    def log_density(z):
        x = problem.prior(z)
        residual = (y - problem.forward(x)) / NOISE_SCALE
        penalty = abs(residual) if isinstance(problem.noise, pax.noise.Laplace) else residual**2 / 2
        log_factor = problem.prior.log_factor(x) if problem.prior.is_reweighted else 0.0
        return log_factor - z @ z / 2 - penalty.sum()

    warm_up, take_transition = build_nuts(log_density, problem.prior.dim, is_dense)

    def sample_chain(state, key):
        keys = jax.random.split(jax.random.fold_in(key, 1), NUTS_DRAW_COUNT)
        z, step_counts = jax.lax.scan(take_transition, state, keys)[1]
        return jax.vmap(lambda z: ravel_tree(problem.prior(z)))(z), step_counts

    keys = list(jax.random.split(jax.random.key(0), threads.get_worker_count()))
    compiled = outermost_jit(warm_up).lower(keys[0]).compile()
    states, warmup_seconds = time_in_threads(compiled, zip(keys, strict=True))
    compiled = outermost_jit(sample_chain).lower(states[0], keys[0]).compile()
    chains, seconds = time_in_threads(compiled, zip(states, keys, strict=True))
    draws, step_counts = map(np.array, zip(*chains, strict=True))
    ess, std = effective_sample_size(draws), draws.std(axis=(0, 1))
    return Estimate(
        warmup_seconds + seconds / (ess.min() * TOL**2),
        draws.mean(axis=(0, 1)),
        std,
        std / np.sqrt(ess),
        note=f"warm-up {warmup_seconds:.1f} s, {step_counts.mean():.0f} steps, ESS {ess.min():.0f}",
    )
