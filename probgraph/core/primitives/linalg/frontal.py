"""The frontal method (Irons 1970) for a sparse symmetric positive definite matrix A = L D L'.

Columns are eliminated one at a time. A column is *in the front* from the first step that reads it
to its own, and meanwhile has one of F slots. The pending updates then fit in a dense F by F matrix,
so n columns cost n F² operations, in one loop whose code does not grow with n.

A matrix has the shape (..., n, F): row t has the entries of column t, each in the slot of its other
column. `slots[t]` is the slot of column t itself, and `members[t]` has the column in each slot.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from jax import lax

from probgraph.core.graph.node import BatchContext, Batched, Node, PortableOp
from probgraph.core.graph.types import Type
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.elementwise import where


class FrontalOp(PortableOp):
    """The base of ops on two arrays with the same leading axes, or one, and then constant slots."""

    costly = True

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return self(*(x.full(batch.length) if x.node.type.is_inexact else x.node for x in inputs))


@dataclass(frozen=True)
class Eliminate(FrontalOp):
    """(A, slots) -> L D."""

    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        rows, slots = args
        places = np.arange(rows.shape[-1], dtype=slots.dtype)

        # A step begins with the last step's update, which XLA can then make in place.
        def step(state: Any, slot: Any, row: Any) -> Any:
            front, column, scaled, kept = state
            front = front * (kept[:, None] * kept) - scaled[..., None] * column[..., None, :]
            row = row + _read(front, slot, -2)
            column, kept = xp.where(places == slot, 0, row), (places != slot).astype(row.dtype)
            return (front, column, column / _read(row, slot, -1)[..., None], kept), row

        front, empty = _empty_front(xp, rows)
        return _scan(xp, step, (front, empty, empty, xp.zeros(len(places))), slots, rows)

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        slots = node.inputs[1]
        doubled = _EliminateBack()(split_factor(node, slots)[0], g, slots)
        return [where(_is_own(slots, node), doubled / 2, doubled)]


@dataclass(frozen=True)
class _EliminateBack(FrontalOp):
    """(L, the cotangent of L D, slots) -> the cotangent of A, with its diagonal doubled.

    For log det A, this is the recursion of Takahashi, Fagan and Chen (1973) for entries of A⁻¹.
    """

    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        lower, cotangent, slots = args
        places = np.arange(lower.shape[-1], dtype=slots.dtype)

        def step(state: Any, slot: Any, column: Any, g: Any) -> Any:
            front, last, last_slot = state
            front = _write(_write(front, last, last_slot, -2), last, last_slot, -1)
            pulled = _dot(front, column[..., None, :])[..., 0]
            row = xp.where(places == slot, 2 * g + _dot(column, pulled), g - pulled)
            return (front, row, slot), row

        first = *_empty_front(xp, lower), slots[0]
        return _scan(xp, step, first, slots, lower, cotangent, reverse=True)


@dataclass(frozen=True)
class Substitute(FrontalOp):
    """(b, L, slots, members) -> x with L x = b, or with L' x = b."""

    transposed: bool

    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        b, lower, slots, _ = args
        places = np.arange(lower.shape[-1], dtype=slots.dtype)

        def forward(pending: Any, slot: Any, column: Any, entry: Any) -> Any:
            x = entry + _read(pending, slot, -1)[..., None]
            return xp.where(places == slot, 0, pending - column * x), x

        def backward(known: Any, slot: Any, column: Any, entry: Any) -> Any:
            x = entry - _dot(column, known)
            return xp.where(places == slot, x, known), x

        step, first = backward if self.transposed else forward, _empty_front(xp, lower)[1]
        return _scan(xp, step, first, slots, lower, b[..., None], reverse=self.transposed)[..., 0]

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        *_, members = node.inputs
        pulled = Substitute(not self.transposed)(g, *node.inputs[1:])
        by_column, by_row = (pulled, node) if self.transposed else (node, pulled)
        return [pulled, -by_column[..., None] * by_row[..., members]]


def split_factor(factor: Node, slots: Node) -> tuple[Node, Node]:
    """L without its unit diagonal, and the diagonal of D, from L D."""
    is_own = _is_own(slots, factor)
    pivots = where(is_own, factor, 0).sum(-1)
    return where(is_own, 0, factor * (1 / pivots)[..., None]), pivots


def _is_own(slots: Node, matrix: Node) -> Node:
    return slots[:, None] == arange(matrix.shape[-1])


def _empty_front(xp: ModuleType, matrix: Any) -> tuple[Any, Any]:
    *batch, _, width = matrix.shape
    return xp.zeros((*batch, width, width)), xp.zeros((*batch, width))


def _dot(a: Any, b: Any) -> Any:
    return (a * b).sum(-1, keepdims=True)


def _read(x: Any, place: Any, axis: int) -> Any:
    if isinstance(x, np.ndarray):
        return x.take(place, axis)
    return lax.dynamic_index_in_dim(x, place, x.ndim + axis, False, allow_negative_indices=False)


def _write(x: Any, row: Any, place: Any, axis: int) -> Any:
    if isinstance(x, np.ndarray):
        np.moveaxis(x, axis, 0)[place] = row
        return x
    return lax.dynamic_update_index_in_dim(
        x, row, place, x.ndim + axis, allow_negative_indices=False
    )


def _scan(
    xp: ModuleType,
    step: Callable[..., Any],
    state: Any,
    slots: Any,
    *rows: Any,
    reverse: bool = False,
) -> Any:
    """The outputs of `step(state, slot, *row) -> (state, output)` along the last axis but one."""
    sequences = slots, *(xp.moveaxis(x, -2, 0) for x in rows)
    if xp is not np:
        _, outputs = lax.scan(lambda s, row: step(s, *row), state, sequences, reverse=reverse)
        return xp.moveaxis(outputs, 0, -2)
    order, found = slice(None, None, -1 if reverse else 1), []
    for row in zip(*(x[order] for x in sequences)):
        state, output = step(state, *row)
        found.append(output)
    return np.stack(found[order], -2)
