"""Failure statuses and input validation of `importance`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import posterax as pax
from tests.inference.problems import KEY, MATRIX, SCALAR_PROBLEM, identity


def build_scalar_problem(forward=identity, scale=1.0, mean=0.0):
    return pax.Problem(pax.priors.Gaussian(mean, 1), forward, pax.noise.Gaussian(scale))


def add_infinity(x):
    return x + jnp.inf


@pytest.mark.parametrize(
    ("problem", "y", "f", "status", "message"),
    [
        (build_scalar_problem(scale=1e-6), 0.3, None, "COLLAPSED", "effective sample size of"),
        (build_scalar_problem(scale=0.1), 7.0, None, "COLLAPSED", "cannot fit"),
        (build_scalar_problem(mean=1e7), 1e7, None, "LOW_PRECISION", "float64"),
        (build_scalar_problem(add_infinity), 1.0, None, "NO_LIVE_WEIGHT", "zero likelihood"),
        (build_scalar_problem(jnp.sqrt), 1.0, None, "NAN_LIKELIHOOD", "drop_nan"),
        (
            build_scalar_problem(jnp.sqrt, mean=-100),
            1.0,
            None,
            "NAN_LIKELIHOOD",
            "1,000,000 of 1,000,000",
        ),
        (build_scalar_problem(), 1.0, jnp.log, "NONFINITE_VALUES", "values are NaN"),
    ],
)
def test_failure_sets_status_and_masks_estimates_with_nan(problem, y, f, status, message):
    with pytest.raises(pax.InferenceError, match=message) as raised:
        pax.importance(problem, y, key=KEY, f=f)
    assert raised.value.status == pax.Status[status]
    post = pax.importance(problem, y, key=KEY, f=f, throw=False)
    assert not post.reliable
    assert np.isnan([post.mean, post.std, post.mcse, post.log_evidence, post.quantile(0.5)]).all()
    assert np.isnan(post.sample(KEY, 3)).all()
    assert np.isfinite(post.ess)
    assert "UNRELIABLE" in repr(post)


def test_dropped_draws_are_counted_and_have_zero_likelihood():
    post = pax.importance(build_scalar_problem(jnp.sqrt), 1.0, key=KEY, drop_nan=True)
    x = np.asarray(SCALAR_PROBLEM.prior.sample(KEY, 10**6), float)
    likelihood = stats.norm.pdf(1 - np.sqrt(x[x > 0]))
    assert post.num_nan == np.sum(x < 0)
    assert post.mean == pytest.approx(np.average(x[x > 0], weights=likelihood), rel=1e-5)
    assert post.log_evidence == pytest.approx(np.log(likelihood.sum() / x.size), rel=1e-5)


@pytest.mark.thorough
def test_only_failed_rows_of_a_batch_are_nan():
    def compute_mean(y, scale):
        post = pax.importance(build_scalar_problem(scale=scale), y, key=KEY, num_draws=5000, keep=0)
        return post.mean, post

    ys, scales = jnp.array([1.0, 30.0, jnp.inf, 1.0]), jnp.array([1.0, 1.0, 1.0, -1.0])
    gradient, post = jax.jit(jax.vmap(jax.grad(compute_mean, has_aux=True)))(ys, scales)
    assert [pax.Status(code).name for code in post.status.tolist()] == [
        "OK",
        "COLLAPSED",
        "INVALID_INPUT",
        "INVALID_INPUT",
    ]
    assert np.isnan(post.mean).tolist() == np.isnan(gradient).tolist() == [False, True, True, True]
    with pytest.warns(pax.UnreliableWarning, match="3 of 4 rows failed") as warned:
        post.check()
    assert len(warned) == 1


def run_importance(problem=SCALAR_PROBLEM, y=1.0, **options):
    return pax.importance(problem, y, **{"key": KEY} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: run_importance(y=[1.0]),
            ValueError,
            r"y has shape \(1,\) but the result of forward",
        ),
        (lambda: run_importance(y=np.inf), ValueError, "y must be finite"),
        (lambda: run_importance(y=[]), ValueError, "y is empty"),
        (lambda: run_importance(y=[[1], [1, 2]]), TypeError, "y must be a rectangular"),
        (
            lambda: run_importance(build_scalar_problem(MATRIX), [1, 2, 3]),
            ValueError,
            "the prior must give a vector",
        ),
        (lambda: run_importance(build_scalar_problem(scale=[1, 2])), ValueError, "scale has shape"),
        (lambda: run_importance(build_scalar_problem(np.exp)), TypeError, "cannot trace forward"),
        (
            lambda: run_importance(build_scalar_problem(lambda x: x if x > 0 else -x)),
            TypeError,
            "cannot trace forward",
        ),
        (
            lambda: run_importance(build_scalar_problem(lambda x: None)),
            TypeError,
            "the result of forward",
        ),
        (
            lambda: run_importance(build_scalar_problem(lambda x: x.astype(complex))),
            TypeError,
            "must be real",
        ),
        (lambda: run_importance(f=float), TypeError, "cannot trace f"),
        (lambda: run_importance(key=0), TypeError, "key must be"),
        (lambda: run_importance(num_draws=0), ValueError, "num_draws"),
        (lambda: run_importance(num_draws=10.5), ValueError, "num_draws"),
        (lambda: run_importance(min_ess=-1), ValueError, "min_ess"),
        (lambda: run_importance(SCALAR_PROBLEM.prior), TypeError, "problem must be"),
        (lambda: pax.Problem(identity, identity, SCALAR_PROBLEM.noise), TypeError, "prior must"),
        (lambda: pax.Problem(SCALAR_PROBLEM.prior, identity, 0.1), TypeError, "noise must"),
        (
            lambda: pax.Problem(SCALAR_PROBLEM.prior, identity, pax.noise.Laplace),
            TypeError,
            "noise must",
        ),
    ],
)
def test_importance_rejects_invalid_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
