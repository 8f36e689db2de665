"""The eight schools hierarchical model, in its non-centred parameterization."""

from jax import Array
from numpy.typing import ArrayLike

from posterax import noise, priors
from posterax.examples.base import Example, validate_columns
from posterax.model.problem import Problem


def eight_schools(effects: ArrayLike, errors: ArrayLike) -> Example:
    """Build Rubin's hierarchical model for any number of groups.

        mu ~ N(0, 5),  tau ~ half-Cauchy(5),  theta_j ~ N(mu, tau),
        effects_j ~ N(theta_j, errors_j)

    Args:
        effects: the estimated effect in each group.
        errors: the standard errors of `effects`, a scalar or one value per group.

    Returns:
        An `Example` whose unknown is a dict of `mu`, `tau` and `theta`.

    Examples:
        >>> eight_schools([3.0, -1.0, 12.0], 10.0).problem.prior.dim
        5
    """
    effects, errors = validate_columns(effects=effects, errors=errors)
    non_centred = priors.Joint(
        mu=priors.Normal(0, 5), tau=priors.HalfCauchy(5), eta=priors.Normal(size=effects.size)
    )
    prior = priors.Mapped(non_centred, _to_centred_parameters)
    return Example(Problem(prior, _get_group_means, noise.Gaussian(errors)), effects)


def _to_centred_parameters(x: dict[str, Array]) -> dict[str, Array]:
    return {"mu": x["mu"], "tau": x["tau"], "theta": x["mu"] + x["tau"] * x["eta"]}


def _get_group_means(x: dict[str, Array]) -> Array:
    return x["theta"]
