"""The length of each coordinate over which a log density bends by about 1, near some point.

For a normal, that is the conditional standard deviation. An optimiser that measures its steps in
these lengths does not depend on the units of the latents.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

MAX_ROUNDS, MAX_FACTOR, CLOSE_FACTOR = 40, 10.0, 1.5
PROBES = 8  # directions of random signs


def from_gradients(
    gradients: Callable[[np.ndarray], np.ndarray], position: np.ndarray, guess: np.ndarray
) -> np.ndarray:
    """Scales from the `gradients` at a few rows of points, however many coordinates there are."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, len(position)))

    def curvatures(scales: np.ndarray) -> np.ndarray:
        ahead, back = np.split(gradients(position + scales * np.vstack([signs, -signs])), 2)
        return scales * np.abs(ahead - back).mean(axis=0) / 2

    return _equilibrate(curvatures, guess)


def from_values(
    log_density: Callable[[np.ndarray], float], position: np.ndarray, guess: np.ndarray
) -> np.ndarray:
    """Scales from second differences along each axis."""
    twice = 2 * log_density(position)

    def curvatures(scales: np.ndarray) -> np.ndarray:
        sums = [log_density(position + x) + log_density(position - x) for x in np.diag(scales)]
        return np.abs(np.array(sums) - twice)

    return _equilibrate(curvatures, guess)


def _equilibrate(curvatures: Callable[[np.ndarray], np.ndarray], scales: np.ndarray) -> np.ndarray:
    """Solve curvatures(scales) = 1, as if each went as the square of its scale.

    A scale's greatest change is halved whenever it reverses, so at a boundary this is a bisection.
    """
    limits, last = np.full(len(scales), math.log(MAX_FACTOR)), np.zeros(len(scales))
    with np.errstate(all="ignore"):
        for _ in range(MAX_ROUNDS):
            wanted = -np.log(np.nan_to_num(curvatures(scales), nan=np.inf)) / 2
            limits = np.where(wanted * last < 0, limits / 2, limits)
            last = np.clip(wanted, -limits, limits)
            scales = scales * np.exp(last)
            if np.abs(last).max() < math.log(CLOSE_FACTOR):
                break
    return scales
