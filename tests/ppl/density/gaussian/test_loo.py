"""Pointwise terms with Gaussian effects out, against dense leave-one-out at fixed scales."""

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.inference_data import is_legacy, to_arviz
from probgraph.ppl.density.pointwise import log_likelihood_terms
from probgraph.ppl.holdout import Holdout
from probgraph.ppl.spec.model_spec import outcomes
from tests.ppl.density.test_pointwise import terms

RNG, N = np.random.default_rng(0), 90
GROUP, OTHER = np.append(RNG.integers(38, size=N - 1), 38), RNG.integers(6, size=N)
X, Y, U = RNG.normal(size=N), RNG.normal(size=N), RNG.normal(size=40)
SAME, SAME_OTHER, EYE = np.equal.outer(GROUP, GROUP), np.equal.outer(OTHER, OTHER), np.eye(N)
SD, NOISE = 1.7, 0.4


def given_the_others(y, covariance):
    """The distribution of each present entry of a centred normal vector, by deleting it."""
    seen, moments = np.flatnonzero(~np.isnan(y)), []
    for i in seen:
        rest = seen[seen != i]
        gain = np.linalg.solve(covariance[np.ix_(rest, rest)], covariance[rest, i])
        moments.append((gain @ y[rest], (covariance[i, i] - gain @ covariance[rest, i]) ** 0.5))
    return stats.norm(*np.transpose(moments))


def exact(y, covariance):
    return given_the_others(y, covariance).logpdf(y[~np.isnan(y)])


def scales():
    m = pg.Model()
    return m, m.latent("sd", dist.HalfNormal()), m.latent("noise", dist.HalfNormal())


def at_scales(m, sd=SD, noise=NOISE, **values):
    """The terms, with arbitrary draws for the effects."""
    draws = {x: np.resize(U, m[x].shape) for x in "uvb" if x in m}
    return terms(m, sd=sd, noise=noise, **draws | values)


def grouped(y=Y):
    m, sd, noise = scales()
    m.observe("y", dist.Normal(m.latent("u", dist.Normal(0, sd), shape=40)[GROUP], noise), y)
    return m


def centred(m, sd):
    u = m.latent("u", dist.Normal(m.latent("b", dist.Normal(0, 3)), sd), shape=40)
    return u[GROUP], 9 + SD**2 * SAME


def crossed(m, sd):
    u, v = m.latent("u", dist.Normal(), shape=40), m.latent("v", dist.Normal(0, sd), shape=6)
    mean = sd * u[GROUP] + X * (v[OTHER] + m.latent("b", dist.Normal()))
    return mean, SD**2 * SAME + np.outer(X, X) * (1 + SD**2 * SAME_OTHER)


def walk(m, sd):
    path = pg.cumsum(sd * m.latent("u", dist.Normal(), shape=40))
    return path[GROUP], SD**2 * (1 + np.minimum.outer(GROUP, GROUP))


def process(m, sd):
    kernel = np.exp(-np.square(np.subtract.outer(X, X))) + 1e-6 * EYE
    return pg.linalg.cholesky(sd**2 * kernel) @ m.latent(
        "u", dist.Normal(), shape=N
    ), SD**2 * kernel


@pytest.mark.quick_for("crossed")
@pytest.mark.parametrize("effects", [centred, crossed, walk, process])
def test_terms_are_given_the_other_rows_with_gaps_and_weights(effects):
    (m, sd, noise), y, widths = scales(), np.where(X > 1.5, np.nan, Y), np.exp(X / 2)
    mean, covariance = effects(m, sd)
    m.observe("y", dist.Normal(mean, noise * widths), y)
    expected = exact(y, covariance + np.diag(NOISE * widths) ** 2)
    np.testing.assert_allclose(at_scales(m)["y"], expected, 0, 1e-7)


def test_each_outcome_is_given_the_other_too():
    m, sd, noise = scales()
    u, table = m.latent("u", dist.Normal(0, sd), shape=40), (9, 5)
    m.observe("y", dist.Normal(u[GROUP[:45].reshape(table)], noise), Y[:45].reshape(table))
    m.observe("w", dist.LogNormal(u[GROUP[45:]], noise), np.exp(Y[45:]))
    found, expected = at_scales(m), exact(Y, SD**2 * SAME + NOISE**2 * EYE)
    np.testing.assert_allclose(found["y"], expected[:45].reshape(table))
    np.testing.assert_allclose(found["w"], expected[45:] - Y[45:])


