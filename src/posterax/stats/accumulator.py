"""Streaming, mergeable moments of weighted draws, and the estimates that they give."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.numerics.compensated import CompensatedSum
from posterax.stats import fused_sums
from posterax.utils.xla import apply_operator, matmul

MAX_EXPONENT = 125  # of a scaling unit whose inverse is also a normal float32
MAX_SAMPLED_EXPONENT = 40  # the bound on a unit that is estimated from a sample
EXTREME_EXPONENT = 70  # above it, that bound lets squared values overflow or underflow
_FLOAT32_EXPONENT_BIAS, _FLOAT32_MANTISSA_BITS = 127, 23


class Estimates(NamedTuple):
    """Moments of the flattened outputs and the log evidence, with their standard errors."""

    mean: Array
    std: Array
    mcse: Array
    ess: Array
    log_evidence: Array
    log_evidence_se: Array


class Moments(NamedTuple):
    """Total weight, mean and variance. Row 0 is under the weights w, row 1 under their squares."""

    total: CompensatedSum  # (2, 1)
    mean: CompensatedSum  # (2, outputs)
    variance: CompensatedSum  # (2, outputs)

    def merge(self, other: "Moments") -> "Moments":
        """Apply Chan's update as a compensated correction to the operand with more weight."""
        is_heavier = self.total.high >= other.total.high
        heavier = jax.tree.map(lambda a, b: jnp.where(is_heavier, a, b), self, other)
        lighter = jax.tree.map(lambda a, b: jnp.where(is_heavier, b, a), self, other)
        total = heavier.total.add(lighter.total)
        fraction = safe_divide(lighter.total.high, total.high)
        # A zero-weight operand may hold any values, including overflowed moments.
        mean_shift = jnp.where(fraction > 0, lighter.mean.subtract(heavier.mean), 0.0)
        variance_shift = jnp.where(fraction > 0, lighter.variance.subtract(heavier.variance), 0.0)
        return Moments(
            total,
            heavier.mean.add(CompensatedSum.from_value(fraction * mean_shift)),
            heavier.variance.add(
                CompensatedSum.from_value(
                    fraction * variance_shift + fraction * mean_shift * (1 - fraction) * mean_shift
                )
            ),
        )


class Accumulator(NamedTuple):
    """Weighted moments of any number of draws, with weights relative to the maximum weight.

    Accumulators can be built from sums, and merged, in a batch along an extra last axis.
    """

    size: CompensatedSum  # the draw count, including zero-weight draws
    max_log_weight: Array  # the maximum log-weight
    moments: Moments

    @staticmethod
    def empty(output_count: int, *batch_shape: int) -> "Accumulator":
        total, zeros = (
            CompensatedSum.from_value(jnp.zeros((2, size, *batch_shape)))
            for size in (1, output_count)
        )
        zero = jnp.zeros(batch_shape)
        return Accumulator(
            CompensatedSum.from_value(zero), zero - jnp.inf, Moments(total, zeros, zeros)
        )

    @staticmethod
    def from_draws(
        log_weights: Array, values: Array, axis: int = 0, count: Array | None = None
    ) -> "Accumulator":
        """Summarize flat `values` with draws along `axis`. `count` excludes -inf padding."""
        count = jnp.asarray(log_weights.size if count is None else count, float)
        if fused_sums.is_preferred(log_weights.size):
            sums = fused_sums.sum_moments(log_weights, values.T if axis else values)
            return Accumulator.from_batch_sums(count, sums)
        max_log_weight = lax.stop_gradient(jnp.max(log_weights))
        weights = compute_relative_weights(log_weights, max_log_weight)
        powers = jnp.stack([weights, weights * weights])
        total = jnp.sum(powers, axis=1, keepdims=True)
        is_zero_weight = jnp.expand_dims(weights == 0, 1 - axis)

        def sum_terms(terms: Array) -> Array:
            if axis == 0:
                return matmul(powers, terms)
            return jnp.stack([apply_operator(power, terms, 0) for power in powers])

        values = jnp.where(is_zero_weight, 0.0, values)
        centre = lax.stop_gradient(safe_divide(sum_terms(values)[0], total[0]))
        # Force rounding, or XLA may subtract `centre` in higher precision than the mean stores.
        float_info = jnp.finfo(centre.dtype)
        centre = lax.reduce_precision(centre, float_info.nexp, float_info.nmant - 1)
        offsets = values - jnp.expand_dims(centre, axis)
        first, second = sum_terms(offsets), sum_terms(jnp.where(is_zero_weight, 0.0, offsets) ** 2)
        return Accumulator.from_sums(count, max_log_weight, centre, total, first, second)

    @staticmethod
    def from_sums(
        count: Array,
        max_log_weight: Array,
        centre: Array,
        total: Array,
        first: Array,
        second: Array,
    ) -> "Accumulator":
        """Build from the sums of w^p, w^p (x - centre) and w^p (x - centre)^2, in rows p = 1, 2."""
        shift = safe_divide(first, total)
        mean = CompensatedSum(jnp.broadcast_to(centre, shift.shape), shift)
        variance = CompensatedSum.from_value(safe_divide(second, total) - shift * shift)
        return Accumulator(
            CompensatedSum.from_value(count),
            max_log_weight,
            Moments(CompensatedSum.from_value(total), mean, variance),
        )

    @staticmethod
    def from_batch_sums(count: Array, sums: fused_sums.MomentSums) -> "Accumulator":
        max_log_weight, centre, *batch_sums = sums
        return Accumulator.from_sums(
            count, max_log_weight, centre, *(part.sum(axis=1) for part in batch_sums)
        )

    def merge(self, other: "Accumulator") -> "Accumulator":
        max_log_weight = jnp.maximum(self.max_log_weight, other.max_log_weight)
        moments = self._rebase_moments(max_log_weight).merge(other._rebase_moments(max_log_weight))
        return Accumulator(self.size.add(other.size), max_log_weight, moments)

    def shift_log_weights(self, constant: Array) -> "Accumulator":
        """Add `constant` to every log-weight."""
        detached = lax.stop_gradient(constant)
        return self._replace(
            max_log_weight=self.max_log_weight + detached,
            moments=self._scale_weights(jnp.exp(constant - detached)),
        )

    def compute_estimates(
        self, offset: Array | float = 0.0, unit: Array | float = 1.0
    ) -> Estimates:
        """Compute estimates, with `offset` added to log-weights and values multiplied by `unit`.

        Standard errors are from the delta method, and are at least the floating-point roundoff.
        """
        total, total_of_squares = self.moments.total.value[:, 0]
        means, variances = self.moments.mean, self.moments.variance.value
        mean_difference = (means.high[1] - means.high[0]) + (means.low[1] - means.low[0])
        mean = means.value[0]
        ess = safe_divide(total * total, total_of_squares)
        log_evidence = offset + (self.max_log_weight + jnp.log(total / self.size.value))
        roundoff = jnp.finfo(mean.dtype).eps / 2
        mcse = safe_sqrt(variances[1] + mean_difference * mean_difference) * lax.rsqrt(ess)
        return Estimates(
            mean=mean * unit,
            std=safe_sqrt(variances[0]) * unit,
            mcse=_scale_error(jnp.maximum(mcse, roundoff * abs(mean)), unit),
            ess=ess,
            log_evidence=log_evidence,
            log_evidence_se=jnp.maximum(
                safe_sqrt(1 / ess - 1 / self.size.value), roundoff * abs(log_evidence)
            ),
        )

    def _rebase_moments(self, max_log_weight: Array) -> Moments:
        return self._scale_weights(compute_relative_weights(self.max_log_weight, max_log_weight))

    def _scale_weights(self, factor: Array) -> Moments:
        powers = jnp.stack([factor, factor * factor])[:, None]
        return self.moments._replace(total=self.moments.total.multiply(powers))


