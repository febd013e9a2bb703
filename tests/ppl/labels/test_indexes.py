import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results import inference_data
from probgraph.inference.results.posteriors import latent_draws
from probgraph.ppl.predictive.data import PredictionData
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Data, Observed
from tests.ppl.new_data import new_value

TOWNS = pd.Index(["Ely", "Rye", "Hay"], name="town")
X, Y = pd.Series([1.0, 2.0, 4.0], TOWNS), pd.Series([0.5, 2.5, 3.0], TOWNS)


def regression(x, y, **coords):
    m = pg.Model(coords)
    slope = m.latent("slope", dist.Flat())
    m.observe("y", dist.Normal(slope * m.data("x", x), 1), y)
    return m


def only(model, kind):
    (variable,) = variables_of(model, kind)
    return variable


@pytest.mark.parametrize(
    "form", [lambda s: s, xr.DataArray, lambda s: s.rename_axis(None), lambda s: s.convert_dtypes()]
)
def test_entries_are_matched_by_label(form):
    m = regression(form(X), form(Y[::-1]))
    assert m.log_density({"slope": 0.7}) == pytest.approx(stats.norm(0.7 * X).logpdf(Y).sum())
    (dim,) = only(m, Observed).dims
    assert list(m.coords[dim]) == list(TOWNS)


@pytest.mark.parametrize("name", [None, "Town"])
def test_the_same_labels_line_up_under_any_name(name):
    m = regression(X, Y[::-1].rename_axis(name))
    assert only(m, Observed).dims == (name or "town",)
    assert list(PredictionData(m, {"x": X[::-1]}).coords[name or "town"]) == list(TOWNS)[::-1]
    assert m.log_density({"slope": 0.7}) == pytest.approx(stats.norm(0.7 * X).logpdf(Y).sum())


@pytest.mark.parametrize("dims", [None, ("town", "other")])
def test_both_axes_of_a_square_table_are_put_in_order(dims):
    table = pd.DataFrame(np.arange(9).reshape(3, 3), TOWNS, TOWNS)
    m = pg.Model({"town": TOWNS})
    m.data("flows", table.iloc[::-1, ::-1], dims=dims)
    np.testing.assert_array_equal(only(m, Data).value, table)


def test_a_table_is_transposed_to_match_its_dims():
    table = pd.DataFrame(np.arange(9).reshape(3, 3), pd.Index([4, 5, 6], name="age"), TOWNS)
    m = pg.Model()
    m.data("x", table, dims=("town", "age"))
    np.testing.assert_array_equal(only(m, Data).value, table.T)
    assert list(m.coords["town"]) == list(TOWNS)


def test_latents_without_labels_follow_the_rows_and_columns_of_new_data():
    table, m = pd.DataFrame({"age": X, "dose": Y}), pg.Model()
    mean = m.data("x", table) @ m.latent("beta", dist.Normal(0, 1), shape=2)
    m.observe("y", dist.Normal(mean + m.latent("effect", dist.Normal(0, 1), shape=3), 1e-9), Y)
    posterior = {"beta": np.array([[[1.0, 10]]]), "effect": np.array([[[100.0, 200, 300]]])}
    fit = inference_data.to_arviz({"posterior": posterior})
    new = pg.sample_predictive(m, fit, data={"x": table.iloc[::-1, ::-1]}, seed=1)
    drawn = new["posterior_predictive"]["y"].squeeze().to_series()
    assert drawn.to_dict() == pytest.approx((X + 10 * Y + [100, 200, 300]).to_dict())
    with pytest.raises(ValueError, match="lacks 'dose'"):
        PredictionData(m, {"x": table.rename(columns={"dose": "weight"})}, None)


def test_plain_values_beside_reordered_data_are_refused():
    with pytest.raises(ValueError, match=r"'x' were reordered.*'y' has no such labels"):
        regression(X[::-1], Y[::-1].to_numpy(), town=TOWNS)
    m = pg.Model({"town": TOWNS})
    mean = m.data("x", X[::-1]) + m.data("in_order", [1, 2, 3], dims="town")
    with pytest.raises(ValueError, match=r"'x' were reordered.*'y' has no such labels"):
        m.observe("y", dist.Normal(mean), Y[::-1].to_numpy(), dims="town")


def test_the_labels_reach_the_result_and_new_data_bring_their_own():
    m = pg.Model()
    x = m.data("x", X)
    m.observe("y", dist.Normal(x + m.latent("effect", dist.Normal(0, 1), dims="town"), 1e-9), Y)
    posterior = {"effect": np.array([[[10.0, 20, 30]]])}
    fit = inference_data.to_arviz(
        {"posterior": posterior}, dims={"effect": ["town"]}, coords=m.coords
    )
    new = pg.sample_predictive(m, fit, data={"x": pd.Series({"Hay": 5.0, "Ely": 6.0})}, seed=1)
    drawn = new["posterior_predictive"]["y"].squeeze().to_series()
    assert drawn.to_dict() == pytest.approx({"Hay": 35, "Ely": 16})


def test_new_data_may_change_length_along_labels_that_no_latent_has():
    assert len(PredictionData(regression(X, Y), {"x": np.ones(5)}, None).coords["town"]) == 5


