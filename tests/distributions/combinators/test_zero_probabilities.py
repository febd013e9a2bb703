"""Weights and densities that are exactly zero, against sums of plain probabilities in mpmath."""

import itertools

import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.rewrites.phases import optimise
from probgraph.ppl.density.joint import Density
from tests.host import on_host

a = pg.tensor("a", ())
LOCS = [0.0, 1.0, 3.0]
SERIES = [0.1, 2.5, 0.7, 3.2]


def normals(x):
    return dist.Normal(LOCS, 1).log_prob(x)


def mixed(weights, x=0.2):
    return sum(w * mp.npdf(x, loc) for w, loc in zip(weights, LOCS))


def poisson(k, rate):
    return rate**k * mp.exp(-rate) / mp.factorial(k)


def choice(*weights):
    return dist.Categorical(pg.stack(weights))


def chain(a):
    """A start and moves with zeros that stay, and with zeros that move."""
    return [1 - a, a, 0 * a], [[1 - a, a, 0 * a], [0, 0.5, 0.5], [a, 0, 1 - a]]


def over_paths(a):
    first, moves = chain(a)
    return sum(
        first[path[0]]
        * mp.fprod(moves[j][k] for j, k in itertools.pairwise(path))
        * mp.fprod(mp.npdf(y, LOCS[k]) for y, k in zip(SERIES, path))
        for path in itertools.product(range(3), repeat=len(SERIES))
    )


def forward_by_hand():
    first, moves = (pg.log(pg.asarray(x)) for x in chain(a))
    seen = normals(np.array(SERIES)[:, None])

    def step(before, row):
        now = pg.logsumexp(before[:, None] + moves, 0) + row
        return now, now

    return pg.logsumexp(pg.loop(step, first + seen[0], seen[1:])[1][-1])


# The graph, the probability, and the points at which they are compared.
CASES = {
    "same family": (
        lambda: dist.Mixture(choice(0 * a, a, 1 - a), dist.Normal(LOCS, 1)).log_prob(0.2),
        lambda a: mixed([0, a, 1 - a]),
        [0.25, 0, 1],
    ),
    "list": (
        lambda: dist.Mixture(choice(0 * a, a, 1 - a), [*map(dist.Normal, LOCS)]).log_prob(0.2),
        lambda a: mixed([0, a, 1 - a]),
        [0.25, 0, 1],
    ),
    "far the likeliest has no weight": (
        lambda: dist.Mixture(choice(0 * a, a, 1 - a), dist.Normal(LOCS, 1)).log_prob(-900.0),
        lambda a: mixed([0, a, 1 - a], -900),
        [0.25],
    ),
    "tail": (
        lambda: dist.Mixture(choice(0 * a, a, 1 - a), dist.Normal(LOCS, 1)).log_sf(0.2),
        lambda a: a * mp.ncdf(0.8) + (1 - a) * mp.ncdf(2.8),
        [0, 1],
    ),
    "mean": (
        lambda: pg.log(dist.Mixture(choice(0 * a, a, 1 - a), dist.Normal(LOCS, 1)).mean),
        lambda a: a + 3 * (1 - a),
        [0, 1],
    ),
    "nested": (
        lambda: dist.Mixture(
            dist.Bernoulli(a), [dist.ZeroInflatedPoisson(0.5, a), dist.Poisson(2.0)]
        ).log_prob(0),
        lambda a: (1 - a) * (1 + poisson(0, a)) / 2 + a * poisson(0, 2),
        [0, 1],
    ),
    "zero density": (
        lambda: dist.Mixture(choice(0.4, 0.6), dist.Poisson([a, 2])).log_prob([0, 1, 2]).sum(),
        lambda a: mp.fprod(0.4 * poisson(k, a) + 0.6 * poisson(k, 2) for k in range(3)),
        [0],
    ),
    "density that underflows": (
        lambda: dist.Mixture(choice(0.4, 0.6), [dist.Gumbel(a + 900), dist.Normal(a)]).log_prob(1),
        lambda a: 0.6 * mp.npdf(1, a),
        [0],
    ),
    "latent classes": (
        lambda: (
            dist.Mixture(
                choice(0.4, 0.6), dist.Independent(dist.Bernoulli([[a, a], [0.5, 0.5]]), 1)
            )
            .log_prob([[1, 0], [1, 1]])
            .sum()
        ),
        lambda a: (0.4 * a * (1 - a) + 0.15) * (0.4 * a * a + 0.15),
        [0, 1],
    ),
    "inflated": (
        lambda: dist.ZeroInflatedPoisson(a, 1 + a).log_prob(0),
        lambda a: a + (1 - a) * poisson(0, 1 + a),
        [0, 1],
    ),
    "shut gate": (
        lambda: dist.ZeroInflatedPoisson(0 * a, a).log_prob([0, 2]).sum(),
        lambda a: poisson(0, a) * poisson(2, a),
        [0.5],
    ),
    "hurdle": (
        lambda: (
            dist.HurdleDistribution(dist.Poisson(1 + a), gate=[1 - a, a]).log_prob([0, 2]).sum()
        ),
        lambda a: (1 - a) ** 2 * poisson(2, 1 + a) / (1 - poisson(0, 1 + a)),
        [0],
    ),
    "trials": (
        lambda: (
            dist.Binomial(3, [a, 1 - a]).log_prob([0, 3]).sum()
            + dist.Bernoulli([a, 1 - a]).log_prob([0, 1]).sum()
            + dist.Multinomial(2, [0 * a, a, 1 - a]).log_prob([0, 0, 2])
            + choice(0 * a, a, 1 - a).log_prob(2)
        ),
        lambda a: (1 - a) ** 11,
        [0],
    ),
    "logsumexp": (
        lambda: pg.logsumexp(pg.log(pg.stack([0 * a, a, 1 - a])) + normals(0.2)),
        lambda a: mixed([0, a, 1 - a]),
        [0.25, 0, 1],
    ),
    "logaddexp": (
        lambda: pg.logaddexp(pg.log(a) + normals(0.2)[1], normals(0.2)[2] + pg.log(1 - a)),
        lambda a: mixed([0, a, 1 - a]),
        [0, 1],
    ),
    "logaddexp of a density that underflows": (
        lambda: pg.logaddexp(dist.Gumbel(a + 900).log_prob(1), dist.Normal(a).log_prob(1)),
        lambda a: mp.npdf(1, a),
        [0],
    ),
    "logs as logits": (
        lambda: dist.Categorical(logits=pg.log(pg.stack([0 * a, a, 1]))).log_prob(2),
        lambda a: 1 / (1 + a),
        [0],
    ),
    "tail of a choice": (lambda: choice(a, 0.5, 0.5 - a).log_sf(0), lambda a: 1 - a, [0, 0.5]),
    "hidden Markov": (
        lambda: dist.HiddenMarkovModel(*chain(a), dist.Normal(LOCS, 1), 4).log_prob(SERIES),
        over_paths,
        [0.25, 0, 1],
    ),
    "forward algorithm": (forward_by_hand, over_paths, [0.25, 0, 1]),
}


