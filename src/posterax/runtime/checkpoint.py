"""Checkpoint files: atomic saving and validated loading of the state of a long run.

Format 2 is an `.npz` file with `format`, the `kind` of run, a `digest` of its inputs, the model's
`probe.N` values, a `position`, the arrays `state.N`, and in `check.N` the model's outputs at
high-weight draws. Format 1 lacks `check.N`.
"""

import hashlib
import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import filelock
import jax
import numpy as np

from posterax.runtime.archive import get_hidden_path, read_archive, write_archive
from posterax.utils.pytree import PyTree, is_equal_up_to_rounding, is_traced

FORMAT_VERSION = 2
LOG_WEIGHT_TOLERANCES = 1e-3, 0.1  # relative and absolute: another machine rounds differently
VALUE_TOLERANCE = 1e-4  # relative to each checksum's largest magnitude
_SAVE_INTERVAL_SECONDS = 10.0  # the minimum interval between saves
_MAX_SAVE_TIME_FRACTION = 0.05  # the maximum fraction of the run time spent saving
_PROBE_SIZE = 4096  # the approximate number of entries in a strided sample


class CheckpointError(ValueError):
    """A checkpoint file cannot be resumed. The file is left unmodified.

    The file is corrupt, has an unsupported format version, is locked by another run, or was written
    for a different problem, data, key or settings.

    Examples:
        >>> import posterax as pax
        >>> issubclass(pax.CheckpointError, ValueError)
        True
    """


class Checkpoint:
    """A checkpoint file. As a context manager, it locks the file and loads it.

    A run resumes only if `inputs` are bitwise equal and `probes` are equal up to rounding.
    """

    def __init__(
        self, path: str | os.PathLike[str], kind: str, inputs: Iterable[Any], probes: PyTree
    ) -> None:
        if is_traced(probes):
            raise TypeError("a checkpoint is written by the host: call this outside jit and vmap")
        self.path, digest = Path(path).resolve(), hashlib.sha256()
        for part in inputs:
            array = np.ascontiguousarray(part)
            digest.update(f"{array.dtype.str}{array.shape}".encode())
            digest.update(array.reshape(-1).view(np.uint8).data)
        self.kind, self.digest = kind, digest.hexdigest()
        self.probes = [np.asarray(leaf) for leaf in jax.tree.leaves(probes)]
        self.next_save_time = time.monotonic() + _SAVE_INTERVAL_SECONDS
        self.position: tuple[int, ...] = ()
        self.state: list[np.ndarray] = []
        self.checks: list[np.ndarray] = []
        self.version, self._has_warned = FORMAT_VERSION, False
        self._lock = filelock.FileLock(get_hidden_path(self.path, "lock"), blocking=False)

    def __enter__(self) -> Self:
        """Lock and load the file. A locked or unwritable path fails before any computation."""
        try:
            if not jax.process_index():
                self._acquire_lock()
            if self.path.exists():
                self._load_file()
            elif not jax.process_index():
                self._write_file((), [], [])
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def save(
        self,
        position: Sequence[int],
        state: PyTree,
        force: bool = False,
        compute_checks: Callable[[], PyTree] = tuple,
    ) -> None:
        """Write the state if a save is due or forced. A failed write only warns."""
        if jax.process_index() or not (force or self.is_due):
            return
        start_time = time.monotonic()
        checks = compute_checks()
        try:
            self._write_file(position, state, checks)
        except OSError as error:
            if not self._has_warned:
                message = (
                    f"{self.path} could not be written, so it contains an older state: {error}"
                )
                warnings.warn(message, stacklevel=2)
            self._has_warned = True
        end_time = time.monotonic()
        self.next_save_time = end_time + max(
            _SAVE_INTERVAL_SECONDS, (end_time - start_time) / _MAX_SAVE_TIME_FRACTION
        )

    def build_mismatch_error(self) -> CheckpointError:
        return self._build_error("is from a run with another problem, data, key or settings")

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.next_save_time

    def _build_error(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.path} {reason}: give another path, or delete the file")

    def _acquire_lock(self) -> None:
        with suppress(OSError):  # a file in a read-only directory can still be resumed from
            try:
                self._lock.acquire()
            except filelock.Timeout:
                message = f"{self.path} is in use by another run: give each run its own path"
                raise CheckpointError(message) from None

    def _write_file(self, position: Sequence[int], state: PyTree, checks: PyTree) -> None:
        arrays = _to_numbered_entries("probe", self.probes) | _to_numbered_entries(
            "state", jax.tree.leaves(state)
        )
        arrays |= _to_numbered_entries("check", jax.tree.leaves(checks))
        arrays |= {"format": FORMAT_VERSION, "kind": self.kind, "digest": self.digest}
        write_archive(self.path, arrays | {"position": np.array(position, np.int64)}, "partial")

    def _load_file(self) -> None:
        try:
            saved = read_archive(self.path)
            version = int(saved["format"])
        except (KeyError, TypeError, ValueError) as error:
            raise self._build_error("is not a checkpoint, or is damaged") from error
        if not 1 <= version <= FORMAT_VERSION:
            raise self._build_error(
                f"has format version {version}, but this posterax reads 1 to {FORMAT_VERSION}"
            )
        probes = _from_numbered_entries("probe", saved)
        has_same_inputs = (str(saved.get("kind")), str(saved.get("digest"))) == (
            self.kind,
            self.digest,
        )
        if (
            not has_same_inputs
            or len(probes) != len(self.probes)
            or not all(map(is_equal_up_to_rounding, probes, self.probes))
        ):
            raise self.build_mismatch_error()
        self.version, self.checks = version, _from_numbered_entries("check", saved)
        self.position, self.state = (
            tuple(saved["position"].tolist()),
            _from_numbered_entries("state", saved),
        )


def take_strided_sample(array: Any) -> Any:
    """Return a strided sample of a few thousand entries of `array`, for use as a probe."""
    return np.ravel(array)[:: np.size(array) // _PROBE_SIZE | 1] if not is_traced(array) else array


def _to_numbered_entries(name: str, arrays: list[Any]) -> dict[str, Any]:
    return {f"{name}.{i}": np.asarray(array) for i, array in enumerate(arrays)}


def _from_numbered_entries(name: str, saved: dict[str, np.ndarray]) -> list[np.ndarray]:
    return [saved[f"{name}.{i}"] for i in range(sum(key.startswith(f"{name}.") for key in saved))]
