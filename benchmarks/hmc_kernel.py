"""Benchmark the split HMC kernel against BlackJAX's leapfrog HMC.

Both use the same preconditioner and initial positions, a trajectory of a quarter period, and the
best of several step counts.

python -m benchmarks.hmc_kernel
"""

import time
from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.diagnostics import effective_sample_size

import posterax as pax
from benchmarks.solve import build_example
from posterax.inference.inputs import InferenceInputs
from posterax.inference.solver import split_hmc
from posterax.inference.solver.target import Target
from posterax.rng.counter import CounterRNG, derive_stream

KEY = jax.random.key(0)
CHAIN_COUNT, TRANSITION_COUNT, STEP_COUNTS = 128, 64, (1, 2, 4, 7, 12)


def run_split_hmc(kernel, z, step_count):
    def transition(state, index):
        length = jnp.full((), split_hmc.QUARTER_PERIOD)
        rng = CounterRNG(derive_stream(KEY), index)
        state, _ = kernel.step(state, length / step_count, length, jnp.int32(64), rng)
        return state, state.particles.z

    state = kernel.init(kernel.target.create_particles(z))
    return jax.lax.scan(transition, state, jnp.arange(TRANSITION_COUNT, dtype=jnp.uint32))[1]


def run_blackjax(kernel, z, step_count):
    def compute_log_density(whitened):
        z = kernel.gaussian.transform(whitened[None])[0]
        return kernel.target.compute_log_likelihood(z)[0] - jnp.sum(z**2) / 2

    step_size = split_hmc.QUARTER_PERIOD / step_count
    hmc = blackjax.hmc(compute_log_density, step_size, jnp.ones(z.shape[1]), step_count)

    def transition(states, keys):
        states, _ = jax.vmap(hmc.step)(keys, states)
        return states, kernel.gaussian.transform(states.position)[0]

    states = jax.vmap(hmc.init)(kernel.gaussian.whiten(z))
    return jax.lax.scan(transition, states, jax.random.split(KEY, (TRANSITION_COUNT, len(z))))[1]


def measure_ess_rate(run, kernel, z):
    """Return the ESS per second (minimum over 32 coordinates) at the best step count."""
    compiled, rates = jax.jit(partial(run, kernel)).lower(z, 1).compile(), []
    for step_count in STEP_COUNTS:
        start_time = time.perf_counter()
        draws = np.asarray(compiled(z, step_count))
        seconds = time.perf_counter() - start_time
        rates.append(effective_sample_size(draws[..., :32].swapaxes(0, 1)).min() / seconds)
    return np.nanmax(rates)


def main():
    for noise in "gaussian", "laplace":
        for coefficients in 128, 1024:
            problem, y = build_example(noise, coefficients, 100, 0.02)
            post = pax.solve(problem, y, key=KEY, tol=0.015, keep=8192, progress=False)
            z = post.sample(KEY, 1024) * (1 + np.arange(coefficients))  # the prior's white noise
            target = Target.from_inputs(
                InferenceInputs.from_arguments(problem, y, None, KEY), True
            ).centre_at(z[0])
            gradients = target.create_particles(z).gradient
            gaussian = split_hmc.fit_gaussian(z, gradients, jnp.zeros(len(z)))
            kernel, initial_positions = (
                split_hmc.Kernel(target, gaussian),
                z[:: len(z) // CHAIN_COUNT],
            )
            posterax_rate, blackjax_rate = (
                measure_ess_rate(run, kernel, initial_positions)
                for run in (run_split_hmc, run_blackjax)
            )
            print(
                f"{noise}, {coefficients} coefficients: {posterax_rate:,.0f} ESS per second, "
                f"BlackJAX {blackjax_rate:,.0f}, ratio {posterax_rate / blackjax_rate:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
