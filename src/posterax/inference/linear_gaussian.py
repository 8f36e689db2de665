"""The closed-form posterior of a linear Gaussian problem, in square-root form.

Let B be the whitened Jacobian of the signal with respect to the white noise z. The posterior
follows from one QR factorization: of [B; I] if z is no longer than y (the primal form), else of
[B'; I] (the dual form). No covariance matrix is formed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri
from numpy.typing import ArrayLike

from posterax.inference import precision, row_norms
from posterax.inference.inputs import InferenceInputs, resolve_keep_count
from posterax.model.problem import Problem
from posterax.noise.base import validate_data_and_signal
from posterax.noise.radial import RadialLikelihood, RadialNoise, is_gaussian
from posterax.numerics.compensated import CompensatedSum
from posterax.priors.base import Prior
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior, build_posterior
from posterax.results.status import ROUNDING_LIMIT, Status, compute_status
from posterax.rng.counter import CounterRNG, derive_stream
from posterax.stats.accumulator import Estimates, safe_sqrt
from posterax.tracing.cache import jit_model
from posterax.tracing.linearity import is_affine
from posterax.tracing.program import get_abstract_array
from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, PyTree, ravel_tree
from posterax.utils.xla import matmul

_MAX_BATCH_ELEMENTS = 2**22  # bounds the memory of a batch of Jacobian rows
_MAX_DRAW_ELEMENTS = 2**26  # more white noise than this is drawn in batches
_MAX_ROW_COUNT = 2**10  # up to this many outputs, no other method repays its compilation
_MAX_PRODUCT_COUNT = 2**14  # Jacobian products: about the cost of sampling by conjugate gradients
_PRODUCTS_PER_RANK = 8  # this many products per informed direction cost as much as the QR
_MIN_DIRECT_COUNT = 64  # coordinates of z whose variance is summed without any subtraction
_GRAM_BLOCK_SIZE = 32
_MIN_VARIANCE = 1e-25  # below it, the terms of a variance may underflow in float32
_ROUNDING_SAFETY_FACTOR = 4  # from the estimated rounding error to the reported error


def is_linear_gaussian(problem: Problem) -> bool:
    """Return whether the noise is Gaussian and the signal is provably affine in z."""
    origin = jnp.zeros(problem.prior.dim)
    return is_gaussian(problem.noise) and is_affine(lambda z: problem.predict(z).signal, origin)


def has_linear_cost(inputs: InferenceInputs) -> bool:
    """Return whether the closed form's cost is linear in the largest dimension, or is small.

    It is quadratic for many unknowns and many outputs, unless `f` is None and the prior implements
    `propagate_variance`. The result depends only on shapes.
    """
    dim, channel_count = inputs.problem.prior.dim, inputs.y.size
    output = jax.eval_shape(inputs.compute_output_from_z, get_abstract_array((dim,)))
    product_count = min(dim, sum(leaf.size for leaf in jax.tree.leaves(output)))
    max_product_count = max(_MAX_PRODUCT_COUNT, _PRODUCTS_PER_RANK * channel_count)
    return product_count <= max_product_count or _has_prior_variance(inputs)


def _has_prior_variance(inputs: InferenceInputs) -> bool:
    prior = inputs.problem.prior
    variances = get_abstract_array((prior.dim,))
    return inputs.f is None and jax.eval_shape(prior.propagate_variance, variances) is not None


@dataclass(eq=False)
class LinearGaussianPosterior(FrozenPyTree):
    """The Gaussian posterior of z. `q_upper` and `q_lower` are the row blocks of the Q factor."""

    static = ("is_dual",)

    mean: Array
    q_upper: Array
    q_lower: Array
    log_evidence: Array
    rounding_error: Array  # the error from rounding the signal, in nats and in posterior sds
    status: Array
    is_dual: bool

    @staticmethod
    def from_problem(problem: Problem, y: Array) -> "LinearGaussianPosterior":
        """Condition a linear Gaussian `problem` on the data `y`."""
        dim, noise = problem.prior.dim, problem.noise
        assert isinstance(noise, RadialNoise)

        def compute_signal(z: Array) -> Array:
            return validate_data_and_signal(y, problem.predict(z).signal, "the result of forward")[
                1
            ]

        origin, is_dual = jnp.zeros(dim), y.size < dim
        at_origin = noise.centre_likelihood(y, compute_signal(origin))
        assert isinstance(at_origin, RadialLikelihood)
        differentiate = jax.jacrev if is_dual else jax.jacfwd
        jacobian = differentiate(compute_signal)(origin).reshape(y.size, dim)
        whitened = at_origin.whitener(jacobian, 1)
        tall = whitened.T if is_dual else whitened
        q, r = jnp.linalg.qr(jnp.concatenate([tall, jnp.eye(tall.shape[1])]))
        q_upper, q_lower = jnp.split(q, [len(tall)])
        left, right = (q_upper, q_lower) if is_dual else (q_lower, q_upper)
        mean = matmul(left, matmul(at_origin.residual, right))

        # The log posterior is stationary at the mean, so rounding in the mean barely affects this.
        at_mean = noise.centre_likelihood(y, compute_signal(mean))
        log_det = jnp.log(abs(r.diagonal())).sum()
        log_evidence = at_mean.offset - matmul(mean, mean) / 2 - log_det
        rounding = jnp.maximum(
            at_origin.estimate_rounding_error(), at_mean.estimate_rounding_error()
        )
        has_nan = jnp.isnan(at_origin.centre.sum() + jacobian.sum())
        status = compute_status(
            {
                Status.INVALID_INPUT: jnp.isinf(y).any() | (jnp.isnan(at_origin.offset) & ~has_nan),
                Status.NAN_LIKELIHOOD: has_nan,
                Status.LOW_PRECISION: ~(rounding <= ROUNDING_LIMIT) | ~jnp.isfinite(log_evidence),
            }
        )
        rounding = lax.stop_gradient(rounding)
        return LinearGaussianPosterior(
            mean, q_upper, q_lower, log_evidence, rounding, status, is_dual
        )

    @property
    def noise_dim(self) -> int:
        """The number of standard normals that one posterior draw takes."""
        return self.mean.size + len(self.q_lower) * self.is_dual

    def __call__(self, normals: Array) -> Array:
        """Transform `noise_dim` standard normals into a posterior draw of z."""
        if not self.is_dual:
            return self.mean + matmul(self.q_lower, normals)
        prior_noise, data_noise = jnp.split(normals, [self.mean.size])
        return (
            self.mean
            + prior_noise
            + matmul(
                self.q_upper, matmul(data_noise, self.q_lower) - matmul(prior_noise, self.q_upper)
            )
        )

    def sample(self, rng: CounterRNG, size: int) -> Array:
        """Return `size` independent posterior draws of z."""
        return jax.vmap(self)(rng.draw_normals(size, self.noise_dim))

    def compute_output_moments(self, inputs: InferenceInputs) -> tuple[Array, Array]:
        """Return the mean and std of the flattened output, which must be affine in z."""

        def compute_output(normals: Array) -> Array:
            return ravel_tree(inputs.compute_output_from_z(self(normals)))

        origin = jnp.zeros(self.noise_dim)
        mean, vjp = jax.vjp(compute_output, origin)

        def compute_std(index: Array) -> Array:
            (row,) = vjp(jax.nn.one_hot(index, mean.size, dtype=mean.dtype))
            return row_norms.compute_norms(row)

        def accumulate_normals(indices: Array) -> Array:
            _, jvp = jax.linearize(compute_output, origin)
            return row_norms.accumulate_columns(jvp, (mean.size, origin.size), indices, batch_size)

        batch_size = min(max(1, _MAX_BATCH_ELEMENTS // (self.noise_dim + mean.size)), mean.size)
        max_product_count = max(_MAX_ROW_COUNT, _PRODUCTS_PER_RANK * len(self.q_lower))
        if min(mean.size, self.noise_dim) > max_product_count and _has_prior_variance(inputs):
            std, is_accurate = self._update_prior_std(
                inputs.problem.prior, accumulate_normals, batch_size
            )
            return mean, row_norms.replace_selected(compute_std, std, ~is_accurate, batch_size)
        if mean.size > max(_MAX_ROW_COUNT, self.noise_dim):
            return mean, accumulate_normals(jnp.arange(self.noise_dim))
        return mean, lax.map(compute_std, jnp.arange(mean.size), batch_size=batch_size)

    def _update_prior_std(
        self, prior: Prior, accumulate_normals: Callable[[Array], Array], batch_size: int
    ) -> tuple[Array, Array]:
        """Return the std of x in the dual form, and the mask of entries that did not cancel.

        Let g be a row of the prior's Jacobian, Q = `q_upper` and c = Q' g. The normals of the data
        and of the most informed coordinates of z are summed directly. The other coordinates L add

            |g_L - Q_L c|^2 = |g_L|^2 - c' (2 Q_L' g_L - Q_L' Q_L c)

        For a smooth prior |g_L|^2 is small, so little cancels even if the data are precise.
        """
        (dim, rank), q = self.q_upper.shape, self.q_upper
        leverages = lax.stop_gradient(jnp.sum(q**2, axis=1))
        _, informed = lax.top_k(leverages, _MIN_DIRECT_COUNT + 2 * rank)
        direct_std = accumulate_normals(
            jnp.concatenate([informed, jnp.arange(dim, dim + rank, dtype=informed.dtype)])
        )
        mask = jnp.ones(dim).at[informed].set(0)
        q_rest = q * mask[:, None]
        gram = _compute_gram_matrix(q_rest)
        directions = jnp.stack([q.T, 2 * q_rest.T - matmul(gram, q.T)], axis=1)
        _, jvp = jax.linearize(lambda z: ravel_tree(prior.transform(z)), jnp.zeros(dim))

        def add_products(sums: Array, batch: Array) -> Array:
            pairs = jax.vmap(jax.vmap(jvp))(directions.at[batch].get(mode="fill", fill_value=0))
            return sums + jnp.sum(pairs[:, :1] * pairs, axis=0)

        squared_c, update = row_norms.fold_batches(
            add_products, jnp.zeros((2, direct_std.size)), jnp.arange(rank), rank, batch_size
        )
        prior_variance = ravel_tree(prior.propagate_variance(mask))
        variance = direct_std**2 + (prior_variance - update)
        magnitude = prior_variance + jnp.minimum(jnp.linalg.norm(gram), 1) * squared_c
        min_variance = _MIN_VARIANCE + 2 * jnp.finfo(q.dtype).eps ** 0.5 * magnitude
        return safe_sqrt(variance), (variance > min_variance) & (variance < jnp.inf)


def _compute_gram_matrix(rows: Array) -> Array:
    """Compute `rows.T @ rows` by blocks, as rounding errors accumulate in one long product."""
    block_size = max(_GRAM_BLOCK_SIZE, rows.shape[1])
    padded = jnp.pad(rows, ((0, -len(rows) % block_size), (0, 0)))
    blocks = padded.reshape(-1, block_size, rows.shape[1])
    return matmul(blocks.mT, blocks).sum(axis=0)


class GaussianPosterior(Posterior):
    """A posterior with exactly Gaussian outputs, whose quantiles are in closed form."""

    def quantile(self, q: ArrayLike) -> PyTree:
        q = validation.as_probability("q", q)
        return _compute_quantiles(self.mean, self.std, ndtri(q), self.status.ndim)

    def interval(self, p: ArrayLike = 0.95, shortest: bool = False) -> tuple[PyTree, PyTree]:
        tail = validation.as_scalar("p", validation.as_complement("p", p)) / 2
        z_scores = ndtri(tail), -ndtri(tail)
        low, high = (_compute_quantiles(self.mean, self.std, z, 0) for z in z_scores)
        return low, high


@partial(jax.jit, static_argnums=3)
def _compute_quantiles(mean: PyTree, std: PyTree, z_scores: Array, batch_rank: int) -> PyTree:
    """Return `mean + std * z_scores`, with the axes of `z_scores` after the batch axes."""

    def compute_leaf(mean: Array, std: Array) -> Array:
        axes = tuple(range(batch_rank, batch_rank + z_scores.ndim))
        mean, std = jnp.expand_dims(mean, axes), jnp.expand_dims(std, axes)
        z = jnp.expand_dims(z_scores, [axis for axis in range(mean.ndim) if axis not in axes])
        return mean + std * jnp.where(std > 0, z, 0.0)

    return jax.tree.map(compute_leaf, mean, std)


def _sample_in_batches(
    gaussian: LinearGaussianPosterior, inputs: InferenceInputs, rng: CounterRNG, count: int
) -> PyTree:
    """Return the outputs of `gaussian.sample(rng, count)`, without storing every z."""

    def draw_output(index: Array) -> PyTree:
        normals = rng.draw_normals(1, gaussian.noise_dim, index)[0]
        return inputs.compute_output_from_z(gaussian(normals))

    batch_size = max(1, _MAX_BATCH_ELEMENTS // gaussian.noise_dim)
    return lax.map(draw_output, jnp.arange(count, dtype=jnp.uint32), batch_size=batch_size)


@partial(jit_model, static_argnums=1)
def compute_posterior(inputs: InferenceInputs, keep: int | None) -> Posterior:
    """Compute the posterior in closed form. The output must also be affine in z."""
    gaussian = LinearGaussianPosterior.from_problem(inputs.problem, inputs.y)
    mean, std = gaussian.compute_output_moments(inputs)
    status = compute_status(
        {Status.NONFINITE_VALUES: ~jnp.isfinite(mean + std).all()}, gaussian.status
    )
    eps, kept_count = jnp.finfo(mean.dtype).eps, resolve_keep_count(keep, mean.size)
    rng = CounterRNG(derive_stream(inputs.key), jnp.uint32(0))
    if kept_count * gaussian.noise_dim <= _MAX_DRAW_ELEMENTS:
        z = gaussian.sample(rng, max(kept_count, precision.DRAW_COUNT))
        values = jax.vmap(inputs.compute_output_from_z)(z[:kept_count])
    else:
        z = gaussian.sample(rng, precision.DRAW_COUNT)
        values = _sample_in_batches(gaussian, inputs, rng, kept_count)
    report = precision.measure_rounding(inputs, None, z[: precision.DRAW_COUNT])
    draws = Ensemble.create_unchecked(values, jnp.zeros(kept_count))
    rounding_error = _ROUNDING_SAFETY_FACTOR * gaussian.rounding_error
    mcse = jnp.maximum(eps / 2 * abs(mean), rounding_error * std)
    zero_count = CompensatedSum.from_value(jnp.zeros(()))
    log_evidence_se = jnp.maximum(eps * abs(gaussian.log_evidence), rounding_error)
    ess = jnp.full((), jnp.inf, float)
    estimates = Estimates(mean, std, mcse, ess, gaussian.log_evidence, log_evidence_se)
    estimates, status, quantity = precision.check_outputs(
        estimates, status, report, draws, has_tails=False
    )
    return build_posterior(
        GaussianPosterior,
        estimates,
        status,
        like=draws.values,
        draws=draws if kept_count else None,
        pareto_k=-jnp.inf,
        imprecise_quantity=quantity,
        draw_count=zero_count,
        nan_count=zero_count,
        method="exact",
    )
