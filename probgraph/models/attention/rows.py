"""Checks of the arrays that have an entry for each row and position."""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.identity import require_lengths
from probgraph.models.checks import as_flags


def as_paddings(paddings: ArrayLike) -> Node:
    return as_flags(by_position(paddings, "paddings"), "paddings")


def as_ids(x: ArrayLike, name: str) -> Node:
    return by_position(integers(x, name), name)


def integers(x: ArrayLike, name: str) -> Node:
    x = pg.asarray(x)
    if x.dtype.kind not in "iu":
        raise TypeError(f"The {name} must be integers, not {x}.")
    return pg.astype(x, "int64")


def by_position(x: ArrayLike, name: str) -> Node:
    x = pg.asarray(x)
    if x.ndim != 2:
        raise pg.ShapeError(f"The {name} need the axes (batch, length), but are {x}.")
    return x


def alike(x: Node, other: Node, name: str) -> Node:
    """`x`, whose axes must be as long as the first ones of `other`."""
    for axis, (m, n) in enumerate(zip(x.shape, other.shape)):
        message = f"axis {axis} of the {name} must have the length {{}}, not {{}}"
        x = require_lengths(x, m == n, message, n, m)
    return x


def as_counts(lengths: ArrayLike, x: Node) -> Node:
    """How many of each row's positions in `x` are real: all, unless `lengths` says otherwise."""
    if lengths is None:
        return pg.full(x.shape[:1], x.shape[1], "int64")
    counts = integers(lengths, "lengths")
    if counts.ndim != 1:
        raise pg.ShapeError(f"The lengths need one entry for each row, but are {counts}.")
    return alike(counts, x, "lengths")
