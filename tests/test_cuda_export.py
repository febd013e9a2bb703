"""The programs that we compile can be exported for CUDA, and never call back into Python there."""

import re

import jax
import numpy as np
import optax
import pytest

import probgraph as pg
from probgraph.models.attention import MultiHeadAttention
from probgraph.models.rl import ActorLearner, CartPole, FrameStack, FrameStackMLP
from probgraph.models.training import Trainer
from probgraph.models.transformers import CausalLanguageModel

x, w, i = pg.matrix("x"), pg.vector("w"), pg.vector("i", "int64")
VALUES = np.ones((6, 3)), np.ones(3), np.arange(3)
MODEL = CausalLanguageModel(11, width=12, heads=3, layers=1, dropout=0.1, split_heads=True)


class Intercepted(Exception):
    """It carries what was about to be compiled."""


def program_of(call):
    """The very function that `call()` would compile first, and its arguments."""

    def intercept(function, *examples, **_):
        raise Intercepted(jax.jit(function), examples)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("probgraph.core.backend.compile_function", intercept)
        patch.setattr("probgraph.core.compiling.callable.compile_function", intercept)
        with pytest.raises(Intercepted) as caught:
            call()
    return caught.value.args


def callbacks_in(text):
    return [name for name in re.findall(r"custom_call @([\w.]+)", text) if "callback" in name]


def assert_exports(call, devices=None, loops=True):
    function, examples = program_of(call)
    with jax.enable_x64(True):
        exported = jax.export.export(function, platforms=["cuda"])(*examples)
    assert (exported.platforms, exported.nr_devices) == (("cuda",), devices or 1)
    assert ("stablehlo.while" in exported.mlir_module()) == loops
    assert not callbacks_in(exported.mlir_module())


def recurrence(extra=pg.tanh):
    states, _ = pg.scan(lambda row, h: extra(h * w + row), x, pg.zeros_like(w))
    return pg.sum(states**2)


def halving():
    return pg.sum(pg.while_loop(lambda v: pg.max(v) > 0.1, lambda v: v / 2, w, max_steps=20))


def draws():
    rng = pg.RandomStream(0)

    def step(h, row):
        return h + w * rng.normal(size=h.shape) + rng.gamma(row) + rng.poisson(row), None

    return pg.sum(pg.loop(step, w, x)[0])


def checked_reads():
    return pg.sum(pg.loop(lambda h, row: (h[i] * row, None), w, x)[0])


def branches():
    return recurrence(lambda h: pg.cond(h[0] > 0, pg.sin, pg.cos, h))


@pytest.mark.parametrize(
    ("build", "devices"),
    [(recurrence, None), (halving, None), (draws, None), (checked_reads, None), (branches, 4)],
)
def test_loops_with_their_gradients(build, devices):
    value, split = build(), {x: 1} if devices else {}
    f = pg.function([x, w, i], [value, pg.grad(value, w)], devices=devices, split=split)
    assert_exports(lambda: f(*VALUES), devices)


def test_a_callback_in_a_loop_would_be_found():
    on_host = pg.wrap_numpy(np.tanh, shape=lambda h: h.shape)
    f = pg.function([x, w, i], recurrence(on_host))
    function, examples = program_of(lambda: f(*VALUES))
    with jax.enable_x64(True):
        lowered = function.trace(*examples).lower(lowering_platforms=("cuda",))
    assert callbacks_in(lowered.as_text())
    with pytest.raises((NotImplementedError, ValueError), match="callback"):
        assert_exports(lambda: f(*VALUES))


@pytest.mark.parametrize(("block_size", "devices"), [(None, None), (4, 2)])
def test_attention_with_its_gradient(block_size, devices):
    layer = MultiHeadAttention(6, 3, block_size=block_size, split_heads=True)
    rows = pg.tensor("rows", (2, 10, 6), "float32")
    y = layer(layer.init(0), rows, causal=True)
    f = pg.function([rows], [y, pg.grad(pg.sum(y**2), rows)], devices=devices)
    assert_exports(lambda: f(np.ones(rows.shape, "f")), devices, loops=block_size is not None)


def test_generation_with_a_cache():
    prompts = pg.matrix("prompts", "int64")
    choice = {"temperature": 0.7, "top_k": 3, "end_token": 0, "rng": pg.RandomStream(0)}
    f = pg.function([prompts], MODEL.generate(MODEL.init(0), prompts, 5, **choice))
    assert_exports(lambda: f([[1, 2]]))


def test_a_transformers_training_step():
    def loss(params, batch, context):
        return MODEL.loss(params, batch, rng=context.rng)

    tokens = np.ones((3, 5), int)
    trainer = Trainer(loss, MODEL.init, optax.adam(0.1), lambda *_: tokens, devices=2)
    assert_exports(lambda: trainer.run(1, progress=False), 2, loops=False)


@pytest.mark.slow
def test_an_actor_learners_step():
    learner = ActorLearner(FrameStack(CartPole(), 1), FrameStackMLP(4, 2, depth=1))
    assert_exports(learner.trainer(optax.sgd(0.1))._advance)
