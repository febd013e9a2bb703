"""A scenario: factors on transmission by day and group, and the days that they change."""

from __future__ import annotations

from typing import Any

import numpy as np

from probgraph.models.epidemics.calendar import Calendar
from probgraph.models.epidemics.model import Epidemic
from probgraph.models.epidemics.priors import by_group
from probgraph.ppl.predictive.data import Setting


def setting_of(model: Epidemic, calendar: Calendar, factors: np.ndarray) -> Setting:
    """A scenario, in which a stochastic path is drawn again from the first changed day on."""
    setting = Setting(model, {"scenario": factors}, {"day": calendar.labels})
    fitted = factors[: model.calendar.days]
    is_changed = np.cumsum((fitted != 1).reshape(len(fitted), -1).any(1)) > 0
    if "state" in model and is_changed.any():
        setting.redrawn["state"] = np.expand_dims(is_changed, tuple(range(1, model["state"].ndim)))
    return setting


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
