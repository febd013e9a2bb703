"""What a prediction is asked for: its entries along each space, and the data on those."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import free_variables, known_value, substitute
from probgraph.core.leaves import SharedVariable
from probgraph.core.node import Node
from probgraph.core.ops.noise import KeyState
from probgraph.core.types import ShapeError
from probgraph.distributions.holders import nodes_of, rebuilt
from probgraph.ppl import checks, dimensions, groups, labels
from probgraph.ppl.ledger import (
    Ledger,
    context_of,
    gap_latents,
    labels_of,
    replaced,
    simulation_forms,
    variables_of,
)
from probgraph.ppl.predictive.dependence import Dependence, Item
from probgraph.ppl.predictive.entries import (
    Entries,
    Places,
    UnknownError,
    block,
    gathered,
    leading,
    new_among,
)
from probgraph.ppl.predictive.matching import Matching, differences
from probgraph.ppl.predictive.request import Request, values_by_name
from probgraph.ppl.predictive.spaces import Kind, Space, families
from probgraph.ppl.variables import (
    Data,
    Deterministic,
    Imputed,
    Index,
    Latent,
    Observed,
    Variable,
    formulas_of,
    is_outcome,
)


class Setting:
    """New values for some of a model's data, and new labels for some of its dimensions.

    Args:
        model: The model that was fitted.
        data: The new values, by name.
        coords: The new labels, by dimension.
        redraw: The latents that are not to keep their fitted values.
        names: The variables that are wanted. By default, all that can be had.

    Attributes:
        variables: The model's data, latents, observed variables and deterministics, in order.
        given: The new arrays, by name. That of an index holds working positions.
        entries: Those of each space along which they are not just the fitted ones.
        changing: The families of those spaces.
        coords: The labels of the asked entries, along the dimensions of those spaces.
        changed: The arrays in the fitted shape, by name, in which a fitted entry has another value.
        redrawn: For each latent that is redrawn, which of its fitted entries are.
    """

    def __init__(
        self,
        model: Ledger,
        data: Any = None,
        coords: Mapping[str, Any] | None = None,
        redraw: str | Sequence[str] = (),
        names: Collection[str] | None = None,
    ) -> None:
        self.model, self.variables = model, _for_simulation(model)
        latents = [x.name for x in self.variables if isinstance(x, Latent)]
        redraw = [redraw] if isinstance(redraw, str) else redraw
        if unknown := set(redraw).difference(latents):
            raise ValueError(f"redraw has {min(unknown)!r}, but the latents are {latents}.")
        self.redrawn = dict.fromkeys(redraw, np.asarray(True))
        stated = {dim: dimensions.as_labels(dim, x) for dim, x in (coords or {}).items()}
        if unknown := stated.keys() - labels_of(model).keys():
            raise ValueError(
                f"The model has no dimension {min(unknown)!r}. It has {list(labels_of(model))}."
            )
        values, unused = values_by_name(model, data)
        self.is_as_fitted = not (values or stated)
        self._match(values, stated, names, unused)
        if values and (safe := self._with_safe_arithmetic()) != self.variables:
            self.variables = safe
            self._match(values, stated, names, unused)

    def places(self, item: Item, old: Sequence[int], new: Sequence[int] | None = None) -> Places:
        """Where the working entries of an array stand in the fitted one, given the two shapes."""
        node = item if isinstance(item, Node) else item.node
        found: list[np.ndarray | None] = []
        for space, n, m, static in zip(
            self.dependence.axes(item), old, new or old, node.type.shape
        ):
            if space in self.entries:
                found.append(self.entries[space].working)
            elif static is not None or space is None or not self.is_derived(space):
                found.append(None if m == n else leading(n, m))
            else:
                found.append(self._following(space, n, m))
        return found

    def is_derived(self, space: Space) -> bool:
        """Whether its length follows from that of another space, whose entries change."""
        return space not in self._settled and space.family in self.changing

    def selects(self, family: Space) -> bool:
        """Whether more entries are computed along a family than are asked for."""
        return any(x.chosen is not None for s, x in self.entries.items() if s.family is family)

    def chosen(self, item: Item) -> Places:
        """Where the asked entries of an array stand among its working ones."""
        return [
            x.chosen if (x := self.entries.get(s)) else None for s in self.dependence.axes(item)
        ]  # type: ignore[arg-type]

    def working_value(self, x: Data | Observed) -> np.ndarray:
        """An array on the working entries. An outcome has NaN where nothing is known."""
        if (space := self.dependence.counts.get(x.node)) in self.entries:
            return np.asarray(len(self.entries[space].working), x.value.dtype)  # type: ignore[index]
        axes, given = self.dependence.axes(x), self.given.get(x.name)
        if not any(space in self.entries for space in axes):
            return x.value if given is None else given
        places = [self.entries[s].working if s in self.entries else None for s in axes]  # type: ignore[index]
        value, unknown = gathered(x.value, places), new_among(x.shape, places).copy()
        asked = block(value.shape, self.chosen(x))
        if given is not None:
            value = value.astype(np.result_type(value, given))
            value[asked], unknown[asked] = given, False
        if is_outcome(x):
            return np.where(unknown, np.nan, value)
        if unknown.any() and not self._is_level(x) and (unknown[asked].any() or x in self._coupled):
            raise UnknownError(_no_value(is_asked=unknown[asked].any()))
        return value

    def asked_value(self, x: Data | Observed) -> np.ndarray:
        """An array on the entries that are asked for. An index counts along the asked labels."""
        if (space := self.dependence.counts.get(x.node)) in self.entries:
            return np.asarray(len(self.entries[space].asked), x.value.dtype)  # type: ignore[index]
        value = self.given.get(x.name)
        value = gathered(self.working_value(x), self.chosen(x)) if value is None else value
        entries = self.entries.get(self.dependence.dims[x.into]) if isinstance(x, Index) else None
        if entries is None or entries.chosen is None:
            return value
        positions = np.full(len(entries.working), -1)
        positions[entries.chosen] = np.arange(len(entries.chosen))
        if (positions[value] < 0).any():
            raise UnknownError(f"{x.label} has labels that are not asked for.")
        return positions[value]

    def _match(
        self,
        values: Mapping[str, Any],
        stated: Mapping[str, Any],
        names: Collection[str] | None,
        unused: Sequence[Any],
    ) -> None:
        self.dependence = dependence = Dependence(self.model, self.variables)
        supplied = [x for x in self.variables if x.name in values]
        counts = {dependence.counts[x.node]: x for x in supplied if x.node in dependence.counts}
        touched = families([*counts, *map(dependence.dims.get, stated)])
        touched.update(*(dependence.families(x) for x in supplied))
        wanted = [
            x for x in self.variables if not isinstance(x, Data) and x.name in (names or [x.name])
        ]
        required = wanted if names else [x for x in wanted if is_outcome(x)] or wanted
        self._needed = dependence.needed(wanted, touched)
        anchored = self._anchored(dependence.needed(required, touched), values)
        request = Request(self.model, dependence, values, stated)
        self.given = {x.name: request.given[x.name] for x in supplied if not isinstance(x, Index)}
        self.entries: dict[Space, Entries] = {}
        self.coords: dict[str, Any] = dict(stated)
        self._settled: dict[Space, np.ndarray] = {}
        self._coupled: set[Item] = set()
        indexed = {dependence.dims[x.into] for x in self.variables if isinstance(x, Index)}
        for space in [x for x in request.orders if x in indexed]:
            self._settle(space, self._matching(space, request, anchored), request)
        for x in supplied:
            if isinstance(x, Index):
                self.given[x.name] = self._located(x, request.given[x.name])
        rest = {x: self._matching(x, request, anchored) for x in request.orders if x not in indexed}
        for space in sorted(rest, key=lambda x: not rest[x].has_labels()):
            self._settle(space, rest[space], request)
        for space, x in counts.items():
            self._count(space, x, request)
        self.changing = families(self.entries) | families(x for x in counts if x.length is None)
        self.changed = {x.name: y for x in supplied if (y := self._changed(x)) is not None}  # type: ignore[arg-type]
        for x in supplied:
            self._refuse_unclear(x, anchored if unused else {})

    def _anchored(self, needed: Collection[Item], values: Mapping[str, Any]) -> dict[Space, str]:
        """The spaces along which a needed array keeps its fitted entries, and what it is."""
        found = {}
        for x in needed:
            if isinstance(x, Data | Imputed) and x.name not in values and not self._is_level(x):
                found |= dict.fromkeys(filter(None, self.dependence.axes(x)), x.label)
            for kind, space, array, axis in self.dependence.uses.get(x, ()):
                if kind is Kind.PLAIN and array.ndim and not can_grow(known_value(array), axis):  # type: ignore[arg-type, union-attr]
                    found.setdefault(space, "a plain array")
        return found

    def _is_level(self, x: Data | Observed) -> bool:
        """Whether `do` set all its entries alike, so that new ones are too."""
        return x.name in replaced(self.model) and x.value.size > 0 and not np.ptp(x.value * 1)

    def _matching(self, space: Space, request: Request, anchored: Collection[Space]) -> Matching:
        parts = self.dependence, request, self.given, self._needed, self._settled
        return Matching(space, *parts, space in anchored)

    def _settle(self, space: Space, matching: Matching, request: Request) -> None:
        self._coupled |= matching.coupled
        self._add(space, matching.entries(), request.orders[space].index_in_use)

    def _add(self, space: Space, entries: Entries, index: Any) -> None:
        self._settled[space] = asked = entries.asked
        if len(asked) != space.length or (asked != np.arange(len(asked))).any():
            self.entries[space] = entries
        for dim in [dim for dim, x in self.dependence.dims.items() if x is space]:
            old = labels_of(self.model)[dim]
            if (asked >= 0).all() and not dimensions.are_numbered(old):
                self.coords.setdefault(dim, old[asked])
            is_usable = index is not None and getattr(index, "is_unique", True)
            self.coords.setdefault(dim, index if is_usable else np.arange(len(asked)))

    def _count(self, space: Space, x: Variable, request: Request) -> None:
        """A new length, if nothing else sets it, keeps the first entries and adds later ones."""
        length = self.given[x.name]
        if space.length is None:
            return
        if length.dtype.kind != "i" or length < 0:
            raise ShapeError(f"Data {x.name!r} sets a length, so it cannot be {length}.")
        if space not in self._settled:
            order = request.fitted_order(space)
            latents = [y for y in self.variables if isinstance(y, Latent) and order.dim in y.dims]
            if order.labels is not None and latents and length > space.length:
                raise ShapeError(
                    f"The dimension {order.dim!r} has {space.length} labels, but its length is "
                    f"now {length}. Pass its new labels in coords=."
                )
            self._add(space, Entries(*[leading(space.length, int(length))] * 2), None)
        elif length not in (
            len(self._settled[space]),
            self.working_value(x) if space in self.entries else -1,
        ):  # type: ignore[arg-type]
            raise ShapeError(
                f"Data {x.name!r} is {length}, but there are {len(self._settled[space])} entries "
                f"in {request.orders[space].source}, whose length it sets."
            )

    def _located(self, x: Index, members: np.ndarray) -> np.ndarray:
        advice = f"For a new group, list it in coords={{{x.into!r}: [...]}}."
        with checks.about(x.label):
            known = self.coords.get(x.into, labels_of(self.model)[x.into])
            positions = groups.located(members, x.into, known, advice)
        entries = self.entries.get(self.dependence.dims[x.into])
        return positions if entries is None or entries.chosen is None else entries.chosen[positions]

    def _changed(self, x: Data | Observed) -> np.ndarray | None:
        new = self.given[x.name]
        if x.node in self.dependence.counts:
            return None
        places = [self._settled.get(space) for space in self.dependence.axes(x)]  # type: ignore[arg-type]
        fitted = ~new_among(x.shape, places)
        other_gaps = fitted & (np.isnan(new) != np.isnan(gathered(x.value, places)))
        if not (differences(self.dependence, x, new, self._settled) | other_gaps).any():
            return None
        if not x.shape:
            return new
        value = x.value.astype(np.result_type(x.value, new))
        positions = np.broadcast_arrays(*block(x.shape, places))
        value[tuple(each[fitted] for each in positions)] = new[fitted]
        return value

    def _refuse_unclear(self, x: Variable, anchored: Mapping[Space, str]) -> None:
        axes = self.dependence.axes(x)
        if x.name in self.changed and (kept := [anchored[s] for s in axes if s in anchored]):
            raise UnknownError(
                f"The table has other values of {x.name!r}, and no column for {kept[0]}, which "
                "is needed too. Add that column, or pass a dict to keep its fitted values."
            )
        if not (
            is_outcome(x) and x.node in self.dependence.statistics.scored and x.node in self._needed
        ):
            return
        value = self.given[x.name]
        is_new = new_among(x.shape, [self._settled.get(s) for s in axes]) & ~np.isnan(value)  # type: ignore[arg-type]
        has_cases = any(
            isinstance(y, Data | Imputed)
            and y.name in self.given
            and self.dependence.axes(y)[:1] == axes[:1]
            for y in self.variables
        )
        if differences(self.dependence, x, value, self._settled).any() or (
            is_new.any() and not has_cases
        ):
            raise UnknownError(set_by_do(x))

    def _following(self, space: Space, n: int, m: int) -> np.ndarray | None:
        """The places along a derived space, such as that of a series' differences."""
        others = [
            (s.length or 0, x.working) for s, x in self.entries.items() if s.family is space.family
        ]
        if all(np.array_equal(x, leading(length, len(x))) for length, x in others):
            return None if m == n else leading(n, m)
        if all((x < 0).all() for _, x in others):
            return np.full(m, -1)
        raise UnknownError(
            "It has an axis that is made from other axes, by a mask or a reshape, so its fitted "
            "entries cannot be found. Ask for new rows alone, or put them after the fitted ones."
        )

    def _with_safe_arithmetic(self) -> list[Variable]:
        """The variables, with formulas that the new values neither overflow nor look up gaps by."""
        values = dict(context_of(self.model).values)
        for x in self.dependence.leaves.values():
            if x.name in self.given or self.changing & self.dependence.families(x):
                values.pop(x.node, None)
            if x.name in self.given and isinstance(x, Data):
                with contextlib.suppress(UnknownError):  # which is raised if the value is needed
                    values[x.node] = pg.constant(self.working_value(x))
        context = context_of(self.model)._replace(values=values, safe={})

        def checked(x: Variable) -> Variable:
            try:
                with checks.about(x.label):
                    return with_formulas(x, context.checked) if x in self._needed else x
            except (ShapeError, IndexError):  # it has arrays of the fitted length, which grow later
                return x

        return [checked(x) for x in self.variables]


