"""The dimensions and labels that a pandas or xarray object brings with it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.leaves import Constant
from probgraph.core.node import Node, toposort
from probgraph.core.origin import callers_level
from probgraph.ppl import checks, dimensions
from probgraph.ppl.dimensions import Coords
from probgraph.ppl.variables import Dims

Entries = Callable[[Any], np.ndarray]

_UNNAMED = re.compile(r"(.*_)?dim_\d+")  # as xarray and our results call such an axis


class Labelled(NamedTuple):
    """An array whose entries stand in the order of its dimensions' labels.

    Attributes:
        coords: The labels of those dimensions that had none.
        moved: The axes along which entries had to be put in order.
    """

    array: np.ndarray
    dims: Dims | None
    coords: dict[str, Any]
    moved: tuple[int, ...] = ()


def read(
    name: str, value: Any, dims: Dims | None, coords: Coords, entries: Entries = checks.as_numbers
) -> Labelled:
    """The `entries` of `value`. Its own names for its axes stand in for absent `dims`."""
    array, axes = entries(value), _axes_of(value)
    names = list(getattr(value, "dims", ())) if hasattr(value, "indexes") else []
    names = names or [axis.name for axis in axes]
    if dims and len(dims) == len(names) == len(set(names)) and set(dims) == set(names):
        places = [names.index(dim) for dim in dims]
        array, axes = array.transpose(places), [axes[place] for place in places]
    if not axes or (dims is not None and len(dims) != len(axes)):
        return Labelled(array, dims, {})
    dims = _own_dims(name, axes, coords) if dims is None else dims
    new: dict[str, Any] = {}
    moved = []
    for place, (dim, axis) in enumerate(zip(dims, axes)):
        if dim is None or axis.labels is None:
            continue
        if dim not in coords:
            if not axis.labels.is_unique:
                continue
            new[dim] = _in_known_order(axis.labels, {**coords, **new})
        if (order := _order(axis, dim, new[dim] if dim in new else coords[dim])) is not None:
            array = entries(array.take(order, place))
            moved.append(place)
    return Labelled(array, dims, new, tuple(moved))


def warn_of_plain_arrays(name: str, value: Labelled, parameters: list[Node]) -> None:
    """An array with no labels stays as it is, and may have been in the order that `value` had."""
    lengths = {value.array.shape[axis] for axis in value.moved}
    nodes = toposort(parameters) if lengths else ()
    if any(isinstance(x.op, Constant) and lengths.intersection(x.op.value.shape) for x in nodes):
        warnings.warn(
            f"The values of {name!r} were put in the order of the model's labels. Its distribution "
            "reads a plain array, which is taken to be in that order already. If it is not, "
            "declare it with Model.data, so that it is matched by label too.",
            stacklevel=callers_level(),
        )


def warn_of_plain_values(
    name: str, value: Any, parameters: list[Node], moved: Mapping[Node, set[int]]
) -> None:
    """The other way round. `moved` has the lengths along which data were put in order."""
    lengths = set(np.shape(value)) if moved else set()
    if any(axis.labels is not None for axis in _axes_of(value)) or not lengths:
        return
    if found := [x for x in toposort(parameters) if lengths & moved.get(x, set())]:
        warnings.warn(
            f"The data {found[0].name!r} were put in the order of the model's labels. The values "
            f"of {name!r} have no labels, and are taken to be in that order already. Give them "
            "labels, so that they are matched too.",
            stacklevel=callers_level(),
        )


def are_same_set(own: Any, other: Any) -> bool:
    """Whether a pandas index without repeats has just the other labels, in any order."""
    return len(own) == len(other) and bool((own.get_indexer(other) >= 0).all())


def namesakes(own: Any, coords: Coords) -> Iterator[str]:
    """The dimensions with these same labels. Numbers do not count, as unrelated ones share them."""
    if own.dtype.kind not in "biuf":
        yield from (dim for dim, known in coords.items() if are_same_set(own, known))


def are_numbered(labels: Any) -> bool:
    """Whether the labels are 0, 1, 2, ..., which is what a dimension has when it is given none."""
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


class _Axis(NamedTuple):
    name: str | None
    labels: Any  # a pandas index, or None

    @property
    def is_row_numbers(self) -> bool:
        """Sorting or filtering a table leaves these out of order, and that means nothing."""
        return self.name is None and self.labels.dtype.kind in "iu"


def _axes_of(value: Any) -> list[_Axis]:
    if hasattr(value, "dims") and hasattr(value, "indexes"):
        found = [(dim, value.indexes.get(dim)) for dim in value.dims]
    elif hasattr(value, "axes") and hasattr(value, "iloc"):
        found = [(index.name, index) for index in value.axes]
    else:
        return []
    axes = []
    for name, index in found:
        name = name if isinstance(name, str) and not _UNNAMED.fullmatch(name) else None
        has_labels = index is not None and not (name is None and are_numbered(index))
        axes.append(_Axis(name, dimensions.storable(index) if has_labels else None))
    return axes


def _own_dims(variable: str, axes: list[_Axis], coords: Coords) -> Dims:
    """Unnamed axes with the same labels, such as the columns of one table, share a dimension."""
    dims: list[str | None] = []
    for place, (name, labels) in enumerate(axes):
        if labels is not None and not labels.is_unique:
            name = name if name in coords and name not in dims else None
        elif labels is not None and (name is None or name in dims):
            unnamed = (dim for dim in coords if _UNNAMED.fullmatch(dim) and dim not in dims)
            alike = (dim for dim in unnamed if set(coords[dim]) == set(labels))
            named = (dim for dim in namesakes(labels, coords) if dim not in dims)
            name = next(alike, None) or next(named, f"{variable}_dim_{place}")
        dims.append(name)
    return dimensions.as_dims(dims) or ()


def _in_known_order(own: Any, coords: Coords) -> Any:
    """The same towns under another name, or along a matrix's other axis, must line up too."""
    dim = next(namesakes(own, coords), None)
    return own if dim is None else own[own.get_indexer(coords[dim])]


def _order(axis: _Axis, dim: str, wanted: Any) -> np.ndarray | None:
    """Where each wanted label is along the axis, or None if its entries can stay as they are."""
    import pandas as pd

    if axis.is_row_numbers and (are_numbered(wanted) or set(axis.labels) != set(wanted)):
        return None
    own, wanted = axis.labels, pd.Index(wanted)
    order = own.get_indexer(wanted) if own.is_unique else np.full(len(wanted), -1)
    if len(own) == len(wanted) and (order >= 0).all():
        return None if (order == np.arange(len(own))).all() else order
    if are_numbered(wanted):
        return None
    if not own.is_unique:
        problem = f"has {own[own.duplicated()].tolist()[0]!r} more than once"
    elif (order < 0).any():
        problem = f"lacks {wanted[order < 0].tolist()[0]!r}"
    else:
        problem = f"also has {own.delete(order).tolist()[0]!r}"
    raise ValueError(
        f"Its labels are not those of the dimension {dim!r}: it {problem}. "
        "To go by position, pass its .to_numpy()."
    )
