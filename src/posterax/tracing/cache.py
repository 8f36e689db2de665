"""A bounded cache of traced programs, which limits the memory held by compiled code."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

MAX_PROGRAM_COUNT = 64  # each may hold 20 MB, and 200 of the 65,530 memory maps that Linux allows

_programs: dict[Any, Any] = {}
_clear_functions: list[Callable[[], None]] = []
_lock = threading.Lock()


def register_cache(clear_cache: Callable[[], None]) -> None:
    """Register the function that clears a cache whose keys contain programs."""
    _clear_functions.append(clear_cache)


def jit_model(function: Callable[..., Any], **options: Any) -> Any:
    """Apply `jax.jit` to a function that may receive programs, and register its cache."""
    jitted: Any = jax.jit(function, **options)
    register_cache(jitted.clear_cache)
    return jitted


def intern_program[P: Hashable](program: P) -> P:
    """Return the canonical instance of `program`.

    JAX cannot evict a single entry, so all registered caches are cleared when the table is full.
    """
    with _lock:
        if program not in _programs and len(_programs) >= MAX_PROGRAM_COUNT:
            _programs.clear()
            for clear_cache in _clear_functions:
                clear_cache()
        return _programs.setdefault(program, program)
