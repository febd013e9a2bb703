"""Stopping vectorized chains and going on. The files of format 1 are never to be made again."""

import json
import shutil

import numpy as np
import pytest

from probgraph.inference.checkpoint import CheckpointError
from tests.inference.checkpoint import cases
from tests.inference.mcmc import models
from tests.inference.mcmc.models import assert_right, unchecked

FOLDER = cases.STORED / "v1"
RUNS = {"lanes": {"chains": 12}, "chees": {"sampler": "chees", "chains": 12, "dtype": "float32"}}
pytestmark = [
    pytest.mark.slow(optimised=False),
    pytest.mark.filterwarnings("ignore:.*another machine or release:RuntimeWarning"),
]
either = pytest.mark.parametrize("name", RUNS)


def run(name, draws=60, model=models.schools, **options):
    return unchecked(model(), draws, **RUNS[name] | options)


@pytest.mark.ci_for("lanes")
@either
def test_a_run_that_is_stopped_anywhere_goes_on_to_the_same_draws(name, tmp_path, monkeypatch):
    whole = run(name)
    with monkeypatch.context() as patch:
        counter = models.stop_at(patch, None)
        cases.assert_same(run(name), whole)  # so the chunks change nothing
    chunks = next(counter)
    for moment in [*range(1, chunks - 2, chunks // 3), chunks - 3]:
        path, stopped = tmp_path / f"{moment}.npz", None
        with monkeypatch.context() as patch:
            models.stop_at(patch, moment)
            try:
                stopped = run(name, checkpoint=path)
            except KeyboardInterrupt:
                assert moment < chunks - 3
        if stopped is not None:
            mu = stopped["posterior"]["mu"].values
            assert stopped.attrs["interrupted"]
            assert 0 < mu.shape[1] < 60
            np.testing.assert_array_equal(mu, whole["posterior"]["mu"][:, : mu.shape[1]])
        cases.assert_same(run(name, checkpoint=path), whole)


@either
def test_a_finished_run_is_extended_or_cut_to_the_draws_of_an_unbroken_one(name, tmp_path):
    for draws in 20, 60, 30:
        found = run(name, draws, checkpoint=tmp_path / "run.npz")
        if draws > 20:
            cases.assert_same(found, run(name, draws))


def stored(name, stage, folder):
    return {"checkpoint": shutil.copy(FOLDER / f"{name}-{stage}.npz", folder), "seed": None}


@either
def test_stored_runs_open_and_go_on_to_the_posterior(name, tmp_path):
    expected = json.loads((FOLDER / "expected-lanes.json").read_text())[name]
    finished = run(name, 5, **stored(name, "finished", tmp_path))
    np.testing.assert_allclose(finished["posterior"]["tau"][:, -1], expected, 1e-9)
    assert_right(run(name, 400, **stored(name, "early", tmp_path)), models.schools_exact())


@pytest.mark.ci_for("chains")
@pytest.mark.parametrize("split", ["chains", "data"])
def test_a_run_goes_on_with_another_number_of_devices(split, tmp_path):
    options = {"chains": 5, "checkpoint": tmp_path / "run.npz"}
    first = unchecked(models.logistic(), 10, devices=1, **options)["posterior"]["a"]
    longer = unchecked(models.logistic(), 1000, devices=2, split=split, **options)
    np.testing.assert_array_equal(longer["posterior"]["a"][:, :10], first)
    assert_right(longer, models.logistic_exact())


def test_another_kind_of_run_is_refused(tmp_path):
    options = stored("lanes", "finished", tmp_path)
    with pytest.raises(
        CheckpointError, match="a run of 'vectorized nuts', and this is one of 'nuts'"
    ):
        run("lanes", chain_method="threads", **options)
    with pytest.raises(CheckpointError, match="dtype was 'float64'"):
        run("lanes", dtype="float32", **options)
