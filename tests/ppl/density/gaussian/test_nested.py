"""Nested sampling with Gaussian effects out of its cube, and the point estimates with them in."""

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.inference.checkpoint import file
from probgraph.ppl.density.gaussian.policy import INTEGRATE, Policy
from probgraph.ppl.unit_cube.cube import CubeLikelihood

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(40, 12)), np.arange(40) % 8
Y = X @ RNG.normal(size=12) + RNG.normal(0, 0.5, 40)
SAME = np.equal.outer(GROUP, GROUP)
QUICK = {"live_points": 200, "progress": False}


def regression():
    m = pg.Model()
    b = m.latent("b", dist.Normal(0, 2), shape=12)
    m.observe("y", dist.Normal(X @ b, m.latent("noise", dist.Uniform(0, 2))), Y)
    return m


def hierarchy(scale=None):
    m = pg.Model()
    mu, sd = m.latent("mu", dist.Normal(0, 3)), m.latent("sd", scale or dist.Uniform(0, 4))
    m.observe("y", dist.Normal(m.latent("u", dist.Normal(mu, sd), shape=8)[GROUP], 1), Y)
    return m


def log_marginal(covariance):
    return stats.multivariate_normal.logpdf(Y, cov=covariance)


def log_likelihood(cube, position):
    return evaluate(cube.value(), {cube.position: np.array(position)})[0]


def test_the_likelihood_is_the_marginal_one():
    cube = CubeLikelihood(hierarchy(), effects=Policy())
    assert (cube.owners, cube.periodic) == (["sd"], [False])
    assert log_likelihood(cube, [0.5]) == pytest.approx(log_marginal(9 + 4 * SAME + np.eye(40)))


@pytest.mark.slow(optimised=False)
def test_an_invalid_prior_of_the_effects_still_gives_nan():
    cube = CubeLikelihood(hierarchy(dist.Normal(1, 1)), effects=Policy())
    assert cube.owners == ["sd"]
    assert np.isnan(log_likelihood(cube, [0.01]))


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("as_factor", [False, True])
def test_a_failed_factorisation_is_not_blamed_on_the_model_but_a_nan_is(as_factor):
    m = pg.Model()
    sd, variance = m.latent("sd", dist.LogNormal(0, 10)), m.latent("variance", dist.Normal(1, 1))
    u = sd * m.latent("u", dist.Normal(), shape=(2, 8))
    rows = dist.Normal(u[0, GROUP] + u[1, GROUP], pg.sqrt(variance))
    if as_factor:
        m.factor("y", -pg.square(Y - rows.loc) / pg.square(rows.scale))
    else:
        m.observe("y", rows, Y)
    cube = CubeLikelihood(m, effects=Policy())
    far = [log_likelihood(cube, [x, 0.5]) for x in np.linspace(0.99, 0.9999, 8)]
    assert -np.inf in far
    assert not np.isnan(far).any()
    assert np.isnan(log_likelihood(cube, [0.5, 0.01]))


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("family", [dist.Laplace, lambda u: dist.Bernoulli(logits=u)])
def test_effects_that_another_prior_reads_stay_in_the_cube(family):
    m = hierarchy()
    m.latent("child", family(m["u"]))
    assert "u" in CubeLikelihood(m, effects=Policy()).owners


@pytest.mark.slow(optimised=False)
def test_a_regression_has_its_evidence_and_posterior_and_merges():
    grid, step = np.linspace(0.1, 2, 191, retstep=True)
    logs = np.array([log_marginal(4 * X @ X.T + s**2 * np.eye(40)) for s in grid])
    covariances = np.linalg.inv(X.T @ X / grid[:, None, None] ** 2 + np.eye(12) / 4)
    means, weights = covariances @ X.T @ Y / grid[:, None] ** 2, special.softmax(logs)
    mean = weights @ means
    variance = weights @ (np.diagonal(covariances, 0, 1, 2) + (means - mean) ** 2)

    first, second = (pg.nested_sample(regression(), seed=seed, **QUICK) for seed in (1, 2))
    result = first.merge(second)
    evidence = special.logsumexp(logs) + np.log(step / 2)
    assert abs(result.log_evidence - evidence) < 4 * result.log_evidence_error
    z = (result.samples["b"] - mean) / variance**0.5
    np.testing.assert_allclose(result.weights @ z, 0, atol=4 / result.ess**0.5)
    np.testing.assert_allclose(result.weights @ z**2, 1, atol=4 * (2.5 / result.ess) ** 0.5)
    assert result.log_likelihood.max() == pytest.approx(logs.max(), abs=0.01)


@pytest.mark.slow(optimised=False)
@pytest.mark.filterwarnings("ignore::probgraph.SamplingWarning")
def test_a_checkpoint_from_before_the_rule_goes_on_with_the_whole_cube(tmp_path, monkeypatch):
    options = {"seed": 1, "max_calls": 3000, "checkpoint": tmp_path / "run.npz", **QUICK}
    with monkeypatch.context() as earlier:
        earlier.setattr(file, "RULES", [name for name in file.RULES if name != INTEGRATE])
        earlier.setattr("probgraph.inference.nested.from_model._EFFECTS", None)
        begun = pg.nested_sample(hierarchy(), **options)
    resumed = pg.nested_sample(hierarchy(), **options | {"max_calls": 6000})
    assert resumed.n_calls > begun.n_calls
    assert np.isin(begun.samples["u"][0], resumed.samples["u"]).all()


@pytest.mark.long(optimised=False)
@pytest.mark.filterwarnings("ignore::probgraph.SamplingWarning")
def test_a_run_that_rounding_spoils_is_made_again_with_the_effects_in(tmp_path, monkeypatch):
    monkeypatch.setattr("probgraph.ppl.density.gaussian.planning.MAX_ERROR", 1e-12)
    m = pg.Model()
    # The data show only sums of two effects, so digits are lost at the large scale that they need.
    sd = m.latent("sd", dist.LogNormal(0, 3))
    u = m.latent("u", dist.Normal(0, sd), shape=4)
    m.observe("y", dist.Normal(u[:2] + u[2:], 1), [500.0, -300.0])
    assert CubeLikelihood(m, effects=Policy()).integrated
    with pytest.raises(ValueError, match=f"disable_rules='{INTEGRATE}'"):
        pg.nested_sample(m, seed=1, checkpoint=tmp_path / "run.npz", **QUICK)
    result = pg.nested_sample(m, seed=1, live_points=40, runs=1, importance=False, progress=False)
    assert result.log_likelihood.max() > -5  # the marginal one is never above -14


@pytest.mark.slow(optimised=False)
def test_point_estimates_are_those_of_the_joint_density():
    m, grid = regression(), np.linspace(0.2, 1, 8001)
    assert CubeLikelihood(m, effects=Policy(min_size=8)).integrated
    b = np.linalg.solve(X.T @ X + np.eye(12) * grid[:, None, None] ** 2 / 4, X.T @ Y)
    joint = stats.norm.logpdf(Y, b @ X.T, grid[:, None]).sum(1) + stats.norm.logpdf(b, 0, 2).sum(1)
    assert pg.find_map(m)["noise"] == pytest.approx(grid[joint.argmax()], abs=2e-4)
    # Laplace's approximation is centred on the mode in free coordinates, with their Jacobian.
    mode = grid[np.argmax(joint + np.log(grid * (2 - grid)))]
    draws = pg.laplace(m, 4000, seed=1)["posterior"]["noise"].to_numpy()
    assert np.median(draws) == pytest.approx(mode, abs=4 * 1.25 * draws.std() / 4000**0.5)
