"""One fit in a process of its own: `worker SAMPLER POSTERIOR SEED time|cost CHAINS OUTPUT.npz`."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.nuts import posteriors, rule
from benchmarks.processes import peak_megabytes

CHAINS = 4
DRAWS = 1000
WARMUP = 500  # of NumPyro and Stan, which is half their default


class Sampler(NamedTuple):
    """A module with `fit`, options for it, and the packages that it needs."""

    module: str
    options: dict[str, Any]
    packages: tuple[str, ...] = ()
    most_scalars: float = float("inf")  # it is not tried on larger posteriors
    cost_takes_a_run: bool = False
    suites: tuple[str, ...] = ("small", "hard")


OURS, EARLIER = "probgraph", "earlier"  # the second is probgraph from another checkout
SAMPLERS = {
    OURS: Sampler("with_probgraph", {}),
    EARLIER: Sampler("with_probgraph", {}),
    "numpyro-diagonal": Sampler("with_numpyro", {"dense_mass": False}, ("numpyro",)),
    "numpyro-dense": Sampler("with_numpyro", {"dense_mass": True}, ("numpyro",), most_scalars=100),
    "numpyro-mcmc": Sampler(
        "with_numpyro",
        {"dense_mass": False, "ahead": False},
        ("numpyro",),
        cost_takes_a_run=True,
        suites=("small",),
    ),
    "nutpie-diagonal": Sampler("with_nutpie", {"adaptation": "diag"}, ("pymc", "nutpie")),
    "nutpie-low-rank": Sampler("with_nutpie", {"adaptation": "low_rank"}, ("pymc", "nutpie")),
    "stan-diagonal": Sampler("with_stan", {"metric": "diag_e"}, ("stanli",), suites=("hard",)),
    "stan-dense": Sampler(
        "with_stan", {"metric": "dense_e"}, ("stanli",), most_scalars=100, suites=("hard",)
    ),
}
PEERS = [name for name in SAMPLERS if name not in (OURS, EARLIER)]


class Cost(NamedTuple):
    """Seconds. Sampling includes warm-up."""

    compile_time: float
    sampling_time: float


class Fit(NamedTuple):
    """What each `fit` returns. `cost` is called after the clock stops, so it may take long."""

    idata: Any
    cost: Callable[[], Cost]

    @property
    def draws(self) -> rule.Draws:
        return {name: x.values for name, x in self.idata["posterior"].data_vars.items()}


def to_arviz(posterior: rule.Draws, diverging: np.ndarray, steps: np.ndarray) -> Any:
    """Built from the arrays, which is quicker than each library's own converter."""
    stats = {"diverging": diverging, "n_steps": steps}
    try:
        from arviz_base import from_dict
    except ModuleNotFoundError:  # ArviZ 0.23
        import arviz

        return arviz.from_dict(posterior=posterior, sample_stats=stats)
    return from_dict({"posterior": posterior, "sample_stats": stats})


def mark_of(output: str) -> Path:
    """The file in which a peer notes its processor time as it starts to sample."""
    return Path(output).with_suffix(".compiled")


def balanced_sampling_time(output: str, processor_time: float) -> float:
    """How long a peer has sampled for, had its work filled every core that four chains could."""
    return (processor_time - float(mark_of(output).read_text())) / min(os.cpu_count() or 1, CHAINS)


def main(sampler: str, posterior: str, seed: str, wanted: str, chains: str, output: str) -> None:
    library = importlib.import_module(f"benchmarks.nuts.{SAMPLERS[sampler].module}")
    data, options = posteriors.load_data(posterior), SAMPLERS[sampler].options
    if sampler in PEERS:
        options = options | {
            "chains": int(chains),
            "on_compiled": lambda: mark_of(output).write_text(str(time.process_time())),
        }
    with warnings.catch_warnings(record=True) as caught:
        fit = library.fit(posterior, data, int(seed), **options)
    processor_time = time.process_time()
    diagnostics = rule.diagnose(rule.scalars(fit.draws))
    figures = {
        "ess_bulk": diagnostics["ess_bulk"].min(),
        "ess_tail": diagnostics["ess_tail"].min(),
        "r_hat": diagnostics["r_hat"].max(),
        "divergences": int(fit.idata["sample_stats"]["diverging"].values.sum()),
        # Of the kept draws alone, since NumPyro's fastest form keeps no record of its warm-up.
        "gradients": int(fit.idata["sample_stats"]["n_steps"].values.sum()),
        "finished_at": time.time(),
        "peak_megabytes": peak_megabytes(),
        "warnings": [" ".join(str(warning.message).split()) for warning in caught],
    }
    if wanted == "cost":
        cost = fit.cost()
        if int(chains) < CHAINS:  # so that a core left idle by the quicker chain is not charged
            balanced = balanced_sampling_time(output, processor_time)
            cost = cost._replace(sampling_time=min(cost.sampling_time, balanced))
        figures |= cost._asdict()
        for kind in "bulk", "tail":
            figures[f"{kind}_per_second"] = figures[f"ess_{kind}"] / cost.sampling_time
    np.savez(output, **fit.draws)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
