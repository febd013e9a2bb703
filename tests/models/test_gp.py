"""Gaussian processes, against the textbook's formulas."""

import os
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from scipy.spatial.distance import cdist

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.diagnostics import problems
from probgraph.models import gp
from probgraph.models.gp.basis import Basis
from tests.host import on_host

rng = np.random.default_rng(0)
X, OTHER, LENGTH = rng.uniform(-1, 1, (6, 2)), rng.uniform(-1, 1, (4, 2)), np.array([0.7, 1.2])
R = cdist(X / LENGTH, OTHER / LENGTH)
MATERNS = [gp.Matern12, gp.Matern32, gp.Matern52]


def matern(nu, r):
    s = np.sqrt(2 * nu) * r
    return 2 ** (1 - nu) / special.gamma(nu) * s**nu * special.kv(nu, s)


def basis(columns, boundary, sines, harmonics=10):
    settings = (np.full(columns, x) for x in (boundary, sines, harmonics))
    return Basis(pg.zeros(columns), pg.ones(columns), *settings)


def implied(settings, kernel, x):
    functions, weights = on_host(tuple(settings.expand(kernel, pg.asarray(x))))
    return (functions * weights**2) @ functions.T


def test_the_kernels_have_their_formulas():
    chords = np.sin(np.pi * (X[:, None] - OTHER) / 0.9) / LENGTH
    first = np.exp(-cdist(X[:, :1], OTHER[:, :1]))
    cases = [
        *((kind(LENGTH), matern(kind.nu, R)) for kind in MATERNS),
        (gp.ExpQuad(LENGTH), np.exp(-(R**2) / 2)),
        (gp.RationalQuadratic(LENGTH, 3), (1 + R**2 / 6) ** -3),
        (gp.Periodic(LENGTH, 0.9), np.exp(-2 * (chords**2).sum(-1))),
        (gp.Linear(LENGTH), (X - LENGTH) @ (OTHER - LENGTH).T),
        (gp.White() + gp.Constant(2), np.full(R.shape, 2)),
        (
            pg.constant(3.0) * gp.Matern12(1, columns=0) * (np.float64(2) + gp.Linear(columns=[1])),
            3 * first * (2 + np.outer(X[:, 1], OTHER[:, 1])),
        ),
    ]
    for kernel, expected in cases:
        np.testing.assert_allclose(on_host(kernel(X, OTHER)), expected, 1e-12)
    assert on_host((2 * gp.White())([1, 1])).tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize("kind", MATERNS)
def test_the_gradient_is_right_at_equal_inputs(kind):
    length, x = pg.scalar(), [0.0, 0.0, 1.0]
    found = on_host(pg.grad(kind(length)(x).sum(), length), {length: np.array(2.0)})
    steps = matern(kind.nu, 1 / np.array([2 + 1e-5, 2 - 1e-5]))
    assert found == pytest.approx(4 * (steps[0] - steps[1]) / 2e-5)


@pytest.mark.parametrize("kind", [*MATERNS, gp.ExpQuad])
def test_reach_and_bandwidth_are_as_defined(kind):
    spectrum = stats.norm() if kind is gp.ExpQuad else stats.t(2 * kind.nu)
    assert kind.bandwidth == pytest.approx(spectrum.isf(0.005), abs=0.005)
    assert on_host(kind(1)([0], [kind.reach])).item() == pytest.approx(0.05, abs=0.001)


@pytest.mark.parametrize(
    ("kernel", "columns", "sines", "error"),
    [
        (4 * gp.ExpQuad(LENGTH), 2, 40, 1e-9),
        (gp.Matern52(LENGTH), 2, 100, 1e-4),
        (gp.Matern32(0.7), 1, 1000, 1e-6),
        (gp.Matern12(0.7), 1, 10_000, 1e-3),
        (gp.Periodic([0.9, 3], [0.3, 0.8]), 2, 1, 1e-8),
        (gp.ExpQuad(1, columns=1) * gp.Periodic(1, 0.3, columns=0) + gp.Linear(1) + 2, 2, 40, 1e-9),
    ],
)
def test_a_large_basis_gives_the_kernel(kernel, columns, sines, error):
    x = X[:, :columns]
    found = implied(basis(columns, 7.0, sines), kernel, x)
    np.testing.assert_allclose(found, on_host(kernel(x)), 0, error)


