"""Multimodal and ill-conditioned test posteriors, with quadrature or closed-form references."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import posterax as pax

STANDARD = pax.priors.Gaussian(0, 1)
SENSORS = np.array([[0.7, 0.7], [0.703, 0.7], [0.7, 0.703]])
COUNTS = np.array([40, 37, 29, 12, 4, 3, 9, 19, 77, 82, 33])


class Case(NamedTuple):
    """`mean` and `std` are those of `f(x)`. `error` bounds the error of each reference value."""

    problem: pax.Problem
    y: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    log_evidence: float
    f: object = None
    error: float = 0.0

    def solve(self, seed, **options):
        key = jax.random.key(seed)
        return pax.solve(self.problem, self.y, key=key, f=self.f, progress=False, **options)

    def compute_scores(self, post):
        """The z-scores of the means, and of the log evidence."""
        means = (post.mean - self.mean) / np.hypot(post.mcse, self.error)
        error = np.hypot(post.log_evidence_se, self.error)
        return np.atleast_1d(means), float((post.log_evidence - self.log_evidence) / error)


def integrate(points, log_density, cell_volume):
    """Return the mean, std and log integral of a density on a uniform grid."""
    weights = special.softmax(log_density)
    mean = weights @ points
    std = np.sqrt(weights @ (points - mean) ** 2)
    return mean, std, special.logsumexp(log_density) + np.log(cell_volume)


def integrate_scalar(log_likelihood, prior_mean=0.0, bounds=(-9, 9)):
    edges = np.linspace(*bounds, 1_800_001)
    x = (edges[1:] + edges[:-1]) / 2
    return integrate(x, stats.norm.logpdf(x, prior_mean) + log_likelihood(x), x[1] - x[0])


def create_grid(*axes):
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    return points, np.prod([axis[1] - axis[0] for axis in axes])


def identity(x):
    return x


def get_first(x):
    return x[0]


def build_cauchy_peak():
    problem = pax.Problem(STANDARD, identity, pax.noise.Cauchy(0.01))
    return Case(problem, 4.0, *integrate_scalar(lambda x: stats.cauchy.logpdf(4, x, 0.01)))


def build_distant_peak():
    problem = pax.Problem(STANDARD, identity, pax.noise.StudentT(4, 0.01))
    return Case(problem, 6.0, *integrate_scalar(lambda x: stats.t.logpdf(6, 4, x, 0.01)))


def build_small_mode():
    problem = pax.Problem(STANDARD, lambda x: (x - 1) ** 2, pax.noise.Gaussian(0.01))
    return Case(problem, 4.0, *integrate_scalar(lambda x: stats.norm.logpdf(4, (x - 1) ** 2, 0.01)))


def read_sensors(x, xp=jnp, width=0.003):
    offsets = xp.stack([x - sensor.reshape((1,) * (x.ndim - 1) + (2,)) for sensor in SENSORS], -2)
    return xp.exp(-xp.sum(offsets**2, axis=-1) / (2 * width**2))


def build_plateau():
    y = read_sensors(np.array([[0.701, 0.701]]), np)[0]
    points, area = create_grid(*[np.linspace(0.68, 0.72, 801)] * 2)
    log_density = stats.norm.logpdf(y, read_sensors(points, np), 0.05).sum(axis=1)
    problem = pax.Problem(pax.priors.Uniform(0, 1, size=2), read_sensors, pax.noise.Gaussian(0.05))
    return Case(problem, y, *integrate(points, log_density, area))


def build_two_signs(dim=10):
    prior = pax.priors.Gaussian(0.4 * np.eye(dim)[0], 1)
    problem = pax.Problem(prior, square_first, pax.noise.Gaussian(0.02))
    mean, std, log_evidence = integrate_scalar(lambda x: stats.norm.logpdf(2.25, x**2, 0.02), 0.4)
    log_evidence += (dim - 1) * stats.norm.logpdf(0, scale=np.hypot(1, 0.02))
    return Case(problem, 2.25 * np.eye(dim)[0], mean, std, log_evidence, get_first)


def square_first(x):
    return jnp.concatenate([x[:1] ** 2, x[1:]])


def build_two_gaussians(scale=0.1, dim=20):
    """Masses 0.1 and 0.9, at 0.5 and -0.5 in every coordinate."""

    def log_likelihood(y, x):
        terms = [
            np.log(mass).item() + jax.scipy.stats.norm.logpdf(x, centre, scale).sum()
            for mass, centre in ((0.1, 0.5), (0.9, -0.5))
        ]
        return jnp.logaddexp(*terms)

    prior = pax.priors.Uniform(-2, 2, size=dim)
    problem = pax.Problem(prior, identity, pax.noise.Custom(log_likelihood))
    std = np.sqrt(0.09 + scale**2)
    return Case(problem, np.zeros(dim), np.full(dim, -0.4), np.full(dim, std), -dim * np.log(4))


def compute_rates(x):
    distances = np.subtract.outer(*[np.arange(-10.0, 11, 2)] * 2)
    kernel = jnp.exp(-(distances**2) / (2 * x["rho"] ** 2)) + 2e-6 * np.eye(len(COUNTS))
    return jnp.exp(x["alpha"] * jnp.linalg.cholesky(kernel) @ x["z"])


def build_poisson_process():
    """posteriordb's gp_pois_regr. The reference is a quadrature over rho and alpha."""
    prior = pax.priors.Joint(
        rho=pax.priors.Gamma(25, 0.25), alpha=pax.priors.HalfNormal(2), z=pax.priors.Normal(size=11)
    )
    problem = pax.Problem(prior, compute_rates, pax.noise.Poisson())
    return Case(problem, COUNTS, 2.920, 0.787, -47.623, lambda x: x["alpha"], 0.003)


