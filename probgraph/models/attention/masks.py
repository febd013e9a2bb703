"""Masks, which are true where a query may see a key, and combine with `&`.

Each broadcasts to (batch, heads, queries, keys). Paddings are (batch, length), and are true, or 1,
where a position holds nothing.
"""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.identity import require
from probgraph.models.attention.rows import alike, as_ids, as_paddings, integers
from probgraph.models.attention.segments import filled, positions_within, segment_numbers


def lengths_to_paddings(lengths: ArrayLike, max_length: ArrayLike) -> Node:
    """The paddings of sequences that start at the left, with a new last axis of `max_length`."""
    lengths = integers(lengths, "lengths")
    fit = pg.all((lengths >= 0) & (lengths <= max_length))
    lengths = require(lengths, fit, "lengths must lie from 0 to {}", max_length)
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
    paddings = None if paddings is None else alike(as_paddings(paddings), ids, "paddings")
    return positions_within(segment_numbers(filled(ids, paddings)), paddings)
