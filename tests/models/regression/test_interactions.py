"""The kernel interaction trick against the explicit table of all pairs."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import probgraph as pg
from probgraph.core.graph.traversal import evaluate
from probgraph.inference.results.inference_data import to_arviz
from probgraph.models.regression import effects, interaction_kernel, sparse_interactions

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(1, [1, 2, 0.5, 1], (12, 4)), columns=list("abcd"))
Y = np.append(RNG.normal(5, 3, 11), np.nan)
TERMS = [*X, *map(":".join, itertools.combinations(X, 2))]


def expanded(x, main_scale=1.0, pair_scale=1.0):
    pairs = [x[..., i] * x[..., j] for i, j in itertools.combinations(range(x.shape[-1]), 2)]
    return np.concatenate([main_scale * x, pair_scale * np.stack(pairs, -1)], -1)


def test_the_kernel_is_that_of_the_explicit_features():
    features = expanded(X.to_numpy(), 0.7, 1.3)
    (kernel,) = evaluate([interaction_kernel(X.to_numpy(), 0.7, 1.3)], {})
    np.testing.assert_allclose(kernel, features @ features.T, rtol=1e-12)


def test_the_model_has_the_stated_density():
    x, y, local = X.to_numpy(), Y[:-1], np.array([0.5, 3.0, 10.0, 1.0])
    point = {"sigma": 1.5, "shrinkage": 2.0, "slab": 3.0, "pair_slab": 0.8, "local": local}
    main = 2.0 * 1.5 * (1 / 3) / np.sqrt(11)
    relevance = 3 * local / np.sqrt(9 + (main * local) ** 2) / np.sqrt(np.mean(x**2, 0))
    features = expanded(x[:-1] * relevance, main, 0.8 * main**2 / 9)
    covariance = features @ features.T + 4 * y.var() + 1.5**2 * np.eye(11)
    expected = (
        stats.multivariate_normal.logpdf(y, np.full(11, y.mean()), covariance)
        + stats.halfnorm.logpdf(1.5, 0, y.std())
        + stats.halfcauchy.logpdf([2.0, *local]).sum()
        + stats.lognorm.logpdf([3.0, 0.8], 1, 0, y.std()).sum()
    )
    found = sparse_interactions(X, Y, expected_active=1).log_density(point)
    assert found == pytest.approx(expected, rel=1e-12)


def test_the_effects_are_those_of_the_explicit_regression():
    rng, x, y = np.random.default_rng(1), X.to_numpy(), Y[:-1]
    scales = {"relevance": rng.lognormal(size=(2, 3, 4))}
    scales |= {name: rng.lognormal(size=(2, 3)) for name in ("main_scale", "pair_scale", "sigma")}
    idata = to_arviz({"posterior": scales, "constant_data": {"x": x}})
    design, means, variances = np.column_stack([np.ones(11), expanded(x[:-1])]), [], []
    for relevance, main, pair, sigma in zip(*map(np.concatenate, scales.values())):
        prior = np.append(2 * y.std(), expanded(relevance, main, pair))
        covariance = np.linalg.inv(np.diag(prior**-2) + design.T @ design / sigma**2)
        means.append((covariance @ design.T @ (y - y.mean()) / sigma**2)[1:])
        variances.append(np.diag(covariance)[1:])

    m = sparse_interactions(X, Y)
    table = effects(m, idata, level=0.5).loc[TERMS]
    positive = stats.norm.sf(0, means, np.sqrt(variances)).mean(0)
    np.testing.assert_allclose(table["mean"], np.mean(means, 0), rtol=1e-7)
    np.testing.assert_allclose(
        table["sd"] ** 2, np.mean(variances, 0) + np.var(means, 0), rtol=1e-7
    )
    np.testing.assert_allclose(table["p_positive"], positive, rtol=1e-7)
    assert table["active"].tolist() == (abs(positive - 0.5) > 0.25).tolist()
    assert len(effects(m, idata, candidates=2)) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[:5]}, "a row for each y"),
        ({"y": np.ones(12)}, "y must vary"),
        ({"x": X.assign(a=0.0)}, "all zeros"),
        ({"x": X.assign(a=np.nan)}, "is NaN"),
        ({"expected_active": 4}, "below 4"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        sparse_interactions(**{"x": X, "y": Y} | change)


@pytest.mark.slow
def test_planted_effects_are_found_among_twenty_features():
    """There are 210 terms and 60 rows, and feature 15 acts only in a pair."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(70, 20))
    mean = 100 + 20 * x[:, 2] - 15 * x[:, 7] + 10 * x[:, 11]
    mean += 15 * x[:, 2] * x[:, 7] - 10 * x[:, 11] * x[:, 15]
    m = sparse_interactions(x[:60], rng.normal(mean[:60], 5))
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        idata = pg.sample(m, 300, chains=1, seed=1, progress=False)
    table = effects(m, idata)
    planted = pd.Series({"2": 20, "7": -15, "11": 10, "2:7": 15, "11:15": -10})
    assert len(table) == 210
    assert set(table.index[table["active"]]) == set(planted.index)
    assert (abs(table["mean"] - planted) / table["sd"]).max() < 4

    predicted = pg.sample_predictive(m, idata, data={"x": x}, seed=1)["posterior_predictive"]
    new = predicted["y"].values[0, :, 60:]
    assert (abs(new.mean(0) - mean[60:]) < 3 * new.std(0)).all()
    assert np.median(new.std(0)) < 2 * 5  # y itself has a deviation of over 30
