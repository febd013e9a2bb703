"""What the base class gives every family, including one of a user's own."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist


@pytest.mark.slow
def test_a_discrete_quantile_inverts_the_cdf_at_its_jumps():
    k = np.arange(9)
    families = (
        dist.Binomial(9, 0.5),
        dist.DiscreteUniform(0, 9),
        dist.Poisson(2.5),
        dist.Bernoulli(0.5),
    )
    outputs = [family.icdf(family.cdf(k)) for family in families[:3]]
    ties = [family.icdf(0.5) for family in families]
    found, medians = pg.function([], [outputs, ties])()
    np.testing.assert_array_equal(found, [k] * 3)
    assert medians == [4, 4, 2, 0]


def test_parameters_that_are_invalid_at_run_time_give_no_finite_result():
    scale = pg.vector("scale")
    family = dist.Laplace(0, scale)
    outputs = [
        family.log_prob(1),
        family.log_cdf(1),
        family.icdf(0.3),
        family.mean,
        family.entropy(),
    ]
    found = np.array(pg.function([scale], outputs)([1.0, -1.0]))
    assert np.isfinite(found[:, 0]).all()
    np.testing.assert_array_equal(found[:, 1], [-np.inf, *[np.nan] * 4])


def test_parameters_that_do_not_fit_together_are_refused():
    with pytest.raises(ValueError, match="n must be at most N, but n is 7 and N is 5"):
        dist.HyperGeometric(5, 2, 7)
    with pytest.raises(ValueError, match="probs must be above 0"):
        dist.Geometric(0)
    with pytest.raises(ValueError, match="low must be below high"):
        dist.LogUniform(2, 1)


@pytest.mark.slow
def test_a_sum_of_too_many_masses_is_refused():
    with pytest.raises(ValueError, match="more than 2000000 terms"):
        dist.BetaBinomial(2, 3, 10**9).log_cdf(4 * 10**8).eval()


class Rayleigh(dist.Distribution):
    scale = dist.Parameter(dist.constraints.positive, 1.0)
    support = dist.constraints.positive

    def _log_prob(self, x):
        return pg.log(x / self.scale**2) - (x / self.scale) ** 2 / 2

    def _log_tails(self, x):
        log_sf = -((x / self.scale) ** 2) / 2
        return pg.special.log1mexp(log_sf), log_sf


def test_a_custom_family_gets_quantiles_and_differentiable_draws():
    scale = pg.scalar("scale")
    family, q = Rayleigh(scale), np.array([1e-200, 0.3, 0.9])
    draws = family.sample(pg.RandomStream(0), 2000)
    outputs = [family.icdf(q), family.isf(q), draws, pg.grad(draws.sum(), scale)]
    lower, upper, draws, slope = pg.function([scale], outputs)(2.0)
    peer = stats.rayleigh(scale=2)
    np.testing.assert_allclose([lower, upper], [peer.ppf(q), peer.isf(q)], rtol=1e-12)
    assert stats.kstest(draws, peer.cdf).pvalue > 1e-3
    np.testing.assert_allclose(slope, draws.sum() / 2)
