"""Climbing a log density from many points at once, and telling which ends share a peak.

Points are rows. A call of the density costs more than a row does, so the climbs go in step.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from probgraph.core.runtime import callbacks
from probgraph.inference.mcmc.kernels.metric import Metric

MEMORY = 6  # the pairs of steps and gradient changes that L-BFGS keeps
SUFFICIENT_RISE = 1e-4  # of that which the gradient promises (Armijo's condition)
MAX_FAILURES = 8  # in a row
ORDINARY_DROP, ABSURD_DROP = 1e3, 1e8  # in log density. By 1e16, rounding hides every energy error.
ESCAPE_STEPS = 200
MIN_VALLEY_DEPTH = 1.5  # NUTS crosses a shallower one by itself
# Closer together at the ends, since the valley around a narrow peak is near that peak.
_FRACTIONS = np.array([0, 0.02, 0.08, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98, 1])

# (row, size) -> the log density, which is -inf unless all is finite, and its gradient
Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Peaks(NamedTuple):
    """Where climbs ended.

    Attributes:
        positions: (row, size).
        lp: The log density there.
        log_widths: The log of the peak's width along the last step, in units of the metric.
        is_converged: Whether the climb ended for want of a step that promised enough.
    """

    positions: np.ndarray
    lp: np.ndarray
    log_widths: np.ndarray
    is_converged: np.ndarray

    def take(self, rows: np.ndarray | int) -> Peaks:
        return Peaks(*(each[rows] for each in self))


def try_points(evaluate: Evaluate, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`evaluate`, with no density at a point where a wrapped NumPy function raises an exception.

    A search goes far beyond any draw, to where a Cholesky factor fails or `math.exp` overflows.
    """
    try:
        return evaluate(points)
    except Exception as report:
        if not isinstance(callbacks.failure_behind(report), Exception):
            raise
    if len(points) == 1:
        return np.array([-np.inf]), np.zeros_like(points)
    lp, gradients = map(np.concatenate, zip(*(try_points(evaluate, x[None]) for x in points)))
    return lp, gradients


def climb(
    evaluate: Evaluate,
    starts: np.ndarray,
    metric: Metric,
    max_steps: int,
    tolerance: float,
    first_step: np.ndarray | float = 1.0,
    has_arrived: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> Peaks:
    """L-BFGS (Nocedal and Wright 2006, section 7.2) in the coordinates that `metric` whitens.

    A climb ends when its next step promises less than `tolerance`, or `has_arrived(x, lp)`. Its
    steps grow from `first_step`, so that it learns the curvature of its basin before it can leave.
    """
    lp, gradients = evaluate(starts)
    ends = Peaks(starts.copy(), lp.copy(), np.zeros(len(lp)), np.zeros(len(lp), bool))
    rows: np.ndarray = np.flatnonzero(np.isfinite(lp))
    x, lp, radius = starts[rows], lp[rows], np.broadcast_to(first_step, lp.shape)[rows]
    variance, failures = np.ones_like(lp), np.zeros_like(lp)
    pairs: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=MEMORY)
    with np.errstate(all="ignore"):
        g = metric.whiten_gradient(gradients[rows])
        for number in range(max_steps):
            step = _newton_step(g, variance, pairs)
            is_flat = _dot(g, step) <= (2 * tolerance if number else 0)
            ends.is_converged[rows] = is_flat
            is_going = ~is_flat & (failures < MAX_FAILURES)
            if has_arrived is not None:
                is_going &= ~has_arrived(x, lp)
            if not is_going.all():
                rows, x, lp, g, step, variance, radius, failures = (
                    each[is_going] for each in (rows, x, lp, g, step, variance, radius, failures)
                )
                pairs = deque(
                    ((s[is_going], y[is_going], r[is_going]) for s, y, r in pairs), MEMORY
                )
            if not len(rows):
                break
            length = np.sqrt(_dot(step, step))
            step *= np.minimum(radius / length, 1)[:, None]
            length, trial = np.minimum(radius, length), x + metric.colour(step)
            new_lp, new_g = evaluate(trial)
            new_g = metric.whiten_gradient(new_g)

            has_risen = new_lp > lp + SUFFICIENT_RISE * _dot(g, step)
            fall = np.where(has_risen[:, None], g - new_g, 0)
            curvature = _dot(step, fall)
            is_concave = (curvature > 0) & np.isfinite(curvature / _dot(fall, fall))
            pairs.append((step, fall, np.where(is_concave, 1 / curvature, 0)))
            variance = np.where(is_concave, curvature / _dot(fall, fall), variance * 4.0**has_risen)
            radius = np.where(has_risen, np.maximum(radius, 4 * length), length / 4)
            failures = np.where(has_risen, 0, failures + 1)
            x[has_risen], lp[has_risen], g[has_risen] = (
                each[has_risen] for each in (trial, new_lp, new_g)
            )
            ends.positions[rows], ends.lp[rows], ends.log_widths[rows] = x, lp, np.log(variance) / 2
    return ends


def escape(evaluate: Evaluate, starts: np.ndarray) -> np.ndarray:
    """Climb from starts of an absurdly low density to an ordinary one.

    Such a density is mostly an exponential wall, which Newton's method and NUTS descend by a factor
    of e in each step. The wall is straight in -log(-lp), where the steps can grow.
    """

    def softened(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lp, gradients = evaluate(points)
        depth = np.maximum(-lp, 1)
        return -np.log(depth), gradients / depth[:, None]

    unit, enough = Metric.diagonal(np.ones(starts.shape[1])), -math.log(ORDINARY_DROP)
    return climb(softened, starts, unit, ESCAPE_STEPS, 0.0, 1.0, lambda _, f: f > enough).positions


def are_across_valley(evaluate: Evaluate, origin: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Whether the density falls and then rises again on the line from `origin` to each point."""
    if not len(points):
        return np.zeros(0, bool)
    shares = np.array_split(_FRACTIONS, min(1 + points.size // 2**14, len(_FRACTIONS)))
    lines = (
        (origin + each[:, None, None] * (points - origin)).reshape(-1, len(origin))
        for each in shares
    )
    lp = np.concatenate([evaluate(rows)[0] for rows in lines]).reshape(len(_FRACTIONS), -1)
    rim = np.minimum(np.maximum.accumulate(lp), np.maximum.accumulate(lp[::-1])[::-1])
    return np.asarray((lp < rim - MIN_VALLEY_DEPTH).any(axis=0))


def _newton_step(
    gradient: np.ndarray,
    variance: np.ndarray,
    pairs: deque[tuple[np.ndarray, np.ndarray, np.ndarray]],
) -> np.ndarray:
    """The two-loop recursion, over each row's (step, fall in gradient, 1 / their product)."""
    step, weights = gradient.copy(), []
    for earlier, fall, inverse in reversed(pairs):
        weights.append(inverse * _dot(earlier, step))
        step -= weights[-1][:, None] * fall
    step *= variance[:, None]
    for earlier, fall, inverse in pairs:
        step += (weights.pop() - inverse * _dot(fall, step))[:, None] * earlier
    return step


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.vecdot(a, b)
