"""Combinators against SciPy, mpmath and quadrature."""

import mpmath
import numpy as np
import pytest
from scipy import integrate, special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.distributions import bijectors

X = np.array([-3.0, -1.0, -0.5, 0.0, 0.3, 1.0, 1.5, 2.0, 3.0, 4.0, 7.0])
W = np.array([0.3, 0.7])


def value(node):
    return evaluate([node], {})[0]


def truncated(base, low, high):
    is_discrete = hasattr(base, "pmf")
    before = base.cdf(np.ceil(low) - 1 if is_discrete else low)
    mass, density = base.cdf(high) - before, base.pmf if is_discrete else base.pdf
    return (
        lambda x: density(x) * ((x >= low) & (x <= high)) / mass,
        lambda x: np.clip((base.cdf(x) - before) / mass, 0, 1),
    )


def mixed(*parts):
    return tuple(lambda x, i=i: sum(w * part[i](x) for w, part in parts) for i in (0, 1))


def plain(base):
    return base.pmf if hasattr(base, "pmf") else base.pdf, base.cdf


ZERO = plain(stats.randint(0, 1))
NORMAL, POISSON, GAMMA = stats.norm(0.5, 2), stats.poisson(2.5), stats.gamma(3, scale=0.5)

# Each has the density or mass, and the CDF, that it should have.
CASES = {
    "truncated": (dist.TruncatedDistribution(dist.Normal(0.5, 2), -1, 3), truncated(NORMAL, -1, 3)),
    "truncated above": (
        dist.TruncatedDistribution(dist.Gamma(3, 2), high=2),
        truncated(GAMMA, 0, 2),
    ),
    "truncated count": (
        dist.TruncatedDistribution(dist.Poisson(2.5), 0.5, 4),
        truncated(POISSON, 1, 4),
    ),
    "censored": (
        dist.Censored(dist.Normal(0.5, 2), -1, 3),
        (
            lambda x: np.select(
                [x == -1, x == 3, abs(x - 1) < 2], [NORMAL.cdf(-1), NORMAL.sf(3), NORMAL.pdf(x)]
            ),
            lambda x: np.select([x >= 3, x >= -1], [1, NORMAL.cdf(x)]),
        ),
    ),
    "censored count": (
        dist.Censored(dist.Poisson(2.5), upper=3),
        (
            lambda x: np.select([x == 3, x < 3], [POISSON.sf(2), POISSON.pmf(x)]),
            lambda x: np.where(x >= 3, 1, POISSON.cdf(x)),
        ),
    ),
    "same family": (
        dist.Mixture(dist.Categorical(W), dist.Uniform([-2, 0.5], [1.2, 5])),
        mixed((0.3, plain(stats.uniform(-2, 3.2))), (0.7, plain(stats.uniform(0.5, 4.5)))),
    ),
    "general": (
        dist.Mixture(dist.Categorical(W), [dist.Normal(0.5, 2), dist.Gamma(3, 2)]),
        mixed((0.3, plain(NORMAL)), (0.7, plain(GAMMA))),
    ),
    "masses beside a density": (
        dist.Mixture(dist.Categorical(W), [dist.Poisson(2.5), dist.Normal(0.5, 2)]),
        (
            lambda x: np.where(POISSON.pmf(x) > 0, 0.3 * POISSON.pmf(x), 0.7 * NORMAL.pdf(x)),
            mixed((0.3, plain(POISSON)), (0.7, plain(NORMAL)))[1],
        ),
    ),
    "inflated": (dist.ZeroInflatedPoisson(0.3, 2.5), mixed((0.3, ZERO), (0.7, plain(POISSON)))),
    "inflated density": (
        dist.ZeroInflatedDistribution(dist.Normal(0.5, 2), gate_logits=special.logit(0.3)),
        (
            lambda x: np.where(x == 0, 0.3, 0.7 * NORMAL.pdf(x)),
            mixed((0.3, ZERO), (0.7, plain(NORMAL)))[1],
        ),
    ),
    "hurdle": (
        dist.HurdleDistribution(dist.Poisson(2.5), gate=0.3),
        mixed((0.3, ZERO), (0.7, truncated(POISSON, 1, np.inf))),
    ),
    "transformed": (
        dist.TransformedDistribution(
            dist.Normal(0, 0.5), [bijectors.Exp(), bijectors.Affine(2.5, -2)]
        ),
        (
            lambda x: stats.lognorm(0.5, scale=2).pdf(2.5 - x),
            lambda x: stats.lognorm(0.5, scale=2).sf(2.5 - x),
        ),
    ),
    "transformed count": (
        dist.TransformedDistribution(dist.Poisson(2.5), bijectors.Affine(2, -0.5)),
        (lambda x: POISSON.pmf(4 - 2 * x), lambda x: POISSON.sf(np.ceil(4 - 2 * x) - 1)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_density_and_tails_match_the_reference(name):
    d, (density, cdf) = CASES[name]
    np.testing.assert_allclose(np.exp(value(d.log_prob(X))), density(X), rtol=1e-11)
    np.testing.assert_allclose(value(d.cdf(X)), cdf(X), rtol=1e-11)
    np.testing.assert_allclose(np.exp(value(d.log_sf(X))), 1 - cdf(X), atol=1e-13)


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("name", CASES)
def test_draws_and_quantiles(name):
    d, (_, cdf) = CASES[name]
    q = np.array([1e-6, 0.1, 0.45, 0.8, 0.999])
    draws, x = pg.function([], [d.sample(pg.RandomStream(1), 2000), d.icdf(q)])()
    # Kolmogorov's statistic exceeds 2 / √n with a chance below 0.001.
    assert np.abs((draws[:, None] <= X).mean(0) - cdf(X)).max() < 2 / np.sqrt(len(draws))
    assert (cdf(x) >= q * (1 - 1e-8)).all()
    assert (cdf(x - 1e-7) < q).all()


@pytest.mark.parametrize("name", ["same family", "general", "inflated", "hurdle"])
def test_moments_match_the_reference(name):
    d, (density, _) = CASES[name]

    def moment(k):
        if d.support.is_discrete:
            return np.sum(np.arange(60) ** k * density(np.arange(60)))
        return integrate.quad(lambda x: x**k * density(x), -30, 30, points=[-2, 0, 0.5, 1.2, 5])[0]

    assert value(d.mean) == pytest.approx(moment(1))
    assert value(d.variance) == pytest.approx(moment(2) - moment(1) ** 2)


@pytest.mark.slow(optimised=False)
def test_truncation_far_in_the_tail():
    mu = pg.scalar("mu")
    d = dist.TruncatedDistribution(dist.Normal(mu, 1), 40, 42)
    draws = d.sample(pg.RandomStream(0), 4000)
    outputs = [d.log_prob(40.5), pg.grad(d.log_prob(40.5), mu), draws, pg.grad(d.icdf(0.5), mu)]
    log_prob, slope, draws, median_slope = pg.function([mu], outputs)(0.0)
    assert log_prob == pytest.approx(-16.435496519451, rel=1e-11)
    assert slope == pytest.approx(0.47503115279274, rel=1e-9)
    assert draws.mean() == pytest.approx(40.024968847, abs=4 * 0.025 / np.sqrt(4000))
    up, down = (stats.truncnorm(40 - h, 42 - h, h).median() for h in (1e-3, -1e-3))
    assert median_slope == pytest.approx((up - down) / 2e-3, rel=1e-5)


@pytest.mark.parametrize(
    ("low", "high"), [(900, np.inf), (1e-40, 1e-30), (2, 2 + 1e-9), (2, 2.002), (2, 2.02)]
)
def test_truncated_gamma_against_mpmath(low, high):
    with mpmath.workdps(150):
        x = mpmath.mpf(low)
        expected = mpmath.log(x**2 * mpmath.exp(-x) / mpmath.gammainc(3, low, high))
    d = dist.TruncatedDistribution(dist.Gamma(3, 1), low, high)
    assert value(d.log_prob(low)) == pytest.approx(float(expected), rel=1e-11, abs=1e-11)


def test_truncated_count_far_in_the_tail():
    k = np.arange(500, 520)
    expected = special.log_softmax(stats.poisson(2).logpmf(k))
    np.testing.assert_allclose(
        value(dist.TruncatedDistribution(dist.Poisson(2), 500, 519).log_prob(k)),
        expected,
        atol=1e-10,
    )


def test_flagged_values_are_scored_by_their_tail():
    x, flags = np.array([0.5, 2.0]), [0, 1]
    right = dist.RightCensoredDistribution(dist.Gamma(3, 2), flags)
    left = dist.LeftCensoredDistribution(dist.Gamma(3, 2), flags)
    np.testing.assert_allclose(value(right.log_prob(x)), [GAMMA.logpdf(0.5), GAMMA.logsf(2)])
    np.testing.assert_allclose(value(left.log_prob(x)), [GAMMA.logpdf(0.5), GAMMA.logcdf(2)])


LIMITS = np.array([[0.5, 2], [0, 1], [-np.inf, 1], [3, np.inf], [2, 2], [-np.inf, np.inf]])


def test_an_interval_is_scored_by_its_mass_and_a_point_by_its_density():
    lower, upper = LIMITS.T
    expected = np.where(lower == upper, GAMMA.pdf(2), GAMMA.cdf(upper) - GAMMA.cdf(lower))
    rows = dist.IntervalCensored(dist.Gamma(3, 2), lower, upper)
    np.testing.assert_allclose(np.exp(value(rows.log_prob([1, 0, 1, 3, 2, 1]))), expected)
    pairs = dist.IntervalCensoredDistribution(dist.Gamma(3, 2))
    np.testing.assert_allclose(np.exp(value(pairs.log_prob(LIMITS))), expected)
    assert value(pairs.log_prob([2.0, 1.0])) == -np.inf
    counts = dist.IntervalCensored(dist.Poisson(2.0), 1, [1, 3]).log_prob(1)
    np.testing.assert_allclose(
        np.exp(value(counts)), [stats.poisson.pmf(1, 2), stats.poisson.pmf([2, 3], 2).sum()]
    )


def test_limits_out_of_order_or_away_from_their_value_are_refused():
    with pytest.raises(ValueError, match=r"lower must be at most upper.* at index 1"):
        dist.IntervalCensored(dist.Normal(), [0, 3], [1, 2])
    with pytest.raises(ValueError, match="'y'"):
        pg.Model().observe("y", dist.IntervalCensored(dist.Normal(), [0, 1], [1, 2]), [0.5, 3])


def test_a_drawn_pair_of_limits_has_no_density():
    pair = dist.IntervalCensoredDistribution(dist.Normal()).sample(pg.RandomStream(0))
    with pytest.raises(NotImplementedError, match="repeat one number"):
        pg.logp(pair, [0.0, 0.0])


@pytest.mark.slow(optimised=False)
def test_far_and_narrow_intervals_have_exact_masses_and_gradients():
    limits = [(40, 42), (-1e3, -999), (5, 5 + 1e-12), (30, 30.0001), (45, np.inf), (-np.inf, -45)]
    lower, upper = np.array(limits).T
    mu = pg.tensor("mu", shape=lower.shape)
    rows = dist.IntervalCensored(dist.Normal(mu), lower, upper)
    log_prob = rows.log_prob(np.where(np.isinf(lower), upper, lower))
    found = pg.function([mu], [log_prob, pg.grad(log_prob.sum(), mu)])(np.zeros(len(limits)))
    with mpmath.workdps(50):
        for (a, b), log_mass, slope in zip(limits, *found):
            mass = mpmath.ncdf(-a) - mpmath.ncdf(-b) if a > 0 else mpmath.ncdf(b) - mpmath.ncdf(a)
            assert log_mass == pytest.approx(float(mpmath.log(mass)), rel=1e-11)
            assert slope == pytest.approx(float((mpmath.npdf(a) - mpmath.npdf(b)) / mass), rel=1e-7)


def test_a_limit_may_lie_outside_the_support():
    m = pg.Model()
    least = m.latent("least", dist.Flat())
    m.observe("t", dist.RightCensoredDistribution(dist.Pareto(least, 2), [1, 0]), [0.5, 3.0])
    m.observe("u", dist.LeftCensoredDistribution(dist.Uniform(0, least), [1, 0]), [4.0, 1.0])
    m.observe("v", dist.RightCensoredDistribution(dist.LogNormal(), 1), 0.0)
    expected = stats.pareto.logpdf(3, 2, scale=2) - np.log(2)
    assert m.log_density({"least": 2}) == pytest.approx(expected)
    assert m.log_density({"least": 3.5}) == -np.inf


def test_narrow_truncation_across_a_kink():
    half = np.array([5e-4, 1e-5, 1e-12])
    d = dist.TruncatedDistribution(dist.Laplace(), -half, half)
    np.testing.assert_allclose(value(d.log_prob(0)), -np.log(-2 * np.expm1(-half)), rtol=1e-11)


def test_an_inverted_chain_keeps_its_bounds():
    f = bijectors.Invert(bijectors.Chain([bijectors.Exp(), bijectors.Affine(1)]))
    d = dist.TransformedDistribution(dist.Uniform(1, 3), f)
    assert value(d.log_prob(-1.0)) == pytest.approx(-1 - np.log(2))
    with pytest.raises(ValueError, match="must always be a positive"):
        dist.TransformedDistribution(dist.Normal(), f)


def test_a_reflected_count_has_its_quantiles_at_the_jumps():
    d = dist.TransformedDistribution(dist.Categorical([0.25, 0.25, 0.5]), bijectors.Affine(0, -1))
    np.testing.assert_array_equal(value(d.icdf([0, 0.5, 0.6, 0.75, 1])), [-2, -2, -1, -1, 0])


def test_events_of_several_entries():
    means, x = np.array([[0.0, 1, 2], [3, 1, -1]]), np.random.default_rng(0).normal(size=(4, 3))
    d = dist.MixtureSameFamily(dist.Categorical(W), dist.Independent(dist.Normal(means, 1), 1))
    assert (d.batch_shape, d.event_shape) == ((), (3,))
    expected = sum(w * stats.multivariate_normal(mean).pdf(x) for w, mean in zip(W, means))
    np.testing.assert_allclose(value(d.log_prob(x)), np.log(expected))
    np.testing.assert_allclose(value(d.mean), W @ means)
    assert d.sample(pg.RandomStream(0), 5).shape == (5, 3)

    ordered = dist.TransformedDistribution(dist.Normal(np.zeros(3), 1), bijectors.Ordered())
    free = np.array([-1, 0.2, 0.5])
    y = np.cumsum([-1, *np.exp(free[1:])])
    assert value(ordered.log_prob(y)) == pytest.approx(stats.norm.logpdf(free).sum() - 0.7)
    assert value(ordered.log_prob(y[::-1])) == -np.inf


def test_a_saturated_tanh_is_scored_from_the_value_before_it():
    d = dist.TransformedDistribution(dist.Normal(24, 1), bijectors.Tanh())
    assert value(d.log_prob(pg.tanh(25.0))) == pytest.approx(47.194767105675, rel=1e-12)


def test_bounds_that_are_latents():
    m = pg.Model()
    low = m.latent("low", dist.Normal())
    m.observe("y", dist.TruncatedDistribution(dist.Normal(0.5, 2), low), [1.0, 2.0])
    expected = stats.norm.logpdf(0.2) + np.sum(NORMAL.logpdf([1, 2]) - NORMAL.logsf(0.2))
    assert m.log_density({"low": 0.2}) == pytest.approx(expected)
    assert m.log_density({"low": 1.5}) == -np.inf


def test_a_latent_with_atoms_is_not_given_to_nuts():
    m = pg.Model()
    m.latent("x", dist.Censored(dist.Normal(), 0))
    with pytest.raises(NotImplementedError, match=r"Latent 'x'.*mass on single points"):
        pg.sample(m)


REFUSED = {
    "leave some of the base's support": lambda: dist.TruncatedDistribution(
        dist.Gamma(2, 1), -2, -1
    ),
    "must be univariate": lambda: dist.Censored(dist.Dirichlet(np.ones(3)), 0),
    "must be whole": lambda: dist.Censored(dist.Poisson(1), upper=2.5),
    "each component needs a weight": lambda: dist.Mixture(dist.Categorical(W), [dist.Normal()] * 3),
    "exactly one of": lambda: dist.ZeroInflatedDistribution(dist.Poisson(1)),
    "must be a distribution": lambda: dist.Independent(dist.Normal, 1),
    "must always be a positive": lambda: dist.TransformedDistribution(
        dist.Normal(), bijectors.Power(2)
    ),
    "input of Power must always": lambda: dist.TransformedDistribution(
        dist.Normal(np.zeros(2)), [bijectors.Ordered(), bijectors.Power(2)]
    ),
    "must always be a vector in strictly": lambda: dist.TransformedDistribution(
        dist.Normal(np.zeros(2)), bijectors.Invert(bijectors.Ordered())
    ),
    "but it is .* rows of length 1": lambda: dist.TransformedDistribution(
        dist.LKJCholesky(2, 1), bijectors.CovarianceFromCholesky()
    ),
    "Transform first": lambda: dist.TransformedDistribution(
        dist.RightCensoredDistribution(dist.Normal(), 1), bijectors.Exp()
    ),
    "Add them first": lambda: dist.ZeroInflatedDistribution(
        dist.LeftCensoredDistribution(dist.Poisson(1), 1), gate=0.5
    ),
    "fills no volume": lambda: dist.TransformedDistribution(
        dist.Dirichlet(np.ones(3)), bijectors.Exp()
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_with_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()
