"""NumPy's indexing routines: entries picked by position, by diagonal or by condition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import ShapeError, normalise_axis
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import asarray, astype
from probgraph.core.primitives.creation import arange, zeros
from probgraph.core.primitives.elementwise import minimum, where
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.indexing import Nonzero, as_positions
from probgraph.core.primitives.shapes import as_length, expand_dims, moveaxis, ravel, reshape


def along(a: Node, axis: int, key: Any) -> Node:
    """`a[..., key, ...]`, with the key on the given axis."""
    return a[(slice(None),) * normalise_axis(axis, a.ndim) + (key,)]


def with_length(shape: Sequence[Any], axis: int, *lengths: Any) -> tuple[Any, ...]:
    """`shape` with the given lengths in place of one axis."""
    axis = normalise_axis(axis, len(shape))
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def take(a: ArrayLike, indices: ArrayLike, axis: int | None = None) -> Node:
    """The entries at the given positions along an axis, or in the flattened array."""
    a = ravel(a) if axis is None else as_node(a)
    if (positions := as_positions(indices)).dtype == bool:
        raise IndexError(f"take needs positions, not the mask {positions}. Write a[mask].")
    return a[(slice(None),) * normalise_axis(axis or 0, a.ndim) + (positions,)]


def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Node:
    """The entries at `indices` along an axis, matched up along the other axes."""
    a, indices = ravel(arr) if axis is None else as_node(arr), as_node(indices)
    if a.ndim != indices.ndim:
        raise ShapeError(f"take_along_axis needs equal ranks, but got {a} and {indices}.")
    key = [expand_dims(arange(n), range(1, a.ndim - i)) for i, n in enumerate(a.shape)]
    return a[with_length(key, axis or 0, indices)]


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """The entries a[i, i + offset], along a new last axis."""
    a = moveaxis(a, (axis1, axis2), (-2, -1))
    a = a[..., max(-offset, 0) :, max(offset, 0) :]
    rows, columns = a.shape[-2:]
    flat = reshape(a, (*a.shape[:-2], rows * columns))
    return flat[..., : minimum(rows, columns) * columns : columns + 1]


def nonzero(a: ArrayLike) -> tuple[Node, ...]:
    """The positions of the entries that are not zero. They set a size, so `a` must be known."""
    if not (mask := asarray(a, bool)).ndim:
        raise ShapeError(f"nonzero needs an array with at least one axis, not {mask}.")
    return tuple(Nonzero()(mask, *map(as_length, mask.shape)))


def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Node:
    """The choice of the first condition that holds, and the default where none does."""
    result = as_node(default)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(condition, choice, result)
    return result


def require_labels(x: ArrayLike, count: ArrayLike, noun: str = "label") -> Node:
    """Integers that must lie from 0 to `count` - 1. Unlike an index, a negative one is an error."""
    labels = as_node(x)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"{noun.capitalize()}s must be integers, not {labels}.")
    labels = astype(labels, "int64")  # a count of 256 does not fit the dtype of bytes
    inside = reductions.all((labels >= 0) & (labels < count))
    return require(labels, inside, f"a {noun} is outside the range from 0 to {{}}", count - 1)


def one_hot(x: ArrayLike, num_classes: ArrayLike, dtype: DTypeLike = "float64") -> Node:
    """Along a new last axis, 1 at position `x` and 0 elsewhere."""
    labels = require_labels(x, num_classes)
    return astype(labels[..., None] == arange(num_classes), dtype)


def segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: ArrayLike) -> Node:
    """For each segment, the sum of the rows of `data` that belong to it."""
    rows, ids = reductions.as_sum_dtype(data, None), require_labels(segment_ids, num_segments)
    return zeros((num_segments, *rows.shape[ids.ndim :]), rows.dtype).at[ids].add(rows)
