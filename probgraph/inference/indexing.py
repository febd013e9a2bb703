"""Rows of an array in traced code, without the test for a negative index that JAX would add."""

from __future__ import annotations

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
