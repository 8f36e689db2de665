"""Coupling of two posteriors by common random numbers.

The draws of one posterior are reweighted to the other, so that most of the Monte Carlo error
cancels in their difference.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.tree_util import Partial

from posterax.inference.inputs import InferenceInputs
from posterax.inference.solve import solve
from posterax.model.problem import Data, Problem
from posterax.priors.base import Pushforward
from posterax.results.posterior import Posterior
from posterax.rng.counter import CounterRNG, derive_stream
from posterax.tracing.cache import jit_model
from posterax.utils.pytree import PyTree, is_traced, ravel_tree

_MAX_KEPT_ELEMENTS = 2**25  # bounds the memory of the kept white noise
_MIN_KEEP, _MAX_KEEP = 500, 16384  # the range of the default number of kept draws
_MAX_BATCH_SIZE = 128  # draws evaluated at once
_MIN_ESS_FRACTION = 0.25  # of the effective sample size that must remain after reweighting
_MAX_Z_SCORE = 4.5  # standard errors between two estimates that are consistent


class Estimate(NamedTuple):
    """A Monte Carlo estimate, and its standard error."""

    value: Any
    error: Any


class PosteriorSample(NamedTuple):
    """A posterior, with its kept draws on the host in float64."""

    inputs: InferenceInputs
    posterior: Posterior
    z: Array
    values: np.ndarray  # flattened outputs
    log_likelihood: np.ndarray
    weights: np.ndarray

    @staticmethod
    def from_problem(
        problem: Problem,
        y: Data,
        f: Callable[[PyTree], PyTree] | None,
        key: Array,
        options: dict[str, Any],
    ) -> "PosteriorSample":
        """Call `solve` with `options`, and keep the white noise of each draw."""
        inputs = InferenceInputs.from_arguments(problem, y, f, key)
        if is_traced(inputs):
            raise TypeError(
                "a study needs concrete values on the host: call it outside jit and vmap"
            )
        if problem.prior.is_reweighted:
            raise TypeError("a study couples prior draws, which a Reweighted prior does not have")
        dim = problem.prior.dim
        options = {"keep": max(_MIN_KEEP, min(_MAX_KEEP, _MAX_KEPT_ELEMENTS // dim))} | options
        if not options["keep"] or not options.pop("throw", True):
            raise ValueError(
                "a study needs kept draws and raises on failure: use keep > 0, throw=True"
            )
        flat = inputs.problem
        noise = flat.noise if flat.has_fixed_noise else Partial(_apply_to_unknown, flat.noise)
        forward = Partial(_apply_to_unknown, Partial(Problem.compute_signal, flat))
        prior = Pushforward(Partial(_pair_with_white_noise, problem.prior), dim)
        augmented_problem = Problem(prior, forward, noise)
        posterior = solve(
            augmented_problem, inputs.y, key=key, f=Partial(_compute_outputs, inputs), **options
        )
        assert posterior.draws is not None
        z, log_weights = posterior.draws.values["z"], np.asarray(posterior.draws.log_weights, float)
        nonzero = np.flatnonzero(log_weights > -np.inf)
        values, log_likelihood = (part[nonzero] for part in evaluate_draws(inputs, z))
        weights = scipy.special.softmax(log_weights[nonzero])
        return PosteriorSample(
            inputs, posterior.part("value"), z[nonzero], values, log_likelihood, weights
        )

    @property
    def error_inflation(self) -> float:
        """The ratio of standard errors to those of independent draws."""
        return max(1.0, 1 / (self.weights @ self.weights) / float(self.posterior.ess)) ** 0.5

    def compute_standard_error(self, influence: np.ndarray) -> np.ndarray:
        """Return the standard error of an estimate from its `influence` terms, one per draw."""
        return self.error_inflation * np.sqrt(np.sum(influence**2, axis=0))

    def flatten_field(self, name: str) -> np.ndarray:
        """Return the field `name` of the posterior as a float64 vector."""
        return np.asarray(ravel_tree(getattr(self.posterior, name)), float)

    def evaluate_under(self, other: InferenceInputs) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate the draws under `other`. Additional coordinates of z come from the prior."""
        z = _resize_white_noise(
            self.z, other.problem.prior.dim, jax.random.fold_in(self.inputs.key, 1)
        )
        return evaluate_draws(other, z)


