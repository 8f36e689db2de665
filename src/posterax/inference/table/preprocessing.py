"""The affine transform that centres and whitens signals and data before they are rounded."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from posterax.inference.table.observations import ObservationBatch
from posterax.inference.table.residency import HostOrDeviceArray
from posterax.noise.whitening import NonDiagonalWhitening, Whitener
from posterax.utils import validation
from posterax.utils.pytree import is_traced

_MAX_DEVICE_ROUNDING = 0.002  # nats; whitening in working precision loses several times as much


class AffineTransform(NamedTuple):
    """x -> whitening.whiten(x - origin), where either step may be absent.

    On the host it works in float64, and on the device in the working precision.
    """

    origin: Any = None
    whitening: NonDiagonalWhitening | None = None

    @staticmethod
    def from_baseline(sample: np.ndarray) -> "AffineTransform":
        """Subtracts any offset larger than the table's range, to preserve significant digits."""
        low, high = sample.min(axis=0), sample.max(axis=0)
        offset = np.clip(0, low, high)
        origin = np.where(abs(offset) > high - low, offset, 0).astype(float)
        return AffineTransform(origin) if origin.any() else AffineTransform()

    @staticmethod
    def from_whitening(
        sample: HostOrDeviceArray, whitening: NonDiagonalWhitening
    ) -> "AffineTransform":
        """Whitens about the mean of `sample`."""
        if is_traced((sample, whitening)):
            origin = jax.lax.stop_gradient(sample.astype(float).mean(axis=0))
            return AffineTransform(origin, whitening)
        return AffineTransform(sample.mean(axis=0, dtype=float), whitening)

    def __call__(self, signals: Any) -> Any:
        """Flatten and transform each signal, then round to the working precision."""
        flat = signals.reshape(len(signals), -1)
        flat = jnp.asarray(flat, float) if self._is_on_device(flat) else flat
        with np.errstate(over="ignore", invalid="ignore"):
            if self.origin is not None:
                flat = flat - self.origin[None]
            if self.whitening is not None:
                flat = self.whitening.whiten_rows(flat)
            return flat.astype(validation.get_float_dtype(), copy=False)

    def prepare_observations(
        self, y: HostOrDeviceArray, scale: HostOrDeviceArray | None
    ) -> ObservationBatch:
        """Transform `y`, and flag the observations that overflow or need the centred kernel."""
        xp: ModuleType = jnp if self._is_on_device(y) or is_traced(scale) else np
        is_invalid = (abs(y.astype(float)) > np.finfo(validation.get_float_dtype()).max).any(axis=1)
        y = xp.where(is_invalid[:, None], 0, y) if xp is jnp or is_invalid.any() else y
        needs_centred_kernel = xp.zeros(len(y), bool)
        if self.whitening is not None:
            is_missing = xp.isnan(y)
            y = xp.where(is_missing, self.origin[None], y)
            needs_centred_kernel = is_missing.any(axis=1)
            scale = xp.ones(y.shape, validation.get_float_dtype())
            if xp is jnp:
                whitener = build_complete_whitener(self.whitening, y.shape[1])
                errors = jax.vmap(whitener.estimate_rounding_error)(y - self.origin[None])
                needs_centred_kernel |= errors > _MAX_DEVICE_ROUNDING
        y = self(y)
        centre = xp.where(xp.isnan(y), 0, y)
        return ObservationBatch(y, scale, centre, is_invalid, needs_centred_kernel)

    def _is_on_device(self, array: HostOrDeviceArray) -> bool:
        return isinstance(array, jax.Array) or is_traced(self)


@partial(jax.jit, static_argnums=1)
def build_complete_whitener(whitening: NonDiagonalWhitening, channel_count: int) -> Whitener:
    """The whitener of an observation with no missing values."""
    return whitening.build_whitener(jnp.ones(channel_count, bool))
