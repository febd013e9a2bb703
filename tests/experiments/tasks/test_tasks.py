"""Each task from end to end, against an answer that is known apart from it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.image import imread
from scipy import stats

import probgraph as pg
from benchmarks.nuts.posteriors import SIR_MOMENTS, faults
from probgraph.experiments.tasks.fit import summary
from probgraph.inference.results.inference_data import to_arviz

ROOT = Path(__file__).parents[3]
RUN = "hydra.run.dir=run"

pytestmark = pytest.mark.usefixtures("shared_executables")


def load(file, group="posterior"):
    return xr.load_dataset(file, group=group, engine="h5netcdf")


def is_drawn(file):
    return imread(file).std() > 0.05


@pytest.mark.slow
def test_a_killed_fit_resumes_and_writes_every_file(succeeds, tmp_path):
    with subprocess.Popen(
        [sys.executable, ROOT / "scripts" / "fit.py", "model=sir", "data.title=$a^$ <b>", RUN],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    ) as process:
        while process.poll() is None and not Path("run/checkpoint.npz").exists():
            time.sleep(0.01)
        process.kill()
    assert json.loads(Path("run/run.json").read_text())["status"] == "running"
    output = succeeds("resume=run")
    assert "WARNING" not in output

    draws = {name: x.values for name, x in load("run/posterior.nc").items()}
    assert draws["infectious"].shape == (4, 1000, 14)
    assert faults(draws, SIR_MOMENTS) == []
    table = pd.read_csv("run/summary.csv", index_col="variable")["mean"]
    printed = {line.split()[0]: line.split() for line in output.splitlines() if line.strip()}
    for name in SIR_MOMENTS:
        assert table[name] == pytest.approx(draws[name].mean())
        assert printed[name][1] == f"{draws[name].mean():.3f}"
    assert table["infectious[1978-01-27]"] == pytest.approx(draws["infectious"][..., 5].mean())
    assert is_drawn("run/fit.png")
    page = Path("run/report.html").read_text()
    assert "prevalence: the number infectious" in page
    assert "$a^$ &lt;b&gt;" in page


@pytest.mark.slow
def test_compare_gives_the_exact_loo_and_evidence(succeeds, tiny):
    entries = "[{base:custom,path:tiny.py,name:far,args:{centre:8.0}},tiny.py]"
    output = succeeds("task=compare", f"task.models={entries}", "report=false", RUN)
    table, y = pd.read_csv("run/comparison.csv", index_col="model"), np.loadtxt("y.txt")
    assert table.index.tolist() == ["tiny", "far"]
    for name, centre in ("tiny", 0.25), ("far", 8.25):
        row, precision = table.loc[name], 1 / 4 + len(y) - 1
        evidence = stats.multivariate_normal(np.full(8, centre), np.eye(8) + 4).logpdf(y)
        assert abs(row["log_evidence"] - evidence) < 4 * row["log_evidence_error"] < 0.5
        left_out = stats.norm((centre / 4 + y.sum() - y) / precision, np.sqrt(1 + 1 / precision))
        # The total log likelihood has an sd of about 1, and the draws an ESS of over 1,000.
        assert row["elpd_loo"] == pytest.approx(left_out.logpdf(y).sum(), abs=4 / 1000**0.5)
    assert f"tiny leads far by {-table.loc['far', 'log_bayes_factor']:.1f}" in output
    assert "too little to choose by" in next(x for x in output.splitlines() if "By LOO" in x)
    assert is_drawn("run/models/far/corner.png")

    before = Path("run/comparison.csv").read_text()
    succeeds("resume=run")
    assert Path("run/comparison.csv").read_text() == before


@pytest.mark.slow
def test_a_simulated_outbreak_is_recovered_and_forecast(succeeds):
    """Weekly totals over half a year, in a city."""
    truth = {"r0": 1.4, "infectious_period": 3, "phi_inv": 0.01}
    city = "model=sir", "data.population=2000000", "data.kind=incidence", "data.every=7"
    fixed = [f"model.priors.{name}={value}" for name, value in truth.items()]
    start = "data.initial_infectious=20", "task.days=182", "task.draws=20"
    succeeds("task=simulate", *city, *fixed, *start, "hydra.run.dir=made")
    counts = pd.read_csv("made/simulated.csv")["count"]
    assert len(counts) == 26
    # The final size equation has the root 0.511 at this R0, and the total has an sd of 3%.
    assert counts.sum() / 2e6 == pytest.approx(0.511, rel=0.12)
    assert is_drawn("made/simulations.png")

    table = "data=csv", "data.path=made/simulated.csv", "data.held_out=70"
    options = "model.priors.infectious_period=3", "inference.draws=400", "report=false"
    options += ("task.backtests=0",)
    assert "WARNING" not in succeeds("task=forecast", *city, *table, *options, RUN)
    rows = pd.read_csv("run/summary.csv", index_col="variable")
    for name, value in ("r0", 1.4), ("initial_infectious", 20):
        assert abs(rows.loc[name, "mean"] - value) < 4 * rows.loc[name, "sd"] < value
    ahead, scores = pd.read_csv("run/forecast.csv"), pd.read_csv("run/scores.csv").iloc[0]
    covered = counts[-10:].reset_index(drop=True).between(ahead["q5"], ahead["q95"])
    assert (scores["n"], scores["coverage_90"]) == (10, pytest.approx(covered.mean()))

    fitted = load("run/posterior.nc")
    succeeds("resume=run", "task.scenario=0")
    assert (pd.read_csv("run/forecast.csv")["q95"] == 0).all()
    xr.testing.assert_equal(load("run/posterior.nc"), fitted)


@pytest.mark.slow
def test_a_stochastic_model_is_fitted_by_particles(succeeds):
    small = "data.counts=[1,2,4,3,5,2,1]", "data.population=40", "model=stochastic_seir"
    short = "inference.draws=30", "inference.warmup=30", "inference.particles=64"
    succeeds(*small, *short, "inference.chains=2", "inference.thin=1", "report=false", RUN)
    draws = load("run/posterior.nc")
    everyone = sum(draws[x] for x in ("susceptible", "exposed", "infectious", "recovered"))
    assert everyone.shape == (2, 30, 7)
    assert (everyone == 40).all()
    assert (draws["infectious"] % 1 == 0).all()
    assert is_drawn("run/fit.png")


@pytest.mark.slow(optimised=False)
def test_simulate_draws_a_users_model_from_its_prior(succeeds, tiny):
    succeeds("task=simulate", *tiny[:2], "task.draws=400", RUN)
    assert (
        stats.kstest(pd.read_csv("run/parameters.csv")["mu"], stats.norm(0.25, 2).cdf).pvalue
        > 0.001
    )
    first = load("run/simulations.nc", "prior_predictive")["y"][0, 0]
    np.testing.assert_allclose(pd.read_csv("run/simulated.csv")["value"], first)


@pytest.mark.slow(optimised=False)
def test_calibrate_writes_the_ranks_and_the_verdict(succeeds, tiny):
    output = succeeds("task=calibrate", *tiny, "task.simulations=12", "inference.draws=9", RUN)
    ranks = pd.read_csv("run/ranks.csv", index_col="simulation")
    assert ranks.shape == (12, 2)
    assert ranks.isin(range(10)).all(axis=None)
    assert "Calibration passed" in output
    assert is_drawn("run/calibration.png")


def test_a_long_deterministic_is_summarised_without_diagnostics():
    m, rng = pg.Model(), np.random.default_rng(0)
    m.deterministic("long", m.latent("x", pg.distributions.Normal(0, 1)) * np.ones(31))
    draws = {"x": rng.normal(size=(2, 20)), "long": rng.normal(size=(2, 20, 31))}
    expected = pg.summary(idata := to_arviz({"posterior": draws}))
    expected.iloc[1:, 5:] = np.nan
    pd.testing.assert_frame_equal(summary(m, idata), expected)
