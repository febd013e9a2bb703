import _thread
import itertools
import math
import warnings

import jax
import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import xla
from probgraph.inference.smc import Guide, MarkovProcess, metropolis, resampling
from probgraph.inference.smc.filter_graph import FilterGraph
from probgraph.inference.smc.noise import KeyedStream, use_splitmix
from probgraph.inference.smc.tuning import effective_variance

STEPS, PERSISTENCE, SHOCK, NOISE = 20, 0.8, 0.7, 0.5
Y = np.round(np.sin(np.arange(STEPS)) + np.random.default_rng(0).normal(1, 0.5, STEPS), 2)
Y[[4, 5, 11]] = np.nan
SEEN = ~np.isnan(Y)
LAGS = np.abs(np.subtract.outer(*[np.arange(STEPS)] * 2))
STATES = SHOCK**2 / (1 - PERSISTENCE**2) * PERSISTENCE**LAGS  # the covariance of the path


def best_proposal(rng, state, _, seen):
    y, prior = seen["y"], dist.Normal(PERSISTENCE * state, SHOCK)
    gain = pg.where(pg.isnan(y), 0, SHOCK**2 / (SHOCK**2 + NOISE**2))
    centre = prior.mean + gain * (pg.nan_to_num(y) - 1.0 - prior.mean)
    proposal = dist.Normal(centre, SHOCK * pg.sqrt(1 - gain))
    new = rng.draw(proposal)
    return new, prior.log_prob(new) - proposal.log_prob(new)


def autoregression(guide=None):
    """y = level + x + noise, for a stationary AR(1) x. Everything about it is normal."""
    m = pg.Model(coords={"t": np.arange(STEPS)})
    level, push = m.latent("level", dist.Normal(0, 2)), m.data("push", np.zeros(STEPS), dims="t")
    process = MarkovProcess(
        lambda rng: rng.normal(0, math.sqrt(STATES[0, 0])),
        lambda rng, x, push: rng.normal(PERSISTENCE * x + push, SHOCK),
        inputs=push,
        guide=guide,
    )
    x = m.latent("x", process, dims="t")
    m.observe("y", dist.Normal(m.deterministic("signal", level + x, dims="t"), NOISE), Y, dims="t")
    return m


def given(cross, prior, seen, residual):
    """The mean and covariance of a normal vector, given the `seen` observations."""
    gain = np.linalg.solve(prior[np.ix_(seen, seen)], cross[:, seen].T).T
    return gain @ residual[seen], gain @ cross[:, seen].T


OBSERVATIONS = STATES + NOISE**2 * np.eye(STEPS)
EXACT = stats.multivariate_normal(cov=OBSERVATIONS[np.ix_(SEEN, SEEN)]).logpdf(Y[SEEN] - 1)


@pytest.fixture(scope="module")
def bootstrap():
    return pg.particle_filter(autoregression(), {"level": 1.0}, particles=64, runs=2000, seed=1)


def test_the_likelihood_is_unbiased_even_with_few_particles(bootstrap):
    assert abs(bootstrap.log_likelihood - EXACT) < 4 * bootstrap.log_likelihood_error < 0.08
    # The mean of the logs is not, so the check can tell the two apart.
    assert bootstrap.log_likelihoods.mean() < EXACT - 8 * bootstrap.log_likelihood_error


def test_paths_are_smoothed_and_means_are_filtered(bootstrap):
    mean, explained = given(STATES, OBSERVATIONS, SEEN, Y - 1)
    weights = np.exp(bootstrap.log_likelihoods - EXACT)
    weights /= weights.sum()
    error = np.sqrt(np.diag(STATES - explained) * (weights**2).sum())
    assert (np.abs(weights @ bootstrap.paths - mean) < 4 * error).all()
    so_far = [SEEN & (np.arange(STEPS) <= t) for t in range(STEPS)]
    filtered = [given(STATES, OBSERVATIONS, seen, Y - 1)[0][t] for t, seen in enumerate(so_far)]
    # Each mean rests on over 10 effective particles in each run, and the states' sd is about 1.
    np.testing.assert_allclose(bootstrap.filtered_mean, filtered, atol=4 / math.sqrt(10 * 2000))


