"""The vector-valued and matrix-valued families inside models, against known posteriors."""

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg
from probgraph import distributions as dist

COV = np.array([[2.0, -0.6, 0.3], [-0.6, 0.5, 0.1], [0.3, 0.1, 1.0]])
ROWS = np.random.default_rng(0).multivariate_normal(np.zeros(3), COV, 40)


def posterior(model):
    return pg.sample(model, draws=1000, chains=4, seed=1, progress=False)["posterior"]


def assert_mean(draws, expected):
    flat = np.reshape(np.asarray(draws), (*draws.shape[:2], -1))
    for i, value in enumerate(np.broadcast_to(expected, draws.shape[2:]).ravel()):
        entry = flat[..., i]
        error = az.mcse(entry) if entry.std() > 1e-12 else 1e-12
        assert abs(entry.mean() - value) < 4.5 * error


@pytest.mark.slow
def test_conjugate_posteriors():
    m, counts, y = pg.Model(), np.array([3, 0, 9]), np.array([2.0, -1, 0.5, 4])
    shares = m.latent("shares", dist.Dirichlet(np.array([1.0, 0.5, 2])))
    m.observe("counts", dist.Multinomial(12, shares), counts)
    m.observe("labels", dist.Categorical(shares), [0, 0, 2])
    effects = m.latent("effects", dist.ZeroSumNormal(2.0, (4,)))
    m.observe("y", dist.Normal(effects, 1.0), y)
    precision = m.latent("precision", dist.Wishart(4.0, np.eye(3)))
    m.observe("rows", dist.MultivariateNormal(0.0, precision_matrix=precision), ROWS)
    draws = posterior(m)
    assert_mean(draws["shares"], np.array([6, 0.5, 12]) / 18.5)
    assert_mean(draws["effects"], 0.8 * (y - y.mean()))
    assert_mean(draws["precision"], 44 * np.linalg.inv(np.eye(3) + ROWS.T @ ROWS))


@pytest.mark.slow
def test_a_correlation_against_quadrature():
    m, rows = pg.Model(), ROWS[:, :2]
    scales = np.sqrt(np.diag(COV))[:2]
    factor = m.latent("factor", dist.LKJCholesky(2, 2.0))
    m.observe("rows", dist.MultivariateNormal(0.0, scale_tril=scales[:, None] * factor), rows)
    r, (a, b) = np.linspace(-0.999, 0.999, 2001), (rows / scales).T
    log_weight = (1 - 20) * np.log1p(-r * r) - (a @ a + b @ b - 2 * r * (a @ b)) / (2 - 2 * r * r)
    assert_mean(posterior(m)["factor"][..., 1, 0], np.average(r, weights=np.exp(log_weight)))


@pytest.mark.slow
def test_priors_are_sampled_with_their_own_moments():
    tril = np.linalg.cholesky(COV)
    priors = {
        "normal": dist.MultivariateNormal(np.array([[0.0], [50.0]]), COV),
        "low_rank": dist.LowRankMultivariateNormal(1.0, tril[:, :1], np.ones(3)),
        "student": dist.MultivariateStudentT(9.0, 2.0, tril),
        "walk": dist.GaussianRandomWalk(0.5, 4),
        "ar": dist.AR([0.5, 0.6], steps=3, constant=True, init_dist=dist.Normal()),
        "lkj": dist.LKJ(3, 2.0),
        "factor": dist.WishartCholesky(6.0, COV),
    }
    m = pg.Model()
    for name, prior in priors.items():
        m.latent(name, prior)
    draws = posterior(m)
    for name, prior in priors.items():
        mean, variance = pg.function([], [prior.mean, prior.variance])()
        assert_mean(draws[name], mean)
        assert_mean((draws[name] - mean) ** 2, variance)


def test_families_as_likelihoods_on_named_dimensions():
    """Latents with dims have lengths that are unknown when the graph is built."""
    covariance, shares, total = ROWS.T @ ROWS, np.array([[0.2, 0.5, 0.3]] * 2), 5
    correlation = np.corrcoef(ROWS.T)
    likelihoods = {
        "ordered": (lambda v: dist.OrderedLogistic(v, [-1.0, 1.0]), [0, 2, 1]),
        "categorical": (lambda v: dist.Categorical(logits=v), [0, 2, 1, 1]),
        "counts": (lambda v: dist.DirichletMultinomial(v, total), [[1, 4, 0], [2, 2, 1]]),
        "dirichlet": (dist.Dirichlet, shares),
        "normal": (lambda v: dist.MultivariateNormal(v, pg.diag(v)), ROWS),
        "low_rank": (lambda v: dist.LowRankMultivariateNormal(v, v[:, None], v), ROWS),
        "student": (lambda v: dist.MultivariateStudentT(v[0], v, pg.diag(v)), ROWS),
        "zero_sum": (lambda v: dist.ZeroSumNormal(v[0], v.shape), shares - 1 / 3),
        "walk": (lambda v: dist.GaussianRandomWalk(v, 40), ROWS.T),
        "ar": (lambda v: dist.AR(v / 9, steps=37), ROWS.T),
        "lkj": (lambda v: dist.LKJ(3, v[0]), correlation),
        "wishart": (lambda v: dist.Wishart(40, pg.diag(v)), covariance),
    }
    m, point = pg.Model(coords={"side": list("abc")}), np.array([0.5, 1.0, 2.0])
    v = m.latent("v", dist.Exponential(1.0), dims="side")
    for name, (build, value) in likelihoods.items():
        m.observe(name, build(v), value)
    terms = [
        pg.sum(build(pg.constant(point)).log_prob(np.array(x))) for build, x in likelihoods.values()
    ]
    assert_allclose(m.log_density({"v": point}), sum(terms).eval() - point.sum())
