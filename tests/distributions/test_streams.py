"""RandomStream: NumPy's conventions, and what draws do in functions, loops and gradients."""

import pickle

import jax
import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.distributions.base.distribution import Draw

COVARIANCE = [[2.0, 0.9], [0.9, 1.0]]
CALLS = [
    ("random", {}),
    ("uniform", {"low": -1, "high": 3}),
    ("normal", {"loc": 1, "scale": 3}),
    ("standard_normal", {}),
    ("lognormal", {"mean": 1, "sigma": 0.5}),
    ("exponential", {"scale": 4}),
    ("gamma", {"shape": 0.3, "scale": 4}),
    ("beta", {"a": 0.5, "b": 3}),
    ("chisquare", {"df": 3}),
    ("standard_t", {"df": 2}),
    ("standard_cauchy", {}),
    ("laplace", {"loc": 1, "scale": 2}),
    ("logistic", {"loc": 1, "scale": 2}),
    ("gumbel", {"loc": 1, "scale": 2}),
    ("weibull", {"a": 2}),
    ("vonmises", {"mu": 3, "kappa": 2}),
    ("binomial", {"n": 300, "p": 0.8}),
    ("poisson", {"lam": 4}),
    ("negative_binomial", {"n": 2.5, "p": 0.2}),
    ("geometric", {"p": 0.3}),
    ("hypergeometric", {"ngood": 7, "nbad": 20, "nsample": 10}),
    ("integers", {"low": 5}),
    ("integers", {"low": -3, "high": 2, "endpoint": True, "dtype": "int8"}),
    ("integers", {"low": -(2**62), "high": 2**63 - 1}),
    ("choice", {"a": [3.0, 5.0, 9.0], "p": [0.1, 0.3, 0.6]}),
    ("choice", {"a": 4}),
    ("dirichlet", {"alpha": [0.5, 2, 3]}),
    ("multinomial", {"n": 9, "pvals": [0.2, 0.3, 0.5]}),
    ("multivariate_normal", {"mean": [1, -1], "cov": COVARIANCE}),
]


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize(("method", "arguments"), CALLS, ids=[name for name, _ in CALLS])
def test_each_method_draws_what_numpy_does(method, arguments):
    ours = getattr(pg.RandomStream(0), method)(**arguments, size=(100, 200)).eval()
    theirs = getattr(np.random.default_rng(0), method)(**arguments, size=(100, 200))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    for a, b in zip(ours.reshape(20000, -1).T, theirs.reshape(20000, -1).T):
        assert stats.ks_2samp(a, b, method="asymp").pvalue > 2e-4  # there are 34 such tests


