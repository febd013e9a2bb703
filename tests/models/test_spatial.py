"""Priors on maps, against dense linear algebra."""

import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, sparse, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.models import spatial
from probgraph.models.spatial import Neighbours
from probgraph.models.spatial.fields import IntrinsicField
from probgraph.models.spatial.precision import Factorisation, eigenvalues

LISTS = [[1, 2], [0, 2], [0, 1, 3], [2], [], [6], [5]]  # a mainland, an island and a pair
FIRST, SECOND = np.array([(i, j) for i, each in enumerate(LISTS) for j in each if i < j]).T
W = np.array([[j in each for j in range(7)] for each in LISTS], float)
WEIGHTED = W * np.add.outer(np.arange(7), np.arange(7))
NAMES = list("gbcadfe")
BY_NAME = {NAMES[i]: [NAMES[j] for j in each] for i, each in enumerate(LISTS)}
PARTS = [slice(0, 4), slice(4, 5), slice(5, 7)]


def icar_covariance(weights, scaled=True):
    laplacian = np.diag(weights.sum(1)) - weights
    blocks = [linalg.pinvh(laplacian[x, x]) if weights[x].any() else np.eye(1) for x in PARTS]
    return linalg.block_diag(*(x / (stats.gmean(np.diag(x)) if scaled else 1) for x in blocks))


def car_covariance(weights, rho):
    return np.linalg.inv(np.diag(np.where(weights.any(1), weights.sum(1), 1)) - rho * weights)


def grid(side):
    path = sparse.eye_array(side, k=1)
    return Neighbours(sparse.kronsum(path, path, "csr")).matrix


SPELLINGS = {
    "lists": lambda: Neighbours(LISTS),
    "from one": lambda: Neighbours([[j + 1 for j in each] for each in LISTS]),
    "repeats and self": lambda: Neighbours([[i, *x, *x[:1]] for i, x in enumerate(LISTS)]),
    "dict": lambda: Neighbours(BY_NAME),
    "series": lambda: Neighbours(pd.Series(BY_NAME)),
    "frame": lambda: Neighbours(pd.DataFrame(W, NAMES, NAMES)[sorted(NAMES)]),
    "dense": lambda: Neighbours(W.tolist()),
    "diagonal": lambda: Neighbours(sparse.csr_matrix(W + np.eye(7))),
    "triangle": lambda: Neighbours(sparse.coo_array(np.triu(W) > 0)),
    "pairs": lambda: Neighbours.from_edges(FIRST, SECOND, 7),
    "pairs from one": lambda: Neighbours.from_edges(FIRST + 1.0, SECOND + 1.0, 7),
    "some twice": lambda: Neighbours.from_edges([*FIRST, 1, 0, 3], [*SECOND, 0, 1, 3], 7),
    "labels": lambda: Neighbours.from_edges(*np.array(NAMES)[[FIRST, SECOND]], NAMES),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_map(spelling):
    np.testing.assert_array_equal(SPELLINGS[spelling]().matrix.toarray(), W)


def test_lists_from_one_may_end_in_an_island():
    assert Neighbours([[2], [1], []]).matrix.toarray().tolist() == [[0, 1, 0], [1, 0, 0], [0] * 3]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Neighbours([[1, 2], [0], []]), "area 0 lists 2, which does not list it"),
        (lambda: Neighbours([[1], [0], [7]]), "they run from 0 to 7"),
        (lambda: Neighbours(np.c_[FIRST, SECOND]), "from_edges"),
        (lambda: Neighbours(pd.DataFrame({"a": FIRST, "b": SECOND})), "from_edges"),
        (lambda: Neighbours({"a": ["b", "c"], "b": ["a"], "c": []}), "'a' gives 'c'"),
        (lambda: Neighbours({"a": ["b"]}), "'b' is not one of"),
        (lambda: Neighbours(W / np.maximum(W.sum(1), 1)[:, None]), "mutual"),
        (lambda: Neighbours(np.diag(W.sum(1)) - W), "negative"),
        (lambda: Neighbours(sparse.coo_array(([1, 1, 1], ([0, 0, 1], [1, 1, 0])))), "more than"),
        (lambda: Neighbours(np.eye(3)), "No two areas"),
        (lambda: Neighbours(LISTS, "abc"), "7 areas, but 3 labels"),
        (lambda: Neighbours.from_edges([1], [2], 4), "neither of 0 and 4"),
        (lambda: Neighbours.from_edges([0], [9], 4), "9 is not one of"),
        (lambda: Neighbours.from_edges([0], [np.nan], 4), "whole numbers"),
        (lambda: spatial.icar(pg.Model({"area": range(3)}), "u", LISTS), "7 areas"),
        (lambda: spatial.icar(pg.Model({"area": range(7)}), "u", BY_NAME), "label 0"),
        (lambda: spatial.icar(pg.Model({"area": range(7)[::-1]}), "u", W), "out of order"),
        (lambda: spatial.bym2(pg.Model(), "u", LISTS, rho=1.5), "from 0 to 1"),
        (lambda: spatial.car(pg.Model(), "u", LISTS, rho=1), "use icar"),
        (lambda: eigenvalues(grid(200)), "too large"),
    ],
)
def test_what_is_unclear_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("seed", range(3))
def test_the_factorisation_gives_the_dense_variances(seed):
    weights = sparse.random_array((60, 60), density=0.01 + 0.02 * seed, random_state=seed)
    weights = weights + weights.T
    precision = sparse.diags_array(weights.sum(1) + 0.01) - weights
    factors, covariance = Factorisation(precision), np.linalg.inv(precision.toarray())
    np.testing.assert_allclose(factors.variances(), np.diag(covariance))
    root = factors.correlate(np.eye(60))
    np.testing.assert_allclose(root.T @ root, covariance, atol=1e-9)


