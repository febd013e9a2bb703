"""What a health officer reads: the outlook, the record of past forecasts, and each place."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from probgraph.experiments.report import outlook, skill, words
from probgraph.experiments.report.charts import Chart
from probgraph.experiments.report.outlook import Outlook
from probgraph.experiments.report.page import Drawing, Section, Tile
from probgraph.experiments.report.verdict import Verdict
from probgraph.models.surveillance.backtest import Backtest

RECENT_DAYS, RECENT_PERIODS = 56, 16  # shown of daily counts, and of any others
MAX_LEADING, MAX_ROWS = 4, 8
HEADROOM = 2.5  # a range is cut off at this many times the highest count or central forecast
_VERBS = {1: "rising", -1: "falling"}
_STYLES = {1: "up", 0: "level", -1: "down"}


def leading(outlooks: Sequence[Outlook]) -> list[Outlook]:
    """The total, or else the largest places. Their sum is not shown, as its spread is unknown."""
    if total := outlook.find_total(outlooks):
        return [total]
    return sorted(outlooks, key=lambda x: -np.nansum(x.counts[-_recent(x) :]))[:MAX_LEADING]


def outlook_section(outlooks: Sequence[Outlook], verdict: Verdict, notes: Sequence[str]) -> Section:
    shown = leading(outlooks)
    first, is_single = shown[0], len(shown) == 1
    others = [x for x in outlooks if not (is_single and x is first)]
    if is_single:
        heading = f"{first.name}: " * bool(others) + first.headline
    else:
        common = max((1, -1), key=lambda sign: sum(x.direction == sign for x in others))
        count, verb = sum(x.direction == common for x in others), _VERBS[common]
        heading = f"Counts are probably {verb} in {count:,} of {len(others):,} places"
        heading = heading if count else "Counts show no clear trend in any place"
    section = Section("Outlook", heading)
    if verdict.grade == "bad":
        section.banner(verdict, first=True)
    for note in notes:
        section.say(note)
    if is_single:
        section.say(first.about_trend(), "lead")
        section.tiles(_tiles(first))
        section.drawings([_drawing(first, f"Counts {_period(first)}")], "large")
    else:
        section.say(outlook.about_places(others), "lead")
        section.say("These have the most counts." * (len(shown) < len(others)))
        section.drawings(_place_drawing(x, small=False) for x in shown)
    section.legend(_legend(shown))
    if verdict.grade != "bad":
        section.banner(verdict)
    if is_single:
        _details(section, first)
        section.say(outlook.about_places(others) if others else "")
    return section


def _details(section: Section, x: Outlook) -> None:
    """The forecast in figures, the counts that are incomplete, and R."""
    past, ranges = len(x.counts), ["Best estimate", "50% range", "90% range"]
    section.heading("The forecast in figures")
    section.say("A count is expected to fall within its 90% range 9 times in 10.")
    rows = ([words.day(x.dates[past + k]), *_cells(x.quantiles[:, k])] for k in _steps(x))
    section.table([_date_heading(x), *ranges], rows)
    if incomplete := x.completed.shape[1]:
        section.heading("The newest counts are incomplete")
        section.say(
            "Reports are still coming in. The forecast starts from these estimates of them."
        )
        rows = (
            [
                words.day(x.dates[past + k]),
                words.number(x.counts[k]),
                *_cells(x.completed[:, k])[::2],
            ]
            for k in range(-min(incomplete, MAX_ROWS), 0)
        )
        section.table([_date_heading(x), "So far", "Once complete", ranges[2]], rows)
    if x.r_t is not None and x.r_dates is not None:
        section.heading("How fast it spreads")
        section.say(x.about_r())
        recent = x.r_dates >= x.dates[:past][-_recent(x) :][0]
        dates, bands = x.r_dates[recent], np.quantile(x.r_t[:, recent], outlook.LEVELS, axis=0)
        chart = Chart(dates, np.nanmax(bands, initial=1.2))
        chart.line(dates[[0, -1]], np.ones(2), "threshold")
        _fan(chart, dates, bands)
        section.drawings([Drawing(chart.svg(), "R, with its 50% and 90% ranges", x.about_r())])


def _tiles(x: Outlook) -> list[Tile]:
    past, found = len(x.counts), []
    if (known := np.flatnonzero(~np.isnan(x.counts))).size:
        note = words.day(x.dates[known[-1]])
        if x.completed.size and known[-1] == past - 1:
            note = f"so far; about {words.rounded(x.completed[2, -1])} once complete"
        found.append(Tile("Latest count", words.number(x.counts[known[-1]]), note))
    steps = _steps(x)
    for k in dict.fromkeys(steps[-1:] if x.r_t is not None else [steps[0], steps[-1]]):
        middle, _, wide = _cells(x.quantiles[:, k])
        found.append(Tile(f"In {words.duration((k + 1) * x.every)}", middle, f"likely {wide}"))
    if x.r_t is not None:
        now = x.r_t[:, -1]
        note = f"chance that it is above 1: {words.chance(now > 1)}"
        found.append(Tile("New infections per case (R)", f"{np.median(now):.2f}", note))
    return found


def record_section(backtest: Backtest | None, outlooks: Sequence[Outlook]) -> Section:
    section = Section("Past forecasts", "How well it forecast before")
    if backtest is None or (found := skill.Skill.of(backtest)) is None:
        section.say("No past forecasts were tested, so nothing shows how far to trust this one.")
        return section
    scores = backtest.scores
    first, last = (words.day(x.to_datetime64()) for x in scores["origin"].agg(["min", "max"]))
    when = first if found.dates == 1 else f"{found.dates:,} dates from {first} to {last}"
    section.say(
        f"The model was run again as of {when}, on the counts up to then"
        f"{' as they had been published' if backtest.uses_snapshots else ''}. Its forecasts were scored "
        "beside a baseline that simply repeats the last count."
    )
    text = f"{found.about_error} {found.about_coverage}"
    for by, noun in ("origin", "on {:,} of {:,} dates"), ("place", "in {:,} of {:,} places"):
        if len(wins := backtest.summary(by)["relative_wis"] < 1) > 1:
            text += f" The model did better {noun.format(wins.sum(), len(wins))}."
    section.say(text, "lead")
    section.drawings([_record_drawing(backtest, leading(outlooks) if outlooks else [])], "large")
    section.legend({"count": "What happened", "past": "Past forecasts, with their 90% ranges"})

    every = ((scores["date"] - scores["origin"]).dt.days // scores["horizon"]).iloc[0]
    table = backtest.summary("horizon")
    table = table.iloc[_thinned(len(table), every)]
    named = [(words.duration(k * every), row) for k, row in table.iterrows()]
    named.append(("All", backtest.summary().iloc[0]))
    rows = (
        [
            name,
            *(words.rounded(row[key]) for key in ("wis", "baseline_wis")),
            f"{row['relative_wis']:,.2f}",
            *(f"{row[key]:.0%}" for key in ("coverage_50", "coverage_90")),
        ]
        for name, row in named
    )
    header = ["Ahead", "Error", "Baseline's", "Ratio", "In 50%", "In 90%"]
    section.table(header, rows, [row["relative_wis"] > 1 for _, row in named])
    section.say(
        f"The error is the mean weighted interval score (WIS) of {len(scores):,} forecast counts: "
        "a miss, in counts, with a charge for wide ranges. A ratio below 1 beats the baseline. The "
        "last columns give the share of the counts that fell within each range.",
        "aside",
    )
    for text in skill.limits(backtest):
        section.say(text, "aside")
    return section


def _record_drawing(backtest: Backtest, shown: Sequence[Outlook]) -> Drawing:
    """One place's past forecasts, and what happened."""
    scores, names = backtest.scores, {x.place: x.name for x in shown}
    totals = scores.groupby("place")["observed"].sum()
    place = next((x for x in names if x in totals), totals.idxmax())
    own = scores[scores["place"] == place].sort_values("date")
    truth = own.groupby("date")["observed"].first()
    dates = truth.index.to_numpy("datetime64[D]")
    chart = Chart(dates, _top(truth.to_numpy(), own["median"].to_numpy(), own["q95"].to_numpy()))
    for _, one in own.groupby("origin"):
        days = one["date"].to_numpy("datetime64[D]")
        chart.band(days, one["q5"].to_numpy(), one["q95"].to_numpy(), "past")
        chart.line(days, one["median"].to_numpy(), "past")
    chart.line(dates, truth.to_numpy(), "count")
    chart.dots(dates, truth.to_numpy(), "count")
    caption = f"{names.get(place, place)}: " * (len(totals) > 1) + "Past forecasts and the counts"
    return Drawing(chart.svg(), caption, f"{caption}, up to {words.day(dates[-1])}.")


