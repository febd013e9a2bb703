"""Changing dtypes. Promotion is written into the graph, so an op's operands always agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from probgraph.core.graph.leaves import Constant, as_node
from probgraph.core.graph.node import ArrayLike, BatchContext, Batched, Collective, Node, Op, intern
from probgraph.core.graph.types import FLOAT, Type, as_dtype, promote_types


@dataclass(frozen=True)
class Cast(Op):
    dtype: np.dtype
    weak: bool = False
    moves_entries = True

    def __call__(self, *inputs: Node) -> Node:
        (x,) = inputs
        if (x.dtype, x.type.weak) == (self.dtype, self.weak):
            return x
        # A number keeps its digits beside float16, so that a model can still widen the two.
        if isinstance(x.op, Constant) and x.ndim == 0 and self.dtype != np.float16:
            # From a Python int, NumPy refuses a value that does not fit.
            value = x.op.value.item() if x.type.weak and x.dtype.kind in "iu" else x.op.value
            return Constant(np.asarray(value, dtype=self.dtype), self.weak)()
        return intern(self, inputs)

    def infer(self, *inputs: Node) -> Type:
        return Type(inputs[0].type.shape, self.dtype, self.weak)

    def lower(self, node: Node, *args: Any) -> Any:
        return jax.lax.convert_element_type(args[0], jax_dtype(node))

    def evaluate(self, node: Node, *args: Any) -> Any:
        return args[0].astype(self.dtype)

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        (x,) = node.inputs
        return [astype(g if x.dtype.kind == "c" else g.real, x.dtype)]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return self(inputs[0].node)

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        return axis


def jax_dtype(node: Node) -> np.dtype:
    """The node's dtype at the precision that JAX is set to."""
    return jax.dtypes.canonicalize_dtype(node.dtype)


def astype(x: ArrayLike, dtype: DTypeLike) -> Node:
    """`x` converted to `dtype`."""
    return Cast(as_dtype(dtype))(as_node(x))


def asarray(a: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """A node for a node, a number, an array, or a nested list of these."""
    return as_node(a) if dtype is None else astype(a, dtype)


def promote(*operands: ArrayLike, inexact: bool = False) -> list[Node]:
    """The operands cast to their common dtype.

    With `inexact`, whole numbers become weak float64: alone they keep every digit, and beside
    float32 they give way.
    """
    nodes = [as_node(x) for x in operands]
    kinds = [(x.dtype, x.type.weak) for x in nodes]
    dtype, weak = promote_types(*kinds, *[(FLOAT, True)] * inexact)
    if dtype.kind == "i" and (np.dtype("uint64"), True) in kinds:  # a Python int such as 10**19
        dtype, weak = FLOAT, True
    return [x if x.dtype == dtype else Cast(dtype, weak)(x) for x in nodes]


class Threshold(Constant):
    """A number that depends on the precision, with the value that it has in float32."""

    def __init__(self, value: float, single: float) -> None:
        super().__init__(np.asarray(value, float), weak=True)
        self.single = single
        self.key = self.type, np.array([value, single], float).tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return Threshold, (self.value.item(), self.single)

    def lower(self, node: Node, *args: Any) -> Any:
        """It is not data, so it stays in the code."""
        return self.value.astype(jax_dtype(node))


def threshold(formula: Callable[[np.finfo[Any]], Any], dtype: DTypeLike) -> Node:
    """A number that `formula` gives from the limits of a float dtype."""
    own, single = (float(formula(np.finfo(x))) for x in (np.dtype(dtype), np.dtype("float32")))
    return Threshold(own, single)()
