"""NumPy's routines that make, cut, join, repeat and pad arrays."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import Axes, ShapeError, as_dtype, normalise_axes, normalise_axis
from probgraph.core.numpy.indexing import along, diagonal, take, with_length
from probgraph.core.primitives.casting import asarray, promote
from probgraph.core.primitives.creation import arange, eye, full
from probgraph.core.primitives.elementwise import clip, floor, maximum, minimum, where
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.shapes import (
    as_length,
    broadcast_arrays,
    broadcast_to,
    concatenate,
    expand_dims,
    ravel,
    reshape,
)
from probgraph.core.runtime.arguments import check_choice

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """The entries of a sequence or a vector, or a scalar alone."""
    return tuple(value) if isinstance(value, Sequence) or np.ndim(value) else (value,)


def squeeze(a: ArrayLike, axis: Axes = None) -> Node:
    """Remove axes of length one: those given, or else all."""
    a = as_node(a)
    if axis is None and not a.type.is_static:
        raise ShapeError(f"Name the axes to squeeze, since not every length of {a} is known.")
    if axis is None:
        axis = [i for i, n in enumerate(a.type.shape) if n == 1]
    dropped = normalise_axes(axis, a.ndim)
    return reshape(a, [n for i, n in enumerate(a.shape) if i not in dropped])


def atleast_1d(a: ArrayLike) -> Node:
    """`a`, or a vector of length one for a scalar."""
    return a if (a := as_node(a)).ndim else a[None]


def atleast_2d(a: ArrayLike) -> Node:
    """`a`, or a matrix of one row for a vector or a scalar."""
    return a if (a := as_node(a)).ndim > 1 else atleast_1d(a)[None]


def hstack(tup: Sequence[ArrayLike]) -> Node:
    """Join vectors end to end, or other arrays along their second axis."""
    arrays = [atleast_1d(a) for a in tup]
    return concatenate(arrays, int(any(a.ndim > 1 for a in arrays)))


def vstack(tup: Sequence[ArrayLike]) -> Node:
    """Join arrays along their first axis, with vectors as rows."""
    return concatenate([atleast_2d(a) for a in tup])


def column_stack(tup: Sequence[ArrayLike]) -> Node:
    """Join arrays along their second axis, with vectors as columns."""
    return concatenate([a[:, None] if a.ndim == 1 else a for a in map(atleast_1d, tup)], 1)


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Node:
    """`values` joined to the end of an axis, or of the flattened array."""
    parts = [arr, values]
    return concatenate([ravel(x) for x in parts]) if axis is None else concatenate(parts, axis)


def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Node]:
    """Cut an axis into that many equal parts, or at those positions."""
    a = as_node(ary)
    length, cuts = a.shape[normalise_axis(axis, a.ndim)], indices_or_sections
    if isinstance(cuts, Node) and not cuts.ndim:
        raise TypeError(
            f"The number of parts must be an int, since they come in a list, not {cuts}."
        )
    if isinstance(cuts, int | np.integer):
        if cuts < 1:
            raise ValueError(f"The number of parts must be at least 1, not {cuts}.")
        message = "an axis of length {} cannot be cut into {} equal parts"
        size = require(as_node(length // cuts), length % cuts == 0, message, length, cuts)
        cuts = [size * i for i in range(1, cuts)]
    return [along(a, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


def tile(A: ArrayLike, reps: Any) -> Node:
    """Repeat the whole array along each axis."""
    a, reps = as_node(A), _as_tuple(reps)
    shape, reps = (1,) * (len(reps) - a.ndim) + a.shape, (1,) * (a.ndim - len(reps)) + reps
    spaced = reshape(a, [n for length in shape for n in (1, length)])
    repeated = broadcast_to(spaced, [n for pair in zip(reps, shape) for n in pair])
    return reshape(repeated, list(map(operator.mul, reps, shape)))


def repeat(a: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> Node:
    """Repeat each entry. A count for each entry must be a constant, since it sets the size."""
    a, counts = ravel(a) if axis is None else as_node(a), as_node(repeats)
    axis = normalise_axis(axis or 0, a.ndim)
    length = a.shape[axis]
    if counts.type.shape in ((), (1,)):
        count = reshape(counts, ())
        copies = broadcast_to(expand_dims(a, axis + 1), with_length(a.shape, axis, length, count))
        return reshape(copies, with_length(a.shape, axis, length * count))
    if (known := known_value(counts)) is None:
        raise ShapeError(
            f"The counts of repeat set a size, so they must be constant, not {counts}."
        )
    message = "an axis of length {} cannot be repeated by {} counts"
    a = require(a, length == len(known), message, length, len(known))
    return take(a, np.repeat(np.arange(len(known)), known), axis)


def roll(a: ArrayLike, shift: Any, axis: Axes = None) -> Node:
    """Shift entries along axes, bringing those that fall off one end in at the other."""
    a = as_node(a)
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    shifts, axes = _as_tuple(shift), _as_tuple(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll needs one shift, or one for each of the axes {axis}, not {shift}.")
    for by, i in itertools.product(shifts, axes) if len(shifts) != len(axes) else zip(shifts, axes):
        length = a.shape[normalise_axis(i, a.ndim)]
        if isinstance(by, Node):
            a = take(a, (arange(length) - by) % length, i)
        else:
            cut = -by % maximum(length, 1)
            a = concatenate([along(a, i, slice(cut, None)), along(a, i, slice(cut))], i)
    return a


def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Node:
    """Extend each axis at both ends. The modes are constant, edge, reflect, symmetric and wrap."""
    check_choice("mode", mode, _PAD_MODES)
    a = as_node(array)
    for axis, (widths, values) in enumerate(
        zip(*(_pairs(x, a.ndim) for x in (pad_width, constant_values)))
    ):
        if all(not isinstance(n, Node) and n == 0 for n in widths):
            continue
        if any(not isinstance(n, Node) and n < 0 for n in widths):
            raise ValueError(f"pad_width cannot be negative, but is {pad_width}.")
        if mode == "constant":
            a, *values = promote(a, *values)
            before, after = (full(with_length(a.shape, axis, n), x) for n, x in zip(widths, values))
            a = concatenate([before, a, after], axis)
        else:
            length = a.shape[axis]
            a = take(
                a,
                _source_positions(arange(length + widths[0] + widths[1]) - widths[0], length, mode),
                axis,
            )
    return a


def _pairs(value: Any, ndim: int) -> list[Any]:
    """A (before, after) for each axis, broadcast as NumPy does."""
    rows = list(value) if isinstance(value, Sequence | np.ndarray) else [value]
    if not any(isinstance(row, Sequence | np.ndarray) for row in rows):
        rows = [rows]
    if len(rows) not in (1, ndim) or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(f"Expected a pair for each of {ndim} axes, but got {value}.")
    return [(row[0], row[-1]) for row in rows] * (ndim if len(rows) == 1 else 1)


def _source_positions(positions: Node, length: Any, mode: str) -> Node:
    if mode in ("edge", "wrap"):
        return clip(positions, 0, length - 1) if mode == "edge" else positions % length
    period = maximum(2 * length - 2, 1) if mode == "reflect" else 2 * length
    return minimum(positions % period, period - (mode == "symmetric") - positions % period)


def identity(n: ArrayLike, dtype: DTypeLike = "float64") -> Node:
    """The n by n identity matrix."""
    return eye(n, dtype=dtype)


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: ArrayLike = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
) -> Node:
    """`num` evenly spaced values, along a new first axis."""
    start, stop = promote(start, stop, inexact=True)
    num = require(as_length(num), num >= 0, "linspace cannot make {} values", num)
    steps = expand_dims(arange(num), range(1, (stop - start).ndim + 1))
    gaps = maximum(num - endpoint, 1)
    if dtype is not None and as_dtype(dtype).kind in "iu":
        # Dividing last keeps whole values exact, where 49 * (1 / 49) would be rounded down to 0.
        start, stop = asarray(start, "float64"), asarray(stop, "float64")
        inner = floor(start) + ((start - floor(start)) * gaps + steps * (stop - start)) // gaps
        return asarray(where(steps == gaps, floor(stop), inner), dtype)
    share = steps / gaps
    return asarray(where(share == 1, stop, start + share * (stop - start)), dtype)


def meshgrid(*xi: ArrayLike, indexing: str = "xy") -> list[Node]:
    """Each vector, repeated across the grid of all of them."""
    check_choice("indexing", indexing, ("xy", "ij"))
    axes = [1 - i if indexing == "xy" and i < 2 <= len(xi) else i for i in range(len(xi))]
    lines = [expand_dims(ravel(x), range(1, len(xi) - axis)) for x, axis in zip(xi, axes)]
    return broadcast_arrays(*lines)


def diagonal_matrix(v: Node, k: int = 0) -> Node:
    """Matrices with the last axis of `v` on their k-th diagonal."""
    i = arange(v.shape[-1] + abs(k))
    entries = pad(
        v, [(0, 0)] * (v.ndim - 1) + [(max(k, 0), max(-k, 0))], "constant", v.dtype.type(0)
    )
    return where(i[:, None] + k == i, entries[..., None, :], v.dtype.type(0))


def diag(v: ArrayLike, k: int = 0) -> Node:
    """The k-th diagonal of a matrix, or the matrix with a vector on that diagonal."""
    if (v := as_node(v)).ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, not {v}.")
    return diagonal(v, k) if v.ndim == 2 else diagonal_matrix(v, k)
