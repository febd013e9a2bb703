import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import archive
from probgraph.inference.nested import diagnostics, evidence
from probgraph.inference.nested.evidence import Points, join
from probgraph.inference.nested.result import modes
from probgraph.ppl.unit_cube.cube import CubeLikelihood

CENTRES, SHARES, WIDTH = np.array([[-2.0, 1.0], [2.0, -1.0]]), np.array([0.75, 0.25]), 0.25


def two_peaks(shares=SHARES, y=0.0, floor=-4.0):
    """A posterior of two normals, and no likelihood where x[0] is below the floor."""
    model = pg.Model(coords={"axis": ["east", "north"]})
    x = model.latent("x", dist.Uniform(-5, 5), dims="axis")
    side = model.latent("side", dist.Categorical(shares))
    model.deterministic("radius", pg.linalg.norm(x))
    model.observe("y", dist.Normal(x - pg.constant(CENTRES)[side], WIDTH), [y, y], dims="axis")
    model.factor("wall", pg.where(x[0] > model.data("floor", floor), 0, -np.inf))
    return model


def run(model, seed, **options):
    return pg.nested_sample(model, live_points=600, seed=seed, progress=False, **options)


@pytest.fixture(scope="module")
def result():
    with warnings.catch_warnings(action="error", category=pg.SamplingWarning):
        return run(two_peaks(), 1)


@pytest.fixture(scope="module")
def second():
    return run(two_peaks(), 2)


def is_near(estimate, exact, most_error):
    value, error = estimate
    return np.all((np.abs(value - exact) < 4 * error) & (error < most_error))


def test_the_evidence_and_the_information(result):
    assert is_near((result.log_evidence, result.log_evidence_error), -np.log(100), 0.1)
    assert is_near(result.plain_log_evidence, -np.log(100), 0.2)
    entropy = 2 * stats.norm(scale=WIDTH).entropy() + stats.entropy(SHARES)
    assert is_near((result.information, result.information_error), np.log(100) - entropy, 0.2)
    assert result.ess == pytest.approx(1 / np.sum(result.weights**2))
    assert 0 < result.ess_error < 0.1 * result.ess
    assert result.insertion_p_value == pytest.approx(
        stats.kstest(result.insertion_ranks, "uniform").pvalue, abs=0.01
    )
    assert f"{result.log_evidence:.4f}" in str(result)


def test_each_point_has_its_variables(result):
    x = result.samples["x"]
    parts = stats.norm(CENTRES, WIDTH).logpdf(x[:, None]).sum(-1) + np.log(SHARES)
    expected = np.where(x[:, 0] > -4, special.logsumexp(parts, 1), -np.inf)
    np.testing.assert_allclose(result.log_likelihood, expected, atol=1e-9)
    np.testing.assert_allclose(result.samples["radius"], np.hypot(*x.T))


def test_expectations(result):
    assert is_near(result.expectation("x"), SHARES @ CENTRES, 0.1)
    assert is_near(result.expectation("side"), SHARES[1], 0.03)
    spread = result.expectation(lambda s: (s["x"] - CENTRES[s["side"]]) ** 2)
    assert is_near(spread, WIDTH**2, 0.01)
    table = result.summary(["x"])
    assert list(table.index) == ["x[east]", "x[north]"]
    assert table.loc["x[east]", "sd"] == pytest.approx((3 + WIDTH**2) ** 0.5, rel=0.1)
    assert table.loc["x[east]", "median"] == pytest.approx(-2 + WIDTH * 0.43, abs=0.05)


@pytest.mark.parametrize(
    ("function", "message"),
    [("z", "no 'z'"), (lambda s: s["x"][0], "a row for each"), (lambda s: s["x"] ** 0.5, "finite")],
)
def test_a_bad_expectation_is_refused(result, function, message):
    with pytest.raises(ValueError, match=message):
        result.expectation(function)


def perfect_run(rng, draw, depth, live=50):
    """Exact nested sampling. `draw(log X)` gives positions and log likelihoods there."""
    log_volume = -np.cumsum(rng.standard_exponential((int(2 * depth + 30), live)), 0)
    kept = np.r_[np.zeros((1, live)), log_volume[:-1]] > -depth
    position, height = draw(log_volume)
    birth = np.r_[np.full((1, live), -np.inf), height[:-1]]
    return join([Points(position[kept], height[kept], birth[kept], np.zeros(kept.sum(), int))])


