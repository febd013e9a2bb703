"""The map from the unit cube. Graphs are evaluated on the host, which compiles next to nothing."""

import itertools
import math

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.distributions import bijectors, constraints
from probgraph.distributions.unit_cube import Cube, from_cube
from probgraph.ppl.spec import restricted
from probgraph.ppl.unit_cube.cube import CubeLikelihood

TRIL = np.array([[1.5, 0, 0], [0.4, 0.7, 0], [-0.6, 0.2, 1.1]])
COVARIANCE = TRIL @ TRIL.T
HALVES = dist.Categorical([0.3, 0.7])


class OnlyDensity(dist.Distribution):
    scale = dist.Parameter(constraints.positive, 1.0)
    support = constraints.positive

    def _log_prob(self, x):
        return pg.log(x / self.scale**2) - (x / self.scale) ** 2 / 2


class WithTails(OnlyDensity):
    def _log_tails(self, x):
        log_sf = -((x / self.scale) ** 2) / 2
        return pg.special.log1mexp(log_sf), log_sf


class WithDraws(OnlyDensity):
    def _sample(self, rng, shape):
        return self.scale * pg.sqrt(2 * rng.exponential(size=shape))


class Jeffreys(OnlyDensity):
    def _log_prob(self, x):
        return -pg.log(x)


def volatile_walk(rng):
    def step(x, _):
        x = 0.8 * x + rng.laplace(0.0, pg.sqrt(1 + x**2))
        return x, x

    return pg.loop(step, pg.zeros(()), length=3)[1]


def one_latent(prior, **options):
    model = pg.Model()
    model.latent("x", prior, **options)
    return model


def mapped(model, u):
    """Every latent in the cube at each row of u, and then the log likelihood."""
    cube = CubeLikelihood(model)
    u = u(cube.position.size) if callable(u) else np.asarray(u)
    outputs = [*cube.at_position([b.value for b in cube.blocks]), *cube.value()]
    return evaluate(pg.vectorize(outputs, {cube.position: u}), {})


def images(prior, count, u):
    """A batch of values from one point of a large cube, which a search takes all at once."""
    value = from_cube(prior, cube := Cube(), (count,))
    return evaluate([value], {leaf: u(leaf.shape) for leaf in cube.used_by([value])})[0]


def grid(count, size=1):
    ticks = (np.arange(count) + 0.5) / count
    return np.array(list(itertools.product(ticks, repeat=size)))


def whole(x):
    return x.reshape(len(x), -1)


def all_but_last(x):
    return whole(x[..., :-1])


def triangle(offset):
    return lambda x: whole(x[(..., *np.tril_indices(x.shape[-1], offset))])


def log_density_of_image(model, free=whole, seed=0):
    """A point's values, and -log |det dx/du| there by central differences."""
    h, rng = 1e-6, np.random.default_rng(seed)

    def around(size):
        return (
            rng.uniform(0.05, 0.95, size)
            + h * np.r_[np.zeros((1, size)), np.eye(size), -np.eye(size)]
        )

    *values, _ = mapped(model, around)
    ahead, behind = np.split(np.concatenate([free(x[1:]) for x in values], 1), 2)
    return [x[0] for x in values], -np.linalg.slogdet((ahead - behind) / (2 * h))[1]


