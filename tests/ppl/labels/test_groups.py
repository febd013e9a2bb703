"""Group labels as positions, and predictors with gaps, from declaration to prediction."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.inference_data import to_arviz
from probgraph.ppl.predictive.data import PredictionData
from tests.ppl.new_data import new_value

NAN = np.nan
SITES = ["b", "a", "c", "a"]
EFFECTS = np.array([10.0, 20.0, 30.0])


def by_site(sites=SITES, **shape):
    m = pg.Model()
    site = m.index("site_of", sites, into="site")
    effect = m.latent("effect", dist.Normal(100, 1), **(shape or {"dims": "site"}))
    m.observe("y", dist.Normal(m.deterministic("mean", effect[site]), 1), np.zeros(4))
    return m


def predicted(m, name, posterior, draws=2, **options):
    arrays = {key: np.broadcast_to(x, (1, draws, *np.shape(x))) for key, x in posterior.items()}
    idata = to_arviz({"posterior": arrays})
    found = pg.sample_predictive(m, idata, var_names=name, seed=1, **options)
    return found["posterior_predictive"][name].to_numpy()[0]


DAYS = pd.to_datetime(["2020-01-02", "2020-01-01", "2020-01-03", "2020-01-01"])


@pytest.mark.parametrize(
    "sites",
    [
        SITES,
        np.array(SITES),
        pd.Series(SITES, dtype="string"),
        pd.Series(SITES, dtype="category"),
        pd.Categorical(["y", "z", "x", "z"], categories=["z", "y", "x"]),
        pd.Series([20, 10, 30, 10], dtype="Int64"),
        DAYS,
        DAYS.to_period("D"),
        pd.Series(DAYS.tz_localize("Asia/Tokyo")),
        pd.Series(DAYS.date),
    ],
    ids=lambda x: str(getattr(x, "dtype", "list")),
)
def test_labels_become_positions(sites):
    m = by_site(sites)
    expected = stats.norm.logpdf(EFFECTS, 100).sum() + stats.norm.logpdf([20, 10, 30, 10]).sum()
    assert m.log_density({"effect": EFFECTS}) == pytest.approx(expected)
    for data in None, {"site_of": sites}:
        assert new_value(m, "site_of", data).tolist() == [1, 0, 2, 0]


def test_an_index_follows_the_order_of_both_dimensions():
    m = pg.Model(coords={"site": ["c", "b", "a"], "row": ["p", "q"]})
    m.index("site_of", pd.Series(["a", "c"], ["q", "p"]), into="site", dims="row")
    assert new_value(m, "site_of").tolist() == [0, 2]


MISTAKES = {
    "label at index 1 is missing": lambda m: m.index("i", ["a", NAN], into="new"),
    "label at index 0 is missing": lambda m: m.index("i", pd.Categorical([None, "a"]), into="new"),
    "label at index 2 is": lambda m: m.index("i", np.ma.masked_equal([1, 2, 9], 9), into="new"),
    "'z' at index 1 is not among those of 'site'": lambda m: m.index("i", ["a", "z"], into="site"),
    "another name than its dimension": lambda m: m.index("site", SITES, into="site"),
    "they are text. Model.index": lambda m: m.data("i", pd.Series(SITES, dtype="category")),
    "the column 'g' has": lambda m: m.data("i", pd.DataFrame({"x": [1.0], "g": ["a"]})),
    "they are times": lambda m: m.data("i", DAYS),
    "NaN at index 1 .*Model.impute": lambda m: m.data("i", [1, pd.NA, None]),
    "Only a continuous": lambda m: m.impute("x", dist.Bernoulli(0.5), [1, NAN]),
    "All of its values are missing": lambda m: m.impute("x", dist.Normal(), [NAN, NAN]),
    r"must end in the event shape, \(2,\)": lambda m: m.latent(
        "b", dist.Dirichlet(np.ones(2)), dims="site"
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_index_is_refused_and_leaves_the_model_unchanged(message):
    m = pg.Model(coords={"site": ["a", "b", "c"]})
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message](m)
    assert not list(m)
    assert list(m.coords) == ["site"]


def test_a_prediction_takes_labels_and_draws_a_new_group():
    new = {"data": {"site_of": ["c", "new", "a"]}, "coords": {"site": ["new", "c", "a"]}}
    means = predicted(by_site(), "mean", {"effect": EFFECTS}, 400, **new)
    assert (means[:, [0, 2]] == [30, 10]).all()
    assert stats.kstest(means[:, 1], stats.norm(100).cdf).pvalue > 1e-3


def test_an_index_that_is_not_given_follows_its_labels():
    moved = {"site": ["c", "new", "b", "a"]}
    assert not PredictionData(by_site(), None, moved).changed
    for m, coords in (by_site(), moved), (by_site(shape=3), moved), (by_site(), {"site": ["a"]}):
        assert (predicted(m, "mean", {"effect": EFFECTS}, coords=coords) == [20, 10, 30, 10]).all()


def test_a_prediction_refuses_labels_that_it_cannot_place():
    with pytest.raises(ValueError, match=r"Index 'site_of'.*'typo'.*coords="):
        PredictionData(by_site(), {"site_of": ["typo"]}, None)


def with_gaps(x=(1, NAN, 3)):
    m = pg.Model(coords={"row": ["p", "q", "r"]})
    x = m.impute("x", dist.Normal(m.latent("mu", dist.Normal()), 2), x, dims="row")
    m.deterministic("twice", 2 * x + pg.zeros(x.shape), dims="row")
    m.observe("y", dist.Normal(m["twice"], 1), [2, 5, NAN], dims="row")
    return m


def test_every_entry_of_an_imputed_predictor_is_scored():
    expected = stats.norm.logpdf([0.5, 0, -3]).sum() + stats.norm.logpdf([1, 4, 3], 0.5, 2).sum()
    assert with_gaps().log_density({"mu": 0.5, "x_missing": 4}) == pytest.approx(expected)
    assert with_gaps([1, 4, 3]).log_density({"mu": 0.5}) == pytest.approx(expected)


def test_gaps_have_the_labels_of_their_rows_or_else_their_positions():
    assert with_gaps().coords["x_gap"].tolist() == ["q"]
    m = pg.Model()
    m.impute("x", dist.Normal(), [[1, NAN], [NAN, 2]])
    assert m.coords["x_gap"].tolist() == [1, 2]


FITTED = {"mu": 50.0, "x_missing": [7.0]}


def test_a_prediction_keeps_an_imputed_predictor():
    assert (predicted(with_gaps(), "twice", FITTED) == [2, 14, 6]).all()
    assert (predicted(with_gaps(), "twice", FITTED, coords={"row": ["q", "p"]}) == [14, 2]).all()
    assert (predicted(with_gaps(), "twice", FITTED, data={"x": [8, 9]}) == [16, 18]).all()


@pytest.mark.parametrize(("x", "kept"), [([1, NAN, 3, NAN], [1, 7, 3]), ([5, NAN], [5])])
def test_gaps_that_were_not_fitted_are_drawn(x, kept):
    found = predicted(with_gaps(), "x", FITTED, 400, data={"x": x})
    assert (found[:, :-1] == kept).all()
    assert stats.kstest(found[:, -1], stats.norm(50, 2).cdf).pvalue > 1e-3


def test_a_gap_in_a_new_case_is_not_taken_for_a_fitted_one():
    m = pg.Model()
    x = m.impute("x", dist.Normal(m.latent("mu", dist.Normal()), 2), [NAN, 1])
    m.observe("y", dist.Normal(x + m.data("age", [30, 40]), 1), [0, 0])
    assert (predicted(m, "x", FITTED, data={"age": [31, 41]}) == [7, 1]).all()
    found = predicted(m, "x", FITTED, 400, data={"x": [NAN], "age": [55]})
    assert stats.kstest(found[:, 0], stats.norm(50, 2).cdf).pvalue > 1e-3


def test_new_cases_of_an_imputed_predictor_get_effects_of_their_own():
    m = pg.Model()
    x = m.impute("x", dist.Normal(), [NAN, 1])
    m.observe("y", dist.Normal(x + m.latent("e", dist.Normal(), shape=x.shape), 1), [0, 0])
    found = predicted(m, "e", {"x_missing": [7.0], "e": [50.0, 50.0]}, 200, data={"x": [4, 5, 6]})
    assert stats.kstest(found.ravel(), stats.norm.cdf).pvalue > 1e-3


def test_a_latent_follows_the_gaps_that_are_drawn_afresh():
    m = pg.Model()
    x = m.impute("x", dist.Normal(m.latent("mu", dist.Normal()), 1), [NAN, 1])
    m.deterministic("noise", m.latent("z", dist.Normal(x, 1)) - x)
    fitted = {"mu": 50.0, "x_missing": [50.0], "z": [50.0, 1.0]}
    found = predicted(m, "noise", fitted, 200, redraw="mu")
    assert stats.kstest(found.ravel(), stats.norm.cdf).pvalue > 1e-3


def test_new_columns_take_the_order_that_a_plain_mean_has():
    m = pg.Model()
    known = pd.DataFrame({"p": [1.0], "q": [50.0]})
    x = m.impute("x", dist.Normal(np.array([0, 50]), 1), known, dims=("row", "column"))
    m.observe("y", dist.Normal(x @ m.latent("b", dist.Normal(), dims="column"), 1), [0], dims="row")
    found = predicted(m, "x", {"b": [1, 1]}, 400, data={"x": pd.DataFrame({"q": [NAN], "p": [2]})})
    assert (found[:, 0, 0] == 2).all()
    assert stats.kstest(found[:, 0, 1], stats.norm(50).cdf).pvalue > 1e-3


@pytest.mark.slow
def test_a_gap_is_informed_by_the_outcome():
    m = pg.Model()
    m.observe("y", dist.Normal(2 * m.impute("x", dist.Normal(1, 1), [0, NAN]), 1), [0, 7])
    gap = pg.sample(m, 1000, chains=2, seed=1, progress=False)["posterior"]["x_missing"]
    # The precision is 1 + 2², and the mean (1 + 2 · 7) / 5.
    assert float(gap.mean()) == pytest.approx(3, abs=4 * np.sqrt(0.2 / 500))
    assert float(gap.var()) == pytest.approx(0.2, rel=4 * np.sqrt(2 / 500))


GROUPS = pd.Series(["b", None, "a", "b"], dtype="category")
CODES = {
    "codes": lambda m: m.data("g", GROUPS.cat.codes),
    "factorize": lambda m: m.data("g", pd.factorize(GROUPS)[0]),
    "floats": lambda m: m.data("g", [1.0, -1.0, 0.0, 1.0]).astype(int),
    "in the formula": lambda m: GROUPS.cat.codes,
    "factorize as an array": lambda m: pd.factorize(GROUPS)[0],
    "as an array": lambda m: GROUPS.array.codes,
}
USES = {
    "lookup": lambda effect, g: 2 * effect[g],
    "totals": lambda effect, g: pg.zeros(2).at[g].add(effect[0]),
    "loop": lambda effect, g: pg.loop(lambda total, k: (total + effect[k], ()), 0.0, g)[0],
    "other rows masked": lambda effect, g: pg.where(pg.arange(4) < 2, effect[g], 0),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("codes", CODES)
def test_a_lookup_by_a_missing_code_is_refused(codes, use):
    m = pg.Model()
    effect = m.latent("effect", dist.Normal(), shape=2)
    with pytest.raises(ValueError, match=r"Factor 'f'.*codes a missing category"):
        m.factor("f", USES[use](effect, CODES[codes](m)))


def test_lookups_by_lags_and_masked_codes_are_allowed():
    m = pg.Model()
    x, g = m.latent("x", dist.Flat(), shape=2), m.data("g", GROUPS.cat.codes)
    lags = x[-1] + x[m.data("t", [0, 1]) - 1] + x[np.arange(2) - 1]
    masked = pg.where(g >= 0, x[g], 0) + x[g] * GROUPS.notna()
    m.factor("f", lags.sum() + masked.sum() + x[g[g >= 0]].sum())
    assert m.log_density({"x": [1, 10]}) == 42 + 42 + 21


def test_a_missing_code_in_new_data_is_refused():
    m = pg.Model()
    m.deterministic("mean", m.latent("effect", dist.Normal(), shape=2)[m.data("g", [0, 1])])
    with pytest.raises(ValueError, match=r"'g' as positions"):
        predicted(m, "mean", {"effect": [1.0, 2.0]}, data={"g": [-1]})


@pytest.mark.parametrize("levels", [["low", "mid", "high"], [1, 2, 3]])
def test_an_ordered_categorical_outcome_is_its_codes(levels):
    y = pd.Series(pd.Categorical.from_codes([2, -1, 0, 2], levels, ordered=True))
    m = pg.Model()
    m.observe("y", dist.OrderedLogistic(0.0, [-1.0, 2.0]), y)
    expected = 2 * stats.logistic.logsf(2) + stats.logistic.logcdf(-1)
    assert m.log_density({}) == pytest.approx(expected)
    np.testing.assert_array_equal(
        PredictionData(m, {"y": [levels[1], None]}, None).given["y"], [1, NAN]
    )


def test_categories_that_do_not_fit_the_outcome_are_refused():
    y = pd.Categorical(["low", "high"], ["low", "mid", "high"], ordered=True)
    with pytest.raises(ValueError, match="3 ordered categories"):
        pg.Model().observe("y", dist.OrderedLogistic(0.0, [-1.0, 0.0, 2.0]), y)
    with pytest.raises(TypeError, match="ordered pandas Categorical"):
        pg.Model().observe("y", dist.OrderedLogistic(0.0, [-1.0, 2.0]), y.as_unordered())
