"""Exact refits through ArviZ's sampling wrapper, against closed forms and against PSIS-LOO."""

import itertools

import arviz as az
import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.inference_data import is_legacy, to_arviz
from probgraph.ppl.holdout import Holdout
from probgraph.ppl.spec.model_spec import outcomes

pytestmark = [
    pytest.mark.filterwarnings("ignore:reloo is an experimental"),
    pytest.mark.filterwarnings("ignore:Estimated shape parameter"),
]

Y = np.array([0.3, -0.8, np.nan, 1.9, 1.1, -0.2])
T = np.arange(6)
KERNEL = np.exp(-((T[:, None] - T) ** 2) / 4)
MOVES = np.array([[0.9, 0.1], [0.3, 0.7]])


def gaussian(covariance):
    def log_marginal(s, seen):
        return stats.multivariate_normal(cov=covariance(s)[np.ix_(seen, seen)]).logpdf(Y[seen])

    return log_marginal


def hidden_markov(s, seen):
    paths = np.array([*itertools.product([0, 1], repeat=6)])
    log_prior = np.log(0.5 * MOVES[paths[:, :-1], paths[:, 1:]].prod(1))
    return special.logsumexp(log_prior + stats.norm(paths, s).logpdf(Y)[:, seen].sum(1))


def ar_covariance(s):
    root = np.tril(0.6 ** (T[:, None] - T)) * [1, s, s, s, s, s]
    return root @ root.T


# A distribution given its scale, and the log density of some of its entries.
SERIES = {
    "rows": (lambda s: dist.Normal(0, s), gaussian(lambda s: s**2 * np.eye(6))),
    "gp": (
        lambda s: dist.MultivariateNormal(np.zeros(6), KERNEL + s**2 * np.eye(6)),
        gaussian(lambda s: KERNEL + s**2 * np.eye(6)),
    ),
    "walk": (
        lambda s: dist.GaussianRandomWalk(s, 6),
        gaussian(lambda s: s**2 * (np.minimum.outer(T, T) + 1)),
    ),
    "ar": (
        lambda s: dist.AR([0.6], s, steps=5, init_dist=dist.Normal(0, 1)),
        gaussian(ar_covariance),
    ),
    "kalman": (
        lambda s: dist.LinearGaussianStateSpace([[1]], [[1]], [[1]], s**2 * np.eye(1), 0, [[1]], 6),
        gaussian(lambda s: np.minimum.outer(T, T) + 1 + s**2 * np.eye(6)),
    ),
    "hmm": (
        lambda s: dist.HiddenMarkovModel([0.5, 0.5], MOVES, dist.Normal([0, 1], s), 6),
        hidden_markov,
    ),
}


def fit_of(**draws):
    return to_arviz({"posterior": {name: np.array([x]) for name, x in draws.items()}})


def scores(wrapper, positions, refit):
    _, excluded = wrapper.sel_observations(positions)
    return wrapper.log_likelihood__i(excluded, refit).to_numpy()[0]


@pytest.mark.quick_for("rows", "gp")
@pytest.mark.parametrize("family", SERIES)
def test_held_out_entries_are_marginalised_and_scored_given_the_kept_ones(family):
    distribution, log_marginal = SERIES[family]
    m = pg.Model()
    s = m.latent("s", dist.Uniform(0.5, 1.5))
    m.observe("y", distribution(s), Y[:, None] if family == "kalman" else Y)
    held_out, entries, kept = [3, 1, 2], [4, 1, 3], [0, 5]  # the gap has no position

    without = Holdout(m, *outcomes(m), ~np.isnan(Y)).model_without(np.array(held_out))
    assert without.log_density({"s": 0.7}) == pytest.approx(log_marginal(0.7, kept))

    fit = fit_of(s=[0.7, 1.2])
    expected = [
        [log_marginal(s, [*kept, i]) - log_marginal(s, kept) for i in entries] for s in (0.7, 1.2)
    ]
    np.testing.assert_allclose(scores(pg.SamplingWrapper(m, fit), held_out, fit), expected)


