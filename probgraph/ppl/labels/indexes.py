"""The dimensions and labels that a pandas or xarray object brings when it is declared."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.graph.leaves import indexes_of, names_of
from probgraph.ppl import checks
from probgraph.ppl.labels import axes, dimensions
from probgraph.ppl.labels.axes import Axes, Axis
from probgraph.ppl.labels.dimensions import Coords, Dims

Converter = Callable[[Any], np.ndarray]

_UNNAMED = re.compile(r"(.*_)?dim_\d+")  # as xarray and our results call such an axis


class LabelledArray(NamedTuple):
    """An array whose entries stand in the order of its dimensions' labels.

    Attributes:
        coords: The labels of those dimensions that had none.
    """

    array: np.ndarray
    dims: Dims | None
    coords: dict[str, Any]
    axes: Axes


def read_array(
    name: str,
    value: Any,
    dims: Dims | None,
    coords: Coords,
    known: Mapping[str, Axis],
    convert: Converter = checks.as_numbers,
    neighbours: Sequence[Axis] = (),
) -> LabelledArray:
    """The entries of `value`, in the order of its dimensions.

    Args:
        name: The variable's name.
        value: Any array. The names of its own axes stand in for absent `dims`.
        dims: The names of its axes.
        coords: The labels along each dimension.
        known: The order along each dimension.
        convert: What turns `value` into an array.
        neighbours: Axes that it will meet, whose order it takes where no dimension sets one.
    """
    array, indexes = convert(value), _indexes(value)
    names = list(names_of(value) or (getattr(index, "name", None) for index in indexes))
    array_axes = axes_from(repr(name), array.shape, indexes, names_of(value))
    if dims and len(dims) == len(names) == len(set(names)) and set(dims) == set(names):
        places = [names.index(dim) for dim in dims]
        array, array_axes = array.transpose(places), [array_axes[place] for place in places]
    if dims is not None and len(dims) != array.ndim:
        return LabelledArray(array, dims, {}, ())
    if dims is None:
        dims = _infer_dims(name, array_axes, names, coords) if indexes else (None,) * array.ndim
    found, named, new = [], list(dims), dict[str, Any]()
    for place, (dim, axis) in enumerate(zip(dims, array_axes)):
        axis = axis._replace(dim=dim)
        wanted = known.get(dim or "") or _axis_to_follow(axis, {**coords, **new}, neighbours)
        order = axes.order_like(axis, wanted) if wanted and axis.has_index else None
        if order is not None:
            array, axis = array.take(order, place), axis.reorder(order)
            array.flags.writeable = False
            named[place] = dim = dim or f"{name}_dim_{place}"
        if dim is not None and dim not in coords and _brings_labels(axis):
            new[dim] = axis.index_in_use
        found.append(
            _mark_if_positional(axis._replace(dim=dim), known.get(dim or ""), array, place)
        )
    return LabelledArray(array, tuple(named), new, tuple(found))


def declared_axes(known: Mapping[str, Axis], array_axes: Axes) -> Axes:
    """The axes as later formulas see them. What is declared along `coords` is in their order."""
    return tuple(
        x._replace(plain=None) if x and x.dim and x.dim in known and known[x.dim].is_stated else x
        for x in array_axes
    )


def dimension_axes(known: Mapping[str, Axis], array_axes: Axes) -> dict[str, Axis]:
    """The dimensions that these axes lie along, with any index that they are the first to bring."""
    return {
        x.dim: axes.fill_in(known.get(x.dim, Axis(f"the dimension {x.dim!r}", x.length)), x)
        for x in array_axes
        if x and x.dim is not None and x.length is not None
    }


def axes_of(source: str, value: Any) -> list[Axis]:
    """The axes of any array."""
    return axes_from(source, np.shape(value), indexes_of(value), names_of(value))


def axes_from(
    source: str, shape: tuple[int, ...], indexes: Sequence[Any], names: Sequence[Any]
) -> list[Axis]:
    """The axes of an array, given its pandas indexes and its xarray names, if it has such."""
    found = []
    for length, index, name in itertools.zip_longest(shape, indexes, names):
        axis = Axis(source, length, name=_name(name))
        if index is not None:
            simple = dimensions.simplify_index(index)
            is_rows = are_row_numbers(simple)
            axis = axis._replace(rows=simple) if is_rows else axis._replace(labels=simple)
        found.append(axis)
    return found


def are_row_numbers(index: Any) -> bool:
    """Whether it is a pandas index of integers with no name."""
    return index.dtype.kind in "iu" and hasattr(index, "name") and _name(index.name) is None


def is_uniform(array: np.ndarray, axis: int) -> bool:
    """Whether its order along the axis cannot matter."""
    return not array.size or bool((array == array.take([0], axis)).all())


def _dims_with_labels(labels: Any, coords: Coords) -> Iterator[str]:
    """The dimensions with these same labels. Numbers do not count, as unrelated ones share them."""
    if labels.dtype.kind not in "biuf":
        yield from (dim for dim, known in coords.items() if dimensions.are_same_set(labels, known))


def _indexes(value: Any) -> list[Any]:
    """As `indexes_of`. A list of pandas objects has theirs, after an axis with none."""
    parts = [x.axes for x in value if hasattr(x, "iloc")] if isinstance(value, list | tuple) else []
    if not all(a.equals(b) for part in parts for a, b in zip(part, parts[0])):
        raise ValueError("Its parts have different indexes. Join them with pandas.concat.")
    return [None, *parts[0]] if parts else indexes_of(value)


def _name(name: object) -> str | None:
    return name if isinstance(name, str) and not _UNNAMED.fullmatch(name) else None


def _brings_labels(axis: Axis) -> bool:
    """Whether its index could label a dimension, and says more than pandas' default one."""
    if not axis.has_index or not axis.index_in_use.is_unique:
        return False
    return axis.rows is None or axis.moved is not None or not dimensions.are_numbered(axis.rows)


