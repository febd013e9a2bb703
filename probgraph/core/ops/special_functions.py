"""The table of special functions, under SciPy's names. Each stays one op, for accuracy."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.elementwise import (
    abs,
    exp,
    expm1,
    log,
    log1p,
    masked,
    minimum,
    negative,
    sigmoid,
    square,
    where,
)
from probgraph.core.ops.pointwise import Elementwise, Partial, transcendental
from probgraph.imports import importing

_LOG_HALF = math.log(0.5)
_NEGLIGIBLE = -40.0  # the log of a number that rounding loses beside 1
_HUGE = 1e18  # adding 1 to it changes nothing, and its square still fits in float32


def from_scipy(label: str, jax: Callable[..., Any], *partials: Partial, **text: Any) -> Elementwise:
    """A function that SciPy computes on the host. SciPy is slow to import, so that waits."""

    def on_host(*args: np.ndarray) -> Any:
        with importing:
            special = importlib.import_module("scipy.special")
        return getattr(special, label)(*args)

    return transcendental(label, on_host, jax, *partials, **text)


def from_math(
    label: str, function: Callable[[float], float], *rest: Any, **text: Any
) -> Elementwise:
    """A function that `math` has, which spares ordinary models the import of SciPy."""

    def entry(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):  # at a pole of lgamma, or past its range
            return math.inf

    return transcendental(label, np.vectorize(entry, otypes=[float]), *rest, **text)


def portable(
    label: str, kernel: Callable[..., Any], *partials: Partial, **text: Any
) -> Elementwise:
    """A function `kernel(xp, *operands)` that is written the same way in NumPy and JAX."""
    return transcendental(label, partial(kernel, np), partial(kernel, jnp), *partials, **text)


def horner(x: Any, coefficients: Sequence[float]) -> Any:
    """c[0] + c[1] x + c[2] x^2 + ..., for an array or a node."""
    return reduce(lambda total, c: total * x + c, reversed(coefficients))


def _log1mexp(xp: ModuleType, x: Any) -> Any:
    return xp.where(x > _LOG_HALF, xp.log(-xp.expm1(x)), xp.log1p(-xp.exp(x)))


def _log_cloglog(xp: ModuleType, x: Any) -> Any:
    return xp.where(x < _NEGLIGIBLE, x, _log1mexp(xp, -xp.exp(x)))


def _log_cloglog_slope(g: Node, y: Node, x: Node) -> Node:
    capped = minimum(x, 10)  # the slope has underflowed by there, and exp(x) could overflow
    return g * where(x < _NEGLIGIBLE, 1, exp(capped - exp(capped) - y))


def _log_both(xp: ModuleType, a: Any, b: Any) -> Any:
    return xp.where((a == -np.inf) | (b == -np.inf), -np.inf, a + b)


def _logit(xp: ModuleType, x: Any) -> Any:
    central = xp.abs(x - 0.5) < 0.25
    return xp.where(central, xp.log1p((2 * x - 1) / (1 - x)), xp.log(x / (1 - x)))


def _times(function: str) -> Callable[..., Any]:
    """a * function(b), but zero where a is zero and b is a number."""
    return lambda xp, a, b: xp.where((a == 0) & (b == b), 0, a * getattr(xp, function)(b))


def _log1p_square(xp: ModuleType, x: Any) -> Any:
    size = xp.abs(x)
    huge = size > _HUGE
    result = xp.log1p(xp.where(huge, size, x * x))
    return xp.where(huge, 2 * result, result)


def _log1p_square_slope(g: Node, y: Node, x: Node) -> Node:
    huge = abs(x) > _HUGE
    return g * (where(huge, 2, 2 * x) / where(huge, x, 1 + square(x)))


def _ratio(a: Node, b: Node) -> Node:
    """a / b, with 0 / 0 = 0."""
    return a / where((a == 0) & (b == 0), 1, b)


softplus = transcendental(
    "softplus",
    lambda x: np.logaddexp(x, 0),
    lambda x: jnp.maximum(x, 0) + lax.log1p(lax.exp(-lax.abs(x))),
    lambda g, y, x: g * sigmoid(x),
    doc="log(1 + exp(x)), without overflow.",
)
log1mexp = portable(
    "log1mexp", _log1mexp, lambda g, y, x: -g / expm1(-x), doc="log(1 - exp(x)), for x <= 0."
)
# log(1 - exp(-exp(x))): the log of the inverse of the complementary log-log link
log_cloglog = portable("log_cloglog", _log_cloglog, _log_cloglog_slope)
# A log probability as it is. Where it is -inf its slope, which may be infinite, is cut off.
if_possible = Elementwise(
    "if_possible", lambda x: x, lambda x: x, lambda g, y, x: masked(x > -np.inf, g)
)
# The sum of two log probabilities. Where one is -inf, the other need not be a number.
log_both = Elementwise(
    "log_both",
    partial(_log_both, np),
    partial(_log_both, jnp),
    *[lambda g, y, *_: masked(y != -np.inf, g)] * 2,
)
# log(1 + x^2), without overflow
log1p_square = portable("log1p_square", _log1p_square, _log1p_square_slope)
logit = portable("logit", _logit, lambda g, y, x: g / (x * (1 - x)), doc="log(x / (1 - x)).")
xlogy = portable(
    "xlogy",
    _times("log"),
    lambda g, y, a, b: g * log(b),
    lambda g, y, a, b: g * _ratio(a, b),
    doc="x log(y), and 0 where x is 0.",
    names=("x", "y"),
)
xlog1py = portable(
    "xlog1py",
    _times("log1p"),
    lambda g, y, a, b: g * log1p(b),
    lambda g, y, a, b: g * _ratio(a, 1 + b),
    doc="x log(1 + y), and 0 where x is 0.",
    names=("x", "y"),
)


def log_expit(x: ArrayLike, /) -> Node:
    """log(sigmoid(x))."""
    return -softplus(negative(x))


gammaln = from_math(
    "gammaln", math.lgamma, lax.lgamma, lambda g, y, x: g * digamma(x), doc="log |Γ(x)|."
)
digamma: Elementwise = from_scipy(
    "digamma",
    lax.digamma,
    lambda g, y, x: g * polygamma(1, x),
    doc="ψ(x), the derivative of `gammaln`.",
)
polygamma: Elementwise = from_scipy(
    "polygamma",
    lax.polygamma,
    None,
    lambda g, y, n, x: g * polygamma(n + 1, x),
    doc="The n-th derivative of `digamma`.",
    names=("n", "x"),
)

_ERF_SLOPE = 2 / math.sqrt(math.pi)
erf = from_math(
    "erf",
    math.erf,
    lax.erf,
    lambda g, y, x: g * _ERF_SLOPE * exp(-square(x)),
    doc="The error function.",
)
erfc = from_math(
    "erfc",
    math.erfc,
    lax.erfc,
    lambda g, y, x: -g * _ERF_SLOPE * exp(-square(x)),
    doc="1 - erf(x), exact in the tail.",
)
