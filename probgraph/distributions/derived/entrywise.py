"""Scores of draws, and of the entrywise ops that are applied to them."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from probgraph import core as pg
from probgraph.core.graph.node import Node, Op, toposort
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.elementwise import SELECT
from probgraph.core.primitives.identity import Identity, require
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.distributions.base.atoms import atoms_of, has_atoms, log_below
from probgraph.distributions.base.distribution import (
    Distribution,
    Draw,
    Pair,
    as_float,
    not_defined,
)
from probgraph.distributions.base.tree import replace_nodes, tree_map
from probgraph.distributions.bijectors import Bijector, Power, supports
from probgraph.distributions.combinators.censored import CensoredLikelihood
from probgraph.distributions.constraints import has_volume, last_axes
from probgraph.distributions.continuous.gamma import Exponential, Gamma
from probgraph.distributions.continuous.location_scale import LocationScale
from probgraph.distributions.continuous.normal import LogNormal
from probgraph.distributions.continuous.uniform import Uniform
from probgraph.distributions.derived import inverses, switches
from probgraph.distributions.derived.derivation import (
    Derivation,
    Kind,
    Score,
    makes_noise,
    not_derivable,
    point_mass,
    require_derivable,
    rule,
    spread_over_entries,
    unbroadcast,
)
from probgraph.distributions.derived.inverses import INVERTIBLE, RECIPROCAL

# For x compared with c, whether the result is true if x is below c, at it, and above it.
_COMPARISONS = {
    "less": (True, False, False),
    "less_equal": (True, True, False),
    "equal": (False, True, False),
    "not_equal": (True, False, True),
    "greater_equal": (False, True, True),
    "greater": (False, False, True),
}


@rule.register
def _(op: Draw, node: Node, value: Node, state: Derivation) -> Score:
    drawn, *parameters = node.inputs
    if state.is_random(*parameters):
        return switches.sum_out(node, value, state, "its parameters depend on a hidden draw")
    given = set(parameters)
    noise = [
        x for x in toposort([drawn], stop=given.__contains__) if x not in given and makes_noise(x)
    ]
    # A copy of a draw with other parameters is another node, but it has the same keys.
    state.mark_counted(node, [node, *(x.inputs[0] for x in noise if not x.op.bodies)])
    distribution = replace_nodes(op.distribution(node), {x: state.resolve(x) for x in given})
    # Flags say how data were censored. What is drawn is the base, and so that is what is scored.
    distribution = tree_map(distribution, CensoredLikelihood, _uncensored)
    if (point := degenerate_value(distribution)) is not None:
        return point_mass(point, value)
    return _score_draw(require_width(distribution), value, state)


def _uncensored(censored: CensoredLikelihood) -> Distribution:
    if censored.event_dim:
        raise not_defined(censored, "a density for its draws, which repeat one number")
    return censored.base_dist


def _score_draw(distribution: Distribution, value: Node, state: Derivation) -> Score:
    support = distribution.support
    if support.is_discrete or has_atoms(support):
        kind = Kind.DISCRETE if support.is_discrete else Kind.MIXED
    else:
        kind = Kind.CONTINUOUS if has_volume(support) else Kind.SINGULAR

    def tails() -> Pair:
        return log_below(distribution, value), distribution.log_sf(value)

    terms = pg.where(
        pg.isnan(value), -math.inf, spread_over_entries(distribution.log_prob(value), value)
    )
    if rank := distribution.event_dim:
        state.replay.need_whole(value, last_axes(rank))
    return Score(
        terms, kind, atoms_of(support, value), support.bounds, rank, None if rank else tails
    )


@rule.register(Elementwise | Cast | Identity)
def _(op: Op, node: Node, value: Node, state: Derivation) -> Score:
    random = state.random_nodes(node)
    if op is SELECT:
        return switches.select(node, value, state)
    if _link(node, random, state) is not None:
        return _score_invertible(node, value, state)
    places = [i for i, x in enumerate(node.inputs) if x in random]
    if len(places) > 1:
        return switches.sum_out(node, value, state, "both of its operands are random")
    if op.label in ("maximum", "minimum"):
        return _score_clip(node, places[0], value, state)
    if op.label in _COMPARISONS:
        return _score_comparison(node, places[0], value, state)
    raise not_derivable(node, "it has no inverse")


class _Link(NamedTuple):
    """A node that is an invertible function of one random operand."""

    node: Node
    operand: Node
    maps: list[Bijector]


def _link(node: Node, random: Collection[Node], state: Derivation) -> _Link | None:
    op, places = node.op, [i for i, x in enumerate(node.inputs) if x in random]
    if isinstance(op, Identity) and not isinstance(op, Draw):
        return _Link(node, node.inputs[0], [])
    if len(places) != 1 or node.dtype.kind == "c":
        return None
    x = node.inputs[places[0]]
    if isinstance(op, Cast):
        keeps_values = node.dtype.kind == "f" or x.dtype == bool or node.dtype.kind == x.dtype.kind
        return _Link(node, x, []) if keeps_values else None
    maps = INVERTIBLE.get((op.label, places[0])) if isinstance(op, Elementwise) else None
    if maps is None or (node.dtype == bool and len(node.inputs) > 1):
        return None
    others = [as_float(state.resolve(y)) for y in node.inputs if y is not x]
    try:
        return _Link(node, x, maps(*others))
    except ValueError as error:
        raise not_derivable(node, f"it has no inverse ({str(error).rstrip('.')})") from None


def _score_invertible(node: Node, value: Node, state: Derivation) -> Score:
    """Undo a run of invertible ops, score what it starts from, and come back up with Jacobians."""
    random = state.random_nodes(node)
    base, x = node, value
    steps: list[tuple[Node, Bijector, Node, Node]] = []  # (node, map, its input, its output)
    before_it, trial, values, links = state.fork(), state.fork(), {}, []
    while (link := _link(base, random, state)) is not None:
        values[base] = x
        links.append(link)
        for f in reversed(link.maps):
            before = supports.preimage(f, x)
            steps.append((base, f, before, x))
            x = before
        x = unbroadcast(x, link.operand, base) if len(base.inputs) > 1 and link.maps else x
        base = link.operand
    is_whole = base.dtype.kind != "f"

    def image(k: Node) -> Node:
        y = functools.reduce(lambda y, step: step[1].forward(y), reversed(steps), k)
        return pg.reshape(y, k.shape)

    if is_whole and steps:
        x = supports.snap(x, pg.reshape(value, x.shape), image(pg.rint(x)))
    score = trial.score(base, x)
    checks = []
    if is_whole and steps and node.dtype.kind == "f":
        checks.append(inverses.check_counts_distinct(node, image, x, value, score.bounds))
    for i, link in enumerate(links):
        if link.node.dtype.kind in "iu" and (link.maps or isinstance(link.node.op, Cast)):
            maps = [f for each in reversed(links[i:]) for f in each.maps]
            checks.append(inverses.check_no_wraparound(link.node, maps, base, score, before_it))
    if steps and not is_whole and score.kind is not Kind.CONTINUOUS:
        reason = "its operand has neither a density throughout nor whole values"
        return switches.sum_out(node, value, state, reason)
    state.adopt(trial)
    for each, its_value in values.items():
        state.learn(each, its_value)
    for step in reversed(steps):
        score = _score_image(score, *step)
    for check in checks:
        score = replace(score, terms=require_derivable(score.terms, *check))
    return score


def _score_image(score: Score, node: Node, f: Bijector, x: Node, y: Node) -> Score:
    """The score of y = f(x), from that of x."""
    is_possible = supports.in_image(f, y) & (score.terms > -math.inf)
    terms = score.terms
    if score.kind is Kind.CONTINUOUS:
        terms = terms - f.forward_and_log_det(x)[1]
    terms = pg.where(is_possible, terms, -math.inf)
    reason = f"it has an inverse only if its operand is always {f.domain}"
    terms = require_derivable(terms, supports.covers(f, score.bounds), node, reason)
    if f is RECIPROCAL:
        f = Power(-1.0)  # the same map on positive numbers, where it is monotone
        if not known_value(supports.covers(f, score.bounds)):
            return replace(score, terms=terms, bounds=(None, None), tails=None)
    inner = score.tails
    tails = None if inner is None else lambda: supports.carry_tails(f, y, inner())
    return replace(score, terms=terms, bounds=supports.image(f, score.bounds), tails=tails)


def _with_tails(node: Node, x: Node, at: Node, state: Derivation) -> tuple[Score, Pair]:
    """The score and tails of an operand whose own value stays hidden."""
    fork = state.fork()
    score = fork.score(x, unbroadcast(at, x, node))
    state.join(fork)
    if score.tails is None or score.coupled:
        raise not_derivable(node, "it needs the distribution function of each entry of its operand")
    try:
        return score, score.tails()
    except NotImplementedError as error:
        raise not_derivable(node, str(error).rstrip(".")) from None


def _score_clip(node: Node, place: int, value: Node, state: Derivation) -> Score:
    """max(x, c) or min(x, c): the limit takes the mass of the tail that it cuts off."""
    limit = as_float(state.resolve(node.inputs[1 - place]))
    score, tails = _with_tails(node, node.inputs[place], value, state)
    is_floor = node.op.label == "maximum"
    order = 1 if is_floor else -1
    (cut, kept), (near, far) = tails[::order], score.bounds[::order]
    is_at, is_beyond = value == limit, value < limit if is_floor else value > limit

    terms = pg.where(is_at, pg.logaddexp(cut, score.mass), score.terms)
    terms = pg.where(is_beyond, -math.inf, terms)
    cut, kept = pg.where(is_at | is_beyond, -math.inf, cut), pg.where(is_beyond, 0, kept)
    near, far = (
        limit if near is None else node.op(near, limit),
        None if far is None else node.op(far, limit),
    )
    kind = Kind.common([score.kind, Kind.DISCRETE])
    bounds, tails = ((near, far), (cut, kept)) if is_floor else ((far, near), (kept, cut))
    return Score(terms, kind, score.atoms | is_at, bounds, tails=lambda: tails)


def _score_comparison(node: Node, place: int, value: Node, state: Derivation) -> Score:
    """A comparison with a known threshold is a Bernoulli draw."""
    threshold = pg.broadcast_to(as_float(state.resolve(node.inputs[1 - place])), value.shape)
    score, (below, above) = _with_tails(node, node.inputs[place], threshold, state)
    outcomes = list(
        zip(_COMPARISONS[node.op.label][:: -1 if place else 1], (below, score.mass, above))
    )
    no, yes = (
        functools.reduce(pg.logaddexp, [mass for outcome, mass in outcomes if outcome is wanted])
        for wanted in (False, True)
    )

    def tails() -> Pair:
        return (
            pg.where(value > 1, 0, pg.where(value > 0, no, -math.inf)),
            pg.where(value < 0, 0, pg.where(value < 1, yes, -math.inf)),
        )

    terms = pg.where(value == 1, yes, pg.where(value == 0, no, -math.inf))
    return Score(terms, Kind.DISCRETE, pg.constant(True), (as_float(0), as_float(1)), tails=tails)


def degenerate_value(distribution: Distribution) -> Node | None:
    """The one value that it can draw, if it is known to have no width."""
    found = _width_parameter(distribution)
    known = None if found is None else known_value(found[1])
    return distribution._mean() if known is not None and known.size and known.all() else None


def require_width(distribution: Distribution) -> Distribution:
    """The distribution, with an error where it turns out to have a mass in place of a density."""
    if (found := _width_parameter(distribution)) is None:
        return distribution
    x, collapses = found
    message = (
        f"no density can be derived for a {type(distribution).__name__} draw of zero width. "
        "Write its value as a constant, and choose between the two with pg.where"
    )
    return replace_nodes(distribution, {x: require(x, ~pg.any(collapses), message)})


def _width_parameter(distribution: Distribution) -> tuple[Node, Node] | None:
    """The parameter that sets the width, and where that is zero."""
    if isinstance(distribution, LocationScale | LogNormal):
        return distribution.scale, distribution.scale == 0
    if isinstance(distribution, Exponential | Gamma):
        return distribution.rate, distribution.rate == math.inf
    if isinstance(distribution, Uniform):
        return distribution.high, distribution.high == distribution.low
    return None
