"""The state of the solvers, which has an entry for each stage of each compartment."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.models.epidemics import structure
from probgraph.models.epidemics.compartments import Compartments, Values


class Move(NamedTuple):
    """A flow between stages. `flow` names the declared one, and is None within a compartment."""

    flow: str | None
    source: str
    target: str
    rate: Any


def within(compartments: Compartments, name: str) -> list[str]:
    """The entries of the state that make up a compartment, first to last."""
    count = compartments.stages.get(name, 1)
    return [name] if count == 1 else [f"{name}[{k}]" for k in range(count)]


def start(compartments: Compartments, initial: Values) -> dict[str, Node]:
    """Floats of one shape, with these sizes in the first stages and 0 everywhere else."""
    if unknown := initial.keys() - compartments.names:
        raise ValueError(f"There is no compartment {min(unknown)!r}, only {compartments.names}.")
    state = {stage: 0 for name in compartments.names for stage in within(compartments, name)}
    state |= {within(compartments, name)[0]: size for name, size in initial.items()}
    return dict(zip(state, pg.broadcast_arrays(*(pg.asarray(x, float) for x in state.values()))))


def sizes(compartments: Compartments, state: Values) -> dict[str, Any]:
    """Each compartment's size, summed over its stages."""
    parts = {name: [state[x] for x in within(compartments, name)] for name in compartments.names}
    return {name: sum(rest, first) for name, (first, *rest) in parts.items()}


def moves(compartments: Compartments, state: Values, p: Values, t: Any) -> list[Move]:
    """Every move between stages, with its rate for one member. Moves may share a source."""
    rates = structure.rates(compartments, sizes(compartments, state), p, t)
    found, flows = [], compartments.flows
    for name in compartments.names:
        stages = within(compartments, name)
        exits = {k: len(stages) * rates[k] for k, x in flows.items() if x.source == name}
        found += [Move(None, a, b, sum(exits.values())) for a, b in pairwise(stages)]
        for k, rate in exits.items():
            found.append(Move(k, stages[-1], within(compartments, flows[k].target)[0], rate))
    return found
