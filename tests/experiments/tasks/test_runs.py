"""Run folders, with a user's own model and configs: what they record, and going on with them."""

import hashlib
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from omegaconf import OmegaConf

RUN = "hydra.run.dir=run"


def draws(folder):
    return xr.load_dataset(folder / "posterior.nc", group="posterior", engine="h5netcdf")["mu"]


def contents(folder):
    return {x.name: x.read_bytes() for x in folder.iterdir() if x.is_file() and x.suffix != ".log"}


@pytest.mark.slow(optimised=False)
def test_a_run_is_recorded_and_extended_from_anywhere(succeeds, tiny, tmp_path, monkeypatch):
    succeeds(*tiny, "seed=3", "inference.draws=300", "hydra.run.dir=whole")
    succeeds(*tiny, "seed=3", "inference.draws=100", "model.args.centre=${oc.decode:'0.0'}", RUN)
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (record["seed"], record["status"]) == (3, "finished")
    assert record["versions"]["jax"] == jax.__version__
    assert record["data_hash"] == hashlib.sha256(np.loadtxt("y.txt").tobytes()).hexdigest()
    config = OmegaConf.to_container(OmegaConf.load(tmp_path / "run" / "config.yaml"))
    assert config["model"]["args"] == {"centre": 0.0}
    assert config["model"]["path"] == str(tmp_path / "tiny.py")

    moved = (tmp_path / "run").rename(tmp_path / "a (b)=é")
    monkeypatch.chdir(tmp_path / "whole")
    assert "Going on" in succeeds("resume=../a (b)=é", "inference.draws=300")
    np.testing.assert_array_equal(draws(moved), draws(tmp_path / "whole"))
    succeeds(f"resume={moved}")  # the new number of draws is now the run's own
    assert draws(moved).shape == (4, 300)


@pytest.mark.slow(optimised=False)
def test_a_run_does_not_resume_with_other_settings(succeeds, refusal, tiny, tmp_path):
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "tiny.py").write_text("import beside\n" + (tmp_path / "tiny.py").read_text())
    succeeds(*tiny, "inference.draws=100", "model.args.values=y.txt", RUN)
    before = contents(tmp_path / "run")
    assert "its 'seed' is 0, not 1" in refusal("resume=run", "seed=1")
    assert "its 'inference' is nuts, not nested" in refusal("resume=run", "inference=nested")
    assert "its 'model' is custom, not seir" in refusal(RUN)
    assert "'inference.draws'" in refusal("resume=run", "inference.draws=0")
    assert "'model.args.centre' is None, not 1.0" in refusal("resume=run", "model.args.centre=1.0")
    for file in (tmp_path / name for name in ("tiny.py", "beside.py", "y.txt")):
        original = file.read_text()
        file.write_text(original + "\n# edited")
        assert f"{file} has changed" in refusal("resume=run")
        file.write_text(original)
    assert contents(tmp_path / "run") == before

    (tmp_path / "run" / "run.json").write_text("{")
    assert "run.json is damaged" in refusal("resume=run")


def test_a_run_of_format_1_resumes(succeeds, tiny, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "run_1", tmp_path / "run")
    succeeds("resume=run", "model.path=tiny.py", "inference.draws=120")
    assert draws(tmp_path / "run").shape == (4, 120)
    assert len(json.loads((tmp_path / "run" / "run.json").read_text())["earlier"]) == 1


@pytest.mark.slow(optimised=False)
def test_a_run_that_is_older_than_the_checks_on_data_resumes(succeeds, refusal, tmp_path):
    (tmp_path / "a.csv").write_text(
        "date,total,town\n2024-01-01,1,Ely\n2024-01-02,2,Ely\n2024-01-04,5,Rye\n"
    )
    table = "data=csv", "data.path=a.csv", "data.kind=incidence", "data.population=90"
    settled = "data.place=any", "data.cumulative=false", "data.absent=missing"
    fit = *table, "model=custom", "model.path=a.py", "inference.draws=50", "report=false"
    (tmp_path / "a.py").write_text(
        "import probgraph as pg\n"
        "from probgraph.distributions import Normal\n"
        "def model(data):\n"
        "    m = pg.Model()\n"
        "    m.observe('n', Normal(m.latent('mu', Normal(0, 9)), 1), data.counts.dropna())\n"
        "    return m"
    )
    assert "Set data.place" in refusal(*fit)
    succeeds(*fit, *settled, RUN)
    config = OmegaConf.load("run/config.yaml")
    for key in "place", "cumulative", "absent", "deaths_cumulative", "from_start":
        del config.data[key]
    OmegaConf.save(config, "run/config.yaml")
    assert "reads its table as it did then" in succeeds("resume=run", "inference.draws=60")
    assert draws(tmp_path / "run").shape == (4, 60)


