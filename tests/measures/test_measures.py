"""Tests of the algebra of measures against closed forms, quadrature and JCGM 101 examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import posterax as pax
from posterax import measures, priors
from posterax.measures import (
    COUNTING,
    LEBESGUE,
    Density,
    Discrete,
    EmptyIntersectionError,
    Set,
    conditional,
    estimate,
    image,
    intersection,
    reciprocal_image,
)
from tests import references
from tests.inference.problems import KEY, identity


@pytest.mark.parametrize("seed", range(4))
def test_compatibility_theorem_is_exact_on_discrete_measures(seed):
    rng = np.random.default_rng(seed)
    table, weights = rng.permutation(12) % 5, rng.uniform(size=12)
    observed, base = rng.uniform(size=(2, 5))
    prior, tau, nu = (Discrete(np.arange(w.size), w) for w in (weights, observed, base))

    def phi(x):
        return jnp.asarray(table)[x]

    expected = np.bincount(table, weights) * observed / base
    for actual in (
        measures.inverse_problem(prior, phi, tau, base=nu)[1],
        intersection(image(prior, phi), tau, base=nu),
        intersection(tau, image(prior, phi), base=nu),
    ):
        assert_array_equal(actual.values, np.arange(5))
        assert_allclose(actual.probabilities, expected / expected.sum(), rtol=1e-5)


@pytest.mark.thorough
def test_compatibility_theorem_holds_on_continuous_measures():
    def phi(x):
        return x[0] ** 2 + jnp.sin(x[1])

    prior, tau = priors.Normal(size=2), Density(lambda y: norm.logpdf(y, 1.5, 0.05))
    model, observed = measures.inverse_problem(prior, phi, tau, base=LEBESGUE, key=KEY)
    alternative = estimate(
        intersection(image(prior, phi), tau, base=LEBESGUE), key=jax.random.key(1)
    )
    assert abs(observed.mean - alternative.mean) < 4 * np.hypot(observed.mcse, alternative.mcse)
    assert_allclose(observed.std, alternative.std, rtol=0.1)
    reference = references.integrate_on_grid(
        lambda z: stats.norm.logpdf(z[:, 0] ** 2 + np.sin(z[:, 1]), 1.5, 0.05), point_count=2001
    )
    references.assert_within_errors(model, reference)


@pytest.mark.thorough
def test_operations_on_sets_match_set_theory():
    first, second = Discrete([-2, -1, 0, 1, 3]), Discrete([1, 4, 16])
    common = intersection(first, reciprocal_image(second, jnp.square, base=COUNTING))
    assert common.values.tolist() == [-2, -1, 1]
    assert image(common, jnp.square).values.tolist() == [1, 4]
    interval = intersection(
        Set(lambda x: x > 1), reciprocal_image(Set(lambda y: y < 4), jnp.square)
    )
    shifted = image(interval, lambda x: x + 1, inverse=lambda y: y - 1)
    assert [x in interval for x in (0.5, 1.5, 2.5)] == [False, True, False] and 2.5 in shifted
    post = estimate(conditional(priors.Normal(), lambda x: x > 1), key=KEY)
    references.assert_within_errors(
        post, references.ReferencePosterior(1.525135, 0.446204, -1.841022)
    )


def test_intersection_distinguishes_integer_labels_beyond_float32_precision():
    labels = 2**30 + np.arange(10**5)
    first, second = (Discrete({"id": labels[::k], "tag": labels[::k] % 7}) for k in (2, 3))
    assert_array_equal(intersection(first, second, base=COUNTING).values["id"], labels[::6])


@pytest.mark.thorough
def test_intersection_depends_on_base_measure():
    readings = priors.Joint(v=priors.LogNormal(np.log(10), 0.3), i=priors.LogNormal(np.log(2), 0.4))
    resistance = image(readings, lambda x: x["v"] / x["i"])
    assert isinstance(resistance, priors.Prior)
    post = estimate(resistance, key=KEY, tol=0.005)
    assert abs(post.mean - 5.66574) < 4 * post.mcse
    log_normal = image(Density(lambda x: norm.logpdf(x, np.log(5), 0.5)), jnp.exp, inverse=jnp.log)
    for base, median in (Density(lambda r: -jnp.log(r)), 5.0), (LEBESGUE, 4.412):
        post = estimate(
            intersection(resistance, log_normal, base=base), key=KEY, f=jnp.log, tol=0.005
        )
        assert abs(post.mean - np.log(median)) < 4 * post.mcse + 2e-4
    with pytest.raises(TypeError, match="depends on the base"):
        intersection(resistance, log_normal)


@pytest.mark.thorough
def test_intersection_of_fisher_distributions_matches_closed_form():
    """In latitude and longitude, where the area element must be counted once."""

    def to_cartesian(x):
        return jnp.stack(
            [jnp.cos(x[0]) * jnp.cos(x[1]), jnp.cos(x[0]) * jnp.sin(x[1]), jnp.sin(x[0])]
        )

    area = Density(lambda x: jnp.log(jnp.cos(x[0])))

    def make_fisher_density(concentration, axis):
        log_normalizer = np.log(concentration / (4 * np.pi * np.sinh(concentration)))
        return Density(
            lambda x: concentration * to_cartesian(x)[axis] + log_normalizer + area.log_density(x)
        )

    box = priors.Uniform([-np.pi / 2, -np.pi], [np.pi / 2, np.pi])
    product = intersection(make_fisher_density(3, 0), make_fisher_density(4, 2), base=area)
    post = estimate(intersection(product, box, base=LEBESGUE), key=KEY, f=to_cartesian, tol=0.005)
    assert np.all(abs(post.mean - np.array([0.48005, 0, 0.64007])) < 4 * post.mcse)
    assert abs(post.log_evidence - np.log(0.0518378 / (2 * np.pi**2))) < 4 * post.log_evidence_se


@pytest.mark.parametrize(
    ("last_std", "expected_std", "expected_bound", "atol"),
    [(1, 2.0, 3.88, 0.02), (10, 103**0.5, 17.0, 0.05)],
)
def test_jcgm_101_sums_of_uniforms(last_std, expected_std, expected_bound, atol):
    half_widths = 3**0.5 * np.array([1, 1, 1, last_std])
    draws = pax.Ensemble(
        image(priors.Uniform(-half_widths, half_widths), jnp.sum).sample(KEY, 10**6)
    )
    assert_allclose(draws.std, expected_std, rtol=0.003)
    assert_allclose(draws.interval(0.95), [-expected_bound, expected_bound], atol=atol)


def test_jcgm_101_mass_calibration(float64):
    inputs = priors.Joint(
        m=priors.Normal(100000, 0.05),
        d=priors.Normal(1.234, 0.02),
        air=priors.Uniform(1.1, 1.3),
        weight=priors.Uniform(7000, 9000),
        reference=priors.Uniform(7950, 8050),
    )

    def compute_mass_deviation(x):
        return (x["m"] + x["d"]) * (
            1 + (x["air"] - 1.2) * (1 / x["weight"] - 1 / x["reference"])
        ) - 100000

    draws = pax.Ensemble(image(inputs, compute_mass_deviation).sample(KEY, 2 * 10**6))
    assert_allclose([draws.mean, draws.std], [1.2341, 0.0754], atol=3e-4)
    assert_allclose(draws.interval(0.95, shortest=True), [1.0834, 1.3825], atol=0.003)


@pytest.mark.thorough
def test_conditional_expectation_satisfies_law_of_total_expectation():
    partition = [
        lambda x: x < -1,
        lambda x: abs(x) <= 1,
        lambda x: (x > 1) & (x < 50),
        lambda x: x >= 50,
    ]
    rng = np.random.default_rng(0)
    draws = pax.Ensemble(rng.normal(size=500), rng.normal(size=500))
    exact = measures.conditional_expectation(draws, jnp.exp, partition)
    assert_allclose(
        np.nansum(exact.probability * exact.mean), draws.expectation(jnp.exp), rtol=1e-5
    )
    assert exact.probability[3] == 0 and np.isnan(exact.mean[3])
    result = measures.conditional_expectation(
        priors.Normal(), identity, partition, key=KEY, tol=0.01
    )
    assert np.all(abs(result.mean[:3] - np.array([-1.525135, 0, 1.525135])) < 4 * result.mcse[:3])
    assert_allclose(result.probability, [0.158655, 0.682689, 0.158655, 0], atol=0.006)
    with pytest.raises(ValueError, match="exactly one class"):
        measures.conditional_expectation(draws, identity, partition[:2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: intersection(Discrete([1]), Discrete([2]), base=COUNTING),
            EmptyIntersectionError,
            "empty",
        ),
        (
            lambda: conditional(pax.Ensemble([1, 2]), lambda x: x > 2),
            EmptyIntersectionError,
            "empty",
        ),
        (
            lambda: estimate(conditional(priors.Uniform(), lambda x: x > 2), key=KEY),
            EmptyIntersectionError,
            "empty",
        ),
        (
            lambda: intersection(Discrete([1]), Discrete([1]), base=Discrete([2])),
            ValueError,
            "base has mass",
        ),
        (lambda: intersection(priors.Normal(), priors.Normal()), TypeError, "no density"),
        (lambda: image(Density(jnp.sum), jnp.abs), ValueError, "bijection"),
        (lambda: estimate(Density(jnp.sum), key=KEY), TypeError, "cannot be sampled"),
        (lambda: conditional(Discrete([1]), identity), TypeError, "boolean"),
        (lambda: Discrete([1, 2], [1, -1]), ValueError, "weights must be"),
    ],
)
def test_measures_reject_invalid_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
