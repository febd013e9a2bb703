import datetime
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import probgraph as pg
from probgraph import models
from probgraph.experiments.tables import TableError, files
from probgraph.experiments.tables.rows import format_error
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Observed

DAYS = [datetime.date(2024, 1, 28) + datetime.timedelta(n) for n in (0, 1, 2, 3, 5, 6, 7)]
COUNTS = [0, 48, None, 950, 1000, 12_345, 760]  # and 1 February is absent
CLEAN = pd.Series(COUNTS, pd.DatetimeIndex(DAYS), float)
WAVE = [1, 3, 9, 20, 41, 60, 44, 25, 11, 4, 2, 1]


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["n", "Ö", "DÉCÈS", "cas \u2013 Île", "€"])
def test_the_shortest_files_are_decoded(read, name, encoding):
    for count in 3, 31:  # an even number of bytes could be UTF-16
        series = read([f"d;{name}", f"2024-01-01;{count}"], saved_as=encoding)
        assert (series.name, series.tolist()) == (name, [count])


def test_an_encoding_can_be_named(read):
    assert_clean(read(table(header=("dátum", "počeť")), saved_as="cp1250"))  # Windows-1252 lacks ť
    assert_clean(read(table(), saved_as="utf-8-sig", encoding="utf-8-sig"))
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
    ("1,3|2,4", "No cell holds a date.*Row 2 begins with '1'"),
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
        assert f"Set data.{option} to " in format_error(raised.value, "data.{}".format)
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


def daily(counts, name="cases", step=1):
    """A row for each count that is not None."""
    days = pd.date_range("2024-03-01", periods=len(counts), freq=f"{step}D")
    return [f"date,{name}", *(f"{d:%Y-%m-%d},{n}" for d, n in zip(days, counts) if n is not None)]


@pytest.mark.parametrize("name", ["Confirmed", "cumCasesByDate", "total_cases", "cases"])
def test_running_totals_are_refused_or_differenced(read, name):
    lines = daily(np.cumsum(WAVE), name)
    with pytest.raises(TableError, match=f"'{name}' look like running totals.*Set cumulative to"):
        read(lines)
    np.testing.assert_array_equal(read(lines, cumulative=True), [np.nan, *WAVE[1:]])
    for series in read(lines, cumulative=True), read(lines, cumulative=False):
        (fitted,) = models.sir(series, population=1000, kind="incidence").series
        np.testing.assert_array_equal(fitted.daily, series)


@pytest.mark.parametrize(
    "lines",
    [
        ["Measles: cumulative cases", *daily([1, 4, 13])],
        [f"{x},{y}" for x, y in zip(daily([1, 4, 13]), ["metric", *["cumCasesByDate"] * 3])],
        daily([1, 4, 13], "累计确诊"),
        daily([1, 4, 13, 33, 32, 74], "Confirmed"),
        daily([*np.cumsum(WAVE), *np.cumsum(WAVE)], "Confirmed"),
    ],
    ids=["title", "label", "Chinese", "corrected", "reset"],
)
def test_other_signs_of_running_totals(read, lines):
    with pytest.raises(TableError, match="look like running totals"):
        read(lines)


def test_a_running_total_is_not_differenced_across_a_gap_or_a_fall(read):
    totals = [0, 20, "", 70, 100, None, 190, 220]
    expected = [0, 20, np.nan, np.nan, 30, np.nan, np.nan, 30]
    np.testing.assert_array_equal(read(daily(totals), cumulative=True), expected)
    grouped = daily([1, 3, None, 4])
    with pytest.raises(TableError, match="Set absent"):
        read(grouped, cumulative=True)
    assert read(grouped, cumulative=True, absent="zero").tolist()[1:] == [2, 0, 1]
    corrected = daily([30, "", 29], "cumulative")
    with pytest.raises(TableError, match="Set cumulative"):
        read(corrected)
    with pytest.raises(TableError, match="Row 4: the running total falls to 29 from 30 in row 2"):
        read(corrected, cumulative=True)


@pytest.mark.parametrize("name", ["cases", "new_confirmed", "Daily total", "Cumbria"])
def test_a_growing_outbreak_is_not_taken_for_running_totals(read, name):
    assert read(["Daily and cumulative cases", *daily(WAVE[:6], name)]).tolist() == WAVE[:6]


