"""Compartments, the flows between them, and the reproduction number that these imply.

One declaration serves both the deterministic and the stochastic models.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple

from probgraph import core as pg
from probgraph.core import Node

# Sizes and parameters by name. Each is a scalar, or has a last axis of groups.
Values = Mapping[str, Any]
# A number, the name of a parameter, or a function of the sizes, the parameters and the time.
Rate = float | str | Callable[[Values, Values, Any], Any]


def evaluate_rate(rate: Rate, y: Values, p: Values, t: Any) -> Any:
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
        """The rate in each group, from the sizes `y` and the parameters `p` at time `t`."""
        first, *rest = (evaluate_rate(w, y, p, t) * y[name] for name, w in self.weights.items())
        infectious = sum(rest, first)
        if "contacts" not in p:
            return p["beta"] / p["population"] * infectious
        return p["beta"] * pg.sum(p["contacts"] / p["population"] * infectious[..., None, :], -1)


def infection_weights(flow: Flow) -> Mapping[str, Rate]:
    """How infectious each compartment is, if this is a flow of new infections."""
    return flow.rate.weights if isinstance(flow.rate, Infection) else {}


@dataclass(frozen=True)
class Compartments:
    """The structure of an epidemic: named flows between named compartments.

    Attributes:
        flows: Each flow, under the name of its daily incidence.
        stages: The number k of stages of some compartments. The stay in one is then Erlang, with
            the same mean and 1 / k of the variance. Each flow is as likely to end it as before.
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
            if odd := infection_weights(flow).keys() - self.names:
                raise ValueError(f"{name!r} is driven by {min(odd)!r}, which is no compartment.")
        flows = self.flows.values()
        timed = {x.source for x in flows} - {x.source for x in flows if infection_weights(x)}
        for name, count in self.stages.items():
            if name not in timed:
                raise ValueError(f"{name!r} cannot have stages. Only {sorted(timed)} can.")
            if not (isinstance(count, Integral) and count >= 1):
                raise ValueError(f"stages[{name!r}] must be a positive integer, not {count!r}.")

    @property
    def names(self) -> list[str]:
        """The compartments, in the order in which the flows mention them."""
        return list(dict.fromkeys(name for flow in self.flows.values() for name in flow[:2]))

    def with_stages(self, **stages: int) -> Compartments:
        """The same flows with Erlang stages, as in `SEIR.with_stages(exposed=2)`."""
        return replace(self, stages={**self.stages, **stages})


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


# What follows from the flows


def infection_flows(compartments: Compartments) -> list[Flow]:
    """The flows that are new infections."""
    return [flow for flow in compartments.flows.values() if infection_weights(flow)]


def infectious_compartments(compartments: Compartments) -> list[str]:
    """The compartments that infect."""
    return list(
        dict.fromkeys(name for x in infection_flows(compartments) for name in infection_weights(x))
    )


def infected_compartments(compartments: Compartments) -> list[str]:
    """The infectious compartments, and those that lead to them without a new infection."""
    found, flows = set(infectious_compartments(compartments)), compartments.flows.values()
    susceptible = {flow.source for flow in infection_flows(compartments)}
    for _ in flows:
        found |= {x.source for x in flows if x.target in found} - susceptible
    return [name for name in compartments.names if name in found]


def case_flows(compartments: Compartments) -> list[str]:
    """The flows of infection, and those that bring infections in from elsewhere."""
    ill = infected_compartments(compartments)
    return [
        name
        for name, flow in compartments.flows.items()
        if infection_weights(flow) or (flow.target in ill and flow.source not in ill)
    ]


def flow_rates(compartments: Compartments, y: Values, p: Values, t: Any) -> dict[str, Any]:
    """Each flow's rate for one member of its source, given the compartments' sizes."""
    return {name: evaluate_rate(flow.rate, y, p, t) for name, flow in compartments.flows.items()}


def parameters_read(compartments: Compartments, groups: tuple[int, ...]) -> list[str]:
    """The parameters that the rates read, where a compartment's size has the shape `groups`."""
    read: dict[str, Node] = defaultdict(lambda: pg.ones(groups))
    if groups:
        read["contacts"] = pg.ones(groups * 2)
    flow_rates(compartments, dict.fromkeys(compartments.names, pg.ones(groups)), read, pg.zeros(()))
    return list(read)


# Reproduction numbers, from the next-generation matrix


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
    rates, infections = flow_rates(compartments, y, p, t), infection_flows(compartments)
    if in_daily_steps:
        rates = _discrete_time_rates(compartments, rates)
    blocks = []
    for caused in infections:
        weights = {name: evaluate_rate(w, y, p, t) for name, w in infection_weights(caused).items()}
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


def _discrete_time_rates(compartments: Compartments, rates: Values) -> dict[str, Any]:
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
    if start not in infected_compartments(compartments):
        return 0.0
    gain = {name: weights.get(name, 0.0) for name in infected_compartments(compartments)}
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
