import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probgraph as pg
from probgraph.compat import nnet

x, z, a = pg.vector("x"), pg.vector("z"), pg.scalar("a")
X = np.array([0.3, -1.2, 2.0])


def test_branches_not_taken_and_infinities_add_nothing():
    assert pg.grad(pg.where(a > 0, pg.sqrt(a), 2 * a), a).eval({a: -4}) == 2
    assert pg.grad(pg.grad(pg.sin(a) ** 2, a), a).eval({a: 0}) == 2
    nothing = pg.logsumexp(pg.stack([a - np.inf, a - np.inf]))
    assert pg.grad(pg.logsumexp(pg.stack([nothing, 3 * a])), a).eval({a: 1}) == 3


@pytest.mark.slow(optimised=False)
def test_the_incomplete_beta_has_slopes_in_whole_number_shapes():
    y = pg.special.betainc(x[0], x[1], x[2])
    value, gradient = pg.function([x], [y, pg.grad(y, x)])([2, 3, 0.4])
    assert_allclose([value, *gradient], [0.5248, -0.24086937608756, 0.1563443364136, 1.728], 1e-12)


@pytest.mark.parametrize("point", [(3.0, 9.0), (1.0, 2.5), (0.01, 1e-5), (5e4, 5.1e4)])
def test_the_incomplete_gamma_has_a_slope_in_its_shape(point):
    with mpmath.workdps(40):
        right = mpmath.diff(lambda s: mpmath.gammainc(s, point[1], regularized=True), point[0])
    found = pg.grad(pg.special.gammaincc(x[0], x[1]), x).eval({x: point})[0]
    assert found == pytest.approx(float(right), rel=1e-9)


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


def test_batch_normalisation():
    data, scale = np.random.default_rng(0).normal(size=(4, 3, 2)), X
    mean, var = data.mean((0, 2)), data.var((0, 2))
    expected = (data - mean[:, None]) / np.sqrt(var + 1e-4)[:, None] * scale[:, None] + 1
    graph = pg.nn.batch_norm_train(data, scale, np.ones(3), "spatial", 1e-4, 0.25, X, X**2)
    running = 0.75 * X + 0.25 * mean, 0.75 * X**2 + 0.25 * var * 8 / 7
    for ours, right in zip(
        pg.function([], graph)(), [expected, mean, (var + 1e-4) ** -0.5, *running]
    ):
        assert_allclose(ours, right)
    assert_allclose(pg.nn.batch_norm_test(data, X, np.ones(3), mean, var, (0, 2)).eval(), expected)

    def gradient(data, scale):
        out = pg.nn.batch_norm_train(data, scale, 0, "spatial")[0]
        return pg.grad(pg.sum(pg.sin(out)), data)

    pg.verify_grad(gradient, [data, scale])


@pytest.mark.parametrize("name", ["relu", "elu", "silu", "gelu", "softmax", "log_softmax"])
def test_activations_match_jax(name):
    y = getattr(pg.nn, name)(x)
    value, jacobian = pg.function([x], [y, pg.jacobian(y, x)])(X)
    with jax.enable_x64(True):
        theirs = getattr(jax.nn, name)
        assert_allclose(value, jax.jit(theirs)(X))
        assert_allclose(jacobian, jax.jit(jax.jacobian(theirs))(X), atol=1e-15)


def test_cross_entropies_are_stable():
    logits = np.array([0, 2000, -np.inf])
    losses = [
        pg.nn.cross_entropy(x, 0),
        pg.nn.cross_entropy(x, [0.5, 0.5, 0]),
        nnet.categorical_crossentropy(pg.nn.softmax(x), 0),
        nnet.binary_crossentropy(pg.sigmoid(x[1]), 0),
        pg.nn.binary_cross_entropy(x[1], 0.5),
    ]
    values, gradient = pg.function([x], [losses, pg.grad(losses[1], x)])(logits)
    assert (values, gradient.tolist()) == ([2000, 1000, 2000, 2000, 1000], [-0.5, 0.5, 0])
    with pytest.raises(ValueError, match="label is outside"):
        pg.nn.cross_entropy(x, -1).eval({x: X})
    with pytest.raises(ValueError, match="over 1 classes is scored against 3"):
        pg.nn.cross_entropy(x, [2]).eval({x: X})


def test_hierarchical_softmax():
    rng = np.random.default_rng(0)
    data, *weights = (rng.normal(size=s) for s in [(4, 5), (5, 2), (2,), (2, 5, 3), (2, 3)])
    target = np.array([4, 0, 2, 3])
    every, chosen = (pg.nn.hierarchical_softmax(data, *weights, t).eval() for t in (None, target))
    w1, b1, w2, b2 = weights
    top, within = np.exp(data @ w1 + b1), np.exp(np.einsum("bf,cfo->bco", data, w2) + b2)
    expected = (top / top.sum(1, keepdims=True))[..., None] * within / within.sum(2, keepdims=True)
    assert_allclose(every, expected.reshape(4, 6))
    assert_allclose(nnet.h_softmax(data, 4, 5, 2, 3, *weights).eval(), every[:, :5])
    assert_allclose(chosen, every[np.arange(4), target])
    pg.verify_grad(lambda *w: nnet.h_softmax(data, 4, 5, 2, 3, *w, target), weights)
