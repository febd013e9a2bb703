"""Tables of several places, as agencies publish them."""

import datetime
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probgraph as pg
from probgraph.experiments.tables import TableError

NAN = np.nan
WEEKS = pd.date_range("2024-01-06", periods=4, freq="7D")
COUNTS = {"01": [20, 35, 30, 12], "13": [50, 40, 90, 60]}
LONG = [
    "date,location,location_name,value,rate",
    *(
        f"{day:%Y-%m-%d},{place},{name},{COUNTS[place][n]},0.5"
        for n, day in enumerate(WEEKS)
        for place, name in (("13", "Georgia"), ("01", "Alabama"))
    ),
]
HUB = {"count_column": "value", "group_column": "location"}


@pytest.fixture
def save(tmp_path):
    def save(lines, name="cases.csv"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines.split("|") if isinstance(lines, str) else lines))
        return path

    return save


def assert_counts(frame, expected):
    assert list(frame) == list(expected)
    np.testing.assert_array_equal(frame.to_numpy().T, list(expected.values()))


def weekly(counts, header="date,cases"):
    days = pd.date_range(WEEKS[0], periods=len(counts), freq="7D")
    return [header, *(f"{day:%Y-%m-%d},{n}" for day, n in zip(days, counts))]


def test_a_long_table_keeps_labels_names_and_populations(save):
    sizes = save("row;code;Population|13;1;5,157,699|1;13;11,180,878|2;US;9", "sizes.csv")
    with pytest.raises(TableError, match="could be those of 'row' or 'code'"):
        pg.read_table(save(LONG), population=sizes, **HUB)
    save("row;fips;Population|13;1;5,157,699|1;13;11,180,878|2;US;9", "sizes.csv")
    table = pg.read_table(save(LONG), population=sizes, **HUB)
    assert_counts(table.counts, COUNTS)
    assert (table.every, table.counts.index.tolist()) == (7, WEEKS.tolist())
    assert table.names == {"01": "Alabama", "13": "Georgia"}
    assert table.population.to_dict() == {"01": 5_157_699, "13": 11_180_878}
    assert table.select("Georgia").population.to_dict() == {"13": 11_180_878}


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ("state,pop|Georgia,900", r"sizes.csv. It has no row for '01'"),
        ("01,900|13,80", r"cases.csv. Row 6: the count '90' is above the population of 80"),
        ("id,pop|01,900|13,900|13,800", "Rows 3 and 4 give two populations for '13'"),
        ("id,pop|01,900|13,NA", "Row 3: 'NA' is no population for '13'"),
        ("id,pop20,pop24|01,900,900", "Set population_column to 'pop20' or 'pop24'"),
    ],
)
def test_a_bad_table_of_populations_is_refused(save, sizes, message):
    with pytest.raises(TableError, match=message):
        pg.read_table(save(LONG), population=save(sizes, "sizes.csv"), **HUB)


@pytest.mark.parametrize(
    ("place", "kept"), [(1, ["01"]), ("location!=01", ["13"]), (["Georgia", "01"], ["01", "13"])]
)
def test_filters(save, place, kept):
    assert list(pg.read_table(save(LONG), place=place, **HUB).counts) == kept


def test_a_further_grouping_must_be_chosen_among(save):
    lines = [f"{LONG[0]},age", *(f"{x},{age}" for x in LONG[1:] for age in ("young", "old"))]
    with pytest.raises(TableError, match=r"column 'age'.*Set place to 'young' or 'old'"):
        pg.read_table(save(lines), **HUB)
    assert_counts(pg.read_table(save(lines), place="old", **HUB).counts, COUNTS)
    one = pg.read_table(save(lines), count_column="value", place=["old", "Georgia"])
    assert (list(one.counts), one.names) == (["13"], {"13": "Georgia"})


def test_one_error_asks_every_question(save):
    rows = [f"2024,{n},{x},{n * 9},{n}" for n in range(1, 6) for x in ("Ely", "Rye")]
    path = save(["year,week,town,cumulative_cases,deaths", *rows])
    asked = "Set count_column.*Set weeks.*set group_column to 'town'.*Set cumulative"
    with pytest.raises(TableError, match=asked):
        pg.read_table(path)


