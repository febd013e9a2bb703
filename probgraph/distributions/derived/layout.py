"""The scores of ops that move entries about, join them or add them up along an axis."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

from probgraph import core as pg
from probgraph.core.control_flow.cumulative import Cumsum
from probgraph.core.graph.node import Node, Op
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.indexing import Index, Span, fill
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, Transpose
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import Pair, as_float
from probgraph.distributions.constraints import ends
from probgraph.distributions.derived import switches
from probgraph.distributions.derived.derivation import (
    Derivation,
    Kind,
    Score,
    makes_noise,
    not_derivable,
    require_derivable,
    rule,
    unbroadcast,
)

_WHOLE, _REVERSED = Span(None, None, None), Span(None, None, -1)


@rule.register(Reshape | BroadcastTo)
def _(op: Op, node: Node, value: Node, state: Derivation) -> Score:
    x = node.inputs[0]
    score = state.score(
        x,
        pg.reshape(unbroadcast(value, x, node) if isinstance(op, BroadcastTo) else value, x.shape),
    )
    tail = x.type.shape[x.ndim - score.coupled :]
    keeps_events = not tail or (None not in tail and node.type.shape[-len(tail) :] == tail)
    coupled = score.coupled if keeps_events else node.ndim
    return _rearrange(score, lambda y: pg.reshape(y, value.shape), coupled)


@rule.register
def _(op: Transpose, node: Node, value: Node, state: Derivation) -> Score:
    places = [op.axes.index(axis) for axis in range(node.ndim)]
    score = state.score(node.inputs[0], pg.transpose(value, places))
    return _rearrange(
        score, op, node.ndim - min(places[node.ndim - score.coupled :], default=node.ndim)
    )


@rule.register
def _(op: Index, node: Node, value: Node, state: Derivation) -> Score:
    x, *operands = node.inputs
    if state.is_random(*operands):
        return switches.sum_out(node, value, state, "its index is not a draw with few outcomes")
    key = fill(op.pattern, [state.resolve(each) for each in operands])
    if all(item in (_WHOLE, _REVERSED, None, Ellipsis) for item in op.pattern):
        score = state.score(x, value[tuple(0 if item is None else item for item in key)])
        kept = [i for i, item in enumerate(p for p in op.pattern if p is not Ellipsis) if item]
        coupled = node.ndim - kept[-score.coupled] if score.coupled else 0
        return _rearrange(score, lambda y: y[key], coupled)

    # The entries that are not picked get NaN, which has no probability and passes no gradient.
    fork = state.fork()
    score = fork.score(x, pg.full(x.shape, math.nan, value.dtype).at[key].set(value))
    state.join(fork)
    spans = [item for item in op.pattern if item is not Ellipsis]
    if any(item != _WHOLE for item in spans[len(spans) - score.coupled :]):
        raise not_derivable(node, "it takes only some of the entries of a joint draw")
    score = _rearrange(score, lambda y: y[key], score.coupled)
    if not any(each.ndim for each in operands):
        return score
    once = pg.all(pg.zeros(x.shape, "int64").at[key].add(1) <= 1)
    return replace(
        score, terms=require_derivable(score.terms, once, node, "it picks one draw several times")
    )


@rule.register
def _(op: Concatenate, node: Node, value: Node, state: Derivation) -> Score:
    """The chain rule: a part is scored given those that it is made from."""
    parts, before = node.inputs, (slice(None),) * op.axis
    edges = list(itertools.accumulate((x.shape[op.axis] for x in parts), initial=0))
    random = [state.random_nodes(x) for x in parts]
    sources = [
        {x for x in nodes if makes_noise(x) or x in state.external_draws} for nodes in random
    ]
    values = [value[(*before, slice(*span))] for span in itertools.pairwise(edges)]
    found = {}
    for i in sorted(range(len(parts)), key=lambda i: len(sources[i])):
        if random[i] and not state.is_random(parts[i]):
            raise not_derivable(node, "one draw is used twice")
        found[i] = state.score(parts[i], values[i])
    scores = [found[i] for i in range(len(parts))]

    def joined(pieces: Any) -> Node:
        full = [pg.broadcast_to(x, score.terms.shape) for x, score in zip(pieces, scores)]
        return pg.concatenate(full, op.axis)

    def tails() -> Pair:
        below, above = map(joined, zip(*(x.tails() for x in scores if x.tails)))
        return below, above

    is_chained = sum(map(len, sources)) > len(set().union(*sources))
    if is_chained:
        order = [pg.ravel(values[i]) for i in found]
        state.replay.need_prefix(pg.concatenate(order), 0)
    coupled = node.ndim if is_chained else max(x.coupled for x in scores)
    sides = zip(*(ends(x.bounds) for x in scores))
    bounds = constraints.interval(
        *(s[0] if len(set(s)) == 1 and not s[0].ndim else joined(s) for s in sides)
    ).bounds
    terms, atoms = joined(x.terms for x in scores), joined(x.atoms for x in scores)
    kind = Kind.common(x.kind for x in scores)
    return Score(
        terms, kind, atoms, bounds, coupled, tails if all(x.tails for x in scores) else None
    )


@rule.register
def _(op: Cumsum, node: Node, value: Node, state: Derivation) -> Score:
    """Differences undo it, and its Jacobian is one."""
    (x,), before = node.inputs, (slice(None),) * op.axis
    steps = pg.concatenate([value[(*before, slice(1))], pg.diff(value, axis=op.axis)], op.axis)
    score = state.score(x, steps)
    state.replay.need_prefix(value, op.axis)
    if score.kind is not Kind.CONTINUOUS and x.dtype.kind == "f":  # rounding would hide an atom
        raise not_derivable(
            node, "its operand has neither a density throughout nor an integer dtype"
        )
    if x.dtype.kind in "iu" and x.dtype.itemsize < 8:
        raise not_derivable(node, f"its {x.dtype} sums may wrap around. Sum in int64")
    lowest = known_value(pg.all(ends(score.bounds)[0] >= 0))
    coupled = max(score.coupled, node.ndim - op.axis)
    return replace(
        score, bounds=(as_float(0) if lowest else None, None), coupled=coupled, tails=None
    )


def _rearrange(score: Score, move: Any, coupled: int) -> Score:
    """The score of the same entries in other places."""

    def each(x: Node) -> Node:
        return move(pg.broadcast_to(x, score.terms.shape)) if x.ndim else x

    def tails() -> Pair:
        assert score.tails is not None
        below, above = map(each, score.tails())
        return below, above

    low, high = (x if x is None else each(x) for x in score.bounds)
    terms = move(score.terms)
    return Score(
        terms, score.kind, each(score.atoms), (low, high), coupled, tails if score.tails else None
    )
