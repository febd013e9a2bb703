"""The normal distribution function and its relatives, right far into the tails."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np
from jax import lax

from probgraph.core.leaves import as_node
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.elementwise import exp, square, where
from probgraph.core.ops.pointwise import Elementwise
from probgraph.core.ops.special_functions import erfc, horner, portable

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


# exp(x^2) erfc(x)
erfcx = portable("erfcx", _erfcx, lambda g, y, x: g * erfcx_slope(x))
erfcx_slope: Elementwise = portable(
    "erfcx_slope", _erfcx_slope, lambda g, y, x: g * 2 * (erfcx(x) + x * y)
)


def _log_ndtr_partial(g: Node, y: Node, x: Node) -> Node:
    # On the right erfcx overflows, which would leave the second derivative NaN.
    return g * where(x < 5, _log_ndtr_slope(x), exp(-0.5 * square(x) - y) / math.sqrt(2 * math.pi))


log_ndtr = portable("log_ndtr", _log_ndtr, _log_ndtr_partial)


def ndtr(x: ArrayLike) -> Node:
    """The standard normal distribution function."""
    return 0.5 * erfc(-_SQRT_HALF * as_node(x))
