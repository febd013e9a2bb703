"""The normal distribution function and its relatives, right far into the tails."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.leaves import as_node
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.elementwise import exp, square, where
from probgraph.core.ops.pointwise import Elementwise
from probgraph.core.ops.special_functions import erfc, from_scipy, horner, portable

_SQRT_HALF, _SQRT_PI = math.sqrt(0.5), math.sqrt(math.pi)

# erfcx(x) x √π = sum of c[n] / x^(2n), to double precision from x = 8.
_SERIES = [math.prod(0.5 - k for k in range(1, n + 1)) for n in range(15)]


def _erfcx(xp: ModuleType, x: Any) -> Any:
    direct = xp.exp(x * x) * (erfc.numpy(x) if xp is np else lax.erfc(x))
    return xp.where(x < 8, direct, horner(1 / (x * x), _SERIES) / x / _SQRT_PI)


def _erfcx_slope(xp: ModuleType, x: Any) -> Any:
    w = 1 / (x * x)
    return (
        2 / _SQRT_PI * xp.where(x < 8, _SQRT_PI * x * _erfcx(xp, x) - 1, w * horner(w, _SERIES[1:]))
    )


def _log_ndtr(xp: ModuleType, x: Any) -> Any:
    scaled, exponent = 0.5 * _erfcx(xp, xp.abs(x) * _SQRT_HALF), -0.5 * x * x
    return xp.where(x < 0, xp.log(scaled) + exponent, xp.log1p(-scaled * xp.exp(exponent)))


def _log_ndtr_slope(x: Node) -> Node:
    return math.sqrt(2 / math.pi) / erfcx(-_SQRT_HALF * x)


erfcx = portable("erfcx", _erfcx, lambda g, y, x: g * erfcx_slope(x), doc="exp(x ** 2) erfc(x).")
erfcx_slope: Elementwise = portable(
    "erfcx_slope", _erfcx_slope, lambda g, y, x: g * 2 * (erfcx(x) + x * y)
)


def _log_ndtr_partial(g: Node, y: Node, x: Node) -> Node:
    # On the right erfcx overflows, which would leave the second derivative NaN.
    return g * where(x < 5, _log_ndtr_slope(x), exp(-0.5 * square(x) - y) / math.sqrt(2 * math.pi))


log_ndtr = portable(
    "log_ndtr", _log_ndtr, _log_ndtr_partial, doc="log(ndtr(x)), exact in both tails."
)


def _ndtri_exp(log_p: Any) -> Any:
    """JAX's quantile or, where p underflows, the leading asymptote; then Newton's method."""
    is_upper = log_p > math.log(0.5)
    log_tail = jnp.where(is_upper, jnp.log(-jnp.expm1(log_p)), log_p)
    asymptote = -jnp.sqrt(-2 * log_tail - jnp.log(-4 * math.pi * log_tail))
    x = jnp.where(log_tail < -60, asymptote, jax.scipy.special.ndtri(jnp.exp(log_tail)))
    for _ in range(2):
        ratio = _erfcx(jnp, -_SQRT_HALF * x) * math.sqrt(math.pi / 2)  # Φ(x) / φ(x)
        miss = jnp.log(ratio) - 0.5 * x * x - math.log(2 * math.pi) / 2 - log_tail
        x = jnp.where(log_tail < -60, x - miss * ratio, x)
    return jnp.where(is_upper, -1, 1) * jnp.where(log_tail == -np.inf, -np.inf, x)


ndtri = from_scipy(
    "ndtri",
    jax.scipy.special.ndtri,
    lambda g, y, p: g * math.sqrt(2 * math.pi) * exp(0.5 * square(y)),
    doc="The inverse of `ndtr`.",
)
ndtri_exp = from_scipy(
    "ndtri_exp",
    _ndtri_exp,
    lambda g, y, x: g / _log_ndtr_slope(y),
    doc="ndtri(exp(x)), even where exp(x) underflows.",
)
erfinv = from_scipy(
    "erfinv",
    lax.erf_inv,
    lambda g, y, x: g * (_SQRT_PI / 2) * exp(square(y)),
    doc="The inverse of `erf`.",
)


def erfcinv(y: ArrayLike, /) -> Node:
    """The inverse of `erfc`."""
    return -_SQRT_HALF * ndtri(0.5 * as_node(y))


def ndtr(x: ArrayLike, /) -> Node:
    """The standard normal distribution function."""
    return 0.5 * erfc(-_SQRT_HALF * as_node(x))
