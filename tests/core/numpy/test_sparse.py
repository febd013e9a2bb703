"""Products with SciPy's sparse matrices, against the dense ones."""

import numpy as np
import pytest
from scipy import sparse

import probgraph as pg
from probgraph import distributions as dist
from tests.host import on_host

rng = np.random.default_rng(0)
DENSE = rng.normal(size=(4, 3)) * [[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 0, 0]]
FORMATS = ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"]
CLASSES = [getattr(sparse, f"{x}_{kind}") for x in FORMATS for kind in ("array", "matrix")]


def value(build, x):
    leaf = pg.tensor("x", np.shape(x), np.asarray(x).dtype)
    return on_host(build(leaf), {leaf: x})


@pytest.mark.parametrize("kind", CLASSES)
def test_every_format_multiplies_from_either_side(kind):
    right, left = rng.normal(size=3), rng.normal(size=4)
    np.testing.assert_allclose(value(lambda x: kind(DENSE) @ x, right), DENSE @ right)
    np.testing.assert_allclose(value(lambda x: x @ kind(DENSE), left), left @ DENSE)


@pytest.mark.parametrize("product", [pg.matmul, pg.dot, np.matmul, lambda a, b: a.dot(b)])
def test_the_functions_take_a_sparse_matrix(product):
    a, right, left = sparse.csr_array(DENSE), rng.normal(size=(3, 2)), rng.normal(size=(2, 4))
    np.testing.assert_allclose(value(lambda x: product(a, x), right), DENSE @ right)
    np.testing.assert_allclose(value(lambda x: product(x, a), left), left @ DENSE)


def test_batches_vectors_repeats_and_empty_matrices():
    a, batch = sparse.csr_array(DENSE), rng.normal(size=(2, 3, 4))
    np.testing.assert_allclose(value(lambda x: a @ x @ a, batch), DENSE @ batch @ DENSE)
    row = sparse.coo_array(DENSE[0])
    np.testing.assert_allclose(value(lambda x: row @ x, batch), DENSE[0] @ batch)
    repeats = sparse.coo_array(([1, 2], ([0, 0], [1, 1])), shape=(1, 2))
    assert value(lambda x: repeats @ x, np.array([5, 7])).tolist() == [21]
    assert value(lambda x: sparse.csr_array((2, 3)) @ x, np.ones(3)).tolist() == [0, 0]


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_array, sparse.csr_matrix])
def test_a_scalar_may_come_first(kind):
    a, x = kind(DENSE), np.arange(3.0)
    for build in lambda s: s * a @ x, lambda s: a * s @ x, lambda s: x @ (s * a.T * 1):
        np.testing.assert_allclose(value(build, 2.0), 2 * DENSE @ x)


def test_a_loop_keeps_single_precision():
    a, x = sparse.csr_array(DENSE[:3].astype("float32")), np.ones(3, "float32")
    start = pg.vector("start", "float32", shape=3)
    found = pg.loop(lambda state, _: (a @ state, None), start, length=2)[0].eval({start: x})
    assert found.dtype == "float32"
    np.testing.assert_allclose(found, a @ a @ x, 1e-5)


def test_a_star_means_what_it_does_in_scipy():
    x = np.arange(3.0)
    np.testing.assert_allclose(value(lambda x: sparse.csr_matrix(DENSE) * x, x), DENSE @ x)
    with pytest.raises(TypeError, match="entry by entry"):
        sparse.csr_array(DENSE) * pg.vector()
    with pytest.raises(TypeError, match="toarray"):
        pg.vector() + sparse.csr_array(DENSE)
    with pytest.raises(TypeError, match="symbolic"):
        np.asarray(pg.vector())


def test_a_huge_matrix_has_a_gradient_and_checks_its_length():
    n, x = 200_000, pg.vector("x")
    differences = sparse.eye_array(n - 1, n, k=1) - sparse.eye_array(n - 1, n)
    gradient = pg.function([x], pg.grad(pg.sum((differences @ x) ** 2) / 2, x))
    point = rng.normal(size=n)
    np.testing.assert_allclose(gradient(point), differences.T @ (differences @ point), atol=1e-12)
    with pytest.raises(ValueError, match="200000 entries"):
        gradient(np.ones(n + 1))
    with pytest.raises(pg.ShapeError, match="200000 entries"):
        differences @ pg.vector(shape=3)


@pytest.mark.slow(optimised=False)
def test_predictions_follow_the_neighbours_and_refuse_new_rows():
    ring, values = sparse.csr_array(np.roll(np.eye(5), 1, 0) + np.eye(5, k=2)), np.arange(5.0)
    m = pg.Model()
    x, b = m.data("x", values, dims="row"), m.latent("b", dist.Normal(0, 1))
    u = m.latent("u", dist.Normal(0, 1), shape=5)
    lag = m.deterministic("lag", b * (ring @ x), dims="row")
    design = m.deterministic("design", ring @ u + x, dims="row")
    m.observe("y", dist.Normal(lag + design, 1), values, dims="row")
    idata = pg.laplace(m, draws=4, seed=0)
    new = pg.sample_predictive(pg.do(m, {"x": values**2}), idata, var_names="lag", seed=0)
    expected = idata["posterior"]["b"].values[..., None] * (ring @ values**2)
    np.testing.assert_allclose(new["posterior_predictive"]["lag"], expected)
    for name in "lag", "design":
        with pytest.raises(ValueError, match=r"plain array|entries along"):
            pg.sample_predictive(m, idata, data={"x": [7.0, 8.0]}, var_names=name, seed=0)
