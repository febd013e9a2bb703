"""The weighted cross-entropy of tokens."""

from __future__ import annotations

from typing import NamedTuple

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.identity import require
from probgraph.models.attention.rows import alike, by_position
from probgraph.models.attention.segments import sum_by_segment
from probgraph.models.checks import checked_ids
from probgraph.models.transformers.tokens import Tokens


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
    return _summed(_surprise(logits, targets.ids), targets, weights, scored)


def next_token_loss(logits: Node, targets: Tokens, weights: ArrayLike) -> TokenLoss:
    """The loss of each token under the logits just before it. A sequence's first has none."""
    losses = _surprise(logits, targets.ids[:, 1:])
    first = pg.zeros((losses.shape[0], 1), losses.dtype)
    return _summed(pg.concatenate([first, losses], 1), targets, weights, targets.positions > 0)


def _surprise(logits: Node, ids: Node) -> Node:
    ids = checked_ids(alike(ids, logits, "targets"), logits.shape[-1], "token id")
    return pg.nn.cross_entropy(logits, ids)


def _summed(losses: Node, targets: Tokens, weights: ArrayLike, scored: Node) -> TokenLoss:
    if weights is None:
        weights = pg.ones_like(losses)
    weights = alike(by_position(weights, "weights"), losses, "weights")
    scored = scored if targets.paddings is None else scored & ~targets.paddings
    weights = pg.where(scored, pg.astype(weights, losses.dtype), 0)
    valid = pg.all((weights >= 0) & pg.isfinite(weights))
    weights = require(weights, valid, "the weights must be finite, and not negative")
    per_token, weight = weights * losses, pg.sum(weights)
    if targets.segments is None:
        per_sequence = pg.sum(per_token, 1)
    else:
        per_sequence = sum_by_segment(per_token, targets.segments)
    return TokenLoss(pg.sum(per_token) / (weight + (weight == 0)), weight, per_token, per_sequence)
