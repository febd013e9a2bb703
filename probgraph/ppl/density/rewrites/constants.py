"""The parts of a log density that depend on the data alone.

An additive offset is taken out, since a sampler uses only differences, which it would make less
accurate. Loops, foreign functions and arrays much larger than their operands, such as a basis
expansion, are computed once: the core does not fold these, so a sampler would at every step.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.body import every_node
from probgraph.core.graph.leaves import Constant
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, evaluate, known_value, rebuild
from probgraph.core.primitives.elementwise import GUARD, add, multiply, negative, subtract
from probgraph.core.primitives.reductions import Sum
from probgraph.core.primitives.shapes import BroadcastTo, Reshape, reshape
from probgraph.core.rewrites.rule import graph_rule, number

MAX_ENTRIES = 2**27  # of an array that is computed beforehand


def without_offset(total: Node) -> tuple[Node, float]:
    """(rest, offset), whose sum is the scalar `total`."""
    # For each node, what is left of it, if anything, and the sum of the entries taken out.
    parts: dict[Node, tuple[Node | None, float]] = {}
    for node in toposort([total], stop=lambda x: not _linear_inputs(x)):
        parts[node] = node, 0.0
        if (value := known_value(node)) is not None:
            if node.dtype.kind == "f" and np.isfinite(value).all():
                parts[node] = None, float(value.sum())
        elif weights := _linear_inputs(node):
            rests = [parts[x][0] if i in weights else x for i, x in enumerate(node.inputs)]
            offset = sum(weight * parts[node.inputs[i]][1] for i, weight in weights.items())
            parts[node] = _rebuild_without_offsets(node, rests), offset
    rest, offset = parts[total]
    return pg.zeros(()) if rest is None else rest, offset


def _linear_inputs(node: Node) -> dict[int, float]:
    """The inputs in which the node is linear, each with the weight of its sum in the node's."""
    signs: dict[int, float] = {}
    if isinstance(node.op, Sum | Reshape):
        return {0: 1}
    if node.op in (add, subtract, negative):
        signs = dict(enumerate({add: (1, 1), subtract: (1, -1), negative: (-1,)}[node.op]))
    elif node.op is GUARD and number(node.inputs[2]) == -math.inf and not node.ndim:
        signs = {1: 1}
    elif node.op is multiply:
        factors = enumerate(map(number, node.inputs[::-1]))
        signs = {i: x.real for i, x in factors if x is not None and not x.imag and np.isfinite(x)}
    return {i: sign * node.size / max(node.inputs[i].size, 1) for i, sign in signs.items()}


def _rebuild_without_offsets(node: Node, rests: list[Node | None]) -> Node:
    if node.op in (add, subtract) and (right := rests[1]) is not None and rests[0] is None:
        return pg.broadcast_to(right if node.op is add else -right, node.shape)
    if node.op in (add, subtract) and (left := rests[0]) is not None and rests[1] is None:
        return pg.broadcast_to(left, node.shape)
    return rebuild(node, [pg.zeros_like(x) if y is None else y for x, y in zip(node.inputs, rests)])


@graph_rule
def precompute_data(outputs: Sequence[Node]) -> Mapping[Node, Node]:
    """Compute once the loops, wrapped functions and large arrays that depend on data alone."""
    order = toposort(outputs)
    varying = dependents(order, filter(_varies, order))
    on_data = dependents(order, [x for x in order if isinstance(x.op, Constant) and x.ndim])
    used = [*outputs, *(x for node in order if node in varying for x in node.inputs)]
    wanted = [
        x
        for x in dict.fromkeys(map(_unbroadcast, used))
        if x not in varying and x.inputs and not x.type.parts and x.type.is_static
        # A constant scalar is folded already, and a pattern such as `eye` is cheaper unstored.
        if x.size <= MAX_ENTRIES and (not x.is_constant or (x.ndim and x in on_data))
    ]
    # A scalar is kept as an array, which compiled code can take as an argument.
    return {
        x: reshape(Constant(np.atleast_1d(value), x.type.weak)(), x.shape)
        for x, value in zip(wanted, evaluate(wanted, {}))
    }


def _varies(node: Node) -> bool:
    inner = (x for body in node.op.bodies for x in every_node(body.outputs))
    is_input = not node.inputs and not node.is_constant
    return is_input or not all(x.op.repeatable for x in (node, *inner))


def _unbroadcast(node: Node) -> Node:
    while isinstance(node.op, BroadcastTo):
        node = node.inputs[0]
    return node
