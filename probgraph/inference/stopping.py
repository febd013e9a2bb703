"""Sampling until an effective sample size is reached."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Real

import numpy as np

from probgraph.inference import convergence, memory, results
from probgraph.inference.diagnostics import BLOCK
from probgraph.inference.recording import Recorder

MOST_EXTENSION = 100


class EssTarget:
    """Says how many more draws each chain should take."""

    def __init__(self, target: float, draws: int, recorder: Recorder, seed: int) -> None:
        self._ess, self._is_out_of_memory = math.nan, False
        self._target, self._most = target, MOST_EXTENSION * draws
        self._recorder, self._seed = recorder, seed

    def __call__(self, positions: np.ndarray, centring: np.ndarray) -> int:
        chains, count, _ = positions.shape
        self._ess = least_ess(self._recorder.posterior(positions, centring, self._seed))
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
        reason = " More would not fit in memory." * self._is_out_of_memory
        return f"After {count} draws the ESS is {self._ess:.0f}, not {self._target}.{reason}"


def check_target(target: object) -> None:
    if target is not None and not (isinstance(target, Real) and 0 < float(target) < math.inf):
        raise ValueError(f"target_ess must be a positive number, not {target!r}")


def least_ess(variables: Iterable[np.ndarray]) -> float:
    """The smallest bulk ESS in arrays of shape (chain, draw, ...), or NaN if none can be told."""
    least = math.nan
    for x in variables:
        if x.size and x.shape[1] >= 4:
            scalars = np.moveaxis(x.reshape(*x.shape[:2], -1), 2, 0)
            for start in range(0, len(scalars), BLOCK):
                block = scalars[start : start + BLOCK].astype(float)
                if len(varying := block[results.varies(block)]):
                    least = float(np.fmin(least, convergence.bulk_ess(varying).min()))
    return least
