"""Simulation-based calibration of mixed models whose effects are integrated out or whitened."""

import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.calibration.refitting import McmcRefitter, RefittableModel

GROUP = np.repeat(np.arange(6), [0, 1, 2, 4, 8, 15])
X = np.random.default_rng(0).normal(size=30)


def mixed(family):
    m = pg.Model()
    b, sd = m.latent("b", dist.Normal(0, 0.7), shape=2), m.latent("sd", dist.HalfNormal(0.7))
    eta = b[0] + b[1] * X + m.latent("u", dist.Normal(0, sd), shape=6)[GROUP]
    if family == "poisson":
        m.observe("y", dist.Poisson(pg.exp(1 + eta)), np.zeros(30, int))
    else:
        noise = m.latent("noise", dist.LogNormal(-1, 0.5))
        m.observe("y", dist.Normal(eta, noise), np.where(X > 1.2, np.nan, 0))
    return m


@pytest.mark.parametrize(
    "simulations",
    [pytest.param(30, marks=pytest.mark.slow), pytest.param(400, marks=pytest.mark.long)],
)
@pytest.mark.parametrize(
    ("family", "treatment"), [("normal", "integrated"), ("poisson", "whitened")]
)
def test_mixed_models_are_calibrated(family, treatment, simulations, monkeypatch):
    sizes, usual = [], McmcRefitter.__call__

    def fit(self, *args):
        sizes.append([block.size for block in getattr(self._density, treatment)])
        return usual(self, *args)

    monkeypatch.setattr(McmcRefitter, "__call__", fit)
    result = pg.calibrate(mixed(family), simulations, draws=31, seed=1, level=1e-3, progress=False)
    assert result.passed, str(result)
    assert not result.failures
    assert sizes == [[8]] * len(sizes)


@pytest.mark.long
def test_data_on_which_rounding_spoils_the_integral_are_fitted_without_it(monkeypatch):
    fit = McmcRefitter(RefittableModel(mixed("normal"), None))
    plain = McmcRefitter(RefittableModel(mixed("normal"), None), "integrate_effects")
    monkeypatch.setattr("probgraph.ppl.density.gaussian.planning.MAX_ERROR", 0.0)
    data = {"y": np.where(X > 1.2, np.nan, np.sin(np.arange(30)))}
    np.testing.assert_array_equal(fit(data, 50, 1).draws["u"], plain(data, 50, 1).draws["u"])
