"""Where the entries of a prediction stand among the fitted ones, by position or in time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value
from probgraph.ppl.labels import dimensions, indexes
from probgraph.ppl.predictive.spaces import AxisSpaces, Space

# For each axis of a new array, the old position of each entry or -1, or None if it is unchanged.
Places = Sequence[np.ndarray | None]

MAX_SKIPPED_STEPS = 1_000_000
HOW_TO_SPECIFY = (
    "Give labels in coords=, or the fitted entries followed by every new one. For the fitted "
    "entries under other values, use pg.do."
)
_ROUNDING = 1e-6  # the share of a step by which two times may differ and count as the same


class UnknownError(ValueError):
    """The model, the fit and the new data do not determine what was asked for."""


class Entries(NamedTuple):
    """The entries of one space in a prediction.

    Attributes:
        asked: For each entry that is asked for, its fitted position, or -1 if it is new.
        working: The same for each entry that is computed. Where entries depend on each other, these
            are all the fitted ones and then the new ones.
        asked_places: The position of each asked entry among the working ones, unless the same.
        replaces_fit: Whether they describe the whole space again, so need not agree with the fit.
    """

    asked: np.ndarray
    working: np.ndarray
    asked_places: np.ndarray | None = None
    replaces_fit: bool = False

    @classmethod
    def join(cls, asked: np.ndarray, fitted: int, later: np.ndarray | None = None) -> Entries:
        """The new entries after the fitted ones, each at its offset in `later` or else in turn."""
        later = np.arange((asked < 0).sum()) if later is None else later
        working = prefix_places(fitted, fitted + int(later.max(initial=-1)) + 1)
        chosen = asked.copy()
        chosen[asked < 0] = fitted + later
        return cls(asked, working, None if np.array_equal(chosen, range(len(working))) else chosen)


class EntryLayout:
    """The entries along all the spaces of a prediction.

    Attributes:
        asked: The asked entries of each space along which something is given.
        entries: The entries of each space along which other than the fitted ones are asked for.
        changing: The families of those spaces.
        replaced: The families whose entries need not agree with the fit.
    """

    def __init__(self) -> None:
        self.asked: dict[Space | None, np.ndarray] = {}
        self.entries: dict[Space | None, Entries] = {}
        self.changing, self.replaced, self._ordered = set[Space](), set[Space](), set[Space]()

    def add(self, space: Space, entries: Entries, is_ordered: bool) -> None:
        """Record a space's entries. `is_ordered` says whether the new ones were put in order."""
        self.asked[space] = asked = entries.asked
        if len(asked) != space.length or (asked != np.arange(len(asked))).any():
            self.entries[space] = entries
            self.changing.add(space.family)
        if entries.replaces_fit:
            self.replaced.add(space.family)
        if is_ordered:
            self._ordered.add(space.family)

    def working(self, axes: Iterable[Space | None]) -> Places:
        """Where the working entries along these axes stand among the fitted ones."""
        return [self.entries[x].working if x in self.entries else None for x in axes]

    def asked_places(self, axes: Iterable[Space | None]) -> Places:
        """Where the asked entries along these axes stand among the working ones."""
        return [self.entries[x].asked_places if x in self.entries else None for x in axes]

    def length(self, space: Space | None) -> int | None:
        """The number of working entries, unless that follows from a formula."""
        if space in self.entries:
            return len(self.entries[space].working)
        return None if space is None or self.is_derived(space) else space.length

    def is_derived(self, space: Space | None) -> bool:
        """Whether its length follows from that of another space, whose entries change."""
        return space is not None and space not in self.asked and space.family in self.changing

    def computes_extra(self, family: Space) -> bool:
        """Whether the entries that are computed along a family are not just the asked ones."""
        return any(x.asked_places is not None for x, _ in self._along(family))

    def can_couple(self, family: Space, is_ordered: bool) -> bool:
        """Whether a formula that couples entries, perhaps by their order, can be computed."""
        if family in self._ordered or family in self.replaced:
            return True
        return self._starts_as_fitted(family) and not (is_ordered and self.computes_extra(family))

    def places(
        self, axes: AxisSpaces, static: Sequence[int | None], old: Sequence[int], new: Sequence[int]
    ) -> Places:
        """`working` with derived axes too, given an array's declared, fitted and working shapes."""
        found = list(self.working(axes))
        for i, (space, n, m) in enumerate(zip(axes, old, new)):
            if space is None or space in self.entries:
                continue
            if static[i] or not self.is_derived(space) or self._starts_as_fitted(space.family):
                found[i] = None if m == n else prefix_places(n, m)
            elif all((x.working < 0).all() for x, _ in self._along(space.family)):
                found[i] = np.full(m, -1)
            else:
                raise UnknownError(
                    "It has an axis that is made from others, as by a mask or a reshape, so its "
                    "fitted entries cannot be found. Ask for new rows alone, or put them after "
                    "the fitted ones."
                )
        return found

    def _along(self, family: Space) -> list[tuple[Entries, int]]:
        """The entries of a family's spaces, each with its fitted length."""
        return [(x, y.length or 0) for y, x in self.entries.items() if y and y.family is family]

    def _starts_as_fitted(self, family: Space) -> bool:
        return all(
            np.array_equal(x.working, prefix_places(n, len(x.working)))
            for x, n in self._along(family)
        )


