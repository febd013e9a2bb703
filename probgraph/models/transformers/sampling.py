"""Choosing tokens from logits, one after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.numpy.manipulation import checked_labels
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.identity import require, require_lengths
from probgraph.core.solvers.common import require_count
from probgraph.distributions.numerics import variates
from probgraph.distributions.streams import RandomStream


class Generated(NamedTuple):
    """The new tokens, without the prompts.

    Attributes:
        tokens: (batch, steps). A row that has ended is filled with the end token.
        lengths: (batch,), each row's number of tokens, up to and including its end token.
    """

    tokens: ArrayLike
    lengths: ArrayLike


def sample_tokens(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    rng: RandomStream | None = None,
) -> Node:
    """A draw from softmax(logits / temperature) over the `top_k` likeliest, along the last axis.

    It is argmax(logits + temperature g) for Gumbel noise g, so a temperature of 0 is the greedy
    choice, which needs no `rng`. Logits that are NaN are an error, or give -1 where none can be
    raised.
    """
    (logits,) = promote(logits, inexact=True)
    temperature = pg.astype(temperature, logits.dtype)
    if temperature.ndim or not logits.ndim:
        raise pg.ShapeError(f"Expected logits and a scalar, but got {logits} and {temperature}.")
    valid = (temperature >= 0) & pg.isfinite(temperature)
    temperature = require(temperature, valid, "the temperature must be finite, and not negative")
    usable = pg.all(pg.isfinite(pg.max(logits, -1))) & ~pg.any(pg.isnan(logits))
    logits = require(logits, usable, "no token can be chosen: the logits are NaN or infinite")
    if top_k is not None:
        require_count("top_k", top_k)
        count, message = logits.shape[-1], "there is no top_k of {} among {} tokens"
        logits = require_lengths(logits, top_k <= count, message, top_k, count)
    if known_value(temperature) == 0:
        return pg.where(usable, pg.argmax(logits, -1), -1)
    if rng is None:
        raise ValueError("A temperature other than 0 needs rng=, a pg.RandomStream.")
    logits, ids = (logits, None) if top_k is None else pg.top_k(logits, top_k)
    best = pg.argmax(logits + temperature * variates.gumbel(rng, logits.shape, logits.dtype), -1)
    best = best if ids is None else pg.take_along_axis(ids, best[..., None], -1)[..., 0]
    return pg.where(usable & valid, best, -1)


def generate_from(
    logits: Node,
    cache: Any,
    step: Callable[[Node, Any], tuple[Node, Any]],
    steps: int,
    end_token: int | None,
    **choice: Any,
) -> Generated:
    """Choose from the logits, and get the next by `step(tokens, cache)`, until every row ends."""
    batch, count = logits.shape
    end = -1 if end_token is None else checked_labels(end_token, count, "end token")

    def goes_on(state: tuple[Any, ...]) -> Node:
        t, last, *_ = state
        return (t < steps) & pg.any(last != end)

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        t, last, (tokens, lengths), cache = state
        logits, cache = step(last, cache)
        new = pg.where(last == end, last, sample_tokens(logits, **choice))
        return t + 1, new, Generated(tokens.at[t].set(new), lengths + (last != end)), cache

    first = sample_tokens(logits, **choice)
    found = Generated(pg.full((steps, batch), end, "int64").at[0].set(first), pg.ones_like(first))
    tokens, lengths = pg.while_loop(goes_on, advance, (1, first, found, cache))[2]
    return Generated(tokens.T, lengths)
