"""A model's data and labels as a prediction changes them, and how new entries match old ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.indexing import Index, fill
from probgraph.core.specialise import size_variables
from probgraph.core.types import ShapeError
from probgraph.distributions.derived.histories import reads
from probgraph.distributions.holders import nodes_of
from probgraph.ppl import checks, dimensions, labels
from probgraph.ppl.ledger import bind, variables_of
from probgraph.ppl.model import Model
from probgraph.ppl.variables import Data, Latent, Observed, Term, Variable


class Setting:
    """New values for some of a model's data, and new labels for some of its dimensions.

    Attributes:
        coords: The labels along each dimension whose length is settled so far.
        labelled: The dimensions that were given new labels. Along others, entries go by position.
        given: The new arrays, by name.
        data: Every array of data, new or not, by name.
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
        self.model = model
        self.redrawn = {redraw} if isinstance(redraw, str) else set(redraw)
        gaps = {x.gaps for x in variables_of(model, Observed)}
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
        if unknown := set(data or ()) - arrays.keys():
            raise ValueError(
                f"The model has no data named {min(unknown)!r}. It has {list(arrays)}."
            )
        values = {name: self._labelled(arrays[name], x) for name, x in (data or {}).items()}
        self.given = {name: self._checked(arrays[name], x) for name, x in values.items()}
        self.data = {x.name: self._value_of(x) for x in variables_of(model, Data)}
        counts = self._counts()
        self.changed = [
            x for x in variables_of(model, Data) if x.node not in counts and not self._agrees(x)
        ]

    def settle(self, variable: Variable, shape: tuple[int, ...]) -> None:
        """Fix the lengths of the variable's dimensions, or check them against those fixed."""
        for dim, length in zip(variable.dims, shape):
            if dim is not None and dim not in self.coords:
                old = self.model.coords[dim]
                is_matched = any(dim in x.dims for x in variables_of(self.model, Latent))
                if len(old) != length and is_matched and not labels.are_numbered(old):
                    raise ShapeError(
                        f"The dimension {dim!r} has {len(old)} labels, but its length is now "
                        f"{length}. Pass its new labels in coords=."
                    )
                self.coords[dim] = old if len(old) == length else np.arange(length)
        dimensions.check_dims(variable.dims, shape, self.coords)

    def places(self, variable: Variable, shape: tuple[int, ...]) -> list[np.ndarray]:
        """Along each axis of the new shape, the old position of each entry, or -1 for a new one."""
        found = []
        for dim, old, new in zip(variable.dims, variable.shape, shape):
            if dim is not None and dim in self.labelled:
                found.append(_positions(self.model.coords[dim], self.coords[dim]))
            else:
                found.append(np.where(np.arange(new) < old, np.arange(new), -1))
        return found

    def refuse_old_positions(self, variable: Variable) -> None:
        """Refuse an unchanged array of positions along a dimension whose labels have moved."""
        variables = variables_of(self.model, Data, Latent, Observed)
        renewed = {x.node for x in variables if x.name in self.given or not isinstance(x, Data)}
        graphs = (
            nodes_of(variable.distribution)
            if isinstance(variable, Latent | Observed)
            else [variable.node]
        )
        for dim in filter(self._has_moved, sorted(self.labelled)):
            along = {x.node for x in variables if dim in x.dims}
            for node in reads(graphs):
                if not isinstance(node.op, Index) or along.isdisjoint(reads(node.inputs[:1])):
                    continue
                key = fill(node.op.pattern, node.inputs[1:])
                axes = (x for x in key if x is not None and x is not Ellipsis)
                if any(
                    isinstance(x, Node)
                    and x.ndim
                    and length == len(self.model.coords[dim])
                    and renewed.isdisjoint(reads([x]))
                    for x, length in zip(axes, bind(self.model, node.inputs[:1])[0].shape)
                ):
                    raise ValueError(
                        f"It picks entries of {dim!r} by position, and the labels have moved. "
                        "Pass the new positions in data=, or keep the fitted labels first."
                    )

    def keeps_its_rows(self, data: Data) -> bool:
        """Whether labels show that its fitted rows stand where they did, whatever they now hold."""
        dim = data.dims[0] if data.dims else None
        return dim is not None and dim in self.labelled and not self._has_moved(dim)

    def _has_moved(self, dim: str) -> bool:
        """Whether a label that was fitted now stands at another position."""
        places = _positions(self.model.coords[dim], self.coords[dim])
        return bool(((places >= 0) & (places != np.arange(len(places)))).any())

    def _labelled(self, variable: Data | Observed, value: ArrayLike) -> np.ndarray:
        """A pandas or xarray object's labels serve as `coords`, where the fit had labels too."""
        with checks.about(variable.label):
            found = labels.read(variable.name, value, variable.dims, self.coords)
            fitted = {
                dim: self.model.coords[dim]
                for dim, new in found.coords.items()
                if self._goes_by_position(dim, new, is_column=variable.dims.index(dim) > 0)
            }
            if fitted:
                found = labels.read(variable.name, value, variable.dims, self.coords | fitted)
        for dim, new in (found.coords | fitted).items():
            if not labels.are_numbered(self.model.coords[dim]):
                self.coords[dim] = new
                self.labelled.add(dim)
        return found.array

    def _goes_by_position(self, dim: str, new: Any, is_column: bool) -> bool:
        """Whether the fitted labels must hold, as `X @ beta` needs if `beta` has no labels."""
        old, latents = self.model.coords[dim], variables_of(self.model, Latent)
        if labels.are_numbered(old) or any(dim in x.dims for x in latents):
            return False
        if labels.are_same_set(new, old):
            has_twin = bool(set(labels.namesakes(new, self.model.coords)) - {dim})
            return is_column or has_twin or any(len(old) in x.shape for x in latents)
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
            if isinstance(variable, Observed):
                return array
            checks.refuse_nan(array, "The new value")
            if old.dtype.kind == "f":
                return array.astype(old.dtype)
            # Whole numbers may be used as positions or counts; fractions simply replace them.
            return array.astype(old.dtype) if (array.astype(old.dtype) == array).all() else array

    def _value_of(self, variable: Data) -> np.ndarray:
        """The new value. Data that were not given follow their labels."""
        if variable.name in self.given:
            return self.given[variable.name]
        lengths = zip(variable.dims, variable.shape)
        shape = tuple(len(self.coords[dim]) if dim in self.coords else n for dim, n in lengths)
        places = self.places(variable, shape)
        is_cut = any(
            m != n and dim not in self.labelled
            for dim, m, n in zip(variable.dims, shape, variable.shape)
        )
        if is_cut or gaps_among(places).any():
            raise ValueError(
                f"Data {variable.name!r} has the dimensions {variable.dims}, which have new "
                "entries, so it needs a new value in data=."
            )
        return gathered(variable.value, places)

    def _counts(self) -> set[Node]:
        """The scalars that set a length. A longer horizon leaves the earlier steps as they were."""
        graphs = [x.log_prob for x in variables_of(self.model, Term)]
        lengths = [
            n for x in variables_of(self.model, Latent) for n in x.lengths if isinstance(n, Node)
        ]
        sizes = size_variables([*graphs, *map(pg.zeros, lengths)])
        return {x for x in sizes if not x.ndim}

    def _agrees(self, variable: Data) -> bool:
        new = self.data[variable.name]
        places = self.places(variable, new.shape)
        return bool((gaps_among(places) | (gathered(variable.value, places) == new)).all())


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


def _positions(old: Any, new: Any) -> np.ndarray:
    import pandas as pd  # it matches dates of different units, as plain equality would not

    return pd.Index(old).get_indexer(pd.Index(new))
