import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import archive
from probgraph.inference.checkpoint import Checkpoint, file
from probgraph.inference.mcmc.backends import threads as chain
from tests.inference.checkpoint import cases
from tests.inference.checkpoint.cases import CASES, assert_same, numbers, run

ROOT = Path(__file__).parents[3]
CHAINED = ["nuts", "slice", "particles"]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def pieces_of(name, **options):
    """A run's result, and how much work it took."""
    with pytest.MonkeyPatch.context() as patch:
        counter = cases.watch(patch)
        return run(name, **options), next(counter)


def state_in(path):
    return archive.load(path, kind=file.KIND, version=file.VERSION).metadata["state"]


@pytest.mark.slow
@pytest.mark.long_for("whitened", "centred")
@pytest.mark.parametrize("name", CASES)
def test_a_killed_run_goes_on_to_the_draws_of_an_unbroken_one(name, path):
    rng = np.random.default_rng(list(name.encode()))
    whole, total = pieces_of(name)
    for threads in rng.permutation([1, 2, 3]):
        moment = int(total * rng.uniform(0.1, 0.27))
        command = [sys.executable, cases.__file__, name, path, str(threads), str(moment)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            try:
                assert process.stdout.readline() == b"now\n"
                time.sleep(rng.uniform(0, 0.015))
                with pytest.raises(pg.CheckpointError, match="in use by another run"):
                    Checkpoint(path, pg.Model(), {}).__enter__()
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
    resumed, rest = pieces_of(name, checkpoint=path, seed=None)
    assert_same(resumed, whole)
    assert 0 < rest < 0.9 * total
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_stage_can_be_gone_on_from(name, path, monkeypatch):
    """It takes the file at the start of each window or round, and at random moments within them."""
    rng, files, hold = np.random.default_rng(1), [], Checkpoint.set_state

    def copy(self):
        self._write()
        files.append(path.read_bytes())

    whole, total = pieces_of(name)
    with monkeypatch.context() as patch:
        cases.watch(patch)
        patch.setattr(
            Checkpoint, "maybe_save", lambda self: rng.random() < 8 / total and copy(self)
        )
        patch.setattr(Checkpoint, "set_state", lambda self, state: (hold(self, state), copy(self)))
        kept = run(name, checkpoint=path, threads=1)
    assert_same(kept, whole)
    assert len(files) > 8
    for i, content in enumerate(files[:: 3 if name == "nested" else 1]):
        path.write_bytes(content)
        assert_same(run(name, checkpoint=path, threads=1 + i % 2), whole)


@pytest.mark.slow
def test_the_centred_case_changes_its_coordinates_in_both_ways(path):
    run("centred", checkpoint=path)
    tuning = state_in(path)["warmup"]
    assert tuning["recentrings"]
    assert tuning["chains"]["yeo_johnson"]


@pytest.mark.quick_for("0.9-nuts", "0.2-nested")
@pytest.mark.parametrize("name", [*CHAINED, "nested"])
@pytest.mark.parametrize("share", [0.2, 0.9])
def test_ctrl_c_leaves_it_resumable(name, share, path, monkeypatch):
    whole, total = pieces_of(name)
    if name == "nested":  # its first quarter is the search for modes, which is one round
        share = max(share, 0.35)

    def press(count):
        if count == int(share * total):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        cases.watch(patch, press)
        try:
            part = run(name, checkpoint=path, threads=1)
        except KeyboardInterrupt:
            assert name != "nested"  # a chain has no draws in its warm-up
        else:
            assert part.stopped == "interrupted" if name == "nested" else part.attrs["interrupted"]
    resumed, rest = pieces_of(name, checkpoint=path)
    assert_same(resumed, whole)
    assert rest < (1.15 - share) * total


@pytest.mark.parametrize("name", [*CHAINED, "nested"])
def test_a_finished_run_is_only_read(name, path):
    first = run(name, checkpoint=path, seed=None)
    before = path.stat()
    again, pieces = pieces_of(name, checkpoint=path, seed=None)
    assert_same(again, first)
    assert pieces <= (3 * 16 if name == "slice" else 0)  # a move evaluates each stored point
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.quick_for("nuts")
@pytest.mark.parametrize("name", CHAINED)
def test_more_draws_extend_a_run_and_fewer_lose_none(name, path):
    short = numbers(run(name, checkpoint=path, draws=20))
    longer = run(name, checkpoint=path, draws=45)
    assert_same(longer, run(name, draws=45))
    content = path.read_bytes()
    np.testing.assert_array_equal(numbers(run(name, checkpoint=path, draws=20))["lp"], short["lp"])
    assert path.read_bytes() == content


@pytest.mark.slow(optimised=False)
def test_a_target_ess_extends_a_run_as_more_draws_would(path):
    run("nuts", checkpoint=path)
    reached = run("nuts", checkpoint=path, target_ess=1500)
    count = reached["posterior"].sizes["draw"]
    assert count > 150
    for other in {"target_ess": 1500}, {"draws": count}, {"target_ess": 1500, "checkpoint": path}:
        assert_same(run("nuts", **other), reached)


def test_what_is_recorded_may_change(path):
    run("slice", checkpoint=path)
    model = cases.pair()
    model.deterministic("gap", pg.diff(model["means"]))
    options = {"var_names": ["gap"], "log_likelihood": True}
    assert_same(run("slice", model, checkpoint=path, **options), run("slice", model, **options))


def chained_normals():
    m = pg.Model()
    x = m.latent("x", dist.Normal(0, 1), shape=40)
    m.observe("y", dist.Normal(pg.cumsum(x)[::8], 0.1), np.arange(5))
    return m


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "options", "learnt"),
    [
        ("nuts", chained_normals(), {}, ("metric_rank", 0)),
        ("nuts", chained_normals(), {"step_size": 0.3, "warmup": 90}, ("metric_rank", 0)),
        ("particles", cases.walk(noise=0.1), {}, ("particles", 64)),
    ],
)
def test_what_warm_up_learns_comes_back_to_the_bit(name, model, options, learnt, path, monkeypatch):
    files, hold = [], Checkpoint.set_state

    def copy(self, state):
        hold(self, state), self._write(), files.append(path.read_bytes())

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "set_state", copy)
        whole = run(name, model, checkpoint=path, **options)
    assert whole.attrs[learnt[0]] > learnt[1]
    for content in files[::-2]:
        path.write_bytes(content)
        assert_same(run(name, model, checkpoint=path, **options), whole)


