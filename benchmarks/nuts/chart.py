"""Our lead, as a panel of bars for each measure."""

from __future__ import annotations

from pathlib import Path
from statistics import geometric_mean

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

AHEAD, BEHIND, MEAN = "#7aa9d6", "#d9694f", "#1f4e79"
MEAN_ROW = "geometric mean"
# Text stays text, and the same figures give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "probgraph", "font.size": 9}


def draw(leads: dict[str, dict[str, float]], label: str, path: Path) -> None:
    rows = [*dict.fromkeys(name for column in leads.values() for name in column), MEAN_ROW]
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(1.2 + 2.3 * len(leads), 0.9 + 0.21 * len(rows)), layout="tight")
        panels = figure.subplots(1, len(leads), sharey=True, squeeze=False)[0]
        for panel, (title, ratios) in zip(panels, leads.items()):
            _bars(panel, rows, ratios | {MEAN_ROW: geometric_mean(ratios.values())})
            panel.set_title(title, loc="left", fontsize=10)
        panels[0].set_yticks(range(len(rows)), rows)
        panels[0].invert_yaxis()
        figure.supxlabel(f"{label} (log scale)", fontsize=9)
        figure.savefig(path, metadata={"Date": None})


def _bars(panel: Axes, rows: list[str], ratios: dict[str, float]) -> None:
    """Bars grow from 1, so that a loss points left."""
    for name, ratio in ratios.items():
        colour = BEHIND if ratio < 1 else MEAN if name == MEAN_ROW else AHEAD
        row = rows.index(name)
        panel.barh(row, ratio - 1, left=1, height=0.7, color=colour)
        label = f"{ratio:,.{2 if ratio < 1 else 1 if ratio < 100 else 0}f}\N{MULTIPLICATION SIGN}"
        panel.annotate(label, (max(ratio, 1), row), (3, 0), textcoords="offset points", va="center")
    low, high = min(1, *ratios.values()), max(2, *ratios.values())
    panel.set(xscale="log", xlim=(low / 1.02, high * (high / low) ** 0.3))
    panel.axvline(1, color="0.3", linewidth=0.8)
    panel.xaxis.set_visible(False)
    panel.tick_params(left=False)
    panel.spines[:].set_visible(False)
