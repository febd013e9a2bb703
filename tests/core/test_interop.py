import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import probgraph as pg

x, a, k = pg.vector("x"), pg.scalar("a"), pg.scalar("k", "int64")
X = np.array([-4.0, 1.0, 9.0])


@pytest.mark.quick_for("False")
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


def test_wrap_jax():
    def split(parts, power):
        return {"head": jnp.sin(parts[0][:-1]) ** power * parts[1], "count": jnp.sum(parts[0] > 0)}

    found = pg.wrap_jax(split)((x, a), power=2)
    cost = pg.sum(found["head"])
    graphs = [found["count"], pg.grad(cost, a), pg.diag(pg.hessian(cost, x))]
    count, slope, curvature = pg.function([x, a], graphs)(X, 3)
    assert (count, slope) == (2, pytest.approx(np.sum(np.sin(X[:2]) ** 2), rel=1e-14))
    assert_allclose(curvature, [*(6 * np.cos(2 * X[:2])), 0], rtol=1e-13)


@pytest.mark.parametrize("has_buffers", [True, False])
def test_wrap_numpy_keeps_double_precision_in_loops_and_gradients(has_buffers, monkeypatch):
    if not has_buffers:  # as on an accelerator
        monkeypatch.setattr("probgraph.core.runtime.callbacks._buffer_callback", lambda: None)

    def slope(g, y, x):
        return -g * scipy.special.j1(x)

    j0 = pg.wrap_numpy(scipy.special.j0, shape=lambda x: x.shape, vjp=slope)
    ys = pg.map(j0, x)[0] + j0(x)
    value, gradient = pg.function([x], [ys, pg.grad(ys.sum(), x)])(X + 0.1)
    assert_allclose(value, 2 * scipy.special.j0(X + 0.1), rtol=1e-15)
    assert_allclose(gradient, -2 * scipy.special.j1(X + 0.1), rtol=1e-15)


def in_two_threads(output):
    compiled = pg.function([a], output)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(compiled, np.arange(8.0)))


def test_wrap_numpy_lets_threads_into_a_function_one_at_a_time():
    state = np.zeros(())

    def set_then_read(value):
        state[...] = value
        time.sleep(0.002)
        return state

    assert_allclose(in_two_threads(pg.wrap_numpy(set_then_read)(a)), np.arange(8))


def test_wrap_numpy_reports_mistakes():
    with pytest.raises(NotImplementedError, match="vjp="):
        pg.grad(pg.wrap_numpy(np.sum)(x), x)
    with pytest.raises(Exception, match=r"returned float64 of shape \(3,\)"):
        pg.wrap_numpy(np.sin)(x).eval({x: X})
