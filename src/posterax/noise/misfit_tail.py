"""The probability that a noise's misfit at the true signal exceeds a value.

It is exact for Gaussian, Laplace, Student-t and diffusion noise, and otherwise an upper bound.
Concrete inputs are evaluated with SciPy, so that they compile nothing.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from posterax.noise.base import ArrayOrNumPy, Noise
from posterax.noise.decomposable import IndependentT
from posterax.noise.dominated import Diffusion, Restricted
from posterax.noise.joint import JointNoise
from posterax.noise.laplace import Laplace
from posterax.noise.poisson import Poisson
from posterax.noise.radial import is_gaussian
from posterax.noise.reweighted import ReweightedNoise
from posterax.noise.scale_mixture import MixtureDistribution, ScaleMixture
from posterax.noise.student import StudentT
from posterax.noise.sub_gaussian import SubGaussian
from posterax.noise.subordinated import Subordinated
from posterax.noise.whitened import WhitenedNoise
from posterax.tracing.cache import jit_model
from posterax.utils.pytree import get_array_module

_MAX_STUDENT_DF = 1e4  # `betainc` is inaccurate above it in float32; a smaller df is conservative
_MIXTURE_TAILS = 2.0 ** -np.arange(2, 45)  # the tail probabilities at which a mixture is bounded


class _GammaBound(NamedTuple):
    """A gamma distribution that dominates the deficit, the log-density below its maximum."""

    shape: Any
    rate: Any
    has_tail_bound: bool = True  # otherwise only its moment generating function dominates


def compute_signal_tail(noise: Noise, y: Array, signal: Array) -> Array:
    """Apply `compute_misfit_tail` to the misfit of one `signal`. Joint parts are tested apart."""
    if isinstance(noise, ReweightedNoise):
        return compute_signal_tail(noise.noise, y, signal)
    if not isinstance(noise, JointNoise):
        return compute_misfit_tail(noise, y[None], noise.compute_misfit(y, signal)[None])[0]
    parts = map(compute_signal_tail, noise.parts, *map(noise.layout.split, (y, signal)))
    tails = jnp.stack(list(parts))
    part_count = jnp.sum(~jnp.isnan(tails), dtype=float)
    return -jnp.expm1(part_count * jnp.log1p(-jnp.nanmin(tails)))  # Sidak's correction


def compute_misfit_tail(noise: Noise, ys: ArrayOrNumPy, misfits: ArrayOrNumPy) -> Any:
    """Bound P(misfit of new data at the true signal >= `misfits`), for each row of `ys`.

    `misfits` are values of `noise.compute_misfit`. The result is NaN for a row with no observed
    channel, and for a noise whose misfit has no known distribution.
    """
    xp = get_array_module((noise, ys, misfits))
    counts, misfits = xp.asarray(_count_observed(ys), float), xp.asarray(misfits, float)
    with np.errstate(all="ignore"):
        tails = _compute_tail(noise, ys, xp.maximum(counts, 1), misfits)
    tails = xp.where(misfits == xp.inf, 0.0, xp.minimum(tails, 1.0))
    return xp.where(counts > 0, tails, xp.nan)


def _count_observed(ys: ArrayOrNumPy) -> Any:
    return (ys == ys).reshape(len(ys), -1).sum(axis=1)


def _compute_tail(noise: Noise, ys: ArrayOrNumPy, counts: Any, misfits: Any) -> Any:
    xp = get_array_module((noise, ys, misfits))
    special = scipy.special if xp is np else jax.scipy.special
    if isinstance(noise, StudentT):
        df = xp.minimum(xp.asarray(noise.df, float), _MAX_STUDENT_DF)
        return special.betainc(df / 2, counts / 2, df / (df + misfits))
    if isinstance(noise, SubGaussian) and not is_gaussian(noise):
        # Markov's inequality for 1 - exp(-misfit / q), then Jensen's for the chi-squared factor.
        return xp.expm1(-((counts / misfits) ** (noise.alpha / 2))) / float(np.expm1(-1))
    if isinstance(noise, ScaleMixture):
        return _bound_mixture_tail(noise.distribution, counts, misfits)
    if isinstance(noise, JointNoise):
        return _bound_joint_tail(noise, ys, misfits)
    if isinstance(noise, Restricted):
        log_normalizer = xp.asarray(noise.log_bound, float)
        if (bound := _find_gamma_bound(noise.noise, counts)) is None:
            return misfits * xp.nan
        deficits = misfits + log_normalizer + xp.asarray(_compute_max_log_density(noise.noise, ys))
        return _compute_gamma_tail(bound, deficits) * xp.exp(log_normalizer)
    if (bound := _find_gamma_bound(noise, counts)) is None:
        return misfits * xp.nan
    if isinstance(noise, WhitenedNoise):
        return _compute_gamma_tail(bound, misfits / 2 if is_gaussian(noise) else misfits)
    return _compute_gamma_tail(bound, misfits + xp.asarray(_compute_max_log_density(noise, ys)))


def _bound_joint_tail(noise: JointNoise, ys: ArrayOrNumPy, misfits: Any) -> Any:
    """The deficits of the parts add. A Gaussian part's misfit is twice its deficit."""
    xp = get_array_module((noise, ys, misfits))
    total = _GammaBound(0.0, 1.0)
    for part, part_ys in zip(noise.parts, noise.layout.split(ys), strict=True):
        if (bound := _find_gamma_bound(part, xp.asarray(_count_observed(part_ys), float))) is None:
            return misfits * xp.nan
        total = _GammaBound(
            total.shape + bound.shape,
            xp.minimum(total.rate, bound.rate),
            total.has_tail_bound and bound.has_tail_bound,
        )
        if not isinstance(part, WhitenedNoise):
            misfits = misfits + xp.asarray(_compute_max_log_density(part, part_ys))
    return _compute_gamma_tail(
        total, misfits / 2 if any(map(is_gaussian, noise.parts)) else misfits
    )


