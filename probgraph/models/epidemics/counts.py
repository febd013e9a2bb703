"""A series of counts, and how it was reported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral

from numpy.typing import ArrayLike

from probgraph.distributions import Distribution
from probgraph.models.epidemics import incidence
from probgraph.models.epidemics.calendar import Day
from probgraph.models.epidemics.delays import Delay
from probgraph.models.epidemics.priors import Prior

NOISES = ("negative_binomial", "poisson")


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
        delay: The days from an event to its report: the chances of 0, 1, 2, ... days, in order or
            by day, or a distribution with known parameters. Nothing happened before the first
            modelled day.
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
        incidence.check_options(self.cumulative, self.absent)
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
