"""What a backtest says of a forecaster, in plain words."""

from __future__ import annotations

from typing import NamedTuple

from probgraph.experiments.report import words
from probgraph.models.surveillance.backtest import Backtest

MUCH_WORSE = 1.1  # times the baseline's score
MIN_COVERAGE = 0.7  # of 90% intervals: a few dates' outcomes move together, and often reach 0.8
FEW_DATES = 20
_BASELINE = "the baseline of repeating the last count"


class Skill(NamedTuple):
    """A backtest in sum.

    Attributes:
        ratio: The model's weighted interval score over the flat baseline's.
        coverage: The share of the counts that fell within their 90% intervals.
        dates: How many dates were forecast from.
    """

    ratio: float
    coverage: float
    dates: int

    @classmethod
    def of(cls, backtest: Backtest | None) -> Skill | None:
        """None if nothing was scored."""
        if not isinstance(backtest, Backtest | None):
            raise TypeError(f"backtest must be what models.backtest returns, not {backtest!r}.")
        if backtest is None or backtest.scores.empty:
            return None
        return cls(backtest.relative_wis, backtest.coverage_90, backtest.scores["origin"].nunique())

    @property
    def beats_baseline(self) -> bool:
        return self.ratio < 1

    @property
    def is_overconfident(self) -> bool:
        return self.coverage < MIN_COVERAGE

    @property
    def outcome(self) -> str:
        """How the model did, as a clause."""
        how = "better" if self.ratio < 1 else "no better" if self.ratio == 1 else "worse"
        tests = "a test on 1 past date" if self.dates == 1 else f"tests on {self.dates} past dates"
        return f"in {tests}, the model did {how} than {_BASELINE}"

    @property
    def about_error(self) -> str:
        if self.ratio >= 2:
            size = (
                "far greater than" if self.ratio > 1e4 else f"{words.rounded(self.ratio, 2)} times"
            )
        elif abs(self.ratio - 1) < 0.005:
            size = "within 1% of"
        else:
            size = f"{abs(self.ratio - 1):.0%} {'below' if self.ratio < 1 else 'above'}"
        return f"The error of the past forecasts was {size} the baseline's."

    @property
    def about_coverage(self) -> str:
        return (
            f"Their 90% ranges held {self.coverage:.0%} of the counts that followed"
            f"{', which is too few' * self.is_overconfident}."
        )


def limits(backtest: Backtest) -> list[str]:
    """What this backtest cannot show."""
    found = []
    if (dates := backtest.scores["origin"].nunique()) < FEW_DATES:
        found.append(
            f"A record of {words.pluralize(dates, 'date')} is short. It can expose a model that is "
            "badly wrong, but a modest lead or lag may be luck, and it says little about a turn in "
            "the outbreak unless it had one."
        )
    if not backtest.uses_snapshots:
        found.append(
            "The tests used counts as they stand now, with later revisions. Forecasts from counts "
            "as first published usually do worse, for the model and the baseline alike."
        )
    return found
