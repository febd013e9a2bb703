"""The new data and labels of a prediction, read and lined up with each other."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from probgraph.core.graph.types import ShapeError
from probgraph.ppl import checks
from probgraph.ppl.labels import axes, dimensions, groups, indexes
from probgraph.ppl.labels.axes import Axis
from probgraph.ppl.predictive.dependence import Dependence
from probgraph.ppl.predictive.spaces import Space
from probgraph.ppl.spec.model_spec import (
    ModelBase,
    TableData,
    leaf_of,
    read_table,
    spec_of,
    variables_of,
)
from probgraph.ppl.spec.variables import Data, GroupIndex, Imputed, Latent, Observed, Variable


def values_by_name(model: ModelBase, data: Any) -> tuple[TableData, bool]:
    """What `data=` has for the model, and whether it is a table that has other columns too."""
    names = [x.name for x in variables_of(model, Data, Observed)]
    is_table = hasattr(data, "columns") or hasattr(data, "data_vars")
    if data is not None and not (is_table or hasattr(data, "keys")):
        raise TypeError(f"data must hold values by name, as a dict or a table does, not {data!r}.")
    keys = [] if data is None else list(data.columns if hasattr(data, "columns") else data.keys())
    found = read_table(model, {name: data[name] for name in keys}, new_rows=True)
    keys = list(found.data)
    for name in keys:
        if name in spec_of(model).before_do:
            raise ValueError(f"{name!r} is set by pg.do and given in data= too. Leave out one.")
        is_raw = is_table and model.read_table is not None  # its columns may have any names
        if not is_raw and any(x.name == name for x in variables_of(model, Latent)):
            raise ValueError(f"{name!r} is a latent, not data. Set it with pg.do(model, {{...}}).")
    unused = [name for name in keys if name not in names]
    if unused and (not is_table or unused == keys):
        raise ValueError(f"The model has no data named {unused[0]!r}. It has {names}.")
    return found._replace(data={k: found.data[k] for k in keys if k in names}), bool(unused)


def converter_for(variable: Variable) -> indexes.Converter:
    """The function that turns a new value of a variable into an array. An index takes labels."""
    if (categories := getattr(variable, "categories", None)) is not None:
        return functools.partial(groups.as_codes, categories)
    return groups.as_label_array if isinstance(variable, GroupIndex) else checks.as_numbers


def _in_fitted_dtype(variable: Data | Observed, array: np.ndarray) -> np.ndarray:
    """A new value in the fitted dtype, unless that would lose its fractions or its gaps."""
    if type(variable) in (Observed, GroupIndex):
        return array
    if not isinstance(variable, Imputed):
        checks.refuse_nan(array, "The new value")
    converted = array.astype(variable.value.dtype)
    return converted if converted.dtype.kind == "f" or (converted == array).all() else array


class PredictionRequest:
    """New values and labels, with the entries along each space in one order.

    Args:
        model: The fitted model.
        dependence: Its spaces.
        data: New values, by name.
        coords: New labels, by dimension.

    Attributes:
        arrays: The variables that have new values.
        given: Those values, by name.
        stated: The spaces that have new labels in `coords`.
        orders: For each space along which something is given, the order of its entries.
    """

    def __init__(
        self,
        model: ModelBase,
        dependence: Dependence,
        data: Mapping[str, Any],
        coords: Mapping[str, Any],
    ) -> None:
        self._model, self.dependence = model, dependence
        self.coords, self.given = coords, dict[str, np.ndarray]()
        self.stated = {dependence.dims[dim] for dim in coords}
        self.orders: dict[Space, Axis] = {}
        for dim, given in coords.items():
            self._add_axis(dependence.dims[dim], Axis.of_coords(dim, given))
        known = [x for x in dependence.variables if isinstance(x, Data | Observed)]
        self.arrays = [x for x in known if x.name in data]
        found = {x: self._read(x, data[x.name]) for x in self.arrays}
        for x, labelled in found.items():
            with checks.about(x.label):
                self.given[x.name] = self._align(x, labelled)

    def fitted_order(self, space: Space) -> Axis:
        """What is known of the order of the fitted entries."""
        spec, dependence = spec_of(self._model), self.dependence
        dims = [dim for dim, x in dependence.dims.items() if x is space]
        dims.sort(key=self.coords.__contains__)  # so that one with new labels takes precedence
        known = [spec.dimensions.get(dim) for dim in reversed(dims)]
        for x in dependence.leaves.values():
            leaf_axes = spec.leaf_axes.get(leaf_of(x), ())
            known += [axis for axis, y in zip(leaf_axes, dependence.axes(x)) if y is space]
        whole = [x for x in known if x and x.length == space.length]
        return functools.reduce(axes.fill_in, whole or [Axis("the fitted data", space.length)])

    def _read(self, x: Data | Observed, value: Any) -> indexes.LabelledArray:
        with checks.about(x.label):
            found = indexes.read_array(x.name, value, x.dims, {}, {}, converter_for(x))
            shape, is_open = found.array.shape, dimensions.resizable_axes(x.dims)
            fits = all(m == n or free for m, n, free in zip(shape, x.shape, is_open))
            if len(shape) != len(x.shape) or not fits:
                advice = " To set all its entries alike, use pg.do." * (not shape)
                raise ShapeError(
                    f"Its shape was {x.shape}, and cannot become {shape}. Only the first axis and "
                    f"named ones may change.{advice}"
                )
            return found._replace(array=_in_fitted_dtype(x, found.array))

    def _align(self, x: Data | Observed, found: indexes.LabelledArray) -> np.ndarray:
        """A new array, put in the order that each of its spaces has been given so far."""
        array = found.array
        for place, (space, axis) in enumerate(zip(self.dependence.axes(x), found.axes)):
            if space is None or axis is None:
                continue
            if place and space not in self.orders and self._are_fitted_columns(space, axis):
                self.orders[space] = self.fitted_order(space)._replace(moved=None, plain=None)
            wanted = self.orders.get(space)
            if axis.dim and axis.dim in self.coords:
                wanted = Axis.of_coords(axis.dim, self.coords[axis.dim])
            order = axes.order_like(axis, wanted) if wanted and axis.has_index else None
            if order is not None:
                array, axis = array.take(order, place), axis.reorder(order)
            is_known = space in self.stated or self.orders.get(space, axis).is_stated
            self._add_axis(space, axis._replace(plain=None) if is_known else axis)
        return array

    def _add_axis(self, space: Space, axis: Axis) -> None:
        known = self.orders.get(space)
        if known and known.length != axis.length:
            raise ShapeError(
                f"There are {axis.length} entries in {axis.source} and {known.length} in "
                f"{known.source}, along axes that the model lines up."
            )
        self.orders[space] = axes.join(known, axis) if known else axis

    def _are_fitted_columns(self, space: Space, axis: Axis) -> bool:
        """Whether a table's columns must be the fitted ones, in whose order they are then put."""
        if axes.have_same_entries(axis, self.fitted_order(space)):
            return True
        # Other columns are new ones only if the model has a dimension for them, as `beta` may.
        named = [x for x in variables_of(self._model, Latent, Observed) if axis.dim in x.dims]
        is_text = axis.labels is not None and axis.labels.inferred_type == "string"
        return is_text and not named and axis.dim in spec_of(self._model).coords
