"""Simulation-based calibration: its test of ranks, its bookkeeping, and NUTS under it."""

import itertools

import numpy as np
import pytest
from scipy import signal, special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.calibration.result import EcdfTest

LEVEL = 0.001
EFFECTS = ["integrate_effects", "whiten_effects"]  # which would take the place of centring
X = np.random.default_rng(0).normal(size=(20, 2))
ERRORS = np.array([0.2, 0.5, 1.0, 1.0, 2.0, 4.0])


def test_the_p_value_and_the_band_are_exact():
    probabilities, count = np.array([0.4, 0.4, 0.1, 0.1]), 6
    test = EcdfTest(probabilities, count)
    samples = np.array(list(itertools.combinations_with_replacement(range(4), count)))
    tallies = np.array([np.bincount(sample, minlength=4) for sample in samples])
    masses, totals = stats.multinomial.pmf(tallies, count, probabilities), tallies.cumsum(1)[:, :-1]
    null = stats.binom(count, probabilities.cumsum()[:-1])
    tails = np.minimum(null.cdf(totals), null.sf(totals - 1)).min(1)
    exact = (tails <= tails[:, None] * (1 + 1e-9)) @ masses
    np.testing.assert_allclose([test.p_value(sample) for sample in samples], exact, rtol=1e-9)
    low, high = test.band(0.1)
    np.testing.assert_array_equal(((low <= totals) & (totals <= high)).all(1), exact > 0.1)


def one_normal(rng):
    """x ~ N(0, 1) and y ~ N(x, 1), beside a coin and a constant, whose ranks are full of ties."""
    x = rng.normal()
    return {"x": x, "coin": rng.random() < 0.1, "fixed": [0.3, 0.0]}, rng.normal(x)


def by_formula(y, draws, seed, shift=0.0, width=1.0, memory=0.0):
    rng = np.random.default_rng(seed)
    noise = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=draws + 500))
    return {
        "x": (y / 2 + (shift + width * noise[None, 500:]) / np.sqrt(2)),
        "coin": rng.random((1, draws)) < 0.1,
        "fixed": np.tile([0.1 + 0.2, 0.0], (1, draws, 1)),
    }


def calibrated(simulations=200, fit=by_formula, **options):
    options = {"draws": 19, "seed": 1, "level": LEVEL, "progress": False} | options
    return pg.calibrate(simulations=simulations, simulate=one_normal, fit=fit, **options)


def test_exact_draws_pass_despite_ties_and_autocorrelation():
    result = calibrated(150, memory=0.97)
    assert result.passed
    assert list(result.ranks) == ["x", "coin", "fixed[0]", "fixed[1]"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"shift": 0.6}, "high"),
        ({"shift": -3.0}, "low"),
        ({"width": 0.5}, "narrow"),
        ({"width": 2.0}, "wide"),
    ],
)
def test_a_wrong_posterior_fails_and_is_described(fault, words):
    result = calibrated(**fault)
    assert result.verdict == "failed"
    assert f"x: the posterior is too {words}" in str(result)
    assert "coin" not in str(result)


def test_the_plot_shows_ranks_leaving_their_band():
    import matplotlib.pyplot as plt

    figure = calibrated(100, shift=1.0).plot(["x", "coin"])
    plt.close(figure)
    for axes, is_inside in zip(figure.axes, [False, True]):
        band = axes.collections[0].get_paths()[0].vertices[:, 1]
        assert (axes.lines[0].get_ydata().max() <= band.max()) == is_inside


def test_failures_and_poor_fits_are_reported():
    def fragile(y, draws, seed):
        if y > 1.5:
            raise ValueError("too large")
        found = by_formula(y, draws, seed)
        drift = np.sort(found["x"]) if y > 1 else found["x"]
        return found | {"x": drift * np.nan if y < -2 else drift}

    with pytest.warns(pg.SamplingWarning, match="of 60 simulations failed"):
        result = calibrated(60, fragile)
    ys = np.array([one_normal(rng)[1] for rng in np.random.default_rng(1).spawn(60)])
    assert list(result.failures) == np.flatnonzero((ys > 1.5) | (ys < -2)).tolist()
    assert list(result.doubts) == np.flatnonzero((ys > 1) & (ys <= 1.5)).tolist()
    assert len(result.ranks["x"]) == 60 - len(result.failures)
    assert result.verdict == "inconclusive"
    for words in ("too large", "some draws are NaN", "effective sample size stayed below 19"):
        assert words in str(result)


def test_ctrl_c_keeps_the_simulations_so_far():
    calls = itertools.count()

    def interrupted(y, draws, seed):
        if next(calls) == 12:
            raise KeyboardInterrupt
        return by_formula(y, draws, seed)

    with pytest.warns(pg.SamplingWarning, match="Interrupted"):
        result = calibrated(fit=interrupted)
    np.testing.assert_equal(result.ranks, calibrated(result.simulations).ranks)


def location(y=(0, 0, 0), scale=1.0):
    m = pg.Model()
    m.observe("y", dist.Normal(m.latent("x", dist.Normal(0, 1)), scale), y)
    return m