def test_a_family_without_marginals_holds_out_one_entry_at_a_time():
    y, m = np.nan_to_num(Y), pg.Model()
    s = m.latent("s", dist.Uniform(0.5, 1.5))
    m.observe("y", dist.MultivariateStudentT(4, np.zeros(6), s * np.linalg.cholesky(KERNEL)), y)
    holdout, rest = Holdout(m, *outcomes(m), np.ones(6, bool)), T != 3
    exact = stats.multivariate_t(shape=0.49 * KERNEL[np.ix_(rest, rest)], df=4).logpdf(y[rest])
    assert holdout.model_without(np.array([3])).log_density({"s": 0.7}) == pytest.approx(exact)
    with pytest.raises(ValueError, match="Several entries of 'y' cannot be held out"):
        holdout.model_without(np.array([1, 3]))
    m.observe("x", dist.AR([0.5], s, steps=5, init_dist=dist.Laplace(0, 1)), y)
    with pytest.raises(ValueError, match="needs a normal init_dist"):
        pg.SamplingWrapper(m, fit_of(s=[1.0]), var_name="x")


@pytest.mark.parametrize("is_shared", [False, True])
def test_held_out_rows_do_not_leak_through_a_shared_discrete_latent(is_shared):
    y, m = np.array([0.1, 2.2, 1.7, -0.4]), pg.Model()
    s = m.latent("s", dist.HalfNormal(1))
    z = m.latent("z", dist.Bernoulli(0.3), shape=4)
    m.observe("y", dist.Normal(2 * z[[0, 0, 1, 1] if is_shared else [3, 2, 1, 0]], s), y)
    fit = fit_of(s=[1.0], z=[[0, 0, 0, 0]])
    given = stats.norm([[0], [2]]).logpdf(y[:2])
    expected = given[0] if is_shared else special.logsumexp(given, 0, b=[[0.7], [0.3]])
    np.testing.assert_allclose(scores(pg.SamplingWrapper(m, fit), [0, 1], fit)[0], expected)


@pytest.mark.slow(optimised=False)
def test_held_out_rows_do_not_leak_through_a_chain():
    y, m = np.array([0.1, 2.2, 1.7, -0.4]), pg.Model()
    s = m.latent("s", dist.HalfNormal(1))
    z = m.latent("z", dist.Bernoulli(0.3), shape=4)
    m.factor("stays", 2.0 * (z[1:] == z[:-1]))
    m.observe("y", dist.Normal(2 * z, s), y)
    wrapper = pg.SamplingWrapper(m, fit := fit_of(s=[1.0], z=[[0, 1, 0, 0]]))
    np.testing.assert_allclose(scores(wrapper, [0, 1], fit)[0], stats.norm([0, 2]).logpdf(y[:2]))
    refitted = Holdout(m, outcomes(m)[0], np.ones(4, bool)).model_without(np.array([1]))
    assert "along a chain" in refitted.explain()


def test_what_cannot_be_held_out_is_refused():
    m, fit = pg.Model(), fit_of(mu=[0.0], v_missing=[[0.0]])
    mu = m.latent("mu", dist.Normal())
    dose = m.observe("dose", dist.Normal(mu, 1), [1.0, 2.0])
    m.observe("y", dist.Normal(mu * dose, 1), [1.0, 2.0])
    pairs = dist.MultivariateStudentT(4, mu * np.ones(2), np.eye(2))
    m.observe("v", pairs, [[0, 1], [np.nan, 1], [2, 3]])
    with pytest.raises(ValueError, match="var_name must be one of 'dose', 'y', 'v'"):
        pg.SamplingWrapper(m, fit)
    with pytest.raises(ValueError, match="observed 'dose' can be held out, since observed 'y'"):
        pg.SamplingWrapper(m, fit, var_name="dose")
    with pytest.raises(TypeError, match="checkpoint has no meaning"):
        pg.SamplingWrapper(m, fit, var_name="y", checkpoint="run.npz")
    with pytest.raises(ValueError, match="part of the latent 'v_missing'"):
        Holdout(m, outcomes(m)[2], np.ones(3, bool)).kept(np.array([1]))


def pointwise(loo):
    return (loo.loo_i if is_legacy() else loo.elpd_i).to_numpy().ravel()


