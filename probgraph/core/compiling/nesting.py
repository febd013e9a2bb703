"""Inputs that are dicts, tuples or lists of variables, and the arguments that match them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from probgraph.core.graph.node import Node


def flat_arguments(inputs: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """A value for each variable in the inputs. A list stays whole where one variable takes it."""
    values = []
    for position, (x, value) in enumerate(zip(inputs, args, strict=True), 1):
        if isinstance(x, Node):
            values.append(value)
            continue
        structure: Any = jax.tree.structure(x)
        try:
            values += structure.flatten_up_to(value)
        except ValueError as error:
            raise TypeError(f"Argument {position} must be nested as {x} is. {error}") from None
    return values
