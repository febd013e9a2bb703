"""A scenario: factors on transmission by day and group, and the days that they change."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph.models.epidemics.calendar import Calendar
from probgraph.models.epidemics.model import Epidemic
from probgraph.models.epidemics.priors import by_group
from probgraph.ppl.setting import Setting
from probgraph.ppl.variables import Variable


class Branch(Setting):
    """A scenario, in which the days from its first change on are new, as the later ones are."""

    def __init__(self, model: Epidemic, calendar: Calendar, factors: np.ndarray) -> None:
        self._is_changed = np.cumsum((factors != 1).reshape(calendar.days, -1).any(1)) > 0
        super().__init__(model, {"scenario": factors}, {"day": calendar.labels})

    def places(self, variable: Variable, shape: tuple[int, ...]) -> list[np.ndarray]:
        found = super().places(variable, shape)
        if variable.name in ("scenario", "state") and variable.dims[:1] == ("day",):
            found[0] = np.where(self._is_changed, -1, found[0])
        return found


def factors_of(scenario: Any, calendar: Calendar, model: Epidemic) -> np.ndarray:
    """The scenario's factor for each day and group."""
    shape, groups = model.population.sizes.shape, model.population.groups
    keys = set(scenario.keys()) if hasattr(scenario, "items") else None
    by_date = keys is not None and (groups is None or keys != set(groups.tolist()))
    changes = scenario.items() if by_date else [(model.calendar.days + 1, scenario)]
    factors = np.ones((calendar.days, *shape))
    for day, given in sorted(changes, key=lambda change: calendar.position(change[0])):
        position = calendar.position(day)
        factor = np.asarray(by_group(given, groups, "scenario"), float)
        if by_date and not 0 <= position < calendar.days:
            first, last = calendar.name(0), calendar.name(calendar.days - 1)
            raise ValueError(f"scenario has the day {day}, which is not from {first} to {last}.")
        if factor.shape not in ((), shape) or not (np.isfinite(factor) & (factor >= 0)).all():
            each = ", or one for each group" if shape else ""
            raise ValueError(f"scenario needs a factor of 0 or more{each}, not {factor}.")
        factors[position:] = factor
    return factors
