"""Small figures that belong to no window, and their PNGs.

Each panel is a picture of its own with its caption in HTML, so that a phone can stack them.
"""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from probgraph.core.runtime.thread_warnings import ignoring_warnings
from probgraph.experiments.report.page import Picture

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
def styled() -> Iterator[None]:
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
