"""Arithmetic on the bounds of sets, in which None is no limit, and which sets bounds can tell."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.casting import promote
from probgraph.distributions import constraints
from probgraph.distributions.constraints import Bounds, Constraint


def ends(bounds: Bounds) -> tuple[Node, Node]:
    """The bounds as floats, with infinities for None."""
    low, high = (
        promote(limit if x is None else x, inexact=True)[0]
        for x, limit in zip(bounds, (-math.inf, math.inf))
    )
    return low, high


def choose(condition: Node, x: Node, y: Node) -> Node:
    """`where`, decided now if the condition is known and the same throughout.

    A bound that is infinite, or a map that is increasing, then leaves no trace of the other case.
    """
    known = known_value(condition)
    if known is None or np.any(known) != np.all(known):
        return pg.where(condition, x, y)
    return x if known.all() else y


def hull(several: Sequence[Bounds]) -> Bounds:
    """The tightest bounds that take in all of these."""
    lows, highs = ([x for x in side if x is not None] for side in zip(*several))
    return (
        functools.reduce(pg.minimum, dict.fromkeys(lows)) if len(lows) == len(several) else None,
        functools.reduce(pg.maximum, dict.fromkeys(highs)) if len(highs) == len(several) else None,
    )


def overlap(a: Bounds, b: Bounds) -> Bounds:
    """The bounds of what lies within both."""
    lows, highs = ([x for x in side if x is not None] for side in zip(a, b))
    return (
        functools.reduce(pg.maximum, lows) if lows else None,
        functools.reduce(pg.minimum, highs) if highs else None,
    )


def innermost(support: Constraint) -> Constraint:
    """The set, with no batch axes counted as part of one value."""
    return innermost(support.base) if isinstance(support, constraints.Independent) else support


def is_box(support: Constraint) -> bool:
    """Whether the set is told by each entry's bounds."""
    return isinstance(innermost(support), constraints.Interval)


def has_volume(support: Constraint) -> bool:
    """Whether a density on it has as many dimensions as entries, unlike one on a simplex."""
    support = innermost(support)
    ordered = constraints.ordered_vector, constraints.positive_ordered_vector
    return is_box(support) or support in ordered
