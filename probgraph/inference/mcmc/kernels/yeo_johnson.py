"""The Yeo-Johnson transform, which removes skew from coordinates, as no linear metric can.

The log of a scale that may be near zero has one long tail and one steep side. The side limits the
step, and the tail then takes many of them. So a small model is sampled in y, where x = centre +
width g((y - centre) / width), and g is the inverse of Yeo and Johnson's (2000) power transform:

    g(t) = sign(t) ((1 + p |t|)^(1/p) - 1),   p = 1 + sign(t) skew.

A skew of zero is the identity, and one of 1/2 turns a Gaussian left tail into an exponential one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients

MAX_SIZE = 32  # beyond it, warm-up has too few draws to tell skew from correlation
SKEWS = np.linspace(-0.5, 0.5, 9)
MIN_GAIN = 0.05  # in the log of the product of variances, which is 0 for a Gaussian


class YeoJohnson(NamedTuple):
    """The map from y to x. Each array has an entry for each coordinate."""

    centre: Any
    width: Any
    skew: Any

    @classmethod
    def identity(cls, size: int) -> YeoJohnson:
        return cls(np.zeros(size), np.ones(size), np.zeros(size))

    def forward(self, y: Any, xp: ModuleType = np) -> tuple[Any, Any, Any, Any]:
        """x, dx/dy, its logarithm, and the derivative of that in y."""
        t = (y - self.centre) / self.width
        sign = xp.where(t < 0, -1.0, 1.0)
        power = 1 + sign * self.skew
        base = 1 + power * xp.abs(t)
        log_jacobian = (1 / power - 1) * xp.log(base)
        derivative = xp.exp(log_jacobian)
        x = xp.where(self.skew == 0, y, self.centre + self.width * sign * (base * derivative - 1))
        return x, derivative, log_jacobian, -self.skew / (base * self.width)

    def inverse(self, x: np.ndarray) -> np.ndarray:
        u = (x - self.centre) / self.width
        power = 1 + np.sign(u) * self.skew
        t = np.sign(u) * ((1 + np.abs(u)) ** power - 1) / power
        return np.where(self.skew == 0, x, self.centre + self.width * t)

    def pull_back(self, draws: DrawsAndGradients) -> tuple[DrawsAndGradients, np.ndarray]:
        """Points x and gradients there as those in y, and what that adds to the log density."""
        y = self.inverse(draws.positions)
        _, derivative, log_jacobian, jacobian_gradient = self.forward(y)
        return DrawsAndGradients(
            y, draws.gradients * derivative + jacobian_gradient
        ), log_jacobian.sum(axis=-1)


class TransformedData(NamedTuple):
    """The data of a `Transformed` density."""

    model: Any
    transform: Any  # (3, size): the fields of a `YeoJohnson`


@dataclass(frozen=True)
class Transformed:
    """A log density and its gradient as functions of y, given them as functions of x."""

    value_and_grad: Callable[..., tuple[Any, ...]]

    def __call__(self, y: Any, data: TransformedData) -> tuple[Any, Any]:
        x, derivative, log_jacobian, jacobian_gradient = YeoJohnson(*data.transform).forward(y, jnp)
        value, gradient = self.value_and_grad(x, data.model)
        return value + log_jacobian.sum(), gradient * derivative + jacobian_gradient


def may_transform(size: int, metric_form: str) -> bool:
    """Whether the kernel of such a run is compiled with the transform."""
    return metric_form == "auto" and size <= MAX_SIZE


def untransform(
    transform: YeoJohnson | None, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray | float]:
    """Draws of y as draws of x, and the log Jacobian to subtract from their log densities."""
    if transform is None:
        return y, 0.0
    skewed, x = np.flatnonzero(transform.skew), y.copy()
    x[..., skewed], _, log_jacobian, _ = YeoJohnson(*np.array(transform)[:, skewed]).forward(
        y[..., skewed]
    )
    return x, log_jacobian.sum(axis=-1)


def fit_yeo_johnson(draws: DrawsAndGradients) -> YeoJohnson | None:
    """The skews that bring some draws, not centred, closest to a Gaussian; None if all are zero.

    The measure is log det Cov(y) + log det Cov(gradient), which ignores any linear map. A change
    in one coordinate changes it by the logs of that coordinate's variances given the others, so
    a transform that would bend a straight ridge is not chosen.
    """
    centre, width = np.median(draws.positions, axis=0), draws.positions.std(axis=0)
    if len(draws.positions) < 8 * len(centre) or not (width > 0).all():
        return None
    with np.errstate(all="ignore"):
        trials, _ = YeoJohnson(centre, width, SKEWS[:, None, None]).pull_back(draws)
        losses = np.add(*(np.log(_variance_given_others(*each)) for each in zip(trials, draws)))
    losses = np.nan_to_num(losses, nan=np.inf, neginf=np.inf)
    is_better = losses.min(axis=0) < losses[len(SKEWS) // 2] - MIN_GAIN
    return (
        YeoJohnson(centre, width, SKEWS[losses.argmin(axis=0)] * is_better)
        if is_better.any()
        else None
    )


def _variance_given_others(trials: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(trial, draw, size) -> (trial, size): each column's residual on the others of `rows`."""
    trials, rows = trials - trials.mean(axis=1, keepdims=True), rows - rows.mean(axis=0)
    scale = np.sqrt(np.einsum("ij,ij->j", rows, rows))
    unit = rows / scale
    precision = np.linalg.inv(unit.T @ unit + 1e-12 * np.eye(len(scale)))
    products = unit.T @ trials  # (trial, regressor, column)
    coefficients = precision @ products
    explained = np.einsum("tij,tij->tj", products, coefficients)
    by_itself = np.einsum("tjj->tj", coefficients) ** 2 / np.diag(precision)
    return np.einsum("tij,tij->tj", trials, trials) - explained + by_itself
