"""One fit, timed in a process of its own: `worker SAMPLER POSTERIOR SEED OUTPUT.npz`."""

from __future__ import annotations

import importlib
import json
import sys
import time
from typing import Any, NamedTuple

import numpy as np

from benchmarks.nuts import posteriors

CHAINS = 4
DRAWS = 1000

# A sampler is a row here: a module with `fit`, and options for it. The first row is ours.
SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "probgraph": ("with_probgraph", {}),
    "numpyro-diagonal": ("with_numpyro", {"dense_mass": False}),
    "numpyro-dense": ("with_numpyro", {"dense_mass": True}),
}


class Fit(NamedTuple):
    """What each `fit` returns. Times are in seconds, and sampling includes warm-up."""

    idata: Any
    compile_time: float
    sampling_time: float


def main(sampler: str, posterior: str, seed: str, output: str) -> None:
    module, options = SAMPLERS[sampler]
    library = importlib.import_module(f"benchmarks.nuts.{module}")
    fit = library.fit(posterior, posteriors.load_data(posterior), int(seed), **options)
    draws = {name: x.values for name, x in fit.idata["posterior"].data_vars.items()}
    columns = posteriors.scalars(draws).values()
    figures = {
        "ess_bulk": min(posteriors.diagnostic("ess", "bulk", x) for x in columns),
        "ess_tail": min(posteriors.diagnostic("ess", "tail", x) for x in columns),
        "r_hat": max(posteriors.diagnostic("rhat", "rank", x) for x in columns),
        "divergences": int(fit.idata["sample_stats"]["diverging"].sum()),
        "compile_time": fit.compile_time,
        "sampling_time": fit.sampling_time,
        "finished_at": time.time(),
    }
    np.savez(output, **draws)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
