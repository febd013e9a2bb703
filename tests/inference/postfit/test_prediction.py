"""Prior and posterior simulation, against exact conditionals. The posteriors are made by hand."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.distributions import constraints
from probgraph.inference.results.inference_data import to_arviz
from probgraph.ppl.spec.model_spec import spec_of

SIZE = (2, 1000)
NOISE = np.random.default_rng(0).normal(size=(*SIZE, 5))


def posterior(**arrays):
    return to_arviz({"posterior": arrays})


def predict(m, idata, **options):
    result = pg.sample_predictive(m, idata, seed=1, **options)
    group = result["posterior_predictive"]
    return {name: group[name].to_numpy() for name in group.data_vars}, result


def assert_follows(draws, distribution=stats.norm):
    assert stats.kstest(np.ravel(draws), distribution.cdf).pvalue > 1e-4


def schools():
    m = pg.Model(coords={"school": ["a", "b", "c"]})
    mu = m.latent("mu", dist.Normal())
    theta = m.latent("theta", dist.Normal(mu, 2), dims="school")
    m.deterministic("best", pg.max(theta))
    school = m.data("which", [0, 1, 2, 2])
    m.observe("y", dist.Normal(theta[school], 0.5), [1, np.nan, 0, 2])
    return m


FITTED = {"mu": 5 + NOISE[..., 0], "theta": 10 * NOISE[..., 1:4]}


def test_prior_draws_have_the_right_distribution():
    m = schools()
    m.latent("count", dist.Poisson(3))
    result = pg.sample_prior(m, draws=2000, seed=1)
    prior, y = result["prior"], result["prior_predictive"]["y"].to_numpy()
    assert (prior["theta"].dims, y.shape) == (("chain", "draw", "school"), (1, 2000, 4))
    assert_follows(prior["mu"])
    assert_follows((prior["theta"] - prior["mu"]) / 2)
    assert_follows((y - prior["theta"].to_numpy()[..., [0, 1, 2, 2]]) / 0.5)
    np.testing.assert_array_equal(prior["best"], prior["theta"].max("school"))
    assert prior["count"].dtype == np.int64


def test_replicates_fill_gaps_and_follow_the_seed():
    m, idata = schools(), posterior(**FITTED)
    first, result = predict(m, idata)
    assert_follows((first["y"] - FITTED["theta"][..., [0, 1, 2, 2]]) / 0.5)
    assert (result.attrs["reused"], result.attrs["drawn"]) == (["mu", "theta"], ["y"])
    assert "posterior_predictive" not in idata
    np.testing.assert_array_equal(predict(m, idata)[0]["y"], first["y"])


def test_groups_are_matched_by_label(tmp_path):
    new = {"coords": {"school": ["new", "c", "a"]}, "data": {"which": [0, 1]}}
    found, result = predict(schools(), posterior(**FITTED), **new)
    np.testing.assert_array_equal(found["theta"][..., 1:], FITTED["theta"][..., [2, 0]])
    assert_follows((found["theta"][..., 0] - FITTED["mu"]) / 2)
    assert_follows((found["y"] - found["theta"][..., :2]) / 0.5)
    assert result["posterior_predictive"]["school"].to_numpy().tolist() == ["new", "c", "a"]
    assert (result.attrs["reused"], result.attrs["extended"]) == (["mu"], ["theta"])
    result.to_netcdf(str(tmp_path / "result.nc"))


@pytest.mark.slow
def test_a_latent_whose_prior_has_changed_is_drawn_afresh():
    m = pg.Model()
    x = m.data("x", [1.0, 2, 3])
    effect = m.latent("effect", dist.Normal(m.latent("mu", dist.Normal()) * x))
    m.latent("noise", dist.Normal(), shape=x.shape)
    m.observe("y", dist.Normal(effect), [0, 0, 0])
    idata = posterior(mu=FITTED["mu"], effect=FITTED["theta"], noise=FITTED["theta"])
    found, result = predict(m, idata, data={"x": [5, 6]})
    assert result.attrs["drawn"] == ["effect", "noise", "y"]
    assert_follows(found["effect"] - FITTED["mu"][..., None] * [5, 6])


def derived_walk(steps):
    def step(x, _, rng):
        x = x + rng.normal()
        return x, pg.exp(x)

    return dist.Derived(lambda rng: pg.log(pg.loop(lambda *a: step(*a, rng), 0.0, length=steps)[1]))


WALKS = {
    "family": lambda steps: dist.GaussianRandomWalk(1.0, steps),
    "cumsum": lambda steps: dist.Derived(lambda rng: pg.cumsum(rng.normal(size=steps))),
    "loop": derived_walk,
}


@pytest.mark.quick_for("loop")
@pytest.mark.parametrize("name", ["loop", "family", "cumsum"])
def test_a_longer_horizon_goes_on_from_the_fitted_path(name):
    m = pg.Model()
    steps = m.data("steps", 3)
    m.latent("level", WALKS[name](steps))
    m.observe("y", WALKS[name](steps), [10, 20, 30])
    found, result = predict(m, posterior(level=FITTED["theta"]), data={"steps": 6})
    np.testing.assert_allclose(found["level"][..., :3], FITTED["theta"])
    assert_follows(np.diff(found["level"][..., 2:]))
    assert_follows(np.diff(found["y"][..., 3:], prepend=30))
    assert result.attrs["extended"] == ["level", "y"]


@pytest.mark.slow
def test_gaps_in_a_gaussian_vector_are_drawn_given_the_rest():
    m = pg.Model()
    mean = m.latent("mu", dist.Normal()) * np.ones(2)
    m.observe("y", dist.MultivariateNormal(mean, np.array([[1, 0.8], [0.8, 1]])), [9, np.nan])
    mu = FITTED["mu"]
    y = predict(m, posterior(mu=mu))[0]["y"]
    assert_follows(y[..., 0] - mu)
    assert_follows((y[..., 1] - mu - 0.8 * (9 - mu)) / 0.6)


@pytest.mark.slow
def test_prior_draws_respect_the_support():
    m = pg.Model()
    m.latent("half", dist.Normal(), support=constraints.positive)
    m.latent("box", dist.Flat(), support=constraints.unit_interval)
    m.latent("alike", dist.Uniform(), shape=3, support=constraints.ordered_vector)
    m.latent(
        "unlike", dist.Normal(np.array([1.0, 0]), np.sqrt(0.5)), support=constraints.ordered_vector
    )
    m.factor("penalty", m["half"])
    with pytest.warns(UserWarning, match="no account of factor 'penalty'"):
        prior = pg.sample_prior(m, 2000, seed=1)["prior"]
    assert_follows(prior["half"], stats.halfnorm)
    assert_follows(prior["box"], stats.uniform)
    assert_follows(prior["alike"][..., 0], stats.beta(1, 3))
    assert_follows(np.diff(prior["unlike"]), stats.truncnorm(1, np.inf, -1))


REFUSED = {
    "no data named 'x'": {"data": {"x": 1}},
    "no dimension 'class'": {"coords": {"class": [1]}},
    "Data 'which': The new value is NaN": {"data": {"which": [0, np.nan]}},
    "Data 'which': Its shape was": {"data": {"which": [[0]]}},
    "index 3 is out of range": {"data": {"which": [3]}},
    "var_names must be": {"var_names": ["z"]},
    "The posterior has no 'theta'": {"idata": posterior(mu=FITTED["mu"])},
    "The posterior of 'theta' has shape": {"idata": posterior(theta=NOISE)},
    "with a posterior group": {"idata": FITTED},
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_prediction_arguments_are_refused(message):
    with pytest.raises((ValueError, IndexError), match=message):
        pg.sample_predictive(schools(), **{"idata": posterior(**FITTED), **REFUSED[message]})


def test_an_improper_prior_is_refused():
    m = pg.Model()
    m.latent("x", dist.Flat())
    with pytest.raises(ValueError, match="Latent 'x': Its prior is improper"):
        pg.sample_prior(m)


def test_fitted_positions_index_fitted_labels_and_new_positions_new_labels():
    m = pg.Model(coords={"group": ["a", "b"]})
    theta = m.latent("theta", dist.Normal(), dims="group")
    m.observe("y", dist.Normal(theta[m.data("index", [0, 1, 1])], 1e-6), [0, 1, 1])
    idata = posterior(theta=np.array([[[-5.0, 5]]]))
    moved = ["b", "a"]
    for labels, data in [(moved, None), (moved, {"index": [1, 0, 0]}), (["a", "b", "c"], None)]:
        new = pg.sample_predictive(m, idata, data=data, coords={"group": labels}, seed=0)
        np.testing.assert_allclose(new["posterior_predictive"]["y"][0, 0], [-5, 5, 5], atol=1e-4)


def test_a_latent_can_be_redrawn_on_the_same_data():
    drawn, result = predict(schools(), posterior(mu=FITTED["mu"]), redraw="theta")
    assert_follows((drawn["theta"] - FITTED["mu"][..., None]) / 2)
    assert (result.attrs["reused"], result.attrs["drawn"]) == (["mu"], ["theta", "y"])
    with pytest.raises(ValueError, match="redraw has 'y', but the latents are"):
        predict(schools(), posterior(**FITTED), redraw="y")


def test_a_mask_redraws_only_its_entries():
    drawn, result = predict(schools(), posterior(**FITTED), redraw={"theta": [False, True, False]})
    np.testing.assert_array_equal(drawn["theta"][..., ::2], FITTED["theta"][..., ::2])
    assert_follows((drawn["theta"][..., 1] - FITTED["mu"]) / 2)
    assert result.attrs["extended"] == ["theta"]
    for mask in [True, False], [0, 1, 0]:
        with pytest.raises(ValueError, match=r"redraw needs booleans of shape \(3,\) for 'theta'"):
            predict(schools(), posterior(**FITTED), redraw={"theta": mask})


def test_an_imported_model_refuses_a_redraw_mask():
    m = schools()
    spec_of(m).match_fit = lambda model, idata, redraw, seed: (model, idata, [])
    with pytest.raises(TypeError, match="redraws whole latents"):
        predict(m, posterior(**FITTED), redraw={"theta": [False, True, False]})


def test_a_request_beyond_memory_is_refused_before_it_is_compiled():
    m = pg.Model()
    m.latent("wide", dist.Normal(m.latent("mu", dist.Normal())), shape=10**6)
    with pytest.raises(MemoryError, match=r"100,000,000 draws .* 'wide'.* var_names"):
        pg.sample_prior(m, 10**8)


def test_draws_in_several_batches_each_get_their_own_latent_and_noise(monkeypatch):
    monkeypatch.setattr("probgraph.inference.results.posteriors._BATCH_ENTRIES", 300)
    m = pg.Model()
    m.observe("y", dist.Normal(m.latent("mu", dist.Normal(0, 100)), 1), 0.0)
    mu = 100 * NOISE[..., 0]
    noise = predict(m, posterior(mu=mu))[0]["y"] - mu
    assert_follows(noise)
    assert len(np.unique(noise.round(9))) == noise.size
