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
from probgraph.ppl.labels import indexes as labels
from probgraph.ppl.predictive import entries as ordering
from probgraph.ppl.predictive.dependence import Dependence, Item
from probgraph.ppl.predictive.entries import (
    HOW_TO_SPECIFY,
    Entries,
    Timeline,
    UnknownError,
    gather,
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
    """What the part of a model that is `needed` does along one space.

    Attributes:
        coupled: The items whose value at one entry bears on others.
        is_ordered: Whether the order of the entries matters.
        differenced: The nodes whose neighbouring entries meet, as times do to give intervals.
        is_system: Whether new data describe the whole of it again.
        is_indexed: Whether an index counts along it.
        own: The variables of which a fitted entry has something that a new one lacks.
    """

    def __init__(self, space: Space, dependence: Dependence, needed: Collection[Item]) -> None:
        self._family, self._dependence = space.family, dependence
        self._uses = functools.partial(dependence.uses_along, needed, space.family)
        self.coupled = dependence.needed([x for x, _ in self._uses(*JOINING)], {space.family})
        self.is_ordered = any(self._uses(*ORDERING))
        shifts = [x for x, _ in self._uses(UseKind.SHIFTS) if isinstance(x, Node)]
        self.differenced = {y for x in shifts for y in _unchanged_sources(x)}
        self.is_system = space.family in dependence.systems
        self.is_indexed = space in dependence.indexed
        along = [x for x in dependence.variables if space.family in dependence.families(x)]
        self.own = [
            x
            for x in along
            if x in needed
            if isinstance(x, Latent) or event_rank(x) or (is_outcome(x) and x.node in needed)
            or (isinstance(x, Imputed) and x.gaps)
        ]  # fmt: skip

    def has_rows(self, given: Collection[str], is_resized: bool) -> bool:
        """Whether other data along it mean other entries, and not other values for the same ones.

        They do not along the coefficients of a matrix product, along groups that fitted positions
        look up, or along the columns of a table of outcomes.
        """
        dependence = self._dependence
        if self.is_indexed or self.is_system:
            return False
        if self._family in dependence.outcomes:
            firsts = families(
                dependence.axes(x)[0] for x in dependence.variables if is_outcome(x) and x.shape
            )
            return self._family in firsts or self.is_ordered or is_resized
        others = [x for x in dependence.variables if self._family not in dependence.families(x)]
        scored = [y for x in others if not isinstance(x, Deterministic) for y in formulas_of(x)]
        if all(self._family not in dependence.families(x) for x in reads(scored)):
            return True  # such as a grid that is only for prediction
        keys = reads([x.operand for _, x in self._uses(UseKind.LOOKS_UP) if x.operand is not None])
        has_new_keys = any(
            dependence.leaves[x].name in given for x in keys if x in dependence.leaves
        )
        is_summed_by_group = any(
            isinstance(x, Node) and isinstance(x.op, Update) for x, _ in self._uses(UseKind.REDUCES)
        )
        return has_new_keys or is_summed_by_group or (is_resized and not self.own)


class Matching:
    """The entries of one space along which something is given.

    Args:
        space: That space.
        role: What the model does along it.
        request: The new arrays and labels, and the order of their entries.
        settled: The asked entries of the spaces that have been matched already.
        is_anchored: Whether something that is needed along it keeps its fitted entries.
    """

    def __init__(
        self,
        space: Space,
        role: SpaceUsage,
        request: PredictionRequest,
        settled: Asked,
        is_anchored: bool,
    ) -> None:
        self._space, self.role, self._request = space, role, request
        self._dependence, self._values = request.dependence, request.given
        self._settled, self._is_anchored = settled, is_anchored
        self._old, self._new = request.fitted_order(space), request.orders[space]
        self._n, self._m = int(space.length or 0), int(self._new.length or 0)
        self._start, self._none = prefix_places(self._n, self._m), np.full(self._m, -1)
        self._given = [x for x in request.arrays if space in self._dependence.axes(x)]
        old = self._old.labels
        self._had_labels = old is not None and (role.is_indexed or not labels.are_row_numbers(old))

    def entries(self) -> Entries:
        role = self.role
        if self.has_labels():
            asked, clock = self._by_label()
        else:
            asked, clock = self._without_labels()
        is_whole = role.is_system and (not role.is_ordered or np.array_equal(asked, self._start))
        if is_whole or not (role.coupled or role.is_indexed):
            return Entries(asked, asked, is_whole=is_whole)
        if clock is None or not role.is_ordered:
            return Entries.joined(asked, self._n)
        is_read = any(
            x.node in role.differenced and ordering.is_monotone(x.value) for x in self._given
        )
        return clock.joined(asked, is_read, may_insert=is_read and not role.own)

    def has_labels(self) -> bool:
        """Whether the new entries are known by labels. Row numbers beside data are none."""
        old, new = self._old.index_in_use, self._new.index_in_use
        if not all(getattr(x, "is_unique", True) for x in (old, new)):
            return False
        if self._space in self._request.stated:
            are_numbers = self._new.labels is None or labels.are_row_numbers(self._new.labels)
            covers_fit = self.role.is_ordered and self._m >= self._n
            is_plain = are_numbers and bool(self._given) and not self.role.is_indexed
            return self._had_labels or covers_fit or not is_plain
        if new is None or not self._had_labels:
            return False
        are_whole_labels = old.dtype.kind in "iu" and not dimensions.are_numbered(new)
        return self._new.labels is not None or are_whole_labels

    def _indexes(self) -> list[Any]:
        """The fitted labels and the new ones. Entries that have none are numbered."""
        pairs = (self._old.index_in_use, self._n), (self._new.index_in_use, self._m)
        return [np.arange(n) if index is None else index for index, n in pairs]

    def _by_label(self) -> tuple[np.ndarray, Timeline | None]:
        """The asked entries, and the clock that orders any new ones."""
        indexes = self._indexes()
        if self.role.is_ordered or any(x.dtype.kind == "M" for x in indexes):
            dates = [ordering.as_dates(x) for x in indexes]
            indexes = dates if all(x.dtype.kind == "M" for x in dates) else indexes
        clock = Timeline.of(*indexes)
        has_rounding = clock is not None and indexes[0].dtype.kind == "f"
        return clock.positions() if clock and has_rounding else dimensions.positions(
            *indexes
        ), clock

    def _without_labels(self) -> tuple[np.ndarray, Timeline | None]:
        """The asked entries, and the clock that orders any new ones."""
        role, evidence, is_resized = self.role, self._evidence(), self._m != self._n
        is_stated = self._had_labels and self._old.is_stated
        has_effects = not role.is_ordered and any(isinstance(x, Latent) for x in role.own)
        if not evidence or (is_stated and not is_resized and not has_effects):
            if is_stated and is_resized:
                require_no_labels(self._old.dim, self._n, self._m, role.own)
            return self._start, None
        numbered = self._by_row_number()
        agrees = not any(self._differs(x, numbered) for x in evidence)
        if agrees and (numbered >= 0).any() and not self._may_be_chance(numbered, evidence):
            is_appended = np.array_equal(numbered, self._start)  # then each row is the next step
            return numbered, None if is_appended else Timeline.of(*self._indexes())
        if self._is_anchored and has_effects and not is_resized and (numbered >= 0).all():
            raise UnknownError(
                self._unclear("have other values, while other arrays along them keep theirs")
            )
        if self._is_anchored:
            return self._none if is_resized else numbered, None
        if self._had_labels and not is_resized:
            if role.own or role.is_ordered:
                raise UnknownError(self._unclear("have no labels, but the fitted ones had"))
            return self._start, None
        if role.is_ordered:
            return self._steps(evidence, numbered, agrees)
        # A Gaussian process has the same value at the same input.
        is_process = role.own and all(isinstance(x, Latent) and x in role.coupled for x in role.own)
        return self._by_data(evidence) if is_process else self._none, None

    def _unclear(self, problem: str) -> str:
        return f"The new entries of {self._given[0].name!r} {problem}. {HOW_TO_SPECIFY}"

    def _evidence(self) -> list[Array]:
        """The new arrays whose change would mean other entries. If none, entries go by position."""
        if not self.role.has_rows(self._values, self._m != self._n):
            return []
        arrays = [x for x in self._given if self._space in self._row_axes(x)]
        data = [x for x in arrays if not is_outcome(x)]
        # A series of outcomes is given from its start. Other values of one that a formula reads
        # would be an intervention.
        outcomes = [x for x in arrays if is_outcome(x) and not event_rank(x)]
        return data + [x for x in outcomes if not (data and x in self.role.own)]

    def _row_axes(self, x: Array) -> list[Space | None]:
        """The axes that could explain other values: those of another length, or else the first."""
        axes = self._dependence.axes(x)
        lengths = zip(axes, self._values[x.name].shape, x.shape)
        resized = [space for space, m, n in lengths if m != n and space not in self._settled]
        is_explained = any((self._settled[y] < 0).any() for y in axes if y in self._settled)
        return resized or ([] if is_explained else [axes[0]])

    def _by_row_number(self) -> np.ndarray:
        old, new = self._old.index_in_use, self._new.index_in_use
        if new is None or new.dtype.kind not in "iu" or self._had_labels:
            return self._start
        if old is None:
            return np.where((new >= 0) & (new < self._n), new, -1)
        return dimensions.positions(old, new) if getattr(old, "is_unique", True) else self._start

    def _differs(self, x: Array, asked: np.ndarray) -> bool:
        known = {**self._settled, self._space: asked}
        return bool(differences(self._dependence, x, self._values[x.name], known).any())

    def _may_be_chance(self, numbered: np.ndarray, evidence: list[Array]) -> bool:
        """Whether a few rows agree with the first fitted ones, but could as well be any others."""
        role, is_start = self.role, self._m != self._n and np.array_equal(numbered, self._start)
        if self._is_anchored or not is_start or not (role.own or role.is_ordered):
            return False
        vectors = [x for x in role.own if is_outcome(x) and event_rank(x) and x not in self._given]
        if not role.is_ordered and vectors == role.own:
            return True  # more is known of a new case at a fitted input than of a replicate
        return self._m < self._n and not np.array_equal(self._by_data(evidence), numbered)

    def _by_data(self, evidence: list[Array]) -> np.ndarray:
        """The fitted row with the same data as each new one, if the data tell the rows apart."""
        columns = [np.zeros((self._n + self._m, 1))]
        for x in evidence:
            axis = self._dependence.axes(x).index(self._space)
            old, new = (np.moveaxis(y, axis, 0) for y in (x.value, self._values[x.name]))
            if old.shape[1:] == new.shape[1:] and not is_outcome(x):
                columns.append(np.concatenate([old, new]).reshape(self._n + self._m, -1))
        table = np.nan_to_num(np.hstack(columns), nan=np.inf)
        old, new = np.split(np.unique(table, axis=0, return_inverse=True)[1].ravel(), [self._n])
        return dimensions.positions(old, new) if len(np.unique(old)) == self._n else self._none

    def _clock(self, arrays: list[Array]) -> Timeline | None:
        """That of a column whose differences are read, or else of one with even steps.

        The latter may as well be a predictor, so it is trusted only if no step is left out.
        """
        clocks = {x: Timeline.of(x.value, self._values[x.name]) for x in arrays if type(x) is Data}
        for x, clock in clocks.items():
            if clock and (x.node in self.role.differenced or clock.goes_on(clock.positions())):
                return clock
        if unsure := [x.name for x, clock in clocks.items() if clock and clock.is_even]:
            raise UnknownError(
                f"The order of steps matters in this model. If {unsure[0]!r} is the time, its new "
                f"values leave out steps, or fall between them. {HOW_TO_SPECIFY}"
            )
        return None

    def _steps(
        self, evidence: list[Array], numbered: np.ndarray, agrees: bool
    ) -> tuple[np.ndarray, Timeline | None]:
        """Steps are known by their table's row numbers, by a column of times, or by their data."""
        numbers, rows = self._indexes()[1], Timeline.of(*self._indexes())
        if self._had_labels or numbers.dtype.kind not in "iu" or dimensions.are_numbered(numbers):
            rows = None
        if rows and rows.goes_on(numbered):
            return numbered, rows
        differenced = [x for x in evidence if x.node in self.role.differenced]
        if clock := self._clock(differenced if rows else evidence):
            return clock.positions(), clock
        if rows:
            return numbered, rows
        asked = self._by_data(evidence)
        fitted = asked[asked >= 0]
        is_end = np.array_equal(
            asked, np.where(asked < 0, -1, self._n - len(fitted) + np.arange(self._m))
        )
        if len(set(fitted)) == self._m or (len(fitted) and is_end):
            return asked, None
        if self._m < self._n and not agrees:
            return self._none, None
        problem = "could be later steps, or the fitted steps, and the order matters in this model"
        raise UnknownError(self._unclear(problem))


def _unchanged_sources(node: Node) -> list[Node]:
    """The nodes whose entries a node holds, with no arithmetic done on them."""
    return toposort(
        [node],
        stop=lambda x: (
            not (x.op.moves_entries or isinstance(x.op, Cast)) or isinstance(x.op, Cumulative)
        ),
    )


def require_no_labels(dim: str | None, old: int, new: int, variables: Collection[Any]) -> None:
    """Refuse another length along labels by which a latent's entries are known."""
    if any(isinstance(x, Latent) and dim in x.dims for x in variables):
        raise ShapeError(
            f"The dimension {dim!r} has {old} labels, but its length is now {new}. Pass its new "
            "labels in coords=."
        )
