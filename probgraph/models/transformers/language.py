"""The encoder, the causal and masked language models, and the encoder-decoder.

Tokens are integers, (batch, length). `paddings`, `segment_ids` and `weights` have the same shape.
Each run of equal segment ids is a sequence of its own. Padding may stand anywhere, and neither its
token nor its segment id is read. `rng=` turns dropout on.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from probgraph import core as pg
from probgraph.core import Node
from probgraph.distributions.streams import RandomStream
from probgraph.models.attention.masks import (
    as_ids,
    as_paddings,
    as_rows,
    forward_fill,
    match_lengths,
    segment_mask,
    segment_numbers,
)
from probgraph.models.checks import ArrayLike, check_sizes
from probgraph.models.layers import Params
from probgraph.models.transformers.base import TokenModel
from probgraph.models.transformers.decoding import Decoder, DecoderCache, Generated
from probgraph.models.transformers.tokens import TokenLoss, Tokens, token_loss


class Encoder(TokenModel):
    """A vector for each token, which attends to its whole sequence.

    Its sizes are those of `TokenModel`.
    """

    def _parts(self) -> dict[str, Any]:
        return {
            "embedding": self._embedding(self.vocab_size),
            "transformer": self._stack(self.layers),
        }

    def __call__(
        self,
        params: Params,
        tokens: ArrayLike,
        *,
        paddings: ArrayLike = None,
        segment_ids: ArrayLike = None,
        rng: RandomStream | None = None,
    ) -> Node:
        """(batch, length, width)."""
        return self._vectors(params, Tokens.of(tokens, paddings, segment_ids), rng)


class CausalLanguageModel(Decoder):
    """The distribution of each token given those before it, as in GPT-2.

    Its sizes are those of `TokenModel`.
    """

    def _parts(self) -> dict[str, Any]:
        return {
            "embedding": self._embedding(self.vocab_size),
            "transformer": self._stack(self.layers),
            **self._softmax(self.vocab_size),
        }

    def __call__(
        self,
        params: Params,
        tokens: ArrayLike,
        *,
        paddings: ArrayLike = None,
        segment_ids: ArrayLike = None,
        rng: RandomStream | None = None,
    ) -> Node:
        """(batch, length, vocab_size): at each position, the logits of the token that follows."""
        given = Tokens.of(tokens, paddings, segment_ids)
        return self._logits(params, self._vectors(params, given, rng, causal=True))

    def loss(
        self,
        params: Params,
        tokens: ArrayLike,
        *,
        paddings: ArrayLike = None,
        segment_ids: ArrayLike = None,
        weights: ArrayLike = None,
        rng: RandomStream | None = None,
    ) -> TokenLoss:
        """The loss of each token but a sequence's first. A row may be `max_length` + 1 long."""
        return self._loss(params, Tokens.of(tokens, paddings, segment_ids), weights, rng)

    def decode(
        self, params: Params, tokens: ArrayLike, cache: DecoderCache, *, lengths: ArrayLike = None
    ) -> tuple[Node, DecoderCache]:
        """The logits at tokens that follow those in the cache, and the cache with them in it.

        `lengths`, (batch,), says how many of each row's new tokens are not padding.
        """
        vectors, cache = self._advance(params, tokens, cache, lengths)
        return self._logits(params, vectors), cache

    def generate(
        self,
        params: Params,
        prompts: ArrayLike,
        steps: int,
        *,
        lengths: ArrayLike = None,
        temperature: ArrayLike = 0.0,
        top_k: int | None = None,
        end_token: int | None = None,
        rng: RandomStream | None = None,
    ) -> Generated:
        """Up to `steps` tokens after each prompt, as a graph with one loop over the cache.

        Args:
            params: As from `init`.
            prompts: (batch, length), padded on the right.
            steps: The most new tokens for each row.
            lengths: (batch,), the lengths of the prompts, if they differ.
            temperature: As for `sample_tokens`, and so are `top_k` and `rng`. 0 is greedy.
            end_token: The token that ends a row. The loop stops when all have ended.
        """
        choice = {"temperature": temperature, "top_k": top_k, "end_token": end_token, "rng": rng}
        return self._generate(params, prompts, lengths, steps, {}, **choice)


