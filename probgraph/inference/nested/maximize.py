"""The local maximum of the likelihood near a live point, which bounds what a run has yet to find.

A run that stops by its live points alone misses a narrow spike on a broad hill, as do all the other
runs. This is BFGS in logit coordinates, with central differences. Unlike SciPy's, it evaluates a
whole gradient or line search in one call of the kernel, and needs no slow import.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probgraph.inference.nested.geometry import LOGIT
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood

MIN_GAIN = 1e-9  # a smaller gain ends the search; it is tiny, since a spike may be at the top
_STEP_LENGTHS = np.array([8.0, 2.5, 1.0, 0.4, 0.1, 0.01, 1e-3, 1e-5])
_MAX_LOGIT = 30.0


class Peak(NamedTuple):
    log_likelihood: float
    position: np.ndarray


def maximize(
    start: Peak, neighbours: np.ndarray, likelihood: BudgetedLikelihood, min_gain: float = MIN_GAIN
) -> Peak:
    """Ascend from `start` while steps gain `min_gain`. The spread of `neighbours` scales them."""
    size, here, best = len(start.position), LOGIT.to_line(start.position), start.log_likelihood
    spread = np.maximum(LOGIT.to_line(neighbours).std(0), 1e-12)
    inverse_hessian, gradient, moved, small_steps = np.diag(spread**2), np.zeros(size), None, 0

    def log_likelihoods(points: np.ndarray) -> np.ndarray:
        found = likelihood.evaluate(LOGIT.to_cube(np.clip(points, -_MAX_LOGIT, _MAX_LOGIT)))
        return np.pad(found, (0, len(points) - len(found)), constant_values=-np.inf)

    for _ in range(50 + 5 * size):
        steps = np.diag(1e-3 * np.minimum(np.sqrt(np.abs(np.diag(inverse_hessian))), spread))
        steps += np.diag(1e-14 * (1 + np.abs(here)))
        sides = log_likelihoods(np.concatenate([here + steps, here - steps])).reshape(2, size)
        sides[np.abs(sides - best) > 1e20] = best  # ignore a jump to a likelihood of zero
        gradient, before = (sides[0] - sides[1]) / (2 * np.diag(steps)), gradient
        if moved is not None:
            inverse_hessian = _bfgs_update(inverse_hessian, moved, before - gradient)
        ahead = inverse_hessian @ gradient
        ahead /= max(1.0, np.abs(ahead / spread).max() / 4)
        trials = np.clip(here + _STEP_LENGTHS[:, None] * ahead, -_MAX_LOGIT, _MAX_LOGIT)
        found = log_likelihoods(trials)
        if (gain := found.max() - best) <= 0:
            break
        moved, here, best = trials[found.argmax()] - here, trials[found.argmax()], found.max()
        if (small_steps := small_steps + 1 if gain < min_gain else 0) == 2:
            break
    return Peak(float(best), LOGIT.to_cube(here))


def _bfgs_update(inverse: np.ndarray, moved: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The update of the inverse Hessian, which is skipped unless the curvature is positive."""
    if (curve := moved @ change) <= 1e-18:
        return inverse
    projection = np.eye(len(moved)) - np.outer(moved, change) / curve
    return projection @ inverse @ projection.T + np.outer(moved, moved) / curve
