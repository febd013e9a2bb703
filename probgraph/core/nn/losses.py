"""Cross-entropies, and the hierarchical softmax."""

from __future__ import annotations

from probgraph.core.leaves import as_node
from probgraph.core.nn.activations import log_softmax
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops import reductions
from probgraph.core.ops.arranging import checked_labels, take_along_axis
from probgraph.core.ops.einsum import einsum
from probgraph.core.ops.elementwise import exp, log, log1p, where
from probgraph.core.ops.identity import require
from probgraph.core.ops.shapes import reshape
from probgraph.core.ops.special_functions import log_expit
from probgraph.core.types import ShapeError


def _weighted(weight: Node, log_p: Node) -> Node:
    """weight log p, with 0 log 0 = 0."""
    return where((weight == 0) & (log_p == -float("inf")), 0, weight * log_p)


def _cross_entropy(log_p: Node, target: Node) -> Node:
    if target.ndim == log_p.ndim:
        return -reductions.sum(_weighted(target, log_p), -1)
    if target.ndim != log_p.ndim - 1:
        raise ShapeError(f"The target for {log_p} must be labels or distributions, not {target}.")
    labels = checked_labels(target, log_p.shape[-1])
    return -take_along_axis(log_p, labels[..., None], -1)[..., 0]


def cross_entropy(logits: ArrayLike, target: ArrayLike) -> Node:
    """-sum(target log softmax(logits)) along the last axis.

    The target is a distribution along that axis, or an integer label without it.
    """
    return _cross_entropy(log_softmax(logits), as_node(target))


def categorical_crossentropy(coding_dist: ArrayLike, true_dist: ArrayLike) -> Node:
    """`cross_entropy`, from probabilities. If they are a softmax, it is just as stable."""
    return _cross_entropy(log(coding_dist), as_node(true_dist))


def binary_crossentropy(output: ArrayLike, target: ArrayLike, from_logits: bool = False) -> Node:
    """-(target log p + (1 - target) log(1 - p)), where the output is p or its logit."""
    x, target = as_node(output), as_node(target)
    log_p, log_q = (log_expit(x), log_expit(-x)) if from_logits else (log(x), log1p(-x))
    return -(_weighted(target, log_p) + _weighted(1 - target, log_q))


def h_softmax(
    x: ArrayLike,
    batch_size: ArrayLike,
    n_outputs: ArrayLike,
    n_classes: ArrayLike,
    n_outputs_per_class: ArrayLike,
    W1: ArrayLike,
    b1: ArrayLike,
    W2: ArrayLike,
    b2: ArrayLike,
    target: ArrayLike = None,
) -> Node:
    """A two-level softmax, P(output) = P(its class) P(output | class) (Goodman 2001).

    Args:
        x: (batch_size, features).
        batch_size: The number of rows.
        n_outputs: At most `n_classes * n_outputs_per_class`. Any spare outputs keep their mass.
        n_classes: The number of classes.
        n_outputs_per_class: Output i is in class `i // n_outputs_per_class`.
        W1: (features, n_classes).
        b1: (n_classes,).
        W2: (n_classes, features, n_outputs_per_class).
        b2: (n_classes, n_outputs_per_class).
        target: An output for each row. Only its class is then expanded, which is the saving.

    Returns:
        The probability of each target, (batch_size,), or of all outputs, (batch_size, n_outputs).
    """
    room = n_classes * n_outputs_per_class
    x = require(as_node(x), n_outputs <= room, "{} outputs do not fit in {}", n_outputs, room)
    of_class, W2, b2 = log_softmax(x @ W1 + b1), as_node(W2), as_node(b2)
    if target is None:
        within = log_softmax(einsum("bf,cfo->bco", x, W2) + b2)
        return exp(reshape(of_class[..., None] + within, (batch_size, room))[:, :n_outputs])
    labels = checked_labels(reshape(target, batch_size), n_outputs)
    group, member = labels // n_outputs_per_class, labels % n_outputs_per_class
    within = log_softmax(einsum("bf,bfo->bo", x, W2[group]) + b2[group])
    return exp(-_cross_entropy(of_class, group) - _cross_entropy(within, member))
