"""The contract table: each prior's constructor, and the exact statistics of its flattened draws."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import linalg, stats

from posterax import priors
from tests.references import make_covariance

TIMES, COV = np.array([0.0, 0.5, 0.7, 3.0]), make_covariance(4)
BASIS, SCALES = np.random.default_rng(0).normal(size=(4, 3)), np.array([1.0, 0.5, 0.2])
SERIES_COV = BASIS * SCALES**2 @ BASIS.T
SINGULAR_COV = np.exp(-(np.subtract.outer(*[np.arange(100)] * 2) ** 2) / 100 - 10)
GRID = np.arange(1, 7) / 6
BROWNIAN_COV = np.minimum.outer(GRID, GRID)
HAAR_BASIS = np.array([[1, 1, 1, 1], [1, 1, -1, -1], [0.5, -0.5, 0, 0], [0, 0, 0.5, -0.5]])
PAIR_AVERAGING = np.kron(np.eye(3), np.full((2, 2), 0.5))
SCALED_LAGS = 3**0.5 * abs(np.subtract.outer(*[np.arange(32) / 32] * 2)) / 0.25


class PriorCase(NamedTuple):
    build: Callable  # maps a scale factor to the prior
    mean: object = 0
    cov: object = None
    marginal: object = None  # the SciPy distribution of the last entry


def _evaluate_kernel(scale, a, b):
    return scale**2 * jnp.minimum(a, b)


def _evaluate_integrand(scale, t, b):
    return scale * b


def _build_conditional_prior(scale, variance):
    return priors.Normal(0, scale * jnp.sqrt(variance))


def _make_series_builder(coefficients):
    return lambda scale: priors.Series(BASIS, SCALES * scale, coefficients=coefficients)


PRIORS = {
    "gaussian": PriorCase(
        lambda scale: priors.Gaussian([1, 2, 3], SCALES * scale), [1, 2, 3], np.diag(SCALES**2)
    ),
    "gaussian-cov": PriorCase(lambda scale: priors.Gaussian(2.0, cov=COV * scale**2), 2, COV),
    "gaussian-singular": PriorCase(
        lambda scale: priors.Gaussian(cov=SINGULAR_COV * scale**2), 0, SINGULAR_COV
    ),
    "brownian": PriorCase(
        lambda scale: priors.Brownian(TIMES, 2 * scale), 0, 4 * np.minimum.outer(TIMES, TIMES)
    ),
    "pushforward": PriorCase(
        lambda scale: priors.Pushforward(lambda z: scale * jnp.cumsum(z), 2),
        0,
        np.array([[1, 1], [1, 2]]),
    ),
    "normal": PriorCase(lambda scale: priors.Normal(1, 2 * scale), marginal=stats.norm(1, 2)),
    "uniform": PriorCase(
        lambda scale: priors.Uniform(-scale, 3 * scale, size=2), marginal=stats.uniform(-1, 4)
    ),
    "log-normal": PriorCase(
        lambda scale: priors.LogNormal(jnp.log(scale), 0.5), marginal=stats.lognorm(0.5)
    ),
    "laplace": PriorCase(lambda scale: priors.Laplace(1, scale), marginal=stats.laplace(1)),
    "half-normal": PriorCase(
        lambda scale: priors.HalfNormal(2 * scale), marginal=stats.halfnorm(0, 2)
    ),
    "half-cauchy": PriorCase(lambda scale: priors.HalfCauchy(scale), marginal=stats.halfcauchy()),
    "gamma": PriorCase(
        lambda scale: priors.Gamma(2.5, scale / 2), marginal=stats.gamma(2.5, scale=0.5)
    ),
    "truncated": PriorCase(
        lambda scale: priors.TruncatedNormal(scale, 2 * scale, low=0),
        marginal=stats.truncnorm(-0.5, np.inf, 1, 2),
    ),
    "stable": PriorCase(lambda scale: priors.Stable(1.0, scale), marginal=stats.cauchy()),
    "series": PriorCase(lambda scale: priors.Series(BASIS, SCALES * scale, mean=1), 1, SERIES_COV),
    "series-laplace": PriorCase(_make_series_builder(priors.Laplace()), 0, 2 * SERIES_COV),
    "series-uniform": PriorCase(_make_series_builder(priors.Uniform(-1, 1)), 0, SERIES_COV / 3),
    "series-stable": PriorCase(
        _make_series_builder(priors.Stable(1.0)), marginal=stats.cauchy(0, abs(BASIS[-1]) @ SCALES)
    ),
    "karhunen-loeve": PriorCase(
        lambda scale: priors.KarhunenLoeve(Partial(_evaluate_kernel, scale), GRID, 6),
        0,
        BROWNIAN_COV,
    ),
    "matern": PriorCase(
        lambda scale: priors.Matern(32, 0.25, scale), 0, (1 + SCALED_LAGS) * np.exp(-SCALED_LAGS)
    ),
    "besov": PriorCase(lambda scale: priors.Besov(4, 2, scale), 0, 2 * HAAR_BASIS.T @ HAAR_BASIS),
    "nested-brownian": PriorCase(
        lambda scale: priors.NestedBrownian(6, scale, duration=2), 0, 2 * BROWNIAN_COV
    ),
    "bridge": PriorCase(
        lambda scale: priors.BrownianBridge(6, scale), 0, BROWNIAN_COV - np.outer(GRID, GRID)
    ),
    "total-variation": PriorCase(
        lambda scale: priors.TotalVariation(6, 6**0.5 / scale), 0, 2 * BROWNIAN_COV
    ),
    "stochastic-integral": PriorCase(
        lambda scale: priors.StochasticIntegral(Partial(_evaluate_integrand, scale), 6),
        0,
        BROWNIAN_COV * (BROWNIAN_COV - 1 / 6) / 2,
    ),
    "exponentiated": PriorCase(
        lambda scale: priors.Exponentiated(priors.NestedBrownian(6, 0.5), scale),
        marginal=stats.lognorm(0.5),
    ),
    "clipped": PriorCase(
        lambda scale: priors.Clipped(priors.Normal(0, 2 * scale, size=1), low=0),
        (2 / np.pi) ** 0.5,
        2 - 2 / np.pi,
    ),
    "level-set": PriorCase(
        lambda scale: priors.LevelSet(priors.NestedBrownian(6), 0, scale * jnp.array([-1.0, 1.0])),
        0,
        2 / np.pi * np.arcsin(np.sqrt(BROWNIAN_COV / np.maximum.outer(GRID, GRID))),
    ),
    "discretized": PriorCase(
        lambda scale: priors.Discretized(priors.NestedBrownian(6, scale), 3),
        0,
        PAIR_AVERAGING @ BROWNIAN_COV @ PAIR_AVERAGING,
    ),
    "projected": PriorCase(
        lambda scale: priors.Projected(priors.NestedBrownian(4, scale), 1),
        0,
        np.outer(*[np.arange(1, 5) / 4] * 2),
    ),
    "joint": PriorCase(
        lambda scale: priors.Joint(b=priors.NestedBrownian(6, scale), a=priors.Laplace(0, scale)),
        0,
        linalg.block_diag(2, BROWNIAN_COV),
    ),
    "hierarchical": PriorCase(
        lambda scale: priors.Mapped(
            priors.Hierarchical(priors.Gamma(1, 2), Partial(_build_conditional_prior, scale)),
            operator.itemgetter("value"),
        ),
        marginal=stats.laplace(),
    ),
    "scale-mixture": PriorCase(
        lambda scale: priors.ScaleMixture(priors.Uniform(0, scale), priors.NestedBrownian(6)),
        0,
        BROWNIAN_COV / 3,
    ),
}
