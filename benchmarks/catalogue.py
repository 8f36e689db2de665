"""Time each noise model and prior inside `importance`, in nanoseconds per channel and draw.

A cost of O(n) or O(n log n) gives nearly equal values at the two sizes.
"""

import argparse
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import stats

import posterax as pax
from posterax import noise, priors

SIZES, ELEMENT_COUNT = (64, 2**20), 2**26


def get_times(n):
    return np.arange(1, n + 1) / n


def get_grid_shape(n, ndim):
    return (round(n ** (1 / ndim)),) * ndim


def create_series_builder(coefficients):
    return lambda n: priors.Series(
        np.cos(np.outer(get_times(n), np.arange(16))), coefficients=coefficients
    )


NOISES = {
    "Gaussian": lambda n: noise.Gaussian(1),
    "Laplace": lambda n: noise.Laplace(1),
    "Custom": lambda n: noise.Custom(jax.scipy.stats.logistic.logpdf),
    "Brownian": lambda n: noise.Brownian(get_times(n)),
    "Stationary": lambda n: noise.Stationary(1 / (1 + np.fft.fftfreq(n) ** 2)),
    "Dominated": lambda n: noise.Dominated(noise.Gaussian(1), lambda r: r[0] - 0.5),
    "Restricted": lambda n: noise.Restricted(noise.Gaussian(1), lambda r: r[0] < 9, 1),
    "Diffusion": lambda n: noise.Diffusion(get_times(n), lambda t, e: 2 * e / (1 + e**2)),
    "StudentT": lambda n: noise.StudentT(4, 1),
    "ScaleMixture": lambda n: noise.ScaleMixture(stats.lognorm(0.5), 1),
    "UnknownScale": lambda n: noise.UnknownScale(),
    "Subordinated": lambda n: noise.Subordinated(get_times(n), 16, 3, 2),
    "Cauchy": lambda n: noise.Cauchy(1),
    "Decomposable": lambda n: noise.Decomposable(jax.scipy.stats.logistic.logpdf),
    "Laplace, Fourier": lambda n: noise.Laplace(1, basis="fourier"),
}
PRIORS = {
    "Normal": lambda n: priors.Normal(size=n),
    "Uniform": lambda n: priors.Uniform(size=n),
    "LogNormal": lambda n: priors.LogNormal(size=n),
    "Laplace": lambda n: priors.Laplace(size=n),
    "HalfNormal": lambda n: priors.HalfNormal(size=n),
    "HalfCauchy": lambda n: priors.HalfCauchy(size=n),
    "Gamma": lambda n: priors.Gamma(2.5, size=n),
    "TruncatedNormal": lambda n: priors.TruncatedNormal(low=1, size=n),
    "Stable": lambda n: priors.Stable(1.5, size=n),
    "Series, 16 Laplace": create_series_builder(priors.Laplace()),
    "KarhunenLoeve, 16": lambda n: priors.KarhunenLoeve(jnp.minimum, get_times(n), 16),
    "Matern, 1-D": lambda n: priors.Matern(n, 0.1),
    "Matern, 2-D": lambda n: priors.Matern(get_grid_shape(n, 2), 0.1),
    "Matern, 3-D periodic": lambda n: priors.Matern(
        get_grid_shape(n * 0.954, 3), 0.1, boundary="periodic"
    ),
    "Matern, 2-D Neumann": lambda n: priors.Matern(get_grid_shape(n, 2), 0.1, boundary="neumann"),
    "Besov, 1-D": lambda n: priors.Besov(n, 1.5),
    "Besov, 2-D, 2 moments": lambda n: priors.Besov(get_grid_shape(n, 2), 2.5, moments=2),
    "Brownian": lambda n: priors.Brownian(get_times(n)),
    "NestedBrownian": priors.NestedBrownian,
    "BrownianBridge": priors.BrownianBridge,
    "TotalVariation": lambda n: priors.TotalVariation(n, n**0.5),
    "StochasticIntegral": lambda n: priors.StochasticIntegral(lambda t, b: b, n),
    "Exponentiated": lambda n: priors.Exponentiated(priors.Normal(size=n)),
    "Clipped": lambda n: priors.Clipped(priors.Normal(size=n), 0),
    "LevelSet": lambda n: priors.LevelSet(priors.Normal(size=n), [0, 1], [1, 2, 3]),
    "Discretized": lambda n: priors.Discretized(priors.Normal(size=n), 8, "linear"),
    "Projected": lambda n: priors.Projected(priors.NestedBrownian(n), n // 4),
    "ScaleMixture": lambda n: priors.ScaleMixture(priors.HalfNormal(), priors.Normal(size=n)),
    "Hierarchical": lambda n: priors.Hierarchical(
        priors.LogNormal(), lambda sd: priors.Normal(0, sd, size=n)
    ),
    "Joint": lambda n: priors.Joint(a=priors.HalfNormal(), b=priors.Normal(size=n)),
}


def sum_tanh(x):
    return sum(jnp.tanh(leaf).ravel() @ jnp.full(leaf.size, 0.01) for leaf in jax.tree.leaves(x))


def build_noise_case(build, n):
    sinusoid = jnp.asarray(np.sin(get_times(n)) / n**0.5, float)
    y = np.random.default_rng(0).normal(size=n)
    return pax.Problem(priors.Normal(), Partial(jnp.multiply, sinusoid), build(n)), y, None


def build_prior_case(build, n):
    return pax.Problem(build(n), sum_tanh, noise.Gaussian(1)), 0.0, sum_tanh


def measure_cost(problem, y, f, n):
    """Return the warm nanoseconds per element, and the seconds of the first call."""
    options, seconds = (
        {"num_draws": ELEMENT_COUNT // n, "keep": 0, "throw": False, "progress": False},
        [],
    )
    for seed in range(2):
        start_time = time.perf_counter()
        pax.importance(problem, y, key=jax.random.key(seed), f=f, **options).ess.block_until_ready()
        seconds.append(time.perf_counter() - start_time)
    return seconds[1] / ELEMENT_COUNT * 1e9, seconds[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="")
    pattern = parser.parse_args().match
    print(f"{'':<30}" + "".join(f"{f'n = {n}':>12}{'first call':>12}" for n in SIZES))
    for kind, builders, build_case in (
        ("noise", NOISES, build_noise_case),
        ("prior", PRIORS, build_prior_case),
    ):
        for name, build in builders.items():
            if re.search(pattern, f"{kind} {name}"):
                costs = (measure_cost(*build_case(build, n), n) for n in SIZES)
                cells = "".join(f"{warm:>9.1f} ns{first:>10.1f} s" for warm, first in costs)
                print(f"{kind} {name:<24}{cells}", flush=True)


if __name__ == "__main__":
    main()
