"""The choice of metric, on Gaussians, for which the right one is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from probgraph.inference.mcmc.adaptation import covariance, fisher
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients, Metric


def gaussian(matrix, count, seed=0):
    """Centred draws of N(0, `matrix`), with their gradients."""
    x = np.random.default_rng(seed).multivariate_normal(np.zeros(len(matrix)), matrix, count)
    x -= x.mean(axis=0)
    return DrawsAndGradients(x, -np.linalg.solve(matrix, x.T).T)


def unit(size):
    return Metric.diagonal(np.ones(size))


def covariance_of(metric):
    root = metric.colour(np.eye(len(metric.scale)))
    return root.T @ root


def correlated(size, correlation=0.99):
    scales = np.logspace(-1, 1, size)
    return (correlation + (1 - correlation) * np.eye(size)) * np.outer(scales, scales)


def test_a_diagonal_is_exact_from_three_draws():
    scales = np.logspace(-6, 6, 5)
    x = np.random.default_rng(0).normal(size=(3, 5)) * scales
    metric = fisher.fit_diagonal(DrawsAndGradients(x, -x / scales**2), np.ones(5))
    assert_allclose(metric.scale, scales, 1e-12)


def test_a_still_coordinate_keeps_its_scale_and_a_flat_one_is_bounded():
    x = np.array([[0.0, 1], [0, -1]])
    scale = fisher.diagonal_scales(DrawsAndGradients(x, 0 * x), np.array([7.0, 7]))
    assert scale.tolist() == [7, fisher.MAX_SCALE_RATIO]


def test_independent_coordinates_get_a_diagonal_metric():
    variances = np.logspace(-4, 4, 8)
    choice = fisher.choose_metric(gaussian(np.diag(variances), 200), unit(8), "auto", 0)
    assert choice.metric.form == "diagonal"
    assert_allclose(choice.metric.scale**2, variances, 1e-9)
    assert choice.speedup > 100


def test_a_few_correlated_coordinates_get_their_exact_covariance():
    metric, _ = fisher.choose_metric(gaussian(correlated(6), 200), unit(6), "auto", 0)
    assert metric.form == "dense"
    assert_allclose(covariance_of(metric), correlated(6), 1e-6)


def test_one_strong_direction_among_many_gets_a_low_rank_metric():
    matrix = correlated(150)
    metric, _ = fisher.choose_metric(gaussian(matrix, 120), unit(150), "auto", 0)
    assert metric.form == "low_rank"
    whitened = np.linalg.eigvalsh(metric.whiten(metric.whiten(matrix).T))
    assert whitened.max() / whitened.min() < 10  # under the best diagonal it is 14,851


@pytest.mark.parametrize(
    ("form", "matrix"), [("diagonal", correlated(6)), ("dense", np.diag(np.arange(1.0, 7)))]
)
def test_a_form_that_is_asked_for_is_kept(form, matrix):
    assert fisher.choose_metric(gaussian(matrix, 200), unit(6), form, 0).metric.form == form


def test_the_right_metric_promises_no_speedup():
    right, _ = fisher.choose_metric(gaussian(correlated(6), 200), unit(6), "auto", 0)
    again = fisher.choose_metric(gaussian(correlated(6), 200, seed=1), right, "auto", 0)
    assert again.speedup == pytest.approx(1, abs=0.01)


def test_one_wild_draw_is_given_less_weight():
    draws = gaussian(np.eye(10), 400)
    draws.positions[0, 0] = 1e3
    plain = fisher.fit_diagonal(draws, np.ones(10)).scale[0]
    assert fisher.choose_metric(draws, unit(10), "diagonal", 0).metric.scale[0] < plain / 2


def test_slice_sampling_fits_the_covariance_within_chains():
    matrix = correlated(3, 0.5)
    positions = gaussian(matrix, 8000).positions.reshape(2, 4000, 3)
    positions[1] += 1000  # another mode
    metric = covariance.fit_covariance(unit(3), positions, dense=True)
    assert_allclose(covariance_of(metric), matrix, 0.1)  # 4 standard errors
