"""Small test problems with reference posteriors. They are shared, so each compiles once."""

import jax
import jax.numpy as jnp
import numpy as np

import posterax as pax
from tests import references

KEY = jax.random.key(0)
MATRIX = np.array([[1.0, 0.4], [-0.3, 0.9], [0.7, -0.6]])
NONLINEAR_Y = np.array([0.9, -0.4, 1.2])


def identity(x):
    return x


def nonlinear_forward(x, xp=jnp):
    linear = x @ MATRIX.T
    return linear + 0.5 * xp.sin(2 * linear[..., ::-1])


SCALAR_PROBLEM = pax.Problem(pax.priors.Gaussian(0, 1), identity, pax.noise.Gaussian(1))


def build_nonlinear_problem(noise):
    return pax.Problem(pax.priors.Gaussian([0, 0], 1), nonlinear_forward, noise)


def compute_nonlinear_reference(row):
    """Compute the posterior by quadrature, for the noise in a row of the noise catalogue."""
    return references.integrate_on_grid(
        lambda z: row.log_density(NONLINEAR_Y - nonlinear_forward(z, np), np.ones(3, bool))
    )


def build_linear_problem(channel_count, dim, missing=()):
    """Return a linear Gaussian problem, its data, and a function from data to its posterior."""
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(channel_count, dim))
    y, mean = rng.normal(size=channel_count), rng.normal(size=dim)
    prior_cov, noise_cov = (
        references.make_covariance(dim),
        references.make_covariance(channel_count, 1) / 100,
    )
    y[list(missing)] = np.nan
    observed = ~np.isnan(y)

    def compute_reference(y):
        return references.solve_linear_gaussian(
            matrix[observed], y[observed], noise_cov[observed][:, observed], prior_cov, mean
        )

    prior, noise = pax.priors.Gaussian(mean, cov=prior_cov), pax.noise.Gaussian(cov=noise_cov)
    return pax.Problem(prior, matrix, noise), y, compute_reference
