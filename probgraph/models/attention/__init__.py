"""Multi-head attention, its masks and its cache."""

from probgraph.core.nn.attention import causal_mask
from probgraph.models.attention.masks import (
    lengths_to_paddings,
    padding_mask,
    segment_mask,
    segment_positions,
)
from probgraph.models.attention.multi_head import KeyValueCache, MultiHeadAttention

__all__ = [
    "KeyValueCache",
    "MultiHeadAttention",
    "causal_mask",
    "lengths_to_paddings",
    "padding_mask",
    "segment_mask",
    "segment_positions",
]
