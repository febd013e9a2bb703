"""Nested R-hat, and the checks of many short chains."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph.inference.results import convergence, diagnostics, inference_data


def as_result(draws, superchains):
    attrs = {"superchain_size": len(draws) // superchains}
    return inference_data.to_arviz({"posterior": {"x": draws}}, attrs=attrs)


def test_nested_r_hat_is_that_of_its_definition():
    draws = np.random.default_rng(0).normal(size=(12, 3)) + np.repeat([0, 1, 2], 4)[:, None]

    def plain(x):
        scores = stats.norm.ppf((stats.rankdata(x) - 3 / 8) / (x.size + 1 / 4)).reshape(3, 4, 3)
        within = [x.mean(axis=1).var(ddof=1) + x.var(axis=1, ddof=1).mean() for x in scores]
        return np.sqrt(1 + scores.mean(axis=(1, 2)).var(ddof=1) / np.mean(within))

    expected = max(plain(draws), plain(abs(draws - np.median(draws))))
    np.testing.assert_allclose(convergence.nested_r_hat(draws[None], 3), [expected], 1e-12)


@pytest.mark.parametrize("shape", [(24, 9), (8, 100), (4, 20)])
def test_nested_r_hat_is_that_of_arviz(shape):
    array_stats = pytest.importorskip("arviz_stats.base").array_stats
    rng, ids = np.random.default_rng(0), np.repeat(range(4), shape[0] // 4)
    draws = rng.normal(size=(3, *shape)).round(1)
    draws[1] += ids[:, None]
    draws[2] *= 1 + ids[:, None]
    expected = array_stats.rhat_nested(draws, ids)
    np.testing.assert_allclose(convergence.nested_r_hat(draws, 4), expected, 1e-12)


@pytest.mark.parametrize("length", [1, 3, 10, pytest.param(300, marks=pytest.mark.slow)])
def test_nested_r_hat_trusts_short_sticky_chains_but_not_superchains_that_differ(length):
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(1024, 1)) + 0.3 * rng.normal(size=(1024, length))
    healthy = as_result(draws, 8)
    assert diagnostics.problems(healthy) == []
    assert pg.summary(healthy)["r_hat"].item() < 1.02
    shifted = as_result(draws + np.repeat(np.arange(8) / 4, 128)[:, None], 8)
    assert "nested R-hat is high for x" in diagnostics.problems(shifted)[0]
    assert pg.summary(shifted)["r_hat"].item() > 1.1


def test_plain_r_hat_among_many_chains_passes_antithetic_ones_but_not_ones_that_differ():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(256, 100))
    for t in range(1, 100):  # as with NUTS, the squares mix more slowly than the values
        draws[:, t] = -0.7 * draws[:, t - 1] + 0.51**0.5 * draws[:, t]

    def problems(x):
        return diagnostics.problems(inference_data.to_arviz({"posterior": {"x": x}}))

    assert problems(draws) == []
    assert "R-hat is high for x" in problems(draws + 0.6 * rng.normal(size=(256, 1)))[0]


def test_a_selection_of_chains_keeps_only_whole_superchains():
    idata = as_result(np.zeros((12, 5)), 4)
    assert inference_data.superchains_of(idata.sel(chain=list(range(6)))) == 2
    assert inference_data.superchains_of(idata.sel(chain=list(range(7)))) is None
