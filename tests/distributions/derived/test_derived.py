"""Densities derived from graphs, against SciPy and sums written out by hand."""

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.node import toposort
from probgraph.core.graph.traversal import evaluate

N = stats.norm
X = np.array([-2.0, -1.0, -0.4, 0.0, 0.3, 0.9, 1.0, 2.0, 3.0, 5.0])
Y = np.random.default_rng(0).normal(size=24)
MEANS, WEIGHTS = np.array([-1.0, 0.5, 3.0]), np.array([0.2, 0.3, 0.5])
MIXTURE = WEIGHTS @ N.pdf(X, MEANS[:, None])


def logp(generate, x):
    node = pg.logp(generate(pg.RandomStream(0)), x)
    return evaluate([node], {})[0]


def label(rng, size=None):
    return rng.choice(3, size, p=WEIGHTS)


with np.errstate(all="ignore"):
    SCALARS = {
        "affine": (lambda r: 1 - 2 * r.normal(), N.pdf(X, 1, 2)),
        "exp": (lambda r: pg.exp(r.normal() / 2).named("x") - 1, stats.lognorm.pdf(X, 0.5, -1)),
        "log": (lambda r: -pg.log(r.exponential()), stats.gumbel_r.pdf(X)),
        "reciprocal": (lambda r: 2 / r.gamma(3.0), stats.invgamma.pdf(X, 3, scale=2)),
        "reciprocal of either sign": (
            lambda r: 1 / r.standard_cauchy(),
            stats.cauchy.pdf(X) * (X != 0),
        ),
        "sqrt": (lambda r: pg.sqrt(r.chisquare(3)), stats.chi.pdf(X, 3)),
        "power": (lambda r: r.exponential() ** 0.25, stats.weibull_min.pdf(X, 4)),
        "square of a positive": (
            lambda r: 0.1 + pg.square(r.draw(dist.HalfNormal(1))),
            stats.chi2.pdf(X, 1, 0.1),
        ),
        "sigmoid": (lambda r: pg.sigmoid(r.logistic()), 1.0 * ((X > 0) & (X < 1))),
        "sinh": (lambda r: pg.sinh(r.normal()), stats.johnsonsu.pdf(X, 0, 1)),
        "tan": (lambda r: pg.tan(r.uniform(-np.pi / 2, np.pi / 2)), stats.cauchy.pdf(X)),
        "base": (lambda r: 2 ** r.normal(), stats.lognorm.pdf(X, np.log(2))),
        "count": (lambda r: 2 * r.poisson(3) - 1, stats.poisson.pmf((X + 1) / 2, 3)),
        "count in tenths": (lambda r: 0.1 * r.poisson(9), stats.poisson.pmf(np.rint(10 * X), 9)),
        "clip": (
            lambda r: pg.clip(1 - 2 * r.normal(), -1, 2),
            np.select(
                [X == -1, X == 2, abs(X - 0.5) < 1.5], [N.cdf(-1), N.sf(0.5), N.pdf(X, 1, 2)]
            ),
        ),
        "clipped count": (
            lambda r: pg.minimum(r.poisson(3), 2),
            np.select([X == 2, X < 2], [stats.poisson.sf(1, 3), stats.poisson.pmf(X, 3)]),
        ),
        "comparison": (lambda r: r.normal() > 1, np.select([X == 0, X == 1], [N.cdf(1), N.sf(1)])),
        "switch": (
            lambda r: pg.where(r.random() < 0.3, r.normal(), r.normal(2, 3)),
            0.3 * N.pdf(X) + 0.7 * N.pdf(X, 2, 3),
        ),
        "cond": (
            lambda r: pg.cond(r.binomial(1, 0.3), r.normal, lambda: r.normal(2, 3)),
            0.3 * N.pdf(X) + 0.7 * N.pdf(X, 2, 3),
        ),
        "hurdle": (
            lambda r: pg.where(r.random() < 0.3, 0, r.normal()),
            np.where(X == 0, 0.3, 0.7 * N.pdf(X)),
        ),
        "scaled signs": (
            lambda r: 2 * pg.where(r.random() < 0.3, 1.0, -1.0),
            0.3 * (X == 2) + 0.7 * (X == -2),
        ),
        "index of a stack": (lambda r: pg.stack([r.normal(m) for m in MEANS])[label(r)], MIXTURE),
        "index of a draw": (lambda r: r.normal(MEANS)[label(r)], MIXTURE),
        "index of a parameter": (lambda r: r.normal(pg.constant(MEANS)[label(r)]), MIXTURE),
        "index of a shift": (lambda r: pg.constant(MEANS)[label(r)] + r.normal(), MIXTURE),
        "a label for each entry": (
            lambda r: r.normal(pg.constant(MEANS)[label(r, len(X))]),
            MIXTURE,
        ),
        "a row for each entry": (
            lambda r: r.normal(MEANS[:, None], size=(3, len(X)))[
                label(r, len(X)), np.arange(len(X))
            ],
            MIXTURE,
        ),
        "known switch": (
            lambda r: pg.where(X > 0.5, r.exponential(size=len(X)), r.normal(size=len(X))),
            np.where(X > 0.5, stats.expon.pdf(X), N.pdf(X)),
        ),
    }


