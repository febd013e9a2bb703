"""Closed-form divergences against sums and integrals of SciPy's densities."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.distributions.combinators.independent import Independent

# Each entry is a distribution and SciPy's twin. Every ordered pair within a group is tried.
CONTINUOUS = [
    [(dist.Normal(m, s), stats.norm(m, s)) for m, s in [(0, 1), (1, 2.5)]],
    [(dist.LogNormal(m, s), stats.lognorm(s, scale=np.exp(m))) for m, s in [(0, 1), (1, 0.9)]],
    [(dist.HalfNormal(s), stats.halfnorm(0, s)) for s in (1, 3)],
    [(dist.Laplace(m, s), stats.laplace(m, s)) for m, s in [(0, 1), (1, 2.5)]],
    [(dist.Cauchy(m, s), stats.cauchy(m, s)) for m, s in [(0, 1), (1, 2.5)]],
    [(dist.Beta(a, b), stats.beta(a, b)) for a, b in [(2, 3), (7, 1.5)]],
    [(dist.InverseGamma(a, b), stats.invgamma(a, scale=b)) for a, b in [(2, 3), (7, 1.5)]],
    [
        (dist.Gamma(2.5, 3), stats.gamma(2.5, scale=1 / 3)),
        (dist.Exponential(2), stats.expon(scale=0.5)),
        (dist.Chi2(5), stats.chi2(5)),
    ],
]
COUNTS = np.arange(200)
TRIPLES = np.array([(i, j, 4 - i - j) for i in range(5) for j in range(5 - i)])
P, Q = np.array([0.2, 0.5, 0.3]), np.array([0.6, 0.4, 0.0])
DISCRETE = [
    [(dist.Poisson(r), stats.poisson(r).pmf(COUNTS[:80])) for r in (0, 2, 7.5)],
    [(dist.Bernoulli(p), [1 - p, p]) for p in (0.0, 0.3, 0.9, 1.0)],
    [(dist.Binomial(9, p), stats.binom(9, p).pmf(COUNTS)) for p in (0.3, 0.9)],
    [(dist.Geometric(p), stats.geom(p).pmf(COUNTS + 1)) for p in (0.3, 0.9)],
    [(dist.Multinomial(4, p), stats.multinomial(4, p).pmf(TRIPLES)) for p in (P, P[::-1])],
    [
        (dist.Categorical(Q), Q),
        (dist.Categorical(logits=np.log(P) + 3), P),
        (dist.OrderedLogistic(0, special.logit([0.1, 0.7])), [0.1, 0.6, 0.3]),
    ],
]


def kl(p, q):
    return evaluate([dist.kl_divergence(p, q)], {})[0]


def by_quadrature(p, q):
    def integrand(x):
        return np.nan_to_num(np.exp(p.logpdf(x)) * (p.logpdf(x) - q.logpdf(x)))

    edges = np.unique([*p.support(), p.median(), q.median()])
    with np.errstate(all="ignore"):
        return integrate.tanhsinh(integrand, edges[:-1], edges[1:]).integral.sum()


@pytest.mark.parametrize("group", CONTINUOUS, ids=lambda group: type(group[0][0]).__name__)
def test_continuous_pairs(group):
    for (p, p_twin), (q, q_twin) in itertools.permutations(group, 2):
        assert_allclose(kl(p, q), by_quadrature(p_twin, q_twin), rtol=1e-7)


@pytest.mark.parametrize("group", DISCRETE, ids=lambda group: type(group[0][0]).__name__)
def test_discrete_pairs(group):
    for (p, p_mass), (q, q_mass) in itertools.product(group, repeat=2):
        assert_allclose(kl(p, q), special.rel_entr(p_mass, q_mass).sum(), rtol=1e-10)


def test_normal_vectors_in_every_form():
    rng = np.random.default_rng(0)
    m, w, d = rng.normal(size=(6, 3)), rng.normal(size=(6, 3, 2)), rng.uniform(0.5, 2, (6, 3))
    w[5] = 0
    covariances = w @ w.swapaxes(1, 2) + d[:, None] * np.eye(3)
    families = [
        dist.MultivariateNormal(m[0], covariances[0]),
        dist.MultivariateNormal(m[1], precision_matrix=np.linalg.inv(covariances[1])),
        dist.MultivariateNormal(m[2], scale_tril=np.linalg.cholesky(covariances[2])),
        *(dist.LowRankMultivariateNormal(m[i], w[i], d[i]) for i in (3, 4)),
        Independent(dist.Normal(m[5], np.sqrt(d[5])), 1),
    ]
    twins = [stats.multivariate_normal(*moments) for moments in zip(m, covariances)]
    for (p, p_twin), (q, q_twin) in itertools.product(zip(families, twins), repeat=2):
        # The log ratio is quadratic, so these six points integrate it exactly.
        steps = np.linalg.cholesky(3 * p_twin.cov).T
        x = p_twin.mean + np.vstack([steps, -steps])
        assert_allclose(kl(p, q), np.mean(p_twin.logpdf(x) - q_twin.logpdf(x)), atol=1e-12)


def test_dirichlet_in_a_batch():
    a, b = np.array([1.5, 2, 4]), np.array([[3.0, 1, 1], [0.5, 6, 2]])
    x = np.random.default_rng(0).dirichlet(a, 100_000).T
    ratios = np.array([stats.dirichlet(a).logpdf(x) - stats.dirichlet(row).logpdf(x) for row in b])
    error = kl(dist.Dirichlet(a), dist.Dirichlet(b)) - ratios.mean(1)
    assert np.all(np.abs(error) < 4.5 * stats.sem(ratios, 1))


def test_uniform_must_be_covered():
    assert_allclose(kl(dist.Uniform(0, 1), dist.Uniform([-1, 0.5], 2)), [np.log(3), np.inf])


def test_close_distributions_keep_their_digits():
    step = 2.0**-30
    assert_allclose(kl(dist.Normal(0, 1 + step), dist.Normal()), step**2, rtol=1e-8)
    assert_allclose(kl(dist.Gamma(1e12, 1), dist.Gamma(1e12, 1 + step)), 5e11 * step**2, rtol=1e-6)


def test_gradients_and_invalid_parameters():
    logits, scale = pg.vector("logits"), pg.scalar("scale")
    choice = dist.kl_divergence(dist.Categorical(logits=logits), dist.Categorical(np.ones(3) / 3))
    normal = dist.kl_divergence(dist.Normal(0, scale), dist.Normal(0, -scale))
    slope, invalid = pg.function([logits, scale], [pg.grad(choice, logits), normal])(
        [0, np.log(3), -np.inf], 1.0
    )
    assert_allclose(slope, [-0.2059898, 0.2059898, 0], rtol=1e-6)
    assert np.isnan(invalid)


@pytest.mark.parametrize(
    ("p", "q", "error", "message"),
    [
        (dist.Normal(), dist.Cauchy(), NotImplementedError, "of Normal from Cauchy"),
        (dist.Normal(), 1.0, TypeError, "two distributions"),
        (dist.Dirichlet(P), dist.Dirichlet(P[:2]), ValueError, "event shapes"),
        (dist.Categorical(P), dist.Categorical([1.0]), ValueError, "numbers of categories"),
        (dist.Binomial(3, 0.5), dist.Binomial(4, 0.5), ValueError, "total counts"),
    ],
)
def test_bad_input_is_refused_with_its_cause(p, q, error, message):
    with pytest.raises(error, match=message):
        dist.kl_divergence(p, q)
