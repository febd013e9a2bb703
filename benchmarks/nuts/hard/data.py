"""The data of each posterior, as every library gets it.

A grouping factor `g` is an index from 0, and `n_g` is its number of levels. `X` is the matrix of
the fixed effects.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from benchmarks.nuts.files import Data, lme4_table, posteriordb_data

ELECTION_FACTORS = ("age", "edu", "age_edu", "state", "region_full")


def insteval() -> Data:
    table = lme4_table("InstEval", int)
    factors = _factors(s=table["s"], d=table["d"], dept=table["dept"])
    return {"y": table["y"].astype(float), "X": _with_intercept(table["service"]), **factors}


def radon_slopes() -> Data:
    raw = posteriordb_data("radon_all")
    floor = raw["floor_measure"].astype(float)
    return {"y": raw["log_radon"], "floor_measure": floor, **_factors(county=raw["county_idx"])}


def pilots() -> Data:
    raw = posteriordb_data("pilots")
    return {"y": raw["y"], **_factors(group=raw["group_id"], scenario=raw["scenario_id"])}


def uk_drivers() -> Data:
    raw = posteriordb_data("uk_drivers")
    return {"y": raw["y"], "X": np.column_stack([raw["x"], raw["w"]]), "n_year": raw["n"] // 12}


def election88() -> Data:
    raw = posteriordb_data("election88")
    black, female = raw["black"], raw["female"]
    data = {"y": raw["y"], "X": _with_intercept(black, female, raw["v_prev_full"], female * black)}
    for name in ELECTION_FACTORS:  # some states have no respondent, and keep their effect
        data |= {name: raw[name] - 1, f"n_{name}": raw[f"n_{name}"]}
    return data


def verbagg() -> Data:
    table = lme4_table("VerbAgg", str)
    columns = table["Gender"], table["btype"], table["situ"]
    dummies = [column == level for column in columns for level in np.unique(column)[1:]]
    return {
        "y": (table["r2"] == "Y").astype(int),
        "X": _with_intercept(table["Anger"].astype(float), *dummies),
        **_factors(id=table["id"].astype(int), item=table["item"]),
    }


def lsat() -> Data:
    raw = posteriordb_data("lsat_data")
    y = np.repeat(raw["response"], np.diff(raw["culm"], prepend=0), axis=0)
    return {"y": y, "n_pupil": raw["N"], "n_item": raw["T"]}


def nyc_bym2() -> Data:
    raw = posteriordb_data("traffic_accident_nyc")
    return raw | {"node1": raw["node1"] - 1, "node2": raw["node2"] - 1}


def accel_gp() -> Data:
    """Process 1 is the mean, and process 2 is the log of the standard deviation."""
    raw = posteriordb_data("mcycle_gp")
    return {
        "y": raw["Y"],
        "basis1": raw["Xgp_1"],
        "basis2": raw["Xgp_sigma_1"],
        "frequencies1": raw["slambda_1"][:, 0],
        "frequencies2": raw["slambda_sigma_1"][:, 0],
    }


def ovarian() -> Data:
    raw = posteriordb_data("ovarian")
    return {"y": raw["y"], "X": raw["x"], "scale_global": raw["scale_global"]}


LOADERS: dict[str, Callable[[], Data]] = {
    load.__name__: load
    for load in (
        *(insteval, radon_slopes, pilots, uk_drivers),  # with a normal likelihood
        *(election88, verbagg, lsat, nyc_bym2, accel_gp, ovarian),
    )
}


def _factors(**columns: np.ndarray) -> Data:
    data: Data = {}
    for name, column in columns.items():
        levels, index = np.unique(column, return_inverse=True)
        data |= {name: index, f"n_{name}": len(levels)}
    return data


def _with_intercept(*columns: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(columns[0])), *columns])