def _scale_error(error: Array, unit: Array | float) -> Array:
    """Multiply `error` by `unit`, without letting a positive error underflow to zero."""
    return jnp.where(error > 0, jnp.maximum(error * unit, jnp.finfo(error.dtype).tiny), error)


def compute_relative_weights(log_weights: Array, max_log_weight: Array) -> Array:
    """Return exp(log_weights - max_log_weight), or zeros if every log-weight is -inf."""
    return jnp.exp(log_weights - jnp.where(max_log_weight == -jnp.inf, 0.0, max_log_weight))


def mask_nan_log_weights(log_weights: Array) -> Array:
    """Replace NaN and +inf with -inf, a zero weight. The caller counts them."""
    return jnp.where(log_weights < jnp.inf, log_weights, -jnp.inf)


def compute_unit(magnitude: Array, max_exponent: int = MAX_EXPONENT) -> Array:
    """Return a power of two near `magnitude`. Values divided by it can be squared in float32."""
    exponent = _get_exponent(magnitude).clip(-max_exponent, max_exponent)
    bits = (exponent + _FLOAT32_EXPONENT_BIAS) << _FLOAT32_MANTISSA_BITS
    return lax.bitcast_convert_type(bits, jnp.float32).astype(float)


def estimate_unit(samples: Array) -> Array:
    """Estimate a power-of-two scaling unit from a few `samples` along the first axis.

    Its exponent is clipped, to limit the effect of an unrepresentative sample, unless most
    samples and the largest one exceed `EXTREME_EXPONENT`.
    """
    exponents = _get_exponent(samples)
    extreme_count = (abs(exponents) > EXTREME_EXPONENT).sum(axis=0, dtype=jnp.int32)
    is_extreme = 2 * extreme_count > len(samples)
    largest = abs(samples).max(axis=0)
    is_extreme &= abs(_get_exponent(largest)) > EXTREME_EXPONENT
    return jnp.where(
        is_extreme, compute_unit(largest), compute_unit(samples[0], MAX_SAMPLED_EXPONENT)
    )


def _get_exponent(values: Array) -> Array:
    return jnp.frexp(lax.stop_gradient(jnp.nan_to_num(values, posinf=0, neginf=0)))[1]


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """Divide, with a zero `denominator` replaced by one: 0 / 0 is zero, with a finite gradient."""
    return numerator / jnp.where(denominator == 0, 1.0, denominator)


def safe_sqrt(square: Array) -> Array:
    """Return the square root, or zero with a finite gradient where `square` is not positive."""
    is_nonpositive = square <= 0
    return jnp.where(is_nonpositive, 0.0, jnp.sqrt(jnp.where(is_nonpositive, 1.0, square)))
