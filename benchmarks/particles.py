"""Time and memory of one filter run, by days and by particles: `python -m benchmarks.particles`.

The model is stochastic SEIR with waning immunity, so that the counts stay alike for any number of
days. Onsets and removals are tallied in part. Memory is what XLA allots to the run.
"""

import statistics
import time

import numpy as np

import probgraph as pg
from probgraph import models
from probgraph.core.runtime import xla
from probgraph.inference.smc import filter_graph
from probgraph.models import Tally, chain_binomial, stochastic_epidemic

SIZES = [(200, 200), (2000, 200), (200, 2000)]
POPULATION, REPORTING = 2000, 0.8
RATES = {"beta": 0.4, "latent_period": 4.0, "infectious_period": 5.0}
START = {"exposed": 50, "infectious": 60, "recovered": 900}
SEIRS = models.Compartments(
    {**models.SEIR.flows, "waning": models.Flow("recovered", "susceptible", 1 / 70)}
)


def simulated(days):
    initial = {"susceptible": POPULATION - sum(START.values()), **START}
    rng = pg.RandomStream(1)
    path = chain_binomial(SEIRS, initial, RATES | {"population": POPULATION}, days, rng)
    return pg.function([], {k: rng.binomial(path[k], REPORTING) for k in ("onsets", "removals")})()


def measure(counts, days, particles):
    model = stochastic_epidemic(
        SEIRS,
        {name: Tally(x[:days], reporting=REPORTING) for name, x in counts.items()},
        population=POPULATION,
        priors=RATES | {f"initial_{name}": size for name, size in START.items()},
    )
    began = time.perf_counter()
    filter_ = filter_graph.FilterGraph(model)
    run = filter_.run(particles)
    kernel = filter_graph.CompiledFilter([filter_.key], [pg.sum(run.increments), run.path])
    compile_seconds = time.perf_counter() - began
    seconds, logs = [], []
    with xla.double_precision():
        for k in range(max(4, 3_000_000 // (days * particles))):
            began = time.perf_counter()
            logs.append(float(kernel(np.array([0, k], np.uint32))[0]))
            seconds.append(time.perf_counter() - began)
    memory = kernel.executable.memory_analysis()
    size = memory.temp_size_in_bytes + memory.output_size_in_bytes + memory.argument_size_in_bytes
    return compile_seconds, statistics.median(seconds), size, np.std(logs, ddof=1), len(logs)


def main():
    counts = simulated(max(days for days, _ in SIZES))
    print("| Days | Particles | Compile, s | Run, ms | ns per particle-day | MB | sd (runs) |")
    print("|---" * 7 + "|")
    for days, particles in SIZES:
        compiling, seconds, size, spread, runs = measure(counts, days, particles)
        print(
            f"| {days:,} | {particles:,} | {compiling:.1f} | {1e3 * seconds:.1f} "
            f"| {1e9 * seconds / (days * particles):.0f} | {size / 1e6:.1f} "
            f"| {spread:.2f} ({runs}) |"
        )


if __name__ == "__main__":
    main()
