"""How memory grows with a loop's steps, and time with a graph's nodes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import probgraph as pg
from probgraph.core.rewrites.phases import optimise
from probgraph.core.runtime.xla import compile_function

STATE = 100  # the entries of a loop's state

# One link of each chain, and the nodes that it adds
CHAINS: dict[str, tuple[Callable[[Any, Any], Any], int]] = {
    "sin(y) * x": (lambda y, x: pg.sin(y) * x, 2),
    "log(exp(y) + x)": (lambda y, x: pg.log(pg.exp(y) + x), 3),
}


def working_memory(x: pg.Node, output: pg.Node) -> int:
    """The bytes of scratch space that XLA plans for."""
    compiled = compile_function(pg.to_jax([x], output), jax.ShapeDtypeStruct(x.shape, np.float64))
    return compiled.memory_analysis().temp_size_in_bytes


def memory() -> Iterator[str]:
    x = pg.vector("x", shape=STATE)

    def last(scan: Callable[..., Any], steps: int, **options: int) -> pg.Node:
        return scan(lambda y: y + 1e-6 * pg.sin(y), None, x, n_steps=steps, **options)[0][-1]

    kept = last(pg.scan_checkpoints, 100_000, save_every_N=300)
    graphs = {
        "The last of 1,000 steps": last(pg.scan, 1000),
        "The last of 1,000,000 steps": last(pg.scan, 1_000_000),
        "The gradient of 100,000 steps": pg.grad(last(pg.scan, 100_000).sum(), x),
        "The same with a checkpoint every 300": pg.grad(kept.sum(), x),
    }
    yield f"| A state of {STATE} floats | Working memory, bytes |\n|---|--:|"
    for name, output in graphs.items():
        yield f"| {name} | {working_memory(x, output):,} |"


def chain_seconds(name: str, nodes: int) -> float:
    """The processor time to build a chain, differentiate it, and rewrite value and gradient."""
    (link, size), start = CHAINS[name], time.process_time()
    x, y = pg.scalar("x"), pg.scalar("y")
    for _ in range(nodes // size):
        y = link(y, x)
    optimise([y, pg.grad(y, x)])
    return time.process_time() - start


def chains() -> Iterator[str]:
    yield "| Link | 10,000 nodes, s | 100,000 nodes, s | Ratio |\n|---|--:|--:|--:|"
    for name in CHAINS:
        short, long = chain_seconds(name, 10_000), chain_seconds(name, 100_000)
        yield f"| `{name}` | {short:.1f} | {long:.1f} | {long / short:.1f} |"
