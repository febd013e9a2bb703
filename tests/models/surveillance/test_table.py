import numpy as np
import pandas as pd
import pytest

from probgraph.models.surveillance.table import CountTable

WEEKS = pd.date_range("2024-01-06", periods=4, freq="7D")


def triangle():
    cells = {"value_0w": [10, 20, 30, 40], "value_1w": [1, 2, 3, 4], "value_2w": [5, -6, 7, 8]}
    one = pd.DataFrame({"date": WEEKS.astype(str), "week": 1, **cells, "value_>2w": 100})
    return pd.concat([one.assign(age="00+"), one.assign(age="80+", value_0w=50)])


def test_spacing_is_seen_and_absent_dates_are_missing():
    table = CountTable.of(pd.Series([4, 1, 2], WEEKS[[3, 0, 1]], name=1), population=50)
    assert table.every == 7
    np.testing.assert_array_equal(table.counts["1"], [1, 2, np.nan, 4])
    assert table.population.to_dict() == {"1": 50}


@pytest.mark.parametrize(
    ("counts", "population", "message"),
    [
        (pd.Series([1, 2]), None, "indexed by their dates"),
        (pd.Series([1, 2], WEEKS[[0, 0]]), None, "2024-01-06 twice"),
        (pd.Series(1, pd.date_range("2024", periods=6, freq="MS")), None, "same number of days"),
        (pd.DataFrame({"a": 1, "b": 2}, WEEKS), 100, "2 places but one population"),
        (pd.DataFrame({"a": 1, "b": 2}, WEEKS), {"a": 9}, "population for the place 'b'"),
        (pd.DataFrame({"a": "x"}, WEEKS), None, "counts of one place"),
    ],
)
def test_bad_counts_are_refused(counts, population, message):
    with pytest.raises(ValueError, match=message):
        CountTable.of(counts, population)


def test_a_triangle_shows_at_each_date_only_what_was_known():
    table = CountTable.from_triangle(triangle(), group_column="age")
    assert table.counts["00+"].tolist() == [16, 16, 33, 40]
    past = table.select("00+").as_of(WEEKS[2])
    assert past.counts.to_numpy().T.tolist() == [[16, 22, 30]]
    assert [s["00+"].tolist() for s in past.snapshots.values()] == [[10], [11, 20]]
    assert WEEKS[2] not in past.snapshots
    short = CountTable.from_triangle(triangle(), group_column="age", max_delay=1)
    assert short.counts["80+"].tolist() == [51, 52, 53, 50]


def test_a_hole_in_a_triangle_is_refused():
    with pytest.raises(ValueError, match="empty cell before a filled one on 2024-01-13"):
        CountTable.from_triangle(pd.DataFrame({0: [9, np.nan, 9, 9], 1: 2}, WEEKS))


def test_without_snapshots_the_counts_are_cut():
    table = CountTable.of(pd.Series([1, 2, 3, 4], WEEKS))
    assert table.as_of("2024-01-15").counts["count"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="start on 2024-01-06"):
        table.as_of("2023-01-01")


@pytest.mark.parametrize(
    ("published", "corrected"),
    [
        ([40, 60, -10, 30], [36, 54, np.nan, 30]),
        ([40, 1050, -950, 60], [40, 50, 50, 60]),  # a batch entered twice
        ([40, -900, 1000, 60], [40, 50, 50, 60]),  # a running total that lacked a digit
        ([40, 60, -95, 30], [40, 60, np.nan, 30]),  # one that started afresh
    ],
)
def test_negative_counts_correct_others_but_not_before_they_are_known(published, corrected):
    table = CountTable.of(pd.Series(published, WEEKS))
    np.testing.assert_array_equal(table.counts["count"], corrected)
    before = np.argmin(published)
    assert table.as_of(WEEKS[before - 1]).counts["count"].tolist() == published[:before]
