import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.image import imread

import probgraph as pg
from benchmarks.nuts.posteriors import BOARDING_SCHOOL, SIR_MOMENTS, faults
from probgraph import models
from probgraph.experiments.plots import replicate_counts

ROOT = Path(__file__).parents[2]
NESTED = "model=sir", "inference=nested"


def posterior(folder):
    dataset = xr.load_dataset(folder / "posterior.nc", group="posterior", engine="h5netcdf")
    return {name: x.values for name, x in dataset.data_vars.items()}


def test_the_script_fits_sir_and_fills_the_run_folder(tmp_path):
    process = subprocess.run(
        [sys.executable, ROOT / "scripts" / "fit.py", "model=sir"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "warning" not in (process.stdout + process.stderr).lower()

    (folder,) = tmp_path.glob("outputs/*/*")
    draws = posterior(folder)
    assert draws["infectious"].shape == (4, 1000, 14)
    assert faults(draws, SIR_MOMENTS) == []

    table = pd.read_csv(folder / "summary.csv", index_col="variable")
    printed = {line.split()[0]: line.split() for line in process.stdout.splitlines() if line}
    for name in SIR_MOMENTS:
        assert table.loc[name, "mean"] == pytest.approx(draws[name].mean())
        assert printed[name][1] == f"{draws[name].mean():.3f}"
    assert table.loc["infectious[6]", "mean"] == pytest.approx(draws["infectious"][..., 5].mean())
    assert imread(folder / "fit.png").std() > 0.05


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("inference.drawz=5", "no key 'inference.drawz'. The nearest is 'inference.draws'"),
        ("draws=5", "no key 'draws'. The nearest is 'inference.draws'"),
        ("modle=sir", "no key 'modle'. The nearest is 'model'"),
        ("infrence.chains=2", "no key 'infrence'. The nearest is 'inference'"),
        ("+inference.chain=2", "no key 'inference.chain'. The nearest is 'inference.chains'"),
        ("model.priors.R0=Gamma(2, 1)", "The nearest is 'model.priors.r0'"),
        ("~inference.draws", "'inference.draws'"),
        ("model=sri", "no model 'sri'. Set 'model' to cartpole or characters or seir or sir"),
        ("seed", "'seed'"),
        ("seed=-1", "'seed': must be at least 0"),
        ("inference.draws=many", "'inference.draws'"),
        ("inference.draws=0", "'inference.draws': must be at least 1"),
        ("inference=nest", "no inference 'nest'. Set 'inference' to nested or nuts"),
        ("task.interval=90", "'task.interval'"),
        ("model.steps_per_day=0", "'model.steps_per_day'"),
        ("model.priors.r0=Lognormal(1, 1)", "'model.priors.r0': There is no distribution"),
        ("model.priors.r0=Normal(3, 1)", "'model.priors.r0': must be over single positive"),
        ("model.priors.r0=Gamma(-2, 1)", "'model.priors.r0'"),
        ("data.counts=[1,-2]", "'data.counts': must be whole numbers"),
        ("data.counts=[1,x]", "'data.counts"),
        ("data.start_date=22/1/78", "'data.start_date'"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_key(command, override, message):
    status, _, errors = command(override)
    assert status == 1
    assert message in errors
    assert errors.count("\n") == 1


def test_nested_sampling_blames_its_own_keys(command):
    assert "'inference.runs': must be at least 1" in command(*NESTED, "inference.runs=0")[2]
    assert "nearest is 'inference.live_points'" in command(*NESTED, "inference.live=9")[2]


@pytest.mark.slow
def test_nested_sampling_gives_the_evidence_of_sir(command, tmp_path):
    status, output, errors = command(*NESTED, "hydra.run.dir=run")
    assert status == 0, errors
    assert "WARNING" not in output + errors
    result = pg.NestedResult.load(tmp_path / "run" / "nested.npz")
    assert abs(result.log_evidence + 67.2398) < 4 * result.log_evidence_error < 0.5
    assert f"{result.log_evidence:.4f} ± {result.log_evidence_error:.4f}" in output
    table = pd.read_csv(tmp_path / "run" / "summary.csv", index_col="variable")
    draws = posterior(tmp_path / "run")["beta"]
    assert abs(draws.mean() - table.loc["beta", "mean"]) < 4 * draws.std() / draws.size**0.5
    for name in "fit", "run", "corner":
        assert imread(tmp_path / "run" / f"{name}.png").std() > 0.05


def test_the_traceback_can_be_asked_for(command, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(ValueError, match=r"task\.interval"):
        command("task.interval=2")


def test_help_lists_the_choices(command):
    status, output, _ = command("--help")
    assert status == 0
    assert "model: cartpole, characters, seir, sir" in output


def test_replicated_counts_have_the_models_mean_and_variance():
    size = 100_000
    counts = replicate_counts(np.full((1, size, 1), 20.0), np.full((1, size), 0.25), seed=0)
    for values, expected in (counts, 20), ((counts - 20.0) ** 2, 20 + 0.25 * 20**2):
        assert abs(values.mean() - expected) < 4 * values.std() / size**0.5


@pytest.mark.slow
def test_a_sweep_gives_each_model_the_librarys_own_defaults(command, tmp_path):
    status, output, errors = command("--multirun", "model=sir,seir", "hydra.sweep.dir=sweep")
    assert status == 0, errors
    assert "WARNING" not in output + errors
    for job, factory in enumerate([models.sir, models.seir]):
        idata = pg.sample(factory(BOARDING_SCHOOL["counts"], population=763), seed=0)
        draws = posterior(tmp_path / "sweep" / str(job))
        np.testing.assert_array_equal(draws["r0"], idata["posterior"]["r0"])


@pytest.mark.slow
def test_too_few_steps_are_reported_and_the_results_kept(command, tmp_path):
    status, output, errors = command(
        "model.steps_per_day=3", "data.start_date=null", "data.title='$a^$'", "hydra.run.dir=run"
    )
    assert status == 0, errors
    assert "model.steps_per_day=3" in output + errors
    assert "diverge" in (tmp_path / "run" / "probgraph.log").read_text()
    assert (tmp_path / "run" / "fit.png").exists()
