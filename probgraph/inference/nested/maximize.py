"""The highest likelihood uphill of a live point, which bounds what a run has yet to find.

A run that stops by its live points alone misses a narrow spike on a broad hill, and so do all its
fellows. This is BFGS in logit coordinates, with slopes from central differences.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probgraph.inference.nested.geometry import LOGIT
from probgraph.inference.nested.proposals.pool import Meter

ENOUGH = 1e-9  # a gain that ends a climb: tiny, since a spike may stand on the very top
_LENGTHS = np.array([8.0, 2.5, 1.0, 0.4, 0.1, 0.01, 1e-3, 1e-5])
_EDGE = 30.0


class Peak(NamedTuple):
    log_likelihood: float
    position: np.ndarray


def climb(start: Peak, neighbours: np.ndarray, meter: Meter, enough: float = ENOUGH) -> Peak:
    """Go up from `start` while steps gain `enough`. The spread of `neighbours` sets the first."""
    size, here, height = len(start.position), LOGIT.to_line(start.position), start.log_likelihood
    spread = np.maximum(LOGIT.to_line(neighbours).std(0), 1e-12)
    inverse_hessian, slope, moved, idle = np.diag(spread**2), np.zeros(size), None, 0

    def heights(points: np.ndarray) -> np.ndarray:
        found = meter.evaluate(LOGIT.to_cube(np.clip(points, -_EDGE, _EDGE)))
        return np.pad(found, (0, len(points) - len(found)), constant_values=-np.inf)

    for _ in range(50 + 5 * size):
        steps = np.diag(1e-3 * np.minimum(np.sqrt(np.abs(np.diag(inverse_hessian))), spread))
        steps += np.diag(1e-14 * (1 + np.abs(here)))
        sides = heights(np.concatenate([here + steps, here - steps])).reshape(2, size)
        sides[np.abs(sides - height) > 1e20] = height  # a cliff has no slope
        slope, before = (sides[0] - sides[1]) / (2 * np.diag(steps)), slope
        if moved is not None:
            inverse_hessian = _updated(inverse_hessian, moved, before - slope)
        ahead = inverse_hessian @ slope
        ahead /= max(1.0, np.abs(ahead / spread).max() / 4)
        trials = np.clip(here + _LENGTHS[:, None] * ahead, -_EDGE, _EDGE)
        found = heights(trials)
        if (gain := found.max() - height) <= 0:
            break
        moved, here, height = trials[found.argmax()] - here, trials[found.argmax()], found.max()
        if (idle := idle + 1 if gain < enough else 0) == 2:
            break
    return Peak(float(height), LOGIT.to_cube(here))


def _updated(inverse: np.ndarray, moved: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The BFGS update, where the step met a downward curve."""
    if (curve := moved @ change) <= 1e-18:
        return inverse
    projection = np.eye(len(moved)) - np.outer(moved, change) / curve
    return projection @ inverse @ projection.T + np.outer(moved, moved) / curve
