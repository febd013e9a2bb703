"""How large the terms of a formula are, which tells a small result from rounding error."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.elementwise import (
    MASK,
    SELECT,
    abs,
    add,
    divide,
    isfinite,
    multiply,
    negative,
    subtract,
    where,
)
from probgraph.core.primitives.identity import Identity
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import broadcast_to
from probgraph.core.solvers.states import largest


def magnitudes(outputs: Sequence[Node], sources: Sequence[Node]) -> list[Node]:
    """For each output, what it would be if no terms cancelled: |a| + |b| for a - b.

    Rounding the sources, and what is computed from them, changes it by about eps times this.
    """
    order = toposort(outputs)
    varying = dependents(order, sources)
    found: dict[Node, Node] = {}
    for node in order:
        if node.type.is_inexact and not node.type.parts:
            is_computed = node in varying and node.inputs
            found[node] = _magnitude(node, found, varying) if is_computed else abs(node)
    return [where(isfinite(found[x]), found[x], 0) for x in outputs]


def _magnitude(node: Node, found: dict[Node, Node], varying: set[Node]) -> Node:
    op, sizes = node.op, [found.get(x, x) for x in node.inputs]
    if op is negative or isinstance(op, Identity):
        return sizes[0]
    if op is add or op is subtract:
        return add(*sizes)
    if op is divide:
        return sizes[0] / abs(node.inputs[1])
    is_linear = op.moves_entries or isinstance(op, Contract | reductions.Sum)
    if op in (multiply, SELECT, MASK) or (is_linear and node.dtype.kind == "f"):
        return abs(op(*sizes)) if is_linear else op(*sizes)
    if not isinstance(op, Elementwise):
        return broadcast_to(largest([abs(node)]), node.shape)
    terms = [
        abs(partial(astype(found[x], node.dtype), node, *node.inputs))
        for partial, x in zip(op.partials, node.inputs)
        if partial and x in varying and x in found
    ]
    return functools.reduce(add, terms, abs(node))
