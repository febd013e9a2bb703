"""A loop taken apart, so that code which builds or edits one never counts positions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import substitute
from probgraph.core.loops.op import Loop
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.identity import Bundle, results
from probgraph.core.primitives.shapes import as_length, expand_dims


@dataclass(frozen=True, eq=False)
class Steps:
    """Which steps a loop takes. See `Loop`."""

    bound: Node
    start: Node
    stop: Node
    reverse: bool = False
    truncate: int | None = None

    @classmethod
    def counting(cls, length: Node | int, reverse: bool = False) -> Steps:
        """All of `length` steps."""
        return cls(as_length(length), as_length(0), as_length(length), reverse)

    @property
    def is_full(self) -> bool:
        """Whether the steps are certain to span the whole bound."""
        return self.start is as_length(0) and self.stop is self.bound

    def visited(self, row_ndim: int) -> Node | None:
        """Which rows of a sequence the steps cover, or None if that is all of them."""
        if self.is_full:
            return None
        t = expand_dims(arange(self.bound), range(1, row_ndim + 1))
        return (self.start <= t) & (t < self.stop)

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for loops that take the same steps."""
        return id(self.bound), id(self.start), id(self.stop), self.reverse, self.truncate


class Carry(NamedTuple):
    """A state: its first value, outside the loop, and its next value, inside."""

    init: Node
    update: Node


class Results(NamedTuple):
    """What a loop gives: the last value of each state by its argument, the ys, and the edge."""

    finals: dict[Node, Node]
    ys: list[Node]
    edge: Node

    def bundled(self) -> Node:
        """The results as one node, to replace a loop with."""
        return Bundle()(*self.finals.values(), *self.ys, self.edge)


@dataclass(frozen=True, eq=False)
class LoopSpec:
    """The parts of a loop. The keys of the dicts, and `index`, are the arguments of its body.

    Attributes:
        consts: For each argument, the outer node that it is at every step.
        carries: For each argument, the state that it is.
        xs: For each argument, the outer node of which it is a row.
        ys: The nodes of the body that are stacked.
        until: The stop flag, if there is one.
    """

    steps: Steps
    index: Node
    consts: dict[Node, Node]
    carries: dict[Node, Carry]
    xs: dict[Node, Node]
    ys: list[Node]
    until: Node | None = None

    @classmethod
    def of(cls, node: Node) -> LoopSpec:
        """Take a loop node apart."""
        op = node.op
        assert isinstance(op, Loop)
        (bound, start, stop), consts, init, xs = op.split_inputs(node.inputs)
        updates, ys, flags = op.split_outputs(op.body.outputs)
        arguments = iter(op.body.arguments)
        return cls(
            Steps(bound, start, stop, op.reverse, op.truncate),
            next(arguments),
            {next(arguments): x for x in consts},
            {next(arguments): Carry(*pair) for pair in zip(init, updates)},
            {next(arguments): x for x in xs},
            list(ys),
            next(iter(flags), None),
        )

    @property
    def arguments(self) -> list[Node]:
        return [self.index, *self.consts, *self.carries, *self.xs]

    @property
    def outputs(self) -> list[Node]:
        flags = [] if self.until is None else [self.until]
        return [*(carry.update for carry in self.carries.values()), *self.ys, *flags]

    def replace(self, **changes: object) -> LoopSpec:
        """The same loop with some parts changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def substituted(self, replacements: Mapping[Node, Node]) -> LoopSpec:
        """The same loop with replacements made in its body."""
        outputs = iter(substitute(self.outputs, replacements))
        return self.replace(
            carries={x: Carry(carry.init, next(outputs)) for x, carry in self.carries.items()},
            ys=[next(outputs) for _ in self.ys],
            until=next(outputs, None),
        )

    def renamed(self, index: Node) -> LoopSpec:
        """The same loop with the given index and fresh arguments, ready to join another."""
        new = {x: placeholder(x.type) for x in self.arguments} | {self.index: index}
        spec = self.substituted(new)
        return spec.replace(
            index=index,
            consts={new[x]: outer for x, outer in spec.consts.items()},
            carries={new[x]: carry for x, carry in spec.carries.items()},
            xs={new[x]: outer for x, outer in spec.xs.items()},
        )

    def build(self) -> Results:
        """Make the loop node."""
        steps, count = self.steps, len(self.carries)
        body = Body(self.arguments, self.outputs)
        op = Loop(
            body, len(self.consts), count, steps.reverse, self.until is not None, steps.truncate
        )
        init = [carry.init for carry in self.carries.values()]
        limits = map(as_length, (steps.bound, steps.start, steps.stop))
        *values, edge = results(op(*limits, *self.consts.values(), *init, *self.xs.values()))
        return Results(dict(zip(self.carries, values)), values[count:], edge)
