"""The calls that `benchmarks.calls` times, at odd sizes that no kernel was tuned for."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, stats

import posterax as pax
from posterax import filtering, measures

KEY = jax.random.key(0)


class Call(NamedTuple):
    function: Callable
    argument: Any  # a pytree
    reference: Callable | None = None
    is_traceable: bool = True


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def build_sensors(is_large, scale):
    sizes = (75, 51) if is_large else (5, 7)
    return pax.examples.saturating_sensors(KEY, pax.noise.Gaussian(scale), *sizes)


def compute_log_likelihood(problem, y, z):
    residual = (y - problem.forward(problem.prior.scale * z)) / problem.noise.whitening.scale
    return -residual @ residual / 2


def build_prior_draw_call(is_large):
    prior = pax.priors.Matern((301, 211) if is_large else 45, 0.1)
    return Call(prior, jnp.asarray(sample_normal(prior.dim)))


def build_prior_sample_call(is_large):
    n, prior = 300_007 if is_large else 301, pax.priors.Brownian(np.arange(1, 46))
    reference = jax.jit(lambda key: jax.random.normal(key, (n, 45)).cumsum(axis=1))
    return Call(partial(prior.sample, n=n), KEY, reference)


def build_noise_call(method, is_large):
    noise, y = pax.noise.Laplace(0.3), jnp.asarray(sample_normal(3_000_017 if is_large else 45))
    if method == "sample":
        reference = jax.jit(lambda key: y + 0.3 * jax.random.laplace(key, y.shape))
        return Call(partial(noise.sample, signal=y), KEY, reference)
    reference = jax.jit(lambda signal: abs(y - signal).sum() / 0.3)
    return Call(partial(getattr(noise, method), y), y / 2, reference)


def build_heavy_tailed_sample_call(is_large):
    signal = jnp.zeros(1_000_003 if is_large else 45)
    reference = partial(np.random.default_rng(0).standard_t, 3, signal.size)
    return Call(
        partial(pax.noise.IndependentT(3, 1).sample, signal=signal), KEY, lambda _: reference()
    )


def build_numpyro_prior_call(is_large):
    from numpyro.distributions import Beta

    n, distribution = 1_000_003 if is_large else 301, Beta(2.0, 5.0)
    reference = jax.jit(lambda key: distribution.sample(key, (n,)))
    return Call(partial(pax.priors.from_numpyro(distribution).sample, n=n), KEY, reference)


def build_simulate_call(is_large):
    return Call(build_sensors(is_large, 1).problem.simulate, KEY)


def build_tabulate_call(is_large):
    problem, n = build_sensors(is_large, 1).problem, 300_007 if is_large else 301

    def reference(key):
        x = problem.prior.scale * jax.random.normal(key, (n, problem.prior.dim))
        return jax.vmap(problem.forward)(x), x

    return Call(partial(problem.tabulate, n=n), KEY, jax.jit(reference))


def build_log_density_call(is_large):
    problem, y = build_sensors(is_large, 1)
    reference = jax.jit(lambda z: compute_log_likelihood(problem, y, z) - z @ z / 2)
    return Call(
        partial(problem.log_density, y=y), jnp.asarray(sample_normal(problem.prior.dim)), reference
    )


def build_importance_call(is_large):
    (problem, y), n = build_sensors(is_large, 2), 700_001 if is_large else 3_001

    def reference(key):
        z = jax.random.normal(key, (n, problem.prior.dim))
        return jax.nn.softmax(jax.vmap(partial(compute_log_likelihood, problem, y))(z)) @ z

    return Call(
        lambda key: pax.importance(problem, y, key=key, num_draws=n), KEY, jax.jit(reference)
    )


def build_merge_call(is_large):
    problem, y = build_sensors(is_large, 2)
    a, b = (pax.importance(problem, y, key=key, num_draws=9001) for key in jax.random.split(KEY))
    return Call(a.merge, b)


def build_weigh_call(is_large):
    rows, count = (150_001, 701) if is_large else (3_001, 5)
    signals, values = (
        jnp.asarray(sample_normal(rows, 11)),
        jnp.asarray(sample_normal(rows, 3, seed=1)),
    )

    @jax.jit
    def reference(ys):
        weights = jax.nn.softmax((ys @ signals.T - (signals**2).sum(axis=1) / 2) / 4)
        return weights @ values, weights @ values**2

    call = partial(pax.weigh, signals, values, pax.noise.Gaussian(2))
    return Call(call, jnp.asarray(sample_normal(count, 11, seed=2)), reference)


def build_solve_call(is_large):
    problem, y = build_sensors(is_large, 0.05)
    return Call(partial(pax.solve, problem, key=KEY, progress=False), y)


def build_exact_solve_call(is_large):
    matrix = sample_normal(*((701, 1103) if is_large else (7, 5)))
    problem = pax.Problem(pax.priors.Normal(size=matrix.shape[1]), matrix, pax.noise.Gaussian(1))

    def reference(y):
        """The mean, the variances and as many draws."""
        gain = np.linalg.solve(matrix @ matrix.T + np.eye(len(y), dtype=np.float32), matrix)
        z, noise = sample_normal(2000, matrix.shape[1]), sample_normal(2000, len(y))
        return y @ gain, (gain * matrix).sum(axis=0), z - (z @ matrix.T + noise) @ gain

    return Call(
        partial(pax.solve, problem, key=KEY), jnp.asarray(sample_normal(len(matrix))), reference
    )


def build_map_estimate_call(is_large):
    problem, y = build_sensors(is_large, 0.1)
    loss = jax.jit(jax.value_and_grad(lambda z: z @ z / 2 - compute_log_likelihood(problem, y, z)))
    start = np.zeros(problem.prior.dim)
    return Call(
        partial(pax.map_estimate, problem),
        y,
        lambda _: optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x,
    )


def build_laplace_approximation_call(is_large):
    problem, y = build_sensors(is_large, 0.1)
    mode = pax.map_estimate(problem, y)
    return Call(lambda key: pax.laplace_approximation(problem, y, key=key, mode=mode), KEY)


def build_fit_call(is_large):
    matrix = sample_normal(*((151, 211) if is_large else (7, 5)))

    def build_problem(log_sd):
        prior = pax.priors.Normal(0, jnp.exp(log_sd), size=matrix.shape[1])
        return pax.Problem(prior, matrix, pax.noise.Gaussian(1))

    y = build_problem(0.5).simulate(KEY)[1]
    return Call(partial(pax.fit, build_problem, 0.0, key=KEY), y, is_traceable=False)


def build_ensemble(is_large, seed=0):
    draws, outputs = (20_011, 301) if is_large else (2_003, 5)
    return pax.Ensemble(sample_normal(draws, outputs, seed=seed), sample_normal(draws, seed=9))


def compute_numpy_weights(draws):
    weights = np.exp(np.asarray(draws.log_weights))
    return weights / weights.sum()


def compute_numpy_mean(draws, f=np.asarray):
    return compute_numpy_weights(draws) @ f(np.asarray(draws.values))


def compute_numpy_quantiles(draws):
    values, weights = np.asarray(draws.values), compute_numpy_weights(draws)
    return np.quantile(values, [0.05, 0.95], axis=0, weights=weights, method="inverted_cdf")


def resample_with_numpy(draws):
    return np.random.default_rng(0).choice(
        np.asarray(draws.values), 5001, p=compute_numpy_weights(draws)
    )


def create_query_builder(function, reference):
    return lambda is_large: Call(function, build_ensemble(is_large), reference)


def compute_scipy_distances(compute_distance, first, second):
    pairs = zip(*(np.asarray(draws.values).T for draws in (first, second)), strict=True)
    return [
        compute_distance(*pair, compute_numpy_weights(first), compute_numpy_weights(second))
        for pair in pairs
    ]


def build_distance_call(function, is_large):
    first = build_ensemble(is_large, 1)
    reference = partial(compute_scipy_distances, stats.wasserstein_distance, first)
    return Call(partial(function, first), build_ensemble(is_large), reference)


def build_state_space(is_large):
    size = 9 if is_large else 1
    transition = filtering.Transition(0.9 * np.eye(size), pax.noise.Gaussian(0.5))
    model = pax.StateSpaceModel(
        pax.priors.Normal(size=size), transition, np.eye(size), pax.noise.Gaussian(2)
    )
    return model, jnp.asarray(sample_normal(1501 if is_large else 37, size))


def run_statsmodels(is_smoother, ys):
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    identity = np.eye(ys.shape[1])
    matrices = {
        "design": identity,
        "obs_cov": 4 * identity,
        "transition": 0.9 * identity,
        "state_cov": identity / 4,
    }
    smoother = KalmanSmoother(np.asarray(ys, float), len(identity), selection=identity, **matrices)
    smoother.initialize_known(0 * identity[0], identity)
    if not is_smoother:
        return smoother.filter().filtered_state
    white_noise = np.random.default_rng(0).standard_normal(
        (2000, *ys.shape), np.float32
    )  # for paths
    return smoother.smooth().smoothed_state, white_noise


def build_kalman_call(function, is_large):
    model, ys = build_state_space(is_large)
    reference = partial(run_statsmodels, function is filtering.kalman_smoother)
    return Call(partial(function, model), ys, reference)


def build_particle_call(function, is_large):
    model, ys = build_state_space(is_large)
    count = 30_011 if is_large else 3_001
    return Call(partial(function, model, key=KEY, num_particles=count), ys[:101])


def build_online_call(is_forecast, is_large):
    model, ys = build_state_space(is_large)
    state = filtering.init(model, key=KEY, num_particles=30_011 if is_large else 3_001)
    if is_forecast:
        return Call(partial(filtering.forecast, steps=7), state)
    return Call(partial(filtering.step, y=ys[0]), state)


def build_ensemble_kalman_filter_call(is_large):
    model, ys = build_state_space(is_large)
    return Call(partial(filtering.ensemble_kalman_filter, model, key=KEY, num_members=75), ys)


def build_simulate_series_call(is_large):
    model, ys = build_state_space(is_large)
    return Call(partial(model.simulate, steps=len(ys)), KEY)


def is_positive(x):
    return x[0] > 0


def build_estimate_call(is_large):
    measure = measures.conditional(pax.priors.Normal(size=75 if is_large else 3), is_positive)
    return Call(lambda key: measures.estimate(measure, key=key), KEY)


def compute_conditional_expectation(draws):
    return measures.conditional_expectation(draws, jnp.tanh, is_positive, values=[0, 1])


def compute_numpy_conditional_means(draws):
    values, weights = np.tanh(np.asarray(draws.values)), compute_numpy_weights(draws)
    return [np.average(values, 0, weights * (sign * values[:, 0] > 0)) for sign in (-1, 1)]


def build_discrete_call(is_large):
    points = np.random.default_rng(0).integers(0, 1001, 300_007 if is_large else 31)
    return Call(measures.Discrete, points, partial(np.unique, return_counts=True), False)


def get_last(path):
    return path[-1]


def build_convergence_call(is_large):
    def build_problem(steps):
        return pax.Problem(pax.priors.NestedBrownian(steps), jnp.mean, pax.noise.Laplace(0.3))

    levels = [96, 192, 384] if is_large else [3, 6, 12]
    return Call(
        partial(pax.convergence, build_problem, levels, key=KEY, f=get_last),
        1.0,
        is_traceable=False,
    )


def build_variation_call(is_large):
    problem, y = build_sensors(is_large, 2)

    def compute_variation(other_y):
        return pax.distances.variation((problem, y), (problem, other_y), key=KEY)

    return Call(compute_variation, y + 0.1, is_traceable=False)


def build_stability_call(is_large):
    problem, y = build_sensors(is_large, 2)
    call = partial(pax.distances.stability, problem, y, key=KEY)
    return Call(call, y[None] + 0.1, is_traceable=False)


def build_sequence_call(function, is_large):
    gains = 1 / jnp.arange(1, 1_000_003 if is_large else 46, dtype=float)
    return Call(partial(function, gains=gains, scales=gains, noise=0.01), gains**2)


def build_result_call(function, is_large):
    problem, y = build_sensors(is_large, 2)
    return Call(function, pax.importance(problem, y, key=KEY, num_draws=9001), is_traceable=False)


CALLS = {
    "prior(z)": build_prior_draw_call,
    "prior.sample": build_prior_sample_call,
    **{
        f"noise.{name}": partial(build_noise_call, name)
        for name in ("log_density", "log_ratio", "sample")
    },
    "noise.sample, Student-t": build_heavy_tailed_sample_call,
    "prior.sample, NumPyro": build_numpyro_prior_call,
    "problem.simulate": build_simulate_call,
    "problem.tabulate": build_tabulate_call,
    "problem.log_density": build_log_density_call,
    "importance": build_importance_call,
    "merge": build_merge_call,
    "weigh": build_weigh_call,
    "solve, exact": build_exact_solve_call,
    "solve, nonlinear": build_solve_call,
    "map_estimate": build_map_estimate_call,
    "laplace_approximation": build_laplace_approximation_call,
    "fit": build_fit_call,
    "mean": create_query_builder(lambda draws: draws.mean, compute_numpy_mean),
    "expectation": create_query_builder(
        lambda draws: draws.expectation(jnp.tanh), partial(compute_numpy_mean, f=np.tanh)
    ),
    "probability": create_query_builder(
        lambda draws: draws.probability(is_positive),
        partial(compute_numpy_mean, f=lambda x: x[:, 0] > 0),
    ),
    "quantile": create_query_builder(
        lambda draws: draws.quantile(jnp.array([0.05, 0.95])), compute_numpy_quantiles
    ),
    "interval, shortest": create_query_builder(
        lambda draws: draws.interval(0.9, True), compute_numpy_quantiles
    ),
    "sample": create_query_builder(lambda draws: draws.sample(KEY, 5001), resample_with_numpy),
    "wasserstein": partial(build_distance_call, pax.distances.wasserstein),
    "setwise": partial(build_distance_call, pax.distances.setwise),
    "kalman_filter": partial(build_kalman_call, filtering.kalman_filter),
    "kalman_smoother": partial(build_kalman_call, filtering.kalman_smoother),
    "particle_filter": partial(build_particle_call, pax.particle_filter),
    "particle_smoother": partial(build_particle_call, filtering.particle_smoother),
    "step": partial(build_online_call, False),
    "forecast": partial(build_online_call, True),
    "ensemble_kalman_filter": build_ensemble_kalman_filter_call,
    "model.simulate": build_simulate_series_call,
    "image": create_query_builder(
        lambda draws: measures.image(draws, jnp.tanh), lambda d: np.tanh(d.values)
    ),
    "conditional": create_query_builder(partial(measures.conditional, event=is_positive), None),
    "estimate": build_estimate_call,
    "conditional_expectation": lambda is_large: Call(
        compute_conditional_expectation,
        build_ensemble(is_large),
        compute_numpy_conditional_means,
        False,
    ),
    "Discrete": build_discrete_call,
    "convergence": build_convergence_call,
    "variation": build_variation_call,
    "stability": build_stability_call,
    "sequence.posterior": partial(build_sequence_call, pax.sequence.posterior),
    "sequence.risk": partial(build_sequence_call, pax.sequence.risk),
    "repr": partial(build_result_call, repr),
    "to_xarray": partial(build_result_call, pax.to_xarray),
    "to_arviz": partial(build_result_call, pax.to_arviz),
}
