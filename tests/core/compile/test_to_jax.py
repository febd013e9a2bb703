import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probgraph as pg


def affine(params, x, *, scale=1.0, axis=None):
    return {"sum": pg.sum(scale * (params["w"] * x + params["b"]), axis)}


PARAMS, X = {"w": jnp.array([2.0, 3.0]), "b": 1.0}, np.array([[1.0, 2.0], [3.0, 4.0]])


def test_array_arguments_are_traced_and_others_are_static():
    f = pg.to_jax(affine)
    assert f(PARAMS, X)["sum"] == 30
    assert f(PARAMS, X, axis=1)["sum"].tolist() == [10, 20]
    assert jax.jit(jax.vmap(f, (None, 0)))(PARAMS, X)["sum"].tolist() == [10, 20]
    slopes, slope = jax.grad(lambda p, s: f(p, X, scale=s)["sum"], (0, 1))(PARAMS, 0.5)
    assert (slopes["w"].tolist(), slopes["b"], slope) == ([2, 3], 2, 30)


def test_a_graph_is_built_once_for_each_signature():
    built = []
    f = pg.to_jax(lambda x, n: built.append(n) or x * n)
    found = [f(jnp.arange(size), n) for size, n in [(2, 1), (2, 1), (3, 1), (3, 1.0)]]
    assert len(built) == 3
    assert [x.dtype.kind for x in found] == list("iiif")


@pytest.mark.parametrize(("given", "wanted"), [("float16",) * 2, ("bfloat16", "float32")])
def test_a_traced_python_number_stays_weak_and_bfloat16_is_widened(given, wanted):
    found = jax.jit(pg.to_jax(pg.multiply))(jnp.ones(2, given), 0.5)
    assert found.dtype == wanted
    assert found.tolist() == [0.5, 0.5]


def test_draws_follow_the_key():
    f = pg.to_jax(lambda x: pg.RandomStream(0).normal(x))
    first, again, other = (f(jnp.zeros(()), key=jax.random.key(seed)) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jax.jit(pg.exp)(1.0), r"JAX is tracing.*pg\.to_jax\(function\)"),
        (lambda: jax.grad(lambda x: pg.sum([x, x]))(1.0), "JAX is tracing"),
        (lambda: pg.to_jax(pg.exp)(pg.scalar()), "takes arrays"),
        (lambda: pg.to_jax([pg.scalar()]), "or a function alone"),
        (lambda: pg.to_jax(pg.exp, pg.scalar()), "or a function alone"),
    ],
)
def test_passing_nodes_or_keys_as_arrays_gives_a_helpful_error(call, message):
    with pytest.raises(TypeError, match=message):
        call()
