import errno
import io
import os
import subprocess
import sys

import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import archive
from probgraph.inference.checkpoint import Checkpoint, file, identity
from tests.inference.checkpoint import cases
from tests.inference.checkpoint.cases import CASES, assert_same, run

SAMPLERS = ["nuts", "slice", "nested", "particles"]
FORMAT = {"kind": file.KIND, "version": file.VERSION}
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_refused(path, reason, *args, **options):
    content = path.read_bytes()
    with pytest.raises(pg.CheckpointError, match=reason) as caught:
        run(*args, checkpoint=path, **options)
    assert str(path) in str(caught.value)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def rewrite(path, change):
    arrays, header, _ = archive.load(path, **FORMAT)
    change(header)
    archive.save(path, arrays, **FORMAT, metadata=header)


@pytest.mark.quick_for("nuts")
@pytest.mark.parametrize("name", SAMPLERS)
def test_another_model_or_other_data(name, path):
    run(name, checkpoint=path)
    model = CASES[name][1]
    y = np.add(cases.Y, [0, 0, 1e-13, 0])
    assert_refused(path, "other data: the values of the observed 'y'", name, model(y))
    assert_refused(path, "another model.*a log density was", name, model(prior=2.000001))
    larger = model()
    larger.latent("extra", dist.Normal(0, 1))
    assert_refused(path, "another model, without the latent 'extra'", name, larger)
    assert_refused(path, "other settings: seed was 1, and is now 2", name, seed=2)


@pytest.mark.slow(optimised=False)
def test_another_step_of_a_process(path):
    run("particles", checkpoint=path)
    assert_refused(path, "its filter gives other numbers", "particles", cases.walk(shock=1.001))


def wrapped(function):
    m = pg.Model()
    m.factor("fit", pg.wrap_numpy(function)(m.latent("x", dist.Normal(0, 1))))
    return m


def test_a_wrapped_function_is_known_by_what_it_computes(path):
    first = run("slice", wrapped(lambda x: -abs(x)), checkpoint=path, init={"x": 0})
    moved = wrapped(lambda value: min(value, -value))
    assert_same(run("slice", moved, checkpoint=path, init={"x": 0.0}), first)
    in_a_tail = wrapped(lambda x: -abs(x) - (x > 1))
    assert_refused(path, "wrapped function", "slice", in_a_tail, init={"x": 0})


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("nuts", {"chains": 2}, "chains was 3, and is now 2"),
        ("nuts", {"warmup": 100}, "warmup was None, and is now 100"),
        ("nuts", {"target_accept": 0.9}, "target_accept was 0.8"),
        ("nuts", {"init": {"tau": 1}}, "init has changed"),
        ("nuts", {"disable_rules": "all"}, "disable_rules was"),
        ("nuts", {"sampler": "hmc"}, "a run of 'nuts', and this is one of 'hmc'"),
        ("nested", {"live_points": 100}, "live_points was 80"),
        ("nested", {"importance": False}, "importance was True"),
        ("particles", {"thin": 3}, "thin was 2"),
        ("particles", {"particles": 64}, "particles was None"),
    ],
)
def test_other_settings(name, options, reason, path):
    run(name, checkpoint=path)
    assert_refused(path, reason, name, **options)


