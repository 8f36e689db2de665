"""The calls for joint data, model checks, result files and images that `benchmarks.calls` times."""

import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import posterax as pax
from benchmarks.public_calls import KEY, Call, sample_normal
from posterax import filtering


def build_regression(is_large):
    matrix = jnp.asarray(sample_normal(*((3001, 75) if is_large else (7, 5))))
    problem = pax.Problem(pax.priors.Normal(size=matrix.shape[1]), matrix, pax.noise.Gaussian(1))
    y = problem.simulate(KEY)[1]
    return problem, y, pax.solve(problem, y, key=KEY)


def build_predictive_call(is_large):
    problem, y, post = build_regression(is_large)

    @jax.jit
    def reference(post):
        signals = post.draws.values[:1000] @ problem.forward.matrix.T
        return signals + jax.random.normal(KEY, (1000, y.size))

    return Call(partial(pax.sample_predictive, problem, key=KEY), post, reference)


def build_arviz_call(is_large):
    problem, y, post = build_regression(is_large)
    return Call(partial(pax.to_arviz, problem=problem, y=y), post, is_traceable=False)


def build_calibration_call(is_large):
    problem = build_regression(False)[0]
    call = partial(pax.check_calibration, problem, num_simulations=2001 if is_large else 101)
    return Call(lambda key: call(key=key), KEY, is_traceable=False)


def build_file_call(is_large):
    directory = tempfile.TemporaryDirectory()

    def save_and_load(result):
        pax.save(Path(directory.name, "result"), result)
        return pax.load(Path(directory.name, "result"))

    def reference(result):
        np.savez(Path(directory.name, "arrays"), *jax.tree.leaves(result))
        return dict(np.load(Path(directory.name, "arrays.npz")))

    problem = pax.Problem(
        pax.priors.Normal(size=4001 if is_large else 5), jnp.sum, pax.noise.Gaussian(1)
    )
    return Call(save_and_load, pax.solve(problem, 1.0, key=KEY), reference, False)


def build_joint_call(is_large):
    flat, y, _ = build_regression(is_large)
    forward = {"first": flat.forward.matrix[:3], "second": flat.forward.matrix[3:]}
    joint = pax.Problem(flat.prior, forward, dict.fromkeys(forward, flat.noise))
    return Call(
        lambda y: pax.solve(joint, {"first": y[:3], "second": y[3:]}, key=KEY),
        y,
        partial(pax.solve, flat, key=KEY),
    )


def build_time_varying_call(is_large):
    matrices = jnp.asarray(sample_normal(10_001 if is_large else 45, 3, 5))
    prior, noise = pax.priors.Normal(size=5), pax.noise.Gaussian(1)
    build = partial(pax.StateSpaceModel, prior, filtering.Transition(0.9 * np.eye(5), noise))
    return Call(
        partial(filtering.kalman_filter, build(filtering.TimeVarying(matrices), noise)),
        jnp.asarray(sample_normal(len(matrices), 3)),
        partial(filtering.kalman_filter, build(matrices[0], noise)),
    )


def build_prior_call(build_prior, is_large):
    count = 100_003 if is_large else 301
    reference = jax.jit(lambda key: jax.random.normal(key, (count, 11)))
    return Call(partial(build_prior().sample, n=count), KEY, reference)


def build_conjugate_gradient_call(is_large):
    problem, y = pax.examples.deblurring(101 if is_large else 21, key=KEY)
    return Call(partial(pax.solve, problem, key=KEY, method="cg"), y)


PRIORS = {
    "StudentT": lambda: pax.priors.StudentT(3, size=11),
    "Ordered": lambda: pax.priors.Ordered(pax.priors.Normal(), 11),
    "Dirichlet": lambda: pax.priors.Dirichlet(np.arange(1, 12)),
    "UniformSphere": lambda: pax.priors.UniformSphere(11),
    "Categorical": lambda: pax.priors.Categorical([1, 2, 3], size=11),
}
CALLS = {
    "sample_predictive": build_predictive_call,
    "to_arviz, with data": build_arviz_call,
    "check_calibration": build_calibration_call,
    "save and load": build_file_call,
    "solve, joint": build_joint_call,
    "solve, cg": build_conjugate_gradient_call,
    "kalman_filter, varying": build_time_varying_call,
    **{f"{name}.sample": partial(build_prior_call, build) for name, build in PRIORS.items()},
}