def test_tables_are_matched_along_both_axes():
    table = xr.DataArray([[1, 2], [3, 4], [5, 6]], {"town": TOWNS, "year": [2020, 2021]})
    for value in table.T, table.to_pandas():
        m = pg.Model({"town": ["Hay", "Ely", "Rye"], "year": [2021, 2020]})
        m.data("x", value, dims=("town", "year"))
        assert only(m, Data).value.tolist() == [[6, 5], [2, 1], [4, 3]]


def test_the_first_table_along_a_numbered_dimension_keeps_its_order():
    for index in [2, 0, 1], [7, 3, 5], pd.Index(["a", "a", "b"], name="group"):
        for coords in {}, {"row": range(3)}:
            m = pg.Model(coords)
            m.data("x", pd.Series([1, 2, 3], index), dims="row")
            assert only(m, Data).value.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("towns", "message"),
    [
        ("Ely Rye", "lacks 'Hay'"),
        ("Ely Rye Hay Usk", "also has 'Usk'"),
        ("Ely Ely", "has 'Ely' more"),
    ],
)
def test_other_labels_are_refused(towns, message):
    with pytest.raises(ValueError, match=f"Observed 'y'.*'town': it {message}"):
        regression(X, pd.Series(1.0, pd.Index(towns.split(), name="town")))


def test_a_refused_declaration_leaves_no_labels():
    m = pg.Model()
    with pytest.raises(ValueError, match="outside the support"):
        m.observe("y", dist.Exponential(1), -Y)
    assert not m.coords


def test_a_plain_array_beside_reordered_values_is_refused():
    with pytest.raises(ValueError, match=r"'y' were reordered.*a plain array of shape \(3,\)"):
        pg.Model({"town": TOWNS}).observe("y", dist.Normal(X[::-1].to_numpy(), 1), Y[::-1])


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2024-01-01", periods=2),
        pd.period_range("2024-01", periods=2, freq="M"),
        pd.CategoricalIndex(["b", "a"]),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]),
        pd.IntervalIndex.from_breaks([0, 5, 10]),
        pd.Index(["a", 1]),
        pd.Index(pd.date_range("2024-01-01", periods=2).date),
        pd.date_range("2024-01-01", periods=2, tz="Europe/Rome"),
        pd.Index(pd.date_range("2024-01-01", periods=2, freq="h").time),
        pd.Index([3, 4], dtype="Int64"),
    ],
    ids=lambda index: type(index).__name__,
)
@pytest.mark.parametrize("form", [lambda index: index, pd.Index.to_numpy], ids=["index", "array"])
def test_any_index_can_be_saved(index, form, tmp_path):
    m = pg.Model({"row": index if index.nlevels > 1 else form(index)})
    m.data("x", pd.Series([1, 2], index)[::-1], dims="row")
    data = {"constant_data": {"x": only(m, Data).value}}
    inference_data.to_arviz(data, dims={"x": ["row"]}, coords=m.coords).to_netcdf(tmp_path / "x.nc")
    with xr.open_dataset(tmp_path / "x.nc", group="constant_data") as saved:
        assert saved["x"].to_series().to_dict() == dict(zip(m.coords["row"], [1, 2]))


def berlin(start, periods, freq):
    return pd.date_range(start, periods=periods, freq=freq, tz="Europe/Berlin", name="time")


@pytest.mark.parametrize(
    ("times", "stored"),
    [
        (berlin("2024-03-01", 2, "D"), ["2024-03-01", "2024-03-02"]),
        (
            berlin("2024-10-27 01:00", 3, "h")[1:],
            ["2024-10-27 02:00:00+02:00", "2024-10-27 02:00:00+01:00"],
        ),
    ],
    ids=["days", "the repeated hour"],
)
def test_times_keep_their_local_clock_and_match_across_zones(times, stored, tmp_path):
    x, m = pd.Series([1.0, 2.0], times), pg.Model()
    mean = m.data("x", x) + m.latent("effect", dist.Normal(0, 1), dims="time")
    m.observe("y", dist.Normal(mean, 1), x.tz_convert("Asia/Tokyo")[::-1])
    assert only(m, Observed).value.tolist() == [1, 2]

    posterior = {"posterior": {"effect": np.array([[[10.0, 20]]])}}
    inference_data.to_arviz(posterior, dims={"effect": ["time"]}, coords=m.coords).to_netcdf(
        tmp_path / "x"
    )
    saved = {"posterior": xr.load_dataset(tmp_path / "x", group="posterior")}
    assert saved["posterior"].indexes["time"].astype(str).tolist() == stored
    in_utc = {"posterior": saved["posterior"].assign_coords(time=times.tz_convert(None))}
    for fit in saved, in_utc:  # as format 1 had them
        assert latent_draws(m, fit)["effect"].tolist() == [[10, 20]]
    for labels in times.tz_convert("UTC"), saved["posterior"].indexes["time"]:
        assert new_value(m, "x", None, {"time": labels[1:]}).tolist() == [2]


def test_midnights_of_two_zones_are_different_labels():
    x = pd.Series([1.0, 2.0], berlin("2024-03-01", 2, "D"))
    with pytest.raises(ValueError, match="it lacks"):
        regression(x, x.tz_localize(None).tz_localize("Europe/London"))
