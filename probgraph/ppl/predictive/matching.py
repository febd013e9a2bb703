"""Deciding which of the entries that are asked for were fitted, and which are new.

An entry is a fitted one if it has a fitted label, or if its data are unchanged. That two arrays
have the same length proves nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from probgraph.core.types import ShapeError
from probgraph.distributions.derived.histories import reads
from probgraph.ppl import dimensions, labels
from probgraph.ppl.predictive import ordering
from probgraph.ppl.predictive.dependence import Dependence, Item
from probgraph.ppl.predictive.entries import Entries, UnknownError, gathered, leading, new_among
from probgraph.ppl.predictive.request import Request
from probgraph.ppl.predictive.spaces import Kind, Space, families
from probgraph.ppl.variables import (
    Data,
    Imputed,
    Index,
    Latent,
    Observed,
    Variable,
    event_rank,
    is_outcome,
)

_ORDERING = Kind.SHIFTS, Kind.ACCUMULATES
_HOW_TO_SAY = (
    "Give their labels in coords=, or put the new steps after the fitted ones. For the fitted "
    "entries under other values, use pg.do."
)


def differences(
    dependence: Dependence, x: Any, new: np.ndarray, asked: Mapping[Space, np.ndarray]
) -> np.ndarray:
    """Which entries of a new value were fitted with another. A gap agrees with anything."""
    places = [
        asked[space] if space in asked else None if m == n else leading(n, m)
        for space, m, n in zip(dependence.axes(x), new.shape, x.shape)
    ]
    old = gathered(x.value, places)
    return ~new_among(x.shape, places) & ((old < new) | (old > new))


class Matching:
    """The entries of one space along which something is given.

    Args:
        space: That space.
        dependence: The model's spaces.
        request: The new labels, and the order of the new entries.
        values: The new arrays, in which an index holds positions.
        needed: What the prediction computes.
        settled: The asked entries of the spaces that have been matched already.
        is_anchored: Whether something that is needed along it keeps its fitted entries.

    Attributes:
        coupled: The items whose value at one entry bears on others.
    """

    def __init__(
        self,
        space: Space,
        dependence: Dependence,
        request: Request,
        values: Mapping[str, np.ndarray],
        needed: Collection[Item],
        settled: Mapping[Space, np.ndarray],
        is_anchored: bool,
    ) -> None:
        self._space, self._dependence, self._request = space, dependence, request
        self._values, self._settled, self._is_anchored = values, settled, is_anchored
        self._old, self._new = request.fitted_order(space), request.orders[space]
        self._n, self._m = int(space.length or 0), int(self._new.length or 0)
        uses = functools.partial(dependence.uses_along, needed, space.family)
        self._is_ordered = any(uses(*_ORDERING))
        self._lookups = [use.operand for _, use in uses(Kind.LOOKS_UP)]
        self._is_summed = any(
            x in dependence.statistics.scored
            and space.family not in dependence.statistics.across(x)
            for x, _ in uses(Kind.REDUCES)
        )
        coupling = [x for x, _ in uses(Kind.COUPLES, Kind.LOOKS_UP, *_ORDERING)]
        self.coupled = dependence.needed(coupling, {space.family})
        along = [x for x in dependence.variables if space.family in dependence.families(x)]
        self._drawn = [  # what has fitted entries that could be reused
            x
            for x in along
            if x in needed and (isinstance(x, Latent) or event_rank(x) or _is_read(x, needed))
        ]
        self._given = [x for x in along if x.name in values and space in dependence.axes(x)]
        self._is_indexed = any(
            isinstance(x, Index) and dependence.dims[x.into] is space for x in dependence.variables
        )
        self._times: tuple[Any, Any] | None = None  # the fitted clock, and the new times on it

    def entries(self) -> Entries:
        asked = self._by_label() if self.has_labels() else self._without_labels()
        is_system = self._space.family in self._dependence.systems
        is_start = np.array_equal(asked, leading(self._n, self._m))
        if not (self.coupled or self._is_indexed) or (is_system and is_start):
            return Entries(asked, asked)
        if is_system and not self._is_ordered:
            return Entries(asked, asked)
        if not self._is_ordered or self._times is None or not ordering.is_clock(self._times[0]):
            return Entries.joined(asked, self._n)
        return self._in_time(asked, *self._times)

    def has_labels(self) -> bool:
        """Whether the new entries are known by labels. Row numbers beside data are none."""
        old, new = self._old.index_in_use, self._new.index_in_use
        if any(x is not None and not self._is_unique(x) for x in (old, new)):
            return False
        if self._space in self._request.stated:
            are_numbers = self._new.labels is None or labels.are_row_numbers(self._new.labels)
            covers_fit = self._is_ordered and self._m >= self._n
            is_plain = are_numbers and bool(self._given) and not self._is_indexed
            return self._were_labelled or not is_plain or covers_fit
        if new is None or not self._were_labelled:
            return False
        is_whole = old.dtype.kind in "iu" and not dimensions.are_numbered(new)
        return self._new.labels is not None or is_whole

    @property
    def _were_labelled(self) -> bool:
        old = self._old.labels
        return old is not None and (self._is_indexed or not labels.are_row_numbers(old))

    @staticmethod
    def _is_unique(index: Any) -> bool:
        return getattr(index, "is_unique", True)

    def _indexes(self) -> tuple[Any, Any]:
        """The fitted labels and the new ones. Entries that have none are numbered."""
        old, new = (
            np.arange(x.length or 0) if x.index_in_use is None else x.index_in_use
            for x in (self._old, self._new)
        )
        return old, new

    def _by_label(self) -> np.ndarray:
        self._times = self._indexes()
        return dimensions.positions(*self._times)

    def _without_labels(self) -> np.ndarray:
        start, evidence = leading(self._n, self._m), self._evidence()
        is_stated = self._were_labelled and self._old.is_stated
        is_system = self._space.family in self._dependence.systems
        if is_stated and self._m != self._n and (not evidence or is_system):
            self._require_no_labelled_latent()
        if not evidence or is_system or (is_stated and self._m == self._n):
            return start
        numbered = self._by_row_number()
        agrees = not any(self._differs(x, numbered) for x in evidence)
        if self._is_anchored:
            return numbered if agrees or self._m == self._n else np.full(self._m, -1)
        if agrees and (numbered >= 0).any() and not self._may_be_chance(numbered, evidence):
            self._times = self._later_times(numbered, evidence)
            return numbered
        if self._were_labelled and self._m == self._n:
            if not self._drawn and not self._is_ordered:
                return start
            raise UnknownError(
                f"{self._subject} have no labels, but the fitted ones had. {_HOW_TO_SAY}"
            )
        if self._is_ordered:
            return self._steps(evidence, numbered, agrees)
        is_process = self._drawn and all(
            isinstance(x, Latent) and x in self.coupled for x in self._drawn
        )
        return self._by_data(evidence) if is_process else np.full(self._m, -1)

    @property
    def _subject(self) -> str:
        return f"The new entries of {self._given[0].name!r}"

    def _require_no_labelled_latent(self) -> None:
        if any(isinstance(x, Latent) and self._old.dim in x.dims for x in self._drawn):
            raise ShapeError(
                f"The dimension {self._old.dim!r} has {self._n} labels, but its length is now "
                f"{self._m}. Pass its new labels in coords=."
            )

    def _evidence(self) -> list[Variable]:
        """The new arrays whose change would mean other entries. If none, entries go by position."""
        dependence, family = self._dependence, self._space.family
        keys = set(reads([x for x in self._lookups if x is not None]))
        has_new_keys = any(x.node in keys for x in dependence.variables if x.name in self._values)
        if family not in dependence.outcomes and (self._is_summed or (keys and not has_new_keys)):
            return []
        firsts = {
            y
            for x in dependence.variables
            if is_outcome(x)
            for y in families(dependence.axes(x)[:1])
        }
        is_column = family in dependence.outcomes - firsts and not self._is_ordered
        if self._is_indexed or (is_column and self._m == self._n):
            return []
        arrays = [x for x in self._given if self._space in self._row_axes(x)]
        # A series of outcomes is given from its start. One that a formula reads is no mere label.
        outcomes = [x for x in arrays if is_outcome(x) and not event_rank(x)]
        data = [x for x in arrays if not is_outcome(x)]
        return data + [x for x in outcomes if not (data and x in self._drawn)]

    def _row_axes(self, x: Variable) -> list[Space | None]:
        """The axes of a new array that have another length, or else the first that may be new."""
        shapes = zip(self._dependence.axes(x), self._values[x.name].shape, x.shape)
        free = [(space, m != n) for space, m, n in shapes if space not in self._settled]
        is_explained = any(
            (self._settled.get(space, np.zeros(1)) < 0).any() for space in self._dependence.axes(x)
        )
        first = [] if is_explained or self._dependence.axes(x)[0] in self._settled else free[:1]
        return [space for space, is_resized in free if is_resized] or [space for space, _ in first]

    def _by_row_number(self) -> np.ndarray:
        old, new = (x.index_in_use for x in (self._old, self._new))
        if new is None or new.dtype.kind not in "iu" or self._were_labelled:
            return leading(self._n, self._m)
        if old is None:
            return np.where((new >= 0) & (new < self._n), new, -1)
        return dimensions.positions(old, new) if self._is_unique(old) else leading(self._n, self._m)

    def _differs(self, x: Variable, asked: np.ndarray) -> bool:
        known = {**self._settled, self._space: asked}
        return bool(differences(self._dependence, x, self._values[x.name], known).any())

    def _may_be_chance(self, numbered: np.ndarray, evidence: list[Variable]) -> bool:
        """Whether a few rows agree with the first fitted ones, but could as well be any others."""
        is_start = self._m < self._n and np.array_equal(numbered, np.arange(self._m))
        if not is_start or not (self._drawn or self._is_ordered):
            return False
        if not self._is_ordered and not any(
            isinstance(x, Latent) or not event_rank(x) for x in self._drawn
        ):
            return True  # more is known of a new case at a fitted input than of a replicate
        return not np.array_equal(self._by_data(evidence), numbered)

    def _later_times(
        self, numbered: np.ndarray, evidence: list[Variable]
    ) -> tuple[Any, Any] | None:
        """What orders the steps that are given after fitted ones, if not just their rows."""
        if not self._is_ordered:
            return None
        if not np.array_equal(numbered, leading(self._n, self._m)):
            return self._clock(evidence) or self._indexes()
        clock = self._clock([x for x in evidence if x not in self.coupled])
        return clock if clock and ordering.are_later(clock[0], clock[1][self._n :]) else None

    def _clock(self, evidence: list[Variable]) -> tuple[Any, Any] | None:
        """The fitted and the new values of a column that could be the time."""
        for x in evidence:
            times = self._values[x.name]
            if type(x) is Data and ordering.is_clock(x.value) and len(set(times)) == len(times):
                return x.value, times
        return None

    def _by_data(self, evidence: list[Variable]) -> np.ndarray:
        """The fitted row with the same data as each new one, if the data tell the rows apart."""
        columns = [np.empty((self._n + self._m, 0))]
        for x in evidence:
            axis = self._dependence.axes(x).index(self._space)
            old, new = (np.moveaxis(y, axis, 0) for y in (x.value, self._values[x.name]))  # type: ignore[attr-defined]
            if old.shape[1:] == new.shape[1:] and not is_outcome(x):
                columns.append(np.concatenate([old, new]).reshape(self._n + self._m, -1))
        table = np.nan_to_num(np.hstack(columns), nan=np.inf)
        kinds = (
            np.unique(table, axis=0, return_inverse=True)[1].ravel()
            if table.size
            else np.zeros(len(table), int)
        )
        if len(np.unique(kinds[: self._n])) < self._n:
            return np.full(self._m, -1)
        return dimensions.positions(kinds[: self._n], kinds[self._n :])

    def _steps(self, evidence: list[Variable], numbered: np.ndarray, agrees: bool) -> np.ndarray:
        """Steps are known by a column that serves as a clock, by row numbers, or by their data."""
        if clock := self._clock(evidence):
            self._times = clock
            return ordering.among_times(*clock)
        if agrees and (numbered < 0).all():
            return self._by_label()
        asked = self._by_data(evidence)
        is_run = np.array_equal(asked, np.where(asked < 0, -1, asked[0] + np.arange(self._m)))
        is_window = (asked >= 0).all() or (is_run and asked.max() == self._n - 1)
        if len(set(asked[asked >= 0])) == (asked >= 0).sum() and is_window:
            return asked
        if self._m < self._n and not agrees:
            return np.full(self._m, -1)
        raise UnknownError(
            f"{self._subject} could be later steps, or the fitted steps, and the order matters "
            f"in this model. {_HOW_TO_SAY}"
        )

    def _in_time(self, asked: np.ndarray, fitted: Any, times: Any) -> Entries:
        """Join new steps in the order of their times."""
        later = times[asked < 0]
        # If the model reads the times, a longer interval is one step, not several.
        reads_times = any(
            type(x) is Data and x in self.coupled and ordering.is_clock(x.value)
            for x in self._given
        )
        if (fitted.dtype.kind in "iuf") != (
            later.dtype.kind in "iuf"
        ) or later.dtype.kind not in "iufmM":
            return Entries.joined(asked, self._n)
        if ordering.are_later(fitted, later):
            return Entries.joined(asked, self._n, ordering.offsets(fitted, later, not reads_times))
        if self._drawn or not reads_times:
            raise UnknownError(
                f"Each step of the model follows from those before it, so new steps must come "
                f"after the last fitted one, {fitted[-1]}. These start at {later.min()}. {_HOW_TO_SAY}"
            )
        # Nothing was fitted along it, as for the times at which an ODE is solved.
        if asked[0] == 0 and ordering.is_clock(times):
            return Entries(asked, asked, is_whole=True)
        old, new = dimensions.comparable(fitted, later)
        order = old.append(new).argsort()[:: 1 if old[1] > old[0] else -1]
        joined = Entries.joined(asked, self._n)
        chosen = np.arange(len(order)) if joined.chosen is None else joined.chosen
        return Entries(asked, joined.working[order], order.argsort()[chosen])


def _is_read(x: Variable, needed: Collection[Item]) -> bool:
    return (
        isinstance(x, Observed)
        and (x.node in needed or isinstance(x, Imputed))
        and (is_outcome(x) or x.gaps is not None)
    )
