"""ArviZ's trace, rank and energy plots, drawn on our axes under either of its interfaces.

Draws have shape (scalar, chain, draw), and each scalar has its own axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from probgraph.experiments.report import canvas
from probgraph.inference.results import inference_data

RANK_GUIDE = (
    "each chain's bars are level"
    if inference_data.is_legacy()
    else "each chain's line stays near zero, and no points are marked"
)


def trace(draws: np.ndarray, diverging: np.ndarray, axes: Sequence[Axes]) -> None:
    idata, az = _result(draws, diverging=diverging), inference_data.plotting()
    line = {"linewidth": 0.5, "alpha": 0.7}
    if inference_data.is_legacy():
        densities = [canvas.panel() for _ in axes]  # it insists on these
        grid = np.array([densities, list(axes)], object).T
        az.plot_trace(idata, compact=False, trace_kwargs=line, axes=grid, **_LEGACY)
    else:
        visuals = {"trace": line, "title": False}
        az.plot_trace(idata, plot_collection=_collection(idata, axes), visuals=visuals)


def rank(draws: np.ndarray, axes: Sequence[Axes]) -> None:
    idata, az = _result(draws), inference_data.plotting()
    if inference_data.is_legacy():
        az.plot_rank(idata, bins=12, ref_line_kwargs={"linewidth": 0.6}, ax=axes, **_LEGACY)
    else:
        visuals = {"ecdf_lines": {"linewidth": 0.9}, "title": False}
        az.plot_rank(idata, plot_collection=_collection(idata, axes), visuals=visuals)


def energy(values: np.ndarray, axes: Axes) -> None:
    """The energy less its mean in blue, and its change from draw to draw in orange."""
    idata, az = (
        inference_data.to_arviz({"sample_stats": {"energy": values}}),
        inference_data.plotting(),
    )
    colours = canvas.BLUE, canvas.ORANGE
    if inference_data.is_legacy():
        fill = {"fill_color": colours, "fill_alpha": (0.4, 0.4)}
        az.plot_energy(idata, kind="kde", bfmi=False, legend=False, ax=axes, **fill, **_LEGACY)
    else:
        kinds = xr.Dataset({"Energy": ("energy", [0, 0])}, {"energy": ["marginal", "transition"]})
        target = xr.DataTree(xr.Dataset({"plot": ((), np.array(axes, object))}))
        mapping = {"aes": {"color": ["energy"]}, "color": list(colours), "backend": "matplotlib"}
        collection = az.PlotCollection(kinds, target, **mapping)
        options = {"kind": "kde", "show_bfmi": False, "visuals": {"legend": False, "title": False}}
        az.plot_energy(idata, plot_collection=collection, backend="matplotlib", **options)


_LEGACY = {"backend": "matplotlib", "show": False}


def _result(draws: np.ndarray, **stats: np.ndarray) -> Any:
    """Under a name of ours, so that ArviZ never puts a user's text through mathtext."""
    groups = {"posterior": {"x": np.moveaxis(draws, 0, -1)}, "sample_stats": stats}
    return inference_data.to_arviz(groups, dims={"x": ["scalar"]})


def _collection(idata: Any, axes: Sequence[Axes]) -> Any:
    data = idata["posterior"].to_dataset()
    targets = xr.Dataset({"plot": ("scalar", np.array(axes, object))}, {"scalar": data["scalar"]})
    aes = {"color": ["chain"], "overlay": ["chain"]}
    return inference_data.plotting().PlotCollection(
        data, xr.DataTree(targets), aes=aes, backend="matplotlib"
    )
