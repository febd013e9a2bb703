"""`do` and marginal effects, against what follows from the equations."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results import inference_data

AGE, TREATED = np.array([20.0, 30, 40, 70]), np.array([0, 0, 1, 1])
UNITS = np.array([1.0, -2, 3, 0])


def fit(draws=2, constant=None, **values):
    arrays = {name: np.broadcast_to(x, (1, draws, *np.shape(x))) for name, x in values.items()}
    return inference_data.to_arviz({"posterior": arrays, "constant_data": constant or {}})


def predict(m, idata, name="y", **options):
    found = pg.sample_predictive(m, idata, seed=1, var_names=name, **options)
    return found["posterior_predictive"][name].to_numpy()[0]


def trial(mediator=None):
    """The treatment is observed, and centred. It adds b to y, and a mediator a unit's own noise."""
    m = pg.Model(coords={"row": list("pqrs")})
    age = m.data("age", AGE, dims="row")
    treated = m.observe("T", dist.Bernoulli(logits=age / 40 - 1), TREATED, dims="row")
    mean = (
        m.latent("b", dist.Normal()) * (treated - treated.mean()) + (age - age.mean()) / age.std()
    )
    if mediator == "centred":
        mean += m.latent("M", dist.Normal(treated, 2), dims="row") - treated
    elif mediator == "whitened":
        mean += 2 * m.latent("z", dist.Normal(), dims="row")
    elif mediator == "imputed":
        values = np.where([0, 1, 0, 0], np.nan, TREATED + 2 * UNITS)
        mean += m.impute("M", dist.Normal(treated, 2), values, dims="row") - treated
    elif mediator == "observed":  # its data are whole numbers, and its draws are not
        mean += m.observe("M", dist.Normal(treated - 1e-8, 1e-9), TREATED, dims="row") - treated
    m.observe("y", dist.Normal(mean, 1e-9), np.zeros(4), dims="row")
    return m


BASE = (AGE - AGE.mean()) / AGE.std()


@pytest.mark.parametrize("mediator", [None, "centred", "whitened", "imputed", "observed"])
def test_a_treatment_is_set_for_the_same_units(mediator):
    m, idata = trial(mediator), fit(b=2.0, z=UNITS, M=TREATED + 2 * UNITS, M_missing=[-4.0])
    own = 2 * UNITS * (mediator in ("centred", "whitened", "imputed"))
    for value, effect in (1, 1), (0, -1):
        found = predict(pg.do(m, {"T": value}), idata)
        np.testing.assert_allclose(found[0], BASE + own + effect, atol=1e-6)


def test_an_observed_treatment_keeps_its_data_and_is_refused_in_new_data():
    m, idata = trial(), fit(b=2.0)
    np.testing.assert_allclose(predict(m, idata)[0], BASE + 2 * TREATED - 1, atol=1e-6)
    for data in {"T": np.ones(4)}, {"T": np.zeros(4), "age": AGE}, {"b": 1.0}:
        with pytest.raises(ValueError, match=r"pg\.do"):
            predict(m, idata, data=data)
    with pytest.raises(ValueError, match=r"set by pg\.do and given in data="):
        predict(pg.do(m, {"T": 1}), idata, data={"T": TREATED})


def test_new_cases_take_a_treatment_from_do_or_from_their_data():
    m, idata = trial(), fit(b=2.0)
    cases = pd.DataFrame({"age": [40.0, 40], "T": [1, 0]}, ["u", "v"])
    np.testing.assert_allclose(predict(m, idata, data=cases)[0], [1, -1], atol=1e-6)
    np.testing.assert_allclose(
        predict(pg.do(m, {"T": 0}), idata, data=cases[["age"]])[0], -1, atol=1e-6
    )


def test_data_and_latents_are_set_by_formula_by_label_and_in_turn():
    m = trial()
    other = pg.do(
        pg.do(m, {"age": m["age"] + 10, "b": 4}), {"T": pd.Series([1, 0, 0, 0], list("srqp"))}
    )
    expected = BASE + 10 / AGE.std() + 4 * (np.array([0, 0, 0, 1]) - 0.5)
    np.testing.assert_allclose(predict(other, fit(b=2.0))[0], expected, atol=1e-6)
    prior = pg.sample_prior(other, 2, seed=1)["prior_predictive"]
    np.testing.assert_allclose(prior["y"][0, 0], expected, atol=1e-6)
    np.testing.assert_allclose(predict(m, fit(b=2.0))[0], BASE + 2 * TREATED - 1, atol=1e-6)


@pytest.mark.parametrize("name", ["T", "M"])
def test_a_centred_mediator_keeps_its_fitted_mean(name):
    m = pg.Model()
    mediator = m.latent("M", dist.Normal(m.data("T", 1.0 * TREATED), 1))
    m.deterministic("y", mediator - mediator.mean())
    found = predict(pg.do(m, {name: {"T": TREATED, "M": UNITS}[name] + 3}), fit(M=UNITS))
    np.testing.assert_allclose(found[0], UNITS - UNITS.mean() + 3)