def test_the_share_of_time_spent_on_writing_is_bounded(path, monkeypatch):
    """On a clock by which a chunk takes 1 s, and a write 5 ms for each draw that it holds."""
    clock, writes = [0.0], []

    def save(_, arrays, **__):
        writes.append(5e-3 * max(map(len, arrays.values())))
        clock[0] += writes[-1]

    def recorded(*args, original=chain._record):
        clock[0] += 1
        return original(*args)

    monkeypatch.setattr(file, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    monkeypatch.setattr(archive, "save", save)
    monkeypatch.setattr(chain, "_record", recorded)
    cases.watch(monkeypatch)
    run("nuts", checkpoint=path, draws=3000, chains=1)
    assert len(writes) > 4
    assert sum(writes[:-2]) <= 0.02 * clock[0]


EXACT = stats.multivariate_normal(cov=4 + 0.25 * np.eye(2)).logpdf([cases.Y[::2], cases.Y[1::2]])


@pytest.mark.quick_for("300")
@pytest.mark.parametrize("calls", [300, 2500, 12_000])
def test_a_larger_budget_goes_on_as_if_it_had_been_given_at_first(calls, path):
    stopped = run("nested", checkpoint=path, max_calls=calls)
    assert_same(stopped, run("nested", max_calls=calls))
    again, pieces = pieces_of("nested", checkpoint=path, max_calls=calls)
    assert_same(again, stopped)
    assert (again.stopped, pieces) == (stopped.stopped, 0)
    whole = run("nested")
    assert whole.n_calls > calls
    assert_same(run("nested", checkpoint=path), whole)


def test_a_time_limit_counts_every_call(path):
    stopped = run("nested", checkpoint=path, max_seconds=1e-4)
    assert stopped.stopped == "max_seconds"
    assert_same(run("nested", checkpoint=path, max_seconds=1e-4), stopped)
    assert run("nested", checkpoint=path, max_seconds=2e-4).stopped == "max_seconds"
    assert_same(run("nested", checkpoint=path, max_seconds=1e4), run("nested"))


@pytest.mark.quick_for("False")
@pytest.mark.parametrize("importance", [True, False])
def test_a_stricter_target_adds_to_the_points(importance, path):
    options = {"checkpoint": path, "importance": importance}
    first = run("nested", **options)
    error = first.log_evidence_error / 2
    second = run("nested", **options, target_error=error, target_ess=1500)
    assert second.log_evidence_error <= error
    assert second.ess >= 1500
    assert abs(second.log_evidence - EXACT.sum()) < 4 * second.log_evidence_error
    assert np.isin(first.samples["means"], second.samples["means"]).all()
    assert_same(run("nested", **options), second)


@pytest.mark.slow
def test_a_slow_likelihood_is_not_asked_twice(path):
    calls, stops = [], []

    def likelihood(x):
        if stops and len(calls) == stops[0]:
            raise KeyboardInterrupt(stops.pop(0))
        calls.append(x)
        return -8 * np.sum(x**2)

    m = pg.Model()
    m.factor("fit", pg.wrap_numpy(likelihood)(m.latent("x", dist.Normal(0, 1), shape=2)))
    options = {"target_ess": None, "threads": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cases.pool, "CHUNK_SECONDS", 1e-3)
        whole = run("nested", m, **options)
        calls.clear(), stops.append(whole.n_calls - 400)  # late in the importance stage
        assert run("nested", m, checkpoint=path, **options).stopped == "interrupted"
        calls.clear()
        assert_same(run("nested", m, checkpoint=path, **options), whole)
    assert len(calls) < 1000  # that stage alone takes over 2,500
