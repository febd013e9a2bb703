"""Local maxima of the likelihood, from many starts at once.

This is BFGS in logit coordinates, with central differences. Unlike SciPy's, it evaluates the
gradients or line searches of all the starts in one call of the kernel, and needs no slow import.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probgraph.inference.nested.geometry import LOGIT
from probgraph.inference.nested.proposals.pool import BudgetedLikelihood

MIN_GAIN = 1e-9  # a smaller gain ends the search; it is tiny, since a spike may be at the top
_STEP_LENGTHS = np.array([8.0, 2.5, 1.0, 0.4, 0.1, 0.01, 1e-3, 1e-5])
_MAX_LOGIT = 30.0
_FAR = 1e15  # beyond this the gradient is that of the log of |log L|, which tames steep tails


class Peak(NamedTuple):
    log_likelihood: float
    position: np.ndarray


def maximize(
    starts: Sequence[Peak],
    spread: np.ndarray,
    likelihood: BudgetedLikelihood,
    min_gain: float = MIN_GAIN,
) -> list[Peak]:
    """Ascend from each start while steps gain `min_gain`.

    `spread`, of shape (size,), is the scale of a step in each logit coordinate.
    """
    best, positions = map(np.array, zip(*starts))
    here, (count, size) = LOGIT.to_line(positions), positions.shape
    inverse_hessians = np.tile(np.diag(spread**2), (count, 1, 1))
    gradients, moves = np.zeros((2, count, size))
    small_steps = np.zeros(count, int)

    def log_likelihoods(points: np.ndarray) -> np.ndarray:
        return likelihood.evaluate_all(LOGIT.to_cube(np.clip(points, -_MAX_LOGIT, _MAX_LOGIT)))

    for _ in range(50 + 5 * size):
        if not len(active := np.flatnonzero(small_steps < 2)):
            break
        z, inverse = here[active], inverse_hessians[active]
        widths = np.sqrt(np.abs(np.diagonal(inverse, axis1=1, axis2=2)))
        steps = 1e-3 * np.minimum(widths, spread) + 1e-14 * (1 + np.abs(z))
        offsets = steps[:, None] * np.eye(size)
        rises = log_likelihoods(z[:, None] + np.stack([offsets, -offsets])) - best[active, None]
        depths = np.abs(best[active, None])
        rises[np.abs(rises) > 1e20 + depths] = 0.0  # ignore a jump to a likelihood of zero
        gradient = (rises[0] - rises[1]) / (2 * steps * np.maximum(depths / _FAR, 1.0))
        inverse = _bfgs_update(inverse, moves[active], gradients[active] - gradient)
        ahead = np.einsum("nij,nj->ni", inverse, gradient)
        ahead /= np.maximum(1.0, np.abs(ahead / spread).max(1, keepdims=True) / 4)
        trials = np.clip(z + _STEP_LENGTHS[:, None, None] * ahead, -_MAX_LOGIT, _MAX_LOGIT)
        found = log_likelihoods(trials)
        gain = found.max(0) - best[active]
        reached = np.where(gain[:, None] > 0, trials[found.argmax(0), np.arange(len(z))], z)
        here[active], moves[active] = reached, reached - z
        inverse_hessians[active], gradients[active] = inverse, gradient
        best[active] = np.maximum(best[active], found.max(0))
        small_steps[active] = np.where(gain > 0, (small_steps[active] + 1) * (gain < min_gain), 2)
    return [Peak(float(value), position) for value, position in zip(best, LOGIT.to_cube(here))]


def _bfgs_update(inverse: np.ndarray, moved: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The update of each inverse Hessian, which is skipped unless the curvature is positive.

    One that was too small along the move is first scaled up (Oren and Luenberger 1974).
    """
    curve = np.sum(moved * change, 1)
    expected = np.einsum("ni,nij,nj->n", change, inverse, change)
    inverse = inverse * np.clip(curve / np.maximum(expected, 1e-18), 1, 100)[:, None, None]
    scaled = (moved / np.where(curve > 1e-18, curve, np.inf)[:, None])[:, :, None]
    projection = np.eye(moved.shape[1]) - scaled * change[:, None]
    return projection @ inverse @ projection.transpose(0, 2, 1) + scaled * moved[:, None]