def _axis_to_follow(axis: Axis, coords: Coords, neighbours: Sequence[Axis]) -> Axis | None:
    """A dimension or a neighbouring axis with the same labels, whose order the axis must take."""
    if axis.labels is not None and (dim := next(_dims_with_labels(axis.labels, coords), None)):
        return Axis.of_coords(dim, coords[dim])
    return next((x for x in neighbours if axes.have_same_entries(axis, x)), None)


def _mark_if_positional(axis: Axis, dimension: Axis | None, array: np.ndarray, place: int) -> Axis:
    """The axis, marked `plain` if its entries can only be matched by position."""
    is_matched = axis.has_index and (
        dimension is None or not dimension.has_index or axes.are_comparable(axis, dimension)
    )
    return axis if is_matched or is_uniform(array, place) else axis._replace(plain=axis.source)


def _infer_dims(variable: str, array_axes: list[Axis], names: list[Any], coords: Coords) -> Dims:
    """The dimensions of an array that was given no `dims`.

    Unnamed axes with the same labels, such as the columns of one table, share one. Row numbers
    must be in the same order too, as unrelated tables have the same ones.
    """
    dims: list[str | None] = []
    for place, (axis, name) in enumerate(zip(array_axes, map(_name, names))):
        labels = axis.index_in_use
        if axis.has_index and not labels.is_unique:
            name = name if name in coords and name not in dims else None
        elif _brings_labels(axis) and (name is None or name in dims):
            unnamed = (dim for dim in coords if _UNNAMED.fullmatch(dim) and dim not in dims)
            is_same = dimensions.are_same_set if axis.rows is None else np.array_equal
            alike = (dim for dim in unnamed if is_same(labels, coords[dim]))
            named = (dim for dim in _dims_with_labels(labels, coords) if dim not in dims)
            name = next(alike, None) or next(named, f"{variable}_dim_{place}")
        dims.append(name)
    return dimensions.as_dims(dims) or ()
