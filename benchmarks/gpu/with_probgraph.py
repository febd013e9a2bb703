"""The problems in probgraph, with its default tuning."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from unittest import mock

import probgraph as pg
from benchmarks.gpu.problems import KEPT, Size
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


@contextlib.contextmanager
def without_checks() -> Iterator[None]:
    """The peer checks neither R-hat nor rounding, and the suite checks both sides afterwards."""
    with (
        mock.patch("probgraph.inference.results.diagnostics.warn_about"),
        mock.patch("probgraph.inference.rounding.rounding_error", return_value=0.0),
    ):
        yield


def fit(
    problem: str, data: Data, size: Size, dtype: str, seed: int, sampler: str
) -> tuple[Draws, Cost]:
    model = globals()[problem](data)
    with without_checks():
        started = time.perf_counter()
        idata = pg.sample(
            model,
            var_names=KEPT[problem],
            draws=size.draws,
            chains=size.chains,
            chain_method="vectorized",
            sampler=sampler,
            dtype=dtype,
            seed=seed,
            progress=False,
        )
    draws = {name: x.values for name, x in idata["posterior"].data_vars.items()}
    # Its own `sampling_time` stops before the draws are constrained, which the peer's includes.
    compiling = float(idata["sample_stats"].attrs["compile_time"])
    return draws, Cost(compiling, time.perf_counter() - started - compiling)
