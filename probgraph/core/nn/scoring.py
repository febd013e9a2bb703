"""The sums of attention, with all the scores held at once. Heads come before positions here."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probgraph.core.graph.node import Node
from probgraph.core.nn.dropout import dropped
from probgraph.core.primitives import reductions
from probgraph.core.primitives.contraction import contract
from probgraph.core.primitives.elementwise import GUARD, exp, logical_and, masked, where
from probgraph.core.primitives.identity import stop_gradient
from probgraph.core.primitives.shapes import expand_dims


class Scoring(NamedTuple):
    """What turns products of queries and keys into weights.

    Attributes:
        allowed: Booleans that broadcast to (batch, heads, queries, keys), or None for all true.
        bias: Floats that broadcast likewise. It comes with `allowed`, which is false at its -inf.
        rate: That of dropout.
        noise: The random key of dropout.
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

    def dropped(self, weights: Node) -> Node:
        return dropped(weights, self.rate, self.noise)

    def weigh(self, weights: Node, value: Node) -> tuple[Node, Node]:
        """The weighted sum of the values, and the sum of the weights."""
        weighted = contract(self.dropped(weights), "bhqk", value, "bhkd", "bhqd")
        return weighted, reductions.sum(weights, 3, keepdims=True)

    def sums(self, query: Node, key: Node, value: Node) -> tuple[Node, Node]:
        """Two sums whose ratio is the attention. Dividing last spares a pass over the scores."""
        scores = self.scores(query, key)
        return self.weigh(exp_below(scores, reductions.max(scores, 3, keepdims=True)), value)


def exp_below(scores: Node, top: Node) -> Node:
    """exp(scores - top), and 0 if both are -inf. `top` cancels in a ratio, so it is a constant."""
    top = stop_gradient(top)
    return exp(scores - where(top == -np.inf, 0, top))


def with_four_axes(x: Node) -> Node:
    return expand_dims(x, range(4 - x.ndim)) if x.ndim < 4 else x
