"""`BlackBox`: agreement with JAX models, adjoints, executors and error propagation."""

import multiprocessing
import operator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import posterax as pax
from tests import references
from tests.inference.problems import KEY

PRIOR, NOISE, Y = pax.priors.Normal(size=2), pax.noise.Gaussian(0.05), np.array([0.6, -1.2])
REFERENCE_POSTERIOR = references.integrate_on_grid(
    lambda z: -np.sum((Y - np.sinh(z)) ** 2, axis=1) / 0.005 - np.log(0.005 * np.pi), half_width=2.0
)


@pytest.mark.thorough
def test_importance_with_thread_pool_matches_jax_model():
    noise = pax.noise.Gaussian(1)
    with ThreadPoolExecutor(3) as pool:
        actual, expected = (
            pax.importance(pax.Problem(PRIOR, forward, noise), Y, key=KEY, num_draws=20_000)
            for forward in (pax.BlackBox(np.sinh, 2, executor=pool), jnp.sinh)
        )
    assert_allclose([actual.mean, actual.std], [expected.mean, expected.std], atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("adjoint", [None, lambda x, w: np.cosh(x) * w])
def test_solve_matches_reference_with_and_without_adjoint(adjoint):
    posterior = pax.solve(
        pax.Problem(PRIOR, pax.BlackBox(np.sinh, 2, adjoint=adjoint), NOISE), Y, key=KEY
    )
    assert posterior.method == "adaptive" and posterior.num_draws < 20_000
    references.assert_within_errors(posterior, REFERENCE_POSTERIOR)


@pytest.mark.thorough
def test_divergent_hmc_proposals_keep_simulator_inputs_bounded():
    input_magnitudes = []

    def simulate_exponential(x):
        input_magnitudes.append(abs(x).max())
        return np.exp(3 * x)

    black_box = pax.BlackBox(simulate_exponential, 2, adjoint=lambda x, w: 3 * np.exp(3 * x) * w)
    posterior = pax.solve(
        pax.Problem(PRIOR, black_box, NOISE), [0.0, 2.0], key=KEY, method="tempering"
    )
    assert np.max(input_magnitudes) < 10 and abs(posterior.mean[1] - np.log(2) / 3) < 0.002


def test_process_pool_supports_pytree_inputs_and_propagates_errors():
    prior = pax.priors.Joint(x=pax.priors.Normal(size=3))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        black_box = pax.BlackBox(operator.itemgetter("x"), 3, executor=pool)
        signals, values = pax.Problem(prior, black_box, NOISE).tabulate(KEY, 1500)
        assert_allclose(signals, values["x"])
        with pytest.raises(pax.SimulatorError, match="KeyError"):
            pax.Problem(
                prior, pax.BlackBox(operator.itemgetter("y"), 3, executor=pool), NOISE
            ).simulate(KEY)


def raise_above_threshold(x):
    if x[0] > 2:
        raise FloatingPointError("degenerate mesh")
    return x


@pytest.mark.parametrize(
    "call",
    [
        lambda problem: pax.importance(problem, Y, key=KEY, num_draws=20_000),
        lambda problem: pax.solve(problem, Y, key=KEY),
        lambda problem: problem.tabulate(KEY, 2000),
    ],
)
def test_simulator_error_carries_input_and_cause(call):
    with pytest.raises(pax.SimulatorError, match="degenerate mesh") as error:
        call(pax.Problem(PRIOR, pax.BlackBox(raise_above_threshold, 2), NOISE))
    assert error.value.x[0] > 2 and isinstance(error.value.__cause__, FloatingPointError)


def test_wrong_result_shape_raises_simulator_error():
    with pytest.raises(pax.SimulatorError, match=r"expected \[\(3,\)\]"):
        pax.Problem(PRIOR, pax.BlackBox(np.sinh, 3), NOISE).tabulate(KEY, 5)
