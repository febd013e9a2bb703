"""Room for a run of one chain's draws, from which the chain can go on in any process."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Filled(NamedTuple):
    """The draws that a chain has finished, and its state just after them."""

    mark: Any
    columns: dict[str, np.ndarray]


class Room:
    """Arrays with a row for each draw, of which the first `count` are filled.

    Attributes:
        mark: All that the chain is after its first `mark.count` draws here. The chain replaces it
            whole, once those are written, so another thread may read it without stopping the chain.
    """

    def __init__(self, positions: np.ndarray, **others: np.ndarray) -> None:
        self.positions, self.count = positions, 0
        self.mark: Any = None
        self._columns = {"positions": positions, **others}

    def filled(self) -> Filled:
        mark = self.mark
        return Filled(mark, {name: rows[: mark.count] for name, rows in self._columns.items()})

    def take_up(self, filled: Filled) -> None:
        """Begin with the draws that another room held."""
        for name, rows in filled.columns.items():
            self._columns[name][: len(rows)] = rows
        self.mark, self.count = filled.mark, filled.mark.count
