"""`Contract`, the one op behind all matrix products. Its derivatives are that op again."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax

from probgraph.core.graph.node import ArrayLike, BatchContext, Batched, Collective, Node, Op
from probgraph.core.graph.types import ShapeError, Type, common_length
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.shapes import broadcast_shapes, broadcast_to
from probgraph.core.runtime import xla

Labels = tuple[int, ...]

# XLA hands a product of two matrices to a library. A call takes as long as this many
# multiplications, and stops the loop around it from being one kernel.
_MAX_INLINE_PRODUCTS = 4000
_MAX_SERIAL_PRODUCTS = 2 * 10**6  # beyond this, the library's speed pays for a split kernel
_ROWS_PER_PASS = 8  # few enough that LLVM unrolls the sum over them


@dataclass(frozen=True)
class Contract(Op):
    """result[out] = sum of a[left] * b[right] over the labels that are not in `out`.

    Each label stands in at least two of the three lists, and at most once in each.
    """

    left: Labels
    right: Labels
    out: Labels
    costly = True

    def infer(self, *inputs: Node) -> Type:
        a, b = inputs
        lengths = dict(zip(self.left, a.type.shape))
        for label, length in zip(self.right, b.type.shape):
            lengths[label] = common_length([lengths.get(label), length], "paired axes")
        return Type(tuple(lengths[i] for i in self.out), a.dtype, a.type.weak and b.type.weak)

    def lower(self, node: Node, *args: Any) -> Any:
        lengths = dict(zip(self.left + self.right, args[0].shape + args[1].shape))
        products = math.prod(lengths.values())
        if not products or node.dtype.kind != "f":
            return self._by_library(*args)
        if products <= _MAX_INLINE_PRODUCTS and len(self.out) > 1:
            return self._inline(lengths, *args)
        sides = sorted(zip((self.left, self.right), args), key=lambda side: side[1].ndim)
        (own, a), (other, b) = sides
        is_plain = b.ndim == 2 and len(set(own) & set(other)) == 1 and len(self.out) == a.ndim
        if is_plain and xla.is_serial() and (a.ndim == 1 or products <= _MAX_SERIAL_PRODUCTS):
            return self._by_rows(own, a, other, b)
        return self._by_library(*args)

    def _by_rows(self, own: Labels, a: Any, other: Labels, b: Any) -> Any:
        """The product of a vector or a matrix with the matrix `b`, within one serial kernel."""
        if a.ndim == 1:
            return serial_matvec(b, a, transpose=other[1] in self.out)
        if b.shape[0] > b.shape[1]:  # SIMD code runs along the last axis
            other, b = other[::-1], b.T
        own, a = (own, a) if own[0] in self.out else (own[::-1], a.T)
        rows = lax.map(lambda row: serial_matvec(b, row, transpose=other[1] in self.out), a)
        return rows if own[0] == self.out[0] else rows.T

    def _inline(self, lengths: dict[int, int], *args: Any) -> Any:
        """As products and sums, which XLA fuses with their neighbours."""
        summed = [i for i in lengths if i not in self.out]
        is_along_rows = len(summed) == 1 and self.left[-1:] == self.right[-1:] == (summed[0],)
        labels = (
            [*self.out, *summed]
            if is_along_rows and lengths[summed[0]] > 16
            else [*summed, *self.out]
        )
        shape = [lengths[i] for i in labels]
        factors = []
        for x, own in zip(args, (self.left, self.right)):
            places = [labels.index(i) for i in own]
            ordered = lax.transpose(x, np.argsort(places).tolist())
            factors.append(lax.broadcast_in_dim(ordered, shape, sorted(places)))
        return lax.reduce_sum(lax.mul(*factors), [labels.index(i) for i in summed])

    def _by_library(self, *args: Any) -> Any:
        shared = [i for i in self.left if i in self.right]
        batch = [i for i in shared if i in self.out]
        summed = [i for i in shared if i not in self.out]
        sides = list(zip((self.left, self.right), args))
        # Order the operands as the result does, where that saves a transpose.
        if next((i for i in self.out if i not in batch), None) in self.right:
            sides.reverse()
        (first, a), (second, b) = sides
        numbers: Any = [
            ([first.index(i) for i in group], [second.index(i) for i in group])
            for group in (summed, batch)
        ]
        product = lax.dot_general(a, b, numbers, precision=lax.Precision.HIGHEST)
        order = batch + [i for i in first + second if i not in shared]
        return lax.transpose(product, [order.index(i) for i in self.out])

    def evaluate(self, node: Node, *args: Any) -> Any:
        return np.einsum(args[0], self.left, args[1], self.right, self.out, optimize=True)

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        a, b = node.inputs
        return [
            contract(g, self.out, b, self.right, self.left) if wanted[0] else None,
            contract(a, self.left, g, self.out, self.right) if wanted[1] else None,
        ]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        a, b = inputs
        left, right = ["batch"] * a.batched + [*self.left], ["batch"] * b.batched + [*self.right]
        return contract(a.node, left, b.node, right, ["batch", *self.out])

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        label = (self.left, self.right)[position][axis]
        return self.out.index(label) if label in self.out else Collective.ALL_REDUCE


def serial_matvec(matrix: Any, vector: Any, transpose: bool = False) -> Any:
    """A v or A' v of traced arrays, in forms that become SIMD code which reads A row by row.

    Within one kernel, XLA's own product is a chain of scalar additions, up to ten times slower.
    """
    if not transpose:
        vector = lax.optimization_barrier(vector)  # or it is computed again for every row
        return lax.reduce_sum(matrix * lax.broadcast_in_dim(vector, matrix.shape, (1,)), (1,))

    def combine_rows(start: Any, count: int) -> Any:
        weights, rows = (
            lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False)
            for x in (vector, matrix)
        )
        return lax.reduce_sum(rows * lax.broadcast_in_dim(weights, rows.shape, (0,)), (0,))

    def add_pass(number: Any, total: Any) -> Any:
        return total + combine_rows(rest + number * _ROWS_PER_PASS, _ROWS_PER_PASS)

    if len(matrix) <= 4 * _ROWS_PER_PASS:
        return combine_rows(0, len(matrix))
    passes, rest = divmod(len(matrix), _ROWS_PER_PASS)
    return lax.fori_loop(0, passes, add_pass, combine_rows(0, rest))


def contract(
    a: ArrayLike,
    left: Sequence[Hashable],
    b: ArrayLike,
    right: Sequence[Hashable],
    out: Sequence[Hashable],
) -> Node:
    """Apply `Contract` with labels of any kind, numbered so that equal products are one node."""
    number = {label: i for i, label in enumerate(dict.fromkeys([*left, *right]))}
    op = Contract(*(tuple(number[label] for label in labels) for labels in (left, right, out)))
    return op(*promote(a, b))


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Node:
    """The matrix product over the last two axes, broadcast over the others."""
    a, b = promote(x1, x2)
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul needs at least one axis on each side, but got {a} and {b}.")
    if a.ndim > 2 and b.ndim > 2:
        common = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (broadcast_to(x, common + x.shape[-2:]) for x in (a, b))
    rows, columns = ["row"] * (a.ndim > 1), ["column"] * (b.ndim > 1)
    left, right = [*range(a.ndim - 2), *rows, "sum"], [*range(b.ndim - 2), "sum", *columns]
    return contract(a, left, b, right, [*range(max(a.ndim, b.ndim) - 2), *rows, *columns])
