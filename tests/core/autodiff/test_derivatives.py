import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probgraph as pg

x, z, a = pg.vector("x"), pg.vector("z"), pg.scalar("a")
X = np.array([0.3, -1.2, 2.0])


def test_branches_not_taken_and_infinities_add_nothing():
    assert pg.grad(pg.where(a > 0, pg.sqrt(a), 2 * a), a).eval({a: -4}) == 2
    assert pg.grad(pg.grad(pg.sin(a) ** 2, a), a).eval({a: 0}) == 2
    nothing = pg.logsumexp(pg.stack([a - np.inf, a - np.inf]))
    assert pg.grad(pg.logsumexp(pg.stack([nothing, 3 * a])), a).eval({a: 1}) == 3


def test_theanos_arguments():
    y = x * x
    cost = pg.sum(y * x)
    assert_allclose(pg.grad(cost, x, consider_constant=[y]).eval({x: X}), X**2)
    assert_allclose(pg.grad(None, x, known_grads={y: z}).eval({x: X, z: X}), 2 * X**2)
    assert_allclose(pg.grad(cost, y).eval({x: X}), X)
    assert_allclose(pg.grad(pg.sum(pg.stop_gradient(y) * x), x).eval({x: X}), X**2)
    with pytest.raises(pg.DisconnectedInputError):
        pg.grad(cost, z)
    with pytest.warns(UserWarning, match="does not depend"):
        assert_array_equal(pg.grad(cost, z, disconnected_inputs="warn").eval({z: X}), 0)


def recurrence(xp, scan, x):
    def step(state, row):
        new = xp.tanh(state * row + x[::-1])
        return new, xp.where(new[0] > 0, new[1] ** 2, new[2])

    last, ys = scan(step, xp.sin(x), x)
    return xp.outer(last, ys)[:2]


@pytest.mark.slow(optimised=False)
def test_every_derivative_of_a_loop_matches_jax():
    y = recurrence(pg, pg.loop, x)
    cost, u = pg.sum(y**2), np.arange(6.0).reshape(2, 3)
    graphs = [pg.jacobian(y, x), pg.hessian(cost, x), pg.jvp(y, x, z), pg.vjp(y, x, u)]
    found = pg.function([x, z], [*graphs, pg.hessian_vector_product(cost, x, z)])(X, X + 1)
    with jax.enable_x64(True):
        jacobian = jax.jit(jax.jacobian(lambda x: recurrence(jnp, jax.lax.scan, x)))(X)
        hessian = jax.jit(jax.hessian(lambda x: jnp.sum(recurrence(jnp, jax.lax.scan, x) ** 2)))(X)
    jacobian, hessian = np.array(jacobian), np.array(hessian)
    products = jacobian @ (X + 1), np.tensordot(u, jacobian), hessian @ (X + 1)
    for ours, theirs in zip(found, [jacobian, hessian, *products], strict=True):
        assert_allclose(ours, theirs, rtol=1e-11, atol=1e-14)


def test_vectorize_broadcasts_batches_and_lets_loops_differ():
    halved = pg.while_loop(lambda s: s > 1, lambda s: s / 2, a)
    y = pg.cond(a > 3, lambda: halved * x, lambda: -x)
    found = pg.vectorize(y, {a: np.array([[2.0], [12.0]]), x: np.stack([X, 2 * X, 3 * X])}).eval()
    assert_allclose(found, np.array([-1, 0.75])[:, None, None] * np.outer([1, 2, 3], X))


def test_custom_gradients_hold_in_every_mode_and_leave_captured_variables_alone():
    rounded = pg.custom_gradient(lambda x: a * pg.round(x), lambda g, y, x: g * x**2)
    y = pg.map(rounded, x)[0]
    graphs = [y, *pg.grad(y.sum(), [x, a]), pg.jvp(y, x, x), pg.diag(pg.hessian(y.sum(), x))]
    batch = pg.vectorize(rounded(x), {x: z[None]})
    found = pg.function([x, z, a], [*graphs, pg.grad(batch.sum(), z)])(X, X, 3)
    for ours, right in zip(found, [3 * X.round(), X**2, 1, X**3, 2 * X, X**2], strict=True):
        assert_allclose(ours, right)


def test_verify_grad_tells_right_from_wrong():
    pg.verify_grad(lambda x, a: pg.sin(x * a), [X, 2])
    with pytest.raises(pg.GradientError, match=r"entry \(0,\) of argument 0"):
        pg.verify_grad(pg.custom_gradient(pg.sin, lambda g, y, x: 1.001 * g * pg.cos(x)), [X])
