"""Choices among draws. A choice that is itself random is summed out, which makes a mixture."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.sizes import with_example_shapes
from probgraph.core.graph.traversal import dependents, known_value
from probgraph.core.graph.types import shapes_agree
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.elementwise import SELECT
from probgraph.core.primitives.identity import Identity
from probgraph.core.primitives.indexing import Index, InRange, Span, array_axes, fill
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import BroadcastTo
from probgraph.core.rewrites.phases import optimise
from probgraph.distributions import constraints
from probgraph.distributions.base.atoms import dominant_components
from probgraph.distributions.base.distribution import Distribution, Draw, Pair, declared_parameters
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.constraints import Bounds, ends, hull, last_axes
from probgraph.distributions.derived.derivation import (
    Derivation,
    Kind,
    Score,
    makes_noise,
    not_derivable,
    require_derivable,
    spread_over_entries,
    unbroadcast,
)

MAX_COMPONENTS = 256

_SHARED = "one draw may end up in several of its entries"


def select(node: Node, value: Node, state: Derivation) -> Score:
    """`where`. Each entry is scored by the branch that it came from."""
    condition, *branches = node.inputs
    if state.is_random(condition):
        return sum_out(node, value, state, "its condition is not a draw with few outcomes")
    condition = state.resolve(condition)
    if (fixed := _uniform_value(condition)) is not None:
        return _score_branch(node, branches[not fixed], value, state)
    forks = [state.fork(), state.fork()]
    a, b = (_score_branch(node, x, value, fork) for x, fork in zip(branches, forks))
    state.join(*forks)
    coupled = max(a.coupled, b.coupled)
    if any(n != 1 for n in condition.type.shape[max(condition.ndim - coupled, 0) :]):
        raise not_derivable(node, "it takes only some of the entries of a joint draw")
    kind, is_apart = _common_kind(node, [a, b]), _keeps_entries_apart(node, condition, state)

    def tails() -> Pair:
        assert a.tails is not None
        assert b.tails is not None
        below, above = (pg.where(condition, x, y) for x, y in zip(a.tails(), b.tails()))
        return below, above

    sides = zip(ends(a.bounds), ends(b.bounds))
    bounds = constraints.interval(
        *(x if x is y else pg.where(condition, x, y) for x, y in sides)
    ).bounds
    terms, atoms = pg.where(condition, a.terms, b.terms), pg.where(condition, a.atoms, b.atoms)
    terms = require_derivable(terms, is_apart, node, _SHARED)
    return Score(terms, kind, atoms, bounds, coupled, tails if a.tails and b.tails else None)


def _uniform_value(condition: Node) -> bool | None:
    """The condition's value, if it is known and the same for every entry."""
    (condition,) = optimise([condition], final=False)
    known = known_value(condition.inputs[0] if isinstance(condition.op, BroadcastTo) else condition)
    return bool(known.all()) if known is not None and known.all() == known.any() else None


def _score_branch(node: Node, x: Node, value: Node, state: Derivation) -> Score:
    score = state.score(x, unbroadcast(value, x, node) if state.is_random(x) else value)
    return replace(score, terms=pg.broadcast_to(score.terms, value.shape))


def sum_out(node: Node, value: Node, state: Derivation, obstacle: str) -> Score:
    """p(value) = Σ_k P(choice = k) p(value | k), for a random choice that stands in the way.

    If there is no such choice, the node is refused for the `obstacle`.
    """
    if (found := _find_choice(node, state)) is None:
        raise not_derivable(node, obstacle)
    choice, outcomes, is_complete = found
    extra = node.ndim - choice.ndim
    if choice.ndim and not _acts_entrywise(choice, node, state):
        raise not_derivable(node, "an entry of a random choice bears on more than its own result")

    is_apart = _keeps_entries_apart(node, choice, state)
    forks, scores, weights = [], [], []
    for k in outcomes:
        forks.append(fork := state.fork())
        choice_score = fork.score(choice, pg.full(value.shape[: choice.ndim], k, value.dtype))
        scores.append(score := fork.score(node, value))
        weights.append(choice_score.terms)
        if choice_score.coupled or score.coupled > extra:
            raise not_derivable(
                node, "its choices, or the entries that they choose, are not independent"
            )
    state.join(*forks)
    if extra:
        state.replay.need_whole(value, last_axes(extra))

    def by_component(parts: Sequence[Node]) -> Node:
        return pg.stack(
            [pg.sum(pg.broadcast_to(x, value.shape), last_axes(extra)) for x in parts], -1
        )

    kind, log_weights = _common_kind(node, scores), pg.stack(weights, -1)
    terms, atoms = log_weights + by_component([x.terms for x in scores]), scores[0].atoms
    if kind is Kind.MIXED:
        terms = pg.where(
            dominant_components(terms, by_component([x.atoms for x in scores])), terms, -math.inf
        )
        counts = pg.expand_dims(terms > -math.inf, range(choice.ndim, node.ndim))
        atoms = pg.any(
            counts & pg.stack([pg.broadcast_to(x.atoms, value.shape) for x in scores], -1), -1
        )

    def tails() -> Pair:
        sides = zip(*(x.tails() for x in scores if x.tails))
        below, above = (pg.logsumexp(log_weights + by_component(side), -1) for side in sides)
        return below, above

    fits = pg.equal(choice.size, math.prod(node.shape[: choice.ndim]))
    terms = require_derivable(terms, fits, node, "it broadcasts one choice to several entries")
    terms = require_derivable(terms, is_apart, node, _SHARED)
    total = require_derivable(
        pg.logsumexp(terms, -1), is_complete, node, "the number of outcomes has changed"
    )
    has_tails = not extra and all(x.tails for x in scores)
    bounds = hull([x.bounds for x in scores])
    return Score(
        spread_over_entries(total, value), kind, atoms, bounds, extra, tails if has_tails else None
    )


