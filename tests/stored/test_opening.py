"""Files that earlier code wrote, which every release must open. They are never to be made again."""

import json
import shutil
from pathlib import Path

import arviz as az
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import probgraph as pg
from probgraph.models.training import load_params
from tests.stored import sources

FOLDER = Path(__file__).parent
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:.*another machine or release:RuntimeWarning")
whole_program = pytest.mark.slow(optimised=False)


@pytest.mark.parametrize("name", ["result-arviz-0.nc", "result-arviz-1.nc"])
def test_a_result_of_either_arviz_opens_and_serves(name):
    idata = az.from_netcdf(FOLDER / name)
    rate, y = idata["posterior"]["rate"].values, idata["observed_data"]["y"]
    assert list(y["town"].values) == ["Ely", "Åre"]
    assert pd.DatetimeIndex(y["date"].values).equals(pd.date_range("2024-03-01", periods=3))
    np.testing.assert_array_equal(y, [[1, 4], [np.nan, 7], [2, 5]])
    mean = rate * idata["constant_data"]["size"].values
    np.testing.assert_allclose(idata["posterior"]["mean"], mean)
    exact = stats.poisson(mean[:, :, None]).logpmf(y.values)[:, :, y.notnull().values]
    np.testing.assert_allclose(idata["log_likelihood"]["y"], exact)
    assert idata["sample_stats"]["diverging"].shape == (2, 20)
    assert (idata.attrs["sampler"], idata.attrs["seed"]) == ("nuts", 1)

    assert pg.summary(idata).loc["rate[Åre]", "mean"] == pytest.approx(rate[..., 1].mean())
    ahead = pg.sample_predictive(sources.model(), idata, seed=1)
    assert ahead["posterior_predictive"]["y"].shape == (2, 20, 3, 2)


@whole_program
@pytest.mark.parametrize("chain_method", ["threads", "vectorized"])
def test_a_run_of_hmc_keeps_its_draws_and_goes_on_to_the_posterior(chain_method, tmp_path):
    name = f"hmc-{chain_method}.npz"
    found = sources.hmc(chain_method, shutil.copy(FOLDER / name, tmp_path), draws=1000)
    np.testing.assert_allclose(
        found["posterior"]["rate"].values[:, 4].ravel(), EXPECTED[name], 1e-9
    )
    table, conjugate = pg.summary(found, ["rate"]), [(2 + 3) / (1 + 2), (2 + 16) / (1 + 7.5)]
    assert (abs(table["mean"] - conjugate) < 4 * table["mcse_mean"]).all()


@whole_program
def test_the_parameters_of_each_network_mean_what_they_meant():
    like = {name: network.init(0) for name, (network, *_) in sources.networks().items()}
    outputs = sources.outputs(load_params(FOLDER / "networks.npz", like))
    assert outputs.keys() == EXPECTED["networks.npz"].keys()
    for name, expected in EXPECTED["networks.npz"].items():
        found = np.concatenate([x.eval().ravel() for x in jax.tree.leaves(outputs[name])])
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def results(folder):
    return json.loads((folder / "run.json").read_text())["results"]


@whole_program
def test_a_sweep_goes_on_from_the_draws_of_its_jobs(succeeds, tmp_path):
    folder = shutil.copytree(FOLDER / "sweep", tmp_path / "sweep")
    succeeds("resume=sweep", "inference.draws=40")
    assert list(pd.read_csv(folder / "comparison.csv")["model"]) == ["sir", "seir"]
    for job in "01":
        posterior = az.from_netcdf(folder / job / "posterior.nc")["posterior"]
        assert posterior["beta"].shape == (2, 40)
        for figure, then in results(FOLDER / "sweep" / job).items():
            if figure.startswith("mean "):
                now = posterior[figure.removeprefix("mean ")].values[:, :30].mean()
                assert now == pytest.approx(then, rel=1e-6), figure


@whole_program
def test_a_comparison_is_made_again_from_its_checkpoints(succeeds, tmp_path):
    folder = shutil.copytree(FOLDER / "compare", tmp_path / "compare")
    succeeds("resume=compare")
    found = pd.read_csv(folder / "comparison.csv", index_col="model")
    for name, then in EXPECTED["compare"].items():
        assert found.loc[name, "log_evidence"] == pytest.approx(then, abs=1e-6)
    assert results(folder) == results(FOLDER / "compare")


@whole_program
def test_an_actor_learner_goes_on(succeeds, tmp_path):
    folder = shutil.copytree(FOLDER / "cartpole", tmp_path / "cartpole")
    assert "Resuming after step 3" in succeeds("resume=cartpole", "task.steps=5")
    history = pd.read_csv(folder / "history.csv")
    assert results(folder)["steps"] == history["step"].max() == 5
    (then,) = history.loc[history["step"] == 3, "return"].dropna()
    assert then == pytest.approx(results(FOLDER / "cartpole")["return"])
