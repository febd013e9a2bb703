import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.node import toposort
from probgraph.core.primitives.random import Noise
from probgraph.models.transformers import (
    CausalLanguageModel,
    Encoder,
    EncoderDecoder,
    MaskedLanguageModel,
    Transformer,
)
from tests.host import on_host

SIZES = {"width": 8, "heads": 2, "layers": 2, "max_length": 6}
EXTRAS = {
    "positions": "sinusoidal",
    "shared_embedding": False,
    "ngram_buckets": 64,
    "ngram_order": 3,
}
CAUSAL = CausalLanguageModel(11, **SIZES, **EXTRAS)
TOKENS = np.random.default_rng(0).integers(11, size=(2, 6))
# Two sequences after some padding, and three. An id may come again.
PADDINGS = np.array([[1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1]], bool)
SEGMENTS = np.array([[4, 4, 4, 4, 2, 2], [0, 0, 1, 0, 0, 0]])
SPANS = [(0, slice(1, 4)), (0, slice(4, 6)), (1, slice(0, 2)), (1, slice(2, 3)), (1, slice(3, 5))]
PACKING = {"paddings": PADDINGS, "segment_ids": SEGMENTS}


@pytest.mark.parametrize(
    "model",
    [
        CAUSAL,
        CausalLanguageModel(11, **SIZES | {"layers": 1}, block_size=4),
        Encoder(11, **SIZES),
        MaskedLanguageModel(11, **SIZES, ngram_buckets=8),
    ],
    ids=["causal", "blockwise", "encoder", "masked"],
)
def test_packed_sequences_equal_separate_ones(model):
    params = model.init(0)
    packed = on_host(model(params, np.where(PADDINGS, -1, TOKENS), **PACKING))
    assert packed.dtype == np.float32
    assert packed.shape == (2, 6, 8 if isinstance(model, Encoder) else 11)
    for span in SPANS:
        np.testing.assert_allclose(
            packed[span], on_host(model(params, [TOKENS[span]]))[0], atol=1e-5
        )


def test_the_loss_is_that_of_the_separate_sequences():
    params, weights = CAUSAL.init(0), np.random.default_rng(1).random((2, 6))
    loss = on_host(CAUSAL.loss(params, TOKENS, weights=weights, **PACKING))
    totals, weight = np.zeros((2, 6)), 0
    for span, number in zip(SPANS, [0, 1, 0, 1, 2]):
        tokens, own = TOKENS[span], weights[span][1:]
        log_p = log_softmax(on_host(CAUSAL(params, [tokens]))[0], -1)
        terms = -own * log_p[np.arange(len(own)), tokens[1:]]
        np.testing.assert_allclose(loss.per_token[span], [0, *terms], atol=1e-5)
        totals[span[0], number], weight = terms.sum(), weight + own.sum()
    np.testing.assert_allclose(loss.per_sequence, totals, atol=1e-5)
    np.testing.assert_allclose([loss.mean, loss.weight], [totals.sum() / weight, weight], 1e-5)
    assert {x.dtype for x in loss} == {np.dtype("float32")}
    plain = on_host(CAUSAL.loss(params, TOKENS))
    np.testing.assert_allclose(plain.per_sequence, plain.per_token.sum(1), 1e-6)
    assert plain.weight == 10
    assert on_host(CAUSAL.loss(params, TOKENS, weights=0 * weights).mean) == 0


@pytest.mark.parametrize("packed", [False, True])
def test_padding_may_stand_anywhere_and_its_segment_id_is_not_read(packed):
    params, tokens = CAUSAL.init(0), np.array([[-1, 3, 1, -1, -1, 4, 1, -1, 5, 9, -1]])
    ids, real = np.array([[0, 1, 1, 0, 0, 1, 1, 0, 2, 2, 0]]), tokens[0] >= 0
    gaps = {"paddings": tokens < 0, "segment_ids": ids if packed else None}
    whole = {"segment_ids": ids[:, real] if packed else None}
    found = on_host(CAUSAL.loss(params, tokens, **gaps))
    expected = on_host(CAUSAL.loss(params, tokens[:, real], **whole))
    np.testing.assert_allclose(found.per_token[:, real], expected.per_token, atol=1e-5)
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-5)
    np.testing.assert_allclose(found.per_sequence[..., :6], expected.per_sequence, atol=1e-5)


def test_nan_in_the_padding_of_vectors_reaches_no_weight():
    stack, paddings = Transformer(4, 2, 1, cross_attention=True), np.array([[0, 0, 1]], bool)
    params = jax.tree.map(lambda value: pg.shared(value, shape=value.shape), stack.init(0))
    x, memory = np.random.default_rng(0).normal(size=(2, 1, 3, 4))
    x[paddings] = memory[paddings] = np.nan

    def results(y):
        return jax.tree.leaves(on_host([y[:, :2], pg.grad(pg.sum(y[:, :2] ** 3), params)]))

    expected = results(stack(params, x[:, :2], memory[:, :2], causal=True))
    whole = stack(params, x, memory, causal=True, paddings=paddings, memory_paddings=paddings)
    cache = stack.init_cache(1, 3, "float64")
    cached, _ = stack.decode(params, x, cache, memory, lengths=[2], memory_paddings=paddings)
    for y in whole, cached:
        for a, b in zip(results(y), expected, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-5, equal_nan=False)


