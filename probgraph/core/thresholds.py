"""Tolerances and switch points that follow a graph when it is recast to float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from probgraph.core.leaves import Constant
from probgraph.core.node import Node
from probgraph.core.ops.casting import jax_dtype


class Threshold(Constant):
    """A number that depends on the precision, with the value that it has in float32."""

    def __init__(self, value: float, single: float) -> None:
        super().__init__(np.asarray(value, float), weak=True)
        self.single = single
        self._key = self.type, np.array([value, single], float).tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return Threshold, (self.value.item(), self.single)

    def lower(self, node: Node, *args: Any) -> Any:
        """It is not data, so it stays in the code."""
        return self.value.astype(jax_dtype(node))


def threshold(formula: Callable[[np.finfo[Any]], Any], dtype: DTypeLike) -> Node:
    """A number that `formula` gives from the limits of a float dtype."""
    own, single = (float(formula(np.finfo(x))) for x in (np.dtype(dtype), np.dtype("float32")))
    return Threshold(own, single)()
