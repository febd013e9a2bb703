import itertools
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import util
from scipy import special, stats

import probgraph as pg
from benchmarks.nuts import posteriors, with_numpyro, with_probgraph
from probgraph.core.graph.traversal import evaluate
from probgraph.inference.numpyro.importing import families
from probgraph.inference.numpyro.importing.foreign import Foreign
from probgraph.inference.numpyro.importing.model import _test_points
from probgraph.inference.numpyro.jaxprs import primitives
from probgraph.ppl.density.joint import RULES, Density
from probgraph.ppl.spec.model_spec import bind, variables_of
from probgraph.ppl.spec.variables import Deterministic, Latent, Observed

models = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("models.py"))))
Y, SEEN = models.Y, models.SEEN
pytestmark = pytest.mark.filterwarnings("ignore:The numpyro.param")
needs_data = pytest.mark.skipif(not os.environ.get("POSTERIORDB"), reason="POSTERIORDB is not set")


def assert_same_density(model, *args):
    """At other points than the import tried, and with NumPyro's own function."""
    m = pg.from_numpyro(model, *args)

    def theirs(point):
        total, sites = util.log_density(model, args, {}, point)
        return total, {x.name: sites[x.name]["value"] for x in variables_of(m, Deterministic)}

    leaves = {x.name: bind(m, [x.node])[0] for x in variables_of(m, Latent)}
    compiled = None
    for values in itertools.islice(_test_points(m, np.random.default_rng(7)), 2):
        point = {name: values[leaf] for name, leaf in leaves.items()}
        with jax.enable_x64(True):
            compiled = compiled or jax.jit(theirs).lower(point).compile(
                {"xla_backend_optimization_level": 0}
            )
            total, recorded = jax.device_get(compiled(point))
        assert np.isfinite(total)
        assert m.log_density(point) == pytest.approx(total, abs=1e-8, rel=0)
        for name, value in recorded.items():
            np.testing.assert_allclose(evaluate(bind(m, [m[name]]), values)[0], value, atol=1e-8)
    return m


def foreign_sites(m):
    return {
        x.name for x in variables_of(m, Latent, Observed) if isinstance(x.distribution, Foreign)
    }


QUICK = "plates masks partly_observed imputed scaled mixture random_walk hurdle padded"
OTHERS = (
    "supports transformed beyond_our_families reparameterised backward_walk trend coupled "
    "branched solved unknown"
)


@pytest.mark.quick_for(*QUICK.split())
@pytest.mark.parametrize("name", [*QUICK.split(), *OTHERS.split()])
def test_the_log_density_equals_numpyros(name):
    m = assert_same_density(getattr(models, name))
    expected = {
        "beyond_our_families": {"fractions", "unnormalised"},
        "coupled": {"y"},
        "hurdle": {"y"},
        "transformed": {"other"},
        "trend": {"shock"},
        "unknown": {"width", "mu", "y", "masked"},
    }
    assert foreign_sites(m) == expected.get(name, set())
    assert not jax.config.jax_enable_x64


