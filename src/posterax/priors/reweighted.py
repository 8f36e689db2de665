"""`Reweighted`: a prior times a density factor, for a distribution known only by its density."""

from collections.abc import Callable
from typing import NoReturn

from jax import Array

from posterax.priors.adapter import as_prior
from posterax.priors.base import Prior
from posterax.utils.pytree import PyTree, as_pytree_function


class Reweighted(Prior):
    """A prior with an unnormalized density relative to `base`.

        p(dx) = exp(log_factor(x)) base(dx) / C

    The constant C is unknown, so the log evidence of a problem with this prior is too large by
    log C. It can be compared only between problems with the same prior. This prior cannot be
    sampled or be a part of another prior: reweight the whole of a `Joint` prior instead.

    Args:
        base: the reference distribution of x.
        log_factor: a JAX function from one x to a scalar.

    Examples:
        >>> import posterax as pax
        >>> prior = Reweighted(pax.priors.Normal(size=2), lambda x: -abs(x[0] - x[1]))
        >>> float(prior.log_factor(prior([1, 3])))
        -2.0
    """

    is_reweighted = True

    def __init__(self, base: Prior, log_factor: Callable[[PyTree], Array]) -> None:
        self.base = as_prior("base", base)
        self.log_factor = as_pytree_function("log_factor", log_factor)
        self.dim = self.base.dim

    def transform(self, z: Array) -> PyTree:
        """Map white noise to a draw of `base`."""
        return self.base.transform(z)

    def sample(self, key: Array, n: int) -> NoReturn:
        raise TypeError(CANNOT_SAMPLE)


CANNOT_SAMPLE = (
    "a Reweighted prior has no independent draws: call solve with every entry of y set to NaN, "
    "and use the draws of its result"
)