class ReweightedSample(NamedTuple):
    """The importance weights that turn the draws of one posterior into draws of another."""

    weights: np.ndarray
    log_ratio: Estimate  # of the evidences

    @staticmethod
    def from_log_ratios(
        first: PosteriorSample, second: PosteriorSample, log_ratios: np.ndarray
    ) -> "ReweightedSample | None":
        """Reweight the draws of `first` by `log_ratios`.

        Return None if the effective sample size drops too far, or if the implied evidence ratio is
        inconsistent with that of the separate runs.
        """
        log_weights = np.log(first.weights) + np.nan_to_num(
            log_ratios, True, -np.inf, -np.inf, -np.inf
        )
        if log_weights.max() == -np.inf:
            return None
        weights = scipy.special.softmax(log_weights)
        ratio = Estimate(
            scipy.special.logsumexp(log_weights),
            first.compute_standard_error(weights - first.weights),
        )
        has_overlap = first.weights @ first.weights > _MIN_ESS_FRACTION * (weights @ weights)
        is_valid = has_overlap and are_consistent(ratio, estimate_log_evidence_ratio(first, second))
        return ReweightedSample(weights, ratio) if is_valid else None


def estimate_log_evidence_ratio(first: PosteriorSample, second: PosteriorSample) -> Estimate:
    """Return `log(evidence of second / evidence of first)`, from the two separate runs."""
    a, b = first.posterior, second.posterior
    error = np.hypot(float(a.log_evidence_se), float(b.log_evidence_se))
    return Estimate(float(b.log_evidence) - float(a.log_evidence), error)


def are_consistent(a: Estimate, b: Estimate) -> bool:
    """Return whether two estimates are equal within their standard errors."""
    return bool(np.all(abs(a.value - b.value) <= _MAX_Z_SCORE * np.hypot(a.error, b.error)))


def evaluate_draws(inputs: InferenceInputs, z: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the flattened outputs and the log-likelihood of each row of `z`, in float64."""
    values, relative, offset = _evaluate_centred(inputs, z)
    return np.asarray(values, float), np.asarray(relative, float) + float(offset)


@jit_model
def _evaluate_centred(inputs: InferenceInputs, z: Array) -> tuple[Array, Array, Array]:
    problem, (_, centre, noise) = inputs.problem, inputs.problem.predict(z[0])
    likelihood = problem.centre_likelihood(inputs.y, noise, centre)

    def evaluate_draw(z: Array) -> tuple[Array, Array]:
        evaluated, values = inputs.evaluate_draw(z)
        return values, problem.compute_log_weights(likelihood, evaluated[None], 0)[0]

    values, log_weights = jax.lax.map(evaluate_draw, z, batch_size=min(len(z), _MAX_BATCH_SIZE))
    return values, log_weights, likelihood.offset


@partial(jax.jit, static_argnums=1)
def _resize_white_noise(z: Array, dim: int, key: Array) -> Array:
    """Truncate the rows of `z` to `dim` coordinates, or pad them with standard normals."""
    if dim <= z.shape[1]:
        return z[:, :dim]
    padding = CounterRNG(derive_stream(key), jnp.uint32(0)).draw_normals(len(z), dim - z.shape[1])
    return jnp.concatenate([z, padding], axis=1)


def _pair_with_white_noise(prior: Callable[[Array], PyTree], z: Array) -> tuple[Array, PyTree]:
    return z, prior(z)


def _apply_to_unknown(function: Callable[[PyTree], PyTree], pair: tuple[Array, PyTree]) -> PyTree:
    return function(pair[1])


def _compute_outputs(inputs: InferenceInputs, pair: tuple[Array, PyTree]) -> dict[str, PyTree]:
    return {"z": pair[0], "value": inputs.compute_output(pair[1])}
