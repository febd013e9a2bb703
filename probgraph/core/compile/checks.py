"""Errors from compiled code: failed checks, and the source of a NaN.

XLA cannot raise, so the first check to fail is computed as one more output. The source of a NaN is
found by running the graph again with NumPy, and following the NaN back from the result. So one in a
branch that was not taken is never blamed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.control_flow.cond import Cond, choose
from probgraph.core.control_flow.loop import Carry, Loop, LoopSpec
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Failure, Node, toposort
from probgraph.core.graph.origin import Origin
from probgraph.core.graph.traversal import evaluate, transform
from probgraph.core.graph.types import INT
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.elementwise import GUARD, MASK, SELECT, where
from probgraph.core.primitives.identity import Bundle, Named, Output
from probgraph.core.primitives.shapes import broadcast_to, ravel


class Record(NamedTuple):
    """Integer scalars that describe a failure. `number` says which check failed, or is zero."""

    number: Node
    first_detail: Node
    second_detail: Node
    step: Node  # of the innermost loop around it, or -1

    @classmethod
    def of(cls, *values: object) -> Record:
        return cls._make(astype(x, INT) for x in values)

    def or_else(self, later: Record) -> Record:
        return Record._make(where(self.number != 0, a, b) for a, b in zip(self, later))


class Checks:
    """The run-time checks of a graph: `watch` adds them, and `raise_for` reports a failure."""

    def __init__(self) -> None:
        self._failures: list[tuple[Failure, Origin]] = []

    def watch(self, outputs: Sequence[Node]) -> tuple[list[Node], Record | None]:
        """The same outputs, and the record of the first failure, if any can happen."""
        record: Record | None = None

        def visit(_: Node, node: Node) -> Node:
            nonlocal record
            if isinstance(node.op, Loop):
                node, own = self._watch_loop(node)
            elif isinstance(node.op, Cond):
                node, own = self._watch_cond(node)
            else:
                own = self._record_for(node)
            if own is not None:
                record = own if record is None else record.or_else(own)
            return node

        return transform(outputs, visit), record

    def raise_for(self, values: Sequence[np.ndarray]) -> None:
        """Raise the error that the values of a record describe, if any."""
        if not values or not values[0]:
            return
        number, *details, step = map(int, values)
        failure, origin = self._failures[number - 1]
        text = failure.message.format(*details) + (f", at step {step} of a loop" * (step >= 0))
        raise failure.error(f"{text[0].upper()}{text[1:]}.\n  Built at {origin}")

    def _record_for(self, node: Node) -> Record | None:
        if (failure := node.op.failure(node)) is None or not failure.happened.size:
            return None
        self._failures.append((failure, node.origin))
        happened = failure.happened
        first = reductions.argmax(happened)
        details = [
            ravel(broadcast_to(x, happened.shape))[first] if x.ndim else x for x in failure.details
        ]
        number = where(reductions.any(happened), len(self._failures), 0)
        return Record.of(number, *(*details, 0, 0)[:2], -1)

    def _watch_loop(self, node: Node) -> tuple[Node, Record | None]:
        spec = LoopSpec.of(node)
        outputs, inner = self.watch(spec.outputs)
        if inner is None:
            return node, None
        updates, ys, flags = node.op.split_outputs(outputs)
        empty = Record.of(0, 0, 0, -1)
        states = Record._make(placeholder(x.type) for x in empty)
        record = states.or_else(inner._replace(step=where(inner.step < 0, spec.index, inner.step)))
        carries = {x: Carry(c.init, new) for (x, c), new in zip(spec.carries.items(), updates)}
        carries |= {x: Carry(*pair) for x, *pair in zip(states, empty, record)}
        # After a failure a loop's own condition may never come true.
        until = flags[0] | (record.number != 0) if flags else None
        finals, stacked, edge = spec.replace(carries=carries, ys=list(ys), until=until).build()
        own = Bundle()(*(finals[x] for x in spec.carries), *stacked, edge)
        return own, Record._make(finals[x] for x in states)

    def _watch_cond(self, node: Node) -> tuple[Node, Record | None]:
        condition, *operands = node.inputs
        inner = [placeholder(x.type) for x in operands]
        watched = [self.watch(body(*inner)) for body in node.op.bodies]
        if not any(record for _, record in watched):
            return node, None
        empty = Record.of(0, 0, 0, -1)
        branches = [[*outputs, *(record or empty)] for outputs, record in watched]
        chosen = choose(condition, dict(zip(inner, operands)), branches)
        return Bundle()(*chosen[: -len(empty)]), Record._make(chosen[-len(empty) :])


Values = Mapping[Node, Any]


def has_nan(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "fc" and bool(np.isnan(value).any())


def raise_at_nan_source(outputs: Sequence[Node], given: Values) -> None:
    """Raise a FloatingPointError for the node whose NaN reaches the first output that has one."""
    values = _all_values(outputs, given)
    for output in outputs:
        if has_nan(values[output]):
            leaf = _follow_nan(output, values, "")
            raise FloatingPointError(f"The value of {leaf} holds NaN.\n  Made at {leaf.origin}")
    raise FloatingPointError(
        "A result holds NaN, but NumPy gives none for the same graph. XLA flushes subnormal "
        "numbers to zero, and rewrites change rounding: try disable_rules='all'."
    )


def _all_values(outputs: Sequence[Node], given: Values) -> dict[Node, Any]:
    order = toposort(outputs)
    return dict(given) | dict(zip(order, evaluate(order, given)))


def _follow_nan(node: Node, values: Values, place: str) -> Node:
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
    leaf = _follow_nan(body.outputs[position], inner, place)
    return dict(zip(body.arguments, operands)).get(leaf, leaf)


def _enter_loop(node: Node, position: int, values: Values, place: str) -> Node:
    """Replay the loop, and follow the NaN back through its steps."""
    op, body = node.op, node.op.body
    steps = []
    for _, arguments, outputs in op.evaluate_steps(*(values[x] for x in node.inputs)):
        steps.append(arguments)
        if position >= op.n_carry and has_nan(outputs[position]):
            break
    outer = dict(zip(body.arguments[1:], node.inputs[3:]))
    states = {x: i for i, x in enumerate(body.arguments[1 + op.n_consts :][: op.n_carry])}
    for arguments in reversed(steps):
        here = f", at step {arguments[body.arguments[0]]} of a loop{place}"
        leaf = _follow_nan(body.outputs[position], _all_values(body.outputs, arguments), here)
        if leaf not in states:
            return outer.get(leaf, leaf)
        position = states[leaf]
    return node.inputs[3 + op.n_consts + position]
