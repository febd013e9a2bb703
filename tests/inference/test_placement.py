"""Dividing a model's observations among devices."""

import math
import re

import jax
import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import devices
from probgraph.inference.placement import place
from probgraph.inference.target import target_of
from probgraph.ppl.density.joint import Density

ROWS, GROUPS = 1003, 7


def columns(seed, rows=ROWS, width=3):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(rows, width))


def logistic(seed=0):
    rng, x = columns(seed)
    y = rng.integers(2, size=ROWS)
    m = pg.Model()
    m.observe("y", dist.Bernoulli(logits=x @ m.latent("b", dist.Normal(0, 1), shape=3)), y)

    def reference(b):
        return stats.norm.logpdf(b).sum() + stats.bernoulli.logpmf(y, special.expit(x @ b)).sum()

    return m, reference


def poisson():
    rng, x = columns(1)
    group, y = rng.integers(GROUPS, size=ROWS), rng.poisson(2, ROWS)
    m = pg.Model()
    b, a = (m.latent(name, dist.Normal(0, 1), shape=n) for name, n in [("b", 3), ("a", GROUPS)])
    m.observe("y", dist.Poisson(pg.exp(x @ b + a[group])), y)

    def reference(u):
        rate = np.exp(x @ u[:3] + u[3:][group])
        return stats.norm.logpdf(u).sum() + stats.poisson.logpmf(y, rate).sum()

    return m, reference


def two_student_regressions():
    (rng, x), (_, z) = columns(2), columns(3, rows=514)
    y, w = rng.normal(size=ROWS), rng.normal(size=514)
    m = pg.Model()
    b = m.latent("b", dist.Normal(0, 1), shape=3)
    scale = pg.exp(m.latent("s", dist.Normal(0, 1)))
    m.observe("y", dist.StudentT(4, x @ b, scale), y)
    m.observe("w", dist.StudentT(6, b @ z.T, scale), w)

    def reference(u):
        parts = stats.t.logpdf(y, 4, x @ u[:3], np.exp(u[3])), stats.norm.logpdf(u)
        return sum(map(np.sum, parts)) + stats.t.logpdf(w, 6, z @ u[:3], np.exp(u[3])).sum()

    return m, reference


def softmax():
    rng, x = columns(4, width=2)
    y = rng.integers(GROUPS, size=ROWS)
    m = pg.Model()
    m.observe("y", dist.Categorical(logits=x @ m.latent("b", dist.Normal(0, 1), shape=(2, 7))), y)

    def reference(b):
        logs = special.log_softmax(x @ b.reshape(2, GROUPS), 1)
        return stats.norm.logpdf(b).sum() + logs[np.arange(ROWS), y].sum()

    return m, reference


def stacked_logits():
    rng, x = columns(5)
    y = rng.integers(3, size=ROWS)
    m = pg.Model()
    b = m.latent("b", dist.Normal(0, 1), shape=3)
    m.observe("y", dist.Categorical(logits=pg.stack([0 * y, x @ b, x[:, 0] * b[0]], -1)), y)

    def reference(b):
        logs = special.log_softmax(np.c_[0 * y, x @ b, x[:, 0] * b[0]], 1)
        return stats.norm.logpdf(b).sum() + logs[np.arange(ROWS), y].sum()

    return m, reference


def correlated_rows():
    _, x = columns(6)
    m = pg.Model()
    b = m.latent("b", dist.Normal(0, 1), shape=3)
    root = np.eye(3) + np.tri(3, k=-1) * b
    m.observe("x", dist.MultivariateStudentT(4, b, root), x)

    def reference(b):
        root = np.eye(3) + np.tri(3, k=-1) * b
        return (
            stats.norm.logpdf(b).sum() + stats.multivariate_t(b, root @ root.T, 4).logpdf(x).sum()
        )

    return m, reference


def gaps_and_a_mean_over_rows():
    rng, x = columns(7)
    y = np.where(rng.random(ROWS) < 0.1, np.nan, rng.normal(size=ROWS))
    m = pg.Model()
    # Its gradient would be NaN in a row of zeros.
    size = pg.sqrt(x**2 @ pg.exp(m.latent("b", dist.Normal(0, 1), shape=3)))
    m.observe("y", dist.StudentT(4, size - pg.mean(size), 1), y)

    def reference(b):
        size = np.sqrt(x**2 @ np.exp(b))
        return stats.norm.logpdf(b).sum() + np.nansum(stats.t.logpdf(y, 4, size - size.mean()))

    return m, reference


def a_series_in_each_row():
    rng, x = columns(8, width=4)
    y = rng.normal(size=x.T.shape)
    m = pg.Model()
    b = m.latent("b", dist.Normal(0, 1), shape=2)
    levels, _ = pg.scan(lambda x, level: pg.tanh(b[0] * level) + b[1] * x, x.T, pg.zeros(ROWS))
    m.observe("y", dist.StudentT(4, levels, 1), y)

    def reference(b):
        levels = [0]
        for column in x.T:
            levels.append(np.tanh(b[0] * levels[-1]) + b[1] * column)
        return stats.norm.logpdf(b).sum() + stats.t.logpdf(y, 4, levels[1:]).sum()

    return m, reference


MODELS = logistic, poisson, two_student_regressions, softmax
MODELS += stacked_logits, correlated_rows, gaps_and_a_mean_over_rows, a_series_in_each_row