UNIVARIATE = [
    dist.AsymmetricLaplace(1.0, 2.0, 0.5),
    dist.AsymmetricLaplaceQuantile(1.0, 2.0, 0.8),
    dist.Beta(2.0, 0.7),
    dist.BetaProportion(0.3, 5.0),
    dist.Cauchy(1.0, 2.0),
    dist.Chi2(3.0),
    dist.Exponential(2.0),
    dist.Gamma(0.6, 2.0),
    dist.GenExtreme(0.0, 1.0, 0.3),
    dist.Gompertz(0.1, 2.0),
    dist.Gumbel(1.0, 2.0),
    dist.HalfCauchy(2.0),
    dist.HalfNormal(2.0),
    dist.HalfStudentT(3.0, 2.0),
    dist.InverseGamma(3.0, 2.0),
    dist.Kumaraswamy(2.0, 3.0),
    dist.Laplace(1.0, 2.0),
    dist.LogNormal(1.0, 0.5),
    dist.LogUniform(0.1, 30.0),
    dist.Logistic(1.0, 2.0),
    dist.Normal(1.0, 2.0),
    dist.Pareto(1.0, 2.0),
    dist.Rayleigh(2.0),
    dist.SkewNormal(1.0, 2.0, -3.0),
    dist.StudentT(3.0, 1.0, 2.0),
    dist.TruncatedNormal(2.0, 1.0, low=0.0),
    dist.TruncatedNormal(0.0, 1.0, low=40.0, high=42.0),
    dist.TruncatedDistribution(dist.Cauchy(), -1.0, 3.0),
    dist.TruncatedDistribution(dist.Laplace(), 30.0),
    dist.Uniform(-1.0, 3.0),
    dist.VonMises(3.0, 2.0),
    dist.Weibull(2.0, 1.5),
    dist.Mixture(HALVES, dist.Normal([-2.0, 3.0], [0.5, 1.0])),
    dist.Mixture(HALVES, [dist.Uniform(-3.0, -2.0), dist.Exponential()]),
    dist.TransformedDistribution(dist.Normal(), [bijectors.Affine(1.0, -2.0), bijectors.Sigmoid()]),
    dist.Derived(lambda rng: pg.exp(1 - rng.logistic())),
    WithTails(2.0),
    WithDraws(2.0),
]
ARRAYS = [
    (dist.MultivariateNormal([[1.0, 2, 3], [0, 0, 0]], COVARIANCE), whole),
    (dist.MultivariateNormal(0.0, precision_matrix=COVARIANCE), whole),
    (dist.LowRankMultivariateNormal(1.0, TRIL[:, :2], [0.5, 1.0, 2.0]), whole),
    (dist.MultivariateStudentT(3.0, 1.0, TRIL), whole),
    (dist.GaussianRandomWalk([0.5, 2.0], 4), whole),
    (dist.AR([0.3, 0.5, -0.2], 0.7, steps=3, constant=True, init_dist=dist.Laplace()), whole),
    (dist.Independent(dist.Gumbel([0.0, 5.0]), 1), whole),
    (dist.TransformedDistribution(dist.Normal(np.zeros(3)), bijectors.Ordered()), whole),
    (dist.Derived(volatile_walk), whole),
    (dist.Dirichlet([[0.5, 2.0, 3.0], [2.0, 1.0, 1.0]]), all_but_last),
    (dist.Dirichlet(np.ones(3)), all_but_last),
    (dist.LKJ(3, 2.0), triangle(-1)),
    (dist.LKJCholesky(4, 0.8), triangle(-1)),
    (dist.MatrixNormal(1.0, TRIL, TRIL[:2, :2]), whole),
    (dist.InverseWishart(4.0, COVARIANCE), triangle(0)),
    (dist.InverseWishartCholesky(3.5, scale_tril=TRIL), triangle(0)),
    (dist.Wishart(4.0, COVARIANCE), triangle(0)),
    (dist.WishartCholesky(3.5, rate_matrix=COVARIANCE), triangle(0)),
    (dist.ZeroSumNormal(2.0, 4), lambda x: whole(x @ np.linalg.svd(np.ones((1, 4)))[2][1:].T)),
]
DISCRETE = [
    dist.Bernoulli(0.3),
    dist.BetaBinomial(2.0, 3.0, 7),
    dist.Binomial(9, 0.4),
    dist.Categorical([0.2, 0.0, 0.8]),
    dist.DiscreteUniform(-2, 1500),
    dist.Geometric(0.3),
    dist.Geometric(0.01),
    dist.HyperGeometric(20, 7, 5),
    dist.NegativeBinomial2(4.0, 2.0),
    dist.NegativeBinomial(3.0, 0.4),
    dist.GammaPoisson(3.0, 2.0),
    dist.OrderedLogistic(0.3, [-1.0, 1.0]),
    dist.OrderedProbit(0.3, [-1.0, 1.0]),
    dist.Poisson(3.0),
    dist.TruncatedDistribution(dist.Poisson(3.0), 2),
    dist.ZeroInflatedPoisson(0.3, 2.0),
    dist.HurdleDistribution(dist.Geometric(0.5), gate=0.2),
]


