"""Multi-head attention (Vaswani et al. 2017), and its cache of keys and values for decoding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from probgraph import core as pg
from probgraph.core import Node
from probgraph.core.nn.attention import check_block_size
from probgraph.core.nn.layers import check_rate
from probgraph.distributions.streams import RandomStream
from probgraph.models.attention.masks import (
    as_counts,
    lengths_to_paddings,
    match_lengths,
    padding_mask,
)
from probgraph.models.checks import ArrayLike, check_sizes, require_lengths
from probgraph.models.layers import Dense, Params, Seed, init_parts


@dataclass(frozen=True)
class MultiHeadAttention:
    """output(concat over heads of attention(query(x), key(memory), value(memory))).

    Attributes:
        width: The input's and output's last length. Each head has the depth `width // heads`.
        heads: The number of heads.
        memory_width: The width of the memory in cross attention, if it is not `width`.
        dropout: The probability that an attention weight is dropped, in a call with `rng=`.
        block_size: If given, attention is blockwise, in memory that is linear in the length.
        split_heads: Whether to divide the heads among the `devices=` of the function or trainer.
        gain: The size of the output layer's first weights.
    """

    width: int
    heads: int
    _: KW_ONLY
    memory_width: int | None = None
    dropout: float = 0.0
    block_size: int | None = None
    split_heads: bool = False
    gain: float = 1.0

    def __post_init__(self) -> None:
        check_sizes(self, "width", "heads", optional=["memory_width"])
        check_rate(self.dropout)
        check_block_size(self.block_size)
        if self.width % self.heads:
            raise ValueError(f"The width {self.width} does not divide into {self.heads} heads.")

    @property
    def _parts(self) -> dict[str, Dense]:
        from_memory = Dense(self.memory_width or self.width, self.width)
        return {
            "query": Dense(self.width, self.width),
            "key": from_memory,
            "value": from_memory,
            "output": Dense(self.width, self.width, gain=self.gain),
        }

    def init(self, seed: Seed = None) -> Params:
        """New parameters, as float32 arrays. With no seed they differ at each call."""
        return init_parts(self._parts, seed)

    def __call__(
        self,
        params: Params,
        x: ArrayLike,
        memory: ArrayLike = None,
        *,
        paddings: ArrayLike = None,
        mask: ArrayLike = None,
        bias: ArrayLike = None,
        causal: bool = False,
        axes: int | Sequence[int] | None = None,
        rng: RandomStream | None = None,
    ) -> Node:
        """An array of the shape of `x`.

        Args:
            params: As from `init`.
            x: (batch, length, width).
            memory: What is attended to, (batch, memory length, memory width). By default, `x`.
            paddings: True where the memory holds nothing, in its shape without the last axis.
            mask: As for `pg.nn.dot_product_attention`, and so are `bias` and `causal`.
            axes: For inputs of any rank, the axes that make up the sequence, in row-major order.
                The others, but for the last, make up the batch.
            rng: Turns dropout on.
        """
        x = pg.asarray(x)
        source = x if memory is None else pg.asarray(memory)
        over = _sequence_axes(x, source, axes)
        # Once they are folded into one, only the product of the batch axes could be compared.
        for axis in () if memory is None else sorted(set(range(x.ndim - 1)) - set(over)):
            m, n = x.shape[axis], source.shape[axis]
            message = f"batch axis {axis} has the length {{}} in x, but {{}} in the memory"
            source = require_lengths(source, m == n, message, m, n)
        if paddings is not None:
            paddings = pg.asarray(paddings)
            if paddings.ndim != source.ndim - 1:
                raise pg.ShapeError(f"{paddings} needs the axes of {source} but for the last.")
            flat = _fold_axes(match_lengths(paddings, source, "paddings")[..., None], over)[..., 0]
            real = padding_mask(flat, flat if memory is None else None)
            mask = real if mask is None else real & mask
        query, key, value = self._project(params, _fold_axes(x, over), _fold_axes(source, over))
        y = self._attend(params, query, key, value, mask=mask, bias=bias, causal=causal, rng=rng)
        return _unfold_axes(y, x, over)

    def init_cache(
        self, batch_size: ArrayLike, capacity: ArrayLike, dtype: DTypeLike = "float32"
    ) -> KeyValueCache:
        """An empty cache, as nodes, with room for `capacity` positions in each row."""
        empty = pg.zeros((batch_size, self.heads, capacity, self.width // self.heads), dtype)
        return KeyValueCache(empty, empty, pg.zeros((batch_size,), "int64"))

    def decode(
        self, params: Params, x: ArrayLike, cache: KeyValueCache, *, lengths: ArrayLike = None
    ) -> tuple[Node, KeyValueCache]:
        """Causal self attention for the positions `x` that follow those in the cache.

        `x` is (batch, length, width), and `lengths` says how many of each row's positions are not
        padding. Returns the output at the new positions, and the cache with them in it.
        """
        x = pg.asarray(x)
        _sequence_axes(x, x, None)
        slots, (query, key, value) = Slots.following(cache, x, lengths), self._project(params, x, x)
        new = append_to_cache(cache, key, value, slots)
        positions = pg.where(slots.kept, slots.places, -1)
        mask = pg.arange(new.keys.shape[2]) <= positions[:, None, :, None]
        key, value = (pg.swapaxes(held, 1, 2) for held in (new.keys, new.values))
        return slots.require_fit(self._attend(params, query, key, value, mask=mask)), new

    def _project(self, params: Params, x: Node, memory: Node) -> list[Node]:
        by_head = self.heads, self.width // self.heads
        return [
            pg.reshape(self._parts[name](params[name], source), (*source.shape[:2], *by_head))
            for name, source in (("query", x), ("key", memory), ("value", memory))
        ]

    def _attend(self, params: Params, *operands: Node, **options: Any) -> Node:
        options |= {"dropout": self.dropout, "block_size": self.block_size}
        y = pg.nn.dot_product_attention(*operands, split_heads=self.split_heads, **options)
        return self._parts["output"](params["output"], pg.reshape(y, (*y.shape[:2], self.width)))


def _sequence_axes(x: Node, memory: Node, axes: int | Sequence[int] | None) -> tuple[int, ...]:
    if axes is None and x.ndim != 3:
        raise pg.ShapeError(
            f"Attention needs the axes (batch, length, width), but got {x}. For another rank, say "
            "which axes= to attend over."
        )
    if memory.ndim != x.ndim:
        raise pg.ShapeError(f"The memory must have as many axes as {x}, but is {memory}.")
    over = tuple(k + x.ndim * (k < 0) for k in np.atleast_1d(1 if axes is None else axes).tolist())
    if not over or len(set(over) & set(range(x.ndim - 1))) < len(over):
        raise pg.ShapeError(f"axes must name some axes of {x} other than the last, not {axes}.")
    return over


def _places(x: Node, over: tuple[int, ...]) -> range:
    """The positions just before the last axis, to which the axes `over` are moved."""
    return range(x.ndim - 1 - len(over), x.ndim - 1)


def _fold_axes(x: Node, over: tuple[int, ...]) -> Node:
    """(batch, length, width), with the axes `over` as the length."""
    if x.ndim == 3 and over == (1,):
        return x
    places = _places(x, over)
    x = pg.moveaxis(x, over, places)
    lengths = x.shape[: places.start], x.shape[places.start : -1], x.shape[-1:]
    return pg.reshape(x, [math.prod(group) for group in lengths])


def _unfold_axes(y: Node, like: Node, over: tuple[int, ...]) -> Node:
    places = _places(like, over)
    shape = pg.moveaxis(like, over, places).shape[:-1]
    return pg.moveaxis(pg.reshape(y, (*shape, y.shape[-1])), places, over)


# The cache


_FULL = "the cache is full: {} positions are needed, and it has room for {}"


class KeyValueCache(NamedTuple):
    """A buffer of a fixed size, so that it can be the carry of a loop.

    Attributes:
        keys: (batch, heads, capacity, depth).
        values: Of the same shape.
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
        return self._replace(lengths=pg.where(match_lengths(rows, lengths, "rows"), 0, lengths))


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
        """The slots for `x`, of which the first `lengths` positions in each row are not padding."""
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

    def require_fit(self, x: Node) -> Node:
        """`x`, if the new positions fit. Where no error can be raised, floats become NaN."""
        x = pg.require(
            x, self.possible, "lengths must not be negative, or exceed the positions given"
        )
        needed = pg.max(self.lengths)
        return pg.require(x, needed <= self.capacity, _FULL, needed, self.capacity)


def append_to_cache(cache: KeyValueCache, key: Node, value: Node, slots: Slots) -> KeyValueCache:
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
        old.at[where].set(slots.require_fit(pg.where(kept, new, old[where])))
        for old, new in ((keys, key), (values, value))
    )
    return KeyValueCache(keys, values, slots.require_fit(slots.lengths))