@pytest.mark.slow
def test_the_error_of_an_expectation_matches_its_scatter(monkeypatch):
    monkeypatch.setattr(evidence, "SIMULATIONS", 30)
    rng = np.random.default_rng(0)

    def disc(log_volume):  # a standard normal within a disc of radius 10
        z = 10 * np.exp(log_volume / 2 + 2j * np.pi * rng.random(log_volume.shape))
        return np.stack([z.real, np.abs(z) ** 2], -1), -(np.abs(z) ** 2) / 2

    found = [evidence.expectation(x := perfect_run(rng, disc, 9), x.position) for _ in range(200)]
    values, errors = np.swapaxes(found, 0, 1)
    # The standard deviation of 200 draws is itself uncertain by 5%.
    np.testing.assert_allclose(values.std(0), np.sqrt(np.mean(errors**2, 0)), rtol=0.2)


def test_the_error_of_an_expectation_on_a_plateau():
    u = np.random.default_rng(0).random((400, 1))
    flat = Points(u, np.zeros(400), np.full(400, -np.inf), np.zeros(400, int))
    assert evidence.expectation(flat, u[:, 0]).error == pytest.approx(u.std() / 20, rel=0.2)


def test_mass_per_mode(result):
    found = result.modes()
    assert len(found) == 2
    for mode, share, centre in zip(found, SHARES, CENTRES):
        assert is_near((mode.mass, mode.mass_error), share, 0.03)
        np.testing.assert_allclose(mode.peak["x"], centre, atol=WIDTH)
        assert result.weights[mode.members].sum() == pytest.approx(mode.mass)


def ring(rng):
    x, z = rng.normal(size=(2000, 2)), rng.normal(size=(2000, 1))
    return 0.5 + x / np.hypot(*x.T)[:, None] * (0.3 + 0.003 * z), -(z[:, 0] ** 2) / 2


def normals(size, centres, scales):
    def draw(rng):
        z = rng.normal(size=(2000, size))
        which = np.arange(2000) % len(centres)
        x = 0.5 + 0.05 * z
        x[:, 0] = np.take(centres, which) + np.take(scales, which) * z[:, 0]
        return x % 1, -np.sum(z**2, 1) / 2 - np.log(np.take(scales, which))

    return draw


@pytest.mark.parametrize(
    ("draw", "count"),
    [
        (ring, 1),
        (normals(1, [0.5], [0.1]), 1),
        (normals(8, [0.5], [1e-6]), 1),
        (normals(2, [0.0], [0.05]), 1),  # across the join of a periodic coordinate
        (normals(2, [0.3, 0.8], [0.05, 0.0002]), 2),
        (normals(8, [0.5, 0.5001], [1e-5, 1e-5]), 2),
        (normals(3, [0.2, 0.4, 0.6, 0.8], [0.015] * 4), 4),
    ],
)
def test_modes_are_counted(draw, count):
    x, height = draw(np.random.default_rng(0))
    periodic = np.arange(x.shape[1]) == 0
    labels = modes.mode_labels(Points(x, height, height, height), np.full(2000, 5e-4), periodic)
    np.testing.assert_allclose(np.bincount(labels), [2000 / count] * count, rtol=0.01)


def test_to_arviz(result):
    idata = result.to_arviz()
    x = idata["posterior"]["x"]
    assert x.shape == (1, round(result.ess), 2)
    mean = result.expectation("x").value[0]
    assert abs(x.sel(axis="east").mean() - mean) < 4 * 1.75 / result.ess**0.5
    assert idata["observed_data"]["y"].dims == ("axis",)
    assert idata.attrs["log_evidence"] == result.log_evidence
    assert result.to_arviz(7)["posterior"]["side"].shape == (1, 7)


def test_save_and_load(result, second, tmp_path):
    result.save(tmp_path / "run.npz")
    for copy in pg.NestedResult.load(tmp_path / "run.npz"), pickle.loads(pickle.dumps(result)):
        assert str(copy) == str(result)
        assert copy.to_arviz()["posterior"]["x"].equals(result.to_arviz()["posterior"]["x"])
        assert copy.merge(second).log_evidence == result.merge(second).log_evidence


def test_a_damaged_file_is_refused_by_name(result, tmp_path):
    result.save(path := tmp_path / "run.npz")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"run\.npz is damaged"):
        pg.NestedResult.load(path)
    archive.save(path, {}, kind="nested sampling result", version=1)
    with pytest.raises(ValueError, match=r"run\.npz is a damaged"):
        pg.NestedResult.load(path)