@pytest.mark.parametrize("length", [0.05, 0.5, 5])
@pytest.mark.parametrize("kind", [gp.Matern12, gp.ExpQuad, lambda x: gp.Periodic(x, 2)])
def test_the_advised_basis_is_accurate_over_the_whole_domain(kind, length):
    kernel, x, poor = kind(length), np.linspace(-1, 1, 21)[:, None], basis(1, 1.01, 1, 1)
    needs = on_host(poor.needs(kernel))[None, None]
    advised = dict(re.findall(r"(\w+)=([\d.]*\d)", poor.judge("f", needs) or ""))
    counts = (int(advised.get(name, 1)) for name in ("basis", "harmonics"))
    good = basis(1, float(advised.get("boundary", 1.01)), *counts)
    assert good.judge("f", needs) is None
    np.testing.assert_allclose(implied(good, kernel, x), on_host(kernel(x)), 0, 0.06)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: gp.ExpQuad(-1), "length must be positive"),
        (lambda m: -2 * gp.ExpQuad(1), "cannot be negative"),
        (lambda m: np.ones(3) * gp.ExpQuad(1), "must be a scalar"),
        (lambda m: gp.ExpQuad(LENGTH)(X[:, 0]), "each of 1 columns"),
        (lambda m: gp.ExpQuad(1)([0, np.nan]), "must be finite"),
        (lambda m: gp.ExpQuad(1)(X, X[:, 0]), "same columns"),
        (lambda m: gp.hilbert(m, "f", gp.White(), X), "noise in the likelihood"),
        (lambda m: gp.hilbert(m, "f", gp.RationalQuadratic(1, 1), X), "has no basis"),
        (lambda m: gp.hilbert(m, "f", gp.ExpQuad(1), X, basis=10**6), "the limit is"),
        (lambda m: gp.hilbert(m, "f", gp.ExpQuad(1), X, basis=2.5), "whole number"),
        (lambda m: gp.hilbert(m, "f", gp.ExpQuad(1), X, boundary=1), "above 1"),
        (lambda m: gp.hilbert(m, "f", gp.ExpQuad(1), X, domain=(0, 1)), "beyond the domain"),
        (lambda m: gp.hilbert(m, "f", gp.ExpQuad(1), m.data("x", X), domain=(0, 1)), "beyond"),
        (lambda m: gp.hilbert(m, "f", gp.ExpQuad(1), np.ones(3)), "no width"),
    ],
)
def test_mistakes_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(pg.Model())


@pytest.mark.slow(optimised=False)
@pytest.mark.ci_for("hilbert", "exact")
@pytest.mark.parametrize("form", ["marginal", "exact", "hilbert"])
def test_a_prediction_is_the_textbook_conditional(form):
    x, new = np.array([0.0, 1, 1, 2.5, 4, 5]), np.array([5.4, 1, 3])
    y, kernel = np.sin(x), 2 * gp.ExpQuad(1.3) + 0.5 * gp.Periodic(1, 2)
    m = pg.Model()
    inputs, level = m.data("x", x, dims="row"), m.latent("level", dist.Normal(0, 1))
    if form == "marginal":
        noisy = dist.MultivariateNormal(level, (kernel + 0.09 * gp.White())(inputs))
    else:
        noisy = dist.Normal(level + getattr(gp, form)(m, "f", kernel, inputs, dims="row"), 0.3)
    m.observe("y", noisy, y, dims="row")
    m, draws = pickle.loads(pickle.dumps(m)), 4000
    idata = pg.laplace(m, draws=draws, seed=0)  # which is exact here
    assert "model_warnings" not in idata.attrs
    found = pg.sample_predictive(m, idata, data={"x": new}, seed=1)["posterior_predictive"]["y"]

    lags = np.subtract.outer(*[np.r_[x, new]] * 2)
    k = 2 * np.exp(-((lags / 1.3) ** 2) / 2) + 0.5 * np.exp(-2 * np.sin(np.pi * lags / 2) ** 2)
    k += 1 + 0.09 * np.eye(9)
    gain = np.linalg.solve(k[:6, :6], k[:6, 6:]).T
    root = np.linalg.cholesky(k[6:, 6:] - gain @ k[:6, 6:])
    z = np.linalg.solve(root, (found.values[0] - gain @ y).T)
    np.testing.assert_allclose(z.mean(1), 0, atol=4 / draws**0.5)
    np.testing.assert_allclose(np.cov(z), np.eye(3), atol=4 * (2 / draws) ** 0.5)
    if form == "hilbert":
        with pytest.raises(ValueError, match=r"beyond the domain of its basis, from -0.5 to 5.5"):
            pg.sample_predictive(m, idata, data={"x": [2, 5.6]}, seed=1)


