"""The picture of a forecast."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph.imports import importing
from probgraph.inference.results.inference_data import SAMPLE_DIMS

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

COLOUR = "#0072b2"
BANDS = {0.95: 0.14, 0.8: 0.2, 0.5: 0.3}  # each central interval's opacity


def fan_chart(
    draws: xr.DataArray, points: Mapping[str, tuple[Any, Any]], last_fitted: Any, ax: Axes | None
) -> Axes:
    """The median and central intervals of draws by day, with the days and values of `points`."""
    if ax is None:
        with importing:
            from matplotlib import pyplot
        _, ax = pyplot.subplots(figsize=(8, 4), layout="constrained")
    days = draws["day"].values
    for level, alpha in BANDS.items():
        low, high = draws.quantile([(1 - level) / 2, (1 + level) / 2], SAMPLE_DIMS).values
        ax.fill_between(days, low, high, color=COLOUR, alpha=alpha, lw=0, label=f"{level:.0%}")
    ax.plot(days, draws.median(SAMPLE_DIMS).values, color=COLOUR, label="Median")
    for (label, (x, y)), face in zip(points.items(), ["black", "white"]):
        ax.plot(x, y, "o", color="black", markerfacecolor=face, markersize=3.5, label=label)
    if days[-1] > last_fitted:
        ax.axvline(last_fitted, color="grey", linestyle="--", linewidth=1)

    mark_days(ax, days)
    if days.dtype.kind != "M":
        ax.set_xlabel("Day")
    ax.set_ylabel(str(draws.name), parse_math=False)
    ax.margins(x=0.01)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    return ax


def mark_days(ax: Axes, days: np.ndarray) -> None:
    """Ticks at dates or whole numbers. A day names its month, or "15, Feb" would read as a date."""
    with importing:
        from matplotlib import dates, ticker
    if days.dtype.kind != "M":
        ax.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
        return
    # Round days would crowd at a month's end, but round months show where each year begins.
    is_long = bool(np.ptp(days) > np.timedelta64(100, "D"))
    locator = dates.AutoDateLocator(minticks=3, maxticks=7, interval_multiples=is_long)
    formatter = dates.ConciseDateFormatter(locator)
    formatter.formats[2] = formatter.zero_formats[2] = "%d %b"  # the level of days
    formatter.offset_formats[2] = "%Y"
    ax.xaxis.set(major_locator=locator, major_formatter=formatter)
