"""Equal formulas with fewer roots, divisions, exponentials and logarithms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from probgraph import core as pg
from probgraph.core.graph import known_value
from probgraph.core.node import Node, toposort
from probgraph.core.ops.elementwise import (
    divide,
    greater,
    isfinite,
    log,
    logaddexp,
    multiply,
    negative,
    sigmoid,
    sqrt,
    square,
)
from probgraph.core.ops.special_functions import softplus
from probgraph.core.rewrites.rule import both_orders, graph_rule, number, operand, rule
from probgraph.ppl.rewrites.forward import scale_forward_recursion


@rule(log, square, greater, isfinite)
def skip_root(node: Node) -> Node | None:
    """log(sqrt(v)) -> log(v) / 2, and likewise for the rest of a density with that scale."""
    x = node.inputs[0]
    if node.op is square and x.op is divide and (v := operand(x.inputs[1], sqrt)) is not None:
        return pg.where(v >= 0, square(x.inputs[0]) / v, float("nan"))
    if node.op is square or (v := operand(x, sqrt)) is None:
        return None
    if node.op is greater:
        return v > 0 if number(node.inputs[1]) == 0 else None
    return 0.5 * log(v) if node.op is log else isfinite(v) & (v >= 0)


@rule(log, divide, greater, isfinite)
def separate_known_scale(node: Node) -> Node | None:
    """x / (k s) -> (x / k) / s and log(k s) -> log(k) + log(s), for positive data k."""
    for known, scale in both_orders(node.inputs[node.op is divide], multiply):
        value = known_value(known)
        if (
            value is None
            or scale.ndim
            or not known.ndim
            or not ((value > 0) & (value < 1e150)).all()
        ):
            continue
        if node.op is divide:
            return node.inputs[0] / known / scale
        if node.op is log:
            return log(known) + log(scale)
        if node.op is isfinite or number(node.inputs[1]) == 0:
            return pg.broadcast_to(node.op(scale, *node.inputs[1:]), node.shape)
    return None


@graph_rule
def share_exponentials(outputs: Sequence[Node]) -> Mapping[Node, Node]:
    """Compute softplus or logaddexp, and the sigmoids of its gradient, from one exponential."""
    order = toposort(outputs)
    replacements = {}
    gaps: dict[Node, Node] = {}  # for x and -x, exp(-|x|)
    for node in order:
        if node.op is softplus or node.op is logaddexp:
            a, b = node.inputs if node.op is logaddexp else (node.inputs[0], pg.constant(0.0))
            gap = a - b if node.op is logaddexp else a
            small = pg.exp(-pg.abs(gap))
            opposite = gap.inputs[0] if gap.op is negative else -gap
            gaps |= dict.fromkeys([gap, opposite, b - a], small)
            # Two equal infinities have no gap.
            replacements[node] = pg.maximum(a, b) + pg.log1p(pg.where(a == b, 1.0, small))
    shared = {
        node: pg.where(x >= 0, 1.0, gaps[x]) / (1 + gaps[x])
        for node in order
        if node.op is sigmoid and (x := node.inputs[0]) in gaps
    }
    return replacements | shared if shared else {}


BEFORE_GRADIENT = (skip_root, separate_known_scale, scale_forward_recursion)
AFTER_GRADIENT = (share_exponentials,)