def test_only_the_causal_model_ignores_later_tokens():
    changed = np.concatenate([TOKENS[:, :-1], (TOKENS[:, -1:] + 1) % 11], 1)
    for model, ignores in [(CAUSAL, True), (MaskedLanguageModel(11, **SIZES), False)]:
        before, after = (on_host(model(model.init(0), x))[:, :-1] for x in (TOKENS, changed))
        assert np.array_equal(before, after) == ignores


def test_cached_decoding_equals_the_full_pass():
    params, tokens = CAUSAL.init(0), pg.matrix("tokens", "int64", shape=(2, 6))
    lengths = np.array([3, 1])
    first, cache = CAUSAL.decode(params, tokens[:, :3], CAUSAL.init_cache(2), lengths=lengths)

    def step(cache, _):
        logits, cache = CAUSAL.decode(params, tokens[np.arange(2), cache.lengths][:, None], cache)
        return cache, logits[:, 0]

    cache, later = pg.loop(step, cache, length=3)
    first, later, cache = on_host((first, later, cache), {tokens: TOKENS})
    full = on_host(CAUSAL(params, TOKENS))
    for row, n in enumerate(lengths):
        np.testing.assert_allclose([*first[row, :n], *later[:, row]], full[row, : n + 3], atol=1e-5)

    again, _ = CAUSAL.decode(params, [TOKENS[1, :2], TOKENS[1, 4:]], cache.reset([True, False]))
    np.testing.assert_allclose(on_host(again), [full[1, :2], full[1, 4:]], atol=1e-5)
    with pytest.raises(ValueError, match="cache is full: 7 positions"):
        CAUSAL.decode(params, TOKENS[:, :1], cache)


def test_the_encoder_decoder_packs_and_decodes():
    model = EncoderDecoder(11, **SIZES, source_vocab_size=20, encoder_layers=1)
    params, source = model.init(0), np.array([[19, 3, 15, 4, 12, -1]])
    ids = {"source_segment_ids": [[8, 8, 5, 5, 5, 5]], "segment_ids": [[5, 5, 8, 8, 8, 8]]}
    options = {"source_paddings": source < 0, **ids}
    packed = on_host(model(params, source, TOKENS[:1], **options))
    losses = on_host(model.loss(params, source, TOKENS[:1], **options).per_sequence)
    pairs = [(source[:, 2:5], slice(0, 2)), (source[:, :2], slice(2, 6))]
    for number, (own, span) in enumerate(pairs):
        target = TOKENS[:1, span]
        np.testing.assert_allclose(packed[:, span], on_host(model(params, own, target)), atol=1e-5)
        alone = on_host(model.loss(params, own, target).per_sequence)
        np.testing.assert_allclose(losses[:, number], alone, atol=1e-5)
        memory = on_host(model.encode(params, own))
        cache = on_host(model.decode(params, memory, target[:, :-1], model.init_cache(1))[1])
        last = on_host(model.decode(params, memory, target[:, -1:], cache)[0])
        np.testing.assert_allclose(last[:, 0], packed[:, span.stop - 1], atol=1e-5)


def test_the_masked_model_corrupts_as_bert_does_and_scores_the_chosen():
    model, count = MaskedLanguageModel(1000, **SIZES), 20000
    inputs, chosen = pg.function([], model.corrupt(pg.RandomStream(0), np.full((1, count), 7)))()
    assert (inputs[~chosen] == 7).all()
    hidden, kept = inputs == model.mask_token, chosen & (inputs == 7)
    for event, p in [(hidden, 0.12), (kept, 0.015), (chosen & ~hidden & ~kept, 0.015)]:
        assert abs(event.mean() - p) < 4 * np.sqrt(p / count)

    params, chosen = model.init(0), TOKENS % 2 == 0
    inputs = np.where(chosen, model.mask_token, TOKENS)
    log_p = log_softmax(on_host(model(params, inputs)), -1)
    expected = -log_p[chosen, TOKENS[chosen]].mean()
    assert on_host(model.loss(params, TOKENS, inputs, chosen).mean) == pytest.approx(expected, 1e-5)


def test_ngrams_spread_over_the_buckets_and_sinusoids_follow_their_formula():
    embedding = dataclasses.replace(CAUSAL, ngram_buckets=4096, ngram_order=2)._parts()["embedding"]
    params = jax.tree.map(np.zeros_like, embedding.init(0))
    first, second = (pg.constant(x) for x in np.indices((11, 11)))
    vectors = functools.partial(embedding, params, second, pg.constant([3]), lambda _: first)
    angles = 3 / 10000 ** (np.arange(4) / 4)
    waves = np.stack([np.sin(angles), np.cos(angles)], 1).ravel() / 2
    np.testing.assert_allclose(on_host(vectors())[0, 0], waves, atol=1e-6)
    params["ngrams"]["table"][:, 0] = np.arange(4096)
    assert len(np.unique(on_host(vectors())[..., 0])) >= 121 - 7  # 1.8 collisions are expected