def places_section(outlooks: Sequence[Outlook]) -> Section:
    section = Section("Each place")
    section.say(f"Counts {_period(outlooks[0])}. Each chart has its own scale.")
    section.legend(_legend(outlooks))
    ordered = sorted(outlooks, key=lambda x: x.name.casefold())
    section.drawings((_place_drawing(x, small=True) for x in ordered), "small")
    return section


def _place_drawing(x: Outlook, *, small: bool) -> Drawing:
    middle, _, wide = _cells(x.quantiles[:, -1])
    note = f"In {words.duration(x.draws.shape[1] * x.every)}: {middle} ({wide})"
    if x.r_t is not None:
        note += f". R is {np.median(x.r_t[:, -1]):.2f}"
        note += f", above 1 with chance {words.chance(x.r_t[:, -1] > 1)}"
    if np.isnan(x.quantiles).all():
        note = "No forecast"
    return _drawing(x, x.name, small=small)._replace(tag=(x.trend, _STYLES[x.direction]), note=note)


def _drawing(x: Outlook, caption: str, *, small: bool = False) -> Drawing:
    """The recent counts, what the incomplete ones will come to, and the forecast."""
    counts, ahead = x.counts[-_recent(x) :], x.dates[len(x.counts) :]
    dates = x.dates[len(x.counts) - len(counts) : len(x.counts)]
    completed = x.completed[:, -len(counts) :]
    whole = len(counts) - completed.shape[1]
    bands = np.hstack([completed, x.quantiles])
    chart = Chart(np.append(dates, ahead), _top(counts, bands[2], bands[4]), small=small)
    chart.shade_from(dates[-1], "Forecast")
    # The fan opens from the last complete count, so that the eye can follow it.
    start = np.tile(counts[max(whole - 1, 0) : whole], (len(bands), 1))
    _fan(chart, chart.dates[whole - start.shape[1] :], np.hstack([start, bands]))
    chart.line(dates[:whole], counts[:whole], "count")
    chart.dots(dates[:whole], counts[:whole], "count")
    for style in "count partial", "hollow":
        chart.dots(dates[whole:], counts[whole:], style)
    middle, _, wide = _cells(x.quantiles[:, -1])
    text = f"{x.headline}. The forecast for {words.day(ahead[-1])} is {middle}, likely {wide}."
    return Drawing(chart.svg(), caption, text)


