"""Densities in float32, and the warning about their rounding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.compile.precision import RangeError
from probgraph.core.runtime import devices
from probgraph.inference.rounding import rounding_error, rounding_warning
from probgraph.inference.target import target_of
from probgraph.ppl.density.joint import Density

LITERAL_USE = r"stablehlo.constant .*tensor<f64>|@_where|convert .*\(tensor<f64>\)"
X = np.random.default_rng(0).normal(size=(40, 3))
Y = np.random.default_rng(1).normal(size=40)


def model_with(term):
    m = pg.Model()
    m.factor("term", term(m.latent("b", dist.Normal(0, 1), shape=3)))
    return m


def kernel(b, side):
    gaps = Y[:side, None] - Y[:side]
    return pg.exp(b[0] - gaps**2 * pg.exp(b[1])) + np.eye(side)


def recursion(b):
    return pg.scan(lambda y, level: pg.tanh(b[0] * level) + 0.1 * y, Y, pg.zeros(()))[0]


TERMS = {
    "loop": lambda b: dist.Normal(recursion(b), pg.exp(b[1])).log_prob(Y),
    "small factor": lambda b: dist.MultivariateNormal(0 * Y[:5], kernel(b, 5)).log_prob(Y[:5]),
    "large factor": lambda b: dist.MultivariateNormal(0 * Y, kernel(b, 40)).log_prob(Y),
    "special": lambda b: dist.StudentT(3 + pg.exp(b[0]), b[1], 1).log_cdf(Y[:4]),
    "wrap_jax": pg.wrap_jax(lambda b: -jnp.cumsum(jnp.sin(X @ b) ** 2) / np.float64(40)),
    "fixed point": lambda b: pg.fixed_point(lambda z: 0.9 * pg.cos(z) + b, pg.zeros(3)),
    "quantile": lambda b: dist.Gamma(np.linspace(1, 9, 40), 1).icdf(pg.sigmoid(b[0] + Y)),
    "lattice": lambda b: dist.TransformedDistribution(
        dist.Poisson(3), dist.bijectors.Affine(0, pg.exp(b[0]))
    ).log_prob(np.arange(20) / pg.exp(-b[0])),
    "wrap_numpy": lambda b: pg.wrap_numpy(np.sum)(pg.stop_gradient(b)) * b,
    "guards": lambda b: pg.log(pg.maximum(b - 9, 1e-300)) + pg.log(pg.minimum(b + 9, 1e300)),
}


def evaluated(model, dtype, position):
    target = target_of(Density(model), dtype=dtype)
    with jax.enable_x64(True):
        arguments = np.asarray(position, dtype), target.data
        lowered = jax.jit(target.evaluate).lower(*arguments)
        value, gradient = lowered.compile()(*arguments)
    assert value.dtype == gradient.dtype == dtype
    # A literal, such as the NaN in where(ok, x, nan), is converted when compiling.
    computed = [x for x in lowered.as_text().splitlines() if not re.search(LITERAL_USE, x)]
    assert ("f64" in "".join(computed)) == (dtype == "float64")
    return float(value), target.offset, np.asarray(gradient)


@pytest.mark.quick_for("loop", "guards")
@pytest.mark.ci_for("loop", "guards", "factor", "wrap_jax", "wrap_numpy", "fixed point", "lattice")
@pytest.mark.parametrize("name", TERMS)
def test_float32_is_computed_in_float32_and_agrees_with_float64(name):
    model, position = model_with(TERMS[name]), [0.3, -0.2, 0.5]
    value, offset, gradient = evaluated(model, "float32", position)
    exact, _, slopes = evaluated(model, "float64", position)
    if name == "guards":  # the bound is now the least float32
        exact += 3 * np.log(float(np.finfo("float32").tiny) / 1e-300)
    # An iteration stops at float32's default tolerance, which is eps^(2/3) of each entry.
    slack = 3 * float(np.finfo("float32").eps) ** (2 / 3) * (name == "fixed point")
    np.testing.assert_allclose(value + offset, exact, rtol=1e-5, atol=slack)
    np.testing.assert_allclose(gradient, slopes, rtol=1e-3, atol=1e-4)


def test_tolerances_follow_the_precision():
    # Rounded to float32, these chances miss a sum of 1 by more than float64's tolerance.
    model = model_with(
        lambda b: dist.Categorical(pg.exp(b - 99 + (99 - pg.logsumexp(b)))).log_prob(0)
    )
    value, offset, _ = evaluated(model, "float32", position := [0.3, -0.2, 0.5])
    exact = special.log_softmax(position)[0] + stats.norm.logpdf(position).sum()
    assert value + offset == pytest.approx(exact, abs=1e-4)


def test_large_counts_take_the_formula_that_keeps_their_digits():
    y = np.array([50_000, 50_300, 49_900])
    model = model_with(lambda b: dist.Poisson(50_000 + b).log_prob(y))
    value, offset, _ = evaluated(model, "float32", position := np.array([1.0, 2.0, -1.0]))
    exact = np.sum(stats.poisson.logpmf(y, 50_000 + position) + stats.norm.logpdf(position))
    assert value + offset == pytest.approx(exact, abs=1e-4)


def test_a_constant_term_takes_no_digits():
    model = model_with(lambda b: 1e9 + 1e7 * Y[:3] - b**2)
    value, offset, _ = evaluated(model, "float32", [0.5, 0, 0])
    exact = 3e9 + 1e7 * Y[:3].sum() - 0.25 + stats.norm.logpdf([0.5, 0, 0]).sum()
    assert value + offset == pytest.approx(exact, abs=1e-5)


@pytest.mark.parametrize("size", [1e60, 1e-60])
@pytest.mark.parametrize("values", [1.0, Y[:3]], ids=["number", "data"])
def test_numbers_that_float32_cannot_hold_are_refused(size, values):
    with pytest.raises(RangeError, match=r"test_single_precision.py.*Rescale the data"):
        target_of(Density(model_with(lambda b: pg.sin(b * (size * values)))), dtype="float32")


def test_an_overflow_of_float32_alone_is_blamed_on_it():
    target = target_of(Density(model_with(lambda b: -pg.exp(b))), dtype="float32")
    assert "finite in float64" in target.explain_nonfinite(np.full(3, 100.0))
    assert "'term' is -inf" in target.explain_nonfinite(np.full(3, 1000.0))


def test_other_dtypes_are_refused():
    with pytest.raises(ValueError, match="dtype must be"):
        target_of(Density(model_with(pg.sin)), dtype="float16")


def counts(rows, rate):
    """A Poisson regression, and draws from about its posterior."""
    rng = np.random.default_rng(0)
    x, truth = np.c_[np.ones(rows), rng.normal(size=rows)], [np.log(rate), 0.3]
    y = rng.poisson(np.exp(x @ truth))
    m = pg.Model()
    m.observe("y", dist.Poisson(pg.exp(x @ m.latent("b", dist.Normal(0, 5), shape=2))), y)
    return Density(m), rng.normal(truth, (rows * rate) ** -0.5, (4, 50, 2))


@pytest.mark.slow(optimised=False)
def test_rounding_is_harmless_in_a_small_model():
    assert rounding_warning(*counts(200, 10), np.ones(0)) is None


@pytest.mark.slow
def test_rounding_is_reported_in_a_tall_model():
    message = rounding_warning(*counts(300_001, 30), np.ones(0), devices.mesh_of(2))
    assert "wrong by about" in message
    assert 'dtype="float64"' in message


@pytest.mark.slow(optimised=False)
def test_rounding_is_reported_when_large_data_lose_their_digits():
    times = 1.7e9 + 60 * Y  # float32 holds these to the nearest 128
    draws = np.random.default_rng(0).normal(0, 10, (4, 50, 1))
    for origin, is_spoilt in (0, True), (1.7e9, False):
        m = pg.Model()
        m.observe("y", dist.StudentT(4, m.latent("x", dist.Flat()), 60), times - origin)
        message = rounding_warning(Density(m), draws + (1.7e9 - origin), np.ones(0))
        assert (message is not None) == is_spoilt


def test_the_rounding_of_a_position_counts():
    # Floats near 2^20 are 1/8 apart, so a position is off by 1/8/√12, times a slope of about 10.
    m = pg.Model()
    m.latent("x", dist.Normal(1.5 * 2**20, 0.125))
    draws = 1.5 * 2**20 + 0.125 * special.ndtri(np.linspace(0.01, 0.99, 64))[:, None]
    assert rounding_error(Density(m), draws, np.ones(0)) == pytest.approx(6**-0.5, rel=0.35)