def test_dropout_is_on_only_with_a_stream():
    model = CausalLanguageModel(11, **SIZES | {"layers": 1}, dropout=0.5)
    params = model.init(0)
    plain = on_host(dataclasses.replace(model, dropout=0.0)(params, TOKENS))
    np.testing.assert_array_equal(on_host(model(params, TOKENS)), plain)
    noisy = model(params, TOKENS, rng=pg.RandomStream(0))
    assert sum(isinstance(x.op, Noise) for x in toposort([noisy])) == 4  # input, weights, branches


@pytest.mark.slow
def test_gradients_agree_with_finite_differences_and_pass_through_jax():
    params = jax.tree.map(lambda x: x.astype(float), CAUSAL.init(0))
    table = params["embedding"]["ngrams"]["table"]

    def loss(table):
        own = params | {"embedding": params["embedding"] | {"ngrams": {"table": table}}}
        return CAUSAL.loss(own, TOKENS, **PACKING).mean

    x, direction = pg.matrix("table"), np.random.default_rng(0).normal(size=table.shape)
    gradient = pg.grad(loss(x), x).eval({x: table})
    ahead, behind = (on_host(loss(table + h * direction)) for h in (1e-6, -1e-6))
    assert np.sum(gradient * direction) == pytest.approx((ahead - behind) / 2e-6, 1e-6)
    in_float32 = jax.jit(jax.grad(pg.to_jax([x], loss(x))))(table)
    np.testing.assert_allclose(in_float32, gradient, atol=1e-5)


@pytest.mark.slow
def test_a_model_can_learn_about_a_transformers_input():
    stack = Transformer(4, 2, 1)
    params, x = stack.init(0), np.random.default_rng(0).normal(size=(1, 5, 4))
    m = pg.Model()
    slope = m.latent("slope", dist.Normal(0, 1))
    distance = np.abs(np.arange(5)[:, None] - np.arange(5))
    y = on_host(stack(params, x, bias=-0.4 * distance))
    m.observe("y", dist.Normal(stack(params, m.data("x", x), bias=-slope * distance), 1e-3), y)
    assert pg.find_map(m, seed=0)["slope"] == pytest.approx(0.4, abs=1e-3)


def call(model, *args, **options):
    return model(model.init(0), *args, **options)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Encoder(5, width=10, heads=4), ValueError, "width 10 does not divide into 4"),
        (lambda: Encoder(5, positions="rotary"), ValueError, "'learned' or 'sinusoidal'"),
        (lambda: Encoder(5, layers=0), ValueError, "In Encoder, layers must be"),
        (lambda: call(CAUSAL, [1, 2]), pg.ShapeError, r"tokens need the axes \(batch, length\)"),
        (lambda: CAUSAL.loss(CAUSAL.init(0), [[1]]), ValueError, "at least 2 tokens"),
        (lambda: call(CAUSAL, [[1.0]]), TypeError, "tokens must be integers"),
        (lambda: call(CAUSAL, [[11]]), ValueError, "token id is outside the range from 0 to 10"),
        (lambda: CAUSAL.loss(CAUSAL.init(0), [[1, -1]]), ValueError, "token id is outside"),
        (lambda: CAUSAL.loss(CAUSAL.init(0), [[1, 1]], weights=[[1, -1]]), ValueError, "negative"),
        (lambda: call(CAUSAL, TOKENS, paddings=PADDINGS[:1]), pg.ShapeError, "0 of the paddings"),
        (lambda: call(Encoder(5, **SIZES), [[0] * 7]), ValueError, "7 tokens is longer than"),
        (lambda: call(Transformer(4, 2, 1), np.ones((3, 4))), pg.ShapeError, "needs the axes"),
        (lambda: call(Transformer(4, 2, 1), *np.ones((2, 1, 3, 4))), ValueError, "cross_attention"),
        (lambda: Encoder(5)(Encoder(5, layers=3).init(0), [[0]]), ValueError, "got .*block_2"),
        (lambda: Encoder(11, **SIZES)(CAUSAL.init(0), [[0]]), ValueError, "parameters"),
        (lambda: call(EncoderDecoder(5), [[0]], [[0]], segment_ids=[[0]]), ValueError, "Give both"),
        (
            lambda: call(
                EncoderDecoder(5, **SIZES),
                [[1, 2, 3]],
                [[0]],
                segment_ids=[[7]],
                source_segment_ids=[[7, 8, 7]],
            ),
            ValueError,
            "sources in a row have one segment id",
        ),
        (
            lambda: call(Transformer(4, 2, 1), np.ones((1, 1, 4)), memory_mask=[True]),
            ValueError,
            "need a memory",
        ),
    ],
)
def test_bad_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
