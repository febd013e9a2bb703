"""Predictions from a raw table, given a made-up posterior."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import probgraph as pg
from probgraph.inference.results.inference_data import to_arviz
from probgraph.models import glm
from tests.models.regression.cases import TABLE as T
from tests.models.regression.cases import at, random_point

slow = pytest.mark.slow(optimised=False)


def fitted(formula, family="normal", table=T, draws=2000, **options):
    """A model, one point, and a posterior that has only that point."""
    m = glm(formula, table, family, **options)
    point = random_point(m)
    posterior = {name: np.broadcast_to(x, (1, draws, *x.shape)) for name, x in point.items()}
    return m, point, to_arviz({"posterior": posterior})


def predict(m, idata, data, name):
    found = pg.sample_predictive(m, idata, data=data, var_names=[name], seed=1)
    return found["posterior_predictive"][name].to_numpy()[0]


@slow
def test_a_few_fitted_rows_are_predicted_as_they_were_fitted():
    """So no mean, scale, knot or level is taken from the new table."""
    formula = "y ~ scale(x) * f + poly(share, 2) + s(t, by=h, k=5) + s(time, n, k=6) + (x | g/h)"
    m, point, idata = fitted(formula, draws=2)
    rows = [40, 7, 7]
    table = pl.DataFrame(T.iloc[rows].assign(sigma=1).to_dict("list"))
    expected = at(m, point, "y_mean")[0][rows]
    np.testing.assert_allclose(predict(m, idata, table, "y_mean")[0], expected, rtol=1e-9)


@slow
def test_new_trials_are_given_as_a_total_or_as_successes_and_failures():
    m, point, idata = fitted("cbind(k, n) ~ x", "binomial", draws=2)
    means, totals = at(m, point, "k_mean")[0], T.k + T.n
    np.testing.assert_allclose(predict(m, idata, T[::-1], "k_mean")[0], means[::-1])
    new = {"x": T.x[:3].tolist(), "k_trials": 1}
    np.testing.assert_allclose(predict(m, idata, new, "k_mean")[0], (means / totals)[:3])


@slow
def test_fitted_groups_new_groups_and_the_population():
    m, p, idata = fitted("y ~ x + (x | g)")
    line = at(m, p, "Intercept")[0] + p["b_x"] * np.array([1, 0, 2, 2])
    new = pd.DataFrame({"x": [1, 0, 2, 2], "g": [20, 5, 5, 77]})
    found, factor = predict(m, idata, new, "y_mean") - line, p["sd_g"][:, None] * p["L_g"]
    np.testing.assert_allclose(found[:, 0], (factor @ p["z_g"][1]).sum())
    white = np.linalg.solve(factor, [found[:, 1], (found[:, 2] - found[:, 1]) / 2])
    white = np.vstack([white, found[:, 3] / np.linalg.norm([1, 2] @ factor)])
    np.testing.assert_allclose(white @ white.T / 2000, np.eye(3), atol=4 * np.sqrt(2 / 2000))
    np.testing.assert_allclose(predict(m, idata, new.assign(g=None), "y_mean")[0], line)
    with pytest.raises(ValueError, match="For the population, add 'g' with the value None"):
        predict(m, idata, new[["x"]], "y")


@slow
def test_ratings_are_drawn_as_their_own_numbers():
    m, p, idata = fitted("stars ~ x", "ordinal")
    draws = predict(m, idata, T.head(1), "stars")
    counts, probs = (draws == [1, 2, 4, 5]).sum(0), at(m, p, "stars_probs")[0][0]
    assert stats.chisquare(counts, 2000 * probs).pvalue > 1e-3


@slow
@pytest.mark.long_for("cens")
@pytest.mark.parametrize("left", ["Surv(time, flag)", "time | cens(flag - 1)"])
def test_new_lives_need_no_flags_and_are_not_censored(left):
    m, p, idata = fitted(f"{left} ~ x", "weibull")
    law = stats.weibull_min(p["shape"], 0, np.exp(at(m, p, "Intercept")[0] + 2 * p["b_x"]))
    assert stats.kstest(predict(m, idata, {"x": [2]}, "time")[:, 0], law.cdf).pvalue > 1e-3


@slow
def test_the_slope_of_a_smooth():
    m, p, idata = fitted("y ~ s(t, k=6) + s(t, period=5, k=4, by=x)", draws=2)
    up, down = (at(pg.do(m, {"t": T.t + step}), p, "y_mean")[0] for step in (1e-5, -1e-5))
    found = pg.marginal_effect(m, idata, "y", "t")[0, 0]
    np.testing.assert_allclose(found, (up - down) / 2e-5, atol=1e-6)


def test_new_values_that_the_fit_does_not_cover_are_refused():
    m, _, idata = fitted("y ~ f + log(time) + s(t, k=4, upper=20) + (1 | g) + (1 | h)", draws=2)
    for change, message in [
        ({"f": "d"}, "no coefficient for 'd'"),
        ({"f": None}, "'f' has a gap"),
        ({"t": 21}, "beyond the reach of its smooth, .* to 20"),
        ({"time": 0}, r"log\(time\) is not a finite number"),
        ({"g": "10"}, "has '10' where the fit had 10"),
        ({"h": "U "}, "has 'U ' where the fit had 'u'"),
        ({"g": [10, None]}, "make the whole column None"),
    ]:
        with pytest.raises(ValueError, match=message):
            predict(m, idata, T.head(2).assign(**change), "y")
