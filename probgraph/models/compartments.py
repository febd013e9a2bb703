"""Populations divided into compartments, and the flows between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from probgraph.core.node import ArrayLike
from probgraph.models import runge_kutta
from probgraph.models.runge_kutta import State


class Flow(NamedTuple):
    """Movement from one compartment to another.

    Attributes:
        source: The compartment that is left.
        target: The compartment that is entered.
        rate: Moves per day for each member of `source`: a value, or a function of the state.
    """

    source: str
    target: str
    rate: ArrayLike | Callable[[State], ArrayLike]


def integrate(
    flows: Sequence[Flow], initial: Mapping[str, ArrayLike], *, days: int, steps_per_day: int
) -> State:
    """Each compartment's size at the end of each day, shape (days,), from `initial` at t = 0.

    A flow takes rate * y[source] from dy[source]/dt and adds it to dy[target]/dt, so the total
    is conserved.
    """

    def derivative(state: State) -> dict[str, ArrayLike]:
        change: dict[str, ArrayLike] = dict.fromkeys(state, 0.0)
        for source, target, rate in flows:
            moving = (rate(state) if callable(rate) else rate) * state[source]
            change[source] -= moving
            change[target] += moving
        return change

    return runge_kutta.solve(derivative, initial, days=days, steps_per_day=steps_per_day)
