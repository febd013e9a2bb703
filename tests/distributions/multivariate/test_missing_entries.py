"""Gaps in Gaussian vectors, against the dense formulas for marginals and conditionals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import probgraph as pg
from probgraph import distributions as dist

N, DRAWS = 7, 20_000
W = np.random.default_rng(0).normal(size=(N, 2))
LOC, NOISE = np.linspace(-1, 1, N), np.linspace(0.3, 1, N)
COV = W @ W.T + np.diag(NOISE)
START = np.array([[1.0, 0.6], [0.6, 2.0]])
X = np.random.default_rng(1).normal(size=(6, N))
SEEN = (
    np.array([list(row) for row in ("x.x..x.", "..xx.xx", ".x..xxx", "x" * N, "." * N, "x" * N)])
    == "x"
)
GAPPY = np.where(SEEN, X, np.nan)


def ar_moments(start):
    undo = np.eye(N) - 0.6 * np.eye(N, k=-1) + 0.4 * np.eye(N, k=-2)
    undo[:2] = np.eye(N)[:2]
    run = np.linalg.inv(undo)
    shocks = linalg.block_diag(start, 0.49 * np.eye(N - 2))
    return run @ [1, 1, *[0.3] * (N - 2)], run @ shocks @ run.T


def ar(scale, init):
    return dist.AR([0.3, 0.6, -0.4], 0.7 * scale, steps=N - 2, constant=True, init_dist=init)


# name: (the family, given a scale that multiplies its spread; its mean and covariance at 1)
CASES = {
    "covariance": (lambda s: dist.MultivariateNormal(LOC, s**2 * COV), LOC, COV),
    "precision": (
        lambda s: dist.MultivariateNormal(LOC, precision_matrix=np.linalg.inv(COV) / s**2),
        LOC,
        COV,
    ),
    "factor": (
        lambda s: dist.MultivariateNormal(LOC, scale_tril=s * np.linalg.cholesky(COV)),
        LOC,
        COV,
    ),
    "low rank": (lambda s: dist.LowRankMultivariateNormal(LOC, s * W, s**2 * NOISE), LOC, COV),
    "walk": (
        lambda s: dist.GaussianRandomWalk(0.5 * s, N),
        np.zeros(N),
        np.tri(N) @ np.tri(N).T / 4,
    ),
    "ar": (lambda s: ar(s, dist.Normal(1.0, 2 * s)), *ar_moments(4 * np.eye(2))),
    "ar with a joint start": (
        lambda s: ar(s, dist.MultivariateNormal(1.0, s**2 * START)),
        *ar_moments(START),
    ),
}


def marginals(mean, covariance):
    return np.array(
        [
            stats.multivariate_normal(mean[o], covariance[o][:, o]).logpdf(x[o]) if o.any() else 0
            for x, o in zip(X, SEEN)
        ]
    )


@pytest.mark.quick_for("covariance", "low rank", "walk")
@pytest.mark.parametrize("name", CASES)
def test_marginal_density_and_its_gradient(name):
    build, mean, covariance = CASES[name]
    scale = pg.scalar("scale")
    log_prob = build(scale).log_prob_observed(GAPPY, SEEN)
    f = pg.function([scale], [log_prob, pg.grad(pg.sum(log_prob), scale)])
    found, slope = f(1.0)
    assert_allclose(found, marginals(mean, covariance), atol=1e-10)
    ahead, behind = (marginals(mean, s**2 * covariance).sum() for s in (1 + 1e-6, 1 - 1e-6))
    assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-6)
    assert np.all(f(0.0)[0] == -np.inf)


@pytest.mark.quick_for("walk")
@pytest.mark.parametrize("name", CASES)
def test_gaps_are_drawn_from_their_conditional(name):
    build, mean, covariance = CASES[name]
    value = pg.tensor("value", shape=(None, None, None))
    family, seen = build(1.0), ~pg.isnan(value)
    outputs = [family.sample_missing(pg.RandomStream(0), value, seen)]
    outputs += [family.log_prob_observed(value[0], seen[0]), family.mean, family.variance]
    filled, log_prob, *moments = pg.function([value], outputs)(np.tile(GAPPY, (DRAWS, 1, 1)))
    assert_allclose(log_prob, marginals(mean, covariance), atol=1e-10)
    assert_allclose(moments, [mean, np.diag(covariance)], atol=1e-12)
    for draws, x, o in zip(filled.swapaxes(0, 1), X, SEEN):
        assert np.all(draws[:, o] == x[o])
        gain = np.linalg.solve(covariance[o][:, o], covariance[o][:, ~o]).T
        spread = covariance[~o][:, ~o] - gain @ covariance[o][:, ~o]
        offsets = draws[:, ~o] - mean[~o] - gain @ (x[o] - mean[o])
        z = np.linalg.solve(np.linalg.cholesky(spread), offsets.T)
        assert_allclose(z.mean(1), 0, atol=4.5 / DRAWS**0.5)
        assert_allclose(z @ z.T / DRAWS, np.eye(len(z)), atol=4.5 * (2 / DRAWS) ** 0.5)


@pytest.mark.slow
def test_the_order_may_be_unknown_when_the_graph_is_built():
    rho = pg.vector("rho")
    family = dist.AR(rho, 0.7, steps=N - 2, constant=True, init_dist=dist.Normal(1.0, 2.0))
    found = family.log_prob_observed(GAPPY, SEEN).eval({rho: [0.3, 0.6, -0.4]})
    assert_allclose(found, marginals(*CASES["ar"][1:]), atol=1e-10)


def test_an_explosive_series_keeps_its_digits():
    x, seen = np.ones(400), np.arange(400) != 390
    family = dist.AR([1.5], 1e-3, steps=399, init_dist=dist.Normal(0.0, 1.0))
    filled = family.sample_missing(pg.RandomStream(0), x, seen).eval()
    assert abs(filled[390] - 3 / 3.25) < 5e-3


def test_bad_input_is_refused_with_its_cause():
    with pytest.raises(TypeError, match="booleans"):
        dist.GaussianRandomWalk(1.0, N).log_prob_observed(X, SEEN.astype(int))
    with pytest.raises(NotImplementedError, match="unless init_dist is Normal"):
        ar(1.0, dist.Cauchy()).log_prob_observed(X, SEEN)