@pytest.mark.slow(optimised=False)
@pytest.mark.ci_for("small")
@pytest.mark.parametrize("size", [8, 60], ids=["small", "ample"])
def test_a_fit_warns_of_a_basis_that_is_too_small(size):
    x, m = np.linspace(0, 10, 60), pg.Model()
    kernel = gp.ExpQuad(m.latent("length", dist.LogNormal(0, 0.2)))
    y = np.random.default_rng(0).normal(np.sin(x), 0.5)
    m.observe("y", dist.Normal(gp.hilbert(m, "f", kernel, x, basis=size), 0.5), y)
    if size == 60:
        assert not problems(pg.sample(m, chains=2, seed=0))
        return
    with pytest.warns(pg.SamplingWarning, match=r"basis of 'f'.*again with basis=\d\d,"):
        pg.sample(m, chains=2, seed=0, var_names="f")


def forecast_mauna_loa(trend, origin):
    """The errors of the next five years' forecast and of a straight line, and the coverage."""
    table = pd.read_csv(Path(os.environ["CO2"], "mauna_loa.csv"), parse_dates=["month"])
    table["year"] = table["month"].dt.year + (table["month"].dt.month - 0.5) / 12
    spans = (-25, 0), (0, 5)
    past, future = (table[table["year"].between(origin + a, origin + b)] for a, b in spans)
    m = pg.Model()
    year = m.data("year", past["year"], dims="month")

    def latent(name, median, spread=1.0):
        return m.latent(name, dist.LogNormal(np.log(median), spread))

    kernel = (  # as in section 5.4.3 of Rasmussen and Williams, less its short-lived noise
        latent("trend_sd", 100) ** 2 * trend(latent("trend_length", 50, 0.5))
        + latent("season_sd", 3) ** 2 * gp.Periodic(latent("shape", 1), 1) * gp.ExpQuad(100)
        + latent("swing_sd", 0.5) ** 2 * gp.RationalQuadratic(latent("swing_length", 1), 0.78)
        + latent("noise", 0.3) ** 2 * gp.White()
    )
    m.observe("ppm", dist.MultivariateNormal(past["ppm"].mean(), kernel(year)), past["ppm"])
    idata = pg.laplace(m, draws=400, seed=0)
    ahead = pg.sample_predictive(m, idata, data=future[["year"]], seed=0)
    draws, truth = ahead["posterior_predictive"]["ppm"].values[0], future["ppm"].to_numpy()
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    line = np.polyval(np.polyfit(past["year"], past["ppm"], 1), future["year"])
    errors = [np.sqrt(np.mean((x - truth) ** 2)) for x in (draws.mean(0), line)]
    print(origin, errors, coverage := np.mean((low < truth) & (truth < high)))
    return *errors, coverage


@pytest.mark.long
@pytest.mark.skipif("CO2" not in os.environ, reason="CO2 is not set")
@pytest.mark.parametrize("origin", range(1985, 2021, 5))
def test_a_rough_trend_covers_the_held_out_years_of_mauna_loa(origin):
    *_, coverage = forecast_mauna_loa(gp.Matern32, origin)
    assert coverage > 0.7


@pytest.mark.long
@pytest.mark.skipif("CO2" not in os.environ, reason="CO2 is not set")
@pytest.mark.parametrize("origin", [2005, 2010, 2015])
def test_a_smooth_trend_halves_a_lines_error_but_is_too_sure_from_2015(origin):
    error, line, coverage = forecast_mauna_loa(gp.ExpQuad, origin)
    assert error < line / 2
    assert (coverage > 0.7) == (origin != 2015)
