"""Digamma functions with their logarithm taken out, so that large arguments do not cancel."""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.stirling import stirling_slope


def digamma_excess(a: Node) -> Node:
    """ψ(a) - log a."""
    return stirling_slope(a) - 0.5 / a


def digamma_rise(a: Node, k: Node | float) -> Node:
    """ψ(a + k) - ψ(a)."""
    return pg.log1p(k / a) + (digamma_excess(a + k) - digamma_excess(a))
