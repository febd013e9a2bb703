"""A forecast's page and its verdict on skill, from forecasts that are made by hand."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph import models
from probgraph.experiments.report import describe_outlook, judge_skill
from probgraph.experiments.report.outlook import find_total, outlooks_of
from probgraph.experiments.report.verdict import Verdict, judge_forecast
from probgraph.inference.results.inference_data import to_arviz
from probgraph.models.surveillance.result import CountForecast
from probgraph.models.surveillance.table import CountTable
from tests.experiments.report.pages import result_of

WEEKS = pd.date_range("2024-10-05", periods=20, freq="7D")
RISING = pd.Series(np.round(100 * 1.2 ** np.arange(20)), WEEKS)
SCORES = stats.norm.ppf((np.arange(1000) + 0.5) / 1000)


def labelled(values, table, dates=None):
    coords = ({} if dates is None else {"date": dates}) | {"place": list(table.counts)}
    return xr.DataArray(values, coords, ("draw", *coords))


def growing_by(factor, spread=0.1):
    """A forecaster that multiplies the last count by `factor` in each period."""

    def forecaster(table, steps, *, seed=0):
        table, ahead = CountTable.of(table), np.arange(1, steps + 1)
        growth = factor**ahead * np.exp(spread * SCORES[:, None])
        draws = np.round(growth[..., None] * table.counts.ffill().to_numpy()[-1])
        dates = table.counts.index[-1] + pd.to_timedelta(table.every * ahead, "D")
        return CountForecast(table, labelled(draws, table, dates))

    return forecaster


def record_of(factor, spread=0.1):
    return models.backtest(growing_by(factor, spread), CountTable.of(RISING), 4, dates=4)


def with_rate(mean, sd, **others):
    found = growing_by(np.exp(7 * mean))(RISING, 4)
    return replace(found, growth_rate=labelled(mean + sd * SCORES[:, None], found.table), **others)


def test_the_page_opens_with_the_forecast_and_ends_with_the_sampler(report):
    table, rate = CountTable.of(RISING), np.log(2) / 20
    r_t = labelled(np.tile(1.1 + 0.1 * SCORES[:, None, None], (1, 20, 1)), table, WEEKS)
    nowcast = labelled(np.tile([[RISING.iloc[-2]], [4000]], (1000, 1, 1)), table, WEEKS[-2:])
    ahead = with_rate(rate, rate / 4, r_t=r_t, nowcast=nowcast)
    m = pg.Model()
    m.factor("counts", -(m.latent("x", dist.Flat()) ** 2) / 2)
    result = result_of(m, {"x": np.random.default_rng(0).normal(size=(4, 600))})
    verdict, page = report(m, result, forecast=ahead, backtest=record_of(1.2), facts={"Fact": 1})
    assert (verdict.beats_baseline, verdict.fits, verdict.grade) == (True, None, "good")
    assert verdict.passed

    slow, fast = (20 / (1 + z / 4) for z in stats.norm.ppf([0.05, 0.95]))
    in_order = [
        "Counts are rising",
        f"double in about 20 days (likely {fast:.0f} to {slow:.0f})",
        "3,195so far; about 4,000 once complete",
        f"1.10others; {stats.norm.cdf(1):.0%} chance",
        f"15 Mar 2025{round(3195 * np.exp(28 * rate), -1):,.0f}",
        "look incomplete",
        "How well it forecast before",
        "A record of 4 dates is short",
        "with later revisions",
        "Fact",
        "R-hat",
    ]
    positions = [page.text.index(x) for x in in_order]
    assert positions == sorted(positions)
    assert "8 Feb 20252,662" not in page.text  # the nowcast leaves that count as it is


@pytest.mark.parametrize(
    ("mean", "sd", "has", "lacks"),
    [
        (-0.05, 0.01, ["are falling.", "over 99%", "halve in about 14 days"], "double"),
        (0.02, 0.02, ["are probably rising", "84%"], "double"),
        (0.005, 0.02, ["no clear trend", "60%"], "double"),
        (0.003, 0.0001, ["are rising.", "slow: about 2% a week"], "double"),
        (0.02, 0.014, ["are rising.", "to over 70"], "halve"),
        (np.nan, 1, ["too few recent counts"], "%"),
    ],
)
def test_the_trend_is_stated_as_firmly_as_it_is_known(mean, sd, has, lacks):
    text = describe_outlook(with_rate(mean, sd))
    assert all(x in text for x in has), text
    assert lacks not in text


def test_a_run_of_zeros_has_no_halving_time():
    ahead = replace(growing_by(1)(0 * RISING, 4), growth_rate=with_rate(-0.05, 0.01).growth_rate)
    assert describe_outlook(ahead).endswith("too few recent counts to tell a trend.")


def test_a_trend_that_the_forecast_or_r_goes_against_is_explained():
    ahead = with_rate(0.05, 0.01, draws=growing_by(0.8)(RISING, 4).draws)
    r_t = labelled(np.full((1000, 20, 1), 0.9), ahead.table, WEEKS)
    text = describe_outlook(replace(ahead, r_t=r_t))
    assert "expects this trend to turn" in text
    assert "they turn later than R" in text
    assert "would be a turn" not in text
    assert "a turn: they last rose by 20% in 1 week" in describe_outlook(with_rate(-0.05, 0.01))


def test_without_a_growth_rate_weekdays_and_late_reports_are_not_taken_for_a_trend():
    days = pd.date_range("2024-01-01", periods=35)
    level = pd.Series(np.where(days.weekday < 5, 1000.0, 200.0), days)
    table = CountTable.of(level[:28].mask(days[:28] == days[21]))
    draws = level.to_numpy()[28:, None] * np.exp(0.1 * SCORES[:, None, None])
    assert "at 50%" in describe_outlook(CountForecast(table, labelled(draws, table, days[28:])))

    ahead = growing_by(2)(RISING, 4)
    nowcast = labelled(np.full((300, 1, 1), 4 * RISING.iloc[-1]), ahead.table, WEEKS[-1:])
    assert "halve in about 7 days" in describe_outlook(replace(ahead, nowcast=nowcast))


@pytest.mark.parametrize(
    ("factor", "spread", "beats", "grade", "words"),
    [
        (1.2, 0.1, True, "good", "did better than the baseline"),
        (1.15, 0.001, True, "caution", "its ranges were too narrow"),
        (3.0, 0.1, False, "bad", "did worse than the baseline"),
    ],
)
def test_the_headline_is_the_record_however_well_the_past_is_fitted(
    factor, spread, beats, grade, words
):
    record = judge_skill(record_of(factor, spread))
    assert "this forecast" not in judge_skill(record_of(factor, spread), "model").headline
    fit = Verdict("The model reproduces the data.", "good", True, True, True, advice=("Go on.",))
    for verdict in record, judge_forecast(fit, record):
        assert (verdict.beats_baseline, verdict.passed, verdict.grade) == (beats, beats, grade)
        assert words in verdict.headline
        assert "reproduces" not in str(verdict)


def test_a_forecast_without_a_record_is_untested_and_a_tie_is_no_win():
    found = record_of(1.2)
    for none in None, replace(found, scores=found.scores[:0]):
        assert judge_skill(none).beats_baseline is None
        assert "untested" in judge_skill(none).headline
    tie = judge_skill(replace(found, scores=found.scores.assign(wis=0.0, baseline_wis=0.0)))
    assert tie.beats_baseline is False
    assert "no better than" in tie.headline
    published = replace(found, uses_snapshots=True)
    assert "later revisions" not in str(judge_skill(published))


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize(
    ("factor", "divergences", "start"),
    [(3.0, 1, "Do not rely on this forecast: in"), (1.2, 1, "In"), (1.2, 900, "Do not rely")],
)
def test_only_many_divergences_outweigh_the_record(report, factor, divergences, start):
    m = pg.Model()
    rng = np.random.default_rng(0)
    m.observe("y", dist.Poisson(m.latent("mu", dist.Gamma(2, 0.1))), y := rng.poisson(20, 30))
    diverging = np.arange(2400).reshape(4, 600) < divergences
    exact = rng.gamma(2 + y.sum(), 1 / 30.1, (4, 600))
    result = result_of(m, {"mu": exact}, {"diverging": diverging})
    options = {"forecast": growing_by(factor)(RISING, 4), "backtest": record_of(factor)}
    verdict, page = report(m, result, **options)
    assert verdict.fits
    assert verdict.headline.startswith(start)
    is_first = page.text.index(verdict.headline) < page.text.index("Latest count")
    assert is_first == start.startswith("Do not")


def test_a_total_leads_and_places_are_never_added_up(report):
    text = '<script>"&amp;'
    parts = pd.DataFrame({"13": RISING, text: 2 * RISING, "c": 4 * RISING, "empty": np.nan})
    parts.loc[WEEKS[-1], "13"] = np.nan
    table = CountTable.of(parts.assign(all=7 * RISING))
    below = table.counts * np.nan
    below.loc[WEEKS[-1], "13"] = 5
    ahead = growing_by(1.2)(replace(table, names={"13": "Georgia"}, below=below), 4)
    _, page = report(None, None, forecast=ahead, title=text)
    assert "all: Counts are rising" in page.texts
    assert "Of 4 places, counts are probably rising in 2 and show no clear trend in 2" in page.text
    assert all(x in page.text for x in ("Georgia", text, "No forecast", "under a limit"))
    assert "script" not in {tag for tag, _ in page.tags}
    assert not any("nan" in str(attrs).lower() for tag, attrs in page.tags if tag == "path")

    ahead = growing_by(1.2)(parts, 4)
    assert find_total(outlooks_of(ahead)) is None
    _, page = report(None, None, forecast=ahead)
    assert "Latest count" not in page.text


@pytest.mark.parametrize(
    ("limit", "text"), [(5, "Latest countunder 5"), (np.nan, "last week are missing")]
)
def test_a_newest_count_that_is_suppressed_or_missing_is_shown_so(report, limit, text):
    table = CountTable.of(RISING.mask(WEEKS[-1] == WEEKS))
    below = table.counts * np.nan
    below.iloc[-1] = limit
    _, page = report(None, None, forecast=growing_by(1.2)(replace(table, below=below), 4))
    assert text in page.text
    assert "too few recent counts to tell a trend" in page.text


def test_a_chart_puts_each_count_where_its_axis_says(report):
    _, page = report(None, None, forecast=growing_by(1.2)(RISING, 4))
    (dots,) = (x["d"] for tag, x in page.tags if x.get("class") == "dots count")
    across, down = np.array(re.findall(r"(\d+),(\d+)", dots), float).T
    ticks = [float(x["y"][:-1]) for tag, x in page.tags if x.get("class") == "y"]
    assert {"0", "2,000", "4,000"} <= set(page.texts)
    counts = 2000 * (ticks[0] - down / 10) / (ticks[0] - ticks[1])
    np.testing.assert_allclose(counts, RISING[-16:], atol=15)  # three roundings to 0.1% of the top
    np.testing.assert_allclose(across, np.arange(16) * 1000 / 19, atol=0.5)


def test_the_record_draws_no_line_over_dates_that_were_not_scored(report):
    record = models.backtest(growing_by(1.2), RISING, 2, dates=WEEKS[[7, 16]])
    _, page = report(None, None, forecast=growing_by(1.2)(RISING, 2), backtest=record)
    *_, line = (x["d"] for _, x in page.tags if x.get("class") == "line count")
    assert line.count("M") == 2


@pytest.mark.slow(optimised=False)
def test_hundreds_of_places_make_a_small_page(report, tmp_path):
    counts = np.random.default_rng(0).poisson(30, (20, 400))
    _, page = report(None, None, forecast=growing_by(1)(pd.DataFrame(counts, WEEKS), 4))
    assert sum(x.get("role") == "img" for _, x in page.tags) == 404
    assert (tmp_path / "new" / "report.html").stat().st_size < 1e6


@pytest.mark.parametrize("counts", [[[3, 0], [5, 1], [9, 4]], [3, 6, 13]], ids=["each", "total"])
def test_an_epidemics_groups_are_added_up_on_its_report_days(counts):
    weekly, people = models.Counts(counts, every=7), {"young": 2000, "old": 6000}
    model = models.sir(weekly, population=people, contacts=[[6, 3], [1, 2]], kind="incidence")
    days, groups = np.arange(1, 36), np.shape(counts)[1:]
    rise = np.exp(np.log(2) / 10 * days)
    mean = np.multiply.outer(np.ones((2, 5, 1)) * rise, np.ones(groups))
    drawn = {"counts": mean.round(), "expected": mean, "r_t": np.ones((2, 5, 1)) * days / 10}
    dims = {name: ["day", "group"][: x.ndim - 2] for name, x in drawn.items()}
    coords = {"day": days, "group": list(people)}
    idata = to_arviz({"posterior_predictive": drawn}, dims=dims, coords=coords)
    ahead = models.Forecast(model, 14, idata)

    total, *others = outlooks_of(ahead)
    assert [x.name for x in others] == list(people) * len(groups)
    assert total.dates.tolist() == [7, 14, 21, 28, 35]
    assert total.counts.tolist() == [3, 6, 13]
    assert total.quantiles[2].tolist() == [(1 + len(groups)) * x for x in (7, 11)]
    assert all(x in describe_outlook(ahead) for x in ("in about 10 days", "about 2.10 others"))
