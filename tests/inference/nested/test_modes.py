"""The search for modes, and the jumps that bring them into the evidence and the posterior."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from benchmarks.modes.family import mixture
from probgraph import distributions as dist
from probgraph.inference.nested import evidence, geometry, jumps, runs, sampler
from probgraph.inference.nested.maximize import Peak
from probgraph.inference.nested.problem import CubeProblem, NestedSettings, choose_heuristics
from probgraph.inference.nested.proposals import pool
from tests.inference.checkpoint.cases import assert_same

pytestmark = pytest.mark.filterwarnings("error::probgraph.SamplingWarning")


def log_normal(xp, x, centre, scale):
    return xp.sum(-0.5 * ((x - centre) / scale) ** 2 - np.log(scale * np.sqrt(2 * np.pi)))


def two_modes(xp, x, scale):
    return xp.logaddexp(log_normal(xp, x, -3, 1), log_normal(xp, x, 4, scale))


SPELLINGS = {
    "graph": lambda x, scale: two_modes(pg, x, scale),
    "jax": lambda x, scale: pg.wrap_jax(lambda x: two_modes(jnp, x, scale))(x),
    "numpy": lambda x, scale: pg.wrap_numpy(lambda x: two_modes(np, x, scale))(x),
}


@functools.cache
def wide_and_narrow(spelling, size, scale):
    m = pg.Model()
    m.factor("fit", SPELLINGS[spelling](m.latent("x", dist.Uniform(-10, 10), shape=size), scale))
    return m


def assert_both_are_weighed(result, size):
    exact = np.log(2) - size * np.log(20)
    for value, error in (result.log_evidence, result.log_evidence_error), result.plain_log_evidence:
        assert value == pytest.approx(exact, abs=4 * error)
    modes = result.modes()
    assert len(modes) == 2
    assert modes[0].mass == pytest.approx(0.5, abs=4 * modes[0].mass_error)
    assert modes[0].mass_error < 0.1


@pytest.mark.slow
@pytest.mark.long_for("numpy-10", "jax-10-0.3-False", "graph-20")
@pytest.mark.parametrize(
    ("spelling", "size", "scale", "importance"),
    [
        ("jax", 10, 0.3, True),
        ("jax", 10, 0.3, False),
        ("numpy", 4, 0.2, False),
        ("numpy", 10, 0.3, True),
        ("graph", 10, 0.01, True),  # its basin has 1e-19 of the prior
        ("graph", 20, 0.1, False),
    ],
)
def test_a_narrow_mode_is_found_and_weighed(spelling, size, scale, importance):
    model = wide_and_narrow(spelling, size, scale)
    result = pg.nested_sample(model, importance=importance, seed=1, progress=False)
    assert_both_are_weighed(result, size)
    assert not importance or result.log_evidence_error < 0.025


@pytest.mark.slow(optimised=False)
def test_a_skewed_mode_is_reached_from_far_down_its_steep_side():
    def log_gamma(x, scale):  # at most draws of the prior, the narrow one is below -1e25
        y = (x - 3) / scale
        return pg.sum(y - pg.exp(y) - np.log(scale))

    m = pg.Model()
    x = m.latent("x", dist.Uniform(-10, 10), shape=6)
    m.factor("fit", pg.logaddexp(log_gamma(x, 0.7), log_gamma(-x, 0.02)))
    assert_both_are_weighed(pg.nested_sample(m, live_points=400, seed=1, progress=False), 6)


@pytest.mark.slow(optimised=False)
def test_a_peak_on_a_plateau_that_no_draw_reaches_is_warned_of():
    m = pg.Model()
    x = m.latent("x", dist.Uniform(0, 1), shape=3)
    m.factor("fit", pg.logaddexp(0.0, log_normal(pg, x, 0.3, 1e-4)))
    with pytest.warns(pg.SamplingWarning, match="barely reached a mode that holds roughly [45]"):
        pg.nested_sample(m, live_points=200, seed=1, progress=False)


@pytest.mark.slow(optimised=False)
def test_a_summed_latent_shows_its_components():
    m = pg.Model()
    x, is_narrow = m.latent("x", dist.Normal(0, 3), shape=4), m.latent("z", dist.Bernoulli(0.5))
    centre, scale = pg.where(is_narrow, -x, x), pg.where(is_narrow, 1e-3, 1.0)
    m.observe("y", dist.Normal(centre, scale), y := np.array([3.0, -2.0, 2.5, 3.0]))
    parts = np.array([stats.norm(0, np.hypot(3, s)).logpdf(y).sum() for s in (1.0, 1e-3)])
    result = pg.nested_sample(m, live_points=400, seed=1, progress=False)
    exact = np.logaddexp(*parts) - np.log(2)
    assert result.log_evidence == pytest.approx(exact, abs=4 * result.log_evidence_error)
    share, error = result.expectation("z")
    assert share == pytest.approx(np.exp(parts[1] - np.logaddexp(*parts)), abs=4 * error)


SMALL = {"live_points": 200, "importance": False, "seed": 1, "progress": False}


@pytest.mark.slow(optimised=False)
def test_added_live_points_jump_too():
    result = pg.nested_sample(wide_and_narrow("graph", 3, 0.02), target_ess=2500, **SMALL)
    assert result.ess >= 2500
    assert_both_are_weighed(result, 3)


@pytest.mark.slow(optimised=False)
def test_a_run_resumes_exactly_from_within_the_search_and_after_it(tmp_path, monkeypatch):
    run = functools.partial(pg.nested_sample, wide_and_narrow("graph", 3, 0.02), **SMALL)
    monkeypatch.setattr(pool, "MIN_CACHED_SECONDS", 0.0)
    whole, path = run(), tmp_path / "run.npz"
    for share in 0.01, 0.05, 0.15, 0.3, 0.8:
        with pytest.warns(pg.SamplingWarning):
            stopped = run(checkpoint=path, max_calls=int(share * whole.n_calls))
        assert stopped.stopped == "max_calls"
        assert stopped.n_calls <= share * whole.n_calls
    assert_same(run(checkpoint=path, threads=1), whole)


def normals(u, data):
    """Three components in the cube, of which each row has a log mass, a centre and a scale."""
    _, log_masses, centres, scales = data
    z = (u - centres[:, None]) / scales[:, None]
    terms = log_masses - jnp.sum(z**2 / 2 + jnp.log(scales[:, None] * np.sqrt(2 * np.pi)), 1)
    chosen = data[0].astype(int)
    return jnp.where(chosen == 0, jnp.logaddexp.reduce(terms), terms[chosen - 1])


def run_normals(masses, centres, scales, **options):
    data = np.zeros(()), np.log(masses), np.array(centres), np.array(scales)
    settings = NestedSettings(**{"live_points": 400, "seed": 1, "progress": False} | options)
    return sampler.run_nested(CubeProblem(4, normals, data, components=3), settings)


def test_a_tall_spike_with_no_mass_changes_nothing():
    outcome = run_normals([1, 1e-12, 1e-9], [0.3, 0.8, 0.6], [0.03, 1e-7, 1e-6])
    assert outcome.log_evidence == pytest.approx(0, abs=4 * outcome.error)
    assert (outcome.error < 0.012, outcome.diagnostics) == (True, ())
    assert evidence.integrate(outcome.points).log_volume[-1] > -25  # it stops at the wide mode


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize(
    ("masses", "centres", "scales", "expected"),
    [
        ([1, 8, 8], [0.4, 0.0, 1.0], [0.05, 0.004, 0.01], [0.5, 0.25, 0.25]),  # in corners
        ([1e-9, 3, 1], [0.4, 0.8, 0.1], [0.05, 0.002, 0.001], [0, 0.75, 0.25]),  # a wide decoy
        ([2, 1, 1], [0.4, 0.45, 0.33], [0.05, 0.001, 0.001], [0.5, 0.25, 0.25]),  # on its flanks
    ],
)
def test_several_narrow_modes_get_their_masses(masses, centres, scales, expected):
    outcome = run_normals(masses, centres, scales)
    total = np.dot(masses, np.where(np.isin(centres, [0, 1]), 2.0**-4, 1))
    assert outcome.log_evidence == pytest.approx(np.log(total), abs=4 * outcome.error)
    assert outcome.diagnostics == ()
    offsets = np.abs(outcome.points.position[:, None] - np.array(centres)[1:, None]).max(-1)
    shares, errors = evidence.expectation(outcome.points, offsets < 5 * np.array(scales)[1:])
    assert (np.abs(shares - expected[1:]) < 4 * errors).all()


@pytest.mark.slow(optimised=False)
def test_a_mode_that_no_jump_reaches_is_warned_of(monkeypatch):
    monkeypatch.setattr(runs, "jump", lambda *_: None)
    outcome = run_normals([1, 1, 1e-9], [0.3, 0.8, 0.3], [0.05, 0.001, 0.05], importance=False)
    assert "barely reached a mode that holds roughly" in "".join(outcome.diagnostics)


@pytest.mark.slow(optimised=False)
def test_many_ascents_to_one_ridge_do_not_count_it_many_times():
    m = pg.Model()
    x = m.latent("x", dist.Uniform(-0.5, 0.5), shape=3)
    m.factor("ring", log_normal(pg, pg.sqrt(pg.sum(x**2)), 0.3, 0.005))
    result = pg.nested_sample(m, live_points=400, seed=1, progress=False)
    exact = np.log(4 * np.pi * (0.3**2 + 0.005**2))
    for value, error in (result.log_evidence, result.log_evidence_error), result.plain_log_evidence:
        assert value == pytest.approx(exact, abs=4 * error)
    shares, errors = result.expectation(lambda s: s["x"] > 0.15)  # caps of half the radius
    assert (np.abs(shares - 0.25) < 4 * errors).all()


class TwoBoxes:
    """A likelihood that is 1 on two boxes, of which one lies across the ends of the first axis."""

    CENTRES, HALF_SIDES = np.array([[0.0, 0.3], [0.5, 0.7]]), np.array([[0.3, 0.1], [0.05, 0.15]])

    def members(self, x):
        offsets = geometry.wrap(x[:, None] - self.CENTRES, (True, False))
        return (np.abs(offsets) < self.HALF_SIDES).all(-1)

    def evaluate_all(self, x):
        return np.where(self.members(x).any(1), 0.0, -np.inf)


@pytest.mark.parametrize("first_share", [0.8, 1.0])
def test_jumps_keep_and_reach_the_uniform_distribution_with_wrong_ellipsoids(first_share):
    rng, boxes, count = np.random.default_rng(2), TwoBoxes(), 4000
    covariances = [[0.06, 0.01], [0.01, 0.004]], [[0.01, 0], [0, 0.006]]
    modes = [
        jumps.Mode(
            Peak(1.0, x), (jumps.Contour(2.0, geometry.from_covariance(x, np.array(c)), 0, 0),)
        )
        for x, c in zip(boxes.CENTRES + 0.02, covariances)
    ]
    heuristics = choose_heuristics(CubeProblem(2, None, periodic=(True, False)))
    box = (rng.random(count) > first_share).astype(int)
    for _ in range(1 if first_share == 0.8 else 12):  # exact moves within each box, and then jumps
        x = (boxes.CENTRES[box] + boxes.HALF_SIDES[box] * rng.uniform(-1, 1, (count, 2))) % 1
        rows = np.column_stack([x, np.zeros(count)])
        jumps.jump(modes, rows, -1.0, heuristics, rng, boxes)
        box = boxes.members(rows[:, :2]).argmax(1)
    assert np.mean(rows[:, 0] != x[:, 0]) > 0.2
    assert box.mean() == pytest.approx(0.2, abs=4 * np.sqrt(0.16 / count))
    offsets = geometry.wrap(rows[:, :2] - boxes.CENTRES[box], (True, False)) / boxes.HALF_SIDES[box]
    for k, axis in itertools.product(range(2), repeat=2):
        assert stats.kstest(offsets[box == k, axis], stats.uniform(-1, 2).cdf).pvalue > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(x, marks=[pytest.mark.long] * (x not in (8, 14)))
        for x in range(24)
        if x % 6 < 4
    ],
)
def test_the_family_of_mixtures(seed):
    problem = mixture(seed)
    result = pg.nested_sample(problem.model(), live_points=500, seed=seed, progress=False)
    error = result.log_evidence_error
    assert result.log_evidence == pytest.approx(problem.log_evidence, abs=4 * error)
    numbers = np.arange(len(problem.weights))
    masses, errors = result.expectation(lambda s: problem.assign(s["x"])[:, None] == numbers)
    assert (np.abs(masses - problem.weights) < 4 * errors).all()
