"""The sum of a density's terms, pushed as far into them as it goes.

A sum is linear, so it passes through additions, constant factors, indexing and products with
data, carrying an array of weights. Where it stops, the weighted sum is often cheap: a constant, a
sum of squares, or a sum over a few distinct rows.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import evaluate, known_value
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.elementwise import (
    GUARD,
    SELECT,
    add,
    divide,
    multiply,
    negative,
    square,
    subtract,
)
from probgraph.core.primitives.indexing import Index, fill
from probgraph.core.primitives.reductions import Sum
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape
from probgraph.core.rewrites.rule import number
from probgraph.ppl.density.rewrites.sufficient import distinct_entries, sum_of_squares

RULES = {
    "split_sums": "Sum the data's share of each term once, and take common factors out.",
    "sufficient_statistics": "Reduce a sum of squares that is affine in the latents by QR.",
    "group_rows": "Compute repeated rows once, and weight them by their count.",
}
MIN_ENTRIES = 32  # a smaller array is left as it is


def sum_terms(terms: Sequence[Node], disabled: Collection[str], fired: Counter[str]) -> Node:
    """The sum of all entries of the terms, which are bound and simplified."""
    if "split_sums" in disabled:
        return functools.reduce(add, map(pg.sum, terms))
    total = _WeightedSum(_sums_of_rows(terms), disabled, fired)
    for term in terms:
        total.add(term, np.ones(()), pg.constant(1.0))
    with np.errstate(all="ignore"):  # rows that are left out may hold anything
        return total.finish()


def _is_large(node: Node) -> bool:
    return node.size >= MIN_ENTRIES and not node.is_constant


def _sums_of_rows(terms: Sequence[Node]) -> set[Node]:
    """The sums over large arrays and the arithmetic on them, as in -sum(r ** 2) / 2."""
    found: set[Node] = set()
    for node in toposort(terms):
        is_sum = isinstance(node.op, Sum | Contract)
        is_arithmetic = is_sum or node.op in (add, subtract, negative, multiply, divide)
        if is_arithmetic and any(x in found or (is_sum and _is_large(x)) for x in node.inputs):
            found.add(node)
    return found


class _WeightedSum:
    """The sum of factor * sum(weights * node) over the parts that are added.

    A factor is a scalar node, and the weights are data that broadcast to the node's shape. An
    entry of weight zero is left out, even if it is not finite.
    """

    def __init__(self, sums: set[Node], disabled: Collection[str], fired: Counter[str]) -> None:
        self._sums, self._disabled, self._fired = sums, disabled, fired
        self._pending: dict[Node, dict[Node, np.ndarray]] = {}
        self._queue: list[tuple[int, Node]] = []
        self._ranks: dict[Node, int] = {}
        # By factor and shape, so that the parts that stay long share one pass.
        self._arrays: dict[tuple[int, tuple[int, ...]], tuple[Node, Node]] = {}
        self._conditions: list[Node] = []

    def add(
        self, node: Node, weights: np.ndarray, factor: Node, shape: Sequence[int] | None = None
    ) -> None:
        """Add a node, as if it were first broadcast to `shape`."""
        if node not in self._pending:
            # A node goes before its inputs, so that each is visited once. Its serial would do, but
            # depends on what the process has built before, and so would the sum's rounding.
            for x in toposort([node], stop=self._ranks.__contains__):
                self._ranks.setdefault(x, len(self._ranks))
            heapq.heappush(self._queue, (-self._ranks[node], node))
        by_factor = self._pending.setdefault(node, {})
        weights = _sum_to(weights, node.shape if shape is None else shape, node.shape)
        by_factor[factor] = by_factor.get(factor, 0) + weights

    def finish(self) -> Node:
        while self._queue:
            _, node = heapq.heappop(self._queue)
            for factor, weights in self._pending.pop(node).items():
                if not weights.any():
                    continue
                is_large = _is_large(node)
                may_split = is_large or isinstance(node.op, Sum) or node in self._sums
                if (may_split or self._keeps_all_rows(node)) and self._split(node, weights, factor):
                    self._fired["split_sums"] += 1
                elif is_large:
                    self._keep(*self._reduce(node, weights), factor)
                else:
                    self._keep(node, weights, factor)
        parts = [factor * pg.sum(array) for factor, array in self._arrays.values()]
        total = functools.reduce(add, parts, pg.constant(0.0))
        for is_valid in self._conditions:
            total = GUARD(is_valid, total, -math.inf)
        return total

    def _keeps_all_rows(self, node: Node) -> bool:
        """Whether the node picks rows where, without `group_rows`, data must not decide a shape."""
        is_pick = isinstance(node.op, Index) and _is_large(node.inputs[0])
        return is_pick and "group_rows" in self._disabled

    def _split(self, node: Node, weights: np.ndarray, factor: Node) -> bool:
        """Hand the weights on to the node's operands, if it is linear in them."""
        op, (first, *rest), shape = node.op, node.inputs or (node,), node.shape
        onward = functools.partial(self.add, shape=shape)
        if op in (add, subtract, negative):
            for x, sign in zip(node.inputs, {add: (1, 1), subtract: (1, -1), negative: (-1,)}[op]):
                onward(x, sign * weights, factor)
        elif op in (multiply, divide):
            return self._split_product(node, weights, factor)
        elif op is square and first.op is divide and not (scale := first.inputs[1]).ndim:
            if not _has_ordinary_size(first.inputs[0]):
                return False
            self.add(square(first.inputs[0]), weights, factor / square(scale))
        elif op is SELECT and (taken := known_value(first)) is not None:
            onward(rest[0], weights * taken, factor)
            onward(rest[1], weights * ~taken, factor)
        elif op is GUARD and number(rest[1]) == -math.inf:
            if not (number(factor) == 1 and weights.min() >= 0):
                return False
            self._require(first, _sum_to(weights, shape, first.shape))
            onward(rest[0], weights, factor)
        elif isinstance(op, BroadcastTo):
            onward(first, weights, factor)
        elif isinstance(op, Reshape):
            weights = _full(weights, node).reshape(first.shape) if weights.ndim else weights
            self.add(first, weights, factor)
        elif isinstance(op, Concatenate) and op.axis and weights.ndim:  # columns, as of logits
            ends = np.cumsum([x.shape[op.axis] for x in node.inputs])
            for x, column_weights in zip(
                node.inputs, np.split(_full(weights, node), ends, op.axis)
            ):
                self.add(x, column_weights, factor)
        elif isinstance(op, Sum):
            weights = np.expand_dims(_full(weights, node), op.axes) if weights.ndim else weights
            self.add(first, weights, factor)
        elif isinstance(op, Index) and all(x.is_constant for x in rest):
            # Picking each row's own entry, as a softmax does, would tie the rows to one device.
            is_by_row = bool(rest) and first.ndim > 1 and first.shape[:1] == node.shape[:1]
            if first.size > 4 * node.size and not (is_by_row or self._keeps_all_rows(node)):
                return False
            totals = np.zeros(first.shape)
            np.add.at(totals, fill(op.pattern, [known_value(x) for x in rest]), weights)
            self.add(first, totals, factor)
        elif isinstance(op, Contract):
            return self._split_contraction(node, weights, factor)
        else:
            return False
        return True

    def _split_product(self, node: Node, weights: np.ndarray, factor: Node) -> bool:
        for x, other in [node.inputs, node.inputs[::-1]][: 2 if node.op is multiply else 1]:
            scale = other if node.op is multiply else 1 / other
            if (value := known_value(scale)) is not None and np.isfinite(value).all():
                # A scalar that is data gets an axis, or other data would need another kernel.
                value = np.atleast_1d(value) if number(other) is None else value
                self.add(x, weights * value, factor, node.shape)
                return True
            if not other.ndim and (x.ndim or x in self._sums):
                self.add(x, weights, factor * scale, node.shape)
                return True
        return False

    def _split_contraction(self, node: Node, weights: np.ndarray, factor: Node) -> bool:
        op, (a, b) = node.op, node.inputs
        if a is b and op.left == op.right and not op.out:
            self.add(square(a), weights, factor)
            return True
        for (data, data_labels), (x, labels) in itertools.permutations(
            [(a, op.left), (b, op.right)]
        ):
            if (value := known_value(data)) is not None and np.isfinite(value).all():
                operands: list[Any] = [_full(weights, node), op.out, value, data_labels, labels]
                self.add(x, np.einsum(*operands), factor)
                return True
        return False

    def _reduce(self, node: Node, weights: np.ndarray) -> tuple[Node, np.ndarray]:
        sign = np.sign(weights.sum())
        is_squares = node.op is square and (sign * weights >= 0).all()
        if is_squares and "sufficient_statistics" not in self._disabled:
            found = sum_of_squares(node.inputs[0], sign * weights)
            if found is not None:
                self._fired["sufficient_statistics"] += 1
                return found, np.asarray(sign)
        return self._group(node, weights)

    def _group(self, node: Node, weights: np.ndarray) -> tuple[Node, np.ndarray]:
        if "group_rows" in self._disabled or (found := distinct_entries(node, weights)) is None:
            return node, weights
        self._fired["group_rows"] += 1
        return found

    def _require(self, valid: Node, weights: np.ndarray) -> None:
        if valid.size >= MIN_ENTRIES:
            valid, weights = self._group(valid, weights)
        self._conditions.append(pg.all(valid if weights.all() else valid | (weights == 0)))

    def _keep(self, node: Node, weights: np.ndarray, factor: Node) -> None:
        # Weights that came from data stay an array, and so an argument of the compiled code.
        part = node * (weights.item() if not weights.ndim else weights)
        part = part if weights.all() else pg.where(weights != 0, part, 0.0)
        key = id(factor), part.shape
        self._arrays[key] = factor, self._arrays[key][1] + part if key in self._arrays else part


