"""Rows of tokens, padded or packed, with their embedding and their cross-entropy."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.models.attention.masks import (
    as_ids,
    as_paddings,
    as_rows,
    forward_fill,
    match_lengths,
    positions_within,
    segment_mask,
    segment_numbers,
    sum_by_segment,
)
from probgraph.models.checks import ArrayLike, as_indices, require_lengths
from probgraph.models.layers import Embedding, Params, Seed, init_parts


class Tokens(NamedTuple):
    """Arrays of the shape (batch, length). Padding has the id 0, whatever it was given as.

    Attributes:
        segments: In each row, the sequences numbered from 0; or None if nothing is packed.
            Padding neither begins a sequence nor ends one.
    """

    ids: Node
    paddings: Node | None
    segments: Node | None

    @classmethod
    def of(cls, tokens: ArrayLike, paddings: ArrayLike, segment_ids: ArrayLike = None) -> Tokens:
        ids, segments = as_ids(tokens, "tokens"), None
        if paddings is not None:
            paddings = match_lengths(as_paddings(paddings), ids, "paddings")
            ids = pg.where(paddings, 0, ids)
        if segment_ids is not None:
            given = match_lengths(as_ids(segment_ids, "segment_ids"), ids, "segment_ids")
            segments = segment_numbers(forward_fill(given, paddings))
        return cls(ids, paddings, segments)

    def without_last(self) -> Tokens:
        """The tokens from which a next one is predicted."""
        length, message = self.ids.shape[1], "a row needs at least 2 tokens for a loss, not {}"
        whole = self._replace(ids=require_lengths(self.ids, length > 1, message, length))
        return Tokens._make(x if x is None else x[:, :-1] for x in whole)

    @property
    def positions(self) -> Node:
        """Each token's number within its sequence. It broadcasts to (batch, length)."""
        if self.paddings is None and self.segments is None:
            return pg.arange(self.ids.shape[1])
        segments = pg.zeros_like(self.ids) if self.segments is None else self.segments
        return positions_within(segments, self.paddings)

    @property
    def mask(self) -> Node | None:
        """The attention mask that keeps the sequences packed into a row apart."""
        return None if self.segments is None else segment_mask(self.segments)

    def earlier(self, steps: int) -> Node:
        """The id of the token that comes `steps` before each."""
        return forward_fill(self.ids, self.paddings, steps)


@dataclass(frozen=True)
class TokenEmbedding:
    """The sum of a token's vector, its position's, and those of the n-grams that end with it."""

    count: int
    width: int
    max_length: int
    positions: str
    ngram_buckets: int | None
    ngram_order: int

    def table(self, count: int) -> Embedding:
        return Embedding(count, self.width, scale=self.width**-0.5)

    @property
    def tables(self) -> dict[str, Embedding]:
        learned = self.max_length if self.positions == "learned" else None
        counts = {"tokens": self.count, "positions": learned, "ngrams": self.ngram_buckets}
        return {name: self.table(count) for name, count in counts.items() if count}

    def init(self, seed: Seed = None) -> Params:
        return init_parts(self.tables, seed)

    def __call__(
        self, params: Params, ids: Node, positions: Node, earlier: Callable[[int], Node]
    ) -> Node:
        x = self.tables["tokens"](params["tokens"], ids)
        if self.positions == "learned":
            needed = pg.max(positions) + 1
            message = "a sequence of {} tokens is longer than the model's max_length of {}"
            within = pg.require(
                positions, needed <= self.max_length, message, needed, self.max_length
            )
            x = x + self.tables["positions"](params["positions"], within)
        else:
            x = x + sinusoids(positions, self.width, x.dtype)
        if self.ngram_buckets:
            digest = _hash(pg.astype(ids, "uint32") + np.uint32(1))
            for steps in range(1, self.ngram_order):
                # 0 stands for what lies before the start of the sequence.
                before = pg.where(positions < steps, 0, earlier(steps) + 1)
                digest = _hash(digest + pg.astype(before, "uint32"))
                buckets = digest % np.uint32(self.ngram_buckets)
                x = x + self.tables["ngrams"](params["ngrams"], buckets)
        return x


def sinusoids(positions: Node, width: int, dtype: np.dtype) -> Node:
    """Entry 2i is sin(p / 10000^(2i / width)), and the next its cosine, scaled to a length of 1."""
    entries = np.arange(width)
    angles = positions[..., None] * 10000.0 ** (-(entries - entries % 2) / width)
    return pg.astype(pg.sin(angles + entries % 2 * math.pi / 2) * math.sqrt(2 / width), dtype)


def _hash(word: Node) -> Node:
    """A multiplicative hash. It is in 32 bits, so that JAX's precision makes no difference."""
    word = word * np.uint32(0x9E3779B1)  # a prime near 2³² over the golden ratio
    return word ^ (word // np.uint32(2**16))


# The loss


class TokenLoss(NamedTuple):
    """Negative log probabilities, in nats.

    Attributes:
        mean: The weighted average over all tokens, or 0 if they have no weight.
        weight: The sum of the weights, by which the means of several batches are averaged.
        per_token: (batch, length), each token's loss times its weight.
        per_sequence: (batch,), the sum over each row. For packed rows it is (batch, length), and
            column s has the sum over the row's sequence number s, or 0 if there are fewer.
    """

    mean: ArrayLike
    weight: ArrayLike
    per_token: ArrayLike
    per_sequence: ArrayLike


def token_loss(logits: Node, targets: Tokens, weights: ArrayLike, scored: Node) -> TokenLoss:
    """The loss of the `scored` tokens, each under the logits at its own place."""
    return _weighted_loss(_cross_entropy(logits, targets.ids), targets, weights, scored)


def next_token_loss(logits: Node, targets: Tokens, weights: ArrayLike) -> TokenLoss:
    """The loss of each token under the logits just before it. A sequence's first has none."""
    losses = _cross_entropy(logits, targets.ids[:, 1:])
    first = pg.zeros((losses.shape[0], 1), losses.dtype)
    return _weighted_loss(
        pg.concatenate([first, losses], 1), targets, weights, targets.positions > 0
    )


def _cross_entropy(logits: Node, ids: Node) -> Node:
    ids = as_indices(match_lengths(ids, logits, "targets"), logits.shape[-1], "token id")
    return pg.nn.cross_entropy(logits, ids)


def _weighted_loss(losses: Node, targets: Tokens, weights: ArrayLike, scored: Node) -> TokenLoss:
    if weights is None:
        weights = pg.ones_like(losses)
    weights = match_lengths(as_rows(weights, "weights"), losses, "weights")
    scored = scored if targets.paddings is None else scored & ~targets.paddings
    weights = pg.where(scored, pg.astype(weights, losses.dtype), 0)
    valid = pg.all((weights >= 0) & pg.isfinite(weights))
    weights = pg.require(weights, valid, "the weights must be finite, and not negative")
    per_token, weight = weights * losses, pg.sum(weights)
    if targets.segments is None:
        per_sequence = pg.sum(per_token, 1)
    else:
        per_sequence = sum_by_segment(per_token, targets.segments)
    return TokenLoss(pg.sum(per_token) / (weight + (weight == 0)), weight, per_token, per_sequence)
