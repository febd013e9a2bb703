"""The places, or other groups, of a table that holds several: their rows and their names."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import date

from probgraph.experiments.tables.dates import is_date, month_named
from probgraph.experiments.tables.layout import HEADINGS, Labels
from probgraph.experiments.tables.numbers import is_missing, is_number
from probgraph.experiments.tables.options import Place
from probgraph.experiments.tables.rows import UNCALCULATED, TableError, either, quote
from probgraph.models.epidemics.incidence import normalize_name

ANY = "any"

# The names of columns that hold places, even as numbers, and of those that only describe a row.
_PLACE = re.compile(
    r"\b(place|location|loc|geo|regione?|state|country|county|province|district|area|city|town|site"
    r"|ward|facility|group|municipality|zip|postcode|plz|fips|iso|(bundes)?land|(land)?kreis|ort"
    r"|(hospital|school)(?= (id|code)))\b"
)
_REMARK = re.compile(
    r"note|comment|remark|bemerk|status|source|quelle|url|flag|quality|method|\bby\b|holiday"
    r"|phase|period|wave|stage|season|quarter|\bday|day\b|\bdow\b|week|woche|month|year|time"
    r"|weather|lockdown|intervention|measure|policy|level|trend|activity|intensity|alert|dominant"
)
_REMARKS = re.compile(
    r"yes|no|y|n|true|false|ok|final|provisional|preliminary|revised|estimated|week(day|end)"
    r"|(very )?(low|high)|minimal|moderate|medium|(in|de)creasing|stable|(in)?complete"
    r"|[\d.,<>+ -]+ ?%|\d{4}[-/ ]?[wq]?\d\d?|(w|q|week|kw) ?\d\d?"
)


def label_columns(columns: Sequence[Labels], dates: Mapping[int, date]) -> list[Labels]:
    """The columns that could say whose each row is."""
    return [
        fill_merged_cells(x, dates) if is_place(x) else x
        for x in columns
        if is_place(x) or sum(map(bool, x.cells.values())) >= len(dates) / 2
    ]


def filter_rows(
    columns: Sequence[Labels], rows: list[int], place: Place, aliases: Collection[str] = ()
) -> list[int]:
    """The rows that have one of the given labels in each column, and none that is excluded.

    The columns named in `aliases`, such as a place's code and its name, count as one.
    """
    everything, kept = rows, dict[str, set[int]]()
    for text in _filters(place):
        label = text.replace("!=", "=", 1)
        found = _matching(columns, rows, label)
        if not found and text.casefold() == ANY:
            continue
        found = found or _matching(columns, everything, label)
        if not found:
            known = [x for x in columns if is_place(x) or x.name in aliases] or [
                x for x in columns if not all(map(_is_remark, _values(x, rows)))
            ]
            choices = either(quote(value) for x in known for value in _values(x, rows))
            raise TableError(f"No row is of {label!r}.", "place", choices or "a cell's text")
        if len({tuple(x) for x in found.values()}) > 1:
            choices = either(quote(f"{name}={text}") for name in found)
            raise TableError(f"Several columns hold {text!r}.", "place", choices)
        name = next(iter(found))
        matches = _matching([x for x in columns if x.name == name], everything, label)[name]
        if label != text:
            kept[text] = set(everything) - set(matches)
        else:
            kept.setdefault("" if name in aliases else name, set()).update(matches)
        rows = sorted(set.intersection(*kept.values()))
    if not rows:
        raise TableError(f"No row is of all of {_filters(place)}.", "place", "other labels")
    return rows


def require_one_series(
    columns: Sequence[Labels], rows: list[int], dates: Mapping[int, date], place: Place, many: bool
) -> None:
    """Refuse rows of several places or groups. With `many`, offer to read each as a series."""
    given = _filters(place)
    if any(x.casefold() == ANY and not _matching(columns, rows, x) for x in given):
        return
    for column in columns:
        if _is_grouping(column, rows, dates):
            values = _values(column, rows)
            where = HEADINGS if column.name == HEADINGS else f"the column {quote(column.name)}"
            choices = "a list that adds " * bool(given) + either(map(quote, values))
            if len({dates[row] for row in rows}) == len(rows):
                choices += f", or to {ANY!r} if the rows are one series"
            problem = f"Going by {where}, it holds the series of {len(values)} places or groups."
            if many and column.name != HEADINGS:
                each = "group_column", f"{quote(column.name)} to read them all"
                raise TableError(problem, "place", choices, *each, guess={each[0]: column.name})
            guess = {"place": [*given, f"{column.name}={values[0]}"]}
            raise TableError(problem, "place", choices, guess=guess)


def find_names(columns: Sequence[Labels], group: Labels, rows: Collection[int]) -> Labels | None:
    """The column, such as `location_name`, that gives one name to each label of `group`."""
    are_codes = all(map(str.isdecimal, _values(group, rows)))
    for column in columns:
        words = set(normalize_name(column.name).split())
        is_akin = is_place(column) or words <= {"name", *normalize_name(group.name).split()}
        if column.name != group.name and is_akin and ("name" in words or are_codes):
            pairs = {(group.cells[row], column.cells[row]) for row in rows}
            pairs = {(plain_label(label), plain_label(name)) for label, name in pairs}
            labels, names = map(set, zip(*pairs))
            if len(pairs) == len(labels) == len(names - {""}) and not any(map(is_number, names)):
                return column
    return None


def find_sole_place(columns: Sequence[Labels], rows: list[int]) -> Labels | None:
    """The column that says which place these rows are of: the finest, and a code before a name."""
    shared = [x for x in columns if is_place(x) and any(shared_labels([x], rows))]
    shared.sort(key=lambda x: (-len(set(x.cells.values())), "name" in x.name.casefold()))
    return shared[0] if shared else None


def split_filters(column: Labels, place: Place) -> tuple[list[str], list[str]]:
    """The filters that name a label of this column, and the others."""
    given = _filters(place)
    own = [x for x in given if _matching([column], [*column.cells], x.replace("!=", "=", 1))]
    return own, [x for x in given if x not in own]


def _filters(place: Place) -> list[str]:
    given = [] if place is None else [place] if isinstance(place, str | int) else place
    return [str(x) for x in given]


def shared_labels(columns: Sequence[Labels], rows: Collection[int]) -> list[str]:
    """The labels that all these rows share, such as their title or the name of their measure."""
    labels = ({column.cells.get(row, "") for row in rows} for column in columns)
    return [x.pop() for x in labels if len(x) == 1]


def _matching(columns: Sequence[Labels], rows: list[int], text: str) -> dict[str, list[int]]:
    """By column, the rows with this text. As `column=text` it is sought in one column."""
    found, key = {}, " ".join(text.casefold().split())
    for name, cells in columns:
        wanted = plain_label(key.removeprefix(f"{name.casefold()}="))
        if matches := [row for row in rows if plain_label(cells[row]) == wanted]:
            found[name] = matches
    # A code such as 13 may also turn up in a column of other counts.
    return {x.name: found[x.name] for x in columns if x.name in found and is_place(x)} or found


@functools.lru_cache(2**14)
def plain_label(cell: str) -> str:
    """A label without what may differ from row to row: leading zeros, case or a footnote's mark."""
    text = unicodedata.normalize("NFKC", cell).casefold().strip(".*\u2020\0 ")
    return text.lstrip("0") or "0" if text.isdecimal() else text


