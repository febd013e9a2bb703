"""The marginal density against the deviances that MixedModels.jl publishes for two data sets."""

import os

import numpy as np
import pytest
from scipy import optimize

import probgraph as pg
from benchmarks.nuts.files import lme4_table
from benchmarks.nuts.hard import data
from probgraph import distributions as dist
from probgraph.ppl.density.gaussian import planning
from probgraph.ppl.density.gaussian.policy import Policy
from probgraph.ppl.density.joint import Density

pytestmark = pytest.mark.skipif(not os.environ.get("LME4"), reason="LME4 names no folder of data")


def parameters(m, size):
    """A flat vector that is not taken for effects, since it has bounds."""
    return m.latent("theta", dist.Flat(), shape=size, support=dist.constraints.interval(-1e3, 1e3))


def maximum_likelihood(m, start):
    density = Density(m, effects=Policy())
    assert density.position.size == len(start)
    compute = pg.function([density.position], density.value_and_grad())

    def deviance(theta):
        value, gradient = compute(np.log((1e3 + theta) / (1e3 - theta)))
        slopes = (1e6 - theta**2) / 2e3  # of theta in its coordinates, whose Jacobian is taken off
        return -2 * (value - np.log(slopes).sum()), -2 * (gradient + theta / 1e3) / slopes

    return optimize.minimize(deviance, start, jac=True, method="BFGS", options={"gtol": 1e-3})


@pytest.mark.slow(optimised=False)
def test_sleepstudy():
    rows, m = lme4_table("sleepstudy", float), pg.Model()
    subject, theta = np.unique(rows["Subject"], return_inverse=True)[1], parameters(m, 6)
    root = pg.stack([theta[2:4], theta[4] * np.array([0.0, 1.0])])
    u = (theta[:2] + m.latent("z", dist.Normal(), shape=(18, 2)) @ root)[subject]
    m.observe("y", dist.Normal(u[:, 0] + u[:, 1] * rows["Days"], theta[5]), rows["Reaction"])
    found = maximum_likelihood(m, [240.0, 8, 20, 0, 5, 30])
    np.testing.assert_allclose([found.fun, *found.x[:2]], [1751.939, 251.405, 10.467], atol=2e-3)


@pytest.mark.long
def test_insteval(monkeypatch):
    monkeypatch.setattr(planning, "FREE_COST", 1e10)  # so that every factor is integrated out
    rows, m = data.insteval(), pg.Model()
    theta = parameters(m, 6) / 1000
    mean = 3 + rows["X"] @ theta[:2]
    for name, sd in zip(["s", "d", "dept"], theta[2:5]):
        mean += sd * m.latent(name, dist.Normal(), shape=rows[f"n_{name}"])[rows[name]]
    m.observe("y", dist.Normal(mean, 1 + theta[5]), rows["y"])
    found = maximum_likelihood(m, [300.0, -100, 300, 500, 100, 200])
    assert found.fun == pytest.approx(237721.769, abs=2e-3)
