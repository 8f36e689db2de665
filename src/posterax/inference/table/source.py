"""The table of stored simulations: validation and chunked reading of arrays that may be on disk."""

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from posterax.inference.table.residency import (
    HostOrDeviceArray,
    Sliceable,
    as_real_array,
    as_sliceable,
    is_on_accelerator,
)
from posterax.runtime import threads
from posterax.utils import validation
from posterax.utils.pytree import PyTree, get_array_module, is_traced

_CHUNK_ELEMENTS = 2**20  # array elements in a chunk, which bounds the memory of a scan
_INT32_LIMIT = 2**31
# A sample is a few contiguous slices from across the table, which are cheap to read from disk.
_SAMPLE_SLICE_COUNT, _SAMPLE_SLICE_LENGTH = 8, 32
_VALUE_SAMPLE_SLICE_LENGTH = 512  # tail estimates need a larger sample


class LogWeightSummary(NamedTuple):
    """Moments of the table's prior weights. A separate `shift` keeps large offsets out of them."""

    shift: Any  # the maximum log-weight on a device; the log of the mean weight on the host
    log_mean: Any  # relative to `shift`
    log_mean_square: Any  # relative to the squared mean

    def normalize(self, log_weights: HostOrDeviceArray) -> HostOrDeviceArray:
        """Shift `log_weights` so that the table's mean weight is one."""
        return (log_weights.astype(float) - self.shift) - self.log_mean


