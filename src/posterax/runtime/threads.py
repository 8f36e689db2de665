"""An interruptible thread pool, prefetching, and the cache of ahead-of-time compiled kernels."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from posterax.runtime import platform
from posterax.runtime.jaxpr_analysis import waits_on_xla_threads
from posterax.tracing.cache import register_cache
from posterax.utils.pytree import is_traced

_MAX_KERNEL_COUNT = 64  # bounds the memory held by compiled code

_BLAS_LIMIT_LOCK = threading.Lock()
_XLA_THREAD_POOL_LOCK = threading.Lock()


def get_worker_count() -> int:
    """Return the number of kernels to run concurrently. One kernel saturates an accelerator."""
    return (os.process_cpu_count() or 1) if platform.is_cpu() else 1


def commit_to_device(array: jax.Array) -> jax.Array:
    """Commit `array` to its device, as kernel outputs are.

    `jit` recompiles for each combination of committed and uncommitted arguments.
    """
    return (
        array
        if is_traced(array)
        else jax.device_put(array, _get_ambient_sharding() or array.sharding)
    )


def compile_kernel(jitted: Any, *arguments: Any) -> Callable[..., Any]:
    """Compile ahead of time for any thread: JAX's configuration contexts are thread-local."""
    leaves, structure = jax.tree.flatten(arguments)
    device_arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    avals = tuple(map(jax.typeof, leaves))
    sharding = _get_ambient_sharding() or device_arrays[-1].sharding
    return _compile(jitted, structure, avals, sharding, platform.is_cpu())


def run_in_parallel[S](function: Callable[[S], None], arguments: Iterable[S]) -> None:
    """Call `function` on each argument. An error or Ctrl-C cancels the calls not yet started."""
    queue = deque(arguments)

    def drain_queue() -> None:
        try:
            while True:
                try:
                    argument = queue.popleft()
                except IndexError:
                    return
                function(argument)
        finally:
            queue.clear()

    thread_count = min(get_worker_count(), len(queue))
    if thread_count == 1:
        return drain_queue()
    # This thread only waits: if it ran kernels, JAX's GC callback could swallow Ctrl-C.
    futures = [_get_thread_pool().submit(drain_queue) for _ in range(thread_count)]
    try:
        for future in futures:
            future.result()
    finally:
        queue.clear()
        wait(futures)


def read_ahead[S, T](read: Callable[[S], T], indices: Sequence[S], depth: int) -> Iterator[T]:
    """Yield `read(index)` in order, while background threads prefetch the next `depth` results."""
    if len(indices) == 1:
        yield read(indices[0])
        return
    read = platform.bind_context(read)
    with ThreadPoolExecutor(depth, "posterax-read") as readers:
        pending = deque(readers.submit(read, index) for index in indices[:depth])
        for i in range(len(indices)):
            result = pending.popleft().result()
            pending.extend(readers.submit(read, index) for index in indices[i + depth :][:1])
            yield result


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread: its idle threads busy-wait after each small factorization."""
    # If another call holds the lock, that one will restore the limit.
    if not platform.is_cpu() or not _BLAS_LIMIT_LOCK.acquire(blocking=False):
        yield
        return
    try:
        with _get_blas_controller().limit(limits=1):
            yield
    finally:
        _BLAS_LIMIT_LOCK.release()


def _get_ambient_sharding() -> NamedSharding | None:
    """Return the replicated sharding of the `jax.set_mesh` mesh, on which compiled calls run."""
    if jax.sharding.get_abstract_mesh().empty:
        return None
    with jax.core.eval_context():
        return NamedSharding(jax.sharding.get_mesh(), PartitionSpec())


@functools.cache
def _get_blas_controller() -> Any:
    import scipy.linalg  # noqa: F401 (JAX's LAPACK)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "posterax")


@functools.lru_cache(maxsize=_MAX_KERNEL_COUNT)
def _compile(jitted: Any, structure: Any, avals: Any, sharding: Any, is_cpu: bool) -> Any:
    """Compile `jitted`. `is_cpu` is only a cache key: it determines which kernels are traced."""
    leaves = (
        jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)
        for leaf in avals
    )
    traced = jitted.trace(*structure.unflatten(leaves))
    kernel = traced.lower().compile()
    if not waits_on_xla_threads(traced.jaxpr.jaxpr):
        return kernel

    def call_serialized(*arguments: Any) -> Any:
        """Run under a lock: concurrent calls can occupy all of XLA's threads and deadlock."""
        with _XLA_THREAD_POOL_LOCK:
            return jax.block_until_ready(kernel(*arguments))

    return call_serialized


register_cache(_compile.cache_clear)