@pytest.mark.parametrize("step", [1, 7])
def test_absent_dates_among_small_counts_are_asked_about(read, step):
    lines = daily([1, None, None, 2, 5, "", 14, 30], step=step)
    first = datetime.date(2024, 3, 1 + step)
    with pytest.raises(TableError, match=f"no row for {first}.*mean zero.*Set absent to 'zero'"):
        read(lines)
    for absent, x in ("zero", 0), ("missing", np.nan):
        counts = models.Counts(read(lines, absent=absent), every=step)
        (fitted,) = models.sir(counts, population=1000, kind="incidence").series
        np.testing.assert_array_equal(
            fitted.daily[step - 1 :: step], [1, x, x, 2, 5, np.nan, 14, 30]
        )


def test_counts_that_turn_weekly_are_not_taken_for_absent_zeros(read):
    lines = daily(WAVE + ([None] * 6 + [3]) * 3)
    for series in read(lines), read(lines, absent="missing"):
        with pytest.raises(ValueError, match="a week apart from the day 2024-03-12"):
            models.sir(series, population=1000, kind="incidence")
    with pytest.raises(TableError, match="Set absent"):
        read(lines, every=1)


def test_absent_dates_that_cannot_be_zeros_are_missing(read):
    months = ["date,cases", "2024-01-31,2", "2024-02-29,1", "2024-03-31,3"]
    for lines in daily([0, 2, None, 1]), daily([3, 40, None, 55, 9]), months:
        assert len(read(lines)) == len(lines) - 1


def labelled(column, labels):
    lines = daily(WAVE[: len(labels)])
    return [f"{line},{label}" for line, label in zip(lines, [column, *labels])]


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        ("region", ["North"] * 6 + ["South"] * 6),
        ("Gemeinde", ["North", "South"] * 6),
        ("areaName", ["North", *[""] * 10, "South"]),  # merged cells
        ("source_region", ["North"] * 9 + ["South"] * 3),
        ("province", ["Bermuda"] * 6 + [""] * 6),  # not merged: the country's own rows
        ("location", ["01"] * 6 + ["13"] * 6),
    ],
)
def test_two_places_on_different_dates_are_not_one_series(read, column, labels):
    lines, last = labelled(column, labels), labels[-1]
    with pytest.raises(TableError, match=f"column '{column}'.*Set place to '{labels[0]}' or"):
        read(lines, count_column="cases")
    chosen = read(lines, count_column="cases", place=last.upper())
    assert chosen.tolist() == [n for n, label in zip(WAVE, labels) if label == last]
    assert read(lines, count_column="cases", place="any").tolist() == WAVE


def test_a_place_is_chosen_among_shared_dates_and_several_columns(read):
    groups = ["Rye,Rye,young", "Rye,Rye,old", "Rye,Ely,young", "Hay,Ely,young"]
    rows = [f"{day},{n},{group}" for day in DAYS[:2] for n, group in enumerate(groups)]
    lines = ["date,cases,county,town,age", *rows]
    for place, message in [
        (None, "column 'county'"),
        ("Rye", "Set place to 'county=Rye' or 'town=Rye'"),
        ("town=Rye", "column 'age'.*a list that adds 'young' or 'old'"),
        ("Bath", "No row is of 'Bath'. Set place to 'Rye' or 'Hay'"),
    ]:
        with pytest.raises(TableError, match=message):
            read(lines, place=place)
    assert read(lines, place=["town=Rye", "old"]).tolist() == [1, 1]


def test_places_under_headings_are_not_one_series(read):
    header, *rows = daily(WAVE)
    lines = ["North", header, *rows[::2], "South", header, *rows[1::2]]
    with pytest.raises(TableError, match=r"headings.*Set place to 'North' or 'South'"):
        read(lines)
    assert read(lines, place="South").tolist() == WAVE[1::2]
    assert read([header, "Week one", *rows[:7], "Week two", *rows[7:]]).tolist() == WAVE


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        ("town", ["Ely"] * 10 + ["ELY", "**Ely**"]),
        ("jour", ["ven", "sam", "dim", "lun", "mar", "mer", "jeu", "ven", "sam", "dim"]),
        ("status", ["checked"] * 9 + ["open"] * 3),
        ("Stand", ["final"] * 9 + ["provisional"] * 3),
        ("event", ["", "fair", "", "", "match", "", "fair", ""]),
        ("activity", ["green"] * 6 + ["amber"] * 6),
        ("ILI", ["Low"] * 6 + ["Very high"] * 6),
        ("positivity", ["1%", "2%"] * 6),
    ],
)
def test_a_column_that_describes_the_rows_is_not_one_of_places(read, column, labels):
    assert read(labelled(column, labels)).tolist() == WAVE[: len(labels)]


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