@pytest.mark.slow_for("Markov", "forward", "hurdle", "tail", "trials", "classes")
@pytest.mark.parametrize("name", CASES)
def test_the_value_and_two_derivatives_are_those_of_the_plain_sum(name):
    build, probability, points = CASES[name]
    y = build()
    slope = pg.grad(y, a)
    outputs = optimise([y, slope, pg.grad(slope, a)])
    for point in points:
        with mp.workdps(40):
            expected = [float(x) for x in mp.diffs(lambda a: mp.log(probability(a)), point, 2)]
        found = on_host(outputs, {a: np.array(float(point))})
        assert found == pytest.approx(expected, rel=1e-9, abs=1e-12)


def test_the_compiled_derivatives_agree_in_both_modes():
    y = CASES["same family"][0]()
    found = pg.function([a], [pg.grad(y, a), pg.jvp(y, a, 1.0)])(0.25)
    assert found == pytest.approx([3.5959416] * 2, abs=1e-7)


def samplers_view(model, point):
    density = Density(model)
    return on_host(density.value_and_grad(), {density.position: np.array([point])}), density


def test_a_summed_out_latent_keeps_the_gradient_of_a_zero_weight():
    m = pg.Model()
    w = m.latent("w", dist.Flat())
    z = m.latent("z", choice(0 * w, w, 1 - w), shape=2)
    m.observe("y", dist.Normal(pg.asarray(LOCS)[z[np.array([0, 0, 1])]], 1), [0.2, 1.1, 2.0])

    def exact(w):
        pair = sum(p * mp.npdf(0.2, loc) * mp.npdf(1.1, loc) for p, loc in [(w, 1), (1 - w, 3)])
        return mp.log(pair * mixed([0, w, 1 - w], 2.0))

    for point in 0.0, 0.25:
        (value, slope), _ = samplers_view(m, point)
        assert [value, *slope] == pytest.approx([float(x) for x in mp.diffs(exact, point, 1)])


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("zero_in", ["start", "moves"])
def test_the_samplers_forward_recursion_keeps_the_gradient_of_a_zero(zero_in):
    y = np.random.default_rng(0).normal(1, 1, 600)

    def parts(w):
        p, q = (w, 0.3) if zero_in == "start" else (0.3, w)
        return [1 - p, p], [[1 - q, q], [0.4, 0.6]]

    def exact(w):
        first, moves = parts(w)
        for x in y:
            now = [p * mp.npdf(x, loc) for p, loc in zip(first, [1.0, 1.5])]
            first = [now[0] * moves[0][k] + now[1] * moves[1][k] for k in range(2)]
        return mp.log(sum(first))

    m = pg.Model()
    w = m.latent("w", dist.Flat())
    m.observe("y", dist.HiddenMarkovModel(*parts(w), dist.Normal([1.0, 1.5], 1), len(y)), y)
    (value, slope), density = samplers_view(m, 0.0)
    assert density.fired["scale_forward_recursion"]
    assert [value, *slope] == pytest.approx([float(x) for x in mp.diffs(exact, 0, 1)])


def test_an_invalid_component_invalidates_the_whole():
    scales = dist.Normal(0, [a, 1])
    invalid = [
        dist.Mixture(choice(0.5, 0.5), scales).log_prob(0),
        dist.Mixture(choice(0.5, 0.5), dist.TruncatedDistribution(scales, -1)).log_prob(0),
        dist.ZeroInflatedPoisson(0.5, a).log_prob(0),
        dist.HiddenMarkovModel([0.5, 0.5], np.eye(2), scales, 2).log_prob([0, 0]),
    ]
    unused = dist.Mixture(choice(0, 1), scales).log_prob(0)
    assert on_host([*invalid, unused], {a: np.array(-1.0)}) == pytest.approx(
        [-np.inf] * 4 + [-0.9189385]
    )


@pytest.mark.slow(optimised=False)
def test_a_draw_that_rounds_to_zero_keeps_its_logarithm():
    rng, size = pg.RandomStream(0), 2000
    draws = [
        rng.gamma(1e-4, a, size),
        1 - rng.beta(a, 1e-4, size),
        rng.dirichlet([1e-4, a], size)[:, 0],
    ]
    # To 1 part in 10,000, each is a uniform number to the power 10,000.
    for logs in pg.function([a], [pg.log(x) for x in draws])(1.0):
        assert stats.kstest(-1e-4 * logs, "expon").pvalue > 1e-3
