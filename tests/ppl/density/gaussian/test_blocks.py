"""Gaussian effects, integrated out or whitened, against dense algebra and the model as written."""

from unittest import mock

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.ppl.density.batched import Batch, BatchedGraph
from probgraph.ppl.density.gaussian import planning
from probgraph.ppl.density.gaussian.forms import Atoms
from probgraph.ppl.density.gaussian.linearise import Lineariser
from probgraph.ppl.density.gaussian.policy import Policy
from probgraph.ppl.density.joint import Density
from probgraph.ppl.density.recentring import Recentring
from probgraph.ppl.spec.model_spec import bind
from tests.ppl.density.gaussian.designs import KINDS, Design


@pytest.fixture
def at_any_cost(monkeypatch):
    monkeypatch.setattr(planning, "FREE_COST", 1e9)
    monkeypatch.setattr(planning, "QUICK_STEP", 0)
    monkeypatch.setattr(planning, "MIN_BINARY_ROWS", 0)


def seeds(quick, ci, every):
    tiers = ["in_quick"] * quick + ["in_slow"] * (ci - quick) + ["further"] * (every - ci)
    return [pytest.param(seed, id=f"{seed}-{tier}") for seed, tier in enumerate(tiers)]


def at(density, position, centring=None):
    centring = np.ones(density.centring.size) if centring is None else centring
    return {density.position: position, density.centring: centring}


def assert_gradient(density, position, centring=None):
    direction, step = np.random.default_rng(0).normal(size=len(position)), 1e-5
    value = density.value()
    up, down = (
        evaluate(value, at(density, position + h * direction, centring))[0] for h in (step, -step)
    )
    lp, gradient = evaluate(density.value_and_grad(), at(density, position, centring))
    assert gradient @ direction == pytest.approx(
        (up - down) / (2 * step), rel=1e-5, abs=1e-9 * abs(lp)
    )


def assert_equals_dense_algebra(design, log_scales):
    density = Density(design.model, effects=Policy())
    names = [x.latent.name for x in density.blocks]
    assert names == [*design.scales, "sigma"], density._plan.describe()
    latents = bind(design.model, [design.model[x.name] for x in design.effects])
    drawn, noise = density.draw_effects(latents)
    drawn = BatchedGraph(density.at_position([pg.concatenate([pg.ravel(x) for x in drawn])]))
    for position in log_scales(len(names)):
        log_likelihood, mean, root = design.exact(dict(zip(names, np.exp(position))))
        (value,) = evaluate(density.value(), at(density, position))
        assert value - stats.norm.logpdf(position).sum() == pytest.approx(log_likelihood, abs=1e-5)
        (rows,) = drawn(
            Batch({noise: np.eye(noise.size + 1, noise.size, -1)}, at(density, position))
        )
        sd = np.linalg.norm(root, axis=1)
        np.testing.assert_allclose((rows[0] - mean) / sd, 0, atol=1e-4)
        own, root = (rows[1:] - rows[0]) / sd, root.T / sd
        np.testing.assert_allclose(own.T @ own, root.T @ root, atol=1e-4)
    assert_gradient(density, np.linspace(-0.5, 0.5, len(names)))


def usual_and_extreme(size):
    yield np.random.default_rng(size).normal(size=size)
    for log_scale in -18, 6:
        yield np.append(log_scale, np.zeros(size - 1))


@pytest.mark.usefixtures("at_any_cost")
@pytest.mark.quick_for("in_quick")
@pytest.mark.ci_for("in_")
@pytest.mark.parametrize("seed", seeds(2, 20, 100))
def test_random_designs_equal_dense_algebra(seed):
    assert_equals_dense_algebra(Design(seed), usual_and_extreme)


@pytest.mark.usefixtures("at_any_cost")
@pytest.mark.slow
@pytest.mark.ci_for("groups", "slopes", "walk")
@pytest.mark.parametrize("kind", KINDS)
def test_the_closed_form_equals_dense_algebra(kind, monkeypatch):
    monkeypatch.setattr(planning, "CLOSED_FORM_STEP", 0)
    assert_equals_dense_algebra(Design(100, [kind]), usual_and_extreme)


