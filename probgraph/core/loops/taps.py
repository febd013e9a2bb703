"""Theano's ways to describe a scan's sequences and outputs, as plain rows and states."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import Node
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.identity import require

# Up to this depth each past value is a state of its own. Beyond it they share a ring buffer.
_MOST_REGISTERS = 16


def as_list(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def sequence_rows(description: Any, label: str) -> list[Node]:
    """One array for each tap of a sequence, shifted so that row t is what step t reads."""
    value, taps = _unpack(description, "input", label)
    x, taps = as_node(value), taps or [0]
    if not x.ndim:
        raise ShapeError(
            f"{label} needs an axis to loop over, but is {x}. A list is taken as several "
            "sequences: make a list of numbers an array."
        )
    first, last = min(*taps, 0), max(*taps, 0)
    return [x[tap - first or None : tap - last or None] for tap in taps]


@dataclass(frozen=True, eq=False)
class Recurrence:
    """An output whose past values the step reads.

    Attributes:
        taps: How far back each is, as negative numbers.
        init: The first states: the past values from the oldest on, or one ring buffer of them.
    """

    taps: list[int]
    init: list[Node]

    @classmethod
    def of(cls, description: Any, label: str) -> Recurrence | None:
        """The recurrence that an entry of `outputs_info` describes, if any."""
        value, taps = _unpack(description, "initial", label)
        if value is None:
            if taps:
                raise ValueError(f"{label} has taps, so it needs an initial value.")
            return None
        initial, taps = as_node(value), taps or [-1]
        if max(taps) >= 0:
            raise ValueError(f"{label} can read only past values, but has the taps {taps}.")
        if taps == [-1]:
            return cls(taps, [initial])
        depth = -min(taps)
        problem = f"{label} reaches {depth} steps back, so its initial value needs {depth} rows"
        if not initial.ndim or initial.type.shape[0] not in (None, depth):
            raise ShapeError(f"{problem}, but is {initial.type}.")
        initial = require(initial, initial.shape[0] == depth, problem)
        if depth > _MOST_REGISTERS:
            return cls(taps, [initial])
        return cls(taps, [initial[i] for i in range(depth)])

    @property
    def depth(self) -> int:
        return -min(self.taps)

    def read(self, states: Sequence[Node], t: Node, tap: int) -> Node:
        """The output of step t + tap."""
        return states[0][(t + tap) % self.depth] if self.depth > _MOST_REGISTERS else states[tap]

    def advance(self, states: Sequence[Node], t: Node, new: Node) -> list[Node]:
        if self.depth > _MOST_REGISTERS:
            return [states[0].at[t % self.depth].set(new)]
        return [*states[1:], new]


def _unpack(description: Any, key: str, label: str) -> tuple[Any, list[int]]:
    if not isinstance(description, Mapping):
        return description, []
    if unknown := description.keys() - {key, "taps"}:
        raise ValueError(f"{label} takes the keys {key!r} and 'taps', not {unknown.pop()!r}.")
    taps = description.get("taps")
    taps = [] if taps is None else taps if hasattr(taps, "__iter__") else [taps]
    return description.get(key), [operator.index(tap) for tap in taps]
