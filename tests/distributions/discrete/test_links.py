"""Probabilities that round to 0 or 1 keep their logarithms, against mpmath."""

import itertools
import math

import mpmath as mp
import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.rewrites.phases import optimise
from probgraph.core.special import erf, erfc, ndtr
from probgraph.ppl.density.joint import Density
from tests.host import on_host

x = pg.tensor("x", ())


# Each gives p and 1 - p, both without cancellation.
def probit(x):
    return mp.ncdf(x), mp.ncdf(-x)


def logit(x):
    return 1 / (1 + mp.exp(-x)), 1 / (1 + mp.exp(x))


def cloglog(x):
    return -mp.expm1(-mp.exp(x)), mp.exp(-mp.exp(x))


def loglog(x):
    return cloglog(-x)[::-1]


LINKS = {
    "ndtr": (ndtr, probit),
    "complement": (lambda x: 1 - ndtr(-x), probit),
    "cdf": (dist.Normal().cdf, probit),
    "erf": (lambda x: 0.5 * (1 + erf(x / math.sqrt(2))), probit),
    "erf, multiplied out": (lambda x: erf(x / pg.sqrt(2)) / 2 + 0.5, probit),
    "erfc": (lambda x: 0.5 * erfc(-x / math.sqrt(2)), probit),
    "moved": (lambda x: 1 - pg.stack([ndtr(x), ndtr(-x)]).named("p")[::-1][0], probit),
    "chosen": (lambda x: pg.where(x < 99, ndtr(x), 0.5), probit),
    "sigmoid": (pg.sigmoid, logit),
    "tanh": (lambda x: (1 + pg.tanh(x / 2)) / 2, logit),
    "logistic cdf": (dist.Logistic().cdf, logit),
    "cloglog": (lambda x: 1 - pg.exp(-pg.exp(x)), cloglog),
    "expm1": (lambda x: -pg.expm1(-pg.exp(x)), cloglog),
    "exposure": (lambda x: 1 - pg.exp(-2 * pg.exp(x - math.log(2))), cloglog),
    "loglog": (lambda x: pg.exp(-pg.exp(-x)), loglog),
    "gumbel cdf": (dist.Gumbel().cdf, loglog),
}
POINTS = {probit: [-50, -9, 0.3, 9, 50], logit: [-800, -40, 0.3, 40, 800]}
POINTS |= {cloglog: [-800, -45, -5, 0.3, 4, 8], loglog: [800, 45, 5, 0.3, -4, -8]}


def assert_logs(graphs, probabilities, points):
    """The graphs and their slopes in x, against the logs of the probabilities."""
    outputs = optimise([*graphs, *(pg.grad(y, x) for y in graphs)])
    for point in points:
        with mp.workdps(40):
            pairs = [
                [float(y) for y in mp.diffs(lambda x, i=i: mp.log(probabilities(x)[i]), point, 1)]
                for i in range(len(graphs))
            ]
        found = on_host(outputs, {x: np.array(float(point))})
        assert found == pytest.approx(np.ravel(pairs, "F"), rel=1e-9, abs=1e-25), point


@pytest.mark.parametrize("name", LINKS)
def test_a_link_keeps_both_tails(name):
    link, exact = LINKS[name]
    p = link(x)
    assert_logs(
        [pg.log(p), pg.log(1 - p), *dist.Bernoulli(p).log_prob([1, 0])],
        lambda x: 2 * exact(x),
        POINTS[exact],
    )


@pytest.mark.parametrize("name", ["ndtr", "cdf", "cloglog"])
def test_counts_and_gates_keep_both_tails(name):
    link, exact = LINKS[name]
    p = link(x)
    graphs = [
        dist.Binomial(5, p).log_prob(2),
        dist.Geometric(p).log_prob(3),
        dist.ZeroInflatedPoisson(p, 1.0).log_prob(1),
        dist.HurdleDistribution(dist.Exponential(1.0), gate=p).log_prob(0),
    ]

    def probabilities(x):
        p, q = exact(x)
        return 10 * p**2 * q**3, p * q**3, q / mp.e, p

    assert_logs(graphs, probabilities, POINTS[exact])


def test_other_logarithms_keep_both_tails():
    p = ndtr(x)
    graphs = [pg.special.xlogy(2, p), pg.special.xlog1py(2, -p), pg.special.logit(p), pg.log2(p)]

    def probabilities(x):
        p, q = probit(x)
        return p**2, q**2, p / q, p ** (1 / mp.log(2))

    assert_logs(graphs, probabilities, POINTS[probit])


CUTS = np.array([-1.0, 0.5, 2.0])


