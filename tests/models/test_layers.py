import jax
import numpy as np
import pytest

import probgraph as pg
from probgraph.models.layers import Dense, Embedding, LayerNorm, dropout
from tests.host import on_host


def test_dense_and_layer_norm_follow_their_formulas():
    x = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    params = Dense(4, 5).init(0) | {"bias": np.arange(5, dtype=np.float32)}
    y = Dense(4, 5)(jax.tree.map(pg.shared, params), x)
    assert (y.shape, y.dtype) == ((2, 3, 5), np.float32)
    np.testing.assert_allclose(y.eval(), x @ params["weight"] + params["bias"], atol=1e-5)
    expected = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(LayerNorm(4)(LayerNorm(4).init(), x).eval(), expected, atol=1e-5)


def test_weights_start_at_their_stated_size():
    weight = Dense(100, 100, gain=2).init(0)["weight"]
    assert weight.std() == pytest.approx(0.2, rel=4 / np.sqrt(2 * weight.size))


def test_an_id_out_of_range_is_an_error_or_nan():
    layer, ids = Embedding(3, 2), pg.vector("ids", "int32")
    params = layer.init(0)
    vectors = layer(params, ids)
    np.testing.assert_array_equal(vectors.eval({ids: [2, 0]}), params["table"][[2, 0]])
    for bad in (3, -1):
        with pytest.raises(ValueError, match="token id is outside the range from 0 to 2"):
            vectors.eval({ids: [0, bad]})
    assert np.isnan(pg.to_jax([ids], vectors)(np.array([3, -1], np.int32))).all()


def test_bytes_can_be_ids_and_labels():
    layer, ids = Embedding(256, 256), np.uint8([0, 255])
    table = layer.init(0)["table"]
    np.testing.assert_array_equal(on_host(layer({"table": table}, ids)), table[ids])
    np.testing.assert_allclose(on_host(pg.nn.cross_entropy(np.zeros((2, 256)), ids)), np.log(256))


def test_lengths_that_are_known_late_do_not_broadcast():
    x, layer = pg.matrix("x"), LayerNorm(3)
    with pytest.raises(ValueError, match="last axis of length 3, but axis -1 has the length 1"):
        layer(layer.init(), x).eval({x: np.ones((2, 1))})
    with pytest.raises(ValueError, match=r"shape \(3, 2\), but axis -2 has the length 1"):
        Dense(3, 2)({"weight": x, "bias": np.zeros(2)}, np.ones(3)).eval({x: np.ones((1, 2))})


def test_dropout_keeps_the_mean_and_needs_a_stream():
    x = pg.ones(4000, "float32")
    assert dropout(x, 0.2, None) is x
    y = dropout(x, 0.2, pg.RandomStream(0)).eval()
    assert y.dtype == np.float32
    assert set(y) == {0, 1.25}
    assert abs(y.mean() - 1) < 4 * 0.5 / np.sqrt(y.size)


def test_wrong_sizes_are_named():
    with pytest.raises(ValueError, match="In Dense, outputs must be a positive whole number"):
        Dense(3, 0)
    with pytest.raises(pg.ShapeError, match="last axis of length 3"):
        Dense(3, 2)(Dense(3, 2).init(0), np.ones(4))
    with pytest.raises(pg.ShapeError, match=r"'weight' must have the shape \(3, 2\)"):
        Dense(3, 2)(Dense(3, 1).init(0), np.ones(3))
