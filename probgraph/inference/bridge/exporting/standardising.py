"""A location and a scale for each free coordinate, in which a guide is fitted.

Adam moves each parameter by about its learning rate, so it needs coordinates in which the posterior
is near 0 and about 1 wide. They come from a rough fit of independent normals, by L-BFGS on an ELBO
whose draws are fixed (Giordano, Ingram and Broderick 2024). That fit is repeated in its own
coordinates, so it does not depend on units either.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from probgraph.imports import importing
from probgraph.inference import scales

MAX_ROUNDS, STEPS_PER_ROUND = 30, 100
MAX_DENSE_SIZE, DIFFERENCE = 2000, 1e-3  # the second is in standard deviations
MAX_LOG_STRETCH = 5.0  # of a scale in one round
SMALL_GAIN = 0.01  # nats
FAR = 1e3  # after strides of so many scales, those are measured afresh
FIRST_SHARE, MAX_SHRINKS = 0.1, 20  # of the local scales, so that the fit starts where it was told

# From rows of points, minus the log density of each, and its gradient.
Potential = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def fixed_draws(rng: np.random.Generator, size: int) -> np.ndarray:
    """Rows of normal numbers. Each column has a mean of exactly 0 and a variance of exactly 1."""
    noise = rng.standard_normal((scales.PROBES, size))
    return np.vstack([noise, -noise]) / np.sqrt(np.mean(noise**2, axis=0))


def location_and_scale(
    potential: Potential, start: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each coordinate under the rough fit."""
    with importing:
        from scipy.optimize import minimize

    size = len(start)
    location, scale, stride = start, np.ones(size), math.inf

    def loss(
        change: np.ndarray, wall: float = math.inf, stride: float = 1.0, unit: float = 1.0
    ) -> tuple[float, np.ndarray]:
        """Minus the ELBO in `unit`s, after a shift in `stride`s of the scale, and a log stretch."""
        shift, log_stretch = np.split(change, 2)
        offsets = scale * np.exp(log_stretch) * noise
        values, gradients = potential(location + stride * scale * shift + offsets)
        value = float(values.mean() - log_stretch.sum())
        slope = stride * scale * gradients.mean(axis=0)
        gradient = np.append(slope, (gradients * offsets).mean(axis=0) - 1)
        is_finite = math.isfinite(value) and np.isfinite(gradient).all()
        return (value / unit, gradient / unit) if is_finite else (wall, np.zeros_like(change))

    still = np.zeros(2 * size)
    bounds = [(None, None)] * size + [(-MAX_LOG_STRETCH, MAX_LOG_STRETCH)] * size
    options = {"maxiter": STEPS_PER_ROUND, "ftol": 1e-13, "gtol": 1e-9}
    with np.errstate(all="ignore"):
        for _ in range(MAX_ROUNDS):
            if stride > FAR:
                scale = scales.from_gradients(lambda x: potential(x)[1], location, scale)
                for _ in range(MAX_SHRINKS):
                    scale = FIRST_SHARE * scale
                    if loss(still)[0] < math.inf:
                        break
            before, gradient = loss(still)
            # High on a wall such as exp(x), a shift of one scale is lost in rounding. So a stride
            # is the shorter of Newton's step and the one that would bring the loss to 0.
            slope = max(float(np.abs(gradient[:size]).max()), 1.0)
            stride = min(slope, max(abs(before), 1.0) / slope)
            unit = stride * slope
            # A line search backs away from a finite wall, but gives up at an infinite one.
            args = (before + abs(before) + 1) / unit, stride, unit
            found = minimize(loss, still, args, "L-BFGS-B", True, bounds=bounds, options=options)
            shift, log_stretch = np.split(found.x, 2)
            location, scale = location + stride * scale * shift, scale * np.exp(log_stretch)
            if not before - unit * found.fun > SMALL_GAIN:
                break
    return location, scale


def covariance_root(
    potential: Potential, location: np.ndarray, scale: np.ndarray, noise: np.ndarray, rank: int
) -> np.ndarray | None:
    """The inverse square root of the mean Hessian under the rough fit, in that fit's scales.

    Independent normals are far too narrow for a correlated posterior, such as that of a regression
    on the year. The root differs from the identity only in the `rank` widest directions. It is None
    if the Hessian is too large to take, or is not positive definite.
    """
    if len(location) > MAX_DENSE_SIZE:
        return None
    points = location + scale * noise
    with np.errstate(all="ignore"):
        steps = DIFFERENCE * np.diag(scale)
        changes = (potential(points + x)[1] - potential(points - x)[1] for x in steps)
        hessian = np.array([x.mean(axis=0) for x in changes]) * scale / (2 * DIFFERENCE)
    if not np.isfinite(hessian).all():
        return None
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    if values[0] <= 0:
        return None
    widest = vectors[:, :rank]
    return np.eye(len(values)) + widest * (values[:rank] ** -0.5 - 1) @ widest.T
