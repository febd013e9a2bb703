"""Where a model is undefined its likelihood over the cube is NaN, which the sampler counts."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from tests.ppl.unit_cube.test_cube import HALVES, mapped


def test_an_undefined_parameter_gives_nan_and_an_invalid_one_minus_infinity():
    model = pg.Model()
    x = model.latent("x", dist.Uniform(-1.0, 3.0))
    model.observe("y", dist.Poisson(pg.sqrt(x) - 1), 1)
    found = mapped(model, [[0.1], [0.4], [0.9]])[-1]
    np.testing.assert_allclose(found, [np.nan, -np.inf, stats.poisson.logpmf(1, 2.6**0.5 - 1)])


def test_a_prior_with_invalid_parameters_gives_nan():
    model = pg.Model()
    model.latent("x", dist.Normal(0.0, model.latent("scale", dist.Normal())))
    np.testing.assert_array_equal(mapped(model, [[0.2, 0.3], [0.8, 0.3]])[-1], [np.nan, 0])


def test_a_summed_prior_with_invalid_parameters_gives_nan():
    model = pg.Model()
    label = model.latent("label", dist.Bernoulli(model.latent("p", dist.Uniform(-1.0, 1.0))))
    model.observe("y", dist.Normal(label), 0.5)
    found = mapped(model, [[0.2], [0.8]])[-1]
    np.testing.assert_allclose(found, [np.nan, stats.norm.logpdf(0.5)])


@pytest.mark.parametrize(
    "mixture",
    [
        lambda scale, _: dist.Mixture(HALVES, dist.Normal(0.0, scale)),
        lambda scale, label: dist.Normal(0.0, scale[label]),
        lambda scale, label: dist.Normal(0.0, pg.sqrt(pg.where(label, scale[1], scale[0]))),
    ],
)
def test_one_undefined_mixture_component_gives_nan(mixture):
    model = pg.Model()
    scale = pg.sqrt(model.latent("variance", dist.Uniform(-2.0, 2.0), shape=2))
    model.observe("y", mixture(scale, model.latent("label", HALVES)), 0.5)
    found = mapped(model, [[0.2, 0.75], [0.75, 0.75]])[-1]
    np.testing.assert_allclose(found, [np.nan, stats.norm.logpdf(0.5)])


def test_a_nan_that_no_term_uses_is_not_counted():
    model = pg.Model()
    x = model.latent("x", dist.Uniform(-1.0, 1.0))
    label = model.latent("label", HALVES)
    model.observe("guarded", dist.Normal(0.0, pg.where(label * x > 0, pg.sqrt(x), 1.0)), 0.5)
    model.observe("holed", dist.Normal(0.0, pg.sqrt(x + np.array([1.5, 0.0]))), [0.5, np.nan])
    assert mapped(model, [[0.25]])[-1] == pytest.approx(2 * stats.norm.logpdf(0.5))
