import numpy as np
import pandas as pd
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.distributions import constraints

SIGMA, Y = np.array([15.0, 10, 16]), np.array([28.0, 8, -3])


@pytest.fixture
def m():
    model = pg.Model(coords={"school": ["a", "b", "c"]})
    mu = model.latent("mu", dist.Normal(0, 5))
    model.latent("theta", dist.Normal(mu, model.latent("tau", dist.HalfCauchy(5))), dims="school")
    return model


def test_the_log_density_is_the_sum_of_its_terms(m):
    m.observe("y", dist.Normal(m["theta"], m.data("sigma", SIGMA)), Y, dims="school")
    m.factor("penalty", -0.1 * m["theta"] ** 2)
    theta = np.array([1.0, -2.0, 0.5])
    expected = (
        stats.norm(0, 5).logpdf(0.3)
        + stats.halfcauchy(0, 5).logpdf(2)
        + np.sum(stats.norm(0.3, 2).logpdf(theta) + stats.norm(theta, SIGMA).logpdf(Y))
        - 0.1 * theta @ theta
    )
    assert m.log_density({"mu": 0.3, "tau": 2, "theta": theta}) == pytest.approx(expected, 1e-13)
    assert m.log_density({"mu": 0.3, "tau": -2, "theta": theta}) == -np.inf


def test_a_restriction_does_not_renormalise():
    m = pg.Model()
    m.latent("x", dist.Normal(0, 1), support=constraints.positive)
    assert m.log_density({"x": 0.7}) == pytest.approx(stats.norm.logpdf(0.7))
    assert m.log_density({"x": -0.7}) == -np.inf


@pytest.mark.parametrize(
    ("prior", "support"),
    [
        (lambda s: dist.Normal(s, 1), lambda s: constraints.positive),
        (lambda s: dist.Normal(0, 1), lambda s: constraints.greater_than(s)),
        (lambda s: dist.Normal([0, 1], s), lambda s: constraints.ordered_vector),
        (lambda s: dist.Normal(s * np.arange(2), 1), lambda s: constraints.ordered_vector),
        (lambda s: dist.Normal(s + np.arange(2), s), lambda s: constraints.ordered_vector),
        (lambda s: dist.Normal(s + np.zeros(2)), lambda s: constraints.positive_ordered_vector),
        (lambda s: dist.Poisson(s), lambda s: constraints.integer_interval(1, 50)),
    ],
)
def test_a_restriction_whose_mass_depends_on_latents_is_refused(prior, support):
    m = pg.Model()
    s = m.latent("s", dist.Exponential(1))
    with pytest.raises(
        ValueError, match=r"'x'.*may depend on other latents.*TruncatedDistribution"
    ):
        m.latent("x", prior(s), support=support(s))
    m.latent("x", prior(s), support=support(s), unnormalised=True)


def test_a_restriction_whose_mass_is_constant_is_allowed():
    m = pg.Model()
    s = m.latent("s", dist.Exponential(1))
    for k, loc in enumerate([s * np.ones(3), pg.full(3, s), pg.zeros(3) + 2 * s]):
        m.latent(f"alike{k}", dist.Normal(loc, s), support=constraints.ordered_vector)
    m.latent("shifted", dist.Normal(s + np.arange(3), 2), support=constraints.ordered_vector)
    m.latent("open", dist.Normal(0, s), support=constraints.interval(0, np.inf))
    m.latent("half", dist.StudentT(s, 0, s), support=constraints.positive)
    m.latent("flat", dist.Flat(), support=constraints.interval(0, s))
    m.latent("count", dist.Poisson(s), support=constraints.integer_interval(0, 50))


def test_lengths_can_come_from_data(m):
    x = m.data("x", np.ones((5, 2)))
    assert len(x) == 5
    m.latent("by_row", dist.Normal(0, 1), shape=x.shape[0])
    m.latent("by_count", dist.Normal(0, 1), shape=(m.data("n", 4), 2), dims=("new", None))
    assert "latent 'by_row', shape (5,)" in repr(m)
    assert list(m.coords["new"]) == [0, 1, 2, 3]


def test_data_are_copied():
    m, y = pg.Model(), np.zeros(2)
    m.observe("y", dist.Normal(m.latent("mu", dist.Flat()), 1), y)
    y += 100
    assert m.log_density({"mu": 0}) == pytest.approx(2 * stats.norm.logpdf(0))