AS_WRITTEN = '<calcPr calcId="124519" fullCalcOnLoad="1"/>'  # by openpyxl and XlsxWriter
EXCEL, LIBREOFFICE = '<calcPr calcId="191029"/>', '<calcPr iterateCount="100" refMode="A1"/>'


def with_formula(path, cell, settings, where="B3"):
    """Counts whose second has this XML after `<c r="B3"`, beside formulas that have no result."""
    counts = [["date", "cases"], *zip(DAYS, [5, "=0", 7]), ["Total", "=SUM(B2:B4)"]]
    with zipfile.ZipFile(save_workbook(path, daily=counts)) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            text = re.sub(f'(?<=<c r="{where}").*?(?=</c>)', cell, text)
            archive.writestr(name, re.sub("<calcPr.*?/>", settings, text))
    return path


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        ("><f>12+30</f><v/>", AS_WRITTEN),
        ("><f>12+30</f><v>0</v>", AS_WRITTEN),
        ("><f>12+30</f><v>0</v>", LIBREOFFICE),
        ("><f>SUM(C3:D3)</f><v>0</v>", AS_WRITTEN),
        (' t="str"><f>SUM(C3:D3)</f>', ""),
        ('><f t="shared" si="0"/>', ""),
        ("><f>C3</f><v>9</v>", '<calcPr calcMode="manual" calcCompleted="0"/>'),
    ],
)
def test_a_formula_that_was_never_calculated_is_refused(tmp_path, cell, settings):
    with pytest.raises(TableError, match="Row 3 has a formula that was never calculated"):
        pg.read_counts(with_formula(tmp_path / "a.xlsx", cell, settings))


@pytest.mark.parametrize(
    ("cell", "settings", "count"),
    [
        ("><f>12+30</f><v>42</v>", EXCEL, 42),
        ("><f>12+30</f><v>42</v>", AS_WRITTEN, 42),
        ("><f>SUM(C3:D3)</f><v>0</v>", EXCEL, 0),
        (' t="n"><f aca="false">SUM(C3:D3)</f><v>0</v>', LIBREOFFICE, 0),
        (' t="str"><f>IF(C3,C3,"")</f><v></v>', EXCEL, np.nan),
    ],
)
def test_a_calculated_formula_is_read(tmp_path, cell, settings, count):
    found = pg.read_counts(with_formula(tmp_path / "a.xlsx", cell, settings))
    np.testing.assert_array_equal(found, [5, count, 7])


def test_zeros_that_libreoffice_saved_without_calculating_are_refused(tmp_path):
    path = with_formula(tmp_path / "a.xlsx", "><f>C3+D3</f><v>0</v>", LIBREOFFICE, "B[35]")
    with pytest.raises(TableError, match="Row 3 has a formula that was never calculated"):
        pg.read_counts(path)


def test_uncalculated_formulas_are_refused_only_in_columns_that_are_read(tmp_path):
    path = tmp_path / "a.xlsx"
    save_workbook(path, daily=[["date", "cases", "deaths"], *([day, "=D1", 1] for day in DAYS[:3])])
    with pytest.raises(TableError, match="Several columns"):
        pg.read_counts(path)
    assert pg.read_counts(path, count_column="deaths").tolist() == [1, 1, 1]
    for first in DAYS[0], "=DATE(2024,1,1)":
        save_workbook(path, daily=[["date", "cases"], [first, 1], ["=A2+1", 2]])
        with pytest.raises(TableError, match="never calculated"):
            pg.read_counts(path, sheet="daily")


def test_limits(read, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROWS", 1000)
    with pytest.raises(TableError, match="It is empty"):
        read(["", " "])
    with pytest.raises(TableError, match="limit of 1,000 rows"):
        read(["2024-01-01,1"] * 1001)
    path = tmp_path / "large"
    with path.open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(TableError, match="limit of 50 MB"):
        pg.read_counts(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(files.MAX_UNPACKED_BYTES + 1))
    with pytest.raises(TableError, match="Unpacked"):
        pg.read_counts(path)
