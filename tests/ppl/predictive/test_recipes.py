"""Everyday predictions, from exact posteriors or from draws that are made by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results import inference_data
from probgraph.ppl.predictive.data import PredictionData

DRAWS = 1000
X = np.arange(10.0)


def fit(draws=2, **values):
    """A posterior in which every draw has these values."""
    arrays = {name: np.broadcast_to(x, (1, draws, *np.shape(x))) for name, x in values.items()}
    return inference_data.to_arviz({"posterior": arrays})


def predict(m, idata, name="y", **options):
    found = pg.sample_predictive(m, idata, seed=1, var_names=name, **options)
    return found["posterior_predictive"][name].to_numpy()[0]


def assert_mean(draws, expected):
    error = draws.std(0) / np.sqrt(len(draws))
    np.testing.assert_array_less(np.abs(draws.mean(0) - expected), 4 * error + 1e-4)


def line(mean, scale=1e-9, **data):
    m = pg.Model()
    nodes = {name: m.data(name, value, dims="row") for name, value in {"x": X, **data}.items()}
    m.deterministic("mean", mean(m, **nodes), dims="row")
    m.observe("y", dist.Normal(m["mean"], scale), 2 * X, dims="row")
    return m


def slope(m):
    return m.latent("b", dist.Normal())


# Statistics of the fitted rows


@pytest.mark.parametrize("x", [[8, 9], [8], X + 10])
def test_a_standardised_predictor_keeps_its_mean_and_scale(x):
    m = line(lambda m, x: m.latent("a", dist.Normal()) + slope(m) * (x - x.mean()) / x.std())
    np.testing.assert_allclose(
        predict(m, fit(a=9, b=2 * X.std()), data={"x": x})[0], 2 * np.array(x)
    )


def test_fitted_rows_with_other_values_keep_the_fitted_statistics():
    def in_a_scan(m, x, z):
        b = slope(m)
        return pg.loop(lambda _, row: (None, b * (row - x.mean())), None, x)[1] + z

    for mean in in_a_scan, lambda m, x, z: slope(m) * (x - x.mean()) + z:
        m = line(mean, z=X**2)
        for found in (
            predict(m, fit(b=2.0), data={"x": X + 1}),
            predict(pg.do(m, {"x": X + 1}), fit(b=2.0)),
        ):
            np.testing.assert_allclose(found[0], 2 * (X - 3.5) + X**2, atol=1e-6)


def test_a_deterministic_that_couples_rows_is_left_out_unless_named():
    m = line(lambda m, x: slope(m) * x)
    m.deterministic("running", pg.cumsum(m["mean"]), dims="row")
    found = pg.sample_predictive(m, fit(b=1.0), data={"x": [10, 11]})["posterior_predictive"]
    assert set(found) == {"mean", "y"}
    assert predict(m, fit(b=1.0), "running", data={"x": [10, 11]})[0].tolist() == [55, 66]


def test_a_prior_that_is_scaled_to_the_data_keeps_its_latent():
    m = line(lambda m, x: m.latent("b", dist.Normal(0, 10 / x.std())) * x)
    np.testing.assert_allclose(predict(m, fit(b=2.0), data={"x": [8, 9]})[0], [16, 18])


def test_spline_knots_keep_their_fitted_values():
    def spline(m, x):
        hinges = pg.maximum(x[:, None] - pg.linspace(x.min(), x.max(), 4)[:3], 0)
        return hinges @ m.latent("w", dist.Normal(), shape=3)

    found = predict(line(spline), fit(w=[1.0, 10, 100]), data={"x": [4, 12]})
    np.testing.assert_allclose(found[0], [4 + 10, 12 + 90 + 600])


def test_groups_keep_their_means_and_a_new_one_gets_its_own():
    m = pg.Model()
    group, x = m.index("of", list("aabb"), into="group"), m.data("x", [1.0, 3, 10, 20])
    effect = m.latent("effect", dist.Normal(0, 1e-9), dims="group")
    count = effect.shape[0]
    means = pg.segment_sum(x, group, count) / pg.segment_sum(pg.ones_like(x), group, count)
    m.observe(
        "y", dist.Normal(x - means[group] + (effect - effect.mean())[group], 1e-9), np.zeros(4)
    )
    new = {"data": {"of": list("cac"), "x": [5, 7, 9]}, "coords": {"group": ["c", "a"]}}
    found = predict(m, fit(effect=[100.0, 300]), **new)
    np.testing.assert_allclose(found[0], [-2 - 200, 5 - 100, 2 - 200])


@pytest.mark.parametrize("is_coupled", [False, True], ids=["independent", "coupled"])
def test_a_summary_is_of_the_rows_that_are_asked_for(is_coupled):
    m = line(
        lambda m, x: (
            slope(m) * (x - x.mean()) + is_coupled * (pg.cumsum(0 * x) if is_coupled else 0)
        )
    )
    summaries = {"average": pg.mean, "spread": pg.std, "middle": lambda x: pg.quantile(x, 0.5)}
    for name, summary in summaries.items():
        m.deterministic(name, summary(m["mean"]))
    m.deterministic("intercept", -m["b"] * m["x"].mean())
    new = {"data": {"x": [10, 11, 15]}, "coords": {"row": [10, 11, 12]}}
    found = pg.sample_predictive(m, fit(b=2.0), **new)["posterior_predictive"]
    mean = 2 * (np.array([10, 11, 15]) - 4.5)
    expected = {"average": mean.mean(), "spread": mean.std(), "middle": 13, "intercept": -9}
    assert {name: found[name][0, 0].item() for name in expected} == pytest.approx(expected)


def test_shares_of_other_options_still_add_up():
    m = pg.Model(coords={"option": ["a", "b", "c"]})
    utility = m.latent("taste", dist.Normal(), dims="option") - m.data(
        "price", [1.0, 2, 3], dims="option"
    )
    m.observe(
        "y",
        dist.Categorical(m.deterministic("share", pg.special.softmax(utility), dims="option")),
        [0, 1],
    )
    taste = fit(taste=[1.0, 4, 2])
    fewer = predict(m, taste, "share", coords={"option": ["c", "a"]})
    np.testing.assert_allclose(fewer[0], special.softmax([-1, 0]))
    np.testing.assert_allclose(
        predict(pg.do(m, {"price": 0}), taste, "share")[0], special.softmax([1, 4, 2])
    )


# Rows that depend on each other

GP_X, GP_Y = np.arange(6.0), np.array([0, 1, 2, 1, -1, -2.0])


@pytest.mark.parametrize(
    ("spelling", "x", "expected"),
    [
        ("whitened", [2, 5], [1.9473, -1.9825]),
        ("latent", [2.5, 7], [1.7356, -0.6998]),
        ("observed", [2.5, 7], [1.7356, -0.6998]),
    ],
)
def test_a_gaussian_process_at_other_inputs(spelling, x, expected):
    def kernel(x, xp):
        return xp.exp(-((x[:, None] - x) ** 2) / 4) + 1e-6 * xp.eye(x.shape[0])

    m = pg.Model()
    k = kernel(inputs := m.data("x", GP_X), pg)
    if spelling == "observed":
        m.observe(
            "y", dist.MultivariateNormal(0 * slope(m), k + 0.01 * pg.eye(inputs.shape[0])), GP_Y
        )
    elif spelling == "latent":
        m.observe("y", dist.Normal(m.latent("f", dist.MultivariateNormal(0, k)), 0.1), GP_Y)
    else:
        z = m.latent("z", dist.Normal(), shape=inputs.shape)
        m.observe("y", dist.Normal(pg.linalg.cholesky(k) @ z, 0.1), GP_Y)
    k = kernel(GP_X, np)
    gain = k @ np.linalg.inv(k + 0.01 * np.eye(6))
    f = np.random.default_rng(0).multivariate_normal(gain @ GP_Y, k - gain @ k, (1, DRAWS))
    draws = {"f": f, "z": f @ np.linalg.inv(np.linalg.cholesky(k)).T, "b": f[..., 0]}
    assert_mean(predict(m, inference_data.to_arviz({"posterior": draws}), data={"x": x}), expected)


SERIES = np.arange(30.0)


def walk(spelling):
    m = pg.Model()
    scale, n = m.latent("s", dist.HalfNormal()), m.data("n", 30)
    if spelling == "observed":
        m.observe("y", dist.GaussianRandomWalk(scale, n), SERIES, dims="t")
        return m
    if spelling == "latent":
        level = m.latent("level", dist.GaussianRandomWalk(scale, n), dims="t")
    else:
        level = scale * pg.cumsum(m.latent("z", dist.Normal(), shape=n, dims="t"))
    m.observe("y", dist.Normal(level, 0.1), SERIES, dims="t")
    return m


@pytest.mark.parametrize("spelling", ["observed", "latent", "cumulative"])
@pytest.mark.parametrize("new", [{"data": {"n": 33}}, {"coords": {"t": [30, 31, 32]}}], ids=str)
def test_a_random_walk_continues_from_its_last_step(spelling, new):
    idata = fit(DRAWS, s=1.0, level=SERIES, z=np.diff(SERIES, prepend=0))
    y = predict(walk(spelling), idata, **new)
    assert y.shape[1] == (33 if "data" in new else 3)
    assert_mean(y[:, -3:], 29)
    np.testing.assert_allclose(y[:, -3:].var(0), [1, 2, 3], rtol=4 * np.sqrt(2 / DRAWS))


DAYS = pd.date_range("2024-01-01", periods=4)


@pytest.mark.parametrize(
    ("fitted", "asked", "expected"),
    [
        (DAYS.astype(str), ["2024-01-07", "2024-01-02"], [6, 1]),
        (DAYS, ["2024-01-06", "2024-01-05"], [5, 4]),
        (0.1 * np.arange(4), [0.3, 0.5], [3, 5]),
        ([202309, 202310, 202311, 202312], [202401], [4]),
        ([1, 2, 4, 8], [30, 10], [5, 4]),
        (list("abcd"), list("zb"), [4, 1]),
        (DAYS, ["2023-12-31"], "must come after the last fitted"),
        ([2, 4, 6, 8], [11], "not a whole number of them"),
        ([2, 4, 6, 8], [10**9], "The limit is"),
    ],
)
def test_labelled_steps_are_placed_in_time_order(fitted, asked, expected):
    m = pg.Model(coords={"t": fitted})
    m.deterministic("level", pg.cumsum(m.latent("z", dist.Normal(), dims="t")), dims="t")
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            PredictionData(m, coords={"t": asked})
    else:
        (entries,) = PredictionData(m, coords={"t": asked}).layout.entries.values()
        assert entries.asked_places.tolist() == expected


def test_a_predictor_that_happens_to_rise_is_not_taken_for_the_time():
    m = line(lambda m, x, spend: pg.loop(lambda a, b: (a / 2 + b,) * 2, 0.0, spend)[1], spend=X**2)
    level = np.sum(X**2 / 2 ** (9 - X))
    found = predict(m, fit(b=0.0), data={"spend": [90, 2]})
    np.testing.assert_allclose(found[0], [level / 2 + 90, level / 4 + 47])


def test_rows_summed_by_group_may_be_new_but_prior_settings_may_not():
    m = pg.Model()
    group, x = m.index("of", list("aab"), into="group"), m.data("x", [1.0, 2, 3])
    weights = m.latent("w", dist.Dirichlet(m.data("alpha", [1.0, 1])))
    base = m.latent("base", dist.Normal(0, 1e-9), dims="group")
    m.observe("kind", dist.Categorical(weights), 0)
    m.observe(
        "y", dist.Normal(base + pg.segment_sum(x, group, base.shape[0]), 1e-9), [0, 0], dims="group"
    )
    new, idata = {"of": list("ccd"), "x": [10, 20, 3]}, fit(base=[0.0, 0], w=[0.5, 0.5])
    np.testing.assert_allclose(
        predict(m, idata, data=new, coords={"group": list("cd")})[0], [30, 3]
    )
    with pytest.raises(ValueError, match="redraw='w'"):
        predict(m, idata, "kind", data={"alpha": [9, 1]})


@pytest.mark.parametrize("x", [[5, 6, 7], [5, 6]])
def test_components_are_not_taken_for_rows_that_are_as_many(x):
    m = pg.Model()
    means = m.latent("means", dist.Normal(), shape=3) + m.data("x", [1.0, 2, 3])[:, None]
    mixture = dist.MixtureSameFamily(dist.Categorical([0.0, 0, 1]), dist.Normal(means, 1e-9))
    m.observe("y", mixture, [0, 1, 3])
    found = predict(m, fit(means=[0.0, 10, 20]), data={"x": x})
    np.testing.assert_allclose(found[0], np.add(x, 20))


@pytest.mark.slow(optimised=False)
def test_a_parameter_s_own_axes_are_not_taken_for_rows_or_steps_that_are_as_many():
    m, tiny = pg.Model(), 1e-12 * np.eye(2)
    x, b = m.data("x", np.eye(2)), m.latent("b", dist.Normal(), shape=2)
    m.observe("table", dist.MultivariateNormal(x * b, tiny), np.zeros((2, 2)))
    m.observe("vector", dist.LowRankMultivariateNormal(0, x * b, 1e-12 + 0 * x[:, 0]), [3, 4])
    series = dist.LinearGaussianStateSpace(
        transition_matrix=np.eye(2),
        transition_covariance=tiny,
        observation_matrix=[[1, 1]],
        observation_covariance=[[1e-12]],
        initial_mean=b,
        initial_covariance=tiny,
        num_steps=m.data("steps", 2),
    )
    m.observe("series", series, [[11], [11]])
    new = {"x": [[1, 1], [2, 0], [0, 3]], "steps": 3}
    found = pg.sample_predictive(m, fit(b=[1.0, 10]), data=new, seed=1)["posterior_predictive"]
    np.testing.assert_allclose(found["table"][0, 0], [[1, 10], [2, 0], [0, 30]], atol=1e-4)
    np.testing.assert_allclose(found["vector"][0, 0], [7, 6, 12], atol=1e-4)
    np.testing.assert_allclose(found["series"][0, 0], 11, atol=1e-4)


@pytest.mark.slow(optimised=False)
def test_a_smoother_reads_the_data_over_the_fitted_days():
    counts, moves, rates = [0, 1, 0, 7, 9, np.nan, 8, 1, 0, 2], [[0.8, 0.2], [0.3, 0.7]], [0.7, 7.5]
    m = pg.Model()
    emission = dist.Poisson(m.latent("rates", dist.LogNormal(1, 1), shape=2))
    hmm = dist.HiddenMarkovModel([0.5, 0.5], moves, emission, m.data("days", len(counts)))
    m.deterministic("is_high", hmm.smooth(m.observe("y", hmm, counts))[:, 1])
    longer = dist.HiddenMarkovModel([0.5, 0.5], moves, dist.Poisson(np.array(rates)), 14)
    expected = longer.smooth(np.array(counts + [np.nan] * 4)).eval()[:, 1]
    found = predict(m, fit(DRAWS, rates=rates), "is_high", data={"days": 14})
    np.testing.assert_allclose(found[:, :10], np.tile(expected[:10], (DRAWS, 1)), atol=1e-12)
    assert_mean(found, expected)


@pytest.mark.slow
def test_a_kalman_smoother_goes_on_past_the_data():
    def trend(noise, steps):
        ones = np.ones((1, 1))
        return dist.LinearGaussianStateSpace(
            transition_matrix=0.9 * ones,
            transition_covariance=ones,
            observation_matrix=ones,
            observation_covariance=noise * ones,
            initial_mean=0,
            initial_covariance=ones,
            num_steps=steps,
        )

    m, y = pg.Model(), np.array([[1.0], [4], [9]])
    series = trend(m.latent("noise", dist.Exponential()), m.data("steps", 3))
    m.deterministic("level", series.smooth(m.observe("y", series, y)).mean)
    expected = trend(0.5, 5).smooth(np.vstack([y, [[np.nan]] * 2])).mean.eval()
    assert_mean(predict(m, fit(DRAWS, noise=0.5), "level", data={"steps": 5}), expected)


@pytest.mark.slow(optimised=False)
def test_time_that_runs_from_0_to_1_over_the_fit_goes_past_1():
    for clock in lambda n: pg.linspace(0, 1, n), lambda n: pg.arange(n) / (n - 1):
        m = line(lambda m, x, clock=clock: slope(m) * clock(x.shape[0]))
        found = predict(m, fit(b=9.0), coords={"row": [10, 12]})
        np.testing.assert_allclose(found[0], [10, 12])


@pytest.mark.slow
@pytest.mark.parametrize("times", [np.linspace(0, 12, 7), [4.5, 0.25, 11, 3]], ids=["grid", "some"])
def test_an_ode_is_solved_at_other_times(times):
    m = line(lambda m, x: pg.odeint(lambda y, t, rate: -rate * y, 1.0, x, (slope(m),)))
    found = predict(m, fit(b=0.3), "mean", data={"x": times})
    np.testing.assert_allclose(found[0], np.exp(-0.3 * np.array(times)), rtol=1e-5)


def test_later_inputs_alone_continue_a_scan():
    def stock(m, x, inflow):
        rate = slope(m)
        return pg.loop(lambda level, u: (rate * level + u,) * 2, 0.0, inflow)[1]

    m = line(stock, inflow=np.ones(10))
    level = 2 - 0.5**9
    found = predict(m, fit(b=0.5), data={"inflow": [0, 4]})
    np.testing.assert_allclose(found[0], [level / 2, level / 4 + 4])
    with pytest.raises(ValueError, match=r"could be later steps, or the fitted steps.*pg\.do"):
        predict(m, fit(b=0.5), data={"inflow": np.zeros(10)})


# A row's own effect


def counts(x):
    m = pg.Model()
    mean = m.data("x", x, dims="row") + m.latent("u", dist.Normal(0, 1), dims="row")
    m.observe("y", dist.Poisson(pg.exp(mean)), np.ones(len(x), int), dims="row")
    return m


@pytest.mark.parametrize("index", [range(40, 80), range(40), None], ids=["other", "reset", "none"])
@pytest.mark.slow(optimised=False)
def test_new_rows_of_the_fitted_length_get_new_effects(index):
    rng = np.random.default_rng(0)
    train, test = rng.normal(3, 0.3, (2, 40))
    x = test if index is None else pd.Series(test, index)
    found = pg.sample_predictive(
        counts(pd.Series(train)), fit(DRAWS, u=rng.normal(size=40)), data={"x": x}, seed=1
    )
    assert (
        stats.kstest(found["posterior_predictive"]["u"].to_numpy().ravel(), stats.norm.cdf).pvalue
        > 1e-4
    )
    low, high = np.quantile(found["posterior_predictive"]["y"], [0.05, 0.95], (0, 1))
    held_out = rng.poisson(np.exp(test + rng.normal(size=(100, 40))))
    assert np.mean((low <= held_out) & (held_out <= high)) == pytest.approx(0.9, abs=0.03)


NAMED = pd.Series([0.0, 1, 1], ["p", "q", "r"])


@pytest.mark.parametrize(
    ("fitted", "new", "expected"),
    [
        (NAMED, {"data": {"x": pd.Series({"r": 5.0, "s": 1})}}, [2, -1]),
        (NAMED, {"data": {"x": NAMED.to_numpy()}}, [0, 1, 2]),
        (pd.Series([4.0, 5, 6]), {"data": {"x": pd.Series({2: 6.0, 1: 5})}}, [2, 1]),
        (pd.Series([4.0, 5, 6]), {"data": {"x": pd.Series({2: 6.0, 1: 0})}}, [-1, -1]),
        ([4.0, 5, 6], {"data": {"x": [4, 5, 6, 4]}}, [0, 1, 2, -1]),
        ([4.0, 5, 6], {"data": {"x": [4, 5]}}, [0, 1]),
        ([0.0, 1, 1], {"data": {"x": [0, 1]}}, [-1, -1]),  # any two cases may start so
        ([4.0, 5, 6], {"data": {"x": [7, 8]}, "coords": {"row": range(2)}}, [-1, -1]),
    ],
)
def test_fitted_rows_are_identified_among_new_data(fitted, new, expected):
    new_data = PredictionData(counts(fitted), **new)
    entries = new_data.layout.entries.get(new_data.dependence.dims["row"])
    assert (list(entries.asked) if entries else [0, 1, 2]) == expected


@pytest.mark.parametrize("fitted", [NAMED, NAMED.to_numpy()], ids=["labelled", "incomplete"])
def test_ambiguous_rows_of_the_fitted_length_are_refused(fitted):
    m = counts(fitted)
    if fitted is not NAMED:
        m.observe("z", dist.Normal(m.data("other", [1.0, 2, 3], dims="row"), 1), [0, 0, 0])
    with pytest.raises(ValueError, match=r"coords=.*pg\.do"):
        PredictionData(m, {"x": [5, 6, 7]})


@pytest.mark.slow(optimised=False)
def test_independent_rows_are_predicted_without_the_fitted_ones(monkeypatch):
    sizes = []

    def compiled(inputs, outputs, function=pg.function):
        sizes.append([x.shape for x in inputs])
        return function(inputs, outputs)

    monkeypatch.setattr(pg.core, "function", compiled)
    m = counts(pd.Series(np.arange(1000.0) / 1000))
    predict(m, fit(u=np.zeros(1000)), data={"x": pd.Series({5: 0.005, 2000: 0.0})})
    assert sizes == [[(2, 2)]]


# Tables and results


def test_a_table_may_have_more_columns_or_lack_those_of_the_outcome():
    m = line(lambda m, x, seen: slope(m) * x, seen=2 * X)
    m.deterministic("residual", m["seen"] - m["mean"], dims="row")
    cases = pd.DataFrame({"x": X + 1, "note": "new", "y": X}, X.astype(int) + 50)
    new = pg.sample_predictive(m, fit(b=2.0), data=cases, predictions=True, seed=1)
    assert set(new["predictions"]) == {"mean", "y"}
    np.testing.assert_allclose(new["predictions"]["y"][0, 0].to_series()[cases.index], 2 * X + 2)
    assert set(new["predictions_constant_data"]) == {"x", "y"}
    assert not {"constant_data", "observed_data", "posterior_predictive"} & set(map(str, new))
    assert pg.summary(new).loc["mean[59]", "mean"] == 20
    with pytest.raises(ValueError, match="no column for data 'seen'"):
        predict(m, fit(b=2.0), "residual", data=cases)
    with pytest.raises(ValueError, match="no column for data 'x'"):
        predict(m, fit(b=2.0), data=pd.DataFrame({"X": X + 1, "seen": 2 * X}))


def test_new_data_are_not_stored_in_the_groups_of_fitted_data():
    m = line(lambda m, x: slope(m) * x)
    new, same = (pg.sample_predictive(m, fit(b=2.0), data=x) for x in ({"x": [1]}, None))
    assert ("constant_data" in new, "predictions_constant_data" in new) == (False, True)
    assert ("constant_data" in same, "predictions_constant_data" in same) == (True, False)


def with_factor(m, x):
    effect = m.latent("u", dist.Normal(), dims="row")
    m.factor("smooth", -(pg.diff(effect) ** 2))
    return effect


def with_precision(m, x):
    return m.latent(
        "u", dist.MultivariateNormal(0, precision_matrix=pg.eye(x.shape[0]) + pg.outer(x, x))
    )


REFUSED = {
    "changes when the new ones are joined": (
        lambda m, x: slope(m) * pg.cumsum(x[::-1])[::-1],
        [10, 11],
    ),
    "value at the fitted entries changes": (with_precision, [20, 30]),
    "factor 'smooth' weighs": (with_factor, [10, 11]),
    "plain array of shape": (lambda m, x: slope(m) * x + X**2, [10, 11]),
    "If 'x' is the time": (
        lambda m, x: x + pg.cumsum(m.latent("u", dist.Normal(), dims="row")),
        [12],
    ),
    "fit does not determine": (lambda m, x: pg.special.softmax(slope(m) * x), [10, 11]),
    "fitted entries changes when": (lambda m, x: 1.0 * pg.argsort(pg.argsort(x)), X - 4.5),
    "length in it was fixed": (
        lambda m, x: pg.concatenate(
            [pg.zeros(1), pg.cumsum(m.latent("v", dist.Normal(), shape=9))]
        ),
        [10],
    ),
}


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.slow(optimised=False)
def test_what_the_graph_cannot_establish_is_refused(message):
    mean, x = REFUSED[message]
    with pytest.raises(ValueError, match=message):
        predict(line(mean), fit(b=1.0, u=X, v=X[1:]), data={"x": x})


def test_a_fitted_latent_is_not_redrawn_unless_it_is_named():
    m = line(lambda m, x: m.latent("b", dist.Normal(m.data("guess", 0.0), 1e-9)) * x)
    with pytest.raises(ValueError, match=r"Latent 'b'.*\(guess\).*redraw='b'"):
        predict(m, fit(b=2.0), data={"guess": 5})
    np.testing.assert_allclose(
        predict(m, fit(b=2.0), data={"guess": 5}, redraw="b")[0], 5 * X, atol=1e-6
    )


def test_a_model_whose_data_differ_from_the_fit_is_refused():
    idata = inference_data.to_arviz(
        {"posterior": {"b": np.ones((1, 2))}, "constant_data": {"x": X + 1}}
    )
    with pytest.raises(ValueError, match="made with other values of 'x'"):
        predict(line(lambda m, x: slope(m) * x), idata)
