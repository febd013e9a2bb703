"""Sampling until an effective sample size is reached."""

from __future__ import annotations

import math

import numpy as np

from probgraph.inference import memory
from probgraph.inference.results import convergence
from probgraph.inference.results.diagnostics import min_ess
from probgraph.inference.results.recording import Recorder

MOST_EXTENSION = 100


class EssTarget:
    """Says how many more draws each chain should take."""

    def __init__(self, target: float, draws: int, recorder: Recorder, seed: int) -> None:
        self._ess, self._is_out_of_memory = math.nan, False
        self._by_name: dict[str, float] = {}
        self._target, self._most = target, MOST_EXTENSION * draws
        self._recorder, self._seed = recorder, seed

    def __call__(self, positions: np.ndarray, centring: np.ndarray) -> int:
        chains, count, _ = positions.shape
        kept = self._recorder.posterior(positions, centring, self._seed)
        self._by_name = {
            name: min_ess(x, convergence.bulk_ess) for name, x in zip(self._recorder.names, kept)
        }
        self._ess = float(np.fmin.reduce([*self._by_name.values()]))
        shortfall = self._target / self._ess
        wanted = math.ceil(count * min(1.1 * shortfall, 4)) if shortfall > 1 else count
        wanted = min(wanted, self._most)
        if wanted > count and not memory.fits(self._recorder.bytes_for(chains * wanted)):
            self._is_out_of_memory = True
            return 0
        return wanted - count

    def shortfall(self, count: int) -> str:
        """A warning if the last check, at `count` draws, missed the target."""
        if self._ess >= self._target:
            return ""
        if math.isnan(self._ess):
            return f"The ESS cannot be told from {count} draws: nothing that is kept varies enough."
        short = ", ".join(name for name, ess in self._by_name.items() if ess < self._target)
        reason = " More would not fit in memory." * self._is_out_of_memory
        return (
            f"After {count} draws the ESS is {self._ess:.0f}, not {self._target}. It falls short "
            f"for {short}.{reason}"
        )
