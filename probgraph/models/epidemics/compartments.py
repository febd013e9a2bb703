"""A population's compartments and the flows between them, declared once for every kind of model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

from probgraph import core as pg
from probgraph.core.node import Node

# Sizes and parameters by name. Each is a scalar, or has a last axis of groups.
Values = Mapping[str, Any]
# A number, the name of a parameter, or a function of the sizes, the parameters and the time.
Rate = float | str | Callable[[Values, Values, Any], Any]


def value_of(rate: Rate, y: Values, p: Values, t: Any) -> Any:
    """A rate at the sizes `y`, the parameters `p` and the time `t`, in days."""
    if callable(rate):
        return rate(y, p, t)
    return p[rate] if isinstance(rate, str) else rate


class Flow(NamedTuple):
    """Movement from one compartment to another.

    Attributes:
        source: The compartment that is left.
        target: The compartment that is entered.
        rate: Moves per day for each member of `source`: a number, the name of a parameter, an
            `Infection`, or a function `rate(y, p, t)` of the sizes by name, the parameters by
            name and the time in days.
    """

    source: str
    target: str
    rate: Rate

    @property
    def weights(self) -> Mapping[str, Rate]:
        """How infectious each compartment is, if this is a flow of new infections."""
        return self.rate.weights if isinstance(self.rate, Infection) else {}


class Infection:
    """The force of infection, as the rate of a `Flow`. In group i it is

        beta * sum_j contacts[i, j] * (sum_c weight[c] * y[c][j]) / population[j]

    It reads the parameters `beta`, `population` and, if there are groups, `contacts`.

    Args:
        **weights: How infectious each compartment is, as in `Infection(mild=0.5, severe=1)`. A
            weight may be anything that a rate may be.
    """

    def __init__(self, **weights: Rate) -> None:
        if not weights:
            raise ValueError("Name the compartments that infect, as in Infection(infectious=1).")
        self.weights = weights

    def __call__(self, y: Values, p: Values, t: Any) -> Node:
        first, *rest = (value_of(w, y, p, t) * y[name] for name, w in self.weights.items())
        infectious = sum(rest, first)
        if "contacts" not in p:
            return p["beta"] / p["population"] * infectious
        return p["beta"] * pg.sum(p["contacts"] / p["population"] * infectious[..., None, :], -1)


class Move(NamedTuple):
    """A flow between stages. `flow` names the declared one, and is None within a compartment."""

    flow: str | None
    source: str
    target: str
    rate: Any


@dataclass(frozen=True)
class Compartments:
    """The structure of an epidemic: named flows between named compartments.

    Attributes:
        flows: Each flow, under the name of its daily incidence.
        stages: The number k of stages of some compartments. The stay in one is then Erlang, with
            the same mean and 1 / k of the variance, and ends by each flow with the same chance.
    """

    flows: Mapping[str, Flow]
    stages: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.flows:
            raise ValueError("Compartments need at least one flow.")
        for name, flow in self.flows.items():
            if not isinstance(flow, Flow) or flow.source == flow.target:
                raise ValueError(f"{name!r} must be a Flow between two compartments, not {flow!r}.")
        for name, flow in self.flows.items():
            if name in self.names:
                raise ValueError(f"{name!r} cannot name both a flow and a compartment.")
            if odd := flow.weights.keys() - self.names:
                raise ValueError(f"{name!r} is driven by {min(odd)!r}, which is no compartment.")
        timed = {x.source for x in self.flows.values()} - {x.source for x in self.infections}
        for name, count in self.stages.items():
            if name not in timed:
                raise ValueError(f"{name!r} cannot have stages. Only {sorted(timed)} can.")
            if not (isinstance(count, Integral) and count >= 1):
                raise ValueError(f"stages[{name!r}] must be a positive integer, not {count!r}.")

    @property
    def names(self) -> list[str]:
        """The compartments, in the order in which the flows mention them."""
        return list(dict.fromkeys(name for flow in self.flows.values() for name in flow[:2]))

    @property
    def infections(self) -> list[Flow]:
        """The flows that are new infections."""
        return [flow for flow in self.flows.values() if flow.weights]

    @property
    def infectious(self) -> list[str]:
        """The compartments that infect."""
        return list(dict.fromkeys(name for flow in self.infections for name in flow.weights))

    @property
    def infected(self) -> list[str]:
        """Those, and the compartments that lead to them without a new infection."""
        found, susceptible = set(self.infectious), {flow.source for flow in self.infections}
        for _ in self.flows:
            found |= {x.source for x in self.flows.values() if x.target in found} - susceptible
        return [name for name in self.names if name in found]

    @property
    def new_cases(self) -> list[str]:
        """The flows of infection, and those that bring infections in from elsewhere."""
        infected = self.infected
        return [
            name
            for name, flow in self.flows.items()
            if flow.weights or (flow.target in infected and flow.source not in infected)
        ]

    def parameters(self, groups: tuple[int, ...] = ()) -> list[str]:
        """The names that the rates read, where a compartment's size has the shape `groups`."""
        read: dict[str, Node] = defaultdict(lambda: pg.ones(groups))
        if groups:
            read["contacts"] = pg.ones(groups * 2)
        self.rates(dict.fromkeys(self.names, pg.ones(groups)), read, pg.zeros(()))
        return list(read)

    def with_stages(self, **stages: int) -> Compartments:
        """The same flows with Erlang stages, as in `SEIR.with_stages(exposed=2)`."""
        return replace(self, stages={**self.stages, **stages})

    # For the solvers. Their state has an entry for each stage.

    def stages_of(self, name: str) -> list[str]:
        """The entries of the state that make up a compartment, first to last."""
        count = self.stages.get(name, 1)
        return [name] if count == 1 else [f"{name}[{k}]" for k in range(count)]

    def start(self, sizes: Values) -> dict[str, Any]:
        """The state with these sizes in the first stages, and 0 everywhere else."""
        if unknown := sizes.keys() - self.names:
            raise ValueError(f"There is no compartment {min(unknown)!r}, only {self.names}.")
        state = {stage: 0 for name in self.names for stage in self.stages_of(name)}
        return state | {self.stages_of(name)[0]: size for name, size in sizes.items()}

    def sizes(self, state: Values) -> dict[str, Any]:
        """Each compartment's size, summed over its stages."""
        stages = {name: [state[stage] for stage in self.stages_of(name)] for name in self.names}
        return {name: sum(rest, first) for name, (first, *rest) in stages.items()}

    def rates(self, y: Values, p: Values, t: Any) -> dict[str, Any]:
        """Each flow's rate for one member of its source, given the compartments' sizes."""
        return {name: value_of(flow.rate, y, p, t) for name, flow in self.flows.items()}

    def moves(self, state: Values, p: Values, t: Any) -> list[Move]:
        """Every move between stages, with its rate for one member. Moves may share a source."""
        rates = self.rates(self.sizes(state), p, t)
        moves = []
        for name in self.names:
            stages = self.stages_of(name)
            exits = {k: len(stages) * rates[k] for k, x in self.flows.items() if x.source == name}
            moves += [Move(None, a, b, sum(exits.values())) for a, b in pairwise(stages)]
            for k, rate in exits.items():
                moves.append(Move(k, stages[-1], self.stages_of(self.flows[k].target)[0], rate))
        return moves


SIR = Compartments(
    {
        "infections": Flow("susceptible", "infectious", Infection(infectious=1)),
        "removals": Flow("infectious", "recovered", lambda y, p, t: 1 / p["infectious_period"]),
    }
)
SEIR = Compartments(
    {
        "infections": Flow("susceptible", "exposed", Infection(infectious=1)),
        "onsets": Flow("exposed", "infectious", lambda y, p, t: 1 / p["latent_period"]),
        "removals": SIR.flows["removals"],
    }
)
SEIRD = Compartments(
    {
        "infections": SEIR.flows["infections"],
        "onsets": SEIR.flows["onsets"],
        "recoveries": Flow(
            "infectious", "recovered", lambda y, p, t: (1 - p["fatality"]) / p["infectious_period"]
        ),
        "deaths": Flow(
            "infectious", "dead", lambda y, p, t: p["fatality"] / p["infectious_period"]
        ),
    }
)
