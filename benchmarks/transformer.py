"""Transformers beside plain JAX: `python -m benchmarks.transformer [step | memory]`.

`step` times one step of Adam on a causal language model, written three ways and run in turn in one
process. `memory` runs attention and its gradient on a long sequence, each in a fresh process.
"""

import os
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import probgraph as pg
from benchmarks.processes import peak_megabytes
from probgraph.models.training import Trainer
from probgraph.models.transformers import CausalLanguageModel

# (model, batch size, timed steps)
MODELS = [
    (CausalLanguageModel(96, width=64, heads=4, layers=2, max_length=64), 16, 60),
    (CausalLanguageModel(4096, width=256, heads=4, layers=4, max_length=256), 4, 12),
]
OPTIMIZER = optax.adam(1e-3)
DEPTH, BLOCK = 64, 512
LONG = [("jax", 4096), ("whole", 4096), ("blockwise", 4096), ("blockwise", 16384)]


def plain_loss(model, params, tokens):
    def dense(p, x):
        return x @ p["weight"] + p["bias"]

    def norm(p, x):
        return jax.nn.standardize(x, epsilon=1e-5) * p["scale"] + p["bias"]

    table = params["embedding"]["tokens"]["table"]
    x = table[tokens[:, :-1]] + params["embedding"]["positions"]["table"]
    for p in (params["transformer"][f"block_{i}"] for i in range(model.layers)):
        h, own = norm(p["attention_norm"], x), p["attention"]
        split = (*x.shape[:2], model.heads, -1)
        operands = (dense(own[name], h).reshape(split) for name in ("query", "key", "value"))
        mixed = jax.nn.dot_product_attention(*operands, is_causal=True)
        x += dense(own["output"], mixed.reshape(x.shape))
        x += dense(p["contract"], jax.nn.gelu(dense(p["expand"], norm(p["feed_forward_norm"], x))))
    logits = norm(params["transformer"]["norm"], x) @ table.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def jax_stepper(loss, params, tokens):
    """A function that takes a step and returns its loss. The buffers are donated."""

    def step(params, state, tokens):
        value, gradients = jax.value_and_grad(loss)(params, tokens)
        changes, state = OPTIMIZER.update(gradients, state)
        return value, optax.apply_updates(params, changes), state

    step, held = jax.jit(step, donate_argnums=(0, 1)), jax.tree.map(jnp.array, params)
    held = [held, OPTIMIZER.init(held)]

    def run():
        value, *held[:] = jax.block_until_ready(step(*held, tokens))
        return float(value)

    return run


def exported_loss(model, params):
    inputs = jax.tree.map(lambda x: pg.tensor(None, x.shape, x.dtype), params)
    tokens = pg.matrix("tokens", "int32")
    loss = pg.to_jax([*jax.tree.leaves(inputs), tokens], model.loss(inputs, tokens).mean)
    return lambda params, tokens: loss(*jax.tree.leaves(params), tokens)


def trainer_stepper(model, params, tokens):
    def loss(params, batch, context):
        return model.loss(params, batch).mean

    trainer = Trainer(loss, params, OPTIMIZER, lambda rng, step: tokens, seed=0)

    def run():
        return trainer.run(trainer.step + 1, progress=False).training["loss"][-1]

    return run


def timed(function):
    began = time.perf_counter()
    return function(), time.perf_counter() - began


def compare_steps(model, batch, steps):
    params, shape = model.init(0), (batch, model.max_length + 1)
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=shape, dtype=np.int32)
    ways = {
        "plain JAX": jax_stepper(lambda *args: plain_loss(model, *args), params, tokens),
        "`to_jax`": jax_stepper(exported_loss(model, params), params, tokens),
        "`Trainer`": trainer_stepper(model, params, tokens),
    }
    runs = np.array([[timed(run) for run in ways.values()] for _ in range(steps + 1)])
    losses, times = runs[..., 0], runs[..., 1]
    np.testing.assert_allclose(losses[:5, 1:] / losses[:5, :1], 1, rtol=1e-4)  # the same training
    medians = [statistics.median(column) for column in times[1:].T]
    size = sum(x.size for x in jax.tree.leaves(params))
    for name, first, median in zip(ways, times[0], medians):
        ratio = median / medians[0]
        print(f"| {size:,} | {name} | {first:.1f} | {1e3 * median:.1f} | {ratio:.2f} |", flush=True)


def long_attention(form, length):
    """Causal attention with one head, and its gradient in the query, key and value."""
    values = np.random.default_rng(0).standard_normal((3, 1, length, 1, DEPTH), np.float32)
    if form == "jax":

        def cost(operands):
            return jnp.sum(jax.nn.dot_product_attention(*operands, is_causal=True) ** 2)

        run = jax.jit(jax.value_and_grad(cost))
    else:
        x, size = pg.tensor("x", values.shape, "float32"), BLOCK if form == "blockwise" else None
        cost = pg.sum(pg.nn.dot_product_attention(*x, causal=True, block_size=size) ** 2)
        run = pg.function([x], (cost, pg.grad(cost, x)))
    calls = [timed(lambda: jax.block_until_ready(run(values))) for _ in range(3)]
    norm, seconds = np.linalg.norm(calls[0][0][1]), min(seconds for _, seconds in calls)
    print(f"| {form} | {length:,} | {seconds:.2f} | {peak_megabytes():.0f} | {norm:.2f} |")


def step():
    print("| Parameters | Written in | First step (s) | Step (ms) | Against plain JAX |")
    print("|---:|---|---:|---:|---:|")
    for case in MODELS:
        compare_steps(*case)


def memory():
    print("| Form | Length | Time (s) | Peak memory (MB) | Norm of the gradient |")
    print("|---|---:|---:|---:|---:|", flush=True)
    for form, length in LONG:
        command = [sys.executable, "-m", "benchmarks.transformer", form, str(length)]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    os.environ["PROBGRAPH_CACHE"] = "off"
    match sys.argv[1:]:
        case []:
            memory()
            step()
        case ["step"]:
            step()
        case ["memory"]:
            memory()
        case [form, length] if form in dict(LONG):
            long_attention(form, int(length))
        case _:
            sys.exit("usage: python -m benchmarks.transformer [step | memory | FORM LENGTH]")
