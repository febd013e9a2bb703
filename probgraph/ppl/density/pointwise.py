"""The pointwise log likelihood: the log density of each observation, given all the others.

LOO reweights the draws by 1 / p(y[i] | y[-i], θ). That is right whichever latents θ holds, but its
variance is large if y[i] alone decides one of them. So those are taken out of θ, by

    p(y[i] | y[-i], θ) = ∫ p(y, u | θ) du / ∫ p(y[-i], u | θ) du

(Vehtari, Mononen, Tolvanen, Sivula and Winther 2016). Only the addends of the joint log density
that read u matter. So each observation keeps track of its addend, and of what that would be
without it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.reductions import Sum
from probgraph.core.rewrites.rule import addends
from probgraph.distributions import Flat, Independent, Normal
from probgraph.distributions.base.distribution import draw_from
from probgraph.distributions.base.tree import nodes_of
from probgraph.distributions.combinators.independent import unwrap_independent
from probgraph.distributions.constraints import last_axes
from probgraph.distributions.leave_one_out import draw_given_rest, log_prob_given_rest
from probgraph.distributions.multivariate.normal import Elliptical
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.quadrature import log_integral
from probgraph.ppl.density import marginalisation
from probgraph.ppl.density.discrete.addends import split_log_density, sum_by_owner
from probgraph.ppl.density.discrete.chains import Chain
from probgraph.ppl.density.discrete.dependence import dependency_range
from probgraph.ppl.density.effects import Effect, effects_of, take_entries
from probgraph.ppl.density.leverage import RowConditionals, row_conditionals
from probgraph.ppl.spec import missing
from probgraph.ppl.spec.model_spec import (
    ModelBase,
    as_data,
    bind,
    bind_tree,
    outcomes,
    variables_of,
)
from probgraph.ppl.spec.variables import Latent, Observed, Term

MAX_READERS = 4  # of the outcomes that may share a row's effect, since each costs an integral
_VANISHING = -1e6  # a log density that would round the others away in a sum


@dataclass(eq=False)
class Pointwise:
    """The terms of one observed variable, as bound graphs of the latents.

    Attributes:
        node: The terms. If there are gaps, it is a vector of the other ones.
        present: Over the leading axes of the data, which places have a term.
        is_joint: Whether the terms add up to the variable's log density given every latent.
        replicate: If asked for, a draw from the distribution that each term is the density of.
            Its first axis is that of the flat terms.
    """

    node: Node
    present: np.ndarray
    is_joint: bool
    replicate: Node | None = None


class _Rows(NamedTuple):
    """For each term of an outcome, the place of its addend, and that addend without it."""

    terms: Pointwise
    places: np.ndarray
    without: Node


@dataclass(eq=False)
class _Addends:
    """A vector of addends of the joint log density, from one variable or else merged."""

    addends: Node
    source: Term | None
    rows: Sequence[_Rows] = ()


def log_likelihood_terms(
    model: ModelBase, joint: bool = False, rng: Keys | None = None, *, with_blocks: bool = True
) -> dict[str, Pointwise]:
    """The terms of each outcome by name, with replicates if there is an `rng`.

    If `joint`, they are the plain log densities of its events. Unless `with_blocks`, no block of
    Gaussian effects is integrated out as a whole, which makes each term read the other rows.
    """
    scored = {x.name: _observations(model, x, joint, rng) for x in outcomes(model)}
    found = {name: part.rows[0].terms for name, part in scored.items()}
    if joint:
        return found
    parts = [*_priors(model), *scored.values()]
    pending = marginalisation.largest_first(_discrete_latents(model))
    while pending:
        members, trials = _trials(pending, model, parts)
        parts = _sum_out(trials, parts, rng) if trials else parts
        pending = [x for x in pending if x not in members]
    is_pending = {x: np.ones(x.node.size, bool) for x in found.values()}
    by_entry = {x: found[x.name].node for x in outcomes(model) if _is_by_entry(x, found[x.name])}
    conditionals = [*row_conditionals(model, by_entry)] if with_blocks else []
    gaussian = {latent for each in conditionals for latent in each.latents}
    effects = [*effects_of(model, [part.addends for part in parts])]
    # A row's own effect matters most. So one that is in no block goes first, and in its place.
    for effect in (x for x in effects if x.latent not in gaussian):
        _integrate(effect, parts, is_pending, rng)
    is_wanted = {x: mask.copy() for x, mask in is_pending.items()}
    for each in conditionals:
        is_pending[found[each.outcome.name]] &= each.is_doubtful
    for effect in (x for x in effects if x.latent in gaussian):
        _integrate(effect, parts, is_pending, rng)
    for each in conditionals:
        terms = found[each.outcome.name]
        _use_conditionals(each, terms, is_wanted[terms], rng)
    return found


def _is_by_entry(x: Observed, terms: Pointwise) -> bool:
    """Whether the terms are still those of single entries, given every latent."""
    return terms.is_joint and terms.present.shape == x.shape and x.gaps is None


def _use_conditionals(
    rows: RowConditionals, terms: Pointwise, is_wanted: np.ndarray, rng: Keys | None
) -> None:
    """Put them in where they are sound. The term that stays elsewhere is as valid for LOO."""
    if not is_wanted.any():
        return
    is_used = rows.is_sound & is_wanted
    log_prob = rows.distribution.log_prob(as_data(rows.outcome.value[terms.present]))
    terms.node = pg.where(is_used, log_prob, pg.ravel(terms.node)).reshape(terms.node.shape)
    terms.is_joint = False
    if rng and terms.replicate is not None:
        terms.replicate = pg.where(is_used, rows.distribution.sample(rng), terms.replicate)


def _discrete_latents(model: ModelBase) -> list[Latent]:
    return [x for x in variables_of(model, Latent) if x.distribution.support.is_discrete]


def _priors(model: ModelBase) -> Iterator[_Addends]:
    """The addends that hold no outcome, with the supports that a sampler's coordinates ensure."""

    def is_sum(x: Node) -> bool:
        return isinstance(x.op, Sum) or (x.op is pg.add and not x.ndim)

    scored, discrete = outcomes(model), bind(model, [x.node for x in _discrete_latents(model)])
    for x in variables_of(model, Term):
        graphs = [] if x in scored else [x.log_prob]
        for support in (x.distribution.support, x.restriction) if isinstance(x, Latent) else ():
            if support and (support.is_discrete or free_variables(bind(model, nodes_of(support)))):
                graphs.append(pg.where(support.contains(x.node), 0.0, -math.inf))
        for node in bind(model, graphs):
            for part in addends(node, is_sum):
                yield from (_Addends(pg.ravel(y), x) for y in split_log_density(part, discrete))