def run(target, points):
    """The densities and gradients of a batch, and the compiled program."""
    with jax.enable_x64(True):
        batched = jax.jit(jax.vmap(target.evaluate, (0, None)))
        compiled = batched.lower(points, target.data).compile()
        return *map(np.asarray, compiled(points, target.data)), compiled.as_text()


def largest_exchange(text):
    exchanges = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    results = re.findall(rf"= (.*?) (?:{exchanges})(?:-start)?\(", text)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return max(math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)


def points_for(target):
    return np.random.default_rng(0).normal(0, 0.3, (5, target.size))


@pytest.mark.quick_for("logistic")
@pytest.mark.parametrize("build", MODELS)
def test_divided_rows_give_the_same_density_and_stay_where_they_are(build):
    model, reference = build()
    target = target_of(Density(model))
    points = points_for(target)
    values, gradients, _ = run(target, points)
    steps = 1e-5 * np.eye(target.size)
    slopes = [(reference(points[0] + h) - reference(points[0] - h)) / 2e-5 for h in steps]
    np.testing.assert_allclose(values, [*map(reference, points)], rtol=1e-12)
    np.testing.assert_allclose(gradients[0], slopes, rtol=1e-6, atol=1e-6)
    for count in 1, 2, 4:
        divided = place(target, devices.mesh_of(count), "data")
        *found, text = run(divided, points)
        np.testing.assert_allclose(found[0], values, rtol=1e-12)
        np.testing.assert_allclose(found[1], gradients, rtol=1e-10)
        shares = [x.addressable_shards[0].data.shape for x in jax.tree.leaves(divided.data)]
        assert max(max(shape) for shape in shares) == math.ceil(ROWS / count)
        # Only gradients cross: of the position, or of a 3 x 3 factor.
        assert count == 1 or largest_exchange(text) <= len(points) * max(target.size, 9)


def test_other_data_of_the_same_shape_share_a_kernel():
    mesh = devices.mesh_of(2)
    first, second = (place(target_of(Density(logistic(i)[0])), mesh, "data") for i in (0, 1))
    assert first.evaluate == second.evaluate
    assert hash(first.evaluate) == hash(second.evaluate)


def test_a_tall_product_is_one_matmul_in_full_precision():
    target = target_of(Density(logistic()[0]), dtype="float32")
    points = points_for(target).astype("float32")
    with jax.enable_x64(True):
        text = jax.jit(jax.vmap(target.evaluate, (0, None))).lower(points, target.data).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line and f"{ROWS}x3" in line]
    assert len(products) == 2
    assert all("HIGHEST" in line for line in products)
    assert f"5x{ROWS}x3" not in text


def test_chains_get_copies_and_other_splits_are_refused():
    target, mesh = target_of(Density(logistic()[0])), devices.mesh_of(4)
    for copy, array in zip(
        *map(jax.tree.leaves, (place(target, mesh, "chains").data, target.data)), strict=True
    ):
        assert copy.is_fully_replicated
        assert len(copy.devices()) == 4
        assert copy.dtype == array.dtype
    with pytest.raises(ValueError, match="split must be"):
        place(target, mesh, "rows")


def smoothed(x):
    return pg.scan(lambda x, level: pg.tanh(level) + x, x, pg.zeros(()))[0]


@pytest.mark.parametrize("kind", ["statistics", "series"])
def test_says_when_there_is_nothing_to_divide(kind):
    rng, x = columns(0, width=40 if kind == "statistics" else 2)
    m = pg.Model()
    mean = x @ m.latent("b", dist.Normal(0, 1), shape=x.shape[1])
    noise = dist.Normal(mean, 1) if kind == "statistics" else dist.StudentT(4, smoothed(mean), 1)
    m.observe("y", noise, rng.normal(size=ROWS))
    with pytest.warns(pg.SamplingWarning, match="no rows to divide"):
        place(target_of(Density(m)), devices.mesh_of(4), "data")


def test_data_beside_an_unknown_for_each_row_stay_whole():
    m = pg.Model()
    m.latent("p", dist.Dirichlet(np.linspace(1, 2, 300)))
    with pytest.warns(pg.SamplingWarning, match="no rows to divide"):
        place(target_of(Density(m)), devices.mesh_of(4), "data")


def test_says_when_most_of_the_data_stay_whole():
    rng, x = columns(0)
    m = pg.Model()
    b = m.latent("b", dist.Normal(0, 1), shape=3)
    m.observe("y", dist.StudentT(4, smoothed(x @ b), 1), rng.normal(size=ROWS))
    m.observe("w", dist.StudentT(4, b[0], 1), rng.normal(size=100))
    with pytest.warns(pg.SamplingWarning, match="in only 2% of the data") as caught:
        place(target_of(Density(m)), devices.mesh_of(4), "data")
    assert caught[0].filename == __file__


@pytest.mark.slow(optimised=False)
def test_a_large_matrix_stays_divided_when_its_product_is_gathered():
    rng, x = columns(0, rows=16_385, width=64)
    m = pg.Model()
    mean = smoothed(x @ m.latent("b", dist.Normal(0, 1), shape=64))
    m.observe("y", dist.StudentT(4, mean, 1), rng.normal(size=len(x)))
    target = target_of(Density(m))
    divided, points = place(target, devices.mesh_of(4), "data"), points_for(target)
    *found, text = run(divided, points)
    assert [x.padded.shape for x in divided.data.arrays if isinstance(x, devices.Split)] == [
        (16_388, 64)
    ]
    assert largest_exchange(text) <= len(points) * 16_388
    for ours, whole in zip(found, run(target, points)):
        np.testing.assert_allclose(ours, whole, rtol=1e-9)
