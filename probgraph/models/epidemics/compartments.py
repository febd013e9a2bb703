"""A population's compartments and the flows between them, declared once for every kind of model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple

from probgraph import core as pg
from probgraph.core.graph.node import Node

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
        first, *rest = (value_of(w, y, p, t) * y[name] for name, w in self.weights.items())
        infectious = sum(rest, first)
        if "contacts" not in p:
            return p["beta"] / p["population"] * infectious
        return p["beta"] * pg.sum(p["contacts"] / p["population"] * infectious[..., None, :], -1)


def weights_of(flow: Flow) -> Mapping[str, Rate]:
    """How infectious each compartment is, if this is a flow of new infections."""
    return flow.rate.weights if isinstance(flow.rate, Infection) else {}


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
            if odd := weights_of(flow).keys() - self.names:
                raise ValueError(f"{name!r} is driven by {min(odd)!r}, which is no compartment.")
        flows = self.flows.values()
        timed = {x.source for x in flows} - {x.source for x in flows if weights_of(x)}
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
