import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results import inference_data, posteriors
from tests.ppl.density.test_pointwise import terms

QUIET = {"seed": 1, "progress": False, "log_likelihood": True}
pytestmark = pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")


def elpd(idata):
    import arviz

    found = arviz.loo(idata, pointwise=True)
    return found.loo_i if inference_data.is_legacy() else found.elpd_i, found.pareto_k


def with_draws(**draws):
    return inference_data.to_arviz({"posterior": draws})


def test_compute_log_likelihood_adds_or_replaces_the_group():
    m, y = pg.Model(coords={"row": list("abc")}), np.array([0.5, 1.0, 3.0])
    mu = m.latent("mu", dist.Normal(), dims="row")
    m.observe("y", dist.MultivariateNormal(mu.mean(), np.eye(3) + 1), y, dims="row")
    m.observe("w", dist.Normal(mu[0] - mu[1]), 1.0)
    draws = np.random.default_rng(0).normal(size=(2, 6, 3))
    idata = inference_data.to_arviz(
        {"posterior": {"mu": draws[..., ::-1]}}, dims={"mu": ["row"]}, coords={"row": list("cba")}
    ).sel(draw=[1, 4])
    mean = draws[:, [1, 4]].mean(-1, keepdims=True)
    assert pg.compute_log_likelihood(m, idata, var_names="y") is idata
    group = idata["log_likelihood"]
    assert list(group.data_vars) == ["y"]
    assert not group.attrs["is_joint"]
    assert group["y"]["draw"].values.tolist() == [1, 4]
    assert group["y"].dims[-1] == "row"
    exact = stats.norm.logpdf(y, (mean + y.sum() - y) / 3, (4 / 3) ** 0.5)
    np.testing.assert_allclose(group["y"], exact)
    group = pg.compute_log_likelihood(m, idata, joint=True)["log_likelihood"]
    assert group.attrs["is_joint"]
    np.testing.assert_allclose(group["y"], stats.multivariate_normal(y, np.eye(3) + 1).logpdf(mean))
    np.testing.assert_allclose(group["w"], stats.norm.logpdf(1, draws[:, [1, 4]] @ [1, -1, 0]))


@pytest.mark.slow(optimised=False)
@pytest.mark.filterwarnings("error::UserWarning")
def test_mismatched_replicates_give_a_warning():
    m, idata = pg.Model(), with_draws(s=[[0.5, 1.0]])
    s = m.latent("s", dist.HalfNormal(1))
    m.observe("walk", dist.GaussianRandomWalk(s, 3), [0.0, 1.0, 3.0])
    m.observe("plain", dist.Normal(0, s), [0.0, 1.0])
    pg.compute_log_likelihood(m, idata, replicates=True, seed=1)
    with pytest.warns(UserWarning, match="'walk'.*replicates=True") as caught:
        idata["posterior_predictive"]["walk"] = pg.sample_predictive(m, idata, seed=1)[
            "posterior_predictive"
        ]["walk"]
    assert not any("'plain'" in str(x.message) for x in caught)
    with pytest.warns(UserWarning, match="'walk'"):
        pg.compute_log_likelihood(m, idata)
    pg.compute_log_likelihood(m, idata, joint=True)


