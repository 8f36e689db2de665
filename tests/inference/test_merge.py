"""`ImportancePosterior.merge`: accuracy, order independence and compatibility checks."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import posterax as pax
from tests import references
from tests.inference.problems import SCALAR_PROBLEM, identity

KEYS = jax.random.split(jax.random.key(0), 3)
LOW_NOISE_PROBLEM = pax.Problem(SCALAR_PROBLEM.prior, identity, pax.noise.Gaussian(2e-5))


@pytest.mark.thorough
def test_merge_matches_pooled_draws_in_any_order():
    sizes = [400_000, 1_000_000, 300_001]
    a, b, c = (
        pax.importance(SCALAR_PROBLEM, 3, key=k, num_draws=n)
        for k, n in zip(KEYS, sizes, strict=True)
    )
    x = np.concatenate(
        [SCALAR_PROBLEM.prior.sample(key, 10**6)[:n] for key, n in zip(KEYS, sizes, strict=True)]
    )
    for merged in (a.merge(b).merge(c), c.merge(jax.jit(lambda a, b: b.merge(a))(a, b))):
        assert merged.num_draws == sum(sizes)
        for name, expected in references.compute_weighted_estimates(
            stats.norm.logpdf(3 - x), x
        ).items():
            assert_allclose(getattr(merged, name), expected, rtol=1e-4)
        assert_allclose(
            merged.interval(0.9), stats.norm(1.5, 0.5**0.5).interval(0.9), atol=0.14
        )  # 4 sd


def test_merging_low_ess_runs_can_reach_min_ess():
    a, b, c = (
        pax.importance(LOW_NOISE_PROBLEM, 0, key=key, min_ess=50, throw=False) for key in KEYS
    )
    assert not any(post.reliable for post in (a, b, c))
    reference = references.ReferencePosterior(0, 2e-5, stats.norm.logpdf(0))
    references.assert_within_errors(a.merge(b, throw=False).merge(c), reference)


def test_merge_rejects_incompatible_runs():
    post, wide_prior = pax.importance(SCALAR_PROBLEM, 1, key=KEYS[0]), pax.priors.Gaussian(0, 2)
    second = pax.importance(SCALAR_PROBLEM, 1, key=KEYS[1])
    for other in (
        post,
        second.merge(post),
        pax.importance(SCALAR_PROBLEM, 1.001, key=KEYS[1]),
        pax.importance(pax.Problem(wide_prior, identity, SCALAR_PROBLEM.noise), 1, key=KEYS[1]),
        pax.importance(
            pax.Problem(SCALAR_PROBLEM.prior, identity, pax.noise.Gaussian(2)), 1, key=KEYS[1]
        ),
    ):
        with pytest.raises(pax.InferenceError, match="different keys"):
            post.merge(other)
