"""Counts near and past the ends of int64 and of the floats."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist

big = pg.tensor("big", ())

OVERFLOWS = {
    "poisson": lambda rng, n: rng.poisson(n),
    "binomial": lambda rng, n: rng.binomial(n, 0.9),
    "negative_binomial": lambda rng, n: rng.negative_binomial(50, 1 / n),
    "geometric": lambda rng, n: rng.geometric(1 / n**2),
    "multinomial": lambda rng, n: rng.multinomial(n, [0.5, 0.5]),
    "BetaBinomial": lambda rng, n: rng.draw(dist.BetaBinomial(2, 2, n)),
    "DirichletMultinomial": lambda rng, n: rng.draw(dist.DirichletMultinomial([2, 2], n)),
    "DiscreteUniform": lambda rng, n: rng.draw(dist.DiscreteUniform(-n, 0)),
    "inflated": lambda rng, n: rng.draw(dist.ZeroInflatedPoisson(0.1, n)),
    "truncated": lambda rng, n: rng.draw(dist.TruncatedDistribution(dist.Geometric(1 / n), 1)),
}


@pytest.mark.quick_for("poisson", "geometric")
@pytest.mark.ci_for("poisson", "geometric", "binomial")
@pytest.mark.parametrize("name", OVERFLOWS)
def test_a_draw_that_overflows_is_refused(name):
    with pytest.raises(ValueError, match="overflows"):
        pg.function([big], OVERFLOWS[name](pg.RandomStream(0), big))(1e19)


def test_a_known_overflow_is_refused_at_once():
    rng = pg.RandomStream(0)
    for draw in rng.poisson, rng.integers, lambda n: rng.binomial(n, 0.5):
        with pytest.raises(ValueError, match="overflows int64"):
            draw(1e19)


@pytest.mark.slow(optimised=False)
def test_huge_counts_have_their_distribution_down_to_the_last_digits():
    rng, size, n = pg.RandomStream(1), 4000, pg.tensor("n", (), "int64")
    draws = [rng.poisson(9e18, size), rng.binomial(n, 0.25, size), rng.geometric(1e-17, size)]
    total = 2**62 + 1
    *counts, split = pg.function([n], [*draws, rng.multinomial(n, [0.3, 0.7])])(total)
    limits = stats.norm(9e18, 3e9), stats.norm(total / 4, (total * 3 / 16) ** 0.5)
    for x, limit in zip(counts, [*limits, stats.expon(scale=1e17)]):
        assert stats.kstest(x.astype(float), limit.cdf).pvalue > 1e-3
        assert stats.chisquare(np.bincount(x % 16, minlength=16)).pvalue > 1e-3
    assert split.sum() == total


def test_a_count_that_would_be_rounded_is_refused():
    with pytest.raises(ValueError, match="total_count is 9007199254740993, which is past 2"):
        dist.Binomial(2**53 + 1, 1.0)
    with pytest.raises(ValueError, match=r"A value of Binomial is .* would be rounded"):
        dist.Binomial(2**60, 1.0).log_prob(2**60 - 1)
    with pytest.raises(ValueError, match="needs parameters in float64"):
        dist.Binomial(2**24 + 2, np.float32(0.5)).log_cdf(2**24 + 1)


def vague_model():
    m = pg.Model()
    rate = pg.exp(60 * m.latent("a", dist.Normal(0, 1)))
    m.observe("y", dist.Poisson(rate), 3)
    return m, rate


@pytest.mark.slow(optimised=False)
def test_simulated_counts_that_overflow_are_floats_and_are_named():
    with pytest.warns(UserWarning, match=r"counts of 'y' overflow int64 in 2\d%"):
        idata = pg.sample_prior(vague_model()[0], 2000, seed=0)
    rate, y = np.exp(60 * idata["prior"]["a"].to_numpy()), idata["prior_predictive"]["y"].to_numpy()
    assert y.min() == 0
    assert y[rate > 1e15] == pytest.approx(rate[rate > 1e15], rel=1e-6)
    large = (rate > 1e19) & (rate < 1e27)
    assert stats.kstest(((y - rate) / np.sqrt(rate))[large], "norm").pvalue > 1e-3


@pytest.mark.long
def test_an_overflow_that_another_variable_reads_is_refused_by_name():
    m, rate = vague_model()
    m.deterministic("more", m.latent("n", dist.Poisson(2 * rate)) + 1)
    with pytest.raises(ValueError, match="Latent 'n': a count overflows int64"):
        pg.sample_prior(m, 100, seed=0)