def test_a_column_for_each_place(save):
    path = save("date,GA,ID,VT|2024-01-06,50,20,<5|2024-01-13,40,,<5|2024-01-20,90,9,<5")
    with pytest.raises(TableError, match="or to 'all' if each is a place"):
        pg.read_table(save(weekly(["1,2", "4,3"], "date,A,B"), "other.csv"))
    table = pg.read_table(path, count_column="all")
    assert_counts(table.counts, {"GA": [50, 40, 90], "ID": [20, NAN, 9], "VT": [NAN] * 3})
    assert table.below["VT"].tolist() == [5, 5, 5]
    assert list(pg.read_table(path, count_column="all", place="place!=ID").counts) == ["GA", "VT"]


def test_a_column_for_each_date(save):
    path = save(
        "Province/State,Country/Region,Lat,Long,1/22/20,1/23/20,1/24/20,1/25/20"
        '|,France,46,2.2,0,2,7,9|Reunion,France,-21.1,55.5,0,0,1,4|,"Korea, South",35,12,1,3,8,9'
    )
    table = pg.read_table(path, cumulative=True)
    new = {"France": [0, 2, 5, 2], "Korea, South": [NAN, 2, 5, 1], "Reunion, France": [0, 0, 1, 3]}
    assert_counts(table.counts, new)
    assert table.counts.index[-1] == pd.Timestamp("2020-01-25")
    assert pg.read_counts(path, place="Reunion", cumulative=True).tolist() == [0, 0, 1, 3]
    with pytest.raises(TableError, match="Set place to"):
        pg.read_table(path, group_column="Country/Region")


def test_running_totals_are_seen_across_places_whose_series_are_short(save):
    totals = np.random.default_rng(0).poisson(9, (4, 12)).cumsum(0)
    header = ",".join(["date", *"abcdefghijkl"])
    path = save(weekly([",".join(map(str, row)) for row in totals], header))
    with pytest.raises(TableError, match="Set cumulative"):
        pg.read_table(path, count_column="all")


def test_places_may_start_and_stop_at_different_dates(save):
    path = save([LONG[0], *LONG[2:-1]])
    assert_counts(
        pg.read_table(path, **HUB).counts, {"01": [20, 35, 30, NAN], "13": [NAN, 40, 90, 60]}
    )
    zeros = pg.read_table(path, absent="zero", **HUB)
    assert_counts(zeros.counts, {"01": [20, 35, 30, 0], "13": [0, 40, 90, 60]})


def test_suppressed_counts_are_bounds(save):
    path = save(weekly([12, "<5", "≤ 9", "1-4", "*", ""]))
    with pytest.raises(TableError, match=r"Row 6.*Set suppressed_below"):
        pg.read_table(path)
    table = pg.read_table(path, suppressed_below=11)
    assert_counts(table.counts, {"cases": [12, NAN, NAN, NAN, NAN]})
    assert_counts(table.as_of(WEEKS[2]).below, {"cases": [NAN, 5, 10]})
    assert table.below["cases"].tolist()[3:] == [5, 11]


def test_a_running_total_that_falls_is_a_correction(save):
    table = pg.read_table(save(weekly([0, 40, 100, 90, 120])), cumulative=True)
    assert_counts(table.counts, {"cases": [0, 36, 54, NAN, 30]})
    assert table.published["cases"].tolist() == [0, 40, 60, -10, 30]


@pytest.mark.parametrize(
    ("header", "spelling", "weeks", "last"),
    [
        ("Datum", "2024-KW{:02}", None, "2024-02-04"),
        ("date", "KW {}/2024", None, "2024-02-04"),
        ("date", "2024-W{:02}", None, "2024-02-04"),
        ("date", "2024-W{:02}", "mmwr", "2024-02-03"),
        ("date", "2024 week {}", "ask", "2024-02-03"),
        ("epiweek", "2024{:02}", "ask", "2024-02-03"),
        ("year_week", "2024-{:02}", "ask", "2024-02-03"),
        ("Year,Week", "2024,{}", "ask", "2024-02-03"),
        ("MMWR Year,MMWR Week", "2022,{}", None, "2022-02-05"),
        ("Meldejahr,Meldewoche", "2021,{}", None, "2021-02-07"),
    ],
)
def test_numbered_weeks(save, header, spelling, weeks, last):
    path = save([f"{header},cases", *(f"{spelling.format(n)},{50 - n}" for n in (3, 4, 5))])
    if weeks == "ask":
        with pytest.raises(TableError, match="Set weeks to 'iso'"):
            pg.read_table(path)
        weeks = "mmwr"
    series = pg.read_counts(path, weeks=weeks)
    assert (series.tolist(), series.index[-1]) == ([47, 46, 45], pd.Timestamp(last))


