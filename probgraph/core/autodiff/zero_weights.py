"""Derivatives of sums in log space, where a weight may be exactly zero.

The derivative of y = logsumexp(log(w) + s) in w is exp(s - y). The chain rule reaches it as
exp(log(w) + s - y) / w, which at w = 0 is 0 / 0. So before a graph is differentiated, each log
probability that leads from a logarithm into such a sum is split in two: a factor, which is 1 or a
weight that is zero here, and the log of all the rest. The sum is then linear in the factors.

Values do not change. A logarithm that the stable forms remove, as of a sigmoid, needs none of this.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.control_flow.cond import Cond, choose
from probgraph.core.control_flow.cumulative import Cumsum
from probgraph.core.control_flow.loop import Carry, Loop, LoopSpec
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_value, transform
from probgraph.core.primitives import reductions
from probgraph.core.primitives.backward import active_nodes
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.creation import full, ones_like
from probgraph.core.primitives.elementwise import (
    add,
    clip,
    exp,
    expm1,
    isfinite,
    log,
    log1p,
    logaddexp,
    masked,
    maximum,
    minimum,
    multiply,
    negative,
    square,
    subtract,
    where,
)
from probgraph.core.primitives.identity import Bundle, stop_gradient
from probgraph.core.primitives.indexing import Index, Update
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import broadcast_to, expand_dims
from probgraph.core.primitives.special import (
    if_possible,
    log1mexp,
    log_both,
    log_ndtr,
    portable,
    softplus,
    xlog1py,
    xlogy,
)
from probgraph.core.rewrites.log_space import copied_operands, with_copied
from probgraph.core.rewrites.rule import addends

# For each logarithm, what it is the logarithm of.
_WEIGHTS: dict[object, Callable[..., Node]] = {
    log: lambda w: w,
    log1p: lambda x: 1 + x,
    log1mexp: lambda x: -expm1(x),
}
_TIMES_LOG = {xlogy: log, xlog1py: log1p}


class LogSplit(NamedTuple):
    """log(factor) + rest, both in the shape of the whole. Each entry of the factor is 0 or 1."""

    factor: Node
    rest: Node


def _log_max_slope(xp: ModuleType, x: Any) -> Any:
    return xp.full_like(x, math.log(np.finfo(x.dtype).max) - 20)


# The log of the largest slope at a zero weight, in whatever precision x is computed.
# A sum of many such slopes is still finite.
log_max_slope = portable("log_steepest", _log_max_slope, None)


def _factor_vjp(g: Node, y: Node, w: Node) -> Node:
    # A slope past the range of floats stays finite, for a weight such as 0 * a to cancel it.
    limit = exp(log_max_slope(w))
    return masked(w == 0, clip(g, -limit, limit))


# w where it is zero, and 1 elsewhere
_zero_factor = Elementwise(
    "zero_factor",
    lambda w: np.not_equal(w, 0).astype(w.dtype),
    lambda w: (w != 0).astype(w.dtype),
    _factor_vjp,
)


def with_linear_weights(outputs: Sequence[Node], wrt: Sequence[Node]) -> list[Node]:
    """Equal graphs, whose derivatives in `wrt` are right where a weight is zero."""
    return _Splitter(wrt, {}, is_body=False).rewrite(outputs)


class _Splitter:
    """The rewrite of one graph, or of one body, some of whose arguments arrive split."""

    def __init__(
        self, sources: Collection[Node], splits: Mapping[Node, LogSplit], is_body: bool = True
    ) -> None:
        self._sources, self._splits, self._is_body = sources, dict(splits), is_body
        self._may_overflow: set[Node] = set()  # the log probabilities with a term -exp(x)
        self._active: set[Node] = set()
        self.may_vanish = set(splits)  # the log probabilities with a weight that may be zero
        self.has_sums = False

    def rewrite(self, outputs: Sequence[Node]) -> list[Node]:
        self._active = active_nodes(toposort(outputs), self._sources)
        return transform(outputs, self._visit)

    def split(self, x: Node) -> LogSplit:
        def is_settled(node: Node) -> bool:
            return node in self._splits or node not in self.may_vanish

        for node in toposort([x], stop=is_settled):
            if not is_settled(node):
                self._splits[node] = LogSplit(
                    *(broadcast_to(y, node.shape) for y in self._find(node))
                )
        return self._splits[x] if x in self.may_vanish else LogSplit(ones_like(x), x)

    def _visit(self, old: Node, node: Node) -> Node:
        if old not in self._active or node in self.may_vanish:
            return node
        op = node.op
        if isinstance(op, Loop | Cond):
            moving = [x in self._active for x in old.inputs]
            return (self._loop if isinstance(op, Loop) else self._cond)(node, moving)
        if node.type.parts or node.dtype.kind != "f":
            return node
        is_sum = op is logaddexp or isinstance(op, reductions.Logsumexp)
        subtracts_exp = op in (negative, subtract) and node.inputs[-1].op is exp
        if subtracts_exp or not self._may_overflow.isdisjoint(_log_factors(node)):
            self._may_overflow.add(node)
        if op in _WEIGHTS or op in _TIMES_LOG:
            is_positive = op is log1mexp and _is_log_of_link(node.inputs[0])
            if old.inputs[-1] in self._active and not is_positive:
                self.may_vanish.add(node)
        elif (is_sum or op is exp) and not self.may_vanish.isdisjoint(node.inputs):
            self.has_sums = True
            return self._sum(node) if is_sum else _shifted_exp(self.split(node.inputs[0]), 0)
        elif is_sum and not self._may_overflow.isdisjoint(node.inputs):
            self.has_sums = True
            return op(*map(if_possible, node.inputs))
        elif op is multiply and self._active.issuperset(old.inputs):
            pass  # the exponent is a shape parameter and no count, so the base is no weight
        elif not self.may_vanish.isdisjoint(_log_factors(node)):
            # In a loop, a mask over a whole table would cost too much at every step.
            if isinstance(op, Index) and not self._is_body:
                node = op(self._mask_unpicked(node), *node.inputs[1:])
            self.may_vanish.add(node)
        return node

    def _mask_unpicked(self, node: Node) -> Node:
        """What an index reads from, masked so that a log 0 which it skips has no slope."""
        table, *positions = node.inputs
        picked = Update(node.op.pattern, adds=False)(
            full(table.shape, False), full(node.shape, True), *positions
        )
        self.may_vanish.add(table := where(picked, table, 0))
        return table

    def _find(self, node: Node) -> tuple[Node, Node]:
        op, inputs = node.op, node.inputs
        if op in _WEIGHTS:
            weight = _WEIGHTS[op](*inputs)
            return _zero_factor(weight), where(weight == 0, 0, node)
        if op in _TIMES_LOG:
            return _power(LogSplit(*self._find(_TIMES_LOG[op](inputs[1]))), inputs[0])
        if op is multiply:
            x, power = inputs if inputs[0] in self.may_vanish else inputs[::-1]
            return _power(self.split(x), power)
        factors, rests = zip(*map(self.split, _log_factors(node)))
        if copied_operands(node):
            return with_copied(node, factors), with_copied(node, rests)
        rest = op(*rests, *inputs[len(rests) :])
        if op in (add, log_both):
            return multiply(*factors), rest
        if op in (subtract, if_possible):
            return factors[0], rest
        return _product(lambda parts: op(*parts, *inputs[len(rests) :]), factors), rest

    def _sum(self, node: Node) -> Node:
        """logsumexp or logaddexp, scaled by its largest term that is not zero, if there is one."""
        terms = [_without_impossible(self.split(x)) for x in node.inputs]

        def largest(parts: list[Node]) -> Node:
            if node.op is logaddexp:
                return maximum(*parts)
            (x,) = parts
            may_be_empty = not all(x.type.shape[axis] for axis in node.op.axes)
            return (reductions.logsumexp if may_be_empty else reductions.max)(x, node.op.axes)

        top = largest([where(x.factor == 0, -math.inf, x.rest) for x in terms])
        top = where(top == -math.inf, largest([x.rest for x in terms]), top)
        top = stop_gradient(where(isfinite(top), top, 0))
        if node.op is logaddexp:
            total = add(*(_shifted_exp(x, top) for x in terms))
        else:
            total = reductions.sum(
                _shifted_exp(terms[0], expand_dims(top, node.op.axes)), node.op.axes
            )
        rest = where(total == 0, 0, log(total)) + top
        return self._record_split(
            where(total == 0, -math.inf, rest), LogSplit(_zero_factor(total), rest)
        )

    def _record_split(self, node: Node, split: LogSplit) -> Node:
        self.may_vanish.add(node)
        self._splits[node] = split
        return node

    def _loop(self, node: Node, moving: Sequence[bool]) -> Node:
        """The loop, with two more arguments or results for each one that is split."""
        spec = LoopSpec.of(node)
        outer = dict(zip(spec.arguments[1:], node.inputs[3:]))
        sources = [*spec.carries, *(x for x, moves in zip(outer, moving[3:]) if moves)]
        found = {x for x in outer if outer[x] in self.may_vanish}
        while True:
            parts = {x: _placeholders(x) for x in outer if x in found}
            inner = _Splitter(sources, parts)
            updates, ys, flags = node.op.split_outputs(inner.rewrite(spec.outputs))
            new = dict(zip(spec.carries, updates))
            found |= {x for x in new if new[x] in inner.may_vanish}
            if len(found) == len(parts):
                break
        if not inner.has_sums:
            return node
        self.has_sums = True
        consts, xs = dict(spec.consts), dict(spec.xs)
        carries = {x: Carry(outer[x], new[x]) for x in new}
        for x, own in parts.items():
            if x in new:
                carries.update(zip(own, map(Carry, self.split(outer[x]), inner.split(new[x]))))
            else:
                (consts if x in spec.consts else xs).update(zip(own, self.split(outer[x])))
        rows = [i for i, y in enumerate(ys) if y in inner.may_vanish]
        all_ys = [*ys, *(part for i in rows for part in inner.split(ys[i]))]
        finals, stacked, edge = spec.replace(
            consts=consts, carries=carries, xs=xs, ys=all_ys, until=next(iter(flags), None)
        ).build()
        for x in found & set(new):
            self._record_split(finals[x], LogSplit(*(finals[part] for part in parts[x])))
        self._record_splits(stacked, len(ys), rows)
        return Bundle()(*(finals[x] for x in new), *stacked[: len(ys)], edge)

    def _cond(self, node: Node, moving: Sequence[bool]) -> Node:
        condition, *operands = node.inputs
        outer = {placeholder(x.type): x for x in operands}
        sources = [x for x, moves in zip(outer, moving[1:]) if moves]
        parts = {x: _placeholders(x) for x in outer if outer[x] in self.may_vanish}
        inners = [_Splitter(sources, parts) for _ in node.op.bodies]
        branches = [inner.rewrite(body(*outer)) for inner, body in zip(inners, node.op.bodies)]
        if not any(inner.has_sums for inner in inners):
            return node
        self.has_sums, count = True, len(node.type.parts)
        places = [
            i for i in range(count) if any(b[i] in x.may_vanish for x, b in zip(inners, branches))
        ]
        for inner, branch in zip(inners, branches):
            branch += [part for i in places for part in inner.split(branch[i])]
        for x, own in parts.items():
            outer.update(zip(own, self.split(outer[x])))
        chosen = choose(condition, outer, branches)
        self._record_splits(chosen, count, places)
        return Bundle()(*chosen[:count])

    def _record_splits(self, results: Sequence[Node], count: int, places: Sequence[int]) -> None:
        """The first `count` results are followed by the two parts of each of those at `places`."""
        for i, factor, rest in zip(places, results[count::2], results[count + 1 :: 2]):
            self._record_split(results[i], LogSplit(factor, rest))


def _log_factors(node: Node) -> Sequence[Node]:
    """If the node is a log probability, the operands that are logs of its factors."""
    op, inputs = node.op, node.inputs
    if op in (add, log_both, if_possible) or isinstance(op, reductions.Sum | Cumsum):
        return inputs
    if op is subtract:
        return inputs[:1]
    if op is multiply:  # a power, which cannot be zero if its exponent is negative
        values = (known_value(x) for x in inputs if not x.ndim)
        return () if any(x is not None and x < 0 for x in values) else inputs
    if isinstance(op, Update):
        return inputs[:2]
    return [inputs[i] for i in copied_operands(node)]


def _is_log_of_link(x: Node) -> bool:
    """Whether x is the log of a product of links and constant probabilities, and so below 0."""

    def is_below(node: Node) -> bool:
        if (value := known_value(node)) is not None:
            return bool(np.all(value <= 0))
        return node.op is log_ndtr or (node.op is negative and node.inputs[0].op in (softplus, exp))

    terms = addends(x)
    return all(is_below(term.inputs[0] if isinstance(term.op, Index) else term) for term in terms)


def _power(base: LogSplit, exponent: Node) -> LogSplit:
    is_infinite = (base.factor == 0) & (exponent < 0)
    factor = where(is_infinite, 1, base.factor**exponent)
    return LogSplit(factor, where(is_infinite, math.inf, base.rest * exponent))


def _product(total: Callable[[Sequence[Node]], Node], factors: Sequence[Node]) -> Node:
    """The products of the entries that `total` adds up, right to second order in the zeros."""
    count = total([astype(x == 0, x.dtype) for x in factors])
    zeros = [where(x == 0, x, 0) for x in factors]
    first = total(zeros)
    second = (square(first) - total([square(x) for x in zeros])) / 2
    return where(count == 0, 1, where(count == 1, first, where(count == 2, second, 0)))


def _without_impossible(term: LogSplit) -> LogSplit:
    """Beside a weight of zero, the rest need not be a number."""
    is_out = (term.rest == -math.inf) | ((term.factor == 0) & ~isfinite(term.rest))
    return LogSplit(term.factor, where(is_out, -math.inf, term.rest))


def _shifted_exp(term: LogSplit, shift: Node | float) -> Node:
    """exp(term - shift)."""
    rest = term.rest - shift
    capped = where(term.factor == 0, minimum(rest, log_max_slope(rest)), rest)
    return _zero_factor(term.factor) * exp(capped)


def _placeholders(x: Node) -> LogSplit:
    return LogSplit(placeholder(x.type), placeholder(x.type))
