"""Which entries of a leaf each entry of a graph may depend on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from probgraph.core.control_flow.loop import Loop, LoopSpec
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, known_value
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.elementwise import SELECT
from probgraph.core.primitives.identity import Identity, Output, Require
from probgraph.core.primitives.indexing import Index, InRange, Update, array_axes, fill
from probgraph.core.primitives.linalg.matrices import MatrixOp, Solve, SolveTriangular
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.reductions import Reduction
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, Transpose
from probgraph.ppl.labels.signatures import Subscripts, index_items, index_key, signature_of

MAX_PASSES = 16  # through a loop's body, after which all its entries count as tied

Range = tuple[np.ndarray, np.ndarray]  # inf and -inf for an entry that depends on none
_Rule = Callable[[Node, Sequence[np.ndarray]], np.ndarray]


def dependency_range(output: Node, leaf: Node) -> Range:
    """For each entry, the first and the last entry of the leaf that it may depend on."""
    ranks = {leaf: np.arange(leaf.size, dtype=float).reshape(leaf.shape)}
    return _ranges([output], ranks, _first_dependency)[0]


def rank_ranges(outputs: Sequence[Node], ranks: Mapping[Node, np.ndarray]) -> list[Range]:
    """The same for leaves whose entries have these ranks, looking into loops and masks too."""
    return _ranges(outputs, ranks, _first_within)


def _ranges(outputs: Sequence[Node], ranks: Mapping[Node, np.ndarray], rule: _Rule) -> list[Range]:
    first = _least(outputs, ranks, rule)
    last = _least(outputs, {leaf: -x for leaf, x in ranks.items()}, rule)
    return [(low, -high) for low, high in zip(first, last)]


def _least(
    outputs: Sequence[Node], ranks: Mapping[Node, np.ndarray], rule: _Rule
) -> list[np.ndarray]:
    """For each entry of each output, the least rank that it may depend on."""
    order, least = toposort(outputs), dict(ranks)
    affected = dependents(order, ranks)

    def of(x: Node) -> np.ndarray:
        return least[x] if x in least else np.full(x.shape, np.inf)

    for node in order:
        if node in affected and node not in ranks:
            is_looped = isinstance(node.op, Output) and isinstance(node.inputs[0].op, Loop)
            operands = (node.inputs[0] if is_looped else node).inputs
            least[node] = np.broadcast_to(rule(node, [*map(of, operands)]), node.shape)
    return [*map(of, outputs)]


def _first_within(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    """`_first_dependency`, but a mask reads one branch, and checks and loops keep a batch apart."""
    if isinstance(node.op, Require) and operands[1].shape == node.shape:
        return np.minimum(operands[0], operands[1])
    if node.op is SELECT and (taken := known_value(node.inputs[0])) is not None:
        return np.where(taken, *operands[1:])
    if isinstance(node.op, Output) and isinstance((loop := node.inputs[0]).op, Loop):
        is_fixed = not loop.op.stops and all(x.is_constant for x in loop.inputs[:3])
        if is_fixed and (results := _first_in_loop(LoopSpec.of(loop), operands[3:])):
            return results[node.op.position]
    return _first_dependency(node, operands)


def _first_in_loop(spec: LoopSpec, operands: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """For each result, the least of the operands that any step reads into it."""
    least = dict(zip(spec.arguments[1:], operands))
    least |= {x: least[x].min(0, initial=np.inf) for x in spec.xs}
    if not all(x.type.is_static for x in toposort(spec.outputs)):
        return None
    for _ in range(MAX_PASSES):
        found = _least(spec.outputs, least, _first_within)
        states = {x: np.minimum(least[x], new) for x, new in zip(spec.carries, found)}
        if all(np.array_equal(least[x], new) for x, new in states.items()):
            return [*states.values(), *found[len(states) :], np.array(np.inf)]
        least |= states
    return None


def _first_dependency(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    """For each entry of a node, the least of the `operands` at the entries that it reads."""
    op = node.op
    is_copy = isinstance(op, Identity) and len(operands) == 1
    if is_copy or isinstance(op, Elementwise | Cast | InRange):
        return functools.reduce(np.minimum, operands)
    if isinstance(op, Reshape | BroadcastTo | Concatenate):
        return op.evaluate(node, *operands)
    if isinstance(op, Contract):
        sides = zip(node.inputs, operands[::-1], (op.left, op.right), (op.right, op.left))
        for matrix, vector, rows, columns in sides:
            if matrix.is_constant and len(columns) == 1 and columns[0] in rows:
                # A zero in a design matrix reads nothing.
                read = np.where(known_value(matrix) == 0, np.inf, _min_to(vector, columns, rows))
                return _min_to(read, rows, op.out)
    if isinstance(op, Contract | Reduction | Transpose) and (signature := signature_of(node)):
        parts = [_min_to(x, names, signature[1]) for x, names in zip(operands, signature[0])]
        return functools.reduce(np.minimum, parts)
    if isinstance(op, MatrixOp) and not node.type.parts:
        # The matrices of a batch are apart, and so are the columns of a right-hand side.
        batch = operands[0].min((-2, -1), initial=np.inf)
        whole = np.expand_dims(batch, tuple(range(batch.ndim, node.ndim)))
        if isinstance(op, Solve | SolveTriangular):
            return np.minimum(whole, operands[1].min(-2, keepdims=True, initial=np.inf))
        for x in operands[1:]:
            whole = np.minimum(whole, x.min((-2, -1), keepdims=True, initial=np.inf))
        return whole
    if isinstance(op, Update) and all(x.is_constant for x in node.inputs[2:]):
        result, key = operands[0].copy(), fill(op.pattern, [*map(known_value, node.inputs[2:])])
        np.minimum.at(result, key, operands[1])
        return result
    if isinstance(op, Index):
        return _first_looked_up(node, operands)
    return np.array(min(x.min(initial=np.inf) for x in operands))


def _first_looked_up(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The same for a lookup. Where a position is not known, any entry on its axis may be read."""
    items, source = enumerate(index_items(node)), operands[0]
    unknown = tuple(i for i, x in items if isinstance(x, Node) and not x.is_constant)
    source = np.broadcast_to(source.min(unknown, keepdims=True), source.shape)
    keys = [known_value(x) if x.is_constant else np.zeros(x.shape, int) for x in node.inputs[1:]]
    by_key = functools.reduce(np.minimum, operands[1:], np.array(np.inf))
    if by_key.ndim:
        by_key = by_key.reshape(
            by_key.shape + (1,) * (node.ndim - array_axes(index_key(node)).stop)
        )
    return np.minimum(node.op.evaluate(node, source, *keys), by_key)


def _min_to(x: np.ndarray, names: Subscripts, result: Subscripts) -> np.ndarray:
    """The minimum over the axes that `result` lacks, with the others laid out as it has them."""
    kept = [name for name in names if name in result]
    x = x.min(tuple(i for i, name in enumerate(names) if name not in result), initial=np.inf)
    x = x.transpose([kept.index(name) for name in result if name in kept])
    return x[tuple(slice(None) if name in kept else None for name in result)]
