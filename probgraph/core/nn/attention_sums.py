"""The two sums whose ratio is attention, from all the scores at once or block by block.

Arrays here have the axes (batch, heads, length, depth). In blocks, the forward pass keeps a running
maximum (Rabe and Staats 2021), and the backward pass computes each block's scores again (Dao et al.
2022). A mask or a bias that is an elementwise formula, such as `ids[:, None] == ids`, is evaluated
block by block too, so that it is never held whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.autodiff.derivatives import vjp
from probgraph.core.control_flow.loop import Steps
from probgraph.core.control_flow.tracing import run_loop
from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_length, substitute
from probgraph.core.nn.layers import apply_dropout
from probgraph.core.numpy.indexing import with_length
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import contract
from probgraph.core.primitives.creation import full, ones, zeros, zeros_like
from probgraph.core.primitives.custom_gradient import custom_gradient
from probgraph.core.primitives.elementwise import (
    GUARD,
    clip,
    exp,
    logical_and,
    masked,
    maximum,
    minimum,
    where,
)
from probgraph.core.primitives.identity import stop_gradient
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.random import FoldIn
from probgraph.core.primitives.shapes import (
    broadcast_to,
    concatenate,
    expand_dims,
    moveaxis,
    reshape,
)


class Scoring(NamedTuple):
    """The mask, bias and dropout that turn products of queries and keys into weights.

    Attributes:
        allowed: Booleans that broadcast to (batch, heads, queries, keys), or None for all true.
        bias: Floats that broadcast likewise. It comes with `allowed`, which is false at its -inf.
        rate: The probability that a weight is dropped.
        noise: The random key of dropout, or None for no dropout.
    """

    allowed: Node | None
    bias: Node | None
    rate: float
    noise: Node | None

    @classmethod
    def of(
        cls, conditions: Sequence[Node], bias: Node | None, rate: float, noise: Node | None
    ) -> Scoring:
        allowed = functools.reduce(logical_and, conditions) if conditions else None
        return cls(allowed, bias, rate, noise)

    def in_use(self) -> tuple[Node, Node]:
        """Which queries see some key, and which keys are seen: each (batch, heads, length, 1)."""
        assert self.allowed is not None
        allowed = with_four_axes(self.allowed)
        return reductions.any(allowed, 3)[..., None], reductions.any(allowed, 2)[..., None]

    def scores(self, query: Node, key: Node) -> Node:
        """(batch, heads, queries, keys), and -inf where that is not allowed."""
        scores = contract(query, "bhqd", key, "bhkd", "bhqk")
        if self.allowed is None:
            return scores
        scores = scores if self.bias is None else scores + masked(self.allowed, self.bias)
        # The weight there is zero, and so is its derivative, with no mask to carry backwards.
        return GUARD(self.allowed, scores, -np.inf)

    def drop(self, weights: Node) -> Node:
        return apply_dropout(weights, self.rate, self.noise)

    def weigh(self, weights: Node, value: Node) -> tuple[Node, Node]:
        """The weighted sum of the values, and the sum of the weights."""
        weighted = contract(self.drop(weights), "bhqk", value, "bhkd", "bhqd")
        return weighted, reductions.sum(weights, 3, keepdims=True)

    def sums(self, query: Node, key: Node, value: Node) -> tuple[Node, Node]:
        """Two sums whose ratio is the attention. Dividing last spares a pass over the scores."""
        scores = self.scores(query, key)
        return self.weigh(shifted_exp(scores, reductions.max(scores, 3, keepdims=True)), value)


def shifted_exp(scores: Node, top: Node) -> Node:
    """exp(scores - top), and 0 if both are -inf. `top` cancels in a ratio, so it is a constant."""
    top = stop_gradient(top)
    return exp(scores - where(top == -np.inf, 0, top))


def with_four_axes(x: Node) -> Node:
    return expand_dims(x, range(4 - x.ndim)) if x.ndim < 4 else x


class _Axis(NamedTuple):
    """`length` positions, in `blocks` blocks of `size`."""

    length: Any
    size: Node
    blocks: Node

    @classmethod
    def of(cls, length: Any, max_size: int) -> _Axis:
        """The blocks are as even as can be, which leaves the least to pad."""
        blocks = maximum((length + max_size - 1) // max_size, 1)
        return cls(length, maximum((length + blocks - 1) // blocks, 1), blocks)

    @property
    def padding(self) -> Node:
        return self.blocks * self.size - self.length

    def split(self, x: Node, axis: int) -> Node:
        """`x` with a new first axis of blocks. An axis that broadcasts makes one block for all."""
        if x.type.shape[axis] == 1:
            return x[None]
        x = broadcast_to(x, with_length(x.shape, axis, self.length))
        if known_length(self.padding) != 0:
            x = concatenate([x, zeros(with_length(x.shape, axis, self.padding), x.dtype)], axis)
        shape = (*x.shape[:axis], self.blocks, self.size, *x.shape[axis + 1 :])
        return moveaxis(reshape(x, shape), axis, 0)

    def join(self, x: Node) -> Node:
        """(blocks, batch, heads, size, depth) -> (batch, heads, length, depth)."""
        _, batch, heads, _, depth = x.shape
        whole = reshape(moveaxis(x, 0, 2), (batch, heads, self.blocks * self.size, depth))
        return whole[:, :, : self.length]


class Blockwise:
    """The methods `in_use` and `sums` of a `Scoring`, in memory that is linear in the length."""

    def __init__(self, scoring: Scoring, queries: Any, keys: Any, size: int, causal: bool) -> None:
        self.rows, self.columns, self.causal = _Axis.of(queries, size), _Axis.of(keys, size), causal
        # These are padded with False, which masks the padding of the last blocks.
        edges = [(self.rows, (queries, 1)), (self.columns, (keys,))]
        real = [ones(shape, bool) for axis, shape in edges if known_length(axis.padding) != 0]
        conditions = real if scoring.allowed is None else [scoring.allowed, *real]
        self.scoring = Scoring.of(conditions, *scoring[1:])
        self.operands = _operands([x for x in self.scoring[:2] if x is not None])
        self.tiles = [
            self.rows.split(self.columns.split(with_four_axes(x), 3), 3) for x in self.operands
        ]

    def in_use(self) -> tuple[Node, Node]:
        assert self.scoring.allowed is not None
        leading = with_four_axes(self.scoring.allowed).shape[:2]

        def step(i: Node, j: Node, sees: Node, is_seen: Node) -> list[Node]:
            by_query, by_key = self._block(_blocks_at(self.tiles, i, j), i, j).in_use()
            return [sees.at[i].add(by_query), is_seen.at[j].add(by_key)]

        starts = [
            zeros((x.blocks, *leading, x.size, 1), "int32") for x in (self.rows, self.columns)
        ]
        sees, is_seen = self._for_each_block(step, starts)
        return self.rows.join(sees) > 0, self.columns.join(is_seen) > 0

    def sums(self, query: Node, key: Node, value: Node) -> tuple[Node, Node]:
        blocks = self.rows.split(query, 2), self.columns.split(key, 2), self.columns.split(value, 2)
        found = self.rows.join(custom_gradient(self._forward, self._backward)(*blocks, *self.tiles))
        return found[..., :-2], found[..., -2:-1]

    def _forward(self, query: Node, key: Node, value: Node, *tiles: Node) -> Node:
        """The weighted sum, the sum of the weights and the largest score, along the last axis."""

        def step(i: Node, j: Node, weighted: Node, total: Node, top: Node) -> list[Node]:
            block = self._block(_blocks_at(tiles, i, j), i, j)
            scores = block.scores(query[i], key[j])
            new_top = maximum(top[i], reductions.max(scores, 3, keepdims=True))
            shrink = shifted_exp(top[i], new_top)
            terms = block.weigh(shifted_exp(scores, new_top), value[j])
            sums = [x.at[i].set(shrink * x[i] + y) for x, y in zip((weighted, total), terms)]
            return [*sums, top.at[i].set(new_top)]

        shape, dtype = query.shape[:-1], query.dtype
        starts = [zeros((*shape, depth), dtype) for depth in (value.shape[-1], 1)]
        lowest = full((*shape, 1), -np.inf, dtype)
        return concatenate(self._for_each_block(step, [*starts, lowest]), -1)

    def _backward(
        self, g: Node, found: Node, query: Node, key: Node, value: Node, *tiles: Node
    ) -> list[Node]:
        g_weighted, g_total, top = g[..., :-2], g[..., -2:-1], found[..., -1:]

        def step(i: Node, j: Node, g_query: Node, g_key: Node, g_value: Node, *rest: Node) -> Any:
            parts = _blocks_at(tiles, i, j)
            block = self._block(parts, i, j)
            weights = shifted_exp(block.scores(query[i], key[j]), top[i])
            g_weights = block.drop(contract(g_weighted[i], "bhqd", value[j], "bhkd", "bhqk"))
            g_scores = weights * (g_weights + g_total[i])
            by_value = contract(block.drop(weights), "bhqk", g_weighted[i], "bhqd", "bhkd")
            return [
                g_query.at[i].add(contract(g_scores, "bhqk", key[j], "bhkd", "bhqd")),
                g_key.at[j].add(contract(g_scores, "bhqk", query[i], "bhqd", "bhkd")),
                g_value.at[j].add(by_value),
                *(
                    _add_through_bias(x, _block_index(x, i, j), block, part, g_scores)
                    for x, part in zip(rest, parts)
                ),
            ]

        return self._for_each_block(step, [zeros_like(x) for x in (query, key, value, *tiles)])

    def _block(self, parts: Sequence[Node], i: Node, j: Node) -> Scoring:
        """The scoring of one block, from that block of each operand."""
        given = dict(zip(self.operands, parts))
        allowed, bias, rate, noise = self.scoring
        allowed, bias = (x if x is None else substitute([x], given)[0] for x in (allowed, bias))
        noise = noise if noise is None else FoldIn()(FoldIn()(noise, i), j)
        return Scoring(allowed, bias, rate, noise)

    def _for_each_block(self, step: Callable[..., list[Node]], states: list[Node]) -> list[Node]:
        """`states = step(i, j, *states)` for each block, skipping any that a causal mask hides."""
        rows, columns = self.rows, self.columns

        def row(i: Node, states: list[Node], _: object) -> tuple[list[Node], list[Node], None]:
            stop = columns.blocks
            if self.causal:
                seen = minimum((i + 1) * rows.size, rows.length) + columns.length - rows.length
                stop = clip((seen + columns.size - 1) // columns.size, 0, stop)
            steps = Steps.between(0, stop, columns.blocks)
            return run_loop(lambda j, now, _: (step(i, j, *now), [], None), steps, states), [], None

        return run_loop(row, Steps.counting(rows.blocks), states)


def _operands(formulas: Sequence[Node]) -> list[Node]:
    """The operands from which elementwise ops compute these (queries, keys) arrays."""

    def is_operand(x: Node) -> bool:
        is_square = x.ndim > 1 and 1 not in x.type.shape[-2:]
        return not (is_square and isinstance(x.op, Elementwise | Cast))

    order = toposort(formulas, stop=is_operand)
    return [x for x in order if is_operand(x) and (x.ndim or not x.is_constant)]


def _block_index(tiles: Node, i: Node, j: Node) -> tuple[Node, ...]:
    return tuple(as_node(0) if n == 1 else t for t, n in zip((i, j), tiles.type.shape))


def _blocks_at(tiles: Sequence[Node], i: Node, j: Node) -> list[Node]:
    return [x[_block_index(x, i, j)] for x in tiles]


def _add_through_bias(total: Node, place: Any, block: Scoring, part: Node, g_scores: Node) -> Node:
    """Add the cotangent of `part`, one block of an operand of the bias, to its `total`."""
    if block.bias is None or not part.type.is_inexact:
        return total
    assert block.allowed is not None
    bias = broadcast_to(block.bias, g_scores.shape)
    return total.at[place].add(vjp(bias, part, masked(block.allowed, g_scores)))
