"""Lengths that are unknown when a graph is built, and are fixed when it is compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probgraph.core.graph.leaves import Input, constant, placeholder
from probgraph.core.graph.node import BatchContext, Batched, Node, Op, intern, toposort
from probgraph.core.graph.traversal import free_variables, known_value, substitute
from probgraph.core.graph.types import INT, ShapeError, Type


@dataclass(frozen=True)
class Dim(Op):
    """The length of an axis. It becomes a constant as soon as it is known."""

    axis: int
    foldable = False

    def __call__(self, *inputs: Node) -> Node:
        length = inputs[0].type.shape[self.axis]
        return intern(self, inputs) if length is None else constant(length)

    def infer(self, *inputs: Node) -> Type:
        return Type((), INT, weak=True)

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Batched:
        return Batched(Dim(self.axis + 1)(inputs[0].node), batched=False)


@dataclass(frozen=True)
class Padded(Op):
    """(buffer, length) -> the first `length` rows: the history of a loop that may stop early.

    It is never computed: a rewrite hands the buffer to the ops that can honour the length, and
    `function` trims a result.
    """

    foldable = False

    def infer(self, *inputs: Node) -> Type:
        buffer = inputs[0].type
        return buffer.with_shape((None, *buffer.shape[1:]))

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        raise ShapeError(
            "A derivative can pass through the history of a loop whose length is found while it "
            f"runs only where it is indexed or reduced.\n  Built at {node.origin}"
        )


def size_variables(outputs: Sequence[Node]) -> list[Node]:
    """The leaves whose values, and not just their shapes, set some shape in the graph."""
    sizes = [size for node in toposort(outputs) for size in node.op.size_operands(node)]
    ancestors = toposort(sizes, stop=lambda node: isinstance(node.op, Dim))
    return [node for node in ancestors if not node.inputs and not node.is_constant]


def require_static(outputs: Sequence[Node]) -> None:
    """Refuse a graph in which some shape still depends on a computed value."""
    for node in toposort(outputs):
        if any(isinstance(x.op, Padded) for x in node.inputs):
            raise ShapeError(
                f"{node.op.label} cannot take the history of a loop whose length is found while "
                f"it runs. Index the history, reduce it, or return it.\n  Built at {node.origin}"
            )
        if isinstance(node.op, Padded) and node not in set(outputs):
            continue  # the error names the op that takes it
        if not node.type.is_static or not all(x.is_constant for x in node.op.size_operands(node)):
            raise ShapeError(
                f"The size of {node.op.label} depends on values computed while running, but "
                "sizes must follow from shapes, constants and scalar inputs. Give a loop "
                "max_steps=, use pg.where in place of a boolean index, and write a moving window "
                f"as x[t + pg.arange(width)].\n  Built at {node.origin}"
            )
        for body in node.op.bodies:
            require_static(body.outputs)


def with_example_shapes(outputs: Sequence[Node]) -> list[Node]:
    """The graph with each input that has an example shape replaced by one of that shape."""
    replacements = {
        leaf: placeholder(leaf.type.with_shape(leaf.op.example_shape), leaf.name)
        for leaf in free_variables(outputs)
        if isinstance(leaf.op, Input) and leaf.op.example_shape is not None
    }
    return substitute(outputs, replacements)


def example_size(node: Node) -> np.ndarray | None:
    """The value of a scalar that follows from example shapes, or None for any other node."""
    if node.ndim or node.is_constant:
        return None
    return known_value(with_example_shapes([node])[0])
