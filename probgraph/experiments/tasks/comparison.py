"""One table of several fits, for `task=compare` and for sweeps."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import probgraph as pg
from probgraph.experiments.tasks.runs import Stats
from probgraph.inference.results import inference_data

FILE, LOO_FILE, NESTED_FILE = "comparison.csv", "loo.csv", "nested.npz"
log = logging.getLogger("probgraph")

_ORDER = (
    "elpd_loo", "elpd_loo_error", "elpd_difference", "elpd_difference_error", "p_loo", "high_k",
    "log_evidence", "log_evidence_error", "log_bayes_factor", "log_bayes_factor_error",
    "probability", "probability_error",
)  # fmt: skip
_NOT_PRINTED = ("elpd_loo_error", "log_bayes_factor_error", "probability_error")
_MAX_MEANS = 4


class Entry(NamedTuple):
    """A finished run: its folder, a digest of what it observed, and what it found."""

    folder: Path
    data_hash: str | None
    stats: Stats


def loo(idata: Any) -> tuple[pd.DataFrame, Stats]:
    """ArviZ's PSIS-LOO over all the observed variables: a row for each point, and the totals."""
    import arviz

    variables = inference_data.group_arrays(idata, "log_likelihood").values()
    points = np.concatenate([inference_data.scalars(x) for x in variables])
    first = points[np.flatnonzero(inference_data.varies(points))[:256]]
    ess = inference_data.diagnostic("ess_bulk", np.exp(first - first.max((1, 2), keepdims=True)))
    efficiency = float(np.nanmean(ess)) / points[0].size if np.isfinite(ess).any() else 1.0
    joined = inference_data.to_arviz({"log_likelihood": {"all": np.moveaxis(points, 0, -1)}})
    with warnings.catch_warnings(action="ignore"):  # `high_k` says the same
        found = arviz.loo(joined, pointwise=True, reff=efficiency)
    elpd, p = (found.loo_i, found.p_loo) if inference_data.is_legacy() else (found.elpd_i, found.p)
    labels = pd.Index(
        [name for x in variables for name in inference_data.labels(x)], name="observation"
    )
    table = pd.DataFrame({"elpd_loo": elpd.values, "pareto_k": found.pareto_k.values}, labels)
    return table, {
        "elpd_loo": float(elpd.sum()),
        "elpd_loo_error": float(found.se),
        "p_loo": float(p),
        "high_k": int((found.pareto_k > found.good_k).sum()),
    }


def table(entries: Mapping[str, Entry]) -> pd.DataFrame:
    """A row of statistics for each entry, with its distance from the best on the same data."""
    rows = {name: dict(entry.stats) for name, entry in entries.items()}
    hashes = list(dict.fromkeys(entry.data_hash for entry in entries.values()))
    for digest in hashes:
        alike = {name: x for name, x in entries.items() if x.data_hash == digest}
        for name, stats in [*_loo_differences(alike).items(), *_bayes_factors(alike).items()]:
            rows[name] |= stats
        for name in alike if len(hashes) > 1 else ():
            rows[name]["data_set"] = 1 + hashes.index(digest)
    found = pd.DataFrame(list(rows.values()), list(rows))
    first = [name for name in ("data_set", *_ORDER) if name in found]
    return found[[*first, *found.columns.drop(first)]]


def headline(table: pd.DataFrame, keep: Collection[str] = ()) -> pd.DataFrame:
    """As many of the columns as suit a terminal."""
    means = [name for name in table if name.startswith("mean ") and name not in keep]
    return table.drop(columns=[*_NOT_PRINTED, *means[_MAX_MEANS:]], errors="ignore")


def _loo_differences(entries: Mapping[str, Entry]) -> dict[str, Stats]:
    """Each ELPD less the best, with the error of the paired differences."""
    points = {
        name: pd.read_csv(x.folder / LOO_FILE)["elpd_loo"].to_numpy()
        for name, x in entries.items()
        if "elpd_loo" in x.stats
    }
    if len(points) < 2:
        return {}
    best = max(points.values(), key=np.sum)
    # Models that split the same data into other events do not predict the same things.
    gaps = {name: x - best for name, x in points.items() if len(x) == len(best)}
    return {
        name: {"elpd_difference": x.sum(), "elpd_difference_error": np.sqrt(len(x) * x.var())}
        for name, x in gaps.items()
    }


def _load_evidence(folder: Path) -> Any:
    """A fit's nested result, or else its tempered one."""
    if (folder / NESTED_FILE).exists():
        return pg.NestedResult.load(folder / NESTED_FILE)
    with xr.open_datatree(folder / "posterior.nc", engine="h5netcdf") as saved:
        return saved.load()


def _bayes_factors(entries: Mapping[str, Entry]) -> dict[str, Stats]:
    folders = {name: x.folder for name, x in entries.items() if "log_evidence" in x.stats}
    if len(folders) < 2:
        return {}
    runs = {name: _load_evidence(folder) for name, folder in folders.items()}
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):  # given already
        try:
            return dict(pg.compare_evidence(runs).to_dict("index"))
        except ValueError:  # the rest of the table still holds
            log.warning("There are no Bayes factors, since the models observe different values.")
            return {}
