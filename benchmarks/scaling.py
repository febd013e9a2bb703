"""How time and memory grow with rows, parameters and refits: `python -m benchmarks.scaling`.

Each case runs in a fresh process with no cache of executables. Runs are far too short to converge:
they measure cost, not accuracy.
"""

import os
import subprocess
import sys
import time
import warnings

import numpy as np

import probgraph as pg
from benchmarks.processes import peak_megabytes
from probgraph import distributions as dist

COLUMNS, ROWS_PER_GROUP, REFITS = 10, 5, 200
CASES = [
    *((name, 10**power) for name in ("logistic", "gaussian") for power in (4, 5, 6)),
    *(("nested", 10**power) for power in (3, 4, 5)),
    *(("nested_counts", 10**power) for power in (3, 4)),
]


def logistic(rows, rng):
    x = rng.normal(size=(rows, COLUMNS))
    y = (x @ rng.normal(0, 0.5, COLUMNS) > rng.logistic(size=rows)).astype(int)
    m = pg.Model()
    beta = m.latent("beta", dist.Normal(0, 1), shape=COLUMNS)
    m.observe("y", dist.Bernoulli(logits=m.data("x", x) @ beta), y)
    return m


def gaussian(rows, rng):
    x = rng.normal(size=(rows, COLUMNS))
    m = pg.Model()
    beta = m.latent("beta", dist.Normal(0, 1), shape=COLUMNS)
    sigma = m.latent("sigma", dist.HalfNormal(2))
    y = rng.normal(x @ rng.normal(size=COLUMNS))
    m.observe("y", dist.Normal(m.data("x", x) @ beta, sigma), y)
    return m


def nested(groups, rng, counts=False):
    """Groups within classes of about 10, within schools of 10 classes."""
    m, truth = pg.Model(), np.zeros(groups * ROWS_PER_GROUP)
    mean, group = m.latent("mu", dist.Normal(0, 2)), np.repeat(np.arange(groups), ROWS_PER_GROUP)
    room = rng.integers(groups // 10, size=groups)[group]
    for name, index in {"group": group, "class": room, "school": room // 10}.items():
        size, sd = index.max() + 1, m.latent(f"sd_{name}", dist.HalfNormal(1))
        mean = mean + m.latent(name, dist.Normal(0, sd), shape=size)[index]
        truth += rng.normal(0, 0.5, size)[index]
    if counts:
        m.observe("y", dist.Poisson(pg.exp(mean)), rng.poisson(np.exp(truth)))
    else:
        m.observe("y", dist.Normal(mean, m.latent("sigma", dist.HalfNormal(2))), rng.normal(truth))
    return m


def nested_counts(groups, rng):
    return nested(groups, rng, counts=True)


def fit(model, **options):
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        return pg.sample(model, seed=1, progress=False, **options)


def measure(name, size):
    """One chain, so that a gradient's time is not shared. It includes the sampler's own work."""
    began = time.perf_counter()
    model = globals()[name](size, np.random.default_rng(0))
    built = time.perf_counter() - began
    short = {"draws": 10, "warmup": 20, "max_tree_depth": 4}
    longer = {"draws": 200, "warmup": 200} if name == "gaussian" else {"draws": 50, "warmup": 50}
    run = fit(model, chains=1, **(short if name == "logistic" else longer))
    setup, count = built + run.attrs["compile_time"], run.attrs["gradient_count"]
    each = 1e6 * run.attrs["sampling_time"] / count
    print(f"| {name} | {size:,} | {setup:.1f} | {count:,} | {each:,.1f} | {peak_megabytes():.0f} |")


def refit():
    rng, began = np.random.default_rng(0), time.perf_counter()
    for count in range(1, REFITS + 1):
        fit(logistic(2000, rng), chains=1, draws=20, warmup=20, max_tree_depth=4)
        if count in (REFITS // 10, REFITS):
            print(f"| {count} | {time.perf_counter() - began:.1f} | {peak_megabytes():.0f} |")


def in_fresh_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.scaling", *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | {"PROBGRAPH_CACHE": "off"})


def main():
    print("| Model | Size | Set-up (s) | Gradients | Per gradient (µs) | Peak memory (MB) |")
    print("|---|---:|---:|---:|---:|---:|", flush=True)
    for case in CASES:
        in_fresh_process(*case)
    print("\n| Fits | Time so far (s) | Peak memory (MB) |\n|---:|---:|---:|", flush=True)
    in_fresh_process("refit")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main()
        case ["refit"]:
            refit()
        case [name, size] if name in dict(CASES):
            measure(name, int(size))
        case _:
            sys.exit("usage: python -m benchmarks.scaling [refit | MODEL SIZE]")
