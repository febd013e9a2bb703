"""Deciding which of the entries that are asked for were fitted, and which are new.

An entry is a fitted one if it has a fitted label, or if its data are unchanged. That two arrays
have the same length proves nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from probgraph.core.control_flow.cumulative import Cumulative
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.indexing import Update
from probgraph.distributions.derived.loops import reads
from probgraph.ppl.labels import dimensions
from probgraph.ppl.labels.indexes import are_row_numbers
from probgraph.ppl.predictive.dependence import Dependence, Item
from probgraph.ppl.predictive.entries import (
    HOW_TO_SPECIFY,
    Entries,
    Timeline,
    UnknownError,
    as_dates,
    gather,
    is_monotone,
    new_mask,
    prefix_places,
)
from probgraph.ppl.predictive.request import PredictionRequest
from probgraph.ppl.predictive.spaces import JOINING, ORDERING, Space, UseKind, families
from probgraph.ppl.spec.variables import (
    Data,
    Deterministic,
    Imputed,
    Latent,
    Observed,
    Variable,
    event_rank,
    formulas_of,
    is_outcome,
)

Array = Data | Observed
Asked = Mapping[Space | None, np.ndarray]  # for some spaces, the fitted position of each entry


def differences(dependence: Dependence, x: Array, new: np.ndarray, asked: Asked) -> np.ndarray:
    """Which entries of a new value were fitted with another. A gap agrees with anything."""
    places = [
        asked.get(space, None if m == n else prefix_places(n, m))
        for space, m, n in zip(dependence.axes(x), new.shape, x.shape)
    ]
    old = gather(x.value, places)
    return ~new_mask(x.shape, places) & ((old < new) | (old > new))


class SpaceUsage:
    """What the `needed` part of a model does along one space.

    Attributes:
        coupled: The items whose value at one entry bears on others.
        is_ordered: Whether the order of the entries matters.
        differenced: The nodes whose neighbouring entries meet, as times do to give intervals.
        is_system: Whether new data describe the whole of it again.
        is_indexed: Whether an index counts along it.
        per_entry: The variables that the fit knows at a fitted entry and not at a new one, such as
            a latent for each row.
    """

    def __init__(self, space: Space, dependence: Dependence, needed: Collection[Item]) -> None:
        self._family, self._dependence = space.family, dependence
        self._uses = functools.partial(dependence.uses_along, needed, space.family)
        self.coupled = dependence.requirements([x for x, _ in self._uses(*JOINING)], {space.family})
        self.is_ordered = any(self._uses(*ORDERING))
        shifts = [x for x, _ in self._uses(UseKind.SHIFTS) if isinstance(x, Node)]
        self.differenced = {y for x in shifts for y in _unchanged_sources(x)}
        self.is_system = space.family in dependence.systems
        self.is_indexed = space in dependence.indexed
        along = [x for x in dependence.variables if space.family in dependence.families(x)]

        def is_per_entry(x: Variable) -> bool:
            if isinstance(x, Latent) or event_rank(x):
                return True
            return x.node in needed if is_outcome(x) else isinstance(x, Imputed) and bool(x.gaps)

        self.per_entry = [x for x in along if x in needed and is_per_entry(x)]

    def has_rows(self, given: Collection[str], is_resized: bool) -> bool:
        """Whether other data along it mean other entries, and not other values for the same ones.

        They do not along the coefficients of a matrix product, along groups that fitted positions
        look up, or along the columns of a table of outcomes.
        """
        dependence = self._dependence
        if self.is_indexed or self.is_system:
            return False
        if self._family in dependence.outcomes:
            outcomes = [x for x in dependence.variables if is_outcome(x) and x.shape]
            firsts = families(dependence.axes(x)[0] for x in outcomes)
            return self._family in firsts or self.is_ordered or is_resized
        others = [x for x in dependence.variables if self._family not in dependence.families(x)]
        scored = [y for x in others if not isinstance(x, Deterministic) for y in formulas_of(x)]
        if all(self._family not in dependence.families(x) for x in reads(scored)):
            return True  # such as a grid that is only for prediction
        keys = reads([x.operand for _, x in self._uses(UseKind.LOOKS_UP) if x.operand is not None])
        leaves = dependence.leaves
        has_new_keys = any(leaves[x].name in given for x in keys if x in leaves)
        reductions = [x for x, _ in self._uses(UseKind.REDUCES) if isinstance(x, Node)]
        is_summed_by_group = any(isinstance(x.op, Update) for x in reductions)
        return has_new_keys or is_summed_by_group or (is_resized and not self.per_entry)


class Matching:
    """The entries of one space along which something is given.

    Args:
        space: That space.
        usage: What the model does along it.
        request: The new arrays and labels, and the order of their entries.
        matched: The asked entries of the spaces that have been matched already.
        has_kept_array: Whether some array that is needed along it was given no new value.
    """

    def __init__(
        self,
        space: Space,
        usage: SpaceUsage,
        request: PredictionRequest,
        matched: Asked,
        has_kept_array: bool,
    ) -> None:
        self._space, self.usage, self._request = space, usage, request
        self._dependence, self._values = request.dependence, request.given
        self._matched, self._has_kept_array = matched, has_kept_array
        self._old, self._new = request.fitted_order(space), request.orders[space]
        self._old_length, self._new_length = int(space.length or 0), int(self._new.length or 0)
        self._by_position, self._all_new = (
            prefix_places(self._old_length, self._new_length),
            np.full(self._new_length, -1),
        )
        self._given = [x for x in request.arrays if space in self._dependence.axes(x)]
        old = self._old.labels
        self._had_labels = old is not None and (usage.is_indexed or not are_row_numbers(old))

    def entries(self) -> Entries:
        """The asked entries, and the working ones that they need."""
        usage = self.usage
        asked, timeline = self._by_label() if self.has_labels() else self._without_labels()
        replaces_fit = usage.is_system and (
            not usage.is_ordered or np.array_equal(asked, self._by_position)
        )
        if replaces_fit or not (usage.coupled or usage.is_indexed):
            return Entries(asked, asked, replaces_fit=replaces_fit)
        if timeline is None or not usage.is_ordered:
            return Entries.join(asked, self._old_length)
        reads_times = any(x.node in usage.differenced and is_monotone(x.value) for x in self._given)
        return timeline.join(asked, reads_times, may_insert=reads_times and not usage.per_entry)

    def has_labels(self) -> bool:
        """Whether labels identify the new entries. Row numbers that come with data do not."""
        old, new = self._old.index_in_use, self._new.index_in_use
        if not all(getattr(x, "is_unique", True) for x in (old, new)):
            return False
        if self._space in self._request.stated:
            are_numbers = self._new.labels is None or are_row_numbers(self._new.labels)
            covers_fit = self.usage.is_ordered and self._new_length >= self._old_length
            is_plain = are_numbers and bool(self._given) and not self.usage.is_indexed
            return self._had_labels or covers_fit or not is_plain
        if new is None or not self._had_labels:
            return False
        are_whole_labels = old.dtype.kind in "iu" and not dimensions.are_numbered(new)
        return self._new.labels is not None or are_whole_labels

    def _indexes(self) -> list[Any]:
        """The fitted labels and the new ones. Entries that have none are numbered."""
        pairs = (
            (self._old.index_in_use, self._old_length),
            (self._new.index_in_use, self._new_length),
        )
        return [np.arange(n) if index is None else index for index, n in pairs]

    def _by_label(self) -> tuple[np.ndarray, Timeline | None]:
        """The asked entries, and the timeline that orders any new ones."""
        indexes = self._indexes()
        if self.usage.is_ordered or any(x.dtype.kind == "M" for x in indexes):
            dates = [as_dates(x) for x in indexes]
            indexes = dates if all(x.dtype.kind == "M" for x in dates) else indexes
        timeline = Timeline.of(*indexes)
        if timeline and indexes[0].dtype.kind == "f":  # such times may have been rounded
            return timeline.positions(), timeline
        return dimensions.positions(*indexes), timeline

    def _without_labels(self) -> tuple[np.ndarray, Timeline | None]:
        """The asked entries, and the timeline that orders any new ones."""
        usage, row_data, is_resized = (
            self.usage,
            self._row_data(),
            self._new_length != self._old_length,
        )
        is_stated = self._had_labels and self._old.is_stated
        has_effects = not usage.is_ordered and any(isinstance(x, Latent) for x in usage.per_entry)
        if not row_data or (is_stated and not is_resized and not has_effects):
            if is_stated and is_resized:
                require_no_labels(
                    self._old.dim, self._old_length, self._new_length, usage.per_entry
                )
            return self._by_position, None
        numbered = self._by_row_number()
        agrees = not any(self._differs(x, numbered) for x in row_data)
        if agrees and (numbered >= 0).any() and not self._may_be_coincidence(numbered, row_data):
            is_appended = np.array_equal(
                numbered, self._by_position
            )  # then each row is the next step
            return numbered, None if is_appended else Timeline.of(*self._indexes())
        if self._has_kept_array and has_effects and not is_resized and (numbered >= 0).all():
            raise self._ambiguity("have other values, while other arrays along them keep theirs")
        if self._has_kept_array:
            return self._all_new if is_resized else numbered, None
        if self._had_labels and not is_resized:
            if usage.per_entry or usage.is_ordered:
                raise self._ambiguity("have no labels, but the fitted ones had")
            return self._by_position, None
        if usage.is_ordered:
            return self._match_steps(row_data, numbered, agrees)
        # A Gaussian process has the same value at the same input.
        is_process = usage.per_entry and all(
            isinstance(x, Latent) and x in usage.coupled for x in usage.per_entry
        )
        return self._by_data(row_data) if is_process else self._all_new, None

    def _ambiguity(self, problem: str) -> UnknownError:
        name = self._given[0].name
        return UnknownError(f"The new entries of {name!r} {problem}. {HOW_TO_SPECIFY}")

    def _row_data(self) -> list[Array]:
        """The new arrays whose change would mean other entries. If none, entries go by position."""
        if not self.usage.has_rows(self._values, self._new_length != self._old_length):
            return []
        arrays = [x for x in self._given if self._space in self._row_axes(x)]
        data = [x for x in arrays if not is_outcome(x)]
        # A series of outcomes is given from its start. Other values of one that a formula reads
        # would be an intervention.
        outcomes = [x for x in arrays if is_outcome(x) and not event_rank(x)]
        return data + [x for x in outcomes if not (data and x in self.usage.per_entry)]

    def _row_axes(self, x: Array) -> list[Space | None]:
        """The axes that could explain other values: those of another length, or else the first."""
        axes = self._dependence.axes(x)
        lengths = zip(axes, self._values[x.name].shape, x.shape)
        resized = [space for space, m, n in lengths if m != n and space not in self._matched]
        is_explained = any((self._matched[y] < 0).any() for y in axes if y in self._matched)
        return resized or ([] if is_explained else [axes[0]])

    def _by_row_number(self) -> np.ndarray:
        """The fitted position of each asked entry, if row numbers or else positions say it."""
        old, new = self._old.index_in_use, self._new.index_in_use
        if new is None or new.dtype.kind not in "iu" or self._had_labels:
            return self._by_position
        if old is None:
            return np.where((new >= 0) & (new < self._old_length), new, -1)
        return (
            dimensions.positions(old, new) if getattr(old, "is_unique", True) else self._by_position
        )

    def _differs(self, x: Array, asked: np.ndarray) -> bool:
        known = {**self._matched, self._space: asked}
        return bool(differences(self._dependence, x, self._values[x.name], known).any())

    def _may_be_coincidence(self, numbered: np.ndarray, row_data: list[Array]) -> bool:
        """Whether a few rows agree with the first fitted ones, but could as well be any others."""
        usage, is_start = (
            self.usage,
            self._new_length != self._old_length and np.array_equal(numbered, self._by_position),
        )
        if self._has_kept_array or not is_start or not (usage.per_entry or usage.is_ordered):
            return False
        vectors = [
            x for x in usage.per_entry if is_outcome(x) and event_rank(x) and x not in self._given
        ]
        if not usage.is_ordered and vectors == usage.per_entry:
            return True  # a new case at a fitted input is drawn given the data, unlike a replicate
        return self._new_length < self._old_length and not np.array_equal(
            self._by_data(row_data), numbered
        )

    def _by_data(self, row_data: list[Array]) -> np.ndarray:
        """The fitted row with the same data as each new one, if the data tell the rows apart."""
        columns = [np.zeros((self._old_length + self._new_length, 1))]
        for x in row_data:
            axis = self._dependence.axes(x).index(self._space)
            old, new = (np.moveaxis(y, axis, 0) for y in (x.value, self._values[x.name]))
            if old.shape[1:] == new.shape[1:] and not is_outcome(x):
                columns.append(
                    np.concatenate([old, new]).reshape(self._old_length + self._new_length, -1)
                )
        table = np.nan_to_num(np.hstack(columns), nan=np.inf)
        old, new = np.split(
            np.unique(table, axis=0, return_inverse=True)[1].ravel(), [self._old_length]
        )
        return (
            dimensions.positions(old, new)
            if len(np.unique(old)) == self._old_length
            else self._all_new
        )

    def _timeline(self, arrays: list[Array]) -> Timeline | None:
        """The timeline of a column whose differences are read, or else of one with even steps.

        The latter could also be a predictor, so it is trusted only if no step is left out.
        """
        timelines = {
            x: Timeline.of(x.value, self._values[x.name]) for x in arrays if type(x) is Data
        }
        for x, timeline in timelines.items():
            if timeline and (
                x.node in self.usage.differenced or timeline.continues(timeline.positions())
            ):
                return timeline
        if unsure := [x.name for x, timeline in timelines.items() if timeline and timeline.is_even]:
            raise UnknownError(
                f"The order of steps matters in this model. If {unsure[0]!r} is the time, its new "
                f"values leave out steps, or fall between them. {HOW_TO_SPECIFY}"
            )
        return None

    def _match_steps(
        self, row_data: list[Array], numbered: np.ndarray, agrees: bool
    ) -> tuple[np.ndarray, Timeline | None]:
        """Match ordered steps by their table's row numbers, a column of times, or their data."""
        numbers, rows = self._indexes()[1], Timeline.of(*self._indexes())
        if self._had_labels or numbers.dtype.kind not in "iu" or dimensions.are_numbered(numbers):
            rows = None
        if rows and rows.continues(numbered):
            return numbered, rows
        differenced = [x for x in row_data if x.node in self.usage.differenced]
        if timeline := self._timeline(differenced if rows else row_data):
            return timeline.positions(), timeline
        if rows:
            return numbered, rows
        asked = self._by_data(row_data)
        fitted = asked[asked >= 0]
        from_the_end = self._old_length - len(fitted) + np.arange(self._new_length)
        is_end = np.array_equal(asked, np.where(asked < 0, -1, from_the_end))
        if len(set(fitted)) == self._new_length or (len(fitted) and is_end):
            return asked, None
        if self._new_length < self._old_length and not agrees:
            return self._all_new, None
        problem = "could be later steps, or the fitted steps, and the order matters in this model"
        raise self._ambiguity(problem)


def _unchanged_sources(node: Node) -> list[Node]:
    """The nodes whose entries a node holds, with no arithmetic done on them."""

    def computes(x: Node) -> bool:
        return isinstance(x.op, Cumulative) or not (x.op.moves_entries or isinstance(x.op, Cast))

    return toposort([node], stop=computes)


def require_no_labels(dim: str | None, old: int, new: int, variables: Collection[Any]) -> None:
    """Refuse another length along labels by which a latent's entries are known."""
    if any(isinstance(x, Latent) and dim in x.dims for x in variables):
        raise ShapeError(
            f"The dimension {dim!r} has {old} labels, but its length is now {new}. Pass its new "
            "labels in coords=."
        )