def test_mistakes_end_the_run():
    with pytest.raises(ValueError, match=r"Every simulation failed.*division"):
        calibrated(fit=lambda y, draws, seed: 1 / 0)
    with pytest.raises(TypeError, match="fit must return 'x' in the shape"):
        calibrated(fit=lambda y, draws, seed: {"x": np.arange(draws)})
    with pytest.raises(TypeError, match="has no argument 'tune'"):
        pg.calibrate(location(), tune=10)
    with pytest.raises(TypeError, match=r"the observed 'y' in the shape \(3,\)"):
        pg.calibrate(location(), simulate=lambda rng: ({"x": 0}, {"y": 0}), fit=1, progress=False)
    with pytest.raises(ValueError, match="simulations must be at least 2"):
        calibrated(0)
    m = location()
    m.factor("penalty", -(m["x"] ** 2))
    with pytest.raises(ValueError, match="no account of factor 'penalty'"):
        pg.calibrate(m)


def test_the_log_likelihood_exposes_a_fit_that_ignores_the_data():
    def prior_only(model, draws, seed):
        return {"x": np.random.default_rng(seed).normal(size=(2, draws))}

    result = pg.calibrate(location(), 100, draws=19, seed=1, fit=prior_only, progress=False)
    assert result.p_values["x"] > LEVEL > result.p_values["log likelihood"]


@pytest.mark.slow(optimised=False)
def test_only_the_first_fit_compiles(compiled):
    """Whole numbers as data, a gap, a discrete latent, and rows that the rules would reduce."""
    m = pg.Model(coords={"column": ["a", "b"]})
    beta, on = m.latent("beta", dist.Normal(), dims="column"), m.latent("on", dist.Bernoulli(0.3))
    m.observe("y", dist.Normal(np.tile(X, (2, 1)) @ beta, 1), np.zeros(40, int))
    m.observe("z", dist.Normal(2 * on, 1), [1, np.nan])
    assert "sufficient_statistics" in m.explain()
    result = pg.calibrate(m, 30, draws=19, seed=1, level=LEVEL, progress=False)
    assert result.passed
    assert list(result.ranks) == ["beta[a]", "beta[b]", "on", "log likelihood"]
    assert len(compiled) == 4  # the prior, the kernel, the latents of a position, the quantities


def regression():
    def simulate(rng):
        truth = {"beta": rng.normal(size=2), "sigma": rng.lognormal(0, 0.5)}
        return truth, {"y": rng.normal(X @ truth["beta"], truth["sigma"])}

    m = pg.Model()
    beta = m.latent("beta", dist.Normal(0, 1), shape=2)
    m.observe("y", dist.Normal(X @ beta, m.latent("sigma", dist.LogNormal(0, 0.5))), np.zeros(20))
    return m, simulate


def logistic():
    def simulate(rng):
        beta = rng.normal(0, 2, size=2)
        return {"beta": beta}, {"y": rng.binomial(1, special.expit(X @ beta))}

    m = pg.Model()
    beta = m.latent("beta", dist.Normal(0, 2), shape=2)
    m.observe("y", dist.Bernoulli(logits=X @ beta), np.zeros(20, bool))
    return m, simulate


def hierarchical():
    """Written centred. The best centring differs between groups, and from fit to fit."""

    def simulate(rng):
        mu, tau = rng.normal(0, 2), abs(rng.normal())
        theta = rng.normal(mu, tau, len(ERRORS))
        return {"mu": mu, "tau": tau, "theta": theta}, {"y": rng.normal(theta, ERRORS)}

    m = pg.Model()
    prior = dist.Normal(m.latent("mu", dist.Normal(0, 2)), m.latent("tau", dist.HalfNormal(1)))
    m.observe("y", dist.Normal(m.latent("theta", prior, shape=len(ERRORS)), ERRORS), np.zeros(6))
    assert "Centring is chosen" in m.explain(disable_rules=EFFECTS)
    return m, simulate


@pytest.mark.slow
@pytest.mark.long_for("hierarchical")
@pytest.mark.parametrize("build", [regression, logistic, hierarchical])
def test_nuts_is_calibrated_on_data_from_numpy(build):
    m, simulate = build()
    options = {"draws": 19, "seed": 1, "level": LEVEL, "progress": False}
    result = pg.calibrate(m, 150, simulate=simulate, disable_rules=EFFECTS, **options)
    assert result.passed


@pytest.mark.slow
def test_a_wrong_model_is_detected():
    options = {"draws": 19, "seed": 1, "level": LEVEL, "progress": False}
    result = pg.calibrate(location(scale=0.5), 100, simulate=location(), **options)
    assert "x: the posterior is too narrow" in str(result)


@pytest.mark.slow
def test_another_fit_gets_the_model_with_new_data_and_the_same_gaps():
    m, seen = pg.Model(), []
    series = dist.MultivariateStudentT(5, m.latent("x", dist.Normal(0, 1)), np.eye(3))
    m.observe("y", series, [0, np.nan, 1])

    def fit(model, **options):
        idata = pg.sample(model, **options, progress=False)
        seen.append(tuple(idata["observed_data"]["y"].values))
        return idata

    result = pg.calibrate(m, 30, draws=19, seed=1, level=LEVEL, fit=fit, chains=1, progress=False)
    assert result.passed
    assert list(result.ranks) == ["x", "y_missing[1]", "log likelihood"]
    assert len({y[0] for y in seen}) == 30
    assert np.isnan(seen).all(0).tolist() == [False, True, False]