class MaskedLanguageModel(TokenModel):
    """The distribution of hidden tokens given the rest, as in BERT.

    Its sizes are those of `TokenModel`.
    """

    @property
    def mask_token(self) -> int:
        """The id that hides a token. It comes after the vocabulary, and is never predicted."""
        return self.vocab_size

    def _parts(self) -> dict[str, Any]:
        return {
            "embedding": self._embedding(self.vocab_size + 1),
            "transformer": self._stack(self.layers),
            **self._softmax(self.vocab_size),
        }

    def __call__(
        self,
        params: Params,
        tokens: ArrayLike,
        *,
        paddings: ArrayLike = None,
        segment_ids: ArrayLike = None,
        rng: RandomStream | None = None,
    ) -> Node:
        """(batch, length, vocab_size): at each position, the logits of the token that was there."""
        vectors = self._vectors(params, Tokens.of(tokens, paddings, segment_ids), rng)
        return self._logits(params, vectors)[..., : self.vocab_size]

    def corrupt(
        self, rng: RandomStream, tokens: ArrayLike, *, rate: float = 0.15
    ) -> tuple[Node, Node]:
        """Inputs to learn from, and booleans for the tokens chosen, each with probability `rate`.

        Of those, 80% become the mask token, 10% a random one, and 10% stay (Devlin et al. 2019).
        """
        if not 0 < rate <= 1:
            raise ValueError(f"rate must be above 0 and at most 1, not {rate!r}.")
        ids = as_ids(tokens, "tokens")
        u = rng.random(ids.shape, "float32") / rate
        swapped = pg.where(u < 0.9, rng.integers(self.vocab_size, size=ids.shape), ids)
        return pg.where(u < 0.8, self.mask_token, swapped), u < 1

    def loss(
        self,
        params: Params,
        tokens: ArrayLike,
        inputs: ArrayLike,
        chosen: ArrayLike,
        *,
        paddings: ArrayLike = None,
        segment_ids: ArrayLike = None,
        weights: ArrayLike = None,
        rng: RandomStream | None = None,
    ) -> TokenLoss:
        """The loss of the `chosen` tokens given the `inputs`, which `corrupt` makes both of."""
        logits = self(params, inputs, paddings=paddings, segment_ids=segment_ids, rng=rng)
        scored = match_lengths(as_rows(chosen, "chosen tokens"), logits, "chosen tokens")
        if scored.dtype != bool:
            raise TypeError(f"chosen must be booleans, not {scored}. Pass numbers as weights=.")
        return token_loss(logits, Tokens.of(tokens, paddings, segment_ids), weights, scored)


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Decoder):
    """A causal language model of target tokens that also attends to a source (Vaswani 2017).

    A target starts with a token of your choice that is not predicted. In packed rows, a target
    attends to the source that has its segment id, which no other source of that row may have. The
    sizes are those of `TokenModel`, and these.

    Attributes:
        source_vocab_size: If given, the source has its own vocabulary and embedding.
        encoder_layers: The number of blocks in the encoder, if it is not `layers`.
    """

    source_vocab_size: int | None = None
    encoder_layers: int | None = None

    def __post_init__(self) -> None:
        check_sizes(self, optional=["source_vocab_size", "encoder_layers"])
        super().__post_init__()

    def _parts(self) -> dict[str, Any]:
        own = self.source_vocab_size
        return {
            **({"source_embedding": self._embedding(own)} if own else {}),
            "encoder": self._stack(self.encoder_layers or self.layers),
            "embedding": self._embedding(self.vocab_size),
            "transformer": self._stack(self.layers, cross_attention=True),
            **self._softmax(self.vocab_size),
        }

    def encode(
        self,
        params: Params,
        source: ArrayLike,
        *,
        paddings: ArrayLike = None,
        segment_ids: ArrayLike = None,
        rng: RandomStream | None = None,
    ) -> Node:
        """The memory that the decoder attends to, (batch, source length, width)."""
        names = "source_embedding" if self.source_vocab_size else "embedding", "encoder"
        return self._vectors(params, Tokens.of(source, paddings, segment_ids), rng, names)

    def __call__(
        self,
        params: Params,
        source: ArrayLike,
        tokens: ArrayLike,
        *,
        paddings: ArrayLike = None,
        segment_ids: ArrayLike = None,
        source_paddings: ArrayLike = None,
        source_segment_ids: ArrayLike = None,
        rng: RandomStream | None = None,
    ) -> Node:
        """(batch, length, vocab_size): at each target token, the logits of the next."""
        memory = self._memory(params, source, source_paddings, source_segment_ids, segment_ids, rng)
        given = Tokens.of(tokens, paddings, segment_ids)
        return self._logits(params, self._vectors(params, given, rng, causal=True, **memory))

    def loss(
        self,
        params: Params,
        source: ArrayLike,
        tokens: ArrayLike,
        *,
        paddings: ArrayLike = None,
        segment_ids: ArrayLike = None,
        source_paddings: ArrayLike = None,
        source_segment_ids: ArrayLike = None,
        weights: ArrayLike = None,
        rng: RandomStream | None = None,
    ) -> TokenLoss:
        """The loss of each target token but a sequence's first."""
        given = Tokens.of(tokens, paddings, segment_ids)
        ids = None if segment_ids is None else as_ids(segment_ids, "segment_ids")[:, :-1]
        memory = self._memory(params, source, source_paddings, source_segment_ids, ids, rng)
        return self._loss(params, given, weights, rng, **memory)

    def decode(
        self,
        params: Params,
        memory: ArrayLike,
        tokens: ArrayLike,
        cache: DecoderCache,
        *,
        lengths: ArrayLike = None,
        source_paddings: ArrayLike = None,
    ) -> tuple[Node, DecoderCache]:
        """As `CausalLanguageModel.decode`, given the memory from `encode`."""
        seen = {"memory": memory, "memory_paddings": source_paddings}
        vectors, cache = self._advance(params, tokens, cache, lengths, **seen)
        return self._logits(params, vectors), cache

    def generate(
        self,
        params: Params,
        source: ArrayLike,
        prompts: ArrayLike,
        steps: int,
        *,
        lengths: ArrayLike = None,
        source_paddings: ArrayLike = None,
        temperature: ArrayLike = 0.0,
        top_k: int | None = None,
        end_token: int | None = None,
        rng: RandomStream | None = None,
    ) -> Generated:
        """As `CausalLanguageModel.generate`. A prompt has at least the starting token."""
        memory = self._memory(params, source, source_paddings, None, None, None)
        choice = {"temperature": temperature, "top_k": top_k, "end_token": end_token, "rng": rng}
        return self._generate(params, prompts, lengths, steps, memory, **choice)

    def _memory(
        self,
        params: Params,
        source: ArrayLike,
        paddings: ArrayLike,
        source_ids: ArrayLike,
        target_ids: ArrayLike,
        rng: RandomStream | None,
    ) -> dict[str, Any]:
        if (source_ids is None) != (target_ids is None):
            raise ValueError("Give both segment_ids and source_segment_ids, or neither.")
        memory = self.encode(params, source, paddings=paddings, segment_ids=source_ids, rng=rng)
        packed = None
        if source_ids is not None:
            packed = segment_mask(target_ids, source_ids)
            message = "two sources in a row have one segment id, so a target would attend to both"
            memory = pg.require(memory, _are_distinct(source_ids, paddings), message)
        return {"memory": memory, "memory_paddings": paddings, "memory_mask": packed}


def _are_distinct(segment_ids: ArrayLike, paddings: ArrayLike) -> Node:
    """Whether no id has two runs in a row. If one has, sorting leaves fewer runs."""
    paddings = None if paddings is None else as_paddings(paddings)
    ids = forward_fill(as_ids(segment_ids, "source_segment_ids"), paddings)
    return pg.all(segment_numbers(ids)[:, -1] == segment_numbers(pg.sort(ids))[:, -1])
