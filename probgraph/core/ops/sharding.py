"""Asking for a value to be divided among the devices of the function that computes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from probgraph.core import devices
from probgraph.core.leaves import as_node
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.identity import Identity
from probgraph.core.types import normalise_axis


@dataclass(frozen=True)
class Shard(Identity):
    axis: int
    foldable = False  # a constant, such as an empty cache, may be worth dividing too

    def lower(self, node: Node, *args: Any) -> Any:
        return devices.held(args[0], enclosing_mesh(), self.axis) if node.size else args[0]

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [self(g)]


def shard(x: ArrayLike, axis: int = 0) -> Node:
    """`x`, with `axis` divided among the `devices=` of the function or trainer that computes it.

    The work on either side of it is divided likewise, and so is its gradient. The devices need not
    divide the length. Without `devices=` it does nothing.
    """
    x = as_node(x)
    return Shard(normalise_axis(axis, x.ndim))(x)


def enclosing_mesh() -> Any:
    """In traced code, the several devices over which XLA is to partition it, or else None."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if devices.AXIS in mesh.auto_axes and mesh.size > 1 else None
