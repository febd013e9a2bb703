"""The pointwise log likelihood: the log density of each observation, given all the others.

LOO reweights the draws by 1 / p(y[i] | y[-i], θ). That is right whichever latents θ holds, but its
variance is large if y[i] alone decides one of them. So those are taken out of θ, by

    p(y[i] | y[-i], θ) = ∫ p(y, u | θ) du / ∫ p(y[-i], u | θ) du

(Vehtari, Mononen, Tolvanen, Sivula and Winther 2016). Only the addends of the joint log density
that read u matter. So each observation keeps track of its addend, and of what that would be
without it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import free_variables, substitute
from probgraph.core.leaves import placeholder
from probgraph.core.node import Node
from probgraph.core.ops.reductions import Sum
from probgraph.core.rewrites.rule import addends
from probgraph.distributions import Flat, Independent, Normal
from probgraph.distributions.combinators.independent import finest
from probgraph.distributions.constraints import last_axes
from probgraph.distributions.elliptical import Centred
from probgraph.distributions.holders import nodes_of
from probgraph.distributions.leave_one_out import log_prob_given_rest
from probgraph.distributions.quadrature import log_integral
from probgraph.ppl import enumeration, missing
from probgraph.ppl.effects import Effect, bound, effects_of, entries
from probgraph.ppl.ledger import bind, outcomes, variables_of
from probgraph.ppl.model import Model
from probgraph.ppl.variables import Latent, Observed, Term

MAX_READERS = 4  # of the outcomes that may share a row's effect, since each costs an integral
_VANISHING = -1e6  # a log density that would round the others away in a sum


class Pointwise(NamedTuple):
    """The terms of one observed variable.

    Attributes:
        node: A bound graph of the latents. If there are gaps, it is a vector of the other terms.
        present: Over the leading axes of the data, which places have a term.
        is_joint: Whether the terms add up to the variable's log density given every latent.
    """

    node: Node
    present: np.ndarray
    is_joint: bool


class _Rows(NamedTuple):
    """For each term of an outcome, the place of its addend, and that addend without it."""

    name: str
    places: np.ndarray
    without: Node


class _Part(NamedTuple):
    """A vector of addends of the joint log density, from one variable or else merged."""

    addends: Node
    source: Term | None
    rows: Sequence[_Rows] = ()


def log_likelihood_terms(model: Model, joint: bool = False) -> dict[str, Pointwise]:
    """The terms of each outcome by name. If `joint`, they are its events' plain log densities."""
    found, parts = {}, list(_priors(model))
    for x in outcomes(model):
        found[x.name], part = _observations(model, x, joint)
        parts.append(part)
    if joint:
        return found
    terms = {name: pg.ravel(x.node) for name, x in found.items()}
    for latent in sorted(variables_of(model, Latent), key=lambda x: math.prod(x.shape))[::-1]:
        if latent.distribution.support.is_discrete:
            with contextlib.suppress(enumeration.NotSummableError):  # so it keeps its draws
                parts = _sum_out(latent, model, parts, terms)
    is_open = {name: np.ones(x.size, bool) for name, x in terms.items()}
    for effect in effects_of(model, [part.addends for part in parts]):
        _integrate(effect, parts, terms, is_open)
    for name, (node, present, _) in found.items():
        if terms[name] is not pg.ravel(node):
            found[name] = Pointwise(terms[name].reshape(node.shape), present, False)
    return found


def _priors(model: Model) -> Iterator[_Part]:
    """The addends that hold no outcome, with the supports that a sampler's coordinates ensure."""
    scored = outcomes(model)
    for x in variables_of(model, Term):
        graphs = [] if x in scored else [x.log_prob]
        for support in (x.distribution.support, x.restriction) if isinstance(x, Latent) else ():
            if support and (support.is_discrete or free_variables(bind(model, nodes_of(support)))):
                graphs.append(pg.where(support.contains(x.node), 0.0, -math.inf))
        for node in bind(model, graphs):
            for part in addends(
                node, lambda x: isinstance(x.op, Sum) or (x.op is pg.add and not x.ndim)
            ):
                yield _Part(pg.ravel(part), x)


