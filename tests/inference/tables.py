"""Small simulation tables for `weigh`, and brute-force float64 reference estimates."""

import numpy as np
from scipy import special, stats

from tests import references


def make_table(row_count, channel_count=3, parameter_count=2, seed=0):
    """Signals of order one on a nonlinear manifold, and the parameters that generated them."""
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(parameter_count, channel_count))
    phase = rng.uniform(0, 6, channel_count)
    values = rng.uniform(-1, 1, (row_count, parameter_count))
    return np.sin(values @ mixing + phase), values


def sample_observations(signals, count, scale, seed=1):
    """`count` random rows of `signals`, plus Gaussian noise with standard deviation `scale`."""
    rng = np.random.default_rng(seed)
    true_signals = signals[rng.integers(len(signals), size=count)]
    return true_signals + scale * rng.normal(size=true_signals.shape)


def compute_log_likelihoods(log_density, signals, ys, scale):
    """Yield each observation's log-likelihoods. `log_density` takes whitened residuals."""
    for y, sd in zip(ys, np.broadcast_to(scale, np.shape(ys)), strict=True):
        is_observed = ~np.isnan(y)
        residuals = (y[is_observed] - signals[:, is_observed]) / sd[is_observed]
        yield log_density(residuals) - np.log(sd[is_observed]).sum()


def normal_log_density(r):
    return -(np.einsum("ij,ij->i", r, r) + r.shape[1] * np.log(2 * np.pi)) / 2


def laplace_log_density(r):
    return stats.laplace.logpdf(r).sum(axis=1)


def cauchy_log_density(r):
    return stats.multivariate_t(shape=np.eye(r.shape[1]) / 2, df=1).logpdf(r)


def compute_estimates(log_likelihoods, values, log_weights=None):
    """The reference estimates by field name, with observations along the first axis."""
    log_prior = 0 if log_weights is None else special.log_softmax(log_weights) + np.log(len(values))
    estimates = [
        references.compute_weighted_estimates(row + log_prior, values) for row in log_likelihoods
    ]
    return {name: np.array([row[name] for row in estimates]) for name in estimates[0]}


def assert_estimates_close(posterior, expected, tolerance=0.01, selection=slice(None)):
    """Means within `tolerance` posterior sds, and the log-evidence within `tolerance` nats."""
    actual = {name: np.asarray(getattr(posterior, name), float)[selection] for name in expected}
    expected = {name: array[selection] for name, array in expected.items()}
    assert np.max(abs(actual["mean"] - expected["mean"]) / expected["std"]) < tolerance
    np.testing.assert_allclose(actual["log_evidence"], expected["log_evidence"], 2e-7, tolerance)
    for name in "std", "mcse", "ess":
        np.testing.assert_allclose(actual[name], expected[name], rtol=2 * tolerance, err_msg=name)
