"""The importance proposal and its checks, each against a known answer."""

import numpy as np
import pytest
from scipy import stats

from probgraph.inference.nested import geometry
from probgraph.inference.nested.importance import estimate, mixture
from tests.inference.nested.discs import PERIODIC, RADIUS, distances, in_discs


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
