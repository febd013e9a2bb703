"""Which entries of a cotangent are zero by the way that it was built.

One that is merely zero at the point says nothing of its neighbourhood. In V log(w) V' at the
identity the cotangent of V is zero, yet the whole derivative comes from its ratio to a gap.
"""

from __future__ import annotations

from collections.abc import Mapping

from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives import elementwise as ops
from probgraph.core.primitives.backward import Cotangent
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.creation import ones
from probgraph.core.primitives.indexing import Index, Update
from probgraph.core.primitives.shapes import BroadcastTo, Reshape, SumTo, Transpose, broadcast_to


def possibly_nonzero(flow: Cotangent) -> Node | None:
    """Booleans that are false where an index, mask or constant makes a flow zero, if any does."""
    g = flow.value if flow.live is None else ops.masked(flow.live, flow.value)
    found: dict[Node, Node] = {}
    for node in toposort([g], stop=lambda x: not _linear_operands(x)):
        if (entries := _entries(node, found)) is not None:
            found[node] = broadcast_to(entries, node.shape)
    return found.get(g)


def _linear_operands(node: Node) -> int:
    """How many of its first operands the node's zeros can be worked out from."""
    op = node.op
    if node.is_constant or not node.type.is_inexact:
        return 0
    if isinstance(op, Update | Contract) or op in (ops.add, ops.subtract, ops.multiply, ops.MASK):
        return 2
    moves = isinstance(op, Index | BroadcastTo | Reshape | SumTo | Transpose)
    return int(moves or op in (ops.divide, ops.negative, ops.CONJ))


def _entries(node: Node, found: Mapping[Node, Node]) -> Node | None:
    op, count = node.op, _linear_operands(node)
    operands, rest = node.inputs[:count], node.inputs[count:]
    if node.is_constant and node.type.is_inexact and not node.type.parts:
        return None if known_value(node).all() else node != 0  # type: ignore[union-attr]
    if op is ops.MASK and count:
        return operands[0] & found.get(operands[1], True)
    if not any(x in found for x in operands):
        return None
    if op in (ops.add, ops.subtract):
        return found[operands[0]] | found[operands[1]] if {*operands} <= found.keys() else None
    if op in (ops.divide, ops.negative, ops.CONJ):
        return found[operands[0]]
    counts = [
        astype(found[x], "float32") if x in found else ones(x.shape, "float32") for x in operands
    ]
    return op(*counts, *rest) > 0