@pytest.mark.slow_for("clipped count")
@pytest.mark.parametrize("name", SCALARS)
def test_entrywise_graphs(name):
    generate, expected = SCALARS[name]
    np.testing.assert_allclose(np.exp(logp(generate, X)), expected, rtol=1e-10)


def test_densities_match_known_values():
    assert logp(lambda r: 1 - 2 * r.normal(), 1.5) == pytest.approx(-1.6433357137646, rel=1e-12)
    assert logp(lambda r: pg.tanh(r.normal(24)), pg.tanh(25.0)) == pytest.approx(47.194767105675)
    assert np.isnan(logp(lambda r: pg.exp(r.normal()), np.nan))
    assert logp(lambda r: pg.exp(r.normal(np.float32(0))), np.float32(1)).dtype == np.float32


def walk(rng, steps=24, rho=0.8, start=0.5):
    return pg.scan(lambda x: rho * x + rng.normal(0, 2), outputs_info=[start], n_steps=steps)[0]


def autoregression(rng, taps):
    start = {"initial": np.linspace(0, 1, -taps[0]), "taps": taps}
    return pg.scan(lambda a, b: rng.normal(0.2 * a + 0.5 * b), outputs_info=[start], n_steps=24)[0]


def autoregression_density(taps):
    depth = -taps[0]
    whole = np.concatenate([np.linspace(0, 1, depth), Y])
    return N.logpdf(Y, 0.2 * whole[:24] + 0.5 * whole[depth + taps[1] :][:24]).sum()


def shift_register(rng):
    def step(past, _):
        y = past @ np.array([0.2, 0.0, 0.5]) + rng.normal()
        return pg.concatenate([past[1:], y[None]]), y

    return pg.loop(step, np.linspace(0, 1, 3), length=24)[1]


def garch(rng, alpha=0.3):
    def step(variance, _):
        shock = pg.sqrt(variance) * rng.normal()
        return 0.1 + alpha * shock**2 + 0.5 * variance, 0.2 + shock

    return pg.loop(step, 1.0, length=24)[1]


def garch_density(alpha=0.3):
    variance, total = 1.0, 0.0
    for y in Y:
        total += N.logpdf(y, 0.2, np.sqrt(variance))
        variance = 0.1 + alpha * (y - 0.2) ** 2 + 0.5 * variance
    return total


def with_a_drawn_start(rng):
    start = rng.normal(3)
    return pg.concatenate([start[None], walk(rng, 23, start=start)])


def twice(x):
    return x, x


WALK = N.logpdf(Y, 0.8 * np.append(0.5, Y[:-1]), 2).sum()
STEPS = np.diff(Y, prepend=0)