def marked(prior, *rest):
    """Gamma and beta tails are compiled for each shape, even on the host."""
    is_slow = any(x in family(prior) for x in ("StudentT", "Dirichlet", "LKJ", "Wishart", "nomial"))
    return pytest.param(prior, *rest, marks=[pytest.mark.slow(optimised=False)] * is_slow)


def family(case):
    return type(case).__name__ if isinstance(case, dist.Distribution) else ""


@pytest.mark.parametrize("prior", UNIVARIATE, ids=family)
def test_the_image_of_the_interval_has_the_priors_density(prior):
    h, u = 1e-6, np.array([0.02, 0.4, 0.9])
    x, ahead, behind = images(prior, 9, lambda _: np.r_[u, u + h, u - h]).reshape(3, 3)
    (expected,) = evaluate([prior.log_prob(x)], {})
    np.testing.assert_allclose(-np.log(np.abs(ahead - behind) / (2 * h)), expected, atol=1e-5)


@pytest.mark.parametrize(("prior", "free"), [marked(*x) for x in ARRAYS], ids=family)
def test_the_image_of_the_cube_has_the_priors_density(prior, free):
    (x,), found = log_density_of_image(model := one_latent(prior), free)
    assert found == pytest.approx(model.log_density({"x": x}), abs=1e-5)


def test_a_hierarchy_has_the_joint_density():
    model = pg.Model(coords={"group": list("abc")})
    centre = model.latent("centre", dist.Normal(0.0, 2.0))
    spread = model.latent("spread", dist.HalfNormal(model.data("width", 2.0)))
    theta = model.latent("theta", dist.TruncatedNormal(centre, spread, low=0.0), dims="group")
    top = model.latent("top", dist.TruncatedDistribution(dist.Logistic(), pg.max(theta)))
    model.latent("inner", dist.Uniform(theta, top))
    model.latent("path", dist.Derived(lambda rng: pg.cumsum(rng.normal(centre, spread, size=2))))
    values, found = log_density_of_image(model)
    names = "centre", "spread", "theta", "top", "inner", "path"
    assert found == pytest.approx(model.log_density(dict(zip(names, values))), abs=1e-5)


@pytest.mark.parametrize(
    ("prior", "options", "free", "log_mass"),
    [
        (dist.Normal(1.0), {"support": constraints.positive}, whole, stats.norm.logsf(-1)),
        (dist.Cauchy(), {"support": constraints.interval(0, 1)}, whole, math.log(0.25)),
        (dist.Normal(), {"support": constraints.ordered_vector, "shape": 3}, whole, -math.log(6)),
        (dist.Normal(np.ones(3)), {"support": constraints.ordered_vector}, whole, -math.log(6)),
        (
            dist.Laplace(),
            {"support": constraints.positive_ordered_vector, "shape": (2, 2)},
            whole,
            -2 * math.log(8),
        ),
        (dist.Flat(), {"support": constraints.interval(2, [5, 4]), "shape": 2}, whole, math.log(6)),
        (dist.Flat(), {"support": constraints.simplex, "shape": 4}, all_but_last, -math.log(6)),
        # The volumes of the 3 by 3 elliptope, and of a segment times a disc.
        (
            dist.Flat(),
            {"support": constraints.corr_matrix, "shape": (3, 3)},
            triangle(-1),
            math.log(math.pi**2 / 2),
        ),
        (
            dist.Flat(),
            {"support": constraints.corr_cholesky, "shape": (3, 3)},
            triangle(-1),
            math.log(2 * math.pi),
        ),
        (dist.Dirichlet([1.0, 1.0, 4.0]), {"support": constraints.simplex}, all_but_last, 0),
    ],
)
def test_a_restricted_prior_is_divided_by_its_mass(prior, options, free, log_mass):
    model = one_latent(prior, **options)
    (x,), found = log_density_of_image(model, free)
    assert found == pytest.approx(model.log_density({"x": x}) - log_mass, abs=1e-5)


