"""`BlackBox`: forward models that are not written in JAX, called through a host callback."""

import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from posterax.utils import validation
from posterax.utils.pytree import PyTree, unflatten_like
from posterax.utils.xla import ceil_divide

_MAX_TASKS_PER_BATCH = 64  # bounds the executor's overhead when each simulator call is fast
_errors_by_id: dict[int, "SimulatorError"] = {}
_error_ids = itertools.count()

type _Arguments = tuple[PyTree, ...]  # of one call


class _TaskResult(NamedTuple):
    """The flattened results of a task's calls up to its first exception, and that exception."""

    rows: list[list[np.ndarray]]
    error: Exception | None


class SimulatorError(RuntimeError):
    """The function of a `BlackBox` raised an exception.

    Attributes:
        x: the input of the failed call.
        __cause__: the original exception.

    Examples:
        >>> error = SimulatorError(2.0, OverflowError())
        >>> error.x, error.__cause__
        (2.0, OverflowError())
    """

    def __init__(self, x: PyTree, cause: BaseException) -> None:
        super().__init__(f"the simulator raised {cause!r} at x = {x}")
        self.x, self.__cause__ = x, cause


class BlackBox:
    """Wraps a NumPy function or an external program as the `forward` of a `Problem`.

    Args:
        fn: a deterministic function from one x, as float64 NumPy arrays, to a signal.
        shape: the signal's shape.
        executor: a `concurrent.futures` executor that runs the calls in parallel. A process pool
            requires a picklable `fn`. With None, the calls run sequentially.
        adjoint: the function (x, w) -> J(x)' w, shaped like x, where J is the Jacobian of `fn`.
            It enables the use of gradients in `solve`.

    Examples:
        >>> import posterax as pax
        >>> problem = pax.Problem(pax.priors.Normal(), BlackBox(np.sinh, ()), pax.noise.Gaussian(1))
        >>> signals, values = problem.tabulate(jax.random.key(0), 5)
        >>> np.allclose(signals, np.sinh(values))
        True
    """

    def __init__(
        self,
        fn: Callable[[PyTree], ArrayLike],
        shape: int | Sequence[int],
        *,
        executor: Executor | None = None,
        adjoint: Callable[[PyTree, np.ndarray], PyTree] | None = None,
    ) -> None:
        if not callable(fn) or not (adjoint is None or callable(adjoint)):
            raise TypeError("fn must be callable, and adjoint callable or None")
        if executor is not None and not hasattr(executor, "submit"):
            raise TypeError(f"executor must be a concurrent.futures executor, got {executor!r:.60}")
        self.fn, self.adjoint, self.executor = fn, adjoint, executor
        self.shape = validation.as_shape("shape", shape)
        self._call_lock = threading.Lock() if executor is None else nullcontext()

    def __call__(self, x: PyTree) -> Array:
        def call_forward(x: PyTree) -> Array:
            return self._call_on_host(
                self.fn, jax.ShapeDtypeStruct(self.shape, validation.get_float_dtype()), x
            )

        if (adjoint := self.adjoint) is None:
            return call_forward(x)
        differentiable_forward = jax.custom_vjp(call_forward)
        differentiable_forward.defvjp(
            lambda x: (call_forward(x), x),
            lambda x, w: (self._call_on_host(adjoint, jax.eval_shape(lambda x: x, x), x, w),),
        )
        return differentiable_forward(x)

    def _call_on_host(
        self, function: Callable[..., PyTree], result_spec: PyTree, *arguments: PyTree
    ) -> PyTree:
        """Call `function` through `jax.pure_callback`, with 64-bit values packed as words."""
        arguments = jax.tree.map(jax.numpy.asarray, arguments)
        unbatched_ndim = jax.tree.leaves(arguments)[0].ndim
        dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(arguments))
        callback = partial(self._evaluate_packed, function, result_spec, unbatched_ndim, dtypes)
        packed = jax.tree.map(_pack_words, arguments)
        packed_spec = jax.eval_shape(partial(jax.tree.map, _pack_words), result_spec)
        results = jax.pure_callback(callback, packed_spec, *packed, vmap_method="broadcast_all")
        return jax.tree.map(lambda a, b: lax.bitcast_convert_type(a, b.dtype), results, result_spec)

    def _evaluate_packed(
        self,
        function: Callable[..., PyTree],
        result_spec: PyTree,
        unbatched_ndim: int,
        dtypes: tuple[np.dtype, ...],
        *packed: PyTree,
    ) -> PyTree:
        """Unpack the arguments on the host, evaluate the batch, and pack the results."""
        leaves = [
            np.ascontiguousarray(leaf).view(dtype)[..., 0] if dtype.itemsize == 8 else leaf
            for leaf, dtype in zip(jax.tree.leaves(packed), dtypes, strict=True)
        ]
        results = self._evaluate_batch(
            function, result_spec, unbatched_ndim, *unflatten_like(packed, leaves)
        )
        return jax.tree.map(
            lambda leaf: leaf[..., None].view(np.uint32) if leaf.itemsize == 8 else leaf, results
        )

    def _evaluate_batch(
        self,
        function: Callable[..., PyTree],
        result_spec: PyTree,
        unbatched_ndim: int,
        *arguments: PyTree,
    ) -> PyTree:
        """Call `function` once per batch index. `unbatched_ndim` is that of the first leaf."""
        leaves, structure = jax.tree.flatten(arguments)
        batch_shape = leaves[0].shape[: leaves[0].ndim - unbatched_ndim]
        leaves = [np.array(leaf, float if leaf.dtype.kind == "f" else None) for leaf in leaves]
        calls = [
            jax.tree.unflatten(structure, [leaf[i] for leaf in leaves])
            for i in np.ndindex(batch_shape)
        ]
        expected_shapes = [leaf.shape for leaf in jax.tree.leaves(result_spec)]
        calls_per_task = ceil_divide(len(calls), _MAX_TASKS_PER_BATCH)
        tasks = [calls[i : i + calls_per_task] for i in range(0, len(calls), calls_per_task)]
        rows: list[list[np.ndarray]] = []
        run_task = partial(_evaluate_sequentially, function, expected_shapes)
        with self._call_lock, self._submit_tasks(run_task, tasks) as task_results:
            for completed_rows, error in task_results:
                rows += completed_rows
                if error is not None:
                    error_id = next(_error_ids)
                    _errors_by_id[error_id] = SimulatorError(calls[len(rows)][0], error)
                    raise RuntimeError(
                        f"simulator failure {error_id}: {_errors_by_id[error_id]}"
                    ) from error
        columns = zip(zip(*rows, strict=True), jax.tree.leaves(result_spec), strict=True)
        arrays = (
            np.array(column, leaf.dtype).reshape(batch_shape + leaf.shape)
            for column, leaf in columns
        )
        return unflatten_like(result_spec, arrays)

    @contextmanager
    def _submit_tasks(
        self, run_task: Callable[[list[_Arguments]], _TaskResult], tasks: list[list[_Arguments]]
    ) -> Iterator[Iterator[_TaskResult]]:
        """Yield an iterator over the results in task order. Cancel pending tasks on exit."""
        if self.executor is None:
            yield map(run_task, tasks)
            return
        futures = [self.executor.submit(run_task, task) for task in tasks]
        try:
            yield (future.result() for future in futures)
        finally:
            for future in futures:
                future.cancel()