LIKELIHOODS = {
    "poisson": lambda eta, _, y: (dist.Poisson(3 * pg.exp(eta)), np.abs(y).round()),
    "bernoulli": lambda eta, _, y: (dist.Bernoulli(logits=eta), y > 1),
    "student": lambda eta, sigma, y: (dist.StudentT(4, eta, sigma), y),
    "also in the scale": lambda eta, sigma, y: (dist.Normal(eta, sigma * pg.exp(eta / 5)), y),
    "truncated": lambda eta, sigma, y: (dist.TruncatedNormal(eta, sigma, low=0), np.abs(y)),
    "nonlinear": lambda eta, sigma, y: (dist.Normal(eta + pg.tanh(eta), sigma), y),
    "product": lambda eta, sigma, y: (dist.Normal(eta * eta[::-1], sigma), y),
}


def assert_is_a_change_of_variables(model):
    """Learn a whitening from arbitrary points, and compare with the density as it was written."""
    density, plain = Density(model, effects=Policy()), Density(model, "choose_centring")
    assert density.whitened, density._plan.describe()
    assert not density.integrated
    recentring, size = Recentring(density), density.position.size
    written, ones = (
        0.2 * np.random.default_rng(1).normal(size=(16, size)),
        np.ones(density.centring.size),
    )
    with mock.patch("probgraph.ppl.density.recentring.MAX_OFFSET", 1e9):
        learnt = recentring.whiten(written, ones)
    assert all(learnt[x.weights.start] == 0 for x in recentring._whitenings)
    moved, stretch = recentring.convert(written[:1], ones, learnt)
    (expected,) = evaluate(plain.value(), at(plain, written[0]))
    assert evaluate(density.value(), at(density, written[0]))[0] == pytest.approx(expected)
    (value,) = evaluate(density.value(), at(density, moved[0], learnt))
    assert value + np.log(stretch).sum() == pytest.approx(expected)
    around = moved + 1e-4 * np.eye(size + 1, size, -1)
    back, _ = recentring.convert(around, learnt, ones)
    np.testing.assert_allclose(back[0], written[0], atol=1e-9)
    log_det = np.linalg.slogdet((back[1:] - back[0]) / 1e-4)[1]
    assert log_det == pytest.approx(-np.log(stretch).sum(), abs=1e-2)
    assert_gradient(density, moved[0], learnt)


@pytest.mark.usefixtures("at_any_cost")
@pytest.mark.quick_for("in_quick")
@pytest.mark.ci_for("in_")
@pytest.mark.parametrize("seed", seeds(1, 7, 42))
def test_other_likelihoods_are_whitened_and_never_integrated(seed):
    likelihood = list(LIKELIHOODS.values())[seed % len(LIKELIHOODS)]
    assert_is_a_change_of_variables(Design(seed, likelihood=likelihood).model)


def hierarchy(prior=None, mean=lambda u, m: u, scale=lambda u: 1.0, **declared):
    m, group = pg.Model(), np.arange(40) % 8
    tau = m.latent("tau", dist.HalfNormal(1))
    u = m.latent("u", (prior or dist.Normal)(0, tau), shape=8, **declared)
    m.observe("y", dist.Normal(mean(u, m)[group], scale(u[group])), np.sin(np.arange(40)))
    return m


def with_factor(factor):
    def mean(u, m):
        m.factor("extra", factor(u))
        return u

    return hierarchy(mean=mean)


