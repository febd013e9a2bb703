"""From the keys of `data` and `model` to the model that is fitted."""

import re

import numpy as np
import pandas as pd
import pytest

from benchmarks.nuts.posteriors import BOARDING_SCHOOL
from probgraph import distributions as dist
from probgraph import models
from probgraph.experiments.config.notes import about_peak
from probgraph.experiments.report.simulations import replicate_counts
from probgraph.inference.results.inference_data import group_arrays, to_arviz
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Latent

CSV = "data=csv", "data.path=cases.csv", "data.population=5000"
INCIDENCE = *CSV, "data.kind=incidence"
WAVE = [1, 3, 9, 20, 41, 60, 44, 25, 11, 4, 2, 1]


@pytest.fixture
def cases(tmp_path):
    def write(counts=WAVE, every=1, **columns):
        dates = pd.date_range("2024-03-04", periods=len(counts), freq=f"{every}D", name="date")
        table = pd.DataFrame({"cases": counts, **columns}, dates, dtype="Int64")
        table.to_csv(tmp_path / "cases.csv")
        return table.astype(float)

    return write


def assert_same(found, expected):
    latents = variables_of(expected, Latent)
    assert {x.name for x in variables_of(found, Latent)} == {x.name for x in latents}
    values = {x.name: np.full(x.shape, 1 / 7 if x.shape else 0.8) for x in latents}
    assert np.isfinite(density := expected.log_density(values))
    assert found.log_density(values) == pytest.approx(density, rel=1e-12)
    np.testing.assert_array_equal(found.coords["day"], expected.coords["day"])


@pytest.mark.slow_for("seird")
@pytest.mark.parametrize("name", ["sir", "seir", "seird"])
def test_the_defaults_are_the_librarys_own(problem, name):
    options = {"population": 763, "kind": "prevalence", "start_date": "1978-01-22"}
    found = problem(f"model={name}")
    assert_same(found.model, getattr(models, name)(BOARDING_SCHOOL["counts"], **options))
    assert not any("influenza" in note for note in found.notes)


def test_every_key_reaches_the_model(problem, cases):
    table = cases([*WAVE[:4], None, *WAVE[5:]], died=[0] * 6 + [1] * 6)
    found = problem(
        *INCIDENCE,
        *("data.count_column=cases", "data.deaths_column=3", "data.held_out=2", "model=seird"),
        *("model.transmission=changes", "model.change_dates=[2024-03-09]", "model.weekday=true"),
        *("model.reporting=Beta(8, 2)", "model.delay=[0.5,0.5]", "model.start_date=2024-03-01"),
        *("model.stages.exposed=2", "model.priors.latent_period=3", "model.steps_per_day=5"),
        *("model.priors.beta=Gamma(2, 1)", "model.priors.change_1=Gamma(1, 2)"),
    )
    reported = {"reporting": dist.Beta(8, 2), "delay": [0.5, 0.5], "weekday": True}
    onsets = models.Counts(table["cases"][:-2], of="onsets", **reported)
    expected = models.seird(
        {"cases": onsets, "deaths": table["died"][:-2]},
        population=5000,
        start_date="2024-03-01",
        stages={"exposed": 2},
        steps_per_day=5,
        transmission=models.Changes("2024-03-09"),
        priors={"latent_period": 3, "beta": dist.Gamma(2, 1), "change_1": dist.Gamma(1, 2)},
    )
    assert_same(found.model, expected)
    held_out = {key: x.tolist() for key, x in found.held_out().items()}
    assert (held_out, found.held_out_days()) == ({"cases": [2, 1], "deaths": [1, 1]}, 2)
    (note,) = found.notes
    assert re.findall(r"(\w+) ~", note) == ["infectious_period"]


@pytest.mark.parametrize("kind", ["incidence", "prevalence"])
def test_a_table_has_its_initial_state_estimated_and_its_kind_stated(problem, cases, kind):
    options = {"population": 5000, "kind": kind, "initial_infectious": "estimate"}
    expected = models.seir(cases()["cases"], **options)
    found = problem(*CSV, f"data.kind={kind}")
    assert_same(found.model, expected)
    assert found.data.facts()["Kind of counts"].startswith(kind)
    assert found.data.facts()["Span"].endswith("in the column 'cases'")
    assert "suit influenza" in found.notes[0]


