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
_STYLES = {1: "up", 0: "level", -1: "down"}


def leading(outlooks: Sequence[Outlook]) -> list[Outlook]:
    """The total, or else the largest places. Their sum is not shown, as its spread is unknown."""
    if total := outlook.find_total(outlooks):
        return [total]
    return sorted(outlooks, key=lambda x: -np.nansum(x.counts[-_recent(x) :]))[:MAX_LEADING]


def outlook_section(outlooks: Sequence[Outlook], verdict: Verdict, scenario: str) -> Section:
    """The trend and the forecast. A verdict against it comes before all else."""
    shown = leading(outlooks)
    total = shown[0] if len(shown) == 1 else None
    others = [x for x in outlooks if x is not total]
    heading = _headline(others) if total is None else total.headline
    if verdict.grade == "bad":
        heading = f"The model claims that {heading[0].lower()}{heading[1:]}"
    section = Section("Outlook", f"{total.name}: {heading}" if total and others else heading)
    section.say(scenario, "lead")
    if total is None:
        section.say(outlook.about_places(others), "lead")
        section.banner(verdict)
        largest = ", in the places that have the most" * (len(shown) < len(others))
        section.say(f"{_caption(shown[0])}{largest}.")
        section.drawings(_place_drawing(x, small=False) for x in shown)
        section.legend(_legend(shown))
        return section
    section.say(f"{total.about_trend()} {outlook.about_places(others)}".strip(), "lead")
    section.tiles(_tiles(total))
    section.drawings([_drawing(total, _caption(total))], "large")
    section.legend(_legend(shown))
    if unseen := len(total.counts) - 1 - total.latest:
        span = words.duration(unseen * total.every).removeprefix("1 ")
        section.say(f"Counts for the last {span} are missing, or were left out as incomplete.")
    section.banner(verdict)
    _details(section, total)
    return section


def _headline(outlooks: Sequence[Outlook]) -> str:
    rising, falling = (sum(x.direction == sign for x in outlooks) for sign in (1, -1))
    if 2 * max(rising, falling) <= len(outlooks):
        return "The trend differs by place" if rising or falling else "No place has a clear trend"
    where = "every place" if len(outlooks) in (rising, falling) else "most places"
    return f"Counts are probably {'rising' if rising > falling else 'falling'} in {where}"


def _details(section: Section, x: Outlook) -> None:
    """The forecast in figures, the counts that are incomplete, and R."""
    past, date = len(x.counts), {1: "Day", 7: "Week ending"}.get(x.every, "Period ending")
    section.heading("The forecast in figures")
    section.say("The model gives a count 9 chances in 10 of falling within its likely range.")
    rows = ([words.day(x.dates[past + k]), *_cells(x.quantiles[:, k])] for k in _steps(x))
    section.table([date, "Forecast", "Likely range"], rows)
    if incomplete := x.completed.shape[1]:
        section.heading("The newest counts look incomplete")
        section.say("Late reports are expected to change them, and the forecast allows for that.")
        rows = (
            [words.day(x.dates[past + k]), words.number(x.counts[k]), *_cells(x.completed[:, k])]
            for k in range(-min(incomplete, MAX_ROWS), 0)
        )
        section.table([date, "So far", "Expected", "Likely range"], rows)
    if x.r_t is not None and x.r_dates is not None:
        section.heading("How fast it spreads")
        section.say(x.about_r())
        recent = x.r_dates >= x.dates[:past][-_recent(x) :][0]
        dates, bands = x.r_dates[recent], np.quantile(x.r_t[:, recent], outlook.LEVELS, axis=0)
        chart = Chart(dates, np.nanmax(bands, initial=1.2))
        _fan(chart, dates, bands)
        chart.line(dates[[0, -1]], np.ones(2), "threshold")
        section.drawings([Drawing(chart.svg(), "R, with its 50% and 90% ranges", x.about_r())])


def _tiles(x: Outlook) -> list[Tile]:
    found = []
    if (last := x.latest) >= 0:
        count, note = words.number(x.counts[last]), words.day(x.dates[last])
        if np.isnan(x.counts[last]):
            count = f"under {words.number(x.below[last])}"
        elif x.completed.size and last == len(x.counts) - 1:
            note = f"so far; about {_cells(x.completed[:, -1])[0]} once complete"
        found.append(Tile("Latest count", count, note))
    steps = _steps(x)
    for k in dict.fromkeys(steps[-1:] if x.r_t is not None else [steps[0], steps[-1]]):
        middle, wide = _cells(x.quantiles[:, k])
        found.append(Tile(f"In {words.duration((k + 1) * x.every)}", middle, f"likely {wide}"))
    if x.r_t is not None:
        note = f"others; {words.chance(x.r_t[:, -1] > 1)} chance that this (R) exceeds 1"
        found.append(Tile("A case infects", f"{np.median(x.r_t[:, -1]):.2f}", note))
    return found


