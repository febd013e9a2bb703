"""Arrays with an index meet by that index, or are refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.inference_data import to_arviz
from probgraph.models import regression
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Observed
from tests.ppl.new_data import new_value

X = np.array([3.0, 1.0, 4.0, 2.0])
PERFECT = 4 * stats.norm.logpdf(0)
INDEXES = {
    "default": pd.RangeIndex(4),
    "filtered": pd.Index([2, 5, 6, 9]),
    "named numbers": pd.RangeIndex(4, name="id"),
    "text": pd.Index(list("abcd")),
    "dates": pd.date_range("2024-01-01", periods=4),
    "levels": pd.MultiIndex.from_product([["a", "b"], [1, 2]]),
}


def table(index=None):
    return pd.DataFrame({"x": X, "y": 2 * X, "g": list("pqqr")}, index)


def in_a_loop(b, x):
    return pg.loop(lambda state, row: (state, b * row), 0.0, x)[1]


# The distribution of y = 2x, given a model, its slope and a table.
SPELLINGS = {
    "data": lambda m, b, t, dims: dist.Normal(b * m.data("x", t.x, dims=dims), 1),
    "imputed": lambda m, b, t, dims: dist.Normal(b * m.impute("x", dist.Flat(), t.x, dims=dims)),
    "formula": lambda m, b, t, dims: dist.Normal(t.x * b, 1),
    "parameter": lambda m, b, t, dims: dist.Normal(t.y, 1),
    "two columns": lambda m, b, t, dims: dist.Normal(b * t.x / 2 + t.x[::-1], 1),
    "product": lambda m, b, t, dims: dist.Normal(pg.matmul(t[["x"]], b[None]), 1),
    "loop": lambda m, b, t, dims: dist.Normal(in_a_loop(b, t.x), 1),
    "xarray": lambda m, b, t, dims: dist.Normal(b * xr.DataArray(t.x), 1),
    "vector": lambda m, b, t, dims: dist.MultivariateNormal(b * t.x, np.ones(4) * pg.eye(4)),
    "nested": lambda m, b, t, dims: dist.TruncatedDistribution(dist.Normal(b * t.x), t.y - 50),
    "list": lambda m, b, t, dims: dist.Normal(
        m.data("x", [t.x, t.x], dims=dims and (None, dims)).sum(0)
    ),
    "recorded": lambda m, b, t, dims: dist.Normal(m.deterministic("mean", b * t.x, dims=dims)),
    "lookup": lambda m, b, t, dims: dist.Normal(
        (b * pg.arange(1, 5))[m.index("x_of", t.x, into="level", dims=dims)]
    ),
}


def fitted(spelling, first, second, dims):
    m = pg.Model()
    m.observe(
        "y", SPELLINGS[spelling](m, m.latent("b", dist.Flat()), first, dims), second, dims=dims
    )
    return m


@pytest.mark.parametrize("dims", [None, "row"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_sorted_column_is_matched_by_its_row_numbers(spelling, dims):
    tables = table(), table().sort_values("x")
    for first, second in tables, tables[::-1]:
        assert fitted(spelling, first, second.y, dims).log_density({"b": 2}) == pytest.approx(
            PERFECT
        )


@pytest.mark.parametrize("dims", [None, "row"])
@pytest.mark.parametrize("spelling", ["data", "formula"])
@pytest.mark.parametrize("index", INDEXES)
def test_any_index_is_matched(index, spelling, dims):
    t = table(INDEXES[index])
    m = fitted(spelling, t, t.sort_values("x").y, dims)
    assert m.log_density({"b": 2}) == pytest.approx(PERFECT)


@pytest.mark.parametrize("dims", [None, "row"])
@pytest.mark.parametrize("spelling", ["data", "formula"])
def test_indexes_that_cannot_be_matched_are_refused_unless_they_agree(spelling, dims):
    repeated, filtered = table([0, 0, 1, 1]), table([2, 5, 6, 9])
    for t, y in (repeated, repeated.sort_values("x").y), (filtered, table([2, 5, 6, 8]).y):
        with pytest.raises(ValueError, match=r"Observed 'y': The labels of .* are not those of"):
            fitted(spelling, t, y, dims)
    for t in repeated, filtered, table().sort_values("x"):
        for y in t.y, t.y.to_numpy():
            assert fitted(spelling, t, y, dims).log_density({"b": 2}) == pytest.approx(PERFECT)


REFUSED = {
    "two data": lambda m, a, b: m.data("a", a) * m.data("b", b),
    "slices": lambda m, a, b: m.data("a", a)[1:] + pg.asarray(b)[1:],
    "a selection": lambda m, a, b: m.data("a", a)[np.array([0, 2])] + pg.asarray(b)[:2],
    "other labels": lambda m, a, b: m.data("a", a.set_axis(list("abcd"))) + b,
    "a mask": lambda m, a, b: m.data("a", a)[b > 2],
    "a loop": lambda m, a, b: pg.loop(lambda s, rows: (s + rows[0] * rows[1], ()), 0.0, (a, b))[0],
    "a solve": lambda m, a, b: pg.linalg.solve(pd.DataFrame(np.eye(4), a.index, a.index), b),
    "a plain array": lambda m, a, b: m.data("a", a, dims="row") + m.data("b", b, dims="row") + X,
    "a shared variable": lambda m, a, b: pg.shared(a) + b,
    "a concatenation": lambda m, a, b: pg.concatenate([b.iloc[:2], b.iloc[2:]]) + a,
    "a lookup": lambda m, a, b: m.data("b", b.rename_axis("group"))[a.astype(int) - 1],
    "a list": lambda m, a, b: m.data("a", [a, b]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_reordered_is_refused(name):
    a, m = table().x, pg.Model()
    m.factor("same", REFUSED[name](m, a, a))
    m = pg.Model()
    with pytest.raises(
        ValueError, match=r"another order|out of order|were reordered|different indexes"
    ):
        m.factor("other", REFUSED[name](m, a, a.sort_values()))


@pytest.mark.parametrize("index", [None, [1, 0, 1, 0]])
def test_lags_and_labels_from_a_column_go_by_position(index):
    t = table(index).sort_values("x")
    m = pg.Model({"place": list("abcd")})
    x = m.data("x", t.x, dims="place")
    m.observe("y", dist.Normal(x[:-1] + 1, 1), t.x.iloc[1:])
    m.factor("reversed", x + x[::-1] - 5)
    assert m.log_density({}) == pytest.approx(3 * stats.norm.logpdf(0))


@pytest.mark.parametrize("labels", [[1, 3, 0, 2], list("bdac")])
@pytest.mark.parametrize("values", [X, xr.DataArray(X, dims="row")], ids=["numpy", "xarray"])
def test_an_array_without_an_index_is_in_the_order_of_its_dimension(values, labels):
    m = pg.Model({"row": labels})
    m.observe("y", dist.Normal(m.data("x", values, dims="row")), pd.Series(X, labels), dims="row")
    assert m.log_density({}) == pytest.approx(PERFECT)


def test_tables_that_never_meet_keep_their_own_orders():
    m = pg.Model()
    for k, t in enumerate([table().sort_values("x"), table()[::-1]]):
        m.observe(f"y{k}", dist.Normal(2 * pg.cumsum(m.data(f"x{k}", t.x))), t.y.cumsum())
        m.observe(f"z{k}", dist.Normal(2 * t.x.to_numpy()), t.y)
    assert m.log_density({}) == pytest.approx(4 * PERFECT)


def test_codes_count_along_the_stated_order_of_numbered_groups():
    codes, groups = pd.factorize(pd.Series([7, 3, 3, 5]))
    m = pg.Model({"group": groups})
    size = m.data("size", pd.Series([3, 5, 7], pd.Index([3, 5, 7], name="group")))
    m.observe("y", dist.Normal(size[pd.Series(codes)]), [7, 3, 3, 5])
    assert m.log_density({}) == pytest.approx(PERFECT)


def test_spans_of_years_are_labels_even_without_a_name():
    m = pg.Model({"year": range(2001, 2005)})
    with pytest.raises(ValueError, match="it lacks 2001"):
        m.data("x", pd.Series(X, range(2002, 2006)), dims="year")
    m.data("x", pd.Series(X, range(1, 5)), dims="year")


def test_xarray_dimensions_at_other_places_are_refused():
    square = xr.DataArray(X.reshape(2, 2), dims=("a", "b"))
    for mean in square.T, square[:, 0], pg.asarray(square) + square.T:
        with pytest.raises(ValueError, match="stands at different axes"):
            pg.Model().observe("y", dist.Normal(mean), square)
    m = pg.Model()
    m.observe("y", dist.Normal(m.data("x", square.T).T), square)
    assert m.log_density({}) == pytest.approx(PERFECT)


def test_a_series_of_groups_takes_the_order_of_their_dimension():
    t, means, m = table(), pd.Series({"r": 3.0, "p": 1.0, "q": 2.0}), pg.Model()
    group = m.index("group_of", t.g, into="group")
    m.latent("effect", dist.Normal(means, 1), dims="group")
    m.observe("y", dist.Normal(pg.asarray(means)[group], 1), [1, 2, 2, 3])
    assert m.log_density({"effect": [1, 2, 3]}) == pytest.approx(7 * stats.norm.logpdf(0))


def test_both_axes_of_a_covariance_follow_the_values():
    y = table(list("abcd")).y
    covariance = pd.DataFrame(np.diag(X) + 0.5, y.index, y.index)
    m = pg.Model()
    m.observe("y", dist.MultivariateNormal(0, covariance), y[::-1])
    assert m.log_density({}) == pytest.approx(stats.multivariate_normal(None, covariance).logpdf(y))


def test_a_series_is_not_put_in_the_order_of_its_predictor():
    m, t = pg.Model(), table()
    with pytest.raises(ValueError, match="another order"):
        m.observe("y", dist.MultivariateNormal(m.data("x", t.x), pg.eye(4)), t.y[::-1])


def test_new_data_are_aligned_with_each_other_and_with_unchanged_data():
    t, m = table(), pg.Model()
    total = m.data("x", t.x, dims="row") + m.data("z", t.y, dims="row")
    m.deterministic("total", m.latent("b", dist.Normal()) * total - t.x, dims="row")
    assert new_value(m, "x", {"x": t.x[::-1]}).tolist() == X[::-1].tolist()
    assert new_value(m, "z", {"x": t.x[::-1]}).tolist() == t.y[::-1].tolist()
    fit = to_arviz({"posterior": {"b": np.ones((1, 1))}})
    new = pg.sample_predictive(m, fit, data={"x": t.x[::-1], "z": t.y}, seed=1)
    assert new["posterior_predictive"]["total"][0, 0].to_numpy().tolist() == t.y[::-1].tolist()


@pytest.mark.parametrize("is_stated", [False, True])
def test_a_prediction_has_the_row_numbers_of_its_own_table(is_stated):
    t = table().sort_values("x")
    m = pg.Model({"row": t.index} if is_stated else None)
    m.deterministic("mean", m.latent("b", dist.Normal()) * m.data("x", t.x, dims="row"), dims="row")
    fit = to_arviz({"posterior": {"b": np.full((1, 1), 2.0)}})
    for new in table(), t, table().sort_values("g", ascending=False):
        found = pg.sample_predictive(m, fit, data=new[["x"]], seed=1)["posterior_predictive"]
        assert found["mean"][0, 0].to_series().to_dict() == new.y.to_dict()


def test_sparse_regression_matches_its_rows():
    t = table()
    m = regression.sparse_interactions(t[["x", "y"]], t.y.sort_values())
    assert variables_of(m, Observed)[0].value.tolist() == t.y.tolist()