def test_a_file_of_version_1_still_loads():
    """It is of x ~ N(0, 1) and y ~ N(x, 1) for each of two sites, with y = (1, -2)."""
    old = pg.NestedResult.load(Path(__file__).parents[1] / "result_v1.npz")
    exact = stats.norm(0, 2**0.5).logpdf([1, -2]).sum()
    assert is_near((old.log_evidence, old.log_evidence_error), exact, 0.1)
    assert is_near(old.expectation("x"), [0.5, -1], 0.2)
    assert list(old.summary().index) == ["x[a]", "x[b]"]


def test_merging_pools_the_runs(result, second):
    both = result.merge(second)
    assert both.n_calls == result.n_calls + second.n_calls
    assert both.run.max() == 7
    for name in "log_evidence_error", "information_error":
        assert getattr(both, name) < 0.85 * max(getattr(x, name) for x in (result, second))
    assert is_near((both.log_evidence, both.log_evidence_error), -np.log(100), 0.1)
    test_each_point_has_its_variables(both)


def test_only_independent_runs_of_one_model_merge(result):
    with pytest.raises(ValueError, match="seed 1"):
        result.merge(result)
    with pytest.raises(ValueError, match="their data 'y' differ"):
        result.merge(run(two_peaks(y=0.1), 2))
    with pytest.raises(ValueError, match="priors or likelihoods differ"):
        result.merge(run(two_peaks(shares=[0.5, 0.5]), 2))


def test_runs_that_disagree_raise_a_warning(result, second):
    outcome, *rest = second._parts
    points = outcome.points
    lost = points._replace(log_likelihood=points.log_likelihood - 2, birth=points.birth - 2)
    wrong = pg.NestedResult(outcome._replace(points=lost, importance=None), *rest)
    with pytest.warns(pg.SamplingWarning) as caught:
        both = result.merge(wrong)
    assert "8 independent runs disagree" in str(caught[0].message)
    assert both.log_evidence_error > 3 * both.plain_log_evidence.error


def test_a_budget_stops_it_with_a_warning():
    with pytest.warns(pg.SamplingWarning) as caught:
        short = run(two_peaks(), 1, max_calls=3000)
    assert "reached max_calls" in str(caught[0].message)
    assert (short.stopped, short.warnings[0]) == ("max_calls", str(caught[0].message))
    with pytest.warns(pg.SamplingWarning, match="'short' came with a warning"):
        pg.compare_evidence({"short": short})


def test_each_fault_of_an_outcome_gets_its_warning(result):
    points = result._points
    edge = points._replace(position=points.position * [1, 0] + [0, 1 - 1e-15])

    def said(**changes):
        outcome = result._outcome._replace(**changes)
        return "".join(diagnostics.warnings_for(outcome, CubeLikelihood(two_peaks())))

    with pytest.raises(ValueError, match="posterior of 'x' is too narrow"):
        said(points=edge)
    assert said(importance=None) == ""
    late = np.where(
        points.birth > -1e300, np.maximum(points.birth, points.log_likelihood - 1), -np.inf
    )
    assert "do not rank uniformly" in said(
        importance=None, points=points._replace(birth=late.round(1) - 0.1)
    )
    assert "NaN in 1 of" in said(nans=1, nan_position=np.array([0.9, 0.9]))
    assert "such as at x=[-2.,  1.]" in said(nans=1, nan_position=np.array([0.3, 0.6]))
    level = np.full(len(late), -1e30)
    nowhere = points._replace(log_likelihood=level, birth=level - np.inf)
    with pytest.raises(ValueError, match="If that stands for minus infinity"):
        said(points=nowhere)
    assert said(points=nowhere._replace(log_likelihood=np.full(len(late), -3.0))) == ""


def test_anesthetic_reads_the_dead_birth_table(result, tmp_path):
    anesthetic = pytest.importorskip("anesthetic")
    assert np.isneginf(result.log_likelihood).any()  # whose share of the prior must not be lost
    result.write_dead_birth(tmp_path / "run")
    chains = anesthetic.read_chains(str(tmp_path / "run"))
    np.testing.assert_array_equal(np.sort(chains["nlive"]), np.sort(result.live_count))
    assert chains.logZ() == pytest.approx(evidence.integrate(result._points).log_evidence, abs=0.02)
    assert chains["x[east]"].mean() == pytest.approx(result.expectation("x").value[0], abs=0.02)


