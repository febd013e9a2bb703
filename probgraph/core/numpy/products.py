"""Products of vectors and tensors. `einsum` is a sequence of pairwise products."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import ShapeError, normalise_axes
from probgraph.core.numpy import sparse
from probgraph.core.numpy.indexing import diagonal
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.contraction import contract
from probgraph.core.primitives.elementwise import conj
from probgraph.core.primitives.identity import require, require_lengths
from probgraph.core.primitives.shapes import (
    broadcast_shapes,
    broadcast_to,
    ravel,
    reshape,
    stack,
    transpose,
)

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_GUESSED_LENGTH = 64  # of an axis whose length is unknown, when choosing the order

Label = str | int  # the axes of an ellipsis count back from -1


def dot(a: ArrayLike, b: ArrayLike) -> Node:
    """Sum products over the last axis of `a` and the last but one (or only) axis of `b`."""
    if sparse.is_sparse(a) or sparse.is_sparse(b):
        return sparse.matmul(a, b)
    a, b = promote(a, b)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else a * b


def outer(a: ArrayLike, b: ArrayLike) -> Node:
    """The matrix a[i] * b[j] of the flattened arrays."""
    return ravel(a)[:, None] * ravel(b)


def tensordot(a: ArrayLike, b: ArrayLike, axes: int | Sequence[Any] = 2) -> Node:
    """Sum products over pairs of axes: two lists, or a's last `axes` with b's first."""
    a, b = promote(a, b)
    of_a, of_b = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    of_a, of_b = normalise_axes(of_a, a.ndim), normalise_axes(of_b, b.ndim)
    if len(of_a) != len(of_b):
        raise ShapeError(f"tensordot needs as many axes on each side, but got {axes}.")
    partner = dict(zip(of_b, of_a))
    left, right = range(a.ndim), [partner.get(i, a.ndim + i) for i in range(b.ndim)]
    return contract(a, left, b, right, [i for i in [*left, *right] if i not in of_a])


def inner(a: ArrayLike, b: ArrayLike) -> Node:
    """Sum products over the last axis of each."""
    a, b = promote(a, b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


def cross(a: ArrayLike, b: ArrayLike) -> Node:
    """The cross product of vectors of length 3, along the last axis."""
    a, b = (require(x, x.shape[-1] == 3, "cross needs vectors of length 3") for x in promote(a, b))
    return stack(
        [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], -1
    )


def vdot(a: ArrayLike, b: ArrayLike) -> Node:
    """The sum of conj(a) b over the flattened arrays."""
    return conj(ravel(a)) @ ravel(b)


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Node:
    """The sum of conj(x1) x2 along an axis."""
    return reductions.sum(conj(x1) * x2, axis)


def kron(a: ArrayLike, b: ArrayLike) -> Node:
    """The Kronecker product."""
    a, b = promote(a, b)
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape))
    outer = reshape(a, [n for m, _ in pairs for n in (m, 1)])
    inner = reshape(b, [n for _, m in pairs for n in (1, m)])
    return reshape(outer * inner, list(map(math.prod, pairs)))


def trace(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """The sum of a diagonal."""
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1)


class _Operand(NamedTuple):
    node: Node
    labels: list[Label]


def einsum(subscripts: str, *operands: ArrayLike, optimize: object = True) -> Node:
    """Einstein summation. Whatever `optimize` is, the pair with the smallest product goes first."""
    nodes = promote(*operands)
    labels, out = _parse(subscripts, nodes)
    parts = _broadcast([_without_repeats(*pair) for pair in zip(nodes, labels)])
    while len(parts) > 1:
        i, j = min(
            combinations(range(len(parts)), 2), key=lambda ij: _cost(parts, ij[0], ij[1], out)
        )
        a, b = parts[i], parts[j]
        kept = _kept_labels(parts, i, j, out)
        a, b = _sum_unneeded(a, [*kept, *b.labels]), _sum_unneeded(b, [*kept, *a.labels])
        parts = [part for k, part in enumerate(parts) if k not in (i, j)]
        kept = kept if parts else out
        parts.append(_Operand(contract(*a, *b, kept), kept))
    last = _sum_unneeded(parts[0], out)
    return transpose(last.node, [last.labels.index(label) for label in out])


def _parse(subscripts: str, nodes: Sequence[Node]) -> tuple[list[list[Label]], list[Label]]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(nodes) or not all(re.fullmatch(_TERM, term) for term in [*terms, right]):
        raise ValueError(f"{subscripts!r} does not describe {len(nodes)} operands.")
    labels = [_labels(term, x.ndim - len(term.replace("...", ""))) for term, x in zip(terms, nodes)]
    for term, x, own in zip(terms, nodes, labels):
        if len(own) != x.ndim:
            raise ShapeError(f"In einsum, {term!r} does not match the axes of {x}.")
    every = [label for own in labels for label in own]
    if not arrow:
        right = "..." + "".join(
            sorted(c for c in every if isinstance(c, str) and every.count(c) == 1)
        )
    out = _labels(right, len({label for label in every if isinstance(label, int)}))
    if len(set(out)) < len(out) or not set(out) <= set(every):
        raise ValueError(f"Each output label of {subscripts!r} must come once, from an operand.")
    return labels, out


def _labels(term: str, extra_axes: int) -> list[Label]:
    before, dots, after = term.partition("...")
    return [*before, *range(-extra_axes if dots else 0, 0), *after]


def _without_repeats(x: Node, labels: list[Label]) -> _Operand:
    while repeated := [label for label in labels if labels.count(label) > 1]:
        i, j, *_ = (axis for axis, label in enumerate(labels) if label == repeated[0])
        message = f"in einsum, the axes {repeated[0]!r} have the lengths {{}} and {{}}"
        rows, columns = x.shape[i], x.shape[j]
        x = diagonal(require_lengths(x, rows == columns, message, rows, columns), 0, i, j)
        labels = [label for axis, label in enumerate(labels) if axis not in (i, j)] + repeated[:1]
    return _Operand(x, labels)


def _broadcast(parts: list[_Operand]) -> list[_Operand]:
    """As in NumPy, an axis of length one stretches to match the others with its label."""
    found: dict[Label, list[tuple[object]]] = {}
    for x, labels in parts:
        for label, length in zip(labels, x.shape):
            found.setdefault(label, []).append((length,))
    lengths = {label: broadcast_shapes(*shapes)[0] for label, shapes in found.items()}
    return [_Operand(broadcast_to(x, [lengths[i] for i in labels]), labels) for x, labels in parts]


def _kept_labels(parts: list[_Operand], i: int, j: int, out: list[Label]) -> list[Label]:
    needed = {*out, *(c for k, part in enumerate(parts) if k not in (i, j) for c in part.labels)}
    return [label for label in dict.fromkeys(parts[i].labels + parts[j].labels) if label in needed]


def _cost(parts: list[_Operand], i: int, j: int, out: list[Label]) -> int:
    lengths = {c: n for x, labels in (parts[i], parts[j]) for c, n in zip(labels, x.type.shape)}
    return math.prod(lengths[label] or _GUESSED_LENGTH for label in _kept_labels(parts, i, j, out))


def _sum_unneeded(part: _Operand, needed: Sequence[Label]) -> _Operand:
    axes = [axis for axis, label in enumerate(part.labels) if label not in needed]
    x = reductions.sum(part.node, axes) if axes else part.node
    return _Operand(x, [label for label in part.labels if label in needed])
