"""Types of graph values, and the rules for broadcasting and promoting them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

Shape = tuple[int | None, ...]
Axes = int | Sequence[int] | None

BOOL, INT, FLOAT = np.dtype("bool"), np.dtype("int64"), np.dtype("float64")
_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


class ShapeError(ValueError):
    """Shapes that do not fit together."""


class Type(NamedTuple):
    """What is known of a value before it is computed.

    Attributes:
        shape: One entry per axis; None is a length that is known only at call time.
        dtype: The type of the entries.
        weak: Whether the dtype gives way to that of another operand, as a Python scalar's does.
        parts: For an op with several results, their types.
    """

    shape: Shape
    dtype: np.dtype
    weak: bool = False
    parts: tuple[Type, ...] = ()

    @classmethod
    def tuple_of(cls, parts: Iterable[Type]) -> Type:
        """The type of a node with several results."""
        return cls((), np.dtype(object), parts=tuple(parts))

    def with_shape(self, shape: Iterable[int | None]) -> Type:
        return self._replace(shape=tuple(shape))

    @property
    def is_static(self) -> bool:
        """Whether every length is known."""
        return None not in self.shape and all(part.is_static for part in self.parts)

    @property
    def is_inexact(self) -> bool:
        """Whether the value can carry a gradient."""
        return self.dtype.kind in "fc" or any(part.is_inexact for part in self.parts)

    def accepts(self, other: Type) -> bool:
        """Whether one value could have both types."""
        return (
            self.dtype == other.dtype
            and shapes_agree(self.shape, other.shape)
            and len(self.parts) == len(other.parts)
            and all(map(Type.accepts, self.parts, other.parts))
        )

    def __str__(self) -> str:
        if self.parts:
            return f"({', '.join(map(str, self.parts))})"
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


def as_dtype(dtype: object) -> np.dtype:
    """Normalise a dtype, refusing those that are not numbers."""
    result = np.dtype(dtype)  # type: ignore[call-overload]
    if result.kind not in _KIND_ORDER:
        raise TypeError(f"A graph holds booleans and numbers, not {result}.")
    return result.newbyteorder("=")


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """int64 for whole numbers, signed or not, and double precision for the inexact."""
    return {"i": INT, "u": INT, "f": FLOAT, "c": np.dtype(complex)}.get(dtype.kind, dtype)


@functools.cache
def promote_types(*operands: tuple[np.dtype, bool]) -> tuple[np.dtype, bool]:
    """The common (dtype, weak) of the operands, on JAX's lattice."""
    strong = [dtype for dtype, weak in operands if not weak]
    weak = max((d for d, weak in operands if weak), key=lambda d: _KIND_ORDER[d.kind], default=BOOL)
    if not strong:
        return weak, True
    dtype = np.dtype(functools.reduce(jnp.promote_types, strong))
    if _KIND_ORDER[dtype.kind] >= _KIND_ORDER[weak.kind]:
        return dtype, False
    if dtype.kind == "f":  # with a Python complex number, which keeps the precision
        return np.result_type(dtype, np.complex64), False
    return weak, True


def shapes_agree(left: Shape, right: Shape) -> bool:
    """Whether the shapes are equal as far as both are known."""
    return len(left) == len(right) and all(
        m is None or n is None or m == n for m, n in zip(left, right)
    )


def common_length(lengths: Iterable[int | None], what: str) -> int | None:
    """The one length that several axes must share."""
    known = {n for n in lengths if n is not None}
    if len(known) > 1:
        raise ShapeError(f"{what} must have equal lengths, but have {sorted(known)}")
    return known.pop() if known else None


def broadcast_types(*shapes: Shape) -> Shape:
    """NumPy's broadcasting, for shapes with unknown lengths."""
    result: list[int | None] = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        lengths = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        known = lengths - {None}
        if len(known) > 1:
            raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(known.pop() if known else None if lengths else 1)
    return tuple(result)


def normalise_axis(axis: int, ndim: int) -> int:
    """Count an axis from the front."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise ShapeError(f"Axis {axis} is out of range for an array of {ndim} dimensions.")
    return axis % ndim


def normalise_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Count axes from the front, keeping their order. None means all of them."""
    if axes is None:
        return tuple(range(ndim))
    result = tuple(normalise_axis(axis, ndim) for axis in np.atleast_1d(axes))
    if len(set(result)) < len(result):
        raise ShapeError(f"Axes {axes} name one axis twice.")
    return result
