"""Warm-up may move a chain only out of a region that is shown to hold no mass."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.mcmc.adaptation import mass

SIZE, DRAWS = 6, 200
UNIT_ENTROPY = SIZE / 2 * np.log(2 * np.pi * np.e)
ONES = np.ones(SIZE) / np.sqrt(SIZE)


# Each shape turns unit normal numbers z into draws of a density of mass 1: (lp, x, gradient).
def linear(z, root):
    lp = stats.norm.logpdf(z).sum(axis=1) - np.linalg.slogdet(root)[1]
    return lp, z @ root.T, -z @ np.linalg.inv(root)


def round_(z):
    return linear(z, np.eye(SIZE))


def thin(z):
    return linear(z, 1e-4 * np.eye(SIZE) + np.outer(ONES, ONES))


def wide(z):
    return linear(z, 1e30 * np.eye(SIZE))


def curved(z):
    lp, x, g = linear(z, np.diag([1.0] + [1e-3] * (SIZE - 1)))
    x[:, 1:] += z[:, :1] ** 2
    g[:, 0] -= 2 * z[:, 0] * g[:, 1:].sum(axis=1)
    return lp, x, g


def heavy_tailed(z):
    x = stats.t.ppf(stats.norm.cdf(z), 0.5)
    return stats.t.logpdf(x, 0.5).sum(axis=1), x, -1.5 * x / (0.5 + x**2)


def funnel(z):
    scales = np.column_stack([np.full(len(z), 3.0)] + [np.exp(3 * z[:, 0])] * (SIZE - 1))
    g = -z / scales
    g[:, 0] += (z[:, 1:] ** 2 - 1).sum(axis=1)
    return stats.norm.logpdf(z * scales, 0, scales).sum(axis=1), z * scales, g


def walled(z):
    """A thin slab across the axes, whose walls no gradient shows."""
    along = z @ ONES
    rest = z - np.outer(along, ONES)
    lp = stats.norm.logpdf(rest).sum(axis=1) - stats.norm.logpdf(0) - np.log(1e-5)
    return lp, rest + 1e-5 * np.outer(stats.norm.cdf(along), ONES), -rest


SHAPES = [round_, thin, wide, curved, heavy_tailed, funnel, walled]


def normals(seed=0):
    return np.random.default_rng(seed).normal(size=(DRAWS, SIZE))


def negligible(*chains, peak=-1e3):
    """The verdict of the bounds alone, since the density is flat wherever it is asked for."""
    return mass.are_negligible(*map(np.array, zip(*chains)), lambda x: (peak, 0 * x)).tolist()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_bounds_hold_the_mass_of_any_shape(shape):
    least, most = np.add(mass.log_mass_bounds(*shape(normals())), UNIT_ENTROPY)
    assert least < 1  # 0 is the truth, and the mean of lp has some error
    assert most > -1
    for other in SHAPES:
        assert negligible(shape(normals()), other(normals(1))) == [False, False]


def test_an_explored_region_with_no_mass_is_negligible():
    lp, x, g = round_(normals())
    assert negligible((lp - 20, x, g), round_(normals(1))) == [True, False]
    assert negligible((lp - 20, x, g), round_(normals(1)), peak=0.0) == [False, False]  # a spike
    assert negligible((lp - 10, x, g), round_(normals(1))) == [False, False]


def test_a_slow_chain_shares_the_verdict_on_its_region_but_a_spike_within_it_does_not():
    lp, x, g = round_(normals())
    slow = [each[:4].repeat(DRAWS // 4, axis=0) for each in (lp - 30, x, g)]
    spike, best = linear(normals(2), 1e-3 * np.eye(SIZE)), (lp, x + 50, g)
    assert negligible(slow, best) == [False, False]
    assert negligible(slow, (lp - 30, x, g), spike, best) == [True, True, False, False]
    assert not any(negligible(*[slow] * 20, (lp - 30, x, g), best))


@pytest.mark.parametrize(
    "unexplored",
    [
        lambda z: z + 12,  # on the flank of a heavy mode
        lambda z: z + np.outer(np.linspace(40, 20, DRAWS), ONES),  # climbing it
        lambda z: 1e-3 * z,  # with steps that are far too short
        lambda z: 1e-4 * z.cumsum(axis=0),
        lambda z: z - (1 - 1e-9) * np.outer(z @ ONES, ONES),  # in one direction only
        lambda z: 0 * z + 9,  # stuck
    ],
)
def test_a_chain_that_has_not_explored_its_region_is_kept(unexplored):
    assert negligible(wide(unexplored(normals())), round_(normals(1))) == [False, False]


def test_a_chain_on_its_way_out_of_a_funnel_is_kept():
    z = normals()
    z[:, 0] = -8 + 0.03 * z[:, 0].cumsum()
    assert negligible(funnel(z), round_(normals(1))) == [False, False]


@pytest.mark.parametrize("slope", [0, 1e-4, 0.3])
def test_draws_on_a_ridge_that_still_rises_surround_no_mode(slope):
    def evaluate(x):
        off = x[1:] - np.sin(x[0])
        along, pull = (slope * x[0], slope) if slope else (-(x[0] ** 2) / 2, -x[0])
        return along - 50 * off @ off, np.append(pull + 100 * off.sum() * np.cos(x[0]), -100 * off)

    x = normals() * ([0.5] + [0.1] * (SIZE - 1))
    x[:, 1:] += np.sin(x[:, :1])
    assert mass.peak_among(x, evaluate) == pytest.approx(np.inf if slope else 0, abs=1e-9)


@pytest.mark.slow
def test_a_chain_that_its_step_size_confines_on_a_curved_ridge_is_kept():
    m = pg.Model()
    x = m.latent("x", dist.Flat(), shape=5)
    ridge = dist.Normal(0, 1).log_prob(x[0]) + dist.Normal(x[0] ** 2, 0.01).log_prob(x[1:]).sum()
    m.factor("modes", pg.logaddexp(ridge, dist.Normal(-40, 0.001).log_prob(x).sum()))
    init = [{"x": [9.0, 81, 81, 81, 81]}, {"x": np.full(5, -40.0)}] * 2
    for seed in range(3):
        with pytest.warns(pg.SamplingWarning):
            idata = pg.sample(
                m, 10, warmup=300, max_tree_depth=7, init=init, seed=seed, progress=False
            )
        assert idata.attrs["relocated_chains"] == 0


def fit_from_both(first, second, centre, weight, chain_method, chains=4):
    """Whether each draw is nearer to `-centre`, the middle of `first`, with half started there."""
    m = pg.Model()
    m.latent("x", dist.Mixture(dist.Categorical([weight, 1 - weight]), [first, second]))
    init = [{"x": -centre}] * (chains // 2) + [{"x": centre}] * (chains // 2)
    options = {"chains": chains, "chain_method": chain_method, "seed": 1, "progress": False}
    with pytest.warns(pg.SamplingWarning) as caught:
        idata = pg.sample(m, 100, init=init, **options)
    assert any("R-hat is high for x" in str(each.message) for each in caught)
    assert idata.attrs["relocated_chains"] == 0
    return idata["posterior"]["x"].to_numpy() @ centre < 0


@pytest.mark.slow
@pytest.mark.parametrize("chain_method", ["threads", "vectorized"])
def test_a_round_mode_is_kept_beside_a_thin_correlated_one(chain_method):
    centre = 5 * np.array([1.0, -1.0] + [0.0] * 18)
    first = dist.MultivariateNormal(-centre, np.eye(20))
    second = dist.MultivariateNormal(centre, 0.0009 * np.eye(20) + 1)
    is_first = fit_from_both(first, second, centre, 0.9, chain_method)
    assert is_first.mean(axis=1).tolist() == [1, 1, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "chain_method", ["threads", pytest.param("vectorized", marks=pytest.mark.long)]
)
def test_a_chain_is_moved_out_of_a_mode_with_no_mass(chain_method):
    m = pg.Model()
    x = m.latent("x", dist.Flat(), shape=2)
    m.factor("modes", pg.logaddexp(-0.5 * pg.sum((x - 20) ** 2), -50 - 0.5 * pg.sum((x + 20) ** 2)))
    init = [{"x": np.full(2, start)} for start in (20.0, -20.0, 20.0, -20.0)]
    idata = pg.sample(m, init=init, chain_method=chain_method, seed=1, progress=False)
    assert idata.attrs["relocated_chains"] == 2
    assert (idata["posterior"]["x"] > 0).all()
