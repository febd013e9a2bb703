"""Exact conditioning of a Gaussian series with a short memory, in time linear in its length.

A backward pass gathers what later data say about each entry, as a quadratic form in the last p
entries (the backward information filter), and a forward pass then draws each gap in turn. Unlike
a correction to a free draw, this loses no digits when the series is explosive.
"""

from __future__ import annotations

from typing import NamedTuple

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.casting import promote
from probgraph.distributions.distribution import Pair


class Innovations(NamedTuple):
    """The series for which each weights[t] · x[t - p : t + 1] - targets[t] is standard normal.

    Attributes:
        weights: Of shape (..., n, p + 1), with zeros for the times before the start.
        targets: Of shape (..., n).
    """

    weights: Node
    targets: Node


def pushed(window: Node, newest: Node) -> Node:
    """The window without its oldest entry, and with a new last one."""
    return pg.concatenate([window[..., 1:], newest[..., None]], -1)


def fill_gaps(series: Innovations, x: Node, observed: Node, noise: Node) -> Pair:
    """x with its gaps filled, and each gap's precision given the data and the earlier gaps.

    Standard normal `noise` gives a conditional draw, and zero gives the conditional mean.
    """
    weights, targets, x, noise = promote(*series, x, noise)
    shape, p = pg.broadcast_shapes(targets.shape, x.shape), weights.shape[-1] - 1
    weights = pg.moveaxis(pg.broadcast_to(weights, (*shape, p + 1)), -2, 0)
    targets, x, observed, noise = (
        pg.moveaxis(pg.broadcast_to(a, shape), -1, 0) for a in (targets, x, observed, noise)
    )
    window = pg.zeros((*shape[:-1], p), x.dtype)
    message = pg.zeros((*shape[:-1], p, p), x.dtype), window
    _, conditionals = pg.loop(_gather, message, (weights, targets, x, observed), reverse=True)
    _, filled = pg.loop(_fill, window, (*conditionals, x, observed, noise))
    return pg.moveaxis(filled, 0, -1), pg.moveaxis(conditionals[0], 0, -1)


def _gather(message: Pair, row: tuple[Node, ...]) -> tuple[Pair, tuple[Node, ...]]:
    """Multiply exp(h · s - s' J s / 2) by one innovation's density, and remove its last entry."""
    weights, target, x, observed = row
    batch = [(0, 0)] * x.ndim
    known, shift = (
        pg.pad(message[0], [*batch, (1, 0), (1, 0)]),
        pg.pad(message[1], [*batch, (1, 0)]),
    )
    quadratic, linear = known + _outer(weights, weights), shift + weights * target[..., None]
    precision, link = quadratic[..., -1, -1], quadratic[..., -1, :-1]
    centre, slopes = linear[..., -1] / precision, link / precision[..., None]
    if_seen = quadratic[..., :-1, :-1], linear[..., :-1] - link * x[..., None]

    # A gap is replaced by its regression in the message and in the innovation apart. Where nothing
    # later is known that gives exactly zero, not a rounding that an explosive series would grow.
    own, cross = known[..., -1, -1:], known[..., -1, :-1]
    rest = (weights[..., :-1] * own - weights[..., -1:] * cross) / precision[..., None]
    moved = known[..., :-1, :-1] - _outer(cross, slopes) - _outer(slopes, cross - own * slopes)
    if_missing = (
        moved + _outer(rest, rest),
        shift[..., :-1] - slopes * shift[..., -1:] + rest * target[..., None],
    )
    earlier = (
        pg.where(observed[..., None, None], if_seen[0], if_missing[0]),
        pg.where(observed[..., None], if_seen[1], if_missing[1]),
    )
    return earlier, (precision, centre, slopes)


def _fill(window: Node, row: tuple[Node, ...]) -> Pair:
    precision, centre, slopes, x, observed, noise = row
    x = pg.where(observed, x, centre - pg.sum(slopes * window, -1) + noise / pg.sqrt(precision))
    return pushed(window, x), x


def _outer(a: Node, b: Node) -> Node:
    return a[..., None] * b[..., None, :]
