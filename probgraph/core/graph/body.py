"""Closed graphs, as the bodies of loops and branches, and the scopes in which they are traced."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from probgraph.core.graph.leaves import Constant, placeholder
from probgraph.core.graph.node import Batched, Node, Op, next_serial, toposort
from probgraph.core.graph.sizes import size_variables
from probgraph.core.graph.traversal import lower, substitute
from probgraph.core.graph.types import Type


@dataclass(frozen=True)
class Argument(Op):
    """A body's argument. It is known by position, so that equal bodies share their nodes."""

    position: int
    type: Type
    foldable = False

    @property
    def label(self) -> str:
        return f"argument {self.position}"

    def infer(self, *inputs: Node) -> Type:
        return self.type


class Body:
    """A function as a graph: outputs that depend on nothing but the arguments."""

    def __init__(self, arguments: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.arguments = tuple(Argument(i, x.type)() for i, x in enumerate(arguments))
        renamed = {old: new for old, new in zip(arguments, self.arguments) if old is not new}
        self.outputs = tuple(substitute(outputs, renamed) if renamed else outputs)

    def __call__(self, *values: Node) -> list[Node]:
        """The outputs with `values` in place of the arguments."""
        return substitute(self.outputs, dict(zip(self.arguments, values, strict=True)))

    def lower(self, *args: Any) -> list[Any]:
        return lower(self.outputs, dict(zip(self.arguments, args, strict=True)))

    def specialise(self, types: Sequence[Type], operands: Mapping[int, Node]) -> Body:
        """The body for arguments of these types, with constant `operands` that set sizes put in.

        `operands` maps positions to outer nodes, for arguments that are the same on every call.
        """
        sizes = {
            i: operands[i] for i in self.size_positions if i in operands and operands[i].is_constant
        }
        if not sizes and all(x.type.shape == t.shape for x, t in zip(self.arguments, types)):
            return self
        fresh = [placeholder(x.type.with_shape(t.shape)) for x, t in zip(self.arguments, types)]
        return Body(fresh, self(*(sizes.get(i, x) for i, x in enumerate(fresh))))

    @functools.cached_property
    def size_positions(self) -> list[int]:
        """The positions of the arguments whose values set a shape."""
        sizes = set(size_variables(self.outputs))
        return [i for i, x in enumerate(self.arguments) if x in sizes]

    @functools.cached_property
    def _key(self) -> tuple[int, ...]:
        return len(self.arguments), *map(id, self.arguments + self.outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Body, (self.arguments, self.outputs)

    def essence(self) -> tuple[Any, ...]:
        """What it computes, without where it was built, for `fingerprint`."""
        place = {node: i for i, node in enumerate(toposort(self.arguments + self.outputs))}
        steps = [(node.op, [place[x] for x in node.inputs]) for node in place]
        return steps, [place[x] for x in self.outputs]


def batched_arguments(operands: Sequence[Batched]) -> list[Batched]:
    """A fresh argument for each operand, batched if that is."""
    return [Batched(placeholder(x.node.type), x.batched) for x in operands]


def every_node(outputs: Sequence[Node]) -> Iterator[Node]:
    """The nodes of a graph, and of every body in it."""
    for node in toposort(outputs):
        yield node
        for body in node.op.bodies:
            yield from every_node(body.outputs)


class Scope:
    """Tells the nodes that a user's function builds from those that it takes from outside.

    Open a scope, make its arguments, call the function on them, then put `stand_ins` into
    its results.
    """

    def __init__(self) -> None:
        self._start = next_serial()
        self._arguments: set[Node] = set()

    def argument(self, type: Type, name: str | None = None) -> Node:
        node = placeholder(type, name)
        self._arguments.add(node)
        return node

    def stand_ins(self, outputs: Sequence[Node]) -> dict[Node, Node]:
        """A new argument for each outer node that the outputs use."""
        outer = [node for node in toposort(outputs, stop=self._is_outer) if self._is_outer(node)]
        return {node: placeholder(node.type, node.name) for node in outer}

    def _is_outer(self, node: Node) -> bool:
        if isinstance(node.op, Constant):
            return node.ndim > 0
        if node in self._arguments or node.type.parts:
            return False
        return node.serial < self._start or not node.inputs


_enclosing_steps: ContextVar[tuple[Node, ...]] = ContextVar("enclosing steps", default=())


def enclosing_steps() -> tuple[Node, ...]:
    """The step index of each loop that is being traced, outermost first."""
    return _enclosing_steps.get()


@contextmanager
def at_step(index: Node) -> Iterator[None]:
    """Nodes built in this block belong to the step `index` of one more loop."""
    token = _enclosing_steps.set((*_enclosing_steps.get(), index))
    try:
        yield
    finally:
        _enclosing_steps.reset(token)
