"""Helpers for traced kernels: indexing without a test for negative rows, and SplitMix64."""

from __future__ import annotations

import numpy as np
from jax import Array, lax


def read(rows: Array, index: Array | int) -> Array:
    return lax.dynamic_index_in_dim(rows, index, 0, False, allow_negative_indices=False)


def put(rows: Array, index: Array, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(rows, row, index, 0, allow_negative_indices=False)


def write(rows: Array, index: Array, *pieces: Array) -> Array:
    """Fill a row with `pieces`, in place. XLA would not vectorise their concatenation."""
    column = 0
    for piece in pieces:
        block = lax.reshape(piece, (1, piece.size))
        rows = lax.dynamic_update_slice(rows, block, (index, column), allow_negative_indices=False)
        column += piece.size
    return rows


STRIDE = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio


def mix(z: Array) -> Array:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
