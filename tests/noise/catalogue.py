"""The table of noises for contract tests: a constructor and an independent reference for each."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import linalg, stats

import posterax as pax
from tests.references import make_covariance

SCALE = np.array([0.5, 1.3, 0.8])
COV = make_covariance(3)
TIMES = np.array([0.4, 0.9, 2.0])
STEPS, BROWNIAN = np.diff(TIMES, prepend=0), np.minimum.outer(TIMES, TIMES)
CIRCULANT = linalg.circulant([1.0, 0.3, 0.3])
BASIS = np.array([[1.0, 0.0, 0.0], [0.5, 1.0, -0.4], [-0.3, 0.2, 0.9]])
ANGLES = 2 * np.pi * np.arange(3) / 3
FOURIER = np.stack([np.ones(3), 2**0.5 * np.cos(ANGLES), 2**0.5 * np.sin(ANGLES)], axis=1)
INVERSE_CHI = stats.gengamma(2, -2, scale=2**0.5)  # with four degrees of freedom


class Row(NamedTuple):
    build: Callable  # takes a multiplier of the scale
    log_density: Callable  # of residuals (..., observed), given the mask of observed channels
    first_marginal: object  # its marginal distribution, or None if it has no closed form
    observed_masks: tuple = ((True, False, True), (False, True, False))  # supported observed masks


class Logistic(pax.noise.Noise):
    """A user-defined subclass, which uses the generic likelihood."""

    def __init__(self, scale):
        self.scale = jnp.asarray(scale, float)

    def log_density(self, y, signal):
        observed = ~jnp.isnan(y)
        r = (jnp.where(observed, y, 0.0) - signal) / self.scale
        return jnp.sum(
            jnp.where(observed, -2 * jnp.logaddexp(r / 2, -r / 2) - jnp.log(self.scale), 0)
        )

    def sample(self, key, signal):
        return signal + self.scale * jax.random.logistic(key, signal.shape)


def _build_independent_reference(distribution, scale):
    scale = np.broadcast_to(scale, 3)
    return lambda r, observed: (
        distribution.logpdf(r / scale[observed]) - np.log(scale[observed])
    ).sum(axis=-1)


def _build_normal_reference(cov):
    return lambda r, observed: stats.multivariate_normal(cov=cov[observed][:, observed]).logpdf(r)


def _build_cauchy_reference(cov):
    return lambda r, observed: stats.multivariate_t(
        shape=cov[observed][:, observed] / 2, df=1
    ).logpdf(r)


def _build_student_reference(cov, df=4):
    return lambda r, observed: stats.multivariate_t(shape=cov[observed][:, observed], df=df).logpdf(
        r
    )


def _build_basis_reference(distribution, basis):
    def log_density(r, observed):
        coefficients = r @ np.linalg.inv(basis * SCALE).T
        return distribution.logpdf(coefficients).sum(axis=-1) - np.linalg.slogdet(basis * SCALE)[1]

    return log_density


def _compute_subordinated_reference(r, observed):
    """Steps 1 and 2 share a rate, which is InvGamma(2, 1.5). Step 3 has its own."""
    first = _build_student_reference(0.75 * BROWNIAN[:2, :2])(
        r[..., : observed[:2].sum()], observed[:2]
    )
    if not observed[2]:
        return first
    return first + stats.t(4, scale=(0.75 * STEPS[2]) ** 0.5).logpdf(r[..., -1] - r[..., -2])


def _compute_euler_reference(r, observed):
    previous = np.concatenate([0 * r[..., :1], r[..., :-1]], axis=-1)
    drift = TIMES - STEPS - np.tanh(previous)
    return stats.norm(previous + drift * STEPS, STEPS**0.5).logpdf(r).sum(axis=-1)


def _compute_drift(s, t, e):
    return s * (t - jnp.tanh(e / s))


def _compute_log_skew_factor(s, r):
    return jnp.log(2.0) + jax.nn.log_sigmoid(r[1] / s)


def _is_below_threshold(s, r):
    return r[1] < 0.5 * s


def _compute_logistic_terms(scale, y, signal):
    return jax.scipy.stats.logistic.logpdf(y, signal, scale)


def _sample_logistic(scale, key, signal):
    return signal + scale * jax.random.logistic(key, signal.shape)


def _compute_gumbel_log_density(x):
    return -x - jnp.exp(-x)


def _build_gaussian(s):
    return pax.noise.Gaussian(SCALE * s)


NOISES = {
    "brownian": Row(
        lambda s=1.0: pax.noise.Brownian(TIMES, s),
        _build_normal_reference(BROWNIAN),
        stats.norm(0, 0.4**0.5),
    ),
    "stationary": Row(
        lambda s=1.0: pax.noise.Stationary(np.array([1.6, 0.7, 0.7]) * s**2),
        _build_normal_reference(CIRCULANT),
        stats.norm(),
    ),
    "student": Row(
        lambda s=1.0: pax.noise.StudentT(4, SCALE * s),
        _build_student_reference(np.diag(SCALE**2)),
        stats.t(4, 0, 0.5),
    ),
    "student-brownian": Row(
        lambda s=1.0: pax.noise.StudentT(70, cov=pax.noise.Brownian(TIMES, s)),
        _build_student_reference(BROWNIAN, 70),
        stats.t(70, 0, 0.4**0.5),
    ),
    "scale-mixture": Row(
        lambda s=1.0: pax.noise.ScaleMixture(INVERSE_CHI, SCALE * s),
        _build_student_reference(np.diag(SCALE**2)),
        stats.t(4, 0, 0.5),
    ),
    "subordinated": Row(
        lambda s=1.0: pax.noise.Subordinated(TIMES, 2, 2, 1.5 * s**2),
        _compute_subordinated_reference,
        stats.t(4, 0, 0.3**0.5),
        ((False, True, True), (True, False, False)),
    ),
    "independent-t": Row(
        lambda s=1.0: pax.noise.IndependentT(3, SCALE * s),
        _build_independent_reference(stats.t(3), SCALE),
        stats.t(3, 0, 0.5),
    ),
    "cauchy-basis": Row(
        lambda s=1.0: pax.noise.Cauchy(SCALE * s, basis=BASIS),
        _build_basis_reference(stats.cauchy, BASIS),
        stats.cauchy(0, 0.5),
        (),
    ),
    "laplace-fourier": Row(
        lambda s=1.0: pax.noise.Laplace(SCALE * s, basis="fourier"),
        _build_basis_reference(stats.laplace, FOURIER),
        None,
        (),
    ),
    "decomposable": Row(
        lambda s=1.0: pax.noise.Decomposable(
            _compute_gumbel_log_density, 3 * SCALE * s, sample=jax.random.gumbel
        ),
        _build_independent_reference(stats.gumbel_r, 3 * SCALE),
        stats.gumbel_r(0, 1.5),
    ),
    "dominated": Row(
        lambda s=1.0: pax.noise.Dominated(
            _build_gaussian(s), Partial(_compute_log_skew_factor, s), log_bound=np.log(2)
        ),
        lambda r, observed: (
            _build_independent_reference(stats.norm, SCALE)(r, observed)
            + np.log1p(np.tanh(r[..., 1] / 2))
        ),
        stats.norm(0, 0.5),
        (),
    ),
    "restricted": Row(
        lambda s=1.0: pax.noise.Restricted(
            _build_gaussian(s), Partial(_is_below_threshold, 4 * s), stats.norm.cdf(2 / 1.3)
        ),
        lambda r, observed: (
            stats.truncnorm(-np.inf, [np.inf, 2 / 1.3, np.inf], 0, SCALE).logpdf(r).sum(-1)
        ),
        stats.norm(0, 0.5),
        (),
    ),
    "diffusion": Row(
        lambda s=1.0: pax.noise.Diffusion(TIMES, Partial(_compute_drift, s), s),
        _compute_euler_reference,
        stats.norm(0, 0.4**0.5),
        (),
    ),
    "custom": Row(
        lambda s=1.0: pax.noise.Custom(
            Partial(_compute_logistic_terms, SCALE * s), Partial(_sample_logistic, SCALE * s)
        ),
        _build_independent_reference(stats.logistic, SCALE),
        stats.logistic(0, 0.5),
    ),
    "gaussian": Row(
        lambda s=1.0: pax.noise.Gaussian(0.7 * s),
        _build_independent_reference(stats.norm, 0.7),
        stats.norm(0, 0.7),
    ),
    "gaussian-channels": Row(
        lambda s=1.0: pax.noise.Gaussian(SCALE * s),
        _build_independent_reference(stats.norm, SCALE),
        stats.norm(0, 0.5),
    ),
    "gaussian-cov": Row(
        lambda s=1.0: pax.noise.Gaussian(cov=COV * s**2),
        _build_normal_reference(COV),
        stats.norm(0, COV[0, 0] ** 0.5),
    ),
    "laplace": Row(
        lambda s=1.0: pax.noise.Laplace(SCALE * s),
        _build_independent_reference(stats.laplace, SCALE),
        stats.laplace(0, 0.5),
    ),
    "stable-1": Row(
        lambda s=1.0: pax.noise.SubGaussian(1, SCALE * s),
        _build_cauchy_reference(np.diag(SCALE**2)),
        stats.cauchy(0, 0.5 / 2**0.5),
    ),
    "stable-1-cov": Row(
        lambda s=1.0: pax.noise.SubGaussian(1, cov=COV * s**2),
        _build_cauchy_reference(COV),
        stats.cauchy(0, (COV[0, 0] / 2) ** 0.5),
    ),
    "stable-2": Row(
        lambda s=1.0: pax.noise.SubGaussian(2, SCALE * s),
        _build_independent_reference(stats.norm, SCALE),
        stats.norm(0, 0.5),
    ),
    "general": Row(
        lambda s=1.0: Logistic(SCALE * s),
        _build_independent_reference(stats.logistic, SCALE),
        stats.logistic(0, 0.5),
    ),
}
