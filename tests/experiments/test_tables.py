import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import probgraph as pg
from probgraph import models
from probgraph.experiments.tables import TableError, grids
from probgraph.experiments.tables.errors import worded
from probgraph.ppl.ledger import variables_of
from probgraph.ppl.variables import Observed

DAYS = [datetime.date(2024, 1, 28) + datetime.timedelta(n) for n in (0, 1, 2, 3, 5, 6, 7)]
COUNTS = [0, 48, None, 950, 1000, 12_345, 760]  # and 1 February is absent
CLEAN = pd.Series(COUNTS, pd.DatetimeIndex(DAYS), float)


def table(*, separator=",", day="{:%Y-%m-%d}", count=str, gap="", header=("date", "cases")):
    cells = [(day.format(d), gap if n is None else count(n)) for d, n in zip(DAYS, COUNTS)]
    rows = [header, *cells] if header else cells
    return [separator.join(f'"{x}"' if separator in x else x for x in row) for row in rows]


def grouped(mark, decimals=""):
    return lambda n: f"{n:,}".replace(",", mark) + decimals


@pytest.fixture
def read(tmp_path):
    def read(lines, end="\n", saved_as="utf-8", **options):
        (tmp_path / "cases.csv").write_bytes(end.join(lines).encode(saved_as))
        return pg.read_counts(tmp_path / "cases.csv", **options)

    return read


def assert_clean(series):
    assert [x.date() for x in series.index] == DAYS
    np.testing.assert_array_equal(series, CLEAN)


FORMS = {
    "clean": table(),
    "semicolons": table(separator=";"),
    "tabs": table(separator="\t"),
    "decimal points": table(count="{:.1f}".format),
    "decimal commas": table(separator=";", count=grouped("", ",00")),
    "quoted decimal commas": table(count=grouped("", ",0")),
    "three decimal points": table(count=grouped("", ".000")),
    "three decimal commas": table(separator=";", count=grouped("", ",000")),
    "thousands by commas": table(count=grouped(",")),
    "thousands by commas, and tabs": table(separator="\t", count=grouped(",")),
    "thousands by points": table(separator=";", count=grouped(".")),
    "thousands and decimals": table(separator=";", count=grouped(".", ",0")),
    "thousands by spaces": table(count=grouped("\u202f")),
    "thousands by apostrophes": table(count=grouped("'")),
    "exponents": table(count="{:.4e}".format),
    "kept as text": table(count='="{}"'.format, day="'{}"),
    "NA": table(gap="NA"),
    "no header": table(header=None),
    "title": ["Cases in Ely, Rye, and Hay", "Exported,2024-02-05", "Population,763", "", *table()],
    "title and no header": ["Cases", *table(header=None)],
    "dated title": ["2024-02-05", *table()],
    "separator hint": ["sep=;", *table(separator=";")],
    "units": [table()[0], ",people", *table()[1:]],
    "empty rows": [x for line in table() for x in ("", line, ",", "  ")],
    "notes": [*table()[:3], "# lab closed", *table()[3:], "Total,15103", "Source: WHO, 2024"],
    "header twice": [*table()[:4], table()[0], *table()[4:]],
    "spaces": [f" {line.replace(',', ' , ')}\u00a0" for line in table()],
    "spaces round quotes": [' "{}" , "{}" '.format(*line.split(",")) for line in table()],
    "any order": [table()[0], *table()[:3:-1], *table()[1:4]],
    "short row": [line.rstrip(",") for line in table()],
    "trailing commas": [table()[0], *(f"{line}," for line in table()[1:])],
    "margins": [f",{line},," for line in table()],
    "row numbers": [f"{n or ''},{line}" for n, line in enumerate(table())],
    "row numbers from R": [f"{n}," * bool(n) + line for n, line in enumerate(table())],
    "numbered rows": [f"{n or 'No.'},{line}" for n, line in enumerate(table())],
    "counts named No.": table(header=("date", "No.")),
    "day numbers": [f"{line},{n or 'Day'}" for n, line in enumerate(table())],
    "remarks": [f'{line},"a, b\nc"' for line in table()],
    "counts first": [",".join(line.split(",")[::-1]) for line in table()],
}
SPELLINGS = [
    "{:%d/%m/%Y}",
    "{:%m/%d/%Y}",
    "{0.month}/{0.day}/{0:%y}",
    "{:%d.%m.%y}",
    "{0.day}. {0.month}. {0.year}",
    "{:%Y/%m/%d}",
    "{:%Y%m%d}",
    "{:%d-%b-%y}",
    "{:%d%b%Y}",
    "{:%b %d, %Y}",
    "{0:%A}, {0.day}th of {0:%B %Y}",
    "{:%Y-%m-%dT23:30:00.000-05:00}",
    "{:%m/%d/%Y 12:00 AM}",
    "{0.year}年{0.month}月{0.day}日",
    "{:%G-W%V-%u}",
]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_one(read, form):
    assert_clean(read(FORMS[form]))


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize("day", SPELLINGS)
def test_date_spellings(read, day, separator):
    assert_clean(read([line.upper() for line in table(day=day, separator=separator)]))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings_and_line_ends(read, encoding, end):
    header = "Datum", "Fälle"
    lines = table(separator=";", day="{:%d %b %Y}", count=grouped("\u00a0"), header=header)
    lines = [line.replace("Feb", "févr.") for line in lines]
    assert_clean(read(lines, end, encoding, count_column=" FÄLLE"))