@pytest.mark.slow
def test_a_guide_and_its_lookahead_change_the_noise_alone(bootstrap):
    guide = Guide(best_proposal, lookahead=lambda x, _: 3.0 - 0.2 * x**2)
    guided = pg.particle_filter(
        autoregression(guide), {"level": 1}, particles=64, runs=2000, seed=2
    )
    assert abs(guided.log_likelihood - EXACT) < 4 * guided.log_likelihood_error
    assert guided.log_likelihoods.std() < 0.7 * bootstrap.log_likelihoods.std()
    assert guided.filtered_mean is None


@pytest.mark.slow
def test_a_discrete_chain_with_a_factor_and_a_loop_in_its_step_equals_enumeration():
    flip, rates, y = 0.2, np.array([1.0, 4.0]), np.array([0, 1, 5, 3, 0, 6])

    def step(rng, x, _):
        # Each particle takes its own number of tries, and so cannot be drawn with the others.
        tries = pg.while_loop(lambda s: s[1], lambda s: (s[0] + 1, rng.random() < flip), (0, True))
        return pg.where(tries[0] > 1, 1 - x, x)

    m = pg.Model()
    x = m.latent("x", MarkovProcess(0, step, steps=len(y)))
    m.observe("y", dist.Poisson(pg.constant(rates)[x]), y)
    m.factor("tax", -0.1 * np.arange(len(y)) * x)
    paths = np.array(list(itertools.product([0, 1], repeat=len(y))))
    flips = np.diff(paths, prepend=0) != 0
    logs = stats.poisson.logpmf(y, rates[paths]) + np.log(np.where(flips, flip, 1 - flip))
    exact = np.logaddexp.reduce((logs - 0.1 * np.arange(len(y)) * paths).sum(1))
    found = pg.particle_filter(m, particles=100, runs=300, seed=1)
    assert abs(found.log_likelihood - exact) < 4 * found.log_likelihood_error < 0.1
    assert found.log_likelihoods.std() < 0.5


@pytest.mark.slow
def test_vector_observations_with_gaps_equal_the_dense_gaussian():
    # As many steps as entries, so that no axis can be told from time by its length.
    loadings, noise = np.array([[1.0, 0.5, 0.0], [0.0, 1.0, -1.0]]), 0.7 * np.eye(3) + 0.3
    y = np.array([[0.3, np.nan, 1.0], [1.2, 0.4, -0.5], [np.nan, np.nan, 0.2]])
    m = pg.Model()
    x = m.latent("x", MarkovProcess(np.zeros(2), lambda rng, x, _: rng.normal(x), steps=3))
    m.observe("y", dist.MultivariateNormal(x @ loadings + np.ones(3), covariance_matrix=noise), y)
    walk, seen = np.minimum.outer(*[np.arange(1, 4)] * 2), ~np.isnan(y).ravel()
    dense = np.kron(walk, loadings.T @ loadings) + np.kron(np.eye(3), noise)
    exact = stats.multivariate_normal(cov=dense[np.ix_(seen, seen)]).logpdf(y.ravel()[seen] - 1)
    found = pg.particle_filter(m, particles=200, runs=200, seed=1)
    assert abs(found.log_likelihood - exact) < 4 * found.log_likelihood_error < 0.1


def test_systematic_resampling_equals_a_search():
    rng = np.random.default_rng(0)
    with xla.double_precision():
        resample = jax.jit(resampling.systematic, static_argnums=2)
        for _ in range(200):
            weights = (
                rng.gamma(0.3, size=12) * (rng.random(12) < 0.6) + np.eye(12)[rng.integers(12)]
            )
            weights, u = weights / weights.sum(), rng.random()
            expected = np.searchsorted(np.cumsum(weights), (np.arange(12) + u) / 12, "right")
            np.testing.assert_array_equal(resample(weights, u, 12), expected)


