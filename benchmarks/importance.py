"""Benchmark `importance` against prior importance sampling in plain JAX and in NumPyro."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import posterax as pax
from benchmarks.harness import MAX_DIFFERENCE, POSTERAX, Case
from posterax.examples import saturating_sensors
from posterax.noise.stable_density import StableDistribution

ALPHA = 1.5
NOISES = {
    "gaussian": pax.noise.Gaussian,
    "laplace": pax.noise.Laplace,
    "sub-gaussian": partial(pax.noise.SubGaussian, ALPHA),
}


def build_example(noise, coefficients, channels, grid_size=None):
    """Return `(problem, y, scale)`. With `grid_size`, x is a function in a dense basis."""
    scale = 0.15 * channels**0.5  # the same information at every size
    key, noise = jax.random.key(0), NOISES[noise](scale)
    if grid_size is None:
        return *saturating_sensors(key, noise, coefficients, channels), scale
    orders = np.arange(coefficients)
    basis = np.cos(np.pi * np.outer(np.linspace(0, 1, grid_size), orders))
    prior, stride = pax.priors.Series(basis, 1 / (1 + orders)), grid_size // channels
    problem = pax.Problem(prior, lambda x: jnp.tanh(x[::stride]), noise)
    return problem, problem.simulate(key)[1], scale


def build_posterax(noise, coefficients, channels, draws, grid_size=None, wrap=lambda run: run):
    problem, y, _ = build_example(noise, coefficients, channels, grid_size)
    keys = list(jax.random.split(jax.random.key(1), 256))
    run = wrap(lambda y, key: pax.importance(problem, y, key=key, num_draws=draws, progress=False))

    def run_timed(seed):
        post = run(y, keys[seed])
        return {
            name: getattr(post, name)
            for name in ("mean", "mcse", "log_evidence", "log_evidence_se")
        }

    return run_timed


def _summarize(log_weights, x):
    weights = jax.nn.softmax(log_weights)
    mean = weights @ x
    log_evidence = jax.nn.logsumexp(log_weights) - np.log(len(x))
    return {"mean": mean, "std": jnp.sqrt(weights @ (x - mean) ** 2), "log_evidence": log_evidence}


def _build_log_density(noise, scale, channels):
    if noise == "sub-gaussian":  # no library implements it, so interpolate a table
        log_q = np.linspace(-10, 20, 2048)
        table = StableDistribution(ALPHA).log_density(channels, log_q) - channels * np.log(scale)
        return lambda r: jnp.interp(jnp.log(jnp.sum((r / scale) ** 2)), log_q, table)
    distribution = jax.scipy.stats.norm if noise == "gaussian" else jax.scipy.stats.laplace
    return lambda r: distribution.logpdf(r, 0, scale).sum()


def build_plain_jax(noise, coefficients, channels, draws, grid_size=None):
    problem, y, scale = build_example(noise, coefficients, channels, grid_size)
    log_density = _build_log_density(noise, scale, channels)

    @jax.jit
    def run(y, seed):
        z = jax.random.normal(jax.random.key(seed), (draws, coefficients))
        x = problem.prior.scale * z if grid_size is None else jax.vmap(problem.prior)(z)
        return _summarize(jax.vmap(lambda x: log_density(y - problem.forward(x)))(x), x)

    return partial(run, y)


def build_numpyro(noise, coefficients, channels, draws):
    import numpyro
    from numpyro import distributions, infer

    problem, y, scale = build_example(noise, coefficients, channels)
    distribution = distributions.Normal if noise == "gaussian" else distributions.Laplace

    def model(y):
        x = numpyro.sample("x", distributions.Normal(0, problem.prior.scale).to_event(1))
        numpyro.sample("y", distribution(problem.forward(x), scale).to_event(1), obs=y)

    @jax.jit
    def run(y, seed):
        prior = infer.Predictive(model, num_samples=draws, return_sites=["x"], parallel=True)
        samples = prior(jax.random.key(seed), y)
        return _summarize(infer.log_likelihood(model, samples, y, parallel=True)["y"], samples["x"])

    return partial(run, y)


def compute_discrepancy(actual, expected):
    """Return the maximum difference, in units of five standard errors of a difference."""
    errors = {"mean": actual["mcse"], "log_evidence": actual["log_evidence_se"]}
    return (
        np.max(
            [np.max(abs(actual[name] - expected[name]) / error) for name, error in errors.items()]
        )
        / MAX_DIFFERENCE
    )


def generate_cases(quick):
    def build_case(name, implementations, noise="gaussian", size=(16, 16, 10**6), **options):
        settings = dict(
            zip(("coefficients", "channels", "draws", "grid_size"), size, strict=False), noise=noise
        )
        title = "importance, {}: {} coefficients, {} channels, {:.0e} draws".format(name, *size)
        return Case(
            title,
            settings,
            {POSTERAX: build_posterax} | implementations,
            compute_discrepancy,
            **options,
        )

    sizes = [
        (16, 16, 10**6),
        (16, 128, 10**6),
        (128, 16, 10**6),
        (53, 71, 3 * 10**6),
        (128, 128, 10**6),
    ]
    for size in [(8, 8, 20_000)] if quick else sizes:
        for noise in NOISES:
            baselines = {"plain JAX": build_plain_jax} | (
                {} if noise == "sub-gaussian" else {"NumPyro": build_numpyro}
            )
            yield build_case(
                noise,
                baselines,
                noise,
                size,
                target_speedup=None if quick else 4,
                round_count=1 if quick else 5,
            )
    if not quick:
        for size in (24, 24, 10**6, 48), (40, 25, 10**6, 100):
            yield build_case(
                f"dense basis on {size[3]} points",
                {"plain JAX": build_plain_jax},
                size=size,
                target_speedup=4,
            )
        jitted = {"posterax under jit": partial(build_posterax, wrap=jax.jit)}
        yield build_case("small call", jitted, size=(16, 16, 10**4), round_count=20)
        yield build_case("under jit", jitted, size=(64, 64, 10**6))
        yield build_case(
            "memory", {}, size=(16, 16, 10**9), round_count=1, limits={"peak_mb": 1000}
        )
