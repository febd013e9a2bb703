"""Vectorized chains against exact answers, on any devices and in either precision."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from benchmarks.nuts.posteriors import Moments
from probgraph import distributions as dist
from tests.inference.mcmc import models
from tests.inference.mcmc.models import assert_right, sample, unchecked

pytestmark = [
    pytest.mark.slow(optimised=False),
    pytest.mark.filterwarnings("error::probgraph.SamplingWarning"),
]
long = pytest.mark.long


def case(*marks, **options):
    return pytest.param(options, marks=marks, id="-".join(map(str, options.values())))


@pytest.mark.parametrize(
    "options",
    [
        case(chains=5, devices=2),
        case(long, chains=7, devices=4, dtype="float32"),
        case(long, chains=3, devices=2, split="data"),
        case(chains=3, devices=4, split="data", dtype="float32"),
        case(long, sampler="hmc", chains=3, devices=4),
        case(sampler="hmc", chains=3, devices=1),
        case(sampler="chees", chains=70, devices=4, dtype="float32"),
        case(long, sampler="chees", chains=70, devices=2, split="data"),
    ],
)
def test_the_posterior_is_right_on_several_devices(options):
    idata = sample(models.logistic(), **options)
    assert_right(idata, models.logistic_exact())
    assert idata["posterior"].sizes["chain"] == options["chains"]
    assert idata.attrs["devices"] == options["devices"]


@pytest.mark.parametrize("sampler", ["nuts", pytest.param("chees", marks=long)])
def test_the_devices_change_a_chain_only_by_rounding(sampler):
    options = {"sampler": sampler, "chains": 5, "warmup": 10}
    one, two = (unchecked(models.logistic(), 20, devices=n, **options) for n in (1, 2))
    np.testing.assert_allclose(one["posterior"]["a"], two["posterior"]["a"], 1e-6)


def test_float32_reports_the_whole_log_density():
    options = {"chains": 3, "devices": 4, "split": "data", "dtype": "float32"}
    idata = unchecked(models.logistic(), 50, **options)
    exact = models.logistic_log_density(*(idata["posterior"][name].values for name in "ab"))
    np.testing.assert_allclose(idata["sample_stats"]["lp"], exact, atol=1e-3)


def test_float32_warns_when_rounding_spoils_the_acceptance_step():
    m = pg.Model()
    m.latent("x", dist.Normal(1e6, 0.1))
    with pytest.warns(pg.SamplingWarning) as caught:
        sample(m, 50, sampler="chees", chains=16, warmup=60, dtype="float32", metric="diagonal")
    assert any("In float32" in str(each.message) for each in caught)


@pytest.mark.filterwarnings(r"ignore:\d of \d+ draws ended in a divergence")
@pytest.mark.parametrize(
    "options", [case(long, chains=1024, draws=25), case(sampler="chees", chains=1024, draws=25)]
)
def test_centred_schools_are_right_from_many_short_chains(options):
    options = options | {"disable_rules": ["integrate_effects", "whiten_effects"]}
    assert_right(sample(models.schools(), **options), models.schools_exact())


@pytest.mark.parametrize("sampler", ["nuts", "chees"])
@long
def test_a_funnel_is_right_as_it_is_written(sampler):
    m = pg.Model()
    m.latent("x", dist.Normal(0, pg.exp(m.latent("v", dist.Normal(0, 3)) / 2)), shape=9)
    idata = sample(m, sampler=sampler, var_names=["v"])
    assert_right(idata, {"v": Moments(0, 3)})
    thinned = idata["posterior"]["v"].values[:, ::10].ravel()
    assert stats.kstest(thinned, stats.norm(0, 3).cdf).pvalue > 1e-3


@pytest.mark.parametrize("options", [case(chains=6, devices=4), case(long, sampler="chees")])
def test_a_recurrence_is_right(options):
    assert_right(sample(models.growth(), **options), models.growth_exact())


def ridge(size=40):
    m = pg.Model()
    scales = np.logspace(-2, 2, size)
    covariance = (0.99 + 0.01 * np.eye(size)) * np.outer(scales, scales)
    m.latent("x", dist.MultivariateNormal(scales, covariance_matrix=covariance))
    return m, {f"x[{i + 1}]": Moments(scales[i], scales[i]) for i in (0, size // 2, size - 1)}


@long
def test_vectorized_chains_learn_a_metric_with_directions():
    model, exact = ridge()
    idata = sample(model, 200, chains=16)
    assert_right(idata, exact)
    assert idata.attrs["metric_rank"] > 0
    assert idata["sample_stats"]["n_steps"].mean() < 12  # a diagonal needs about 100


def test_chees_lengthens_its_trajectories_to_the_widest_direction():
    m, scales = pg.Model(), np.array([10.0, 1.0, 1.0])
    m.latent("x", dist.Normal(0, scales))
    idata = sample(m, sampler="chees", metric="unit", warmup=300)
    assert_right(idata, {"x[1]": Moments(0, 10), "x[2]": Moments(0, 1)})
    # The mean of sin^2(t / 10) over times up to T is greatest at 22.5.
    assert 15 < idata.attrs["trajectory_length"] < 30
