"""One fit in a process of its own: `worker SAMPLER PROBLEM DTYPE SCALE SEED OUTPUT.npz`.

With no arguments it only names the device.
"""

from __future__ import annotations

import importlib
import json
import sys
from typing import Any

import numpy as np

from benchmarks.gpu import problems

OURS = {"probgraph-nuts": {"sampler": "nuts"}, "probgraph-chees": {"sampler": "chees"}}
PEERS: dict[str, dict[str, Any]] = {
    "numpyro-diagonal": {},
    "numpyro-dense": {"dense_mass": True},
    # Every chain waits for the deepest tree, and those of early warm-up are the deepest.
    "numpyro-brief": {"warmup": 200, "max_tree_depth": (5, 10)},
}
SAMPLERS = OURS | PEERS


def fit(sampler: str, problem: str, dtype: str, scale: str, seed: str, output: str) -> object:
    library = importlib.import_module(f"benchmarks.gpu.with_{sampler.partition('-')[0]}")
    size = problems.SIZES[scale][problem]
    data = problems.simulate(problem, size)
    draws, cost = library.fit(problem, data, size, dtype, int(seed), **SAMPLERS[sampler])
    np.savez(output, **draws)
    return cost._asdict()


def device() -> object:
    import jax

    first = jax.devices()[0]
    return {"platform": first.platform, "kind": first.device_kind, "jax": jax.__version__}


if __name__ == "__main__":
    print(json.dumps(fit(*sys.argv[1:]) if sys.argv[1:] else device()))
