"""How transmission changes: on each day it is `beta` times a factor that starts at 1."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Integral

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.epidemics.calendar import Calendar, Day
from probgraph.models.epidemics.priors import Priors, log_normal
from probgraph.ppl import Model

Parameters = Mapping[str, Node]

BLOCK_DAYS = 20


class Transmission:
    """Constant transmission, and the base of the forms that change."""

    @property
    def _priors(self) -> Priors:
        return {}

    def _factor(self, model: Model, p: Parameters, calendar: Calendar, day: Node) -> Node:
        return pg.ones(day.shape)


def transmission_priors(form: Transmission) -> Priors:
    """The default prior of each of the form's parameters."""
    return form._priors


def daily_factor(
    form: Transmission, model: Model, p: Parameters, calendar: Calendar, day: Node
) -> Node:
    """The factor on each day, shape (days,).

    Args:
        form: How transmission changes.
        model: Takes any latent that has an entry for each step.
        p: The parameters, among them those of `transmission_priors`.
        calendar: The fitted days, which place a date.
        day: The positions 0, 1, ... of the days, which run on past those in a forecast.
    """
    return form._factor(model, p, calendar, day)


class Changes(Transmission):
    """Transmission is multiplied by `change_k` from the k-th of these dates on.

    The default prior of each change is log-normal, with median 1 and log-sd 1.
    """

    def __init__(self, *dates: Day) -> None:
        if not dates:
            raise ValueError("Changes needs at least one date or number of a day.")
        self._dates = dates

    @property
    def _priors(self) -> Priors:
        return {f"change_{k + 1}": log_normal(1.0, 1.0) for k in range(len(self._dates))}

    def _factor(self, model: Model, p: Parameters, calendar: Calendar, day: Node) -> Node:
        starts = [_position(calendar, each) for each in self._dates]
        if starts != sorted(set(starts)):
            raise ValueError(f"The dates of Changes must be in order, and differ: {self._dates}.")
        factor = pg.ones(day.shape)
        for name, start in zip(self._priors, starts):
            factor *= pg.where(day >= start, p[name], 1.0)
        return factor


class Decay(Transmission):
    """Transmission halves every `half_life` days after an intervention begins on `date`.

        factor[k] = 2 ** (-max(k - date, 0) / half_life)

    The default prior of the half-life is log-normal, with median 7 days and log-sd 1.
    """

    def __init__(self, date: Day) -> None:
        self._date = date

    @property
    def _priors(self) -> Priors:
        return {"half_life": log_normal(7.0, 1.0)}

    def _factor(self, model: Model, p: Parameters, calendar: Calendar, day: Node) -> Node:
        return pg.exp2(-pg.maximum(day - _position(calendar, self._date), 0) / p["half_life"])


class RandomWalk(Transmission):
    """The logarithm of transmission takes a normal step once in `every` days.

        log factor[k] = step[1] + ... + step[k // every],   step ~ N(0, volatility * sqrt(every))

    So `volatility` is the sd of one day's change, whatever `every` is. Its default prior is
    HalfNormal(0.1).

    The latent `walk` has a row for each block of steps: their coordinates along orthonormal
    polynomials, which leave the prior as it is. Only the first two move transmission and incidence
    after the block, so the data pin those down, and they are kept as they are. The rest follow
    their prior, and are kept in units of the sd. A sampler then meets no funnel.
    """

    def __init__(self, every: int = 1) -> None:
        if not (isinstance(every, Integral) and every >= 1):
            raise ValueError(f"every must be a positive number of days, not {every!r}.")
        self._every: int = int(every)

    @property
    def _priors(self) -> Priors:
        return {"volatility": dist.HalfNormal(0.1)}

    def _factor(self, model: Model, p: Parameters, calendar: Calendar, day: Node) -> Node:
        size = max(BLOCK_DAYS // self._every, 1)
        blocks = pg.maximum(((day.shape[0] - 1) // self._every + size - 1) // size, 1)
        sd, lasting = p["volatility"] * self._every**0.5, np.arange(size) < 2

        def start() -> Node:
            """R falls to 1 and stays. From a walk that infects everyone, a search cannot return."""
            first = (pg.arange(blocks)[:, None] == 0) & (np.arange(size) == 0)
            return first * -pg.log(pg.max(p.get("r0", 1.0))) / size**0.5

        prior = dist.Independent(_Modes(pg.where(lasting, sd, 1.0), start), 1)
        modes = model.latent("walk", prior, shape=(blocks, size), dims=("walk_block", "walk_mode"))
        steps = pg.ravel((modes * pg.where(lasting, 1.0, sd)) @ _polynomials(size))
        return pg.exp(pg.concatenate([pg.zeros(1), pg.cumsum(steps)]))[day // self._every]


class _Modes(dist.Normal):
    """Normal about zero. Searches begin close to `start()`, which is no part of the density."""

    def __init__(self, scale: Node, start: Callable[[], Node]) -> None:
        super().__init__(0.0, scale)
        self.start = start

    def _typical_range(self) -> tuple[Node, Node]:
        return self.start() - 0.1 * self.scale, self.start() + 0.1 * self.scale


def _polynomials(size: int) -> np.ndarray:
    """Orthonormal rows of rising degree, the first of which is positive."""
    q, r = np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, size), size - 1))
    return (q * np.sign(np.diag(r))).T


def _position(calendar: Calendar, day: Day) -> int:
    position = calendar.position(day)
    if not 0 <= position < calendar.days:
        raise ValueError(
            f"Transmission cannot change on day {day}, which is not among the {calendar.days} "
            "fitted days. A later change is a scenario for `forecast`."
        )
    return position
