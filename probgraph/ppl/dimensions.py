"""Named dimensions, and how they settle the shape of a variable."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph.core.types import ShapeError
from probgraph.ppl.variables import Dims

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
    result = storable(labels) if hasattr(labels, "get_indexer") else np.array(labels)
    if result.ndim != 1:
        raise ValueError(
            f"coords[{dim!r}] must be a sequence of labels, such as range(8), not {labels!r}."
        )
    if result.dtype == object and not all(isinstance(label, str) for label in result):
        import pandas as pd

        result = storable(pd.Index(result))
    if repeated := [label for label, count in Counter(result.tolist()).items() if count > 1]:
        raise ValueError(
            f"coords[{dim!r}] has the label {repeated[0]!r} more than once. "
            "For a column of groups, pass its distinct labels, or leave it to Model.index."
        )
    return result


def storable(index: Any) -> Any:
    """A pandas index of a kind that NetCDF holds, so that a result is sure to save.

    A period becomes its start, a time with a zone UTC, and any other object text.
    """
    import pandas as pd

    if hasattr(index, "categories"):
        index = index.astype(index.categories.dtype)
    if index.nlevels > 1:
        return index.to_flat_index().map(lambda parts: ", ".join(map(str, parts)))
    if index.dtype == object or not isinstance(index.dtype, np.dtype):
        index = pd.Index(index.tolist(), name=index.name, tupleize_cols=False)
    if index.inferred_type == "date":
        index = pd.DatetimeIndex(index)
    if hasattr(index, "to_timestamp"):
        return index.to_timestamp()
    if getattr(index, "tz", None) is not None:
        return index.tz_convert(None)
    is_plain = index.dtype.kind in "biufmM" or index.inferred_type == "string"
    return index if is_plain else index.astype(str)


def positions(labels: Any, wanted: Any) -> np.ndarray:
    """Where each wanted label is among `labels`, or -1 if it is not."""
    import pandas as pd  # it matches dates of different units, as plain equality would not

    return pd.Index(labels).get_indexer(pd.Index(wanted))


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


def resizable(dims: Dims) -> list[bool]:
    """New data may differ in the number of rows, and along any named dimension."""
    return [axis == 0 or dim is not None for axis, dim in enumerate(dims)]