def test_an_interrupted_run_says_how_to_resume(command, succeeds, tiny, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("probgraph.summary", interrupt)
        status, output, _ = command(*tiny, "inference.draws=100", RUN)
    assert (status, output.split()[-1]) == (130, f"resume={tmp_path / 'run'}")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["status"] == "interrupted"
    assert "summary.csv" in succeeds(output.split()[-1])


@pytest.mark.slow(optimised=False)
def test_a_users_config_folder_is_read_and_not_needed_to_resume(succeeds, refusal, tiny, tmp_path):
    def write(name, text):
        (file := tmp_path / "mine" / f"{name}.yaml").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    own = "--config-dir", "mine"
    write("model/far", "defaults: [custom, _self_]\npath: tiny.py\nargs: {centre: 40.0}")
    write("study", "defaults: [config, {override model: far}, _self_]\nreport: false")
    write("model/typo", "defaults: [sir, _self_]\ntransmision: walk")
    write("model/untyped", "path: tiny.py")
    message = refusal(*own, "model=typo")
    assert "model/typo" in message
    assert "The nearest is 'model.transmission'" in message
    assert "must build on one of ours" in refusal(*own, "model=untyped")
    succeeds(*own, "--config-name", "study", RUN)
    exact = (40.25 / 4 + np.loadtxt("y.txt").sum()) / 8.25
    row = pd.read_csv("run/summary.csv", index_col="variable").loc["mu"]
    assert abs(row["mean"] - exact) < 4 * row["mcse_mean"]

    write("model/sir", "defaults: [seir]")
    assert "sir.yaml has the name of a built-in config" in refusal(*own, "model=sir")
    shutil.rmtree(tmp_path / "mine")
    succeeds("resume=run")


@pytest.mark.parametrize(
    ("source", "override", "message"),
    [
        ("def model():\n    return 1 / 0", "seed=0", "a.py, line 2: ZeroDivisionError"),
        ("def model(:", "seed=0", "a.py: SyntaxError"),
        ("def make_model(): ...", "seed=0", "has no 'model'. The nearest is 'make_model'"),
        ("def model(): ...", "seed=0", "must give a probgraph.Model, not NoneType"),
        ("def model(scale): ...", "seed=0", "Set model.args.scale"),
        ("def model(scale=1): ...", "model.args.scal=2", "The nearest is 'model.args.scale'"),
        ("def model(data): ...", "seed=0", "Set data"),
    ],
)
def test_an_error_in_a_users_model_gives_its_line(problem, tmp_path, source, override, message):
    (tmp_path / "a.py").write_text(source)
    with pytest.raises(ValueError, match=message):
        problem("model=custom", "model.path=a.py", override)


def test_a_users_function_gets_the_table_or_it_is_refused(problem, tiny, tmp_path):
    (tmp_path / "a.csv").write_text("date,n\n2024-01-01,4\n2024-01-02,5\n2024-01-04,7\n")
    (tmp_path / "a.py").write_text(
        "import probgraph as pg\n"
        "def model(data):\n"
        "    m = pg.Model()\n"
        "    m.observe('n', pg.distributions.Poisson(3.0), data.counts)\n"
        "    return m"
    )
    table = "data=csv", "data.path=a.csv", "data.kind=incidence", "data.absent=missing"
    found = problem("model=custom", "model.path=a.py", *table)
    assert found.data_hash() == hashlib.sha256(np.array([4.0, 5, 7]).tobytes()).hexdigest()
    assert set(found.files) == {"model.path", "data.path"}
    with pytest.raises(ValueError, match="no argument `data`"):
        problem(*tiny, *table)


@pytest.mark.slow(optimised=False)
def test_a_sweep_ends_in_one_table_whatever_fails(command, succeeds, tiny, tmp_path, monkeypatch):
    sweep = "--multirun", *tiny, "inference.draws=200", "hydra.sweep.dir=sweep"
    status, output, errors = command(*sweep, "model.args.centre=0.0,'=1+1',9.0")
    assert status == 1
    assert errors.startswith("probgraph: job 1: In ")
    assert errors.endswith("1 of 3 jobs failed.\n")
    table = pd.read_csv("sweep/comparison.csv", index_col="job")
    assert table["model.args.centre"].tolist() == ["0.0", "'=1+1", "9.0"]
    assert table["status"].tolist() == ["finished", "failed", "finished"]
    for job in 0, 2:
        assert table.loc[job, "mean mu"] == pytest.approx(draws(tmp_path / f"sweep/{job}").mean())
    gap = table.loc[2, "elpd_loo"] - table.loc[0, "elpd_loo"]
    assert table["elpd_difference"].dropna().tolist() == pytest.approx([0, gap])
    assert f"{gap:.3f}" in output

    monkeypatch.chdir(tmp_path / "sweep")
    output = succeeds("resume=.", "model.args.centre=0.0,1.0,9.0", "inference.draws=250")
    assert output.count("Going on") == 2
    assert [draws(tmp_path / f"sweep/{job}").shape for job in range(3)] == [(4, 250)] * 3

    kept = tmp_path / "sweep" / "comparison.csv", tmp_path / "sweep" / "sweep.json"
    before = {x: x.read_bytes() for x in kept}
    monkeypatch.chdir(tmp_path)
    for refused in ("resume=sweep", "seed=1"), (*sweep, "seed=1,2"):
        status, _, errors = command(*refused)
        assert (status, {x: x.read_bytes() for x in before}) == (1, before)
        assert errors.endswith("comparison.csv is left as it was.\n")


@pytest.mark.slow(optimised=False)
def test_stale_results_are_named_after_resuming(succeeds, tiny):
    succeeds(*tiny, "inference.draws=100", RUN)
    output = succeeds("resume=run", "inference.draws=120", "inference.log_likelihood=false")
    assert "not brought up to date: loo.csv\n" in output