def is_place(column: Labels) -> bool:
    words = normalize_name(column.name)
    rest, count = _PLACE.subn("", words)
    return count > 0 and set(rest.split()) <= {"id", "code", "name"}


def _is_grouping(column: Labels, rows: Collection[int], dates: Mapping[int, date]) -> bool:
    """Whether the column divides these rows into series, rather than saying more of each."""
    values = _values(column, rows)
    if len(values) < 2 or _is_single_typo(column, rows):
        return False
    if column.name == HEADINGS:  # those of months, and notes, divide one series into stretches
        return _overlap(column, rows, dates)
    is_repeated = len(values) <= len(rows) / 2
    if is_place(column):
        return is_repeated or not any(map(is_number, values))
    has_gaps = any(is_missing(column.cells[row]) for row in rows)
    words = normalize_name(column.name)
    if has_gaps or not is_repeated or (_REMARK.search(words) and not _PLACE.search(words)):
        return False
    by_weekday = {(plain_label(column.cells[row]), dates[row].weekday()) for row in rows}
    is_weekday = len(values) == len(by_weekday) == len({day for _, day in by_weekday}) >= 5
    return not (is_weekday or all(map(_is_remark, values)))


def _is_single_typo(column: Labels, rows: Collection[int]) -> bool:
    """Whether all rows have one label, though in a single row it has stray text around it."""
    (usual, count), (odd, _), *_ = Counter(plain_label(column.cells[x]) for x in rows).most_common()
    return count == len(rows) - 1 > 1 and usual in odd and not is_number(odd)


def _is_remark(cell: str) -> bool:
    text = cell.casefold()
    is_month = len(word := text.rstrip(" .-0123456789")) >= 3 and month_named(word)
    return bool(is_number(cell) or is_date(cell) or is_month or _REMARKS.fullmatch(text))


def _overlap(column: Labels, rows: Collection[int], dates: Mapping[int, date]) -> bool:
    """Whether, in order of date, the rows come back to a label that they had left."""
    labels = [column.cells[row] for row in sorted(rows, key=dates.__getitem__)]
    return sum(a != b for a, b in itertools.pairwise(labels)) >= len(set(labels))


def _values(column: Labels, rows: Collection[int]) -> list[str]:
    """The distinct labels, whatever their letter case."""
    cells = [column.cells[row] for row in rows]
    # A country's own rows have no province. A single empty cell is more likely an oversight.
    ignored = {UNCALCULATED} if is_place(column) and cells.count("") > 1 else {UNCALCULATED, ""}
    return list({plain_label(x): x for x in dict.fromkeys(cells) if x not in ignored}.values())


def fill_merged_cells(column: Labels, dates: Mapping[int, date]) -> Labels:
    """The column with a label in every row, where a merged cell fills only its first.

    Cells are taken to be merged unless a place is written out on two successive dates.
    """
    if all(column.cells.values()):
        return column
    following = dict(itertools.pairwise(sorted(set(dates.values()))))
    written = {(cell, dates[row]) for row, cell in column.cells.items() if cell}
    if any((cell, following.get(day)) in written for cell, day in written):
        return column
    labels: Iterable[str] = itertools.accumulate(column.cells.values(), lambda last, x: x or last)
    return column._replace(cells=dict(zip(column.cells, labels)))
