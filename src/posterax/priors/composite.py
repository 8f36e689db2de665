"""Composite priors, which partition their white noise among component priors."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.priors.adapter import as_prior
from posterax.priors.base import Prior
from posterax.tracing.user_code import call_traced
from posterax.utils import validation
from posterax.utils.pytree import PyTree, Static, as_pytree_function


class Joint(Prior):
    """The product of independent priors. A draw is a dict of named unknowns.

    Components consume the white noise in argument order, so a prior that will be refined should
    come last.

    Args:
        named_priors: a dict from names to priors.
        **keyword_priors: further priors, by name.

    Examples:
        >>> import posterax as pax
        >>> prior = Joint(sd=pax.priors.HalfNormal(), path=pax.priors.NestedBrownian(8))
        >>> prior.dim, prior.sample(jax.random.key(0), 5)["path"].shape
        (9, (5, 8))
    """

    static = ("dim", "names")  # type: ignore[assignment]

    def __init__(
        self, named_priors: dict[str, Prior] | None = None, /, **keyword_priors: Prior
    ) -> None:
        named_priors = dict(named_priors or {}, **keyword_priors)
        self.names = tuple(named_priors)
        self.components = [as_prior(name, prior) for name, prior in named_priors.items()]
        validation.as_count("the number of priors", len(named_priors))
        self.dim = sum(component.dim for component in self.components)

    def transform(self, z: Array) -> dict[str, PyTree]:
        return {name: prior.transform(part) for name, prior, part in self._split_white_noise(z)}

    def propagate_variance(self, variances: Array) -> dict[str, PyTree] | None:
        results = {
            name: prior.propagate_variance(part)
            for name, prior, part in self._split_white_noise(variances)
        }
        return None if any(result is None for result in results.values()) else results

    def _split_white_noise(self, z: Array) -> Iterator[tuple[str, Prior, Array]]:
        segments = jnp.split(z, np.cumsum([component.dim for component in self.components])[:-1])
        return zip(self.names, self.components, segments, strict=True)


class Hierarchical(Prior):
    """A two-level prior. A draw is {"hyper": h, "value": x}.

        h ~ hyper,    x | h ~ conditional(h)

    Args:
        hyper: the prior of the hyperparameters h.
        conditional: a JAX function from h to the prior of x.

    Examples:
        >>> import posterax as pax
        >>> hyper = pax.priors.LogNormal()
        >>> prior = Hierarchical(hyper, lambda sd: pax.priors.Normal(0, sd, size=2))
        >>> prior([0, 1, 2])["value"].tolist()
        [1.0, 2.0]
    """

    def __init__(self, hyper: Prior, conditional: Callable[[PyTree], Prior]) -> None:
        self.hyper = hyper = as_prior("hyper", hyper)
        self.conditional = as_pytree_function("conditional", conditional)
        example_z = np.zeros(hyper.dim, np.float32)
        conditional_dim = jax.eval_shape(
            lambda z: Static(self._build_conditional_prior(hyper(z)).dim), example_z
        ).value
        self.dim = hyper.dim + conditional_dim

    def transform(self, z: Array) -> dict[str, PyTree]:
        hyper = self.hyper.transform(z[: self.hyper.dim])
        return {
            "hyper": hyper,
            "value": self._build_conditional_prior(hyper).transform(z[self.hyper.dim :]),
        }

    def _build_conditional_prior(self, hyper: PyTree) -> Prior:
        prior = call_traced("conditional", self.conditional, hyper)
        return as_prior("the result of conditional", prior)


class ScaleMixture(Prior):
    """A draw from `prior`, multiplied by an independent scalar draw from `factor`.

    Args:
        factor: the scalar prior of the multiplier.
        prior: the prior to scale.

    Examples:
        >>> import posterax as pax
        >>> ScaleMixture(pax.priors.Normal(), pax.priors.Normal(size=2))([3, 1, 2]).tolist()
        [3.0, 6.0]
    """

    def __init__(self, factor: Prior, prior: Prior) -> None:
        self.factor, self.prior = as_prior("factor", factor), as_prior("prior", prior)
        self.dim = self.factor.dim + self.prior.dim

    def transform(self, z: Array) -> PyTree:
        factor = validation.as_scalar(
            "a draw of factor", self.factor.transform(z[: self.factor.dim])
        )
        return jax.tree.map(lambda leaf: factor * leaf, self.prior.transform(z[self.factor.dim :]))


class Projected(Prior):
    """`prior` with all but the first `terms` coordinates of its white noise set to zero.

    For a Gaussian prior this is the martingale approximation E[x | z[:terms]].

    Args:
        prior: the prior to truncate.
        terms: the number of coordinates to retain, at most `prior.dim`.

    Examples:
        >>> import posterax as pax
        >>> Projected(pax.priors.NestedBrownian(4), 1)([1]).round(4).tolist()
        [0.25, 0.5, 0.75, 1.0]
    """

    def __init__(self, prior: Prior, terms: int) -> None:
        self.prior = prior = as_prior("prior", prior)
        self.dim = validation.as_count("terms", terms)
        if self.dim > prior.dim:
            raise ValueError(f"terms must be at most the prior's dim, {prior.dim}, got {terms}")

    def transform(self, z: Array) -> PyTree:
        return self.prior.transform(jnp.pad(z, (0, self.prior.dim - self.dim)))

    def propagate_variance(self, variances: Array) -> PyTree | None:
        return self.prior.propagate_variance(jnp.pad(variances, (0, self.prior.dim - self.dim)))
