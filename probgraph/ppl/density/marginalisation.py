"""Summing discrete latents out of a density, and drawing them again afterwards."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, free_variables, known_value, substitute
from probgraph.core.primitives.reductions import Sum
from probgraph.core.primitives.special import if_possible, log_both
from probgraph.core.rewrites.rule import addends
from probgraph.distributions.base.distribution import fitting_advice
from probgraph.distributions.constraints import Constraint, entry_constraint
from probgraph.ppl import checks
from probgraph.ppl.density.discrete.addends import split_log_density, sum_by_owner
from probgraph.ppl.density.discrete.chains import Chain, pick
from probgraph.ppl.density.discrete.dependence import dependency_range
from probgraph.ppl.spec.model_spec import ModelBase, bind
from probgraph.ppl.spec.variables import Latent, Term

MAX_ENTRIES = 2**26  # of a term, over all the values of a latent or of a window of a chain
CHAINS = "sum_out_chains"

Terms = dict[Term, Node]


class NotSummableError(ValueError):
    """A discrete latent has too many values, or too many tied entries, to be summed out."""


class SummedLatent(NamedTuple):
    """A latent that was summed out.

    Attributes:
        value: The leaf that stood for it.
        choices: The values that an entry can take.
        uniform: The leaf for a uniform number for each entry.
        drawn: Its value, given such numbers and the latents that were not summed out before it.
        width: If it was summed out as a chain, how many entries the recursion remembers.
    """

    latent: Latent
    value: Node
    choices: np.ndarray
    uniform: Node
    drawn: Node
    width: int | None = None

    def describe(self) -> str:
        chain = f", along a chain of order {self.width}" if self.width else ""
        return f"Summed out: {self.latent.label}, over {len(self.choices)} values{chain}"


def draw_all(summed: Sequence[SummedLatent], outputs: Sequence[Node], uniform: Node) -> list[Node]:
    """The outputs with the latents drawn again, from a vector with a number for each entry."""
    numbers, end = {}, 0
    for x in summed:
        start, end = end, end + x.value.size
        numbers[x.uniform] = uniform[start:end].reshape(x.value.shape)
        outputs = substitute(outputs, {x.value: x.drawn})
    return substitute(outputs, numbers)


def sum_out_all(
    model: ModelBase, terms: Mapping[Term, Node], max_choices: int = MAX_ENTRIES
) -> tuple[Terms, list[SummedLatent]]:
    """Sum out each discrete latent that has a bound term. The records are in that order."""
    latents = [x for x in terms if isinstance(x, Latent) and x.distribution.support.is_discrete]
    terms, summed = dict(terms), []
    for latent in latents:
        with checks.about(latent.label):
            terms[latent] = pg.where(_is_allowed(latent, model), terms[latent], -np.inf)
    pending = largest_first(latents)
    while pending:
        with checks.about(pending[0].label):
            terms, records = _sum_out(pending[0], model, terms, max_choices) or _sum_out_chain(
                pending, model, terms, max_choices
            )
        summed += records
        pending = [x for x in pending if all(x is not record.latent for record in records)]
    return terms, summed


def largest_first(latents: Sequence[Latent]) -> list[Latent]:
    """The order of summing, since a scalar's sum ties the entries of each array that it meets."""
    return sorted(latents, key=lambda x: math.prod(x.shape))[::-1]


def _supports(latent: Latent) -> list[Constraint]:
    if advice := fitting_advice(latent.distribution):
        raise ValueError(f"It is discrete, and cannot be summed out. {advice}")
    supports = [x for x in (latent.distribution.support, latent.restriction) if x is not None]
    if any(entry_constraint(support).event_dim for support in supports):
        raise _refusal("its support ties its entries together")
    return supports


def _is_allowed(latent: Latent, model: ModelBase) -> Node:
    """Whether each event is in its own support, since all are tried on the same values."""
    inside = [support.contains(latent.node) for support in _supports(latent)]
    rank = latent.log_prob.ndim
    inside = [pg.all(x, range(rank, x.ndim)) if x.ndim > rank else x for x in inside]
    return functools.reduce(pg.logical_and, bind(model, inside))


