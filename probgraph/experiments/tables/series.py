"""From records to new cases on evenly spaced dates: running totals, absent dates and revisions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from probgraph.experiments.tables.options import Options
from probgraph.experiments.tables.records import Records, refuse_counts
from probgraph.experiments.tables.rows import TableError, quote
from probgraph.models.epidemics import incidence
from probgraph.models.epidemics.calendar import MAX_DAYS
from probgraph.models.surveillance.table import CountTable

if TYPE_CHECKING:
    import pandas as pd

MAX_COUNTS = 20_000_000  # dates times places, which may be far more than a sparse file's rows
_LARGEST = 5  # the places that show whether the counts are running totals
_MIN_RISES = 30  # over several places, with hardly a fall, to suggest the same
_START_NAME = re.compile(r"start|begin|commenc|\bweek of$|^w.?c\b|first.?day|debut|inicio")
_CODES = (-99, -999, -9999, -99999, -999999)  # that agencies write for a count which is not given
_VERSION_NAME = re.compile(r"as.?of|issue|version|snapshot|vintage", re.I)


def count_table(records: Records, options: Options) -> CountTable:
    import pandas as pd

    frame = records.frame
    if options.dated_by is None and _START_NAME.search(incidence.normalize_name(records.date_name)):
        options = options.replace(dated_by="start")
    if "delay" in frame or "reported" in frame:
        return _from_reports(records, options)
    check_meaning(records, options, is_flow=True)
    if options.cumulative:
        refuse_counts(frame, frame["count"] < 0, "negative, which no running total can be")
    negative = frame["count"][frame["count"] < 0]
    if negative.isin(_CODES).all():  # among other corrections, such a number is one too
        fault = "a code, by the look of it. Empty it if it is missing, or write a bound such as <5"
        refuse_counts(frame, negative.index, fault)
    every = _every(frame, options)
    grid = _grid(frame, every)
    frame = frame[(frame["day"] - grid[0]) % every == 0]  # the others are empty
    places, is_zero = frame["place"].unique(), options.absent == "zero"
    counts = np.full((len(grid), len(places)), 0 if is_zero else np.nan, float)
    below = np.full(counts.shape, np.nan)
    for n, (days, values, bounds) in enumerate(_by_place(frame)):
        below[(days - grid[0]) // every, n] = bounds  # a total's bound also holds for its last rise
        if is_zero and days[0] > grid[0]:
            days, values = np.r_[grid[0], days], np.r_[0, values]
        days, values = incidence.new_cases(
            days, values, every, bool(options.cumulative), options.absent
        )
        counts[(days - grid[0]) // every, n] = values
    known = np.flatnonzero(~(np.isnan(counts) & np.isnan(below)).all(1))
    if np.isnan(counts).all():
        raise TableError("No two of its running totals are of successive dates.")
    span, dates = slice(known[0], known[-1] + 1), _end_dates(grid, every, options)
    counts, below = (pd.DataFrame(x, dates, list(places)).iloc[span] for x in (counts, below))
    return CountTable.of(counts, every=every, below=below)


def check_meaning(records: Records, options: Options, is_flow: bool) -> None:
    """Ask whether the counts are running totals, and whether an absent date is a zero."""
    series = [(days, values) for days, values, _ in _by_place(records.frame)]
    if options.cumulative is None:
        name = incidence.cumulative_caption_or_name(records.name, records.captions)
        largest = sorted((x for _, x in series), key=np.nansum)[-_LARGEST:]
        signs = [x for v in largest if (x := incidence.sign_of_running_totals(name, v, is_flow))]
        steps = np.concatenate([np.diff(values) for _, values in series])
        if len(series) > 1 and np.sum(steps > 0) >= _MIN_RISES * (1 + np.sum(steps < 0)):
            signs = ["hardly ever fall, in any place"] * len(largest)
        if 2 * len(signs) > len(largest):
            raise TableError(
                f"The counts in {quote(name)} look like running totals: they {signs[-1]}.",
                "cumulative",
                "true to take their differences, or to false to take them as they are",
                guess={"cumulative": True},
            )
    if options.absent or (not options.cumulative and (records.frame["count"] == 0).any()):
        return
    for days, values in series:
        # Counts that turn weekly have no absent days to ask about, but a spacing.
        if options.every or options.cumulative or incidence.first_weekly_day(days, values) is None:
            day = incidence.first_likely_zero(days, values, bool(options.cumulative))
            if day is not None:
                raise TableError(
                    f"It has no row for {_date(day)}, and its counts are small but never 0, as "
                    "when a list of cases is grouped by date. Does an absent date mean zero?",
                    "absent",
                    "'zero' if it had no cases, or to 'missing' if its count is unknown",
                    guess={"absent": "zero"},
                )


def _by_place(frame: pd.DataFrame) -> Iterator[tuple[np.ndarray, ...]]:
    """The days, counts and bounds of each place."""
    starts = np.flatnonzero(np.diff(frame["place"].cat.codes)) + 1
    return zip(*(np.split(frame[x].to_numpy(), starts) for x in ("day", "count", "below")))


def _every(frame: pd.DataFrame, options: Options) -> int:
    """The days that each count totals, which only daily and weekly dates show."""
    if options.every:
        return options.every
    days = np.unique(frame["day"])
    step = incidence.spacing(days)
    filled = np.unique(frame["day"][_is_filled(frame)])
    gaps = np.sort(np.diff(filled))
    usual = step if options.absent == "zero" or not gaps.size else gaps[(len(gaps) - 1) // 2]
    if 28 <= gaps.min(initial=31) < gaps.max(initial=0) <= 31:
        raise TableError(
            "The counts are monthly, and months differ in length. Give daily or weekly totals.",
            "every",
            "1 if each is one day's count and the rest are missing",
        )
    if usual > 1 and not usual == step == 7:
        raise TableError(
            f"The counts are mostly {usual} days apart.",
            "every",
            f"{usual} if each is the total of {usual} days, or to 1 if each is one day's and the "
            "rest are missing",
        )
    for days, values, bounds in _by_place(frame) if options.absent is None else ():
        if (day := incidence.first_weekly_day(days, np.fmin(values, bounds))) is not None:
            raise TableError(
                f"From {_date(day)} the counts are a week apart, and others are daily.",
                "every",
                "7 if they are weekly totals, having added up the daily ones too, or to 1 if each "
                "is one day's and the rest are missing",
            )
    return int(usual)


def _is_filled(frame: pd.DataFrame) -> pd.Series:
    return frame["count"].notna() | frame["below"].notna()


def _grid(frame: pd.DataFrame, every: int) -> np.ndarray:
    """The last day of every period, which must include the day of every count."""
    filled = frame[_is_filled(frame)]
    first, last = filled["day"].min(), filled["day"].max()
    for row, day in filled.loc[(filled["day"] - first) % every > 0, ["row", "day"]].to_numpy()[:1]:
        raise TableError(
            f"Row {row}: totals of {every} days must be dated multiples of that apart, and "
            f"{_date(first)} and {_date(day)} are not.",
            "every",
            "the days that each count totals",
        )
    if last - first >= MAX_DAYS or (last - first) // every * frame["place"].nunique() > MAX_COUNTS:
        raise TableError(
            f"The counts run from {_date(first)} to {_date(last)}, and the limit is "
            f"{MAX_DAYS:,} days, or {MAX_COUNTS:,} dates and places."
        )
    start = first - (first - frame["day"].min()) // every * every
    return np.arange(start, frame["day"].max() + 1, every)


def _date(day: int) -> np.datetime64:
    return np.datetime64(int(day), "D")


def _end_dates(days: np.ndarray, every: int, options: Options) -> np.ndarray:
    ends = days + (every - 1) * (options.dated_by == "start")
    return ends.astype("datetime64[D]").astype("datetime64[s]")


# Reporting triangles


def _from_reports(records: Records, options: Options) -> CountTable:
    import pandas as pd

    frame = records.frame
    refuse_counts(frame, frame["below"].notna(), "suppressed, which a triangle cannot take")
    if options.cumulative:
        raise TableError(
            "A reporting triangle must be of new cases.",
            "revisions",
            "'total' in place of cumulative, if each report includes the earlier ones of its date",
        )
    every = _every(frame, options)
    _grid(frame, every)
    if "delay" in frame:
        frame = frame.assign(reported=frame["day"] + every * frame["delay"])
    are_added = (options.revisions or _revisions(frame.dropna(subset="count"), options)) == "added"
    if are_added and "delay" in frame:
        frame = _settle_holes(frame, options.absent)
    frame = frame.dropna(subset="count")
    if are_added:
        frame = frame.assign(count=frame.groupby(["place", "day"], observed=True)["count"].cumsum())
        if "delay" not in frame:  # a report that added nothing needs no row
            soonest = frame["day"] + (frame["reported"] - frame["day"]).min()
            zeros = frame.assign(count=0.0, reported=soonest.clip(frame["reported"].min()))
            frame = pd.concat([zeros, frame])
    reports = pd.DataFrame({"place": frame["place"].astype(object), "count": frame["count"]})
    reports["date"] = _end_dates(frame["day"].to_numpy(), every, options)
    reports["reported"] = _end_dates(frame["reported"].to_numpy(), 1, options)
    latest = frame.drop_duplicates(["place", "day"], keep="last").sort_values(["place", "day"])
    check_meaning(records._replace(frame=latest), options, is_flow=False)
    return CountTable.from_reports(reports, every=every, absent_is_zero=options.absent == "zero")


def _settle_holes(frame: pd.DataFrame, absent: str | None) -> pd.DataFrame:
    """Leave out the dates of a triangle that lack an early report, unless that means zero."""
    frame = frame[frame.groupby("delay")["count"].transform("count") > 0]
    dates = [frame["place"], frame["day"]]
    last = (
        frame["delay"].where(frame["count"].notna()).groupby(dates, observed=True).transform("max")
    )
    holes = frame["count"].isna() & (frame["delay"] < last)
    if absent is None and holes.any():
        raise TableError(
            f"Row {frame['row'][holes].iloc[0]} has an empty cell before a filled one.",
            "absent",
            "'zero' if nothing was added then, or to 'missing' if its count is unknown",
            guess={"absent": "zero"},
        )
    if absent == "zero":
        return frame.assign(count=frame["count"].mask(holes, 0))
    return frame[~holes.groupby(dates, observed=True).transform("any")]


def _revisions(frame: pd.DataFrame, options: Options) -> str:
    """Whether each report of a date's count is what was added, or the total so far.

    A total seldom falls by much, whereas what is added dwindles.
    """
    before = frame.groupby(["place", "day"], observed=True)["count"].shift()
    ratios = (frame["count"] / before)[before > 0]
    if ratios.empty or (ratios < 0.8).mean() > 1 / 3:
        return "added"
    if (ratios < 0.8).mean() < 0.1 and _VERSION_NAME.search(str(options.report_column)):
        return "total"
    raise TableError(
        "A date's count is reported several times.",
        "revisions",
        "'total' if each report is the whole count so far, or to 'added' if they add up",
        guess={"revisions": "total"},
    )
