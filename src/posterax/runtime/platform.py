"""Selection of CPU or accelerator kernel implementations, and device memory limits."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import lax

from posterax.utils import validation

_MEMORY_DIVISOR = 64  # a kernel may hold several arrays of the largest size, and their gradients
_MAX_ARRAY_SIZE = 2**26  # enough elements to saturate an accelerator
_MIN_CPU_ROW_SIZE = 32  # the CPU vectorizes shorter rows badly
_DEFAULT_MEMORY_BYTES = 2**34  # for a device that reports no limit

_accelerator_forms = jax.make_user_context(False)  # part of the key of JAX's tracing cache


def use_accelerator_forms(enabled: bool = True) -> AbstractContextManager:
    """Return a context that traces the accelerator kernels on any device, for tests or export."""
    return _accelerator_forms(enabled)


def bind_context[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Bind JAX's thread-local configuration to `function`, for a call from another thread."""
    device, is_x64_enabled = jax.config.jax_default_device, jax.config.jax_enable_x64
    is_accelerator_forced = _accelerator_forms.value

    def call_in_context(*arguments: P.args, **keywords: P.kwargs) -> T:
        with (
            jax.default_device(device),
            jax.enable_x64(is_x64_enabled),
            _accelerator_forms(is_accelerator_forced),
        ):
            return function(*arguments, **keywords)

    return call_in_context


def is_cpu() -> bool:
    """Return whether the CPU kernels are selected: cache-sized tiles, run on a thread pool."""
    return not _accelerator_forms.value and get_default_device().platform == "cpu"


def choose_batch_axis(row_size: int) -> int:
    """Return the batch axis for vectors of `row_size`: 1 for short rows on the CPU, else 0."""
    return int(is_cpu() and row_size < _MIN_CPU_ROW_SIZE)


def select_form[T](*operands: Any, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    """Call the implementation for the platform. `cpu` never reaches an accelerator.

    This also holds for a program that is traced on the CPU and exported with `jax.export`.
    """
    if not is_cpu():
        return accelerator(*operands)
    return lax.platform_dependent(*operands, cpu=cpu, default=accelerator)


def get_max_array_size() -> int:
    """Return an element count that saturates an accelerator and is far below its memory limit."""
    itemsize = validation.get_float_dtype().itemsize
    return min(_MAX_ARRAY_SIZE, _get_memory_bytes() // _MEMORY_DIVISOR // itemsize)


def _get_memory_bytes() -> int:
    return (get_default_device().memory_stats() or {}).get("bytes_limit", _DEFAULT_MEMORY_BYTES)


def get_default_device() -> Any:
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
