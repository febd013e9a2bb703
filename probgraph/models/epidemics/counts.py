"""A series of counts, and how it was reported: its fraction, delay, weekday effect and noise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.distributions import Distribution
from probgraph.models.epidemics.calendar import Day
from probgraph.models.epidemics.incidence import check_options
from probgraph.models.epidemics.priors import Prior

Delay = ArrayLike | Mapping[int, float] | dist.Distribution | None

NOISES = ("negative_binomial", "poisson")
MAX_DELAY, NEGLECTED_TAIL = 365, 1e-4
TIMES_OF_DAY = (np.arange(24) + 0.5) / 24


@dataclass(frozen=True, eq=False)
class Counts:
    """A series of counts, and how they were reported. With x what is counted, their mean is

        mean[t] = reporting * weekday[t] * sum_k delay[k] * x[t - k]

    Attributes:
        values: A count for each day, or a row with one for each group. NaN or None is missing.
        dates: The date of each row, or the number of its day, in any order. The default is the
            index of a pandas object, if that holds dates or periods.
        of: The compartment (prevalence) or the flow (incidence) that is counted.
        reporting: The fraction that is counted: a number, or a prior such as `Beta(8, 2)`.
        delay: The days from an event to its report: the probabilities of 0, 1, 2, ... days, in
            order or by day, or a distribution with known parameters. Nothing happened before the
            first modelled day.
        weekday: Whether each weekday takes its own share of a week's reports. The prior of the
            seven shares is Dirichlet(5, ..., 5), unless another is given here.
        every: The days that each count totals, ending on its date. Weekly totals have 7. The
            default is the length of a pandas period, or 1. Incidence on scattered days must say.
        noise: "negative_binomial", with variance mean + phi_inv mean^2, or "poisson".
        cumulative: Whether the values are running totals of a flow, whose differences are then
            fitted. Values that look like running totals must say.
        absent: What a date with no row means: "zero" or "missing". Small counts of a flow that
            have such dates and no 0 must say.
        from_start: Whether nothing happened before the first modelled day. Under a delay, many
            reports in the first days are otherwise refused, as signs of earlier events.
    """

    values: ArrayLike
    _: KW_ONLY
    dates: Sequence[Day] | None = None
    of: str | None = None
    reporting: Prior = 1.0
    delay: Delay = None
    weekday: bool | Distribution = False
    every: int | None = None
    noise: str = "negative_binomial"
    cumulative: bool | None = None
    absent: str | None = None
    from_start: bool = False

    def __post_init__(self) -> None:
        check_options(self.cumulative, self.absent)
        if self.noise not in NOISES:
            raise ValueError(f"noise must be one of {NOISES}, not {self.noise!r}.")
        if not (self.every is None or (isinstance(self.every, Integral) and self.every >= 1)):
            raise ValueError(f"every must be a positive number of days, not {self.every!r}.")
        if not isinstance(self.weekday, bool | Distribution):
            raise TypeError(f"weekday must be True, False or a prior, not {self.weekday!r}.")
        if self.weekday and (self.every or 1) > 1:
            raise ValueError(f"weekday effects need daily counts, not totals of {self.every} days.")
        if hasattr(self.values, "indexes"):  # an xarray, whose labels count as pandas' do
            object.__setattr__(self, "values", self.values.to_pandas())  # type: ignore[union-attr]


@dataclass(frozen=True, eq=False)
class Tally(Counts):
    """`Counts` of individuals, each of whom is counted with the probability `reporting`.

        values[t] ~ Binomial(x[t], reporting)

    So by default they are exact. A deterministic model, whose x is not whole, takes the Poisson
    distribution with the same mean.
    """

    noise: str = field(default="poisson", init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delay is not None or self.weekday:
            raise ValueError("A Tally has no delay and no weekday effect. Use Counts for those.")


def delay_probabilities(delay: Delay) -> np.ndarray:
    """The probabilities that a report is dated 0, 1, 2, ... days after its event."""
    if isinstance(delay, dist.Distribution):
        return _discretize_delay(delay)
    listed: Any = _delay_from_mapping(delay) if hasattr(delay, "items") else delay
    probs = np.asarray([1.0] if delay is None else listed, float)
    if probs.ndim != 1 or (probs < 0).any() or not abs(probs.sum() - 1) < 1e-6:
        raise ValueError(
            f"delay must be the probabilities of 0, 1, 2, ... days, which sum to 1, not {delay!r}."
        )
    return probs


def _discretize_delay(delay: dist.Distribution) -> np.ndarray:
    """An event falls at a uniform time u of its day, so a delay with the distribution function F
    ends within k days with the probability E F(k + 1 - u). That keeps the delay's mean.
    """
    times = np.arange(MAX_DELAY + 1)[:, None] - TIMES_OF_DAY
    is_single = not delay.batch_shape and not delay.event_shape
    log_cdf = pg.known_value(delay.log_cdf(times)) if is_single else None
    if log_cdf is None:
        raise ValueError("delay must be a single distribution, with known parameters.")
    within = np.exp(log_cdf).mean(axis=1)
    if within[0] > 0 or not within[-1] > 1 - NEGLECTED_TAIL:
        raise ValueError(f"delay must lie from 0 to {MAX_DELAY} days.")
    probs = np.diff(within[: np.argmax(within > 1 - NEGLECTED_TAIL) + 1])
    return probs / probs.sum()


def _delay_from_mapping(by_days: Any) -> np.ndarray:
    """From a mapping or a pandas Series, such as `value_counts` gives, in any order."""
    probs, days = np.zeros(MAX_DELAY + 1), range(MAX_DELAY + 1)
    for day, prob in by_days.items():
        if day not in days:
            raise ValueError(f"delay must be by whole days from 0 to {days[-1]}, not {day!r}.")
        probs[int(day)] += prob
    return np.trim_zeros(probs, "b")
