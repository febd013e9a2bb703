"""The table of special functions, under SciPy's names. Each stays one op, for accuracy."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jax.scipy.special as jsp
import numpy as np
from jax import lax

from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.elementwise import exp, expm1, log, log1p, negative, sigmoid, square, where
from probgraph.core.ops.pointwise import Elementwise, Partial, transcendental

_LOG_HALF = math.log(0.5)


def from_scipy(label: str, jax: Callable[..., Any], *partials: Partial) -> Elementwise:
    """A function that SciPy computes on the host. SciPy is slow to import, so that waits."""

    def on_host(*args: np.ndarray) -> Any:
        return getattr(importlib.import_module("scipy.special"), label)(*args)

    return transcendental(label, on_host, jax, *partials)


def _log1mexp(xp: Any) -> Callable[[Any], Any]:
    return lambda x: xp.where(x > _LOG_HALF, xp.log(-xp.expm1(x)), xp.log1p(-xp.exp(x)))


def _times(function: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """a * function(b), but zero where a is zero and b is a number."""
    return lambda a, b: lax.select((a == 0) & (b == b), lax.full_like(a, 0), a * function(b))


def _ratio(a: Node, b: Node) -> Node:
    """a / b, with 0 / 0 = 0."""
    return a / where((a == 0) & (b == 0), 1, b)


# log(1 + exp(x))
softplus = transcendental(
    "softplus",
    lambda x: np.logaddexp(x, 0),
    lambda x: jnp.maximum(x, 0) + lax.log1p(lax.exp(-lax.abs(x))),
    lambda g, y, x: g * sigmoid(x),
)
# log(1 - exp(x)), for x <= 0
log1mexp = transcendental("log1mexp", _log1mexp(np), _log1mexp(jnp), lambda g, y, x: -g / expm1(-x))
logit = from_scipy("logit", jsp.logit, lambda g, y, x: g / (x * (1 - x)))
xlogy = from_scipy(
    "xlogy", _times(lax.log), lambda g, y, a, b: g * log(b), lambda g, y, a, b: g * _ratio(a, b)
)
xlog1py = from_scipy(
    "xlog1py",
    _times(lax.log1p),
    lambda g, y, a, b: g * log1p(b),
    lambda g, y, a, b: g * _ratio(a, 1 + b),
)


def log_expit(x: ArrayLike) -> Node:
    """log(sigmoid(x))."""
    return -softplus(negative(x))


gammaln = from_scipy("gammaln", lax.lgamma, lambda g, y, x: g * digamma(x))
digamma = from_scipy("digamma", lax.digamma, lambda g, y, x: g * polygamma(1, x))
polygamma = from_scipy("polygamma", lax.polygamma, None, lambda g, y, n, x: g * polygamma(n + 1, x))

_ERF_SLOPE = 2 / math.sqrt(math.pi)
erf = from_scipy("erf", lax.erf, lambda g, y, x: g * _ERF_SLOPE * exp(-square(x)))
erfc = from_scipy("erfc", lax.erfc, lambda g, y, x: -g * _ERF_SLOPE * exp(-square(x)))
