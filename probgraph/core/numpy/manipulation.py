"""NumPy's ways to cut, join and repeat arrays, all made of indexing and reshaping."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import Axes, ShapeError, normalise_axis
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.creation import arange, full, zeros
from probgraph.core.primitives.elementwise import clip, maximum, minimum, where
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.indexing import take
from probgraph.core.primitives.shapes import (
    broadcast_arrays,
    broadcast_to,
    concatenate,
    expand_dims,
    moveaxis,
    ravel,
    reshape,
)
from probgraph.core.runtime.arguments import check_choice

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def along(a: Node, axis: int, key: Any) -> Node:
    """`a[..., key, ...]`, with the key on the given axis."""
    return a[(slice(None),) * normalise_axis(axis, a.ndim) + (key,)]


def with_length(shape: Sequence[Any], axis: int, *lengths: Any) -> tuple[Any, ...]:
    """`shape` with the given lengths in place of one axis."""
    axis = normalise_axis(axis, len(shape))
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def _several(value: Any) -> tuple[Any, ...]:
    """The entries of a sequence or a vector, or a scalar alone."""
    return tuple(value) if isinstance(value, Sequence) or np.ndim(value) else (value,)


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
    a, reps = as_node(A), _several(reps)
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
    shifts, axes = _several(shift), _several(axis)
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
                a, _folded(arange(length + widths[0] + widths[1]) - widths[0], length, mode), axis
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


def _folded(positions: Node, length: Any, mode: str) -> Node:
    if mode in ("edge", "wrap"):
        return clip(positions, 0, length - 1) if mode == "edge" else positions % length
    period = maximum(2 * length - 2, 1) if mode == "reflect" else 2 * length
    return minimum(positions % period, period - (mode == "symmetric") - positions % period)


def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Node:
    """The entries at `indices` along an axis, matched up along the other axes."""
    a, indices = ravel(arr) if axis is None else as_node(arr), as_node(indices)
    if a.ndim != indices.ndim:
        raise ShapeError(f"take_along_axis needs equal ranks, but got {a} and {indices}.")
    key = [expand_dims(arange(n), range(1, a.ndim - i)) for i, n in enumerate(a.shape)]
    return a[with_length(key, axis or 0, indices)]


def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Node:
    """The differences of neighbours along an axis, taken `n` times.

    `prepend` and `append` are joined to its ends first. A scalar there fills one slice.
    """
    if n < 0:
        raise ValueError(f"The order of diff cannot be negative, but is {n}.")
    a = as_node(a)
    if n and (prepend is not None or append is not None):
        parts, one = (
            [x for x in (prepend, a, append) if x is not None],
            with_length(a.shape, axis, 1),
        )
        a = concatenate([x if x.ndim else broadcast_to(x, one) for x in map(as_node, parts)], axis)
    for _ in range(n):
        later, earlier = along(a, axis, slice(1, None)), along(a, axis, slice(-1))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


def meshgrid(*xi: ArrayLike, indexing: str = "xy") -> list[Node]:
    """Each vector, repeated across the grid of all of them."""
    check_choice("indexing", indexing, ("xy", "ij"))
    axes = [1 - i if indexing == "xy" and i < 2 <= len(xi) else i for i in range(len(xi))]
    lines = [expand_dims(ravel(x), range(1, len(xi) - axis)) for x, axis in zip(xi, axes)]
    return broadcast_arrays(*lines)


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """The entries a[i, i + offset], along a new last axis."""
    a = moveaxis(a, (axis1, axis2), (-2, -1))
    a = a[..., max(-offset, 0) :, max(offset, 0) :]
    rows, columns = a.shape[-2:]
    flat = reshape(a, (*a.shape[:-2], rows * columns))
    return flat[..., : minimum(rows, columns) * columns : columns + 1]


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


def trace(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """The sum of a diagonal."""
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1)


def tril(m: ArrayLike, k: ArrayLike = 0) -> Node:
    """Zero the entries above the k-th diagonal of the last two axes."""
    m = as_node(m)
    return where(_diagonal_numbers(m) <= k, m, m.dtype.type(0))


def triu(m: ArrayLike, k: ArrayLike = 0) -> Node:
    """Zero the entries below the k-th diagonal of the last two axes."""
    m = as_node(m)
    return where(_diagonal_numbers(m) >= k, m, m.dtype.type(0))


def _diagonal_numbers(m: Node) -> Node:
    if not m.ndim:
        raise ShapeError(f"A triangle is cut from a matrix, not from {m}.")
    return arange(m.shape[-1]) - arange(m.shape[max(-2, -m.ndim)])[:, None]


def one_hot(x: ArrayLike, num_classes: ArrayLike, dtype: DTypeLike = "float64") -> Node:
    """Along a new last axis, 1 at position `x` and 0 elsewhere."""
    labels = checked_labels(x, num_classes)
    return astype(labels[..., None] == arange(num_classes), dtype)


def checked_labels(x: ArrayLike, count: ArrayLike, noun: str = "label") -> Node:
    """Integers that must lie from 0 to `count` - 1. Unlike an index, a negative one is an error."""
    labels = as_node(x)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"{noun.capitalize()}s must be integers, not {labels}.")
    labels = astype(labels, "int64")  # a count of 256 does not fit the dtype of bytes
    inside = reductions.all((labels >= 0) & (labels < count))
    return require(labels, inside, f"a {noun} is outside the range from 0 to {{}}", count - 1)


def segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: ArrayLike) -> Node:
    """For each segment, the sum of the rows of `data` that belong to it."""
    rows, ids = reductions.widened(data, None), checked_labels(segment_ids, num_segments)
    return zeros((num_segments, *rows.shape[ids.ndim :]), rows.dtype).at[ids].add(rows)


def kron(a: ArrayLike, b: ArrayLike) -> Node:
    """The Kronecker product."""
    a, b = promote(a, b)
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape))
    outer = reshape(a, [n for m, _ in pairs for n in (m, 1)])
    inner = reshape(b, [n for _, m in pairs for n in (1, m)])
    return reshape(outer * inner, list(map(math.prod, pairs)))
