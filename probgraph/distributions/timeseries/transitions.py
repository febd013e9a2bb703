"""Products with a transition matrix that skip the entries which its formula makes zero."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import BatchContext, Batched, Node, toposort
from probgraph.core.graph.traversal import known_value, rebuild
from probgraph.core.graph.types import Type
from probgraph.core.primitives.foreign import NumpyOp
from probgraph.core.primitives.identity import Identity

_MAX_WIDTH = 4  # with more entries in each row, the dense product is as fast
_ROW_COST = 2  # of one dense row, where an entry in every row costs 1


def possible_entries(matrix: Node) -> np.ndarray | None:
    """Where a matrix may be other than zero, in any member of its batch. None if it has no size.

    It follows zeros through the sums, products and moves by which a matrix is put together.
    """

    def is_opaque(x: Node) -> bool:
        keeps_zeros = x.op.moves_entries or x.op in (pg.add, pg.multiply)
        operands = x.inputs[:1] if isinstance(x.op, Identity) else x.inputs
        is_fixed = all(y.is_constant or (y.type.is_inexact and y.type.is_static) for y in operands)
        return x.is_constant or not (keeps_zeros and is_fixed)

    if not matrix.type.is_static:
        side = matrix.type.shape[-1]
        return None if side is None else np.ones((side, side), bool)
    masks: dict[Node, Node] = {}
    for x in toposort([matrix], stop=is_opaque):
        if not (x.type.is_inexact and x.type.is_static):
            continue
        if is_opaque(x):
            mask = known_value(x) != 0 if x.is_constant else np.ones(x.shape)
            masks[x] = pg.constant(np.asarray(mask, x.dtype))
        elif isinstance(x.op, Identity):
            masks[x] = masks[x.inputs[0]]
        else:
            masks[x] = rebuild(x, [masks.get(y, y) for y in x.inputs])
    mask = np.asarray(known_value(masks[matrix]))
    return np.asarray(mask.any(tuple(range(matrix.ndim - 2))))


@dataclass(frozen=True)
class TakeRows(NumpyOp):
    """x[..., rows, :] for a row in place of each. Unlike an index, it is a part of the program."""

    rows: tuple[int, ...]
    costly = False

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def compute(self, xp: Any, *args: Any) -> Any:
        return xp.take(args[0], np.array(self.rows), -2, mode="clip")

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return self(inputs[0].node)


class Transition(NamedTuple):
    """A matrix F, with the places at which it may be other than zero, or None for anywhere."""

    matrix: Node
    entries: np.ndarray | None

    @property
    def mT(self) -> Transition:
        return Transition(self.matrix.mT, None if self.entries is None else self.entries.T)

    def __matmul__(self, x: Node) -> Node:
        """F X. Short rows gather the rows of X that they need, and any long ones are dense."""
        if self.entries is None:
            return self.matrix @ x
        counts, rows = self.entries.sum(1), np.arange(len(self.entries))
        costs = {k: k + _ROW_COST * np.sum(counts > k) for k in range(1, _MAX_WIDTH + 1)}
        width = min(costs, key=costs.__getitem__)
        if costs[width] > len(rows) / 2:
            return self.matrix @ x
        columns = np.argsort(~self.entries, axis=1, kind="stable").T[:width]
        terms = [self.matrix[..., rows, j, None] * TakeRows(tuple(j.tolist()))(x) for j in columns]
        product = sum(terms[1:], terms[0])
        for i in np.flatnonzero(counts > width).tolist():
            row = pg.sum(self.matrix[..., i, :, None] * x, -2, keepdims=True)
            product = pg.where(rows[:, None] == i, row, product)
        return product

    def times(self, vector: Node) -> Node:
        return (self @ vector[..., None])[..., 0]

    def sandwich(self, symmetric: Node) -> Node:
        """F P F'."""
        return self @ (self @ symmetric).mT
