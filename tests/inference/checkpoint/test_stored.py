"""Stored checkpoints, which every release must open. They are never to be made again."""

import json
import shutil

import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from tests.inference.checkpoint import cases

FOLDER = cases.STORED / "v1"
SMALL = {
    "nuts": {"draws": 10, "chains": 2},
    "slice": {"draws": 10, "chains": 2},
    "nested": {"live_points": 60, "runs": 2, "target_ess": None},
    "particles": {"draws": 10},
}
LATENTS = {"nuts": "effects", "slice": "means", "nested": "means", "particles": "drift"}
pytestmark = pytest.mark.filterwarnings("ignore:.*another machine or release:RuntimeWarning")


def opened(name, stage, path, model=None, **options):
    path.parent.mkdir(exist_ok=True)
    shutil.copy(FOLDER / f"{name}-{stage}.npz", path)
    return cases.numbers(
        cases.run(name, model, checkpoint=path, seed=None, **SMALL[name] | options)
    )


@pytest.mark.parametrize("name", SMALL)
def test_a_finished_run_gives_the_draws_that_it_gave_then(name, path):
    expected = json.loads((FOLDER / "expected.json").read_text())[name]
    found = opened(name, "finished", path)
    np.testing.assert_allclose(found[LATENTS[name]].ravel()[-20:], expected, 1e-9)
    if name != "nested":
        longer = opened(name, "finished", path, draws=15)[LATENTS[name]]
        np.testing.assert_allclose(longer[:, :10], found[LATENTS[name]], 1e-12)
    with pytest.raises(ValueError, match="another model"):
        opened(name, "finished", path, cases.CASES[name][1](prior=2.1))


@pytest.mark.quick_for("nuts")
@pytest.mark.parametrize("name", SMALL)
def test_a_run_that_was_still_tuning_goes_on_to_the_posterior(name, path):
    if name == "nested":
        found, fresh = opened(name, "early", path), cases.numbers(cases.run(name))
        error = np.hypot(found["log_evidence_error"], fresh["log_evidence_error"])
        assert abs(found["log_evidence"] - fresh["log_evidence"]) < 4 * error
        return
    found = opened(name, "early", path, draws=400)
    fresh = cases.numbers(cases.run(name, draws=400, seed=5))
    # The means of batches of 40 draws are nearly independent.
    batches = [
        x[LATENTS[name]].reshape(-1, 40, x[LATENTS[name]][0, 0].size) for x in (found, fresh)
    ]
    first, second = (x.mean(axis=1) for x in batches)
    error = np.sqrt(first.var(axis=0) / len(first) + second.var(axis=0) / len(second))
    assert (abs(first.mean(axis=0) - second.mean(axis=0)) < 4.5 * error).all()


VERSION_2 = {
    "nuts": ("nuts", {"chains": 2}),
    "hmc": ("hmc", {"chains": 2}),
    "slice": ("slice", {}),
    "vectorized": ("nuts", {"chains": 8, "chain_method": "vectorized"}),
    "chees": ("nuts", {"chains": 8, "sampler": "chees"}),
    "particles": ("particles", {}),
    "nested": ("nested", {"live_points": 60, "runs": 2}),
}


def run_version_2(name, path, draws=10, **options):
    case, own = VERSION_2[name]
    return cases.run(
        case, checkpoint=path, **own, **options, **{"draws": draws} if case != "nested" else {}
    )


