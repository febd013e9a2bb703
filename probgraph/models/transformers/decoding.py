"""Decoding tokens with a cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.primitives.identity import require
from probgraph.core.solvers.common import require_count
from probgraph.distributions.streams import RandomStream
from probgraph.models.attention import KeyValueCache
from probgraph.models.attention.cache import Slots
from probgraph.models.attention.rows import as_counts, as_ids
from probgraph.models.attention.segments import filled
from probgraph.models.layers import Params
from probgraph.models.transformers.base import TokenModel
from probgraph.models.transformers.losses import TokenLoss, next_token_loss
from probgraph.models.transformers.sampling import Generated, generate_from
from probgraph.models.transformers.tokens import Tokens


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
        logits = self._logits(params, filled(vectors, inputs.paddings))
        return next_token_loss(logits, given, weights)

    def _advance(
        self, params: Params, tokens: ArrayLike, cache: DecoderCache, lengths: Any, **memory: Any
    ) -> tuple[Node, DecoderCache]:
        """The vectors of new tokens, and the cache with them in it."""
        self._check(params)
        ids, held = as_ids(tokens, "tokens"), pg.asarray(cache.tokens)
        slots = Slots.following(cache.layers[0], ids, lengths)
        rows, places = slots.rows, slots.checked(slots.places)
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
            counts = require(counts, needed <= self.max_length, message, needed, self.max_length)
        dtype = np.result_type(*(x.dtype for x in jax.tree.leaves(params)))
        cache = self.init_cache(prompts.shape[0], prompts.shape[1] + steps - 1, dtype)
        vectors, cache = self._advance(params, prompts, cache, counts, **memory)
        last = vectors[pg.arange(prompts.shape[0]), counts - 1]
        last = require(last, pg.all(counts > 0), "each prompt needs at least one token")

        def step(tokens: Node, cache: DecoderCache) -> tuple[Node, DecoderCache]:
            vectors, cache = self._advance(params, tokens[:, None], cache, None, **memory)
            return self._logits(params, vectors[:, 0]), cache

        return generate_from(self._logits(params, last), cache, step, steps, **choice)
