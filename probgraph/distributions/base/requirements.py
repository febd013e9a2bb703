"""Conditions on parameters: refused at once if they are constant, and watched if they are not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value


class Requirement(NamedTuple):
    """A condition that parameters must meet.

    Attributes:
        holds: Whether it is met, for each member of the batch.
        rule: The condition in words, as in "scale must be a positive number".
        operands: The parameters that it is about, by name.
    """

    holds: Node
    rule: str
    operands: Mapping[str, Node]

    def enforce(self, owner: str) -> None:
        """Raise a ValueError if the condition is already known to fail."""
        holds = known_value(self.holds)
        if holds is None or holds.all():
            return
        at = tuple(int(i) for i in np.argwhere(~holds)[0]) if holds.ndim else ()
        values = [f"{name} is {_entry(x, holds.shape, at)}" for name, x in self.operands.items()]
        place = f" at index {at[0] if len(at) == 1 else at}" if at else ""
        raise ValueError(f"In {owner}, {self.rule}, but {' and '.join(values)}{place}.")


def _entry(operand: Node, batch_shape: tuple[int, ...], at: tuple[int, ...]) -> str:
    value = np.asarray(known_value(operand))
    value = value[at] if value.ndim > len(at) else np.broadcast_to(value, batch_shape)[at]
    return np.array2string(value, threshold=20) if value.ndim else f"{value:.15g}"


def at_most(**operands: Node) -> Requirement:
    """The condition that the first of two named parameters is at most the second."""
    (small, x), (large, y) = operands.items()
    return Requirement(x <= y, f"{small} must be at most {large}", operands)


def in_order(low: Node, high: Node) -> Requirement:
    """The condition that `low` is below `high`."""
    return Requirement(low < high, "low must be below high", {"low": low, "high": high})
