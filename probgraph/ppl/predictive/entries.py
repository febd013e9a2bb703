"""Where the entries of a prediction stand among the fitted ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.ppl import labels
from probgraph.ppl.predictive.spaces import Axes, Space

# For each axis of a new array, the old position of each entry or -1, or None if it is unchanged.
Places = Sequence[np.ndarray | None]


class UnknownError(ValueError):
    """The model, the fit and the new data do not determine what was asked for."""


class Entries(NamedTuple):
    """The entries of one space in a prediction.

    Attributes:
        asked: For each entry that is asked for, its fitted position, or -1 if it is new.
        working: The same for each entry that is computed. Where entries depend on each other, these
            are all the fitted ones and then the new ones.
        chosen: The position of each asked entry among the working ones. None if they are the same.
        is_whole: Whether they describe the whole space again, and need not agree with the fit.
    """

    asked: np.ndarray
    working: np.ndarray
    chosen: np.ndarray | None = None
    is_whole: bool = False

    @classmethod
    def joined(cls, asked: np.ndarray, fitted: int, later: np.ndarray | None = None) -> Entries:
        """The new entries after the fitted ones, each at its offset in `later` or else in turn."""
        later = np.arange((asked < 0).sum()) if later is None else later
        working = leading(fitted, fitted + int(later.max(initial=-1)) + 1)
        chosen = asked.copy()
        chosen[asked < 0] = fitted + later
        return cls(asked, working, None if np.array_equal(chosen, range(len(working))) else chosen)


class Layout:
    """The entries along all the spaces of a prediction.

    Attributes:
        asked: The asked entries of each space along which something is given.
        entries: Those of each space along which they are not just the fitted ones.
        changing: The families of those spaces.
        whole: The families whose entries need not agree with the fit.
    """

    def __init__(self) -> None:
        self.asked: dict[Space | None, np.ndarray] = {}
        self.entries: dict[Space | None, Entries] = {}
        self.changing, self.whole, self._ordered = set[Space](), set[Space](), set[Space]()

    def add(self, space: Space, entries: Entries, is_ordered: bool) -> None:
        """Settle a space. `is_ordered` says whether its new entries were put in their order."""
        self.asked[space] = asked = entries.asked
        if len(asked) != space.length or (asked != np.arange(len(asked))).any():
            self.entries[space] = entries
            self.changing.add(space.family)
        self.whole.update([space.family] * entries.is_whole)
        self._ordered.update([space.family] * is_ordered)

    def working(self, axes: Iterable[Space | None]) -> Places:
        """Where the working entries along these axes stand among the fitted ones."""
        return [self.entries[x].working if x in self.entries else None for x in axes]

    def chosen(self, axes: Iterable[Space | None]) -> Places:
        """Where the asked entries along these axes stand among the working ones."""
        return [self.entries[x].chosen if x in self.entries else None for x in axes]

    def length(self, space: Space | None) -> int | None:
        """The number of working entries, unless that follows from a formula."""
        if space in self.entries:
            return len(self.entries[space].working)
        return None if space is None or self.is_derived(space) else space.length

    def is_derived(self, space: Space | None) -> bool:
        """Whether its length follows from that of another space, whose entries change."""
        return space is not None and space not in self.asked and space.family in self.changing

    def selects(self, family: Space) -> bool:
        """Whether the entries that are computed along a family are not just the asked ones."""
        return any(x.chosen is not None for x, _ in self._along(family))

    def suits(self, family: Space, is_ordered: bool) -> bool:
        """Whether a formula that couples entries, perhaps by their order, can be computed."""
        if family in self._ordered or family in self.whole:
            return True
        return self._starts_as_fitted(family) and not (is_ordered and self.selects(family))

    def places(
        self, axes: Axes, static: Sequence[int | None], old: Sequence[int], new: Sequence[int]
    ) -> Places:
        """As `working`, derived axes too, given an array's declared, fitted and working shapes."""
        found = list(self.working(axes))
        for i, (space, n, m) in enumerate(zip(axes, old, new)):
            if space is None or space in self.entries:
                continue
            if static[i] or not self.is_derived(space) or self._starts_as_fitted(space.family):
                found[i] = None if m == n else leading(n, m)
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
            np.array_equal(x.working, leading(n, len(x.working))) for x, n in self._along(family)
        )


def leading(fitted: int, length: int) -> np.ndarray:
    """The places of `length` entries that start with the fitted ones."""
    return np.where(np.arange(length) < fitted, np.arange(length), -1)


def gathered(old: Any, places: Places) -> Any:
    """An array or a node, with its entries in their new places. A new entry gets any old one."""
    for axis, positions in enumerate(places):
        if positions is not None and not old.shape[axis]:
            return np.zeros(shape_after(old.shape, places), old.dtype)
        if positions is not None:
            old = old[(slice(None),) * axis + (np.maximum(positions, 0),)]
    return old


def new_among(shape: Sequence[int], places: Places) -> np.ndarray:
    """Which entries are new, once an array of this shape is gathered."""
    new = np.zeros((1,) * len(shape), bool)
    for axis, positions in enumerate(places):
        if positions is not None:
            new = new | (positions < 0).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return np.broadcast_to(new, shape_after(shape, places))


def shape_after(shape: Sequence[int], places: Places) -> tuple[int, ...]:
    return tuple(n if x is None else len(x) for n, x in zip(shape, places))


def block(shape: Sequence[int], places: Places) -> tuple[np.ndarray, ...]:
    """The index of the entries at these positions along each axis."""
    return np.ix_(*(np.arange(n) if x is None else x for n, x in zip(shape, places)))


def can_grow(array: Any, axis: int) -> bool:
    """Whether a plain array has one evident form at any length: level, or a level diagonal."""
    if not array.ndim or labels.is_uniform(array, axis):
        return True
    is_square = array.ndim == 2 and array.shape[0] == array.shape[1]
    return is_square and np.array_equal(array, np.where(np.eye(len(array)), *array[0, :2]))


def followed(array: Node, places: Places) -> Node:
    """A plain array of a formula, on the working entries."""
    value: Any = known_value(array)
    grown = {axis: x for axis, x in enumerate(places) if x is not None and (x < 0).any()}
    if all(labels.is_uniform(value, axis) for axis in grown):
        return pg.asarray(gathered(array, places))
    if len(grown) == 2 and can_grow(value, 0) and grown[0] is grown[1]:
        return pg.where(np.eye(len(grown[0]), dtype=bool), array[0, 0], array[0, 1])
    raise UnknownError(
        f"It uses a plain array of shape {array.shape}, which has no values for the new entries. "
        "Declare that array with Model.data, and give its new value in data=."
    )
