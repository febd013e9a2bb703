"""Modified Bessel functions of the first kind."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.elementwise import abs, exp, floor, sign, where
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.special import from_scipy
from probgraph.core.special.expansions import series
from probgraph.core.special.stirling import log_poisson


def _ive(v: Any, x: Any) -> Any:
    """Sum the power series outwards from its largest term, which takes about sqrt(x) terms.

    With h = |x| / 2, exp(-|x|) times term k is a product of Poisson masses, at k and at k + v.
    Below the order -1 its first terms differ in sign, and only whole orders are given.
    """
    is_whole = v == jnp.floor(v)
    v, h = jnp.where(is_whole, jnp.abs(v), v), jnp.abs(x) / 2
    peak = jnp.floor(jnp.maximum(jnp.hypot(v / 2, h) - v / 2, 0))
    later = series(lambda n: h / (peak + n) * h / (peak + n + v), h)
    earlier = series(
        lambda n: jnp.where(n > peak, 0, (peak + 1 - n) / h * (peak + 1 - n + v) / h), h
    )
    size = jnp.exp(log_poisson(jnp, peak, h) + log_poisson(jnp, peak + v, h)) * (
        later + earlier - 1
    )
    size = jnp.where(x == 0, jnp.where(v < 0, np.inf, v == 0), jnp.where(jnp.isinf(x), 0, size))
    signed = jnp.where((x < 0) & (v % 2 == 1), -size, size)
    return jnp.where(is_whole | ((v > -1) & (x >= 0)), signed, np.nan)


def _ive_vjp(g: Node, y: Node, v: Node, x: Node) -> Node:
    below = where((v > 0) | (v == floor(v)), ive(v - 1, x), ive(v + 1, x) + 2 * v / x * y)
    return g * ((below + ive(v + 1, x)) / 2 - sign(x) * y)


def _refuse_order_derivative(*_: Node) -> Node:
    raise NotImplementedError("A Bessel function has no derivative in its order.")


ive: Elementwise = from_scipy(
    "ive",
    _ive,
    _refuse_order_derivative,
    _ive_vjp,
    doc="exp(-|z|) I_v(z). It has no derivative in the order v.",
    names=("v", "z"),
)
i0e: Elementwise = from_scipy(
    "i0e", lax.bessel_i0e, lambda g, y, x: g * (i1e(x) - sign(x) * y), doc="exp(-|x|) I_0(x)."
)
i1e: Elementwise = from_scipy(
    "i1e",
    lax.bessel_i1e,
    lambda g, y, x: g * (i0e(x) - where(x == 0, 0.5, y / x) - sign(x) * y),
    doc="exp(-|x|) I_1(x).",
)


def iv(v: ArrayLike, z: ArrayLike, /) -> Node:
    """I_v(z), for a whole order, or for any order above -1 with z >= 0."""
    v, z = promote(v, z, inexact=True)
    return ive(v, z) * exp(abs(z))


def i0(x: ArrayLike, /) -> Node:
    """I_0(x)."""
    return i0e(x) * exp(abs(x))


def i1(x: ArrayLike, /) -> Node:
    """I_1(x)."""
    return i1e(x) * exp(abs(x))
