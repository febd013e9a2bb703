"""The mark on a random draw that says which distribution it came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from probgraph.core.graph.node import Batch, Batched, Node
from probgraph.core.primitives.identity import Mark
from probgraph.distributions.base.tree import mapped, nodes_of

if TYPE_CHECKING:
    from probgraph.distributions.base.distribution import Distribution


@dataclass(frozen=True)
class _Slot:
    position: int


@dataclass(frozen=True, eq=False)
class Draw(Mark):
    """(value, *the nodes of its distribution) -> value.

    Attributes:
        blank: The distribution with a slot for each node. The nodes themselves are inputs, so
            that they follow every substitution.
    """

    blank: Any

    @property
    def label(self) -> str:
        return f"{type(self.blank).__name__} draw"

    def distribution(self, node: Node) -> Distribution:
        """The distribution that `node` is drawn from, on the node's present inputs."""
        return mapped(self.blank, _Slot, lambda slot: node.inputs[slot.position])

    def batch(self, node: Node, inputs: Sequence[Batched], batch: Batch) -> Batched:
        """The members of a batch may share their noise, so together they are no longer a draw."""
        return inputs[0]


def marked(value: Node, distribution: Distribution) -> Node:
    """`value`, marked as a draw from `distribution`."""
    slots = {x: _Slot(i) for i, x in enumerate(nodes_of(distribution), 1)}
    return Draw(mapped(distribution, Node, slots.__getitem__, settle=False))(value, *slots)
