"""Single inputs that other libraries get wrong, and a family of a user's own."""

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist


def test_reported_cases():
    loc, zero, phi = pg.scalar("loc"), pg.scalar("zero"), pg.vector("phi")
    cut = dist.TruncatedNormal(loc, 1, low=40, high=42)
    at_zero = [dist.Poisson(zero).log_prob(0), dist.NegativeBinomial2(zero, 3).log_prob(0)]
    checks = [
        (cut.log_prob(40.5), -16.435496519451),
        (pg.grad(cut.log_prob(40.5), loc), 0.47503115279274),
        (
            dist.NegativeBinomial2(5, phi).log_prob(7),
            [-2.2590974740264, -2.2590959755267, -2.2590959740267],
        ),
        *((mass, 0) for mass in at_zero),
        *((pg.grad(mass, zero), -1) for mass in at_zero),
        (dist.Cauchy(loc).log_cdf(-1e18), -42.591261559742),
        (dist.StudentT(4, loc).log_cdf(-1e10), -91.004791431094),
    ]
    mean, *found = pg.function([loc, zero, phi], [cut.mean, *(y for y, _ in checks)])(
        0, 0, [1e6, 1e9, 1e16]
    )
    np.testing.assert_allclose(mean, 40.024968847, rtol=1e-10)
    np.testing.assert_allclose(np.hstack(found), np.hstack([y for _, y in checks]), rtol=1e-12)


@pytest.mark.slow(optimised=False)
def test_the_incomplete_beta_has_slopes_in_its_shapes():
    a, b = pg.scalar("a"), pg.scalar("b")
    y = pg.special.betainc(a, b, 0.4)
    found = pg.function([a, b], [y, *pg.grad(y, [a, b])])(2, 3)
    np.testing.assert_allclose(found, [0.5248, -0.24086937608756, 0.1563443364136], rtol=1e-12)


@pytest.mark.slow
def test_incomplete_functions_and_their_inverses_agree_with_scipy_at_random_shapes():
    rng = np.random.default_rng(0)
    # Above 1e5 SciPy's gammainc is itself off by up to 1e-6; the table has mpmath there.
    a, b, q = 10 ** rng.uniform([-1.5, -1.5, -8], [5, 6, -0.01], (2000, 3)).T
    x, p = special.gammaincinv(a, q), special.betaincinv(a, b, q)
    arguments = {
        "gammainc": (a, x), "gammaincc": (a, x), "gammaincinv": (a, q), "gammainccinv": (a, q),
        "betainc": (a, b, p), "betaincc": (a, b, p), "betaincinv": (a, b, q),
    }  # fmt: skip
    for name, values in arguments.items():
        inputs = [pg.vector() for _ in values]
        found = pg.function(inputs, getattr(pg.special, name)(*inputs))(*values)
        np.testing.assert_allclose(
            found, getattr(special, name)(*values), 1e-8, 1e-300, err_msg=name
        )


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


def test_parameters_that_turn_out_invalid_give_no_number():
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


def test_a_small_class_gets_quantiles_and_draws_with_slopes():
    scale = pg.scalar("scale")
    family, q = Rayleigh(scale), np.array([1e-200, 0.3, 0.9])
    draws = family.sample(pg.RandomStream(0), 2000)
    outputs = [family.icdf(q), family.isf(q), draws, pg.grad(draws.sum(), scale)]
    lower, upper, draws, slope = pg.function([scale], outputs)(2.0)
    peer = stats.rayleigh(scale=2)
    np.testing.assert_allclose([lower, upper], [peer.ppf(q), peer.isf(q)], rtol=1e-12)
    assert stats.kstest(draws, peer.cdf).pvalue > 1e-3
    np.testing.assert_allclose(slope, draws.sum() / 2)