@pytest.mark.slow
def test_the_filters_binomial_follows_its_distribution_and_its_streams_are_independent():
    rng, n, p, size = KeyedStream(), pg.scalar(), pg.scalar(), 200_000
    draws = [rng.binomial(n, p, size), rng.random(size), rng.random(size)]
    draw = pg.function([rng.key, n, p], use_splitmix(draws))
    cases = [(1, 0.3), (12, 0.9), (80, 0.5), (81, 0.5), (5e6, 2e-6), (5e6, 1e-5), (1e6, 0.7)]
    for seed, (trials, probability) in enumerate(cases):
        counts, u, v = draw(np.array([0, seed], "uint32"), trials, probability)
        # Spread over its own step of the distribution function, an exact draw is uniform.
        low, high = (
            stats.binom.cdf(k, trials, probability) for k in (counts[::2] - 1, counts[::2])
        )
        assert stats.kstest(low + u[::2] * (high - low), "uniform").pvalue > 1e-3
        for other in v, np.roll(u, 1):
            assert abs(np.corrcoef(u, other)[0, 1]) < 4 / math.sqrt(size)
    for trials, probability in [(0, 0.5), (7, 0), (7, 1)]:
        assert (draw(np.zeros(2, "uint32"), trials, probability)[0] == trials * probability).all()


@pytest.fixture(scope="module")
def doomed():
    """A count that rises by at most 1 a step cannot be 9 at step 2."""
    m = pg.Model()
    probability, scale = (
        m.latent("probability", dist.Beta(2, 2)),
        m.latent("scale", dist.Normal(1, 0.1)),
    )
    x = m.latent("x", MarkovProcess(0, lambda rng, x, _: x + (rng.random() < probability), steps=4))
    m.factor("room", pg.where(x >= np.array([0, 0, 9, 0]), pg.log(scale), -np.inf))
    return m


def test_the_death_of_every_particle_is_reported(doomed):
    with pytest.warns(pg.SamplingWarning, match="died in 3 of 3 runs, at step 2"):
        found = pg.particle_filter(doomed, {"probability": 0.5, "scale": 1}, particles=64, runs=3)
    assert found.log_likelihood == -np.inf
    assert found.died_at.tolist() == [2, 2, 2]
    assert np.isnan(found.paths).all()
    assert np.isfinite(found.filtered_mean).tolist() == [True, True, False, False]
    with pytest.raises(ValueError, match="At step 0 the weight of a particle is NaN"):
        pg.particle_filter(doomed, {"probability": 0.5, "scale": -1}, particles=64, runs=1)


@pytest.mark.slow
def test_a_chain_that_finds_no_start_says_where_the_filter_died(doomed):
    with pytest.raises(ValueError, match=r"no start.*never got past step 2"):
        pg.particle_mcmc(doomed, progress=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": {"scale": 1}}, "needs a value for the latent 'probability'"),
        ({"values": {"scale": 1, "probability": 2}}, "'probability' must be"),
        ({"values": {"x": 1}}, "what the filter finds"),
        ({"particles": 0}, "particles must be at least 1"),
        ({"particles": 10**9}, "Use at most"),
        ({"runs": 0}, "runs must be at least 1"),
    ],
)
def test_bad_arguments_are_named(doomed, options, message):
    with pytest.raises(ValueError, match=message):
        pg.particle_filter(doomed, **options)


def walk(**options):
    m = pg.Model()
    process = MarkovProcess(np.zeros(4), lambda rng, x, _: rng.normal(x), steps=4, **options)
    return m, m.latent("x", process)


