"""Decoding with a cache, and choosing tokens from logits one after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from probgraph import core as pg
from probgraph.core import Node
from probgraph.core.runtime.arguments import require_count
from probgraph.distributions.streams import RandomStream
from probgraph.models.attention import KeyValueCache
from probgraph.models.attention.masks import as_counts, as_ids, forward_fill
from probgraph.models.attention.multi_head import Slots
from probgraph.models.checks import ArrayLike, as_floats, as_indices, require_lengths
from probgraph.models.layers import Params
from probgraph.models.transformers.base import TokenModel
from probgraph.models.transformers.tokens import TokenLoss, Tokens, next_token_loss


class DecoderCache(NamedTuple):
    """What a decoder keeps of the tokens so far.

    Attributes:
        layers: A `KeyValueCache` for each block.
        tokens: (batch, capacity), from which the n-grams are read.
    """

    layers: tuple[KeyValueCache, ...]
    tokens: ArrayLike

    @property
    def lengths(self) -> ArrayLike:
        """(batch,), how many tokens each row holds."""
        return self.layers[0].lengths

    def reset(self, rows: ArrayLike) -> DecoderCache:
        """As `KeyValueCache.reset`, for every layer."""
        return self._replace(layers=tuple(layer.reset(rows) for layer in self.layers))


class Decoder(TokenModel):
    """The base of the models that decode with a cache."""

    def init_cache(
        self, batch_size: ArrayLike, capacity: ArrayLike = None, dtype: DTypeLike = "float32"
    ) -> DecoderCache:
        """An empty cache, as nodes, with room for `capacity` tokens, or else `max_length`."""
        capacity = self.max_length if capacity is None else capacity
        layers = self._parts()["transformer"].init_cache(batch_size, capacity, dtype)
        return DecoderCache(layers, pg.zeros((batch_size, capacity), "int64"))

    def _loss(
        self, params: Params, given: Tokens, weights: Any, rng: RandomStream | None, **memory: Any
    ) -> TokenLoss:
        inputs = given.without_last()
        vectors = self._vectors(params, inputs, rng, causal=True, **memory)
        # A token that follows padding is predicted from the last one before that.
        logits = self._logits(params, forward_fill(vectors, inputs.paddings))
        return next_token_loss(logits, given, weights)

    def _advance(
        self, params: Params, tokens: ArrayLike, cache: DecoderCache, lengths: Any, **memory: Any
    ) -> tuple[Node, DecoderCache]:
        """The vectors of new tokens, and the cache with them in it."""
        self._check(params)
        ids, held = as_ids(tokens, "tokens"), pg.asarray(cache.tokens)
        slots = Slots.following(cache.layers[0], ids, lengths)
        rows, places = slots.rows, slots.require_fit(slots.places)
        held = held.at[rows, places].set(pg.where(slots.kept, ids, held[rows, places]))
        ids, positions = pg.where(slots.kept, ids, 0), pg.where(slots.kept, places, 0)
        parts = self._parts()
        x = parts["embedding"](
            params["embedding"], ids, positions, lambda n: held[rows, pg.maximum(positions - n, 0)]
        )
        y, layers = parts["transformer"].decode(
            params["transformer"], x, cache.layers, lengths=lengths, **memory
        )
        return y, DecoderCache(layers, held)

    def _generate(
        self,
        params: Params,
        prompts: ArrayLike,
        lengths: ArrayLike,
        steps: int,
        memory: dict[str, Any],
        **choice: Any,
    ) -> Generated:
        require_count("steps", steps)
        prompts = as_ids(prompts, "prompts")
        counts = as_counts(lengths, prompts)
        if self.positions == "learned":
            needed = pg.max(counts) + steps - 1  # the last token is never read
            message = "a prompt and the steps need {} positions, but the model's max_length is {}"
            counts = pg.require(counts, needed <= self.max_length, message, needed, self.max_length)
        dtype = np.result_type(*(x.dtype for x in jax.tree.leaves(params)))
        cache = self.init_cache(prompts.shape[0], prompts.shape[1] + steps - 1, dtype)
        vectors, cache = self._advance(params, prompts, cache, counts, **memory)
        last = vectors[pg.arange(prompts.shape[0]), counts - 1]
        last = pg.require(last, pg.all(counts > 0), "each prompt needs at least one token")

        def step(tokens: Node, cache: DecoderCache) -> tuple[Node, DecoderCache]:
            vectors, cache = self._advance(params, tokens[:, None], cache, None, **memory)
            return self._logits(params, vectors[:, 0]), cache

        return generate_from(self._logits(params, last), cache, step, steps, **choice)


# Choosing tokens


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
    (logits,) = as_floats(logits)
    temperature = pg.astype(temperature, logits.dtype)
    if temperature.ndim or not logits.ndim:
        raise pg.ShapeError(f"Expected logits and a scalar, but got {logits} and {temperature}.")
    valid = (temperature >= 0) & pg.isfinite(temperature)
    temperature = pg.require(temperature, valid, "the temperature must be finite, and not negative")
    usable = pg.all(pg.isfinite(pg.max(logits, -1))) & ~pg.any(pg.isnan(logits))
    logits = pg.require(logits, usable, "no token can be chosen: the logits are NaN or infinite")
    if top_k is not None:
        require_count("top_k", top_k)
        count, message = logits.shape[-1], "there is no top_k of {} among {} tokens"
        logits = require_lengths(logits, top_k <= count, message, top_k, count)
    if pg.known_value(temperature) == 0:
        return pg.where(usable, pg.argmax(logits, -1), -1)
    if rng is None:
        raise ValueError("A temperature other than 0 needs rng=, a pg.RandomStream.")
    logits, ids = (logits, None) if top_k is None else pg.top_k(logits, top_k)
    gumbel = -pg.log(-pg.log(rng.random(logits.shape, logits.dtype)))
    best = pg.argmax(logits + temperature * gumbel, -1)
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
    end = -1 if end_token is None else as_indices(end_token, count, "end token")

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
