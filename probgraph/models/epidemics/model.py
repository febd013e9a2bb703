"""The class of every epidemic model, deterministic or stochastic."""

from __future__ import annotations

from typing import Any

from probgraph.core.graph.node import Node
from probgraph.models.epidemics import structure
from probgraph.models.epidemics.calendar import Day
from probgraph.models.epidemics.compartments import Compartments, Values
from probgraph.models.epidemics.population import Population
from probgraph.models.epidemics.reproduction import reproduction_number
from probgraph.models.epidemics.series import Reported, placed
from probgraph.ppl import Model


class Epidemic(Model):
    """A `Model` that also knows its compartments, days, population and series of counts.

    It is what `sir`, `seir`, `seird`, `epidemic` and their stochastic forms return.

    Attributes:
        compartments: Its compartments and flows.
    """

    def __init__(
        self,
        compartments: Compartments,
        counts: Reported,
        kind: str | None,
        population: Population,
        start_date: Day | None,
        *,
        in_daily_steps: bool = False,
    ) -> None:
        if not isinstance(compartments, Compartments) or not structure.infections(compartments):
            raise TypeError("compartments must be Compartments with an Infection among its rates.")
        self.compartments, self.population = compartments, population
        self.in_daily_steps = in_daily_steps
        self.calendar, self.series = placed(compartments, counts, kind, population, start_date)
        has_weekdays = any(x.counts.weekday for x in self.series)
        weekly = {"weekday": self.calendar.weekdays} if has_weekdays else {}
        super().__init__({"day": self.calendar.labels, **population.coords, **weekly})
        self.dims = ("day", "group")[: 1 + population.sizes.ndim]

    def _system_dims(self) -> tuple[str, ...]:
        return "day", "group", "contact_group"


def reproduction_of(model: Epidemic, sizes: Values, p: Values, t: Any = 0.0) -> Node:
    """The reproduction number, for the model's kind of step."""
    return reproduction_number(model.compartments, sizes, p, t, in_daily_steps=model.in_daily_steps)
