"""Regions, the proposal and its checks, each against a known answer."""

import numpy as np
import pytest
from scipy import stats

from probgraph.inference.nested import geometry
from probgraph.inference.nested.importance import estimate, mixture
from probgraph.inference.nested.problem import CubeProblem, choose_heuristics
from probgraph.inference.nested.proposals import ellipsoids

CENTRES, RADIUS = np.array([[0.0, 0.5], [0.5, 0.2], [0.55, 0.8]]), 0.03
PERIODIC = (True, False)


def heuristics(size, periodic=()):
    return choose_heuristics(CubeProblem(size, None, periodic=periodic))


def in_discs(rng, count):
    """Uniform in three discs, of which the first lies across the ends of the first coordinate."""
    angle, radius = 2 * np.pi * rng.random(count), RADIUS * np.sqrt(rng.random(count))
    offsets = radius[:, None] * np.c_[np.cos(angle), np.sin(angle)]
    return (CENTRES[rng.integers(3, size=count)] + offsets) % 1


def distances(points):
    return np.linalg.norm((points[:, None] - CENTRES + 0.5) % 1 - 0.5, axis=2) / RADIUS


def test_a_region_covers_separate_modes_tightly_and_evenly():
    rng, area = np.random.default_rng(0), 3 * np.pi * RADIUS**2
    region = ellipsoids.fit(in_discs(rng, 300), np.log(area), heuristics(2, PERIODIC), rng)
    found = distances(ellipsoids.draw(region, tries := 40_000, rng))
    inside = found[found.min(1) < 1]
    assert len(inside) / tries > 0.2
    measured = np.exp(region.log_volume) * len(inside) / tries
    assert measured == pytest.approx(area, rel=4 / np.sqrt(len(inside)))
    assert stats.chisquare(np.bincount(inside.argmin(1))).pvalue > 1e-3
    assert stats.kstest(inside.min(1) ** 2, "uniform").pvalue > 1e-3


def test_overlapping_ellipsoids_are_not_drawn_from_twice():
    rng = np.random.default_rng(1)
    spans = [geometry.from_covariance(np.array([x]), np.array([[0.09]])) for x in (0.2, 0.6)]
    drawn = ellipsoids.draw(ellipsoids.Region(tuple(spans), np.zeros(1)), 20_000, rng)
    assert stats.kstest(drawn[:, 0], stats.uniform(0, 0.9).cdf).pvalue > 1e-3


def test_a_lone_point_keeps_its_mode():
    rng = np.random.default_rng(2)
    points = np.r_[0.3 + 0.01 * rng.random((200, 3)), [[0.8, 0.8, 0.8]]]
    region = ellipsoids.fit(points, np.log(1e-6), heuristics(3), rng)
    assert region.log_volume < np.log(1e-4)
    assert (ellipsoids.draw(region, 1000, rng) > 0.7).all(1).mean() > 0.2


def test_clusters_are_split_only_at_gaps():
    rng = np.random.default_rng(3)
    cloud = rng.standard_normal((200, 10))
    assert len(geometry.clusters(cloud, 12)) == 1
    cloud[:70] += 6.0
    assert sorted(map(len, geometry.clusters(cloud, 12))) == [70, 130]


@pytest.mark.parametrize("link", [geometry.LOGIT, geometry.PROBIT])
def test_the_proposal_has_the_density_that_it_claims(link):
    rng = np.random.default_rng(4)
    sample = in_discs(rng, 2000)
    proposal = mixture.fit(sample, -distances(sample).min(1), PERIODIC, link)
    drawn = proposal.draw(count := 40_000, rng)
    volumes = np.exp(-proposal.log_density(drawn))
    for where, area in ((distances(drawn).min(1) < 1, 3 * np.pi * RADIUS**2), (True, 1.0)):
        error = np.std(volumes * where) / np.sqrt(count)
        assert error < 0.1 * area
        assert np.mean(volumes * where) == pytest.approx(area, abs=4 * error)


@pytest.mark.parametrize("shape", [-0.3, 0.3, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    weights = stats.genpareto(shape).rvs(100_000, random_state=5)
    error = (1 + shape) / np.sqrt(3 * np.sqrt(len(weights)))
    assert estimate.pareto_k(np.log(weights)) == pytest.approx(shape, abs=4 * error)


@pytest.mark.parametrize(
    ("scale", "missed", "plain", "plain_error", "failure"),
    [
        (0.5, 0.0, 0.1, 0.1, ""),
        (0.5, 0.0, 1.0, 0.1, "errors from the plain estimate"),
        (0.5, 0.08, 0.1, 0.1, "missed 8% of the posterior"),
        (0.5, 0.0, 0.125, 1e-3, "no smaller than the plain"),
        (5.0, 0.0, 12.5, 3.0, "heavy tail"),
    ],
)
def test_each_check_of_the_importance_stage(scale, missed, plain, plain_error, failure):
    log_weights = scale * np.random.default_rng(6).standard_normal(10_000)
    found = estimate._check_estimate(log_weights, missed, plain, plain_error)
    assert failure in found.failure
    assert found.passed == (not failure)