def _common_kind(node: Node, scores: Sequence[Score]) -> Kind:
    kinds = {x.kind for x in scores}
    if Kind.SINGULAR in kinds and len(kinds) > 1:
        raise not_derivable(node, "it chooses among draws that lie in sets of different dimensions")
    return Kind.common(kinds)


def _find_choice(node: Node, state: Derivation) -> tuple[Node, range, Node] | None:
    """The draw that sets a random condition or index, its outcomes, and whether they are all."""
    random = state.random_nodes(node)
    keys = [
        key
        for x in _visible_ancestors([node], random)
        for key in (
            x.inputs[:1] if x.op is SELECT else x.inputs[1:] if isinstance(x.op, Index) else ()
        )
        if key in random
    ]
    exposed, comparisons = _visible_ancestors(keys, random), []
    for x in filter(exposed.__contains__, random):
        if isinstance(x.op, Draw):
            support = x.op.distribution(x).support
            if (
                support.is_discrete
                and not support.event_dim
                and (found := _outcomes(support.bounds, state))
            ):
                return x, *found
        elif x.dtype == bool and x.op is not SELECT:
            comparisons.append(x)
    return (comparisons[0], range(2), pg.constant(True)) if comparisons else None


def _visible_ancestors(outputs: Sequence[Node], random: Collection[Node]) -> set[Node]:
    """The random ancestors, but for those that only serve to simulate a draw."""
    found = set(outputs)
    for x in reversed(list(random)):
        if x in found:
            found.update(x.inputs[isinstance(x.op, Draw) :])
    return {x for x in found if x in random}


def _outcomes(bounds: Bounds, state: Derivation) -> tuple[range, Node] | None:
    low, high = bounds
    if low is None or high is None or state.is_random(low, high):
        return None
    low, high = state.resolve(pg.min(low)), state.resolve(pg.max(high))
    first, last = map(known_value, with_example_shapes([low, high]))
    if first is None or last is None or not last - first < MAX_COMPONENTS:
        return None
    return range(int(first), int(last) + 1), (low >= int(first)) & (high <= int(last))


def _keeps_entries_apart(node: Node, choice: Node, state: Derivation) -> Node:
    """Whether no entry of a draw can reach two entries of `node`, whatever each of them chooses."""
    holds = pg.constant(True)
    if not choice.ndim:
        return holds
    random, chosen = state.random_nodes(node), state.random_nodes(choice)
    reached, seen = {node}, set[Node]()
    for x in reversed(list(random)):
        if x not in reached or x in chosen:
            continue
        if isinstance(x.op, Elementwise | Cast | Identity) and not isinstance(x.op, Draw):
            reached.update(x.inputs)
            continue
        # Here entries may move, so this must be the only way to the draws behind it.
        sources = {
            y
            for y in state.random_nodes(x)
            if y not in chosen and (makes_noise(y) or y in state.external_draws)
        }
        holds &= seen.isdisjoint(sources)
        seen |= sources
        if isinstance(x.op, Index) and sources and state.is_random(*x.inputs[1:]):
            fixed = [state.resolve(y) for y in x.inputs[1:] if y not in random]
            holds &= functools.reduce(
                pg.logical_or,
                (_has_distinct_positions(y, choice) for y in fixed),
                pg.constant(False),
            )
    return holds


def _has_distinct_positions(positions: Node, choice: Node) -> Node:
    """Whether each entry of the choice has a position of its own."""
    return pg.equal(positions.size, choice.size) & pg.all(pg.diff(pg.sort(pg.ravel(positions))) > 0)


def _acts_entrywise(choice: Node, node: Node, state: Derivation) -> bool:
    """Whether the choice's axes lead those of every node from it to `node`, entry for entry."""
    random = state.random_nodes(node)
    exposed = _visible_ancestors([node], random)
    moved = dependents([x for x in random if x in exposed], [choice])
    rank = choice.ndim
    return all(
        shapes_agree(x.type.shape[:rank], choice.type.shape) and _keeps_leading_axes(x, moved, rank)
        for x in moved - {choice}
    )


def _keeps_leading_axes(x: Node, moved: Collection[Node], rank: int) -> bool:
    op, ranks = x.op, {each.ndim for each in x.inputs if each in moved}
    if isinstance(op, Draw):
        return all(
            n == x.ndim - op.distribution(x).event_dim
            for n in _batch_ranks(op.distribution(x), moved)
        )
    if isinstance(op, Index) and x.inputs[0] in moved:
        whole = Span(None, None, None)
        only_widens = all(item in (whole, None, Ellipsis) for item in op.pattern)
        return only_widens and all(item == whole for item in op.pattern[:rank])
    if isinstance(op, Index):
        axes = array_axes(fill(op.pattern, x.inputs[1:]))
        return axes.start == 0 and ranks == {len(axes)}
    return isinstance(op, Elementwise | Cast | Identity | InRange | BroadcastTo) and ranks == {
        x.ndim
    }


def _batch_ranks(distribution: Distribution, moved: Collection[Node]) -> Iterator[int]:
    """The number of batch axes of each parameter that is moved, or -1 where that is not plain."""
    for name, x in distribution.parameters.items():
        if isinstance(x, Node) and x in moved:
            yield x.ndim - declared_parameters(distribution)[name].constraint.event_dim
    direct = {x for x in distribution.parameters.values() if isinstance(x, Node)}
    yield from (-1 for x in nodes_of(distribution) if x in moved and x not in direct)