def test_an_encoding_can_be_named(read):
    lines = table(header=("ημερομηνία", "κρούσματα"))
    assert read(lines, saved_as="cp1253", encoding="cp1253").name == "κρούσματα"


def test_weeks_end_on_sunday(read):
    series = read(["week,cases", "2024-W01,3", "2024-W02,5"])
    assert series.to_dict() == {pd.Timestamp("2024-01-07"): 3, pd.Timestamp("2024-01-14"): 5}


def test_the_models_take_absent_days_and_empty_cells_as_missing(read):
    model = models.sir(read(table()), population=100_000, kind="incidence")
    (observed,) = variables_of(model, Observed)
    np.testing.assert_array_equal(observed.value, [0, 48, np.nan, 950, np.nan, 1000, 12_345, 760])


REFUSALS = [
    ("2024-01-01,3|2024-01-02,4|1 Jan 2024,5", "Row 4: the date 2024-01-01 is a duplicate.*row 2"),
    ("2024-01-01,3||2024-01-02,-4", "Row 4: the count '-4' is negative"),
    ("2024-01-01,3|2024-01-02,\u22124", "Row 3.*negative"),
    ("2024-01-01,2.5", "Row 2: the count '2.5' is fractional"),
    ("2024-01-01,3|2024-01-02,764", "Row 3: the count '764' is above the population of 763"),
    ("2024-01-01,3|2024-01-02,<5", "Row 3: the count '<5' is not a number"),
    ("2024-01-01,3|2024-01-02,12²", "Row 3.*not a number"),
    ("2024-01-01,3|2024-01-02,1e999", "Row 3.*too large"),
    ("2024-01-01,300|2024-01-02,1.000", "Row 3.*ambiguous.*Set decimal to ','"),
    ('2024-01-01,3.0|2024-01-02,"4,0"', "Row 3.*with '.' as the decimal mark"),
    ("2024-01-01,3|2024-01-02,1,234|2024-01-03,5", "Row 3 has 3 cells"),
    ("01/02/2024,3|02/02/2024,4", "Row 2.*1 February or 2 January.*Set day_first to true or false"),
    ("13/01/2024,3|01/14/2024,4", "Row 2 has the day first.*row 3 has the month first"),
    ("24-03-05,3|24-03-06,4|24-03-07,5", "Row 2.*may begin with the year"),
    ("2024-11-03,3|2024-12-03,4|13/03/2024,5", "Row 2.*swapped day and month"),
    ("2023-02-28,3|2023-02-29,4", "Row 3: there is no such date as '2023-02-29'"),
    ("2024-01-1x,3|2024-01-02,4", "Row 2: '2024-01-1x' is not a date"),
    ("2024-01-01,3|unknown,4", "Row 3: 'unknown' is not a date"),
    ("2024-01-01,3|#REF!,4", "Row 3: '#REF!' is not a date"),
    ("2024-01-01,3|*2024-01-02,4", "Row 3.*is not a date"),
    ("2024-01-01,3|,4|2024-01-03,5", "Row 3: it has no date"),
    ("2024-01-01,3|2024-01-02;4|2024-01-03,5", "Row 3.*not a date"),
    ('2024-01-01,3|2024-01-02,"4|2024-01-03,5', "Row 3 has a quotation mark"),
    ("45292,3|45293,4", "No cell holds a date.*Row 2 begins with '45292'"),
    ("2024-01-01,|2024-01-02,NA", "No row has both a date"),
]


