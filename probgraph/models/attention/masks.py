"""Masks, which are true where a query may see a key, and combine with `&`.

Each broadcasts to (batch, heads, queries, keys). Paddings are (batch, length), and are true, or 1,
where a position holds nothing.
"""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core import Node
from probgraph.models.checks import ArrayLike, as_flags, require_lengths


def lengths_to_paddings(lengths: ArrayLike, max_length: ArrayLike) -> Node:
    """The paddings of sequences that start at the left, with a new last axis of `max_length`."""
    lengths = as_integers(lengths, "lengths")
    fit = pg.all((lengths >= 0) & (lengths <= max_length))
    lengths = pg.require(lengths, fit, "lengths must lie from 0 to {}", max_length)
    return pg.arange(max_length) >= lengths[..., None]


def padding_mask(paddings: ArrayLike, query_paddings: ArrayLike = None) -> Node:
    """Hides the padded keys. With `query_paddings`, a padded query sees nothing."""
    mask = ~as_paddings(paddings)[:, None, None, :]
    if query_paddings is None:
        return mask
    return mask & ~as_paddings(query_paddings)[:, None, :, None]


def segment_mask(segment_ids: ArrayLike, key_segment_ids: ArrayLike = None) -> Node:
    """For sequences that are packed into one row: a query sees the keys that have its own id."""
    queries = as_ids(segment_ids, "segment_ids")
    keys = queries if key_segment_ids is None else as_ids(key_segment_ids, "key_segment_ids")
    return queries[:, None, :, None] == keys[:, None, None, :]


def segment_positions(segment_ids: ArrayLike, paddings: ArrayLike = None) -> Node:
    """Each position's number within its run of equal ids. Padding is 0, and is passed over."""
    ids = as_ids(segment_ids, "segment_ids")
    paddings = None if paddings is None else match_lengths(as_paddings(paddings), ids, "paddings")
    return positions_within(segment_numbers(forward_fill(ids, paddings)), paddings)


# Checks of arrays that have an entry for each row and position


def as_paddings(paddings: ArrayLike) -> Node:
    return as_flags(as_rows(paddings, "paddings"), "paddings")


def as_ids(x: ArrayLike, name: str) -> Node:
    return as_rows(as_integers(x, name), name)


def as_integers(x: ArrayLike, name: str) -> Node:
    x = pg.asarray(x)
    if x.dtype.kind not in "iu":
        raise TypeError(f"The {name} must be integers, not {x}.")
    return pg.astype(x, "int64")


def as_rows(x: ArrayLike, name: str) -> Node:
    x = pg.asarray(x)
    if x.ndim != 2:
        raise pg.ShapeError(f"The {name} need the axes (batch, length), but are {x}.")
    return x


def match_lengths(x: Node, other: Node, name: str) -> Node:
    """`x`, whose axes must be as long as the first ones of `other`."""
    for axis, (m, n) in enumerate(zip(x.shape, other.shape)):
        message = f"axis {axis} of the {name} must have the length {{}}, not {{}}"
        x = require_lengths(x, m == n, message, n, m)
    return x


def as_counts(lengths: ArrayLike, x: Node) -> Node:
    """How many of each row's positions in `x` are real: all, unless `lengths` says otherwise."""
    if lengths is None:
        return pg.full(x.shape[:1], x.shape[1], "int64")
    counts = as_integers(lengths, "lengths")
    if counts.ndim != 1:
        raise pg.ShapeError(f"The lengths need one entry for each row, but are {counts}.")
    return match_lengths(counts, x, "lengths")


# Counting along rows that hold padding, or several sequences


def positions_within(numbers: Node, paddings: Node | None) -> Node:
    """`segment_positions`, for runs that are numbered from 0."""
    real = pg.ones(numbers.shape, bool) if paddings is None else ~paddings
    sizes = sum_by_segment(pg.astype(real, "int64"), numbers)
    before = pg.take_along_axis(pg.cumsum(sizes, 1) - sizes, numbers, 1)
    return pg.where(real, pg.cumsum(real, 1) - 1 - before, 0)


def forward_fill(x: Node, paddings: Node | None, lag: int = 0) -> Node:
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