def test_a_restriction_may_depend_on_latents_if_its_mass_does_not():
    model = pg.Model()
    scale = model.latent("scale", dist.Exponential())
    model.latent("half", dist.Normal(0.0, scale), support=constraints.positive)
    model.latent("same", dist.HalfNormal(scale), support=constraints.positive)
    model.latent("cuts", dist.Normal(scale, scale), shape=3, support=constraints.ordered_vector)
    values, found = log_density_of_image(model)
    given = dict(zip(["scale", "half", "same", "cuts"], values))
    assert found == pytest.approx(model.log_density(given) + math.log(2 * 6), abs=1e-5)


@pytest.mark.parametrize(
    ("prior", "oracle"),
    [
        (dist.Normal(), stats.norm()),
        (dist.Gamma(2.5), stats.gamma(2.5)),
        (dist.Poisson(300.0), stats.poisson(300)),
        (dist.HalfCauchy(), stats.halfcauchy()),
        (dist.TruncatedNormal(1.0, 1.0, high=2.0), stats.truncnorm(-np.inf, 1, 1)),
    ],
    ids=family,
)
def test_the_map_is_accurate_at_the_ends_of_the_cube(prior, oracle):
    x = images(prior, 9, lambda _: np.tile([1e-100, 1e-12, 1 - 2.0**-52], 3))[:3]
    ends = [oracle.ppf(1e-100), oracle.ppf(1e-12), oracle.isf(2.0**-52)]
    if isinstance(prior, dist.HalfCauchy):  # SciPy's loses the small end
        ends[:2] = np.pi / 2 * np.array([1e-100, 1e-12])
    if isinstance(prior, dist.Poisson):  # and there the large one
        ends[2] = np.argmax(oracle.sf(np.arange(1000)) <= 2.0**-52)
    np.testing.assert_allclose(x, ends, rtol=1e-9)


def test_the_map_is_accurate_for_an_interval_in_the_far_tail():
    (x,), _ = mapped(one_latent(dist.TruncatedNormal(0.0, 1.0, low=40.0)), [[1 - 2.0**-52]])
    assert stats.norm.logsf(x) - stats.norm.logsf(40) == pytest.approx(-52 * math.log(2), abs=1e-9)


def test_a_value_just_inside_a_truncation_keeps_its_digits():
    u = np.array([1e-200, 1e-20, 1e-11])
    x, _ = mapped(one_latent(dist.TruncatedNormal(2.0, 1.0, low=0.0)), u[:, None])
    np.testing.assert_allclose(x, u * stats.norm.sf(-2) / stats.norm.pdf(-2), rtol=1e-8)


@pytest.mark.parametrize("prior", DISCRETE, ids=family)
def test_each_whole_number_gets_its_share_of_the_cube(prior):
    count = 2000
    values, found = np.unique(images(prior, count, lambda _: grid(count)[:, 0]), return_counts=True)
    (log_mass,) = evaluate([prior.log_prob(values)], {})
    np.testing.assert_allclose(found / count, np.exp(log_mass), atol=1.001 / count)


def agrees(values, expected):
    """Whether the mean of some draws is within 4.5 standard errors of the expected one."""
    error = values.std(axis=0) / len(values) ** 0.5
    return (np.abs(values.mean(axis=0) - expected) <= 4.5 * error).all()


@pytest.mark.parametrize(
    "prior",
    [
        marked(dist.Multinomial(6, [0.2, 0.5, 0.3])),
        marked(dist.DirichletMultinomial([1.0, 2.0, 0.5], 5)),
        dist.Mixture(HALVES, dist.MultivariateNormal([[0.0, 1, 2], [4, 4, 4]], COVARIANCE)),
        dist.ZeroInflatedDistribution(dist.Normal(1.0), gate=0.3),
        dist.HiddenMarkovModel([0.2, 0.8], [[0.9, 0.1], [0.4, 0.6]], dist.Normal([0.0, 3.0]), 3),
        dist.LinearGaussianStateSpace([[0.8]], [[0.5]], [[2.0]], [[0.3]], 1.0, [[1.0]], 3),
    ],
    ids=family,
)
def test_moments_where_the_map_has_no_jacobian(prior):
    x = images(prior, 2000, np.random.default_rng(0).random)
    mean, variance = evaluate([prior.mean, prior.variance], {})
    assert agrees(x, mean)
    assert agrees((x - mean) ** 2, variance)


