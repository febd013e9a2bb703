"""Ops that pass a value on unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from probgraph.core.leaves import as_node
from probgraph.core.node import ArrayLike, Node, Op, intern
from probgraph.core.types import Type


class Identity(Op):
    """The base of ops whose result is their first input."""

    moves_entries = True

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def lower(self, node: Node, *args: Any) -> Any:
        return args[0]

    def evaluate(self, node: Node, *args: Any) -> Any:
        return args[0]

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [g]


@dataclass(frozen=True)
class Named(Identity):
    name: str


@dataclass(frozen=True)
class StopGradient(Identity):
    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return []


@dataclass(frozen=True)
class Bundle(Op):
    """Several nodes as the results of one. A rewrite puts it for an op with several results."""

    def infer(self, *inputs: Node) -> Type:
        return Type.tuple_of(x.type for x in inputs)


@dataclass(frozen=True)
class Output(Op):
    """One result of an op that has several."""

    position: int

    def __call__(self, *inputs: Node) -> Node:
        (x,) = inputs
        return x.inputs[self.position] if isinstance(x.op, Bundle) else intern(self, inputs)

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type.parts[self.position]

    def lower(self, node: Node, *args: Any) -> Any:
        return args[0][self.position]

    def evaluate(self, node: Node, *args: Any) -> Any:
        return args[0][self.position]


def results(node: Node) -> list[Node]:
    """All the results of an op that has several."""
    return [Output(i)(node) for i in range(len(node.type.parts))]


def stop_gradient(x: ArrayLike) -> Node:
    """`x`, treated as a constant by every derivative."""
    return StopGradient()(as_node(x))