def test_plots(result):
    live = result.plot_run(figure=Figure()).axes[0].lines[0]
    np.testing.assert_array_equal(live.get_xydata().T, [-result.log_volume, result.live_count])
    assert result.plot_trace("x", figure=Figure()).axes[2].get_ylabel() == "x[north]"
    corner = result.plot_corner(["x", "side"], figure=Figure())
    assert [axes.get_xlabel() for axes in corner.axes[3:]] == ["x[east]", "x[north]", "side"]
    masses = corner.axes[-1].patches[0].get_data().values
    assert masses[1] == pytest.approx(result.expectation("side").value)


def test_entries_are_picked_by_label(result):
    names = ["side", "x[north]"]
    for each in result, result.to_arviz():
        table = pg.summary(each, names)
        assert list(table.index) == names
        np.testing.assert_allclose(table, pg.summary(each).loc[names])
        with pytest.raises(ValueError, match=r"\['x', 'side', 'radius'\], not \['x\[up\]'\]"):
            pg.summary(each, "x[up]")
    assert result.plot_corner(names, figure=Figure()).axes[-1].get_xlabel() == "x[north]"


def test_a_phase_across_its_bounds_is_shown_in_one_piece(tmp_path):
    centres, concentration = np.array([0.05, 3.0]), 25.0
    model = pg.Model()
    phase = model.latent("phase", dist.Uniform(0, 2 * np.pi), shape=2)
    model.deterministic("lag", 2_460_000 - phase[0] / np.pi)
    model.deterministic("cosine", pg.cos(phase[0]))
    model.factor("fit", concentration * pg.sum(pg.cos(phase - centres)))
    run(model, 1, periodic="phase", importance=False).save(tmp_path / "run.npz")
    result = pg.NestedResult.load(tmp_path / "run.npz")

    table, exact = result.summary(), stats.vonmises(concentration)
    means = [*centres, 2_460_000 - 0.05 / np.pi, exact.expect(lambda x: np.cos(x + 0.05))]
    assert is_near((table["mean"], table["mcse_mean"]), means, 0.01)
    # An sd from 1,000 effective draws is uncertain by 2.2%.
    np.testing.assert_allclose(table["sd"][:3], exact.std() / np.array([1, 1, np.pi]), rtol=0.09)
    assert result.plot_corner("phase[0]", figure=Figure()).axes[0].get_xlim()[1] < 1.5
    assert result.samples["phase"].min() >= 0


def test_compare_evidence(result):
    def having(log_evidence, error):
        outcome, *rest = result._parts
        return pg.NestedResult(outcome._replace(log_evidence=log_evidence, error=error), *rest)

    log_z, error = np.array([-1001.0, -1000.0, -1003.0]), np.array([0.03, 0.04, 0.02])
    found = dict(zip("abc", map(having, log_z, error)))
    table = pg.compare_evidence(found)
    assert list(table.index) == ["b", "a", "c"]
    assert list(table.loc["a", ["log_bayes_factor", "log_bayes_factor_error"]]) == pytest.approx(
        [-1, 0.05]
    )
    draws = special.softmax(np.random.default_rng(0).normal(log_z, error, (20_000, 3)), 1)
    np.testing.assert_allclose(table.sort_index()["probability"], special.softmax(log_z))
    np.testing.assert_allclose(table.sort_index()["probability_error"], draws.std(0), rtol=0.03)
    assert pg.compare_evidence(found, prior={"a": 1, "b": 1, "c": 30}).index[0] == "c"
    with pytest.raises(ValueError, match="a number for each"):
        pg.compare_evidence(found, prior={"a": 1})
    unlike = {"a": result, "b": run(two_peaks(y=0.1), 2)}
    with pytest.raises(ValueError, match="different data"):
        pg.compare_evidence(unlike)
    assert pg.compare_evidence(unlike, check_data=False)["probability"].sum() == pytest.approx(1)


def test_an_imputed_predictor_is_constant_data_that_the_evidence_scores(result):
    model = two_peaks()
    model.impute("mass", dist.Normal(0, 1), [0.5, np.nan])
    imputed = run(model, 1, importance=False)
    idata = imputed.to_arviz()
    assert (list(idata["observed_data"]), "mass" in idata["constant_data"]) == (["y"], True)
    with pytest.raises(ValueError, match="different data"):
        pg.compare_evidence({"a": result, "b": imputed})