def test_entries_of_the_factor_may_underflow():
    ring = sparse.eye_array(64, k=1) + sparse.eye_array(64, k=63)
    precision = sparse.diags_array(np.arange(1.0, 65)) - 1e-60 * (ring + ring.T)
    np.testing.assert_allclose(Factorisation(precision).variances(), 1 / np.arange(1, 65))


@pytest.mark.parametrize("side", [12, pytest.param(316, marks=pytest.mark.long)])
def test_the_scaling_of_a_grid_follows_from_its_cosines(side):
    k = np.arange(side)
    squares = np.cos(np.pi * np.outer(k + 0.5, k) / side) ** 2 * np.where(k, 2, 1) / side
    spectrum = np.add.outer(*[2 - 2 * np.cos(np.pi * k / side)] * 2)
    spectrum[0, 0] = np.inf
    expected = stats.gmean(squares @ (1 / spectrum) @ squares.T, None)
    np.testing.assert_allclose(IntrinsicField(grid(side)).scaling, expected, 1e-8)


def test_the_densities_are_normalised():
    x = np.random.default_rng(0).normal(size=7)
    spatial.icar(m := pg.Model(), "u", WEIGHTED, sigma=1)
    levels = linalg.block_diag(np.full((4, 4), 1 / 4), 0, np.full((2, 2), 1 / 2))
    expected = stats.multivariate_normal(cov=icar_covariance(WEIGHTED) + levels).logpdf(x)
    assert m.log_density({"u_raw": x}) == pytest.approx(expected)
    spatial.icar(m := pg.Model(), "u", W[:2, :2], sigma=1, scaled=False)
    expected = stats.multivariate_normal(cov=np.array([[3, -1], [-1, 3]]) / 8).logpdf(x[:2])
    assert m.log_density({"u_raw": x[:2]}) == pytest.approx(expected)
    spatial.car(m := pg.Model(), "u", WEIGHTED, sigma=1, rho=dist.Uniform(-1, 1))
    for rho in -0.8, 0.99:
        expected = stats.multivariate_normal(cov=car_covariance(WEIGHTED, rho)).logpdf(x)
        assert m.log_density({"u_raw": x, "u_rho": rho}) == pytest.approx(expected + np.log(0.5))


def test_areas_are_matched_by_label():
    spatial.icar(own := pg.Model(), "u", BY_NAME, sigma=1)
    spatial.icar(other := pg.Model({"area": sorted(NAMES)}), "u", BY_NAME, sigma=1)
    assert list(own.coords["area"]) == NAMES
    x = np.arange(7.0)
    other = pickle.loads(pickle.dumps(other))
    expected = own.log_density({"u_raw": x})
    assert other.log_density({"u_raw": x[np.argsort(NAMES)]}) == pytest.approx(expected)


