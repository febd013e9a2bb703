"""Reading the population of each place from a table of its own."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from probgraph.experiments.tables import groups
from probgraph.experiments.tables.files import Grid
from probgraph.experiments.tables.layout import Labels, Names
from probgraph.experiments.tables.numbers import read_numbers
from probgraph.experiments.tables.options import Column
from probgraph.experiments.tables.rows import Row, TableError, either, quote

_NAME = re.compile(r"\bpop|einwohner|bevölkerung|habitant|residents|poblaci", re.I)


def read_populations(
    grid: Grid, places: Sequence[str], names: Mapping[str, str], column: Column
) -> tuple[dict[str, float], dict[str, str]]:
    """The population of each place, and its name if the table has one.

    The places are sought in every column, by their labels or else by their `names`.
    """
    header, body, sizes = _split(grid.rows, column)
    columns = [
        Labels(name or str(n + 1), {row.number: row.at(n) for row in body})
        for n, name in enumerate(header.cells)
    ]
    cells = columns.pop(sizes).cells
    found = [
        (key, _rows_by_place(key, {place: labels.get(place) for place in places}))
        for labels in (dict(zip(places, places)), names)
        for key in columns
    ]
    # Row numbers may look like the codes of places, and "1" like "01".
    found.sort(key=lambda x: (len(x[1]), groups.is_place(x[0])), reverse=True)
    key, rows = found[0]
    if lacking := [place for place in places if place not in rows]:
        raise TableError(f"It has no row for {either(map(quote, lacking))}.")
    for other, its_rows in found:
        is_as_good = len(its_rows) == len(rows) and groups.is_place(other) == groups.is_place(key)
        if is_as_good and any(cells[x[0]] != cells[rows[p][0]] for p, x in its_rows.items()):
            raise TableError(f"The places could be those of {key.name!r} or {other.name!r}.")
    for place, (first, *more) in rows.items():
        if other_row := next((row for row in more if cells[row] != cells[first]), None):
            raise TableError(f"Rows {first} and {other_row} give two populations for {place!r}.")
    chosen = [rows[place][0] for place in places]
    # No population is a fraction, so a mark before three last digits separates thousands.
    texts = [re.sub(r"^(\d{1,3})[.,](?=\d{3}$)", r"\1", cells[row]) for row in chosen]
    values, _ = read_numbers(chosen, texts, None, grid.usual_decimal)
    for row, place, value in zip(chosen, places, values):
        if not value > 0:
            raise TableError(f"Row {row}: {quote(cells[row])} is no population for {place!r}.")
    named = groups.find_names(columns, key, chosen)
    own_names = {place: named.cells[row] for place, row in zip(places, chosen)} if named else {}
    return dict(zip(places, values)), own_names


def _split(rows: Sequence[Row], column: Column) -> tuple[Row, Sequence[Row], int]:
    """The header, the rows under it, and the column of populations."""
    rows = [row for row in rows if sum(map(bool, row.cells)) > 1]
    if not rows:
        raise TableError("It needs a column of places and a column of populations.")
    width = max(len(row.cells) for row in rows)
    header = max(rows[:5], key=lambda row: sum(map(bool, row.cells)))
    names = Names(header.cells, width)
    likely = names.matching("population") or [
        n for n, x in enumerate(header.cells) if _NAME.search(x)
    ]
    sizes = names.choose(column, "population", likely or [1] * (width == 2))
    # With no header, the first row is a place's.
    return header, rows[rows.index(header) + bool(likely or column) :], sizes


def _rows_by_place(key: Labels, labels: Mapping[str, str | None]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, cell in key.cells.items():
        rows.setdefault(groups.plain_label(cell), []).append(row)
    sought = {place: groups.plain_label(label) for place, label in labels.items() if label}
    return {place: rows[label] for place, label in sought.items() if label in rows}