def test_counts_on_the_command_line_are_not_labelled_as_the_default_data(problem):
    found = problem("data.counts=[1,4,9,20]", "data.population=120")
    assert (found.title, found.data.label) == ("SEIR model: counts", "Count")
    assert re.findall(r"data\.(\w+)=", found.notes[1]) == [
        "kind",
        "start_date",
        "initial_infectious",
    ]


@pytest.mark.slow(optimised=False)
def test_weekly_counts_are_never_taken_for_daily_ones(problem, cases):
    weekly = cases(every=7)["cases"]
    for dated_by, shift in ("end", 0), ("start", 6):
        found = problem(*INCIDENCE, f"data.dated_by={dated_by}")
        counts = models.Counts(weekly.shift(shift, "D"), every=7)
        steps = int(found.facts["Solver steps a day"])
        options = {"population": 5000, "kind": "incidence", "steps_per_day": steps}
        assert_same(found.model, models.seir(counts, **options))
    assert problem(*CSV, "data.kind=prevalence").data.counts.count() == len(WAVE)

    cases([x for count in WAVE for x in (count, *[None] * 6)])  # daily rows, filled once a week
    with pytest.raises(ValueError, match=r"Set data\.every to 7"):
        problem(*INCIDENCE)
    assert problem(*INCIDENCE, "data.every=1").data.counts.isna().sum() == 66


@pytest.mark.quick_for("counts0", "counts1")
@pytest.mark.parametrize(
    ("counts", "override", "notes"),
    [
        (WAVE, "data.population=400", []),
        (WAVE, "data.population=100", ["more than the population"]),
        (WAVE, "data.population=1000000", ["only 0.022% of the population"]),
        (WAVE, "model.transmission=walk", []),
        ([2**n for n in range(10)], "seed=0", ["data.cumulative=true"]),
        ([2, *[None] * 365, *WAVE], "model.transmission=walk", ["2024-03-04 and 2025-03-05"]),
    ],
)
def test_counts_that_the_model_cannot_explain_get_a_note(problem, cases, counts, override, notes):
    cases(counts)
    _, *found = problem(*INCIDENCE, override).notes
    assert len(found) == len(notes)
    assert all(part in note for part, note in zip(notes, found))


def test_each_doubt_about_the_counts_names_the_key_that_settles_it(problem, cases, tmp_path):
    def fitted(*overrides):
        return [x.daily.tolist() for x in problem(*overrides).model.series]

    totals = np.cumsum([0, *WAVE]).tolist()
    cases(totals, died=[0, 1] * 6 + [0])
    both = *INCIDENCE, "model=seird", "data.count_column=cases", "data.deaths_column=died"
    inline = f"data.counts={totals}", "data.kind=incidence"
    for overrides in both, inline, (*both, "data.kind=prevalence"):
        with pytest.raises(ValueError, match=r"running totals.*Set data\.cumulative to true"):
            problem(*overrides)
    assert fitted(*inline, "data.cumulative=true") == [[0, *WAVE]]
    assert fitted(*inline, "data.cumulative=false") == [totals]
    later = problem(f"data.counts={totals[1:]}", "data.kind=incidence", "data.cumulative=true").data
    assert (later.counts.tolist(), later.initial_infectious) == (WAVE[1:], None)
    mixed = fitted(*both, "data.cumulative=true", "data.deaths_cumulative=false")
    assert mixed == [[0, *WAVE], [0, 1] * 6 + [0]]

    rows = "2024-03-01,1,Ely", "2024-03-02,2,Ely", "2024-03-04,1,Ely", "2024-03-05,9,Rye"
    (tmp_path / "cases.csv").write_text("\n".join(["date,cases,town", *rows]))
    with pytest.raises(ValueError, match=r"column 'town'.*Set data\.place to 'Ely' or 'Rye'"):
        problem(*INCIDENCE)
    with pytest.raises(ValueError, match=r"mean zero\? Set data\.absent to 'zero'"):
        problem(*INCIDENCE, "data.place=Ely")
    assert fitted(*INCIDENCE, "data.place=[Ely]", "data.absent=zero") == [[1, 2, 0, 1]]
    assert np.isnan(fitted(*CSV, "data.kind=prevalence", "data.place=town=Ely")[0][2])

    cases(np.cumsum([9, 12, 20, 18, 35, 50, 70, 66, 130, 170, 260, 380, 500, 750, 990]))
    with pytest.raises(ValueError, match=r"rise 14 times.*Set data\.cumulative"):
        problem(*INCIDENCE)
    assert problem(*CSV, "data.kind=prevalence").data.counts.count() == 15

    cases(WAVE + ([None] * 6 + [3]) * 3)
    with pytest.raises(ValueError, match=r"From 2024-03-15 the counts.*data\.every to 7"):
        problem(*INCIDENCE)


