"""What the transformers on tokens have in common."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from probgraph import core as pg
from probgraph.core import Node
from probgraph.distributions.streams import RandomStream
from probgraph.models.checks import check_names, check_sizes
from probgraph.models.layers import Params, Seed, dropout, init_parts
from probgraph.models.transformers.stack import Transformer
from probgraph.models.transformers.tokens import TokenEmbedding, Tokens


@dataclass(frozen=True)
class TokenModel:
    """The base of the transformers on tokens, which holds their sizes. Use one of its subclasses.

    Attributes:
        vocab_size: Token ids run from 0 to this, less one.
        width: The length of each token's vector.
        heads: The number of attention heads, which must divide the width.
        layers: The number of blocks.
        max_length: The number of positions that are learned. Sinusoids have no such limit.
        hidden: The width inside the feed-forward layers, 4 `width` by default.
        positions: "learned" or "sinusoidal".
        shared_embedding: Whether the softmax has the embedding's weights, or its own.
        ngram_buckets: If given, the n-grams that end at a token are hashed into a table of this
            many vectors, which are added to the token's.
        ngram_order: n runs from 2 to this.
        dropout: The dropout rate, in a call with `rng=`.
        block_size: If given, attention is blockwise, in memory that is linear in the length.
        split_heads: Whether to divide the heads among the `devices=` of the function or trainer.
        epsilon: The term that the layer norms add to the variance.
    """

    vocab_size: int
    _: KW_ONLY
    width: int = 128
    heads: int = 4
    layers: int = 2
    max_length: int = 256
    hidden: int | None = None
    positions: Literal["learned", "sinusoidal"] = "learned"
    shared_embedding: bool = True
    ngram_buckets: int | None = None
    ngram_order: int = 2
    dropout: float = 0.0
    block_size: int | None = None
    split_heads: bool = False
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        sizes = "vocab_size", "width", "heads", "layers", "max_length", "ngram_order"
        check_sizes(self, *sizes, optional=["hidden", "ngram_buckets"])
        if self.positions not in ("learned", "sinusoidal"):
            raise ValueError(f"positions is 'learned' or 'sinusoidal', not {self.positions!r}.")
        if self.ngram_order < 2:
            raise ValueError("ngram_order must be at least 2. For no n-grams, give no buckets.")
        self._parts()  # each checks its own sizes

    def init(self, seed: Seed = None) -> Params:
        """New parameters, as float32 arrays. With no seed they differ at each call."""
        return init_parts(self._parts(), seed)

    def _parts(self) -> dict[str, Any]:
        """The layers, by the names of their parameters."""
        raise TypeError("A TokenModel is only a base. Use one such as CausalLanguageModel.")

    def _check(self, params: Params) -> None:
        """Refuse the parameters of another model, of which some might go unused and unnoticed."""
        parts = self._parts()
        check_names(params, parts, self)
        for name, part in parts.items():
            if isinstance(part, TokenEmbedding):
                check_names(params[name], part.tables, self)

    def _embedding(self, count: int) -> TokenEmbedding:
        ngrams = self.ngram_buckets, self.ngram_order
        return TokenEmbedding(count, self.width, self.max_length, self.positions, *ngrams)

    def _stack(self, layers: int, cross_attention: bool = False) -> Transformer:
        names = "hidden", "dropout", "block_size", "split_heads", "epsilon"
        shared = {name: getattr(self, name) for name in names}
        return Transformer(
            self.width, self.heads, layers, cross_attention=cross_attention, **shared
        )

    def _softmax(self, count: int) -> dict[str, Any]:
        return {} if self.shared_embedding else {"softmax": self._embedding(count).table(count)}

    def _vectors(
        self,
        params: Params,
        tokens: Tokens,
        rng: RandomStream | None,
        names: tuple[str, str] = ("embedding", "transformer"),
        **options: Any,
    ) -> Node:
        """The tokens through the embedding and the stack of these names."""
        self._check(params)
        embedding, stack = (self._parts()[name] for name in names)
        x = embedding(params[names[0]], tokens.ids, tokens.positions, tokens.earlier)
        x = dropout(x, self.dropout, rng)
        return stack(
            params[names[1]], x, paddings=tokens.paddings, mask=tokens.mask, rng=rng, **options
        )

    def _logits(self, params: Params, x: Node) -> Node:
        if self.shared_embedding:
            table = self._parts()["embedding"].tables["tokens"].table(params["embedding"]["tokens"])
        else:
            table = self._parts()["softmax"].table(params["softmax"])
        return pg.tensordot(x, table, (-1, -1))
