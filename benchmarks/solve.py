"""Benchmark `solve` against NUTS, ChEES-HMC and tuned SMC at equal accuracy, warmup included."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import posterax as pax
from benchmarks.harness import MAX_DIFFERENCE, POSTERAX, Case
from posterax.utils.pytree import ravel_tree

TOL = 0.03
WARMUP_STEPS = 500
PILOT_DRAW_COUNT = 3000
TARGET_ACCEPTANCE = 0.7  # of the HMC moves in BlackJAX's SMC
CHEES_CHAIN_COUNT, CHEES_WARMUP_STEPS = 32, 200
NOISES = {"gaussian": pax.noise.Gaussian, "laplace": pax.noise.Laplace}


def build_example(noise, coefficients, channels, scale):
    locations = np.random.default_rng(0).uniform(size=channels)
    return pax.examples.deconvolution(
        locations, None, NOISES[noise](scale), coefficients=coefficients, key=jax.random.key(1)
    )


def build_posterax(**settings):
    return build_solve(*build_example(**settings))


def build_solve(problem, y):
    def run_timed(seed):
        post = pax.solve(problem, y, key=jax.random.key(seed), tol=TOL, progress=False, throw=False)
        return {
            "mean": ravel_tree(post.mean),
            "std": ravel_tree(post.std),
            "evaluations": post.num_draws,
        }

    return run_timed


def build_log_densities(problem, y, noise, scale):
    """Return the log prior and the log-likelihood of the white noise, written in plain JAX."""
    distribution = jax.scipy.stats.norm if noise == "gaussian" else jax.scipy.stats.laplace

    def log_likelihood(z):
        return distribution.logpdf(y, problem.forward(problem.prior(z)), scale).sum()

    return lambda z: -z @ z / 2, log_likelihood


def run_numpyro_nuts(log_density, dim, is_dense, key, draws, warmup_steps=WARMUP_STEPS):
    from numpyro.infer.hmc import hmc

    init_kernel, sample_kernel = hmc(lambda z: -log_density(z))
    state = init_kernel(jnp.zeros(dim), warmup_steps, dense_mass=is_dense, rng_key=key)
    _, chain = jax.lax.scan(
        lambda s, _: (sample_kernel(s), s.z), state, length=warmup_steps + draws
    )
    return chain[warmup_steps:]


def run_blackjax_nuts(log_density, dim, is_dense, key, draws):
    import blackjax

    adapt_key, key = jax.random.split(key)
    adaptation = blackjax.window_adaptation(blackjax.nuts, log_density, not is_dense)
    (state, parameters), _ = adaptation.run(adapt_key, jnp.zeros(dim), WARMUP_STEPS)
    step = blackjax.nuts(log_density, **parameters).step
    keys = jax.random.split(key, draws)
    return jax.lax.scan(lambda s, key: (step(key, s)[0], s.position), state, keys)[1]


def run_one_chain(run_chain, is_dense, log_density, dim, key, draws):
    return run_chain(log_density, dim, is_dense, key, draws)[None]


def run_chees_chains(log_density, dim, key, draws):
    import blackjax
    import optax

    start_key, adapt_key, key = jax.random.split(key, 3)
    positions = 0.1 * jax.random.normal(start_key, (CHEES_CHAIN_COUNT, dim))
    adaptation = blackjax.chees_adaptation(
        log_density, CHEES_CHAIN_COUNT, mass_matrix_estimation="diagonal"
    )
    optimizer = optax.adam(0.25, b1=0, b2=0.95)
    (states, parameters), _ = adaptation.run(
        adapt_key, positions, 0.01, optimizer, CHEES_WARMUP_STEPS
    )
    step = jax.vmap(blackjax.dynamic_hmc(log_density, **parameters).step)
    keys = jax.random.split(key, (-(-draws // CHEES_CHAIN_COUNT), CHEES_CHAIN_COUNT))
    return jax.lax.scan(lambda s, key: (step(key, s)[0], s.position), states, keys)[1].swapaxes(
        0, 1
    )


NUTS = {
    f"{library} NUTS, {'dense' if is_dense else 'diagonal'}": partial(
        run_one_chain, run_chain, is_dense
    )
    for library, run_chain in [("NumPyro", run_numpyro_nuts), ("BlackJAX", run_blackjax_nuts)]
    for is_dense in (False, True)
}


def estimate_draw_count(pilot_draws):
    """Return the draw count that meets `TOL`, from draws of shape (chains, draws, outputs)."""
    from numpyro.diagnostics import effective_sample_size

    pilot_draws = np.asarray(pilot_draws)
    return math.ceil(pilot_draws[..., 0].size / effective_sample_size(pilot_draws).min() / TOL**2)


def build_log_density(problem, noise, scale):
    return lambda z, y: sum(term(z) for term in build_log_densities(problem, y, noise, scale))


def sample_posterior(sampler, problem, log_density, draws, y, seed):
    z = sampler(lambda z: log_density(z, y), problem.prior.dim, jax.random.key(seed), draws)
    return jax.vmap(jax.vmap(lambda z: ravel_tree(problem.prior(z))))(z)


def build_sampler(sampler, problem, y, log_density):
    """Build a jitted sampler. An untimed pilot run sets the draw count that meets `TOL`."""
    draw = partial(sample_posterior, sampler, problem, log_density)
    draws = estimate_draw_count(jax.jit(partial(draw, PILOT_DRAW_COUNT))(y, 99))
    jax.clear_caches()
    run = jax.jit(partial(draw, draws))
    return lambda seed: _summarize(np.concatenate(np.asarray(run(y, seed))))


def build_baseline(sampler, **settings):
    problem, y = build_example(**settings)
    log_density = build_log_density(problem, settings["noise"], settings["scale"])
    return build_sampler(sampler, problem, y, log_density)


def build_blackjax_smc(**settings):
    """Adaptive tempering with HMC moves, the mass matrix and step size retuned at every stage."""
    import blackjax
    from blackjax.smc import extend_params, resampling

    problem, y = build_example(**settings)
    dim, particles = problem.prior.dim, 2048

    @jax.jit
    def run(y, seed):
        def run_stage(carry):
            state, step_size, key = carry
            key, stage_key = jax.random.split(key)
            covariance = jnp.cov(state.particles.T) + 1e-7 * jnp.eye(dim)
            parameters = {"step_size": step_size, "inverse_mass_matrix": covariance}
            kernel = partial(blackjax.hmc.build_kernel(), num_integration_steps=6)
            state, info = blackjax.adaptive_tempered_smc(
                *build_log_densities(problem, y, settings["noise"], settings["scale"]),
                kernel,
                blackjax.hmc.init,
                extend_params(parameters),
                resampling.systematic,
                target_ess=0.5,
                num_mcmc_steps=3,
            ).step(stage_key, state)
            acceptance = jnp.nan_to_num(info.update_info.acceptance_rate).mean()
            return state, step_size * jnp.exp(acceptance - TARGET_ACCEPTANCE), key

        key, start_key = jax.random.split(jax.random.key(seed))
        initial_state = blackjax.adaptive_tempered_smc.init(
            jax.random.normal(start_key, (particles, dim))
        )
        state, *_ = jax.lax.while_loop(
            lambda c: c[0].tempering_param < 1, run_stage, (initial_state, 0.2, key)
        )
        indices = resampling.systematic(start_key, state.weights, particles)
        return jax.vmap(problem.prior)(state.particles[indices])

    return lambda seed: _summarize(np.asarray(run(y, seed)))


def _summarize(draws):
    return {"mean": draws.mean(axis=0), "std": draws.std(axis=0)}


def compute_discrepancy(actual, expected):
    """Return the maximum difference of means, in units of five standard errors of a difference."""
    return np.max(abs(actual["mean"] - expected["mean"]) / actual["std"]) / (MAX_DIFFERENCE * TOL)


def generate_cases(quick):
    def build_case(name, baselines, noise, coefficients, channels, scale, **options):
        title = f"solve, {name}: {coefficients} coefficients, {channels} channels, scale {scale}"
        settings = {"noise": noise, "coefficients": coefficients, "channels": channels}
        return Case(
            title,
            settings | {"scale": scale},
            {POSTERAX: build_posterax} | baselines,
            compute_discrepancy,
            **options,
        )

    other_samplers = {
        "BlackJAX ChEES-HMC": partial(build_baseline, run_chees_chains),
        "BlackJAX SMC": build_blackjax_smc,
    }
    baselines = {
        name: partial(build_baseline, sampler) for name, sampler in NUTS.items()
    } | other_samplers
    options = {
        "target_speedup": None if quick else 10,
        "excluded_from_target": tuple(other_samplers),
        "round_count": 3,
    }
    for sizes in [(8, 10, 0.1)] if quick else [(128, 100, 0.02), (45, 211, 0.05)]:
        for noise in NOISES:
            yield build_case(noise, baselines, noise, *sizes, **options)
    for coefficients in () if quick else (64, 1024, 16384):
        yield build_case("refinement", {}, "gaussian", coefficients, 100, 0.02, round_count=1)
