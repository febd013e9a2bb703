import functools

import jax
import numpy as np
import pytest
from scipy.special import softmax

import probgraph as pg
from probgraph.models import attention
from probgraph.models.attention import KeyValueCache, MultiHeadAttention
from tests.host import on_host

LAYER = MultiHeadAttention(6, 2)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def weights(layer):
    """With biases that are not zero."""
    return jax.tree.map(lambda x: x + 0.1 * normal(*x.shape), layer.init(0))


PARAMS = weights(LAYER)


def reference(params, x, memory, allowed=True):
    """For one sequence, a head at a time."""

    def dense(name, x):
        return x @ params[name]["weight"] + params[name]["bias"]

    split = (np.hsplit(dense(*a), 2) for a in (("query", x), ("key", memory), ("value", memory)))
    heads = [
        softmax(np.where(allowed, q @ k.T / 3**0.5, -np.inf), 1) @ v for q, k, v in zip(*split)
    ]
    return dense("output", np.hstack(heads))


def test_masks():
    paddings = attention.lengths_to_paddings([1, 3], 3)
    assert paddings.eval().tolist() == [[0, 1, 1], [0, 0, 0]]
    assert attention.padding_mask(paddings).eval().tolist() == [[[[1, 0, 0]]], [[[1, 1, 1]]]]
    assert attention.padding_mask([[0.0, 1.0]], [[1, 0]]).eval().tolist() == [[[[0, 0], [1, 0]]]]
    assert attention.causal_mask(2, 3).eval().tolist() == [[1, 1, 0], [1, 1, 1]]
    assert attention.segment_mask([[7, 2]], [[2, 2, 7]]).eval().tolist() == [
        [[[0, 0, 1], [1, 1, 0]]]
    ]
    ids = [[5, 5, 5, 0, 0, 9]]
    assert attention.segment_positions(ids).eval().tolist() == [[0, 1, 2, 0, 1, 0]]
    padded = attention.segment_positions(ids, [[1, 0, 0, 0, 0, 1]])
    assert padded.eval().tolist() == [[0, 0, 1, 0, 1, 0]]
    across_a_gap = attention.segment_positions([[5, 5, 0, 5, 9]], [[0, 0, 1, 0, 0]])
    assert on_host(across_a_gap).tolist() == [[0, 1, 0, 2, 0]]


def test_cross_attention_to_a_padded_memory_of_another_width():
    layer = MultiHeadAttention(6, 2, memory_width=4)
    params, x, memory = weights(layer), normal(2, 3, 6), normal(2, 5, 4)
    y = layer(params, x, memory, paddings=attention.lengths_to_paddings([2, 5], 5)).eval()
    assert y.dtype == np.float32
    for row, length in enumerate([2, 5]):
        np.testing.assert_allclose(
            y[row], reference(params, x[row], memory[row, :length]), atol=1e-5
        )


def test_several_axes_make_one_sequence_and_the_others_a_batch():
    x, paddings = normal(2, 3, 2, 4, 6), normal(2, 3, 2, 4) > 0.5
    y = LAYER(PARAMS, x, axes=(1, -2), paddings=paddings).eval()
    for i, j in np.ndindex(2, 2):
        real = ~paddings[i, :, j]
        expected = reference(PARAMS, x[i, :, j][real], x[i, :, j][real])
        np.testing.assert_allclose(y[i, :, j][real], expected, atol=1e-5)


@pytest.mark.parametrize("block_size", [None, 2])
def test_nan_in_the_padding_reaches_no_weight(block_size):
    x = pg.tensor("x", (2, 3, 6), "float32")
    params = jax.tree.map(lambda value: pg.shared(value, shape=value.shape), PARAMS)
    paddings = np.array([[0, 0, 1], [0, 0, 0]], bool)
    y = MultiHeadAttention(6, 2, block_size=block_size)(params, x, paddings=paddings)
    outputs = jax.tree.leaves([y, pg.grad(pg.sum(y**2), [x, params])])
    clean = normal(2, 3, 6)
    dirty = np.where(paddings[..., None], np.nan, clean)
    for a, b in zip(on_host(outputs, {x: clean}), on_host(outputs, {x: dirty})):
        assert np.isfinite(b).all()
        np.testing.assert_array_equal(a, b)


