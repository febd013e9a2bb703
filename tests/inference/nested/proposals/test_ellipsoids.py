"""Clusters and their bounding ellipsoids, against known areas."""

import numpy as np
import pytest
from scipy import stats

from probgraph.inference.nested import geometry
from probgraph.inference.nested.problem import CubeProblem, choose_heuristics
from probgraph.inference.nested.proposals import ellipsoids
from tests.inference.nested.discs import PERIODIC, RADIUS, distances, in_discs


def heuristics(size, periodic=()):
    return choose_heuristics(CubeProblem(size, None, periodic=periodic))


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
