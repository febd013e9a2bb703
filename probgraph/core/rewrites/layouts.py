"""Seeing through the ops that only lay an array out: transposes, new axes and broadcasts."""

from __future__ import annotations

import numpy as np

from probgraph.core.graph.leaves import Constant, constant
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_value, rebuild
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.creation import Iota
from probgraph.core.primitives.elementwise import equal
from probgraph.core.primitives.indexing import Index, Span
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import BroadcastTo, Transpose, expand_dims

WHOLE = Span(None, None, None)


def new_places(node: Node) -> list[int] | None:
    """Where a transpose, broadcast, index or reshape puts each axis, if it keeps them all whole."""
    op, (x, *lengths) = node.op, node.inputs
    if isinstance(op, Transpose):
        return [op.axes.index(i) for i in range(x.ndim)]
    if isinstance(op, BroadcastTo):
        return list(range(node.ndim - x.ndim, node.ndim))
    if isinstance(op, Index):
        items = [item for item in op.pattern if item is not Ellipsis]
        places = [i for i, item in enumerate(items) if item is not None]
        return places if all(items[i] == WHOLE for i in places) else None
    if x.ndim == 1 and node.type.shape.count(1) == node.ndim - 1:
        return [next(i for i, n in enumerate(node.type.shape) if n != 1)]
    places = []
    for i, (n, length) in enumerate(zip(node.type.shape, lengths)):
        old = x.shape[len(places)] if len(places) < x.ndim else None
        if old is length or (isinstance(old, int) and old == n):
            places.append(i)
        elif n != 1:
            return None
    return places if len(places) == x.ndim else None


def unbroadcast(x: Node, ndim: int) -> Node:
    """x without the broadcasts that it was computed from. It is a scalar, or has `ndim` axes."""

    def is_followed(node: Node) -> bool:
        adds_axes = isinstance(node.op, Index) and new_places(node) is not None
        return adds_axes or isinstance(node.op, Elementwise | Cast | BroadcastTo)

    def padded(node: Node, ndim: int) -> Node:
        return expand_dims(node, range(ndim - node.ndim)) if node.ndim else node

    new: dict[Node, Node] = {}
    for node in toposort([x], stop=lambda node: not is_followed(node)):
        value = node.op.value if node.ndim and isinstance(node.op, Constant) else None
        if value is not None and value.size and (value == value.flat[0]).all():
            new[node] = constant(value.flat[0])
        elif not is_followed(node):
            new[node] = node
        elif isinstance(node.op, Elementwise | Cast):
            new[node] = rebuild(node, [new[each] for each in node.inputs])
        else:
            inner = padded(new[node.inputs[0]], node.inputs[0].ndim)
            new[node] = node.op(inner) if isinstance(node.op, Index) and inner.ndim else inner
    return padded(new[x], ndim)


def is_identity(x: Node) -> bool:
    """Whether x is an identity matrix, of numbers or of booleans. Its size may be unknown."""
    if x.ndim != 2:
        return False
    if (value := known_value(x)) is not None:
        return np.array_equal(value, np.eye(len(value)))
    x = x.inputs[0] if isinstance(x.op, Cast) else x
    if x.op is not equal or not isinstance((index := x.inputs[1]).op, Iota):
        return False
    return any(x.inputs[0] is rows for rows in (index[:, None], index[:, None] + 0))