def prefix_places(fitted: int, length: int) -> np.ndarray:
    """The places of `length` entries that start with the fitted ones."""
    return np.where(np.arange(length) < fitted, np.arange(length), -1)


def gather(old: Any, places: Places) -> Any:
    """An array or a node, with its entries in their new places. A new entry gets any old one."""
    for axis, positions in enumerate(places):
        if positions is not None and not old.shape[axis]:
            return np.zeros(shape_after(old.shape, places), old.dtype)
        if positions is not None:
            old = old[(slice(None),) * axis + (np.maximum(positions, 0),)]
    return old


def new_mask(shape: Sequence[int], places: Places) -> np.ndarray:
    """Which entries are new, once an array of this shape is gathered."""
    new = np.zeros((1,) * len(shape), bool)
    for axis, positions in enumerate(places):
        if positions is not None:
            new = new | (positions < 0).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return np.broadcast_to(new, shape_after(shape, places))


def shape_after(shape: Sequence[int], places: Places) -> tuple[int, ...]:
    """The shape of an array once it is gathered."""
    return tuple(n if x is None else len(x) for n, x in zip(shape, places))


def block_index(shape: Sequence[int], places: Places) -> tuple[np.ndarray, ...]:
    """The index of the entries at these positions along each axis."""
    return np.ix_(*(np.arange(n) if x is None else x for n, x in zip(shape, places)))


def can_grow(array: Any, axis: int) -> bool:
    """Whether a constant has one evident form at any length: uniform, or a uniform diagonal."""
    if not array.ndim or indexes.is_uniform(array, axis):
        return True
    is_square = array.ndim == 2 and array.shape[0] == array.shape[1]
    return is_square and np.array_equal(array, np.where(np.eye(len(array)), *array[0, :2]))


def extend_constant(array: Node, places: Places) -> Node:
    """A constant array in a formula, on the working entries."""
    value: Any = known_value(array)
    grown = {axis: x for axis, x in enumerate(places) if x is not None and (x < 0).any()}
    if all(indexes.is_uniform(value, axis) for axis in grown):
        return pg.asarray(gather(array, places))
    if len(grown) == 2 and can_grow(value, 0) and grown[0] is grown[1]:
        return pg.where(np.eye(len(grown[0]), dtype=bool), array[0, 0], array[0, 1])
    raise UnknownError(
        f"It uses a plain array of shape {array.shape}, which has no values for the new entries. "
        "Declare that array with Model.data, and give its new value in data=."
    )


def is_monotone(times: Any) -> bool:
    """Whether they are numbers or dates that only rise, or only fall."""
    if times.ndim != 1 or len(times) < 2 or times.dtype.kind not in "iufmM":
        return False
    return bool((times[1:] > times[:-1]).all() or (times[1:] < times[:-1]).all())


def as_dates(labels: Any) -> Any:
    """The labels as dates, if they are text such as 2024-03-01."""
    import pandas as pd

    if labels.dtype.kind in "iufmMb":
        return labels
    try:
        return pd.to_datetime(pd.Index(labels), format="ISO8601")
    except (ValueError, TypeError):
        return labels


