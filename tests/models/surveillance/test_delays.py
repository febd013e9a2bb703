"""Delays by whole day, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import stats

from probgraph import distributions as dist
from probgraph.models.surveillance.delays import by_day, growth_rate


@pytest.mark.parametrize("given", [{"mean": 5, "sd": 2}, dist.Gamma(6.25, 1.25)])
@pytest.mark.parametrize("first_day", [0, 1])
def test_a_continuous_delay_is_rounded_to_days_and_keeps_its_mean(given, first_day):
    found = by_day(given, "delay", first_day)
    days = np.arange(len(found))
    exact = np.diff(stats.gamma(6.25, scale=0.8).cdf(np.append(days, len(days)) - 0.5))
    np.testing.assert_allclose(found, exact, atol=5e-4)
    assert found @ days == pytest.approx(5, abs=0.02)
    assert not found[:first_day].any()


def test_probabilities_are_read_from_the_first_day_or_by_day():
    assert by_day([0.25, 0.75], "g", 1).tolist() == [0, 0.25, 0.75]
    assert by_day([0.25, 0.75], "delay", 0).tolist() == [0.25, 0.75]
    assert by_day({3: 0.75, 2: 0.25}, "g", 1).tolist() == [0, 0, 0.25, 0.75]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, 'needs g.*"mean": 5'),
        (5, "cannot be 5"),
        ([0.5, -0.1, 0.6], "cannot be"),
        ([2, 3], "sum to 5"),
        ([0, 0.5, 0.5], "day 0 or at day 1"),
        ({0: 0.5, 1: 0.5}, "at least 1 day"),
        ({"mean": 5}, "positive mean and sd"),
        ({"mean": 500, "sd": 2}, "between 0 and 120 days"),
    ],
)
def test_an_unclear_generation_time_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        by_day(given, "g", 1)


def test_the_growth_rate_is_that_of_the_renewal_equation_run_forward():
    g, r = np.array([0, 0.2, 0.5, 0.3]), np.array([0.01, 0.7, 1.0, 12.0])
    infections = [np.ones(4)] * 3
    for _ in range(150):
        infections.append(r * (g[:0:-1] @ infections[-3:]))
    np.testing.assert_allclose(
        growth_rate(r, g), np.log(infections[-1] / infections[-2]), atol=1e-4
    )