def refit_all(wrapper):
    threshold = {"k_thresh" if is_legacy() else "k_threshold": -np.inf}
    return pointwise(az.reloo(wrapper, **threshold))


def estimate(wrapper, held_out):
    """The elpd of each held-out observation by a refit, and its Monte Carlo error."""
    kept, excluded = wrapper.sel_observations(held_out)
    density = np.exp(wrapper.log_likelihood__i(excluded, wrapper.sample(kept))).rename("p")
    table = pg.summary(density)
    return np.log(table["mean"].to_numpy()), (table["mcse_mean"] / table["mean"]).to_numpy()


@pytest.mark.slow(optimised=False)
def test_refits_of_a_table_match_the_closed_form_and_compile_once(compiled):
    """A gap, labels, a second outcome that stays in, and rows that the rules would reduce."""
    y = np.random.default_rng(0).normal([-1, 1], 1, (20, 2))
    y[4, 1], y[7, 0], other = np.nan, 4.0, np.array([0.5, 0.0])
    m = pg.Model(coords={"day": range(100, 120), "site": ["a", "b"]})
    mu = m.latent("mu", dist.Normal(0, 1), dims="site")
    m.observe("y", dist.Normal(mu, 1), y, dims=("day", "site"))
    m.observe("other", dist.Normal(mu, 1), other, dims="site")
    assert "sufficient_statistics" in m.explain()
    idata = pg.sample(m, 600, chains=2, seed=1, target_accept=0.9, progress=False)
    wrapper, present = pg.SamplingWrapper(m, idata, var_name="y"), np.flatnonzero(~np.isnan(y))
    assert "log_likelihood" not in idata

    def exact(held_out):
        rest = y.copy()
        rest.flat[present[held_out]] = np.nan
        precision = 2 + np.isfinite(rest).sum(0)
        mean = (other + np.nansum(rest, 0)) / precision
        return stats.norm(mean, np.sqrt(1 + 1 / precision)).logpdf(y).flat[present[held_out]]

    folds = [[13], [0, 1, 2], range(0, 39, 2), range(39)]
    for number, held_out in enumerate(map(list, folds)):
        elpd, error = estimate(wrapper, held_out)
        assert (abs(elpd - exact(held_out)) < 4.5 * error).all()
        if not number:
            assert compiled
            compiled.clear()
    assert not compiled

    first, again = wrapper.sample([13]), wrapper.sample([13])
    np.testing.assert_array_equal(first["posterior"]["mu"], again["posterior"]["mu"])
    assert (first["posterior"]["mu"].shape, first.attrs["target_accept"]) == ((2, 600, 2), 0.9)
    if not is_legacy():
        halves = np.arange(39) // 20
        found = az.loo_kfold(wrapper.flat, wrapper, folds=halves, pointwise=True)
        expected = [estimate(wrapper, np.flatnonzero(halves == k))[0] for k in (0, 1)]
        np.testing.assert_allclose(found.elpd_i, np.concatenate(expected))


@pytest.mark.slow(optimised=False)
def test_reloo_refits_each_cell_of_a_table():
    y = np.array([[0.0, 1.0, 3.0], [-1.0, 0.5, 2.0]])
    m = pg.Model(coords={"day": [7, 3], "site": ["b", "c", "a"]})
    m.observe("y", dist.Normal(m.latent("mu", dist.Normal()), 1), y, dims=("day", "site"))
    idata = pg.sample(m, chains=2, seed=1, log_likelihood=True, progress=False)
    wrapper = pg.SamplingWrapper(m, idata)
    elpd, error = np.concatenate([estimate(wrapper, [i]) for i in range(6)], 1)
    exact = stats.norm((y.sum() - y) / 6, np.sqrt(7 / 6)).logpdf(y).ravel()
    assert (abs(elpd - exact) < 4 * error).all()
    np.testing.assert_allclose(refit_all(wrapper), elpd)
    if is_legacy():
        with pytest.raises(ValueError, match="cannot refit the cells of a table"):
            az.reloo(wrapper, az.loo(idata, pointwise=True), k_thresh=-np.inf)