NORMAL = dist.Normal(0, 1)
MISTAKES = {
    "'mu' is taken, by latent 'mu'": lambda m: m.deterministic("mu", 1.0),
    "Observed 'k': The value -1 at index 1 is outside": lambda m: m.observe(
        "k", dist.Poisson(m["tau"]), [1, -1]
    ),
    "Observed 'k': The value 1.5 .* whole": lambda m: m.observe("k", dist.Poisson(1), [1.5]),
    "Observed 'k': The value 7 at index 1": lambda m: m.observe(
        "k", dist.Binomial(m.data("n", [9, 6]), 0.5), [7, 7]
    ),
    "Observed 'u': The value -1": lambda m: m.observe("u", dist.Uniform(0, m["tau"]), [-1.0]),
    r"Observed 'y': The shape \(3, 1\) does not fit": lambda m: m.observe(
        "y", dist.Normal(m["theta"], 1), Y[:, None]
    ),
    r"Observed 'y': The shape \(3,\) does not fit": lambda m: m.observe(
        "y", dist.Normal(m["theta"][:, None], 1), Y
    ),
    r"(?s)Observed 'y': .*\(3,\) and \(2,\) do not broadcast": lambda m: m.observe(
        "y", dist.Normal(m["theta"] + m.data("x", [1, 2]), 1), Y
    ),
    "Observed 'y': The dimension 'school' has length 3": lambda m: m.observe(
        "y", NORMAL, [1.0, 2.0], dims="school"
    ),
    "Observed 'y': In Normal, scale must be a positive": lambda m: m.observe(
        "y", dist.Normal(0, m.data("sigma", -SIGMA)), Y
    ),
    "Observed 'y': index 3 is out of range|Observed 'y': In .* index 3": lambda m: m.observe(
        "y", dist.Normal(m["theta"][m.data("group", [1, 2, 3])], 1), Y
    ),
    "Observed 'y': An array .* is NaN at index 1": lambda m: m.observe(
        "y", dist.Normal(m["mu"] * np.array([1, np.nan, 3]), 1), Y
    ),
    "Observed 'y': .* depends on latents": lambda m: m.observe("y", NORMAL, m["theta"]),
    "Observed 'y': The values must be real numbers": lambda m: m.observe("y", NORMAL, ["1"]),
    "Data 'x': The value is NaN at index 1": lambda m: m.data("x", pd.array([1, None], "Int64")),
    r"Latent 'z': The shape \(4,\) does not fit": lambda m: m.latent(
        "z", dist.Normal(m["theta"], 1), shape=4
    ),
    "Latent 'z': The length of the dimension 'shcool'": lambda m: m.latent(
        "z", NORMAL, dims="shcool"
    ),
    "Latent 'z': A shape must be whole": lambda m: m.latent("z", NORMAL, shape=2.5),
    "Latent 'z': Normal is a family": lambda m: m.latent("z", dist.Normal),
    "Latent 'z': Its shape is": lambda m: m.latent("z", NORMAL, support=constraints.simplex),
    "Latent 'z': .* is not a variable of this model": lambda m: m.latent(
        "z", dist.Normal(pg.Model().latent("other", NORMAL), 1)
    ),
    "'school' cannot name both": lambda m: m.latent("school", NORMAL),
    "'draw' is an axis of every result": lambda m: m.latent("draw", NORMAL),
    "Factor 'f': A log density must be real": lambda m: m.factor("f", m["mu"] > 0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_by_name_and_adds_no_term(m, message):
    values = {"mu": 0, "tau": 1, "theta": 0}
    before = m.log_density(values)
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        MISTAKES[message](m)
    assert m.log_density(values) == before


@pytest.mark.parametrize("labels", [8, ["a", "a"], [[1, 2]]])
def test_labels_must_be_a_list_without_repeats(labels):
    with pytest.raises(ValueError, match="school"):
        pg.Model(coords={"school": labels})


def test_latents_along_listed_labels_can_be_joined_beside_a_series():
    m = pg.Model(coords={"soil": ["clay", "sand"], "crop": ["oats"]})
    x = m.data("x", pd.Series([1.0, 2.0]))
    b = pg.concatenate([m.latent(f"b_{dim}", dist.Normal(), dims=dim) for dim in ("soil", "crop")])
    assert m.deterministic("terms", x[:, None] * b).ndim == 2
