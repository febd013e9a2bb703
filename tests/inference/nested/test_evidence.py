"""The evidence and its diagnostics, on perfect runs whose volumes are known."""

import numpy as np
import pytest
from scipy import stats

from probgraph.inference.nested import diagnostics, evidence
from probgraph.inference.nested.evidence import ABOVE_ZERO, Points, live_counts, merge, split

RATE = 200.0  # L = exp(-RATE X)
EXACT = -np.log(RATE)


def perfect_run(rng, live=60, batch=30, steps=14, reach=1.0, shift=0.0):
    """With `reach` below 1, new points miss the outer part of their contour."""
    volumes, births, dead = np.sort(rng.random(live)), np.full(live, -np.inf), []
    for _ in range(steps):
        dead.append((volumes[-batch:], births[-batch:]))
        edge = volumes[-batch]
        volumes = np.r_[volumes[:-batch], reach * edge * rng.random(batch)]
        births = np.r_[births[:-batch], np.full(batch, shift - RATE * edge)]
        order = np.argsort(volumes)
        volumes, births = volumes[order], births[order]
    volumes, births = map(np.concatenate, zip(*dead, (volumes, births)))
    points = Points(volumes[:, None], shift - RATE * volumes, births, np.zeros(len(births), int))
    return merge([points])


def record(values, births):
    n = len(values)
    return Points(np.zeros((n, 1)), np.array(values, float), np.array(births), np.zeros(n, int))


def test_live_counts_match_a_count_by_brute_force():
    rng = np.random.default_rng(0)
    points = merge([perfect_run(rng, 10, batch) for batch in (1, 4, 9)])
    alive = [np.sum((points.birth < x) & (points.log_likelihood >= x)) for x in points[1]]
    np.testing.assert_array_equal(live_counts(points), alive)
    assert [len(run.birth) for run in split(points)] == [24, 66, 136]


def test_tied_points_and_zeros_die_before_any_birth_above_them():
    prior, zero = [-np.inf] * 4, -np.inf
    points = record([zero, zero, 1, 1, 1, 2, 3], [*prior, ABOVE_ZERO, ABOVE_ZERO, 1])
    np.testing.assert_array_equal(live_counts(points), [4, 3, 4, 3, 2, 2, 1])
    weights = np.exp(evidence.integrate(points).log_weight)
    assert weights[0] == weights[1] == 0
    assert weights[2] == weights[3] == weights[4]
    assert weights.sum() == pytest.approx(1)


def test_a_constant_likelihood_is_exact():
    points = record([-3.0] * 50, [-np.inf] * 50)
    found = evidence.integrate(points)
    assert (found.log_evidence, found.information, found.ess) == pytest.approx((-3, 0, 50))
    assert evidence.evidence_error(points) == 0


def test_no_positive_likelihood_is_refused():
    with pytest.raises(ValueError, match="no point has a likelihood above zero"):
        evidence.integrate(record([-np.inf] * 3, [-np.inf] * 3))


def test_errors_match_the_scatter_of_perfect_runs():
    rng, count = np.random.default_rng(1), 200
    runs = [perfect_run(rng) for _ in range(count)]
    found = np.array([evidence.integrate(run).log_evidence for run in runs])
    quoted = np.sqrt(np.mean([evidence.evidence_error(run) ** 2 for run in runs]))
    assert found.std() / quoted == pytest.approx(1, abs=4 / np.sqrt(2 * count))
    assert found.mean() == pytest.approx(EXACT, abs=4 * quoted / np.sqrt(count))

    merge_parts = merge(runs[:20])
    error, whole = evidence.evidence_error(merge_parts), evidence.integrate(merge_parts)
    simulated = [each.log_evidence for each in evidence.simulate(merge_parts, count, rng)]
    assert np.std(simulated) / error == pytest.approx(1, abs=4 / np.sqrt(2 * count))
    assert whole.log_evidence == pytest.approx(EXACT, abs=4 * error)
    assert whole.information == pytest.approx(np.log(RATE) - 1, abs=4 * error)


def test_the_insertion_test_passes_perfect_runs_and_catches_biased_ones():
    rng = np.random.default_rng(2)
    p_values = [diagnostics.insertion_p_value(perfect_run(rng)) for _ in range(40)]
    assert stats.kstest(p_values, "uniform").pvalue > 1e-3
    biased = perfect_run(rng, live=600, batch=300, reach=0.7)
    assert diagnostics.insertion_p_value(biased) < 1e-6
    fair = perfect_run(rng, live=600, batch=300)
    exact = stats.kstest(diagnostics.insertion_ranks(fair), "uniform").pvalue
    assert diagnostics.insertion_p_value(fair) == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_disagreement_is_a_chi_squared_test(count):
    rng = np.random.default_rng(count)
    runs = [perfect_run(rng) for _ in range(count)]
    found = diagnostics.disagreement(merge(runs))
    assert found.p_value == pytest.approx(stats.chi2.sf(found.ratio**2 * (count - 1), count - 1))
    assert not found.is_significant
    assert diagnostics.disagreement(merge([*runs, perfect_run(rng, shift=3.0)])).is_significant
