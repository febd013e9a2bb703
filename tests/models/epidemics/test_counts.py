"""Data as they come from a table: each must land on the right day and group, or be refused."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from probgraph import distributions as dist
from probgraph import models
from probgraph.core.graph.traversal import known_value
from probgraph.models import Counts
from probgraph.models.epidemics.compartments import case_flows
from probgraph.models.epidemics.incidence import sign_of_running_totals
from probgraph.ppl.spec.model_spec import bind, variables_of
from probgraph.ppl.spec.variables import Latent

NAN = np.nan
SUNDAYS = pd.date_range("2024-01-07", periods=3, freq="7D")
GROUPS = {
    "population": {"young": 2000, "old": 6000},
    "contacts": [[6, 3], [1, 2]],
    "kind": "prevalence",
}


def incidence(counts, build=models.seir, **options):
    return build(counts, **{"population": 1e4, "kind": "incidence", **options})


def value(model, name):
    return known_value(bind(model, [model[name]])[0])


def test_weekly_periods_are_weekly_totals():
    model = incidence(pd.Series([7, 14, 21], SUNDAYS.to_period("W")))
    (series,) = model.series
    assert (model.calendar.name(0), model.calendar.days) == ("2024-01-01", 21)
    assert (series.daily[6::7].tolist(), series.lags.tolist()) == ([7, 14, 21], [1] * 7)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (pd.Series([7, 14, 21], SUNDAYS), r"7 or more days apart.*every=7"),
        (Counts(pd.Series(1, SUNDAYS.to_period("W")), every=1), r"same number.*\[1, 7\]"),
        (pd.Series(1, pd.period_range("2024-01", periods=2, freq="M")), r"\[29, 31\]"),
        (Counts(pd.Series(1, SUNDAYS.to_period("W")), weekday=True), "need daily counts"),
        (pd.Series([1, 2, None, 4]).dropna(), "skip or are out of order"),
        (pd.Series(1, pd.Index([7, 14, 21], name="day")), "skip or are out of order"),
        (Counts([1, 2], dates=[0, 1]), "cannot begin before day 1"),
        ({"onsets": [1, 2], "removals": [1, -2]}, "Series 'removals': .* day 2 has -2"),
        (pd.Series([1, 3, 9], name="Confirmed"), "running totals.*cumulative=True"),
        (np.cumsum([1, 3, 9, 20, 41, 60, 44, 25, 11, 4, 2, 1]), "running totals: they level off"),
        (np.cumsum([9, 12, 20, 18, 35, 50, 70, 66, 130, 170, 260, 380, 500, 750, 990]), "rise 14"),
        (Counts([1, 5, 4], cumulative=True), "fall between the days 2 and 3"),
        (pd.Series(1, SUNDAYS[0] + pd.to_timedelta([0, 1, 3], "D")), "2024-01-09.*absent='zero'"),
        (Counts([50] * 5, dates=[1, 2, 9, 16, 23]), "a week apart from the day 2"),
    ],
)
def test_rows_that_could_be_misread_are_refused(counts, message):
    with pytest.raises(ValueError, match=message):
        incidence(counts)


@pytest.mark.parametrize(
    ("counts", "daily"),
    [
        (Counts([5, 1, 2], dates=[4, 1, 2], absent="missing"), [1, 2, NAN, 5]),
        (Counts([5, 1, 2], dates=[4, 1, 2], absent="zero"), [1, 2, 0, 5]),
        (Counts([0, 2, 7, 7], cumulative=True), [0, 2, 5, 0]),
        (Counts(pd.Series([1, 3, 9], name="Confirmed"), cumulative=False), [1, 3, 9]),
        (pd.Series([1, 4, 6, 12, 13, 20, 22], name="cumCases").diff(), [NAN, 3, 2, 6, 1, 7, 2]),
        (Counts([1, 2], dates=[1, 3], every=1), [1, NAN, 2]),
        (pd.Series([1, 9, 2, 9, 3])[::2], [1, 2, 3]),
        (xr.DataArray([3, 0, 2], [SUNDAYS[0] + pd.to_timedelta([3, 0, 1], "D")]), [0, 2, NAN, 3]),
    ],
)
def test_rows_are_aligned_with_their_days(counts, daily):
    np.testing.assert_array_equal(incidence(counts).series[0].daily, daily)


def test_running_totals_are_told_from_growth_by_their_noise():
    rng, days = np.random.default_rng(0), np.arange(40)
    for first, rate in (1, 0.03), (1, 0.2), (5, 0.1), (300, 0.15):
        means = first * np.exp(rate * days)
        assert sign_of_running_totals("cases", np.round(means), is_flow=True) is None
        for counts in np.round(means), *rng.poisson(means, (20, 40)):
            assert sign_of_running_totals("cases", counts) is None
    for means in np.full(80, 3), 500 / np.cosh((days - 20) / 5) ** 2:
        for counts in rng.poisson(means, (20, len(means))):
            assert sign_of_running_totals("cases", counts) is None
            assert sign_of_running_totals("cases", counts.cumsum())


def test_running_totals_are_differenced_by_group_but_kept_for_an_absorbing_compartment():
    totals = pd.DataFrame({"old": [0, 1, 1], "young": [0, 2, 7]})
    model = models.seir(Counts(totals, cumulative=True), **GROUPS | {"kind": "incidence"})
    assert model.series[0].daily.tolist() == [[0, 0], [2, 1], [5, 0]]
    dead = pd.Series([1, 2, 5], name="cumulative deaths")
    assert models.seird({"dead": dead}, population=100).series[0].daily.tolist() == [1, 2, 5]
    with pytest.raises(ValueError, match="look like running totals"):
        models.seir(dead, population=100, kind="prevalence")


def test_days_are_those_of_the_local_clock_and_of_the_rows_own_index():
    days = pd.date_range("2024-10-26", periods=3, tz="Europe/Berlin")
    series = pd.Series([1, 2, 4], days)
    for counts in series[::-1], xr.DataArray(series)[::-1]:
        m = models.sir(counts, population=1000, kind="prevalence")
        assert m.coords["day"].tolist() == days.tz_localize(None).as_unit("ns").to_numpy().tolist()
        assert m.series[0].daily.tolist() == [1, 2, 4]
    table = series.reset_index(name="cases")
    with pytest.raises(ValueError, match="different orders"):
        models.sir(
            Counts(table["cases"][::-1], dates=table["index"]), population=1000, kind="prevalence"
        )


def test_dates_before_1678_do_not_overflow():
    model = models.sir([7, 14], population=261, kind="prevalence", start_date="1666-06-18")
    assert np.datetime_as_string(model.coords["day"], "D").tolist() == ["1666-06-18", "1666-06-19"]


def test_a_delay_is_aligned_by_its_labels():
    delay = pd.Series([3, 3, 3, 1]).value_counts(normalize=True)
    assert incidence(Counts([0, 1], delay=delay)).series[0].lags.tolist() == [0, 0.25, 0, 0.75]


@pytest.mark.parametrize("build", [models.seir, models.stochastic_seir])
def test_reports_of_events_before_the_first_day_are_refused(build):
    counts = Counts(pd.Series(20, pd.date_range("2024-02-01", periods=9)), delay=[0.2] * 5)
    with pytest.raises(ValueError, match=r"40 reports by 2024-02-02.*earlier start_date"):
        incidence(counts, build)
    incidence(counts, build, start_date="2024-01-25")
    incidence(replace(counts, from_start=True), build)
    with pytest.raises(ValueError, match="before the shortest delay"):
        incidence(Counts([1], delay=[0, 1]), build)


def test_prevalence_that_is_under_way_does_not_start_from_one_case():
    for counts, is_estimated in ([3, 8], False), ([NAN, 900], False), ([800, 900], True):
        model = models.sir(counts, population=1e5, kind="prevalence")
        latents = [x.name for x in variables_of(model, Latent)]
        assert ("initial_infectious" in latents) == is_estimated


def test_values_for_groups_are_matched_by_label():
    model = models.seird(
        Counts([[1, 2]], reporting={"old": 0.9, "young": 0.3}),
        priors={"fatality": pd.Series({"old": 0.1, "young": 0.01})},
        initial_infectious={"old": 0, "young": 2},
        **GROUPS,
    )
    found = [value(model, x).tolist() for x in ("reporting", "fatality", "initial_infectious")]
    assert found == [[0.3, 0.9], [0.01, 0.1], [2, 0]]
    with pytest.raises(ValueError, match=r"labels \['old'\], but the groups"):
        models.seird([1], priors={"fatality": {"old": 0.1}}, **GROUPS)
    with pytest.raises(ValueError, match=r"'half_life'.* single numbers"):
        models.seir([1, 2], transmission=models.Decay(1), priors={"half_life": [3, 4]}, **GROUPS)


def test_reporting_is_a_prior_like_any_other():
    model = incidence([1, 2], priors={"reporting": dist.Beta(8, 2)})
    assert "reporting" in [x.name for x in variables_of(model, Latent)]


def test_sir_with_groups_has_a_prior_that_ignores_the_scale_of_contacts():
    latents = [x.name for x in variables_of(models.sir([1, 2], **GROUPS), Latent)]
    assert latents == ["r0", "gamma", "phi_inv"]


def test_imported_infections_are_cases():
    imports = models.Flow("susceptible", "exposed", 1e-5)
    waning = models.Flow("recovered", "susceptible", 0.01)
    own = models.Compartments({**models.SEIR.flows, "imports": imports, "waning": waning})
    assert case_flows(own) == ["infections", "imports"]
