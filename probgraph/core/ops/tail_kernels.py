"""The expansions behind the incomplete gamma and beta functions, on JAX arrays.

Series and continued fractions take about sqrt(shape) terms near the middle of a distribution, so
large shapes, whose densities are close to Gaussian, are integrated by a fixed rule instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from probgraph.core.ops.expansions import continued_fraction, series
from probgraph.core.ops.quadrature import POINTS, WEIGHTS, reach
from probgraph.core.ops.special_functions import horner

_LARGE = 1000.0
TINY = 0.05  # below this shape, the lower tail is too close to 1 to give its complement


def gamma_expansion(a: Any, x: Any) -> Any:
    """P(a, x) below x = a + 1, and Q(a, x) above, over x^a exp(-x) / Γ(a) (DLMF 8.7.1, 8.9.2)."""
    below, large = x < a + 1, a > _LARGE
    side = jnp.where(below, -1, 1)[..., None]
    slope = jnp.where(below, a - x, x - a)
    integral = _integral(large, slope, x, lambda t: x[..., None] * _exp_remainder(side * t))

    a = jnp.where(large, 1, a)
    near = jnp.where(below & ~large, x, 0)
    far = jnp.where(below | large, 2 * a + 100, x) - a

    def terms(n: Any, shift: float) -> tuple[Any, Any]:
        return n * (a + shift - n), far + 2 * n + 1

    lower = series(lambda n: near / (a + n), x) / a
    expansion = jnp.where(below, lower, 1 / continued_fraction(far + 1, terms))
    return jnp.where(large, integral, expansion)


def beta_expansion(a: Any, b: Any, x: Any, y: Any) -> Any:
    """I_x(a, b) over x^a y^b / B(a, b), with y = 1 - x (Didonato and Morris 1992)."""
    large = jnp.minimum(a, b) > _LARGE

    def bend(t: Any) -> Any:
        total, p, q = (a + b)[..., None], x[..., None], y[..., None]
        return total * jnp.log1p(q * _exp_remainder(p * t) + p * _exp_remainder(-q * t))

    integral = _integral(large, a * y - b * x, (a + b) * x * y, bend)
    easy = (jnp.where(large, other, z) for z, other in zip((a, b, x, y), (1, 1, 0, 1)))
    return jnp.where(large, integral, _beta_fraction(*easy))


def _beta_fraction(a: Any, b: Any, x: Any, y: Any) -> Any:
    gap = a * y - b * x + 1

    def terms(m: Any, shift: float) -> tuple[Any, Any]:
        step = m * (b + shift - m) * x / (a + (2 * m - 1))
        above = (a + (m - 1)) / (a + (2 * m - 1)) * (a + b + (m - 1)) * x * step
        return above, m + step + (a + m) / (a + 2 * m + 1) * (gap + m * (1 + y))

    return 1 / continued_fraction(a / (a + 1) * gap, terms)


def tiny_gamma(a: Any, x: Any) -> Any:
    """log(P(a, x) / x^a), with an error in proportion to a, for x up to about 1."""
    return _log_power_series(a, lambda n: -x / n, 20) - _log_gamma_step(jnp.ones_like(a), a)


def tiny_beta(a: Any, b: Any, x: Any) -> Any:
    """log(I_x(a, b) / x^a), with an error in proportion to a, for x up to about 1 / (b + 2)."""
    normaliser = _log_gamma_step(b + 1, a) - jnp.log1p(a / b) - _log_gamma_step(jnp.ones_like(a), a)
    return _log_power_series(a, lambda n: (n - b) * x / n, 56) + normaliser


def _log_power_series(a: Any, ratio: Callable[[Any], Any], count: int) -> Any:
    """log(1 + a Σ r(1) ... r(n) / (a + n))."""

    def step(i: Any, state: Any) -> Any:
        n = (i + 1).astype(a.dtype)
        term = state[0] * ratio(n)
        return term, state[1] + term / (a + n)

    return jnp.log1p(a * lax.fori_loop(0, count, step, (jnp.ones_like(a), jnp.zeros_like(a)))[1])


def _log_gamma_step(x: Any, step: Any) -> Any:
    """log Γ(x + step) - log Γ(x) for a tiny step and x >= 1, by Gauss's rule of three points."""
    points = jnp.asarray([0.5 - math.sqrt(0.15), 0.5, 0.5 + math.sqrt(0.15)], x.dtype)
    slopes = lax.digamma(x[..., None] + step[..., None] * points)
    return step * (slopes * jnp.asarray([5, 8, 5], x.dtype)).sum(-1) / 18


def _exp_remainder(t: Any) -> Any:
    """exp(t) - 1 - t, for |t| < 1/2."""
    return t * t * horner(t, [1 / math.factorial(n) for n in range(2, 15)])


def _integral(wanted: Any, slope: Any, curvature: Any, bend: Callable[[Any], Any]) -> Any:
    """∫ exp(-slope t - bend(t)) dt over t > 0, where bend(t) starts as curvature t² / 2."""

    def compute() -> Any:
        width = lax.stop_gradient(reach(slope, curvature))
        t = width[..., None] * POINTS.astype(slope.dtype)
        heights = jnp.exp(-slope[..., None] * t - bend(t))
        return width * (heights * WEIGHTS.astype(slope.dtype)).sum(-1)

    return lax.cond(wanted.any(), compute, lambda: jnp.zeros_like(slope))