@pytest.mark.parametrize("declare", [spatial.icar, spatial.car, spatial.bym2])
@pytest.mark.parametrize("table_first", [False, True])
def test_a_table_in_another_order_is_matched_to_the_map(declare, table_first):
    def log_density(order):
        m, column = pg.Model(), pd.Series(np.arange(7.0), NAMES)
        x = m.data("x", column, dims="area") if table_first else column[order]
        rho = {} if declare is spatial.icar else {"rho": 0.5}
        mean = declare(m, "u", {k: BY_NAME[k] for k in order}, sigma=1, **rho) + x
        m.observe("y", dist.Normal(mean, 1), column.sort_index() ** 2, dims="area")
        point = np.sin(column[m.coords["area"]].to_numpy())
        return m.log_density({k: point for k in m if k in ("u_raw", "u_theta")})

    assert log_density(NAMES[::-1]) == pytest.approx(log_density(sorted(NAMES)))


@pytest.mark.slow(optimised=False)
def test_prior_draws_have_the_dense_covariance():
    m, draws = pg.Model(), 2000
    spatial.icar(m, "icar", WEIGHTED, sigma=2)
    spatial.icar(m, "plain", WEIGHTED, sigma=1, scaled=False)
    spatial.car(m, "car", WEIGHTED, sigma=2, rho=dist.Uniform(0.899, 0.901))
    spatial.bym2(m, "bym2", WEIGHTED, sigma=2, rho=0.7)
    prior = pg.sample_prior(m, draws=draws, seed=0)["prior"]
    expected = {
        "icar": 4 * icar_covariance(WEIGHTED),
        "plain": icar_covariance(WEIGHTED, scaled=False),
        "car": 4 * car_covariance(WEIGHTED, 0.9),
        "bym2": 4 * (0.7 * icar_covariance(WEIGHTED) + 0.3 * np.eye(7)),
    }
    for name, covariance in expected.items():
        x, variances = prior[name].values[0], np.diag(covariance)
        error = np.sqrt((np.outer(variances, variances) + covariance**2) / draws)
        assert np.abs((x.T @ x / draws - covariance) / error).max() < 4.5, name
    np.testing.assert_allclose(prior["icar"].values[..., :4].sum(-1), 0, atol=1e-12)


@pytest.mark.slow(optimised=False)
def test_a_fit_is_the_normal_posterior_and_predicts_for_its_areas():
    y, m = np.array([2.0, 1, -1, 0, 3, 1, -2]), pg.Model()
    effect = spatial.icar(m, "u", BY_NAME, sigma=2)
    area = m.index("area_of", NAMES, into="area", dims="row")
    mean = m.deterministic("mean", effect[area], dims="row")
    m.observe("y", dist.Normal(mean, 1), y, dims="row")
    idata = pg.sample(m, chains=2, seed=0)
    covariance, table = 4 * icar_covariance(W), pg.summary(idata, var_names="u")
    expected = covariance @ np.linalg.solve(covariance + np.eye(7), y)
    assert (abs(table["mean"] - expected) < 4.5 * table["mcse_mean"]).all()
    asked, fitted = ["d", "g"], idata["posterior"]["u"]
    for coords in None, {"area": asked}:
        new = pg.sample_predictive(m, idata, data={"area_of": asked}, coords=coords, seed=0)
        np.testing.assert_allclose(new["posterior_predictive"]["mean"], fitted.sel(area=asked))
    with pytest.raises(ValueError, match="u_raw"):
        pg.sample_predictive(m, idata, data={"area_of": ["z"]}, coords={"area": ["z"]}, seed=0)


@pytest.mark.long
@pytest.mark.skipif("POSTERIORDB" not in os.environ, reason="POSTERIORDB is not set")
def test_bym2_on_new_york_has_the_known_means():
    folder = Path(os.environ["POSTERIORDB"], "posterior_database/data/data")
    with zipfile.ZipFile(folder / "traffic_accident_nyc.json.zip") as archive:
        data = json.loads(archive.read("traffic_accident_nyc.json"))
    m = pg.Model()
    tracts = Neighbours.from_edges(data["node1"], data["node2"], data["N"])
    log_rate = m.latent("beta0", dist.Normal(0, 1)) + spatial.bym2(m, "u", tracts)
    m.observe("y", dist.Poisson(data["E"] * pg.exp(log_rate)), data["y"])
    idata = pg.sample(m, seed=0, var_names=["beta0", "u_sigma", "u_rho"])
    print(table := pg.summary(idata))
    known = pd.Series({"beta0": -6.612, "u_sigma": 1.185, "u_rho": 0.544})
    # The known values are rounded, and have a Monte Carlo error of about the same size.
    assert (abs(table["mean"] - known) < 4 * np.sqrt(2) * table["mcse_mean"] + 5e-4).all()
