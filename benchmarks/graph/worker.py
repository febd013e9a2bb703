"""Time one library on one problem. It is run in a fresh process, and prints a line of JSON."""

from __future__ import annotations

import importlib
import json
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.graph import cases

# The module that holds each library's code, and the arguments of its `build`
LIBRARIES = {
    "probgraph": ("with_probgraph",),
    "jax": ("with_jax",),
    "pytensor": ("with_pytensor",),
    "pytensor-jax": ("with_pytensor", "JAX"),
}


def seconds_per_call(call: Callable[[], object], budget: float = 0.7) -> float:
    """The lower quartile of the calls that fit in the budget: noise only ever adds time."""
    times: list[float] = []
    while sum(times) < budget or len(times) < 5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(np.quantile(times, 0.25))


def main(library: str, name: str, output: str) -> None:
    case = cases.load(name)
    arrays = case.parameters + case.data
    module, *options = LIBRARIES[library]
    build = importlib.import_module(f"benchmarks.graph.{module}").build
    start = time.perf_counter()
    function = build(case, *options)
    results = function(*arrays)
    first = time.perf_counter() - start
    np.savez(output, *results)
    print(json.dumps({"first": first, "call": seconds_per_call(lambda: function(*arrays))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