@pytest.mark.parametrize(("rows", "message"), REFUSALS)
def test_refusals_name_the_row_and_the_cause(read, rows, message):
    with pytest.raises(TableError, match=f"cases.csv.*{message}"):
        read(["date,cases", *rows.split("|")], population=763)


def test_options_settle_what_is_ambiguous(read):
    lines = ["onset\treport\tcases\tdeaths", "01/02/2024\t03/04/2024\t1,000\t1"]
    options = {}
    for option, value in ("date_column", "Onset"), ("count_column", 3), ("day_first", False):
        with pytest.raises(TableError) as raised:
            read(lines, **options)
        assert f"Set data.{option} to " in worded(raised.value, f"data.{option}")
        options[option] = value
    with pytest.raises(TableError, match="Set decimal"):
        read(lines, **options)
    assert read(lines, decimal=".", **options).to_dict() == {pd.Timestamp("2024-01-02"): 1000}
    options |= {"day_first": True, "decimal": ","}
    assert read(lines, **options).to_dict() == {pd.Timestamp("2024-02-01"): 1}
    with pytest.raises(TableError, match=r"No column is named 'case'.*'cases' or 'deaths'"):
        read(lines, **options | {"count_column": "case"})


def test_a_lone_fraction_is_not_taken_for_thousands(read):
    with pytest.raises(TableError, match=r"Row 3.*ambiguous"):
        read(["date;cases", "2024-01-01;3", "2024-01-02;2,125", "2024-01-03;4"])


def test_weekly_means_are_not_taken_for_thousands(read):
    means = ["1,286", "2,571", "4", "9,143", "21,857", "48", "30,429"]
    with pytest.raises(TableError, match=r"Row 2.*ambiguous"):
        read(["date;cases", *(f"{day};{mean}" for day, mean in zip(DAYS, means))])


def test_another_column_is_not_taken_for_the_counts(read):
    lines = [f"{n},{day},{n + 20},{n % 2},Ely" for n, day in enumerate(DAYS, 1)]
    from_r = read(["onset,cases,deaths,town", *lines], count_column="deaths")
    assert from_r.tolist() == [1, 0, 1, 0, 1, 0, 1]
    with pytest.raises(TableError, match="Several columns"):
        read(["date,No.,deaths", "2024-01-01,3,0", "2024-01-02,9,1"])


def test_running_totals_raise_a_warning(read):
    with pytest.warns(UserWarning, match="running total"):
        read(["date,total_cases", *(f"2024-01-0{n},{n}" for n in range(1, 6))])
    with pytest.warns(UserWarning, match="running total"):
        read(["date,cumulative", "2024-01-01,30", "2024-01-02,29"])


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    for name, rows in sheets.items():
        page = book.create_sheet(name)
        for row in rows:
            page.append(row)
    book.save(path)
    return path


def test_workbooks(tmp_path):
    rows = [["Cases"], [], ["Date", "Cases"], *zip(DAYS, COUNTS)]
    path = tmp_path / "cases.xlsx"
    assert_clean(pg.read_counts(save_workbook(path, daily=rows)))
    assert_clean(pg.read_counts(save_workbook(path, daily=[x.split(",") for x in table()])))
    save_workbook(path, daily=rows, mean=[*rows, [datetime.date(2024, 3, 1), 1.234]])
    assert_clean(pg.read_counts(path, sheet="DAILY"))
    with pytest.raises(TableError, match="Set sheet to 'daily' or 'mean'"):
        pg.read_counts(path)
    with pytest.raises(TableError, match=r"Row 11.*fractional"):
        pg.read_counts(path, sheet=3)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(TableError, match="not a whole xlsx workbook"):
        pg.read_counts(path)


def test_limits(read, tmp_path):
    with pytest.raises(TableError, match="It is empty"):
        read(["", " "])
    with pytest.raises(TableError, match="limit of 100,000 rows"):
        read(["2024-01-01,1"] * (grids.MOST_ROWS + 1))
    path = tmp_path / "large"
    with path.open("wb") as file:
        file.truncate(grids.MOST_BYTES + 1)
    with pytest.raises(TableError, match="limit of 20 MB"):
        pg.read_counts(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(grids.MOST_UNPACKED_BYTES + 1))
    with pytest.raises(TableError, match="Unpacked"):
        pg.read_counts(path)
