"""Products of a constant SciPy sparse matrix and a node, in time linear in its stored entries.

A product is a gather, a multiplication and a sum into rows, so it needs no rules of its own.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import INT, ShapeError
from probgraph.core.primitives import contraction, elementwise
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.identity import require_lengths


@dataclass(frozen=True, eq=False)
class ScaledMatrix:
    """A scalar node times a sparse matrix, which Python computes first in `rho * W @ x`."""

    scale: Node
    matrix: Any
    __array_ufunc__ = None  # so that arrays and nodes leave their operators to this class

    def __matmul__(self, other: ArrayLike) -> Node:
        return self.scale * matmul(self.matrix, other)

    def __rmatmul__(self, other: ArrayLike) -> Node:
        return self.scale * matmul(other, self.matrix)

    def __mul__(self, other: ArrayLike) -> ScaledMatrix:
        return ScaledMatrix(self.scale * _as_scalar(other), self.matrix)

    __rmul__ = __mul__


def is_sparse(value: object, kind: str | None = None) -> bool:
    """Whether it is a SciPy sparse object, which it cannot be until they have been imported."""
    module = sys.modules.get("scipy.sparse")
    kinds = [kind] if kind else ["sparray", "spmatrix"]
    return module is not None and any(isinstance(value, getattr(module, x, ())) for x in kinds)


def is_sparse_product(caller: FrameType) -> bool:
    """Whether SciPy is converting the right operand of a sparse `@` or `*` to an array.

    It ignores `__array_ufunc__`, and defers to that operand only if the result is a 0-d object.
    """
    is_scipy = caller.f_globals.get("__name__", "").startswith("scipy.sparse._")
    return is_scipy and any(word in caller.f_code.co_name for word in ("matmul", "multiply"))


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Node:
    """The matrix product over the last two axes, broadcast over the others.

    Either side may be a SciPy sparse matrix or array, which stays sparse.
    """
    if is_sparse(x1):
        return _contract(x1, as_node(x2), -min(as_node(x2).ndim, 2))
    if is_sparse(x2):
        return _contract(x2.T, as_node(x1), -1)
    return contraction.matmul(x1, x2)


def multiply(x1: ArrayLike, x2: ArrayLike) -> Node | ScaledMatrix:
    """The operator `*`, which as in SciPy is a matrix product for its classes named `*_matrix`."""
    for matrix, other in (x1, x2), (x2, x1):
        if is_sparse(matrix, "spmatrix") and other.ndim:
            return matmul(x1, x2)
        if is_sparse(matrix):
            return ScaledMatrix(_as_scalar(other), matrix)
    return elementwise.multiply(x1, x2)


def _as_scalar(value: ArrayLike) -> Node:
    if (x := as_node(value)).ndim:
        raise TypeError(
            f"A sparse array cannot be multiplied entry by entry with {x}. Use @ for the matrix "
            "product, or else convert it with .toarray()."
        )
    return x


def _contract(matrix: Any, x: Node, axis: int) -> Node:
    """The sum over j of matrix[i, j] x[..., j, ...], with i in the place of j at `axis` < 0."""
    if not x.ndim or matrix.ndim > 2:
        raise ShapeError(f"Cannot multiply a sparse array of shape {matrix.shape} and {x}.")
    entries = matrix.reshape(1, -1).tocoo() if matrix.ndim == 1 else matrix.tocoo()
    (count, width), after = entries.shape, (slice(None),) * (-1 - axis)
    message = "a sparse matrix with {} entries along the summed axis meets an array with {}"
    x = require_lengths(x, x.shape[axis] == width, message, width, x.shape[axis])
    values, x = promote(entries.data.reshape(-1, *[1] * len(after)), x)
    shape = [*x.shape]
    shape[axis] = count
    terms = values * x[..., entries.col.astype(INT), *after]
    sums = zeros(shape, terms.dtype).at[..., entries.row.astype(INT), *after].add(terms)
    # Naming each row ties the result to these rows: a prediction would give new ones a sum of zero.
    return sums[..., np.arange(count) if matrix.ndim == 2 else 0, *after]
