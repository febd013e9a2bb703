import functools

import jax
import numpy as np
import pytest

import probgraph as pg
from probgraph.core.graph.body import every_node
from tests.host import on_host

attention = pg.nn.dot_product_attention
both_forms = pytest.mark.parametrize("block_size", [None, 3])


def normal(*shapes, dtype="float64"):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def open_inputs(count, dtype="float64"):
    return [pg.tensor(None, (None,) * 4, dtype) for _ in range(count)]


@functools.cache
def general(block_size):
    """(query, key, value, bias, cotangent, mask) -> the causal result, and its four gradients."""
    *operands, bias, cotangent = inputs = open_inputs(5)
    (mask,) = open_inputs(1, "bool")
    y = attention(*operands, bias=bias, mask=mask, causal=True, block_size=block_size)
    return pg.function([*inputs, mask], [y, *pg.vjp(y, [*operands, bias], cotangent)])


@functools.cache
def case():
    """Seven positions, which no block divides, and two query heads for each key head."""
    arrays = normal((2, 7, 4, 5), (2, 7, 2, 5), (2, 7, 2, 5), (1, 4, 7, 7), (2, 7, 4, 5))
    return *arrays, (np.random.default_rng(1).random((2, 1, 7, 7)) < 0.7) | np.eye(7, dtype=bool)


@functools.cache
def by_jax():
    @jax.jit
    def run(query, key, value, bias, cotangent, mask):
        function = functools.partial(jax.nn.dot_product_attention, mask=mask, is_causal=True)
        y, pull = jax.vjp(function, query, key, value, bias)
        return y, *pull(cotangent)

    return run(*case())


