"""`model=formula`: from the command line and a file to the run folder."""

import json

import arviz
import numpy as np
import pandas as pd
import pytest

import probgraph as pg
from probgraph import models
from probgraph.experiments.config.arguments import Arguments
from probgraph.experiments.tasks import comparison
from probgraph.inference.results.inference_data import group_arrays
from tests.experiments.report.pages import Page

ODD = "=<u>$x$</u>, cm"
BASE = "model=formula", "data.path=t.csv", "inference.progress=false"


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=60), np.arange(60) % 6
    y = 1 + 2 * x + rng.normal(size=6)[group] + rng.normal(0, 0.5, 60)
    frame = pd.DataFrame({"y": y, "x": x, ODD: x, "g": 100 + group, "w.1": rng.normal(size=60)})
    frame.to_csv(tmp_path / "t.csv", index=False, sep=";", decimal=",")
    return frame


@pytest.mark.parametrize(
    "formula",
    [
        "y~x",
        "y ~ x + (1 + x | group)",
        'y["a=b"] ~ C(g, ref="b") * s(t, k=5) - 1',
        "`a, b` | trials(n) ~ I(x^2) + (1 || a/b) + `c\\d`",
    ],
)
def test_a_formula_needs_only_the_shells_quotes(formula):
    assert Arguments.parse([f"model.formula={formula}"]).settings() == {"model.formula": formula}
    swept = Arguments.parse(["-m", f"model.formula={formula}, {formula}"]).overrides
    one = Arguments.parse([f"model.formula={formula}"]).overrides[0].partition("=")[2]
    assert swept == [f"model.formula={one},{one}"]


def test_the_model_is_that_of_the_library(problem, table):
    formula, prior = "y ~ x + w.1 + (1 | g)", {"b_w.1": pg.distributions.Normal(0, 3)}
    options = "model.family=student", "model.scale=~ x", "model.priors.b_w.1=Normal(0, 3)"
    found = problem(*BASE, f"model.formula={formula}", *options)
    expected = models.glm(formula, table, "student", scale="~ x", priors=prior)
    assert found.model.description == expected.description
    assert "b_w.1 ~ Normal(loc=0, scale=3)" in found.facts["Priors"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Set the formula"),
        (["model.formula=y ~ (x"], "'model.formula': The formula"),
        (["model.formula=y ~ gg"], "t.csv: No column is named 'gg'. Did you mean 'g'"),
        (["model.formula=y ~ x"], "first row 5. Fill the gaps, or set model.missing=drop"),
        (["model.formula=y ~ x", "data.held_out=3"], "'data.held_out': it is for counts"),
        (["model.formula=y ~ x", "data.path=none.csv"], "'data.path'"),
        (["model.formula=y ~ x", "model.priors.b=3"], "'model.priors.b': '3' is not a distr"),
        (["model.formula=y ~ x", "task=forecast"], "not a formula"),
    ],
)
def test_a_mistake_is_named_in_terms_of_the_command(problem, tmp_path, arguments, message):
    (tmp_path / "t.csv").write_text("A title\n\ny,x,g\n1,2,a\n2,,b\n4,3,b\n")
    with pytest.raises(ValueError, match=message):
        problem(*BASE, *arguments)


@pytest.mark.slow(optimised=False)
@pytest.mark.usefixtures("shared_executables")
def test_a_fit_is_reported_resumed_and_reloaded(succeeds, refusal, table, tmp_path):
    formula, run = f"y ~ `{ODD}` + (1 | g)", tmp_path / "run"
    first = f"model.formula={formula}", "inference.draws=150", "inference.chains=2"
    printed = succeeds(*BASE, *first, "hydra.run.dir=run")
    assert "sd_g" in printed
    assert "\nz_g" not in printed
    page = Page(run / "report.html")
    assert formula in page.text
    assert "sd_g ~ HalfStudentT" in page.text
    assert "which failed" not in page.text
    assert "z_g" not in (run / "report.html").read_text()
    assert ("u", {}) not in page.tags

    succeeds("resume=run", "inference.draws=200", "report=false")
    idata = arviz.from_netcdf(run / "posterior.nc")
    new = pd.DataFrame({ODD: [0.0, 1.0], "g": 100})
    drawn = pg.sample_predictive(models.glm(formula, table), idata, data=new, var_names=["y_mean"])
    means = group_arrays(drawn, "posterior_predictive")["y_mean"].to_numpy()
    within = table - table.groupby("g").transform("mean")
    slopes, least_squares = np.diff(means).ravel(), np.polyfit(within["x"], within["y"], 1)[0]
    assert len(slopes) == 400
    assert abs(slopes.mean() - least_squares) < slopes.std() / 2
    assert "'model.formula'" in refusal("resume=run", "model.formula=y ~ x")


@pytest.mark.long(optimised=False)
@pytest.mark.usefixtures("shared_executables")
def test_loo_of_a_large_table_takes_some_of_the_draws(succeeds, table, tmp_path, monkeypatch):
    monkeypatch.setattr("probgraph.experiments.tasks.fit._MAX_TERMS", len(table) * 1000)
    formula = "y ~ x + (1 | g)"
    printed = succeeds(*BASE, f"model.formula={formula}", "report=false", "hydra.run.dir=run")
    assert "LOO takes one draw in 4" in printed
    idata = arviz.from_netcdf(tmp_path / "run" / "posterior.nc")
    assert idata["posterior"].sizes["draw"] == 1000
    assert not group_arrays(idata, "log_likelihood")
    whole, _ = comparison.loo(pg.compute_log_likelihood(models.glm(formula, table), idata))
    terms = group_arrays(idata, "log_likelihood")["y"]
    error = terms.std(["chain", "draw"]).to_numpy() / np.sqrt(1000)
    found = pd.read_csv(tmp_path / "run" / "loo.csv")["elpd_loo"]
    assert (abs(found - whole["elpd_loo"].to_numpy()) < 5 * error).all()


@pytest.mark.long(optimised=False)
@pytest.mark.usefixtures("table", "shared_executables")
def test_formulas_are_ranked_by_a_sweep_and_by_a_comparison(succeeds, tmp_path):
    short, formulas = ("report=false", "inference.draws=200"), ["y ~ x", "y ~ x + (1 | g)"]
    succeeds("-m", *BASE, *short, f"model.formula={', '.join(formulas)}", "hydra.sweep.dir=s")
    swept = pd.read_csv(tmp_path / "s" / "comparison.csv")
    assert swept["model.formula"].tolist() == formulas
    assert swept["elpd_difference"][0] < -10
    assert swept["elpd_difference"][1] == 0
    task = "task=compare", f"task.models={formulas}", "task.methods=[loo]", "data=csv"
    succeeds(*task, *BASE[1:], *short, "hydra.run.dir=c")
    record = json.loads((tmp_path / "c" / "run.json").read_text())
    assert record["results"] == {"best by elpd_loo": formulas[1]}
