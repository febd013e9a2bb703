"""Bijectors that act on the last axis."""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.special_functions import softplus
from probgraph.distributions import constraints
from probgraph.distributions.bijectors.bijector import Bijector
from probgraph.distributions.distribution import Pair, Shape


class Ordered(Bijector):
    """y[0] = x[0], and y[i] = y[i - 1] + exp(x[i])."""

    domain, codomain = constraints.real_vector, constraints.ordered_vector

    def _forward(self, x: Node) -> Pair:
        steps = pg.concatenate([x[..., :1], pg.exp(x[..., 1:])], -1)
        return pg.cumsum(steps, -1), pg.sum(x[..., 1:], -1)

    def _inverse(self, y: Node) -> Node:
        return pg.concatenate([y[..., :1], pg.log(y[..., 1:] - y[..., :-1])], -1)


class PositiveOrdered(Bijector):
    """y = cumsum(exp(x))."""

    domain, codomain = constraints.real_vector, constraints.positive_ordered_vector

    def _forward(self, x: Node) -> Pair:
        return pg.cumsum(pg.exp(x), -1), pg.sum(x, -1)

    def _inverse(self, y: Node) -> Node:
        return pg.log(pg.concatenate([y[..., :1], y[..., 1:] - y[..., :-1]], -1))


class StickBreaking(Bijector):
    """From n numbers onto the simplex of n + 1, with the origin going to its centre.

    Entry i takes the share sigmoid(x[i] - log(n - i)) of what the earlier ones left. The result
    is built as exp(log y), so that a density's log y cannot underflow.
    """

    domain, codomain = constraints.real_vector, constraints.simplex

    def _forward(self, x: Node) -> Pair:
        odds = x - _log_remaining(x)
        zero = pg.zeros((*x.shape[:-1], 1), x.dtype)
        log_left = pg.concatenate([zero, pg.cumsum(-softplus(odds), -1)], -1)
        log_y = log_left - pg.concatenate([softplus(-odds), zero], -1)
        return pg.exp(log_y), pg.sum(log_y, -1)

    def _inverse(self, y: Node) -> Node:
        later = pg.flip(pg.cumsum(pg.flip(y[..., 1:], -1), -1), -1)
        return pg.log(y[..., :-1]) - pg.log(later) + _log_remaining(later)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)


def _log_remaining(x: Node) -> Node:
    return pg.log(x.shape[-1] - pg.arange(x.shape[-1]))
