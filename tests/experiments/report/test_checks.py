"""The checks behind a verdict, on exact posteriors, so that nothing has to be compiled."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph import models
from probgraph.experiments.report import simulations, words
from probgraph.experiments.report.checks import (
    check_all,
    find_conflicts,
)
from probgraph.experiments.report.subject import Subject
from probgraph.experiments.report.verdict import judge
from probgraph.inference.results.inference_data import to_arviz

X = np.random.default_rng(0).uniform(-2, 2, 80)


def missed(y, replicates, x=None, likelihood=None):
    m = pg.Model()
    if x is not None:
        m.data("x", x)
    m.observe("y", likelihood or dist.Normal(0, 1), y)
    (check,), omissions = check_all(m, {"y": replicates}, 0)
    assert not omissions
    return {feature.name for feature in check.missed}


def line_replicates(rng, x, y, count=1000):
    """From the exact posterior of a straight line, under the prior 1 / sigma."""
    design = np.column_stack([np.ones_like(x), x])
    best, (squares,), *_ = np.linalg.lstsq(design, y)
    sigma = np.sqrt(squares / rng.chisquare(len(y) - 2, (count, 1)))
    spread = rng.multivariate_normal([0, 0], np.linalg.inv(design.T @ design), count)
    return (best + sigma * spread) @ design.T + sigma * rng.normal(size=(count, len(y)))


@pytest.mark.slow(optimised=False)
def test_a_true_model_is_seldom_blamed():
    rng, trials = np.random.default_rng(1), 100
    data = 1 + X + rng.normal(size=(trials, len(X)))
    alarms = sum(bool(missed(y, line_replicates(rng, X, y), X)) for y in data)
    assert alarms <= stats.binom.ppf(0.999, trials, 0.01)


@pytest.mark.parametrize("variance", [0.5, 9])
def test_a_parameter_for_each_datum_is_not_blamed_for_fitting_closely(variance):
    rng, pull = np.random.default_rng(2), variance / (1 + variance)
    y = rng.normal(0, np.sqrt(1 + variance), 500)  # theta ~ N(0, variance) and y ~ N(theta, 1)
    assert not missed(y, rng.normal(pull * y, np.sqrt(1 + pull), (1000, 500)))


def test_sorted_data_are_not_taken_for_a_trend():
    rng = np.random.default_rng(3)
    assert not missed(np.sort(rng.normal(size=80)), rng.normal(size=(1000, 80)))


@pytest.mark.parametrize(
    ("x", "truth", "feature"),
    [
        (X, X**2, "residual correlation along x"),
        (np.sort(X), np.sort(X) ** 2, "residual correlation from row to row"),
        (X, 8.0 * (np.arange(80) == 7), "greatest value"),
        (X, 3.0 * (np.arange(80) % 2), "departure in shape"),
    ],
    ids=["curve", "trend", "outlier", "two groups"],
)
def test_misfit_of_a_linear_model_is_named(x, truth, feature):
    rng = np.random.default_rng(4)
    y = truth + rng.normal(0, 0.3, len(x))
    assert feature in missed(y, line_replicates(rng, x, y), x)


def test_noise_that_grows_with_the_mean_is_noticed():
    rng = np.random.default_rng(4)
    y = (X + 2.2) * rng.normal(1, 0.3, len(X))
    assert "rise of residual size with the prediction" in missed(y, line_replicates(rng, X, y))


def test_counts_with_gaps_that_vary_too_much_or_have_too_many_zeros():
    rng = np.random.default_rng(5)
    y = rng.poisson(5, (30, 3)) * (rng.random((30, 3)) < 0.7) * 1.0
    y[::4], y[1, 1] = np.nan, np.nan
    found = missed(y, rng.poisson(np.nanmean(y), (1000, 30, 3)), likelihood=dist.Poisson(1))
    assert {"standard deviation", "number of zeros", "residual spread"} <= found


@pytest.mark.parametrize(
    ("replicate", "reason"), [(1.0, "equals the data"), (np.inf, "not finite")]
)
def test_an_uninformative_check_is_left_out(replicate, reason):
    m = pg.Model()
    m.observe("y", dist.Normal(0, 1), np.ones(3))
    checks, (omission,) = check_all(m, {"y": np.full((50, 3), replicate)}, 0)
    assert not checks
    assert reason in omission


def subject_of(draws, stats=None, **attrs):
    m = pg.Model()
    m.latent("x", dist.Normal(0, 1), shape=draws.shape[2:])
    return Subject(m, to_arviz({"posterior": {"x": draws}, "sample_stats": stats}, attrs=attrs))


@pytest.mark.parametrize(
    ("prior", "median", "is_far"),
    [
        (stats.norm(), 2.0, False),
        (stats.norm(), -3.5, True),
        (stats.halfnorm(scale=100), 0.01, False),  # its density is greatest there
        (stats.halfnorm(), 4.0, True),
        (stats.lognorm(0.5), 0.1, True),
        (stats.beta(1, 1), 0.9999, False),
        (stats.uniform(0, 10), 9.999, True),  # pressed against a bound that was made up
        (stats.cauchy(), 30.0, False),
        (stats.norm(), np.r_[np.zeros(99), 3.3], False),  # one of so many may be
        (stats.norm(), np.r_[np.zeros(99), 9.0], True),
        (stats.norm(), np.r_[np.zeros(60), np.full(40, 3.3)], True),
    ],
)
def test_a_posterior_far_out_in_its_prior(prior, median, is_far):
    rng, shape = np.random.default_rng(6), np.shape(median)
    subject = subject_of(median + 1e-5 * rng.normal(size=(1, 50, *shape)))
    assert bool(find_conflicts(subject, {"x": prior.rvs((4000, *shape), rng)})) == is_far


def test_the_verdict_on_each_kind_of_run():
    rng = np.random.default_rng(7)
    good = rng.normal(size=(4, 500))

    def verdict(draws, stats=None, **attrs):
        return judge(subject_of(draws, stats, **attrs), [], None, [])

    assert verdict(good, {"energy": good}).passed
    assert "not checked" in verdict(good).headline
    for found, word in [
        (verdict(good + np.arange(4)[:, None]), "R-hat"),
        (verdict(good, {"diverging": good == good.max()}), "divergence"),
        (verdict(good, {"energy": good.cumsum(axis=1)}), "BFMI"),
        (verdict(good, interrupted=True), "interrupted"),
        (verdict(good[:1], sampler="nested", stopped="max_calls"), "max_calls"),
    ]:
        assert found.converged is False
        assert not found.passed
        assert word in str(found)
    approximate = verdict(good[:1], sampler="laplace")
    assert approximate.converged is None
    assert "pg.sample" in approximate.advice[0]


@pytest.mark.parametrize(
    ("count", "apart", "grade", "start"),
    [
        (1, 0, "caution", "The sampler ran well apart from 1 divergence in 4,000 draws"),
        (20, 0, "caution", "Use this fit with care: the sampler had 20 divergences"),
        (1000, 0, "bad", "Do not rely"),
        (1, 1, "bad", "Do not rely"),  # one divergence does not excuse chains that disagree
    ],
)
def test_divergences_are_graded_by_their_share(count, apart, grade, start):
    draws = np.random.default_rng(7).normal(apart * np.arange(4)[:, None], size=(4, 1000))
    diverging = np.arange(4000).reshape(4, 1000) < count
    verdict = judge(subject_of(draws, {"diverging": diverging}), [], None, [])
    assert verdict.headline.startswith(start)
    assert (verdict.grade, verdict.converged) == (grade, False)


def test_the_slowest_of_many_parameters_is_plotted():
    draws = np.random.default_rng(8).normal(size=(2, 100, 500))
    draws[0, :, 321] += 3
    assert "x[321]" in subject_of(draws).plotted


def test_numbers_keep_their_digits():
    values = [0, 3, 0.012345, 12.345, 1234.5678, 2.5e-7, -np.inf]
    texts = ["0", "3", "0.0123", "12.3", "1,235", "2.5e-07", "-inf"]
    assert list(map(words.number, values)) == texts


def test_replicated_counts_have_their_exact_distributions():
    m, zeros = pg.Model(), np.zeros((40, 2), int)
    level = m.latent("level", dist.HalfNormal(5), shape=2)
    m.observe("poisson", dist.Poisson(level), zeros)
    m.observe("spread", dist.NegativeBinomial2(level, level[0]), zeros)
    m.observe("trials", dist.Binomial(9, logits=level - 3), zeros)
    m.observe("single", dist.Poisson(level[0]), 0)
    subject = Subject(m, to_arviz({"posterior": {"level": np.tile([2.0, 5.0], (1, 10, 1))}}))
    found = simulations.replicates(subject, None, 0)
    assert not found.omissions
    assert found.values.pop("single").shape == (1000,)
    mean = np.array([2.0, 5.0])
    exact = {
        "poisson": stats.poisson(mean),
        "spread": stats.nbinom(2, 2 / (2 + mean)),
        "trials": stats.binom(9, stats.logistic.cdf(mean - 3)),
    }
    for name, rows in found.values.items():
        assert rows.shape == (1000, 40, 2)
        for k in range(10):  # four standard errors of a share of 40,000
            np.testing.assert_allclose((rows <= k).mean((0, 1)), exact[name].cdf(k), atol=0.01)


def test_an_imputed_predictor_is_not_checked_as_an_outcome():
    m = pg.Model()
    dose = m.impute("dose", dist.Normal(0, 1), [0.3, np.nan, -1.0])
    m.observe("y", dist.Normal(dose, 1), [0.1, 0.5, -0.7])
    draws = {"dose_missing": np.random.default_rng(0).normal(0.25, 0.7, (1, 100, 1))}
    found = simulations.replicates(Subject(m, to_arviz({"posterior": draws})), None, 0)
    assert list(found.values) == ["y"]
    assert not found.omissions


@pytest.mark.parametrize("name", ["infectious_period", "phi_inv"])
def test_an_epidemic_that_diverges_is_told_to_fix_a_period_that_is_free(name):
    fixed = {"latent_period": 2, "infectious_period": 3, "phi_inv": 0.1}
    priors = fixed | {name: dist.Exponential(1)}
    model = models.seir([1, 2], population=99, kind="incidence", priors=priors, steps_per_day=1)
    posterior = {name: np.random.default_rng(0).exponential(size=(2, 50))}
    idata = to_arviz(
        {"posterior": posterior, "sample_stats": {"diverging": np.ones((2, 50), bool)}}
    )
    verdict = judge(Subject(model, idata), [], None, [])
    assert any("Fix each period" in x for x in verdict.advice) == (name == "infectious_period")


@pytest.mark.parametrize("kind", ["right", "interval"])
def test_censoring_is_not_taken_for_misfit_and_does_not_hide_it(kind):
    rng = np.random.default_rng(5)

    def missed_at(scale):
        times, m = rng.exponential(scale, 400), pg.Model()
        if kind == "right":
            y, flags = np.minimum(times, 1), m.data("censored", (times > 1) * 1.0)
            likelihood = dist.RightCensoredDistribution(dist.Exponential(), flags)
        else:
            y = np.floor(times)
            likelihood = dist.IntervalCensored(dist.Exponential(), m.data("visit", y), y + 1)
        m.observe("y", likelihood, y)
        (check,), _ = check_all(m, {"y": rng.exponential(1, (500, 400))}, 0)
        return {feature.name for feature in check.missed}

    assert not missed_at(1)
    assert "mean" in missed_at(2.5)
