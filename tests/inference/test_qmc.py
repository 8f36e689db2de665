"""Scrambled Sobol sequences, and quasi-Monte Carlo in `importance`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import posterax as pax
from posterax.rng import sobol
from posterax.rng.counter import DrawIndex, derive_stream
from tests import references
from tests.inference.problems import KEY

MATRIX, Y = np.array([[1.0, 0.4, -0.2], [0.1, -0.7, 0.8]]), np.array([0.6, -0.9])
PROBLEM = pax.Problem(pax.priors.Normal(size=3), MATRIX, pax.noise.Gaussian(0.7))
REFERENCE = references.solve_linear_gaussian(MATRIX, Y, 0.49 * np.eye(2), np.eye(3))


def run_importance(seed=0, num_draws=2**18, **options):
    return pax.importance(PROBLEM, Y, key=jax.random.key(seed), num_draws=num_draws, **options)


@pytest.mark.parametrize("dim", [3, 300])
def test_each_scramble_is_a_net(dim):
    draw_normals = jax.jit(
        lambda: sobol.map_draws(
            lambda z: z, derive_stream(KEY), DrawIndex.from_int(0).make_range(2048), dim
        )
    )
    z = np.asarray(draw_normals(), float)
    u = special.ndtr(z).reshape(64, 32, dim)
    assert (np.sort(u[..., :256] * 64 // 1, axis=0) == np.arange(64)[:, None, None]).mean() > 0.9999
    assert (np.arange(64) == np.sort(u[..., 0] * 8 // 1 * 8 + u[..., 1] * 8 // 1, axis=0).T).all()
    assert stats.kstest(z[:, -1], "norm").pvalue > 1e-3


def test_direction_numbers_match_scipy_and_extreme_normals_are_finite():
    points = stats.qmc.Sobol(40, scramble=False).random(256)
    directions = sobol._reverse_bits(sobol._compute_reversed_directions(40))[:8] / 2**32
    assert_allclose(directions, points[2 ** np.arange(1, 9) - 1])
    assert_allclose(
        sobol.bits_to_normal(np.array([0, 2**32 - 1], np.uint32)), [-6.338, 6.338], atol=1e-3
    )


@pytest.mark.thorough
def test_qmc_errors_are_calibrated_and_ten_times_smaller():
    posts, pseudorandom = [run_importance(seed, qmc=True) for seed in range(60)], run_importance()
    errors = np.array(
        [[*(p.mean - REFERENCE.mean), p.log_evidence - REFERENCE.log_evidence] for p in posts]
    )
    standard_errors = np.array([[*p.mcse, p.log_evidence_se] for p in posts])
    assert np.all(
        np.sqrt(np.mean(errors**2, axis=0))
        < np.append(pseudorandom.mcse, pseudorandom.log_evidence_se) / 10
    )
    assert 0.8 < np.sqrt(np.mean((errors / standard_errors) ** 2)) < 1.25
    assert np.all(abs(posts[0].draws.mean - REFERENCE.mean) < 0.1)


@pytest.mark.thorough
def test_qmc_is_consistent_under_chunking_jit_and_merge():
    post = run_importance(num_draws=5003, qmc=True)
    for other in (
        run_importance(0, 5003, qmc=True, chunk_size=50),
        jax.jit(lambda: run_importance(0, 5003, qmc=True))(),
    ):
        assert_allclose([other.mean, other.mcse], [post.mean, post.mcse], atol=2e-6)
    merged = post.merge(run_importance(1, 5003, qmc=True))
    references.assert_within_errors(merged, REFERENCE)
    assert merged.num_draws == 10006 and merged.mcse.mean() < post.mcse.mean()
    with pytest.raises(ValueError, match="qmc"):
        post.merge(run_importance(1))