@pytest.mark.parametrize("is_whitened", [False, True])
def test_the_input_of_a_gaussian_process_cannot_be_set(is_whitened):
    m = pg.Model()
    x = m.data("x", UNITS)
    covariance = pg.exp(-((x[:, None] - x) ** 2)) + 0.01 * pg.eye(x.shape[0])
    if is_whitened:
        f = pg.linalg.cholesky(covariance) @ m.latent("z", dist.Normal(), shape=x.shape)
    m.observe(
        "y", dist.Normal(f, 1) if is_whitened else dist.MultivariateNormal(0, covariance), AGE
    )
    with pytest.raises(ValueError, match="covariance of the rows reads 'x'"):
        predict(pg.do(m, {"x": UNITS + 1}), fit(z=UNITS))
    with pytest.raises(ValueError, match="covariance of the rows reads 'x'"):
        pg.marginal_effect(m, fit(z=UNITS), "y", "x")


def hierarchy():
    m = pg.Model()
    mu, tau = m.latent("mu", dist.Normal()), m.latent("tau", dist.HalfNormal())
    m.observe("y", dist.Normal(m.latent("theta", dist.Normal(mu, tau), shape=4), 1), UNITS)
    return m


def test_do_drops_the_term_of_a_variable_that_it_sets():
    found = pg.do(hierarchy(), {"tau": 2}).log_density({"mu": 0.5, "theta": UNITS + 1})
    terms = stats.norm.logpdf([0.5, 1, 1, 1, 1]).sum() + stats.norm.logpdf(UNITS + 1, 0.5, 2).sum()
    assert found == pytest.approx(terms)


def test_effects_move_with_their_prior_unless_it_was_set_before_the_fit():
    m, draws = pg.do(hierarchy(), {"tau": 2}), {"mu": 1.0, "tau": 0.5, "theta": 1 + UNITS / 2}
    np.testing.assert_allclose(predict(m, fit(**draws), "theta")[0], 1 + 2 * UNITS)
    own = fit(constant={"tau": 2.0}, mu=1.0, theta=UNITS)
    np.testing.assert_allclose(predict(m, own, "theta")[0], UNITS)


def test_a_series_continues_from_its_counterfactual_path():
    m = pg.Model()
    m.observe(
        "y", dist.GaussianRandomWalk(m.latent("s", dist.HalfNormal()), m.data("n", 3)), [1, 2, 30]
    )
    found = predict(pg.do(m, {"s": 2}), fit(400, s=1.0), data={"n": 4})
    assert stats.kstest(found[:, -1], stats.norm(60, 2).cdf).pvalue > 1e-4


MISTAKES = {
    "'mean' is none of these": {"mean": 1},
    "does not broadcast": {"age": [1, 2]},
    "is NaN": {"T": np.nan},
    "lacks 'p'": {"age": pd.Series(AGE, list("qrst"))},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_interventions_are_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        pg.do(trial(), MISTAKES[message])


def test_a_discrete_latent_cannot_move_with_its_prior():
    m = pg.Model()
    m.deterministic("twice", 2 * m.latent("k", dist.Poisson(m.latent("rate", dist.Exponential()))))
    with pytest.raises(ValueError, match=r"Latent 'k'.*redraw='k'"):
        predict(pg.do(m, {"rate": 9}), fit(rate=1.0, k=1), "twice")


def test_a_marginal_effect_holds_the_standardisation():
    m, table = pg.Model(), np.column_stack([AGE, UNITS])
    x = m.data("x", table, dims=("row", "column"))
    logits = (x - x.mean(0)) / x.std(0) @ m.latent("b", dist.Normal(), shape=2)
    m.observe("y", dist.Bernoulli(logits=logits), TREATED, dims="row")
    for rows in None, np.array([[50.0, 1]]):
        p = special.expit(
            ((table if rows is None else rows) - table.mean(0)) / table.std(0) @ [2, 3]
        )
        data = None if rows is None else {"x": rows}
        slopes = pg.marginal_effect(m, fit(b=[2.0, 3]), "y", "x", direction=[0, 1], data=data)
        np.testing.assert_allclose(slopes[0, 0], p * (1 - p) * 3 / UNITS.std())
    with pytest.raises(ValueError, match="has columns"):
        pg.marginal_effect(m, fit(b=[2.0, 3]), "y", "x")
    assert pg.summary(slopes.mean("row"))["mean"].item() == pytest.approx(slopes.mean())


def test_a_marginal_effect_through_a_draw_is_refused():
    with pytest.raises(ValueError, match="also acts through the distribution of latent 'theta'"):
        pg.marginal_effect(hierarchy(), fit(mu=1.0), "y", "mu")


def test_raw_columns_pass_through_the_models_reader():
    m = pg.Model()
    m.observe("y", dist.Normal(m.data("metres", [1.0, 2.0]), 1), [3.0, 3.0])
    m.read_table = lambda columns, new_rows: ({"metres": columns["cm"] / 100}, {})
    assert pg.do(m, {"cm": 300}).log_density({}) == pytest.approx(-np.log(2 * np.pi))