@pytest.mark.slow(optimised=False)
def test_effects_outside_the_block_keep_their_draws():
    m, sd, noise = scales()
    u, v = m.latent("u", dist.Normal(0, sd), shape=40), m.latent("v", dist.Laplace(), shape=6)
    design = np.cos(np.outer(X, range(6)))
    m.observe("y", dist.Normal(u[GROUP] + design @ v, noise), Y)
    expected = exact(Y - design @ U[:6], SD**2 * SAME + NOISE**2 * EYE)
    np.testing.assert_allclose(at_scales(m)["y"], expected)


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("noise", [1e-4, 1e-9])
def test_a_leverage_with_no_digits_leaves_the_term_given_the_draw(noise):
    found, is_alone = at_scales(grouped(U[GROUP]), noise=noise)["y"], SAME.sum(1) == 1
    count = np.maximum(SAME.sum(1) - 1, 1)
    shared = stats.norm.logpdf(0, 0, noise * np.sqrt(1 + 1 / count))
    alone = stats.norm.logpdf(U[GROUP], 0, SD) if noise > 1e-6 else stats.norm.logpdf(0, 0, noise)
    np.testing.assert_allclose(found, np.where(is_alone, alone, shared), 0, 1e-5)


@pytest.mark.slow(optimised=False)
def test_an_effect_that_also_enters_the_scale_is_not_taken_for_gaussian():
    (m, sd, _), group = scales(), np.arange(N) % 40
    u = m.latent("u", dist.Normal(0, sd), shape=40)[group]
    m.observe("y", dist.Normal(u, pg.exp(u)), Y)
    assert log_likelihood_terms(m)["y"].is_joint
    np.testing.assert_allclose(at_scales(m)["y"], stats.norm.logpdf(Y, U[group], np.exp(U[group])))


def fit_at_scales(count):
    draws = {"sd": SD, "noise": NOISE, "u": U}
    return to_arviz(
        {"posterior": {k: np.full((1, count, *np.shape(x)), x) for k, x in draws.items()}}
    )


@pytest.mark.slow(optimised=False)
def test_replicates_follow_the_terms():
    y, count = np.where(X > 1.5, np.nan, Y), 2000
    idata = pg.compute_log_likelihood(grouped(y), fit_at_scales(count), replicates=True, seed=1)
    each = given_the_others(y, SD**2 * SAME + NOISE**2 * EYE)
    np.testing.assert_allclose(idata["log_likelihood"]["y"][0, 0], each.logpdf(y[X <= 1.5]))
    uniforms = each.cdf(idata["posterior_predictive"]["y"][0])
    assert stats.kstest(uniforms, "uniform").pvalue.min() > 1e-3 / N


@pytest.mark.slow(optimised=False)
def test_refits_integrate_the_effects_and_keep_held_out_rows_apart(compiled):
    import arviz

    y = SD * U[GROUP] + NOISE * Y
    m = grouped(y)
    idata = pg.sample(m, 500, chains=2, seed=1, progress=False, log_likelihood=True)
    sd, noise = (float(idata["posterior"][x][1, -1]) for x in ("sd", "noise"))
    expected = exact(y, sd**2 * SAME + noise**2 * EYE)
    np.testing.assert_allclose(idata["log_likelihood"]["y"][1, -1], expected)
    loo = arviz.loo(idata, pointwise=True)
    assert loo.pareto_k.max() < 0.7

    without = Holdout(m, *outcomes(m), np.ones(N, bool)).model_without(np.array([0]))
    assert "Integrated out: latent 'u'" in without.explain()
    wrapper = pg.SamplingWrapper(m, idata, draws=2000)
    for i in np.argsort(SAME.sum(1), stable=True)[[-1, -N // 4]]:
        compiled.clear()
        density = np.exp(wrapper.log_likelihood__i([i], wrapper.sample([i]))).rename("p")
        mean, error = pg.summary(density)[["mean", "mcse_mean"]].to_numpy()[0]
        estimate = float((loo.loo_i if is_legacy() else loo.elpd_i)[i])
        spread = float(idata["log_likelihood"]["y"][..., i].std())
        assert abs(np.log(mean) - estimate) < 4 * np.hypot(error / mean, spread / 500**0.5)
    assert not compiled

    pair = np.flatnonzero(GROUP[i] == GROUP)[:2]
    scores = wrapper.log_likelihood__i(pair, fit_at_scales(1))
    np.testing.assert_allclose(scores[0, 0], stats.norm.logpdf(y[pair], U[GROUP[i]], NOISE))
