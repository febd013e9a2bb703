"""The metrics of a run, step by step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_POINTS = 200  # on a plotted curve
_COLUMNS = 3


class Table(Mapping[str, np.ndarray]):
    """Columns by name: "step", and the mean of each metric there. NaN means that it had none."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        """`values` has the column "step", and rows of (mean, weight) for each metric."""
        columns = {name: np.asarray(x).tolist() for name, x in (values or {"step": []}).items()}
        steps = columns.pop("step")
        self._rows: dict[int, Mapping[str, Any]] = {
            step: {name: column[i] for name, column in columns.items()}
            for i, step in enumerate(steps)
        }

    def record(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._rows[step] = metrics

    def forget(self, step: int) -> None:
        self._rows.pop(step, None)

    def at(self, step: int) -> dict[str, float] | None:
        """The means that were recorded at a step, if any were."""
        row = self._rows.get(step)
        return None if row is None else {name: mean for name, (mean, _) in row.items()}

    def pairs(self, name: str) -> np.ndarray:
        """A metric's (mean, weight) at each step."""
        return np.array([row.get(name, (math.nan, 0.0)) for row in self._rows.values()])

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The argument that makes this table again."""
        return {name: self[name] if name == "step" else self.pairs(name) for name in self}

    def __getitem__(self, name: str) -> np.ndarray:
        if name == "step":
            return np.array(list(self._rows), np.int64)
        if name not in self._names():
            raise KeyError(f"There is no metric named {name!r} among {self._names()}.")
        return self.pairs(name)[:, 0]

    def __iter__(self) -> Iterator[str]:
        return iter(["step", *self._names()])

    def __len__(self) -> int:
        return 1 + len(self._names())

    def __repr__(self) -> str:
        return f"<{len(self._rows)} rows of {', '.join(self)}>"

    def _names(self) -> list[str]:
        return sorted(set().union(*self._rows.values()), key=lambda name: (name != "loss", name))


def pooled(pairs: Any) -> tuple[float, float]:
    """The (mean, weight) of several together. One of no weight adds nothing, even if it is NaN."""
    means, weights = np.transpose(pairs)
    counted, total = weights != 0, float(weights.sum())
    return float(means[counted] @ weights[counted]) / total if total else math.nan, total


class History:
    """What a trainer has measured.

    Attributes:
        training: A row for each step, from 1: `history.training["loss"]` is an array.
        evaluation: A row for each round, under the number of steps taken before it.
    """

    def __init__(self, training: Table | None = None, evaluation: Table | None = None) -> None:
        self.training = Table() if training is None else training
        self.evaluation = Table() if evaluation is None else evaluation

    @property
    def tables(self) -> dict[str, Table]:
        return {"training": self.training, "evaluation": self.evaluation}

    def to_frame(self) -> pd.DataFrame:
        """Both tables as one, with the columns "split", "step" and the metrics."""
        import pandas as pd

        parts = [pd.DataFrame({"split": split, **table}) for split, table in self.tables.items()]
        return pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)

    def plot(self, *names: str) -> Figure:
        """A panel for each metric named, or for all. Long curves are averaged over windows."""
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
            for (split, table), style in zip(self.tables.items(), ("C0-", "C1.-")):
                if name in table:
                    axes.plot(*_curve(table, name), style, label=split)
            axes.legend(frameon=False)
        return figure

    def __repr__(self) -> str:
        return f"History(training={self.training}, evaluation={self.evaluation})"


def _curve(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    steps, pairs = table["step"], table.pairs(name)
    windows = np.array_split(np.arange(len(steps)), min(len(steps), _MOST_POINTS))
    points = [(steps[rows].mean(), *pooled(pairs[rows])) for rows in windows]
    at, means, weights = np.transpose(points)
    return at[weights != 0], means[weights != 0]
