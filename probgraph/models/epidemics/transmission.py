"""How transmission changes: on each day it is `beta` times a factor that starts at 1."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.node import Node
from probgraph.models.epidemics.calendar import Calendar, Day
from probgraph.models.epidemics.priors import Priors, around
from probgraph.ppl import Model

Parameters = Mapping[str, Node]

BLOCK_DAYS = 20


class Transmission:
    """Constant transmission, and the base of the forms that change."""

    @property
    def priors(self) -> Priors:
        """The default prior of each of the form's parameters."""
        return {}

    def factor(self, model: Model, p: Parameters, calendar: Calendar, day: Node) -> Node:
        """The factor on each day, shape (days,).

        Args:
            model: Takes any latent that has an entry for each step.
            p: The parameters, among them those of `priors`.
            calendar: The fitted days, which place a date.
            day: The positions 0, 1, ... of the days, which run on past those in a forecast.
        """
        return pg.ones(day.shape)


class Changes(Transmission):
    """Transmission is multiplied by `change_k` from the k-th of these days on.

    The default prior of each change is log-normal, with median 1 and log-sd 1.
    """

    def __init__(self, *days: Day) -> None:
        if not days:
            raise ValueError("Changes needs at least one date or number of a day.")
        self.days = days

    @property
    def priors(self) -> Priors:
        return {f"change_{k + 1}": around(1.0, 1.0) for k in range(len(self.days))}

    def factor(self, model: Model, p: Parameters, calendar: Calendar, day: Node) -> Node:
        starts = [_position(calendar, each) for each in self.days]
        if starts != sorted(set(starts)):
            raise ValueError(f"The days of Changes must be in order, and differ: {self.days}.")
        factor = pg.ones(day.shape)
        for name, start in zip(self.priors, starts):
            factor *= pg.where(day >= start, p[name], 1.0)
        return factor


class Decay(Transmission):
    """Transmission halves every `half_life` days after an intervention begins on `start`.

        factor[k] = 2 ** (-max(k - start, 0) / half_life)

    The default prior of the half-life is log-normal, with median 7 days and log-sd 1.
    """

    def __init__(self, start: Day) -> None:
        self.start = start

    @property
    def priors(self) -> Priors:
        return {"half_life": around(7.0, 1.0)}

    def factor(self, model: Model, p: Parameters, calendar: Calendar, day: Node) -> Node:
        return pg.exp2(-pg.maximum(day - _position(calendar, self.start), 0) / p["half_life"])


class RandomWalk(Transmission):
    """The logarithm of transmission takes a normal step once in `every` days.

        log factor[k] = step[1] + ... + step[k // every],   step ~ N(0, volatility * sqrt(every))

    So `volatility` is the sd of one day's change, whatever `every` is. Its default prior is
    HalfNormal(0.1).

    The latent `walk` holds the steps in an orthonormal basis: a row of cosine modes for each block
    of steps. That leaves the prior as it is. The data pin down the slow modes and say nothing of
    the fast ones, so a sampler can centre the first and not the second, and meets no funnel.
    """

    def __init__(self, every: int = 1) -> None:
        if not (isinstance(every, Integral) and every >= 1):
            raise ValueError(f"every must be a positive number of days, not {every!r}.")
        self.every = int(every)

    @property
    def priors(self) -> Priors:
        return {"volatility": dist.HalfNormal(0.1)}

    def factor(self, model: Model, p: Parameters, calendar: Calendar, day: Node) -> Node:
        size = max(BLOCK_DAYS // self.every, 1)
        blocks = pg.maximum(((day.shape[0] - 1) // self.every + size - 1) // size, 1)
        prior = dist.Normal(0.0, p["volatility"] * self.every**0.5)
        modes = model.latent("walk", prior, shape=(blocks, size), dims=("walk_block", "walk_mode"))
        steps = pg.ravel(modes @ _cosine_basis(size))
        return pg.exp(pg.concatenate([pg.zeros(1), pg.cumsum(steps)]))[day // self.every]


def _cosine_basis(size: int) -> np.ndarray:
    """Orthonormal rows, from the slowest to the fastest."""
    waves = np.cos(np.pi * np.outer(np.arange(size), np.arange(size) + 0.5) / size)
    return waves / np.linalg.norm(waves, axis=1, keepdims=True)


def _position(calendar: Calendar, day: Day) -> int:
    position = calendar.position(day)
    if not 0 <= position < calendar.days:
        raise ValueError(
            f"Transmission cannot change on day {day}, which is not among the {calendar.days} "
            "fitted days. A later change is a scenario for `forecast`."
        )
    return position
