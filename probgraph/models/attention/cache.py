"""The keys and values of the positions so far, kept from one step of decoding to the next."""

from __future__ import annotations

from typing import NamedTuple

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.identity import require, require_lengths
from probgraph.models.attention.masks import lengths_to_paddings
from probgraph.models.attention.rows import alike, as_counts

_FULL = "the cache is full: {} positions are needed, and it has room for {}"


class KeyValueCache(NamedTuple):
    """A buffer of a fixed size, so that it can be the carry of a loop.

    Attributes:
        keys: (batch, heads, capacity, depth).
        values: The same.
        lengths: (batch,), how many positions each row holds. What lies beyond them has no effect.
    """

    keys: ArrayLike
    values: ArrayLike
    lengths: ArrayLike

    def reset(self, rows: ArrayLike) -> KeyValueCache:
        """The cache with the rows emptied for which `rows`, booleans of shape (batch,), is true."""
        rows, lengths = pg.asarray(rows), pg.asarray(self.lengths)
        if rows.dtype != bool or rows.ndim != 1:
            raise TypeError(f"rows must be a boolean for each row of the cache, not {rows}.")
        return self._replace(lengths=pg.where(alike(rows, lengths, "rows"), 0, lengths))


class Slots(NamedTuple):
    """Where new positions go in a cache.

    Attributes:
        places: (batch, length). Padding may wrap round, and leaves what is there unchanged.
        kept: (batch, length), false for padding.
        lengths: (batch,), how many positions each row then holds.
        capacity: How many it can hold.
        possible: Whether the lengths that were given make sense.
    """

    places: Node
    kept: Node
    lengths: Node
    capacity: ArrayLike
    possible: Node

    @classmethod
    def following(cls, cache: KeyValueCache, x: Node, lengths: ArrayLike) -> Slots:
        """Those for `x`, in each row of which the first `lengths` positions are not padding."""
        held, capacity, width = pg.asarray(cache.lengths), pg.shape(cache.keys)[2], x.shape[1]
        for holds, message, *sizes in [
            (held.shape[0] == x.shape[0], "the cache has {} rows, not {}", *held.shape, x.shape[0]),
            (width <= capacity, _FULL, width, capacity),
        ]:
            held = require_lengths(held, holds, message, *sizes)
        counts = as_counts(lengths, x)
        places = (held[:, None] + pg.arange(width)) % capacity
        possible = pg.all((held >= 0) & (counts >= 0) & (counts <= width))
        return cls(places, ~lengths_to_paddings(counts, width), held + counts, capacity, possible)

    @property
    def rows(self) -> Node:
        return pg.arange(self.places.shape[0])[:, None]

    def checked(self, x: Node) -> Node:
        """`x`, if the new positions fit. Where no error can be raised, floats become NaN."""
        x = require(x, self.possible, "lengths must not be negative, or exceed the positions given")
        needed = pg.max(self.lengths)
        return require(x, needed <= self.capacity, _FULL, needed, self.capacity)


def extended(cache: KeyValueCache, key: Node, value: Node, slots: Slots) -> KeyValueCache:
    """The cache with new entries, (batch, length, heads, depth)."""
    keys, values = pg.asarray(cache.keys), pg.asarray(cache.values)
    for what, m, n in (
        ("heads", keys.shape[1], key.shape[2]),
        ("depth", keys.shape[3], key.shape[3]),
    ):
        key = require_lengths(key, m == n, f"the cache was made for {what}={{}}, not {{}}", m, n)
    # With an array for each leading axis, XLA writes in place and transposes nothing.
    where = slots.rows[..., None], pg.arange(keys.shape[1]), slots.places[..., None]
    kept = slots.kept[..., None, None]
    keys, values = (
        old.at[where].set(slots.checked(pg.where(kept, new, old[where])))
        for old, new in ((keys, key), (values, value))
    )
    return KeyValueCache(keys, values, slots.checked(slots.lengths))
