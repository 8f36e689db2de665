"""`Accumulator` matches float64 references, however its draws are split and merged."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from posterax.stats.accumulator import Accumulator
from tests.references import compute_weighted_estimates

summarize_draws, merge_accumulators = (
    jax.jit(Accumulator.from_draws, static_argnums=2),
    jax.jit(Accumulator.merge),
)
LOG_WEIGHTS, VALUES = jnp.array([0.0, -1.0, -2.0]), jnp.array([[1.0], [2.0], [3.0]])


@pytest.mark.parametrize("shift", [0.0, -7_707_741.0])
@pytest.mark.parametrize("layout", ["whole", "split", "with a zero-weight chunk"])
def test_estimates_and_gradient_match_closed_form(shift, layout):
    def estimate_mean(log_weights):
        accumulator = Accumulator.from_draws(log_weights, VALUES)
        if layout == "split":
            first, rest = (
                Accumulator.from_draws(log_weights[s], VALUES[s]) for s in (np.s_[:1], np.s_[1:])
            )
            accumulator = rest.merge(first)
        elif layout != "whole":
            accumulator = Accumulator.from_draws(
                log_weights - jnp.inf, VALUES * jnp.nan, count=0
            ).merge(accumulator)
        result = accumulator.compute_estimates()
        return result.mean[0], result

    gradient, result = jax.jit(jax.grad(estimate_mean, has_aux=True))(LOG_WEIGHTS + shift)
    assert_allclose(
        [result.ess, *result.mean, *result.mcse], [1.958699, 1.424790, 0.346098], atol=2e-6
    )
    assert_allclose(result.log_evidence, shift - 0.691006, rtol=2e-6 if shift == 0 else 1e-7)
    assert shift or result.log_evidence_se == pytest.approx(0.420963, abs=1e-6)
    assert_allclose(
        gradient, [0.665241, 0.244728, 0.090031] * (np.arange(1, 4) - 1.424790), atol=1e-5
    )


@pytest.mark.parametrize("seed", range(5))
def test_estimates_are_invariant_to_chunk_size_order_axis_and_shift(seed):
    rng = np.random.default_rng(seed)
    log_weights = np.where(rng.random(600) < 0.2, -np.inf, 2 * rng.normal(size=600)).astype("f4")
    values = (rng.normal(size=(600, 3)) + np.array([0, 1e4, -50])).astype("f4")
    size, axis, shift = rng.choice([1, 30, 200]), seed % 2, 64.0 * rng.integers(-3, 3)
    parts = [
        summarize_draws(
            log_weights[i : i + size] + shift, np.moveaxis(values[i : i + size], 0, axis), axis
        )
        for i in rng.permutation(np.arange(0, 600, size))
    ]
    result = reduce(merge_accumulators, parts).compute_estimates(offset=-shift)
    for name, expected in compute_weighted_estimates(log_weights, values).items():
        assert_allclose(getattr(result, name), expected, rtol=3e-5, atol=3e-5)


def test_estimates_stay_accurate_over_three_billion_offset_draws():
    rng = np.random.default_rng(0)
    log_weights = (rng.normal(size=(7, 1023)) - 1e3).astype("f4")
    values = (1e4 + rng.normal(size=(7, 1023, 1))).astype("f4")
    accumulators, cycle_count = jax.vmap(Accumulator.from_draws)(log_weights, values), 420_001

    def merge_next(i, total):
        return total.merge(jax.tree.map(lambda leaf: leaf[i % 7], accumulators))

    total = jax.lax.fori_loop(0, 7 * cycle_count, merge_next, Accumulator.empty(1))
    result, expected = (
        total.compute_estimates(),
        compute_weighted_estimates(log_weights.ravel(), values.ravel()),
    )
    assert total.size.to_integer() == 7 * 1023 * cycle_count > 2**31
    assert_allclose(result.mean, expected["mean"], atol=1e-3, rtol=0)
    assert_allclose(result.std, expected["std"], rtol=1e-4)
    assert_allclose(result.ess, expected["ess"] * cycle_count, rtol=1e-5)
    assert_allclose(result.log_evidence, expected["log_evidence"], atol=1e-4, rtol=0)
