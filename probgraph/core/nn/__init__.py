"""The layers and losses of neural networks, as functions on graphs."""

from probgraph.core.nn.attention import dot_product_attention
from probgraph.core.nn.convolution import convolve, correlate, pool
from probgraph.core.nn.layers import (
    batch_norm_test,
    batch_norm_train,
    elu,
    gelu,
    layer_norm,
    log_softmax,
    relu,
    silu,
    softmax,
)
from probgraph.core.nn.losses import binary_cross_entropy, cross_entropy, hierarchical_softmax
from probgraph.core.primitives.elementwise import sigmoid
from probgraph.core.primitives.special import softplus

__all__ = [
    "batch_norm_test", "batch_norm_train", "binary_cross_entropy", "convolve", "correlate",
    "cross_entropy", "dot_product_attention", "elu", "gelu", "hierarchical_softmax", "layer_norm",
    "log_softmax", "pool", "relu", "sigmoid", "silu", "softmax", "softplus",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__
