"""Helpers for NumPyro distributions. NumPyro is optional, so it is imported lazily."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax


def is_distribution(value: Any) -> bool:
    module = sys.modules.get("numpyro.distributions")
    return module is not None and isinstance(value, module.Distribution)


@contextmanager
def use_standard_promotion() -> Iterator[None]:
    """Enable JAX's default rank and dtype promotion, which NumPyro requires."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def unwrap_distribution(distribution: Any) -> tuple[str, Any]:
    """Strip `expand` and `to_event` wrappers, and return the class name and base distribution.

    The name is empty for a class that NumPyro does not define.
    """
    from numpyro import distributions

    if not is_distribution(distribution):
        raise TypeError(f"expected a NumPyro distribution, got {distribution!r:.60}")
    while isinstance(distribution, distributions.ExpandedDistribution | distributions.Independent):
        distribution = distribution.base_dist
    cls = type(distribution)
    is_builtin = getattr(distributions, cls.__name__, None) is cls
    return cls.__name__ if is_builtin else "", distribution
