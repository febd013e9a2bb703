"""Cross-entropies, and the hierarchical softmax."""

from __future__ import annotations

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import ShapeError
from probgraph.core.nn.layers import log_softmax
from probgraph.core.numpy.indexing import require_labels, take_along_axis
from probgraph.core.numpy.products import einsum
from probgraph.core.primitives import reductions
from probgraph.core.primitives.elementwise import exp, where
from probgraph.core.primitives.identity import require_lengths
from probgraph.core.primitives.shapes import reshape
from probgraph.core.primitives.special import log_expit


def _times_log(weight: Node, log_p: Node) -> Node:
    """weight log p, with 0 log 0 = 0."""
    return where((weight == 0) & (log_p == -float("inf")), 0, weight * log_p)


def categorical_loss(log_p: Node, target: Node) -> Node:
    """-sum(target log p) along the last axis, for distributions or for integer labels."""
    if target.ndim == log_p.ndim:
        given, count = target.shape[-1], log_p.shape[-1]
        message = "a target over {} classes is scored against {}; labels have no axis of classes"
        target = require_lengths(target, given == count, message, given, count)
        return -reductions.sum(_times_log(target, log_p), -1)
    if target.ndim != log_p.ndim - 1:
        raise ShapeError(f"The target for {log_p} must be labels or distributions, not {target}.")
    labels = require_labels(target, log_p.shape[-1])
    return -take_along_axis(log_p, labels[..., None], -1)[..., 0]


def binary_loss(log_p: Node, log_q: Node, target: Node) -> Node:
    """-(target log p + (1 - target) log q)."""
    return -(_times_log(target, log_p) + _times_log(1 - target, log_q))


def cross_entropy(logits: ArrayLike, target: ArrayLike) -> Node:
    """-sum(target log softmax(logits)) along the last axis.

    The target is a distribution along that axis, or an integer label without it.
    """
    return categorical_loss(log_softmax(logits), as_node(target))


def binary_cross_entropy(logits: ArrayLike, target: ArrayLike) -> Node:
    """-(target log p + (1 - target) log(1 - p)), entry by entry, with p = sigmoid(logits)."""
    x = as_node(logits)
    return binary_loss(log_expit(x), log_expit(-x), as_node(target))


def hierarchical_softmax(
    x: ArrayLike,
    class_weights: ArrayLike,
    class_bias: ArrayLike,
    member_weights: ArrayLike,
    member_bias: ArrayLike,
    target: ArrayLike = None,
) -> Node:
    """A two-level softmax, P(output) = P(its class) P(output | class) (Goodman 2001).

    Output i is member `i % members` of class `i // members`.

    Args:
        x: (batch, features).
        class_weights: (features, classes).
        class_bias: (classes,).
        member_weights: (classes, features, members).
        member_bias: (classes, members).
        target: An output for each row. Only its class is then expanded, which is the saving.

    Returns:
        The probability of each target, (batch,), or of all outputs, (batch, classes * members).
    """
    x, weights, bias = as_node(x), as_node(member_weights), as_node(member_bias)
    if (x.ndim, weights.ndim) != (2, 3):
        raise ShapeError(f"x needs 2 axes and member_weights 3, but they are {x} and {weights}.")
    (batch, _), (classes, _, members) = x.shape, weights.shape
    of_class = log_softmax(x @ class_weights + class_bias)
    if target is None:
        within = log_softmax(einsum("bf,cfo->bco", x, weights) + bias)
        return exp(reshape(of_class[..., None] + within, (batch, classes * members)))
    group, member = divmod(require_labels(reshape(target, batch), classes * members), members)
    within = log_softmax(einsum("bf,bfo->bo", x, weights[group]) + bias[group])
    return exp(-categorical_loss(of_class, group) - categorical_loss(within, member))
