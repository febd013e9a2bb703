"""The dimensions and labels that a pandas or xarray object brings when it is declared."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.leaves import indexes_of
from probgraph.ppl import axes, checks, dimensions
from probgraph.ppl.axes import Axes, Axis
from probgraph.ppl.dimensions import Coords
from probgraph.ppl.variables import Dims

Entries = Callable[[Any], np.ndarray]

_UNNAMED = re.compile(r"(.*_)?dim_\d+")  # as xarray and our results call such an axis


class Labelled(NamedTuple):
    """An array whose entries stand in the order of its dimensions' labels.

    Attributes:
        coords: The labels of those dimensions that had none.
    """

    array: np.ndarray
    dims: Dims | None
    coords: dict[str, Any]
    axes: Axes


def read(
    name: str,
    value: Any,
    dims: Dims | None,
    coords: Coords,
    known: Mapping[str, Axis],
    entries: Entries = checks.as_numbers,
    neighbours: Sequence[Axis] = (),
) -> Labelled:
    """The `entries` of `value`, in the order of its dimensions.

    Args:
        name: The variable's name.
        value: Any array. The names of its own axes stand in for absent `dims`.
        dims: The names of its axes.
        coords: The labels along each dimension.
        known: The order along each dimension.
        entries: What reads the array.
        neighbours: Axes that it will meet, whose order it takes where no dimension sets one.
    """
    array, indexes = entries(value), _indexes(value)
    names = [index.name for index in indexes]
    if dims and len(dims) == len(names) == len(set(names)) and set(dims) == set(names):
        places = [names.index(dim) for dim in dims]
        array, indexes = array.transpose(places), [indexes[place] for place in places]
    if dims is not None and len(dims) != array.ndim:
        return Labelled(array, dims, {}, ())
    own = [axis_of(repr(name), index) for index in indexes]
    own = own or [Axis(repr(name), length) for length in array.shape]
    if dims is None:
        dims = _own_dims(name, indexes, coords) if indexes else (None,) * array.ndim
    found, named, new = [], list(dims), dict[str, Any]()
    for place, (dim, axis) in enumerate(zip(dims, own)):
        axis = axis._replace(dim=dim)
        wanted = known[dim] if dim in known else _leader(axis, {**coords, **new}, neighbours)
        if (order := None if wanted is None else axes.order_like(axis, wanted)) is not None:
            array, axis = array.take(order, place), axis.taken(order)
            array.flags.writeable = False
            named[place] = dim = dim or f"{name}_dim_{place}"
        index = axis.rows if axis.labels is None else axis.labels
        is_new = dim not in coords and index is not None and index.is_unique
        if dim is not None and is_new and (order is not None or _has_labels(indexes[place])):
            new[dim] = index
        found.append(_along(axis._replace(dim=dim), known.get(dim or ""), array, place))
    return Labelled(array, tuple(named), new, tuple(found))


def learnt(known: Mapping[str, Axis], own: Axes) -> dict[str, Axis]:
    """The dimensions that these axes lie along, with any index that they are the first to bring."""
    return {
        x.dim: axes.filled(known.get(x.dim, Axis(f"the dimension {x.dim!r}", x.length)), x)
        for x in own
        if x and x.dim is not None and x.length is not None
    }


def axis_of(source: str, index: Any) -> Axis:
    return Axis.of_index(source, index, _name(index) is not None)


def is_uniform(array: np.ndarray, axis: int) -> bool:
    """Whether its order along the axis cannot matter."""
    return not array.size or bool((array == array.take([0], axis)).all())


def namesakes(own: Any, coords: Coords) -> Iterator[str]:
    """The dimensions with these same labels. Numbers do not count, as unrelated ones share them."""
    if own.dtype.kind not in "biuf":
        yield from (dim for dim, known in coords.items() if dimensions.are_same_set(own, known))


def _indexes(value: Any) -> list[Any]:
    parts = [x for x in value if hasattr(x, "iloc")] if isinstance(value, list | tuple) else []
    if not all(x.index.equals(parts[0].index) for x in parts):
        raise ValueError("Its parts have different indexes. Join them with pandas.concat.")
    return indexes_of(value)


def _name(index: Any) -> str | None:
    name = index.name
    return name if isinstance(name, str) and not _UNNAMED.fullmatch(name) else None


def _has_labels(index: Any) -> bool:
    """Whether it is more than the index that pandas gives by default."""
    return _name(index) is not None or not dimensions.are_numbered(index)


def _leader(axis: Axis, coords: Coords, neighbours: Sequence[Axis]) -> Axis | None:
    """The same towns under another name, or along a matrix's other axis, must line up too."""
    if axis.labels is not None and (dim := next(namesakes(axis.labels, coords), None)):
        return Axis.of_coords(dim, coords[dim])
    return next((x for x in neighbours if axes.have_same_entries(axis, x)), None)


def _along(axis: Axis, dimension: Axis | None, array: np.ndarray, place: int) -> Axis:
    """The axis, noting if it goes by position where the user has not stated the order."""
    is_matched = axis.has_index and (
        dimension is None or not dimension.has_index or axes.are_comparable(axis, dimension)
    )
    is_stated = dimension is not None and dimension.is_stated
    if not (is_matched or is_stated or is_uniform(array, place)):
        return axis._replace(plain=axis.source)
    return axis


def _own_dims(variable: str, indexes: list[Any], coords: Coords) -> Dims:
    """Unnamed axes with the same labels, such as the columns of one table, share a dimension."""
    dims: list[str | None] = []
    for place, index in enumerate(indexes):
        name, labels = _name(index), dimensions.simplified(index)
        if not labels.is_unique:
            name = name if name in coords and name not in dims else None
        elif _has_labels(index) and (name is None or name in dims):
            unnamed = (dim for dim in coords if _UNNAMED.fullmatch(dim) and dim not in dims)
            alike = (dim for dim in unnamed if dimensions.are_same_set(labels, coords[dim]))
            named = (dim for dim in namesakes(labels, coords) if dim not in dims)
            name = next(alike, None) or next(named, f"{variable}_dim_{place}")
        dims.append(name)
    return dimensions.as_dims(dims) or ()