@functools.cache
def decoder():
    x, lengths = pg.tensor("x", (None, None, 6), "float32"), pg.vector("lengths", "int64")
    keys, values = (pg.tensor(None, (None,) * 4, "float32") for _ in range(2))
    cache = KeyValueCache(keys, values, pg.vector("held", "int64"))
    return pg.function([x, lengths, *cache], LAYER.decode(PARAMS, x, cache, lengths=lengths))


def stale_cache(*lengths):
    return KeyValueCache(*np.full((2, 2, 2, 5, 3), np.nan, np.float32), np.array(lengths))


def test_decoding_in_uneven_pieces_equals_the_full_pass():
    x, cache, pieces = normal(2, 5, 6), stale_cache(0, 0), ([], [])
    for counts in ([3, 1], [1, 1], [1, 0], [0, 3]):
        new = np.full((2, 3, 6), np.nan, np.float32)
        for row, (start, count) in enumerate(zip(cache.lengths, counts)):
            new[row, :count] = x[row, start : start + count]
        y, cache = decoder()(new, counts, *cache)
        for row, count in enumerate(counts):
            pieces[row].extend(y[row, :count])
    full = LAYER(PARAMS, x, causal=True).eval()
    np.testing.assert_allclose(pieces, full, atol=1e-5)
    np.testing.assert_allclose(full[0], reference(PARAMS, x[0], x[0], np.tri(5) > 0), atol=1e-5)


def test_a_full_cache_is_an_error_or_nan():
    with pytest.raises(ValueError, match="cache is full: 6 positions are needed, and it has room"):
        decoder()(normal(2, 3, 6), [1, 3], *stale_cache(0, 3))
    with pytest.raises(ValueError, match="cache is full: 3 positions are needed"):
        LAYER.decode(PARAMS, normal(2, 3, 6), LAYER.init_cache(2, 2))
    held = pg.vector("held", "int32")
    y, _ = LAYER.decode(PARAMS, normal(1, 1, 6), LAYER.init_cache(1, 2)._replace(lengths=held))
    assert np.isnan(pg.to_jax([held], y)(np.array([2], np.int32))).all()


def test_impossible_lengths_are_nan_where_nothing_can_be_raised():
    held, lengths = pg.vector("held", "int32"), pg.vector("lengths", "int32")
    cache = LAYER.init_cache(1, 4)._replace(lengths=held)
    y, _ = LAYER.decode(PARAMS, normal(1, 1, 6), cache, lengths=lengths)
    run = jax.jit(pg.to_jax([held, lengths], y))
    for values in (0, 1), (-1, 1), (0, 2), (1, -1):
        assert np.isnan(run(*np.int32(values)[:, None])).all() == (values != (0, 1))


def test_a_reset_takes_a_boolean_for_each_row():
    assert on_host(stale_cache(2, 3).reset([False, True]).lengths).tolist() == [2, 0]
    with pytest.raises(TypeError, match="a boolean for each row"):
        stale_cache(2, 3).reset([1])
    with pytest.raises(pg.ShapeError, match="rows must have the length 2, not 1"):
        stale_cache(2, 3).reset([True])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MultiHeadAttention(10, 4), "width 10 does not divide into 4 heads"),
        (lambda: LAYER(PARAMS, normal(3, 6)), r"needs the axes \(batch, length, width\)"),
        (lambda: LAYER(PARAMS, normal(1, 3, 6), normal(3, 6)), "memory must have as many axes"),
        (lambda: LAYER(PARAMS, normal(1, 3, 6), axes=(1, 2)), "other than the last"),
        (lambda: LAYER(PARAMS, normal(1, 3, 5)), "last axis of length 6"),
        (lambda: LAYER(PARAMS, normal(1, 3, 6), paddings=[[0, 1]]), "Axis 1 of the paddings"),
        (lambda: LAYER.decode(PARAMS, normal(1, 3, 6), LAYER.init_cache(2, 4)), "has 2 rows"),
        (lambda: LAYER(PARAMS, normal(2, 3, 4, 6), normal(3, 2, 4, 6), axes=2), "Batch axis 0"),
        (
            lambda: LAYER.decode(
                PARAMS, normal(1, 1, 6), MultiHeadAttention(6, 3).init_cache(1, 4)
            ),
            "made for heads=3, not 2",
        ),
        (lambda: attention.lengths_to_paddings([4], 3), "from 0 to 3"),
        (lambda: attention.padding_mask([[0, 2]]), "booleans, or 0 and 1"),
        (lambda: attention.segment_mask([1, 2]), r"need the axes \(batch, length\)"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
