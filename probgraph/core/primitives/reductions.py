"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import (
    ArrayLike,
    BatchContext,
    Batched,
    Collective,
    Node,
    Op,
    PortableOp,
)
from probgraph.core.graph.types import BOOL, INT, Axes, ShapeError, Type, normalise_axes
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.elementwise import exp, masked, where
from probgraph.core.primitives.shapes import broadcast_to, expand_dims, ravel, reshape


@dataclass(frozen=True)
class Reduction(Op):
    """The base of ops that collapse axes.

    Attributes:
        identity: The result for no entries, or None if there is none.
    """

    axes: tuple[int, ...]
    identity: ClassVar[float | None] = None

    @classmethod
    def over(cls, a: Node, axis: Axes, keepdims: bool) -> Node:
        """Apply the reduction with NumPy's arguments."""
        axes = tuple(sorted(normalise_axes(axis, a.ndim)))
        result = cls(axes)(a) if axes else a
        return expand_dims(result, axes) if keepdims else result

    def infer(self, *inputs: Node) -> Type:
        shape = inputs[0].type.shape
        if self.identity is None and 0 in [shape[axis] for axis in self.axes]:
            raise ShapeError("there are no entries to choose from")
        return inputs[0].type.with_shape(n for i, n in enumerate(shape) if i not in self.axes)

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [
            self.input_cotangent(
                expand_dims(g, self.axes), expand_dims(node, self.axes), *node.inputs
            )
        ]

    def input_cotangent(self, g: Node, y: Node, x: Node) -> Node:
        """The cotangent of `x`, given `g` and the result `y` with the reduced axes kept."""
        raise NotImplementedError

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return type(self)(tuple(axis + 1 for axis in self.axes))(inputs[0].node)

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        if axis in self.axes:
            return Collective.ALL_REDUCE
        return axis - len([i for i in self.axes if i < axis])


class Sum(Reduction):
    identity = 0

    def lower(self, node: Node, *args: Any) -> Any:
        return lax.reduce_sum(args[0], self.axes)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return args[0].sum(self.axes)

    def input_cotangent(self, g: Node, y: Node, x: Node) -> Node:
        return broadcast_to(g, x.shape)


class _Extreme(Reduction, PortableOp):
    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        return getattr(xp, self.label)(args[0], self.axes)

    def input_cotangent(self, g: Node, y: Node, x: Node) -> Node:
        wins = (x == y) | (x != x)  # a NaN wins, and ties share
        return masked(wins, broadcast_to(g / sum(wins, self.axes, keepdims=True), x.shape))


class Max(_Extreme):
    pass


class Min(_Extreme):
    pass


class All(_Extreme):
    identity = True


class Any_(_Extreme):
    identity = False
    label = "any"


class Argmax(Reduction, PortableOp):
    def infer(self, *inputs: Node) -> Type:
        return Type(super().infer(*inputs).shape, INT)

    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        return getattr(xp, self.label)(args[0], *self.axes)


class Argmin(Argmax):
    pass


class Logsumexp(Reduction, PortableOp):
    identity = -math.inf
    costly = True

    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        top = xp.max(args[0], self.axes, keepdims=True, initial=-np.inf)
        shift = xp.where(xp.isfinite(top), top, 0)
        return xp.log(xp.sum(xp.exp(args[0] - shift), self.axes)) + shift.reshape(node.shape)

    def input_cotangent(self, g: Node, y: Node, x: Node) -> Node:
        return g * where(x == -np.inf, 0, exp(x - y))  # not NaN when every entry is -inf


def as_sum_dtype(a: ArrayLike, dtype: DTypeLike | None) -> Node:
    """`a` in the dtype that it is summed in: booleans and small integers could overflow."""
    a = as_node(a)
    if dtype is not None:
        return astype(a, dtype)
    return a if a.type.is_inexact else astype(a, "uint64" if a.dtype.kind == "u" else INT)


def sum(
    a: ArrayLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Node:
    """The sum over the given axes, or over all."""
    return Sum.over(as_sum_dtype(a, dtype), axis, keepdims)


def max(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The largest entry. Ties share the gradient equally."""
    return Max.over(as_node(a), axis, keepdims)


def min(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """The smallest entry. Ties share the gradient equally."""
    return Min.over(as_node(a), axis, keepdims)


def all(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """Whether every entry is true."""
    return All.over(astype(a, BOOL), axis, keepdims)


def any(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """Whether some entry is true."""
    return Any_.over(astype(a, BOOL), axis, keepdims)


def _position(op: type[Argmax], a: Node, axis: int | None, keepdims: bool) -> Node:
    if axis is not None:
        return op.over(a, axis, keepdims)
    return reshape(op.over(ravel(a), 0, False), [1] * a.ndim * keepdims)


def argmax(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Node:
    """The position of the first largest entry along an axis, or in the flattened array."""
    return _position(Argmax, as_node(a), axis, keepdims)


def argmin(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Node:
    """The position of the first smallest entry along an axis, or in the flattened array."""
    return _position(Argmin, as_node(a), axis, keepdims)


def logsumexp(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Node:
    """log(sum(exp(a))), without overflow. An entry of -inf has a gradient of zero."""
    (a,) = promote(a, inexact=True)
    return Logsumexp.over(a, axis, keepdims)