class Table(NamedTuple):
    """Simulated signals, their values and their prior log-weights. Arrays are only ever sliced."""

    signals: Sliceable
    values: PyTree
    log_weights: Sliceable  # or None

    @staticmethod
    def from_arrays(signals: Sliceable, values: PyTree, log_weights: Sliceable | None) -> "Table":
        signals = as_sliceable("signals", signals)
        if not signals.shape or 0 in signals.shape:
            raise ValueError(
                f"signals has shape {signals.shape}: expected (rows, channels), and not empty"
            )
        row_count = signals.shape[0]
        if row_count >= _INT32_LIMIT:
            raise ValueError(f"signals has {row_count:,} rows: expected fewer than 2^31")
        values = jax.tree.map(
            lambda leaf: as_sliceable("values", leaf),
            dict(values) if isinstance(values, Mapping) else values,
            is_leaf=lambda node: isinstance(node, list),
        )
        shapes = [leaf.shape for leaf in jax.tree.leaves(values)]
        if not shapes or any(shape[:1] != (row_count,) or 0 in shape for shape in shapes):
            raise ValueError(
                f"values have shapes {shapes}: expected {row_count} rows in each, to match signals"
            )
        if log_weights is not None:
            log_weights = as_sliceable("log_weights", log_weights)
            if log_weights.shape != (row_count,):
                raise ValueError(
                    f"log_weights has shape {log_weights.shape}: expected {(row_count,)}, "
                    "one for each row of signals"
                )
        return Table(signals, values, log_weights)

    @property
    def row_count(self) -> int:
        return self.signals.shape[0]

    @property
    def channel_count(self) -> int:
        return math.prod(self.signals.shape[1:])

    @property
    def output_count(self) -> int:
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.values))

    def read_rows(self, start: int, stop: int) -> "Table":
        def read_field(name: str, tree: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: as_real_array(name, leaf[start:stop]), tree)

        return Table(*map(read_field, self._fields, self))

    def read_sample(self) -> "Table":
        """A small sample of the signals and values, on the host unless they are traced."""
        fields = zip(self._fields[:2], self, strict=False)
        sample = [self._read_slices(name, tree, _SAMPLE_SLICE_LENGTH) for name, tree in fields]
        signals, values = jax.tree.map(partial(validation.as_real, "the table"), sample)
        return Table(signals, values, None)

    def read_value_sample(self) -> HostOrDeviceArray:
        """A larger sample of the values, as (rows, outputs) in the working precision."""
        capacity = _CHUNK_ELEMENTS // self.output_count // _SAMPLE_SLICE_COUNT
        slice_length = min(_VALUE_SAMPLE_SLICE_LENGTH, max(_SAMPLE_SLICE_LENGTH, capacity))
        leaves = jax.tree.leaves(self._read_slices("values", self.values, slice_length))
        xp = jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np
        with np.errstate(over="ignore"):
            columns = [
                leaf.reshape(len(leaf), -1).astype(validation.get_float_dtype()) for leaf in leaves
            ]
        return xp.concatenate(columns, axis=1)

    def _read_slices(self, name: str, tree: PyTree, slice_length: int) -> PyTree:
        slice_count = min(_SAMPLE_SLICE_COUNT, math.ceil(self.row_count / slice_length))
        starts = [i * self.row_count // slice_count for i in range(slice_count)]
        slices = [slice(start, min(start + slice_length, self.row_count)) for start in starts]

        def read_leaf(leaf: Sliceable) -> HostOrDeviceArray:
            if is_on_accelerator(leaf):
                return _take_rows(leaf, np.r_[*slices])
            chunks = [validation.as_real(name, leaf[rows]) for rows in slices]
            return get_array_module(chunks).concatenate(chunks)

        return jax.tree.map(read_leaf, tree)

    def iterate_chunks(self) -> Iterator[HostOrDeviceArray]:
        """Every array of the table, a chunk of rows at a time."""
        for span in self._get_chunk_spans(self.channel_count + self.output_count):
            yield from jax.tree.leaves(self.read_rows(*span))

    def check_finite(self) -> None:
        """Raise `ValueError` if a signal or value is not finite in the working precision."""
        limit = np.finfo(validation.get_float_dtype()).max

        def check_chunk(span: tuple[int, int]) -> None:
            for name, chunk in zip(self._fields[:2], self.read_rows(*span), strict=False):
                for leaf in map(np.asarray, jax.tree.leaves(chunk)):
                    if not -limit <= leaf.min() <= leaf.max() <= limit:
                        index = tuple(np.argwhere(~(abs(leaf) <= limit))[0])
                        raise ValueError(
                            f"{name} must be finite in {limit.dtype}, but row {span[0] + index[0]} "
                            f"contains {leaf[index]}: drop such rows from the table"
                        )

        spans = self._get_chunk_spans(self.channel_count + self.output_count)
        threads.run_in_parallel(check_chunk, spans)

    def summarize_log_weights(self) -> LogWeightSummary:
        if isinstance(self.log_weights, jax.Array):
            summary = _summarize_on_device(self.log_weights)
            if is_traced(summary):
                return summary
            summary = jax.device_get(summary)
        else:
            summary = self._summarize_on_host()
        if not summary.shift < np.inf:
            raise ValueError("log_weights must be finite or -inf, but they contain NaN or +inf")
        if summary.shift == -np.inf:
            raise ValueError("log_weights are all -inf: at least one weight must be positive")
        return LogWeightSummary(*map(float, summary))

    def _summarize_on_host(self) -> LogWeightSummary:
        logsumexp, log_sums = scipy.special.logsumexp, []
        with np.errstate(invalid="ignore"):
            for start, stop in self._get_chunk_spans(1):
                chunk = validation.as_real("log_weights", self.log_weights[start:stop]).astype(
                    float
                )
                log_sums.append([logsumexp(chunk), logsumexp(2 * chunk)])
            log_mean, log_mean_square = logsumexp(log_sums, axis=0) - math.log(self.row_count)
            return LogWeightSummary(log_mean, 0.0, log_mean_square - 2 * log_mean)

    def read_values(self, indices: HostOrDeviceArray) -> PyTree:
        """The values of the rows at `indices`."""

        @cache
        def sort_indices() -> tuple[np.ndarray, np.ndarray]:
            order = np.argsort(np.asarray(indices), axis=None)
            return order, np.asarray(indices).ravel()[order]

        def gather_leaf(leaf: Sliceable) -> HostOrDeviceArray:
            if is_on_accelerator(leaf):
                return _take_rows(leaf, indices)
            order, sorted_indices = sort_indices()
            template = validation.as_real("values", leaf[:1])
            result = np.empty((indices.size, *template.shape[1:]), template.dtype)
            for start, stop in self._get_chunk_spans(self.output_count):
                in_chunk = slice(*np.searchsorted(sorted_indices, [start, stop]))
                if in_chunk.start < in_chunk.stop:
                    chunk = validation.as_real("values", leaf[start:stop])
                    result[order[in_chunk]] = chunk[sorted_indices[in_chunk] - start]
            if result.dtype.kind in "iu" and abs(result).max() >= _INT32_LIMIT:
                result = result.astype(float)  # JAX would wrap them around
            return result.reshape(*indices.shape, *template.shape[1:])

        return jax.tree.map(gather_leaf, self.values)

    def _get_chunk_spans(self, row_size: int) -> list[tuple[int, int]]:
        step, row_count = max(1, _CHUNK_ELEMENTS // row_size), self.row_count
        return [(start, min(start + step, row_count)) for start in range(0, row_count, step)]


@jax.jit
def _take_rows(array: jax.Array, indices: HostOrDeviceArray) -> jax.Array:
    return array[indices]


@jax.jit
def _summarize_on_device(log_weights: jax.Array) -> LogWeightSummary:
    log_weights = log_weights.astype(float)
    maximum = jnp.where(
        jnp.isnan(log_weights).any(), jnp.nan, jax.lax.stop_gradient(log_weights.max())
    )
    weights = jnp.exp(log_weights - maximum)
    log_mean = jnp.log(weights.mean())
    return LogWeightSummary(maximum, log_mean, jnp.log(jnp.mean(weights**2)) - 2 * log_mean)
