"""How the chains stand after a window of warm-up: still climbing, left behind, or agreed.

`lp` is their log density, of shape (chain, draw).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from probgraph.inference.mcmc.adaptation import mass
from probgraph.inference.mcmc.backends.threads import Draws


def lp_of(window: Sequence[Draws]) -> np.ndarray:
    return np.array([draws.summary.lp for draws in window])


def moves(positions: np.ndarray) -> np.ndarray:
    """How many draws of (..., draw, size) differ from the one before."""
    return (positions[..., 1:, :] != positions[..., :-1, :]).any(axis=-1).sum(axis=-1)


def are_climbing(lp: np.ndarray, size: int) -> np.ndarray:
    """Whether the log density rose by more than it wanders, which is sqrt(size / 2) or so."""
    if (half := lp.shape[1] // 2) < 2:
        return np.zeros(len(lp), bool)
    wander = np.maximum(math.sqrt(size / 2), lp[:, half:].std(axis=1))
    return lp[:, half:].mean(axis=1) - lp[:, :half].mean(axis=1) > 1.0 + 2.0 * wander


def are_behind(
    lp: np.ndarray, size: int, log_volumes: Callable[[], np.ndarray], place: int = 0
) -> np.ndarray:
    """Whether each chain seems far behind the best, so that it should have a metric of its own.

    Density alone would favour the neck of a funnel, so this guesses the mass as well, from the best
    diagonal Gaussian. The guess can be wrong by any amount: only `mass.are_negligible` may move a
    chain. With a `place`, the comparison is with the chain that so many others are ahead of.
    """
    margin = mass.margin(size)
    density = lp[:, lp.shape[1] // 2 :].mean(axis=1)
    if np.ptp(density) <= margin:
        return np.zeros(len(lp), bool)
    guess = density + log_volumes()
    best = np.argsort(-guess, kind="stable")[place]
    return (density < density[best] - margin) & (guess < guess[best] - margin)


def left_behind(window: Sequence[Draws]) -> list[int]:
    """The numbers of the chains that `are_behind`."""

    def log_volumes() -> np.ndarray:
        return np.array([log_volume(draws.positions, draws.gradients) for draws in window])

    size = window[0].positions.shape[1]
    return np.flatnonzero(are_behind(lp_of(window), size, log_volumes)).tolist()


def agree(lp: np.ndarray) -> bool:
    """Whether the log density differs less between halves of chains than within them."""
    half = lp.shape[1] // 2
    halves = lp[:, : 2 * half].reshape(-1, half)
    return bool(halves.mean(axis=1).var(ddof=1) <= 0.5 * halves.var(axis=1).mean())


def log_volume(positions: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """The sum of the logs of the scales; minus infinity for a chain that never moved."""
    with np.errstate(all="ignore"):
        spread, pull = positions.std(axis=-2), gradients.std(axis=-2)
        return np.log(np.fmin(np.sqrt(spread / pull), 10.0 * spread)).sum(axis=-1)