def _sum_out(
    latent: Latent, model: ModelBase, terms: Terms, max_choices: int
) -> tuple[Terms, list[SummedLatent]] | None:
    """The terms, with all that read the latent merged into its own. None if entries are tied."""
    (value,), choices = bind(model, [latent.node]), choices_of(latent, model, max_choices)
    affected = dependents(toposort(terms.values()), [value])
    reading = {term: node for term, node in terms.items() if node in affected}

    def is_summed_already(x: Node) -> bool:
        return x in affected and (isinstance(x.op, Sum) or (x.op is pg.add and not x.ndim))

    logits, rest = [], []
    for term, node in reading.items():
        for part in addends(node, is_summed_already):
            if part.size * len(choices) > MAX_ENTRIES:
                raise _refusal(f"{term.label} is too large to compute for {len(choices)} values")
            first, last = dependency_range(part, value)
            if (first < last).any():
                return None
            column = pg.expand_dims(choices, range(1, value.ndim + 1))
            every = pg.broadcast_to(column, (len(choices), *value.shape))
            rows = pg.reshape(pg.vectorize(part, {value: every}), (len(choices), part.size))
            owner = np.where(first == last, first, -1).astype(int).ravel()
            if (owner < 0).any():  # by `where`, which keeps ruled-out values out of the gradient
                rest.append(pg.sum(pg.where(owner < 0, rows[0], 0)))
            logits.append(sum_by_owner(rows, owner, value.size))
    # At a value that one term rules out, the others need not be numbers.
    joint = if_possible(functools.reduce(log_both, logits))
    joint = pg.reshape(joint, (len(choices), *value.shape))
    merged = functools.reduce(pg.add, rest, pg.sum(pg.logsumexp(joint, 0)))
    others = {term: node for term, node in terms.items() if term not in reading}
    uniform = pg.tensor(None, value.shape)
    drawn = int(choices[0]) + pick(joint, uniform)
    return others | {latent: merged}, [SummedLatent(latent, value, choices, uniform, drawn)]


def _sum_out_chain(
    pending: Sequence[Latent], model: ModelBase, terms: Terms, max_choices: int
) -> tuple[Terms, list[SummedLatent]]:
    """The same for the first pending latent, whose entries are tied, and those that run with it."""
    members = chain_members(pending, model, list(terms.values()))
    choices = {}
    for latent, value in members:
        with checks.about(latent.label):
            choices[value] = choices_of(latent, model, max_choices)
    affected = dependents(toposort(terms.values()), choices)
    parts = [
        (term, part)
        for term, node in terms.items()
        if node in affected
        for part in split_log_density(node, choices)
    ]
    chain = Chain(choices, [part for _, part in parts], later_leaves(pending, model, choices))
    if chain.size > MAX_ENTRIES or chain.rows(chain.width) > max_choices:
        widest, _ = parts[chain.spans.index(chain.width)]
        raise _refusal(
            f"an entry of {widest.label} depends on several of its entries, so that "
            f"{chain.width + 1} must be summed at once, which takes too large a table"
        )
    total, joint = chain.eliminate()
    uniforms = {value: pg.tensor(None, value.shape) for value in choices}
    drawn = chain.draw(joint, uniforms)
    others = {term: node for term, node in terms.items() if node not in affected}
    records = [
        SummedLatent(x, z, choices[z], uniforms[z], drawn[z], chain.width) for x, z in members
    ]
    return others | {pending[0]: total}, records


def later_leaves(pending: Sequence[Latent], model: ModelBase, now: Collection[Node]) -> list[Node]:
    return [x for x in bind(model, [x.node for x in pending]) if x not in now]


def chain_members(
    pending: Sequence[Latent], model: ModelBase, terms: Sequence[Node]
) -> list[tuple[Latent, Node]]:
    """The first latent and those of about its size that terms tie to it, each with its leaf.

    A much smaller one, such as a class for each individual, is summed out afterwards.
    """
    leaves = dict(zip(bind(model, [x.node for x in pending]), pending))
    first, reads = next(iter(leaves)), [set(free_variables([x])) for x in terms]
    members, peers = [first], [x for x in leaves if 2 * x.size > first.size]
    for member in members:  # which grows
        tied = set().union(*(read for read in reads if member in read)).difference(members)
        members += [x for x in peers if x in tied]
    return [(leaves[x], x) for x in members]


def _refusal(
    reason: str, advice: str = "Sum it out yourself with pg.logsumexp and factor"
) -> NotSummableError:
    return NotSummableError(
        f"It is discrete, so it must be summed out, but {reason}. {advice}, or give it a "
        "continuous prior."
    )


def choices_of(latent: Latent, model: ModelBase, max_choices: int = MAX_ENTRIES) -> np.ndarray:
    """The whole numbers that some entry may take."""
    low, high = -math.inf, math.inf
    for support in map(entry_constraint, _supports(latent)):
        lower, upper = (x if x is None else known_value(*bind(model, [x])) for x in support.bounds)
        is_strict = getattr(support, "strict", False)
        if lower is not None:
            low = max(low, np.floor(lower.min()) + 1 if is_strict else np.ceil(lower.min()))
        if upper is not None:
            high = min(high, np.ceil(upper.max()) - 1 if is_strict else np.floor(upper.max()))
    if not 0 <= high - low < max_choices:
        raise _refusal(
            "its entries do not each have a known, finite set of values",
            "Bound it, as with support=constraints.integer_interval(0, 100)",
        )
    return np.arange(int(low), int(high) + 1)
