"""Computing once what depends on data alone, where the core's folding of constants stops.

That leaves loops, foreign functions, and arrays much larger than their operands, such as a basis
expansion or the factor of a fixed kernel matrix. A sampler would compute them at every step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from probgraph.core.body import every_node
from probgraph.core.graph import dependents, evaluate
from probgraph.core.leaves import Constant
from probgraph.core.node import Node, toposort
from probgraph.core.ops.shapes import BroadcastTo, reshape
from probgraph.core.rewrites.rule import graph_rule

MOST_ENTRIES = 2**27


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
        if x.size <= MOST_ENTRIES and (not x.is_constant or (x.ndim and x in on_data))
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
