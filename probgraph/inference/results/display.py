"""Showing a result: the table of `summary`, and what the plots of other results share."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.core.runtime.thread_warnings import ignoring_warnings
from probgraph.imports import importing
from probgraph.inference import options
from probgraph.inference.options import Names
from probgraph.inference.results import convergence, diagnostics, inference_data
from probgraph.inference.results.inference_data import TAIL

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.figure import Figure

GROUPS = ("posterior", "predictions", "posterior_predictive", "prior", "prior_predictive")


def summary(
    result: Any, var_names: Names | None = None, *, group: str | None = None
) -> pd.DataFrame:
    """A row for each scalar that was drawn, with the same columns under either ArviZ.

    The diagnostics are NaN for a constant. So are ESS and MCSE if any chain never moved. If the
    run had superchains, `r_hat` is the nested R-hat.

    Args:
        result: A fit, a prediction, or an xarray `DataArray` or `Dataset` with the dimensions chain
            and draw, such as a contrast of two predictions. A `NestedResult` gives its own
            weighted table, which ends at `mcse_mean`, since it has no chains to diagnose.
        var_names: The variables to show, or entries such as "theta[Choate]". The default is all.
        group: The group of the result to show. The default is the first that it has of posterior,
            predictions, posterior_predictive, prior and prior_predictive.
    """
    if hasattr(type(result), "summary"):
        options.choice("group", group or "posterior", ["posterior"])
        return result.summary(var_names)
    import pandas as pd

    group, dataset = _chosen_group(result, group)
    # Only the sampler's own draws can show that a chain is stuck: a contrast may well be constant.
    stuck = group == "posterior" and bool(diagnostics.stuck_chains(result))
    labels, draws = _rows(dict(dataset.data_vars), var_names)
    flat = draws.reshape(len(draws), -1)
    with ignoring_warnings(RuntimeWarning):
        low, median, high = np.quantile(flat, [TAIL, 0.5, 1 - TAIL], axis=1)
        columns = {"mean": flat.mean(axis=1), "sd": flat.std(axis=1, ddof=1)}
        if flat.shape[1] > 1:  # the rounding of a long sum would give a constant some spread
            columns["sd"][np.ptp(flat, axis=1) == 0] = 0.0
    columns |= {"q5": low, "median": median, "q95": high}
    usable = inference_data.varies(draws)
    superchains = inference_data.superchains_of({"posterior": dataset})
    for name in ("mcse_mean", "mcse_sd", "ess_bulk", "ess_tail", "r_hat"):
        columns[name] = np.full(len(draws), np.nan)
        if name == "r_hat" and superchains:
            nested = functools.partial(convergence.nested_r_hat, superchains=superchains)
            columns[name] = diagnostics.map_scalars(nested, draws)
        elif name == "r_hat" or not stuck:
            columns[name][usable] = inference_data.diagnostic(name, draws[usable])
    return pd.DataFrame(columns, index=labels)


def select_entries(
    var_names: Names | None, variables: Mapping[str, Sequence[str]]
) -> list[tuple[str, int]]:
    """The variable and the flat index of each entry that is named, or is of a variable that is.

    `variables` has the labels of each one's entries.
    """
    whole = {name: [(name, i) for i in range(len(labels))] for name, labels in variables.items()}
    single = {variables[name][i]: [(name, i)] for labels in whole.values() for name, i in labels}
    groups = single | whole
    names = options.select_names(var_names, whole, single)
    return [entry for name in names for entry in groups[name]]


def make_figure(figure: Figure | None, width: float, height: float) -> Figure:
    """The user's figure, or a new one of pyplot's, at this size in inches."""
    if figure is None:
        with importing:
            from matplotlib import pyplot
        figure = pyplot.figure()
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained")
    return figure


def _chosen_group(result: Any, group: str | None) -> tuple[str | None, xr.Dataset]:
    """The name of the group to show, or None for draws that are in no group, and its variables."""
    import xarray as xr

    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name="value" if result.name is None else result.name)
    if group is None and getattr(result, "data_vars", None):
        return None, result
    for name in GROUPS if group is None else [group]:
        if not isinstance(result, xr.Dataset) and inference_data.group_arrays(result, name):
            return name, result[name]
    raise ValueError(f"there is no {group or 'posterior or predictive'} group to summarise")


def _rows(
    variables: dict[Any, xr.DataArray], var_names: Names | None
) -> tuple[list[str], np.ndarray]:
    """The labels of the scalars that are asked for, and their draws as (scalar, chain, draw)."""
    labels = {name: inference_data.labels(x) for name, x in variables.items()}
    picked = select_entries(var_names, labels)
    tables = {}
    for name in dict(picked):
        if not {*inference_data.SAMPLE_DIMS} <= {*(dims := variables[name].dims)}:
            raise ValueError(f"{name!r} needs the dimensions chain and draw, but has {dims}")
        tables[name] = inference_data.scalars(variables[name])
    return [labels[name][i] for name, i in picked], np.stack([tables[x][i] for x, i in picked])
