"""Benchmark `particle_filter` against plain JAX, smcx, cuthbert and particles.

The state-space model is linear Gaussian.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import posterax as pax
from benchmarks.harness import MAX_DIFFERENCE, POSTERAX, Case

STEP_COUNT, DECAY, TRANSITION_SD = 100, 0.9, 0.5


def get_noise_sd(dim):
    """Return a noise sd at which about every second step resamples."""
    return 0.7 * dim**0.5


def sample_transition(key, x, *_):
    return DECAY * x + TRANSITION_SD * jax.random.normal(key, x.shape)


def build_model(dim, transition=sample_transition):
    noise = pax.noise.Gaussian(get_noise_sd(dim))
    return pax.StateSpaceModel(pax.priors.Normal(size=dim), transition, jnp.asarray, noise)


def simulate_data(dim):
    return np.asarray(build_model(dim).simulate(jax.random.key(0), STEP_COUNT)[1])


def build_posterax(dim, size, transition=sample_transition):
    state_space, ys = build_model(dim, transition), simulate_data(dim)

    def run_timed(seed):
        post = pax.particle_filter(
            state_space, ys, key=jax.random.key(seed), num_particles=size, progress=False
        )
        return {"evidence": post.log_evidence, "error": post.log_evidence_se, "mean": post.mean}

    return run_timed


def build_posterax_with_transition(dim, size):
    return build_posterax(
        dim,
        size,
        pax.filtering.Transition(lambda x, t: DECAY * x, pax.noise.Gaussian(TRANSITION_SD)),
    )


def build_posterax_jitted(dim, size):
    return jax.jit(build_posterax(dim, size))


def compute_log_likelihood(y, x):
    return jax.scipy.stats.norm.logpdf(y, x, get_noise_sd(x.size)).sum()


def build_plain_jax(dim, size):
    """Build a straightforward bootstrap filter that returns the moments of each step."""
    uniform_log_weights = jnp.full(size, -np.log(size), float)

    def step(carry, inputs):
        (x, log_weights), (y, key, is_first) = carry, inputs
        resample_key, transition_key = jax.random.split(key)
        weights = jnp.exp(log_weights)

        def resample():
            points = (jnp.arange(size) + jax.random.uniform(resample_key)) / size
            return x[jnp.searchsorted(jnp.cumsum(weights), points)], uniform_log_weights

        should_resample = 1 / jnp.sum(weights**2) < size / 2
        x, log_weights = jax.lax.cond(should_resample, resample, lambda: (x, log_weights))
        x = jnp.where(is_first, x, sample_transition(transition_key, x))
        log_weights += jax.vmap(compute_log_likelihood, (None, 0))(y, x)
        increment = jax.nn.logsumexp(log_weights)
        weights = jnp.exp(log_weights - increment)
        mean = weights @ x
        return (x, log_weights - increment), (increment, mean, weights @ (x - mean) ** 2)

    @jax.jit
    def run(ys, seed):
        keys = jax.random.split(jax.random.key(seed), STEP_COUNT + 1)
        initial_carry = jax.random.normal(keys[0], (size, dim)), uniform_log_weights
        increments, mean, variance = jax.lax.scan(
            step, initial_carry, (ys, keys[1:], jnp.arange(STEP_COUNT) == 0)
        )[1]
        return {"evidence": increments.sum(), "mean": mean, "variance": variance}

    return partial(run, simulate_data(dim))


def build_smcx(dim, size):
    """Build smcx's filter without history: it computes only the evidence and the last step."""
    import smcx

    ys = simulate_data(dim)

    @jax.jit
    def run(ys, seed):
        def sample_initial(key, count):
            return jax.random.normal(key, (count, dim))

        arguments = (
            jax.random.key(seed),
            sample_initial,
            sample_transition,
            compute_log_likelihood,
            ys,
            size,
        )
        return smcx.bootstrap_filter(*arguments, store_history=False).marginal_loglik

    return lambda seed: {"evidence": run(ys, seed)}


def build_cuthbert(dim, size):
    """Build cuthbert's filter. Only the evidence is returned, so XLA eliminates the history."""
    import cuthbert
    from cuthbert.smc import particle_filter
    from cuthbertlib.resampling import adaptive, systematic

    ys = simulate_data(dim)
    bootstrap_filter = particle_filter.build_filter(
        lambda key: jax.random.normal(key, (dim,)),
        lambda key, x, inputs: jnp.where(inputs[0] > 0, sample_transition(key, x), x),
        lambda previous_x, x, inputs: compute_log_likelihood(inputs[1], x),
        size,
        adaptive.ess_decorator(systematic.resampling, 0.5),
    )

    @jax.jit
    def run(ys, seed):
        init_key, filter_key = jax.random.split(jax.random.key(seed))
        states = cuthbert.filter(
            bootstrap_filter,
            (jnp.arange(STEP_COUNT), ys),
            bootstrap_filter.init_prepare(key=init_key),
            key=filter_key,
        )
        return states.log_normalizing_constant[-1]

    return lambda seed: {"evidence": run(ys, seed)}


def build_particles(dim, size):
    import particles

    ys, sd, rng = simulate_data(dim).astype(float), get_noise_sd(dim), np.random.default_rng(0)

    class Bootstrap(particles.FeynmanKac):
        def M0(self, count):
            return rng.standard_normal((count, dim))

        def M(self, t, x):
            return DECAY * x + TRANSITION_SD * rng.standard_normal(x.shape)

        def logG(self, t, previous_x, x):
            residuals = x - ys[t]
            return (
                -np.einsum("ij,ij->i", residuals, residuals) / (2 * sd**2)
                - dim * np.log(2 * np.pi * sd**2) / 2
            )

    def run_timed(seed):
        smc = particles.SMC(fk=Bootstrap(STEP_COUNT), N=size, resampling="systematic", ESSrmin=0.5)
        smc.run()
        return {"evidence": smc.logLt}

    return run_timed


def compute_discrepancy(actual, expected):
    return abs(actual["evidence"] - expected["evidence"]) / (MAX_DIFFERENCE * actual["error"])


def generate_cases(quick):
    implementations = {
        POSTERAX: build_posterax,
        "posterax, Transition": build_posterax_with_transition,
        "posterax in jit": build_posterax_jitted,
        "plain JAX": build_plain_jax,
        "smcx": build_smcx,
        "cuthbert": build_cuthbert,
        "particles": build_particles,
    }
    options = {
        "target_speedup": None if quick else 2,
        "excluded_from_target": tuple(implementations)[1:3],
    }
    for dim in 1, 10:
        for size in (10**4,) if quick else (10**4, 10**5, 10**6):
            name = f"filter: {dim} dimensions, {size:.0e} particles, {STEP_COUNT} steps"
            round_count = 1 if dim * size > 10**6 else 3
            yield Case(
                name,
                {"dim": dim, "size": size},
                implementations,
                compute_discrepancy,
                round_count=round_count,
                **options,
            )
