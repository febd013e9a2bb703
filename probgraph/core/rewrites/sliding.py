"""Slices whose place varies but whose width does not, such as x[t : t + 3]. Always on."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_length
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.elementwise import add, clip, maximum, multiply, negative, subtract
from probgraph.core.primitives.identity import Named, require
from probgraph.core.primitives.indexing import Index, Update, fill
from probgraph.core.primitives.shapes import Dim, as_length
from probgraph.core.rewrites.driver import Phase, rewrite
from probgraph.core.rewrites.rule import rule

# A sum of products: the coefficient of each, by its factors in their order of creation.
_Polynomial = Counter[tuple[Node, ...]]


@rule(Index, Update)
def slide_window(node: Node) -> Node | None:
    """x[t : t + n] -> x[t + arange(n)], whose size does not depend on t. It must fit in x."""
    x, skipped = node.inputs[0], 1 + isinstance(node.op, Update)
    key = list(fill(node.op.pattern, node.inputs[skipped:]))
    places = [i for i, item in enumerate(key) if item is not None and item is not Ellipsis]
    for axis, place in enumerate(places):
        if (width := _steady_width(span := key[place])) is None:
            continue
        fits = (span.start >= 0) & (span.stop >= 0) & (span.stop <= x.shape[axis])
        message = "the moving slice {}:{} must lie within its axis"
        rows = clip(span.start + arange(width), 0, x.shape[axis] - 1)
        window, key[place] = (*[slice(None)] * axis, rows), slice(None)
        if isinstance(node.op, Index):
            result = x[window][tuple(key)]
        else:
            target = x[window].at[tuple(key)]
            result = (target.add if node.op.adds else target.set)(node.inputs[1])
        result = require(result, fits, message, span.start, span.stop)
        return result if isinstance(node.op, Index) else x.at[window].set(result)
    return None


def resolve_windows(outputs: Sequence[Node]) -> list[Node]:
    return rewrite(outputs, [Phase("windows", (slide_window,))])


def _steady_width(span: object) -> Node | None:
    """stop - start, if it is free of some variable that the bounds have."""
    if not isinstance(span, slice) or span.step is not None:
        return None
    if not isinstance(span.start, Node) or not isinstance(span.stop, Node):
        return None
    if not (moving := _variables(span.start)):
        return None
    terms = _expand(span.stop)
    terms.subtract(_expand(span.start))
    width = as_length(0)
    for factors, coefficient in terms.items():
        if coefficient:
            width = width + math.prod(factors, start=as_length(coefficient))
    return maximum(width, 0) if moving - _variables(width) else None


def _expand(node: Node) -> _Polynomial:
    found: dict[Node, _Polynomial] = {}
    for x in toposort([node], stop=lambda x: not _is_arithmetic(x)):
        if x.is_constant and x.dtype.kind in "iu" and not x.ndim:
            found[x] = Counter({(): known_length(x) or 0})
        elif not _is_arithmetic(x):
            found[x] = Counter({(x,): 1})
        else:
            found[x] = _combine(x, found[x.inputs[0]], found[x.inputs[-1]])
    return found[node]


def _is_arithmetic(node: Node) -> bool:
    is_known_op = node.op in (add, subtract, multiply, negative) or isinstance(
        node.op, Cast | Named
    )
    return is_known_op and all(x.dtype.kind == "i" for x in (node, *node.inputs))


def _combine(node: Node, first: _Polynomial, last: _Polynomial) -> _Polynomial:
    total: _Polynomial = Counter()
    if node.op is multiply:
        for (a, m), (b, n) in itertools.product(first.items(), last.items()):
            total[tuple(sorted(a + b, key=lambda x: x.serial))] += m * n
        return total
    if node.op is not negative:
        total.update(first)
    if node.op is add:
        total.update(last)
    elif node.op in (subtract, negative):
        total.subtract(last)
    return total


def _variables(node: Node) -> set[Node]:
    """The leaves whose values, and not just their shapes, a scalar depends on."""
    order = toposort([node], stop=lambda x: isinstance(x.op, Dim))
    return {x for x in order if not x.inputs and not x.is_constant}