def by_slices(cdf):
    return pg.concatenate([cdf[:1], cdf[1:] - cdf[:-1], 1 - cdf[-1:]])


ORDINAL = {
    "diff": lambda f: pg.diff(f(CUTS - x), prepend=0, append=1),
    "padded": lambda f: pg.diff(pg.concatenate([pg.zeros(1), f(CUTS - x), np.ones(1)])),
    "infinite ends": lambda f: pg.diff(f(np.r_[-np.inf, CUTS, np.inf] - x)),
    "slices": lambda f: by_slices(f(CUTS - x)),
    "stack": lambda f: pg.stack(
        [f(-1 - x), f(0.5 - x) - f(-1 - x), f(2 - x) - f(0.5 - x), 1 - f(2 - x)]
    ),
    "normalised": lambda f: (p := by_slices(f(CUTS - x))) / p.sum(-1, keepdims=True),
    "survival": lambda f: -pg.diff(1 - f(CUTS - x), prepend=1, append=0),
}


@pytest.mark.quick_for("diff")
@pytest.mark.ci_for("ndtr", "diff")
@pytest.mark.parametrize("name", ["ndtr", "cdf", "erf", "sigmoid", "cloglog"])
@pytest.mark.parametrize("spelling", ORDINAL)
def test_differences_of_a_distribution_function_keep_both_tails(spelling, name):
    link, exact = LINKS[name]

    def probabilities(x):
        tails = [(0, 1), *(exact(cut - x) for cut in CUTS), (1, 0)]
        return [b[0] - a[0] if a[0] < 0.5 else a[1] - b[1] for a, b in itertools.pairwise(tails)]

    graphs = dist.Categorical(ORDINAL[spelling](link)).log_prob(np.arange(4))
    assert_logs(list(graphs), probabilities, [-point for point in POINTS[exact]])


def test_a_difference_that_is_zero_or_negative_spoils_nothing_else():
    widths = pg.diff(ndtr(np.array([0.0, 0.0, -1.0, 1.0]) - x))
    y = pg.log(widths[2]) + pg.log(widths[1] * (ndtr(-x) - ndtr(2 - x)))

    def exact(x):
        low, middle, high, last = (mp.ncdf(cut - x) for cut in (-1, 0, 1, 2))
        return [(high - low) * (middle - low) * (last - middle)]

    assert_logs([y], exact, [0.3])
    assert np.isnan(pg.log(widths[1]).eval({x: 0.3}))


def test_a_constant_link_is_not_rounded_first():
    assert dist.Bernoulli(ndtr(9)).log_prob(0).eval() == pytest.approx(-43.628149, abs=1e-6)
    assert dist.Geometric(ndtr(-40)).log_prob(0).eval() == pytest.approx(-804.608442, abs=1e-6)


def probit_model():
    m = pg.Model()
    b = m.latent("b", dist.Normal(1, 1e-3))
    p = m.deterministic("p", ndtr(b * m.data("x", [9.0, -40.0])))
    m.observe("y", dist.Bernoulli(p[m.data("row", [0, 1] * 20)]), [0, 1] * 20)
    return m


def test_a_models_density_keeps_the_tails():
    def exact(b):
        return mp.log(mp.npdf(b, 1, 1e-3)) + 20 * mp.log(mp.ncdf(-9 * b) * mp.ncdf(-40 * b))

    density = Density(m := probit_model())
    value, slope = on_host(density.value_and_grad(), {density.position: np.ones(1)})
    assert [value, *slope] == pytest.approx([float(y) for y in mp.diffs(exact, 1, 1)])
    assert m.log_density({"b": 1.0}) == pytest.approx(value)


@pytest.mark.slow(optimised=False)
@pytest.mark.filterwarnings("ignore::UserWarning")  # of the few draws
def test_the_pointwise_log_likelihood_keeps_the_tails():
    options = {"draws": 20, "chains": 1, "seed": 0, "progress": False, "log_likelihood": True}
    idata = pg.sample(probit_model(), **options)
    b = float(idata["posterior"]["b"][0, 0])
    expected = [float(mp.log(mp.ncdf(-k * b))) for k in (9, 40)]
    assert idata["log_likelihood"]["y"].to_numpy()[0, 0, :2] == pytest.approx(expected)


@pytest.mark.parametrize(("ours", "exact"), [(erf, mp.erf), (pg.tanh, mp.tanh)])
def test_a_difference_near_zero_keeps_its_digits(ours, exact):
    (found,) = on_host(optimise([pg.log(ours(3 * x) - ours(-x))]), {x: 1e-12})
    assert found == pytest.approx(float(mp.log(exact(3e-12) - exact(-1e-12))), abs=1e-12)
