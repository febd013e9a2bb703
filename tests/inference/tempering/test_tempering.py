"""`sampler="tempering"`, against evidences and masses that are known exactly."""

import itertools
import math
import shutil
import warnings

import numpy as np
import pytest
import xarray as xr
from scipy import integrate, special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.distributions import constraints
from probgraph.inference.results import convergence
from probgraph.inference.tempering import ladder, peaks
from probgraph.inference.tempering.chain import TemperingBuffer
from probgraph.inference.tempering.evidence import estimate_evidence
from probgraph.inference.tempering.kernel import Counts, TemperingKernel
from tests.inference.checkpoint.cases import STORED, assert_same

slow = pytest.mark.slow(optimised=False)


def temper(model, **options):
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        return pg.sample(model, **{"sampler": "tempering", "seed": 1, "progress": False} | options)


def assert_evidence(idata, exact, max_error=0.25):
    assert idata.attrs["log_evidence_error"] < max_error
    assert abs(idata.attrs["log_evidence"] - exact) < 4 * idata.attrs["log_evidence_error"]


def assert_share(is_in, exact, min_ess=200):
    (ess,) = convergence.bulk_ess(np.asarray(is_in, float)[None])
    assert ess > min_ess
    assert abs(np.mean(is_in) - exact) < 4 * math.sqrt(exact * (1 - exact) / ess)


def normal_means(prior=3.0, y=(1.0, 2.0), noise=0.1):
    m = pg.Model()
    x = m.latent("x", dist.Normal(0, np.full(len(y), prior)))
    m.observe("y", dist.Normal(x, noise), y)
    return m, stats.norm(0, np.hypot(prior, noise)).logpdf(y).sum()


def regression(size=100, rows=200):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, size))
    y = x @ rng.normal(size=size) + rng.normal(size=rows)
    m = pg.Model()
    m.observe("y", dist.Normal(x @ m.latent("b", dist.Normal(0, 1), shape=size), 1), y)
    return m, stats.multivariate_normal(cov=x @ x.T + np.eye(rows)).logpdf(y)


def orthogonal_regression():
    """100 coefficients and 200 rows of an orthogonal design, in the basis of its columns."""
    noise = 200**-0.5
    return normal_means(1.0, np.random.default_rng(0).normal(0, np.hypot(1, noise), 100), noise)


def underflowing_gamma():
    m, y, a = pg.Model(), np.array([3, 5, 4]), 0.001
    m.observe("y", dist.Poisson(m.latent("rate", dist.Gamma(a, a))), y)
    exact = a * np.log(a) - special.gammaln(a) + special.gammaln(a + 12) - (a + 12) * np.log(a + 3)
    return m, exact - special.gammaln(y + 1).sum()


def beta_that_rounds_to_one():
    m = pg.Model()
    m.observe("y", dist.Binomial(10, m.latent("p", dist.Beta(0.05, 0.05))), 10)
    return m, stats.betabinom(10, 0.05, 0.05).logpmf(10)


def heavy_tails():
    m, y = pg.Model(), [5.0, 0.0, 100.0]
    m.observe("y", dist.Normal(m.latent("x", dist.Cauchy(0, 1), shape=3), 0.1), y)
    return m, np.log(special.voigt_profile(y, 0.1, 1)).sum()


def zero_on_most_of_the_prior():
    m = pg.Model()
    m.observe("y", dist.Uniform(0, m.latent("top", dist.Exponential(1))), [1.0, 3.0, 2.0])
    return m, np.log(integrate.quad(lambda t: np.exp(-t) / t**3, 3, 50)[0])


def funnel():
    m, y = pg.Model(), np.array([28, 8, -3, 7, -1, 1, 18, 12.0])
    effects = m.latent("effects", dist.Normal(0, m.latent("tau", dist.HalfCauchy(5))), shape=8)
    m.observe("y", dist.Normal(effects, 0.5), y)

    def joint(tau):
        return stats.halfcauchy(0, 5).pdf(tau) * stats.norm(0, np.hypot(tau, 0.5)).pdf(y).prod()

    return m, np.log(integrate.quad(joint, 0, 300, epsabs=0, points=[5, 20])[0])


