"""Posterior predictive draws and pointwise log-likelihoods."""

import jax
import jax.numpy as jnp
from jax import Array

from posterax.model.black_box import reraise_simulator_errors
from posterax.model.problem import Problem
from posterax.noise.base import validate_data_and_signal
from posterax.noise.pointwise import compute_pointwise_log_density
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior, get_kept_draws
from posterax.tracing.program import jit_retracing
from posterax.utils import validation
from posterax.utils.pytree import PyTree


@reraise_simulator_errors()
def sample_predictive(
    problem: Problem, posterior: Posterior | Ensemble, *, key: Array, num_draws: int = 1000
) -> PyTree:
    """Simulate new data sets from the posterior predictive distribution.

        x ~ posterior,    y_new = forward(x) + noise

    Args:
        problem: the problem whose forward model and noise generate the data. To predict other
            measurements, pass a problem with the same prior and their forward model and noise.
        posterior: one result with kept draws of x itself, not of an `f`, or an ensemble of x. A
            failed result raises, or under `jit` gives NaN.
        key: a JAX random key.
        num_draws: the number of data sets.

    Returns:
        Equally weighted data sets with the structure of y, stacked on a leading axis.

    Examples:
        >>> import posterax as pax
        >>> problem = Problem(pax.priors.Normal(), lambda x: 2 * x, pax.noise.Gaussian(0.01))
        >>> ys = sample_predictive(problem, Ensemble([1.0, 3.0]), key=jax.random.key(0))
        >>> ys.shape, round(float(ys.mean()), 1)
        ((1000,), 4.0)
    """
    draws = get_unknown_draws(problem, posterior)
    resample_key, noise_key = jax.random.split(validation.as_key(key))
    xs = draws.sample(resample_key, validation.as_count("num_draws", num_draws))
    is_valid = jnp.isfinite(draws.log_weights.max())
    ys = jnp.where(is_valid, simulate_data(problem, xs, noise_key), jnp.nan)
    return problem.unravel_data(ys)


def get_unknown_draws(problem: Problem, posterior: Posterior | Ensemble) -> Ensemble:
    """Return the kept draws. Raise unless they are of one posterior of the x of `problem`."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a posterax.Problem, got {type(problem).__name__}")
    draws = get_kept_draws(posterior)
    if draws.log_weights.ndim > 1:
        raise ValueError("expected one posterior: select a row of a batch with .row(i)")
    if isinstance(posterior, Posterior) and posterior.is_transformed:
        raise ValueError("the draws are of f(x), but the forward model needs x: solve without f")
    actual_shapes = jax.tree.map(lambda leaf: leaf.shape[1:], draws.values)
    x_spec = problem.prior.trace_user_code().get_abstract_draw()
    if actual_shapes != (expected_shapes := jax.tree.map(lambda leaf: leaf.shape, x_spec)):
        raise ValueError(
            f"the draws have shape {actual_shapes}, but the problem's x has shape "
            f"{expected_shapes}: solve without f"
        )
    return draws


@jit_retracing
def simulate_data(problem: Problem, xs: PyTree, key: Array) -> Array:
    """Sample one data set for each draw in `xs`, in the form that `validate_data` returns."""

    def sample_data(x: PyTree, key: Array) -> Array:
        _, signal, noise = problem.predict_from_unknown(x)
        return noise.sample(key, signal)

    return jax.vmap(sample_data)(xs, jax.random.split(key, len(jax.tree.leaves(xs)[0])))


@jit_retracing
def compute_pointwise_log_likelihood(problem: Problem, xs: PyTree, y: Array) -> Array:
    """Compute log p(y_i | y_-i, x) for each draw in `xs`, with the shape (draws, *y.shape)."""

    def compute_terms(x: PyTree) -> Array:
        _, signal, noise = problem.predict_from_unknown(x)
        arrays = validate_data_and_signal(y, signal, "the result of forward")
        return compute_pointwise_log_density(noise, *arrays).reshape(y.shape)

    return jax.vmap(compute_terms)(xs)
