"""Taking out of a log density the part that depends on the data alone.

A sampler uses only differences, from which that part would take digits.
"""

from __future__ import annotations

import math

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import known_value, rebuild
from probgraph.core.node import Node, toposort
from probgraph.core.ops.elementwise import GUARD, add, multiply, negative, subtract
from probgraph.core.ops.reductions import Sum
from probgraph.core.ops.shapes import Reshape
from probgraph.core.rewrites.rule import number


def without_offset(total: Node) -> tuple[Node, float]:
    """(rest, offset), whose sum is the scalar `total`."""
    # For each node, what is left of it, if anything, and the sum of the entries taken out.
    parts: dict[Node, tuple[Node | None, float]] = {}
    for node in toposort([total], stop=lambda x: not _carriers(x)):
        parts[node] = node, 0.0
        if (value := known_value(node)) is not None:
            if node.dtype.kind == "f" and np.isfinite(value).all():
                parts[node] = None, float(value.sum())
        elif carriers := _carriers(node):
            rests = [parts[x][0] if i in carriers else x for i, x in enumerate(node.inputs)]
            offset = sum(weight * parts[node.inputs[i]][1] for i, weight in carriers.items())
            parts[node] = _rebuilt(node, rests), offset
    rest, offset = parts[total]
    return pg.zeros(()) if rest is None else rest, offset


def _carriers(node: Node) -> dict[int, float]:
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


def _rebuilt(node: Node, rests: list[Node | None]) -> Node:
    if node.op in (add, subtract) and (right := rests[1]) is not None and rests[0] is None:
        return pg.broadcast_to(right if node.op is add else -right, node.shape)
    if node.op in (add, subtract) and (left := rests[0]) is not None and rests[1] is None:
        return pg.broadcast_to(left, node.shape)
    return rebuild(node, [pg.zeros_like(x) if y is None else y for x, y in zip(node.inputs, rests)])
