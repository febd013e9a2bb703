"""Draws of zero width, such as `rng.normal(0, 0)`, which a stream allows as NumPy does."""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.core.ops.identity import require
from probgraph.distributions.distribution import Distribution
from probgraph.distributions.holders import rebuilt
from probgraph.distributions.unbounded import LocationScale


def point_of(distribution: Distribution) -> Node | None:
    """The one value that it can draw, if it is known to have no width."""
    found = _collapse(distribution)
    known = None if found is None else known_value(found[1])
    return distribution._mean() if known is not None and known.size and known.all() else None


def with_width(distribution: Distribution) -> Distribution:
    """The distribution, with an error where it turns out to have a mass in place of a density."""
    if (found := _collapse(distribution)) is None:
        return distribution
    x, collapses = found
    message = (
        f"no density can be derived for a {type(distribution).__name__} draw of zero width. "
        "Write its value as a constant, and choose between the two with pg.where"
    )
    return rebuilt(distribution, {x: require(x, ~pg.any(collapses), message)})


def _collapse(distribution: Distribution) -> tuple[Node, Node] | None:
    """The parameter that sets the width, and where that is zero."""
    if isinstance(distribution, LocationScale | dist.LogNormal):
        return distribution.scale, distribution.scale == 0
    if isinstance(distribution, dist.Exponential | dist.Gamma):
        return distribution.rate, distribution.rate == math.inf
    if isinstance(distribution, dist.Uniform):
        return distribution.high, distribution.high == distribution.low
    return None