def last_values(result):
    """The end of each array of a result."""
    found = cases.numbers(result).items()
    return {k: x.ravel()[-4:].astype(float).tolist() for k, x in found if np.ndim(x)}


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("name", VERSION_2)
def test_files_of_version_2_keep_their_draws_and_go_on(name, tmp_path):
    folder = shutil.copytree(cases.STORED / "v2", tmp_path / "v2")
    expected = json.loads((folder / "expected.json").read_text())[name]
    finished = run_version_2(name, folder / f"{name}-finished.npz")
    found = last_values(finished)
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, 1e-9, err_msg=key)

    resumed = run_version_2(name, folder / f"{name}-early.npz", draws=400)
    if name == "nested":
        error = np.hypot(resumed.log_evidence_error, finished.log_evidence_error)
        assert abs(resumed.log_evidence - finished.log_evidence) < 4 * error
        return
    fresh = run_version_2(name, None, draws=400, seed=5)
    first, second = (pg.summary(x, [LATENTS.get(name, "effects")]) for x in (resumed, fresh))
    error = np.hypot(first["mcse_mean"], second["mcse_mean"])
    assert (abs(first["mean"] - second["mean"]) < 4.5 * error).all()


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("method", ["threads", "vectorized"])
def test_files_of_version_3_keep_their_modes_and_go_on(method, tmp_path):
    """The early file is from the warm-up in the second mode."""
    folder = shutil.copytree(cases.STORED / "v3", tmp_path / "v3")
    expected = json.loads((folder / "expected.json").read_text())[method]

    def run(stage, draws):
        options = {"chains": 2, "chain_method": method, "draws": draws}
        return cases.run(
            "nuts", cases.signs(), checkpoint=folder / f"{method}-{stage}.npz", **options
        )

    found = last_values(run("finished", 10))
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, 1e-9, err_msg=key)
    positive = run("early", 150)["posterior"]["root"].values > 0
    assert abs(positive.mean() - 0.622) < 4 * np.sqrt(0.25 / positive.size)


def run_version_4(path, draws):
    m = pg.Model()
    v, x = m.latent("v", dist.Normal(0, 3)), m.latent("x", dist.Flat())
    m.factor("funnel", dist.Logistic(0, pg.exp(v / 2)).log_prob(x))
    return cases.run("nuts", m, checkpoint=path, chains=2, draws=draws, mode_starts=0)


@pytest.mark.slow(optimised=False)
def test_a_file_of_version_4_keeps_its_halved_steps_and_goes_on(tmp_path):
    folder = shutil.copytree(cases.STORED / "v4", tmp_path / "v4")
    stored = run_version_4(folder / "nuts-finished.npz", 100)
    stats, found = stored["sample_stats"], last_values(stored)
    assert (stats["n_steps"] >= 2 ** stats["tree_depth"]).any()
    for key, values in json.loads((folder / "expected.json").read_text()).items():
        np.testing.assert_allclose(found[key], values, 1e-9, err_msg=key)
    longer = run_version_4(folder / "nuts-finished.npz", 150)["posterior"]["v"].values
    np.testing.assert_allclose(longer[:, :100], stored["posterior"]["v"].values, 1e-12)
    assert longer.shape == (2, 150)


def run_with_effects(name, path, draws):
    """Two crossed factors and a walk, which take a level and a front."""
    m, row = pg.Model(), np.arange(240)
    sd = m.latent("sd", dist.HalfNormal(1), shape=3)
    mean = m.latent("a", dist.Normal(m.latent("mu", dist.Normal()), sd[0]), shape=60)[row % 60]
    mean += sd[1] * m.latent("b", dist.Normal(), shape=7)[row % 7]
    mean += pg.cumsum(sd[2] * m.latent("c", dist.Normal(), shape=30))[row % 60 // 2]
    family = dist.Normal(mean, 1) if name == "integrated" else dist.Poisson(pg.exp(mean))
    m.observe("y", family, row**2 % 11 // 3)
    return cases.run("nuts", m, checkpoint=path, chains=2, draws=draws, mode_starts=0)


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("name", ["integrated", "whitened"])
def test_a_file_with_gaussian_effects_keeps_its_draws_and_goes_on(name, tmp_path):
    """The choice of blocks and the order of elimination decide what its positions mean."""
    folder = shutil.copytree(cases.STORED / "v4", tmp_path / "v4")
    longer = run_with_effects(name, folder / f"{name}.npz", 15)["posterior"]
    for key, values in json.loads((folder / "expected-effects.json").read_text())[name].items():
        np.testing.assert_allclose(longer[key].values[-1, 9], values, 1e-8, err_msg=key)
    assert longer["a"].shape == (2, 15, 60)