# Each model has one parameter, so that quadrature over a grid gives its exact LOO. They return the
# model, the log prior on the grid, and the log density of any subset of the data there.


def mixture():
    rng, grid = np.random.default_rng(1), np.linspace(0, 8, 801)
    y = rng.normal(3 * (rng.random(20) < 0.4))
    m = pg.Model()
    mu = m.latent("mu", dist.Gamma(9, 3))
    m.observe("y", dist.Normal(mu * m.latent("z", dist.Bernoulli(0.4), shape=20), 1), y)
    terms = np.log(0.6 * stats.norm.pdf(y) + 0.4 * stats.norm.pdf(y, grid[:, None]))
    return m, stats.gamma(9, scale=1 / 3).logpdf(grid), lambda seen: terms[:, seen].sum(1)


def gaussian_process():
    x, grid = np.arange(12.0), np.linspace(0.02, 2, 200)
    y = np.sin(x) + np.random.default_rng(1).normal(0, 0.3, 12)
    kernel = np.exp(-((x[:, None] - x) ** 2) / 4)
    m = pg.Model()
    noise = m.latent("noise", dist.LogNormal(-1, 0.3))
    m.observe("y", dist.MultivariateNormal(np.zeros(12), kernel + noise**2 * np.eye(12)), y)

    def log_marginal(seen):
        values, vectors = np.linalg.eigh(kernel[np.ix_(seen, seen)])
        return stats.norm(0, np.sqrt(values + grid[:, None] ** 2)).logpdf(y[seen] @ vectors).sum(1)

    return m, stats.lognorm(0.3, scale=np.exp(-1)).logpdf(grid), log_marginal


def row_effects():
    rng, grid, effect = np.random.default_rng(1), np.linspace(0, 5, 201), np.linspace(-5, 10, 601)
    y = rng.poisson(np.exp(rng.normal(2.5, 1, 20)))
    m = pg.Model()
    mu = m.latent("mu", dist.Normal(2, 1))
    m.observe("y", dist.Poisson(pg.exp(m.latent("effect", dist.Normal(mu, 1), shape=20))), y)
    weights = stats.norm(grid[:, None]).pdf(effect) * (effect[1] - effect[0])
    terms = np.log(weights @ stats.poisson(np.exp(effect[:, None])).pmf(y))
    return m, stats.norm(2).logpdf(grid), lambda seen: terms[:, seen].sum(1)


@pytest.mark.slow
@pytest.mark.parametrize("case", [mixture, gaussian_process, row_effects])
def test_loo_agrees_with_exact_refits(case, compiled):
    m, log_prior, log_marginal = case()
    idata = pg.sample(m, chains=2, seed=1, log_likelihood=True, progress=False)
    loo, wrapper = az.loo(idata, pointwise=True), pg.SamplingWrapper(m, idata)
    rows = np.arange(len(pointwise(loo)))
    assert loo.pareto_k.max() < 0.7

    def exact(held_out):
        kept = np.delete(rows, held_out)
        subsets = [kept, *([*kept, i] for i in held_out)]
        evidence = np.array([special.logsumexp(log_prior + log_marginal(x)) for x in subsets])
        return evidence[1:] - evidence[0]

    # LOO is the harmonic mean of the terms, up to its smoothing.
    table = pg.summary(np.exp(-idata["log_likelihood"]["y"]))
    loo_error = (table["mcse_mean"] / table["mean"]).to_numpy()
    worst = np.argsort(pointwise(loo))[:3]
    elpd, error = np.concatenate([estimate(wrapper, [i]) for i in worst], 1)
    assert (abs(elpd - pointwise(loo)[worst]) < 4.5 * np.hypot(error, loo_error[worst])).all()
    assert (abs(elpd - [exact([i])[0] for i in worst]) < 4.5 * error).all()
    assert (abs(pointwise(loo) - [exact([i])[0] for i in rows]) < 4.5 * loo_error).all()

    for number, fold in enumerate([rows[:4], rows[1::2]]):
        compiled.clear()
        elpd, error = estimate(wrapper, fold)
        assert (abs(elpd - exact(fold)) < 4.5 * error).all()
        assert not (number and compiled)
