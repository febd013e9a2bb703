"""The transformer proper: a stack of blocks on sequences of vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from probgraph import core as pg
from probgraph.core import Node
from probgraph.distributions.streams import RandomStream
from probgraph.models.attention import KeyValueCache, MultiHeadAttention
from probgraph.models.attention.masks import (
    as_counts,
    as_paddings,
    lengths_to_paddings,
    match_lengths,
)
from probgraph.models.checks import ArrayLike, check_names, check_sizes
from probgraph.models.layers import Dense, LayerNorm, Params, Seed, dropout, init_parts


@dataclass(frozen=True)
class Transformer:
    """Blocks of x += attention(norm(x)) and x += feed_forward(norm(x)), and then a last norm.

    This is the arrangement of GPT-2 (Radford et al. 2019). It knows nothing of positions: add
    their embeddings to its input.

    Attributes:
        width: That of each vector.
        heads: They must divide the width.
        layers: The number of blocks.
        hidden: The width inside the feed-forward layers, 4 `width` by default.
        cross_attention: Whether each block also attends to a memory of the same width.
        dropout: The rate for attention weights and for each branch, in a call with `rng=`.
        block_size: If given, attention is blockwise, in memory that is linear in the length.
        split_heads: Whether to divide the heads among the `devices=` of the function or trainer.
        epsilon: That of the layer norms.
    """

    width: int
    heads: int
    layers: int
    _: KW_ONLY
    hidden: int | None = None
    cross_attention: bool = False
    dropout: float = 0.0
    block_size: int | None = None
    split_heads: bool = False
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        check_sizes(self, "width", "heads", "layers", optional=["hidden"])
        self._parts()  # each checks its own sizes

    def _parts(self) -> dict[str, Any]:
        """The layers of one block. All the branches together start at a size of 1."""
        gain = ((2 + self.cross_attention) * self.layers) ** -0.5
        norm, hidden = self._norm, self.hidden or 4 * self.width
        shared = {name: getattr(self, name) for name in ("dropout", "block_size", "split_heads")}
        attention = MultiHeadAttention(self.width, self.heads, gain=gain, **shared)
        cross = {"cross_norm": norm, "cross_attention": attention} if self.cross_attention else {}
        return {
            "attention_norm": norm,
            "attention": attention,
            **cross,
            "feed_forward_norm": norm,
            "expand": Dense(self.width, hidden),
            "contract": Dense(hidden, self.width, gain=gain),
        }

    @property
    def _norm(self) -> LayerNorm:
        return LayerNorm(self.width, epsilon=self.epsilon)

    def init(self, seed: Seed = None) -> Params:
        """New parameters, as float32 arrays. With no seed they differ at each call."""
        generator = np.random.default_rng(seed)
        blocks = {f"block_{i}": init_parts(self._parts(), generator) for i in range(self.layers)}
        return blocks | {"norm": self._norm.init()}

    def __call__(
        self,
        params: Params,
        x: ArrayLike,
        memory: ArrayLike = None,
        *,
        paddings: ArrayLike = None,
        mask: ArrayLike = None,
        bias: ArrayLike = None,
        causal: bool = False,
        memory_paddings: ArrayLike = None,
        memory_mask: ArrayLike = None,
        rng: RandomStream | None = None,
    ) -> Node:
        """(batch, length, width), in and out.

        `paddings`, `mask`, `bias` and `causal` apply within `x`. Nothing at a padded position of
        `x` or of the memory has any effect, not even a NaN.
        """
        attention = self._parts()["attention"]
        within = {"paddings": paddings, "mask": mask, "bias": bias, "causal": causal}

        def attend(_: int, own: Params, h: Node) -> Node:
            return attention(own, h, rng=rng, **within)

        x = _zero_padding(_sequences(x), paddings)
        return self._run(params, x, attend, memory, memory_paddings, memory_mask, rng)

    def init_cache(
        self, batch_size: ArrayLike, capacity: ArrayLike, dtype: DTypeLike = "float32"
    ) -> tuple[KeyValueCache, ...]:
        """An empty cache for each block."""
        return (self._parts()["attention"].init_cache(batch_size, capacity, dtype),) * self.layers

    def decode(
        self,
        params: Params,
        x: ArrayLike,
        cache: Sequence[KeyValueCache],
        memory: ArrayLike = None,
        *,
        lengths: ArrayLike = None,
        memory_paddings: ArrayLike = None,
        memory_mask: ArrayLike = None,
    ) -> tuple[Node, tuple[KeyValueCache, ...]]:
        """The causal pass for new positions alone, as in `MultiHeadAttention.decode`."""
        if len(cache) != self.layers:
            raise ValueError(f"The cache is for {len(cache)} layers, not for {self.layers}.")
        attention, caches, x = self._parts()["attention"], list(cache), _sequences(x)
        if lengths is not None:
            x = _zero_padding(x, lengths_to_paddings(as_counts(lengths, x), x.shape[1]))

        def attend(i: int, own: Params, h: Node) -> Node:
            y, caches[i] = attention.decode(own, h, caches[i], lengths=lengths)
            return y

        y = self._run(params, x, attend, memory, memory_paddings, memory_mask, None)
        return y, tuple(caches)

    def _run(
        self,
        params: Params,
        x: Node,
        attend: Callable[[int, Params, Node], Node],
        memory: ArrayLike,
        memory_paddings: ArrayLike,
        memory_mask: ArrayLike,
        rng: RandomStream | None,
    ) -> Node:
        parts, across = self._parts(), {"paddings": memory_paddings, "mask": memory_mask}
        if self.cross_attention != (memory is not None):
            raise ValueError(
                "A transformer takes a memory if, and only if, it has cross_attention."
            )
        if memory is None and any(given is not None for given in across.values()):
            raise ValueError("memory_paddings and memory_mask need a memory.")
        check_names(params, [*(f"block_{i}" for i in range(self.layers)), "norm"], self)

        def apply(name: str, *inputs: ArrayLike, **options: Any) -> Node:
            return parts[name](block[name], *inputs, **options)

        for i in range(self.layers):
            block = params[f"block_{i}"]
            check_names(block, parts, self)
            y = attend(i, block["attention"], apply("attention_norm", x))
            x = x + dropout(y, self.dropout, rng)
            if self.cross_attention:
                h = apply("cross_norm", x)
                y = apply("cross_attention", h, memory, rng=rng, **across)
                x = x + dropout(y, self.dropout, rng)
            y = apply("contract", pg.nn.gelu(apply("expand", apply("feed_forward_norm", x))))
            x = x + dropout(y, self.dropout, rng)
        return self._norm(params["norm"], x)


def _sequences(x: ArrayLike) -> Node:
    x = pg.asarray(x)
    if x.ndim != 3:
        raise pg.ShapeError(f"A transformer needs the axes (batch, length, width), not {x}.")
    return x


def _zero_padding(x: Node, paddings: ArrayLike) -> Node:
    """Attention hides padding, but the norms and the feed-forward layers would still read it."""
    if paddings is None:
        return x
    return pg.where(match_lengths(as_paddings(paddings), x, "paddings")[..., None], 0, x)
