"""The columns of a table, and how new ones become the data of a model that was made from it."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core import Node
from probgraph.core.graph.traversal import free_variables, known_value, substitute
from probgraph.imports import importing
from probgraph.ppl.spec.model_spec import TableData

_NUMBERS = "boolean", "decimal", "floating", "integer", "mixed-integer-float"


def as_frame(columns: Mapping[str, Any]) -> Any:
    """A pandas table of plain numbers, text and categoricals, with blank text as a gap."""
    with importing:
        import pandas as pd
    values = {name: _from_other_library(x) for name, x in columns.items()}
    frame = pd.DataFrame(values, index=None if any(map(np.ndim, values.values())) else [0])
    for name, x in frame.items():
        kind = pd.api.types.infer_dtype(x)
        if kind in _NUMBERS and not (isinstance(x.dtype, np.dtype) and x.dtype.kind in "biuf"):
            is_whole = kind in ("boolean", "integer") and x.notna().all()
            frame[name] = x.astype(int) if is_whole else x.where(x.notna(), np.nan).astype(float)
        elif kind in ("string", "mixed", "mixed-integer"):
            text = x.astype(object).map(str, na_action="ignore")
            frame[name] = text.where(text.str.strip() != "")
        elif kind in ("date", "datetime"):
            frame[name] = pd.to_datetime(x)
    return frame


def _from_other_library(x: Any) -> Any:
    with importing:
        import pandas as pd
    if type(x).__module__.startswith("polars"):  # whose own conversion needs pyarrow
        if (kind := type(x.dtype).__name__) == "Enum":
            return pd.Categorical(x.to_list(), list(x.dtype.categories), ordered=True)
        return pd.Categorical(x.to_list()) if kind == "Categorical" else x.to_numpy()
    return x.to_pandas() if hasattr(x, "dims") else x


def is_numeric(column: Any) -> bool:
    return column.dtype.kind in "biuf"


def levels_of(column: Any) -> Any:
    """The labels that occur, in a categorical's own order, or else sorted."""
    return column.astype("category").cat.remove_unused_categories().cat.categories


def as_text(label: Any) -> str:
    """A label as text, in which 3.0 is 3."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def spelling(label: str) -> str:
    """What two spellings of one label share. Case tells short ones apart, as it does AA and Aa."""
    text = " ".join(unicodedata.normalize("NFKC", label).split()).removesuffix(".")
    is_word = len(text) > 2 and text in (text.upper(), text.title(), text.capitalize())
    return text.lower() if is_word else text


def labels_in(frame: Any, names: Sequence[str]) -> Any:
    """Each row's label: that of one column, or those of several, joined as in "north:3"."""
    if len(names) == 1:
        return frame[names[0]]
    parts = [frame[x].astype(object).map(as_text).str.replace(":", r"\:") for x in names]
    return parts[0].str.cat([x.to_numpy() for x in parts[1:]], sep=":")


def count_rows(count: int | np.integer) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"


def refuse_rows(is_wrong: Any, index: Any, problem: str, remedy: str = "") -> None:
    """Raise an error that names the first of the wrong rows, if there is one."""
    if len(rows := index[np.broadcast_to(is_wrong, len(index))]):
        count = count_rows(len(rows))
        raise ValueError(f"{problem} in {count}, the first at index {rows[0]}. {remedy}".strip())


def value_of(node: Node, data: Mapping[Node, np.ndarray]) -> Any:
    """A formula's value for some data, or None if it needs others."""
    given = {x: pg.constant(data[x]) for x in free_variables([node]) if x in data}
    return known_value(substitute([node], given)[0])


class Limits(NamedTuple):
    """The interval in which a function of the data must stay, and the error if it does not."""

    node: Node
    low: float
    high: float
    problem: str
    remedy: str

    def check(self, data: Mapping[Node, np.ndarray], index: Any) -> None:
        if (x := value_of(self.node, data)) is not None:
            is_inside = np.isfinite(x) & (x >= self.low) & (x <= self.high)
            refuse_rows(~is_inside, index, self.problem, self.remedy)