@pytest.mark.slow
def test_draws_are_right_at_extreme_parameters():
    rng, size = pg.RandomStream(0), (20000, 1)
    a = np.array([1e-3, 1e15])
    draws = pg.function(
        [],
        [
            rng.poisson([1e-3, 1e4, 1e15], (20000, 3)),
            rng.draw(dist.Binomial(1e15, logits=np.array([0, 33.0])), (20000, 2)),
            rng.gamma(a, size=(20000, 2)),
            rng.vonmises(0, 1e12, size),
            rng.vonmises(0, 0, size),
            rng.draw(dist.TruncatedNormal(low=40, high=42), size),
        ],
    )()
    counts, successes, gammas, tight, flat, cut = draws
    scores = [
        (counts[:, 1] - 1e4 + np.random.default_rng(0).uniform(-0.5, 0.5, 20000)) / 100,
        (counts[:, 2] - 10**15) / 1e15**0.5,
        (successes[:, 0] - 5 * 10**14) / 2.5e14**0.5,
        (gammas[:, 1] - 1e15) / 1e15**0.5,
        tight[:, 0] * 1e6,
        special.ndtri(flat[:, 0] / (2 * np.pi) + 0.5),
    ]
    assert min(stats.kstest(z, "norm").pvalue for z in scores) > 1e-3
    for x, mean, variance in [
        (counts[:, 0], 1e-3, 1e-3),
        (10**15 - successes[:, 1], 1e15 * special.expit(-33), 4.7),
        (gammas[:, 0] < 1e-200, special.gammainc(1e-3, 1e-200), 0.25),
        (cut, 40.024968847, 0.025**2),
    ]:
        assert abs(x.mean() - mean) < 4 * (variance / 20000) ** 0.5


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize(
    ("build", "statistic", "slope"),
    [
        (lambda t: dist.Gamma(t, 2), pg.log, special.polygamma(1, 1.5)),
        (lambda t: dist.Beta(t, 2), pg.asarray, 2 / 3.5**2),
        (lambda t: dist.StudentT(8 * t), pg.square, -16 / 10**2),
        (
            lambda t: dist.VonMises(0, t),
            pg.cos,
            1 - (r := special.i1(1.5) / special.i0(1.5)) / 1.5 - r**2,
        ),
        (lambda t: dist.TruncatedNormal(t, low=2), pg.asarray, stats.truncnorm(0.5, np.inf).var()),
        (lambda t: dist.SkewNormal(0, 1, t), pg.asarray, (2 / np.pi) ** 0.5 / 3.25**1.5),
    ],
)
def test_gradients_of_draws_average_to_the_gradient_of_the_mean(build, statistic, slope):
    t = pg.vector("t")
    found = pg.grad(pg.sum(statistic(build(t).sample(pg.RandomStream(0)))), t).eval(
        {t: np.full(20000, 1.5)}
    )
    assert abs(found.mean() - slope) < 4 * stats.sem(found)


def test_calls_draw_afresh_and_the_seed_repeats_them():
    rng = pg.RandomStream(3)
    x, y = rng.normal(size=3), rng.normal(size=3)
    f = pg.function([], [x, y, x - x])
    first, second = f(), f()
    assert len({*first[0], *first[1], *second[0], *second[1]}) == 12
    assert not first[2].any()
    copy = pickle.loads(pickle.dumps(f))
    np.testing.assert_array_equal(copy(), f())
    rng.seed(3)
    np.testing.assert_array_equal([f(), f()], [first, second])
    np.testing.assert_array_equal(pg.RandomStream(3).normal(size=3).eval(), first[0])
    rng.seed(4)
    assert not np.isin(f()[0], first[0]).any()


def walk(scan=pg.scan, **options):
    """A walk whose slope in its scale is known from its own steps."""
    rng, scale = pg.RandomStream(0), pg.scalar("scale")
    outside = rng.normal()
    path, _ = scan(
        lambda x: x + rng.normal(0, scale), outputs_info=pg.zeros(()), n_steps=12, **options
    )
    fixed, _ = pg.scan(lambda: outside + 0, n_steps=3)
    return scale, [path, pg.grad(path[-1], scale), fixed]


@pytest.mark.slow(optimised=False)
def test_a_loop_draws_at_each_step_and_its_gradient_replays_the_noise():
    scale, outputs = walk()
    path, slope, fixed = pg.function([scale], outputs)(2.0)
    assert len(set(np.diff(path).round(9))) == 11
    assert len(set(fixed)) == 1
    np.testing.assert_allclose(slope, path[-1] / 2)

    scale, outputs = walk()
    np.testing.assert_allclose(pg.function([scale], outputs[0], disable_rules="all")(2.0), path)
    scale, outputs = walk(pg.scan_checkpoints, save_every_N=4)
    saved, same_slope, _ = pg.function([scale], outputs)(2.0)
    np.testing.assert_allclose([*saved, same_slope], [*path[3::4], slope])


def test_nested_loops_never_repeat_a_draw():
    rng = pg.RandomStream(0)
    table, _ = pg.scan(lambda: pg.scan(lambda: rng.random(2), n_steps=4)[0], n_steps=4)
    assert np.unique(table.eval()).size == 32


def test_to_jax_takes_the_key():
    scale = pg.scalar("scale")
    draw = pg.to_jax([scale], pg.RandomStream(0).gamma(2.0, scale))
    keys = jax.random.split(jax.random.key(0), 3)[np.array([0, 1, 2, 0])]
    values, slopes = jax.jit(
        jax.vmap(jax.value_and_grad(lambda s, key: draw(s, key=key)), (None, 0))
    )(3.0, keys)
    assert len(set(values.tolist())) == 3
    np.testing.assert_allclose(slopes, values / 3, rtol=1e-5)