def _observations(model: Model, x: Observed, joint: bool) -> tuple[Pointwise, _Part]:
    """An outcome's terms given every latent. A table of vectors has one for each of its rows."""
    d, score, seen = x.distribution, x.log_prob, ~np.isnan(x.value)
    scored = np.ones(x.shape[: len(x.shape) - d.event_dim], bool) if x.scored is None else x.scored
    if not joint and isinstance(d, Independent) and scored.size == 1 and x.gaps is None:
        d = finest(d)
        score, scored = missing.summed_out(d, x.node, x.value)[0], seen.any(last_axes(d.event_dim))
    events, value = bind(model, [score, x.node])
    family = getattr(d, "base_dist", d)
    is_table = isinstance(family, Centred) and scored.size >= x.shape[-1]
    each = None
    if d.event_dim and not joint and not is_table:
        each = log_prob_given_rest(bound(model, d), value, seen | (x.gaps is not None))
    if each is None:
        rows = _Rows(x.name, np.arange(events.size), pg.zeros(events.size))
        return Pointwise(events, np.asarray(scored), True), _Part(pg.ravel(events), x, [rows])
    present = seen.any(last_axes(seen.ndim - each.ndim))
    each = each if present.all() else pg.ravel(each)[np.flatnonzero(present)]
    places = (np.cumsum(scored) - 1).repeat(present.size // scored.size)[present.ravel()]
    rows = _Rows(x.name, places, pg.ravel(events)[places] - pg.ravel(each))
    return Pointwise(each, present, False), _Part(pg.ravel(events), x, [rows])


def _sum_out(
    latent: Latent, model: Model, parts: list[_Part], terms: dict[str, Node]
) -> list[_Part]:
    """Merge the addends that read each entry of a discrete latent, and renew their rows' terms."""
    (value,), choices = bind(model, [latent.node]), enumeration.choices_of(latent, model)
    own = [part for part in parts if value in set(free_variables([part.addends]))]
    joined = pg.concatenate([part.addends for part in own])
    first, last = enumeration.owners(joined, value)
    if (first < last).any() or joined.size * len(choices) > enumeration.MOST_ENTRIES:
        return parts
    # An addend that reads no entry is a group by itself.
    owner = np.where(first == last, first, value.size + np.arange(joined.size))
    groups, owner = np.unique(owner, return_inverse=True)
    every = choices.reshape(-1, *[1] * value.ndim) + pg.zeros(value.shape, value.dtype)

    def tried(node: Node) -> Node:
        node = pg.vectorize(node, {value: every})
        return pg.where(pg.isnan(node), -math.inf, node)

    def by_group(node: Node) -> Node:
        return pg.zeros((len(choices), len(groups))).at[:, owner].add(node)

    logs = tried(joined)
    is_low = pg.astype(logs < _VANISHING, logs.dtype)
    tiers = is_low, pg.where(is_low > 0, logs, 0), pg.where(is_low > 0, 0, logs)
    count, low, rest = (by_group(x)[:, owner] - x for x in tiers)
    low = pg.where(pg.isnan(low), -math.inf, pg.minimum(low, _VANISHING))
    others, merged = rest + pg.where(count > 0, low, 0), pg.logsumexp(by_group(logs), 0)
    rows, offsets = [], np.cumsum([0, *(part.addends.size for part in own)])
    for part, offset in zip(own, offsets):
        for name, places, without in part.rows:
            without = pg.logsumexp(others[:, offset + places] + tried(without), 0)
            rows.append(_Rows(name, owner[offset + places], without))
            terms[name] = merged[rows[-1].places] - without
    return [p for p in parts if all(p is not x for x in own)] + [_Part(merged, None, rows)]


def _integrate(
    effect: Effect, parts: list[_Part], terms: dict[str, Node], is_open: dict[str, np.ndarray]
) -> None:
    """Renew the open terms that have an entry of the effect to themselves, and close them."""
    latent, slot = effect.latent, placeholder(effect.value.type)
    if effect.is_correlated:
        if not any(part.source is latent for part in parts):  # a sum over labels has taken it in
            return
        parts = [part for part in parts if part.source is not latent]
    readers, is_fit, wanted = [], np.ones(slot.size + 1, bool), np.zeros(slot.size + 1, bool)
    ties, outcome_count = np.zeros(slot.size + 1, int), np.zeros(slot.size + 1, int)
    for part in parts:
        (node,) = substitute([part.addends], {effect.value: slot})
        if effect.leaf in (leaves := set(free_variables([node]))):
            return
        if slot not in leaves:
            continue
        first, last = enumeration.owners(node, slot)
        np.add.at(ties, first[first < last].astype(int), 1)
        np.add.at(ties, last[first < last].astype(int) + 1, -1)
        owner = np.where(first == last, first, slot.size).astype(int)  # the last place is nobody's
        readers.append((part, node, owner))
        for name, places, _ in part.rows:
            outcome_count += (count := np.bincount(owner[places], minlength=slot.size + 1))
            is_fit &= count <= 1
            wanted[owner[places][is_open[name]]] = True
    is_fit &= wanted & (np.cumsum(ties) == 0) & (outcome_count <= MAX_READERS)
    is_fit[-1] = False
    if not len(chosen := np.flatnonzero(is_fit)):
        return
    rank, free = np.cumsum(is_fit) - 1, pg.tensor("free", len(chosen))
    moved, log_weight, start, bulk = effect.along(chosen, free)

    def pieces(absent: _Rows | None) -> Iterator[tuple[_Part, Node, np.ndarray]]:
        """The addends that read the chosen entries, without one outcome, and whose they are."""
        for part, node, owner in readers:
            is_used = is_fit[owner]
            if absent and any(absent is rows for rows in part.rows):
                own = np.flatnonzero(is_used[absent.places])
                is_used[absent.places] = False
                if not absent.without.is_constant:
                    (without,) = substitute([absent.without], {effect.value: slot})
                    yield part, entries(without, own), owner[absent.places[own]]
            if is_used.any():
                yield part, entries(node, np.flatnonzero(is_used)), owner[is_used]

    def integral(absent: _Rows | None) -> Node:
        total, sources = log_weight, set()
        for part, node, owner in pieces(absent):
            total = total + enumeration.by_owner(node[None], rank[owner], len(chosen))[0]
            sources.add(part.source)
        is_bare = absent and sources <= {latent} and latent.restriction is None
        if is_bare and isinstance(effect.prior, Normal | Flat):
            return pg.constant(0.0 if isinstance(effect.prior, Normal) else math.nan)
        return log_integral(*substitute([total], {slot: moved}), free, start, bulk)

    whole = integral(None)
    for part, _, owner in readers:
        for rows in part.rows:
            own = np.flatnonzero(is_fit[owner[rows.places]] & is_open[rows.name])
            if not len(own) or (without := integral(rows)) is pg.constant(math.nan):
                continue
            ratio, before = (whole - without)[rank[owner[rows.places[own]]]], terms[rows.name]
            # Given the effect's draw, a term is as valid for LOO. It is only noisier.
            terms[rows.name] = before.at[own].set(pg.where(pg.isfinite(ratio), ratio, before[own]))
            is_open[rows.name][own] = False
