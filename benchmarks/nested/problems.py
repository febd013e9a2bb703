"""Likelihoods with known evidence, under uniform priors on boxes.

Each takes the array module, NumPy or `jax.numpy`, and works along the last axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Case(NamedTuple):
    log_likelihood: Callable[[Any, Any], Any]
    size: int
    low: float
    high: float
    log_evidence: float

    def from_cube(self, position: Any) -> Any:
        return self.low + (self.high - self.low) * position


def _normal(x: Any, mean: float, scale: float) -> Any:
    return -0.5 * ((x - mean) / scale) ** 2 - math.log(scale) - LOG_ROOT_TWO_PI


def shells(xp: Any, x: Any) -> Any:
    rest = xp.sum(x[..., 1:] ** 2, axis=-1)
    radii = [xp.sqrt((x[..., 0] - centre) ** 2 + rest) for centre in (-3.5, 3.5)]
    return xp.logaddexp(*(_normal(radius, 2.0, 0.1) for radius in radii))


def eggbox(xp: Any, x: Any) -> Any:
    return (2 + xp.cos(x[..., 0] / 2) * xp.cos(x[..., 1] / 2)) ** 5


def loggamma(xp: Any, x: Any) -> Any:
    def skewed(x: Any, mean: float) -> Any:
        y = 30 * (x - mean)
        return y - xp.exp(y) + math.log(30)

    def normal(x: Any, mean: float) -> Any:
        return _normal(x, mean, 1 / 30)

    middle = x.shape[-1] // 2 + 1
    first = xp.logaddexp(skewed(x[..., 0], 1 / 3), skewed(x[..., 0], 2 / 3))
    second = xp.logaddexp(normal(x[..., 1], 1 / 3), normal(x[..., 1], 2 / 3))
    rest = skewed(x[..., 2:middle], 2 / 3) + normal(x[..., middle:], 2 / 3)
    return first + second - math.log(4) + xp.sum(rest, axis=-1)


def rosenbrock(xp: Any, x: Any) -> Any:
    head, tail = x[..., :-1], x[..., 1:]
    return -xp.sum(100 * (tail - head**2) ** 2 + (1 - head) ** 2, axis=-1)


def funnel(xp: Any, x: Any) -> Any:
    v, squares = x[..., 0], xp.sum(x[..., 1:] ** 2, axis=-1)
    rest = -0.5 * squares * xp.exp(-v) - (x.shape[-1] - 1) * (v / 2 + LOG_ROOT_TWO_PI)
    return _normal(v, 0.0, 3.0) + rest


def spike_and_slab(xp: Any, x: Any) -> Any:
    spike, slab = (xp.sum(_normal(x, 0.0, scale), axis=-1) for scale in (0.01, 0.1))
    return xp.logaddexp(math.log(100) + spike, slab)


CASES = {
    "shells-2": Case(shells, 2, -6, 6, -1.745642),
    "shells-10": Case(shells, 10, -6, 6, -14.590491),
    "shells-30": Case(shells, 30, -6, 6, -60.127767),
    "eggbox": Case(eggbox, 2, 0, 10 * math.pi, 235.855940),
    "loggamma-2": Case(loggamma, 2, 0, 1, -0.000023),
    "loggamma-10": Case(loggamma, 10, 0, 1, -0.000023),
    "loggamma-30": Case(loggamma, 30, 0, 1, -0.000023),
    "rosenbrock-2": Case(rosenbrock, 2, -5, 5, -5.804132),
    "rosenbrock-10": Case(rosenbrock, 10, -5, 5, -43.108355),
    "funnel-10": Case(funnel, 10, -10, 10, -30.094608),
    "spike-and-slab-20": Case(spike_and_slab, 20, -0.5, 0.5, 4.615120),
}
TIMED = ["shells-10", "eggbox", "rosenbrock-10", "loggamma-10"]
