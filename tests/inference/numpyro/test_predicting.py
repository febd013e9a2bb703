"""Predictions from a function that is imported again, with more steps or other rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pandas as pd
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from scipy import stats

import probgraph as pg
from probgraph.inference.results import inference_data
from probgraph.ppl.spec.model_spec import constant_data, outcomes

N = 4000
Y, X = np.array([1.0, 3.0, 2.0, 8.0]), np.array([0.0, 1.0, 2.0, 4.0])


def fit_at(m, **point):
    """A result of `m` whose draws are all one point, so that predictions have closed forms."""
    posterior = {k: np.broadcast_to(x, (1, N, *np.shape(x))) for k, x in point.items()}
    data = {"observed_data": {x.name: x.value for x in outcomes(m)}}
    return inference_data.to_arviz(
        {"posterior": posterior, "constant_data": constant_data(m), **data}
    )


def predicted(m, idata, **options):
    found = pg.sample_predictive(m, idata, seed=1, **options)["posterior_predictive"]
    return {name: x.values[0] for name, x in found.data_vars.items()}


def assert_gaussian(draws, mean, covariance):
    z = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    assert np.abs(z.mean(1)).max() < 4 / N**0.5
    assert np.abs(np.cov(z) - np.eye(len(z))).max() < 4 * (2 / N) ** 0.5


def autoregression(y, future=0):
    rho = sample("rho", nd.Normal())

    def step(last, _):
        now = sample("y", nd.Normal(rho * last))
        return now, now

    with handlers.condition(data={"y": y}):
        _, ys = scan(step, 0.0, None, length=len(y) + future)
    if future:
        deterministic("forecast", ys[-future:])


def local_level(y, future=0, feedback=0.0):
    def step(carry, _):
        level = sample("level", nd.Normal(carry[0] + feedback * carry[1]))
        return (level, sample("y", nd.Normal(level, 0.5))), None

    with handlers.condition(data={"y": y}):
        scan(step, (0.0, 0.0), jnp.arange(len(y) + future))


def test_a_scan_past_its_data_is_fitted_over_them_and_forecasts_the_rest():
    fitted, longer = (pg.from_numpyro(autoregression, Y, future=k) for k in (0, 2))
    exact = stats.norm.logpdf([0.5, *(Y - 0.5 * np.r_[0, Y[:-1]])]).sum()
    assert longer.log_density({"rho": 0.5}) == pytest.approx(exact)
    found = predicted(longer, fit_at(fitted, rho=0.5))
    assert (found["y"][:, :4] == Y).all()
    assert (found["y"][:, 4:] == found["forecast"]).all()
    assert_gaussian(found["forecast"], [4, 2], [[1, 0.5], [0.5, 1.25]])


@pytest.mark.slow(optimised=False)
def test_a_forecast_of_counts_after_a_fit_agrees_with_numpyros():
    def counts(y, future):
        base = sample("base", nd.Gamma(2, 1))

        def step(last, _):
            now = sample("y", nd.Poisson(base + 0.7 * last))
            return now, now

        with handlers.condition(data={"y": y}):
            deterministic("total", scan(step, 0, None, length=len(y) + future)[1][-future:].sum())

    y = Y.astype(int)
    m = pg.from_numpyro(counts, y, 2)
    idata = pg.sample(m, chains=1, draws=N, seed=1, progress=False)
    assert list(idata["posterior"].data_vars) == ["base"]
    ours = predicted(m, idata)["total"]
    predictive = Predictive(counts, {"base": idata["posterior"]["base"].values[0]})
    theirs = np.asarray(predictive(jax.random.key(0), y, 2)["total"])
    assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("feedback", [0.0, 0.25])
def test_the_states_of_a_scan_go_on_from_their_fitted_draws(feedback):
    idata = fit_at(pg.from_numpyro(local_level, Y, 0, feedback), level=X)
    found = predicted(pg.from_numpyro(local_level, Y, 2, feedback), idata)
    assert (found["level"][:, :4] == X).all()
    gain, first = 1 + feedback, 4 + 8 * feedback
    root = np.array([[1, 0.5, 0, 0], [gain, 0.5 * feedback, 1, 0.5]])
    assert_gaussian(found["y"][:, 4:], [first, gain * first], root @ root.T)

    with pytest.raises(ValueError, match="'y' are not those that were fitted"):
        predicted(pg.from_numpyro(local_level, np.r_[Y, 5.0], 2, feedback), idata)


def observed_in_scan(steps, y=None):
    def step(last, datum):
        now = sample("y", nd.Normal(drift + last), obs=datum)
        return now, None

    drift = sample("drift", nd.Normal())
    scan(step, 0.0, y, length=steps)


def whitened_walk(steps, y=None):
    with plate("t", steps):
        sample("y", nd.Normal(jnp.cumsum(sample("z", nd.Normal())), 1e-6), obs=y)


def walk(steps, y=None):
    sample("y", nd.Normal(sample("z", nd.GaussianRandomWalk(1.0, steps)), 1e-6), obs=y)


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize(
    ("model", "point"),
    [(observed_in_scan, {"drift": 0.0}), (whitened_walk, {"z": 2 + 0 * Y}), (walk, {"z": Y})],
)
def test_a_series_that_is_no_longer_observed_goes_on(model, point):
    idata = fit_at(pg.from_numpyro(model, 4, Y), **point)
    assert_gaussian(predicted(pg.from_numpyro(model, 6), idata)["y"][:, 4:], 8, [[1, 1], [1, 2]])


def line(x, y=None, feature=lambda x: x, has_effects=False):
    mean = sample("slope", nd.Normal()) * feature(x)
    with plate("row", len(mean)):
        sample("y", nd.Normal(mean + (sample("u", nd.Normal()) if has_effects else 0)), obs=y)


def test_a_row_keeps_its_effect_only_if_it_is_the_same_row():
    model = functools.partial(line, has_effects=True)
    idata = fit_at(pg.from_numpyro(model, X, Y), slope=2.0, u=Y)
    other = pg.from_numpyro(model, X + 1)
    with pytest.raises(ValueError, match="draws of 'u' belong to the fitted rows"):
        predicted(other, idata, redraw="y")
    assert_gaussian(predicted(other, idata, redraw=["y", "u"])["y"], 2 * X + 2, 2 * np.eye(4))


@pytest.mark.slow(optimised=False)
def test_fitted_rows_may_be_cut_or_followed_and_a_fit_may_lack_its_arguments():
    model = functools.partial(line, has_effects=True)
    idata = fit_at(pg.from_numpyro(model, X, Y), slope=2.0, u=Y)
    more = predicted(pg.from_numpyro(model, np.r_[X, 9]), idata, redraw="y")["y"]
    assert_gaussian(more, np.r_[2 * X + Y, 18], np.diag([1, 1, 1, 1, 2]))
    fewer = predicted(pg.from_numpyro(model, X[:2]), idata, redraw="y")["y"]
    assert_gaussian(fewer, (2 * X + Y)[:2], np.eye(2))

    idata = fit_at(pg.from_numpyro(lambda: model(X, Y)), slope=2.0, u=Y)
    with pytest.raises(ValueError, match="draws of 'u' belong to the fitted rows"):
        predicted(pg.from_numpyro(lambda: model(X + 1)), idata, redraw="y")


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize(
    ("feature", "new"),
    [
        (lambda x: (x - x.mean()) / x.std(), X + 1),
        (lambda x: x - np.mean(x), X[:1]),
        (lambda x: x / x.max(), np.r_[X, 9]),
        (lambda x: x - x[0], X[2:]),
        (lambda x: np.linspace(0, 1, len(x)), np.r_[X, 9]),
    ],
)
def test_a_function_whose_rows_depend_on_each_other_is_refused(feature, new):
    idata = fit_at(pg.from_numpyro(line, X, Y, feature), slope=2.0)
    with pytest.raises(ValueError, match="A row of 'y' depends on the other rows"):
        predicted(pg.from_numpyro(line, new, feature=feature), idata, redraw="y")


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("form", [dict, pd.DataFrame])
def test_new_rows_in_a_table_with_their_count_and_outcomes(form):
    def model(n, table):
        slope = sample("slope", nd.Normal(0, 1 / np.std(table["x"])))
        with plate("row", n):
            sample("y", nd.Normal(slope * np.log1p(np.array(table["x"]))), obs=np.array(table["y"]))

    idata = fit_at(pg.from_numpyro(model, 4, form({"x": X, "y": Y, "id": [*"abcd"]})), slope=2.0)
    assert "argument.table.id" not in idata["constant_data"]
    new = pg.from_numpyro(model, 2, form({"x": [7.0, 5.0], "y": Y[:2], "id": [*"ef"]}))
    assert_gaussian(predicted(new, idata)["y"], 2 * np.log([8, 6]), np.eye(2))


@pytest.mark.slow(optimised=False)
def test_an_intervention_applies_only_to_the_fitted_import():
    m = pg.from_numpyro(autoregression, Y)
    idata = fit_at(m, rho=0.5)
    assert_gaussian(predicted(pg.do(m, {"rho": 1}), idata)["y"], np.r_[0, Y[:-1]], np.eye(4))
    with pytest.raises(ValueError, match="An intervention is on the fitted units"):
        predicted(pg.do(pg.from_numpyro(autoregression, Y, 2), {"rho": 1}), idata)


def test_a_scan_whose_series_do_not_end_together_is_refused():
    def model():
        def step(_, datum):
            return None, sample("a", nd.Normal()) + sample("b", nd.Normal(), obs=datum)

        with handlers.condition(data={"a": Y[:2]}):
            scan(step, None, Y)

    with pytest.raises(ValueError, match="runs past the data of 'a', so 'b' cannot have data"):
        pg.from_numpyro(model)
