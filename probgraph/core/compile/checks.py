"""Errors at run time. XLA cannot raise, so the first failure is computed as one more output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probgraph.core.control_flow.cond import Cond, choose
from probgraph.core.control_flow.loop import Carry, Loop, LoopSpec
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Failure, Node
from probgraph.core.graph.origin import Origin
from probgraph.core.graph.traversal import transform
from probgraph.core.graph.types import INT
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.elementwise import where
from probgraph.core.primitives.identity import Bundle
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
