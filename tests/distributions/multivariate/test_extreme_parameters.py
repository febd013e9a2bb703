"""The same families where textbook formulas lose their digits, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate

lg = mp.loggamma


def dirichlet(a, x):
    return lg(sum(a)) + sum((a * mp.log(x) - mp.log(x) - lg(a)) for a, x in zip(a, x))


def multinomial(n, p, x):
    return lg(n + 1) + sum((x * mp.log(p) if x else 0) - lg(x + 1) for p, x in zip(p, x))


def dirichlet_multinomial(a, n, x):
    terms = (lg(a + x) - lg(a) - lg(x + 1) for a, x in zip(a, x))
    return lg(n + 1) + lg(sum(a)) - lg(n + sum(a)) + sum(terms)


def categorical(logits, k):
    return logits[int(k)] - mp.log(sum(map(mp.exp, logits)))


def ordered(predictor, cuts, k):
    below = [0, *(mp.sigmoid(c - predictor) for c in cuts), 1]
    return mp.log(below[int(k) + 1] - below[int(k)])


def square_form(matrix, x):
    return (mp.matrix(x).T * mp.lu_solve(matrix, mp.matrix(x)))[0]


def student(df, loc, factor, x):
    scale, n = mp.matrix(factor) * mp.matrix(factor).T, len(x)
    height = lg((df + n) / 2) - lg(df / 2) - n * mp.log(df * mp.pi) / 2 - mp.log(mp.det(scale)) / 2
    return height - (df + n) / 2 * mp.log1p(square_form(scale, [a - loc for a in x]) / df)


def low_rank(loc, factor, noise, x):
    covariance = mp.matrix(factor) * mp.matrix(factor).T + mp.diag(noise)
    square = square_form(covariance, [a - loc for a in x])
    return -(square + mp.log(mp.det(2 * mp.pi * covariance))) / 2


def lkj(eta, r):
    """Equation 16 of Lewandowski, Kurowicka and Joe (2009)."""
    d, total = len(r), (eta - 1) * mp.log(mp.det(mp.matrix(r)))
    for k in range(1, d):
        b = eta + mp.mpf(d - k - 1) / 2
        total -= (d - k) * ((2 * eta - 2 + d - k) * mp.log(2) + 2 * lg(b) - lg(2 * b))
    return total


def wishart(df, scale, w):
    scale, w = mp.matrix(scale), mp.matrix(w)
    ratio = scale**-1 * w
    kernel = (
        (df - 3) * mp.log(mp.det(w)) - ratio[0, 0] - ratio[1, 1] - df * mp.log(mp.det(2 * scale))
    )
    return kernel / 2 - mp.log(mp.pi) / 2 - lg(df / 2) - lg((df - 1) / 2)


def correlation(r):
    return np.array([[1, r, -r], [r, 1, 2 * r], [-r, 2 * r, 1]])


P, S = np.array([0.125, 0.25, 0.625]), np.array([[2, 0.5], [0.5, 1]])
TILT, L = np.array([1.0, -3, 2]), [[2, 0], [1, 0.5]]


def rows(big):
    """For each family: its builder, its reference, and rows of parameters followed by a value."""
    root = big**0.5
    near = big * P + root * TILT
    return {
        "dirichlet": (
            dist.Dirichlet,
            dirichlet,
            [
                (near, P),
                (big * P[::-1], P),
                ([1e-8, 1e-3, big], P),
                ([1e-8] * 3, [1e-30, 0.5, 0.5]),
            ],
        ),
        "multinomial": (
            dist.Multinomial,
            multinomial,
            [
                (big, P, near),
                (big, P, [big, 0, 0]),
                (big, [0, 0.5, 0.5], [0, big / 2, big / 2]),
                (3, [0, 0.25, 0.75], [0, 1, 2]),
                (0, P, [0, 0, 0]),
            ],
        ),
        "dirichlet multinomial": (
            dist.DirichletMultinomial,
            dirichlet_multinomial,
            [
                (big * P, 8, [1, 2, 5]),
                (big * P, big, near),
                (big * big * P, big, near),
                (P, big, near),
                (P, big, [big - 1, 0, 1]),
                (1e-8 * P, 8, [0, 8, 0]),
            ],
        ),
        "categorical": (
            lambda logits: dist.Categorical(logits=logits),
            categorical,
            [([0, -40, -np.inf], 0), ([800, -800, 0], 1), ([big, big + 1, 0], 0)],
        ),
        "ordered": (
            dist.OrderedLogistic,
            ordered,
            [(800, [0, 1], 1), (-100, [0, 1], 1), (-40, [0, 1], 0), (0.5, [0, 1e-12], 1)],
        ),
        "student": (
            dist.MultivariateStudentT,
            student,
            [(big, 0, L, [1, 2]), (1e-3, 0, L, [1, 2]), (3, 1, L, [1e30, -1e25])],
        ),
        "low rank": (
            lambda loc, *rest: dist.LowRankMultivariateNormal(loc[None], *rest),
            low_rank,
            [(0, [[1], [2], [-1]], [1 / big] * 3, [1, 2, -1 + 1 / root])],
        ),
        "lkj": (
            lambda eta: dist.LKJ(3, eta),
            lkj,
            [(big, correlation(1 / root)), (big, correlation(0.25)), (1e-6, correlation(0.25))],
        ),
        "wishart": (
            dist.Wishart,
            wishart,
            [(big, S, big * S + root * np.eye(2)), (big, S, S), (1.001, S, 1e-6 * S)],
        ),
    }


@pytest.mark.quick_for("float32")
@pytest.mark.parametrize("name", rows(1.0))
@pytest.mark.parametrize(
    ("dtype", "big", "tolerance"), [("float64", 2.0**40, 1e-9), ("float32", 2.0**16, 1e-4)]
)
def test_extreme_parameters(name, dtype, big, tolerance):
    build, reference, table = rows(big)[name]
    table = [[np.array(x, dtype) for x in row] for row in table]
    *inputs, x = (pg.tensor(f"x{i}", shape=a.shape, dtype=dtype) for i, a in enumerate(table[0]))
    log_prob = build(*inputs).log_prob(x)
    slopes = pg.grad(log_prob, inputs) if dtype == "float64" else []
    f = pg.function([*inputs, x], [log_prob, *slopes])
    for row in table:
        with mp.workdps(100):
            expected = reference(
                *(np.vectorize(mp.mpf, [object])(a.astype(float)).tolist() for a in row)
            )
        found, *gradients = f(*row)
        assert found.dtype == dtype
        assert_allclose(found, float(expected), rtol=tolerance, err_msg=str(row))
        assert all(np.isfinite(g).all() for g in gradients), row


def test_entropies_at_huge_concentrations():
    big = 2.0**40
    a = [mp.mpf(big * p) for p in P]
    with mp.workdps(60):
        log_beta = sum(map(lg, a)) - lg(big)
        expected = log_beta - sum((a - 1) * (mp.digamma(a) - mp.digamma(big)) for a in a)
    families = dist.Dirichlet(big * P), dist.MultivariateStudentT(big, 0.0, np.array(L))
    found = evaluate([family.entropy() for family in families], {})
    assert_allclose(found, [float(expected), 1 + np.log(2 * np.pi)], rtol=1e-9)


def test_known_lkj_densities():
    pair = dist.LKJ(2, 3.0).log_prob(np.array([[1, 0.3], [0.3, 1]]))
    found = evaluate([pair, dist.LKJ(3, 1.0).log_prob(np.eye(3))], {})
    assert_allclose(found, [-0.25315988008005, -1.5963125911389], rtol=1e-12)


def test_a_category_that_is_ruled_out_spoils_no_gradient():
    logits, probs = pg.vector("logits"), pg.vector("probs")
    entropy = dist.Categorical(logits=logits).entropy()
    chosen = dist.Categorical(probs).log_prob(1) + dist.Multinomial(3, probs).log_prob([1, 2, 0])
    f = pg.function([logits, probs], [entropy, pg.grad(entropy, logits), pg.grad(chosen, probs)])
    value, slope, pull = f([0, np.log(3), -np.inf], [0.25, 0.75, 0])
    assert_allclose(value, 0.56233514461881, rtol=1e-12)
    assert_allclose(slope, [0.2059898, -0.2059898, 0], rtol=1e-6)
    assert_allclose(pull, [4, 4, 0])


def test_far_tails_of_categories():
    family, grades = dist.Categorical(logits=[-900.0, 0, -50]), dist.OrderedLogistic(-800, [0, 1])
    found = evaluate([family.log_cdf([0, 1]), family.log_sf(1), grades.log_sf(1)], {})
    assert_allclose(np.hstack(found), [-900, -np.exp(-50), -50, -801], rtol=1e-12)


def laplacian(n):
    weights = np.triu(np.random.default_rng(0).random((n, n)), 1)
    return np.diag((weights + weights.T).sum(1)) - weights - weights.T


@pytest.mark.parametrize(
    "family",
    [
        lambda x: dist.MultivariateNormal(0.0, precision_matrix=x),
        lambda x: dist.MultivariateNormal(0.0, x),
        lambda x: dist.Wishart(50.0, x),
        lambda x: dist.WishartCholesky(50.0, rate_matrix=x),
    ],
)
def test_a_constant_matrix_that_is_singular_to_rounding_is_refused(family):
    for n in range(2, 12):
        columns = np.random.default_rng(n).normal(size=(n, n - 1))
        for matrix in laplacian(n), columns @ columns.T:
            with pytest.raises(ValueError, match="singular to rounding"):
                family(matrix)


@pytest.mark.parametrize(("dtype", "jitter"), [("float64", 1e-12), ("float32", 1e-6)])
def test_a_computed_matrix_is_invalid_if_singular_but_not_if_badly_scaled(dtype, jitter):
    times, units = np.linspace(0, 1, 8), np.logspace(-12, 12, 8)
    kernel = np.exp(-((times[:, None] - times) ** 2) / 4) + jitter * np.eye(8)
    matrices = np.array([laplacian(8), kernel, units[:, None] * (laplacian(8) + 1) * units], dtype)
    tau = pg.tensor("tau", (200, 1, 1, 1), dtype)
    found = dist.MultivariateNormal(0.0, precision_matrix=tau * matrices).log_prob(
        np.zeros(8, dtype)
    )
    found = found.eval({tau: np.linspace(0.1, 30, 200, dtype=dtype).reshape(tau.shape)})
    assert (found[:, 0] == -np.inf).all()
    assert np.isfinite(found[:, 1:]).all()


def test_a_long_gap_at_the_end_of_an_explosive_series_changes_nothing():
    start, x = dist.Normal(0.0, 1.0), np.append([0.5, 1.0, 0.7], np.zeros(60))
    short, long = (dist.AR([1.7, 0.3], 0.37, steps=n, init_dist=start) for n in (1, 61))
    found, exact = evaluate([long.log_prob_observed(x, x != 0), short.log_prob(x[:3])], {})
    assert found == pytest.approx(exact, rel=1e-10)


@pytest.mark.parametrize("size", [3, 40])
def test_gaps_do_not_square_the_condition_number_of_a_factor(size):
    factor, x = np.eye(size), np.zeros(size)
    factor[1, :2], x[1] = (1, 1e-9), 2e-9
    part = dist.MultivariateNormal(0.0, scale_tril=factor).log_prob_observed(x, np.arange(size) < 2)
    assert evaluate([part], {})[0] == pytest.approx(-np.log(2 * np.pi * 1e-9) - 2)
