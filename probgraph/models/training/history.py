"""The metrics of a run, step by step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from probgraph.imports import importing
from probgraph.models.training.metrics import Table, Tables, pooled

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_POINTS = 200  # on a plotted curve
_COLUMNS = 3


class History:
    """What a trainer has measured, as `Trainer.history` gives it. It grows as the run goes on."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    @property
    def training(self) -> Mapping[str, np.ndarray]:
        """An array for "step", from 1, and for each metric, which is NaN where it had no weight."""
        return MappingProxyType(self._tables.training)

    @property
    def evaluation(self) -> Mapping[str, np.ndarray]:
        """The same for each round, whose "step" is the number of steps taken before it."""
        return MappingProxyType(self._tables.evaluation)

    def to_frame(self) -> pd.DataFrame:
        """Both tables as one, with the columns "split", "step" and the metrics."""
        import pandas as pd

        parts = [
            pd.DataFrame({"split": split, **table})
            for split, table in self._tables._asdict().items()
        ]
        return pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)

    def plot(self, *names: str) -> Figure:
        """A panel for each metric named, or for all. Long curves are averaged over windows."""
        with importing:
            from matplotlib import pyplot
        known = list(dict.fromkeys([*self.training, *self.evaluation]))[1:]
        if not known:
            raise ValueError("There is nothing to plot, since no step has been taken.")
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"There is no metric named {unknown[0]!r} among {known}.")
        shown = names or known
        rows, columns = math.ceil(len(shown) / _COLUMNS), min(len(shown), _COLUMNS)
        figure = pyplot.figure(figsize=(4 * columns, 3 * rows), layout="constrained")
        for place, name in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, place, xlabel="step")
            axes.set_title(name, parse_math=False)
            for (split, table), style in zip(self._tables._asdict().items(), ("C0-", "C1.-")):
                if name in table:
                    axes.plot(*_curve(table, name), style, label=split)
            axes.legend(frameon=False)
        return figure

    def __repr__(self) -> str:
        return f"History(training={self._tables.training}, evaluation={self._tables.evaluation})"


def _curve(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    steps, pairs = table["step"], table.pairs(name)
    windows = np.array_split(np.arange(len(steps)), min(len(steps), _MOST_POINTS))
    points = [(steps[rows].mean(), *pooled(pairs[rows])) for rows in windows]
    at, means, weights = np.transpose(points)
    return at[weights != 0], means[weights != 0]
