"""Closed-form posterior, risk and contraction rate of the Gaussian sequence model.

    y_j = s_j theta_j + noise xi_j,    theta_j ~ N(0, tau_j^2),    xi_j ~ N(0, 1)

`gains` are the s_j and `scales` the tau_j. The formulas contain no subtraction, so they do not
cancel at small noise, and no division by a gain, so a gain may be zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.utils import validation

# `power_law_risk` treats the data as uninformative where the signal-to-noise ratio is below this.
_MAX_TAIL_SNR = 0.01


class Moments(NamedTuple):
    """The result of `posterior`.

    Attributes:
        mean: the posterior mean of each theta_j.
        std: the posterior standard deviation of each theta_j.
    """

    mean: Array
    std: Array


class Risk(NamedTuple):
    """The three terms of E int |theta' - theta|^2 dPosterior(theta'), for a fixed true theta.

    Attributes:
        squared_bias: the squared bias of the posterior mean.
        variance: the sampling variance of the posterior mean.
        spread: the trace of the posterior covariance.
    """

    squared_bias: Array
    variance: Array
    spread: Array

    @property
    def total(self) -> Array:
        """The sum of the three terms."""
        return self.squared_bias + self.variance + self.spread

    def tail_bound(self, radius: ArrayLike) -> Array:
        """Return Markov's bound on the expected posterior mass beyond `radius` from the truth."""
        return jnp.minimum(self.total / validation.as_positive("radius", radius) ** 2, 1.0)


def posterior(y: ArrayLike, gains: ArrayLike, scales: ArrayLike, noise: ArrayLike) -> Moments:
    """Compute the independent Gaussian posteriors of the theta_j.

        mean_j = s_j tau_j^2 y_j / v_j,    std_j^2 = tau_j^2 noise^2 / v_j,
        where v_j = s_j^2 tau_j^2 + noise^2

    Args:
        y: the observations. Where one is NaN, the posterior equals the prior.
        gains: the s_j: a scalar, or an array shaped like `y`.
        scales: the prior standard deviations tau_j, likewise.
        noise: the noise standard deviation, likewise.

    Returns:
        `Moments` shaped like `y`.

    Examples:
        >>> [round(float(moment[0]), 4) for moment in posterior([2.0], 1, 1, 1)]
        [1.0, 0.7071]
    """
    y = validation.as_observations("y", y)
    return _compute_posterior(y, *_validate_model(y.shape, "y", gains, scales, noise))


@jax.jit
def _compute_posterior(y: Array, gains: Array, scales: Array, noise: Array) -> Moments:
    is_observed = ~jnp.isnan(y)
    signal_std = jnp.where(is_observed, gains * scales, 0.0)
    marginal_std = jnp.hypot(signal_std, noise)
    return Moments(
        scales * (signal_std / marginal_std) * (jnp.where(is_observed, y, 0.0) / marginal_std),
        scales * (noise / marginal_std),
    )


def risk(truth: ArrayLike, gains: ArrayLike, scales: ArrayLike, noise: ArrayLike) -> Risk:
    """Compute the frequentist risk of the posterior, summed over the given coordinates.

    Each omitted coordinate would add about theta_j^2 + tau_j^2.

    Args:
        truth: the true theta_j.
        gains, scales, noise: as for `posterior`: scalars, or arrays shaped like `truth`.

    Returns:
        The three terms, as a `Risk`.

    Examples:
        >>> [round(float(term), 4) for term in risk([2.0], 1, 1, 1)]
        [1.0, 0.25, 0.5]
    """
    truth = validation.as_finite("truth", truth)
    return _compute_risk(truth, *_validate_model(truth.shape, "truth", gains, scales, noise))


@jax.jit
def _compute_risk(truth: Array, gains: Array, scales: Array, noise: Array) -> Risk:
    marginal_std = jnp.hypot(gains * scales, noise)
    signal_fraction = (gains * scales / marginal_std) ** 2
    noise_fraction = (noise / marginal_std) ** 2
    posterior_variance = scales**2 * noise_fraction
    return Risk(
        jnp.sum((noise_fraction * truth) ** 2),
        jnp.sum(signal_fraction * posterior_variance),
        jnp.sum(posterior_variance),
    )


