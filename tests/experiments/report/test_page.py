"""Whole reports. Most are of exact posteriors, so that no sampler has to be compiled."""

import base64
import io
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import image, pyplot

import probgraph as pg
from probgraph import distributions as dist
from probgraph import models
from probgraph.experiments.report import figures
from probgraph.inference.results.inference_data import to_arviz
from tests.experiments.report.pages import Page, normal_mean, result_of

IN_BED = [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]


def test_a_page_is_whole_and_users_text_stays_text(report):
    rng, text = np.random.default_rng(1), '</title><script>"&amp; $\\frac{$ 流/感'
    m = pg.Model(coords={"site": [text, "$\\oops$"]})
    y = rng.normal([1, 2], 1, (20, 2))
    m.observe("<i>$\\y$", dist.Normal(m.latent("<u>", dist.Normal(0, 1), dims="site"), 1), y)
    draws = rng.normal(y.sum(0) / 21, 21**-0.5, (4, 500, 2))
    stats = {"energy": rng.normal(size=(4, 500)), "diverging": np.zeros((4, 500), bool)}
    result = result_of(m, {"<u>": draws}, stats, {"<u>": ["site"]})

    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        before = dict(matplotlib.rcParams), pyplot.get_fignums()
        verdict, page = report(m, result, title=text, facts={text: text, "People": 763})
        assert (dict(matplotlib.rcParams), pyplot.get_fignums()) == before
    assert (verdict.converged, verdict.fits, verdict.agrees_with_prior) == (True, True, True)
    assert str(verdict).startswith("The sampler converged, and the model reproduces the data.")

    assert not {"script", "i", "u", "link"} & {tag for tag, _ in page.tags}
    assert page.texts.count(text) == 4  # the title twice, a label and a fact
    assert f"<u>[{text}]" in page.texts
    assert f"{draws[..., 1].mean():.2f}" in page.texts
    assert page.shows(f"Trace of <u>[{text}]", "ranks", "energy", "against", "prior", "replicates")
    anchors = {f"#{attrs['id']}" for _, attrs in page.tags if "id" in attrs}
    assert all(attrs["href"] in anchors for _, attrs in page.tags if "href" in attrs)
    for each in page.images:
        kind, data = each["src"].split(",")
        assert kind == "data:image/png;base64"
        pixels = image.imread(io.BytesIO(base64.b64decode(data)))
        assert (pixels[0, 0] == 1).all()
        assert (np.ptp(pixels[..., :3], axis=-1) > 0.1).mean() > 0.005  # something is in colour


def test_a_fit_that_converged_can_miss_its_data_and_its_prior(report):
    y = np.random.default_rng(2).normal(5, 1, 30)
    y[3] = np.nan
    verdict, page = report(*normal_mean(y, scale=0.1, chains=1))
    assert (verdict.converged, verdict.fits, verdict.agrees_with_prior) == (True, False, False)
    assert "does not reproduce y" in verdict.findings[0]
    assert "mu lies far out in its prior" in verdict.findings[1]
    assert all(x in page.text for x in ("1 gap in the data", "two halves", "no energies"))


class Undrawable(dist.Distribution):
    loc = dist.Parameter(dist.constraints.real)
    support = dist.constraints.real

    def _log_prob(self, x):
        return -abs(x - self.loc) - np.log(2)


@pytest.mark.slow
def test_what_cannot_be_drawn_is_named_and_the_rest_is_checked(report):
    rng, m = np.random.default_rng(3), pg.Model()
    level = m.latent("level", dist.Flat())
    m.latent("child", dist.Normal(level, 1))
    m.latent("dropped", dist.Normal(0, 1))
    m.latent("switch", dist.Bernoulli(0.5))
    m.latent("many", dist.Normal(0, 1), shape=2000)
    m.observe("odd", Undrawable(level), [0.3, -0.2])
    m.observe("y", dist.Normal(level, 1), 0.1)
    m.factor("penalty", -(level**2))
    posterior = {name: rng.normal(size=(1, 100)) for name in ("level", "child")}
    posterior |= {"switch": rng.integers(2, size=(1, 100)), "many": rng.normal(size=(1, 100, 2000))}

    verdict, page = report(m, result_of(m, posterior, {"diverging": np.eye(1, 100, 7, bool)}))
    assert (verdict.converged, verdict.fits, verdict.agrees_with_prior) == (False, True, True)
    for reason in (
        "level: its prior is improper",
        "child: it depends on level",
        "dropped: the result did not keep it",
        "odd: Undrawable does not define a way to draw",
        "factor penalty",
    ):
        assert reason in str(verdict)
    assert "Plots of 1,997 more parameters" in page.text
    assert page.shows("90% of switch", "90% of many[0]")
    assert len(page.images) < 30


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("sampler", ["nuts", "tempering"])
def test_modes_that_mix_are_shown_and_are_no_fault(report, sampler):
    rng, m = np.random.default_rng(6), pg.Model()
    m.latent("x", dist.Flat())
    mode = (rng.random((4, 4000)) < 0.07).cumsum(axis=1) % 2
    draws = {"x": rng.normal(20 * mode - 10, 0.001)}
    stats = {"energy": rng.normal(100 * mode)}  # whose BFMI is about 4 * 0.07
    attrs = {"rungs": 9, "round_trips": 1234, "swap_rates": np.linspace(0.4, 0.6, 8)}
    attrs |= {"log_evidence": -3.2, "log_evidence_error": 0.05}
    expected = ["1,234 round trips", "was 40%", "evidence of -3.200 ± 0.050"]
    if sampler == "nuts":
        stats["mode"], attrs = mode, {"mode_masses": np.array([0.52, 0.48]), "jump_rate": 0.07}
        expected = ["with 52% and 48% of its mass", "7.0% of the draws", "148.0%10.0"]
    groups = {"posterior": draws, "sample_stats": stats}
    verdict, page = report(m, to_arviz(groups, attrs=attrs | {"sampler": sampler}))
    assert verdict.passed
    assert [x for x in expected if x not in page.text] == []