def _has_ordinary_size(residual: Node) -> bool:
    """Whether a residual is made from data, and all of ordinary size, so that it can be squared.

    Otherwise it may be as small or as large as its scale, and only their ratio has a square.
    """
    order = toposort([residual], stop=lambda x: x.is_constant)
    numbers = [x for x in order if x.is_constant and x.dtype.kind == "f"]
    sizes = {x: np.abs(value).max(initial=0) for x, value in zip(numbers, evaluate(numbers, {}))}
    has_data = any(x.ndim and size for x, size in sizes.items())
    return has_data and not any(0 < size < 1e-50 or 1e50 < size < np.inf for size in sizes.values())


def _full(weights: np.ndarray, node: Node) -> np.ndarray:
    return np.broadcast_to(weights, node.shape or 1).reshape(node.shape)


def _sum_to(weights: np.ndarray, shape: Sequence[int], target: Sequence[int]) -> np.ndarray:
    """The weights for an array of shape `target`, given those for its broadcast to `shape`."""
    if tuple(shape) == tuple(target):
        return np.asarray(weights)
    if not np.ndim(weights):
        return np.asarray(weights * (math.prod(shape) // max(math.prod(target), 1)))
    padded = (1,) * (len(shape) - len(target)) + tuple(target)
    axes = tuple(axis for axis, (m, n) in enumerate(zip(shape, padded)) if m != n)
    # A scalar keeps one axis of weights, which marks them as data.
    return np.broadcast_to(weights, shape).sum(axes).reshape(target or 1)
