"""A buffer for a run of one chain's draws, from which the chain can go on in any process."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class SavedDraws(NamedTuple):
    """The draws that a chain has finished, and its state just after them."""

    snapshot: Any
    columns: dict[str, np.ndarray]


class DrawBuffer:
    """Arrays with a row for each draw, of which the first `count` are filled.

    Attributes:
        snapshot: The chain's state after its first `snapshot.count` draws here. The chain replaces
            it whole once those are written, so another thread may read it while the chain runs.
    """

    def __init__(self, positions: np.ndarray, **others: np.ndarray) -> None:
        self.positions, self.count = positions, 0
        self.snapshot: Any = None
        self._columns = {"positions": positions, **others}

    def save(self) -> SavedDraws:
        snapshot = self.snapshot
        columns = {name: rows[: snapshot.count] for name, rows in self._columns.items()}
        return SavedDraws(snapshot, columns)

    def restore(self, saved: SavedDraws) -> None:
        """Begin with the draws that another buffer held."""
        for name, rows in saved.columns.items():
            self._columns[name][: len(rows)] = rows
        self.snapshot, self.count = saved.snapshot, saved.snapshot.count
