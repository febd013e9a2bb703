import json
import os

import hydra
import pandas as pd
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from probgraph.experiments.config import errors, hydra_versions, nodes, schema
from tests.crowd import COMMAND

MODEL = """
import os, signal
import probgraph as pg
from probgraph import distributions as dist

def model(centre):
    if centre == "fatal":
        os.kill(os.getpid(), signal.SIGKILL)
    print(os.getpid(), file=open(f"{centre}.pid", "w"))
    m = pg.Model()
    m.observe("y", dist.Normal(m.latent("mu", dist.Normal(float(centre), 0.1)), 1), [0.0])
    return m
"""
SWEEP = "task=simulate", "model=custom", "model.path=../m.py", "hydra.sweep.dir=out"


def launcher_config(name):
    schema.register()
    with hydra_versions.initialize(nodes.FOLDER):
        return hydra.compose("config", [f"hydra/launcher={name}"], return_hydra_config=True).hydra


@pytest.mark.parametrize(
    ("name", "kind"),
    [("parallel", "JoblibLauncher"), ("local", "LocalLauncher"), ("slurm", "SlurmLauncher")],
)
def test_each_launcher_config_matches_its_plugin(name, kind):
    assert launcher_config(name).launcher._target_.endswith(kind)


@pytest.mark.parametrize(
    ("name", "plugin", "extra"),
    [
        ("parallel", "joblib", "joblib"),
        ("joblib", "joblib", "joblib"),
        ("local", "submitit_local", "submitit"),
        ("slurm", "submitit_slurm", "submitit"),
    ],
)
def test_a_missing_plugin_is_named_by_its_extra(monkeypatch, name, plugin, extra):
    Plugins.instance()  # which registers those that are installed
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], f"{plugin}.yaml")
    with pytest.raises(hydra.MissingConfigException) as raised:
        launcher_config(name)
    assert f"pip install 'probgraph[{extra}]'" in errors.explain(raised.value)


def sweep(start, tmp_path, *words):
    (tmp_path / "m.py").write_text(MODEL)
    member = start(0, COMMAND, *SWEEP, *words, "--multirun")
    assert member.status() == 1, member.output
    assert (member.folder / "out/comparison.csv").exists(), member.output
    return member, pd.read_csv(member.folder / "out/comparison.csv")


@pytest.mark.slow
def test_joblib_runs_jobs_in_other_processes_and_keeps_a_failure_apart(start, tmp_path):
    options = "hydra/launcher=parallel", "hydra.launcher.n_jobs=2"
    member, table = sweep(start, tmp_path, *options, "model.args.centre=3,wrong,-5")
    assert list(table["status"]) == ["finished", "failed", "finished"]
    assert list(table["mean mu"][[0, 2]]) == pytest.approx([3, -5], abs=5 * 0.1 / 200**0.5)
    assert "wrong" in table["error"][1]
    assert int((member.folder / "3.pid").read_text()) not in (member.process.pid, os.getpid())
    assert json.loads((member.folder / "out/2/run.json").read_text())["status"] == "finished"


@pytest.mark.slow
def test_submitit_sweep_writes_its_table_when_a_job_is_killed(start, tmp_path):
    member, table = sweep(start, tmp_path, "hydra/launcher=local", "model.args.centre=3,fatal")
    assert list(table["status"]) == ["finished", "failed"]
    assert table["mean mu"][0] == pytest.approx(3, abs=5 * 0.1 / 200**0.5)
    assert "killed" in table["error"][1]
    assert "1 of 2 jobs failed" in member.output