def test_a_weekly_pattern_gets_a_note_until_it_is_modelled(problem, cases):
    def found(*overrides):
        return [x for x in problem(*INCIDENCE, *overrides).notes if "model.weekday" in x]

    rng, trend = np.random.default_rng(0), 20 * np.exp(0.05 * np.arange(42))
    counts = rng.poisson(trend * np.tile([1.6, 1, 1, 1, 1, 1, 0.4], 6)).astype(object)
    counts[17:21] = None
    cases(counts)
    (note,) = found()
    assert "on Mondays as on Sundays" in note
    assert not found("model.weekday=true")
    cases(rng.negative_binomial(5, 5 / (5 + trend)))
    assert not found()


def test_the_note_on_influenza_ends_once_the_periods_are_given(problem, cases):
    cases()
    periods = "model.priors.latent_period=9", "model.priors.infectious_period=7"
    assert "influenza" in problem(*INCIDENCE, periods[0]).notes[0]
    assert not any("influenza" in x for x in problem(*INCIDENCE, *periods).notes)


@pytest.mark.parametrize(("peak_day", "count"), [(13, 0), (14, 1)])
def test_a_peak_on_the_last_day_gets_a_note(peak_day, count):
    posterior = {"peak_day": np.full((1, 5), peak_day), "r_t": np.ones((1, 5, 14))}
    idata = to_arviz({"posterior": posterior}, dims={"r_t": ["day"]})
    assert len([*about_peak(group_arrays(idata, "posterior"))]) == count


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.priors.R0=Gamma(2, 1)"], "The nearest is 'model.priors.r0'"),
        (["model.priors.r0=Lognormal(1, 1)"], "'model.priors.r0': There is no distribution"),
        (["model.priors.r0=Normal(3, 1)"], "'model.priors.r0': must be over single positive"),
        (["model.reporting=2"], "'model.reporting'"),
        (["model.steps_per_day=0"], "'model.steps_per_day'"),
        (["model.transmission=decay"], "'model.change_dates'"),
        (["model.change_dates=[3]"], "'model.change_dates'"),
        (["data.counts=[1,-2]"], "'data.counts': must be whole numbers"),
        (["data.start_date=22/1/78"], "'data.start_date'"),
        (["data.held_out=14"], "'data.held_out'"),
        (["data.every=7"], "'data.every': prevalence has no totals"),
        ([*INCIDENCE, "data.every=7"], "are not. Set data.every"),
        ([*INCIDENCE, "data.population=null"], "Set data.population"),
        ([*INCIDENCE, "data.count_column=kases"], "Set data.count_column"),
        ([*INCIDENCE, "data.count_column=2", "data.deaths_column=x"], "Set data.deaths_column"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(problem, cases, overrides, message):
    cases()
    with pytest.raises(ValueError, match=re.escape(message)):
        problem(*overrides)


@pytest.mark.parametrize(
    ("override", "variance"),
    [("seed=0", 120), ("model.priors.phi_inv=0.5", 220), ("model.noise=poisson", 20)],
)
def test_replicated_counts_have_the_models_mean_and_variance(problem, override, variance):
    posterior = {"expected": np.full((2, 2000, 14), 20.0)}
    groups = {"posterior": posterior, "constant_data": {"phi_inv": 0.5}}
    posterior |= {"phi_inv": np.full((2, 2000), 0.25)} if override == "seed=0" else {}
    idata = to_arviz(groups, dims={"expected": ["day"]})
    counts = replicate_counts(problem(override).model, idata, seed=0)["counts"].values
    for values, expected in (counts, 20), ((counts - 20.0) ** 2, variance):
        assert abs(values.mean() - expected) < 4 * values.std() / values.size**0.5
