"""The proposal: Gaussians at the modes, each at several temperatures, and the prior."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.numerics.low_rank_gaussian import DenseGaussian, Subspace
from posterax.utils.xla import fast_matmul

# A component's members are this many times wider than it, in directions that the data inform.
_MEMBER_SCALES = np.array([1, 0.3, 0.7, 1.12, 1.3, 1.8, 3.5, 10])
# The widest are also wider than the prior, by this over the root of the rank: a funnel opens far
# out along a direction that the data hardly inform.
_OVERDISPERSION = np.array([0, 0, 0, 0, 0, 0, 1, 1])
_NARROW_PROPORTIONS = np.array([0.78, 0.02, 0.02, 0.06, 0.04, 0.03, 0.03, 0.02])
# A variational fit is too narrow.
_REFITTED_PROPORTIONS = np.array([0.4, 0, 0, 0.45, 0.15, 0, 0, 0])
BROAD_PROPORTIONS = np.array([0.25, 0.02, 0.03, 0.1, 0.1, 0.2, 0.22, 0.08])
_PRIOR_PROPORTION = 0.03
_UNIFORM_PROPORTION = 0.1  # divided equally among the components, whatever their masses
_MAX_LOW_RANK = 16  # above it, wide members seldom land in the posterior
_DEFENSIVE_PROPORTIONS = {True: 0.7, False: 0.3}  # of `BROAD_PROPORTIONS`, by `is_low_rank`
_EM_STEP_COUNT = 12
_SHRINKAGE_ESS = 10  # at which the fitted proportions and the previous ones count equally


class Mixture(NamedTuple):
    """The first `mode_count` slots are in use, one for each mode."""

    subspace: Subspace
    components: DenseGaussian  # stacked along a first axis of slots
    member_scales: Array  # (slots, members, rank), in whitened coordinates
    proportions: Array  # (slots, members). The prior has the remainder.
    mode_count: Array

    @staticmethod
    def create_empty(dim: int, rank: int, slot_count: int) -> "Mixture":
        return Mixture(
            Subspace(None if rank == dim else jnp.eye(dim, rank)),
            DenseGaussian.create_isotropic(rank).replicate(slot_count),
            jnp.ones((slot_count, _MEMBER_SCALES.size, rank)),
            jnp.zeros((slot_count, _MEMBER_SCALES.size)),
            jnp.int32(0),
        )

    @property
    def slot_count(self) -> int:
        return len(self.proportions)

    @property
    def rank(self) -> int:
        return self.member_scales.shape[2]

    @property
    def is_low_rank(self) -> bool:
        """Whether wide members can find a curved tail that the Gaussians lack."""
        return self.rank <= _MAX_LOW_RANK

    @property
    def initial_proportions(self) -> np.ndarray:
        return BROAD_PROPORTIONS if self.is_low_rank else _NARROW_PROPORTIONS

    @property
    def is_active(self) -> Array:
        return jnp.arange(self.slot_count, dtype=jnp.int32) < self.mode_count

    @property
    def masses(self) -> Array:
        return self.proportions.sum(axis=1)

    @property
    def prior_proportion(self) -> Array:
        return 1 - self.proportions.sum()

    def clear(self) -> "Mixture":
        """The prior alone."""
        return self._replace(proportions=jnp.zeros_like(self.proportions), mode_count=jnp.int32(0))

    def get_component(self, slot: Array | int) -> DenseGaussian:
        return jax.tree.map(lambda leaf: leaf[slot], self.components)

    def set_component(self, slot: Array, gaussian: DenseGaussian) -> "Mixture":
        """Rotate it to its principal axes, along which its members are diagonal."""
        axes = jnp.linalg.eigh(fast_matmul(gaussian.factor.T, gaussian.factor))[1]
        gaussian = gaussian.rescale_axes(axes, jnp.ones(len(axes)))
        variances = jnp.minimum(jnp.sum(gaussian.factor**2, axis=0), 1)[None]
        exponents = jnp.asarray(_MEMBER_SCALES**-2, float)[:, None]
        scales = lax.rsqrt(exponents + (1 - exponents) * variances)
        if self.is_low_rank:
            scales *= jnp.asarray(1 + _OVERDISPERSION / np.sqrt(self.rank), float)[:, None]
        components, member_scales = jax.tree.map(
            lambda old, new: old.at[slot].set(new),
            (self.components, self.member_scales),
            (gaussian, scales),
        )
        return self._replace(components=components, member_scales=member_scales)

    def set_masses(self, masses: Array, member_proportions: np.ndarray) -> "Mixture":
        """Mixing proportions from the `masses` of the active slots, with a floor."""
        masses = jnp.where(self.is_active, masses, 0.0)
        uniform = self.is_active.astype(float) / self.mode_count.astype(float)
        masses = (1 - _UNIFORM_PROPORTION) * masses / masses.sum() + _UNIFORM_PROPORTION * uniform
        proportions = (1 - _PRIOR_PROPORTION) * jnp.outer(
            masses, jnp.asarray(member_proportions, float)
        )
        return self._replace(proportions=jnp.nan_to_num(proportions))

    def transform(self, white: Array, uniforms: Array) -> Array:
        """A draw of z for each row of white noise."""
        indices = self._select_members(uniforms)
        slots, old = indices // _MEMBER_SCALES.size, self.subspace.project(white)
        scaled = old * lax.collapse(self.member_scales, 0, 2).at[indices].get(mode="clip")

        def transform_slot(slot: Array, points: Array) -> Array:
            return jnp.where(
                (slots == slot)[:, None], self.get_component(slot).transform(scaled), points
            )

        new = lax.fori_loop(jnp.int32(0), self.mode_count, transform_slot, old)
        return self.subspace.replace_coordinates(white, old, new)

    def is_overdispersed(self, uniforms: Array) -> Array:
        """Whether `transform` draws each row from a member that is wider than the prior."""
        is_wide = np.tile(_OVERDISPERSION > 0, self.slot_count) & self.is_low_rank
        return jnp.asarray(np.append(is_wide, False))[self._select_members(uniforms)]

    def evaluate(self, z: Array) -> tuple[Array, Array]:
        """log mixture(z) - log N(z; 0, I), and the slot with the highest density at z."""
        points = self.subspace.project(z)

        def add_slot(slot: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            total, maximum, indices = carry
            term = self._compute_slot_term(slot, points)
            indices = jnp.where(term > maximum, slot, indices)
            return jnp.logaddexp(total, term), jnp.maximum(maximum, term), indices

        size = len(z)
        total, maximum = (
            jnp.full(size, jnp.log(self.prior_proportion)),
            jnp.full(size, -jnp.inf, float),
        )
        carry = total, maximum, jnp.zeros(size, jnp.int32)
        total, _, slots = lax.fori_loop(jnp.int32(0), self.mode_count, add_slot, carry)
        return total, slots

    def differentiate(self, z: Array) -> tuple[Array, Array]:
        """The log ratio of `evaluate`, and its gradient."""
        points = self.subspace.project(z)

        def add_slot(slot: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            term, pullback = jax.vjp(lambda points: self._compute_slot_term(slot, points), points)
            total = jnp.logaddexp(carry[0], term)
            (gradient,) = pullback(jnp.exp(term - total))
            return total, gradient + jnp.exp(carry[0] - total)[:, None] * carry[1]

        carry = jnp.full(len(z), jnp.log(self.prior_proportion)), jnp.zeros_like(points)
        total, gradient = lax.fori_loop(jnp.int32(0), self.mode_count, add_slot, carry)
        return total, self.subspace.embed(gradient)

    def fit_proportions(self, z: Array, log_weights: Array) -> "Mixture":
        """Expectation maximization on weighted posterior draws, with a defensive remainder."""
        points, weights = self.subspace.project(z), jax.nn.softmax(log_weights)

        def add_slot(slot: Array, table: Array) -> Array:
            return table.at[slot].set(self._compute_member_terms(slot, points))

        table = jnp.full((*self.proportions.shape, len(z)), -jnp.inf, float)
        table = lax.fori_loop(jnp.int32(0), self.mode_count, add_slot, table)
        table = jnp.concatenate([lax.collapse(table, 0, 2), jnp.zeros((1, len(z)))])
        densities = jnp.exp(table - table.max(axis=0, keepdims=True))

        def maximize(_: int, proportions: Array) -> Array:
            return proportions * fast_matmul(
                densities, weights / (fast_matmul(proportions, densities) + 1e-30)
            )

        broad = self.set_masses(jnp.ones(self.slot_count), BROAD_PROPORTIONS)
        initial = jnp.append(broad.proportions.ravel(), broad.prior_proportion)
        fitted = lax.fori_loop(0, _EM_STEP_COUNT, maximize, initial)[:-1].reshape(
            self.proportions.shape
        )
        shrinkage = 1 / (1 + _SHRINKAGE_ESS * fast_matmul(weights, weights))
        default = self.set_masses(self.masses, _REFITTED_PROPORTIONS).proportions
        fitted = shrinkage * fitted + (1 - shrinkage) * default
        defensive = self.set_masses(fitted.sum(axis=1) + 1e-30, BROAD_PROPORTIONS).proportions
        proportions = fitted + _DEFENSIVE_PROPORTIONS[self.is_low_rank] * (defensive - fitted)
        return self._replace(
            proportions=jnp.where(jnp.isfinite(proportions.sum()), proportions, broad.proportions)
        )

    def _select_members(self, uniforms: Array) -> Array:
        """Indices into the flattened `proportions`. One past the end is the prior."""
        edges = jnp.cumsum(self.proportions.ravel())
        return jnp.sum(uniforms[:, None] > edges[None], axis=1, dtype=jnp.int32)

    def _compute_member_terms(self, slot: Array, points: Array) -> Array:
        """Each member's log-density relative to the prior's, of shape (members, rows)."""
        component, scales = self.get_component(slot), self.member_scales[slot]
        squares = fast_matmul(scales**-2, (component.whiten(points) ** 2).T)
        constants = jnp.log(scales).sum(axis=1) + component.log_det
        return (jnp.sum(points**2, axis=1)[None] - squares) / 2 - constants[:, None]

    def _compute_slot_term(self, slot: Array, points: Array) -> Array:
        terms = self._compute_member_terms(slot, points) + jnp.log(self.proportions[slot])[:, None]
        return jax.nn.logsumexp(terms, axis=0)
