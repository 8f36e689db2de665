"""The abstract base class `Prior`, and `Pushforward`, which wraps a function as a prior."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.rng.counter import DrawIndex, derive_stream, map_draws
from posterax.tracing.cache import jit_model
from posterax.tracing.program import (
    get_abstract_array,
    has_user_code,
    jit_retracing,
    trace_function,
)
from posterax.tracing.user_code import as_real_arrays, call_traced
from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, PyTree, as_pytree_function, is_traced


class Prior(FrozenPyTree, ABC):
    """Base class of priors: a distribution defined as a map of `dim` standard normals.

        x = transform(z),    z ~ N(0, I)

    A subclass sets `dim` and implements `transform`.

    Attributes:
        dim: the length of the white noise vector z.

    Examples:
        >>> class Doubled(Prior):
        ...     def __init__(self):
        ...         self.dim = 1
        ...     def transform(self, z):
        ...         return 2 * z
        >>> Doubled()([3]).tolist()
        [6.0]
    """

    static = ("dim",)
    dim: int
    is_reweighted: ClassVar[bool] = False  # if true, `transform` is only a part of the definition

    @abstractmethod
    def transform(self, z: Array) -> PyTree:
        """Map white noise `z` of shape `(dim,)` to a draw, without validating it."""

    def propagate_variance(self, variances: Array) -> PyTree | None:
        """Return the variance of each entry of x, if z has independent entries of `variances`.

        Built-in priors that are affine in z implement it, so that the exact method need not
        differentiate each entry of x separately. None means that there is no closed form.
        """
        return None

    def __call__(self, z: ArrayLike) -> PyTree:
        """Validate the white noise `z`, and map it to a draw."""
        z = self.validate_white_noise(z)
        return self.transform(z) if is_traced(z) else _transform(self, z)

    def validate_white_noise(self, z: ArrayLike) -> Array:
        """Return `z` as a float array of shape `(dim,)`, or raise."""
        z = jnp.asarray(validation.as_real("z", z), float)
        if z.shape != (self.dim,):
            raise ValueError(f"z has shape {z.shape}: expected {(self.dim,)}")
        return z

    def sample(self, key: Array, n: int) -> PyTree:
        """Sample from the prior.

        Args:
            key: a JAX random key.
            n: the number of draws.

        Returns:
            The draws, stacked on a leading axis. They equal the first `n` draws of `importance`
            with the same key.
        """
        return _sample(self.trace_user_code(), validation.as_key(key), validation.as_count("n", n))

    def trace_user_code(self) -> "Prior":
        """Return the same distribution, with user code replaced by a fresh trace of it."""
        if not has_user_code(self):
            return self
        z = get_abstract_array((self.dim,))
        return Pushforward(trace_function(_transform_to_arrays, self, z), self.dim)

    def get_abstract_draw(self) -> PyTree:
        """Return the shapes and dtypes of one draw."""
        return _transform_to_arrays_jit.eval_shape(self, get_abstract_array((self.dim,)))


class Pushforward(Prior):
    """The distribution of `fn(z)` for z ~ N(0, I).

    Args:
        fn: a JAX function from a vector of length `dim` to an array or a pytree of arrays.
        dim: the length of z.

    Examples:
        >>> import jax
        >>> prior = Pushforward(lambda z: {"level": z[0], "rate": jnp.exp(z[1])}, 2)
        >>> prior.sample(jax.random.key(0), 5)["rate"].shape
        (5,)
    """

    def __init__(self, fn: Callable[[Array], PyTree], dim: int) -> None:
        self.fn = as_pytree_function("fn", fn)
        self.dim = validation.as_count("dim", dim)

    def transform(self, z: Array) -> PyTree:
        return call_traced("the prior's fn", self.fn, z)


@jit_retracing
def _transform(prior: Prior, z: Array) -> PyTree:
    return prior.transform(z)


def _transform_to_arrays(prior: Prior, z: Array) -> PyTree:
    return as_real_arrays("the prior", prior.transform(z))


_transform_to_arrays_jit = jit_model(_transform_to_arrays)


@partial(jit_model, static_argnums=2)
def _sample(prior: Prior, key: Array, n: int) -> PyTree:
    return map_draws(prior, derive_stream(key), DrawIndex.from_int(0).make_range(n), prior.dim)
