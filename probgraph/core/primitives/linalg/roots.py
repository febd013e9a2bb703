"""Triangular square roots of real covariances that may be singular.

A root is a lower triangular L with L L' equal to the covariance. Where a variable is fixed by the
earlier ones, its column is zero. For small matrices both ops are plain arithmetic, which keeps a
sampler one kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax

from probgraph.core.graph.node import Node
from probgraph.core.graph.types import Type
from probgraph.core.primitives.foreign import NumpyOp
from probgraph.core.primitives.linalg.matrices import MatrixOp
from probgraph.core.primitives.linalg.small_matrices import MAX_SIDE, with_row


@dataclass(frozen=True)
class GramRoot(NumpyOp, MatrixOp):
    """A -> the root of A A', without forming that product, which would lose half of the digits."""

    def infer(self, *inputs: Node) -> Type:
        *batch, rows, _ = inputs[0].type.shape
        return inputs[0].type.with_shape((*batch, rows, rows))

    def compute(self, xp: Any, *args: Any) -> Any:
        return _gram_root(xp, args[0])


@dataclass(frozen=True)
class SemidefiniteRoot(NumpyOp, MatrixOp):
    """The root of a positive semidefinite matrix, by Cholesky's method with diagonal pivoting."""

    def compute(self, xp: Any, *args: Any) -> Any:
        (a,) = args
        n, index = a.shape[-1], np.arange(a.shape[-1])
        on = index[:, None] == index
        variances = xp.sum(xp.where(on, a, 0), -1)

        def step(j: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
            rest, root = state
            left = xp.sum(xp.where(on, rest, 0), -1)
            shares = left / xp.where(variances > 0, variances, 1)
            is_best = index == xp.argmax(shares, -1)[..., None]
            is_best &= shares > 2 * n * np.finfo(a.dtype).eps
            pivot = xp.sum(xp.where(is_best, left, 0), -1)[..., None, None]
            column = xp.sum(xp.where(is_best[..., None, :], rest, 0), -1, keepdims=True)
            column = column / xp.sqrt(xp.where(pivot > 0, pivot, 1))
            is_done = is_best[..., None] | is_best[..., None, :]
            rest = xp.where(is_done, 0, rest - column * column.mT)
            return rest, xp.where(index == j, column, root)

        return _gram_root(xp, _repeat(xp, n, step, ((a + a.mT) / 2, xp.zeros_like(a)))[1])


def _gram_root(xp: Any, a: Any) -> Any:
    """Modified Gram-Schmidt on the rows, which is backward stable row by row (Björck 1967).

    LAPACK's QR of A' below a block of zeros is the same method (Björck and Paige 1992).
    """
    n = a.shape[-2]
    index, zeros = np.arange(n), xp.zeros((*a.shape[:-1], n), a.dtype)

    def column(x: Any, j: Any) -> Any:
        if xp is np:
            return x[..., j, None]
        return lax.dynamic_index_in_dim(x, j, -1, allow_negative_indices=False)

    def step(j: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        rest, upper = state
        products = xp.sum(rest * column(rest, j), -2, keepdims=True)
        square = column(products, j)
        rest = rest - products / xp.where(square == 0, 1, square) * column(rest, j)
        if xp is np:
            return rest, np.where(index[:, None] == j, products, upper)
        return rest, with_row(upper, products, j)

    if n > MAX_SIDE:
        upper = xp.linalg.qr(xp.concatenate([zeros, a.mT], -2), mode="r")
        return upper.mT * xp.sign(xp.diagonal(upper, 0, -2, -1))[..., None, :]
    lower = _repeat(xp, n, step, (a.mT, zeros))[1].mT
    squares = xp.sum(xp.where(index[:, None] == index, lower, 0), -2, keepdims=True)
    return xp.where(index[:, None] >= index, lower / xp.sqrt(xp.where(squares == 0, 1, squares)), 0)


def _repeat(xp: Any, count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if xp is not np and count > 1:
        return lax.fori_loop(0, count, step, state)
    for j in range(count):
        state = step(j, state)
    return state
