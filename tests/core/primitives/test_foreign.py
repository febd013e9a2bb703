import time
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import probgraph as pg

x, a, k = pg.vector("x"), pg.scalar("a"), pg.scalar("k", "int64")
X = np.array([-4.0, 1.0, 9.0])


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
