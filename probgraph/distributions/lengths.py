"""The lengths of event axes, which may be known only when a graph is called."""

from __future__ import annotations

from typing import Any

from probgraph.core.graph import known_length
from probgraph.core.node import Node
from probgraph.core.ops.identity import require
from probgraph.core.ops.shapes import as_length
from probgraph.core.types import ShapeError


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
