"""Special functions that are one elementwise op each, for accuracy, under SciPy's names."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.elementwise import (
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
from probgraph.core.primitives.pointwise import Elementwise, Partial, transcendental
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


def _log_cloglog_vjp(g: Node, y: Node, x: Node) -> Node:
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


def _log1p_square_vjp(g: Node, y: Node, x: Node) -> Node:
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
    "log1mexp",
    _log1mexp,
    lambda g, y, x: g * exp(x) / expm1(x),  # exp(-x) would overflow
    doc="log(1 - exp(x)), for x <= 0.",
)
# log(1 - exp(-exp(x))): the log of the inverse of the complementary log-log link
log_cloglog = portable("log_cloglog", _log_cloglog, _log_cloglog_vjp)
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
log1p_square = portable("log1p_square", _log1p_square, _log1p_square_vjp)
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


# The normal distribution function and its relatives, accurate far into the tails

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


def _log_ndtr_vjp(g: Node, y: Node, x: Node) -> Node:
    # On the right erfcx overflows, which would leave the second derivative NaN.
    return g * where(x < 5, _log_ndtr_slope(x), exp(-0.5 * square(x) - y) / math.sqrt(2 * math.pi))


log_ndtr = portable("log_ndtr", _log_ndtr, _log_ndtr_vjp, doc="log(ndtr(x)), exact in both tails.")


def _ndtri_exp(log_p: Any) -> Any:
    """JAX's quantile or, where p underflows, the leading asymptote; then Newton's method."""
    is_upper = log_p > math.log(0.5)
    log_tail = jnp.where(is_upper, jnp.log(-jnp.expm1(log_p)), log_p)
    asymptote = -jnp.sqrt(-2 * log_tail - jnp.log(-4 * math.pi * log_tail))
    x = jnp.where(log_tail < -60, asymptote, jax.scipy.special.ndtri(jnp.exp(log_tail)))
    for _ in range(2):
        ratio = _erfcx(jnp, -_SQRT_HALF * x) * math.sqrt(math.pi / 2)  # Φ(x) / φ(x)
        residual = jnp.log(ratio) - 0.5 * x * x - math.log(2 * math.pi) / 2 - log_tail
        x = jnp.where(log_tail < -60, x - residual * ratio, x)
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


def times_log(power: Node, log_x: Node) -> Node:
    """log(x ** power) from log x, with 0 ** 0 = 1."""
    known = known_value(power)
    if known is None:
        return where((power == 0) & (log_x == -math.inf), 0, power * log_x)
    return power * log_x if known.all() else where(power == 0, 0, power * log_x)
