"""Pictures of a run and of its posterior."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import gaussian_filter

from probgraph.inference.nested.evidence import quantiles
from probgraph.inference.nested.result.variables import Arrays
from probgraph.inference.results.display import make_figure

if TYPE_CHECKING:
    from probgraph.inference.nested.result.nested_result import NestedResult

MAX_SCALARS = 20
_MAX_DOTS, _BINS = 5000, 48
_BLUE, _ORANGE = "#0072b2", "#d55e00"
_VOLUME = "-log X, for the prior mass X inside the contour"
_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a name with dollar signs stays text
}


@matplotlib.rc_context(_STYLE)
def run(result: NestedResult, figure: Figure | None) -> Figure:
    figure = make_figure(figure, 7.5, 8)
    live, level, mass, evidence = figure.subplots(4, sharex=True)
    depth, weights = -result.log_volume, result.weights
    live.plot(depth, result.live_count, color=_BLUE, linewidth=0.8)
    level.plot(depth, np.exp(result.log_likelihood - result.log_likelihood[-1]), color=_BLUE)
    density, edges = np.histogram(depth, 100, weights=weights, density=True)
    mass.stairs(density, edges, fill=True, color=_BLUE, alpha=0.6)
    for axes, label in (live, "Live points"), (level, "L / max L"), (mass, "Posterior mass"):
        axes.set(ylabel=label, ylim=(0, None))

    (plain, plain_error), found = result.plain_log_evidence, np.cumsum(weights)
    evidence.plot(depth[found > 0], plain + np.log(found[found > 0]), color=_BLUE, label="So far")
    final, error = result.log_evidence, result.log_evidence_error
    evidence.axhspan(final - error, final + error, color=_ORANGE, alpha=0.3, linewidth=0)
    evidence.axhline(final, color=_ORANGE, linewidth=1, label=f"{final:.3f} ± {error:.3f}")
    limits = final - 4 - 3 * plain_error, final + 0.5 + 3 * plain_error
    evidence.set(xlabel=_VOLUME, ylabel="log Z", xlim=(0, None), ylim=limits)
    evidence.legend(loc="lower right")
    figure.align_ylabels()
    return figure


@matplotlib.rc_context(_STYLE)
def trace(result: NestedResult, columns: Arrays, figure: Figure | None) -> Figure:
    figure = make_figure(figure, 9, 0.8 + 1.7 * _count(columns))
    rows = figure.subplots(len(columns), 2, squeeze=False, width_ratios=(5, 2))
    shown = slice(None, None, -(-len(result.weights) // _MAX_DOTS))
    # Weight for each unit of log X, so that the colour does not follow the live count.
    shade = (result.weights * result.live_count)[shown]
    for (path, marginal), (name, x) in zip(rows, columns.items()):
        depth = -result.log_volume[shown]
        dots = path.scatter(depth, x[shown], 3, shade / shade.max(), linewidths=0, rasterized=True)
        low, high = np.quantile(x[np.isfinite(x)], [0.002, 0.998])
        edges = _edges(x, result.weights)
        path.set(ylabel=name, xlim=(0, None), ylim=(min(low, edges[0]), max(high, edges[-1])))
        _marginal(marginal, x, result.weights, edges)
    rows[-1, 0].set_xlabel(_VOLUME)
    figure.colorbar(dots, ax=rows[:, 0], label="Posterior weight", ticks=[], aspect=12 * len(rows))
    figure.align_ylabels(rows[:, 0])
    return figure


@matplotlib.rc_context(_STYLE)
def corner(result: NestedResult, columns: Arrays, figure: Figure | None) -> Figure:
    n, weights = _count(columns), result.weights
    figure = make_figure(figure, 1 + 2 * n, 1 + 2 * n)
    grid = figure.add_gridspec(n, n)
    names, values = list(columns), list(columns.values())
    edges = [_edges(x, weights) for x in values]
    for row, column in np.transpose(np.tril_indices(n)).tolist():
        axes = figure.add_subplot(grid[row, column])
        if row == column:
            _marginal(axes, values[row], weights, edges[row])
        else:
            _joint(axes, values[column], values[row], weights, edges[column], edges[row])
            axes.set_ylabel("" if column else names[row])
        axes.set_xlabel(names[column] if row == n - 1 else "")
        axes.tick_params(labelbottom=row == n - 1, labelleft=column == 0)
    figure.align_labels()
    return figure


def _marginal(axes: Axes, x: np.ndarray, weights: np.ndarray, edges: np.ndarray) -> None:
    """A histogram, titled with the median and the central 90%."""
    axes.stairs(
        np.histogram(x, edges, weights=weights)[0], edges, fill=True, color=_BLUE, alpha=0.6
    )
    low, median, high = quantiles(x, weights, [0.05, 0.5, 0.95])
    digits = int(np.clip(3 + np.log10(abs(median) / (high - low) + 1), 3, 12)) if high > low else 4
    axes.set_title(f"{median:.{digits}g} ({low:.{digits}g}, {high:.{digits}g})", fontsize="medium")
    axes.set(xlim=edges[[0, -1]], yticks=[])
    axes.xaxis.set_major_locator(_ticks(edges))
    axes.spines["left"].set_visible(False)


def _joint(
    axes: Axes,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    across: np.ndarray,
    up: np.ndarray,
) -> None:
    """The regions that hold 50%, 90% and 99% of the mass."""
    mass = np.histogram2d(y, x, (up, across), weights=weights)[0]
    if not (_is_discrete(across) or _is_discrete(up)):
        mass = gaussian_filter(mass, 1.0)
        falling = np.sort(mass, None)[::-1]
        cuts = np.searchsorted(np.cumsum(falling), np.array([0.99, 0.9, 0.5]) * falling.sum())
        levels = np.unique([*falling[cuts], 2 * falling[0]])
        middles = [(edges[1:] + edges[:-1]) / 2 for edges in (across, up)]
        axes.contourf(*middles, mass, levels, colors=["#d6e7f2", "#80b8d8", _BLUE])
    else:
        axes.pcolormesh(across, up, np.ma.masked_equal(mass, 0), cmap="Blues", vmin=0)
    axes.set(xlim=across[[0, -1]], ylim=up[[0, -1]])
    axes.xaxis.set_major_locator(_ticks(across))
    axes.yaxis.set_major_locator(_ticks(up))


def _ticks(edges: np.ndarray) -> MaxNLocator:
    return MaxNLocator(3, integer=_is_discrete(edges))


def _is_discrete(edges: np.ndarray) -> bool:
    return len(edges) <= _BINS


def _edges(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Bins over nearly all of the mass. A few whole numbers get one each."""
    low, high = quantiles(x, weights * np.isfinite(x), [0.0005, 0.9995])
    if low == high or (high - low < _BINS - 2 and (x == np.round(x))[weights > 0].all()):
        return low + np.arange(high - low + 2) - 0.5
    margin = 0.05 * (high - low)
    return np.linspace(low - margin, high + margin, _BINS + 1)


def _count(columns: Arrays) -> int:
    if not 0 < len(columns) <= MAX_SCALARS:
        raise ValueError(
            f"A plot takes from 1 to {MAX_SCALARS} scalars, not {len(columns)}. Pass var_names."
        )
    return len(columns)
