"""The noise of joint data: independent parts, each with its own distribution."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from posterax.noise.adapter import as_noise
from posterax.noise.base import ArrayOrNumPy, BoolScalar, CentredNoise, Likelihood, Noise
from posterax.noise.block_whitening import join_missing_data_rules, join_whitenings
from posterax.noise.decomposable import Cauchy, IndependentT
from posterax.noise.gaussian import Gaussian
from posterax.noise.laplace import Laplace
from posterax.noise.radial import is_gaussian
from posterax.noise.whitened import WhitenedNoise
from posterax.tracing.program import has_user_code
from posterax.utils.data_layout import (
    DataLayout,
    build_slices,
    concatenate_parts,
    name_part_in_errors,
)
from posterax.utils.pytree import is_traced


def as_noise_parts(name: str, parts: Mapping[str, object]) -> dict[str, Noise]:
    """Apply `as_noise` to each value of the dict called `name`."""
    return {key: as_noise(f"{name}[{key!r}]", part) for key, part in parts.items()}


def join_noises(parts: Sequence[Noise], layout: DataLayout) -> Noise:
    """Return the noise of the flat data. Parts of one family keep its specialized kernel."""
    whitenings = []
    for key, part, shape in zip(layout.keys, parts, layout.shapes, strict=True):
        if isinstance(part, WhitenedNoise):
            whitenings.append(part.whitening)
            with name_part_in_errors(key):
                part.whitening.check_shape(shape)
    family = _find_common_family(parts)
    if family is None:
        return JointNoise(parts, layout)
    return family._replace(whitening=join_whitenings(whitenings, layout))


def _find_common_family(parts: Sequence[Any]) -> WhitenedNoise | None:
    """Return a noise with i.i.d. coefficients that equals every part up to its whitening."""
    if has_user_code(list(parts)):
        return None
    if all(map(is_gaussian, parts)):
        return Gaussian(cov=parts[0])
    types = set(map(type, parts))
    if types in ({Laplace}, {Cauchy}):
        return parts[0]
    if types <= {IndependentT, Cauchy} and not is_traced(dfs := [part.df for part in parts]):
        return parts[0] if np.ptp(jax.device_get(dfs)) == 0 else None
    return None


class JointNoise(CentredNoise):
    """The product of the densities of `parts`, on flat data with the given `layout`."""

    def __init__(self, parts: Sequence[Noise], layout: DataLayout) -> None:
        self.parts, self.layout = tuple(parts), layout

    @property
    def missing_data_rule(self) -> str | None:
        return join_missing_data_rules(self.parts, self.layout)

    def can_marginalize(self, observed: ArrayOrNumPy) -> BoolScalar:
        flags = self._map_parts(lambda part, mask: part.can_marginalize(mask), observed)
        return functools.reduce(operator.and_, flags)

    def check_data(self, y: ArrayLike) -> None:
        if not is_traced(y):
            self._map_parts(lambda part, y: part.check_data(y), np.asarray(y))

    def check_signal(self, signal: Array) -> None:
        self._map_parts(lambda part, signal: part.check_signal(signal), signal)

    def draw_observation(self, key: Array, signal: Array) -> Array:
        keys = iter(jax.random.split(key, len(self.parts)))
        samples = self._map_parts(lambda part, signal: part.sample(next(keys), signal), signal)
        return concatenate_parts([jnp.asarray(sample, float) for sample in samples], xp=jnp)

    def compute_log_density(self, y: Array, signal: Array) -> Array:
        return _sum_terms(self._map_parts(lambda part, *pair: part.log_density(*pair), y, signal))

    def compute_misfit(self, y: Array, signal: Array) -> Array:
        return _sum_terms(
            self._map_parts(lambda part, *pair: part.compute_misfit(*pair), y, signal)
        )

    def centre_likelihood(self, y: Array, centre: Array) -> Likelihood:
        parts = self._map_parts(lambda part, *pair: part.centre_likelihood(*pair), y, centre)
        return JointLikelihood(centre, _sum_terms([part.offset for part in parts]), tuple(parts))

    def trace_user_code(self, shape: tuple[int, ...]) -> Self:
        shapes = iter(self.layout.shapes)
        parts = self._map_parts(lambda part: part.trace_user_code(next(shapes)))
        return self._replace(parts=tuple(parts))

    def _map_parts(self, function: Callable[..., Any], *flat_arrays: ArrayOrNumPy) -> list[Any]:
        """Call `function` with each part's noise and its channels of each of `flat_arrays`."""
        results, arrays = [], map(self.layout.split, flat_arrays)
        for key, *arguments in zip(self.layout.keys, self.parts, *arrays, strict=True):
            with name_part_in_errors(key):
                results.append(function(*arguments))
        return results


@dataclass(eq=False)
class JointLikelihood(Likelihood):
    """Sums the centred likelihoods of the parts, each evaluated by its own kernel."""

    centre: Array
    offset: Array
    parts: tuple[Likelihood, ...]

    def evaluate_batch(self, signals: Array, axis: int) -> Array:
        slices = build_slices([part.centre.size for part in self.parts])
        terms = [
            part.evaluate_batch(lax.slice_in_dim(signals, span.start, span.stop, 1, 1 - axis), axis)
            for part, span in zip(self.parts, slices, strict=True)
        ]
        return _sum_terms(terms)

    def estimate_rounding_error(self) -> Array:
        return functools.reduce(jnp.hypot, [part.estimate_rounding_error() for part in self.parts])


def _sum_terms(terms: Sequence[Array]) -> Array:
    return functools.reduce(operator.add, terms)
