"""A model's data and labels as a prediction changes them, and how new entries match old ones."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.node import ArrayLike, Node
from probgraph.core.specialise import size_variables
from probgraph.core.types import ShapeError
from probgraph.ppl import axes, checks, dimensions, groups, labels
from probgraph.ppl.axes import Axes, Axis
from probgraph.ppl.formulas import Context
from probgraph.ppl.ledger import (
    V,
    context_of,
    gap_latents,
    labels_of,
    leaf_of,
    predictors,
    variables_of,
)
from probgraph.ppl.model import Model
from probgraph.ppl.variables import Data, Imputed, Index, Latent, Observed, Term, Variable


class Setting:
    """New values for some of a model's data, and new labels for some of its dimensions.

    Attributes:
        coords: The labels along each dimension whose length is settled so far.
        labelled: The dimensions that were given new labels. Along others, entries go by position.
        given: The new arrays, by name. Those of an index hold labels.
        data: Every array of data and every imputed predictor, new or not, by name.
        changed: The data that do not merely extend, cut or reorder what was fitted.
        redrawn: The names of the latents that are not to keep their fitted values.
    """

    def __init__(
        self,
        model: Model,
        data: Mapping[str, ArrayLike] | None,
        coords: Mapping[str, Any] | None,
        redraw: str | Sequence[str] = (),
    ) -> None:
        self.model, self._fitted, self._context = model, labels_of(model), context_of(model)
        self.redrawn = {redraw} if isinstance(redraw, str) else set(redraw)
        gaps = gap_latents(model)
        latents = [x.name for x in variables_of(model, Latent) if x not in gaps]
        if unknown := self.redrawn.difference(latents):
            raise ValueError(f"redraw has {min(unknown)!r}, but the latents are {latents}.")
        self.coords = {dim: dimensions.as_labels(dim, x) for dim, x in (coords or {}).items()}
        self.labelled = set(self.coords)
        if unknown := self.labelled - model.coords.keys():
            raise ValueError(
                f"The model has no dimension {min(unknown)!r}. It has {list(model.coords)}."
            )
        arrays: dict[str, Any] = {x.name: x for x in variables_of(model, Data, Observed)}
        if data is not None and not hasattr(data, "keys"):
            raise TypeError(f"data must hold values by name, as a dict does, not {data!r}.")
        data = {} if data is None else dict(data)
        if unknown := data.keys() - arrays.keys():
            raise ValueError(
                f"The model has no data named {min(unknown)!r}. It has {list(arrays)}."
            )
        self._dimensions = {dim: Axis.of_coords(dim, x) for dim, x in self.coords.items()}
        self._axes: dict[str, Axes] = {}
        # Along these, something keeps its fitted entries.
        kept = [x for x in predictors(model) if x.name not in data] + variables_of(model, Latent)
        self._anchored = {dim for x in kept for dim in x.dims}
        values = {name: self._labelled(arrays[name], x) for name, x in data.items()}
        self.given = {name: self._checked(arrays[name], x) for name, x in values.items()}
        known = predictors(model)
        self.data = {x.name: self._value_of(x) for x in known}
        counts = self._counts()
        self.changed = [x for x in known if x.node not in counts and not self._agrees(x)]

    def prepared(self, variable: V) -> V:
        """The variable, with its formula aligned with the new data and safe for their values."""
        if not (self.given or self.labelled) or isinstance(variable, Imputed):
            return variable
        field = "distribution" if isinstance(variable, Latent | Observed) else "node"
        old = getattr(variable, field)
        new, _ = self._new_context.prepared(old, self._axes_of(variable))
        return variable if new is old else dataclasses.replace(variable, **{field: new})

    def settle(self, variable: Variable, shape: tuple[int, ...]) -> None:
        """Fix the lengths of the variable's dimensions, or check them against those fixed."""
        for dim, length in zip(variable.dims, shape):
            if dim is not None and dim not in self.coords:
                old = self._fitted[dim]
                is_matched = any(dim in x.dims for x in variables_of(self.model, Latent))
                if len(old) != length and is_matched and not dimensions.are_numbered(old):
                    raise ShapeError(
                        f"The dimension {dim!r} has {len(old)} labels, but its length is now "
                        f"{length}. Pass its new labels in coords=."
                    )
                is_same = len(old) == length and not self._is_renumbered(dim)
                self.coords[dim] = old if is_same else np.arange(length)
        dimensions.check_dims(variable.dims, shape, self.coords)

    def places(self, variable: Variable, shape: tuple[int, ...]) -> list[np.ndarray]:
        """Along each axis of the new shape, the old position of each entry, or -1 for a new one."""
        found = []
        for dim, old, new in zip(variable.dims, variable.shape, shape):
            if dim is not None and dim in self.labelled:
                found.append(dimensions.positions(self._fitted[dim], self.coords[dim]))
            else:
                found.append(np.where(np.arange(new) < old, np.arange(new), -1))
        return found

    def keeps_its_rows(self, data: Data | Imputed) -> bool:
        """Whether labels show that its fitted rows stand where they did, whatever they now hold."""
        dim = data.dims[0] if data.dims else None
        return dim is not None and dim in self.labelled and not self.has_moved(dim)

    def has_other_rows(self, predictor: Imputed) -> bool:
        """Whether its new value is of other cases, whose gaps are not those that were fitted."""
        return predictor in self.changed or (
            predictor.name in self.given
            and not self.keeps_its_rows(predictor)
            and any(x.shape[:1] == predictor.shape[:1] for x in self.changed)
        )

    def has_moved(self, dim: str) -> bool:
        """Whether a label that was fitted now stands at another position."""
        places = dimensions.positions(self._fitted[dim], self.coords[dim])
        return bool(((places >= 0) & (places != np.arange(len(places)))).any())

    @functools.cached_property
    def _orders(self) -> dict[str, Axis]:
        """The order along each dimension, new or as fitted."""
        return {**self._context.dimensions, **self._dimensions}

    @functools.cached_property
    def _new_context(self) -> Context:
        known = variables_of(self.model, Data)
        scored: list[Variable] = [*variables_of(self.model, Latent, Observed)]
        return self._context._replace(
            values={x.node: pg.constant(self.data[x.name]) for x in known},
            leaves={leaf_of(x): self._axes_of(x) for x in [*known, *scored]},
            dimensions=self._orders,
            safe={},
        )

    def _axes_of(self, variable: Variable) -> Axes:
        """Its axes as they were given, or else as its dimensions or its fitted data have them."""
        if variable.name in self._axes:
            return self._axes[variable.name]
        if isinstance(variable, Data):
            own = self._context.leaves[variable.node]
        else:  # its lengths follow from its formula
            own = tuple(Axis(variable.label, None, is_movable=True) for _ in variable.dims)
        return tuple(
            self._orders.get(dim or "") or (x and x._replace(moved=None, plain=None))
            for dim, x in zip(variable.dims, own)
        )

    def _labelled(self, variable: Data | Observed, value: ArrayLike) -> np.ndarray:
        """A pandas or xarray object's labels serve as `coords`, where the fit had labels too."""
        entries = groups.as_members if isinstance(variable, Index) else checks.as_numbers
        if (categories := getattr(variable, "categories", None)) is not None:
            entries = functools.partial(groups.as_codes, categories)
        read = functools.partial(labels.read, variable.name, value, variable.dims, entries=entries)
        with checks.about(variable.label):
            found = read(self.coords, self._dimensions)
            fitted = {
                dim: self._fitted[dim]
                for dim, new in found.coords.items()
                if self._goes_by_position(dim, new, is_column=variable.dims.index(dim) > 0)
            }
            held = [*fitted, *(x.dim for x in found.axes if x and self._keeps_order(x, found))]
            if held:
                self._dimensions |= {dim: self._context.dimensions[dim] for dim in held if dim}
                found = read(self.coords | fitted, self._dimensions)
        self._dimensions |= labels.learnt(self._dimensions, found.axes)
        own = tuple(x._replace(moved=None) if x and x.dim in held else x for x in found.axes)
        self._axes[variable.name] = labels.declared(self._dimensions, own)
        for dim, new in (found.coords | fitted).items():
            if not dimensions.are_numbered(self._fitted[dim]):
                self.coords[dim] = new
                self.labelled.add(dim)
        return found.array

    def _is_renumbered(self, dim: str) -> bool:
        """Whether a table's row numbers were fitted, and a new table has brought its own."""
        is_new = dim in self._dimensions and self._dimensions[dim].rows is not None
        return is_new and dim not in self._anchored and labels.are_row_numbers(self._fitted[dim])

    def _keeps_order(self, axis: Axis, found: labels.Labelled) -> bool:
        """Whether it has the fitted rows, beside entries that have no new labels to follow."""
        dim = axis.dim
        if dim is None or dim in self._dimensions or dim not in self._anchored:
            return False
        brings_labels = dim in found.coords and not dimensions.are_numbered(self._fitted[dim])
        return not brings_labels and axes.have_same_entries(axis, self._context.dimensions[dim])

    def _goes_by_position(self, dim: str, new: Any, is_column: bool) -> bool:
        """Whether the fitted labels must hold, as `X @ beta` needs if `beta` has no labels."""
        old, latents = self._fitted[dim], variables_of(self.model, Latent)
        if dimensions.are_numbered(old):
            return False
        is_reordered = dimensions.are_same_set(new, old)
        if is_column and is_reordered:  # a plain mean or covariance may go with them too
            return True
        if any(dim in x.dims for x in latents):
            return False
        if is_reordered:
            has_twin = bool(set(labels.namesakes(new, self._fitted)) - {dim})
            return has_twin or any(len(old) in x.shape for x in latents)
        is_predicted = any(dim in x.dims for x in variables_of(self.model, Observed))
        return is_column and new.inferred_type == "string" and not is_predicted

    def _checked(self, variable: Data | Observed, array: np.ndarray) -> np.ndarray:
        with checks.about(variable.label):
            old = variable.value
            is_open = dimensions.resizable(variable.dims)
            if array.ndim != old.ndim or any(
                m != n for m, n, o in zip(array.shape, old.shape, is_open) if not o
            ):
                raise ShapeError(
                    f"Its shape was {old.shape}, and cannot become {array.shape}. Only the first "
                    "axis and named ones may change."
                )
            self.settle(variable, array.shape)
            if type(variable) in (Observed, Index):
                return array
            if not isinstance(variable, Imputed):
                checks.refuse_nan(array, "The new value")
            if old.dtype.kind == "f":
                return array.astype(old.dtype)
            # Whole numbers may be used as positions or counts; fractions simply replace them.
            return array.astype(old.dtype) if (array.astype(old.dtype) == array).all() else array

    def _value_of(self, variable: Data | Imputed) -> np.ndarray:
        """The new value. Data that were not given follow their labels."""
        array = self.given.get(variable.name)
        array = self._carried(variable) if array is None else array
        if not isinstance(variable, Index):
            return array
        dim = variable.into
        advice = f"For a new group, list it with the others in coords={{{dim!r}: [...]}}."
        with checks.about(variable.label):
            return groups.located(array, dim, self.coords.get(dim, self._fitted[dim]), advice)

    def _as_given(self, variable: Data | Imputed) -> np.ndarray:
        """The fitted value, which for an index is its labels."""
        if isinstance(variable, Index):
            return np.asarray(np.asarray(self._fitted[variable.into])[variable.value])
        return variable.value

    def _carried(self, variable: Data | Imputed) -> np.ndarray:
        lengths = zip(variable.dims, variable.shape)
        shape = tuple(len(self.coords[dim]) if dim in self.coords else n for dim, n in lengths)
        places = self.places(variable, shape)
        is_cut = any(
            m != n and dim not in self.labelled
            for dim, m, n in zip(variable.dims, shape, variable.shape)
        )
        if is_cut or gaps_among(places).any():
            raise ValueError(
                f"{type(variable).__name__} {variable.name!r} has the dimensions {variable.dims}, "
                "which have new entries, so it needs a new value in data=."
            )
        return gathered(self._as_given(variable), places)

    def _counts(self) -> set[Node]:
        """The scalars that set a length. A longer horizon leaves the earlier steps as they were."""
        graphs = [x.log_prob for x in variables_of(self.model, Term)]
        lengths = [
            n for x in variables_of(self.model, Latent) for n in x.lengths if isinstance(n, Node)
        ]
        sizes = size_variables([*graphs, *map(pg.zeros, lengths)])
        return {x for x in sizes if not x.ndim}

    def _agrees(self, variable: Data | Imputed) -> bool:
        old, new = variable.value, self.data[variable.name]
        if isinstance(variable, Index) and variable.into in self.labelled:
            dim = variable.into
            old = dimensions.positions(self.coords[dim], self._fitted[dim])[old]
        places = self.places(variable, new.shape)
        old = gathered(old, places)
        return bool((gaps_among(places) | (old == new) | (np.isnan(old) & np.isnan(new))).all())


def gathered(old: Any, places: Sequence[np.ndarray]) -> Any:
    """An array or a node, with its entries in their new places. A new entry gets any old one."""
    for axis, positions in enumerate(places):
        if not old.shape[axis]:
            return np.zeros([len(each) for each in places], old.dtype)
        if not np.array_equal(positions, np.arange(old.shape[axis])):
            old = old[(slice(None),) * axis + (np.maximum(positions, 0),)]
    return old


def gaps_among(places: Sequence[np.ndarray]) -> np.ndarray:
    """Which entries are new."""
    gaps = np.zeros([len(each) for each in places], bool)
    for positions in np.ix_(*places):
        gaps |= positions < 0
    return gaps
