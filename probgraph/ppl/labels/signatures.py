"""Which axes of an op's operands meet, and which axis of its result each becomes.

Label alignment, the spaces of a prediction and the search for discrete latents' dependents all
follow axes through a graph by these signatures.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from probgraph.core.graph.leaves import LabelledConstant
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives import indexing
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.reductions import Reduction
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, Transpose
from probgraph.core.primitives.sorting import Sort
from probgraph.distributions.derived.loops import reads

# A name for each axis, as in `einsum`. Axes of the same name meet. None is for an axis that meets
# no other, and text for one of which only some entries are kept, as by a slice or a mask.
Subscripts = Sequence[Hashable]


def signature_of(node: Node) -> tuple[list[Subscripts], Subscripts] | None:
    """The subscripts of the leading operands and of the result, if the op has such."""
    op, ranks = node.op, [x.ndim for x in node.inputs]
    same: list[Hashable] = list(range(ranks[0]))
    if isinstance(op, Elementwise | BroadcastTo | indexing.InRange):
        return [range(-n, 0) for n in ranks], range(-node.ndim, 0)
    if isinstance(op, Contract):
        return [op.left, op.right], op.out
    if isinstance(op, Transpose):
        return [same], op.axes
    if isinstance(op, Reduction):
        return [same], [i for i in same if i not in op.axes]
    if isinstance(op, Concatenate | Sort):
        same[op.axis] = "part" if isinstance(op, Concatenate) else None
        return [same] * len(ranks), same
    if isinstance(op, Reshape):
        return [same], reshape_sources(node)
    if isinstance(op, indexing.Index | indexing.Update):
        return _index_signature(node)
    return None


def reshape_sources(node: Node) -> list[int | None]:
    """The old axis that each new one is, if a reshape only adds and drops axes of length 1."""
    old, new = node.inputs[0].type.shape, node.type.shape
    before, after = ([i for i, n in enumerate(shape) if n != 1] for shape in (old, new))
    is_same = len(before) == len(after) and all(
        None in (old[i], new[j]) or old[i] == new[j] for i, j in zip(before, after)
    )
    sources = dict(zip(after, before)) if is_same else {}
    return [sources.get(axis) for axis in range(node.ndim)]


def index_key(node: Node) -> tuple[Any, ...]:
    """The key of a lookup or an update as it was written, with nodes for its arrays."""
    return indexing.fill(node.op.pattern, _index_operands(node))


def index_items(node: Node) -> list[Any]:
    """The slice or the positions that a lookup or an update applies to each axis of its source."""
    return [item for item in index_key(node) if item is not None and item is not Ellipsis]


def mask_of(positions: Node) -> Node | None:
    """The vector of booleans whose true entries are at these positions, if there is one."""
    source = positions.inputs[0] if positions.inputs else positions
    is_mask = isinstance(source.op, indexing.Nonzero) and source.inputs[0].ndim == 1
    return source.inputs[0] if is_mask else None


def _index_operands(node: Node) -> tuple[Node, ...]:
    return node.inputs[2 if isinstance(node.op, indexing.Update) else 1 :]


def _index_signature(node: Node) -> tuple[list[Subscripts], Subscripts]:
    """A lookup has the axes of its positions. A slice or a mask has part of its source's axis."""
    key = index_key(node)
    source = [_subscript(item, axis) for axis, item in enumerate(index_items(node))]
    names = iter(source)
    named = [(x, None if x is None else next(names)) for x in key if x is not Ellipsis]
    result = [name for item, name in named if not isinstance(item, Node)]
    arrays = indexing.array_axes(key)
    masked = [name for item, name in named if isinstance(item, Node) and name]
    is_part = masked and len(arrays) == 1
    result[arrays.start : arrays.start] = masked[:1] if is_part else range(-len(arrays), 0)
    positions: list[Subscripts] = [range(-x.ndim, 0) for x in _index_operands(node)]
    if isinstance(node.op, indexing.Index):
        return [source, *positions], result
    whole = range(node.ndim)
    return [whole, [None if isinstance(x, str) else x for x in result], *positions], whole


def _subscript(item: Any, axis: int) -> Hashable:
    if isinstance(item, Node):
        return f"part {axis}" if mask_of(item) is not None or _is_selection(item) else None
    if item.start is None and item.stop is None and item.step is None:
        return axis
    is_forward = item.step is None or (isinstance(item.step, int) and item.step > 0)
    return f"part {axis}" if is_forward else None


def _is_selection(positions: Node) -> bool:
    """Whether they are unlabelled, increasing positions, which act as a mask does."""
    if positions.ndim != 1 or any(isinstance(x.op, LabelledConstant) for x in reads([positions])):
        return False
    known = known_value(positions.inputs[0])
    return known is not None and bool((np.diff(known) > 0).all())