def test_selection_without_replacement():
    rng, items, p = pg.RandomStream(0), pg.matrix("items"), np.array([0.6, 0.3, 0.1, 0])
    rows, _ = pg.scan(lambda: [rng.choice(4, 2, False, p), rng.permutation(3)], n_steps=3000)
    outputs = [*rows, rng.permutation(items, axis=1), rng.choice(items, (2, 1), replace=False)]
    table = np.arange(12.0).reshape(2, 6)
    pairs, orders, shuffled, picked = pg.function([items], outputs)(table)
    expected = [3000 * p[i] * p[j] / (1 - p[i]) for i in range(3) for j in range(3) if i != j]
    assert stats.chisquare(np.unique(pairs, axis=0, return_counts=True)[1], expected).pvalue > 1e-3
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert stats.chisquare(counts, [500] * 6).pvalue > 1e-3
    np.testing.assert_array_equal(shuffled[:, np.argsort(shuffled[0])], table)
    np.testing.assert_array_equal(np.sort(picked[:, 0], 0), table)


def test_shapes_and_point_masses():
    rng, n, scale = pg.RandomStream(0), pg.scalar("n", dtype="int64"), pg.vector("scale")
    outputs = [
        rng.normal(1, scale),
        rng.normal(1, scale, (n, 2)),
        dist.Normal(1, scale + 1).sample(rng, n),
    ]
    f = pg.function([n, scale], [*outputs, rng.exponential(scale), rng.uniform(0, scale)])
    found = f(3, [0.0, 1.0])
    assert [x.shape for x in found[:3]] == [(2,), (3, 2), (3, 2)]
    assert [found[i][0] for i in (0, 3, 4)] == [1, 0, 0]
    with pytest.raises(ValueError, match="Normal, scale must be a non-negative number"):
        f(3, [-0.5, 1.0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rng: rng.normal([1, 2], size=3), pg.ShapeError, r"size \(3,\) does not fit"),
        (lambda rng: rng.gamma(2, -1), ValueError, "scale is -1"),
        (lambda rng: rng.uniform(2, 1), ValueError, "low is 2 and high is 1"),
        (lambda rng: rng.negative_binomial(2, 0), ValueError, "p is 0"),
        (lambda rng: rng.integers(3, 3), ValueError, "low must be below high"),
        (lambda rng: rng.integers(300, dtype="int8"), ValueError, "must fit in int8"),
        (lambda rng: rng.integers(2.5), TypeError, "whole numbers"),
        (lambda rng: rng.choice(3, 4, replace=False), ValueError, "take 4 of 3"),
        (lambda rng: rng.choice(3, p=[0.5, 0.5]), ValueError, "must have 3 entries, not 2"),
        (lambda rng: rng.choice(2, replace=False, p=[0.5, 0.9]), ValueError, "sum to 1"),
        (
            lambda rng: rng.draw(dist.Flat()),
            NotImplementedError,
            "Flat does not define a way to draw",
        ),
        (lambda rng: dist.Normal().sample(jax.random.key(0)), TypeError, "RandomStream"),
        (lambda rng: rng.seed(-1), ValueError, "cannot be negative"),
    ],
)
def test_bad_requests_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(pg.RandomStream(0))


def test_a_draw_knows_its_distribution_after_substitution_and_pickling():
    a, b = pg.vector("a"), pg.vector("b")
    draw = pg.substitute(pg.RandomStream(0).draw(dist.Gamma(a, 2)), {a: b + 1})
    draw, b = pickle.loads(pickle.dumps((draw, b)))
    assert isinstance(draw.op, Draw)
    density = draw.op.distribution(draw).log_prob(0.7)
    np.testing.assert_allclose(
        density.eval({b: [1.0, 2.0]}), stats.gamma([2, 3], 0, 0.5).logpdf(0.7)
    )
