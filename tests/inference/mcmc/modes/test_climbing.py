"""Climbs and valleys, on densities in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.mcmc.modes import climbing


def unit(size):
    return Metric.diagonal(np.ones(size))


def mixture(centres, widths):
    """An equal mixture of round normals."""
    centres, widths = np.array(centres, float), np.array(widths, float)

    def evaluate(x):
        z = (x[:, None] - centres) / widths[:, None]
        terms = -0.5 * np.sum(z**2, axis=2) - x.shape[1] * np.log(widths)
        lp = np.logaddexp.reduce(terms, axis=1)
        return lp, -np.einsum("rk,rkd->rd", np.exp(terms - lp[:, None]) / widths, z)

    return evaluate


def test_every_climb_follows_a_curved_ridge_to_its_top():
    def evaluate(x):
        return -optimize.rosen(x.T), -np.array([*map(optimize.rosen_der, x)])

    starts = np.random.default_rng(0).uniform(-3, 3, (20, 2))
    assert_allclose(climbing.climb(evaluate, starts, unit(2), 200, 1e-12).positions, 1, atol=1e-3)


def test_a_climb_ends_in_its_own_basin_and_measures_it():
    evaluate, starts = mixture([[-5, 0], [5, 0]], [1, 0.1]), np.array([[-9.0, 7], [5.3, 0.4]])
    peaks = climbing.climb(evaluate, starts, unit(2), 60, 1e-9)
    assert_allclose(peaks.positions, [[-5, 0], [5, 0]], atol=1e-3)
    assert_allclose(np.exp(peaks.log_widths), [1, 0.1], 1e-3)


def test_climbs_stop_at_a_ceiling_and_at_a_wall():
    def evaluate(x):
        return np.where(x[:, 1] < 1, x.sum(axis=1), -np.inf), np.ones_like(x)

    starts = np.array([[0.0, -1e6], [0, 0], [0, 2]])
    lp = climbing.climb(evaluate, starts, unit(2), 60, 1e-3, has_arrived=lambda _, lp: lp > 10).lp
    assert np.isfinite(lp).tolist() == [True, True, False]
    assert (lp[:2] > [-1e3, 1.9]).all()


def test_an_exponential_wall_is_left_in_few_steps():
    columns, calls = 30 * np.random.default_rng(0).normal(size=(40, 5)), []

    def evaluate(x):
        calls.append(len(x))
        with np.errstate(all="ignore"):
            terms = np.exp(x @ columns.T)
            return -terms.sum(axis=1), -terms @ columns

    starts = np.random.default_rng(1).uniform(-2, 2, (8, 5))
    assert evaluate(starts)[0].max() < -1e20
    assert evaluate(climbing.escape(evaluate, starts))[0].min() > -climbing.ORDINARY_DROP
    assert len(calls) < 100


@pytest.mark.parametrize(
    ("far", "width", "is_apart"), [(3.0, 1, False), (6.0, 1, True), (4.0, 0.02, True)]
)
def test_only_a_deep_valley_parts_two_peaks(far, width, is_apart):
    evaluate = mixture([[0], [far]], [1, width])
    found = climbing.are_across_valley(evaluate, np.zeros(1), np.array([[far], [-9]]))
    assert found.tolist() == [is_apart, False]