def cut_sorted_and_summed():
    """A cut prior, an ordered one, one that depends on a discrete latent, and a factor."""
    m = pg.Model()
    cut = m.latent("cut", dist.Normal(0, 1), support=constraints.greater_than(1.0))
    pair = m.latent("pair", dist.Normal(0, 1), shape=2, support=constraints.ordered_vector)
    x = m.latent("x", dist.Normal(4.0 * m.latent("z", dist.Bernoulli(0.2)), 1))
    m.observe("y", dist.Normal(x, 1), 3.0)
    m.observe("sum", dist.Normal(pair.sum(), 1), 1.0)
    m.factor("tilt", -cut)
    mixed = stats.norm([0, 4], 2**0.5).pdf(3) @ [0.8, 0.2]
    tilt = 0.5 + stats.norm.logsf(2) - stats.norm.logsf(1)
    return m, np.log(mixed) + stats.norm(0, 3**0.5).logpdf(1) + tilt


def gap_in_a_predictor():
    m = pg.Model()
    level = m.latent("level", dist.Normal(0, 1))
    x = m.impute("x", dist.Normal(level, 1), [0.5, np.nan])
    m.observe("y", dist.Normal(x[1], 1), 2.0)
    return m, stats.multivariate_normal(cov=[[2, 1], [1, 3]]).logpdf([0.5, 2.0])


def angle_across_its_cut():
    m = pg.Model()
    m.observe("y", dist.VonMises(m.latent("angle", dist.Uniform(-np.pi, np.pi)), 20), 3.1)
    return m, -np.log(2 * np.pi)


def two_widths(size, width, is_hidden):
    """Two modes of equal mass. If it is hidden, the graph does not show them as components."""
    m = pg.Model()
    x = m.latent("x", dist.Uniform(-10, 10), shape=size)
    wide, narrow = dist.Normal(-3, 1).log_prob(x).sum(), dist.Normal(4, width).log_prob(x).sum()
    hidden = pg.maximum(wide, narrow)
    m.factor("modes", hidden if is_hidden else pg.logaddexp(wide, narrow))
    return m, np.log(2) - size * np.log(20)


@pytest.mark.slow(optimised=False)
@pytest.mark.ci_for("cut_sorted", "gamma")
@pytest.mark.parametrize(
    "make",
    [
        underflowing_gamma,
        beta_that_rounds_to_one,
        heavy_tails,
        zero_on_most_of_the_prior,
        funnel,
        cut_sorted_and_summed,
        gap_in_a_predictor,
        angle_across_its_cut,
    ],
)
def test_the_evidence_is_exact(make):
    model, exact = make()
    assert_evidence(temper(model), exact)


@slow
def test_a_vague_prior_gets_more_rungs_and_the_right_posterior():
    (model, exact), narrow = normal_means(1e6), temper(normal_means()[0])
    idata = temper(model)
    assert_evidence(idata, exact)
    assert idata.attrs["rungs"] > 3 * narrow.attrs["rungs"]
    assert idata.attrs["swap_rates"].min() > 0.35
    assert_share(idata["posterior"]["x"].values[..., 0] < 0.9, stats.norm.cdf(-1))


@pytest.mark.long
def test_swaps_alone_give_equal_mass_to_the_labelings_of_a_mixture():
    y, m = np.random.default_rng(0).normal(np.repeat([-4, 0, 4], 20)), pg.Model()
    means = m.latent("means", dist.Normal(0, 5), shape=3)
    labels = m.latent("labels", dist.Categorical(np.ones(3) / 3), shape=len(y))
    m.observe("y", dist.Normal(means[labels], 1), y)
    orders = np.argsort(temper(m, mode_starts=0, var_names=["means"])["posterior"]["means"].values)
    for order in itertools.permutations(range(3)):
        assert_share((orders == order).all(axis=-1), 1 / 6)


