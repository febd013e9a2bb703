"""Series, continued fractions and quadrature on JAX arrays, for incomplete gamma and beta tails.

An expansion runs until it converges. Its derivatives in every argument, of any order, come from
differentiating the iteration. Near the middle of a distribution it takes about sqrt(shape) terms,
so large shapes, whose densities are close to Gaussian, are integrated by a fixed rule instead.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.node import Node
from probgraph.core.primitives.pointwise import Elementwise, transcendental
from probgraph.core.primitives.special import horner
from probgraph.core.runtime.xla import double_precision

MAX_TERMS = 2_000_000  # near the middle of a distribution they take about sqrt(shape) terms

_creation_lock = threading.Lock()  # an op's name can be taken only once


def iterative_op(kernel: Callable[..., Any], arity: int, *taken: int) -> Elementwise:
    """The op for a JAX function, differentiated in the arguments at the positions `taken`."""
    with _creation_lock:
        return _iterative(kernel, arity, *taken)


@functools.cache
def _iterative(kernel: Callable[..., Any], arity: int, *taken: int) -> Elementwise:
    function = kernel
    for position in taken:
        function = functools.partial(_partial_derivative, function, position)
    compiled = jax.jit(function)

    def on_host(*args: np.ndarray) -> Any:
        with double_precision():
            return np.asarray(compiled(*np.broadcast_arrays(*args)))

    def partial(position: int, g: Node, y: Node, *operands: Node) -> Node:
        return g * iterative_op(kernel, arity, *sorted((*taken, position)))(*operands)

    label = kernel.__name__.strip("_") + "".join(f"_d{position}" for position in taken)
    op = transcendental(
        label, on_host, compiled, *(functools.partial(partial, i) for i in range(arity))
    )
    op.recipe = iterative_op, (kernel, arity, *taken)
    return op


def _partial_derivative(function: Callable[..., Any], position: int, *args: Any) -> Any:
    def varied(x: Any) -> Any:
        return function(*args[:position], x, *args[position + 1 :])

    return jax.jvp(varied, (args[position],), (jnp.ones_like(args[position]),))[1]


def series(ratio: Callable[[Any], Any], like: Any) -> Any:
    """1 + r(1) + r(1) r(2) + ..., where the ratios r are positive and end up shrinking."""
    small = jnp.finfo(like.dtype).eps / 64

    def step(state: Any) -> Any:
        n, term, total, _ = state
        term = term * ratio(n)
        return n + 1, term, total + term, term > small * total

    one = jnp.ones_like(like)
    _, _, total, running = _iterate(step, (jnp.ones((), like.dtype), one, one, one > 0))
    return jnp.where(running, jnp.nan, total)


def continued_fraction(first: Any, terms: Callable[[Any, float], tuple[Any, Any]]) -> Any:
    """first + a(1) / (b(1) + a(2) / (b(2) + ...)), by Lentz's method.

    At a whole-number parameter some a(n) is zero, and the value is exact long before its
    derivative is. So `terms(n, shift)` also gives the fraction with that parameter shifted, and
    both must converge.
    """
    small = 2 * jnp.finfo(first.dtype).eps

    def step(state: Any) -> Any:
        n, c, d, value, running = state
        a, b = map(jnp.stack, zip(terms(n, 0.0), terms(n, 0.4)))
        c, d = b + a / c, 1 / (b + a * d)
        value = jnp.where(running, value * (c * d)[0], value)
        return n + 1, c, d, value, running & (jnp.abs(c * d - 1) > small).any(0)

    c = jnp.stack([first, first])
    start = jnp.ones((), first.dtype), c, jnp.zeros_like(c), first, jnp.isfinite(first)
    *_, value, running = _iterate(step, start)
    return jnp.where(running, jnp.nan, value)


def _iterate(step: Callable[[Any], Any], state: Any) -> Any:
    return lax.while_loop(lambda state: state[-1].any() & (state[0] < MAX_TERMS), step, state)


# A fixed Gauss-Legendre rule, for the tails of densities that fall off like a Gaussian or faster.
# Over the range in which its log falls by `LOG_DROP`, such a density is smooth enough for the rule
# to reach double precision, and what lies beyond is lost in rounding.
LOG_DROP = 45.0

_points, _weights = np.polynomial.legendre.leggauss(36)
POINTS, WEIGHTS = (_points + 1) / 2, _weights / 2  # on the unit interval


def integration_width(slope: Any, curvature: Any = 1.0) -> Any:
    """The t > 0 at which slope t + curvature t² / 2 is `LOG_DROP`, for arrays or nodes."""
    size = abs(slope) + curvature**0.5  # scaled, so that no square overflows
    root = ((slope / size) ** 2 + 2 * LOG_DROP * (curvature / size / size)) ** 0.5
    return 2 * LOG_DROP / (slope + size * root)


_LARGE_SHAPE = 1000.0
TINY_SHAPE = 0.05  # below this shape, the lower tail is too close to 1 to give its complement


def gamma_expansion(a: Any, x: Any) -> Any:
    """P(a, x) below x = a + 1, and Q(a, x) above, over x^a exp(-x) / Γ(a) (DLMF 8.7.1, 8.9.2)."""
    below, large = x < a + 1, a > _LARGE_SHAPE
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
    large = jnp.minimum(a, b) > _LARGE_SHAPE

    def excess(t: Any) -> Any:
        total, p, q = (a + b)[..., None], x[..., None], y[..., None]
        return total * jnp.log1p(q * _exp_remainder(p * t) + p * _exp_remainder(-q * t))

    integral = _integral(large, a * y - b * x, (a + b) * x * y, excess)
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


def _integral(wanted: Any, slope: Any, curvature: Any, excess: Callable[[Any], Any]) -> Any:
    """∫ exp(-slope t - excess(t)) dt over t > 0, where excess(t) starts as curvature t² / 2."""

    def compute() -> Any:
        width = lax.stop_gradient(integration_width(slope, curvature))
        t = width[..., None] * POINTS.astype(slope.dtype)
        integrand = jnp.exp(-slope[..., None] * t - excess(t))
        return width * (integrand * WEIGHTS.astype(slope.dtype)).sum(-1)

    return lax.cond(wanted.any(), compute, lambda: jnp.zeros_like(slope))
