"""Result files.

Format 1 is an `.npz` archive of the arrays `array.N` and a `manifest`. The manifest is UTF-8 JSON
with the `format` version, the `x64` setting of JAX, and the `result` as `encoding` describes it.
"""

import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from posterax.runtime.archive import read_archive, write_archive
from posterax.storage.decoding import Decoder, UnreadableError
from posterax.storage.encoding import Encoder

FORMAT_VERSION = 1
_MANIFEST_ENTRY = "posterax.manifest"


def save(path: str | os.PathLike[str], result: Any) -> None:
    """Write a result to a file, atomically: if the call fails, an existing file is unchanged.

    Code is never stored. So a `Fit` loses its `problem`, and a `FilterState` its model and `f`,
    which `filtering.resume` restores.

    Args:
        path: the file to create or replace. It is a NumPy `.npz` archive, whatever its suffix.
        result: the result of any posterax function, or dicts, tuples, lists and namedtuples of
            results, arrays, numbers and strings.

    Raises:
        TypeError: if `result` contains any other type, or is traced.

    Examples:
        >>> import pathlib, tempfile
        >>> import posterax as pax
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "draws.npz")
        ...     save(path, pax.Ensemble({"rate": [1.0, 2.0, 4.0]}))
        ...     load(path)
        Ensemble of 3 draws, shapes {'rate': (3,)}
    """
    resolved_path, encoder = _as_path(path).resolve(), Encoder()
    manifest = {
        "format": FORMAT_VERSION,
        "x64": bool(jax.config.jax_enable_x64),
        "result": encoder.encode(result, "result"),
    }
    encoded_manifest = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    arrays = {_MANIFEST_ENTRY: encoded_manifest} | encoder.arrays
    write_archive(resolved_path, arrays, f"{uuid.uuid4().hex[:8]}.partial")


def load(path: str | os.PathLike[str], *, namedtuples: Iterable[type] = ()) -> Any:
    """Read a result that `save` wrote. It imports and executes nothing that the file names.

    Args:
        path: the file.
        namedtuples: the classes of your own namedtuples in the result, matched by name. Any other
            becomes a plain namedtuple with the same name and fields.

    Returns:
        The result, with its original type. If `jax_enable_x64` is set, and was not when the result
        was saved, float32 arrays become float64.

    Raises:
        ValueError: if the file is damaged, is not from `save`, has a newer format, or holds 64-bit
            arrays while `jax_enable_x64` is off.

    Examples:
        See `save`.
    """
    path = _as_path(path)
    try:
        arrays = read_archive(path)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: it {error}") from error
    try:
        manifest = _parse_manifest(arrays)
        return Decoder(arrays, manifest["x64"], namedtuples).decode(manifest["result"])
    except UnreadableError as error:
        raise ValueError(f"cannot load {path}: it {error}") from error.__cause__


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"the first argument, path, must be a str or a Path, got {type(path).__name__}"
        )
    return Path(path)


def _parse_manifest(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if _MANIFEST_ENTRY not in arrays:
        if {"format", "kind", "digest"} <= arrays.keys():
            raise UnreadableError(
                "is a checkpoint: pass it as checkpoint= to the call that wrote it"
            )
        raise UnreadableError("was not written by posterax.save: it has no manifest")
    try:
        manifest = json.loads(bytes(arrays[_MANIFEST_ENTRY]))
        version = manifest["format"]
        if version > FORMAT_VERSION:
            raise UnreadableError(
                f"has format version {version}, but this posterax reads up to {FORMAT_VERSION}: "
                "upgrade posterax"
            )
        return {name: manifest[name] for name in ("x64", "result")}
    except (KeyError, TypeError, ValueError) as error:
        raise UnreadableError(f"has a damaged manifest ({error!r})") from error
