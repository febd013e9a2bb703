"""Attention with its heads divided among devices."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probgraph as pg
from probgraph.models.attention import MultiHeadAttention
from probgraph.models.training import Trainer
from probgraph.models.transformers import CausalLanguageModel, generate
from tests.shares import flops_of, shapes_in

rng = np.random.default_rng(0)
slow = pytest.mark.slow(optimised=False)


def heads_in_scores(called, *sides):
    """For each array of (batch, heads, queries, keys) on one device, its batch times its heads."""
    squares = [shape for shape in shapes_in(called) if shape[-2:] == sides and len(shape) <= 4]
    return {int(np.prod(shape[:-2])) for shape in squares}


@pytest.mark.parametrize(
    ("devices", "heads", "key_heads", "block_size"),
    [
        pytest.param(4, 8, 2, None, marks=slow),
        (4, 6, 6, None),
        pytest.param(1, 4, 4, None, marks=slow),
        pytest.param(2, 3, 1, None, marks=slow),
        pytest.param(4, 6, 3, 11, marks=slow),
    ],
)
def test_each_device_scores_its_own_heads(devices, heads, key_heads, block_size):
    arrays = [rng.standard_normal((2, 22, n, 7), "f") for n in (heads, key_heads, key_heads)]
    inputs = [pg.tensor(None, x.shape, x.dtype) for x in arrays]
    y = pg.nn.dot_product_attention(*inputs, causal=True, block_size=block_size, split_heads=True)
    f = pg.function(inputs, [y, *pg.grad(pg.sum(y**2), inputs)], devices=devices)

    @jax.jit
    def reference(*arrays):
        y, pull = jax.vjp(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True), *arrays)
        return y, *pull(2 * y)

    for found, expected in zip(f(*arrays), reference(*arrays), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=2e-5)
    side = block_size or 22
    assert max(heads_in_scores(f, side, side)) == 2 * -(-heads // devices)


@slow
@pytest.mark.parametrize("block_size", [None, pytest.param(11, marks=pytest.mark.long)])
def test_a_layer_with_padding_and_dropout_on_a_split_batch(block_size):
    x, paddings = pg.tensor("x", (None, None, 30)), pg.matrix("paddings", "bool")
    layer = MultiHeadAttention(30, 6, dropout=0.2, block_size=block_size, split_heads=True)
    values = rng.normal(size=(3, 22, 30)), np.arange(22) >= np.array([[22], [9], [0]])

    def compiled(**options):
        y = layer(layer.init(0), x, paddings=paddings, rng=pg.RandomStream(1))
        return pg.function([x, paddings], [y, pg.grad(pg.sum(y**2), x)], **options)

    one, four = compiled(), compiled(devices=4, split=[x, paddings])
    for found, expected in zip(four(*values), one(*values), strict=True):
        assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    side = block_size or 22
    assert [max(heads_in_scores(f, side, side)) for f in (one, four)] == [3 * 6, 3 * 2]
    assert not {(3, 6, side**2), (3 * 6 * side**2,)} & shapes_in(four)  # nor is the noise whole


MODEL = CausalLanguageModel(11, width=24, heads=8, layers=1, max_length=40, hidden=8)
SPLIT = dataclasses.replace(MODEL, split_heads=True)
PARAMS = jax.tree.map(lambda x: x.astype(float), MODEL.init(0))


@slow
def test_a_transformer_trains_as_on_one_device():
    def trained(model, devices):
        def loss(params, batch, context):
            return model.loss(params, batch)

        def batches(rng, step):
            return rng.integers(11, size=(2, 38))

        trainer = Trainer(loss, PARAMS, optax.sgd(0.1), batches, seed=0, devices=devices)
        trainer.run(3, progress=False)
        return trainer

    one, four = trained(MODEL, None), trained(SPLIT, 4)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), four.params, one.params)
    assert max(heads_in_scores(four, 37, 37)) == 2 * 2
    assert flops_of(four) < 0.45 * flops_of(one)


@pytest.mark.long
def test_generation_keeps_a_share_of_the_cache_on_each_device():
    prompts, tokens = pg.matrix("prompts", "int64"), rng.integers(11, size=(5, 4))

    def compiled(model, devices):
        found = model.generate(PARAMS, prompts, 10, temperature=1.0, rng=pg.RandomStream(0))
        return pg.function([prompts], found.tokens, devices=devices)

    one, four = compiled(MODEL, None), compiled(SPLIT, 4)
    assert_array_equal(four(tokens), one(tokens))
    assert (5, 2, 13, 3) in shapes_in(four)
    assert (5, 8, 13, 3) in shapes_in(one) - shapes_in(four)


@pytest.mark.long
def test_generate_divides_the_prompts():
    prompts, choice = [[1, 2, 3], [4], [5, 6]], {"temperature": 1.0, "top_k": 5, "end_token": 0}
    one, two = (generate(MODEL, PARAMS, prompts, 8, seed=0, devices=n, **choice) for n in (None, 2))
    assert [row.tolist() for row in two] == [row.tolist() for row in one]
