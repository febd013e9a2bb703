"""Draws transported to other parameters with the same noise, and series given more steps."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.distributions.counterfactual import transport
from probgraph.distributions.timeseries.base import time_axis, with_length
from tests.host import on_host

MATRIX = np.array([[2.0, 0.6, 0.1], [0.6, 1.0, 0.3], [0.1, 0.3, 1.5]])
Z = np.array([0.3, -1.2, 2.0])
EXP = dist.bijectors.Exp()


def factor(a):
    return np.linalg.cholesky(MATRIX + a * np.eye(3))


def autoregression(a):
    first = a + Z[0]
    second = 0.3 * a * first + a * Z[1]
    return np.array([first, second, 0.3 * a * second + a * Z[2]])


# A family with a parameter a, and its non-centred spelling.
SPELLINGS = {
    "normal": (lambda a: dist.Independent(dist.Normal(a * Z, a), 1), lambda a: 2 * a * Z),
    "lognormal": (lambda a: dist.LogNormal(a, a), lambda a: np.exp(a + a * Z)),
    "far tail": (dist.HalfNormal, lambda a: a * np.array([1e-30, 1, 500])),
    "ends": (lambda a: dist.Uniform(a, 3 * a), lambda a: a * np.array([1, 1.2, 3])),
    "gamma": (lambda a: dist.Gamma(a, 2.0), lambda a: stats.gamma.isf([0.9, 1e-40], a) / 2),
    "t": (lambda a: dist.StudentT(a, 1, 2), lambda a: stats.t.ppf([1e-9, 0.7], a, 1, 2)),
    "truncated": (
        lambda a: dist.TruncatedDistribution(dist.Normal(a, 1), low=0),
        lambda a: stats.truncnorm.ppf([0.01, 0.8], -a, np.inf, a),
    ),
    "angle": (lambda a: dist.VonMises(a, 2.0), lambda a: np.angle(np.exp(1j * (a + Z)))),
    "covariance": (
        lambda a: dist.MultivariateNormal(a, MATRIX + a * np.eye(3)),
        lambda a: a + factor(a) @ Z,
    ),
    "precision": (
        lambda a: dist.MultivariateNormal(a, precision_matrix=MATRIX + a * np.eye(3)),
        lambda a: a + np.linalg.solve(factor(a).T, Z),
    ),
    "t vector": (lambda a: dist.MultivariateStudentT(4, a, factor(a)), lambda a: a + factor(a) @ Z),
    "geometric walk": (
        lambda a: dist.TransformedDistribution(dist.GaussianRandomWalk(a, 3), EXP),
        lambda a: np.exp(a * np.cumsum(Z)),
    ),
    "ar": (lambda a: dist.AR([0.3 * a], a, steps=2, init_dist=dist.Normal(a, 1)), autoregression),
    "state space": (
        lambda a: dist.LinearGaussianStateSpace(*[[[1.0]]] * 4, a, [[1.0]], 3),
        lambda a: a + Z[:, None],
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_transported_draw_matches_the_non_centred_form(name):
    family, spelt = SPELLINGS[name]
    moved = transport(pg.constant(spelt(1.5)), family(1.5), family(2.5))
    np.testing.assert_allclose(on_host(moved), spelt(2.5), rtol=1e-9)


def test_a_transported_draw_is_differentiable_and_keeps_unchanged_entries():
    rate, x = pg.vector("rate"), pg.constant([0.7, 900.0])
    moved = transport(x, dist.Gamma(3.0, np.ones(2)), dist.Gamma(3.0, rate))
    value, slope = pg.function([rate], [moved, pg.grad(moved.sum(), rate)])([2.0, 1.0])
    np.testing.assert_allclose(value, [0.35, 900], rtol=1e-13)
    np.testing.assert_allclose(slope, [-0.7 / 4, -900], rtol=1e-9)


@pytest.mark.parametrize(
    "family",
    [
        dist.Poisson,
        lambda a: dist.Censored(dist.Normal(a), 0),
        lambda a: dist.Dirichlet([a, 1.0]),
        lambda a: dist.Mixture(dist.Categorical([0.5, 0.5]), dist.Normal([0, a])),
        lambda a: dist.LowRankMultivariateNormal(0, [[a], [1.0]], [1.0, 1.0]),
    ],
)
def test_noise_that_a_value_does_not_determine_is_refused(family):
    x = pg.ones(2)
    with pytest.raises(NotImplementedError, match="does not determine the noise"):
        transport(x, family(1.0), family(2.0))


def test_a_series_is_given_another_length():
    walk = dist.TransformedDistribution(dist.GaussianRandomWalk(np.ones(2), 3), EXP)
    assert with_length(dist.Independent(walk, 1), 7).event_shape == (2, 7)
    assert with_length(dist.AR([0.5, 0.2], steps=3), 7).steps == 5
    assert (time_axis(walk), time_axis(dist.Normal(Z))) == (-1, None)

    means = pg.constant(np.ones((3, 2)))
    chain = dist.HiddenMarkovModel(
        [0.5, 0.5], np.eye(2), dist.Normal(means), 3, time_varying="observation_distribution"
    )
    longer = with_length(chain, 5, {means: pg.zeros((5, 2))})
    assert on_host(longer.log_prob(np.zeros(5))) == pytest.approx(5 * stats.norm.logpdf(0))


def test_a_matrix_normal_keeps_its_noise():
    rng = np.random.default_rng(0)
    z, (a, c), (b, d) = rng.normal(size=(2, 3)), *(np.tril(rng.random((2, n, n))) for n in (2, 3))
    old, new = dist.MatrixNormal(1.0, a, b), dist.MatrixNormal(-2.0, c, d)
    moved = transport(pg.constant(1 + a @ z @ b.T), old, new)
    np.testing.assert_allclose(pg.known_value(moved), c @ z @ d.T - 2)
