"""Quantiles of any univariate distribution, found by a search in its log tails."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.casting import threshold
from probgraph.core.special.incomplete import implicit_root
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.distributions.constraints import ends

if TYPE_CHECKING:
    from probgraph.distributions.base.distribution import Distribution

Pair = tuple[Node, Node]
State = tuple[Node, Node, Node, Node, Node]  # the bracket, the next guess, who goes on, the count

_NEWTON_STEPS = 30  # after these only bisection, which ends within the next 80 or so


def solve_tail(
    distribution: Distribution, is_lower: Node, target: Node, guess: Node | None
) -> Node:
    """The x at which the log of the lower tail, or else of the upper one, equals `target`.

    Newton's method is kept inside a bracket, which is halved when a step would leave it, and
    always for whole numbers.
    """
    root = _search(without_gradients(distribution), is_lower, pg.stop_gradient(target), guess)
    return (
        root
        if distribution.support.is_discrete
        else _attach_implicit_gradient(root, distribution, is_lower, target)
    )


def reparameterise(draw: Node, distribution: Distribution) -> Node:
    """A continuous draw, with the derivatives that hold its distribution function fixed."""
    return _attach_implicit_gradient(
        draw, distribution, draw < distribution._mean(), pg.zeros((), draw.dtype)
    )


def _varying(distribution: Distribution) -> list[Node]:
    return [x for x in nodes_of(distribution) if x.type.is_inexact and not x.is_constant]


def without_gradients(distribution: Distribution) -> Distribution:
    """A copy through whose parameters no gradient flows."""
    return replace_nodes(distribution, {x: pg.stop_gradient(x) for x in _varying(distribution)})


def _attach_implicit_gradient(
    root: Node, distribution: Distribution, is_lower: Node, target: Node
) -> Node:
    nodes = _varying(distribution)

    def residual(x: Node, target: Node, *others: Node) -> Pair:
        return _residual(replace_nodes(distribution, dict(zip(nodes, others))), is_lower, target, x)

    return implicit_root(root, residual, [target, *nodes])


def _residual(distribution: Distribution, is_lower: Node, target: Node, x: Node) -> Pair:
    """The log tail's distance from its target, signed so as to grow with x, and its derivative."""
    tail = pg.where(is_lower, distribution._log_cdf(x), distribution._log_sf(x))
    error = pg.where(is_lower, tail - target, target - tail)
    return error, pg.exp(distribution._log_prob(x) - tail)


def _search(distribution: Distribution, is_lower: Node, target: Node, guess: Node | None) -> Node:
    is_discrete = distribution.support.is_discrete
    low, high = (
        pg.full_like(target, pg.stop_gradient(x)) for x in ends(distribution.support.bounds)
    )
    low = low - 1 if is_discrete else low
    slack = threshold(lambda limits: float(limits.eps) ** 0.82, target.dtype)
    tolerance = threshold(lambda limits: float(limits.eps) ** 0.6, target.dtype)

    def inside_or_halved(x: Node | None, low: Node, high: Node) -> Node:
        middle = _midway(low, high, is_discrete)
        if x is None or is_discrete:
            return middle
        return pg.where((low < x) & (x < high), pg.astype(x, target.dtype), middle)

    def step(state: State) -> State:
        low, high, x, active, count = state
        error, slope = (pg.astype(y, x.dtype) for y in _residual(distribution, is_lower, target, x))
        newton = x - error / slope
        # A whole number whose tail is the target but for rounding has reached it.
        reached = error >= (-slack * (1 - target) if is_discrete else 0)
        low, high = pg.where(active & ~reached, x, low), pg.where(active & reached, x, high)
        if not is_discrete:
            is_close = (pg.abs(error) < tolerance) | ((newton == x) & pg.isfinite(slope))
            last = pg.where(pg.isfinite(newton), newton, x)
            high, active = pg.where(active & is_close, last, high), active & ~is_close
        high = pg.where(active & pg.isnan(error), math.nan, high)
        x = inside_or_halved(pg.where(count < _NEWTON_STEPS, newton, math.nan), low, high)
        return low, high, x, active & (low < x) & (x < high), count + 1

    x = inside_or_halved(guess, low, high)
    start = low, high, x, (target > -math.inf) & (low < x) & (x < high), 0
    return pg.while_loop(lambda state: pg.any(state[3]), step, start)[1]


def bisect(holds: Callable[[Node], Node], low: Node, high: Node, is_discrete: bool) -> Node:
    """The least number above `low` for which a monotone condition holds, as it does at `high`.

    It needs no gradient, so it also serves where tails have steps or level stretches.
    """

    def is_open(low: Node, x: Node, high: Node) -> Node:
        return (low < x) & (x < high)

    def narrow(state: tuple[Node, Node, Node]) -> tuple[Node, Node, Node]:
        low, x, high = state
        moves, reached = is_open(*state), holds(x)
        low, high = pg.where(moves & ~reached, x, low), pg.where(moves & reached, x, high)
        return low, _midway(low, high, is_discrete), high

    start = low, _midway(low, high, is_discrete), high
    return pg.while_loop(lambda state: pg.any(is_open(*state)), narrow, start)[2]


def _midway(low: Node, high: Node, is_discrete: bool) -> Node:
    """A point between two others, which halves the exponent while they differ much in size."""
    tiny = threshold(lambda limits: limits.tiny, low.dtype)
    largest = threshold(lambda limits: limits.max, low.dtype)
    is_negative = high <= 0
    near, far = pg.where(is_negative, -high, low), pg.where(is_negative, -low, high)
    least = pg.maximum(near, 1 if is_discrete else tiny)
    size = pg.where(far > 16 * least, pg.sqrt(least) * pg.sqrt(far), near + (far - near) / 2)
    size = pg.where(far == math.inf, pg.minimum((near + 1) * (near + 2), largest), size)
    middle = pg.where(near < 0, 0, pg.where(is_negative, -size, size))
    return pg.floor(middle) if is_discrete else middle