# Each has its log density at Y, and the number of loops that this needs.
SERIES = {
    "cumsum": (
        lambda r: 1 + pg.cumsum(r.normal(size=24)),
        N.logpdf(np.diff(Y, prepend=1)).sum(),
        0,
    ),
    "walk": (walk, WALK, 0),
    "noise from outside": (
        lambda r: pg.loop(lambda x, e: twice(0.8 * x + 2 * e), 0.5, r.normal(size=24))[1],
        WALK,
        0,
    ),
    "backwards": (
        lambda r: pg.loop(lambda x, _: twice(r.normal(0.8 * x, 2)), 0.5, length=24, reverse=True)[
            1
        ][::-1],
        WALK,
        0,
    ),
    "taps": (lambda r: autoregression(r, [-3, -1]), autoregression_density([-3, -1]), 0),
    "deep taps": (lambda r: autoregression(r, [-20, -2]), autoregression_density([-20, -2]), 0),
    "shift register": (shift_register, autoregression_density([-3, -1]), 0),
    "garch": (garch, garch_density(), 1),
    "drawn start": (
        with_a_drawn_start,
        N.logpdf(Y[0], 3) + N.logpdf(Y[1:], 0.8 * Y[:-1], 2).sum(),
        0,
    ),
    "jumps": (
        lambda r: pg.loop(
            lambda x, _: twice(x + r.normal(0, pg.where(r.random() < 0.1, 5, 1))), 0.0, length=24
        )[1],
        np.log(0.1 * N.pdf(STEPS, 0, 5) + 0.9 * N.pdf(STEPS)).sum(),
        0,
    ),
    "two series": (
        lambda r: pg.loop(lambda x, _: twice(r.normal(x)), np.zeros(2), length=12)[1].T.reshape(24),
        N.logpdf(np.diff(Y.reshape(2, 12), prepend=0)).sum(),
        0,
    ),
    "one of two series": (
        lambda r: pg.where(r.random() < 0.3, walk(r), r.normal(size=24)),
        np.logaddexp(np.log(0.3) + WALK, np.log(0.7) + N.logpdf(Y).sum()),
        0,
    ),
}


@pytest.mark.parametrize("name", SERIES)
def test_a_series_has_the_density_written_out_by_hand(name):
    generate, expected, loops = SERIES[name]
    node = pg.logp(generate(pg.RandomStream(0)), Y)
    assert evaluate([node], {})[0] == pytest.approx(expected, rel=1e-12)
    assert sum(isinstance(x.op, Loop) for x in toposort([node])) == loops


def test_markov_chain():
    moves, path = (
        np.array([[0.9, 0.1, 0], [0.2, 0.5, 0.3], [0.4, 0.4, 0.2]]),
        np.array([0, 1, 2, 2, 0]),
    )

    def chain(rng):
        return pg.loop(lambda s, _: twice(rng.choice(3, p=pg.constant(moves)[s])), 0, length=5)[1]

    expected = np.log(moves[np.append(0, path[:-1]), path]).sum()
    np.testing.assert_allclose(logp(chain, [path, [0, 2, 2, 2, 0]]), [expected, -np.inf])


def test_stacks_follow_the_chain_rule():
    def generate(rng):
        a = rng.gamma(2.0)
        return pg.stack([a + rng.normal(), pg.log(a)])

    expected = stats.loggamma.logpdf(0.3, 2) + N.logpdf(1, np.exp(0.3))
    assert logp(generate, [1, 0.3]) == pytest.approx(expected)


def test_mixture_of_vectors():
    means, x = np.array([[0.0, 1], [3, -1], [1, 1]]), Y[:8].reshape(4, 2)
    expected = special.logsumexp(N.logpdf(x[:, None], means).sum(-1), -1, WEIGHTS)
    np.testing.assert_allclose(
        logp(lambda r: r.normal(pg.constant(means)[label(r, 4)]), x), expected
    )
    np.testing.assert_allclose(
        logp(lambda r: r.multivariate_normal(means, np.eye(2))[label(r)], x), expected
    )


@pytest.mark.slow(optimised=False)
def test_gradients_and_lengths_found_at_call_time():
    alpha, steps, y, rng = pg.scalar(), pg.scalar(dtype="int64"), pg.vector(), pg.RandomStream(0)
    picked = pg.stack([pg.exp(alpha * rng.normal()), rng.normal()])[rng.integers(2)]
    outputs = [pg.logp(walk(rng, steps), y), pg.grad(pg.logp(garch(rng, alpha), y), alpha)]
    f = pg.function([alpha, steps, y], [*outputs, pg.grad(pg.logp(picked, -1.0), alpha)])
    slope = (garch_density(0.3 + 1e-6) - garch_density(0.3 - 1e-6)) / 2e-6
    np.testing.assert_allclose(f(0.3, 24, Y), [WALK, slope, 0], rtol=1e-7)


