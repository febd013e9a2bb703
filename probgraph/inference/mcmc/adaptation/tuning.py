"""Where the warm-up of NUTS or HMC stands between two windows, as a checkpoint holds it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probgraph.inference.mcmc.backends.threads import Draws, Plan
from probgraph.inference.mcmc.kernels.yeo_johnson import Warp

FIRST_WINDOW = 16
FIRST_DEPTH = 5  # deep trees are wasted on a poor metric, so the limit rises window by window


class Window(NamedTuple):
    """What the warm-up still reads of one chain's window, once that is over."""

    positions: np.ndarray
    gradients: np.ndarray
    table: np.ndarray

    @classmethod
    def of(cls, draws: Draws) -> Window:
        return cls(draws.positions, draws.gradients, draws.table)

    def draws(self) -> Draws:
        draws = Draws(self.positions, Plan(0))
        draws.gradients, draws.table[:], draws.count = self.gradients, self.table, len(self.table)
        return draws


class Tuning(NamedTuple):
    """All of the warm-up that the chains do not hold.

    Attributes:
        phase: "start", "approach", "learn", "finish" or "done".
        draws: How many each chain has taken.
        length: Of the next window in which to learn.
        depth: The limit on that window's trees.
        recentrings: How often the centring has changed.
        relocated: The chains that were moved out of a region of negligible mass.
        recent: The last window of the pooled chains, if none climbed.
        centring: That of the kernel, if it is not as it was made.
        warp: Likewise.
    """

    phase: str = "start"
    draws: int = 0
    length: int = FIRST_WINDOW
    depth: int = FIRST_DEPTH + 1
    recentrings: int = 0
    relocated: tuple[int, ...] = ()
    recent: tuple[Window, ...] = ()
    centring: np.ndarray | None = None
    warp: Warp | None = None