@pytest.mark.parametrize(
    "mean",
    [
        lambda x: pg.cumsum(x[:, 0]),
        lambda x: x[::-1, 0],
        lambda x: x[0],
        lambda x: pg.einsum("ta,sa->ts", x, x)[:, 1],
        lambda x: x.T[:, 0],
        lambda x: x[:, 0] - pg.mean(x),
        lambda x: pg.sum(x, 0),
        lambda x: np.ones((4, 4)) @ x[:, 0],
        lambda x: x[np.array([1, 0, 2, 3]), 0],
        lambda x: pg.sum(x + x[:, 0], 1),
    ],
)
def test_observations_that_mix_the_steps_are_refused(mean):
    m, x = walk()
    m.observe("y", dist.Normal(mean(x), 1), np.zeros(4))
    with pytest.raises(ValueError, match=r"Observed 'y'.*that step's state alone"):
        FilterGraph(m)


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="exactly one latent that is a MarkovProcess"):
        pg.particle_mcmc(pg.Model())
    with pytest.raises(TypeError, match="exactly one of steps and inputs"):
        MarkovProcess(0.0, lambda rng, x, _: x)
    with pytest.raises(pg.ShapeError, match="the step makes it"):
        MarkovProcess(0.0, lambda rng, x, _: rng.normal(x, size=2), steps=3)
    with pytest.raises(TypeError, match="A guide must return"):
        FilterGraph(walk(guide=lambda rng, x, *_: x)[0])
    m, x = walk()
    with pytest.raises(ValueError, match=r"fitted by pg\.particle_mcmc"):
        pg.sample(m, progress=False)
    m.latent("z", dist.Normal(x[0, 0], 1))
    with pytest.raises(ValueError, match="'z' depends on the path"):
        FilterGraph(m)


@pytest.fixture(scope="module")
def fit():
    m = autoregression()
    with warnings.catch_warnings(action="error", category=pg.SamplingWarning):
        return m, pg.particle_mcmc(m, 800, chains=2, seed=1, progress=False)


def test_particle_mcmc_finds_the_exact_posterior_of_parameters_and_path(fit):
    cross = np.vstack([np.full(STEPS, 4.0), STATES])
    mean, explained = given(cross, OBSERVATIONS + 4, SEEN, Y)
    sd = np.sqrt(np.append(4, np.diag(STATES)) - np.diag(explained))
    table = pg.summary(fit[1], ["level", "x"])
    assert (np.abs(table["mean"] - mean) < 4 * table["mcse_mean"]).all()
    assert (np.abs(table["sd"] - sd) < 4 * table["mcse_sd"]).all()
    posterior = fit[1]["posterior"]
    np.testing.assert_allclose(posterior["signal"], posterior["level"] + posterior["x"])


@pytest.mark.slow
def test_a_forecast_goes_on_from_each_smoothed_path(fit):
    m, idata = fit
    push = np.append(np.zeros(STEPS), [5.0, 0.0])
    new = pg.sample_predictive(m, idata, data={"push": push}, coords={"t": range(22)}, seed=1)
    x = new["posterior_predictive"]["x"].values
    np.testing.assert_array_equal(x[..., :STEPS], idata["posterior"]["x"])
    shocks = (x[..., STEPS:] - PERSISTENCE * x[..., STEPS - 1 : -1] - push[STEPS:]) / SHOCK
    assert stats.kstest(shocks.ravel(), "norm").pvalue > 1e-3


@pytest.mark.filterwarnings("ignore::probgraph.SamplingWarning")
def test_a_seed_fixes_the_draws_and_ctrl_c_keeps_them(fit, monkeypatch):
    options = {"chains": 2, "seed": 3, "warmup": 40, "thin": 1, "progress": False}
    whole = pg.particle_mcmc(fit[0], 30, threads=2, **options)
    calls, step = itertools.count(), metropolis.step

    def interrupting(state, plan):
        if next(calls) == 2 * (40 + 20):
            _thread.interrupt_main()
        return step(state, plan)

    monkeypatch.setattr(metropolis, "step", interrupting)
    monkeypatch.setattr(metropolis, "CHUNK_SECONDS", 0)
    with pytest.warns(pg.SamplingWarning, match="Interrupted: each chain has 19 of 30"):
        part = pg.particle_mcmc(fit[0], 30, threads=1, **options)
    np.testing.assert_array_equal(part["posterior"]["x"], whole["posterior"]["x"][:, :19])


def test_effective_variance_ignores_a_rare_low_estimate():
    logs = np.random.default_rng(0).normal(-400, 1, 4000)
    # Over seeds the estimate has an sd of about 0.03.
    assert effective_variance(logs) == pytest.approx(1, abs=0.12)
    logs[:20], logs[20:40] = -500, -np.inf
    assert logs[logs > -np.inf].var() > 40
    assert effective_variance(logs) == pytest.approx(1, abs=0.15)
    assert effective_variance(np.full(8, -3.0)) == 0
