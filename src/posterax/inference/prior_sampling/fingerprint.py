"""Fingerprints and checksums that detect a changed model or data set when runs are merged."""

import hashlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.tracing.program import find_program_keys
from posterax.tracing.program_key import ProgramKey
from posterax.utils.pytree import PyTree, is_equal_up_to_rounding

_CHECKSUM_COUNT = 64  # per array
_TOLERANCE = 1e-5  # relative; allows for float32 rounding on different devices


class Fingerprint(NamedTuple):
    """The data, the model's results at a fixed draw, and hashes of its programs and arrays."""

    y: Array
    signal: Array
    values: Array
    log_likelihood: Array
    digest: Array
    checksums: Array  # checksums in row 0, their magnitudes in row 1

    @staticmethod
    def from_model(
        model: PyTree, noise_keys: list[ProgramKey], y: Array, results: tuple[Array, Array, Array]
    ) -> "Fingerprint":
        """Build the fingerprint of `model`.

        `noise_keys` are the program keys of a noise that depends on x. `results` are the signal,
        the flattened output and the log-likelihood at the fixed draw.
        """
        keys = find_program_keys(model) + noise_keys
        digest = hashlib.sha256(b"".join(key.digest for key in keys)).digest()
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(model)]
        numeric_leaves = [
            leaf for leaf in leaves if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        ]
        parts = [compute_checksums(leaf.real.astype(float).ravel()) for leaf in numeric_leaves]
        checksums = jnp.concatenate([jnp.zeros((2, 0)), *parts], axis=1)
        words = jnp.asarray(np.frombuffer(digest, np.uint32))
        return Fingerprint(y, *results, words, checksums)

    def matches(self, other: "Fingerprint") -> Array:
        """Return whether both have the same data, and the same model up to rounding."""
        if self.checksums.shape != other.checksums.shape:
            return jnp.array(False)
        flags = [
            *map(is_equal_up_to_rounding, self[1:4], other[1:4]),
            jnp.array_equal(self.y, other.y, equal_nan=True),
            jnp.array_equal(self.digest, other.digest),
            match_checksums(self.checksums, other.checksums),
        ]
        return jnp.stack(flags).all()


def compute_checksums(vector: Array) -> Array:
    """Return checksums of `vector` in row 0, and their magnitudes in row 1.

    A short vector is its own checksum. A long one is reduced by sums with aperiodic weights.
    """
    # Distinct finite substitutes, so that NaN, inf and -inf differ from each other and from 0.
    vector = jnp.nan_to_num(lax.stop_gradient(vector), nan=0.5, posinf=1.5, neginf=-1.5)
    if vector.size <= _CHECKSUM_COUNT:
        return jnp.stack([vector, abs(vector)])
    rows = jnp.pad(vector, (0, -vector.size % _CHECKSUM_COUNT)).reshape(-1, _CHECKSUM_COUNT)
    weights = (np.arange(len(rows)) * np.sqrt(2) % 1 + 0.5) / len(rows)
    terms = rows * weights.astype(rows.dtype)[:, None]
    return jnp.stack([terms.sum(axis=0), abs(terms).sum(axis=0)])


def match_checksums(first: Array, second: Array) -> Array:
    """Return whether two results of `compute_checksums` are equal up to rounding."""
    return (abs(first[0] - second[0]) <= _TOLERANCE * first[1]).all()
