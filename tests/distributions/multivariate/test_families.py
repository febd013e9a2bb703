"""One table of the categorical, vector-valued and matrix-valued families, at ordinary sizes."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import log_prob_inside
from probgraph.distributions.bijectors import Identity, biject_to

LOC, COV = np.array([0.5, -1.0]), np.array([[2.0, -0.6], [-0.6, 0.5]])
TRIL, INVERSE = np.linalg.cholesky(COV), np.linalg.inv(COV)
PROBS, ALPHA = np.array([0.2, 0.5, 0.3]), np.array([1.5, 2.0, 4.0])
FACTOR, NOISE = np.array([[1.0], [-0.5]]), np.array([0.4, 0.9])
CUTS = np.array([-1.0, 0.5])
CHOICES = stats.rv_discrete(values=(range(3), PROBS))
GRADES = stats.rv_discrete(values=(range(3), np.diff([0, *special.expit(CUTS - 0.3), 1])))
NORMAL, WISHART = stats.multivariate_normal(LOC, COV), stats.wishart(5.5, COV)
PROBITS = stats.rv_discrete(values=(range(3), np.diff([0, *special.ndtr(CUTS - 0.3), 1])))
INVERSE_WISHART = stats.invwishart(14.5, 12 * COV)
DRAWS = 20_000


def each(density):
    return lambda xs: [density(x) for x in xs]


def lkj(r):
    """By the vine: the partial correlations are independent beta variables on (-1, 1)."""
    a, b, c = r[1, 0], r[2, 0], r[2, 1]
    reach = np.sqrt((1 - a * a) * (1 - b * b))
    first, second = stats.beta(3, 3, -1, 2), stats.beta(2.5, 2.5, -1, 2)
    return first.logpdf([a, b]).sum() + second.logpdf((c - a * b) / reach) - np.log(reach)


def ar(x):
    return stats.norm(0.2, 1.5).logpdf(x[:2]).sum() + stats.norm(
        0.3 + 0.6 * x[1] - 0.4 * x[0], 0.7
    ).logpdf(x[2])


class Case(NamedTuple):
    family: Callable
    parameters: dict[str, Any]
    reference: Callable  # the log density of a batch of values
    outside: Any


def wishart_factor(factor, matrix=WISHART):
    return matrix.logpdf(factor @ factor.T) + np.log(4 * factor[0, 0] ** 2 * factor[1, 1])


CASES = {
    "categorical": Case(dist.Categorical, {"probs": PROBS}, CHOICES.logpmf, 3),
    "categorical logits": Case(dist.Categorical, {"logits": np.log(PROBS) + 7}, CHOICES.logpmf, -1),
    "ordered": Case(
        dist.OrderedLogistic, {"predictor": 0.3, "cutpoints": CUTS}, GRADES.logpmf, 0.5
    ),
    "probit": Case(dist.OrderedProbit, {"predictor": 0.3, "cutpoints": CUTS}, PROBITS.logpmf, 3),
    "multinomial": Case(
        partial(dist.Multinomial, 6),
        {"probs": PROBS},
        stats.multinomial(6, PROBS).logpmf,
        [1, 2, 2],
    ),
    "multinomial logits": Case(
        partial(dist.Multinomial, 6),
        {"logits": np.log(PROBS) - 2},
        stats.multinomial(6, PROBS).logpmf,
        [7, -1, 0],
    ),
    "dirichlet multinomial": Case(
        partial(dist.DirichletMultinomial, total_count=6),
        {"concentration": ALPHA},
        stats.dirichlet_multinomial(ALPHA, 6).logpmf,
        [1.5, 1.5, 3],
    ),
    "dirichlet": Case(
        dist.Dirichlet, {"concentration": ALPHA}, each(stats.dirichlet(ALPHA).logpdf), [0.5] * 3
    ),
    **{
        f"normal {name}": Case(
            dist.MultivariateNormal, {"loc": LOC, name: matrix}, NORMAL.logpdf, [np.inf, 0]
        )
        for name, matrix in [
            ("covariance_matrix", COV),
            ("precision_matrix", INVERSE),
            ("scale_tril", TRIL),
        ]
    },
    "low rank": Case(
        dist.LowRankMultivariateNormal,
        {"loc": LOC, "cov_factor": FACTOR, "cov_diag": NOISE},
        stats.multivariate_normal(LOC, FACTOR @ FACTOR.T + np.diag(NOISE)).logpdf,
        [np.inf, 0],
    ),
    "student": Case(
        dist.MultivariateStudentT,
        {"df": 12.0, "loc": LOC, "scale_tril": TRIL},
        stats.multivariate_t(LOC, COV, 12).logpdf,
        [0, -np.inf],
    ),
    "zero sum": Case(
        partial(dist.ZeroSumNormal, event_shape=(2, 3)),
        {"scale": 1.3},
        each(
            lambda x: stats.multivariate_normal(
                cov=1.69 * np.kron(np.eye(2) - 1 / 2, np.eye(3) - 1 / 3), allow_singular=True
            ).logpdf(x.ravel())
        ),
        np.ones((2, 3)),
    ),
    "walk": Case(
        partial(dist.GaussianRandomWalk, num_steps=2),
        {"scale": 0.8},
        stats.multivariate_normal(cov=0.64 * np.array([[1, 1], [1, 2]])).logpdf,
        [np.inf, 0],
    ),
    "ar": Case(
        partial(dist.AR, steps=1, constant=True, init_dist=dist.Normal(0.2, 1.5)),
        {"rho": np.array([0.3, 0.6, -0.4]), "sigma": 0.7},
        each(ar),
        [0, 0, np.inf],
    ),
    "lkj": Case(partial(dist.LKJ, 3), {"concentration": 2.5}, each(lkj), 2 * np.eye(3) - 1),
    "lkj cholesky": Case(
        partial(dist.LKJCholesky, 3),
        {"concentration": 2.5},
        each(lambda x: lkj(x @ x.T) + np.log(x[1, 1])),
        np.tri(3),
    ),
    **{
        f"wishart {name}": Case(
            dist.Wishart, {"concentration": 5.5, name: matrix}, each(WISHART.logpdf), -COV
        )
        for name, matrix in [("scale_matrix", COV), ("rate_matrix", INVERSE)]
    },
    "wishart cholesky": Case(
        dist.WishartCholesky, {"concentration": 5.5, "scale_tril": TRIL}, each(wishart_factor), COV
    ),
    "wishart inverse": Case(
        dist.InverseWishart,
        {"concentration": 14.5, "scale_matrix": 12 * COV},
        each(INVERSE_WISHART.logpdf),
        -COV,
    ),
    "wishart inverse cholesky": Case(
        dist.InverseWishartCholesky,
        {"concentration": 14.5, "rate_matrix": INVERSE / 12},
        each(partial(wishart_factor, matrix=INVERSE_WISHART)),
        COV,
    ),
    "matrix normal": Case(
        dist.MatrixNormal,
        {"loc": LOC[None], "scale_tril_row": np.array([[1.5]]), "scale_tril_column": TRIL},
        stats.matrix_normal(LOC[None], 2.25, COV).logpdf,
        [[np.inf, 0]],
    ),
}
every_case = pytest.mark.parametrize("name", CASES)


def values(*nodes):
    return evaluate(nodes, {})


def built(name):
    return CASES[name].family(**CASES[name].parameters)


def symbolic(name, dtype="float64"):
    """The family on inputs of unknown lengths."""
    case = CASES[name]
    inputs = {
        key: pg.tensor(key, shape=(None,) * np.ndim(x), dtype=dtype)
        for key, x in case.parameters.items()
    }
    return case.family(**inputs), list(inputs.values()), list(case.parameters.values())


def valid_points(family, count):
    rng, shape = np.random.default_rng(0), family.event_shape
    if family.support.is_discrete:
        return rng.multinomial(6, PROBS, count) if shape else np.arange(count) % 3
    onto = biject_to(family.support)
    return values(onto.forward(rng.normal(size=(count, *onto.inverse_shape(shape)))))[0]


@every_case
def test_density_in_the_bulk_and_outside(name):
    family, case = built(name), CASES[name]
    x = valid_points(family, 6)
    found, outside = values(family.log_prob(x), family.log_prob(np.array(case.outside)))
    assert_allclose(found, case.reference(x), rtol=1e-10)
    assert outside == -np.inf


@every_case
def test_batches_broadcast(name):
    """A batch in each parameter alone, against values with axes of their own."""
    family, case = built(name), CASES[name]
    x = valid_points(family, 4)
    for key, value in case.parameters.items():
        other = PROBS[::-1] if key == "probs" else 1.2 * value
        pair = [family, case.family(**case.parameters | {key: other})]
        batch = case.family(**case.parameters | {key: np.stack([value, other])})
        assert (batch.batch_shape, batch.event_shape) == ((2,), family.event_shape)
        assert batch.sample(pg.RandomStream(0), 3).shape == (3, 2, *family.event_shape)
        found, *expected = values(batch.log_prob(x[:, None]), *(d.log_prob(x) for d in pair))
        assert_allclose(found.T, expected, rtol=1e-10)
        if name != "ar":  # whose moments are loops, and so are compiled
            found, *expected = values(batch.variance, *(d.variance for d in pair))
            assert_allclose(found, expected, rtol=1e-10)


@every_case
def test_total_mass_is_one(name):
    family = built(name)
    if family.support.is_discrete:
        grid = list(itertools.product(range(7), repeat=3)) if family.event_dim else range(-1, 5)
        assert_allclose(np.exp(values(family.log_prob(np.array(grid)))[0]).sum(), 1, rtol=1e-12)
        return
    # The trapezoid rule in free coordinates, which sinh stretches to reach the tails.
    onto = biject_to(family.support)
    shape = onto.inverse_shape(family.event_shape)
    size = int(np.prod(shape))
    reach = 2.4 if name.startswith(("lkj", "wishart")) else 3.8
    axis, step = np.linspace(-reach, reach, 150 if size == 2 else 45, retstep=True)
    u = np.stack(np.meshgrid(*[axis] * size), -1).reshape(-1, size)
    x, log_det = values(*onto.forward_and_log_det(np.sinh(u).reshape(-1, *shape)))
    mass = np.exp(values(log_prob_inside(family, x))[0] + log_det) * np.cosh(u).prod(-1)
    assert_allclose(mass.sum() * step**size, 1, rtol=2e-3)


def assert_mean(samples, expected):
    error = samples.std(0) / np.sqrt(len(samples))
    assert np.all(np.abs(samples.mean(0) - expected) <= 4.5 * error + 1e-12)


@pytest.mark.quick_for("categorical", "normal precision_matrix")
@every_case
def test_draws_match_the_moments_and_entropy(name):
    family, inputs, numbers = symbolic(name)
    x = family.sample(pg.RandomStream(1), DRAWS)
    outputs = [x, family.log_prob(x), family.mean, family.variance]
    if "multinomial" not in name:
        outputs.append(family.entropy())
    draws, log_prob, mean, variance, *entropy = pg.function(inputs, outputs)(*numbers)
    assert (draws.dtype.kind == "i") == family.support.is_discrete
    assert_allclose(log_prob[:5], CASES[name].reference(draws[:5]), rtol=1e-9)
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, variance)
    for expected in entropy:
        assert_mean(-log_prob, expected)


def onto_parameter(family, key):
    allowed = getattr(type(family), key).constraint
    return Identity() if allowed is constraints.logit_vector else biject_to(allowed)


@pytest.mark.quick_for("ordered", "low rank", "lkj cholesky")
@every_case
def test_gradients_match_finite_differences(name):
    family, case = built(name), CASES[name]
    maps = {key: onto_parameter(family, key) for key in case.parameters}
    given = dict(case.parameters)
    point = valid_points(family, 3)
    if not family.support.is_discrete:
        maps["value"], given["value"] = biject_to(family.support), point
    starts = values(*(maps[key].inverse(x) for key, x in given.items()))
    free = [pg.tensor(key, shape=x.shape) for key, x in zip(maps, starts)]
    nodes = {key: maps[key].forward(x) for key, x in zip(maps, free)}
    x = nodes.pop("value", point)
    total = pg.sum(case.family(**nodes).log_prob(x))
    f = pg.function(free, [total, *pg.grad(total, free)])
    rng = np.random.default_rng(0)
    for i, gradient in enumerate(f(*starts)[1:]):
        step = 1e-6 * rng.normal(size=gradient.shape)
        ahead, behind = (f(*starts[:i], starts[i] + s, *starts[i + 1 :])[0] for s in (step, -step))
        assert_allclose(np.sum(gradient * step), (ahead - behind) / 2, rtol=1e-5, atol=1e-13)


@every_case
def test_float32_stays_float32(name):
    case = CASES[name]
    family = case.family(**{key: np.float32(x) for key, x in case.parameters.items()})
    x = valid_points(built(name), 6)
    single = x if family.support.is_discrete else np.float32(x)
    floats = [family.log_prob(single), family.mean, family.variance]
    floats += [] if family.support.is_discrete else [family.sample(pg.RandomStream(0))]
    floats += [] if "multinomial" in name else [family.entropy()]
    assert [node.dtype for node in floats] == [np.float32] * len(floats)
    assert_allclose(values(floats[0])[0], case.reference(x), rtol=1e-4)


INVALID = {
    "probs": [0.5, 0.6, 0.1],
    "logits": [np.inf, 0, 0],
    "cutpoints": [1.0, 0.0],
    "covariance_matrix": [[1.0, 2], [2, 1]],
    "precision_matrix": [[1.0, 0.5], [0, 1]],
    "scale_tril": [[1.0, 0], [1, 0]],
    "scale_matrix": np.zeros((2, 2)),
    "rate_matrix": -COV,
    "cov_diag": [1.0, 0.0],
    "df": 0.0,
    "scale": -1.0,
    "sigma": 0.0,
}


@every_case
def test_invalid_parameters_are_caught(name):
    case, x = CASES[name], valid_points(built(name), 2)
    for key in case.parameters.keys() & {*INVALID, "concentration"}:
        bad = np.array(INVALID.get(key, -case.parameters[key]))
        with pytest.raises(ValueError, match=f"{key} must be .* but {key} is"):
            case.family(**case.parameters | {key: bad})
        node = pg.tensor(key, shape=bad.shape)
        log_prob = case.family(**case.parameters | {key: node}).log_prob(x)
        assert evaluate([log_prob], {node: bad})[0].tolist() == [-np.inf] * 2


def test_a_bad_matrix_raises_nothing_once_compiled():
    matrix = pg.matrix("matrix")
    outputs = [
        dist.MultivariateNormal(0.0, matrix).log_prob(LOC),
        dist.Wishart(3, matrix).log_prob(COV),
    ]
    assert pg.function([matrix], outputs)(-COV) == [-np.inf] * 2


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (dist.Categorical, TypeError, "exactly one of probs and logits"),
        (lambda: dist.MultivariateNormal(LOC, COV, COV), TypeError, "exactly one"),
        (
            lambda: dist.MultivariateNormal(PROBS, COV),
            ValueError,
            "3 entries, but the matrix has 2",
        ),
        (lambda: dist.MultivariateNormal(0.0, np.ones((2, 3))), ValueError, "square"),
        (lambda: dist.MultivariateStudentT(3.0), TypeError, "needs a scale_tril"),
        (lambda: dist.Wishart(0.9, COV), ValueError, "above the number of rows less 1"),
        (lambda: dist.InverseWishart(0.9, COV), ValueError, "above the number of rows less 1"),
        (lambda: dist.MatrixNormal(PROBS, TRIL, TRIL), ValueError, r"matrix of shape \(2, 2\)"),
        (lambda: dist.LKJ(2.5), TypeError, "dimension must be a whole number"),
        (lambda: dist.GaussianRandomWalk(1.0, 0), ValueError, "at least 1, but it is 0"),
        (lambda: dist.ZeroSumNormal(1.0, ()), ValueError, "at least one axis"),
        (lambda: dist.AR([0.5], steps=3, constant=True), ValueError, "lags"),
        (lambda: dist.AR([0.5], steps=3, init_dist=dist.Normal(LOC)), ValueError, "1 first"),
    ],
)
def test_bad_input_is_refused_with_its_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("categorical", CHOICES),
        ("categorical logits", CHOICES),
        ("ordered", GRADES),
        ("probit", PROBITS),
    ],
)
def test_tails_and_quantiles(name, reference):
    family, x, q = built(name), np.array([-1, 0, 0.5, 1, 2, 9]), np.linspace(0.01, 0.99, 14)
    cdf, sf, quantiles = values(family.cdf(x), pg.exp(family.log_sf(x)), family.icdf(q))
    assert_allclose([cdf, sf], [reference.cdf(x), reference.sf(x)], atol=1e-15)
    assert_allclose(quantiles, reference.ppf(q))


@pytest.mark.parametrize(("name", "reference"), [("ordered", GRADES), ("probit", PROBITS)])
def test_an_ordinal_family_gives_its_probabilities(name, reference):
    (probs,) = values(CASES[name].family(np.full((4, 1), 0.3), [CUTS] * 2).probs)
    assert_allclose(probs, np.broadcast_to(reference.pk, (4, 2, 3)), rtol=1e-13, strict=True)


@pytest.mark.slow(optimised=False)
def test_the_ordered_probit_is_exact_in_far_tails_and_narrow_categories():
    cuts, etas = np.array([-12.0, 9.0, 9 + 1e-11, 9.003, 9.04]), np.array([-50, -1, 9.01, 1e3])

    def exact(eta, k):
        low, high = ([-mp.inf, *map(mp.mpf, cuts), mp.inf][i] - eta for i in (k, k + 1))
        if low < 0 < high:
            return mp.log1p(-mp.ncdf(low) - mp.ncdf(-high))
        return mp.log(mp.ncdf(-low) - mp.ncdf(-high) if low > 0 else mp.ncdf(high) - mp.ncdf(low))

    eta = pg.tensor("eta", shape=(4, 6))
    log_prob = dist.OrderedProbit(eta, cuts).log_prob(np.arange(6))
    found, slopes = pg.function([eta], [log_prob, pg.grad(log_prob.sum(), eta)])(
        np.tile(etas[:, None], 6)
    )
    with mp.workdps(60):
        for (i, x), k in itertools.product(enumerate(map(mp.mpf, etas)), range(6)):
            assert_allclose(found[i, k], float(exact(x, k)), rtol=1e-10, atol=1e-300)
            slope = (exact(x + 1e-20, k) - exact(x - 1e-20, k)) / 2e-20
            assert_allclose(slopes[i, k], float(slope), rtol=1e-6, atol=1e-300)


def test_matrices_of_several_rows_and_columns_agree_with_scipy():
    rng = np.random.default_rng(0)
    wide, (loc, *x) = stats.wishart(6, np.eye(3)).rvs(2, rng), rng.normal(size=(4, 2, 3))
    normal = dist.MatrixNormal(loc, TRIL, np.linalg.cholesky(wide[0]))
    peer = stats.matrix_normal(loc, COV, wide[0])
    assert_allclose(values(normal.log_prob(np.array(x)))[0], peer.logpdf(x))
    assert_allclose(values(normal.entropy())[0], peer.entropy())
    assert_allclose(values(normal.variance)[0].ravel(), np.diag(np.kron(COV, wide[0])))
    inverse, peer = dist.InverseWishart(7.5, wide[0]), stats.invwishart(7.5, wide[0])
    assert_allclose(values(inverse.log_prob(wide[1]))[0], peer.logpdf(wide[1]))
    assert_allclose(values(inverse.mean, inverse.variance), [peer.mean(), peer.var()])
    factor = dist.InverseWishartCholesky(7.5, wide[0])
    mean, variance = values(factor.mean, factor.variance)
    assert_allclose((variance + mean**2).sum(-1), np.diag(peer.mean()))


def test_an_inverse_wisharts_moments_are_infinite_or_undefined_at_few_degrees_of_freedom():
    inf, nan = np.inf, np.nan
    matrix, factor = dist.InverseWishart([2.5, 4], COV), dist.InverseWishartCholesky([1.5, 3], COV)
    undefined = [[inf, nan], [nan, inf]]
    assert_allclose(values(matrix.mean)[0], [undefined, COV])
    assert_allclose(values(matrix.variance)[0], [undefined, np.full((2, 2), inf)])
    mean, variance = values(factor.mean, factor.variance)
    assert_allclose([mean[0, :, 0], *variance[..., 0]], [[inf, nan], [inf, nan], [inf, inf]])
    assert np.isfinite([mean[0, :, 1], *mean[1], variance[1, :, 1]]).all()


def test_a_value_of_the_wrong_length_is_refused_at_call_time():
    x = pg.vector("x")
    with pytest.raises(ValueError, match="2 entries along an event axis of 3"):
        dist.GaussianRandomWalk(1.0, 3).log_prob(x).eval({x: LOC})


@pytest.mark.slow
def test_lengths_may_be_inputs():
    n, rng = pg.scalar("n", dtype="int64"), pg.RandomStream(0)

    def families(n):
        return dist.ZeroSumNormal(2.0, (n,)), dist.GaussianRandomWalk(2.0, n), dist.LKJ(n, 2.0)

    draws = [family.sample(rng) for family in families(n)]
    found = pg.function([n], [*draws, *(d.log_prob(x) for d, x in zip(families(n), draws))])(4)
    assert_allclose(found[3:], values(*(d.log_prob(x) for d, x in zip(families(4), found))))


@pytest.mark.slow
def test_draws_carry_gradients():
    """The slope of each draw, averaged, is the slope of the mean."""
    a, rng = pg.scalar("a"), pg.RandomStream(2)
    copies = pg.tensor("copies", shape=(DRAWS,))
    for build, entry in [
        (lambda a: dist.Dirichlet(a[..., None] + ALPHA * [1, 0, 0]), (0,)),
        (lambda a: dist.Wishart(a, COV), (1, 0)),
        (lambda a: dist.LKJCholesky(3, a), (2, 2)),
    ]:
        slopes = pg.grad(pg.sum(build(copies).sample(rng)[(..., *entry)]), copies)
        expected = pg.grad(build(a).mean[entry], a).eval({a: 3.0})
        assert_mean(slopes.eval({copies: np.full(DRAWS, 3.0)}), expected)