def record_section(backtest: Backtest | None, outlooks: Sequence[Outlook]) -> Section:
    section = Section("Past forecasts", "How well it forecast before")
    if backtest is None or (found := skill.Skill.of(backtest)) is None:
        section.say("No past forecasts were tested, so nothing shows how far to trust this one.")
        return section
    scores = backtest.scores
    first, last = (words.day(x.to_datetime64()) for x in scores["origin"].agg(["min", "max"]))
    when = first if found.dates == 1 else f"{found.dates:,} dates from {first} to {last}"
    published = " as they had been published" if backtest.uses_snapshots else ""
    section.say(
        f"The model was run again as of {when}, on the counts up to then{published}. Its forecasts "
        "were scored beside a baseline that simply repeats the last count."
    )
    wins = [
        form.format(won.sum(), len(won))
        for by, form in [("origin", "on {:,} of {:,} dates"), ("place", "in {:,} of {:,} places")]
        if len(won := backtest.summary(by)["relative_wis"] < 1) > 1
    ]
    tally = f" The model did better {words.join(wins)}." * bool(wins)
    section.say(f"{found.about_error} {found.about_coverage}{tally}", "lead")
    every = int(((scores["date"] - scores["origin"]).dt.days // scores["horizon"]).iloc[0])
    drawing = _record_drawing(backtest, leading(outlooks) if outlooks else [], every)
    section.drawings([drawing], "large")
    section.legend({"count": "What happened", "past": "Past forecasts, with their 90% ranges"})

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
    header = ["Ahead", "Error", "Baseline", "Ratio", "In 50%", "In 90%"]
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


def _record_drawing(backtest: Backtest, shown: Sequence[Outlook], every: int) -> Drawing:
    """One place's past forecasts, and what happened."""
    scores, names = backtest.scores, {x.place: x.name for x in shown}
    totals = scores.groupby("place")["observed"].sum()
    place = next((x for x in names if x in totals), totals.idxmax())
    own = scores[scores["place"] == place].sort_values("date")
    truth = own.groupby("date")["observed"].first().asfreq(f"{every}D")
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
    section.say(f"{_caption(outlooks[0])}. Each chart has its own scale.")
    section.legend(_legend(outlooks))
    ordered = sorted(outlooks, key=lambda x: x.name.casefold())
    section.drawings((_place_drawing(x, small=True) for x in ordered), "small")
    return section


def _place_drawing(x: Outlook, *, small: bool) -> Drawing:
    middle, wide = _cells(x.quantiles[:, -1])
    note = f"In {words.duration(x.draws.shape[1] * x.every)}: {middle}\nLikely {wide}"
    if x.r_t is not None:
        now = x.r_t[:, -1]
        note += f"\nR is {np.median(now):.2f}; {words.chance(now > 1)} chance that it exceeds 1"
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
    chart.bars(dates, np.zeros(len(dates)), x.below[-len(dates) :], "suppressed")
    chart.line(dates[:whole], counts[:whole], "count")
    chart.dots(dates[:whole], counts[:whole], "count")
    for style in "count partial", "hollow":
        chart.dots(dates[whole:], counts[whole:], style)
    middle, wide = _cells(x.quantiles[:, -1])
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
    found = {"count": "Reported"}
    if any(x.completed.size for x in outlooks):
        found["partial"] = "Still incomplete"
    if not all(np.isnan(x.below[-_recent(x) :]).all() for x in outlooks):
        found["suppressed"] = "Given only as under a limit"
    return found | {"middle": "Best estimate", "narrow": "50% range", "wide": "Likely range (90%)"}


def _cells(quantiles: np.ndarray) -> list[str]:
    """The median and the 90% range."""
    low, middle, high = map(words.rounded, quantiles[::2].round())
    return [middle, f"{low} to {high}"]


def _recent(x: Outlook) -> int:
    return max(RECENT_DAYS if x.every == 1 else RECENT_PERIODS, 2 * x.draws.shape[1])


def _steps(x: Outlook) -> list[int]:
    return _thinned(x.draws.shape[1], x.every)


def _thinned(steps: int, every: int) -> list[int]:
    """The positions that a table shows: all, or else whole weeks ahead and the last."""
    week = math.ceil(7 / every)
    stride = 1 if steps <= MAX_ROWS else week * math.ceil(steps / week / MAX_ROWS)
    return sorted({*range(stride - 1, steps, stride), steps - 1})


def _caption(x: Outlook) -> str:
    period = {1: "day", 7: "week"}.get(x.every, f"period of {x.every} days")
    return f"Counts by {period} up to {words.day(x.dates[len(x.counts) - 1])}, and the forecast"
