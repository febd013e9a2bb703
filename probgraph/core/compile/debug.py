"""Finding where the NaN in a result came from, by running the graph again on the host.

It follows the NaN back from the result, so one in a branch that was not taken is never blamed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph.core.control_flow.cond import Cond
from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import evaluate
from probgraph.core.primitives.elementwise import GUARD, MASK, SELECT
from probgraph.core.primitives.identity import Named, Output

Values = Mapping[Node, Any]


def has_nan(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "fc" and bool(np.isnan(value).any())


def raise_at_source(outputs: Sequence[Node], given: Values) -> None:
    """Raise a FloatingPointError for the node whose NaN reaches the first output that has one."""
    values = _all_values(outputs, given)
    for output in outputs:
        if has_nan(values[output]):
            leaf = _follow(output, values, "")
            raise FloatingPointError(f"The value of {leaf} holds NaN.\n  Made at {leaf.origin}")
    raise FloatingPointError(
        "A result holds NaN, but NumPy gives none for the same graph. XLA flushes subnormal "
        "numbers to zero, and rewrites change rounding: try disable_rules='all'."
    )


def _all_values(outputs: Sequence[Node], given: Values) -> dict[Node, Any]:
    order = toposort(outputs)
    return dict(given) | dict(zip(order, evaluate(order, given)))


def _follow(node: Node, values: Values, place: str) -> Node:
    """Raise for the node that made the NaN, or return the leaf that it came in through."""
    label = None
    while node.inputs:
        if isinstance(node.op, Output) and isinstance(node.inputs[0].op, Loop | Cond):
            enter = _enter_loop if isinstance(node.inputs[0].op, Loop) else _enter_cond
            node = enter(node.inputs[0], node.op.position, values, place)
            continue
        maker = node.inputs[0] if isinstance(node.op, Output) else node
        if (earlier := _input_with_nan(maker, values)) is None:
            operands = ", ".join(np.array2string(values[x], threshold=8) for x in maker.inputs)
            name = f"{maker.op.label} ({label!r})" if label else maker.op.label
            raise FloatingPointError(
                f"The first NaN comes from {name}{place}.\n"
                f"  Operands: {operands}\n  Built at {maker.origin}"
            )
        node, label = earlier, node.name if isinstance(node.op, Named) else None
    return node


def _input_with_nan(node: Node, values: Values) -> Node | None:
    if node.op in (SELECT, MASK, GUARD):
        taken = values[node.inputs[0]]
        branches = zip(node.inputs[1:], (taken, ~taken))
        return next(x for x, used in branches if has_nan(np.where(used, values[x], 0)))
    return next((x for x in node.inputs if has_nan(values[x])), None)


def _enter_cond(node: Node, position: int, values: Values, place: str) -> Node:
    condition, *operands = node.inputs
    body = node.op.if_true if values[condition] else node.op.if_false
    inner = _all_values(body.outputs, {x: values[y] for x, y in zip(body.arguments, operands)})
    leaf = _follow(body.outputs[position], inner, place)
    return dict(zip(body.arguments, operands)).get(leaf, leaf)


def _enter_loop(node: Node, position: int, values: Values, place: str) -> Node:
    """Replay the loop, and follow the NaN back through its steps."""
    op, body = node.op, node.op.body
    (_, start, stop), consts, carry, xs = op.split_inputs([values[x] for x in node.inputs])
    steps = []
    for t in range(start, stop)[:: -1 if op.reverse else 1]:
        steps.append(
            dict(zip(body.arguments, map(np.asarray, (t, *consts, *carry, *(x[t] for x in xs)))))
        )
        outputs = evaluate(body.outputs, steps[-1])
        carry, _, flags = op.split_outputs(outputs)
        if any(flags) or (position >= op.n_carry and has_nan(outputs[position])):
            break
    outer = dict(zip(body.arguments[1:], node.inputs[3:]))
    states = {x: i for i, x in enumerate(body.arguments[1 + op.n_consts :][: op.n_carry])}
    for arguments in reversed(steps):
        here = f", at step {arguments[body.arguments[0]]} of a loop{place}"
        leaf = _follow(body.outputs[position], _all_values(body.outputs, arguments), here)
        if leaf not in states:
            return outer.get(leaf, leaf)
        position = states[leaf]
    return node.inputs[3 + op.n_consts + position]