def _fan(chart: Chart, dates: np.ndarray, bands: np.ndarray) -> None:
    chart.band(dates, bands[0], bands[4], "wide")
    chart.band(dates, bands[1], bands[3], "narrow")
    chart.line(dates, bands[2], "middle")


def _top(counts: np.ndarray, middle: np.ndarray, high: np.ndarray) -> float:
    usual = np.nanmax(np.append(counts, middle), initial=4)
    return float(min(np.nanmax(high, initial=usual), HEADROOM * usual))


def _legend(outlooks: Sequence[Outlook]) -> dict[str, str]:
    partial = {"partial": "Still incomplete"} if any(x.completed.size for x in outlooks) else {}
    ranges = {"middle": "Best estimate", "narrow": "50% range", "wide": "90% range"}
    return {"count": "Reported", **partial, **ranges}


def _cells(quantiles: np.ndarray) -> list[str]:
    """The median, the 50% range and the 90% range."""
    low, lower, middle, upper, high = map(words.rounded, quantiles.round())
    return [middle, f"{lower} to {upper}", f"{low} to {high}"]


def _recent(x: Outlook) -> int:
    return max(RECENT_DAYS if x.every == 1 else RECENT_PERIODS, 2 * x.draws.shape[1])


def _steps(x: Outlook) -> list[int]:
    return _thinned(x.draws.shape[1], x.every)


def _thinned(steps: int, every: int) -> list[int]:
    """The positions that a table shows: all, or else whole weeks ahead and the last."""
    week = math.ceil(7 / every)
    stride = 1 if steps <= MAX_ROWS else week * math.ceil(steps / week / MAX_ROWS)
    return sorted({*range(stride - 1, steps, stride), steps - 1})


def _period(x: Outlook) -> str:
    return {1: "by day", 7: "by week"}.get(x.every, f"by periods of {x.every} days")


def _date_heading(x: Outlook) -> str:
    return {1: "Day", 7: "Week ending"}.get(x.every, "Period ending")
