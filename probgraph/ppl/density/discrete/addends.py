"""The addends of a log density, and their totals by the entry of a latent that each reads."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, known_value
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.elementwise import GUARD, SELECT
from probgraph.core.primitives.identity import Annotation
from probgraph.core.primitives.reductions import All, Sum
from probgraph.core.primitives.shapes import BroadcastTo, Reshape
from probgraph.core.primitives.special import log_both
from probgraph.core.rewrites.rule import addends


def split_log_density(total: Node, leaves: Collection[Node]) -> list[Node]:
    """Arrays whose entries add up to those of `total`, with its sums over the leaves undone.

    A condition that rules a value out, where(all(c), x, -inf), gives the addends of x and one of
    0 or -inf for each entry of c. So they are to be added by `log_both`.
    """
    order = toposort([total])
    affected, split = dependents(order, leaves), dict[Node, list[Node]]()
    for node in order:
        if node in affected and node.inputs:
            parts = [split.get(x, [x]) for x in node.inputs]
            if isinstance(node.op, Sum):
                split[node] = parts[0]
            elif node.op in (SELECT, GUARD):
                split |= _split_condition(node, parts[1], affected)
            elif not split.keys().isdisjoint(node.inputs):
                split |= _split_linear(node, parts, affected)
    return [pg.astype(x, total.dtype) for x in split.get(total, [total])]


def _split_linear(
    node: Node, parts: Sequence[list[Node]], affected: Collection[Node]
) -> dict[Node, list[Node]]:
    """The node's addends, if it is linear in operands that have these."""
    op, inputs = node.op, node.inputs
    if op in (pg.multiply, pg.divide):
        for place in (0, 1) if op is pg.multiply else (0,):
            if (scale := inputs[1 - place]) not in affected and not scale.ndim:
                return {node: [op(pg.astype(x, node.dtype), scale) for x in parts[place]]}
    is_copy = isinstance(op, Reshape | BroadcastTo | Annotation) or (
        isinstance(op, Cast) and node.type.is_inexact
    )
    if is_copy and inputs[0].size == node.size:
        return {node: parts[0]}
    is_sum = op in (pg.add, log_both, pg.subtract, pg.negative) and node.dtype.kind in "fi"
    if is_sum and all(x.size == node.size for x in inputs):
        *earlier, last = parts
        if op in (pg.subtract, pg.negative):
            last = [-pg.astype(x, node.dtype) for x in last]
        return {node: [x for part in (*earlier, last) for x in part]}
    return {}


def _split_condition(
    node: Node, parts: list[Node], affected: Collection[Node]
) -> dict[Node, list[Node]]:
    """The addends of where(condition, x, -inf), given those of x, if either can be split."""
    condition, x, otherwise = node.inputs

    def is_conjunction(c: Node) -> bool:
        is_and = isinstance(c.op, All) or c.op in (pg.logical_and, pg.bitwise_and)
        return is_and and c in affected and all(each.dtype == bool for each in c.inputs)

    conditions = addends(condition, is_conjunction)
    is_whole = parts[0] is x and all(c.size <= node.size for c in conditions)
    if is_whole or x.size != node.size:
        return {}
    if (value := known_value(otherwise)) is None or not np.isneginf(value).all():
        return {}
    return {node: [*parts, *(pg.where(c, 0.0, -math.inf) for c in conditions)]}


def sum_by_owner(rows: Node, owner: np.ndarray, count: int) -> Node:
    """Sum (choice, entry of a term) to (choice, entry of a latent), by the entry each reads."""
    if np.array_equal(owner, np.arange(count)):
        return rows
    owned = np.flatnonzero(owner >= 0)
    if count == 1:
        return pg.sum(rows[:, owned], 1, keepdims=True)
    return pg.zeros((rows.shape[0], count)).at[:, owner[owned]].add(rows[:, owned])
