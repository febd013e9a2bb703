import jax
import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.distributions import constraints
from probgraph.ppl.density import starts
from probgraph.ppl.density.joint import Density
from probgraph.ppl.spec.model_spec import bind


def every_kind_of_support():
    m = pg.Model()
    scale = m.latent("scale", dist.Gamma(2, 1))
    share = m.latent("share", dist.Beta(2, 3))
    m.latent("below", dist.Uniform(-scale, 1 - share), shape=2)
    m.latent("cut", dist.HalfNormal(scale), support=constraints.interval(-1, 2), unnormalised=True)
    m.latent("order", dist.Normal(0, 2), shape=(2, 3), support=constraints.ordered_vector)
    m.latent("positive_order", dist.Exponential(1), shape=2, support=constraints.ordered_vector)
    m.latent("unit_order", dist.Beta(2, 2), shape=3, support=constraints.ordered_vector)
    m.observe("y", dist.StudentT(4, m["order"][0], scale), [0.1, -0.4, 2.0])
    return m


@pytest.mark.quick_for("0")
@pytest.mark.parametrize("seed", range(3))
def test_the_density_is_the_models_times_the_jacobian(seed):
    m = every_kind_of_support()
    density = Density(m, "choose_centring")
    values = density.at_position(bind(m, [m[name] for name in list(m)[:-1]]))
    constrain = pg.function([density.position], values)
    evaluate = pg.function([density.position], density.value_and_grad())

    def differences(f, u):
        return np.array([(f(u + h) - f(u - h)) / 2e-6 for h in 1e-6 * np.eye(len(u))])

    u = np.random.default_rng(seed).normal(0, 0.7, density.position.size)
    jacobian = differences(lambda u: np.concatenate([x.ravel() for x in constrain(u)]), u)
    expected = m.log_density(dict(zip(m, constrain(u)))) + np.linalg.slogdet(jacobian)[1]
    value, gradient = evaluate(u)
    assert value == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(gradient, differences(lambda u: evaluate(u)[0], u), 1e-6, 1e-6)


def test_starts_follow_the_priors_location_and_scale_without_compiling():
    m = pg.Model()
    far = m.latent("far", dist.Normal(1e6, 1e-3))
    m.latent("child", dist.Normal(2 * far, 0.01))
    m.latent("tiny", dist.LogNormal(-30, 0.1))
    m.latent("vague", dist.Normal(0, 1e8))
    density, rng = Density(m), np.random.default_rng(0)
    with jax.no_tracing(True):
        points = np.array([starts.propose(density, {}, rng, 0) for _ in range(50)])
    assert np.all(np.abs(points - [1e6, 2e6, -30, 0]) <= [1e-3, 0.012, 0.11, 1])
    assert np.all(points.std(axis=0) > [1e-4, 1e-3, 0.01, 0.1])