def test_week_53_tells_the_calendar(save):
    for year, last in (2025, "2026-01-10"), (2026, "2027-01-10"):
        path = save(f"year,week,cases|{year},52,30|{year},53,20|{year + 1},1,25|Total,106,75")
        assert pg.read_table(path).counts.index[-1] == pd.Timestamp(last)
    with pytest.raises(TableError, match="Row 3: there is no ISO week '2024 week 53'"):
        pg.read_table(save("year,week,cases|2024,52,30|2024,53,20"))


def test_iso_weeks_agree_with_the_standard_library(save):
    sundays = pd.date_range("2014-01-05", "2027-01-10", freq="7D")
    path = save(["week,cases", *(f"{day:%G-W%V},{day.day}" for day in sundays)])
    assert pg.read_counts(path).index.tolist() == sundays.tolist()


def test_serial_dates_are_told_from_counts_by_the_header(save):
    series = pg.read_counts(save("cases,Date|45000,45292|44000,45293.0"))
    assert series.to_dict() == {
        pd.Timestamp("2024-01-01"): 45000,
        pd.Timestamp("2024-01-02"): 44000,
    }
    assert pg.read_counts(save("town,45292,45293,45294|Ely,30,20,25")).index[0] == series.index[0]
    with pytest.raises(TableError, match="Name the column if its dates are numbers"):
        pg.read_counts(path := save("45292,3|45293,4"))
    assert pg.read_counts(path, date_column=1).index[0].date() == datetime.date(2024, 1, 1)
    with pytest.raises(TableError, match="No cell holds a date"):
        pg.read_counts(save("month,cases|202401,30|202402,20"), date_column="month")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("date", ["{year} week {week}", "{year}-{day:%m-%d}"])
def test_a_season_listed_under_its_first_year_is_refused(save, order, date):
    days = pd.date_range("2024-12-14", periods=6, freq="7D")
    options = {"group_column": "town", "weeks": "mmwr"}

    def read(years):
        rows = [
            f"{date.format(year=year, week=week, day=day)},{place},{20 + week % 3}"
            for year, week, day in zip(years, [50, 51, 52, 1, 2, 3], days)
            for place in "AB"
        ]
        return pg.read_table(save(["date,town,cases", *rows[::order]]), **options)

    assert read(days.year).counts.index.tolist() == days.tolist()
    with pytest.raises(TableError, match="from December 2024 to January 2024"):
        read([2024] * 6)


def test_rows_in_no_order_may_go_from_december_to_january_by_chance(save):
    days = ["2024-12-21", "2024-12-28", "2024-01-06", "2024-06-01", "2024-03-02"]
    path = save(["date,cases", *(f"{day},{20 + 7 * i % 5}" for i, day in enumerate(days))])
    assert pg.read_counts(path, absent="missing").dropna().index.tolist() == sorted(
        map(pd.Timestamp, days)
    )


def test_a_code_for_a_missing_count_is_no_correction(save):
    with pytest.raises(TableError, match="Row 4: the count '-999' is a code"):
        pg.read_table(save(weekly([3000, 2000, -999, 2500])))
    assert pg.read_table(save(weekly([3000, -12, -999, 2500]))).published.min().item() == -999


def test_monthly_totals_are_refused(save):
    with pytest.raises(TableError, match="The counts are monthly"):
        pg.read_table(save("date,cases|2024-01-01,30|2024-02-01,20|2024-03-01,25"))


@pytest.mark.parametrize("name", ["week_start", "w/c", "First day of week"])
def test_a_week_dated_by_its_start_is_moved_to_its_end(save, name):
    path = save(weekly([30, 20], f"{name},cases"))
    assert pg.read_table(path).counts.index[0] == pd.Timestamp("2024-01-12")
    assert pg.read_table(path, dated_by="end").counts.index[0] == WEEKS[0]


def test_snapshots_are_dated_by_their_last_count_and_no_later_one_is_kept(save, tmp_path):
    header = "date,location,value"
    save(weekly(["1,15", "1,<9", "1,NA"], header), "old/z.csv")
    save(weekly(["01,18", "01,30", "01,21"], header), "old/a_2024-01-24.csv")
    save(weekly(["01,19", "01,33", "01,28"], header), "old/0_2024-01-26.csv")
    save(weekly(["01,99"] * 5, header), "old/later.csv")
    for snapshots in tmp_path / "old", tmp_path / "o*" / "*.csv":
        table = pg.read_table(save(LONG), snapshots=snapshots, **HUB)
        assert list(table.snapshots) == list(WEEKS[1:3])
    assert_counts(table.as_of(WEEKS[2]).counts, {"01": [18, 30, 21], "13": [NAN] * 3})
    past = table.select("01").as_of(WEEKS[1])
    assert_counts(past.counts, {"01": [15, NAN]})
    assert_counts(past.below, {"01": [NAN, 9]})
    assert not past.snapshots
    save(weekly(["1,16", "1,20"], header), "old/y.csv")
    with pytest.raises(TableError, match="both end on 2024-01-13"):
        pg.read_table(save(LONG), snapshots=tmp_path / "old", **HUB)


