import functools

import jax
import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph.core.compile import function as compiling
from probgraph.models.transformers import CausalLanguageModel, Encoder, generate, sample_tokens
from tests.host import on_host

MODEL = CausalLanguageModel(7, width=8, heads=2, layers=1, max_length=9, shared_embedding=False)
PARAMS, PROMPTS = MODEL.init(0), [[1, 2, 3, 4], [5], [6, 0]]
PADDED, LENGTHS = np.array([[1, 2, 3, 4], [5, -1, -1, -1], [6, 0, -1, -1]], np.int32), [4, 1, 2]


@functools.cache
def by_full_passes(seed):
    rows, params = [list(prompt) for prompt in PROMPTS], MODEL.init(seed)
    for row in rows:
        for _ in range(6):
            row.append(on_host(MODEL(params, [row]))[0, -1].argmax())
    return [row[-6:] for row in rows]


def test_greedy_generation_equals_full_passes_and_new_weights_compile_nothing(monkeypatch):
    np.testing.assert_array_equal(generate(MODEL, PARAMS, PROMPTS, 6), by_full_passes(0))
    monkeypatch.delattr(compiling, "compile_function")
    np.testing.assert_array_equal(generate(MODEL, MODEL.init(1), PROMPTS, 6), by_full_passes(1))
    assert by_full_passes(0) != by_full_passes(1)


def test_a_row_ends_with_its_end_token():
    end = by_full_passes(0)[0][2]
    expected = [row[: row.index(end) + 1] if end in row else row for row in by_full_passes(0)]
    assert len({len(row) for row in expected}) > 1
    found = on_host(MODEL.generate(PARAMS, PADDED, 6, lengths=LENGTHS, end_token=end))
    assert found.lengths.tolist() == [len(row) for row in expected]
    assert found.tokens.tolist() == [row + [end] * (6 - len(row)) for row in expected]


@pytest.mark.slow
def test_drawn_pairs_follow_the_model_and_the_seed():
    count = 4000
    draw = functools.partial(generate, MODEL, PARAMS, [[3]] * count, 3, temperature=2.0)
    drawn = np.array(draw(seed=0))
    np.testing.assert_array_equal(drawn, draw(seed=0))
    assert (drawn != draw(seed=1)).any()
    # The last two come from the loop, where noise that was used twice would tie them together.
    starts = np.array([[3, *pair] for pair in np.ndindex(7, 7)])
    p = special.softmax(on_host(MODEL(PARAMS, starts)).astype(float) / 2, -1)
    first, second = (p[np.arange(49), t, starts[:, t + 1]] for t in (0, 1))
    joint = ((first * second)[:, None] * p[:, 2]).reshape(7, 49).sum(0)
    found = np.bincount(drawn[:, 1] * 7 + drawn[:, 2], minlength=49)
    assert stats.chisquare(found, count * joint).pvalue > 1e-4


def test_top_k_draws_from_the_likeliest_alone():
    logits, count = np.array([0.0, 2.0, -np.inf, 1.0, 1.5]), 10000
    drawn = sample_tokens(
        np.tile(logits, (count, 1)), rng=pg.RandomStream(0), temperature=0.5, top_k=3
    )
    found = np.bincount(drawn.eval(), minlength=5)
    expected = count * special.softmax(logits[[1, 3, 4]] / 0.5)
    assert stats.chisquare(found[[1, 3, 4]], expected).pvalue > 1e-4


def test_no_token_is_made_up_where_nothing_can_be_raised():
    logits = pg.vector("logits", "float32")
    tokens = [sample_tokens(logits, rng=pg.RandomStream(0), temperature=t, top_k=1) for t in (0, 1)]
    run = functools.partial(jax.jit(pg.to_jax([logits], tokens)), key=jax.random.key(0))
    assert run(np.float32([0, 1])) == [1, 1]
    assert run(np.float32([0, np.nan])) == [-1, -1]


@pytest.mark.slow
def test_the_graph_runs_under_jax():
    prompts = pg.matrix("prompts", "int32")
    options = {"lengths": LENGTHS, "temperature": 1.0, "top_k": 1, "rng": pg.RandomStream(0)}
    f = jax.jit(pg.to_jax([prompts], MODEL.generate(PARAMS, prompts, 6, **options)))
    np.testing.assert_array_equal(f(PADDED, key=jax.random.key(0)).tokens, by_full_passes(0))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"prompts": [1, 2]}, ValueError, "list of sequences"),
        ({"prompts": [[1], []]}, ValueError, "at least one"),
        ({"prompts": [[1, 2, 3, 7], [5], [6, 0]]}, ValueError, "token id is outside"),
        ({"params": jax.tree.map(lambda x: x * np.nan, PARAMS)}, ValueError, "logits are NaN"),
        ({"steps": 0}, ValueError, "steps must be a positive"),
        ({"top_k": 8}, ValueError, "no top_k of 8 among 7"),
        ({"end_token": 7}, ValueError, "end token is outside"),
        ({"source": PROMPTS}, ValueError, "no other model takes one"),
        ({"model": Encoder(7)}, TypeError, "Only a CausalLanguageModel"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        generate(**{"model": MODEL, "params": PARAMS, "prompts": PROMPTS, "steps": 6} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 7}, "need 10 positions, but the model's max_length is 9"),
        ({"lengths": [4, 0, 2]}, "prompt needs at least one token"),
        ({"temperature": -1.0}, "temperature must be"),
        ({"temperature": 1.0}, "needs rng="),
    ],
)
def test_the_graph_refuses_what_it_cannot_generate(changes, message):
    with pytest.raises(ValueError, match=message):
        MODEL.generate(PARAMS, PADDED, **{"steps": 6, "lengths": LENGTHS} | changes)
