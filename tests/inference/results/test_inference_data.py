"""ArviZ takes our results as they are, and as they come back from NetCDF, on either line."""

import arviz as az
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.inference_data import is_legacy, to_arviz

DAYS = np.arange("2024-03-01", "2024-03-31", dtype="datetime64[D]")
SITES = ["Zürich", "St. John's"]
Y = np.random.default_rng(0).normal([-1, 1], 1, (len(DAYS), 2))
Y[4, 1] = np.nan


def model(scale):
    """The scale is data, so that both models run one compiled sampler."""
    m = pg.Model(coords={"day": DAYS, "site": SITES})
    mu = m.latent("mu", dist.Normal(0, m.data("scale", [scale, scale], dims="site")), dims="site")
    m.observe("y", dist.Normal(mu, 1), Y, dims=("day", "site"))
    return m


def exact_elpd(scale):
    """Leave-one-out predictions of a normal mean are normal."""
    variance = 1 / (np.isfinite(Y).sum(0) - 1 + scale**-2)
    return np.nansum(stats.norm.logpdf(Y, (np.nansum(Y, 0) - Y) * variance, np.sqrt(1 + variance)))


@pytest.fixture(scope="module")
def made():
    options = {"chains": 2, "seed": 1, "progress": False, "log_likelihood": True}
    found = {"wide": pg.sample(model(3.0), **options), "tight": pg.sample(model(0.1), **options)}
    return found | {"replicates": pg.sample_predictive(model(3.0), found["wide"], seed=1)}


@pytest.fixture(scope="module", params=["as made", "from NetCDF"])
def results(request, made, tmp_path_factory):
    if request.param == "as made":
        return made
    folder = tmp_path_factory.mktemp("netcdf")
    for name, idata in made.items():
        idata.to_netcdf(str(folder / f"{name}.nc"))
    return {name: az.from_netcdf(str(folder / f"{name}.nc")) for name in made}


@pytest.fixture
def drawn():
    """Gives the lines of the figure that ArviZ has made."""
    matplotlib.use("agg")

    def lines():
        pyplot.gcf().canvas.draw()
        return [line.get_xydata() for axes in pyplot.gcf().axes for line in axes.lines]

    yield lines
    pyplot.close("all")


def test_a_result_keeps_its_groups_and_labels(results, made):
    for name, idata in made.items():
        for group in idata:
            for variable, array in idata[group].data_vars.items():
                assert results[name][group][variable].equals(array)
                assert results[name][group][variable].dtype == array.dtype
        assert results[name].attrs["seed"] == 1


def test_summary(results):
    table, ours = az.summary(results["wide"], round_to="none"), pg.summary(results["wide"])
    assert list(table.index) == list(ours.index) == [f"mu[{site}]" for site in SITES]
    columns = ["mean", "sd", "ess_bulk", "r_hat"]
    np.testing.assert_allclose(table[columns], ours[columns], 1e-3)
    exact = np.nansum(Y, 0) / (np.isfinite(Y).sum(0) + 1 / 9)
    assert (abs(table["mean"] - exact) < 4 * table["mcse_mean"]).all()


def test_trace_plot(results, drawn):
    az.plot_trace(results["wide"])
    lines = drawn()
    for chain in results["wide"]["posterior"]["mu"].to_numpy():
        assert all(any(np.array_equal(line[:, 1], x) for line in lines) for x in chain.T)


def test_posterior_predictive_plot(results, drawn):
    if is_legacy():
        az.plot_ppc(results["replicates"], num_pp_samples=5, mean=False)
    else:
        az.plot_ppc_dist(results["replicates"], kind="kde", num_samples=5)
    curves = [line for line in drawn() if len(line)]
    assert len(curves) == 5 + 1
    assert all(
        np.trapezoid(y, x) == pytest.approx(1, abs=0.05) for x, y in map(np.transpose, curves)
    )


def test_loo_and_compare(results):
    loo = az.loo(results["wide"])
    # Each of the 59 terms has a Monte Carlo error of about 0.005.
    assert (loo.elpd_loo if is_legacy() else loo.elpd) == pytest.approx(exact_elpd(3.0), abs=0.2)
    assert loo.n_data_points == Y.size - 1
    unrounded = {} if is_legacy() else {"round_to": "none"}
    table = az.compare({name: results[name] for name in ("tight", "wide")}, **unrounded)
    assert list(table.index) == ["wide", "tight"]
    gap = abs(table.loc["tight", "elpd_diff"])
    assert gap == pytest.approx(exact_elpd(3.0) - exact_elpd(0.1), abs=1)


def test_the_summary_of_a_constant_has_zero_sd():
    table = pg.summary(to_arviz({"posterior": {"third": np.full((4, 1000, 2), 1 / 3)}}))
    assert (table["sd"] == 0).all()


@pytest.mark.parametrize(
    "group", ["predictions", "posterior_predictive", "prior", "prior_predictive"]
)
def test_summary_of_predictions(group):
    y = np.random.default_rng(0).poisson([1, 9], (2, 200, 2))
    layout = {"dims": {"y": ["site"]}, "coords": {"site": ["a", "b"]}}
    alone = to_arviz({group: {"y": y, "fixed": np.ones((2, 200))}}, **layout)
    table = pg.summary(alone, "y")
    assert list(table.index) == ["y[a]", "y[b]"]
    assert (table["ess_bulk"] > 200).all()
    np.testing.assert_allclose(table["mean"], y.mean((0, 1)))
    both = to_arviz({group: {"y": y}, "posterior": {"mu": y[..., 0] / 2}}, **layout)
    assert list(pg.summary(both).index) == ["mu"]
    assert pg.summary(both, group=group).equals(table)
    assert pg.summary(both[group]).equals(table)


def test_summary_of_a_contrast():
    a, b = np.random.default_rng(0).normal(size=(2, 2, 200, 3))
    result = to_arviz({"predictions": {"a": a, "b": b}}, dims={"a": ["row"], "b": ["row"]})
    draws = result["predictions"]
    contrast = (draws["a"] - draws["b"]).mean("row").transpose("draw", "chain")
    table = pg.summary(contrast.rename(None))
    assert table.loc["value", "sd"] == pytest.approx((a - b).mean(-1).std(ddof=1))
    assert list(pg.summary(contrast.rename("effect")).index) == ["effect"]
    with pytest.raises(ValueError, match="needs the dimensions chain and draw"):
        pg.summary(contrast.mean("chain"))
    for each in result, contrast:
        with pytest.raises(ValueError, match="no prior group"):
            pg.summary(each, group="prior")