@slow
def test_swaps_alone_reach_a_narrow_mode_far_from_every_start():
    """Its curvature is 100 times that of the other, with which it shares each rung's metric."""
    model, exact = two_widths(2, 0.1, is_hidden=True)
    idata = temper(model, draws=8000, mode_starts=0, init={"x": [-3.0, -3.0]})
    x = idata["posterior"]["x"].values[..., 0]
    assert_share(x > 2, 0.5, min_ess=50)
    assert_share(abs(x - np.where(x > 2, 4, -3)) < np.where(x > 2, 0.1, 1), 0.6827)
    assert_evidence(idata, exact)


@pytest.mark.long
def test_jumps_bring_in_a_mode_that_the_hot_rungs_never_hold():
    model, exact = two_widths(10, 0.3, is_hidden=False)
    idata = temper(model)
    assert_share(idata["posterior"]["x"].values[..., 0] > 2, 0.5)
    assert_evidence(idata, exact)


@pytest.mark.long
def test_the_evidence_of_a_regression_in_100_dimensions():
    model, exact = regression()
    idata = temper(model, draws=200, warmup=200)
    assert_evidence(idata, exact, max_error=0.4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (orthogonal_regression, {"draws": 150, "warmup": 100}),
        (lambda: two_widths(2, 0.3, is_hidden=True), {"mode_starts": 0}),
        (underflowing_gamma, {}),
    ],
)
def test_the_scatter_over_seeds_is_the_quoted_error(make, options):
    model, exact = make()
    runs = [temper(model, seed=seed, **options).attrs for seed in range(30)]
    misses = np.array([x["log_evidence"] - exact for x in runs])
    error = np.mean([x["log_evidence_error"] for x in runs])
    assert 0.7 < np.sqrt(np.mean(misses**2)) / error < 1.4
    assert abs(misses.mean()) < 4 * error / np.sqrt(30)


@slow
def test_draws_depend_on_neither_threads_nor_interruptions(tmp_path, monkeypatch):
    model, path, options = normal_means()[0], tmp_path / "run.npz", {"draws": 60, "warmup": 60}
    whole, append, taken = temper(model, threads=2, **options), TemperingBuffer.append, []

    def interrupt(self, records, rungs):
        append(self, records, rungs)
        taken.append(len(records.positions))
        if len(taken) % 9 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(TemperingKernel, "block", property(lambda _: 5, lambda *_: None), False)
    monkeypatch.setattr(TemperingBuffer, "append", interrupt)
    lengths = []
    while not lengths or lengths[-1] < 60:
        try:
            resumed = temper(model, threads=1, checkpoint=path, **options)
            lengths.append(resumed["posterior"].sizes["draw"])
        except KeyboardInterrupt:
            lengths.append(0)
    assert lengths[0] == 0
    assert any(0 < length < 60 for length in lengths)
    monkeypatch.undo()
    assert_same(temper(model, checkpoint=path, **options), whole)
    assert_same(
        temper(model, checkpoint=path, draws=30, warmup=60), temper(model, draws=30, warmup=60)
    )
    with pytest.raises(pg.CheckpointError, match="another model"):
        temper(normal_means(prior=3.1)[0], checkpoint=path, **options)


@slow
@pytest.mark.filterwarnings("ignore:.*another machine or release:RuntimeWarning")
def test_a_stored_run_keeps_its_draws_and_goes_on(tmp_path):
    """The early file is from a round of warm-up after the search for peaks."""
    (model, exact), options = two_widths(2, 0.3, is_hidden=True), {"chains": 2, "warmup": 120}
    early, finished = (
        shutil.copy(STORED / "v3" / f"tempering-{x}.npz", tmp_path) for x in ("early", "finished")
    )
    found = temper(model, draws=10, checkpoint=finished, **options)
    assert found.attrs["log_evidence"] == pytest.approx(-4.715967714479467, rel=1e-9)
    assert_evidence(temper(model, checkpoint=early, **options), exact)


@slow
def test_few_round_trips_give_a_warning_and_target_ess_extends_the_run():
    model, _ = normal_means()
    with pytest.warns(pg.SamplingWarning) as caught:
        pg.sample(model, 4, sampler="tempering", seed=1, progress=False)
    texts = " ".join(str(x.message) for x in caught)
    assert "round trips were made" in texts
    assert "no estimate of the evidence" in texts
    with warnings.catch_warnings(action="error", category=pg.SamplingWarning):
        idata = pg.sample(model, 50, sampler="tempering", seed=1, progress=False, target_ess=2000)
    assert pg.summary(idata)["ess_bulk"].min() >= 2000