def test_a_file_that_is_damaged_or_is_something_else(path):
    run("slice", checkpoint=path)
    good = path.read_bytes()
    assert_refused(path, "a run of 'slice', and this is one of 'nested'", "nested")
    number = good.rindex(b"NUMPY") + 200
    flipped = good[:number] + bytes([good[number] ^ 1]) + good[number + 1 :]
    for content in b"", b"day,cases\n", good[: len(good) // 2], good[:-1], flipped:
        path.write_bytes(content)
        assert_refused(path, "is damaged", "slice")
    path.write_bytes(good)
    rewrite(path, lambda header: header["state"]["chains"][0]["state"].pop("log_density"))
    assert_refused(path, "is damaged: it lacks the key 'log_density'", "slice")
    archive.save(path, {}, kind=file.KIND, version=file.VERSION + 1)
    assert_refused(path, "Upgrade probgraph", "slice")
    archive.save(path, {}, kind="nested sampling result", version=1)
    assert_refused(path, "is a nested sampling result, not a sampler checkpoint", "slice")


def test_what_is_no_file(tmp_path):
    with pytest.raises(pg.CheckpointError, match="not a regular file"):
        run("slice", checkpoint=tmp_path)
    with pytest.raises(TypeError, match="checkpoint must be the path of a file, not True"):
        run("slice", checkpoint=True)


def test_a_second_run_on_one_path(path):
    with Checkpoint(path, cases.pair(), {"seed": 1}):
        link = path.with_name("link")
        link.symlink_to(path)
        with pytest.raises(pg.CheckpointError, match="in use by another run"):
            run("slice", checkpoint=link)
    run("slice", checkpoint=link)
    assert path.is_file()


def test_a_file_may_move_and_killed_drafts_are_cleared(path):
    first = run("slice", checkpoint=str(path))
    moved = path.rename(path.with_name("[1].npz"))
    own, other = (path.with_name(f".{name}.0123abcd.part") for name in (moved.name, "1.npz"))
    own.touch(), other.touch()
    assert_same(run("slice", checkpoint=moved), first)
    assert set(path.parent.iterdir()) == {moved, other}


@pytest.mark.slow(optimised=False)
def test_another_release_may_round_differently_but_not_change_the_model(path):
    run("nuts", checkpoint=path)
    rewrite(path, lambda header: header["origin"].update(software="another"))
    run("nuts", checkpoint=path)
    assert_refused(path, "another model", "nuts", cases.groups(prior=2.01))
    with pytest.warns(RuntimeWarning, match="another machine or release"):
        run("nuts", cases.groups(prior=2 + 1e-7), checkpoint=path)


@pytest.mark.slow(optimised=False)
def test_another_release_may_solve_more_finely_but_not_change_the_posterior(path):
    def model(substeps, start=1.0):
        m = pg.Model()
        rate = m.latent("rate", dist.Uniform(0, 1))
        y = pg.odeint(lambda y, t: -rate * y, start, [0, 1], method="rk4", substeps=substeps)
        m.observe("y", dist.Normal(y[-1], 0.05), 0.8)
        return m

    run("slice", model(1), checkpoint=path)  # which fails at rates above 0.7
    rewrite(path, lambda header: header["origin"].update(software="another"))
    assert_refused(path, "another model", "slice", model(8, start=1.01))
    with pytest.warns(RuntimeWarning, match="another machine or release"):
        run("slice", model(8), checkpoint=path)


@pytest.mark.quick_for("slice")
@pytest.mark.parametrize("name", ["slice", "nested"])
def test_many_data_hide_no_change_from_another_host(name, path):
    def model(prior):
        m = cases.pair(prior=prior)
        m.factor("a million more data", -1e6)
        return m

    run(name, model(2.0), checkpoint=path)
    rewrite(path, lambda header: header["origin"].update(host="another"))
    assert_refused(path, "another model.*a log density was", name, model(2.05))


@pytest.mark.slow(optimised=False)
def test_another_release_may_have_another_filter(path, monkeypatch):
    run("particles", checkpoint=path)
    monkeypatch.setattr(np.random, "PCG64", np.random.PCG64DXSM)  # other keys for the filter
    rewrite(path, lambda header: header["origin"].update(host="another"))
    assert_refused(path, "its filter", "particles")
    rewrite(path, lambda header: header["origin"].update(software="another"))
    assert_refused(path, "its filter", "particles", cases.walk(shock=0.01))
    with pytest.warns(RuntimeWarning, match="another machine or release"):
        run("particles", checkpoint=path)


def test_equal_numbers_are_equal_data():
    plain = np.array([[0.0, np.nan], [2.0, 3.0]])
    forms = plain.astype("f4"), plain.astype(">f8"), np.asfortranarray(plain), -(0 - plain)
    assert {identity.digest(x) for x in forms} == {identity.digest(plain)}
    assert identity.digest(plain.T) != identity.digest(plain)
    assert identity.digest(np.array([True, False])) == identity.digest(np.array([1, 0]))


@pytest.mark.quick_for("nuts")
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_full_disk_costs_neither_the_draws_nor_the_last_state(name, path, monkeypatch):
    sync, room = os.fsync, [None]

    def until_full(descriptor):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop(), sync(descriptor)

    whole = run(name)
    with monkeypatch.context() as patch:
        cases.write_often(patch)
        patch.setattr(os, "fsync", until_full)
        with pytest.warns(RuntimeWarning, match="No space") as caught:
            assert_same(run(name, checkpoint=path), whole)
    assert len(caught) == 1
    assert list(path.parent.iterdir()) == [path]
    assert_same(run(name, checkpoint=path), whole)


@pytest.mark.parametrize("name", ["slice", "nested"])
def test_a_log_on_a_full_disk_costs_no_draws(name, monkeypatch):
    class Full(io.StringIO):
        def write(self, _=""):
            raise OSError(errno.ENOSPC, "No space left on device")

        flush = write

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", Full())
        shown = run(name, progress=True)
    assert_same(shown, run(name))


def test_a_path_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="cannot be written"):
        kept = run("slice", checkpoint=tmp_path / "file" / "checkpoint.npz")
    assert_same(kept, run("slice"))


def test_a_run_that_finds_no_start_leaves_no_file(path):
    with pytest.raises(ValueError, match="found no start"):
        run("slice", wrapped(lambda x: -np.inf), checkpoint=path)
    assert list(path.parent.iterdir()) == []


@pytest.mark.slow(optimised=False)
def test_nothing_of_it_is_imported_until_it_is_used():
    code = "import sys, probgraph; print([x for x in sys.modules if 'inference.checkp' in x])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
