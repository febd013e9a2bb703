"""`sample` finds several modes and weighs them, or says that it cannot."""

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from benchmarks.modes.family import mixture
from probgraph import distributions as dist
from probgraph.inference.results import convergence

pytestmark = pytest.mark.slow(optimised=False)
long = pytest.mark.long


def sample(model, draws=500, **options):
    return pg.sample(model, draws, **{"seed": 1, "progress": False} | options)


def assert_share(is_in, expected):
    """Within 4 Monte Carlo errors, of which there are too few to hide a fault."""
    ess = convergence.bulk_ess(is_in[None].astype(float))[0]
    assert ess > 150
    assert abs(is_in.mean() - expected) < 4 * np.sqrt(expected * (1 - expected) / ess)


def two_modes(log_ratio, distance=20.0, size=2):
    """The mode at +distance has exp(log_ratio) times the other's mass, and a third its width."""
    m = pg.Model()
    x, at = m.latent("x", dist.Flat(), shape=size), m.data("distance", distance)
    first = dist.Normal(at, 0.3).log_prob(x).sum() + m.data("log_ratio", log_ratio)
    m.factor("modes", pg.logaddexp(first, dist.Normal(-at, 0.9).log_prob(x).sum()))
    return m


BOTH = [{"x": np.full(2, start)} for start in (20.0, -20.0, 20.0, -20.0)]


@pytest.mark.parametrize("starts", ["default", pytest.param("in both", marks=long)])
def test_a_round_mode_is_weighed_against_a_thin_correlated_one(starts):
    u = 5 * np.array([1.0, -1.0] + [0.0] * 18)
    parts = (
        dist.MultivariateNormal(-u, np.eye(20)),
        dist.MultivariateNormal(u, 0.0009 * np.eye(20) + 1),
    )
    m = pg.Model()
    m.latent("x", dist.Mixture(dist.Categorical([0.9, 0.1]), parts))
    idata = sample(m, init=None if starts == "default" else [{"x": -u}] * 2 + [{"x": u}] * 2)
    is_first = idata["posterior"]["x"].values @ u < 0
    assert_share(is_first, 0.9)
    assert (is_first == (idata["sample_stats"]["mode"].values == 0)).all()
    assert idata.attrs["mode_masses"].tolist() == [is_first.mean(), (~is_first).mean()]
    assert idata.attrs["jump_rate"] == pytest.approx(np.diff(is_first).mean())


@pytest.mark.parametrize("seed", [1, *(pytest.param(k, marks=long) for k in range(2, 8))])
def test_a_light_mode_behind_a_low_barrier_is_weighed(seed):
    m = pg.Model()
    a = m.latent("a", dist.Mixture(dist.Categorical([0.5, 0.5]), dist.Normal([0, 3.6], 1)))
    m.deterministic("multiples", a * np.arange(1, 41))
    m.latent("x", dist.Mixture(dist.Categorical([0.93, 0.07]), dist.Normal([0, 6.0], 1)))
    x = sample(m, 1000, seed=seed)["posterior"]["x"].values
    assert_share(x > 3, [0.93, 0.07] @ stats.norm.sf(3, [0, 6]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampler": "chees", "chains": 32, "superchains": 4, "draws": 60},
        pytest.param({"chain_method": "vectorized", "draws": 300}, marks=long),
        pytest.param({"chain_method": "vectorized", "dtype": "float32"}, marks=long),
        pytest.param({"sampler": "hmc"}, marks=long),
        pytest.param({"metric": "unit"}, marks=long),
    ],
    ids=str,
)
def test_chains_leave_an_empty_mode_and_share_two_that_hold_mass(options):
    idata = sample(two_modes(50.0), init=BOTH, **options)
    assert idata.attrs["mode_count"] == 1
    assert (idata["posterior"]["x"] > 0).all()
    x = sample(two_modes(-1.0), init=BOTH, **options)["posterior"]["x"].values[..., 0]
    assert abs((x > 0).mean() - special.expit(-1)) < 4 * np.sqrt(0.2 / x.size)
    assert stats.kstest(x[x > 0][::4], stats.norm(20, 0.3).cdf).pvalue > 0.001


