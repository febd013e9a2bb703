"""The programs that we compile can be exported for CUDA, and never call back into Python there."""

import re

import jax
import numpy as np
import optax
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.models.attention import MultiHeadAttention
from probgraph.models.rl import ActorLearner, CartPole, FrameStack, FrameStackMLP
from probgraph.models.training import Trainer
from probgraph.models.transformers import CausalLanguageModel

slow = pytest.mark.slow(optimised=False)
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
        patch.setattr("probgraph.core.runtime.xla.compile_function", intercept)
        patch.setattr("probgraph.core.compile.function.compile_function", intercept)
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
    return exported.mlir_module()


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


def regression(link=pg.tanh):
    m, rows = pg.Model(), np.random.default_rng(0).normal(size=(91, 3))
    slopes = m.latent("slopes", dist.Normal(0, 1), shape=3)
    m.observe("y", dist.Normal(link(rows @ slopes), 1), rows.sum(1))
    return m


def hidden_walk(link=pg.tanh):
    m = pg.Model()
    drift = m.latent("drift", dist.Normal(0, 1))
    walk = pg.MarkovProcess(0.0, lambda rng, x, _: rng.normal(link(x) + drift), steps=3)
    m.observe("y", dist.Poisson(pg.exp(m.latent("walk", walk))), [0, 2, 1])
    return m


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    for module in "nested.proposals.vectorized", "smc.sharded":
        monkeypatch.setattr(f"probgraph.inference.{module}.is_cpu", lambda _: False)


def test_nested_samplings_walks(as_on_an_accelerator):
    options = {"live_points": 800, "devices": 4}
    text = assert_exports(lambda: pg.nested_sample(regression(), **options), 4)
    assert "25x91x" in text or "91x25x" in text  # a device's walkers are vectorised,
    assert "25x91x3x" not in text  # and share one copy of the data


@pytest.mark.parametrize("devices", [None, 4])
def test_the_particle_filter(devices):
    def call():
        pg.particle_filter(hidden_walk(), {"drift": 0.1}, particles=30, devices=devices)

    assert "cummax" in assert_exports(call, devices)  # only a CPU resamples one by one


def test_particle_chains(as_on_an_accelerator):
    text = assert_exports(lambda: pg.particle_mcmc(hidden_walk(), chains=9, devices=2), 2)
    assert "5x64x" in text  # a device's chains are vectorised


@pytest.mark.parametrize(
    "call",
    [
        lambda link: pg.function([x, w, i], recurrence(link))(*VALUES),
        lambda link: pg.nested_sample(regression(link)),
        lambda link: pg.particle_filter(hidden_walk(link), {"drift": 0.1}),
    ],
    ids=["scan", "nested", "particles"],
)
def test_a_callback_in_a_loop_would_be_found(call):
    on_host = pg.wrap_numpy(np.tanh, shape=lambda h: h.shape)
    function, examples = program_of(lambda: call(on_host))
    with jax.enable_x64(True):
        text = function.trace(*examples).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text
    assert callbacks_in(text)
    with pytest.raises((NotImplementedError, ValueError), match="callback"):
        assert_exports(lambda: call(on_host))


@pytest.mark.parametrize(("block_size", "devices"), [(None, None), (4, 2)])
def test_attention_with_its_gradient(block_size, devices):
    layer = MultiHeadAttention(6, 3, block_size=block_size, split_heads=True)
    rows = pg.tensor("rows", (2, 10, 6), "float32")
    y = layer(layer.init(0), rows, causal=True)
    f = pg.function([rows], [y, pg.grad(pg.sum(y**2), rows)], devices=devices)
    assert_exports(lambda: f(np.ones(rows.shape, "f")), devices, loops=block_size is not None)


@slow
def test_generation_with_a_cache():
    prompts = pg.matrix("prompts", "int64")
    choice = {"temperature": 0.7, "top_k": 3, "end_token": 0, "rng": pg.RandomStream(0)}
    f = pg.function([prompts], MODEL.generate(MODEL.init(0), prompts, 5, **choice))
    assert_exports(lambda: f([[1, 2]]))


@slow
def test_a_transformers_training_step():
    def loss(params, batch, context):
        return MODEL.loss(params, batch, rng=context.rng)

    tokens = np.ones((3, 5), int)
    trainer = Trainer(loss, MODEL.init, optax.adam(0.1), lambda *_: tokens, devices=2)
    assert_exports(lambda: trainer.run(1, progress=False), 2, loops=False)


@slow
def test_an_actor_learners_step():
    learner = ActorLearner(FrameStack(CartPole(), 1), FrameStackMLP(4, 2, layers=1))
    assert_exports(learner.trainer(optax.sgd(0.1))._advance)
