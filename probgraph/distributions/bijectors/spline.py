"""The monotone spline of Durkan et al. (2019), "Neural spline flows"."""

from __future__ import annotations

from typing import NamedTuple

from probgraph import core as pg
from probgraph.core.node import ArrayLike, Node
from probgraph.core.types import ShapeError, common_length
from probgraph.distributions import constraints
from probgraph.distributions.bijectors.bijector import Bijector
from probgraph.distributions.distribution import Pair


class _Bin(NamedTuple):
    """The piece of the spline that each point lies in, or is nearest to."""

    left: Node
    width: Node
    bottom: Node
    height: Node
    left_slope: Node
    right_slope: Node


class RationalQuadraticSpline(Bijector):
    """The increasing curve through given knots with given slopes, straight beyond the end knots.

    A share t of the way across a bin with mean slope s and end slopes a and b, it has risen by
    the share (s t² + a t (1 - t)) / (s + (a + b - 2 s) t (1 - t)) of the bin's height.

    Args:
        x_knots: Increasing positions along the last axis. Earlier axes broadcast with the input.
        y_knots: The increasing values there.
        slopes: The positive derivatives there.
    """

    def __init__(self, x_knots: ArrayLike, y_knots: ArrayLike, slopes: ArrayLike) -> None:
        knots = (
            self._parameter("x_knots", x_knots, constraints.ordered_vector),
            self._parameter("y_knots", y_knots, constraints.ordered_vector),
            self._parameter("slopes", slopes, constraints.independent(constraints.positive, 1)),
        )
        count = common_length([x.type.shape[-1] for x in knots], "the knots and their slopes")
        if count is not None and count < 2:
            raise ShapeError(f"A spline needs at least two knots, not {count}.")
        self.x_knots, self.y_knots, self.slopes = knots
        self.parameter_shape = pg.broadcast_shapes(*(x.shape[:-1] for x in knots))

    def _forward(self, x: Node) -> Pair:
        inside = _within(x, self.x_knots)
        left, width, bottom, height, a, b = self._bin(inside, self.x_knots)
        s, t = height / width, (inside - left) / width
        mixed = t * (1 - t)
        divisor = s + (a + b - 2 * s) * mixed
        y = bottom + height * (s * pg.square(t) + a * mixed) / divisor
        slope = pg.square(s / divisor) * (b * pg.square(t) + 2 * s * mixed + a * pg.square(1 - t))
        return y + pg.where(x < inside, a, b) * (x - inside), pg.log(slope)

    def _inverse(self, y: Node) -> Node:
        inside = _within(y, self.y_knots)
        left, width, bottom, height, a, b = self._bin(inside, self.y_knots)
        s, r = height / width, (inside - bottom) / height
        # The odds u of t solve s (1 - r) u² + p u = s r. Each sign of p has its stable root.
        p = a * (1 - r) - b * r
        root = pg.sqrt(pg.square(p) + 4 * pg.square(s) * r * (1 - r))
        t = pg.where(
            p > 0, 2 * s * r / (2 * s * r + root + p), (root - p) / (root - p + 2 * s * (1 - r))
        )
        return left + width * t + (y - inside) / pg.where(y < inside, a, b)

    def _bin(self, point: Node, knots: Node) -> _Bin:
        number = pg.sum(point[..., None] >= knots[..., 1:-1], -1, keepdims=True)
        chosen = number == pg.arange(knots.shape[-1] - 1)

        def pick(values: Node) -> Node:
            return pg.sum(pg.where(chosen, values, 0), -1)

        x, y, d = self.x_knots, self.y_knots, self.slopes
        parts = x[..., :-1], pg.diff(x), y[..., :-1], pg.diff(y), d[..., :-1], d[..., 1:]
        return _Bin(*map(pick, parts))


def _within(point: Node, knots: Node) -> Node:
    """`clip` to the end knots, with the whole gradient going to a point that lies on one."""
    first, last = knots[..., 0], knots[..., -1]
    return pg.where(point < first, first, pg.where(point > last, last, point))