def test_what_cannot_be_scored_is_refused():
    m = pg.Model()
    mu = m.latent("mu", dist.Normal())
    with pytest.raises(ValueError, match="no observed variable"):
        pg.compute_log_likelihood(m, with_draws(mu=np.zeros((1, 2))))
    m.observe("y", dist.Normal(mu), 1.0)
    for idata, message in [
        (with_draws(), "a posterior group"),
        (with_draws(other=np.zeros((1, 2))), "has no 'mu'"),
        (with_draws(mu=np.zeros((1, 2, 3))), r"has shape \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            pg.compute_log_likelihood(m, idata)


def test_only_the_named_latents_are_read_and_not_copied():
    m, draws = pg.Model(), np.zeros((2, 3, 4))
    m.latent("a", dist.Normal(), shape=4, dims="row")
    m.latent("b", dist.Normal())
    idata = inference_data.to_arviz({"posterior": {"a": draws, "b": draws}}, dims={"a": ["row"]})
    (rows,) = posteriors.latent_draws(m, idata, ["a"]).values()
    assert rows.shape == (6, 4)
    assert np.shares_memory(rows, draws)


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("shape", [(30,), (10, 3)])
def test_with_gaps_arviz_gives_a_value_for_each_datum(shape, tmp_path):
    import arviz

    m, y = pg.Model(), np.random.default_rng(0).normal(size=shape)
    y.flat[[1, 7]] = np.nan
    m.observe("y", dist.Normal(m.latent("mu", dist.Normal())), y, dims=("row", "column")[: y.ndim])
    idata = pg.sample(m, **QUIET)
    idata.to_netcdf(tmp_path / "fit.nc")
    idata, seen = arviz.from_netcdf(tmp_path / "fit.nc"), y[~np.isnan(y)]
    drawn = pg.sample_predictive(m, idata, seed=1)
    assert drawn["predictions"]["y"].shape[2:] == shape
    inference_data.set_variable(idata, "posterior_predictive", drawn["posterior_predictive"]["y"])
    exact = stats.norm((seen.sum() - seen) / 28, (29 / 28) ** 0.5)
    for _ in "as sampled", "computed again":
        np.testing.assert_allclose(elpd(idata)[0], exact.logpdf(seen), atol=0.06)
        pit = (
            arviz.loo_pit(idata, y="y") if inference_data.is_legacy() else arviz.loo_pit(idata)["y"]
        )
        np.testing.assert_allclose(pit, exact.cdf(seen), atol=4 * 0.5 / 3000**0.5)
        if not inference_data.is_legacy():
            np.testing.assert_allclose(arviz.loo_expectations(idata)[0], exact.mean(), atol=0.08)
        pg.compute_log_likelihood(m, idata)


def labelled(m, y):
    k = m.latent("k", dist.Bernoulli(0.3))
    z = m.latent("z", dist.Bernoulli(0.2 + 0.6 * k), shape=len(y))
    return dist.Normal(3.0 * z + k)


REPLICATED = {
    "effects": lambda m, y: dist.Normal(m.latent("u", dist.Laplace(), shape=len(y))),
    "process": lambda m, y: dist.Normal(pg.cumsum(m.latent("u", dist.Normal(), shape=len(y)))),
    "labels": labelled,
    "series": lambda m, y: dist.AR([0.8], steps=len(y) - 1),
    "hidden markov": lambda m, y: dist.HiddenMarkovModel(
        [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], dist.Normal([0, 3]), len(y)
    ),
}


@pytest.mark.slow(optimised=False)
def test_replicates_follow_the_density_that_their_terms_have():
    """Each model's distribution function at y[2] is found from its terms over a grid of y[2]."""
    y, count = np.array([0.5, np.nan, 1.0, 3.0, 2.5]), 4000
    nodes, weights = np.polynomial.legendre.leggauss(7)  # over -5 to 1
    for name, family in REPLICATED.items():

        def model(value, family=family):
            m, data = pg.Model(), np.where(np.arange(5) == 2, value, y)
            m.observe("y", family(m, data), data)
            return m

        idata = with_draws(u=np.full((1, count, 5), 0.4))
        pg.compute_log_likelihood(model(1.0), idata, replicates=True, seed=1)
        drawn = idata["posterior_predictive"]["y"].sel(y_observed=2)
        density = np.exp([terms(model(x), u=np.full(5, 0.4))["y"][1] for x in 3 * nodes - 2])
        error = 4 * 0.5 / count**0.5
        assert (drawn < 1).mean() == pytest.approx(3 * weights @ density, abs=error), name


@pytest.mark.slow(optimised=False)
def test_discrete_labels_give_the_same_loo_as_a_mixture():
    rng = np.random.default_rng(0)
    y = rng.normal(np.where(rng.random(272) < 0.35, -1.5, 1.5))
    labelled, mixed = pg.Model(), pg.Model()
    mu = labelled.latent("mu", dist.Normal([-2, 2]), support=dist.constraints.ordered_vector)
    z = labelled.latent("z", dist.Categorical([0.35, 0.65]), shape=272)
    labelled.observe("y", dist.Normal(mu[z]), y)
    mu = mixed.latent("mu", dist.Normal([-2, 2]), support=dist.constraints.ordered_vector)
    mixed.observe("y", dist.Mixture(dist.Categorical([0.35, 0.65]), dist.Normal(mu)), y)
    idata = pg.sample(labelled, 500, chains=2, **QUIET)
    found = elpd(idata)[0]
    np.testing.assert_allclose(found, elpd(pg.compute_log_likelihood(mixed, idata))[0], 1e-9)


@pytest.mark.slow(optimised=False)
def test_row_effects_leave_no_high_pareto_k_even_if_they_are_not_kept():
    rng, m = np.random.default_rng(0), pg.Model()
    y = rng.poisson(np.exp(rng.normal(2, 1, 40)))
    mu, s = m.latent("mu", dist.Normal(0, 5)), m.latent("s", dist.HalfNormal())
    m.observe("y", dist.Poisson(pg.exp(mu + s * m.latent("z", dist.Normal(), shape=40))), y)
    idata = pg.sample(m, chains=2, var_names=["mu", "s"], target_accept=0.9, **QUIET)
    assert elpd(idata)[1].max() < 0.7
    mu, s = (idata["posterior"][name].values[1, -1] for name in ("mu", "s"))
    eta = np.linspace(-10, 10, 4001)[:, None]
    logs = stats.norm.logpdf(eta, mu, s) + stats.poisson.logpmf(y, np.exp(eta))
    exact = special.logsumexp(logs, 0) + np.log(0.005)
    np.testing.assert_allclose(idata["log_likelihood"]["y"][1, -1], exact, 0, 1e-6)


@pytest.mark.slow(optimised=False)
def test_loo_works_with_constant_terms():
    m, y = pg.Model(), np.array([0.3, -1, 2])
    m.observe("y", dist.Normal(m.latent("u", dist.Normal(), shape=3)), y)
    found, k = elpd(pg.laplace(m, 1000, seed=1, log_likelihood=True))
    np.testing.assert_allclose(found, stats.norm.logpdf(y, 0, 2**0.5), 0, 1e-6)
    assert k.max() < 0.5
