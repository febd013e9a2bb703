"""One fit in a process of its own: `worker SAMPLER POSTERIOR SEED time|cost OUTPUT.npz`."""

from __future__ import annotations

import importlib
import json
import runpy
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.nuts import posteriors
from benchmarks.processes import ROOT, peak_megabytes

CHAINS = 4
DRAWS = 1000

# Every sampler gets the same quick diagnostics. Importing the package would charge JAX to nutpie.
_CONVERGENCE = ROOT / "probgraph/inference/results/convergence.py"


class Sampler(NamedTuple):
    """A module with `fit`, options for it, and the packages that it needs."""

    module: str
    options: dict[str, Any]
    packages: tuple[str, ...] = ()
    most_scalars: float = float("inf")  # it is not tried on larger posteriors
    cost_takes_a_run: bool = False


# The first row is ours.
SAMPLERS = {
    "probgraph": Sampler("with_probgraph", {}),
    "numpyro-diagonal": Sampler("with_numpyro", {"dense_mass": False}, ("numpyro",)),
    "numpyro-dense": Sampler("with_numpyro", {"dense_mass": True}, ("numpyro",), most_scalars=100),
    "numpyro-mcmc": Sampler(
        "with_numpyro", {"dense_mass": False, "ahead": False}, ("numpyro",), cost_takes_a_run=True
    ),
    "nutpie-diagonal": Sampler("with_nutpie", {"adaptation": "diag"}, ("pymc", "nutpie")),
    "nutpie-low-rank": Sampler("with_nutpie", {"adaptation": "low_rank"}, ("pymc", "nutpie")),
}


class Cost(NamedTuple):
    """Seconds. Sampling includes warm-up."""

    compile_time: float
    sampling_time: float


class Fit(NamedTuple):
    """What each `fit` returns. `cost` is called after the clock stops, so it may take long."""

    idata: Any
    cost: Callable[[], Cost]

    @property
    def draws(self) -> posteriors.Draws:
        return {name: x.values for name, x in self.idata["posterior"].data_vars.items()}


def main(sampler: str, posterior: str, seed: str, wanted: str, output: str) -> None:
    library = importlib.import_module(f"benchmarks.nuts.{SAMPLERS[sampler].module}")
    data = posteriors.load_data(posterior)
    fit = library.fit(posterior, data, int(seed), **SAMPLERS[sampler].options)
    diagnose = runpy.run_path(str(_CONVERGENCE))["diagnose"]
    diagnostics = diagnose(np.stack([*posteriors.scalars(fit.draws).values()]))
    figures = {
        "ess_bulk": diagnostics["ess_bulk"].min(),
        "ess_tail": diagnostics["ess_tail"].min(),
        "r_hat": diagnostics["r_hat"].max(),
        "divergences": int(fit.idata["sample_stats"]["diverging"].values.sum()),
        # Of the kept draws alone, since NumPyro's fastest form keeps no record of its warm-up.
        "gradients": int(fit.idata["sample_stats"]["n_steps"].values.sum()),
        "finished_at": time.time(),
        "peak_megabytes": peak_megabytes(),
    }
    if wanted == "cost":
        cost = fit.cost()
        figures |= cost._asdict()
        for kind in "bulk", "tail":
            figures[f"{kind}_per_second"] = figures[f"ess_{kind}"] / cost.sampling_time
    np.savez(output, **fit.draws)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
