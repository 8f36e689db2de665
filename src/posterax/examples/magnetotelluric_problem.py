"""One-dimensional magnetotelluric inversion: layer resistivities from surface impedance."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax import noise, priors
from posterax.examples.base import Example, build_example, validate_columns
from posterax.model.problem import Problem
from posterax.utils import validation

_PERMEABILITY = 4e-7 * math.pi  # of free space, in henries per metre
_MIN_LOG10_RESISTIVITY_ERROR = math.log10(1.05)  # an error floor of 5%
_MIN_PHASE_ERROR = 1.43  # in degrees: the equivalent floor for the phase
_HALF_SPACE_DEPTH_RATIO = 1.2  # the half-space's depth in the prior, over the last interface's
_SQUARING_COUNT = 4
_MAX_PATH_LENGTH = 16.0  # 2^_SQUARING_COUNT; longer paths attenuate by more than exp(-16)
_TAYLOR_DEGREE_FLOAT32, _TAYLOR_DEGREE_FLOAT64 = 9, 18  # for reduced path lengths up to 1

type _Complex = tuple[Array, Array]  # real and imaginary parts


def magnetotelluric(
    frequency: ArrayLike,
    resistivity: ArrayLike | None = None,
    phase: ArrayLike | None = None,
    resistivity_error: ArrayLike = 0.0,
    phase_error: ArrayLike = 0.0,
    *,
    law: Callable[[np.ndarray], noise.Noise] = noise.Gaussian,
    depths: ArrayLike | None = None,
    key: Array | None = None,
) -> Example:
    """Build the problem of inferring a layered Earth's resistivity from a sounding.

    The unknown is the log10 resistivity, in ohm metres, of each layer and of the half-space below.
    Its prior is Gaussian, centred on 100 ohm m, with a standard deviation of one decade and the
    correlation exp(-|ln depth_i - ln depth_j|).

    Args:
        frequency: the frequencies, in hertz.
        resistivity: the apparent resistivity in ohm metres, or None to simulate it with `key`.
            NaN marks a missing reading.
        phase: the phase in degrees, or None to simulate it. NaN marks a missing reading.
        resistivity_error: the error of `resistivity` in ohm metres, floored at 5%.
        phase_error: the error of `phase` in degrees, floored at 1.43.
        law: a function from those errors, as a scale, to the noise model.
        depths: the depth of each layer's base in metres. The default is 31, from 10 m to 10 km.
        key: a JAX random key, only if `resistivity` and `phase` are None.

    Returns:
        An `Example` whose `y` has two rows: log10 apparent resistivity, and phase.

    Examples:
        >>> import jax
        >>> magnetotelluric([1.0, 10.0, 100.0], key=jax.random.key(0)).y.shape
        (2, 3)
    """
    (frequency,) = validate_columns(frequency=frequency)
    validation.as_positive("frequency", frequency)
    depths = np.geomspace(10, 1e4, 31) if depths is None else validate_columns(depths=depths)[0]
    thickness = validation.as_positive("the steps of depths", np.diff(depths, prepend=0))
    _, log10_error, phase_error = validate_columns(
        frequency=frequency, resistivity_error=resistivity_error, phase_error=phase_error
    )
    y = None
    if resistivity is not None or phase is not None:
        _, resistivity, phase = validate_columns(
            frequency=frequency, resistivity=resistivity, phase=phase
        )
        validation.as_positive("resistivity", resistivity[~np.isnan(resistivity)])
        y, log10_error = (
            np.stack([np.log10(resistivity), phase]),
            log10_error / resistivity / math.log(10),
        )
    elif log10_error.any():
        raise ValueError("a nonzero resistivity_error requires resistivity")
    scale = np.fmax(
        [log10_error, phase_error], [[_MIN_LOG10_RESISTIVITY_ERROR], [_MIN_PHASE_ERROR]]
    )

    log_depths = np.log(
        np.append(depths - np.asarray(thickness) / 2, _HALF_SPACE_DEPTH_RATIO * depths[-1])
    )
    prior = priors.Gaussian(2.0, cov=np.exp(-abs(log_depths[:, None] - log_depths)))
    wavenumbers = jnp.asarray(np.sqrt(2 * math.pi * frequency * _PERMEABILITY), float)
    problem = Problem(prior, Partial(_compute_response, wavenumbers, thickness), law(scale))
    return build_example(problem, y, key)


def _compute_response(wavenumbers: Array, thickness: Array, log_resistivity: Array) -> Array:
    """Compute log10 apparent resistivity and phase by Wait's recursion.

    The recursion is on the impedance divided by sqrt(i w mu0), in real arithmetic for speed.
    """
    root_resistivities = jnp.exp(math.log(10) / 2 * log_resistivity)

    @partial(jax.checkpoint, prevent_cse=False)
    def propagate_impedance(
        impedance: _Complex, layer: tuple[Array, Array]
    ) -> tuple[_Complex, None]:
        root_resistivity, layer_thickness = layer
        reflection = _divide_complex(
            (root_resistivity - impedance[0], -impedance[1]),
            (root_resistivity + impedance[0], impedance[1]),
        )
        path_length = jnp.minimum(
            math.sqrt(2) * wavenumbers * (layer_thickness / root_resistivity), _MAX_PATH_LENGTH
        )
        cosine, sine = _compute_damped_wave(path_length)
        real = reflection[0] * cosine + reflection[1] * sine
        imaginary = reflection[1] * cosine - reflection[0] * sine
        return _divide_complex(
            (root_resistivity * (1 - real), -root_resistivity * imaginary), (1 + real, imaginary)
        ), None

    half_space_impedance = (
        jnp.full_like(wavenumbers, root_resistivities[-1]),
        jnp.zeros_like(wavenumbers),
    )
    (real, imaginary), _ = lax.scan(
        propagate_impedance,
        half_space_impedance,
        (root_resistivities[:-1], thickness),
        reverse=True,
    )
    phase = 45 + jnp.degrees(jnp.arctan2(imaginary, real))
    return jnp.stack([jnp.log10(real**2 + imaginary**2), phase])


@jax.custom_jvp
def _compute_damped_wave(path_length: Array) -> _Complex:
    """Compute exp((i - 1) path_length) by scaling and squaring.

    XLA's sine is not vectorized on the CPU.
    """
    reduced_length, wave = (
        path_length / 2**_SQUARING_COUNT,
        (jnp.zeros_like(path_length), jnp.zeros_like(path_length)),
    )
    degree = _TAYLOR_DEGREE_FLOAT32 if path_length.dtype == jnp.float32 else _TAYLOR_DEGREE_FLOAT64
    for k in reversed(range(1, degree + 1)):
        real, imaginary = 1 + wave[0], wave[1]
        wave = -(real + imaginary) * (reduced_length / k), (real - imaginary) * (reduced_length / k)
    for _ in range(_SQUARING_COUNT):  # exp - 1 avoids cancellation in thin layers
        wave = wave[0] * (2 + wave[0]) - wave[1] ** 2, 2 * wave[1] * (1 + wave[0])
    return 1 + wave[0], wave[1]


@_compute_damped_wave.defjvp
def _compute_damped_wave_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[_Complex, _Complex]:
    real, imaginary = wave = _compute_damped_wave(*primals)
    return wave, (-(real + imaginary) * tangents[0], (real - imaginary) * tangents[0])


def _divide_complex(numerator: _Complex, denominator: _Complex) -> _Complex:
    (a, b), (c, d) = numerator, denominator
    squared_modulus = c * c + d * d
    return (a * c + b * d) / squared_modulus, (b * c - a * d) / squared_modulus
