"""How well draws met the values that they were to predict."""

from __future__ import annotations

import numpy as np


def crps(draws: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score E|X - y| - E|X - X'| / 2, over the first axis.

    It is in the units of y, and lower is better. The second term is found by sorting.
    """
    count = len(draws)
    weights = (2 * np.arange(count) + 1 - count) / count**2
    return np.abs(draws - observed).mean(axis=0) - weights @ np.sort(draws, axis=0)


def covers(draws: np.ndarray, observed: np.ndarray, level: float) -> np.ndarray:
    """Whether each value lies in the central interval of its draws with this probability."""
    if not 0 < level < 1:
        raise ValueError(f"levels must be between 0 and 1, not {level!r}.")
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return (low <= observed) & (observed <= high)