TRIANGLES = {
    "wide": ("date,d0,d1,d2|2024-01-06,10,4,1|2024-01-13,0,7,|2024-01-20,30,,", {}),
    "wide totals": (
        "date,0,1,2|2024-01-06,10,14,15|2024-01-13,0,7,|2024-01-20,30,,",
        {"revisions": "total"},
    ),
    "long": (
        "date,reported,n|2024-01-06,2024-01-10,10|2024-01-06,2024-01-15,3|2024-01-06,2024-01-17,1"
        "|2024-01-06,2024-01-24,1|2024-01-13,2024-01-18,7|2024-01-20,2024-01-24,30",
        {"report_column": "reported"},
    ),
    "versions": (
        "as_of,date,n|2024-01-10,2024-01-06,10|2024-01-17,2024-01-06,14|2024-01-17,2024-01-13,0"
        "|2024-01-24,2024-01-06,15|2024-01-24,2024-01-13,7|2024-01-24,2024-01-20,30",
        {"report_column": "as_of"},
    ),
}


@pytest.mark.parametrize("form", TRIANGLES)
def test_each_form_of_triangle_gives_the_same_snapshots(save, form):
    lines, options = TRIANGLES[form]
    if options:
        with pytest.raises(TableError, match=f"et {next(iter(options))} to"):
            pg.read_table(save(lines))
    table = pg.read_table(save(lines), **options)
    found = [x.iloc[:, 0].tolist() for x in (*table.snapshots.values(), table.counts)]
    assert found == [[10], [14, 0], [15, 7, 30]]


def test_a_hole_in_a_triangle_is_asked_about(save):
    path = save("date,d0,d1|2024-01-06,,4|2024-01-13,20,7|2024-01-20,30,")
    with pytest.raises(TableError, match=r"Row 2.*Set absent"):
        pg.read_table(path)
    assert pg.read_table(path, absent="zero").counts.iloc[:, 0].tolist() == [4, 27, 30]
    assert pg.read_table(path, absent="missing").counts.iloc[:, 0].tolist() == [27, 30]


def test_stray_spellings_of_a_place_are_one_place(save):
    labels = ["Don\u0303a Ana*", "Doña Ana", "DOÑA ANA", "Doña Ana"]
    lines = weekly([f"{x},{n}" for x, n in zip(labels, COUNTS["01"])], "date,county,cases")
    assert_counts(pg.read_table(save(lines), group_column=2).counts, {"Doña Ana": COUNTS["01"]})


def test_the_command_asks_once_and_records_every_file(problem, save):
    save(LONG), save("location,population|01,900|13,800", "sizes.csv"), save(LONG[:5], "old/a.csv")
    csv = "data=csv", "data.path=cases.csv"
    with pytest.raises(ValueError, match=r"data\.kind.*data\.count_column.*data\.group_column"):
        problem(*csv)
    csv += "data.kind=incidence", "data.count_column=value", "data.population=sizes.csv"
    data = problem(*csv, "data.place=13", "data.snapshots=old", "data.held_out=7").data
    assert (data.every, data.population, data.counts.tolist()) == (7, 800, [50, 40, 90])
    assert_counts(data.held_out_table.counts, {"13": [60]})
    assert len(data.table.counts) == 3
    assert [x.name for x in data.files.values()] == ["cases.csv", "sizes.csv", "a.csv"]


@pytest.mark.slow(optimised=False)
def test_the_hubs_own_files():
    if not (folder := os.environ.get("FLUSIGHT")):
        pytest.skip("Set FLUSIGHT to the folder of the FluSight hub's files.")
    paths = sorted(Path(folder, "as_published").iterdir())[2::17]
    sizes = Path(folder, "locations.csv")
    table = pg.read_table(paths[-1], population=sizes, snapshots=paths, **HUB)
    for path in paths:
        rows = pd.read_csv(path, dtype={"location": str}, parse_dates=["date"])
        expected = rows.pivot(index="date", columns="location", values="value")
        found = table.as_of(expected.index[-1]).counts
        np.testing.assert_array_equal(found, expected.reindex(found.index))
