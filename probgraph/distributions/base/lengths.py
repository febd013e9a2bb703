"""The lengths of event axes, which may be known only when a graph is called."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_length
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.shapes import as_length
from probgraph.distributions.base.tree import mapped, rebuilt

T = TypeVar("T")


class Series:
    """A distribution whose first event axis is time, and whose steps do not depend on later ones.

    Attributes:
        _counter: The attribute that holds its number of steps.
    """

    _counter = "num_steps"
    event_shape: tuple[Any, ...]


def time_axis(distribution: object) -> int | None:
    """The axis of time, from the end, if it holds a series whose steps are counted by an int."""
    found: list[Series] = []
    mapped(distribution, Series, found.append, settle=False)
    fixed = (x for x in found if isinstance(getattr(x, x._counter), int))
    return next((-len(x.event_shape) for x in fixed), None)


def with_length(distribution: T, length: int, replacements: Mapping[Node, Node] = {}) -> T:
    """A copy with some nodes replaced, in which a series counted by an int has `length` entries."""

    def resized(x: Node | Series) -> Any:
        if isinstance(x, Node):
            return replacements.get(x, x)
        clone, steps = copy.copy(x), getattr(x, x._counter)
        if isinstance(steps, int):
            setattr(clone, x._counter, steps + length - x.event_shape[0])
        return rebuilt(clone, replacements)

    return mapped(distribution, (Node, Series), resized)


def checked_length(family: object, name: str, value: Any, least: int = 1) -> Any:
    """An argument that sets a length, as an int if it is known and otherwise as a node."""
    rule = f"In {type(family).__name__}, {name} must be a whole number of at least {least}"
    try:
        length = as_length(value)
    except TypeError:
        raise TypeError(f"{rule}, but it is {value!r}.") from None
    length = require(length, length >= least, rule + ", but it is {}", length)
    return known_length(length) if length.is_constant else length


def check_rows(family: object, matrix: Node, **vectors: Node) -> None:
    """Refuse a vector that has neither a single entry nor one for each row of the matrix."""
    rows = matrix.type.shape[-2]
    for name, x in vectors.items():
        if x.ndim and rows is not None and x.type.shape[-1] not in (None, 1, rows):
            raise ShapeError(
                f"In {type(family).__name__}, {name} has {x.shape[-1]} entries, "
                f"but the matrix has {rows} rows."
            )