@slow
def test_a_saved_result_is_compared_with_a_nested_one(tmp_path):
    (model, exact), (other, other_exact) = normal_means(), normal_means(prior=30.0)
    temper(model).to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as saved:
        nested = pg.nested_sample(other, seed=1, progress=False)
        row = pg.compare_evidence({"wide": nested, "narrow": saved}).loc["wide"]
        assert abs(row.log_bayes_factor - other_exact + exact) < 4 * row.log_bayes_factor_error
        with pytest.raises(ValueError, match="observe different data"):
            pg.compare_evidence({"a": saved, "b": temper(normal_means(y=(1.0, 3.0))[0])})
    with pytest.raises(ValueError, match="has no evidence"):
        pg.compare_evidence({"short": temper(model, draws=4)})


def test_an_improper_prior_is_refused_by_name():
    m = pg.Model()
    m.observe("y", dist.Normal(m.latent("level", dist.Flat()), 1), 0.0)
    with pytest.raises(ValueError, match=r"(?s)Latent 'level'.*improper"):
        temper(m)


@pytest.mark.parametrize(
    "option",
    [{"step_size": 0.1}, {"leapfrog_steps": 3}, {"chain_method": "vectorized"}, {"superchains": 2}],
)
def test_an_option_with_no_meaning_is_refused(option):
    with pytest.raises(ValueError, match="sampler='tempering'"):
        temper(normal_means()[0], **option)


def normal_log_likelihoods(betas, noise):
    """Of -50 x^2 under a unit normal prior, whose evidence is 101^-1/2."""
    return -50 * noise**2 / (1 + 100 * betas)


def test_the_ladder_settles_at_equal_rates_of_rejection():
    rng, betas = np.random.default_rng(0), np.array([0.0, 1.0])
    for _ in range(5):
        values = normal_log_likelihoods(1e6 * betas, rng.normal(size=(4000, len(betas)))) * 1e6
        rejections = ladder.rejection_rates(betas, values)
        betas = ladder.place_rungs(betas, rejections, values[:, 0]).betas
    assert 0.35 < rejections.min() < rejections.max() < 0.55
    assert (betas[0], betas[-1]) == (0, 1)


def test_the_error_holds_autocorrelation_and_dependence_between_rungs():
    rng, betas = np.random.default_rng(0), (101 ** np.linspace(0, 1, 9) - 1) / 100
    counts, found = Counts(*np.ones((4, 4, 500))), []
    for _ in range(100):  # each number lasts for 5 draws, and serves every rung
        noise = rng.normal(size=(4, 100, 1, 1)).repeat(5, axis=1)
        found.append(estimate_evidence(betas, normal_log_likelihoods(betas, noise), counts))
    estimates, errors = np.array(found).T
    assert abs(estimates.mean() + np.log(101) / 2) < 4 * errors.mean() / 10
    assert 0.75 < estimates.std() / errors.mean() < 1.25


def test_peaks_are_weighed_and_one_with_no_draws_is_counted():
    centres, widths = np.array([[-3.0], [4.0]]), np.array([[1.0], [0.1]])

    def evaluate(_, rows):
        z = (rows[:, None] - centres) / widths
        logs = np.log([0.8, 0.2]) - (z**2 / 2 + np.log(widths)).sum(axis=-1)
        shares = special.softmax(logs, axis=1)[..., None]
        return special.logsumexp(logs, axis=1), -(shares * z / widths).sum(axis=1)

    starts = np.array([[-2.0, -2.0], [-5.0, 0.0], [4.2, 3.9]])
    wide, narrow = found = peaks.find_peaks(evaluate, 0, starts, np.random.default_rng(0))
    assert wide.log_mass - narrow.log_mass == pytest.approx(np.log(4), abs=1e-3)
    assert [peaks.count_missed(found, rows) for rows in (starts, starts[:2])] == [0, 1]