def test_a_censored_prior_has_its_atom():
    x, _ = mapped(one_latent(dist.Censored(dist.Normal(), 0.5)), grid(1000))
    assert (x == 0.5).mean() == pytest.approx(stats.norm.cdf(0.5), abs=1e-3)


def test_every_family_is_in_a_table():
    tried = {type(x).__name__ for x in [*UNIVARIATE, *DISCRETE, *(x for x, _ in ARRAYS)]}
    tried |= {"Multinomial", "DirichletMultinomial", "Censored", "ZeroInflatedDistribution"}
    tried |= {"HiddenMarkovModel", "LinearGaussianStateSpace"}
    members = {name: getattr(dist, name) for name in dist.__all__}
    families = {name for name, x in members.items() if hasattr(x, "log_prob")}
    improper = {"Distribution", "Flat", "LeftCensoredDistribution", "RightCensoredDistribution"}
    improper |= {"IntervalCensored", "IntervalCensoredDistribution"}
    assert families - tried - improper == {"ZeroInflatedNegativeBinomial2"}


def test_only_an_angle_is_periodic():
    model = pg.Model()
    model.latent("plain", dist.Uniform())
    model.latent("angles", dist.VonMises(0.0, 1.0), shape=2)
    model.latent("arc", dist.VonMises(0.0, 1.0), support=constraints.interval(0, 1))
    assert CubeLikelihood(model).periodic == [False, True, True, False]


def log_evidence(model, count=4000):
    """By the midpoint rule over the cube."""
    log_likelihood = mapped(model, lambda size: grid(round(count ** (1 / size)), size))[-1]
    return special.logsumexp(log_likelihood) - math.log(len(log_likelihood))


def test_a_prior_that_is_only_a_density_has_the_same_evidence():
    found = []
    for prior in OnlyDensity(2.0), WithDraws(2.0):
        model = one_latent(prior)
        model.observe("y", dist.Normal(model["x"]), [1.0, 2.5])
        found.append(log_evidence(model))
    assert found[0] == pytest.approx(found[1], abs=1e-5)


class Loaded(dist.Distribution):
    """Only a mass function: 1 or 2, with the probability `p` of 2."""

    p = dist.Parameter(constraints.unit_interval)
    support = constraints.integer_interval(1, 2)

    def _log_prob(self, x):
        return pg.log(pg.where(x == 2, self.p, 1 - self.p))


def test_a_discrete_prior_that_is_only_a_mass_function():
    model = pg.Model()
    dice = model.latent("dice", Loaded(model.latent("p", dist.Uniform(0.0, 0.5))), shape=2)
    model.factor("doubles", pg.where(dice[0] == dice[1], 0, -np.inf))
    found = mapped(model, np.c_[np.full(4, 0.5), grid(2, 2)])[-1]
    assert np.exp(found).mean() == pytest.approx(0.25**2 + 0.75**2)


def test_gaps_are_integrated_out():
    model = pg.Model()
    model.observe("t", dist.MultivariateStudentT(4.0, 0.0, TRIL), [0.5, np.nan, -1.0])
    model.observe("y", dist.Normal(0.5), [1.0, np.nan, 3.0])
    marginal = stats.multivariate_t(shape=COVARIANCE[::2, ::2], df=4).logpdf([0.5, -1.0])
    assert log_evidence(model) == pytest.approx(marginal - 5.0878770664093, abs=1e-6)


