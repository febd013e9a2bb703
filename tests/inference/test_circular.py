"""Every method at an angle whose posterior lies across the cut."""

import warnings
from math import pi, tau

import numpy as np
import pytest
from scipy import integrate, special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.inference.results import convergence
from probgraph.ppl.density import circles, joint, starts
from probgraph.ppl.density.joint import Density
from probgraph.ppl.spec.model_spec import checked_values
from probgraph.ppl.unit_cube.cube import CubeLikelihood

DATA = np.array([3, -3, 3.1, -3.1, 2.9, -2.95])
# The posterior is von Mises, with this argument and modulus.
RESULTANT = 0.01 + 20 * np.exp(1j * DATA).sum()
MODE, KAPPA = np.angle(RESULTANT), abs(RESULTANT)
LOG_EVIDENCE = np.log(special.i0(KAPPA) / special.i0(0.01)) - 6 * np.log(tau * special.i0(20))
ABOVE_ZERO = integrate.quad(stats.vonmises(KAPPA, MODE).pdf, 0, pi)[0]


def direction():
    m = pg.Model()
    m.observe("y", dist.VonMises(m.latent("mu", dist.VonMises(0, 0.01)), 20), DATA)
    return m


def hours(peak=23.9, concentration=50.0, slope=None):
    m = pg.Model()
    t = m.latent("t", dist.Uniform(0, 24), shape=np.shape(peak))
    angle = tau * (t - m.data("peak", peak)) / 24
    m.factor("daily", m.data("concentration", concentration) * (pg.cos(angle) - 1))
    if slope is not None:
        m.factor("trend", slope * t)
    return m


def quietly(method, *args, **options):
    with warnings.catch_warnings(action="error", category=pg.SamplingWarning):
        return method(*args, seed=0, **options)


def assert_mean(draws, expected):
    """Each column of (chain, draw, ...) is within 4 Monte Carlo errors."""
    x = np.moveaxis(draws.reshape(*draws.shape[:2], -1), 2, 0).astype(float)
    errors = x.std(axis=(1, 2)) / np.sqrt(convergence.bulk_ess(x))
    np.testing.assert_array_less(np.abs(x.mean(axis=(1, 2)) - expected), 4 * errors)


@pytest.mark.parametrize("weight", [0.0, 1.0, 30.0])
def test_the_density_in_the_plane_integrates_to_the_evidence(weight):
    density = Density(hours(concentration=2.0))
    axis = np.linspace(-1, 1, 400) * (circles.MIN_RADIUS + weight + 12)
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    (value,) = pg.vectorize(density.value(), {density.position: points})
    (values,) = evaluate([value], {density.centring: np.full(2, weight)})
    assert np.exp(values).sum() * (axis[1] - axis[0]) ** 2 == pytest.approx(special.i0e(2), 1e-5)


def test_an_init_may_be_on_the_cut_but_not_beyond_it():
    density = Density(m := hours())

    def start(t):
        position = starts.propose(density, checked_values(m, {"t": t}), None, 0)
        graphs = density.at_position([density.blocks[0].value])
        return evaluate(graphs, {density.position: position})[0]

    assert [start(t) for t in (0.0, 5.0, 24.0)] == pytest.approx([0, 5, 24])
    with pytest.raises(ValueError, match="The init for latent 't' is 25"):
        start(25.0)


def test_the_cube_joins_the_ends_of_a_uniform_phase():
    assert CubeLikelihood(hours()).periodic == [True]
    assert CubeLikelihood(hours(), circles.CIRCULAR).periodic == [False]
    assert CubeLikelihood(hours(slope=0.1)).periodic == [False]


