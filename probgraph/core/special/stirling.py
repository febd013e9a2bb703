"""Ratios of gamma functions, with their large terms cancelled analytically.

With S the error of Stirling's formula, log Γ(x) = (x - 1/2) log x - x + log √(2π) + S(x). The
densities here are the saddle-point form of Loader (2000), "Fast and accurate computation of
binomial probabilities".
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from probgraph.core.graph.node import Node
from probgraph.core.primitives.elementwise import abs, log, log1p, square, where
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.special import horner, polygamma, portable, times_log

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

# S(x) = sum of c[n] / x^(2n + 1), to double precision from x = 8. Smaller x are shifted by 8.
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_SLOPE_SERIES = [-(2 * n + 1) * c for n, c in enumerate(_SERIES)]
_CURVATURE_SERIES = [-(2 * n + 2) * c for n, c in enumerate(_SLOPE_SERIES)]


def _stirling_error(xp: ModuleType, x: Any) -> Any:
    small = x < 8
    z = xp.where(small, x + 8, x)
    w, u = 1 / z, x * z
    w2 = w * w
    rising = (u + 7) * (u + 12) * (u + 15) * (x + 4)  # (x + 1) (x + 2) ... (x + 7)
    shift = (x + 0.5) * xp.log(z / x) - xp.log(rising * (w2 * w2 * w2 * w)) - 8
    return w * horner(w2, _SERIES) + xp.where(small, shift, 0)


def _stirling_slope(xp: ModuleType, x: Any) -> Any:
    small = x < 8
    z = xp.where(small, x + 8, x)
    w, u = 1 / z, x * z
    # 1 / (x + 1) + ... + 1 / (x + 7), taken in pairs from the outside in.
    harmonic = (x + z) * (1 / (u + 7) + 1 / (u + 12) + 1 / (u + 15)) + 1 / (x + 4)
    shift = xp.log(z / x) - (x + 4) / u - harmonic
    return w * w * horner(w * w, _SLOPE_SERIES) + xp.where(small, shift, 0)


def _stirling_curvature(g: Node, y: Node, x: Node) -> Node:
    w = 1 / x
    series = w**3 * horner(square(w), _CURVATURE_SERIES)
    return g * where(x < 8, polygamma(1, x) - w - square(w) / 2, series)


def _log1pmx(xp: ModuleType, r: Any) -> Any:
    v = r / (2 + r)  # log1p(r) = 2 arctanh(v)
    return v * (v * v * horner(v * v, [2 / n for n in range(3, 19, 2)]) - r)


def log_poisson(xp: ModuleType, k: Any, rate: Any) -> Any:
    """log(rate^k exp(-rate) / Γ(k + 1)) on arrays, for any k above -1."""
    a = k + 1
    r = rate / a - 1
    deviance = xp.where(xp.abs(r) < 0.25, _log1pmx(xp, (rate - a) / a), xp.log(rate / a) - r)
    return 0.5 * xp.log(a) - _stirling_error(xp, a) - LOG_SQRT_2PI + a * deviance - xp.log(rate)


stirling_error = portable("stirling_error", _stirling_error, lambda g, y, x: g * stirling_slope(x))
stirling_slope: Elementwise = portable("stirling_slope", _stirling_slope, _stirling_curvature)
# log(1 + r) - r, for |r| < 1/4
small_log1pmx = portable("small_log1pmx", _log1pmx, lambda g, y, r: -g * (r / (1 + r)))


def log_rising_ratio(a: Node, k: Node | float) -> Node:
    """log(Γ(a + k) / (Γ(a) a^k)), which tends to zero as `a` grows."""
    return stirling_error(a + k) - stirling_error(a) + ((a + k - 0.5) * log1p(k / a) - k)


def log_beta(a: Node, b: Node) -> Node:
    """log B(a, b), for positive a and b."""
    return log_peak(a + b) - log_peak(a) - log_peak(b) - a * log1p(b / a) - b * log1p(a / b)


def log_choose(n: Node, k: Node) -> Node:
    """The log of the binomial coefficient, for whole numbers 0 <= k <= n."""
    return where((k == 0) | (k == n), 0, -log1p(n) - log_beta(k + 1, n - k + 1))


def log_peak(a: Node) -> Node:
    """log(a^a exp(-a) / Γ(a))."""
    return 0.5 * log(a) - stirling_error(a) - LOG_SQRT_2PI


def log_gamma_density(a: Node, log_rate: Node | float, log_x: Node, excess: Node) -> Node:
    """The log density of Gamma(a, rate) at x, given excess = rate x - a."""
    r = excess / a
    near = a * small_log1pmx(r) - log_x
    far = times_log(a - 1, log_x) + a * (log_rate - log(a)) - excess
    return log_peak(a) + where(abs(r) < 0.25, near, far)


def log_beta_density(a: Node, b: Node, log_p: Node, log_q: Node, excess: Node) -> Node:
    """The log density of Beta(a, b) at p = 1 - q, given excess = b p - a q."""
    log_total = log(a + b)
    return (
        log_gamma_density(a, log_total, log_p, excess)
        + log_gamma_density(b, log_total, log_q, -excess)
        - log_peak(a + b)
    )


def digamma_excess(a: Node) -> Node:
    """ψ(a) - log a."""
    return stirling_slope(a) - 0.5 / a


def gamma_entropy(a: Node) -> Node:
    """The entropy of Gamma(a, 1): a + log Γ(a) + (1 - a) ψ(a)."""
    return log(a) - log_peak(a) + (1 - a) * digamma_excess(a)


def digamma_rise(a: Node, k: Node | float) -> Node:
    """ψ(a + k) - ψ(a)."""
    return log1p(k / a) + (digamma_excess(a + k) - digamma_excess(a))
