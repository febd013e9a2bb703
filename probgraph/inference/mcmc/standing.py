"""How the chains stand after a window of warm-up: still climbing, left behind, or agreed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from probgraph.inference.mcmc.chain import Draws

NEGLIGIBLE_LOG_MASS = 12.0


def moves(draws: Draws) -> int:
    """How many draws differ from the one before."""
    return int(np.count_nonzero((draws.positions[1:] != draws.positions[:-1]).any(axis=1)))


def is_climbing(draws: Draws) -> bool:
    """Whether the log density rose by more than it wanders, which is sqrt(size / 2) or so."""
    lp, half = draws.summary.lp, draws.count // 2
    if half < 2:
        return False
    wander = max(math.sqrt(draws.positions.shape[1] / 2), lp[half:].std())
    return bool(lp[half:].mean() - lp[:half].mean() > 1.0 + 2.0 * wander)


def left_behind(window: Sequence[Draws]) -> list[int]:
    """The chains in a region of negligible mass, beside that of the best chain.

    Density alone would favour the neck of a funnel, so this estimates the mass as well: log mass
    = mean log density + entropy, with the entropy of the best diagonal Gaussian. Both must fall
    short by a margin that allows an error of a half in every coordinate's log scale.
    """
    margin = NEGLIGIBLE_LOG_MASS + window[0].positions.shape[1] / 2
    density = np.array([draws.summary.lp[draws.count // 2 :].mean() for draws in window])
    if np.ptp(density) <= margin:
        return []
    mass = density + [_log_volume(draws) for draws in window]
    best = np.argmax(mass)
    behind = (density < density[best] - margin) & (mass < mass[best] - margin)
    return np.flatnonzero(behind).tolist()


def agree(window: Sequence[Draws]) -> bool:
    """Whether the log density differs less between halves of chains than within them."""
    half = window[0].count // 2
    halves = np.array([draws.summary.lp[: 2 * half] for draws in window]).reshape(-1, half)
    return bool(halves.mean(axis=1).var(ddof=1) <= 0.5 * halves.var(axis=1).mean())


def _log_volume(draws: Draws) -> float:
    """The sum of the logs of the scales; minus infinity for a chain that never moved."""
    with np.errstate(all="ignore"):
        spread, pull = draws.positions.std(axis=0), draws.gradients.std(axis=0)
        return float(np.log(np.fmin(np.sqrt(spread / pull), 10.0 * spread)).sum())
