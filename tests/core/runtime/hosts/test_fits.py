"""Two processes on loopback fit a model, lose one of their number, and go on."""

import json
import re
import signal
import sys

import numpy as np
import pytest
import xarray as xr

from probgraph.inference.results import inference_data
from tests.crowd import COMMAND, free_port

pytestmark = pytest.mark.slow(optimised=False)

TIMEOUT = 20

# Linear regression with a normal prior, whose posterior is known. Its rows are odd in number.
MODEL = """
import numpy as np
import probgraph as pg
from probgraph import distributions as dist

rng = np.random.default_rng(0)
x = rng.normal(size=(101, 2)) + [0.0, 1.0]
y = x @ [1.0, -2.0] + rng.normal(size=101)

def model():
    m = pg.Model()
    beta = m.latent("beta", dist.Normal(0, 3), shape=2)
    m.observe("y", dist.Normal(m.data("x", x) @ beta, 1), y)
    return m
"""

FITS = f"""{MODEL}
import sys, time
from probgraph.inference.checkpoint import Checkpoint

index, port, stage = int(sys.argv[1]), sys.argv[2], sys.argv[3]
pg.join_hosts(processes=2, index=index, coordinator=f"127.0.0.1:{{port}}", timeout={TIMEOUT})

def fit(name, **options):
    idata = pg.sample(model(), 400, chains=3, warmup=150, disable_rules="all", **options)
    assert idata["posterior"].attrs["devices"] == 2
    np.save(name, idata["posterior"]["beta"].to_numpy())

# Every state is saved and announced, and the worker waits to be killed among its draws.
def maybe_save(self):
    self._write()
    draws = self._contents(self._state())["state"]["draws"]
    done = -1 if draws is None else draws["counts"].min()
    print(f"<has {{done}} draws>")
    if stage == "first" and index == 1 and done > 0:
        time.sleep(600)

Checkpoint.maybe_save = maybe_save
if stage == "first":
    fit("data", seed=2, split="data")
    fit("chains", seed=1)
fit("resumed", checkpoint="run.npz", seed=1 if stage == "first" else None)
"""


def progress_of(member):
    """The draws that every chain had in each state of the checkpoint, or -1 during warm-up."""
    return [int(x) for x in re.findall(r"<has (-?\d+) draws>", member.output)]


def assert_exact(draws):
    exec(MODEL, given := {})
    covariance = np.linalg.inv(given["x"].T @ given["x"] + np.eye(2) / 9)
    mean, sd = covariance @ given["x"].T @ given["y"], np.sqrt(np.diag(covariance))
    by_scalar = np.moveaxis(draws, -1, 0)
    errors = {name: inference_data.diagnostic(name, by_scalar) for name in ("mcse_mean", "mcse_sd")}
    assert (errors["mcse_mean"] < sd / 10).all()
    assert (abs(draws.mean(axis=(0, 1)) - mean) < 4 * errors["mcse_mean"]).all()
    assert (abs(draws.std(axis=(0, 1)) - sd) < 4 * errors["mcse_sd"]).all()


def test_two_processes_fit_and_resume_after_one_is_killed(start):
    port = free_port()
    leader, worker = (start(index, "-c", FITS, index, port, "first") for index in (0, 1))
    for member in leader, worker:
        member.wait_until(lambda: max(progress_of(member), default=0) > 0)  # noqa: B023
    saved = progress_of(leader)[-1]
    assert 0 < saved < 400
    if sys.platform == "linux":
        sockets = leader.listening(), worker.listening()
        assert {host for each in sockets for host, _ in each} == {"127.0.0.1"}
        assert ("127.0.0.1", port) in sockets[0]
        assert sockets[1]  # that of its collectives
    worker.process.send_signal(signal.SIGKILL)
    assert leader.status(within=2 * TIMEOUT) == 1  # JAX's own limit is past 60 s
    assert "process 0 stops, because process 1 has died" in leader.output
    assert "Warning" not in leader.output  # such as that there were no rows to divide
    assert "Sampling" in leader.output
    assert "Sampling" not in worker.output
    for name in "data.npy", "chains.npy":
        assert_exact(draws := np.load(leader.folder / name))
        np.testing.assert_array_equal(np.load(worker.folder / name), draws)

    port = free_port()
    again = [start(index, "-c", FITS, index, port, "again") for index in (0, 1)]
    assert [x.status() for x in again] == [0, 0], [x.output for x in again]
    assert not list(worker.folder.glob("*run.npz*"))
    for member in again:
        assert min(progress_of(member)) == saved
        np.testing.assert_array_equal(np.load(member.folder / "resumed.npy"), draws)


def under_slurm(start, *words):
    """Two tasks of a step whose node is this machine."""
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "localhost"}
    words = COMMAND, "hosts=slurm", f"hosts.coordinator=127.0.0.1:{free_port()}", *words
    members = [start(i, *words, **job, SLURM_PROCID=str(i), SLURM_LOCALID=str(i)) for i in (0, 1)]
    assert [x.status() for x in members] == [0, 0], [x.output for x in members]
    assert not list(members[1].folder.iterdir())
    assert [x for x in members[1].output.splitlines() if not x.startswith("[Gloo]")] == []
    return members[0].folder / "run"


def posterior(folder):
    with xr.open_dataset(folder / "posterior.nc", group="posterior", engine="h5netcdf") as found:
        return found["beta"].to_numpy()


@pytest.mark.parametrize("processes", [2, pytest.param(1, marks=pytest.mark.long)])
def test_command_writes_from_the_leader_only_and_resumes(start, tmp_path, processes):
    (tmp_path / "m.py").write_text(MODEL)
    fit = "model=custom", "model.path=../m.py", "inference.draws=100", "inference.chains=3"
    folder = under_slurm(start, *fit, "report=false", "hydra.run.dir=run")
    first = posterior(folder)
    assert json.loads((folder / "run.json").read_text())["processes"] == 2

    further = "resume=run", "inference.draws=400"  # a folder that the worker does not have
    if processes == 2:
        under_slurm(start, *further)
    else:
        alone = start(0, COMMAND, *further)
        assert alone.status() == 0, alone.output
    np.testing.assert_array_equal(posterior(folder)[:, :100], first)
    assert_exact(posterior(folder))


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "written"),
    [
        ("task=forecast model=sir inference.draws=100", "report.html"),
        ("task=compare task.models=[../m.py,../n.py] report=false", "comparison.csv"),
        ("task=train task.steps=4", "history.csv"),
        ("task=train model=characters model.path=../m.py model.context=8 task.steps=4", "best.npz"),
    ],
)
def test_each_task_runs_across_processes(start, tmp_path, words, written):
    for name in "m.py", "n.py":
        (tmp_path / name).write_text(MODEL)
    assert (under_slurm(start, *words.split(), "hydra.run.dir=run") / written).exists()


@pytest.mark.long
def test_command_refuses_processes_with_different_configs(start):
    hosts = "hosts=manual", f"hosts.coordinator=127.0.0.1:{free_port()}"
    members = [start(i, COMMAND, *hosts, f"hosts.index={i}", f"seed={i}") for i in (0, 1)]
    for member in members:
        assert member.status() == 1
        assert "seed is 0 in process 0, and 1 in process 1" in member.output
