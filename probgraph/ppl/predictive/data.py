"""What a prediction is asked for: its entries along each space, and the data on those."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.leaves import SharedVariable
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, known_value, substitute, transform
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.random import KeyState
from probgraph.core.rewrites.loop_motion import hoist_loop_invariants
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.ppl import checks
from probgraph.ppl.labels import dimensions, groups
from probgraph.ppl.predictive.dependence import Dependence, Item
from probgraph.ppl.predictive.entries import (
    Entries,
    EntryLayout,
    UnknownError,
    block_index,
    can_grow,
    gather,
    new_mask,
    prefix_places,
)
from probgraph.ppl.predictive.matching import (
    Array,
    Matching,
    SpaceUsage,
    differences,
    require_no_labels,
)
from probgraph.ppl.predictive.request import PredictionRequest, values_by_name
from probgraph.ppl.predictive.spaces import JOINING, Space, UseKind, families
from probgraph.ppl.spec.model_spec import (
    ModelBase,
    gap_latents,
    make_safe,
    simulation_forms,
    spec_of,
    variables_of,
)
from probgraph.ppl.spec.variables import (
    Data,
    Deterministic,
    GroupIndex,
    Imputed,
    Latent,
    Observed,
    Variable,
    formulas_of,
    is_outcome,
)

Redraw = str | Sequence[str] | Mapping[str, Any]


class PredictionData:
    """New values for some of a model's data, and new labels for some of its dimensions.

    Args:
        model: The model that was fitted.
        data: The new values, by name.
        coords: The new labels, by dimension.
        redraw: The latents that are not to keep their fitted values, or a mask for each.
        names: The variables that are wanted. The default is all, but only outcomes must succeed.

    Attributes:
        variables: The model's data, latents, observed variables and deterministics, in order.
        given: The new arrays, by name. That of an index holds working positions.
        layout: The entries along each space.
        coords: The labels of the asked entries, along the dimensions for which any are given.
        changed: The arrays in the fitted shape, by name, in which a fitted entry has another value.
        redrawn: For each latent that is redrawn, which of its fitted entries are.
    """

    def __init__(
        self,
        model: ModelBase,
        data: Any = None,
        coords: Mapping[str, Any] | None = None,
        redraw: Redraw = (),
        names: Collection[str] | None = None,
    ) -> None:
        self.model, self.variables = model, _simulation_variables(model)
        self.redrawn = _redraw_masks(redraw, self.variables)
        (values, implied, self._advice), self._has_other_columns = values_by_name(model, data)
        coords = {**implied, **(coords or {})}
        stated = {dim: dimensions.as_labels(dim, x) for dim, x in coords.items()}
        if unknown := stated.keys() - model.coords.keys():
            raise ValueError(
                f"The model has no dimension {min(unknown)!r}. It has {list(model.coords)}."
            )
        self.is_as_fitted = not (values or stated)
        self._match(values, stated, names)
        if values and (safe := self._with_safe_arithmetic()) != self.variables:
            self.variables = safe
            self._match(values, stated, names)

    def working_value(self, x: Array) -> np.ndarray:
        """An array on the working entries. An outcome has NaN where nothing is known."""
        if entries := self.layout.entries.get(self.dependence.counts.get(x.node)):
            return np.asarray(len(entries.working), x.value.dtype)
        axes, given = self.dependence.axes(x), self.given.get(x.name)
        places = self.layout.working(axes)
        if all(each is None for each in places):
            return x.value if given is None else given
        value, unknown = gather(x.value, places), new_mask(x.shape, places).copy()
        asked = block_index(value.shape, self.layout.asked_places(axes))
        if given is not None:
            value = value.astype(np.result_type(value, given))
            value[asked], unknown[asked] = given, False
        if is_outcome(x):
            return np.where(unknown, np.nan, value)
        if unknown[asked].any() and not self._is_uniform(x):
            if x.name in spec_of(self.model).before_do:
                raise UnknownError(
                    "pg.do set it for the fitted rows alone. For new rows, set a scalar, or give "
                    "its values in data= of a prediction without pg.do."
                )
            problem = "There are new entries along it, so it needs a new value in data=."
            raise UnknownError(f"{problem} {self._advice}".strip())
        if unknown.any() and not self._is_uniform(x) and x in self._coupled:
            raise UnknownError(
                "It is needed at entries that are neither fitted nor given, such as the steps "
                "between the last fitted one and those that are asked for. Ask for those too."
            )
        return value

    def asked_value(self, x: Array) -> np.ndarray:
        """An array on the entries that are asked for. An index counts along the asked labels."""
        dependence, layout = self.dependence, self.layout
        if entries := layout.entries.get(dependence.counts.get(x.node)):
            return np.asarray(len(entries.asked), x.value.dtype)
        value = self.given.get(x.name)
        if value is None:
            value = gather(self.working_value(x), layout.asked_places(dependence.axes(x)))
        entries = layout.entries.get(dependence.dims[x.into]) if isinstance(x, GroupIndex) else None
        if entries is None or entries.asked_places is None:
            return value
        positions = np.full(len(entries.working), -1)
        positions[entries.asked_places] = np.arange(len(entries.asked_places))
        if (positions[value] < 0).any():
            raise UnknownError("It has labels that are not asked for.")
        return positions[value]

    def _match(
        self, values: Mapping[str, Any], stated: Mapping[str, Any], names: Collection[str] | None
    ) -> None:
        self.dependence = dependence = Dependence(self.model, self.variables)
        self._request = request = PredictionRequest(self.model, dependence, values, stated)
        self.given, self.layout, self.coords = request.given, EntryLayout(), dict(stated)
        sizes = [x for x in request.arrays if x.node in dependence.counts]
        counts = {dependence.counts[x.node]: x for x in sizes}
        self._find_needs(families([*counts, *request.orders]), names)
        # Groups come first, since an index is located among them, and then what has labels.
        self._match_spaces([x for x in request.orders if x in dependence.indexed])
        self.given |= {x.name: self._locate(x) for x in request.arrays if isinstance(x, GroupIndex)}
        self._match_spaces([x for x in request.orders if x not in dependence.indexed])
        for space, x in counts.items():
            self._set_length(space, x)
        self.changed = {
            x.name: y for x in request.arrays if (y := self._changed_value(x)) is not None
        }
        for x in request.arrays:
            self._refuse_absent_columns(x)
            self._refuse_intervention(x)

    def _find_needs(self, touched: set[Space], names: Collection[str] | None) -> None:
        """Find what the required variables need, which decides the working entries.

        The other wanted variables are computed only if those entries suit them.
        """
        dependence = self.dependence
        simulated = [x for x in self.variables if not isinstance(x, Data)]
        wanted = [x for x in simulated if not names or x.name in names]
        required = wanted if names else [x for x in wanted if is_outcome(x)] or wanted
        self._needed, self._wanted = (
            dependence.requirements(x, touched) for x in (required, wanted)
        )
        uses = (dependence.uses_along(self._wanted, family, *JOINING) for family in touched)
        self._coupled = dependence.requirements([x for each in uses for x, _ in each], touched)
        self._kept: dict[Space | None, str] = {}  # an array along each that has no new value
        for x in self._needed:
            if isinstance(x, Data | Imputed) and not (x.name in self.given or self._is_uniform(x)):
                self._kept |= dict.fromkeys(filter(None, dependence.axes(x)), x.label)
            for kind, space, array, axis in dependence.uses.get(x, ()):
                is_constant = kind is UseKind.PLAIN
                if is_constant and array is not None and not can_grow(known_value(array), axis):
                    self._kept.setdefault(space, "a plain array")

    def _is_uniform(self, x: Array) -> bool:
        """Whether `do` gave all its entries one value, which new entries then get too."""
        is_set = x.name in spec_of(self.model).before_do
        return is_set and x.value.size > 0 and not np.ptp(x.value * 1)

    def _match_spaces(self, spaces: Sequence[Space]) -> None:
        """Match the entries of each space, those with labels first."""
        request, matchings = self._request, {}
        for x in spaces:
            usage = SpaceUsage(x, self.dependence, self._needed)
            matchings[x] = Matching(x, usage, request, self.layout.asked, x in self._kept)
        for space, matching in sorted(matchings.items(), key=lambda x: not x[1].has_labels()):
            self.layout.add(space, matching.entries(), matching.usage.is_ordered)
            self._set_labels(space, request.orders[space].index_in_use)

    def _set_labels(self, space: Space, index: Any) -> None:
        """Label the asked entries: as fitted if all are, or else by their index or by number."""
        asked = self.layout.asked[space]
        if index is None or not getattr(index, "is_unique", True):
            index = np.arange(len(asked))
        for dim in [dim for dim, x in self.dependence.dims.items() if x is space]:
            old = spec_of(self.model).coords[dim]
            is_fitted = (asked >= 0).all() and not dimensions.are_numbered(old)
            self.coords.setdefault(dim, old[asked] if is_fitted else index)

    def _set_length(self, space: Space, x: Array) -> None:
        """Apply a new length. Unless data set the entries, it keeps the first and adds to them."""
        length, layout = self.given[x.name], self.layout
        if space.length is None:  # lengths only follow from it, as from a horizon in years
            layout.changing.add(space.family)
        elif length.dtype.kind != "i" or length < 0:
            raise ShapeError(f"Data {x.name!r} sets a length, so it cannot be {length}.")
        elif space not in layout.asked:
            if (order := self._request.fitted_order(space)).is_stated and length > space.length:
                require_no_labels(order.dim, space.length, int(length), self.variables)
            layout.add(
                space, Entries(places := prefix_places(space.length, int(length)), places), True
            )
            self._set_labels(space, None)
        elif length not in (len(layout.asked[space]), layout.length(space)):
            raise ShapeError(
                f"Data {x.name!r} is {length}, but there are {len(layout.asked[space])} entries "
                f"in {self._request.orders[space].source}, whose length it sets."
            )

    def _locate(self, x: GroupIndex) -> np.ndarray:
        """The working position of each label in the new value of an index."""
        advice = f"For a new group, list it in coords={{{x.into!r}: [...]}}."
        with checks.about(x.label):
            known = self.coords.get(x.into, spec_of(self.model).coords[x.into])
            positions = groups.locate(self.given[x.name], x.into, known, advice)
        (chosen,) = self.layout.asked_places([self.dependence.dims[x.into]])
        return positions if chosen is None else chosen[positions]

    def _changed_value(self, x: Array) -> np.ndarray | None:
        """The fitted array with the new values of its entries put in, unless they are the same."""
        new, places = self.given[x.name], [*map(self.layout.asked.get, self.dependence.axes(x))]
        is_fitted = ~new_mask(x.shape, places)
        is_same = np.array_equal(gather(x.value, places)[is_fitted], new[is_fitted], True)
        if is_same or x.node in self.dependence.counts:
            return None
        value = x.value.astype(np.result_type(x.value, new))
        positions = np.arange(value.size).reshape(value.shape)
        np.put(value, gather(positions, places)[is_fitted], new[is_fitted])
        return value

    def _refuse_absent_columns(self, x: Array) -> None:
        """Refuse a table that lacks a needed column, whose name may have been misspelt."""
        kept = [*filter(None, map(self._kept.get, self.dependence.axes(x)))]
        if self._has_other_columns and kept:
            raise UnknownError(
                f"The table has no column for {kept[0]}, which is needed beside {x.name!r}. Add "
                f"that column, or pass a dict to keep its fitted values. {self._advice}".strip()
            )

    def _refuse_intervention(self, x: Array) -> None:
        """Refuse new values of an outcome that others read, except among the data of new cases."""
        dependence, value = self.dependence, self.given[x.name]
        is_read = x.node in dependence.statistics.scored and x.node in self._needed
        if not (is_outcome(x) and is_read):
            return
        axes = dependence.axes(x)
        others = [y for y in self._request.arrays if not is_outcome(y)]
        is_new = new_mask(x.shape, [*map(self.layout.asked.get, axes)]) & ~np.isnan(value)
        is_alone = all(dependence.axes(y)[:1] != axes[:1] for y in others)
        differs = differences(dependence, x, value, self.layout.asked).any()
        if differs or (is_alone and is_new.any()):
            raise UnknownError(intervention_message(x))

    def _with_safe_arithmetic(self) -> list[Variable]:
        """The variables, with the wanted ones checked for overflow on the new data."""
        values = spec_of(self.model).data
        for x in self.dependence.leaves.values():
            if x.name in self.given or self.layout.changing & self.dependence.families(x):
                values.pop(x.node, None)
            if x.name in self.given and isinstance(x, Data):
                with contextlib.suppress(UnknownError):  # which is raised if the value is needed
                    values[x.node] = pg.constant(self.working_value(x))
        wanted: Collection[Item] = self._wanted
        return [_with_safe_formulas(x, values) if x in wanted else x for x in self.variables]


def _redraw_masks(redraw: Redraw, variables: Sequence[Variable]) -> dict[str, np.ndarray]:
    """For each latent that is to be redrawn, a mask of the fitted entries that are."""
    shapes = {x.name: x.shape for x in variables if isinstance(x, Latent)}
    if not isinstance(redraw, Mapping):
        redraw = dict.fromkeys([redraw] if isinstance(redraw, str) else redraw, True)
    if unknown := redraw.keys() - shapes.keys():
        raise ValueError(f"redraw has {min(unknown)!r}, but the latents are {list(shapes)}.")
    masks = {name: np.asarray(mask) for name, mask in redraw.items()}
    for name, mask in masks.items():
        shape = shapes[name]
        fits = mask.ndim == len(shape) and all(m in (1, n) for m, n in zip(mask.shape, shape))
        if mask.dtype != bool or (mask.ndim and not fits):
            raise ValueError(f"redraw needs booleans of shape {shape} for {name!r}, not {mask!r}.")
    return masks


def intervention_message(x: Variable) -> str:
    return (
        f"data= has values for {x.label}, which later variables depend on. Seeing such values is "
        f"not the same as setting them. To set them, use pg.do(model, {{{x.name!r}: ...}})."
    )


def predictive_variables(model: ModelBase) -> list[Variable]:
    """The data, latents, observed variables and deterministics, less the latents for gaps."""
    gaps, kinds = gap_latents(model), (Data, Latent, Observed, Deterministic)
    return [x for x in variables_of(model, *kinds) if x not in gaps]


def _simulation_variables(model: ModelBase) -> list[Variable]:
    """Those in simulation form, with shared values as constants and statistics outside loops."""
    variables = predictive_variables(model)
    old = [node for x in variables for node in formulas_of(x)]
    new = substitute(old, simulation_forms(model))
    leaves = [x for x in free_variables(new) if not isinstance(x.op, KeyState)]
    shared: dict[Node, Node] = {
        x: pg.constant(x.get_value()) for x in leaves if isinstance(x, SharedVariable)
    }
    new = transform(substitute(new, shared), lambda _, node: _hoist_invariants(node))
    changes = {x: y for x, y in zip(old, new) if x is not y}

    def change(tree: Any) -> Any:
        return tree if changes.keys().isdisjoint(nodes_of(tree)) else replace_nodes(tree, changes)

    return [_with_formulas(x, change) for x in variables]


def _with_safe_formulas(x: Variable, values: Mapping[Node, Node]) -> Variable:
    """The variable, with `make_safe` applied to its formulas for these values of the data."""
    try:
        with checks.about(x.label):
            return _with_formulas(x, functools.partial(make_safe, data=values, safe=set()))
    except (ShapeError, IndexError):  # it has arrays of the fitted length, which grow only later
        return x


def _hoist_invariants(node: Node) -> Node:
    """A scan, with what its steps share, such as a mean of the data, computed before it."""
    is_scan = isinstance(node.op, Loop) and not node.op.stops
    return node if not is_scan or (new := hoist_loop_invariants.apply(node)) is None else new


def _with_formulas(x: Variable, change: Callable[[Any], Any]) -> Variable:
    names = ["node"] if isinstance(x, Deterministic) else ["distribution", "restriction"]
    old = {name: getattr(x, name) for name in names if hasattr(x, name)}
    new = {name: change(tree) for name, tree in old.items()}
    return x if all(new[name] is old[name] for name in old) else dataclasses.replace(x, **new)