def build_cliff():
    def log_likelihood(y, x):
        return jnp.where(x < 3.5, -1e10, jax.scipy.stats.norm.logpdf(y, x, 0.5))

    problem = pax.Problem(STANDARD, identity, pax.noise.Custom(log_likelihood))
    return Case(
        problem, 2.0, *integrate_scalar(lambda x: stats.norm.logpdf(2, x, 0.5), 0, (3.5, 9))
    )


def build_sorted_pair():
    """Each of the two modes is the linear Gaussian posterior."""
    y, variance = np.array([-0.5, 0.8]), 1 + 0.01**2
    problem = pax.Problem(pax.priors.Pushforward(jnp.sort, 2), identity, pax.noise.Gaussian(0.01))
    log_evidence = np.log(2) + stats.norm.logpdf(y, scale=variance**0.5).sum()
    return Case(problem, y, y / variance, np.full(2, 0.01 / variance**0.5), log_evidence)


def build_folded_scale():
    prior = pax.priors.Pushforward(lambda z: abs(z[0]), 1)
    mean, std, log_half = integrate_scalar(lambda x: stats.norm.logpdf(1.3, x, 0.005), 0, (0, 9))
    return Case(
        pax.Problem(prior, identity, pax.noise.Gaussian(0.005)),
        1.3,
        mean,
        std,
        log_half + np.log(2),
    )


def build_ridge(width=0.02):
    """A posterior concentrated along a parabola."""
    problem = pax.Problem(
        pax.priors.Normal(size=2), lambda x: x[1] - x[0] ** 2, pax.noise.Gaussian(width)
    )
    points, area = create_grid(np.linspace(-3, 3, 3001), np.linspace(-7, 7, 301) * width)
    log_density = stats.norm.logpdf(points[:, 1], scale=width)
    points[:, 1] += points[:, 0] ** 2 - 0.5
    return Case(
        problem, -0.5, *integrate(points, log_density + stats.norm.logpdf(points).sum(axis=1), area)
    )


def oscillate(x, xp=jnp):
    return xp.exp(1.5 * x) * xp.sin(4 * x)


def build_unequal_widths():
    """Five modes or more, whose widths differ a hundredfold."""
    problem = pax.Problem(STANDARD, oscillate, pax.noise.Gaussian(0.01))
    return Case(
        problem,
        0.1,
        *integrate_scalar(lambda x: stats.norm.logpdf(0.1, oscillate(x, np), 0.01), 0, (-5, 4)),
    )


CASES = {
    "Cauchy peak": build_cauchy_peak,
    "distant peak": build_distant_peak,
    "small mode": build_small_mode,
    "plateau": build_plateau,
    "two signs": build_two_signs,
    "two Gaussians": build_two_gaussians,
    "Poisson process": build_poisson_process,
    "cliff": build_cliff,
    "sorted pair": build_sorted_pair,
    "folded scale": build_folded_scale,
    "ridge": build_ridge,
    "wide ridge": lambda: build_ridge(0.05),
    "banana": lambda: build_ridge(0.12),
    "unequal widths": build_unequal_widths,
}
