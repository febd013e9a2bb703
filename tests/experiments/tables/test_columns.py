"""The columns of any table, as people save it."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from probgraph.experiments.tables import TableError
from probgraph.experiments.tables.columns import read_columns

CLEAN = "y,dose,site\n1250.5,0.5,Zürich\n-3,2,None\n,1.25,Zürich\n"
EXPECTED = pd.DataFrame(
    {
        "y": [1250.5, -3, np.nan],
        "dose": [0.5, 2, 1.25],
        "site": pd.Categorical(["Zürich", "None", "Zürich"]),
    }
)


@pytest.fixture
def read(tmp_path):
    def run(content, names="y dose site", labels=(), **options):
        path = tmp_path / "table"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_columns(path, names.split(), labels, **options)

    return run


FORMS = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "german": "y;dose;site\n1.250,5;0,5;Zürich\n-3;2;None\nNA;1,250;Zürich\n",
    "titled": "Trial 7, by dose\n\n" + CLEAN.replace("y,dose", " Y , Dose"),
    "R": '"y","dose","site"\n"1",1250.5,0.5,"Zürich"\n"2",-3,2,"None"\n"3",NA,1.25,"Zürich"\n',
    "joined": CLEAN.replace("-3", "y,dose,site\n-3"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_reads_like_a_clean_one(read, form):
    found = read(FORMS[form])
    pd.testing.assert_frame_equal(found.frame, EXPECTED)
    assert not found.skipped


def test_the_sheet_is_the_one_with_the_columns(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About", "2024-03-01"])
    sheet = book.create_sheet("Data")
    for row in ["y", "dose"], [1.234, 2], [856, 0.125]:
        sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    found = read((tmp_path / "book.xlsx").read_bytes(), "y dose").frame
    assert found.to_numpy().tolist() == [[1.234, 2], [856, 0.125]]


def test_notes_and_totals_are_listed_but_a_level_named_total_is_data(read):
    found = read("site,y\na,1\n# moved, twice\nb,2\nTotal,3\nSource: the ward\n", "site y")
    assert (found.rows, [row.number for row in found.skipped]) == ([2, 4], [3, 5, 6])
    assert read("knee,y\nTotal,1\nPartial,2\nTotal,3\n", "knee y").rows == [2, 3, 4]


@pytest.mark.parametrize(
    ("cells", "values", "levels"),
    [
        ("10 2.0 10", [10, 2, 10], None),
        ("TRUE false TRUE", [1, 0, 1], None),
        ("010 9 0.5", ["010", "9", "0.5"], ["0.5", "9", "010"]),
        ("aa Aa AA", ["aa", "Aa", "AA"], ["AA", "Aa", "aa"]),
        ("+ - +", ["+", "-", "+"], ["+", "-"]),
        (f"{10**17} {10**17 + 1}", *[[str(10**17), str(10**17 + 1)]] * 2),
    ],
)
def test_labels_keep_their_meaning(read, cells, values, levels):
    column = read("y,g\n" + "".join(f"1,{x}\n" for x in cells.split()), "g", ["g"]).frame["g"]
    assert column.tolist() == values
    assert levels is None or column.cat.categories.tolist() == levels


def test_the_decimal_mark_comes_from_the_table_or_the_option(read):
    assert read("x,y\n1.234,1\n2.500,2\n", "x y").frame["x"].tolist() == [1.234, 2.5]
    assert read("x\ty\n1.234\t0,5\n856\t2\n", "x y").frame["x"].tolist() == [1234, 856]
    assert read("x\ty\n1.234\t1\n856\t2\n", "x y", decimal=".").frame["x"].tolist() == [1.234, 856]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "It is empty"),
        ("x,y\n", "no rows under"),
        ("xs,y\n1,2\n", "No column is named 'x'. Did you mean 'xs'"),
        ("x,y,x\n1,2,3\n", "Several columns are named 'x'"),
        ("x,y\n1,2\n3,4\n5,n.d.\n", "Row 4: 'n.d.' in the column 'y' is not a number"),
        ("x,y\n5%,1\n7%,2\n", "Row 2: '5%' in the column 'x' is not a number"),
        ("x,y\n1.234,1\n856,2\n", "Row 2: '1.234' .* is ambiguous.* Set decimal"),
        ('x,y\n"1,234",1\n"2,500",2\n', "Row 2: '1,234' .* is ambiguous"),
        ("x;y\n0,5;1\n0.25;2\n", "Row 3: '0.25' .* with ',' as the decimal mark"),
        ("x,y\n4,1\n1,234,2\n", "Row 3 has 3 cells, but the header has 2"),
        ("x,y\n2024-03-01,1\n2024-03-02,2\n", "'x' holds dates"),
        ("x,y\nDrug,1\nsham,2\ndrug,3\n", "Rows 2 and 4: 'Drug' and 'drug'"),
        ("x,y\n#REF!,1\nsham,2\n", "Row 2: the column 'x' has the error '#REF!'"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(read, content, message):
    with pytest.raises(TableError, match=message):
        read(content, "x y")
