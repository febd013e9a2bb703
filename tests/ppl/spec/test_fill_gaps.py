"""New entries of a vector, drawn given its old ones, against closed forms."""

import mpmath
import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.ppl.spec.missing import can_fill, fill_gaps

N = 5000
COV = np.array([[2.0, 0.6, 0.9], [0.6, 1.0, 0.3], [0.9, 0.3, 1.5]])
X, LAST = np.array([4.0, 0.5, 0.0]), np.array([False, False, True])
GAIN = np.linalg.solve(COV[:2, :2], COV[:2, 2])
REST = COV[2, 2] - GAIN @ COV[:2, 2]


def draws_of(family, x=X, gaps=LAST):
    every = pg.constant(np.tile(x, (N, 1)))
    found = fill_gaps(family, pg.RandomStream(0), every, np.tile(gaps, (N, 1))).eval()
    assert (found[:, ~gaps] == x[~gaps]).all()
    return found[:, gaps]


def mixed(weights, parts):
    return lambda x: sum(w * part.cdf(x) for w, part in zip(weights, parts)) / sum(weights)


def normal_mixture():
    weights = [
        w * stats.multivariate_normal([m, m], COV[:2, :2]).pdf(X[:2])
        for w, m in [(0.8, 0), (0.2, 2)]
    ]
    return mixed(weights, [stats.norm(m + GAIN @ (X[:2] - m), REST**0.5) for m in (0, 2)])


def t_conditional(df, r):
    spread = REST * (df + r @ np.linalg.solve(COV[:2, :2], r)) / (df + 2)
    return stats.t(df + 2, 1 + GAIN @ r, spread**0.5).cdf


WEIGHTS = dist.Categorical([0.8, 0.2])
CASES = {
    "t": (
        lambda: dist.MultivariateStudentT(3, 1, np.linalg.cholesky(COV)),
        t_conditional(3, X[:2] - 1),
    ),
    "geometric walk": (
        lambda: dist.TransformedDistribution(dist.GaussianRandomWalk(0.3, 3), dist.bijectors.Exp()),
        stats.lognorm(0.3, scale=0.5).cdf,
    ),
    "mixture": (
        lambda: dist.Mixture(WEIGHTS, dist.MultivariateNormal([[0], [2]], COV)),
        normal_mixture(),
    ),
    "list of components": (
        lambda: dist.Mixture(WEIGHTS, [dist.MultivariateNormal(m, COV) for m in (0, 2)]),
        normal_mixture(),
    ),
    "latent class": (
        lambda: dist.Mixture(WEIGHTS, dist.Independent(dist.Normal([[1] * 3, [3] * 3]), 1)),
        mixed(
            [0.8, 0.2] * stats.norm([[1], [3]]).pdf(X[:2]).prod(1), [stats.norm(1), stats.norm(3)]
        ),
    ),
    "ar from a heavy start": (
        lambda: dist.AR([0.6, 0.2], 2, steps=1, init_dist=dist.Cauchy()),
        stats.norm(1.1, 2).cdf,
    ),
    "derived": (
        lambda: dist.Derived(lambda rng: pg.cumsum(rng.draw(dist.Laplace(np.zeros(3))))),
        stats.laplace(0.5).cdf,
    ),
}


@pytest.mark.quick_for("geometric")
@pytest.mark.parametrize("name", CASES)
def test_the_last_entry_has_its_conditional_distribution(name):
    family, cdf = CASES[name]
    assert stats.kstest(draws_of(family())[:, 0], cdf).pvalue > 1e-3


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("form", ["covariance_matrix", "scale_tril", "precision_matrix"])
@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5, 6, 7, 8], [6, 0, 1, 7, 2, 3, 8, 4, 5]])
def test_a_gaussian_process_is_exact_where_new_inputs_repeat_old_ones(form, order):
    at = np.array([0, 1, 2, 3, 4, 5, 2, 5, 2.5])[order]
    gaps, x = np.array(order) > 5, np.sin(at)
    kernel = np.exp(-np.square(at[:, None] - at) / 4) + 1e-10 * np.eye(9)
    with mpmath.workdps(50):
        precision = mpmath.matrix(kernel.tolist()) ** -1
        precision, factor = (
            np.array(a.tolist(), float) for a in (precision, mpmath.cholesky(precision**-1))
        )
    gain = np.linalg.solve(kernel[~gaps][:, ~gaps], kernel[~gaps][:, gaps]).T
    root = np.linalg.cholesky(kernel[gaps][:, gaps] - gain @ kernel[~gaps][:, gaps])
    given = {"covariance_matrix": kernel, "scale_tril": factor, "precision_matrix": precision}
    draws = draws_of(dist.MultivariateNormal(**{form: given[form]}), x, gaps)
    z = np.linalg.solve(root, (draws - gain @ x[~gaps]).T)
    np.testing.assert_allclose(z.mean(1), 0, atol=4 / N**0.5)
    np.testing.assert_allclose(z @ z.T / N, np.eye(3), atol=4 * (2 / N) ** 0.5)


def test_what_has_no_conditional_draw_is_refused():
    ordered = dist.TransformedDistribution(dist.Normal(np.zeros(3)), dist.bijectors.Ordered())
    shares = dist.Mixture(WEIGHTS, dist.Dirichlet(np.ones((2, 3))))
    assert not any(can_fill(family, LAST) for family in (ordered, shares, dist.ZeroSumNormal(1, 3)))