def every_family(a, b):
    """Two positive numbers, of which b is below 1."""
    v, shares = jnp.array([a, b, 1.0]), jnp.array([b, 1 - b])
    cov = jnp.diag(v) + 0.2
    pair = nd.Normal(v[:2], b)
    two = (
        "Beta Cauchy Gamma Gumbel InverseGamma Kumaraswamy Laplace LogNormal Logistic Normal "
        "Pareto VonMises Weibull GammaPoisson NegativeBinomial2 NegativeBinomialProbs "
        "NegativeBinomialLogits Gompertz"
    )
    one = (
        "Chi2 Exponential HalfCauchy HalfNormal Poisson BernoulliProbs BernoulliLogits "
        "GeometricProbs GeometricLogits"
    )
    return [
        *(getattr(nd, name)(a, b) for name in two.split()),
        *(getattr(nd, name)(b) for name in one.split()),
        *(family(b, 5) for family in (nd.BinomialProbs, nd.BinomialLogits)),
        *(family(shares, 5) for family in (nd.MultinomialProbs, nd.MultinomialLogits)),
        *(family(shares) for family in (nd.CategoricalProbs, nd.CategoricalLogits, nd.Dirichlet)),
        *(family(b, a + 1) for family in (nd.Uniform, nd.LogUniform, nd.BetaProportion)),
        *(family(3, a) for family in (nd.LKJ, nd.LKJCholesky)),
        *(
            nd.FoldedDistribution(d)
            for d in (nd.Normal(0, a), nd.Cauchy(0, a), nd.StudentT(4, 0, a))
        ),
        *(family(a + 3, cov) for family in (nd.Wishart, nd.WishartCholesky)),
        *(family(a + 3, cov) for family in (nd.InverseWishart, nd.InverseWishartCholesky)),
        *(family(a, a, b) for family in (nd.AsymmetricLaplace, nd.AsymmetricLaplaceQuantile)),
        nd.MatrixNormal(cov[:2], jnp.tril(cov[1:, 1:]), jnp.tril(cov)),
        nd.BetaBinomial(a, b, 5),
        nd.DirichletMultinomial(v, 4),
        nd.DiscreteUniform(2, 6),
        nd.GaussianRandomWalk(a, 4),
        nd.LowRankMultivariateNormal(v, cov[:, :2], v),
        nd.MixtureGeneral(nd.Categorical(shares), [nd.Normal(a), nd.Laplace(b)]),
        nd.MixtureSameFamily(nd.Categorical(shares), pair),
        nd.MultivariateNormal(v, cov),
        nd.MultivariateNormal(0.0, precision_matrix=cov),
        nd.MultivariateNormal(jnp.zeros((2, 3)), scale_tril=jnp.tril(cov)),
        nd.MultivariateStudentT(4.0, v, jnp.tril(cov)),
        nd.OrderedLogistic(a * v, jnp.cumsum(v)),
        nd.StudentT(a, b, a),
        nd.TransformedDistribution(pair, nd.transforms.SigmoidTransform()),
        nd.TransformedDistribution(nd.Gamma(a), nd.transforms.PowerTransform(b)),
        nd.TransformedDistribution(
            pair, nd.transforms.LowerCholeskyAffine(shares, jnp.tril(cov[1:, 1:]))
        ),
        nd.TruncatedCauchy(a, b, high=a),
        nd.TruncatedNormal(a, b, low=0.0),
        nd.TruncatedNormal(a, b, low=b, high=a + 1),
        nd.ZeroInflatedNegativeBinomial2(a, a, gate_logits=b),
        nd.ZeroInflatedDistribution(nd.Geometric(b), gate=b),
        nd.ZeroInflatedPoisson(b, a),
        nd.ZeroSumNormal(a, (2, 3)),
    ]


def every_likelihood(a, b):
    """The families that are mapped but seldom latent, each with data."""
    x, limits = np.array([0.0, 2.0]), np.array([[1, 2], [1, np.inf], [0, 2], [1, 2], [2, 2.0]])
    sides = np.array([[0, 0, 1, 1, 0], [0, 1, 0, 1, 0]])
    return [
        *((family(b, a, a), x) for family in (nd.HurdleGamma, nd.HurdleLogNormal)),
        (nd.HurdleNegativeBinomial2(b, a, a), x),
        (nd.HurdlePoisson(b, a), x),
        (nd.HurdleLogits(nd.Poisson(a), b), x),
        (nd.TruncatedGamma(a, b, low=0.5), x + 1),
        (nd.TruncatedGamma(a, b, high=4.0), x + 1),
        (nd.TruncatedGamma(a, b, low=0.5, high=4.0), x + 1),
        (nd.LeftCensoredDistribution(nd.Normal(a), x > 0), x),
        (nd.RightCensoredDistribution(nd.Normal(a), x > 0), x),
        (nd.IntervalCensoredDistribution(nd.Weibull(a, b), *sides), limits),
    ]