@pytest.mark.filterwarnings("ignore::probgraph.SamplingWarning")
@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"chain_method": "vectorized"}, marks=long)],
)
def test_the_search_skips_points_at_which_a_numpy_function_raises(options):
    failures = []

    def log_likelihood(x):
        if abs(x) > 50:  # only the search goes so far
            failures.append(x)
            raise np.linalg.LinAlgError("not positive definite")
        return -(x**2) / 2

    m = pg.Model()
    x = m.latent("x", dist.Normal(0, 1))
    m.factor("fit", pg.wrap_numpy(log_likelihood, vjp=lambda g, y, x: -g * x)(x))
    idata = sample(m, 400, chains=2, **options)
    assert failures
    assert_share(idata["posterior"]["x"].values > 0.5, stats.norm.sf(0.5 * np.sqrt(2)))


def test_the_search_can_be_turned_off_and_leaves_one_mode_as_it_was():
    start = {"init": {"x": [-3.0, -3.0]}, "draws": 50}
    assert sample(two_modes(0.0, 3.0), **start).attrs["mode_count"] == 2
    assert sample(two_modes(0.0, 3.0), mode_starts=0, **start).attrs["mode_count"] == 1
    searched, plain = (sample(two_modes(-900.0, 3.0), mode_starts=n, **start) for n in (None, 0))
    np.testing.assert_equal(searched["posterior"]["x"].values, plain["posterior"]["x"].values)
    with pytest.raises(ValueError, match="mode_starts has no meaning"):
        sample(two_modes(0.0), sampler="slice", mode_starts=8)


@pytest.mark.filterwarnings("ignore::probgraph.SamplingWarning")
def test_threads_checkpoints_and_a_target_change_no_draw(tmp_path):
    def draws(count, **options):
        idata = sample(two_modes(0.0), count, init=BOTH, **options)
        return idata["posterior"]["x"].values

    extended = draws(20, target_ess=300, threads=1)
    draws(10, checkpoint=tmp_path / "run.npz")
    assert extended.shape[1] > 20
    np.testing.assert_equal(draws(extended.shape[1], checkpoint=tmp_path / "run.npz"), extended)


def test_weights_are_called_unknown_if_no_jump_is_accepted():
    """A thin shell and a ball have nothing in common that a linear map could match."""
    m = pg.Model()
    x = m.latent("x", dist.Flat(), shape=2)
    shell = dist.Normal(3, 0.002).log_prob(pg.sqrt(pg.sum((x - 20) ** 2))) - np.log(6 * np.pi)
    m.factor("modes", pg.logaddexp(shell, dist.Normal(-20, 1).log_prob(x).sum()))
    with pytest.warns(pg.SamplingWarning) as caught:
        idata = sample(m, 100, init=[{"x": [23.0, 20]}, {"x": [-20.0, -20]}] * 2, warmup=150)
    assert any(
        "weights are unknown" in (text := str(x.message)) and "tempering" in text for x in caught
    )
    assert np.isnan(idata.attrs["mode_masses"]).all()


@long
def test_a_ridge_that_confines_its_chains_is_not_taken_for_empty():
    """Far along the ridge the density is low, and the chains are too slow to see that it rises."""
    m = pg.Model()
    x = m.latent("x", dist.Flat(), shape=5)
    ridge = dist.Normal(0, 1).log_prob(x[0]) + dist.Normal(x[0] ** 2, 0.01).log_prob(x[1:]).sum()
    m.factor("modes", pg.logaddexp(ridge, dist.Normal(-40, 0.001).log_prob(x).sum()))
    init = [{"x": [9.0, 81, 81, 81, 81]}, {"x": np.full(5, -40.0)}] * 2
    for seed in range(3):
        with pytest.warns(pg.SamplingWarning):
            idata = sample(m, 10, warmup=300, max_tree_depth=7, init=init, seed=seed, mode_starts=0)
        assert idata.attrs["mode_count"] > 1