NEAR_MISSES = {
    "heavy tails": lambda: hierarchy(lambda loc, scale: dist.StudentT(5, loc, scale)),
    "a support": lambda: hierarchy(support=dist.constraints.positive),
    "an order": lambda: hierarchy(support=dist.constraints.ordered_vector),
    "a scale": lambda: hierarchy(scale=lambda u: 1 + u**2),
    "a kink": lambda: hierarchy(mean=lambda u, m: pg.maximum(u, 0)),
    "a sort": lambda: hierarchy(mean=lambda u, m: pg.sort(u)),
    "a ratio": lambda: hierarchy(mean=lambda u, m: u / pg.sum(u**2)),
    "a choice": lambda: hierarchy(mean=lambda u, m: pg.where(u > 0, u, 2 * u)),
    "a wall": lambda: with_factor(lambda u: pg.where(u[0] > u[1], 0, -np.inf)),
    "a hidden wall": lambda: with_factor(lambda u: pg.where(pg.isfinite(pg.log(u)), -u, -np.inf)),
    "a cube": lambda: with_factor(lambda u: -(u**4)),
    "a bound": lambda: hierarchy(mean=lambda u, m: u + m.latent("c", dist.Uniform(u[0], u[0] + 1))),
    "a label": lambda: hierarchy(mean=lambda u, m: u * m.latent("k", dist.Bernoulli(0.5))),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_integrated_out(name):
    assert not Density(NEAR_MISSES[name](), effects=Policy()).integrated


def test_explain_says_what_was_done_and_why_not():
    assert "Integrated out: latent 'u' (8 effects)" in hierarchy().explain()
    assert "Whitened: latent 'u' (8 effects)" in hierarchy().explain("integrate_effects")
    assert "since the prior of latent 'c' depends on it" in NEAR_MISSES["a bound"]().explain()
    network = hierarchy(mean=lambda u, m: np.tri(8) @ pg.tanh(u))
    assert "since it is mixed after a nonlinear function" in network.explain()
    known = hierarchy(lambda loc, _: dist.Normal(loc, 2))
    assert "Left as written: latent 'u', since its scale is known" in known.explain()


@pytest.mark.parametrize(("rows", "line"), [(2, "since so few binary"), (5, "Whitened")])
def test_a_few_binary_rows_in_each_group_are_left_alone(rows, line):
    m = pg.Model()
    u = m.latent("u", dist.Normal(0, m.latent("tau", dist.HalfNormal(5))), shape=20)
    m.observe("y", dist.Bernoulli(logits=u), np.arange(20 * rows).reshape(rows, 20) % 3 == 0)
    assert line in m.explain()


def test_a_branch_that_is_not_taken_may_be_nan():
    m, t = pg.Model(), np.linspace(0, 2, 8)
    start, u = m.latent("start", dist.Normal(1, 0.1)), m.latent("u", dist.Normal(0, 1), shape=8)
    m.observe("y", dist.Normal(pg.where(t > start, u * pg.sqrt(t - start), 0), 1), np.cos(t))
    density = Density(m, effects=Policy())
    sd = np.sqrt(1 + np.maximum(t - 0.9, 0))
    expected = stats.norm.logpdf(np.cos(t), 0, sd).sum() + stats.norm.logpdf(0.9, 1, 0.1)
    assert evaluate(density.value(), at(density, np.array([0.9])))[0] == pytest.approx(expected)
    assert_gradient(density, np.array([0.9]))


TIMES = np.linspace(-0.5, 11.5, 12)
STEPS = np.array([1, 0, 2, 1, 0, 0, 1, 3, 1, 0, 2, 1]) / 4
LINEAR_MAPS = {  # each takes the module, 12 effects and their scale
    "equal times": lambda xp, u, _: xp.cumsum(u * STEPS),
    "a late start": lambda xp, u, tau: xp.cumsum(u * xp.maximum(TIMES + 4 - 3 * tau, 0) / 9),
    "a gate": lambda xp, u, tau: xp.cumsum(u * (3 * tau < TIMES + 4)),
    "a broken line": lambda xp, u, _: xp.interp(1.2 * TIMES, np.sort(np.arange(12.0) % 11), u),
    "full": lambda xp, u, tau: xp.convolve(u, tau * STEPS[:4])[:12],
    "same": lambda xp, u, _: xp.convolve(STEPS[:4], u, "same"),
    "valid": lambda xp, u, _: xp.convolve(np.cos(np.arange(23)), u, "valid"),
}


def with_mean(mean, prior=lambda tau: dist.Normal(0, tau), likelihood=dist.Normal):
    m = pg.Model()
    tau = m.latent("tau", dist.LogNormal(0, 1))
    m.observe("y", likelihood(mean(m.latent("u", prior(tau), shape=12), tau), 1), np.cos(TIMES))
    return m


def assert_has_marginal(model, design):
    """Where tau is e, and the effects add tau² Z Z' to the outcome's covariance."""
    density, covariance = Density(model, effects=Policy()), np.e**2 * design @ design.T + np.eye(12)
    expected = stats.multivariate_normal(cov=covariance).logpdf(np.cos(TIMES)) + stats.norm.logpdf(
        1
    )
    assert density.integrated
    assert evaluate(density.value(), at(density, np.ones(1)))[0] == pytest.approx(expected)


@pytest.mark.quick_for("equal times")
@pytest.mark.parametrize("name", LINEAR_MAPS)
def test_a_linear_map_is_integrated_out(name):
    mean = LINEAR_MAPS[name]
    design = np.transpose([mean(np, x, np.e) for x in np.eye(12)])
    assert_has_marginal(with_mean(lambda u, tau: mean(pg, u, tau)), design)


@pytest.mark.slow
def test_effects_that_sum_to_zero_are_integrated_out_or_whitened():
    parts = (lambda u, _: u * STEPS), (lambda tau: dist.ZeroSumNormal(tau, 12))
    assert_has_marginal(with_mean(*parts), STEPS[:, None] * (np.eye(12) - 1 / 12))
    assert_is_a_change_of_variables(with_mean(*parts, dist.Laplace))


@pytest.mark.slow
def test_an_unknown_design_is_multiplied_and_not_expanded():
    m, x = pg.Model(), np.linspace(0, 10, 60)
    covariance = pg.exp(-abs(x[:, None] - x) / m.latent("length", dist.LogNormal(0, 1)))
    curve = pg.linalg.cholesky(covariance) @ m.latent("z", dist.Normal(), shape=60)
    m.observe("y", dist.Normal(curve, 1), np.sin(x))
    (block,) = Density(m, effects=Policy()).integrated
    assert block._parts.assembly.size < 60**2


@pytest.mark.slow
def test_a_whitening_leaves_out_a_mean_but_not_a_basis():
    u, rows = pg.tensor("u", 70), np.arange(4900) % 70
    basis = np.random.default_rng(0).normal(size=(70, 70))
    linearise = Lineariser({u: 0}, Atoms(), approximate=True)
    assert (linearise((u - u.mean())[rows]).widths() == 1).all()
    assert (linearise((basis @ u)[rows]).widths() == 70).all()


def stored_entries(shape, size):
    """How many entries the factor of a model with about so many effects has."""
    rng, m, each = np.random.default_rng(0), pg.Model(), np.arange(size)

    def effects(name, count):
        return m.latent(f"sd_{name}", dist.HalfNormal(1)) * m.latent(
            name, dist.Normal(), shape=count
        )

    if shape == "nested":
        rooms = rng.integers(size // 10, size=size)
        mean = effects("a", size) + effects("b", size // 10)[rooms]
        mean += effects("c", size // 100)[rooms // 10]
    elif shape == "band":
        mean = pg.cumsum(effects("a", size)) + effects("b", 7)[each % 7]
    else:
        mean = m.latent("a", dist.Flat(), shape=size)
        field = mean.reshape(int(size**0.5), -1)
        roughness = sum(pg.sum(pg.diff(field, axis=k) ** 2) for k in (0, 1))
        m.factor("smooth", -m.latent("tau", dist.Gamma(2, 1)) * roughness)
    m.observe("y", dist.Normal(mean, m.latent("sigma", dist.HalfNormal(1))), rng.normal(size=size))
    (block,) = Density(m, effects=Policy()).integrated
    assert block.size >= size
    return block._parts.storage.ends[-1]


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_cost")
@pytest.mark.parametrize(("shape", "per_effect"), [("nested", 4), ("band", 13), ("map", 65)])
def test_sparse_structure_costs_no_dense_factor(shape, per_effect):
    assert stored_entries(shape, 3600) <= per_effect * 3600
