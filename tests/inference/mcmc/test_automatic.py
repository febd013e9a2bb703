"""What `sample` does unasked: centring, summing out, and running to a target."""

import itertools

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from benchmarks.nuts.posteriors import Moments, faults
from probgraph import distributions as dist

pytestmark = pytest.mark.filterwarnings("error::probgraph.SamplingWarning")
EFFECTS = "integrate_effects", "whiten_effects"
Y, SIGMA = np.array([28, 8, -3, 7, -1, 1, 18, 12.0]), np.array([15, 10, 16, 11, 9, 11, 10, 18.0])


def sample(m, **options):
    idata = pg.sample(m, seed=1, progress=False, **options)
    return {name: x.values for name, x in idata["posterior"].data_vars.items()}


def weighted(values, weights):
    mean = np.average(np.broadcast_to(values, weights.shape), weights=weights)
    return Moments(mean, np.sqrt(np.sum(weights * (values - mean) ** 2) / weights.sum()))


@pytest.mark.slow(optimised=False)
def test_neals_funnel_as_written():
    m = pg.Model()
    v = m.latent("v", dist.Normal(0, 3))
    x = m.latent("x", dist.Normal(0, pg.exp(v / 2)), shape=9)
    m.deterministic("z", x[0] * pg.exp(-v / 2))
    for rules in (), EFFECTS:
        assert (
            faults(sample(m, disable_rules=rules), {"v": Moments(0, 3), "z": Moments(0, 1)}) == []
        )
    with pytest.warns(pg.SamplingWarning):
        sample(m, disable_rules=[*EFFECTS, "choose_centring"])


@pytest.mark.filterwarnings(r"ignore:\d of 4000 draws ended in a divergence")
@pytest.mark.quick_for("integrated")
@pytest.mark.parametrize("rules", [(), EFFECTS], ids=["integrated", "centred"])
@pytest.mark.parametrize("sigma", [SIGMA, SIGMA / 100, SIGMA / [1, 1, 1, 1, 100, 100, 100, 100]])
def test_centred_eight_schools_with_weak_strong_and_mixed_data(sigma, rules):
    m = pg.Model()
    mu, tau = m.latent("mu", dist.Normal(0, 5)), m.latent("tau", dist.HalfCauchy(5))
    m.deterministic("log_tau", pg.log(tau))
    m.observe("y", dist.Normal(m.latent("theta", dist.Normal(mu, tau), shape=8), sigma), Y)

    mu, log_tau = np.meshgrid(np.linspace(-25, 30, 200), np.linspace(-14, 6, 600))
    tau = np.exp(log_tau)
    likelihood = stats.norm(mu[..., None], np.hypot(tau[..., None], sigma)).pdf(Y).prod(-1)
    weights = likelihood * stats.norm(0, 5).pdf(mu) * stats.halfcauchy(0, 5).pdf(tau) * tau
    exact = {"mu": weighted(mu, weights), "log_tau": weighted(log_tau, weights)}
    assert faults(sample(m, disable_rules=rules), exact) == []


@pytest.mark.slow(optimised=False)
def test_discrete_latents_are_summed_out_and_drawn_again():
    y, m = np.array([-0.4, 0.9, 2.2]), pg.Model()
    shift = m.latent("shift", dist.Normal(1, 1))
    lucky = m.latent("lucky", dist.Bernoulli(0.3))
    k = m.latent("k", dist.Binomial(2, 0.2 + 0.5 * lucky), shape=2)
    m.observe("y", dist.Normal(pg.stack([0, shift, 3 * shift])[k][[0, 1, 1]], 1), y)
    assert "Summed out: latent 'k'" in m.explain()

    grid = itertools.product(np.linspace(-5, 7, 400), range(2), range(3), range(3))
    shift, lucky, *k = np.array(list(grid)).T
    weights = stats.norm(1, 1).pdf(shift) * stats.bernoulli(0.3).pmf(lucky)
    weights *= stats.binom(2, 0.2 + 0.5 * lucky).pmf(k).prod(0)
    means = np.array([0, 1, 3])[np.int64(k)] * shift
    weights *= stats.norm(means[[0, 1, 1]], 1).pdf(y[:, None]).prod(0)
    draws = sample(m, draws=3000)
    assert draws["k"].dtype == "int64"
    draws["both"] = draws["lucky"] * draws["k"][..., 1]
    values = {"shift": shift, "lucky": lucky, "k[1]": k[0], "k[2]": k[1], "both": lucky * k[1]}
    assert faults(draws, {name: weighted(x, weights) for name, x in values.items()}) == []


@pytest.mark.parametrize("mean", [pg.sum, pg.cumsum, lambda k: k @ np.ones(40)])
def test_many_discrete_entries_that_interact_are_refused(mean):
    m = pg.Model()
    k = m.latent("k", dist.Bernoulli(m.latent("p", dist.Beta(1, 1))), shape=40)
    m.observe("y", dist.Normal(mean(k), 1), np.ones(40))
    with pytest.raises(ValueError, match=r"Latent 'k'.*observed 'y' depends on several"):
        sample(m)


@pytest.mark.slow(optimised=False)
def test_a_run_goes_on_to_the_target_ess():
    m = pg.Model()
    m.latent("x", dist.Gamma(2, 1), shape=2)
    idata = pg.sample(m, draws=200, seed=1, target_ess=5000, progress=False)
    assert 5000 <= pg.summary(idata)["ess_bulk"].min() < 15_000
    length = idata["posterior"].sizes["draw"]
    np.testing.assert_array_equal(idata["posterior"]["x"], sample(m, draws=length)["x"])
    with pytest.warns(pg.SamplingWarning, match="After 20000 draws"):
        pg.sample(m, draws=200, seed=1, target_ess=1e7, progress=False)
