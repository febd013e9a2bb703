"""Equal formulas with fewer roots, divisions, exponentials and logarithms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from probgraph import core as pg
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.elementwise import (
    divide,
    greater,
    greater_equal,
    isfinite,
    log,
    logaddexp,
    multiply,
    negative,
    power,
    sigmoid,
    sqrt,
    square,
)
from probgraph.core.primitives.special import softplus
from probgraph.core.rewrites.rule import graph_rule, number, operand, rule
from probgraph.ppl.density.rewrites.constants import precompute_data
from probgraph.ppl.density.rewrites.forward import scale_forward_recursion

MAX_SCALE_DEPTH = 4  # operations, as in 1 / sqrt(precision * weights)
MIN_SERIES_SIZE = 1000  # with fewer entries, a series costs more to compile than it saves


@rule(log, square, greater, isfinite)
def skip_root(node: Node) -> Node | None:
    """log(sqrt(v)) -> log(v) / 2, and likewise for the rest of a density with that scale."""
    x = node.inputs[0]
    if node.op is square and x.op is divide and (v := operand(x.inputs[1], sqrt)) is not None:
        if v.size < node.size:  # a shared root costs nothing, and the sum can take it out
            return None
        return pg.where(v >= 0, square(x.inputs[0]) / v, float("nan"))
    if node.op is square or (v := operand(x, sqrt)) is None:
        return None
    if node.op is greater:
        return v > 0 if number(node.inputs[1]) == 0 else None
    return 0.5 * log(v) if node.op is log else isfinite(v) & (v >= 0)


@rule(log, divide, greater, greater_equal, isfinite)
def separate_known_scale(node: Node) -> Node | None:
    """x / (k s) -> (x / k) / s and log(k s) -> log(k) + log(s), for positive data k."""
    whole = node.inputs[node.op is divide]
    if whole.is_constant or not whole.ndim or whole.dtype.kind != "f":
        return None
    if (parts := _split_scale(whole, MAX_SCALE_DEPTH)) is None:
        return None
    known, scale = parts
    if node.op is divide:
        return node.inputs[0] / known / scale
    if node.op is log:
        return log(known) + log(scale)
    if node.op is isfinite or number(node.inputs[1]) == 0:
        return pg.broadcast_to(node.op(scale, *node.inputs[1:]), node.shape)
    return None


def _split_scale(x: Node, depth: int) -> tuple[Node, Node] | None:
    """(k, s), if x is k s for positive data k and a scalar s."""
    one = pg.constant(1, x.dtype)
    if not x.ndim:
        return one, x
    if (value := known_value(x)) is not None:
        is_moderate = 1e-150 < float(value.min(initial=1)) <= float(value.max(initial=1)) < 1e150
        return (x, one) if is_moderate else None
    is_power = x.op is sqrt or (x.op is power and number(x.inputs[1]) is not None)
    if not depth or not (is_power or x.op in (multiply, divide)):
        return None
    if (first := _split_scale(x.inputs[0], depth - 1)) is None:
        return None
    if is_power:
        return x.op(first[0], *x.inputs[1:]), x.op(first[1], *x.inputs[1:])
    if (second := _split_scale(x.inputs[1], depth - 1)) is None:
        return None
    return x.op(first[0], second[0]), x.op(first[1], second[1])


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
            replacements[node] = pg.maximum(a, b) + _log1p_to_one(pg.where(a == b, 1.0, small))
    shared = {
        node: pg.where(x >= 0, 1.0, gaps[x]) / (1 + gaps[x])
        for node in order
        if node.op is sigmoid and (x := node.inputs[0]) in gaps
    }
    return replacements | shared if shared else {}


def _log1p_to_one(x: Node) -> Node:
    """log(1 + x) for 0 <= x <= 1, to rounding, in a third of the time that any x would take.

    It is 2 artanh(s) = 2 (s + s^3 / 3 + ...) for s = x / (2 + x), and each term is at most a ninth
    of the one before. Odd and even terms are summed apart, so that neither waits for the other.
    """
    if x.size < MIN_SERIES_SIZE:
        return pg.log1p(x)
    s = x / (2 + x)
    s2, s4 = square(s), square(square(s))
    even, odd = pg.constant(2 / 29, x.dtype), pg.constant(2 / 31, x.dtype)
    for n in range(25, 0, -4):
        even, odd = even * s4 + 2 / n, odd * s4 + 2 / (n + 2)
    return s * (even + s2 * odd)


BEFORE_GRADIENT = (skip_root, separate_known_scale, precompute_data, scale_forward_recursion)
AFTER_GRADIENT = (share_exponentials,)
