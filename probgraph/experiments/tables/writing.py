"""Tables for people: as CSV in which text stays text, and on the terminal."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probgraph.core.runtime.archive import write_atomically

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet runs a cell that starts with one of these signs, or with its full-width form. Where
# it splits rows at semicolons or tabs, a cell can start after one of those or a line end as well.
_FORMULA = re.compile(r"""(^|[;\t\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write_csv(table: pd.DataFrame, path: Path, *, index: bool = True) -> None:
    """Write a table, with an apostrophe before any text that could be taken for a formula."""
    safe = table.reset_index(allow_duplicates=True) if index else table.copy()
    for position, dtype in enumerate(safe.dtypes):
        if dtype.kind not in "biufM":
            safe.isetitem(position, safe.iloc[:, position].map(_escape_formula))
    safe.columns = [_escape_formula(name) for name in safe.columns]
    with write_atomically(path) as file:
        safe.to_csv(file, index=False, encoding="utf-8")


def as_text(table: pd.DataFrame) -> str:
    return str(table.to_string(float_format=_format, na_rep="", index_names=False))


def _escape_formula(cell: Any) -> Any:
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return cell
    return _FORMULA.sub(r"\1'", re.sub(r"\r\n?", "\n", cell))


def _format(value: float) -> str:
    if abs(value) >= 1000 or float(value).is_integer():
        return f"{value:.0f}"
    return f"{value:.1e}" if abs(value) < 0.0005 else f"{value:.{1 if abs(value) >= 100 else 3}f}"
