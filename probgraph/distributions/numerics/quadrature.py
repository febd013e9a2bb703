"""Many integrals over the real line at once, each by its own adaptive steps.

A search finds a peak and its width. From there, panels of Clenshaw-Curtis nodes are laid outwards
on both sides, and each is narrowed until its last Chebyshev coefficients are negligible. Unlike a
Gauss-Hermite rule, this resolves skew, kinks, jumps, heavy tails and a second peak.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from probgraph import core as pg
from probgraph.core.graph.node import Node

TOLERANCE = 1e-6  # of a panel, relative to the integral
_DEPTH = 30  # how far the log integrand must have fallen for the rest of a tail to be left out
_MAX_STEPS, _DEGREE = 200, 16

_NODES = (1 + chebyshev.chebpts2(_DEGREE + 1)) / 2
_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(2 * _NODES - 1, _DEGREE))
_WEIGHTS = 1 / (1 - np.arange(0, _DEGREE + 1, 2) ** 2) @ _COEFFICIENTS[::2]
_SIDES = np.array([[-1.0], [1.0]])


def log_integral(log_f: Node, x: Node, start: Node, bulk: Node) -> Node:
    """log ∫ exp(log_f[i]) dx[i] for each i, or NaN where the tolerance cannot be met.

    Args:
        log_f: A vector in which entry i depends on entry i of `x` alone.
        x: The leaf to integrate over.
        start: Where the search for a peak starts.
        bulk: (2, n): the ends of a prior's bulk. Other peaks are sought in a range four times as
            wide, and a panel ends in the middle, where a spike or a kink may be.
    """

    def at(points: Node) -> Node:
        return pg.vectorize(log_f, {x: points})

    bulk = pg.where(pg.isfinite(bulk), bulk, start)
    middle, spread = (bulk[0] + bulk[1]) / 2, pg.abs(bulk[1] - bulk[0]) / 2
    peak, height, scale = _peak(at, pg.where(pg.isfinite(at(start)), start, middle))
    guess, reach = height + pg.log(scale), _SIDES * (middle - peak)
    cover = reach + pg.abs(reach) + 4 * spread

    def add_panels(state: tuple[Node, ...]) -> tuple[Node, ...]:
        count, is_open, near, stride, total = state
        far = pg.where(near < reach, pg.minimum(near + stride, reach), near + stride)
        width = far - near
        logs = at(peak + _SIDES * (near + width * _NODES[:, None, None]))
        known = pg.logaddexp(guess, pg.logsumexp(total, 0))
        floor = known - _DEPTH - pg.log(far)
        logs = pg.where((logs[0] < floor) & ~pg.isfinite(logs), -math.inf, logs)  # it overflowed
        unit = pg.maximum(pg.max(logs, 0) + pg.log(width), known)
        f = pg.exp(logs - unit) * width
        mass, *last = (pg.sum(w[:, None, None] * f, 0) for w in (_WEIGHTS, *_COEFFICIENTS[-2:]))
        error = (pg.abs(last[0]) + pg.abs(last[1])) / (TOLERANCE * (mass + pg.exp(known - unit)))
        rise, fall = logs[1:-1] - logs[:-2], logs[1:-1] - logs[2:]
        hides_peak = (rise > 0) & (fall > 0) & (rise + fall > 4) & pg.isfinite(rise + fall)
        error = pg.where(pg.any(hides_peak, 0), math.inf, error)
        is_taken = is_open & (error <= 1)
        is_last = is_taken & (far >= cover) & (logs[-1] < floor)
        growth = pg.where(pg.isnan(error), 0.25, pg.clip(0.8 * error**-0.125, 0.25, 8))
        return (
            count + 1,
            is_open & ~is_last,
            pg.where(is_taken, far, near),
            pg.where(is_taken & (far == reach), stride, growth * width),
            pg.where(is_taken, pg.logaddexp(total, pg.log(mass) + unit), total),
        )

    zeros = pg.zeros((2, x.size))
    is_open = pg.broadcast_to(pg.isfinite(guess), zeros.shape)
    first = 0, is_open, zeros, zeros + 4.5 * scale, zeros - math.inf
    _, is_open, *_, total = pg.while_loop(_should_continue, add_panels, first)
    return pg.where(pg.any(is_open, 0) | ~pg.isfinite(guess), math.nan, pg.logsumexp(total, 0))


def _peak(at: Callable[[Node], Node], start: Node) -> tuple[Node, Node, Node]:
    """A point near a peak, the log integrand there and the peak's width, by a pattern search."""

    def search(state: tuple[Node, ...]) -> tuple[Node, ...]:
        count, _, x, height, stride, _ = state
        sides = at(x + _SIDES * stride)
        left, right = pg.where(pg.isfinite(sides), sides, -math.inf)
        best, bend = pg.maximum(left, right), 2 * height - left - right
        moves, is_coarse = best > height, pg.isfinite(height) & (bend > 4)
        return (
            count + 1,
            moves | is_coarse,
            pg.where(moves, x + pg.where(right > left, stride, -stride), x),
            pg.where(moves, best, height),
            stride * pg.where(moves, 2, pg.where(is_coarse, 0.25, 1)),
            stride / pg.sqrt(pg.clip(bend, 0.01, 4)),
        )

    ones = pg.ones(start.shape)
    _, _, x, height, _, scale = pg.while_loop(
        _should_continue, search, (0, ones > 0, start, at(start), ones, ones)
    )
    return x, height, scale


def _should_continue(state: Any) -> Node:
    count, is_open, *_ = state
    return (count < _MAX_STEPS) & pg.any(is_open)