@pytest.mark.long(optimised=False)
def test_every_family_of_likelihoods_agrees():
    def model():
        a, b = sample("a", nd.Uniform(1, 3)), sample("b", nd.Beta(5, 5))
        for i, (d, data) in enumerate(every_likelihood(a, b)):
            sample(f"{type(d).__name__} {i}", d, obs=data)

    assert foreign_sites(assert_same_density(model)) == set()


@pytest.mark.slow(optimised=False)
def test_a_censored_value_far_in_the_tail_is_not_clamped():
    def model():
        mu = sample("mu", nd.Normal())
        sample("y", nd.RightCensoredDistribution(nd.Normal(mu), True), obs=np.array([7.0, 30.0]))

    expected = stats.norm.logpdf(0) + stats.norm.logsf([7, 30]).sum()
    assert pg.from_numpyro(model).log_density({"mu": 0.0}) == pytest.approx(expected)


@pytest.mark.slow(optimised=False)
def test_every_family_that_is_mapped_agrees():
    tried = set()

    def model():
        for i, d in enumerate(
            every_family(sample("a", nd.Uniform(1, 3)), sample("b", nd.Beta(5, 5)))
        ):
            tried.add(type(d).__name__)
            sample(f"{type(d).__name__} {i}", d)

    assert foreign_sites(assert_same_density(model)) == set()
    tried |= {type(d).__name__ for d, _ in every_likelihood(2.0, 0.5)}
    assert {*families._FAMILIES, *families._COMPOSED} - tried == {
        "_HurdleNegativeBinomial2",
        "ExpandedDistribution",
        "Independent",
    }


@pytest.mark.slow(optimised=False)
@needs_data
@pytest.mark.parametrize("posterior", posteriors.POSTERIORDB)
def test_the_benchmark_models_have_numpyros_density_and_our_rewrites(posterior):
    def statistical_rules(m):
        density = Density(m)
        density.value_and_grad()
        return {name for name in RULES if density.fired[name]}

    data = posteriors.load_data(posterior)
    m = assert_same_density(getattr(with_numpyro, posterior), data)
    assert foreign_sites(m) == set()
    assert statistical_rules(m) >= statistical_rules(getattr(with_probgraph, posterior)(data))


def test_plates_name_dimensions_and_scopes_lose_their_slash():
    m = pg.from_numpyro(handlers.scope(models.plates, "a"))
    dims = {x.name: x.dims for x in variables_of(m, Latent, Observed, Deterministic)}
    assert dims["a.w"] == ("a.rows", "a.columns", None)
    assert dims["a.sum"] == dims["a.repeated"] == ("a.rows", "a.columns")
    assert "Centring is chosen for: latent 'a.z'" in m.explain("whiten_effects")


def test_a_discrete_latent_is_summed_out():
    density = Density(pg.from_numpyro(models.mixture))
    at = {density.position: np.array([0.0, -0.5, 0.8])}
    each = stats.norm([[-0.5], [0.8]]).logpdf(Y) + np.log(0.5)
    expected = special.logsumexp(each, 0).sum() + stats.norm([-1, 1]).logpdf([-0.5, 0.8]).sum()
    assert evaluate(density.value(jacobian=False), at)[0] == pytest.approx(expected)


def test_a_support_that_the_user_narrows_is_kept():
    def model():
        with plate("n", 2):
            sample("set", models.positive_normal())
        parts, positive = [nd.Normal(2.0), nd.HalfNormal()], nd.constraints.positive
        sample("given", nd.MixtureGeneral(nd.Categorical(np.ones(2) / 2), parts, support=positive))

    m, point = pg.from_numpyro(model), {"set": 1.0, "given": 1.0}
    assert np.isfinite(m.log_density(point))
    assert [m.log_density(point | {name: -1.0}) for name in point] == [-np.inf] * 2


