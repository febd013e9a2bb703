"""`to_jax` under JAX's transformations and control flow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg

x, a, k = pg.vector("x"), pg.scalar("a"), pg.scalar("k", "int64")
X = np.array([-4.0, 1.0, 9.0])


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("x64", [False, True])
def test_to_jax_keeps_our_derivatives_under_every_transformation(x64):
    step = lambda x, s: (s + pg.where(x > 0, pg.sqrt(x), 2 * x), pg.until(x > 5))  # noqa: E731
    f = pg.to_jax([x, a], pg.scan(step, x, a)[0][-1])
    data, slopes = np.append(X, 16), np.array([2, 0.5, 1 / 6, 0])
    curvature = np.diag([0, -1 / 4, -1 / 108, 0])
    with jax.enable_x64(x64):
        assert (f(data, 1.0), f(data, 1.0).dtype) == (-3, "float64" if x64 else "float32")
        for transform in jax.grad, jax.jacfwd, jax.jacrev:
            assert_allclose(jax.jit(transform(f))(data, 1.0), slopes, rtol=1e-6)
        assert_allclose(jax.hessian(f)(data, 1.0), curvature, rtol=1e-6)
        assert_allclose(jax.jacrev(jax.jacfwd(f))(data, 1.0), curvature, rtol=1e-6)
        rows = np.stack([data, data[::-1]], 1)
        assert_allclose(jax.vmap(f, (1, None))(rows, 1.0), [-3, 5])
        assert_allclose(jax.vmap(jax.grad(f), (1, None))(rows, 1.0)[1], [1 / 8, 0, 0, 0])


def test_to_jax_inside_jax_control_flow_with_whole_number_results():
    f = pg.to_jax([x], {"top": pg.max(x**2), "at": pg.argmax(x)})

    def total(rows):
        return jax.lax.scan(lambda s, row: (s + f(row)["top"] * f(row)["at"], None), 0.0, rows)[0]

    assert_allclose(jax.grad(total)(jnp.array([X, -X])), [[0, 0, 36], [0, 0, 0]])


def test_to_jax_is_explicit_about_state_and_sizes():
    weight = pg.shared(2.0, "weight")
    y = pg.scan(lambda s: s * weight, outputs_info=a, n_steps=k)[0]
    with pytest.raises(pg.MissingInputError, match="weight"):
        pg.to_jax([a, k], y)
    f = pg.to_jax([a, weight, k], y)
    assert jax.jit(f, static_argnums=2)(1.0, 3.0, 2).tolist() == [3, 9]
    with pytest.raises(TypeError, match="sets a size"):
        jax.jit(f)(1.0, 3.0, 2)
