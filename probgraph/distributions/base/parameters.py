"""How a family declares its parameters, and the conditions that they must meet.

A condition on constants is checked when the distribution is built, and any other when it is run.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_length, known_value
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.shapes import as_length
from probgraph.distributions.constraints import Constraint


class Parameter:
    """Declares a parameter of a family. Its place in the class is its place in the signature.

    Args:
        constraint: The values that it may take. Its event axes are not batch axes.
        default: Its value when none is given. With None, the parameter may be left out.
        keyword_only: Whether it must be given by name.
    """

    def __init__(
        self,
        constraint: Constraint,
        default: Any = inspect.Parameter.empty,
        *,
        keyword_only: bool = False,
    ) -> None:
        self.constraint, self.default, self.keyword_only = constraint, default, keyword_only

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Node:
        if instance is None:
            return self  # type: ignore[return-value]
        return instance.parameters.get(self.name)


class MeanParameter(Parameter):
    """A parameter that is also the `mean`, and so reads as one value for each of the batch."""

    def __get__(self, instance: Any, owner: type | None = None) -> Node:
        given = super().__get__(instance, owner)
        return given if instance is None else pg.broadcast_to(given, instance.batch_shape)


def as_argument(parameter: Parameter) -> inspect.Parameter:
    """The parameter as it stands in its family's signature."""
    kinds = inspect.Parameter
    kind = kinds.KEYWORD_ONLY if parameter.keyword_only else kinds.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(parameter.name, kind, default=parameter.default)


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
