"""Where the entries of a prediction stand among the fitted ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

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
        working = leading(fitted, fitted + later.max(initial=-1) + 1)
        chosen = asked.copy()
        chosen[asked < 0] = fitted + later
        return cls(asked, working, None if np.array_equal(chosen, range(len(working))) else chosen)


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
            new = new | np.expand_dims(positions < 0, [i for i in range(len(shape)) if i != axis])
    return np.broadcast_to(new, shape_after(shape, places))


def shape_after(shape: Sequence[int], places: Places) -> tuple[int, ...]:
    return tuple(n if x is None else len(x) for n, x in zip(shape, places))


def block(shape: Sequence[int], places: Places) -> tuple[np.ndarray, ...]:
    """The index of the entries at these positions along each axis."""
    return np.ix_(*(np.arange(n) if x is None else x for n, x in zip(shape, places)))
