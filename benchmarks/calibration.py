"""Calibration of the standard errors and the credible intervals of `solve`.

For each problem: the sd over keys of z-scores against quadrature, which should lie in 0.7 to 1.3,
and simulation-based calibration, in which the true value's posterior rank should be uniform.
The hard posteriors have fixed data, and so z-scores alone.
"""

import argparse
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import posterax as pax
from benchmarks.hard_posteriors import CASES
from posterax.checks.ranks import combine_p_values, compute_ranks, compute_uniformity_p_values

DIM = 12  # the likelihood depends on a rotated plane, where quadrature gives the reference
ROTATION = stats.special_ortho_group.rvs(DIM, random_state=0)
MIXING = np.random.default_rng(0).normal(size=(5, 2))
MAX_RMS_DEVIATION = 0.3  # of the root mean square z-score from 1
MIN_P_VALUE = 0.002
MIN_SUCCESS_RATE = 0.95  # of the simulated data sets


class NoiseModel(NamedTuple):
    create: Callable  # from a scale
    log_density: Callable  # of standardized residuals, in NumPy


class ProblemSpec(NamedTuple):
    forward: Callable
    noise: NoiseModel
    scale: float
    true_point: tuple[float, float]  # in the plane
    method: str


def predict_linear(u, xp):
    return u @ MIXING.T


def predict_nonlinear(u, xp):
    return predict_linear(u, xp) + 0.4 * xp.sin(2 * predict_linear(u, xp)[..., ::-1])


def predict_bimodal(u, xp):
    """Two modes, of different weight and shape."""
    a, b = u[..., 0], u[..., 1]
    return xp.stack([(a - 0.3) ** 2 + 0.3 * b, b + 0.5 * xp.tanh(a) ** 2], axis=-1)


def predict_funnel(u, xp):
    """A scale times a coefficient, observed near zero: narrow where the scale is large."""
    return (xp.exp(u[..., 0]) * (u[..., 1] + 0.2))[..., None] * MIXING[:2, 0].reshape(
        (1,) * (u.ndim - 1) + (2,)
    )


def predict_quantized(u, xp):
    return xp.floor(8 * predict_nonlinear(u, xp)) / 8


def _compute_cauchy_log_density(r):
    return stats.multivariate_t(shape=np.eye(r.shape[-1]) / 2, df=1).logpdf(r)


GAUSSIAN = NoiseModel(pax.noise.Gaussian, lambda r: -(r**2 + np.log(2 * np.pi)).sum(axis=-1) / 2)
LAPLACE = NoiseModel(pax.noise.Laplace, lambda r: -(abs(r) + np.log(2)).sum(axis=-1))
CAUCHY = NoiseModel(lambda scale: pax.noise.SubGaussian(1, scale), _compute_cauchy_log_density)
PROBLEMS = {
    "linear": ProblemSpec(predict_linear, GAUSSIAN, 0.05, (0.7, -1.1), "tempering"),
    "nonlinear": ProblemSpec(predict_nonlinear, GAUSSIAN, 0.05, (0.7, -1.1), "auto"),
    "laplace": ProblemSpec(predict_nonlinear, LAPLACE, 0.05, (0.7, -1.1), "auto"),
    "sub-gaussian": ProblemSpec(predict_nonlinear, CAUCHY, 0.05, (0.7, -1.1), "auto"),
    "two modes": ProblemSpec(predict_bimodal, GAUSSIAN, 0.05, (1.5, 0.4), "auto"),
    "funnel": ProblemSpec(predict_funnel, GAUSSIAN, 0.002, (0.0, -0.2), "auto"),
    "no gradient": ProblemSpec(predict_quantized, GAUSSIAN, 0.1, (0.7, -1.1), "auto"),
}


def build_problem(name):
    forward, (noise, _), scale, _, method = PROBLEMS[name]
    prior = pax.priors.Gaussian(np.zeros(DIM), 1.0)
    return pax.Problem(prior, lambda x: forward(ROTATION[:2] @ x, jnp), noise(scale)), method


