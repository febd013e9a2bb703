"""V-trace beside RLax's, both in float32 under `jax.jit`: `python -m benchmarks.vtrace`.

RLax takes one sequence, so it is mapped over the batch. It is timed with time as the first axis
and as the last, and the quicker counts. The results are compared before anything is timed.
"""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import rlax

import probgraph as pg
from probgraph.models import rl

SHAPES = [(20, 32), (100, 256), (1000, 1024), (10_000, 1)]
# Whether the targets are stopped, and how many arguments are differentiated.
TASKS = {"errors": (True, 0), "loss and gradient": (True, 1), "through the targets": (False, 5)}
ROUNDS, ROUND_SECONDS = 11, 0.01


def with_probgraph(stop):
    inputs = [pg.matrix(dtype="float32") for _ in range(5)]
    return pg.to_jax(inputs, rl.vtrace(*inputs, 0.95, stop_target_gradients=stop))


def with_rlax(stop, batch_axis):
    return jax.vmap(lambda *x: rlax.vtrace(*x, 0.95, 1.0, stop), batch_axis, batch_axis)


def task(errors, differentiated):
    if not differentiated:
        return jax.jit(errors)
    return jax.jit(jax.value_and_grad(lambda *x: jnp.mean(errors(*x) ** 2), range(differentiated)))


def random_steps(shape):
    rng = np.random.default_rng(0)
    arrays = *rng.normal(size=(3, *shape)), 0.99 * (rng.random(shape) > 0.02)
    return [x.astype(np.float32) for x in (*arrays, rng.lognormal(0, 0.5, shape))]


def seconds_per_call(function, arguments):
    began, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < ROUND_SECONDS:
        jax.block_until_ready(function(*arguments))
        calls += 1
    return spent / calls


def compare(shape, stop, differentiated):
    """The median seconds of a call of ours and of RLax's, from rounds that take turns."""
    arrays = random_steps(shape)
    time_first, time_last = jax.device_put((arrays, [x.T.copy() for x in arrays]))
    runs = [
        (task(with_probgraph(stop), differentiated), time_first),
        (task(with_rlax(stop, 1), differentiated), time_first),
        (task(with_rlax(stop, 0), differentiated), time_last),
    ]
    ours, theirs, _ = (jax.tree.leaves(function(*arguments)) for function, arguments in runs)
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4 * np.abs(y).max())
    rounds = [[seconds_per_call(*run) for run in runs] for _ in range(ROUNDS)]
    own, *others = map(statistics.median, zip(*rounds))
    return own, min(others)


def main():
    print("| Time, batch | Task | probgraph (µs) | RLax (µs) | RLax / probgraph |")
    print("|---|---|---:|---:|---:|")
    for shape in SHAPES:
        for name, options in TASKS.items():
            ours, theirs = compare(shape, *options)
            times = f"{1e6 * ours:,.0f} | {1e6 * theirs:,.0f} | {theirs / ours:.2f}"
            print(f"| {shape[0]:,}, {shape[1]:,} | {name} | {times} |", flush=True)


if __name__ == "__main__":
    main()