@pytest.mark.slow
@pytest.mark.long_for("numpyro", "vectorized")
@pytest.mark.parametrize(
    "options",
    [{}, {"sampler": "slice"}, {"sampler": "numpyro"}, {"chain_method": "vectorized"}],
    ids=["nuts", "slice", "numpyro", "vectorized"],
)
def test_every_chain_crosses_the_cut(options):
    mu = quietly(pg.sample, direction(), progress=False, **options)["posterior"]["mu"].values
    assert pytest.approx(0.5357, abs=1e-4) == ABOVE_ZERO
    assert_mean(mu > 0, ABOVE_ZERO)
    assert np.abs(mu).max() <= pi
    assert (np.abs((mu > 0).mean(axis=1) - ABOVE_ZERO) < 0.15).all()


@pytest.mark.slow
def test_flat_moderate_and_concentrated_angles_mix_together():
    peaks, concentrations = np.linspace(0, 24, 40), np.logspace(-2, 6, 40)
    idata = quietly(pg.sample, hours(peaks, concentrations), progress=False)
    angles = tau * (idata["posterior"]["t"].values - peaks) / 24
    assert_mean(np.sin(angles), 0)
    assert_mean(np.cos(angles), special.i1e(concentrations) / special.i0e(concentrations))


@pytest.mark.slow
def test_a_near_miss_keeps_its_wall_and_its_posterior():
    m = hours(concentration=1.0, slope=0.1)
    assert "Circular" not in m.explain()
    grid = np.linspace(0, 24, 100_001)
    weights = np.exp(np.cos(tau * (grid - 23.9) / 24) + 0.1 * grid)
    t = pg.sample(m, seed=0, progress=False)["posterior"]["t"].values
    assert_mean(t, np.average(grid, weights=weights))


@pytest.mark.slow
def test_the_mode_and_the_normal_approximation_do_not_see_the_cut():
    assert pg.find_map(direction(), init={"mu": -3.0})["mu"] == pytest.approx(MODE, abs=1e-6)
    idata = pg.laplace(direction(), seed=0)
    assert_mean(idata["posterior"]["mu"].values > 0, ABOVE_ZERO)
    assert idata.attrs["log_evidence"] == pytest.approx(LOG_EVIDENCE, abs=1 / KAPPA)


@pytest.mark.long
def test_a_variational_fit_does_not_see_the_cut():
    mu = pg.fit_variational(direction(), seed=0, progress=False)["posterior"]["mu"].values
    assert_mean(mu > 0, ABOVE_ZERO)
    assert np.sin(mu - MODE).std() == pytest.approx(KAPPA**-0.5, rel=0.1)


@pytest.mark.slow
def test_a_run_that_was_stored_without_the_rule_goes_on_without_it(tmp_path, monkeypatch):
    options = {"seed": 0, "chains": 1, "progress": False}
    m, path = hours(12.0), tmp_path / "run.ckpt"
    with monkeypatch.context() as earlier_release:
        earlier_release.delitem(joint.RULES, circles.CIRCULAR)
        earlier_release.setattr(circles, "find_circles", lambda *_: {})
        first = pg.sample(m, draws=500, checkpoint=path, **options)["posterior"]["t"].values
    longer = pg.sample(m, draws=800, checkpoint=path, **options)["posterior"]["t"].values
    np.testing.assert_array_equal(longer[:, :500], first)


@pytest.mark.slow
@pytest.mark.parametrize("reparameterised", [False, True])
def test_imported_angles_are_circular(reparameterised):
    numpyro = pytest.importorskip("numpyro")
    from numpyro import distributions as nd
    from numpyro.infer.reparam import CircularReparam

    def model():
        mu = numpyro.sample("mu", nd.VonMises(0.0, 0.01))
        t = numpyro.sample("t", nd.Uniform(0.0, 24.0))
        numpyro.sample("y", nd.VonMises(mu, 20.0), obs=DATA)
        numpyro.sample("z", nd.Normal((t - DATA) % 24), obs=DATA)

    config = {"mu": CircularReparam()} if reparameterised else {}
    imported = pg.from_numpyro(numpyro.handlers.reparam(model, config=config))
    names = [x.name for x in Density(imported).circles]
    assert names == ["mu_unwrapped" if reparameterised else "mu", "t"]
