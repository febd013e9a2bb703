"""The report's figures, drawn without pyplot, and their PNGs.

Each panel is a picture of its own with its caption in HTML, so that a phone can stack them.
"""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib.style
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from probgraph.core.runtime.thread_warnings import ignoring_warnings
from probgraph.experiments.report.page import Picture
from probgraph.inference.results import inference_data

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8a939b"
CHAIN_COLOURS = [BLUE, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", ORANGE, GREY, "#6a51a3"]
SMALL, WIDE = (3.5, 2.2), (4.8, 3.0)  # in inches, of 100 pixels on the page
DPI = 160

_STYLE: dict[str, Any] = {
    "axes.formatter.limits": (-3, 5),  # so that tick labels fit the fixed margin
    "axes.prop_cycle": cycler(color=CHAIN_COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
}

_drawing = threading.RLock()  # Matplotlib's style and fonts are the whole process's


@contextlib.contextmanager
def report_style() -> Iterator[None]:
    """The report's own style, whatever the caller's is, which is put back afterwards."""
    with (
        _drawing,
        matplotlib.style.context(["default", _STYLE]),
        # A caption repeats every name, in the browser's fonts.
        ignoring_warnings(message="Glyph .* missing from font"),
        ignoring_warnings(FutureWarning, module="arviz"),  # these are for ArviZ to act on
        ignoring_warnings(DeprecationWarning, module="arviz"),
    ):
        yield


def panel(size: tuple[float, float] = SMALL) -> Axes:
    """Axes with fixed margins, which take half the time that a layout engine does."""
    (width, height), (left, bottom, right, top) = size, (0.68, 0.45, 0.16, 0.18)
    box = left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height
    axes = Figure(size).add_axes(box)
    axes.locator_params(nbins=5)
    return axes


def label(axes: Axes, x: str = "", y: str = "") -> None:
    """Name the axes. Dollar signs stay text, and a long name loses its middle."""
    for setter, text in (axes.set_xlabel, x), (axes.set_ylabel, y):
        setter(text if len(text) <= 28 else f"{text[:14]}…{text[-13:]}", parse_math=False)


def picture(drawn: Axes | Figure, caption: str, description: str) -> Picture:
    figure: Any = drawn.figure
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=DPI, metadata={"Software": None})
    width, height = (round(100 * inches) for inches in figure.get_size_inches())
    return Picture(file.getvalue(), (width, height), caption, description)


# ArviZ's trace, rank and energy plots, drawn on our axes under either of its interfaces. Draws have
# the shape (scalar, chain, draw), and each scalar has its own axes.


RANK_GUIDE = (
    "each chain's bars are level"
    if inference_data.is_legacy()
    else "each chain's line stays near zero, and no points are marked"
)


def trace(draws: np.ndarray, diverging: np.ndarray, axes: Sequence[Axes]) -> None:
    idata, az = _result(draws, diverging=diverging), inference_data.plotting()
    line = {"linewidth": 0.5, "alpha": 0.7}
    if inference_data.is_legacy():
        densities = [panel() for _ in axes]  # it insists on these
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
    colours = BLUE, ORANGE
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
    """The draws for ArviZ, under a fixed name so that no user's text goes through mathtext."""
    groups = {"posterior": {"x": np.moveaxis(draws, 0, -1)}, "sample_stats": stats}
    return inference_data.to_arviz(groups, dims={"x": ["scalar"]})


def _collection(idata: Any, axes: Sequence[Axes]) -> Any:
    data = idata["posterior"].to_dataset()
    targets = xr.Dataset({"plot": ("scalar", np.array(axes, object))}, {"scalar": data["scalar"]})
    aes = {"color": ["chain"], "overlay": ["chain"]}
    return inference_data.plotting().PlotCollection(
        data, xr.DataTree(targets), aes=aes, backend="matplotlib"
    )
