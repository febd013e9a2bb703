"""The problems in probgraph, with its default tuning."""

from __future__ import annotations

import probgraph as pg
from benchmarks.gpu.problems import Size
from benchmarks.nuts.posteriors import Data, Draws
from benchmarks.nuts.worker import Cost
from probgraph import distributions as dist


def logistic(data: Data) -> pg.Model:
    m = pg.Model()
    beta = m.latent("beta", dist.Normal(0, 1), shape=data["x"].shape[1])
    m.observe("y", dist.Bernoulli(logits=m.data("x", data["x"]) @ beta), data["y"])
    return m


def hierarchical(data: Data) -> pg.Model:
    m = pg.Model()
    mu, tau = m.latent("mu", dist.Normal(0, 5)), m.latent("tau", dist.HalfNormal(2))
    z = m.latent("z", dist.Normal(0, 1), shape=len(data["y"]))
    m.observe("y", dist.Normal(m.deterministic("theta", mu + tau * z), data["sigma"]), data["y"])
    return m


def fit(
    problem: str, data: Data, size: Size, dtype: str, seed: int, sampler: str
) -> tuple[Draws, Cost]:
    idata = pg.sample(
        globals()[problem](data),
        draws=size.draws,
        chains=size.chains,
        chain_method="vectorized",
        sampler=sampler,
        dtype=dtype,
        seed=seed,
        progress=False,
    )
    draws = {name: x.values for name, x in idata["posterior"].data_vars.items() if name != "z"}
    times = idata["sample_stats"].attrs
    return draws, Cost(float(times["compile_time"]), float(times["sampling_time"]))