def power_law_risk(
    noise: ArrayLike,
    *,
    ill_posedness: ArrayLike,
    prior_smoothness: ArrayLike,
    smoothness: ArrayLike,
    terms: int = 10**6,
) -> Risk:
    """Compute the risk over all j when the gains, prior scales and truth follow power laws.

        s_j = j^-p,    tau_j = j^(-1/2 - a),    theta_j = j^(-1/2 - b)

    Args:
        noise: the noise standard deviation.
        ill_posedness: the exponent p.
        prior_smoothness: the exponent a.
        smoothness: the exponent b.
        terms: the number of coordinates summed explicitly. The remainder is approximated by an
            integral, which requires the data to be uninformative there.

    Returns:
        The three terms, as a `Risk`.

    Examples:
        >>> exponents = {"ill_posedness": 1, "prior_smoothness": 1, "smoothness": 1}
        >>> round(float(power_law_risk(0.01, **exponents).total), 3)
        0.033
    """
    p, a, b = _validate_exponents(ill_posedness, prior_smoothness, smoothness)
    terms, noise = (
        validation.as_count("terms", terms),
        validation.as_positive_scalar("noise", noise),
    )
    tail_snr = validation.as_constrained(
        "the signal-to-noise ratio of the last term",
        terms ** -(0.5 + a + p) / noise,
        lambda x: x < _MAX_TAIL_SNR,
        f"below {_MAX_TAIL_SNR}: increase terms",
    )
    j = jnp.arange(1, terms + 1, dtype=float)
    tail_start = terms + 0.5 + 0 * tail_snr  # under jit, a failed validation propagates as NaN
    head = risk(j ** -(0.5 + b), j**-p, j ** -(0.5 + a), noise)
    bias_tail, spread_tail = (tail_start ** (-2 * exponent) / (2 * exponent) for exponent in (b, a))
    return Risk(head.squared_bias + bias_tail, head.variance, head.spread + spread_tail)


def contraction_rate(
    *, ill_posedness: ArrayLike, prior_smoothness: ArrayLike, smoothness: ArrayLike
) -> Array:
    """Compute the rate r at which the posterior of `power_law_risk` contracts, as noise^r.

        r = 2 min(a, b) / (1 + 2a + 2p)

    It is the minimax rate when a = b.

    Args:
        ill_posedness: the exponent p.
        prior_smoothness: the exponent a.
        smoothness: the exponent b.

    Returns:
        The scalar r.

    Examples:
        >>> round(float(contraction_rate(ill_posedness=1, prior_smoothness=1, smoothness=1)), 3)
        0.4
    """
    p, a, b = _validate_exponents(ill_posedness, prior_smoothness, smoothness)
    return 2 * jnp.minimum(a, b) / (1 + 2 * a + 2 * p)


def _validate_exponents(p: ArrayLike, a: ArrayLike, b: ArrayLike) -> tuple[Array, Array, Array]:
    return (
        validation.as_scalar("ill_posedness", validation.as_non_negative("ill_posedness", p)),
        validation.as_positive_scalar("prior_smoothness", a),
        validation.as_positive_scalar("smoothness", b),
    )


def _validate_model(
    shape: tuple[int, ...],
    reference_name: str,
    gains: ArrayLike,
    scales: ArrayLike,
    noise: ArrayLike,
) -> list[Array]:
    """Return the parameters as arrays: scalars, or of the `shape` of argument `reference_name`."""
    parameters = {
        "gains": validation.as_finite("gains", gains),
        "scales": validation.as_non_negative("scales", scales),
        "noise": validation.as_positive("noise", noise),
    }
    for name, array in parameters.items():
        validation.check_scalar_or_shape(name, array, shape, reference_name)
    return list(parameters.values())
