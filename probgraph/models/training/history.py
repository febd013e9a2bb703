"""The metrics of a run, step by step."""

from __future__ import annotations

import bisect
import math
from array import array
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from probgraph.imports import importing

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MAX_POINTS = 200  # on a plotted curve
_COLUMNS = 3


class History:
    """What a trainer has measured, as `Trainer.history` gives it. It grows as the run goes on."""

    def __init__(self, tables: MetricTables) -> None:
        self._tables = tables

    @property
    def training(self) -> Mapping[str, np.ndarray]:
        """An array for "step", from 1, and for each metric, which is NaN where it had no weight."""
        return MappingProxyType(self._tables.training)

    @property
    def evaluation(self) -> Mapping[str, np.ndarray]:
        """Likewise for each evaluation round, whose "step" counts the steps taken before it."""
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


def _curve(table: MetricTable, name: str) -> tuple[np.ndarray, np.ndarray]:
    steps, pairs = table["step"], table.pairs(name)
    windows = np.array_split(np.arange(len(steps)), min(len(steps), _MAX_POINTS))
    points = [(steps[rows].mean(), *pooled_mean(pairs[rows])) for rows in windows]
    at, means, weights = np.transpose(points)
    return at[weights != 0], means[weights != 0]


# MetricTables of weighted means, which grow by a row at a time


Metrics = Mapping[str, tuple[float, ...]]  # (mean, weight)

_UNMEASURED = math.nan, 0.0


class MetricTable(Mapping[str, np.ndarray]):
    """Columns by name: "step", and the mean of each metric there, which is NaN if it had none."""

    def __init__(self, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        """`arrays` has the column "step", and rows of (mean, weight) for each metric."""
        columns = {"step": np.empty(0)} if arrays is None else dict(arrays)
        self._steps = array("q", columns.pop("step").astype(np.int64).tobytes())
        self._pairs = {
            name: array("d", x.astype(float).reshape(len(self._steps), 2).tobytes())
            for name, x in columns.items()
        }

    def record(self, step: int, metrics: Metrics) -> None:
        """Add a row. It counts once its step is in, so Ctrl-C cannot leave half of one."""
        count = len(self._steps)
        for name in metrics:
            if name not in self._pairs:
                self._pairs[name] = array("d", _UNMEASURED * count)
        for name, pairs in self._pairs.items():
            mean, weight = metrics.get(name, _UNMEASURED)
            pairs[2 * count :] = array("d", (mean, weight) if weight else _UNMEASURED)
        self._steps.append(step)

    def forget_after(self, step: int) -> None:
        del self._steps[bisect.bisect_right(self._steps, step) :]

    def at(self, step: int) -> dict[str, float]:
        """The means that were recorded at a step, if any were."""
        row = bisect.bisect_left(self._steps, step)
        is_there = step in self._steps[row : row + 1]
        return {name: x[2 * row] for name, x in self._pairs.items()} if is_there else {}

    def pairs(self, name: str) -> np.ndarray:
        """A metric's (mean, weight) at each step."""
        return np.array(self._pairs[name]).reshape(-1, 2)[: len(self._steps)]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The argument that makes this table again."""
        return {"step": self["step"]} | {name: self.pairs(name) for name in self._pairs}

    def __getitem__(self, name: str) -> np.ndarray:
        if name == "step":
            return np.array(self._steps, np.int64)
        if name not in self._pairs:
            raise KeyError(f"There is no metric named {name!r} among {list(self._pairs)}.")
        return self.pairs(name)[:, 0]

    def __iter__(self) -> Iterator[str]:
        return iter(["step", *self._pairs])

    def __len__(self) -> int:
        return 1 + len(self._pairs)

    def __repr__(self) -> str:
        return f"<{len(self._steps)} rows of {', '.join(self)}>"


class MetricTables(NamedTuple):
    """A run's tables. Their names are also those in a checkpoint."""

    training: MetricTable
    evaluation: MetricTable


def pooled_mean(pairs: Any) -> tuple[float, float]:
    """The (mean, weight) of several together. One of no weight adds nothing, even if it is NaN."""
    means, weights = np.transpose(pairs)
    counted, total = weights != 0, float(weights.sum())
    return float(means[counted] @ weights[counted]) / total if total else math.nan, total