def can_grow(array: np.ndarray, axis: int) -> bool:
    """Whether a plain array has one evident form at any length: level, or a level diagonal."""
    if labels.is_uniform(array, axis):
        return True
    if array.ndim != 2 or array.shape[0] != array.shape[1]:
        return False
    return np.array_equal(array, np.where(np.eye(len(array), dtype=bool), *array[0, :2]))


def set_by_do(x: Variable) -> str:
    return (
        f"data= has values for {x.label}, which later variables depend on. Seeing such values is "
        f"not the same as setting them. To set them, predict with pg.do(model, {{{x.name!r}: ...}})."
    )


def with_formulas(x: Variable, change: Any) -> Variable:
    """A variable whose node or distribution has gone through `change`."""
    fields = {
        Latent: ("distribution", "restriction"),
        Deterministic: ("node",),
        Data: (),
        Index: (),
    }
    old = {name: getattr(x, name) for name in fields.get(type(x), ("distribution",))}
    new = {name: change(holder) for name, holder in old.items()}
    return x if all(new[name] is old[name] for name in old) else dataclasses.replace(x, **new)


def _for_simulation(model: Ledger) -> list[Variable]:
    """The variables, with shared values as constants, and in the forms that a simulation takes."""
    gaps = gap_latents(model)
    variables = [
        x for x in variables_of(model, Data, Latent, Observed, Deterministic) if x not in gaps
    ]
    old = [node for x in variables for node in formulas_of(x)]
    new = substitute(old, simulation_forms(model))
    shared = [
        x
        for x in free_variables(new)
        if isinstance(x, SharedVariable) and not isinstance(x.op, KeyState)
    ]
    new = substitute(new, {x: pg.constant(x.get_value()) for x in shared})
    changes = {x: y for x, y in zip(old, new) if x is not y}

    def change(holder: Any) -> Any:
        return holder if changes.keys().isdisjoint(nodes_of(holder)) else rebuilt(holder, changes)

    return [with_formulas(x, change) for x in variables]


def _no_value(is_asked: bool) -> str:
    if is_asked:
        return "There are new entries along its axes, so it needs a new value in data=."
    return (
        "It is needed at entries that are neither fitted nor given, such as the steps between the "
        "last fitted one and those that are asked for. Ask for those too."
    )
