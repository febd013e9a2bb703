"""Reproduction numbers, from the next-generation matrix of a declaration."""

from __future__ import annotations

from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.models.epidemics import structure
from probgraph.models.epidemics.compartments import Compartments, Values, value_of, weights_of

SQUARINGS = 24  # a radius is off by under 2^-24 of the matrix's norm, and usually by rounding alone


def reproduction_number(
    compartments: Compartments,
    sizes: Values,
    parameters: Values,
    t: Any = 0.0,
    *,
    in_daily_steps: bool = False,
) -> Node:
    """The infections that one case causes, if the sizes and the rates stay as they are at `t`.

    It is the spectral radius of the next-generation matrix. One case in group j causes

        K[i, j] = beta * susceptible[i] * contacts[i, j] * duration[j] / population[j]

    infections in group i, where `duration` is the expected time spent infectious, weighted by how
    infectious. K has such a block for each pair of flows of infection. With `in_daily_steps` the
    durations are those of `chain_binomial`, which are longer.
    """
    y, p = sizes, parameters
    rates, infections = structure.rates(compartments, y, p, t), structure.infections(compartments)
    if in_daily_steps:
        rates = _by_whole_days(compartments, rates)
    blocks = []
    for caused in infections:
        weights = {name: value_of(w, y, p, t) for name, w in weights_of(caused).items()}
        exposure = p["beta"] * y[caused.source]
        cases = [_duration(compartments, x.target, weights, rates) for x in infections]
        if "contacts" in p:
            mixing = exposure[:, None] * p["contacts"] / p["population"]
            blocks.append([mixing * duration for duration in cases])
        else:
            blocks.append([exposure / p["population"] * duration for duration in cases])
    if len(infections) == 1 and "contacts" not in p:
        return blocks[0][0]
    return spectral_radius(pg.vstack([pg.hstack(row) for row in blocks]))


def spectral_radius(matrix: Node) -> Node:
    """The largest eigenvalue of a matrix K with no negative entry.

    With M a high power of K + cI, it is trace(K M) / trace(M). The shift c > 0 leaves no other
    eigenvalue of that modulus, which groups that only infect each other would have.
    """

    def square(power: Node, _: None) -> tuple[Node, None]:
        power = power @ power
        return power / pg.trace(power), None

    norm = pg.max(pg.sum(matrix, 1))
    shifted = matrix / pg.where(norm > 0, norm, 1.0) + pg.eye(matrix.shape[0])
    power, _ = pg.loop(square, shifted, None, length=SQUARINGS)
    return pg.sum(matrix * power.T)


def _by_whole_days(compartments: Compartments, rates: Values) -> dict[str, Any]:
    """The rates that give the same mean stays: a stage left at rate r lasts 1 / (1 - exp(-r))."""
    slowed, flows = {}, compartments.flows
    for name, flow in flows.items():
        total = sum(rates[k] for k in flows if flows[k].source == flow.source)
        total = pg.asarray(total * compartments.stages.get(flow.source, 1), float)
        slowed[name] = rates[name] * pg.where(total > 0, -pg.expm1(-total) / total, 1.0)
    return slowed


def _duration(compartments: Compartments, start: str, weights: Values, rates: Values) -> Any:
    """The expected integral of the weights over one infection that begins in `start`.

    It solves d[c] = (weight[c] + sum_e rate[c, e] d[e]) / sum_e rate[c, e] by bypassing the other
    compartments one at a time, which allows for relapse and never subtracts.
    """
    if start not in structure.infected(compartments):
        return 0.0
    gain = {name: weights.get(name, 0.0) for name in structure.infected(compartments)}
    exits: dict[str, dict[str, Any]] = {name: {} for name in gain}
    for name, (source, target, _) in compartments.flows.items():
        if source in exits:
            exits[source][target] = exits[source].get(target, 0.0) + rates[name]
    for bypassed in [name for name in gain if name != start]:
        onward = exits.pop(bypassed)
        for name, own in exits.items():
            if bypassed in own:
                share = pg.divide(own.pop(bypassed), sum(onward.values()))
                gain[name] += share * gain[bypassed]
                own |= {e: own.get(e, 0.0) + share * r for e, r in onward.items() if e != name}
    return pg.divide(gain[start], sum(exits[start].values()))