def test_numpy_data_may_have_a_latent_bound():
    m = pg.from_numpyro(lambda: sample("y", nd.Uniform(-2, sample("top", nd.Uniform(2, 4))), obs=Y))
    assert m.log_density({"top": 3.0}) == pytest.approx(-np.log(2) - 6 * np.log(5))


def test_unread_masked_entries_under_a_scale_change_no_posterior():
    def model():
        width = sample("width", nd.HalfNormal())
        with handlers.scale(scale=3.0):
            sample("z", nd.Normal(0, width).expand([2]).mask(np.array([True, False])))

    m, point = pg.from_numpyro(model), {"width": 0.7, "z": np.array([0.2, -0.5])}
    live, unread = stats.norm(0, 0.7).logpdf(point["z"])
    assert m.log_density(point) == pytest.approx(stats.halfnorm.logpdf(0.7) + 3 * live)
    assert pg.Model.log_density(m, point) == pytest.approx(m.log_density(point) + unread)


def test_single_precision_arguments_are_widened():
    def model(y):
        rate = sample("rate", nd.Normal())
        _, path = jax.lax.scan(lambda last, _: (last * rate, last), y[0], y)
        sample("y", nd.Normal(path), obs=y)

    m, y = pg.from_numpyro(model, y=jnp.asarray(Y)), Y.astype(np.float32).astype(float)
    expected = stats.norm.logpdf([0.3, *(y - y[0] * 0.3 ** np.arange(6))]).sum()
    assert m.log_density({"rate": 0.3}) == pytest.approx(expected, abs=1e-12)


@pytest.mark.long  # it empties JAX's caches, which slows the tests after it
@pytest.mark.parametrize(
    "mean",
    [
        lambda xp, b, x, _: b * x,
        lambda xp, b, x, _: xp.sin(x) * b,
        lambda xp, b, _, i: (b * xp.arange(6))[i],
    ],
)
def test_closed_over_arrays_keep_their_precision_after_a_run_in_float32(mean):
    arrays = Y + 1e4, np.arange(6)

    def model():
        b = sample("b", nd.Normal())
        sample("y", nd.Normal(mean(jnp, b, *arrays)), obs=Y)

    earlier = jax.jit(lambda b: util.log_density(model, (), {}, {"b": b})[0])
    with jax.enable_x64(False):
        earlier(0.5)
    expected = stats.norm.logpdf([0.5, *(Y - mean(np, 0.5, *arrays))]).sum()
    assert pg.from_numpyro(model).log_density({"b": 0.5}) == pytest.approx(expected, rel=1e-13)


def subsampled():
    with plate("rows", 6, subsample_size=2) as rows:
        sample("y", nd.Normal(), obs=jnp.asarray(Y)[rows])


