"""The forecast and backtest tasks, through the command."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from probgraph import models
from probgraph.experiments.config.inference import InferenceConfig
from probgraph.experiments.tasks import forecast_tables

RUN = "hydra.run.dir=run"
CSV = "data=csv", "data.path=cases.csv", "data.kind=incidence"
OWN = "model=custom", "model.path=own.py", *CSV, "report=false", "inference.progress=false"
WEEKS = pd.date_range("2024-01-06", periods=24, freq="7D", name="date")
COUNTS = [21, 18, 25, 19, 22, 17, 24, 20, 23, 19, 21, 26, 48, 52, 45, 55, 49, 51, 47, 53]
MODEL = """\
import numpy as np

import probgraph as pg
from probgraph import distributions as dist


def model(data):
    m, y = pg.Model(), data.counts
    t = np.arange(len(y), dtype=float)
    rate = m.latent("rate", dist.Gamma(2.0, {prior}))
    m.observe("cases", dist.Poisson(rate * {factor}), {observed})
    return m
"""
EXPOSURE = "m.data('exposure', np.where(t < 20, 1, t - 18)"
needs_flusight = pytest.mark.skipif(
    "FLUSIGHT" not in os.environ, reason="FLUSIGHT does not name the hub's data"
)


@pytest.fixture(autouse=True)
def cases(tmp_path):
    def write(counts=COUNTS, dates=WEEKS, name="cases.csv"):
        pd.Series(counts, dates[: len(counts)], name="cases").to_csv(tmp_path / name)

    write()
    return write


@pytest.fixture
def own(tmp_path):
    def write(prior="0.1", factor="1", observed="y"):
        (tmp_path / "own.py").write_text(MODEL.format_map(locals()))

    write()
    return write


def read(name):
    return pd.read_csv(f"run/{name}.csv", dtype={"place": str, "location": str})


def exact_quantile(counts, level, prior=0.1):
    """Of the next count, under the conjugate model of `own`."""
    rate = prior + len(counts)
    return stats.nbinom(2 + sum(counts), rate / (rate + 1)).ppf(level)


@pytest.mark.parametrize(
    ("overrides", "model"),
    [
        ("task=forecast data=csv", "pooled"),
        ("task=backtest data=csv", "pooled"),
        ("task=forecast data=csv model=sir", "sir"),
        ("task=forecast", "seir"),
        ("data=csv", "seir"),
        ("task=forecast data=county", "pooled"),
        ("task=monthly data=csv", "pooled"),
        ("task=monthly data=school", "seir"),
    ],
)
def test_the_default_model_follows_the_task_and_the_data(succeeds, tmp_path, overrides, model):
    own = {"data/county": "csv", "data/school": "boarding_school", "task/monthly": "forecast"}
    for name, base in own.items():
        (path := tmp_path / f"mine/{name}.yaml").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"defaults: [{base}, _self_]")
    output = succeeds(*overrides.split(), "--config-dir", "mine", "--info", "defaults")
    assert f"model/{model} " in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.weekday=true", "add model=seir"),
        ("model.priors.r0=2", "add model=seir"),
        ("task.scenario=0.5", "Add model=seir"),
        ("data.kind=prevalence", "For prevalence, add model=seir"),
        ("model=renewal", "Set model.generation_time"),
        ("task=fit model=pooled", "needs task=forecast"),
        ("task=backtest task.dates=[2024-01-13]", "'task.dates': must be those of counts"),
    ],
)
def test_what_a_forecaster_cannot_do_is_refused(refusal, overrides, message):
    assert message in refusal("task=forecast", *CSV, *overrides.split())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observed": "2 * y"}, "must observe the counts as they are"),
        ({"factor": "m.data('t', t / t.max() + 1)"}, "later dates change its data 't'"),
        ({"factor": "m.data('lag', y.shift(1, fill_value=1))"}, "'lag' follow from the counts"),
    ],
)
def test_an_own_model_that_has_no_future_is_refused_before_its_fit(refusal, own, change, message):
    own(**change)
    assert message in refusal("task=forecast", *OWN, RUN)
    assert not Path("run/posterior.nc").exists()


def test_the_hubs_format():
    table = models.CountTable.of(pd.DataFrame({"01": 53, "US": 900}, WEEKS[:20]))
    ahead = models.flat_baseline(table, 4)
    rows = forecast_tables.hub(ahead, "wk inc flu hosp")
    assert " ".join(rows) == (
        "reference_date location horizon target target_end_date output_type output_type_id value"
    )
    assert len(rows) == 2 * 4 * 23
    medians = rows.query("location == '01' and output_type_id == 0.5")
    assert (medians["reference_date"] == WEEKS[20]).all()
    assert medians["horizon"].tolist() == [0, 1, 2, 3]
    assert medians["target_end_date"].tolist() == list(WEEKS[20:])
    assert (medians["value"] == 53).all()


def test_a_sudden_fall_is_left_out_of_an_epidemics_fit(problem, cases):
    days = pd.date_range("2020-10-01", periods=40, name="date")
    counts = np.random.default_rng(0).normal(1, 0.04, 40) * 2500 * np.exp(0.02 * np.arange(40))
    cases([*counts[:37].round(), 4690, 3528, 1417], days)
    found = problem(*CSV, "data.population=8000000")
    assert np.isnan(found.model.series[0].daily).nonzero()[0].tolist()[-2:] == [38, 39]
    assert not np.isnan(found.model.series[0].daily[:37]).any()
    assert any("2020-11-09 look incomplete" in note for note in found.notes)
    kept = problem(*CSV, "data.population=8000000", "drop_incomplete=false")
    assert kept.model.series[0].daily[-1] == 1417


@pytest.mark.slow(optimised=False)
@pytest.mark.usefixtures("shared_executables")
@pytest.mark.long_for("labelled", "bare", "constant")
@pytest.mark.parametrize(
    ("factor", "observed", "later"),
    [
        pytest.param(EXPOSURE + ", dims='date')", "y, dims='date'", [2, 3], id="numbered"),
        pytest.param(EXPOSURE + ")", "y", [2, 3], id="labelled"),
        pytest.param(EXPOSURE + ")", "y.to_numpy()", [2, 3], id="bare"),
        pytest.param("1", "y.to_numpy()", [1, 1], id="constant"),
    ],
)
def test_an_own_model_is_forecast_with_its_later_data(succeeds, own, factor, observed, later):
    own(factor=factor, observed=observed)
    output = succeeds("task=forecast", *OWN, "task.days=14", "task.backtests=0", RUN)
    assert "untested" in output
    mean = (2 + sum(COUNTS)) / 20.1
    np.testing.assert_allclose(read("forecast")["median"], mean * np.array(later), atol=1.5)
    assert read("forecast")["day"].tolist() == ["2024-05-25", "2024-06-01"]


@pytest.mark.slow(optimised=False)
@pytest.mark.long_for("mean")
@pytest.mark.parametrize("prior", ["0.1", "400 / y.mean()"])
def test_an_own_models_backtest_sees_no_later_count(succeeds, own, prior):
    """The counts double after the twelfth, and the second prior would pass that on."""
    own(prior=prior)
    dates = "task.dates=[2024-03-09,2024-03-23]"
    assert "worse" in succeeds("task=backtest", *OWN, dates, "task.days=21", RUN)
    for seen, (_, rows) in zip((10, 12), read("backtest").groupby("origin"), strict=True):
        rate = 0.1 if prior == "0.1" else 400 / np.mean(COUNTS[:seen])
        for name, level in ("q5", 0.05), ("median", 0.5), ("q95", 0.95):
            expected = exact_quantile(COUNTS[:seen], level, rate)
            np.testing.assert_allclose(rows[name], expected, atol=1)
        assert rows["observed"].tolist() == COUNTS[seen : seen + 3]


@pytest.mark.slow(optimised=False)
@pytest.mark.long_for("sir", "custom")
@pytest.mark.parametrize("model", ["pooled", "custom", "sir"])
def test_a_backtest_compiles_for_its_first_date_alone(
    succeeds, own, cases, compiled, monkeypatch, model
):
    Path("old").mkdir()
    for last in 14, 16, 18:  # the first count and the newest are revised
        cases([COUNTS[0] + last % 3, *COUNTS[1 : last - 1], 44], name=f"old/{last}.csv")
    counts, real = [], models.backtest

    def counting(forecaster, *arguments, **options):
        def count(*given, **named):
            forecast = forecaster(*given, **named)
            counts.append(len(compiled))
            return forecast

        return real(count, *arguments, **options)

    monkeypatch.setattr(models, "backtest", counting)
    chosen = OWN if model == "custom" else (*CSV, f"model={model}", "data.population=5000")
    short = "inference.draws=50", "inference.chains=1"
    succeeds("task=backtest", *chosen, *short, "data.snapshots=old", "task.dates=2", RUN)
    assert len(counts) == 2
    assert counts[0] == counts[-1] > 0


@pytest.mark.slow(optimised=False)
@pytest.mark.usefixtures("shared_executables")
def test_a_short_series_is_forecast_and_said_to_be_untested(succeeds, cases):
    cases([3, 7, 12, 25, 41, 60, 88])
    output = succeeds("task=forecast", *CSV, "data.held_out=7", "report=false", RUN)
    assert "too short for a backtest" in output
    assert "untested" in output
    assert len(read("forecast")) == 2
    assert read("scores")["n"].tolist() == [1]


@pytest.mark.slow(optimised=False)
@pytest.mark.usefixtures("shared_executables")
def test_a_forecast_says_what_it_made_of_corrected_late_and_absent_counts(succeeds):
    table = pd.DataFrame({"Ely": 400.0, "Rye": 90.0}, WEEKS[:20])
    table.iloc[5, 0], table.iloc[-1, 0], table.iloc[-3:, 1] = -30, 60, np.nan
    table.to_csv("cases.csv")
    options = "data.count_column=all", "task.backtests=0", "report=false"
    output = succeeds("task=forecast", *CSV, *options, RUN)
    assert "Corrections: 1 of the counts fell below zero, by 30" in output
    assert "no count of 2024-05-18 for Rye." in output
    assert "The newest counts look incomplete in 1 place," in output
    newest = read("nowcast").query("place == 'Ely'").iloc[-1]
    assert newest["reported"] == 60 < newest["q25"]


@pytest.mark.slow(optimised=False)
@pytest.mark.usefixtures("shared_executables")
def test_the_renewal_model_writes_r_and_the_doubling_time(succeeds, cases):
    """With a generation time of exactly 4 days, R = exp(4 r)."""
    days = pd.date_range("2024-03-01", periods=42, name="date")
    cases(np.random.default_rng(0).poisson(200 * np.exp(0.05 * np.arange(42))), days)
    options = "model.generation_time=[1e-9,0,0,1]", "task.backtests=0", "report=false"
    succeeds("task=forecast", *CSV, "model=renewal", *options, RUN)
    now = read("trend").iloc[0]
    assert now["growth_rate_q5"] < 0.05 < now["growth_rate_q95"]
    assert now["r_q5"] < np.exp(0.2) < now["r_q95"]
    assert now["doubling_days"] == pytest.approx(np.log(2) / now["growth_rate"])
    assert read("r_t")["median"].iloc[20] == pytest.approx(np.exp(0.2), abs=0.05)


@pytest.mark.slow
def test_stored_runs_and_sweeps_keep_their_model_and_their_counts(command, cases, monkeypatch):
    """They are made as a release with neither `pooled` nor `drop_incomplete` left them."""
    cases([*COUNTS, 2])
    seen = []

    def stop(self, model, seed, checkpoint):
        seen.append(np.nansum(model.series[0].daily))
        checkpoint.touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(InferenceConfig, "run", stop)
    old = *CSV, "data.population=5000", "model=seir", "drop_incomplete=false"
    command(*old, RUN)
    command("task=forecast", *old, "-m", "hydra.sweep.dir=sweep")
    for path in Path().rglob("config.yaml"):
        path.write_text(path.read_text().replace("drop_incomplete: false\n", ""))
    record = json.loads(Path("sweep/sweep.json").read_text())
    record["arguments"] = [x for x in record["arguments"] if x not in old[-2:]]
    Path("sweep/sweep.json").write_text(json.dumps(record))
    assert command("resume=run", "task=forecast")[0] == command("resume=sweep")[0] == 130
    assert seen == [sum(COUNTS) + 2] * 4


# The FluSight hub's files


def published(date):
    return Path(os.environ["FLUSIGHT"], "as_published", f"target-hospital-admissions_{date}.csv")


@needs_flusight
@pytest.mark.slow
def test_the_hubs_file_gives_a_submission(succeeds):
    folder = Path(os.environ["FLUSIGHT"])
    table = f"data.path={published('2025-01-11')}", f"data.population={folder}/locations.csv"
    columns = "data.count_column=value", "data.group_column=location"
    task = "task.days=28", "task.target=wk inc flu hosp", "report=false"
    succeeds("task=forecast", *CSV, *table, *columns, *task, RUN)
    rows = read("hub")
    assert len(rows) == 53 * 4 * 23
    assert set(rows["reference_date"]) == {"2025-01-18"}
    assert {"01", "US"} < set(rows["location"])
    assert rows["value"].dtype.kind == "i"
    assert (np.diff(rows["value"].to_numpy().reshape(-1, 23)) >= 0).all()
    assert read("skill")["by"].value_counts().to_dict() == {"place": 53, "horizon": 4, "all": 1}


@needs_flusight
@pytest.mark.slow
@pytest.mark.long_for("seir")
@pytest.mark.usefixtures("shared_executables")
@pytest.mark.parametrize("model", ["default", "seir"])
@pytest.mark.parametrize(("date", "truth"), [("2025-02-01", 437), ("2025-03-01", 190)])
def test_georgias_second_wave(succeeds, date, truth, model):
    rows = pd.read_csv(published(date), dtype={"location": str})
    rows = rows.query("location == '13' and date >= '2024-10-01'")
    rows[["date", "value"]].to_csv("cases.csv", index=False)
    chosen = ["model=seir", "inference.draws=250", "inference.chains=2"] * (model == "seir")
    options = "data.population=11180878", "task.days=28", "report=false"
    output = succeeds("task=forecast", *CSV, *options, *chosen, RUN)
    last = read("forecast").iloc[-1]
    if model == "seir":
        assert read("skill")["relative_wis"][0] > 1
        assert "worse" in output
        assert "declines" not in output
        assert "growing" not in output
    else:
        assert truth / 4 < last["median"] < truth * 4
        assert last["q5"] <= truth <= last["q95"]