def test_small_discrete_latents_are_summed_out_with_their_normalised_priors():
    model, y = pg.Model(), np.array([-1.0, 0.3, 2.0])
    share = model.latent("share", dist.Uniform())
    labels = model.latent("labels", dist.Bernoulli(share), shape=3)
    count = model.latent(
        "count", dist.Categorical([1 / 8, 3 / 8, 3 / 8, 1 / 8]), support=constraints.positive
    )
    model.observe("y", dist.Normal(2 * labels), y)
    model.observe("z", dist.Poisson(count), 2)
    assert CubeLikelihood(model).owners == ["share"]
    mixed = np.log(0.75 * stats.norm.pdf(y) + 0.25 * stats.norm.pdf(y - 2)).sum()
    counted = np.log(stats.poisson.pmf(2, [1, 2, 3]) @ [3 / 7, 3 / 7, 1 / 7])
    assert mapped(model, [[0.25]])[-1] == pytest.approx(mixed + counted)


def test_a_discrete_latent_that_cannot_be_summed_out_stays_in_the_cube():
    model = pg.Model()
    chosen = model.latent("chosen", dist.Bernoulli(0.5), shape=2)
    model.observe("y", dist.Normal(pg.sum(chosen)), 1.0)
    exact = np.log(stats.norm.pdf([1, 0, 1]) @ [0.25, 0.5, 0.25])
    assert log_evidence(model, 4) == pytest.approx(exact)
    model.latent("child", dist.Normal(model.latent("parent", dist.Bernoulli(0.5))))
    assert CubeLikelihood(model).owners == ["chosen", "chosen", "parent", "child"]


def test_the_likelihood_has_the_rewrites_of_nuts():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 2)), rng.normal(size=200)
    model = pg.Model()
    slopes = model.latent("slopes", dist.Normal(), shape=2)
    model.observe("y", dist.Normal(x @ slopes, model.latent("noise", dist.Exponential())), y)
    cube = CubeLikelihood(model)
    cube.value()
    assert cube.fired["sufficient_statistics"] == 1
    b, noise, found = mapped(model, [[0.3, 0.6, 0.7]])
    assert found == pytest.approx(stats.norm.logpdf(y, x @ b[0], noise[0]).sum())


@pytest.mark.parametrize(
    ("prior", "options", "reason"),
    [
        (lambda _: dist.Flat(), {}, "improper"),
        (lambda _: dist.Flat(), {"support": constraints.positive}, "improper"),
        (lambda _: dist.Flat(), {"support": constraints.ordered_vector}, "improper"),
        (lambda _: dist.Flat(), {"support": constraints.interval(0, [1, np.inf, 1])}, "improper"),
        (lambda _: dist.TransformedDistribution(dist.Flat(), bijectors.Exp()), {}, "improper"),
        (lambda _: dist.AR([0.5], steps=2, init_dist=dist.Flat()), {}, "improper"),
        (lambda _: Jeffreys(), {}, "may be improper"),
        (lambda _: dist.RightCensoredDistribution(dist.Normal(), True), {}, "cannot be a prior"),
        (lambda _: dist.Normal([0.0, 1, 2]), {"support": constraints.ordered_vector}, "not known"),
        (lambda _: dist.Poisson(2.0), {"support": constraints.ordered_vector}, "not known"),
        (lambda _: dist.Normal(), {"support": constraints.simplex}, "not known"),
        (lambda _: OnlyDensity(), {"support": constraints.less_than(1)}, "not known"),
        (lambda _: dist.GaussianRandomWalk(1, 3), {"support": constraints.positive}, "not known"),
        (lambda x: dist.Poisson(x**2), {"support": constraints.less_than(9)}, "on other latents"),
    ],
)
def test_a_prior_of_unknown_mass_is_refused_by_name(prior, options, reason):
    model = pg.Model()
    model.latent("culprit", prior(model.latent("parent", dist.Normal())), shape=3, **options)
    with pytest.raises(ValueError, match=f"Latent 'culprit'.*{reason}"):
        CubeLikelihood(model)


def test_a_strict_bound_leaves_its_whole_number_out():
    prior, _ = restricted.truncate_to_support(dist.Geometric(0.5), constraints.positive)
    np.testing.assert_allclose(np.exp(evaluate([prior.log_prob([0, 1, 2])], {})[0]), [0, 0.5, 0.25])
