"""What follows from a declaration's flows: who infects, who is infected, and what is read."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.models.epidemics.compartments import Compartments, Flow, Values, value_of, weights_of


def infections(compartments: Compartments) -> list[Flow]:
    """The flows that are new infections."""
    return [flow for flow in compartments.flows.values() if weights_of(flow)]


def infectious(compartments: Compartments) -> list[str]:
    """The compartments that infect."""
    return list(dict.fromkeys(name for x in infections(compartments) for name in weights_of(x)))


def infected(compartments: Compartments) -> list[str]:
    """Those, and the compartments that lead to them without a new infection."""
    found, flows = set(infectious(compartments)), compartments.flows.values()
    susceptible = {flow.source for flow in infections(compartments)}
    for _ in flows:
        found |= {x.source for x in flows if x.target in found} - susceptible
    return [name for name in compartments.names if name in found]


def new_cases(compartments: Compartments) -> list[str]:
    """The flows of infection, and those that bring infections in from elsewhere."""
    ill = infected(compartments)
    return [
        name
        for name, flow in compartments.flows.items()
        if weights_of(flow) or (flow.target in ill and flow.source not in ill)
    ]


def rates(compartments: Compartments, y: Values, p: Values, t: Any) -> dict[str, Any]:
    """Each flow's rate for one member of its source, given the compartments' sizes."""
    return {name: value_of(flow.rate, y, p, t) for name, flow in compartments.flows.items()}


def names_read(compartments: Compartments, groups: tuple[int, ...]) -> list[str]:
    """The parameters that the rates read, where a compartment's size has the shape `groups`."""
    read: dict[str, Node] = defaultdict(lambda: pg.ones(groups))
    if groups:
        read["contacts"] = pg.ones(groups * 2)
    rates(compartments, dict.fromkeys(compartments.names, pg.ones(groups)), read, pg.zeros(()))
    return list(read)
