"""Triangular matrices on the last two axes. A bad matrix gives NaN here, never an exception."""

from __future__ import annotations

import math
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_length
from probgraph.core.primitives.custom_gradient import with_gradient
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.linalg.matrices import (
    Cholesky,
    SolveTriangular,
    cholesky_vjp,
    solve_with,
)
from probgraph.core.primitives.linalg.roots import GramRoot


def cholesky(matrix: Node) -> Node:
    return Cholesky(checked=False)(matrix)


def as_cholesky(factor: Node, matrix: Node) -> Node:
    """A factor that was found some other way, with the derivatives of `cholesky(matrix)`."""
    return with_gradient(pg.stop_gradient(factor), [matrix], lambda g, y, _: cholesky_vjp(y, g))


def cholesky_from_root(matrix: Node, root: Node) -> Node:
    """The factor of the matrix A A', found from A so as not to square its condition number."""
    return as_cholesky(GramRoot()(root), matrix)


def diagonal(matrix: Node) -> Node:
    return pg.diagonal(matrix, 0, -2, -1)


def log_diagonal_sum(factor: Node) -> Node:
    """log det L, which is half of log det L L'."""
    return pg.sum(pg.log(diagonal(factor)), -1)


def identity_like(matrix: Node) -> Node:
    return pg.eye(matrix.shape[-1], dtype=matrix.dtype)


def gram(factor: Node) -> Node:
    """L L'."""
    return factor @ factor.mT


def sandwich(outer: Node, inner: Node) -> Node:
    """A B A'."""
    return outer @ inner @ outer.mT


def times(matrix: Node, vector: Node) -> Node:
    """A x, for batches of each."""
    return pg.einsum("...ij,...j->...i", matrix, vector)


def solve(factor: Node, matrix: Node, *, transposed: bool = False) -> Node:
    """X with L X = B, or with L' X = B."""
    return solve_with(SolveTriangular(True, transposed, checked=False), factor, matrix)


def solve_vector(factor: Node, vector: Node, *, transposed: bool = False) -> Node:
    """`solve` for vectors. Leading axes that the factors lack become columns, not copies of L."""
    extra = vector.ndim - (factor.ndim - 1)
    if extra <= 0:
        return solve(factor, vector[..., None], transposed=transposed)[..., 0]
    leading = vector.shape[:extra]
    columns = pg.moveaxis(vector.reshape((math.prod(leading), *vector.shape[extra:])), 0, -1)
    solved = pg.moveaxis(solve(factor, columns, transposed=transposed), -1, 0)
    return solved.reshape((*leading, *solved.shape[1:]))


def triangle_size(side: Any) -> Any:
    """How many entries lie on or below the diagonal."""
    return side * (side + 1) // 2


def triangle_side(size: Any) -> Any:
    """The inverse of `triangle_size`."""
    side = _row_of(pg.asarray(size))
    message = "{} numbers do not fill a triangle, which takes 1, 3, 6, 10, ..."
    side = require(side, triangle_size(side) == size, message, size)
    return known_length(side) if side.is_constant else side


def fill_triangle(x: Node, *, strict: bool = False) -> Node:
    """The lower triangular matrix that holds x row by row; if `strict`, below its diagonal."""
    size = x.shape[-1]
    column = pg.arange(triangle_side(size) + int(strict))
    row = column[:, None] - int(strict)
    padded = pg.concatenate([x, pg.zeros((*x.shape[:-1], 1), x.dtype)], -1)
    return padded[..., pg.where(column <= row, triangle_size(row) + column, size)]


def read_triangle(matrix: Node, *, strict: bool = False) -> Node:
    """The inverse of `fill_triangle`."""
    place = pg.arange(triangle_size(matrix.shape[-1] - int(strict)))
    row = _row_of(place)
    return matrix[..., row + int(strict), place - triangle_size(row)]


def _row_of(place: Node) -> Node:
    # The row starts where 8 place + 1 is a square. Half a step more keeps rounding off that edge.
    return pg.astype((pg.sqrt(8 * place + 5) - 1) / 2, "int64")
