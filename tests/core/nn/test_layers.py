"""Normalisation, activations and losses."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg
from probgraph.compat import nnet

x = pg.vector("x")
X = np.array([0.3, -1.2, 2.0])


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