def compute_data_and_reference(name, point_count=2001):
    """Return y and, by quadrature, the plane's mean and std, x's std and the log evidence."""
    forward, (_, log_density), scale, true_point, _ = PROBLEMS[name]
    signal = forward(np.array(true_point), np)
    y = signal + scale * np.random.default_rng(1).normal(size=signal.shape)
    grid = np.linspace(-1, 1, point_count)
    # The second axis is finest near the true point, where the funnel is narrowest.
    first = 5 * grid
    second = true_point[1] + 6 * np.sinh(9 * grid) / np.sinh(9) * (name == "funnel")
    second = second if name == "funnel" else first
    u = np.stack(np.meshgrid(first, second, indexing="ij"), axis=-1).reshape(-1, 2)
    areas = np.outer(np.gradient(first), np.gradient(second)).ravel()
    log_weights = log_density((y - forward(u, np)) / scale) - y.size * np.log(scale)
    log_weights += GAUSSIAN.log_density(u) + np.log(areas)
    weights, plane = special.softmax(log_weights), ROTATION[:2]
    cov = np.cov(u.T, aweights=weights, ddof=0)
    std = np.sqrt(1 + np.diag(plane.T @ (cov - np.eye(2)) @ plane))
    return y, (weights @ u, np.sqrt(np.diag(cov)), std, special.logsumexp(log_weights))


def compute_outputs(x):
    return {"plane": ROTATION[:2] @ x, "x": x}


def compute_z_scores(name, problem, method, key_count):
    """Rows of z-scores for the plane, for x and for the evidence; and std / reference std."""
    y, (mean, plane_std, _, log_evidence) = compute_data_and_reference(name)
    scores, std_ratios = [], []
    for seed in range(key_count):
        post = pax.solve(
            problem, y, key=jax.random.key(seed), f=compute_outputs, method=method, progress=False
        )
        errors = [
            (post.mean["plane"] - mean) / post.mcse["plane"],
            (post.mean["x"] - mean @ ROTATION[:2]) / post.mcse["x"],
            [(post.log_evidence - log_evidence) / post.log_evidence_se],
        ]
        scores.append(np.concatenate(errors))
        std_ratios.append(post.std["plane"] / plane_std)
    return np.split(np.array(scores), [2, -1], axis=1), np.mean(std_ratios, axis=0), post


def compute_rank_p_value(problem, method, trial_count):
    """The least p-value, with Bonferroni's correction, that the plane's ranks are uniform.

    It is zero if fewer than `MIN_SUCCESS_RATE` of the data sets succeed.
    """
    ranks, rng = [], np.random.default_rng(0)
    for key in jax.random.split(jax.random.key(1), trial_count):
        data_key, key = jax.random.split(key)
        x, y = problem.simulate(data_key)
        options = {"f": compute_outputs, "method": method, "progress": False, "throw": False}
        post = pax.solve(problem, y, key=key, **options)
        if not post.reliable:
            print(f"  a data set failed: {post.explain_failure()}")
            continue
        values, log_weights = post.draws.values["plane"], post.draws.log_weights
        truth = compute_outputs(np.asarray(x))["plane"]
        ranks.extend(compute_ranks(values[None], log_weights[None], truth[None], rng))
    if len(ranks) < MIN_SUCCESS_RATE * trial_count:
        return 0
    return combine_p_values(compute_uniformity_p_values(ranks))


def compute_rms(scores):
    return np.sqrt(np.mean(scores**2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=200)
    parser.add_argument("--match", default="")
    options, failed = parser.parse_args(), False
    print("rms z-score of the plane's means, all means and the evidence; std / reference; ranks")
    for name in filter(lambda name: options.match in name, PROBLEMS):
        problem, method = build_problem(name)
        scores, std_ratios, post = compute_z_scores(name, problem, method, options.keys)
        rms_scores = np.array(list(map(compute_rms, scores)))
        p_value = compute_rank_p_value(problem, method, options.keys)
        passed = np.all(abs(rms_scores - 1) < MAX_RMS_DEVIATION) and p_value > MIN_P_VALUE
        failed |= not passed
        print(
            f"{'ok' if passed else 'FAILED':<7}{name:<14}{rms_scores.round(2)} "
            f"{std_ratios.round(3)} p = {p_value:.2f}  "
            f"({post.method}, {post.num_draws:,} evaluations)",
            flush=True,
        )
    for name in filter(lambda name: options.match in name, CASES):
        case = CASES[name]()
        posts = [case.solve(seed, throw=False) for seed in range(options.keys)]
        rms_scores = np.array(
            [
                compute_rms(np.array(part))
                for part in zip(*map(case.compute_scores, posts), strict=True)
            ]
        )
        passed = np.all(abs(rms_scores - 1) < MAX_RMS_DEVIATION)
        failed |= not passed
        methods = ", ".join(sorted({post.method for post in posts}))
        print(
            f"{'ok' if passed else 'FAILED':<7}{name:<16}{rms_scores.round(2)}  "
            f"({methods}, at most {max(post.num_draws for post in posts):,} evaluations)",
            flush=True,
        )
    return failed


if __name__ == "__main__":
    sys.exit(main())
