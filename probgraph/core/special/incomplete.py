"""The incomplete gamma and beta functions and their inverses, in logs and with all derivatives.

Each tail is a density times an expansion. The density is in the saddle-point form of `stirling`,
so nothing is lost at large shapes, and the smaller tail is always the one that is computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from probgraph.core.autodiff.grad import pull_cotangents
from probgraph.core.control_flow.tracing import while_loop
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value, substitute
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import promote, threshold
from probgraph.core.primitives.custom_gradient import with_gradient
from probgraph.core.primitives.elementwise import (
    abs,
    exp,
    isnan,
    log,
    log1p,
    minimum,
    sigmoid,
    sqrt,
    where,
)
from probgraph.core.primitives.identity import stop_gradient
from probgraph.core.primitives.shapes import broadcast_arrays
from probgraph.core.primitives.special import log1mexp, log_expit
from probgraph.core.special.expansions import (
    TINY_SHAPE,
    beta_expansion,
    gamma_expansion,
    iterative_op,
    tiny_beta,
    tiny_gamma,
)
from probgraph.core.special.stirling import log_beta_density, log_gamma_density

Pair = tuple[Node, Node]


def _unless_tiny(a: Node, applies: Node, exact: Callable[[], Node], usual: Node) -> Node:
    """The lower tail in the form for tiny shapes, where that is needed."""
    known = known_value(a < TINY_SHAPE)
    if known is not None and not known.any():
        return usual
    return where((a < TINY_SHAPE) & applies, exact(), usual)


def _both_tails(log_tail: Node, is_lower: Node) -> Pair:
    other = log1mexp(where(log_tail > 0, 0, log_tail))
    return where(is_lower, log_tail, other), where(is_lower, other, log_tail)


def _gamma_log_slope(a: Node, x: Node, log_x: Node) -> Node:
    """The log of dP / d log x."""
    return log_gamma_density(a, 0.0, log_x, x - a) + log_x


def log_gamma_tails(a: Node, x: Node, log_x: Node | None = None) -> Pair:
    """log P(a, x) and log Q(a, x). Give `log_x` where x may have underflowed."""
    a, x = promote(a, x, inexact=True)
    log_x = log(x) if log_x is None else log_x
    tail = _gamma_log_slope(a, x, log_x) + log(iterative_op(gamma_expansion, 2)(a, x))
    tail = _unless_tiny(a, x < a + 1, lambda: a * log_x + iterative_op(tiny_gamma, 2)(a, x), tail)
    tail = where(abs(log_x) == math.inf, -math.inf, tail)
    return _both_tails(where(a > 0, tail, math.nan), x < a + 1)


def _beta_log_slope(a: Node, b: Node, p: Node, q: Node, log_p: Node, log_q: Node) -> Node:
    """The log of dI / d logit p."""
    return log_beta_density(a, b, log_p, log_q, b * p - a * q) + log_p + log_q


def log_beta_tails(a: Node, b: Node, p: Node, q: Node, logs: Pair | None = None) -> Pair:
    """log I_p(a, b) and its complement. q = 1 - p and their `logs` may be known more exactly."""
    a, b, p, q = promote(a, b, p, q, inexact=True)
    log_p, log_q = logs or (where(q < 0.5, log1p(-q), log(p)), where(p < 0.5, log1p(-p), log(q)))
    is_lower = p * (b + 1) < q * (a + 1)
    oriented = [where(is_lower, x, y) for x, y in ((a, b), (b, a), (p, q), (q, p))]
    tail = _beta_log_slope(a, b, p, q, log_p, log_q) + log(
        iterative_op(beta_expansion, 4)(*oriented)
    )
    own, log_x = oriented[0], where(is_lower, log_p, log_q)
    tail = _unless_tiny(
        minimum(a, b),
        own < TINY_SHAPE,
        lambda: own * log_x + iterative_op(tiny_beta, 3)(*oriented[:3]),
        tail,
    )
    tail = where((log_p == -math.inf) | (log_q == -math.inf), -math.inf, tail)
    return _both_tails(where((a > 0) & (b > 0), tail, math.nan), is_lower)


def gammainc(a: ArrayLike, x: ArrayLike, /) -> Node:
    """P(a, x), the regularised lower incomplete gamma function."""
    return exp(log_gamma_tails(a, x)[0])


def gammaincc(a: ArrayLike, x: ArrayLike, /) -> Node:
    """Q(a, x) = 1 - P(a, x)."""
    return exp(log_gamma_tails(a, x)[1])


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Node:
    """I_x(a, b), the regularised incomplete beta function."""
    a, b, x = promote(a, b, x, inexact=True)
    return exp(log_beta_tails(a, b, x, 1 - x)[0])


def betaincc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Node:
    """1 - I_x(a, b)."""
    a, b, x = promote(a, b, x, inexact=True)
    return exp(log_beta_tails(a, b, x, 1 - x)[1])


# (u, *shapes) -> the log of the lower tail, of the upper tail, and of their slope in u
Tails = Callable[..., tuple[Node, Node, Node]]


def _gamma_in_logs(u: Node, a: Node) -> tuple[Node, Node, Node]:
    return *log_gamma_tails(a, exp(u), u), _gamma_log_slope(a, exp(u), u)


def _beta_in_logits(u: Node, a: Node, b: Node) -> tuple[Node, Node, Node]:
    p, q, logs = sigmoid(u), sigmoid(-u), (log_expit(u), log_expit(-u))
    return *log_beta_tails(a, b, p, q, logs), _beta_log_slope(a, b, p, q, *logs)


def _implicit_cotangents(
    g: Node, residual: Callable[..., Pair], root: Node, *operands: Node
) -> list[Node | None]:
    """The cotangents of the operands for a root of `residual`, which also gives its slope."""
    free = [placeholder(x.type) for x in operands]
    error, slope = residual(root, *free)
    found = pull_cotangents([(error, -g / slope)], free)
    return [x if x is None else substitute([x], dict(zip(free, operands)))[0] for x in found]


def implicit_root(root: Node, residual: Callable[..., Pair], operands: Sequence[Node]) -> Node:
    """`root`, with the derivatives that keep `residual(root, *operands)[0]` as it is.

    The second result of `residual` is the slope of the first in the root.
    """
    if all(x.is_constant for x in operands):
        return root
    return with_gradient(
        stop_gradient(root), operands, lambda g, *rest: _implicit_cotangents(g, residual, *rest)
    )


def log_gamma_residual(u: Node, a: Node) -> Pair:
    """The log of the smaller tail of a gamma variable at exp(u), and its slope in u."""
    below, above, log_slope = _gamma_in_logs(u, a)
    tail = where(below < above, below, above)
    return tail, where(below < above, 1, -1) * exp(log_slope - tail)


def _invert(tails: Tails, start: Node, lower: Node, upper: Node, *shapes: Node) -> Node:
    """The u at which the tails hold `lower` and `upper`, with its implicit derivatives.

    The density of u is log-concave, and so are both tails. Newton's method on the log of the
    smaller one therefore converges from any start.
    """
    start, lower, upper, *_ = broadcast_arrays(start, lower, upper, *shapes)
    is_lower = lower < upper
    target = log(where(is_lower, lower, upper))

    def residual(u: Node, target: Node, *shapes: Node) -> Pair:
        below, above, log_slope = tails(u, *shapes)
        tail = where(is_lower, below, above)
        return tail - target, where(is_lower, 1, -1) * exp(log_slope - tail)

    fixed = [stop_gradient(x) for x in (target, *shapes)]
    resolution = threshold(lambda limits: 8 * limits.eps, start.dtype)
    tolerance = threshold(lambda limits: float(limits.eps) ** 0.55, start.dtype)

    def newton(state: tuple[Node, Node, Node]) -> tuple[Node, Node, Node]:
        u, running, count = state
        error, slope = residual(u, *fixed)
        # A long step up the gamma's double exponential would take many short ones to undo.
        step = minimum(-error / slope, 1 + abs(u) / 2)
        # At large shapes the tails change by more than the tolerance from one float to the next.
        can_move = abs(step) > resolution * (1 + abs(u))
        return u + where(running, step, 0), running & (abs(error) > tolerance) & can_move, count + 1

    first = stop_gradient(start), target > -math.inf, 0
    root, unconverged, _ = while_loop(
        lambda state: reductions.any(state[1]) & (state[2] < 500), newton, first
    )

    root = implicit_root(
        where(unconverged | isnan(target), math.nan, root), residual, [target, *shapes]
    )
    return where(target == -math.inf, where(is_lower, -math.inf, math.inf), root)


def log_gamma_quantile(a: Node, lower: Node, upper: Node) -> Node:
    """log x, where P(a, x) = `lower` and Q(a, x) = `upper`."""
    a, lower, upper = promote(a, lower, upper, inexact=True)
    return _invert(_gamma_in_logs, log(a + sqrt(a) * (lower > upper) + 0.1), lower, upper, a)


def logit_beta_quantile(a: Node, b: Node, lower: Node, upper: Node) -> Node:
    """logit x, where I_x(a, b) = `lower` and its complement is `upper`."""
    a, b, lower, upper = promote(a, b, lower, upper, inexact=True)
    return _invert(_beta_in_logits, log(a / b), lower, upper, a, b)


def gammaincinv(a: ArrayLike, y: ArrayLike, /) -> Node:
    """x with P(a, x) = y."""
    (y,) = promote(y, inexact=True)
    return exp(log_gamma_quantile(a, y, 1 - y))


def gammainccinv(a: ArrayLike, y: ArrayLike, /) -> Node:
    """x with Q(a, x) = y."""
    (y,) = promote(y, inexact=True)
    return exp(log_gamma_quantile(a, 1 - y, y))


def betaincinv(a: ArrayLike, b: ArrayLike, y: ArrayLike, /) -> Node:
    """x with I_x(a, b) = y."""
    (y,) = promote(y, inexact=True)
    return sigmoid(logit_beta_quantile(a, b, y, 1 - y))
