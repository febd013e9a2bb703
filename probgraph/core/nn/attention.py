"""Scaled dot-product attention (Vaswani et al. 2017)."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import ShapeError
from probgraph.core.nn.attention_sums import Blockwise, Scoring
from probgraph.core.nn.layers import dropout_key
from probgraph.core.primitives.casting import astype, promote
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.elementwise import where
from probgraph.core.primitives.identity import require_lengths, shard
from probgraph.core.primitives.shapes import broadcast_to, expand_dims, reshape, swapaxes

_SCORE_AXES = "batch", "heads", "queries", "keys"


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    bias: ArrayLike = None,
    mask: ArrayLike = None,
    causal: bool = False,
    scale: ArrayLike = None,
    dropout: float = 0.0,
    rng: Any = None,
    block_size: int | None = None,
    split_heads: bool = False,
) -> Node:
    """softmax(scale query · key + bias) value, over the keys that each query may see.

    A query that may see no key gives 0. Nothing in such a query, or in a key or value that no
    query may see, affects the result or its gradient, not even a NaN.

    Args:
        query: (batch, queries, heads, depth).
        key: (batch, keys, key heads, depth). Groups of adjacent heads share a key head.
        value: (batch, keys, key heads, value depth).
        bias: Floats that broadcast to (batch, heads, queries, keys). -inf masks a key.
        mask: Booleans that broadcast likewise, true where the query may see the key.
        causal: Whether a query sees no later key. The last query is aligned with the last key.
        scale: A scalar, 1 / sqrt(depth) by default.
        dropout: The probability that a weight is dropped, if there is an `rng`.
        rng: A `RandomStream`.
        block_size: If given, scores are held for this many queries and keys at a time, so that
            memory is linear in the length, for the gradient too.
        split_heads: Whether to divide the heads among the `devices=` of the function or trainer,
            so that each device computes the scores of its own heads alone.

    Returns:
        (batch, queries, heads, value depth).
    """
    query, key, value = _heads_first(query, key, value)
    queries, keys = query.shape[2], key.shape[2]
    sizes = *query.shape[:2], queries, keys
    conditions = [causal_mask(queries, keys)] if causal else []
    if mask is not None:
        mask = as_node(mask)
        if mask.dtype != bool:
            raise TypeError(f"A mask is booleans, not {mask}. Pass what is added as bias=.")
        query = _check_broadcast(query, mask, "mask", sizes)
        conditions.append(mask)
    if bias is not None:
        bias = as_node(bias)
        if bias.dtype == bool:
            raise TypeError(f"A bias is numbers, not {bias}. Pass booleans as mask=.")
        query, key, value, bias = promote(query, key, value, bias)
        query, bias = _check_broadcast(query, bias, "bias", sizes), _widen(bias)
        conditions.append(bias != -np.inf)
    is_half = query.dtype == np.float16
    query, key, value = map(_widen, (query, key, value))

    scoring = Scoring.of(conditions, bias, dropout, dropout_key(dropout, rng))
    check_block_size(block_size)
    method = (
        scoring if block_size is None else Blockwise(scoring, queries, keys, block_size, causal)
    )
    if mask is not None or bias is not None:
        # A weight of zero would not be enough, since zero times NaN is NaN.
        sees, is_seen = method.in_use()
        query, key, value = where(sees, query, 0), where(is_seen, key, 0), where(is_seen, value, 0)
    elif causal and (queries <= keys) is not True:
        query = where(arange(queries)[:, None] >= queries - keys, query, 0)
    operands = query * _scale(scale, query), key, value
    weighted, total = method.sums(*(shard(x, 1) if split_heads else x for x in operands))
    y = weighted / (total + (total == 0))
    y = swapaxes(shard(y, 1) if split_heads else y, 1, 2)
    return astype(y, np.float16) if is_half else y


def causal_mask(queries: ArrayLike, keys: ArrayLike = None) -> Node:
    """(queries, keys), true where the key is no later than the query. The last ones align."""
    keys = queries if keys is None else keys
    return arange(keys) <= (arange(queries) + (keys - queries))[:, None]


def check_block_size(size: Any) -> None:
    if size is not None and (not isinstance(size, Integral) or int(size) < 1):
        raise ValueError(f"block_size must be a positive whole number or None, not {size!r}.")


def _heads_first(*operands: ArrayLike) -> tuple[Node, Node, Node]:
    """Query, key and value, checked, as (batch, heads, length, depth) with a key for each head."""
    query, key, value = nodes = promote(*operands, inexact=True)
    for name, x in zip(("query", "key", "value"), nodes):
        if x.ndim != 4:
            raise ShapeError(
                f"The {name} needs the axes (batch, length, heads, depth), but is {x}."
            )
        if x.dtype.kind != "f":
            raise TypeError(f"The {name} must be real, but is {x}.")
    for what, m, n in [
        ("query and key must have one batch size", query.shape[0], key.shape[0]),
        ("query and key must have one depth", query.shape[3], key.shape[3]),
        ("key and value must have one batch size", key.shape[0], value.shape[0]),
        ("key and value must have one length", key.shape[1], value.shape[1]),
        ("key and value must have one number of heads", key.shape[2], value.shape[2]),
    ]:
        query = require_lengths(query, m == n, what + ", not {} and {}", m, n)
    heads, key_heads = query.shape[2], key.shape[2]
    message = "the {} key heads do not divide the {} query heads"
    query = require_lengths(query, heads % key_heads == 0, message, key_heads, heads)
    query, key, value = (swapaxes(x, 1, 2) for x in (query, key, value))
    return query, _for_each_head(key, heads), _for_each_head(value, heads)


def _for_each_head(x: Node, heads: Any) -> Node:
    batch, own, *rest = x.shape
    if (own == heads) is True:
        return x
    groups = broadcast_to(expand_dims(x, 2), (batch, own, heads // own, *rest))
    return reshape(groups, (batch, heads, *rest))


def _check_broadcast(query: Node, x: Node, name: str, sizes: tuple[Any, ...]) -> Node:
    """The query, with a check that `x` broadcasts to the scores."""
    if x.ndim > 4:
        raise ShapeError(f"The {name} must broadcast to ({', '.join(_SCORE_AXES)}), but is {x}.")
    for m, n, axis in zip(x.shape[::-1], sizes[::-1], _SCORE_AXES[::-1]):
        message = (
            f"the {name}'s axis for {axis} has the length {{}}, which does not broadcast to {{}}"
        )
        query = require_lengths(query, (m == 1) | (m == n), message, m, n)
    return query


def _widen(x: Node) -> Node:
    """float16 as float32, since the scores and the sums would overflow long before the result."""
    return astype(x, np.float32) if x.dtype == np.float16 else x


def _scale(scale: ArrayLike, query: Node) -> Node:
    factor = astype(query.shape[-1] ** -0.5 if scale is None else scale, query.dtype)
    if factor.ndim:
        raise ShapeError(f"The scale must be a scalar, not {factor}.")
    return factor