def test_a_failed_plot_leaves_the_rest_of_the_page(tmp_path, monkeypatch):
    m = pg.Model()
    m.latent("x", dist.Flat())
    monkeypatch.setattr(figures, "rank", lambda *_: 1 / 0)
    draws = np.random.default_rng(4).normal(size=(2, 500))
    verdict = pg.write_report(m, result_of(m, {"x": draws}), tmp_path / "report.html")
    assert (verdict.converged, verdict.fits, verdict.agrees_with_prior) == (True, None, None)
    page = Page(tmp_path / "report.html")
    assert "The rank plot, which failed: division by zero." in page.text
    assert "no observed variable" in page.text
    assert page.shows("Trace of x")


def test_bad_arguments_are_refused_and_leave_the_file_alone(tmp_path):
    m, result = normal_mean(np.ones(3))
    (path := tmp_path / "report.html").write_text("old")
    other_data = to_arviz({"posterior": {"mu": np.ones((1, 9))}, "observed_data": {"y": [1, 1, 2]}})
    for arguments, options, error, match in [
        ((result, m, path), {}, TypeError, "model must be"),
        ((m, {"mu": 1}, path), {}, TypeError, "result must be"),
        ((m, result_of(m, {"nu": np.ones((1, 9))}), path), {}, ValueError, "none of the model's"),
        ((m, result_of(m, {"mu": np.ones((1, 9, 2))}), path), {}, ValueError, "has shape"),
        ((m, other_data, path), {}, ValueError, "other values of 'y'"),
        ((m, result, tmp_path), {}, IsADirectoryError, "is a folder"),
        ((m, result, path), {"facts": ["a"]}, TypeError, "facts must be"),
        ((m, result, path), {"forecast": 7}, TypeError, "forecast must be"),
        ((m, result, path), {"backtest": 7}, TypeError, "backtest must be"),
        ((None, None, path), {}, TypeError, "model must be"),
    ]:
        with pytest.raises(error, match=match):
            pg.write_report(*arguments, **options)
    assert path.read_text() == "old"


@pytest.mark.slow
def test_an_epidemic_gets_a_forecast_by_date(report):
    model = models.seir(IN_BED, population=763, kind="prevalence", start_date="1978-01-22")
    idata = pg.sample(model, 500, seed=1, progress=False)
    verdict, page = report(model, idata)
    assert verdict.passed
    assert verdict.fits
    assert not verdict.omissions
    assert "1978-02-11" in page.texts
    assert page.shows("counts of infectious, from 1978-01-22 to 1978-02-11", "reproduction number")

    # A counterfactual is shown as one, and the data are still checked against the fit itself.
    closed = models.forecast(model, idata, 2, scenario={"1978-01-24": 0.1}, seed=1)
    verdict, page = report(model, idata, forecast=closed)
    assert verdict.fits
    assert "transmission is altered from 1978-01-24 on" in page.text
    assert verdict.headline.startswith("This forecast is untested")
    r_now = float(closed["r_t"].sel(day="1978-02-04").median())
    assert "Counts are falling" in page.texts
    assert f"infects about {r_now:.2f} others" in page.text
    assert page.text.index("is under 1%") < page.text.index("R-hat")
    with pytest.raises(ValueError, match="forecast is not of this model"):
        report(*normal_mean(np.ones(3)), forecast=closed)


@pytest.mark.slow
def test_a_stochastic_epidemic_with_exact_counts_has_nothing_to_replicate(report):
    priors = {"latent_period": 2.0, "infectious_period": 3.0}
    model = models.stochastic_seir(
        models.Tally([1, 1, 1]), population=50, kind="prevalence", priors=priors
    )
    # A path that agrees with the counts: the one case infects nobody, and stays ill.
    start = {"susceptible": 49, "infectious": 1}
    state = np.tile([start.get(entry, 0) for entry in model.coords["entry"]], (1, 500, 3, 1))
    posterior = {"r0": np.random.default_rng(5).lognormal(0.5, 0.2, (1, 500)), "state": state}
    verdict, page = report(model, result_of(model, posterior, dims={"state": ["day", "entry"]}))
    assert verdict.fits is None
    assert verdict.omissions[0].endswith("every replicate equals the data.")
    assert page.shows("from day 1 to day 10", "90% of r0")


@pytest.mark.slow
def test_a_nested_result_has_its_evidence_and_its_run(report):
    m, _ = normal_mean(np.array([1.2, 0.4, 2.1, 0.9]))
    result = pg.nested_sample(m, seed=1, progress=False)
    verdict, page = report(m, result)
    assert verdict.passed
    assert f"{result.log_evidence:.3f} ±" in page.text
    assert "do not come from Markov chains" in page.text
    assert page.shows("Live points")


@pytest.mark.slow
def test_hydra_is_not_imported():
    code = (
        "import sys, probgraph as pg; pg.write_report\n"
        "from probgraph.experiments.report import data_sections, posterior_sections\n"
        "from probgraph.experiments.report import sampler_section\n"
        "assert not {'hydra', 'omegaconf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