def _observations(model: ModelBase, x: Observed, joint: bool, rng: Keys | None) -> _Addends:
    """An outcome's terms given every latent. A table of vectors has one for each of its rows."""
    d, score, seen = x.distribution, x.log_prob, ~np.isnan(x.value)
    if not joint and isinstance(d, Independent) and d.event_dim == seen.ndim and x.gaps is None:
        d = unwrap_independent(d)
        score, _ = missing.marginal_log_prob(d, x.node, x.value)
    known = seen | (x.gaps is not None)
    scored, (events, value) = known.any(last_axes(d.event_dim)), bind(model, [score, x.node])
    is_table = isinstance(getattr(d, "base_dist", d), Elliptical) and scored.size >= x.shape[-1]
    each = None
    if d.event_dim and not joint and not is_table:
        each = log_prob_given_rest(bind_tree(model, d), value, known)
    if each is None:
        terms = Pointwise(events, np.asarray(scored), True)
        rows = _Rows(terms, np.arange(events.size), pg.zeros(events.size))
    else:
        present = seen.any(last_axes(seen.ndim - each.ndim))
        each = each if present.all() else pg.ravel(each)[np.flatnonzero(present)]
        places = (np.cumsum(scored) - 1).repeat(present.size // scored.size)[present.ravel()]
        terms = Pointwise(each, present, False)
        rows = _Rows(terms, places, pg.ravel(events)[places] - pg.ravel(each))
    if rng:
        d = bind_tree(model, d)
        drawn = (
            draw_from(d, rng, scored.shape)
            if terms.is_joint
            else draw_given_rest(d, rng, value, known)
        )
        drawn = drawn.reshape(-1, *x.shape[terms.present.ndim :])
        terms.replicate = drawn[np.flatnonzero(terms.present)]
    return _Addends(pg.ravel(events), x, [rows])


class _Trials(NamedTuple):
    """A batch of values of discrete latents, in which each addend meets all those that it reads.

    Attributes:
        reading: The parts that read them.
        owner: For each of their addends, its entry or its slot in the chain, or -1 for none.
    """

    values: dict[Node, Node]
    reading: list[_Addends]
    owner: np.ndarray
    chain: Chain | None = None


def _trials(
    pending: Sequence[Latent], model: ModelBase, parts: list[_Addends]
) -> tuple[list[Latent], _Trials | None]:
    """The latents to sum out next, and how. Those that cannot be summed keep their draws."""

    def readers(leaves: set[Node]) -> list[_Addends]:
        return [x for x in parts if not leaves.isdisjoint(free_variables([x.addends]))]

    latent, (value,) = pending[0], bind(model, [pending[0].node])
    first, last = dependency_range(pg.concatenate([x.addends for x in readers({value})]), value)
    members = [(latent, value)]
    if is_tied := (first < last).any():
        members = marginalisation.chain_members(pending, model, [x.addends for x in parts])
    try:
        choices = {leaf: marginalisation.choices_of(x, model) for x, leaf in members}
    except ValueError:
        return [latent], None
    reading = readers(set(choices))
    if not is_tied:
        every = choices[value].reshape(-1, *[1] * value.ndim) + pg.zeros(value.shape, value.dtype)
        owner = np.where(first == last, first, -1).astype(int)
        return [latent], _Trials({value: every}, reading, owner)
    later = marginalisation.later_leaves(pending, model, choices)
    chain = Chain(choices, [pg.concatenate([x.addends for x in reading])], later)
    if chain.size > marginalisation.MAX_ENTRIES:
        split = [y for x in reading for y in split_log_density(x.addends, choices)]
        if Chain(choices, split, later).size > marginalisation.MAX_ENTRIES:
            return [latent], None
        # Given a drawn path, LOO would miss the paths that an observation rules out.
        raise marginalisation.NotSummableError(
            f"The {latent.label} cannot be summed out of the pointwise log likelihood, since an "
            "observed event reads too much of its chain, or the table is too large. Observe each "
            "step as an event of its own, or for terms given the drawn states call "
            "compute_log_likelihood with joint=True."
        )
    trials = _Trials(chain.trials(chain.width), reading, chain.owners[0], chain)
    return [x for x, _ in members], trials


def _sum_out(trials: _Trials, parts: list[_Addends], rng: Keys | None) -> list[_Addends]:
    """Merge the addends that read each entry or chain, and update their rows' terms."""
    every, reading, slots, chain = trials
    joined = pg.concatenate([part.addends for part in reading])
    # An addend that reads no entry is a group by itself.
    end = chain.steps * chain.lanes if chain else slots.max(initial=0) + 1
    groups, owner = np.unique(
        np.where(slots < 0, end + np.arange(joined.size), slots), return_inverse=True
    )

    def for_each_choice(node: Node) -> Node:
        node = pg.vectorize(node, every)
        return pg.where(pg.isnan(node), -math.inf, node)

    # The sum of a group's other addends, in which a vanishing one must not be subtracted.
    logs = for_each_choice(joined)
    is_low = logs < _VANISHING
    tiers = pg.where(is_low, 1.0, 0), pg.where(is_low, logs, 0), pg.where(is_low, 0, logs)
    by_group = functools.partial(sum_by_owner, owner=owner, count=len(groups))
    count, low, rest = (by_group(x)[:, owner] - x for x in tiers)
    others = rest + pg.where(count > 0, pg.where(low < _VANISHING, low, _VANISHING), 0)
    totals = by_group(logs)
    if chain:  # the rest of its lane bears on a slot too, and a lane has one total
        context = pg.where(groups < end, chain.context(logs, slots)[:, groups % end], 0)
        lanes = np.where(groups < end, groups % chain.lanes, groups)
        _, kept, lane = np.unique(lanes, return_index=True, return_inverse=True)
        others, totals, owner = others + context[:, owner], (totals + context)[:, kept], lane[owner]
    merged = pg.logsumexp(totals, 0)

    rows, offsets = [], np.cumsum([0, *(part.addends.size for part in reading)])
    for part, offset in zip(reading, offsets):
        for terms, places, without in part.rows:
            logits = others[:, offset + places] + for_each_choice(without)
            rows.append(new := _Rows(terms, owner[offset + places], pg.logsumexp(logits, 0)))
            terms.node = (merged[new.places] - new.without).reshape(terms.node.shape)
            terms.is_joint = False
            if rng and terms.replicate is not None:
                choice = pg.argmax(logits + variates.gumbel(rng, logits.shape), 0)
                candidates = pg.vectorize(terms.replicate, every)
                terms.replicate = candidates[choice, np.arange(choice.size)]
    return [part for part in parts if part not in reading] + [_Addends(merged, None, rows)]


def _integrate(
    effect: Effect,
    parts: list[_Addends],
    is_pending: dict[Pointwise, np.ndarray],
    rng: Keys | None,
) -> None:
    """Integrate an entry of the effect out of each pending term that alone reads that entry."""
    latent, slot = effect.latent, placeholder(effect.value.type)
    readers = _readers(effect, slot, parts)
    if not (is_private := _private_entries(readers, slot.size, is_pending)).any():
        return
    chosen, rank = np.flatnonzero(is_private), np.cumsum(is_private) - 1
    free = pg.tensor("free", len(chosen))
    moved, log_weight, start, bulk = effect.vary(chosen, free)

    def at_places(node: Node, places: np.ndarray) -> Node:
        return take_entries(substitute([node], {slot: moved})[0], places, free)

    def pieces(absent: _Rows | None) -> Iterator[tuple[Term | None, Node, np.ndarray]]:
        """The addends that read the chosen entries, without one outcome, and whose they are."""
        for part, node, owner, _ in readers:
            is_used = is_private[owner]
            if absent and any(absent is rows for rows in part.rows):
                used = np.flatnonzero(is_used[absent.places])
                is_used[absent.places] = False
                if not absent.without.is_constant:
                    (without,) = substitute([absent.without], {effect.value: slot})
                    yield None, at_places(without, used), owner[absent.places[used]]
            if is_used.any():
                yield part.source, at_places(node, np.flatnonzero(is_used)), owner[is_used]

    def integral(absent: _Rows | None) -> Node:
        total = log_weight
        for _, node, owner in pieces(absent):
            total += sum_by_owner(node[None], rank[owner], len(chosen))[0]
        return log_integral(total, free, start, bulk)

    for reader in readers:
        for rows in reader.part.rows:
            terms, owner = rows.terms, reader.owner[rows.places]
            used = np.flatnonzero(is_private[owner] & is_pending[terms])
            # Whether, without its row, only its prior bears on the entry.
            is_alone = all(source is latent for source, _, _ in pieces(rows))
            is_plain = is_alone and latent.restriction is None
            if not len(used) or (is_alone and isinstance(effect.prior, Flat)):
                continue
            if rng and terms.replicate is not None:
                if not is_plain:
                    continue
                fresh = draw_from(effect.prior, rng, slot.shape)
                (drawn,) = substitute([terms.replicate], {effect.value: fresh})
                terms.replicate = terms.replicate.at[used].set(drawn[used])
            is_normalised = is_plain and isinstance(effect.prior, Normal)
            ratio = (integral(None) - (0 if is_normalised else integral(rows)))[rank[owner[used]]]
            # Given the effect's draw, a term is as valid for LOO. It is only noisier.
            flat = pg.ravel(terms.node)
            flat = flat.at[used].set(pg.where(pg.isfinite(ratio), ratio, flat[used]))
            terms.node, terms.is_joint = flat.reshape(terms.node.shape), False
            is_pending[terms][used] = False


class _Reader(NamedTuple):
    """A part that reads an effect.

    Attributes:
        addends: Its addends, with a slot for the effect.
        owner: The one entry that each reads, or else the effect's size.
        ties: (2, n): the first and the last entry of each addend that reads several.
    """

    part: _Addends
    addends: Node
    owner: np.ndarray
    ties: np.ndarray


def _readers(effect: Effect, slot: Node, parts: list[_Addends]) -> list[_Reader]:
    """The parts that read an effect, or none if its latent is also read in some other way."""
    if effect.is_correlated:
        if all(part.source is not effect.latent for part in parts):  # its prior reads a label
            return []
        parts = [part for part in parts if part.source is not effect.latent]
    found = []
    for part, node in zip(parts, substitute([x.addends for x in parts], {effect.value: slot})):
        if effect.leaf in (leaves := set(free_variables([node]))):
            return []
        if slot in leaves:
            first, last = ends = np.array(dependency_range(node, slot))
            owner = np.where(first == last, first, slot.size).astype(int)
            found.append(_Reader(part, node, owner, ends[:, first < last].astype(int)))
    return found


def _private_entries(
    readers: list[_Reader], size: int, is_pending: dict[Pointwise, np.ndarray]
) -> np.ndarray:
    """Which entries can vary alone, and are read by a pending term and no other of its outcome."""
    tally = functools.partial(np.bincount, minlength=size + 1)
    total = np.zeros(size + 1, int)
    is_shared, is_wanted = np.arange(size + 1) == size, total > 0
    for part, _, owner, (first, last) in readers:
        is_shared |= np.cumsum(tally(first) - tally(last + 1)) > 0
        for terms, places, _ in part.rows:
            total += (count := tally(owner[places]))
            is_shared |= (count > 1) | (total > MAX_READERS)
            is_wanted[owner[places][is_pending[terms]]] = True
    return is_wanted & ~is_shared
