import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import probgraph as pg
from benchmarks.nuts.posteriors import Moments, faults
from probgraph import distributions as dist
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients
from probgraph.inference.mcmc.kernels.yeo_johnson import (
    Transformed,
    TransformedData,
    YeoJohnson,
    fit_yeo_johnson,
)

TRANSFORM = YeoJohnson(np.array([1.0, -2, 0]), np.array([0.5, 2, 1]), np.array([0.5, -0.25, 0]))


def test_the_inverse_is_yeo_and_johnsons_transform_and_the_gradient_is_jaxs():
    x = np.random.default_rng(0).normal(size=(5, 3)) * 3
    standard = ((x - TRANSFORM.centre) / TRANSFORM.width).T
    t = np.transpose([stats.yeojohnson(u, 1 + skew) for u, skew in zip(standard, TRANSFORM.skew)])
    (y, gradient), _ = TRANSFORM.pull_back(DrawsAndGradients(x, -x))
    assert_allclose(y, TRANSFORM.centre + TRANSFORM.width * t)
    transformed = Transformed(lambda x, _: (-0.5 * x @ x, -x))
    by_jax = jax.jit(jax.grad(transformed, has_aux=True))
    with jax.enable_x64(True):
        for row, expected in zip(y, gradient):
            found, own = by_jax(row, TransformedData(None, np.array(TRANSFORM)))
            assert_allclose([found, own], [expected, expected])


def test_only_skewed_coordinates_are_transformed():
    rng = np.random.default_rng(0)
    u, z = np.log(rng.exponential(size=(2, 400))), rng.normal(size=(2, 400))
    ridge = (z[1] - 1e-3 * z[0]) / 1e-3  # the last coordinate lies close to the third
    x = np.column_stack([u[0], -u[1], z[0], z[0] + 1e-3 * z[1]])
    g = np.column_stack([1 - np.exp(u[0]), np.exp(u[1]) - 1, ridge, -1e3 * z[1]])
    assert np.sign(fit_yeo_johnson(DrawsAndGradients(x, g)).skew).tolist() == [1, -1, 0, 0]
    assert fit_yeo_johnson(DrawsAndGradients(x[:, 2:], g[:, 2:])) is None


def test_transformed_draws_and_their_log_density_are_the_models():
    m = pg.Model()
    m.latent("x", dist.Exponential(1))
    idata = pg.sample(m, draws=4000, seed=1, progress=False)
    x = idata["posterior"]["x"].values
    log_x = Moments(-np.euler_gamma, np.pi / 6**0.5)
    assert faults({"x": x, "log": np.log(x)}, {"x": Moments(1, 1), "log": log_x}) == []
    assert_allclose(idata["sample_stats"]["lp"], np.log(x) - x)