@dataclass
class Labels:
    """The index that stands for the labels in one or more columns.

    Attributes:
        is_factor: Whether its levels have coefficients, so that there can be no new ones.
        switch: For a group, the name of the data that are 0 for the population and otherwise 1.
    """

    name: str
    node: Node
    dim: str
    levels: Any
    is_factor: bool = False
    switch: str = ""

    def new_levels(self, labels: Any) -> list[Any]:
        found = levels_of(labels)
        new = found[self.levels.get_indexer(found) < 0].tolist()
        if new and self.is_factor:
            raise ValueError(
                f"{self.name!r} has no coefficient for {new[0]!r}. The fitted levels are "
                f"{self.levels.tolist()}. Only a group, as in (1 | {self.name}), can have new ones."
            )
        fitted = {as_text(x).strip().casefold(): x for x in self.levels.tolist()}
        for label in new:
            if (twin := fitted.get(as_text(label).strip().casefold())) is not None:
                raise ValueError(
                    f"{self.name!r} has {label!r} where the fit had {twin!r}. Write it as it was "
                    "fitted, or give a new group a distinct label."
                )
        return new


@dataclass
class TableReader:
    """The `read_table` of a model from a formula.

    Attributes:
        numbers: The name and the leaf of the data for each numeric column.
        labels: The index for each set of columns.
        limits: What new values must meet.
        outcome: The name of the outcome, unless new values of it are of no use.
        totals: For a column that was added to the table, those that it is the sum of.
        fillers: Values for new rows of data that no draw depends on, such as flags of censoring.
    """

    numbers: dict[str, tuple[str, Node]] = field(default_factory=dict)
    labels: dict[tuple[str, ...], Labels] = field(default_factory=dict)
    limits: list[Limits] = field(default_factory=list)
    outcome: str = ""
    totals: dict[str, list[str]] = field(default_factory=dict)
    fillers: dict[str, float] = field(default_factory=dict)

    def __call__(self, columns: Mapping[str, Any], new_rows: bool) -> TableData:
        known = {*self.numbers, *(name for names in self.labels for name in names)}
        known |= {self.outcome}.union(*self.totals.values()) if new_rows else set()
        given = {name: x for name, x in columns.items() if name in known}
        frame = as_frame(given)
        for name, parts in self.totals.items():
            if name not in frame and given.keys() >= set(parts):
                frame[name] = frame[parts].sum(axis=1, skipna=False)
        data, scalars, coords = self._read(frame)
        if new_rows and given:
            filled = frame.assign(**self.fillers)
            data |= {name: filled[name] for name in [*self.fillers, self.outcome] if name in filled}
        if not new_rows and not any(map(np.ndim, given.values())):
            data = {name: x.iloc[0] for name, x in data.items()}
        elif not any(hasattr(x, "iloc") or hasattr(x, "dims") for x in given.values()):
            data = {name: x.to_numpy() for name, x in data.items()}
        others = {name: x for name, x in columns.items() if name not in known}
        groups = [names[-1] for names, x in self.labels.items() if x.switch]
        absent = [name for name in groups if name not in columns]
        advice = f"For the population, add {absent[0]!r} with the value None." if absent else ""
        return TableData(others | data | scalars, coords, advice)

    def _read(self, frame: Any) -> tuple[dict[str, Any], dict[str, float], dict[str, Any]]:
        """The data along the rows, the other data, and the labels of groups that have new ones."""
        data, scalars, coords, leaves = {}, {}, {}, {}
        for column in self.numbers.keys() & set(frame):
            refuse_rows(frame[column].isna(), frame.index, f"{column!r} has a gap")
            if not is_numeric(frame[column]):
                raise TypeError(f"{column!r} was fitted as numbers, not as {frame[column].dtype}.")
            name, leaf = self.numbers[column]
            data[name] = frame[column].astype(float)
            leaves[leaf] = data[name].to_numpy()
        for limits in self.limits:
            limits.check(leaves, frame.index)
        for names, x in self.labels.items():
            if not (present := [name for name in names if name in frame]):
                continue
            if absent := [name for name in names if name not in frame]:
                raise ValueError(
                    f"The groups {x.name!r} need {absent[0]!r} as well as {present[0]!r}. Give it "
                    "too, or None to leave their effects out."
                )
            gaps = frame[present].isna()
            if gaps.all().any() and not x.is_factor:
                scalars[x.switch] = 0.0
                data[x.name] = gaps.iloc[:, 0].map(lambda _, first=x.levels[0]: first)
                continue
            remedy = "" if x.is_factor else "For the population, make the whole column None."
            refuse_rows(gaps.any(axis=1), frame.index, f"{x.name!r} has a gap", remedy)
            data[x.name] = labels_in(frame, names)
            if x.new_levels(data[x.name]):
                coords[x.dim] = levels_of(data[x.name])
        return data, scalars, coords
