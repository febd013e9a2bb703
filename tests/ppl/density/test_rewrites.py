"""Each statistical rewrite fires, can be switched off, and changes no density or gradient."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import toposort
from probgraph.core.graph.traversal import evaluate
from probgraph.core.primitives.indexing import Index
from probgraph.inference.target import target_of
from probgraph.ppl.density.circles import CIRCULAR
from probgraph.ppl.density.joint import RULES, Density
from probgraph.ppl.density.marginalisation import CHAINS
from probgraph.ppl.density.rewrites import cheaper, sufficient

FORWARD = "scale_forward_recursion"
MEANS = {
    "a matrix product": lambda d, b, u, s: d["X"] @ b,
    "a transposed product": lambda d, b, u, s: (b @ d["X"].T + 3) / 2,
    "a sum over an axis": lambda d, b, u, s: pg.sum(d["X"] * b, axis=1),
    "a sum of terms": lambda d, b, u, s: b[0] - d["X"][:, 1] * b[1] * s + d["X"][:, 2] / s,
    "group effects": lambda d, b, u, s: (s * u)[d["group"]] + d["X"] @ b,
    "varying slopes": lambda d, b, u, s: u[d["group"]] + pg.exp(u)[d["group"]] * d["X"][:, 1],
    "crossed groups": lambda d, b, u, s: s * u[d["group"]] - u[d["other"]] + b[0] * d["X"][:, 1],
    "a constant": lambda d, b, u, s: b[0],
    "rows of effects": lambda d, b, u, s: pg.sum(u.reshape((4, 3))[d["count"]] * d["X"], 1),
    "a condition": lambda d, b, u, s: pg.where(d["group"] > 6, pg.sqrt(u)[d["group"]], d["X"] @ b),
    "pieces": lambda d, b, u, s: pg.concatenate([d["X"][:900] @ b, s * u[d["group"][900:]]]),
    "a stack": lambda d, b, u, s: pg.stack([u[d["group"]], s * d["X"][:, 0]], 1) @ [2.0, 3.0],
}
SCALES = {
    "a root": lambda d, b, u, s: pg.sqrt(s),
    "data times a latent": lambda d, b, u, s: s * np.exp(d["X"][:, 0]),
    "a latent over data": lambda d, b, u, s: s / np.sqrt(1 + d["count"]),
    "a weighted variance": lambda d, b, u, s: pg.sqrt(s / np.exp(d["X"][:, 0])),
    "a weighted precision": lambda d, b, u, s: (s * np.exp(d["X"][:, 0])) ** -0.5,
    "one for each group": lambda d, b, u, s: pg.exp(b)[d["other"]],
    "a regression on groups": lambda d, b, u, s: pg.exp(u[d["group"]] + s * (d["other"] > 0)),
}
REPEATED = {
    "Bernoulli": lambda d, eta, s: (dist.Bernoulli(logits=eta), d["count"] > 1),
    "Bernoulli by chances": lambda d, eta, s: (dist.Bernoulli(pg.sigmoid(eta)), d["count"] > 1),
    "binomial": lambda d, eta, s: (dist.Binomial(9 + d["other"], logits=eta), d["count"]),
    "Poisson": lambda d, eta, s: (dist.Poisson(pg.exp(eta)), d["count"]),
    "negative binomial": lambda d, eta, s: (dist.NegativeBinomial2(pg.exp(eta), s), d["count"]),
    "Gaussian": lambda d, eta, s: (dist.Normal(pg.tanh(eta), pg.exp(eta)), d["count"]),
}


def model(likelihood, rows, seed=0):
    rng, m = np.random.default_rng(seed), pg.Model()
    d = {
        "X": rng.normal(size=(rows, 3)),
        "group": rng.integers(12, size=rows),
        "other": rng.integers(3, size=rows),
        "count": rng.integers(4, size=rows),
        "y": rng.normal(size=rows),
    }
    b, u = m.latent("b", dist.Normal(), shape=3), m.latent("u", dist.Normal(), shape=12)
    m.observe("y", *likelihood(d, b, u, m.latent("s", dist.HalfNormal(1))))
    return m


def value_and_grad(m, disabled=(), position=None):
    density = Density(m, disabled)
    size = density.position.size
    at = {
        density.position: np.linspace(-0.8, 0.9, size) if position is None else position,
        density.centring: np.ones(density.centring.shape),
    }
    graphs = density.value_and_grad()
    largest = max(node.size for node in toposort(graphs))
    return np.append(*evaluate(graphs, at)), density.fired, largest


def check(m, name, most_entries=np.inf):
    expected, fired, _ = value_and_grad(m, "all")
    assert not fired
    for disabled in (), name:
        found, fired, largest = value_and_grad(m, disabled)
        assert_allclose(found, expected, rtol=1e-10)
        assert (name in fired) == (not disabled)
        assert disabled or largest <= most_entries


@pytest.mark.parametrize(
    ("mean", "scale"),
    [*((x, "data times a latent") for x in MEANS), *(("group effects", x) for x in SCALES)],
)
def test_a_gaussian_with_an_affine_mean_reduces_to_sufficient_statistics(mean, scale):
    def likelihood(d, *latents):
        return dist.Normal(MEANS[mean](d, *latents), SCALES[scale](d, *latents)), d["y"]

    check(model(likelihood, 5000), "sufficient_statistics", 1000)


@pytest.mark.parametrize("total", [lambda r: pg.sum(r**2), lambda r: r @ r])
def test_a_hand_written_likelihood_reduces_to_sufficient_statistics(total):
    m, (x, y) = pg.Model(), np.random.default_rng(0).normal(size=(2, 500))
    a, s = m.latent("a", dist.Normal()), m.latent("s", dist.HalfNormal(1))
    m.factor("y", -500 * pg.log(s) - 0.5 * total(y - a * x) / s**2)
    check(m, "sufficient_statistics", 10)


def test_repeated_measures_reduce_to_sufficient_statistics():
    m = model(lambda d, b, u, s: (dist.Normal((d["X"] @ b)[:, None], s), d["X"] ** 2), 500)
    check(m, "sufficient_statistics", 100)


def test_many_predictors_are_reduced_however_many_rows_there_are(monkeypatch):
    monkeypatch.setattr(sufficient, "MAX_WORK", 0)
    m = model(lambda d, b, u, s: (dist.Normal(d["X"] @ b, s), d["y"]), 500)
    check(m, "sufficient_statistics", 100)


def test_several_responses_need_one_gather_for_each_predictor():
    m, rng = pg.Model(), np.random.default_rng(0)
    mean = rng.normal(size=(400, 20)) @ m.latent("B", dist.Normal(), shape=(20, 12))
    m.observe("y", dist.Normal(mean, 1), rng.normal(size=(400, 12)))
    check(m, "sufficient_statistics", 400)
    assert sum(isinstance(x.op, Index) for x in toposort(Density(m).value())) < 30


@pytest.mark.parametrize("family", REPEATED)
def test_repeated_rows_are_grouped(family):
    def likelihood(d, b, u, s):
        return REPEATED[family](d, u[d["group"]] + np.eye(3)[d["other"]] @ b, s)

    check(model(likelihood, 5000), "group_rows", 1000)


OTHERS = {
    "split_sums": lambda d, b, u, s: (dist.Poisson(pg.exp(d["X"] @ b)), d["count"]),
    "skip_root": lambda d, b, u, s: (dist.Normal(0, pg.sqrt(s + (d["X"] @ b) ** 2)), d["y"]),
    "separate_known_scale": lambda d, b, u, s: (dist.Cauchy(0, s * (1.0 + d["count"])), d["y"]),
    "precompute_data": lambda d, b, u, s: (
        dist.Cauchy(b[0] * pg.loop(lambda c, x: (c / 2 + x, c), 0.0, d["X"][:, 0])[1], s),
        d["y"],
    ),
    "share_exponentials": lambda d, b, u, s: (dist.Bernoulli(logits=d["X"] @ b), d["y"] > 0),
}


@pytest.mark.parametrize(
    "name",
    sorted(
        RULES.keys()
        - {"integrate_effects", "whiten_effects"}
        - {"sufficient_statistics", "group_rows", "choose_centring", CHAINS, CIRCULAR, FORWARD}
    ),
)
def test_the_remaining_rules_fire_and_keep_the_density(name):
    m = model(OTHERS[name], 200)
    check(m, name)
    assert f"{name} (" in m.explain()


def test_a_large_basis_is_computed_once():
    def likelihood(d, b, u, s):
        basis = pg.exp(-((pg.constant(d["X"][:, :1]) - np.linspace(-2, 2, 12)) ** 2))
        return dist.Bernoulli(logits=basis @ u), d["y"] > 0

    check(m := model(likelihood, 6000), "precompute_data")
    graph = toposort(Density(m).value_and_grad())
    assert not any(x.is_constant and x.inputs and x.size >= 6000 * 12 for x in graph)


def test_an_impossible_series_has_no_likelihood_in_either_form():
    m = pg.Model()
    moves = m.latent("moves", dist.Normal(), shape=(3, 3))
    fits = np.where(np.arange(300)[:, None] == 7, -np.inf, np.zeros(3))
    last, _ = pg.loop(lambda a, e: (pg.logsumexp(a[:, None] + moves, 0) + e, None), fits[0], fits)
    m.factor("y", pg.logsumexp(last))
    (found, *_), fired, _ = value_and_grad(m)
    assert FORWARD in fired
    assert found == -np.inf


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("penalty", [1.0, 2000.0])
def test_a_forward_recursion_is_scaled_unless_a_transition_is_nearly_impossible(by_rows, penalty):
    m = pg.Model()
    moves = m.latent("moves", dist.Normal(), shape=(3, 3)) - penalty * (1 - np.eye(3))
    means = 40 * m.latent("means", dist.Normal(), shape=3) + np.array([0, 50, 100])

    def step(forward, y):
        fit = dist.Normal(means, 1).log_prob(y)
        if by_rows:
            return pg.logsumexp(forward[:, None] + moves, 0) + fit, None
        return pg.logsumexp(fit[:, None] + moves + forward, 1), None

    y = np.repeat([20.0, 135, 80, 20], 60)
    m.factor("y", pg.logsumexp(pg.loop(step, np.zeros(3), y)[0]))
    check(m, FORWARD)


AWKWARD = {
    "centred effects": lambda d, b, u, s: (
        dist.Bernoulli(logits=u[d["count"] // 3] - pg.mean(u[d["count"] // 3])),
        d["y"] > 0,
    ),
    "shares": lambda d, b, u, s: (
        dist.Poisson(100 * pg.exp(u[d["group"]]) / pg.sum(pg.exp(u[d["group"]]))),
        d["count"],
    ),
    "a sum in a predictor": lambda d, b, u, s: (
        dist.Poisson(pg.exp(d["X"] @ b + pg.sum(u))),
        d["count"],
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_rewrites_keep_scalars_that_are_computed_from_the_rows(name):
    check(model(AWKWARD[name], 300), "split_sums")


def test_rows_that_are_masked_or_missing_are_left_out():
    m = model(
        lambda d, b, u, s: (dist.Normal(u[d["group"]], s), np.where(d["count"], d["y"], np.nan)),
        2000,
    )
    check(m, "sufficient_statistics", 500)
    group = np.arange(600) % 12  # the first half of u is negative at the point that is checked
    m.factor("f", pg.where(group > 6, dist.Normal(pg.log(m["u"])[group], 1).log_prob(group), 0))
    check(m, "sufficient_statistics")


DOSED = np.arange(600) % 12 > 6  # the rows at which u is positive, at the point that is checked
LOG_DOSE = np.where(DOSED, np.arange(600) % 5, -np.inf)
UNUSABLE_ROWS = {
    "in a product": lambda u: np.c_[LOG_DOSE, DOSED] @ u[:2],
    "in a square": lambda u: (1 - u[0] * LOG_DOSE) ** 2,
    "of a root": lambda u: (LOG_DOSE - pg.sqrt(u)[np.arange(600) % 12]) ** 2,
    "of a scaled log": lambda u: pg.cos(LOG_DOSE - u[0] * pg.log(u)[np.arange(600) % 12]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", UNUSABLE_ROWS)
def test_masked_rows_may_hold_anything(name):
    m = pg.Model()
    m.factor("f", pg.where(DOSED, UNUSABLE_ROWS[name](m.latent("u", dist.Normal(), shape=12)), 0))
    assert np.isfinite(value_and_grad(m)[0]).all()
    check(m, "split_sums")


def test_an_infinite_predictor_keeps_its_limit():
    m = pg.Model()
    chance = 0.1 + 0.8 * pg.sigmoid(m.latent("slope", dist.HalfNormal(1)) * LOG_DOSE)
    m.observe("y", dist.Bernoulli(chance), DOSED)
    expected = m.log_density({"slope": 1.0})
    assert value_and_grad(m, position=np.zeros(1))[0][0] == pytest.approx(expected)


DISCRETE = {
    "a flat prior": lambda mu: (dist.DiscreteUniform(0, 3), None),
    "bounds by entry": lambda mu: (dist.DiscreteUniform(0, np.array([1, 3])), None),
    "counts by entry": lambda mu: (dist.Binomial(np.array([1, 3]), logits=mu), None),
    "an open end": lambda mu: (dist.Poisson(2.0), dist.constraints.less_than(3)),
    "a restriction": lambda mu: (dist.Binomial(3, 0.3), dist.constraints.positive),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_summing_out_equals_brute_force(name):
    m = pg.Model()
    mu = m.latent("mu", dist.Normal())
    prior, support = DISCRETE[name](mu)
    z = m.latent("z", prior, shape=2, support=support)
    m.observe("y", dist.Normal(mu * z + m.latent("a", dist.Bernoulli(0.4)), 1), [0.5, 2.0])

    def by_hand(mu):
        cases = itertools.product(range(4), range(4), range(2))
        return np.logaddexp.reduce([m.log_density({"mu": mu, "z": z, "a": a}) for *z, a in cases])

    expected = by_hand(0.7), (by_hand(0.7 + 1e-6) - by_hand(0.7 - 1e-6)) / 2e-6
    assert_allclose(value_and_grad(m, position=np.array([0.7]))[0], expected, rtol=1e-7)


POINTS = np.array([[0.3, 1.9], [-0.4, 1.0], [2.0, 0.1]])
LABELLED = {
    "means": lambda mu, z: (dist.MultivariateNormal(mu * z[:, None], np.eye(2) + 0.5), POINTS),
    "covariances": lambda mu, z: (
        dist.MultivariateNormal(mu, pg.stack([np.eye(2), np.eye(2) + mu**2])[z]),
        POINTS,
    ),
    "an impossible label": lambda mu, z: (dist.Normal(mu, z * mu), POINTS[:, 0]),
    "and a gap": lambda mu, z: (dist.Normal(mu, (z * mu).at[0].set(1)), [0.3, np.nan, 2.0]),
}


@pytest.mark.parametrize("name", LABELLED)
def test_mixture_labels_are_summed_out(name):
    m = pg.Model()
    mu = m.latent("mu", dist.Normal())
    m.observe("y", *LABELLED[name](mu, m.latent("z", dist.Bernoulli(0.4), shape=3)))

    def by_hand(mu):
        cases = itertools.product(range(2), repeat=3)
        return np.logaddexp.reduce([m.log_density({"mu": mu, "z": z}) for z in cases])

    expected = by_hand(0.7), (by_hand(0.7 + 1e-6) - by_hand(0.7 - 1e-6)) / 2e-6
    assert_allclose(value_and_grad(m, position=np.array([0.7]))[0], expected, rtol=1e-7)


def test_labels_that_a_covariance_ties_together_are_refused():
    m = pg.Model()
    z = m.latent("z", dist.Bernoulli(0.4), shape=40)
    m.observe("y", dist.MultivariateNormal(z, np.eye(40) + 0.5), np.ones(40))
    with pytest.raises(ValueError, match="depends on several"):
        m.explain()


def test_an_unbounded_discrete_latent_is_refused_with_advice():
    m = pg.Model()
    m.observe("y", dist.Binomial(m.latent("n", dist.Poisson(5.0)), 0.5), [1, 3])
    with pytest.raises(ValueError, match=r"'n'.*support=constraints.integer_interval"):
        m.explain()


def test_collinear_predictors_far_from_zero_keep_their_digits():
    rng, m = np.random.default_rng(0), pg.Model()
    x, noise = 1e7 + rng.normal(size=2000), 1e-3 * rng.normal(size=2000)
    line = m.latent("a", dist.Flat()) + m.latent("b", dist.Flat()) * x
    m.observe("y", dist.Normal(line, 1e-3), x + noise)
    (found, *_), fired, _ = value_and_grad(m, position=np.array([0.0, 1.0]))
    assert "sufficient_statistics" in fired
    assert found == pytest.approx(m.log_density({"a": 0, "b": 1}), abs=1e-2)


def test_an_invalid_parameter_in_one_row_still_rules_the_point_out():
    m = model(lambda d, b, u, s: (dist.Poisson(u[d["group"]] + 0.4), 0 * d["count"]), 500)
    assert value_and_grad(m)[0][0] == -np.inf
    assert np.isfinite(value_and_grad(m, position=np.zeros(16))[0]).all()


@pytest.mark.parametrize("family", ["Poisson", "Bernoulli", "affine", "scalar"])
def test_new_data_of_the_same_shape_reuse_the_kernel(family):
    def likelihood(d, b, u, s):
        if family == "affine":
            return dist.Normal(u[d["group"]] + d["X"] @ b, s), d["y"]
        if family == "scalar":
            return dist.Poisson(pg.std(pg.constant(d["y"])) * pg.exp(d["X"] @ b)), d["count"]
        return REPEATED[family](d, u[d["group"]] + b[0] * d["other"], s)

    first, second = (target_of(Density(model(likelihood, 3000, seed))) for seed in (1, 2))
    assert first.evaluate == second.evaluate


@pytest.mark.parametrize("unit", [1e-200, 1e200])
@pytest.mark.parametrize("observed", [True, False])
def test_huge_and_tiny_residuals_are_scaled_before_squaring(unit, observed):
    z, m = np.linspace(-2, 2, 40), pg.Model()
    noise = dist.Normal(0, pg.exp(m.latent("log_scale", dist.Flat())))
    if observed:
        m.observe("y", noise, unit * z)
    else:
        m.factor("y", noise.log_prob(m.latent("x", dist.Flat(), shape=40)))
    density = Density(m)
    position = np.r_[np.log(unit), [] if observed else unit * z]
    value, slope = evaluate(density.value_and_grad(), {density.position: position})
    assert value == pytest.approx(-z @ z / 2 - 40 * np.log(unit * np.sqrt(2 * np.pi)))
    assert slope[0] == pytest.approx(z @ z - 40)


def test_the_order_of_a_sum_does_not_depend_on_what_was_built_before():
    """If it did, its rounding would too, and with it the draws of a seed."""

    def density(columns, scale):
        rng, m = np.random.default_rng(1), pg.Model()
        x, b = rng.normal(size=(60, columns)), m.latent("b", dist.Normal(0, scale), shape=columns)
        m.observe("y", dist.Normal(x @ b, m.latent("s", dist.Exponential())), rng.normal(size=60))
        return Density(m)

    def steps(nodes):
        return [(x.op.label if x.inputs else "leaf", x.type) for x in toposort(nodes)]

    alone = steps(density(120, 5.125).value())
    earlier = density(6, 5.375).value()
    assert steps(density(120, 5.375).value()) == alone != steps(earlier)


def test_the_series_for_softplus_is_right_to_rounding():
    x = np.append(np.linspace(-40, 40, cheaper.MIN_SERIES_SIZE + 1), [-700, np.inf, -np.inf])
    z = pg.tensor("z", x.shape)
    plain = pg.softplus(z)
    series = cheaper.share_exponentials.apply([plain, pg.sigmoid(z)])[plain]
    assert pg.log1p not in [node.op for node in toposort([series])]
    assert_allclose(evaluate([series], {z: x})[0], np.logaddexp(x, 0), 1e-15)
