"""Named dimensions, and how they settle the shape of a variable."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph.core.graph.types import ShapeError

Dims = tuple[str | None, ...]  # for each axis, the name of its dimension or None
DimsLike = str | Sequence[str | None] | None
Coords = Mapping[str, Any]

_RESERVED = ("chain", "draw")


def check_name(name: object, what: str) -> None:
    """Refuse a name that a result or its NetCDF file could not hold."""
    if not isinstance(name, str):
        raise TypeError(f"The name of a {what} comes first and must be a string, not {name!r}.")
    if not name.strip() or "/" in name:
        raise ValueError(f"The name of a {what} cannot be blank or contain '/', as {name!r} does.")
    if name in _RESERVED:
        raise ValueError(f"{name!r} is an axis of every result, so it cannot name a {what}.")


def as_labels(dim: str, labels: Any) -> Any:
    """A copy of the labels along a dimension, as an array or a pandas index."""
    check_name(dim, "dimension")
    result = simplify_index(labels) if hasattr(labels, "get_indexer") else np.array(labels)
    if result.ndim != 1:
        raise ValueError(
            f"coords[{dim!r}] must be a sequence of labels, such as range(8), not {labels!r}."
        )
    if result.dtype == object and not all(isinstance(label, str) for label in result):
        import pandas as pd

        result = simplify_index(pd.Index(result))
    if repeated := [label for label, count in Counter(result.tolist()).items() if count > 1]:
        raise ValueError(
            f"coords[{dim!r}] has the label {repeated[0]!r} more than once. "
            "For a column of groups, pass its distinct labels, or leave it to Model.index."
        )
    return result


def simplify_index(index: Any) -> Any:
    """An index of numbers, times or text. A period becomes its start, and other objects text."""
    import pandas as pd

    if hasattr(index, "categories"):
        index = index.astype(index.categories.dtype)
    if index.nlevels > 1:
        return index.to_flat_index().map(lambda parts: ", ".join(map(str, parts)))
    if _has_zone(index):
        return index
    if index.dtype == object or not isinstance(index.dtype, np.dtype):
        index = pd.Index(index.tolist(), name=index.name, tupleize_cols=False)
    if index.inferred_type == "date":
        index = pd.DatetimeIndex(index)
    if hasattr(index, "to_timestamp"):
        return index.to_timestamp()
    is_plain = index.dtype.kind in "biufmM" or index.inferred_type == "string"
    return index if is_plain else index.astype(str)


def storable_labels(labels: Any) -> Any:
    """Labels that NetCDF can hold. It has no time zones, so times are given by the local clock.

    If that clock shows a time twice, as when it goes back, they become text with their offsets.
    """
    if not _has_zone(labels):
        return labels
    local = labels.tz_localize(None)
    return local if local.nunique() == labels.nunique() else labels.astype(str)


def comparable_indexes(first: Any, second: Any) -> tuple[Any, Any]:
    """Two sets of labels as pandas indexes. Times in two zones are compared as instants.

    Beside labels with no zone, such as those of a result, times with one go by their own clock.
    """
    import pandas as pd  # it matches dates of different units, as plain equality would not

    first, second = (x if isinstance(x, pd.Index) else pd.Index(x) for x in (first, second))
    if _has_zone(first) and _has_zone(second):
        return first, second.tz_convert(first.tz)
    return _by_clock(first, second), _by_clock(second, first)


def _by_clock(labels: Any, other: Any) -> Any:
    is_text = _has_zone(labels) and other.inferred_type == "string"
    return labels.astype(str) if is_text else storable_labels(labels)


def _has_zone(labels: Any) -> bool:
    return getattr(labels, "tz", None) is not None


def positions(labels: Any, wanted: Any) -> np.ndarray:
    """Where each wanted label is among `labels`, or -1 if it is not."""
    labels, wanted = comparable_indexes(labels, wanted)
    return labels.get_indexer(wanted)


def are_same_set(labels: Any, other: Any) -> bool:
    """Whether both have the same labels, once each, in any order."""
    if len(labels) != len(other):
        return False
    labels, other = comparable_indexes(labels, other)
    if len(labels) and labels.dtype == other.dtype and other[0] not in labels:
        return False  # as is usual, and far quicker to see
    return labels.is_unique and other.is_unique and bool((labels.get_indexer(other) >= 0).all())


def are_numbered(labels: Any) -> bool:
    """Whether the labels are 0, 1, 2, ..., which is what a dimension has when it is given none."""
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


def as_dims(dims: DimsLike) -> Dims | None:
    if dims is None:
        return None
    result = (dims,) if isinstance(dims, str) else tuple(dims)
    names = [dim for dim in result if dim is not None]
    for name in names:
        check_name(name, "dimension")
    if len(set(names)) < len(names):
        raise ValueError(f"dims={result} names one dimension twice. Give each axis its own name.")
    return result


def shape_from_dims(dims: Dims, coords: Coords, natural: tuple[int, ...]) -> tuple[int, ...]:
    """The lengths of `dims`. One with no labels takes that of its axis in `natural`."""
    padded = [None] * len(dims) + list(natural)
    shape = []
    for dim, fallback in zip(dims, padded[len(natural) :]):
        length = len(coords[dim]) if dim and dim in coords else fallback
        if length is None:
            raise ShapeError(
                f"The length of the dimension {dim!r} is unknown. Give its labels in "
                f"Model(coords=...), which has {list(coords)}, or pass shape=."
            )
        shape.append(length)
    return tuple(shape)


def check_dims(dims: Dims, shape: tuple[int, ...], coords: Coords) -> None:
    """Refuse names that do not match the axes of `shape`."""
    if len(dims) != len(shape):
        raise ShapeError(f"dims={dims} must have an entry for each axis of the shape {shape}.")
    for dim, length in zip(dims, shape):
        if dim and dim in coords and len(coords[dim]) != length:
            raise ShapeError(
                f"The dimension {dim!r} has length {len(coords[dim])}, but the shape is {shape}."
            )


def check_fits(batch: tuple[int, ...], event: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Refuse a shape that is not one value for each member of a batch, or more of them.

    Broadcasting the other way would score each value several times.
    """
    rank = len(shape) - len(event)
    repeats = all(n in (1, m) for n, m in zip(reversed(batch), reversed(shape[:rank])))
    if rank < len(batch) or shape[rank:] != event or not repeats:
        advice = f" It must end in the event shape, {event}." * (shape[rank:] != event)
        raise ShapeError(
            f"The shape {shape} does not fit a distribution of shape {batch + event}.{advice}"
        )


def resizable_axes(dims: Dims) -> list[bool]:
    """New data may differ in the number of rows, and along any named dimension."""
    return [axis == 0 or dim is not None for axis, dim in enumerate(dims)]
