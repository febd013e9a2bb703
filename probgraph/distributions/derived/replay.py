"""Simulating a graph onward from the first steps of its value.

A derivation finds the value of each node on the way back to the draws. With NaN for the steps yet
to come, those values are NaN just where a node is still left to chance.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from probgraph import core as pg
from probgraph.core.control_flow.loop import Carry, LoopSpec
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import rebuild
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.identity import require


class Rerun(NamedTuple):
    """A loop that has the value among its sequences, which of its ys that is, and its step."""

    spec: LoopSpec
    position: int
    step: Replay


@dataclass(eq=False)
class Replay:
    """What a derivation notes for that purpose.

    Attributes:
        values: For each node that the value settles, its own value as floats.
        loops: The histories among those nodes.
        conditions: What must hold of the gaps, if simulating onward is to be conditioning.
    """

    values: dict[Node, Node] = field(default_factory=dict)
    loops: dict[Node, Rerun] = field(default_factory=dict)
    conditions: list[Node] = field(default_factory=list)

    def include(self, other: Replay) -> None:
        self.values |= other.values
        self.loops |= other.loops
        self.conditions += other.conditions

    def need_whole(self, value: Node, axes: Sequence[int]) -> None:
        """Along these axes, every entry or none must be given."""
        gaps, axes = pg.isnan(value), tuple(axes)
        self.conditions.append(pg.all(pg.any(gaps, axes) == pg.all(gaps, axes)))

    def need_prefix(self, value: Node, axis: int) -> None:
        """Along this axis, no entry may be given after a gap."""
        gaps = pg.moveaxis(pg.isnan(value), axis, 0)
        self.conditions.append(~pg.any(gaps[:-1] & ~gaps[1:]))

    def forbid(self) -> None:
        self.conditions.append(pg.constant(False))

    def completed(self, variable: Node) -> Node:
        """The variable, equal to the value where that is given and drawn onward from there."""
        holds = functools.reduce(pg.logical_and, self.conditions, pg.constant(True))
        message = "a derived distribution can only be simulated onward from its first steps"
        return require(self._pinned([variable])[variable], holds, message)

    def _pinned(self, outputs: Sequence[Node]) -> dict[Node, Node]:
        new: dict[Node, Node] = {}
        for node in toposort(outputs):
            new[node] = rebuild(node, [new[x] for x in node.inputs])
            if node in self.loops:
                spec, position, step = self.loops[node]
                body = step._pinned(spec.outputs)
                new[node] = (
                    spec.replace(
                        consts={x: new[outer] for x, outer in spec.consts.items()},
                        carries={
                            x: Carry(new[c.init], body[c.update]) for x, c in spec.carries.items()
                        },
                        xs={x: new.get(rows, rows) for x, rows in spec.xs.items()},
                        ys=[body[spec.ys[position]]],
                    )
                    .build()
                    .ys[0]
                )
            elif (value := self.values.get(node)) is not None:
                new[node] = pg.where(pg.isnan(value), new[node], as_value_of(node, value))
        return new


def as_value_of(node: Node, value: Node) -> Node:
    """Floats as values of the node's type. No whole number stands for NaN, so zero does."""
    if node.dtype.kind != "f":
        value = pg.where(pg.isnan(value), 0, pg.rint(value))
    return Cast(node.dtype, node.type.weak)(value)