@long
def test_a_wide_low_mode_is_not_taken_for_empty_beside_a_tall_spike():
    m = pg.Model()
    x = m.latent("x", dist.Flat(), shape=10)
    wide, spike = (dist.Normal(*each).log_prob(x).sum() for each in ((0, 1), (10, 1e-4)))
    m.factor("modes", pg.logaddexp(wide, spike))  # the spike's peak is 92 higher
    x = sample(m, init={"x": np.full(10, 10.0)})["posterior"]["x"].values
    assert_share(x[..., 0] < 8, 0.5)


@long
@pytest.mark.parametrize("count", [0, 1, 2], ids=["integrated", "whitened", "centred"])
def test_modes_that_need_different_centring_are_weighed(count):
    """Where the sign is positive the data pin the effects down, and elsewhere they do not."""
    rules = ["integrate_effects", "whiten_effects"][:count]
    y, noises = np.array([-2.1, -0.6, 0.3, 0.9, 1.8, -1.2]), (0.1, 2.0)
    m = pg.Model()
    side = m.latent("side", dist.Mixture(dist.Categorical([0.5, 0.5]), dist.Normal([-8.0, 8], 1)))
    tau = m.latent("tau", dist.LogNormal(0, 0.7))
    effects = m.latent("effects", dist.Normal(0, tau), shape=len(y))
    m.observe("y", dist.Normal(effects, pg.where(side > 0, *noises)), y)
    taus = stats.lognorm(0.7).ppf(np.linspace(0, 1, 4001)[1:-1])[:, None]
    evidence = [stats.norm.pdf(y, 0, np.hypot(taus, s)).prod(axis=1).mean() for s in noises]
    side = sample(m, 1000, target_accept=0.9, disable_rules=rules)["posterior"]["side"].values
    assert_share(side > 0, evidence[0] / sum(evidence))


@pytest.mark.parametrize("seed", [13, *(pytest.param(k, marks=long) for k in range(13))])
def test_each_mode_of_a_mixture_that_is_seen_has_its_weight(seed):
    problem = mixture(seed)
    labels = problem.assign(sample(problem.model(), 1000)["posterior"]["x"].values)
    seen = np.unique(labels)
    assert len(seen) == len(problem.weights) or problem.size > 2
    for k in seen[1:]:
        assert_share(labels == k, problem.weights[k] / problem.weights[seen].sum())


@pytest.mark.parametrize("seed", [1, 5, *(pytest.param(k, marks=long) for k in range(6, 16))])
def test_warm_up_recovers_from_an_absurd_start(seed):
    """The default starts have log densities from -1e40 to -1e180."""
    times = np.linspace(0, 1, 100)
    basis = 30 * np.cos(np.pi * np.outer(times, np.arange(1, 11)))
    log_scale = np.sin(3 * times) - 0.66
    m = pg.Model()
    spread = m.latent("spread", dist.StudentT(3, 0, 36), support=dist.constraints.positive)
    fitted = m.deterministic("fitted", basis @ (spread * m.latent("z", dist.Normal(), shape=10)))
    y = np.exp(log_scale) * np.random.default_rng(0).normal(size=100)
    m.observe("y", dist.Normal(0, pg.exp(fitted)), y)
    idata = sample(m, 1000, seed=seed, target_accept=0.9)
    fitted = idata["posterior"]["fitted"].values
    assert (abs(fitted.mean(axis=(0, 1)) - log_scale) < 4 * fitted.std(axis=(0, 1))).all()
    assert idata["sample_stats"]["step_size"].max() < 2


@long
def test_calibration_passes_on_a_bimodal_model():
    m = pg.Model()
    root = m.latent("root", dist.Normal(0.7, 2))
    m.observe("y", dist.Normal(root**2, 0.5), np.zeros(3))
    assert pg.calibrate(m, 200, seed=1, progress=False).passed
    assert not pg.calibrate(m, 200, seed=1, progress=False, mode_starts=0).passed
