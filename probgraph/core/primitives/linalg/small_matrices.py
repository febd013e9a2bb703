"""Factorisations and solves of small real matrices, as plain arithmetic on JAX arrays.

A call to LAPACK takes longer than the work at this size, and stops XLA from making any loop
around it one kernel. Each function takes batches, and does one column in each step of a loop.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

MAX_SIDE = 32

_row = functools.partial(lax.dynamic_index_in_dim, axis=-2, allow_negative_indices=False)
_column = functools.partial(lax.dynamic_index_in_dim, axis=-1, allow_negative_indices=False)


def is_small(a: Any) -> bool:
    return 0 < a.shape[-1] <= MAX_SIDE and a.dtype.kind == "f"


def with_row(a: Any, row: Any, i: Any) -> Any:
    return lax.dynamic_update_index_in_dim(a, row, i, a.ndim - 2, allow_negative_indices=False)


def cholesky(a: Any) -> Any:
    """The lower factor of the symmetric part, or NaN throughout if there is none."""
    n, a = a.shape[-1], (a + a.mT) / 2

    def step(j: Any, upper: Any) -> Any:
        rest = _row(a, j) - jnp.sum(_column(upper, j) * upper, -2, keepdims=True)
        row = rest / jnp.sqrt(_column(rest, j))
        return with_row(upper, jnp.where(np.arange(n) >= j, row, 0), j)

    upper = lax.fori_loop(0, n, step, jnp.zeros_like(a))
    return jnp.where(upper[..., -1:, -1:] > 0, upper.mT, np.nan)  # a NaN reaches the last entry


def solve_triangular(a: Any, b: Any, lower: bool, unit_diagonal: bool = False) -> Any:
    n = a.shape[-1]

    def step(k: Any, x: Any) -> Any:
        i = k if lower else n - 1 - k
        row = _row(a, i)
        known = np.arange(n)[:, None] < i if lower else np.arange(n)[:, None] > i
        rest = _row(b, i) - jnp.sum(jnp.where(known, row.mT, 0) * x, -2, keepdims=True)
        return with_row(x, rest if unit_diagonal else rest / _column(row, i), i)

    return lax.fori_loop(0, n, step, jnp.zeros_like(b))


def _eliminate(rows: Any) -> tuple[Any, Any]:
    """Gaussian elimination of [A B] with partial pivoting, and the sign of the permutation."""
    n = rows.shape[-2]
    index = np.arange(n)[:, None]

    def step(j: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        rows, sign = state
        best = jnp.argmax(jnp.where(index >= j, jnp.abs(_column(rows, j)), -1), -2, keepdims=True)
        chosen = jnp.sum(jnp.where(index == best, rows, 0), -2, keepdims=True)
        rows, pivot = jnp.where(index == best, _row(rows, j), rows), _column(chosen, j)
        reduced = rows - _column(rows, j) / jnp.where(pivot == 0, 1, pivot) * chosen
        rows = with_row(jnp.where(index > j, reduced, rows), chosen, j)
        return rows, jnp.where(best[..., 0, 0] == j, sign, -sign)

    return lax.fori_loop(0, n, step, (rows, jnp.ones(rows.shape[:-2], rows.dtype)))


def solve(a: Any, b: Any) -> Any:
    rows, _ = _eliminate(jnp.concatenate([a, b], -1))
    return solve_triangular(rows[..., : a.shape[-1]], rows[..., a.shape[-1] :], lower=False)


def slogdet(a: Any) -> tuple[Any, Any]:
    rows, sign = _eliminate(jnp.asarray(a))
    pivots = jnp.sum(jnp.where(np.eye(a.shape[-1], dtype=bool), rows, 0), -1)
    return sign * jnp.prod(jnp.sign(pivots), -1), jnp.sum(jnp.log(jnp.abs(pivots)), -1)
