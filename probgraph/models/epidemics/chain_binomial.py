"""The chain-binomial model: whole people, who move between compartments at random once a day."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.distributions.streams import RandomStream
from probgraph.inference.smc import Guide, MarkovProcess
from probgraph.models.checks import ArrayLike
from probgraph.models.epidemics.compartments import Compartments, Values
from probgraph.models.epidemics.deterministic import (
    compartment_sizes,
    initial_stages,
    stage_moves,
    stages_of,
)

Series = dict[str, Node]


def chain_binomial(
    compartments: Compartments,
    initial: Values,
    parameters: Values,
    days: ArrayLike,
    rng: RandomStream,
    *,
    daily: Values | None = None,
) -> Series:
    """Simulate each compartment's size at the end of each day, and each flow's count during it.

    With every rate taken at the start of the day, a compartment of size n whose flows have the
    rates r[j] loses Binomial(n, 1 - exp(-sum r)), who take flow j with probability r[j] / sum r.
    For SEIR that is

        infections ~ Binomial(S, 1 - exp(-beta I / N))
        onsets     ~ Binomial(E, 1 - exp(-1 / latent_period))
        removals   ~ Binomial(I, 1 - exp(-1 / infectious_period))

    The arguments and the result are those of `integrate`, with `rng` for the draws.
    """
    chain = Chain(compartments)
    path = chain.process(initial, parameters, (pg.arange(days), dict(daily or {}))).sample(rng)
    return {name: chain.total(path, name) for name in [*compartments.names, *compartments.flows]}


class ScoredTransitions(NamedTuple):
    """Each compartment's size at the end of each day, and each move's log probability by day."""

    sizes: Series
    log_probs: Series


def chain_binomial_log_prob(
    compartments: Compartments,
    initial: Values,
    parameters: Values,
    transitions: Values,
    *,
    daily: Values | None = None,
) -> ScoredTransitions:
    """Score daily counts of every flow under `chain_binomial`, differentiably in the parameters.

    It returns `sizes`, by compartment, and `log_probs`, by flow, each with a row for every day.
    The sum of all the `log_probs` is the log probability of the transitions, and is -inf if they
    are impossible. Of flows that share a source, each is scored given those declared before it.
    With stages, a move between two of them has a name such as "exposed[0]>exposed[1]".
    """
    chain = Chain(compartments)
    if transitions.keys() != set(chain.moves):
        raise ValueError(f"transitions must count {list(chain.moves)}, not {list(transitions)}.")

    def step(sizes: Series, row: tuple[Node, Values, Series]) -> tuple[Series, Any]:
        t, today, counts = row
        probs, stays = chain.probabilities(sizes, {**parameters, **today}, t)
        log_probs = {}
        for source, names in chain.exits.items():
            left = sizes[source]
            for name, share in zip(
                names, conditional_probabilities([probs[k] for k in names], stays[source])
            ):
                log_probs[name] = dist.Binomial(left, share).log_prob(counts[name])
                left -= counts[name]
        after = chain.apply_moves(sizes, counts)
        return after, (compartment_sizes(compartments, after), log_probs)

    counts = {name: pg.asarray(x, float) for name, x in transitions.items()}
    start = initial_stages(compartments, initial)
    days = pg.arange(next(iter(counts.values())).shape[0])
    return ScoredTransitions(*pg.loop(step, start, (days, dict(daily or {}), counts))[1])


class Chain:
    """Compartments as a Markov chain, whose state is one array of shape (entries, *groups).

    Attributes:
        stages: The names of the first entries, which are sizes at the end of the day.
        moves: By name, the source and target stage of each move. Their counts come next.
        exits: The names of the moves out of each stage that has any.
        memory: For some compartments or flows, how many earlier days the last entries hold.
    """

    def __init__(self, compartments: Compartments, memory: Mapping[str, int] | None = None) -> None:
        self.compartments, self.memory = compartments, dict(memory or {})
        plain = {name: flow._replace(rate=1.0) for name, flow in compartments.flows.items()}
        empty = initial_stages(compartments, {})
        self.stages = list(empty)
        moves = stage_moves(replace(compartments, flows=plain), empty, {}, 0)
        self.moves = {
            flow or f"{source}>{target}": (source, target) for flow, source, target, _ in moves
        }
        self.exits: dict[str, list[str]] = {}
        for name, (source, _) in self.moves.items():
            self.exits.setdefault(source, []).append(name)

    @property
    def entries(self) -> list[str]:
        earlier = [f"{name}-{k + 1}" for name, days in self.memory.items() for k in range(days)]
        return [*self.stages, *self.moves, *earlier]

    def parts(self, name: str) -> list[str]:
        """The entries whose sum is a compartment, or else the one entry of this name."""
        return stages_of(self.compartments, name)

    def total(self, path: Node, name: str) -> Node:
        """A compartment or an entry, on each day of a path."""
        first, *rest = (path[:, self.entries.index(part)] for part in self.parts(name))
        return sum(rest, first)

    def sizes(self, state: Node) -> Series:
        return {stage: pg.astype(state[k], float) for k, stage in enumerate(self.stages)}

    def process(
        self, initial: Values, p: Values, inputs: tuple[Node, Values], guide: Guide | None = None
    ) -> MarkovProcess:
        """The chain from these sizes. `inputs` are each day's time and its own parameters."""

        def step(rng: RandomStream, state: Node, x: tuple[Node, Values]) -> Node:
            sizes = self.sizes(state)
            counts: dict[str, Node] = {}
            probs, stays = self.probabilities(sizes, {**p, **x[1]}, x[0])
            for source, names in self.exits.items():
                odds = [probs[name] for name in names]
                counts.update(zip(names, draw_exits(rng, sizes[source], odds, stays[source])))
            return self.next_state(state, counts)

        return MarkovProcess(
            lambda rng: self.initial_state(rng, initial), step, inputs=inputs, guide=guide
        )

    def initial_state(self, rng: RandomStream, initial: Values) -> Node:
        """The state before the first day.

        A size that is not whole is rounded up or down at random, which keeps its mean. The first
        compartment makes up the difference, which keeps the population.
        """
        first, *rest = initial_stages(self.compartments, initial).values()
        whole = [pg.floor(x) + (rng.random(x.shape) < x - pg.floor(x)) for x in rest]
        sizes = [pg.round(first + sum(rest) - sum(whole)), *whole]
        zeros = [pg.zeros_like(first)] * (len(self.entries) - len(sizes))
        return pg.astype(pg.stack([*sizes, *zeros]), np.int64)

    def probabilities(self, sizes: Values, p: Values, t: Any) -> tuple[Series, Series]:
        """One person's probability of each move today, and of staying in each stage."""
        moves = stage_moves(self.compartments, sizes, p, t)
        rates = {name: pg.asarray(move.rate, float) for name, move in zip(self.moves, moves)}
        probs, stays = {}, {}
        for source, names in self.exits.items():
            total = sum((rates[name] for name in names[1:]), rates[names[0]])
            leaves, stays[source] = -pg.expm1(-total), pg.exp(-total)
            for name in names:
                probs[name] = leaves * _ratio(rates[name], total) if names[1:] else leaves
        return probs, stays

    def apply_moves(self, sizes: Values, counts: Values) -> Series:
        """The sizes after some of the moves."""
        sizes = dict(sizes)
        for name, count in counts.items():
            source, target = self.moves[name]
            sizes[source], sizes[target] = sizes[source] - count, sizes[target] + count
        return sizes

    def next_state(self, state: Node, counts: Values) -> Node:
        """The state that follows from the day's moves."""
        counts = {name: pg.astype(counts[name], np.int64) for name in self.moves}
        old = {name: state[k] for k, name in enumerate(self.entries)}
        new = self.apply_moves({stage: old[stage] for stage in self.stages}, counts) | counts
        for name, days in self.memory.items():
            recent = [sum(old[part] for part in self.parts(name))]
            recent += [old[f"{name}-{k}"] for k in range(1, days)]
            new |= {f"{name}-{k + 1}": x for k, x in enumerate(recent)}
        return pg.stack([new[name] for name in self.entries])


def conditional_probabilities(odds: Sequence[Node], stay: Node) -> list[Node]:
    """Each exit's probability given that no earlier one was taken. `stay` weighs taking none."""
    return [_ratio(x, sum(odds[k:], stay)) for k, x in enumerate(odds)]


def draw_exits(rng: RandomStream, size: Node, odds: Sequence[Node], stay: Node) -> list[Node]:
    """How many of `size` people take each exit: a multinomial draw, as one binomial for each."""
    counts = []
    for share in conditional_probabilities(odds, stay):
        counts.append(pg.astype(rng.binomial(size, share), float))
        size = size - counts[-1]
    return counts


def _ratio(part: Node, whole: Node) -> Node:
    return pg.where(whole == 0, 0.0, part / whole)