class Timeline(NamedTuple):
    """The times of the fitted steps and of the asked ones, as pandas indexes."""

    fitted: Any
    asked: Any

    @classmethod
    def of(cls, fitted: Any, asked: Any) -> Timeline | None:
        """A timeline, if the fitted values are in order and the asked ones distinct and alike."""
        if not is_monotone(fitted):
            return None
        fitted, asked = dimensions.comparable_indexes(fitted, asked)
        kinds = {fitted.dtype.kind, asked.dtype.kind}
        are_alike = len(kinds) == 1 or kinds <= set("iuf")
        return cls(fitted, asked) if asked.is_unique and are_alike else None

    @property
    def _direction(self) -> int:
        return 1 if self.fitted[1] > self.fitted[0] else -1

    @property
    def is_even(self) -> bool:
        """Whether the fitted steps are all alike. Numbers such as 202312 are dates, and jump."""
        fitted = self.fitted
        if fitted.dtype.kind in "iu" and re.fullmatch(r"(19|20)\d\d(\d\d){1,2}", str(fitted[0])):
            return False
        shares = np.asarray((fitted[1:] - fitted[:-1]) / (fitted[1] - fitted[0]))
        return bool(np.abs(shares - 1).max() <= _ROUNDING)

    def continues(self, places: np.ndarray) -> bool:
        """Whether the new steps are the next ones of an even timeline, with none left out."""
        steps = (self.asked[places < 0] - self.fitted[-1]) / (self.fitted[1] - self.fitted[0])
        return self.is_even and np.allclose(np.sort(steps), np.arange(len(steps)) + 1, _ROUNDING)

    def positions(self) -> np.ndarray:
        """The position of each asked number among the fitted ones, but for rounding, or -1."""
        tolerance = _ROUNDING * np.abs(np.diff(self.fitted)).min()
        return self.fitted.astype(float).get_indexer(self.asked, "nearest", tolerance=tolerance)

    def are_later(self, places: np.ndarray) -> bool:
        """Whether all of the new steps come after the last fitted one."""
        new, last = self.asked[places < 0], self.fitted[-1]
        return bool((new > last if self._direction > 0 else new < last).all())

    def join(self, places: np.ndarray, reads_times: bool, may_insert: bool) -> Entries:
        """The fitted steps and the new ones, in the order of time.

        Args:
            places: The fitted position of each asked step, or -1.
            reads_times: Whether the model reads the times. A long interval is then one step.
            may_insert: Whether nothing was fitted at each step, as for the times of an ODE.
        """
        new, count = self.asked[places < 0], len(self.fitted)
        if self.are_later(places):
            steps = None if reads_times or new.empty else self._steps_to(new)
            ranks = new.argsort()[:: self._direction].argsort()
            return Entries.join(places, count, ranks if steps is None else steps - 1)
        first = new.min() if self._direction > 0 else new.max()
        if not may_insert or (first < self.fitted[0]) == (self._direction > 0):
            raise UnknownError(
                "Each step of the model follows from those before it, so new steps must come after "
                f"the last fitted one, {self.fitted[-1]}, and {first} does not. {HOW_TO_SPECIFY}"
            )
        if places[0] == 0 and is_monotone(self.asked):  # another grid from the same start
            return Entries(places, places, replaces_fit=True)
        appended = Entries.join(places, count)
        order = self.fitted.append(new).argsort()[:: self._direction]
        chosen = np.arange(len(order)) if appended.asked_places is None else appended.asked_places
        return Entries(places, appended.working[order], order.argsort()[chosen])

    def _steps_to(self, times: Any) -> np.ndarray | None:
        """How many steps after the last fitted one each time is. None if the steps are uneven."""
        import pandas as pd

        fitted = self.fitted
        step = (fitted[-1] - fitted[0]) / (len(fitted) - 1)
        steps = np.asarray((times - fitted[-1]) / step)
        calendar = None
        if fitted.dtype.kind == "M" and len(fitted) > 2:
            calendar = fitted.freq or pd.infer_freq(fitted)
        if not (calendar or self.is_even):
            return None
        if steps.max() > MAX_SKIPPED_STEPS:
            raise UnknownError(
                f"The new steps reach {steps.max():,.0f} steps past the fitted ones, and each "
                f"would have to be drawn. The limit is {MAX_SKIPPED_STEPS:,}."
            )
        if calendar:  # such as months, or working days
            grid = pd.date_range(fitted[-1], times[steps.argmax()], freq=calendar)
            steps = grid.get_indexer(times)
        if (is_off := (steps < 0.5) | (np.abs(steps - steps.round()) > _ROUNDING * steps)).any():
            length = getattr(calendar, "freqstr", calendar or step)
            raise UnknownError(
                f"The fitted steps are {length} apart, and {times[is_off][0]} is not a "
                "whole number of them after the last. The model has no step there."
            )
        return steps.round().astype(int)
