"""Softmax policies over actions, some of which may be ruled out.

An action is ruled out where `action_mask` is false or its logit is -inf. Its logit then has no
effect, whatever it is, and a derivative of zero.
"""

from __future__ import annotations

import math

from probgraph import core as pg
from probgraph.core import Node
from probgraph.distributions.streams import RandomStream
from probgraph.models.checks import (
    ArrayLike,
    as_floats,
    as_indices,
    match_flags,
    require_axes,
    require_flags,
)


def policy_entropy(logits: ArrayLike, *, action_mask: ArrayLike = None) -> Node:
    """-sum(p log p) over the last axis. It is zero where every action is ruled out."""
    log_p, allowed = log_policy(logits, action_mask)
    return -pg.sum(pg.where(allowed, pg.exp(log_p) * log_p, 0), -1)


def sample_actions(
    rng: RandomStream, logits: ArrayLike, *, action_mask: ArrayLike = None
) -> tuple[Node, Node]:
    """An action for each row of logits, (..., actions), and its log probability.

    If a row has no action to draw, that is an error, or -1 and NaN where none can be raised.
    """
    if not isinstance(rng, RandomStream):
        raise TypeError(
            f"rng must be a pg.RandomStream, not {rng!r}. A function from pg.to_jax takes a JAX "
            "key as key=."
        )
    log_p, allowed = log_policy(logits, action_mask)
    has_choice, is_number = pg.all(pg.any(allowed, -1)), ~pg.any(pg.isnan(log_p))
    message = "an action is wanted in a state where every action is ruled out"
    log_p = pg.require(log_p, has_choice, message)
    log_p = pg.require(log_p, is_number, "nothing can be drawn from logits that are NaN or +inf")
    gumbel = -pg.log(-pg.log(rng.random(log_p.shape, log_p.dtype)))
    actions = pg.argmax(log_p + gumbel, -1)
    return pg.where(has_choice & is_number, actions, -1), take_unchecked(log_p, actions)


def allowed_actions(scores: Node, name: str, action_mask: ArrayLike) -> Node:
    allowed = scores != -math.inf
    if action_mask is None:
        return allowed
    return allowed & match_flags(action_mask, "action_mask", scores, name)


def log_policy(logits: ArrayLike, action_mask: ArrayLike) -> tuple[Node, Node]:
    """log softmax over the allowed actions, and which those are. A row with none is uniform."""
    (logits,) = as_floats(require_axes(logits, "logits", "actions"))
    allowed = allowed_actions(logits, "logits", action_mask)
    logits = require_flags(logits, action_mask=action_mask)
    filler = pg.where(pg.any(allowed, -1, keepdims=True), -math.inf, 0.0)
    return pg.nn.log_softmax(pg.where(allowed, logits, pg.astype(filler, logits.dtype))), allowed


def at_actions(scores: Node, actions: Node) -> Node:
    """scores[..., action]. Where no error can be raised, an action out of range reads NaN."""
    count = scores.shape[-1]
    actions = as_indices(actions, count, "chosen action")
    return pg.where(actions < count, take_unchecked(scores, actions), math.nan)


def take_unchecked(scores: Node, places: Node) -> Node:
    """scores[..., place], for places that are known to be in range. No check is compiled."""
    return pg.sum(pg.where(places[..., None] == pg.arange(scores.shape[-1]), scores, 0), -1)