def bounded_by_its_past():
    scan(lambda last, _: (sample("x", nd.Uniform(last, last + 1)), None), 0.0, None, length=3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsampled, "plate 'rows' takes a subsample"),
        (bounded_by_its_past, "'x': Its bounds depend on earlier steps"),
        (
            lambda: scan(lambda *_: (0.0, sample("x", models.positive_normal())), 0.0, None, 2),
            "'x': A scan drops a support",
        ),
        (lambda: sample("x", nd.Delta(1.0)), "'x': A Delta has no density"),
        (lambda: sample("x", nd.ProjectedNormal(np.ones(2))), "'x': NumPyro has no map"),
        (lambda: sample("y", nd.Normal(), obs=models.HOLED), "'y': Its data have NaN"),
        (lambda: sample("y", nd.Poisson(1.0), obs=-1), "'y': The value -1 is outside"),
        (
            lambda: sample("y", nd.Normal(sample("b", nd.Normal()) * models.HOLED), obs=Y),
            "'y' is NaN",
        ),
        (lambda: None, "no NumPyro site"),
    ],
)
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_unsupported_models_are_refused_by_name(model, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        pg.from_numpyro(model)


def test_a_wrong_translation_is_caught(monkeypatch):
    monkeypatch.setitem(primitives.RULES, "sin", primitives.RULES["cos"])
    with pytest.raises(ValueError, match="'wave' cannot be imported exactly"):
        pg.from_numpyro(lambda: numpyro.factor("wave", jnp.sin(sample("x", nd.Normal()))))


@pytest.mark.parametrize("name", ["scaled", "imputed"])
def test_a_prior_that_is_not_normalised_has_no_evidence(name):
    with pytest.raises(ValueError, match="not normalised"):
        pg.nested_sample(pg.from_numpyro(getattr(models, name)), progress=False)


def assert_normal(draws, variance):
    assert stats.kstest(np.ravel(draws), stats.norm(0, variance**0.5).cdf).pvalue > 1e-3


@pytest.mark.slow(optimised=False)
def test_prior_draws_of_series_and_of_unknown_distributions():
    prior = pg.sample_prior(pg.from_numpyro(models.trend), 2000, seed=1)["prior"]
    assert_normal(prior["level"][0, :, 2], 3 + 1 + 4)
    shocks = prior["shock"].values[0]
    assert stats.kstest(shocks.ravel(), stats.rayleigh.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(shocks[:, 0, 0], shocks[:, 1, 0])[0, 1]) < 4 / 2000**0.5

    both = pg.sample_prior(pg.from_numpyro(models.coupled), 2000, seed=1)
    a, b, y = (
        both["prior"]["a"].values[0],
        both["prior"]["b"].values[0],
        both["prior_predictive"]["y"].values[0],
    )
    assert_normal(b - a, 1)
    assert_normal(a[:, 1] - b[:, 0], 1)
    assert stats.kstest((y - b).ravel(), stats.hypsecant.cdf).pvalue > 1e-3
    assert abs(np.corrcoef((y - b).T)[0, 1]) < 4 / 2000**0.5


@pytest.mark.slow
def test_a_partly_observed_site_is_fitted_scored_and_predicted():
    m = pg.from_numpyro(models.partly_observed)
    idata = pg.sample(m, seed=1, progress=False, log_likelihood=True)
    table, mu = pg.summary(idata), idata["posterior"]["mu"].values
    assert table["r_hat"].max() < 1.02
    for row, variance in ("mu", 1 / 5), ("y[1]", 6 / 5):
        assert abs(table["mean"][row] - Y[SEEN].sum() / 5) < 4 * table["mcse_mean"][row]
        assert abs(table["sd"][row] - variance**0.5) < 4 * table["mcse_sd"][row]
    pointwise = stats.norm(mu[..., None]).logpdf(Y[SEEN])
    np.testing.assert_allclose(idata["log_likelihood"]["y_observed"], pointwise)
    replicates = pg.sample_predictive(m, idata, seed=1)["posterior_predictive"]["y_observed"]
    assert_normal(replicates.values - mu[..., None], 1)


@pytest.mark.slow
def test_the_evidence_of_a_series_and_of_an_unknown_prior():
    def model():
        def step(last, y):
            x = sample("x", nd.Normal(last))
            return x, sample("y", nd.Normal(x), obs=y)

        scan(step, 0.0, Y[:3])
        sample("wait", nd.Exponential(sample("rate", models.Rayleigh(1.0)) ** 2), obs=1.5)

    steps = np.arange(1, 4)
    walk = stats.multivariate_normal(cov=np.minimum.outer(steps, steps) + np.eye(3)).logpdf(Y[:3])
    exact = walk + np.log(0.5 / (1.5 + 0.5) ** 2)  # the square of the rate is exponential
    result = pg.nested_sample(pg.from_numpyro(model), seed=1, progress=False)
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_error
