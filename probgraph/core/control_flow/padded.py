"""The history of a loop whose length is found while it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from probgraph.core.graph.node import Node, Op
from probgraph.core.graph.types import ShapeError, Type
from probgraph.core.primitives.identity import Identity


@dataclass(frozen=True)
class Padded(Op):
    """The first `length` rows of a buffer. The inputs are (buffer, length).

    It is never computed: `rewrites.padding` hands the buffer to the ops that can honour the
    length, and `function` trims a result.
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


@dataclass(frozen=True)
class AtMost(Identity):
    """(a length that is found while running, the rows of the buffer that holds it) -> length."""