@pytest.mark.quick_for("None")
@both_forms
def test_value_and_gradients_agree_with_jax(block_size):
    for ours, theirs in zip(general(block_size)(*case()), by_jax(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)  # JAX's softmax is in float32


@both_forms
@pytest.mark.parametrize("through", ["mask", "bias"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_masked_keys_and_values_have_no_effect(block_size, through, poison):
    query, key, value, bias, cotangent, mask = map(np.copy, case())
    hide, hidden = (mask, False) if through == "mask" else (bias, -np.inf)
    hide[..., 4] = hide[..., 2, :] = hidden
    mask[..., 5:, 5] = False  # and the earlier queries cannot see it either
    clean = general(block_size)(query, key, value, bias, cotangent, mask)
    key[:, 4:6] = value[:, 4:6] = query[:, 2] = poison
    dirty = general(block_size)(query, key, value, bias, cotangent, mask)
    for a, b in zip(clean, dirty):
        assert np.isfinite(b).all()
        np.testing.assert_array_equal(a, b)
    y, by_query, by_key, by_value, _ = dirty
    assert not any(x.any() for x in (y[:, 2], by_query[:, 2], by_key[:, 4:6], by_value[:, 4:6]))


@both_forms
def test_a_huge_finite_bias_keeps_the_gradient_right(block_size):
    query, key, value, bias, cotangent, mask = case()
    plain = general(None)(0 * query, key, value, 0 * bias, cotangent, mask)
    shifted = general(block_size)(0 * query, key, value, 0 * bias - 1e30, cotangent, mask)
    for a, b in zip(plain, shifted):
        np.testing.assert_allclose(a, b, atol=1e-12)


@pytest.mark.parametrize("block_size", [None, 2])
def test_one_query_and_three_keys_with_equal_scores(block_size):
    operands = [pg.tensor(None, (1, length, 1, 1)) for length in (1, 3, 3)]
    hidden = attention(*operands, mask=np.zeros(3, bool), block_size=block_size)
    newest = attention(*operands, causal=True, block_size=block_size)
    outputs = [newest, hidden, *pg.grad(pg.sum(hidden), operands)]
    values = (np.reshape(x, (1, -1, 1, 1)) for x in ([1.0], [1.0, 1.0, 1.0], [1.0, 2.0, 6.0]))
    newest, *zeros = on_host(outputs, dict(zip(operands, values)))
    assert newest.item() == 3
    assert not any(x.any() for x in zeros)


@both_forms
@pytest.mark.parametrize(("queries", "keys"), [(4, 8), (8, 4)])
def test_causal_mask_aligns_the_last_query_with_the_last_key(block_size, queries, keys):
    query, key, value = normal((1, queries, 1, 2), (1, keys, 1, 2), (1, keys, 1, 3))
    y = on_host(attention(query, key, value, causal=True, scale=0.3, block_size=block_size))
    for i in range(queries):
        seen = max(i + 1 + keys - queries, 0)
        weights = np.exp(0.3 * key[0, :seen, 0] @ query[0, i, 0])
        expected = weights @ value[0, :seen, 0] / weights.sum() if seen else np.zeros(3)
        np.testing.assert_allclose(y[0, i, 0], expected, atol=1e-12)


@both_forms
def test_queries_before_the_first_key_have_no_effect(block_size):
    query, key = normal((1, 4, 1, 2), (1, 2, 1, 2))
    query[:, :2], x = np.nan, pg.tensor("key", key.shape)
    y = attention(query, x, x, causal=True, block_size=block_size)
    assert np.isfinite(on_host(pg.grad(pg.sum(y**2), x), {x: key})).all()


@pytest.mark.parametrize("block_size", [None, 200])
def test_float16_is_summed_in_float32(block_size):
    """The scores and the sum of the values both pass 65,504."""
    query, key = (np.full((1, length, 1, 4), 300, np.float16) for length in (1, 400))
    bias = np.zeros(400, np.float16)
    y = on_host(attention(query, key, key, bias=bias, block_size=block_size))
    np.testing.assert_array_equal(y, query, strict=True)


def formula_graph(length, block_size):
    """A packed mask, and a learned bias for distance, each written as an outer formula."""
    x, slope = pg.tensor("x", (1, length, 2, 8), "float32"), pg.vector("slope", "float32", shape=2)
    ids, at = pg.vector("ids", "int64", shape=length), pg.arange(length)
    bias = -slope[:, None, None] * pg.astype(pg.abs(at[:, None] - at), "float32")
    y = attention(x, x, x, bias=bias, mask=ids[:, None] == ids, block_size=block_size)
    return pg.function([x, slope, ids], [y, *pg.grad(pg.sum(y**2), [x, slope])])


def test_blockwise_matches_dense_for_computed_masks_and_biases():
    values = *normal((1, 10, 2, 8), 2, dtype="float32"), np.arange(10) // 4
    forms = (formula_graph(10, size) for size in (None, 3))
    for whole, blocks in zip(*(on_host(f.outputs, dict(zip(f.inputs, values))) for f in forms)):
        assert whole.dtype == blocks.dtype == np.float32
        np.testing.assert_allclose(whole, blocks, rtol=1e-4, atol=1e-5)


def test_blockwise_holds_no_array_that_is_quadratic_in_the_length():
    length = 4096
    largest = max(x.size for x in every_node(formula_graph(length, 128)._graph))
    assert largest <= 32 * length


def test_second_and_forward_derivatives_pass_through_the_blocks():
    x = pg.tensor("x", (1, 5, 1, 2))
    point, direction = normal(x.shape, x.shape)
    found = []
    for size in (None, 2):
        y = attention(x, pg.sin(x), x * x, causal=True, block_size=size)
        curvature = pg.hessian_vector_product(pg.sum(pg.exp(y)), x, direction)
        found.append(on_host([curvature, pg.jvp(y, x, direction)], {x: point}))
    np.testing.assert_allclose(*found, atol=1e-10)


@pytest.mark.parametrize("block_size", [None, 16])
def test_gradient_uses_the_same_dropout_mask_as_the_value(block_size):
    value, flat = pg.tensor("value", (1, 32, 1, 32)), np.zeros((1, 32, 1, 1))
    y = attention(flat, flat, value, dropout=0.25, rng=pg.RandomStream(0), block_size=block_size)
    identity = np.eye(32)[None, :, None]
    weights, pulled = on_host([y, pg.vjp(y, value, identity)], {value: identity})
    weights = weights[0, :, 0]
    np.testing.assert_allclose(np.unique(weights), [0, 1 / 32 / 0.75])
    assert abs(np.mean(weights == 0) - 0.25) < 4 * np.sqrt(0.25 * 0.75 / weights.size)
    assert len({block.tobytes() for x in np.split(weights, 2) for block in np.hsplit(x, 2)}) == 4
    np.testing.assert_allclose(pulled[0, :, 0], weights.T)


@pytest.mark.slow
@both_forms
def test_attention_works_under_jax_vmap_and_grad(block_size):
    x = pg.tensor("x", (1, None, 2, 4), "float32")
    ours = pg.to_jax([x], pg.sum(attention(x, x, x, causal=True, block_size=block_size) ** 2))

    def theirs(x):
        return (jax.nn.dot_product_attention(x, x, x, is_causal=True) ** 2).sum()

    (batch,) = normal((3, 1, 7, 2, 4), dtype="float32")
    found = [jax.jit(jax.vmap(jax.grad(f)))(batch) for f in (ours, theirs)]
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": np.ones((3, 4, 5))}, pg.ShapeError, r"query needs the axes \(batch, length"),
        ({"key": np.ones((2, 3, 4, 6))}, pg.ShapeError, "one depth, not 5 and 6"),
        ({"value": np.ones((2, 1, 4, 5))}, pg.ShapeError, "one length, not 3 and 1"),
        ({"query": np.ones((1, 3, 4, 5))}, pg.ShapeError, "one batch size, not 1 and 2"),
        ({"query": np.ones((2, 3, 6, 5))}, pg.ShapeError, "4 key heads do not divide the 6"),
        ({"mask": np.ones((2, 3, 3), bool)}, pg.ShapeError, "heads has the length 2, which"),
        ({"bias": np.ones((1,) * 5)}, pg.ShapeError, "bias must broadcast to"),
        ({"mask": np.ones(3)}, TypeError, "mask is booleans"),
        ({"bias": np.ones(3, bool)}, TypeError, "bias is numbers"),
        ({"scale": np.ones(5)}, pg.ShapeError, "scale must be a scalar"),
        ({"block_size": 0}, ValueError, "block_size must be"),
        ({"dropout": 1.0}, ValueError, "dropout rate"),
        ({"rng": np.random.default_rng(0)}, TypeError, "RandomStream"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        attention(**dict.fromkeys(["query", "key", "value"], np.ones((2, 3, 4, 5))) | changes)


def test_unknown_lengths_are_checked_at_the_call():
    *arrays, mask = case()
    with pytest.raises(ValueError, match="axis for batch has the length 2, which does not"):
        general(None)(*(x[:1] for x in arrays), mask)
