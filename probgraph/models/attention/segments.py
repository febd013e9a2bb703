"""Counting along rows that hold padding, or several sequences."""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.graph.node import Node


def positions_within(numbers: Node, paddings: Node | None) -> Node:
    """`segment_positions`, for runs that are numbered from 0."""
    real = pg.ones(numbers.shape, bool) if paddings is None else ~paddings
    sizes = sum_by_segment(pg.astype(real, "int64"), numbers)
    before = pg.take_along_axis(pg.cumsum(sizes, 1) - sizes, numbers, 1)
    return pg.where(real, pg.cumsum(real, 1) - 1 - before, 0)


def filled(x: Node, paddings: Node | None, lag: int = 0) -> Node:
    """At each position, the latest real entry of its row, or the one `lag` real entries earlier.

    Where there is none so early, it is the row's first real entry.
    """
    places = pg.arange(x.shape[1])
    if paddings is None:
        return x[:, pg.maximum(places - lag, 0)] if lag else x
    rank = pg.maximum(pg.cumsum(~paddings, 1) - 1, 0)
    by_rank = sum_by_segment(pg.where(paddings, 0, places), rank)
    rows = pg.arange(x.shape[0])[:, None]
    return x[rows, by_rank[rows, pg.maximum(rank - lag, 0)]]


def segment_numbers(ids: Node) -> Node:
    """Along each row, the runs of equal ids numbered from 0."""
    return pg.cumsum(ids != pg.concatenate([ids[:, :1], ids[:, :-1]], 1), 1)


def sum_by_segment(x: Node, numbers: Node) -> Node:
    """In column s, the sum of each row's entries that have the number s."""
    return pg.zeros_like(x).at[pg.arange(x.shape[0])[:, None], numbers].add(x)
