"""Activation functions."""

from __future__ import annotations

import math

from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import Axes
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.elementwise import exp, expm1, isfinite, log, sigmoid, tanh, where
from probgraph.core.primitives.identity import stop_gradient
from probgraph.core.primitives.special import ndtr


def relu(x: ArrayLike, alpha: ArrayLike = 0) -> Node:
    """x where it is positive, and otherwise alpha x."""
    (x,) = promote(x)
    return where(x <= 0, 0 if isinstance(alpha, int) and not alpha else alpha * x, x)


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Node:
    """x where it is positive, and otherwise alpha (exp(x) - 1)."""
    (x,) = promote(x)
    return where(x > 0, x, alpha * expm1(x))


def silu(x: ArrayLike) -> Node:
    """x sigmoid(x)."""
    return x * sigmoid(x)


def gelu(x: ArrayLike, approximate: bool = True) -> Node:
    """x Φ(x), by default in the tanh form of Hendrycks and Gimpel (2016), as in JAX."""
    (x,) = promote(x, inexact=True)
    if not approximate:
        return x * ndtr(x)
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _below_top(x: ArrayLike, axis: Axes) -> Node:
    (x,) = promote(x, inexact=True)
    top = stop_gradient(reductions.max(x, axis, keepdims=True))
    return x - where(isfinite(top), top, 0)


def log_softmax(x: ArrayLike, axis: Axes = -1) -> Node:
    """x - logsumexp(x)."""
    shifted = _below_top(x, axis)
    return shifted - log(reductions.sum(exp(shifted), axis, keepdims=True))


def softmax(x: ArrayLike, axis: Axes = -1) -> Node:
    """exp(x) / sum(exp(x)). Its logarithm is rewritten to `log_softmax`."""
    return exp(log_softmax(x, axis))
