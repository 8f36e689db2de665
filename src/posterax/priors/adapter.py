"""Conversion of arguments to `Prior`, including NumPyro distributions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from posterax.priors import scalar
from posterax.priors.base import Prior, Pushforward
from posterax.priors.dirichlet import Dirichlet
from posterax.priors.discrete import Categorical, DiscreteUniform
from posterax.priors.from_density import FromDensity
from posterax.priors.gamma import Gamma
from posterax.priors.gaussian import Gaussian
from posterax.priors.sphere import compute_direction
from posterax.priors.student import HalfStudentT, StudentT
from posterax.utils import numpyro_compat, validation
from posterax.utils.pytree import is_traced

# NumPyro class name -> the equivalent prior, and the attributes that are its arguments.
_CLOSED_FORM_PRIORS: dict[str, tuple[Callable[..., Prior], *tuple[str, ...]]] = {
    "Normal": (scalar.Normal, "loc", "scale"),
    "LogNormal": (scalar.LogNormal, "loc", "scale"),
    "Laplace": (scalar.Laplace, "loc", "scale"),
    "Uniform": (scalar.Uniform, "low", "high"),
    "HalfNormal": (scalar.HalfNormal, "scale"),
    "HalfCauchy": (scalar.HalfCauchy, "scale"),
    "DiscreteUniform": (DiscreteUniform, "low", "high"),
}
_ENUMERABLE_NAMES = "Bernoulli", "BetaBinomial", "Binomial", "Categorical"  # on 0, ..., K - 1


def as_prior(name: str, prior: object) -> Prior:
    """Return `prior` as a `Prior`. `name` identifies the argument in error messages."""
    if numpyro_compat.is_distribution(prior):
        return from_numpyro(prior)
    if not isinstance(prior, Prior):
        raise TypeError(
            f"{name} must come from posterax.priors or NumPyro, got {type(prior).__name__}; "
            "wrap a function of white noise in Pushforward(fn, dim)"
        )
    if prior.is_reweighted:
        raise TypeError(
            f"{name} cannot be a Reweighted prior here. Only Problem accepts one: apply Reweighted "
            "last, to the whole prior, with a log_factor that selects its part of x"
        )
    return prior


def from_numpyro(distribution: Any) -> Prior:
    """Convert a NumPyro distribution to a prior.

    `Problem` and the composite priors apply this conversion automatically.

    Args:
        distribution: a proper continuous univariate distribution, a `Bernoulli`, `Binomial`,
            `BetaBinomial`, `Categorical` or `DiscreteUniform`, or a batch of these; or one
            `MultivariateNormal`, `Dirichlet` or `ProjectedNormal`.

    Returns:
        The equivalent class of `posterax.priors` if there is one. Otherwise a prior whose
        quantile function is tabulated from the density.

    Examples:
        >>> import numpyro.distributions as dist
        >>> round(float(from_numpyro(dist.Weibull(1, 2))([0])), 3)
        0.833
    """
    (name, base_distribution), size = (
        numpyro_compat.unwrap_distribution(distribution),
        distribution.shape(),
    )
    if name in _CLOSED_FORM_PRIORS:
        prior_class, *parameter_names = _CLOSED_FORM_PRIORS[name]
        return prior_class(
            *(getattr(base_distribution, parameter_name) for parameter_name in parameter_names),
            size=size,
        )
    if (
        name == "Gamma"
        and not is_traced(base_distribution.concentration)
        and np.size(base_distribution.concentration) == 1
    ):
        return Gamma(
            np.reshape(base_distribution.concentration, ()), 1 / base_distribution.rate, size=size
        )
    if name == "MultivariateNormal" and len(size) == 1:
        return Gaussian(base_distribution.mean, cov=base_distribution.covariance_matrix)
    if name == "Dirichlet" and len(size) == 1:
        return Dirichlet(base_distribution.concentration)
    if name == "ProjectedNormal" and len(size) == 1:
        centre = validation.as_finite("concentration", base_distribution.concentration)
        return Pushforward(Partial(compute_direction, centre), centre.size)
    if name.removesuffix("Probs").removesuffix("Logits") in _ENUMERABLE_NAMES:
        return Categorical(_enumerate_probabilities(base_distribution), size=size)
    if student := _convert_student(name, base_distribution, size):
        return student
    if base_distribution.event_shape or base_distribution.is_discrete or name == "ImproperUniform":
        raise TypeError(
            f"NumPyro's {type(base_distribution).__name__} is not a proper continuous "
            "univariate distribution: write it as a function of white noise, in "
            "Pushforward(fn, dim), or truncate an integer distribution to a Categorical"
        )
    return FromDensity(base_distribution, size)


def _enumerate_probabilities(distribution: Any) -> Array:
    """Evaluate the probability of each value in the support, on the last axis."""
    with numpyro_compat.use_standard_promotion():
        log_probabilities = distribution.log_prob(distribution.enumerate_support(expand=False))
    return jnp.moveaxis(jnp.exp(log_probabilities), 0, -1)


def _convert_student(name: str, distribution: Any, size: tuple[int, ...]) -> Prior | None:
    """Convert a Student-t with one concrete `df`, or its fold about zero. Otherwise return None."""
    is_folded = name == "FoldedDistribution"
    if is_folded:
        name, distribution = numpyro_compat.unwrap_distribution(distribution.base_dist)
    if name != "StudentT" or is_traced(distribution.df):
        return None
    df, *other_values = np.unique(distribution.df)
    if other_values or (is_folded and (is_traced(distribution.loc) or np.any(distribution.loc))):
        return None
    if is_folded:
        return HalfStudentT(df, distribution.scale, size=size)
    return StudentT(df, distribution.loc, distribution.scale, size=size)
