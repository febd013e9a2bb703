"""Bounds on the posterior mass of a chain's region. Nothing else may justify moving a chain.

If a chain's draws x follow the density within a region, with gradients g of its log, then

    log mass = E[log density] + entropy.

Less the entropy of a unit normal, that lies between two sums over the coordinates, whatever the
region's shape (by Stam's inequality, and since a normal has the most entropy for its variance):

    -sum log sqrt(E[g^2])  <=  entropy  <=  sum log sd(x).

Correlation, curvature and heavy tails only widen that interval. The upper bound holds only for a
region that has been explored, so a chain is never moved unless its draws mix and surround a mode.

Arrays have shape (chain, draw) for `lp`, and (chain, draw, size) for `x` and `g`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

NEGLIGIBLE_LOG_MASS = 12.0
MAX_AUTOCORRELATION, THINNED_DRAWS = 0.7, 40  # a random walk of so many has about 0.9
MAX_MEAN_GRADIENT = 1.0  # in standard deviations of the gradient
SAME_REGION = 3.0  # standard deviations, of every coordinate and of the log density
MIN_EXPLORED_SHARE = 0.1
SINGULAR = 1e-12  # an eigenvalue of a correlation matrix that is lost in rounding
MAX_ASCENT_STEPS, MAX_HALVINGS = 60, 10
STATIONARY, CONVERGED = 1e-3, 1e-12  # twice the log density that a Newton step would still gain

Evaluate = Callable[[np.ndarray], tuple[float, np.ndarray]]  # the log density and its gradient


def margin(size: int) -> float:
    """The shortfall in log mass that is negligible, with an error of 1/2 in every log scale."""
    return NEGLIGIBLE_LOG_MASS + size / 2


def min_draws(size: int) -> int:
    """The fewest from which to tell that a chain has explored every direction."""
    return max(20, 2 * size)


def are_negligible(lp: np.ndarray, x: np.ndarray, g: np.ndarray, evaluate: Evaluate) -> np.ndarray:
    """Whether the upper bound on each chain's mass is far below the lower bound on another's."""
    _, count, size = x.shape
    if count < min_draws(size):
        return np.zeros(len(x), bool)
    lower, upper = np.array([*map(log_mass_bounds, lp, x, g)]).T
    is_shown = upper < lower.max() - margin(size)

    # A chain that mixes slowly shares the verdict of one that has explored the same region. Among
    # very many, a few may seem to have explored it by chance.
    points = np.concatenate([x.mean(axis=1), lp.mean(axis=1, keepdims=True)], axis=1)
    is_negligible, is_judged = np.zeros_like(is_shown), np.zeros_like(is_shown)
    for i in np.flatnonzero(is_shown):
        if not is_judged[i]:
            reach = SAME_REGION * np.append(x[i].std(axis=0), lp[i].std())
            is_near = (np.abs(points - points[i]) <= reach).all(axis=1)
            is_judged |= is_near
            if is_shown[is_near].mean() >= MIN_EXPLORED_SHARE:
                # A normal's peak is size / 2 above its draws. One far higher is another region.
                is_negligible |= is_near & (peak_among(x[i], evaluate) < lp[i].max() + margin(size))
    return is_negligible


def peak_among(x: np.ndarray, evaluate: Evaluate) -> float:
    """The log density at a local maximum among one chain's draws, or inf if BFGS finds none.

    On a curved ridge, a chain can be confined by its own step size, and its draws then look just
    like those from a mode. Only the density can tell that the ridge goes on rising.

    The BFGS is written out, since importing SciPy's takes 0.4 s, a seventh of a small cold fit.
    """
    middle, sd = x.mean(axis=0), x.std(axis=0)
    inverse = np.atleast_2d(np.corrcoef(x.T))  # of minus the Hessian

    def at(z: np.ndarray) -> tuple[float, np.ndarray]:
        if np.abs(z).max() > SAME_REGION + 1:
            return -np.inf, z
        lp, gradient = evaluate(middle + sd * z)
        return lp, sd * gradient

    lp, gradient = at(z := np.zeros_like(middle))
    if not np.isfinite(lp):
        return np.inf
    for _ in range(MAX_ASCENT_STEPS):
        direction = inverse @ gradient
        if (gain := gradient @ direction) < CONVERGED:
            break
        trials = (
            (step, *at(z + step)) for step in np.outer(0.5 ** np.arange(MAX_HALVINGS), direction)
        )
        if (better := next((trial for trial in trials if trial[1] > lp), None)) is None:
            break
        step, lp, new = better
        z, fall, gradient = z + step, gradient - new, new
        if (curvature := step @ fall) > 0:
            shear = np.eye(len(z)) - np.outer(step, fall) / curvature
            inverse = shear @ inverse @ shear.T + np.outer(step, step) / curvature
    else:
        return np.inf
    return lp if gain < STATIONARY and np.abs(z).max() < SAME_REGION else np.inf


def log_mass_bounds(lp: np.ndarray, x: np.ndarray, g: np.ndarray) -> tuple[float, float]:
    """The lower and the upper bound for one chain, both less (size / 2) log(2 pi e)."""
    with np.errstate(all="ignore"):
        x_sd, g_sd = x.std(axis=0), g.std(axis=0)
        z, w = (x - x.mean(axis=0)) / x_sd, (g - g.mean(axis=0)) / g_sd
        if not (np.isfinite(z).all() and np.isfinite(w).all() and np.isfinite(x_sd * g_sd).all()):
            return -np.inf, np.inf
        correlations = np.linalg.eigvalsh(z.T @ z / len(z))
        if correlations[0] < SINGULAR:
            return -np.inf, np.inf
        widest = lp.mean() + np.log(x_sd).sum()

        # Gradients do not feel a hard wall, so the spread of the draws caps the lower bound.
        narrowing = np.log(np.maximum(x_sd * np.hypot(g_sd, g.mean(axis=0)), 1)).sum()
        lower = widest - max(narrowing, -np.log(correlations).sum() / 2)
        is_explored = _has_mixed(np.column_stack([z, w])) and _has_mixed(lp[:, None])
        if not is_explored or np.abs(g.mean(axis=0) / g_sd).max() > MAX_MEAN_GRADIENT:
            return lower, np.inf
        return lower, widest + _unseen_log_volume(z, w * (x_sd * g_sd))


def _has_mixed(series: np.ndarray) -> bool:
    """Whether no column of (draw, column) drifts or wanders, by von Neumann's ratio."""
    series = series[:: max(len(series) // THINNED_DRAWS, 1)]
    jumps = np.mean(np.diff(series, axis=0) ** 2, axis=0)
    return bool(np.all(jumps > 2 * (1 - MAX_AUTOCORRELATION) * series.var(axis=0)))


def _unseen_log_volume(x: np.ndarray, g: np.ndarray) -> float:
    """How much wider the region is than its centred draws, in any direction that they barely saw.

    By the Cramer-Rao inequality, no eigenvalue of Cov(x) Cov(g) is below 1 once a region has been
    explored. Draws that cover a share s of a normal's width give an eigenvalue of s^4.
    """
    x_root, g_root = (np.linalg.qr(rows, mode="r") for rows in (x, g))
    roots = np.linalg.svd(x_root @ g_root.T / len(x), compute_uv=False)
    if roots[-1] < SINGULAR * roots[0]:
        return np.inf
    return float(-np.log(np.minimum(roots, 1)).sum() / 2)