def used_twice(rng):
    x = rng.normal()
    return pg.stack([x, 2 * x])


def behind_a_limit(rng):
    x = rng.normal()
    return pg.stack([pg.maximum(x, 0), x])


def own_condition(rng):
    x = rng.normal()
    return pg.where(x > 0, x, 2 * x)


def hidden_state(rng):
    return pg.loop(lambda h, _: (rng.normal(h), rng.normal(h)), 0.0, length=2)[1]


REFUSED = {
    "square: it has an inverse only": lambda r: pg.square(r.normal()),
    "power: it has an inverse only": lambda r: r.normal() ** 2,
    "log: it has an inverse only": lambda r: pg.log(r.normal()),
    "abs": lambda r: abs(r.normal()),
    "sin: it has no inverse": lambda r: pg.sin(r.normal()),
    "multiply: it has no inverse": lambda r: 0 * r.normal(),
    "add: both": lambda r: r.normal() + r.normal(),
    "multiply: both": lambda r: (x := r.normal()) * x,
    "add: it broadcasts": lambda r: r.normal() + np.zeros(2),
    "broadcast_to: it broadcasts": lambda r: pg.broadcast_to(r.normal(), 2),
    "where: it broadcasts": lambda r: pg.where(
        np.array([True, False]), r.normal(), r.normal(size=2)
    ),
    "concatenate: one draw is used twice": used_twice,
    "Normal draw: the draw is used twice": behind_a_limit,
    "draw is used twice": own_condition,
    "index: it picks one draw several times": lambda r: r.normal(size=3)[np.array([1, 1])],
    "index: it picks one draw": lambda r: r.normal(MEANS)[label(r, 2)],
    "where: one draw may end up": lambda r: pg.where(X > 0, x := r.normal(size=10), x[::-1]),
    "index: one draw may end up": lambda r: r.normal(size=4)[label(r, 2) + np.arange(2)],
    "cumsum: its operand": lambda r: pg.cumsum(pg.maximum(r.normal(size=2), 0.1)),
    "index: it takes only some": lambda r: walk(r)[-1],
    "Normal draw: its parameters depend on a hidden": lambda r: r.normal(r.normal()),
    "sum": lambda r: pg.sum(r.normal(size=2)),
    "cast": lambda r: r.normal().astype("int64"),
    "exp: its operand has neither": lambda r: pg.exp(pg.maximum(r.normal(), 0)),
    "log: its operand has neither": lambda r: pg.log(r.dirichlet([1, 1])),
    "loop: one of its states": hidden_state,
    "loop: it depends on a hidden draw": lambda r: walk(r, 2, rho=r.normal()),
    "loop: its last state": lambda r: pg.loop(lambda x, _: (r.normal(x), None), 0.0, length=2)[0],
    "is not random": lambda r: pg.constant(1.0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_with_its_cause(message):
    with pytest.raises(pg.NotDerivableError, match=message):
        logp(REFUSED[message], 1.0)


@pytest.mark.parametrize("x", [1.0, Y[:1], Y[:3, None]])
def test_a_value_is_not_stretched_along_a_series(x):
    with pytest.raises(pg.ShapeError, match="must end in the event shape"):
        logp(lambda r: pg.cumsum(r.normal(size=3)), x)


def test_a_broadcast_that_shows_only_at_call_time():
    shift = pg.vector()
    f = pg.function([shift], pg.logp(pg.RandomStream(0).normal() + shift, 0.0))
    assert f([1.0]) == pytest.approx(N.logpdf(1))
    with pytest.raises(ValueError, match="through add: it broadcasts"):
        f([1.0, 2.0])


def test_derived_simulates_and_scores():
    d = dist.Derived(walk)
    assert (d.batch_shape, d.event_shape) == ((), (24,))
    draws, log_prob = pg.function([], [d.sample(pg.RandomStream(1), 500), d.log_prob([Y, Y])])()
    np.testing.assert_allclose(log_prob, [WALK, WALK])
    assert stats.kstest(np.ravel(draws[:, 1:] - 0.8 * draws[:, :-1]), N(0, 2).cdf).pvalue > 1e-3


def test_derived_has_bounds_and_tails():
    d = dist.Derived(lambda r: 1 - pg.exp(r.normal(MEANS)))
    assert (d.batch_shape, str(d.support)) == ((3,), "a number of at most 1")
    cut = dist.TruncatedDistribution(d, low=0)
    expected = stats.lognorm.logpdf(0.5, 1, scale=np.exp(MEANS)) - N.logcdf(-MEANS)
    np.testing.assert_allclose(evaluate([cut.log_prob(0.5)], {})[0], expected)


def test_derived_in_a_model():
    m = pg.Model()
    rho, steps = m.latent("rho", dist.Normal()), m.data("steps", 24)
    m.observe("y", dist.Derived(lambda r: walk(r, steps, rho)), Y)
    m.latent("z", dist.Derived(lambda r: pg.exp(walk(r, steps, rho))))
    expected = N.logpdf(0.8) + 2 * WALK - Y.sum()
    assert m.log_density({"rho": 0.8, "z": np.exp(Y)}) == pytest.approx(expected)


def test_a_draw_of_zero_width_is_a_point_mass():
    def generate(rng):
        return pg.where(rng.random() < 0.3, rng.normal(0, 0), rng.normal())

    assert logp(generate, [0.0, 1.0]) == pytest.approx(np.log([0.3, 0.7 * N.pdf(1)]))
    for point in (lambda r: r.uniform(1, 1), lambda r: r.lognormal(0, 0), lambda r: r.gumbel(1, 0)):
        assert logp(point, [1.0, 2.0]).tolist() == [0, -np.inf]
    scale = pg.scalar("scale")
    with pytest.raises(ValueError, match="Normal draw of zero width"):
        pg.logp(pg.RandomStream(0).normal(0, scale), 0.0).eval({scale: 0.0})


def test_a_value_that_several_counts_round_to_is_refused():
    for generate, x in [
        (lambda rng: pg.sigmoid(rng.poisson(50)), 1.0),
        (lambda rng: pg.exp(-rng.poisson(800)), 0.0),
        (lambda rng: rng.poisson(3) + 1e20, 1e20),
    ]:
        with pytest.raises(pg.NotDerivableError, match="several counts round to this value"):
            logp(generate, x)
    found = logp(lambda rng: pg.sigmoid(rng.poisson(50)), special.expit(20))
    assert found == pytest.approx(stats.poisson.logpmf(20, 50))
    assert logp(lambda rng: pg.sigmoid(rng.binomial(3, 0.5)), 1.0) == -np.inf


def test_integers_that_may_wrap_are_refused():
    for generate in [
        lambda rng: rng.integers(0, 100, dtype="int8") * 2,
        lambda rng: -rng.integers(-128, 0, dtype="int8"),
        lambda rng: rng.poisson(120).astype("int8"),
        lambda rng: 2 ** rng.poisson(60),
        lambda rng: pg.cumsum(rng.integers(0, 100, 1, dtype="int8"), dtype="int8"),
    ]:
        with pytest.raises(pg.NotDerivableError, match="may wrap around"):
            logp(generate, [2])
    assert logp(lambda rng: rng.integers(0, 50, dtype="int8") * 2, 98) == pytest.approx(-np.log(50))
    for generate in (
        lambda rng: rng.poisson(2).astype("int8") + 6,
        lambda rng: rng.poisson(2) ** 3,
    ):
        assert logp(generate, 8) == pytest.approx(stats.poisson.logpmf(2, 2))


@pytest.mark.parametrize("family", [dist.LeftCensoredDistribution, dist.RightCensoredDistribution])
def test_a_draw_from_flagged_data_is_scored_as_it_is_drawn_without_censoring(family):
    flagged = family(dist.Normal(), [0, 1])
    assert logp(lambda rng: rng.draw(flagged), [0.5, 0.5]) == pytest.approx([N.logpdf(0.5)] * 2)
    found = logp(lambda rng: rng.draw(dist.Independent(flagged, 1)), [0.5, 0.5])
    assert found == pytest.approx(2 * N.logpdf(0.5))
