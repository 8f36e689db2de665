"""`Problem`: a Bayesian inverse problem y = forward(x) + noise, with x drawn from a prior."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.model.black_box import reraise_simulator_errors
from posterax.model.components import (
    FORWARD_RESULT,
    as_forward,
    as_noise_or_function,
    call_forward,
    call_forward_jit,
    call_joint_noise,
    call_noise,
    flatten_signal,
    get_layout,
    join_noise,
    shift_signal,
)
from posterax.noise.approximation_error import ApproximationError
from posterax.noise.base import Likelihood, Noise, select_offset, validate_data_and_signal
from posterax.noise.joint import JointNoise
from posterax.noise.log_likelihood import LogLikelihood, ZeroSignal
from posterax.noise.radial import is_gaussian
from posterax.noise.reweighted import ReweightedNoise
from posterax.priors.adapter import as_prior
from posterax.priors.base import Prior
from posterax.priors.reweighted import CANNOT_SAMPLE, Reweighted
from posterax.rng.counter import DrawIndex, derive_stream, map_draws_in_chunks
from posterax.tracing.cache import jit_model
from posterax.tracing.program import has_user_code, jit_retracing, trace_function
from posterax.tracing.user_code import as_real_arrays, call_scalar, trace_if_user_code
from posterax.utils import validation
from posterax.utils.data_layout import DataLayout, concatenate_parts
from posterax.utils.pytree import FrozenPyTree, PyTree, is_traced
from posterax.utils.xla import matmul

_TABULATE_CHUNK_SIZE = 1008  # draws per chunk in `tabulate`: bounds the memory of intermediates

type Data = ArrayLike | Mapping[str, ArrayLike] | None  # None only for a log-likelihood
type Forward = Callable[[PyTree], Any] | ArrayLike
type NoiseOrFunction = Noise | Callable[[PyTree], Any]


class Prediction(NamedTuple):
    """The unknown, the noise-free signal and the noise model for one draw. Joint data are flat."""

    x: PyTree
    signal: Array
    noise: Noise


class Problem(FrozenPyTree):
    """A Bayesian inverse problem: a prior, a forward model and a noise model.

        x ~ prior,    y = forward(x) + noise

    Every call retraces the user's functions, so it sees the current values of the variables that
    they read.

    For joint data, the signal, the noise and y are dicts with the same keys. The noises of the
    parts are independent given x.

    Args:
        prior: the distribution of the unknown x, from `posterax.priors` or NumPyro.
        forward: a JAX function from one x to a signal, or a matrix. For joint data, a function
            that returns a dict of signals, or a dict of functions and matrices.
        noise: a noise model from `posterax.noise`, a NumPyro distribution of y - forward(x), or a
            function of x that returns one. For joint data, a dict of these, or a function of x
            that returns a dict.

    Examples:
        >>> import posterax as pax
        >>> problem = Problem(pax.priors.Gaussian([0, 0], 1), [[1, 1]], pax.noise.Laplace(0.1))
        >>> x, y = problem.simulate(jax.random.key(0))
        >>> x.shape, y.shape
        ((2,), (1,))
    """

    layout: DataLayout | None = None  # set once `noise` applies to flattened joint data

    def __init__(
        self,
        prior: Prior,
        forward: Forward | Mapping[str, Forward],
        noise: NoiseOrFunction | Mapping[str, NoiseOrFunction],
    ) -> None:
        self.prior = prior if isinstance(prior, Reweighted) else as_prior("prior", prior)
        self.forward = as_forward("forward", forward)
        self.noise = as_noise_or_function("noise", noise)

    @staticmethod
    def from_log_likelihood(
        prior: Prior,
        log_likelihood: Callable[[PyTree, Any], Any],
        *,
        sample: Callable[[Array, PyTree], Any] | None = None,
    ) -> "Problem":
        """Build a problem from a likelihood that has no signal.

            x ~ prior,    log p(y | x) = log_likelihood(x, y)

        Args:
            prior: the distribution of the unknown x.
            log_likelihood: a JAX function of (x, y). y is the data that `solve` receives, as a
                float array or a dict of them, or None if the function needs none. It returns the
                scalar total, or one term for each entry of y: NaN then marks a missing value.
            sample: a JAX function of (key, x) that returns one y. Required only for simulation.

        Returns:
            A `Problem` for every method but `weigh`, which needs signals.

        Examples:
            >>> import posterax as pax
            >>> problem = Problem.from_log_likelihood(
            ...     pax.priors.LogNormal(0, 1), lambda rate, y: jnp.log(rate) - rate * y
            ... )
            >>> round(float(problem.log_density([0.0], [0.5, 1.5])), 4)
            -2.9189
        """
        noise = LogLikelihood(log_likelihood, sample)
        problem = Problem(prior, ZeroSignal(()), noise)._replace(noise=noise)
        if sample is None:
            return problem
        x = problem.prior.trace_user_code().get_abstract_draw()
        y = jax.eval_shape(lambda x: noise.sample_data(jax.random.key(0), x), x)
        template = jax.tree.map(lambda leaf: np.zeros(leaf.shape), y)
        return problem._adopt_data_shape(template, "the result of sample")

    @reraise_simulator_errors()
    def simulate(self, key: Array) -> tuple[PyTree, PyTree]:
        """Sample an unknown from the prior, and data given that unknown.

        Args:
            key: a JAX random key.

        Returns:
            The pair (x, y).
        """
        self._require_prior_draws()
        return jax.block_until_ready(_simulate(self, validation.as_key(key)))

    @reraise_simulator_errors()
    def tabulate(self, key: Array, n: int) -> tuple[PyTree, PyTree]:
        """Evaluate the forward model on prior draws, to build a table for `weigh`.

        Args:
            key: a JAX random key.
            n: the number of draws.

        Returns:
            The pair (signals, unknowns), each with a leading axis of length `n`.
        """
        self._require_prior_draws()
        if isinstance(self.noise, LogLikelihood):
            raise TypeError("a log-likelihood has no signal to tabulate: use solve_batch")
        key, n = validation.as_key(key), validation.as_count("n", n)
        return jax.block_until_ready(_tabulate(self.trace_user_code(), key, n))

    def approximate_forward(
        self, coarse: Forward | Mapping[str, Forward], *, key: Array, num_draws: int = 1000
    ) -> "Problem":
        """Replace the forward model by a cheaper one, and add its error to the Gaussian noise.

            y = coarse(x) + e + noise,    e ~ N(m, C), independent of x

        m and C are the mean and covariance of forward(x) - coarse(x) over prior draws.

        Args:
            coarse: an approximation of `forward`, with the same argument and result shapes.
            key: a JAX random key.
            num_draws: the number of evaluations of each model. Too few for C raise an error.

        Returns:
            A `Problem` for the same data, which never evaluates this problem's `forward`.

        Examples:
            >>> import posterax as pax
            >>> fine = Problem(pax.priors.Normal(), lambda x: x + 3, pax.noise.Gaussian(1))
            >>> problem = fine.approximate_forward(lambda x: x, key=jax.random.key(0))
            >>> round(float(problem.log_density([0.0], 3.0)), 3)
            -1.838
        """
        layout = self.find_layout()
        fine = self._flatten_noise(layout)
        if not is_gaussian(fine.noise):
            raise TypeError("approximate_forward requires Gaussian noise that does not depend on x")
        num_draws = validation.as_count("num_draws", num_draws, minimum=2)
        coarse_fn = as_forward("coarse", coarse)
        fine_signals, xs = fine.tabulate(key, num_draws)
        if is_traced((fine_signals, coarse_fn)):
            raise TypeError("approximate_forward cannot run under jit, vmap or grad")
        coarse_signals = _map_forward(coarse_fn, xs)
        coarse_shape, fine_shape = (
            jax.tree.map(lambda leaf: leaf.shape[1:], signals)
            for signals in (coarse_signals, fine_signals)
        )
        validation.check_same_shape(
            "the result of coarse", coarse_shape, fine_shape, FORWARD_RESULT
        )
        pairs = zip(*map(jax.tree.leaves, (fine_signals, coarse_signals)), strict=True)
        errors = [np.asarray(exact, float) - np.asarray(other, float) for exact, other in pairs]
        flat_errors = concatenate_parts(errors, 1)
        validation.as_finite("forward - coarse at the prior draws", flat_errors)
        fine.noise.whitening.check_shape((layout.size,) if layout else fine_shape)
        mean = flat_errors.mean(axis=0)
        return fine._replace(
            forward=Partial(shift_signal, coarse_fn, jnp.asarray(mean, float)),
            noise=ApproximationError(fine.noise, flat_errors - mean),
        )

    def log_density(self, z: ArrayLike, y: Data) -> Array:
        """Compute the unnormalized log-posterior of the white noise, for an external sampler.

            log N(z; 0, I) + log p(y | prior(z))

        Args:
            z: the white noise, of shape `(prior.dim,)`.
            y: the data.

        Returns:
            A scalar. The integral of its exponential over z is the evidence.

        Examples:
            >>> import posterax as pax
            >>> problem = Problem(pax.priors.Normal(0, 2), lambda x: x, pax.noise.Gaussian(1))
            >>> round(float(problem.log_density([0.5], 1.0)), 4)
            -1.9629
        """
        problem, flat_y = self.trace_with_data(y)
        return _log_density(problem, self.prior.validate_white_noise(z), flat_y)

    def validate_data(self, y: Data) -> Array:
        """Return `y` as an array. Only missing values that the noise can marginalize may be NaN.

        The parts of joint data are flattened and concatenated, after any common leading axes.
        """
        problem = self._adopt_data_shape(y)
        return problem._flatten_data(y, problem.find_layout())

    def unravel_data(self, flat: Array) -> PyTree:
        """Split the last axis of a flat signal or y into a dict, if the data are joint."""
        layout = self.find_layout()
        return flat if layout is None else layout.unravel(flat)

    def find_layout(self) -> DataLayout | None:
        """Return the keys and shapes of joint data, or None for a single array."""
        if self.layout is not None or isinstance(self.noise, Noise):
            return self.layout
        x = self.prior.trace_user_code().get_abstract_draw()
        forward = trace_if_user_code(call_forward, self.forward, x)
        return get_layout(call_forward_jit.eval_shape(forward, x))

    def flatten_with_data(self, y: Data) -> tuple["Problem", Array]:
        """Return the problem with one noise for the flat data, and the validated flat `y`."""
        problem = self._adopt_data_shape(y)
        layout = problem.find_layout()
        return problem._flatten_noise(layout), problem._flatten_data(y, layout)

    def trace_with_data(self, y: Data) -> tuple["Problem", Array]:
        """Return `trace_user_code()` and `validate_data(y)`, from one trace of `forward`."""
        problem = self._adopt_data_shape(y)
        traced = problem.trace_user_code()
        return traced, problem._flatten_data(y, traced.layout)

    def predict(self, z: Array) -> Prediction:
        """Map the white noise `z` through the prior and the forward model."""
        return self.predict_from_unknown(as_real_arrays("the prior", self.prior(z)))

    def predict_from_unknown(self, x: PyTree) -> Prediction:
        """Compute the signal and the noise model for the unknown `x`."""
        signal = call_forward(self.forward, x)
        noise = join_noise(self._evaluate_noise(x), None if self.layout else get_layout(signal))
        return Prediction(x, flatten_signal(signal), noise)

    def compute_signal(self, x: PyTree) -> Array:
        return flatten_signal(call_forward(self.forward, x))

    def get_noise(self, x: PyTree) -> Noise:
        noise = self._evaluate_noise(x)
        return noise if isinstance(noise, Noise) else join_noise(noise, self.find_layout())

    def trace_user_code(self) -> "Problem":
        """Return the problem for inference, with the user's functions replaced by fresh traces.

        Its noise applies to the flat data, and includes the factor of a `Reweighted` prior.
        """
        if isinstance(self.prior, Reweighted):
            base = self._replace(prior=self.prior.base).trace_user_code()
            x = base.prior.get_abstract_draw()
            log_factor = trace_if_user_code(_call_log_factor, self.prior.log_factor, x)
            return base._replace(noise=Partial(_reweight_noise, base, log_factor))
        if not has_user_code(self):
            return self._flatten_noise(self.find_layout())
        prior = self.prior.trace_user_code()
        x = prior.get_abstract_draw()
        forward = trace_if_user_code(call_forward, self.forward, x)
        problem = self._replace(prior=prior, forward=forward)
        problem = problem._flatten_noise(problem.find_layout())
        if not has_user_code(problem.noise):
            return problem
        layout, noise = problem.layout, problem.noise
        signal = call_forward_jit.eval_shape(forward, x)
        if layout is None and isinstance(signal, dict):
            join_noise(noise, get_layout(signal))  # raises, as the noise is not a dict
        shape = (layout.size,) if layout else signal.shape
        if isinstance(noise, Noise):
            return problem._replace(noise=noise.trace_user_code(shape))

        def trace_noise(function: Callable[[PyTree], Any], x: PyTree) -> Noise:
            return join_noise(call_noise(function, x), None).trace_user_code(shape)

        return problem._replace(noise=trace_function(trace_noise, noise, x))

    @property
    def has_fixed_noise(self) -> bool:
        return isinstance(self.noise, Noise | dict)

    def centre_likelihood(self, y: Array, noise: Noise, centre: Array) -> Likelihood:
        """Return the likelihood of `y`, centred on one draw's `noise` and signal `centre`.

        The centre only limits rounding, so it has no derivative and may be `y` or not finite.
        """
        likelihood = noise.centre_likelihood(y, jax.lax.stop_gradient(jnp.nan_to_num(centre)))
        if self.has_fixed_noise:
            return likelihood
        offset = jax.lax.stop_gradient(likelihood.offset)  # an arbitrary constant here
        return likelihood._replace(offset=select_offset(offset))

    def compute_likelihood_input(self, y: Array, prediction: Prediction) -> Array:
        """Compute the per-draw input of the log-weight, as a vector.

        It is the flattened signal if the noise is fixed, and otherwise the log-likelihood.
        """
        if self.has_fixed_noise:
            return prediction.signal.ravel()
        return prediction.noise.log_density(y, prediction.signal)[None]

    def compute_log_weights(self, likelihood: Likelihood, evaluated: Array, axis: int) -> Array:
        """Compute log-likelihoods minus `likelihood.offset`, for a batch of draws along `axis`."""
        if self.has_fixed_noise:
            return likelihood.evaluate_batch(evaluated, axis)
        return evaluated.ravel() - likelihood.offset

    def _require_prior_draws(self) -> None:
        if self.prior.is_reweighted:
            raise TypeError(CANNOT_SAMPLE)

    def _evaluate_noise(self, x: PyTree) -> Noise | dict[str, Noise]:
        return self.noise if self.has_fixed_noise else call_noise(self.noise, x)

    def _flatten_noise(self, layout: DataLayout | None) -> "Problem":
        """Return the problem with one noise for the flat data, given `find_layout()`."""
        if self.layout is not None or (layout is None and not isinstance(self.noise, dict)):
            return self
        if self.has_fixed_noise:
            return self._replace(noise=join_noise(self.noise, layout), layout=layout)
        return self._replace(noise=Partial(call_joint_noise, self.noise, layout), layout=layout)

    def _adopt_data_shape(self, y: Any, name: str = "y") -> "Problem":
        """Give a log-likelihood the structure and shape of `y`, unless it already has them."""
        if not isinstance(self.noise, LogLikelihood) or self.noise.has_data is not None:
            return self
        layout, shape = None, (1,)
        if isinstance(y, Mapping):
            parts = {key: validation.as_real(f"{name}[{key!r}]", y[key]) for key in y}
            layout = DataLayout(name, parts)
            shape = (layout.size,)
        elif y is not None:
            shape = validation.as_real(name, y).shape
        noise = self.noise._replace(layout=layout, has_data=y is not None)
        return self._replace(forward=ZeroSignal(shape), noise=noise, layout=layout)

    def _flatten_data(self, y: Any, layout: DataLayout | None) -> Array:
        """Validate `y` against the noise, and flatten it by `layout`."""
        if isinstance(self.noise, LogLikelihood) and not self.noise.has_data:
            return jnp.zeros(1)
        if layout is not None:
            flat = validation.as_observations("y", layout.flatten("y", y))
            if flat.ndim > 1:
                return flat
            if isinstance(self.noise, dict) and not is_traced(flat):
                JointNoise(layout.get_parts("noise", self.noise), layout).check_data(flat)
        elif isinstance(y, Mapping):
            raise TypeError(
                f"y is a dict with the keys {list(y)}, so {FORWARD_RESULT} and noise must be "
                "dicts with the same keys"
            )
        else:
            flat = validation.as_observations("y", y)
        if isinstance(self.noise, Noise):
            self.noise.check_data(flat)
        elif isinstance(self.noise, LogLikelihood):
            self._check_log_likelihood_data(flat)
        return flat

    def _check_log_likelihood_data(self, y: Array) -> None:
        if isinstance(self.forward, ZeroSignal):
            validation.check_same_shape("y", y.shape, self.forward.shape, "the result of sample")
        if not is_traced(y) and np.isnan(np.asarray(y)).any():
            x = self.prior.trace_user_code().get_abstract_draw()
            jax.eval_shape(lambda x: self.get_noise(x).check_data(y), x)


@jit_retracing
def _map_forward(forward: Callable[[PyTree], Any], xs: PyTree) -> PyTree:
    return jax.lax.map(partial(call_forward, forward), xs, batch_size=_TABULATE_CHUNK_SIZE)


def _call_log_factor(log_factor: Callable[[PyTree], Array], x: PyTree) -> Array:
    return call_scalar("log_factor", log_factor, x)


def _reweight_noise(base: Problem, log_factor: Callable[[PyTree], Array], x: PyTree) -> Noise:
    return ReweightedNoise(base.get_noise(x), _call_log_factor(log_factor, x))


@partial(jit_model, static_argnums=2)
def _tabulate(problem: Problem, key: Array, n: int) -> tuple[PyTree, PyTree]:
    def compute_row(z: Array) -> tuple[PyTree, PyTree]:
        x, signal, _ = problem.predict(z)
        return problem.unravel_data(signal), x

    index = DrawIndex.from_int(0).make_range(n)
    return map_draws_in_chunks(
        compute_row, derive_stream(key), index, problem.prior.dim, _TABULATE_CHUNK_SIZE
    )


@jit_model
def _log_density(problem: Problem, z: Array, y: Array) -> Array:
    _, signal, noise = problem.predict(z)
    y, signal = validate_data_and_signal(y, signal, FORWARD_RESULT)
    return noise.log_density(y, signal) - (matmul(z, z) + z.size * math.log(2 * math.pi)) / 2


@jit_retracing
def _simulate(problem: Problem, key: Array) -> tuple[PyTree, PyTree]:
    prior_key, noise_key = jax.random.split(key)
    x, signal, noise = problem.predict(jax.random.normal(prior_key, (problem.prior.dim,)))
    return x, problem.unravel_data(noise.sample(noise_key, signal))
