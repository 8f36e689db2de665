"""A user's log-likelihood of the unknown, as a noise function whose signal is zero."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from posterax.noise.custom import Custom
from posterax.tracing.user_code import call_traced
from posterax.utils import validation
from posterax.utils.data_layout import DataLayout, concatenate_parts
from posterax.utils.pytree import FrozenPyTree, PyTree, as_pytree_function


class ZeroSignal(FrozenPyTree):
    """The forward model of a likelihood with no signal."""

    static = ("shape",)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def __call__(self, x: PyTree) -> Array:
        return jnp.zeros(self.shape)


class LogLikelihood(FrozenPyTree):
    """The function from x to a noise whose log-density at y is `log_likelihood(x, y)`.

    `layout` is that of dict data. `has_data` is False if y is None, and None until y is known.
    """

    static = ("has_data",)

    def __init__(
        self,
        log_likelihood: Callable[[PyTree, Any], Any],
        sample: Callable[[Array, PyTree], Any] | None,
    ) -> None:
        self.log_likelihood_fn = as_pytree_function("log_likelihood", log_likelihood)
        self.sample_fn = None if sample is None else as_pytree_function("sample", sample)
        self.layout: DataLayout | None = None
        self.has_data: bool | None = None

    def __call__(self, x: PyTree) -> Custom:
        return LogLikelihoodNoise(
            Partial(LogLikelihood.compute_terms, self, x),
            Partial(LogLikelihood.sample_flat_data, self, x),
        )

    def compute_terms(self, x: PyTree, y: Array, signal: Array) -> Array:
        """Return the scalar log-likelihood, or one term for each entry of the flat data `y`."""
        layout, name = self.layout, "the result of log_likelihood"
        data = y if layout is None else layout.unravel(y)
        terms = call_traced(
            "log_likelihood", self.log_likelihood_fn, x, data if self.has_data else None
        )
        if layout is not None and isinstance(terms, Mapping):
            parts = [jnp.asarray(part, float) for part in layout.get_parts(name, terms)]
            for key, part in zip(layout.keys, parts, strict=True):
                validation.check_same_shape(
                    f"part {key!r} of {name}", part.shape, data[key].shape, f"y[{key!r}]"
                )
            return concatenate_parts(parts, xp=jnp)
        terms = jnp.asarray(validation.as_real(name, terms), float)
        if layout is not None or not self.has_data:
            return validation.as_scalar(name, terms)
        validation.check_scalar_or_shape(name, terms, y.shape, "y")
        return terms

    def sample_data(self, key: Array, x: PyTree) -> Any:
        """Return the result of `sample`, as a float array or a dict of them."""
        if self.sample_fn is None:
            raise TypeError("simulating data from a log-likelihood requires the argument sample=")
        y = call_traced("sample", self.sample_fn, key, x)
        if isinstance(y, Mapping):
            return {name: jnp.asarray(part, float) for name, part in y.items()}
        return jnp.asarray(y, float)

    def sample_flat_data(self, x: PyTree, key: Array, signal: Array) -> Array:
        y = self.sample_data(key, x)
        if self.layout is None:
            return y
        return concatenate_parts(self.layout.get_parts("the result of sample", y), xp=jnp)


class LogLikelihoodNoise(Custom):
    """A `LogLikelihood` at one x."""

    missing_data_rule = "log_likelihood must return one term for each entry of y"