def _find_gamma_bound(noise: Noise, counts: Any) -> _GammaBound | None:
    """Return the bound on the deficit of `counts` observed channels, if one is known."""
    if is_gaussian(noise) or isinstance(noise, Diffusion):
        return _GammaBound(counts / 2, 1.0)
    if isinstance(noise, Laplace):
        return _GammaBound(counts, 1.0)
    if isinstance(noise, Poisson):
        # Half the deviance of one count has E exp(t deficit) <= 1 / (1 - t), at any rate.
        return _GammaBound(counts, 1.0, has_tail_bound=False)
    if isinstance(noise, IndependentT):
        return _bound_student_blocks(noise.df, 1, counts)
    if isinstance(noise, Subordinated):
        return _bound_student_blocks(noise.df, noise.width, counts)
    return None


def _bound_student_blocks(df: Array, width: Any, counts: Any) -> _GammaBound:
    """Bound independent Student-t blocks of at most `width` channels.

    A block's deficit is (df + width) / 2 times a sum of terms -log Beta(a, 1/2) with a >= df / 2,
    one for each channel. By their density ratios, Gamma(1/2, a - 1/4) and Exp(a) dominate a term.
    """
    xp = get_array_module((df, counts))
    df = xp.asarray(df, float)
    return _GammaBound(
        xp.where(df >= 1, counts / 2, counts), xp.where(df >= 1, df - 0.5, df) / (df + width)
    )


def _compute_gamma_tail(bound: _GammaBound, deficits: Any) -> Any:
    xp = get_array_module((bound, deficits))
    scaled = xp.maximum(bound.rate * deficits, 0.0)
    if bound.has_tail_bound:
        return (scipy.special if xp is np else jax.scipy.special).gammaincc(bound.shape, scaled)
    ratios = xp.maximum(scaled / bound.shape, 1.0)
    return xp.exp(bound.shape * (1 - ratios + xp.log(ratios)))  # Chernoff's bound


def _bound_mixture_tail(distribution: MixtureDistribution, counts: Any, misfits: Any) -> Any:
    """The misfit g^2 chi^2 exceeds a product of upper quantiles only if one factor does."""
    xp = get_array_module((counts, misfits))
    exponents = xp.asarray(-np.log(_MIXTURE_TAILS), float)[None]
    counts = counts[:, None]
    chi_squared = counts + 2 * xp.sqrt(counts * exponents) + 2 * exponents  # Laurent and Massart
    log_variances = xp.asarray(_compute_log_variance_quantiles(distribution), float)[None]
    is_exceeded = xp.log(misfits[:, None] / chi_squared) > log_variances
    tails = xp.where(is_exceeded, 2 * xp.exp(-exponents), 1.0).min(axis=1)
    return xp.where(xp.isnan(misfits), xp.nan, tails)


@functools.lru_cache(maxsize=64)
def _compute_log_variance_quantiles(distribution: MixtureDistribution) -> np.ndarray:
    return 2 * distribution.compute_log_quantile(-scipy.special.ndtri(_MIXTURE_TAILS))


@jit_model
def _compute_max_log_density(noise: Noise, ys: Array) -> Array:
    """Compute, for each row of `ys`, the log-density from which its deficit is measured."""
    noise = noise.noise if isinstance(noise, Diffusion) else noise
    return jax.lax.map(lambda y: noise.log_density(y, jnp.nan_to_num(y)), ys.astype(float))