@contextmanager
def reraise_simulator_errors() -> Iterator[None]:
    """Re-raise the `SimulatorError` of a failed callback. XLA propagates only its message."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        id_match = re.search(r"simulator failure (\d+)", str(error))
        if id_match is None or int(id_match[1]) not in _errors_by_id:
            raise
        simulator_error = _errors_by_id.pop(int(id_match[1]))
        raise simulator_error from simulator_error.__cause__


def _pack_words(array: Array) -> Array:
    """Bitcast 64-bit values to pairs of uint32.

    The callback's thread is outside `jax.enable_x64`, so it would round them to 32 bits.
    """
    return lax.bitcast_convert_type(array, np.uint32) if array.dtype.itemsize == 8 else array


def _evaluate_sequentially(
    function: Callable[..., PyTree], expected_shapes: list[tuple[int, ...]], calls: list[_Arguments]
) -> _TaskResult:
    """Call `function` on each of `calls`, stopping at the first exception."""
    rows = []
    try:
        for arguments in calls:
            result = validation.as_array_tree(
                "the simulator's result", function(*jax.tree.map(np.copy, arguments))
            )
            rows.append([np.array(leaf, float) for leaf in jax.tree.leaves(result)])
            if (actual_shapes := [leaf.shape for leaf in rows[-1]]) != expected_shapes:
                rows.pop()
                raise ValueError(
                    f"the result has shapes {actual_shapes}: expected {expected_shapes}"
                )
    except Exception as error:  # the caller reports it as a SimulatorError, with its input
        return _TaskResult(rows, error)
    return _TaskResult(rows, None)
