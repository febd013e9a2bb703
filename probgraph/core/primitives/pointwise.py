"""`Elementwise`, the class of every elementwise op. Its instances are in `elementwise`."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import (
    ArrayLike,
    BatchContext,
    Batched,
    Collective,
    Node,
    Op,
    broadcast_axis,
    intern,
)
from probgraph.core.graph.types import BOOL, Type, broadcast_types
from probgraph.core.primitives.casting import astype, promote

# (cotangent, result, *operands) -> cotangent times the derivative in one operand
Partial = Callable[..., Node] | None

_TABLE: dict[str, Elementwise] = {}
_ADVICE = {
    "b": "For logic on booleans use ~, & and ^. For arithmetic, convert them with astype.",
    "c": "Take the real part or the absolute value of complex numbers first.",
}


class Kind(enum.Enum):
    """How an elementwise op treats dtypes."""

    SAME = enum.auto()  # the common dtype, in and out
    INEXACT = enum.auto()  # the same, but whole numbers become floats
    REAL = enum.auto()  # complex operands give a real result
    TEST = enum.auto()  # the result is boolean
    LOGICAL = enum.auto()  # operands and result are boolean
    SELECT = enum.auto()  # a boolean, then operands of a common dtype


class Elementwise(Op):
    """A function applied entry by entry, with broadcasting.

    Args:
        label: Its name, unique among elementwise ops.
        numpy: The function on the host.
        jax: The function in JAX, for operands of one shape.
        partials: For each operand its derivative, or None where that is zero.
        kind: How it treats dtypes.
        costly: Whether it takes much longer than a load from memory.
        refuses: The kinds of dtype, by NumPy's letters, on which it has no meaning.
        doc: Its docstring, if it is public.
        names: What `doc` calls the operands, unless it is x, or x1, x2 and so on.
    """

    def __init__(
        self,
        label: str,
        numpy: Callable[..., Any],
        jax: Callable[..., Any],
        *partials: Partial,
        kind: Kind = Kind.SAME,
        costly: bool = False,
        refuses: str = "",
        doc: str | None = None,
        names: tuple[str, ...] = (),
    ) -> None:
        if _TABLE.setdefault(label, self) is not self:
            raise ValueError(f"There is already an elementwise op named {label!r}.")
        self.__name__, self.__module__ = label, _calling_module()
        self.__doc__, self.__signature__ = doc, _signature(len(partials), names)
        self.numpy, self.jax, self.partials = numpy, jax, partials
        self.kind, self._costly, self._refuses = kind, costly, refuses
        self.recipe: tuple[Any, ...] = _by_label, (label,)  # how pickle finds it again

    @property
    def label(self) -> str:
        return self.__name__

    @property
    def costly(self) -> bool:
        return self._costly

    def __repr__(self) -> str:
        return f"<elementwise op {self.label}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe

    def __call__(self, *operands: ArrayLike) -> Node:
        if len(operands) != len(self.partials):
            raise TypeError(
                f"{self.label} takes {len(self.partials)} operands, not {len(operands)}."
            )
        if self.kind is Kind.LOGICAL:
            inputs = [astype(x, BOOL) for x in operands]
        elif self.kind is Kind.SELECT:
            inputs = [astype(operands[0], BOOL), *promote(*operands[1:])]
        else:
            inputs = promote(*operands, inexact=self.kind is Kind.INEXACT)
        if (kind := inputs[-1].dtype.kind) in self._refuses:
            raise TypeError(f"{self.label} does not take {inputs}. {_ADVICE[kind]}")
        return intern(self, tuple(inputs))

    def infer(self, *inputs: Node) -> Type:
        shape = broadcast_types(*(x.type.shape for x in inputs))
        if self.kind is Kind.TEST:
            return Type(shape, BOOL)
        values = inputs[1:] if self.kind is Kind.SELECT else inputs
        dtype = values[0].dtype
        if self.kind is Kind.REAL and dtype.kind == "c":
            dtype = np.finfo(dtype).dtype
        return Type(shape, dtype, all(x.type.weak for x in values))

    def lower(self, node: Node, *args: Any) -> Any:
        return self.jax(*(broadcast_value(x, node.shape) for x in args))

    def evaluate(self, node: Node, *args: Any) -> Any:
        return self.numpy(*args)

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        """The cotangents at the result's shape; the caller sums away what was broadcast."""
        return [
            as_node(partial(g, node, *node.inputs)) if partial and needed else None
            for partial, needed in zip(self.partials, wanted)
        ]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return self(*(x.aligned(node.ndim) for x in inputs))

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        return broadcast_axis(node, position, axis)


def transcendental(
    label: str, numpy: Callable[..., Any], jax: Callable[..., Any], *partials: Partial, **text: Any
) -> Elementwise:
    """A costly function of floats. `text` is its `doc` and `names`."""
    return Elementwise(label, numpy, jax, *partials, kind=Kind.INEXACT, costly=True, **text)


def broadcast_value(x: Any, shape: tuple[int, ...]) -> Any:
    """`jnp.broadcast_to` as one primitive, which traces several times faster."""
    if x.shape == shape:
        return x
    return jax.lax.broadcast_in_dim(x, shape, tuple(range(len(shape) - x.ndim, len(shape))))


@functools.cache
def _signature(arity: int, names: tuple[str, ...]) -> inspect.Signature:
    """Operands by position alone, as NumPy's ufuncs take them."""
    names = names or (("x",) if arity == 1 else tuple(f"x{i + 1}" for i in range(arity)))
    kind = inspect.Parameter.POSITIONAL_ONLY
    operands = [inspect.Parameter(name, kind, annotation="ArrayLike") for name in names]
    return inspect.Signature(operands, return_annotation="Node")


def _calling_module() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def _by_label(label: str) -> Elementwise:
    return _TABLE[label]
