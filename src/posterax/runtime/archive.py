"""`.npz` archives, written atomically and read with checksums and without pickle."""

import os
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_ZIP_SIGNATURE = b"PK\x03\x04"


def write_archive(path: Path, arrays: Mapping[str, Any], temporary_suffix: str) -> None:
    """Replace `path` atomically: a failed or killed process leaves the old file or the new one.

    `path` must be resolved. Concurrent writers need different values of `temporary_suffix`.
    """
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the directory {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"cannot write {path}: it exists and is not a regular file")
    temporary_path = get_hidden_path(path, temporary_suffix)
    try:
        with temporary_path.open("wb") as file:
            with suppress(OSError):  # a new file, or a file system without permissions
                shutil.copymode(path, temporary_path)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def read_archive(path: Path) -> dict[str, np.ndarray]:
    """Read all arrays. The message of a `ValueError` is a predicate, to follow the file's name."""
    with path.open("rb") as file:
        signature = file.read(len(_ZIP_SIGNATURE))
        if not signature:
            raise ValueError("is empty")
        if not _ZIP_SIGNATURE.startswith(signature):
            raise ValueError("is not an .npz archive")
        try:
            # NumPy skips the checksum of an entry whose damaged header declares too few bytes.
            with zipfile.ZipFile(file) as archive:
                damaged_entry = archive.testzip()
        except Exception as error:  # zipfile raises a different type for each damaged field
            raise ValueError(f"is truncated or damaged ({error})") from error
        if damaged_entry is not None:
            raise ValueError(f"is damaged: its entry {damaged_entry!r} fails the checksum")
        file.seek(0)
        try:
            return dict(np.load(file, allow_pickle=False).items())
        except ValueError as error:
            raise ValueError("contains an entry that is not a plain array") from error


def get_hidden_path(path: Path, suffix: str) -> Path:
    """Return the path of a hidden file in the directory of `path`."""
    return path.with_name(f".{path.name}.{suffix}")
