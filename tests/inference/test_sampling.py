import _thread
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from benchmarks.nuts.posteriors import Moments, faults
from probgraph import distributions as dist
from probgraph.inference.mcmc.backends.threads import HamiltonianChain

pytestmark = pytest.mark.filterwarnings("error::probgraph.SamplingWarning")
ROOT = Path(__file__).parents[2]
X, Y = np.array([1.0, 2.0, 4.0]), np.array([1.2, 1.9, 4.4])


def sample(model, **options):
    return pg.sample(model, **{"seed": 1, "progress": False} | options)


def unchecked(model, **options):
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        return sample(model, **options)


def draws_of(idata):
    return {name: x.values for name, x in idata["posterior"].data_vars.items()}


def line():
    m = pg.Model(coords={"town": ["Ely", "Rye", "Hay"]})
    slope = m.latent("slope", dist.Normal(0, 2))
    mean = m.deterministic("mean", slope * m.data("x", X, dims="town"), dims="town")
    m.observe("y", dist.Normal(mean, 0.5), Y, dims="town")
    return m


def normals(size):
    m = pg.Model()
    m.latent("x", dist.Normal(0, 1), shape=size)
    return m


def test_the_result_has_arvizs_groups_and_the_exact_posterior():
    idata = sample(line(), log_likelihood=True)
    precision = 1 / 4 + X @ X / 0.25
    exact = Moments(X @ Y / 0.25 / precision, precision**-0.5)
    draws = draws_of(idata)
    assert faults(draws, {"slope": exact}) == []
    np.testing.assert_allclose(draws["mean"], draws["slope"][..., None] * X)
    assert idata["posterior"]["mean"].dims == ("chain", "draw", "town")
    assert idata["observed_data"]["y"].sel(town="Hay") == 4.4
    assert idata["constant_data"]["x"].sel(town="Rye") == 2

    pointwise = stats.norm(draws["mean"], 0.5).logpdf(Y)
    np.testing.assert_allclose(idata["log_likelihood"]["y"], pointwise)
    joint = pointwise.sum(-1) + stats.norm(0, 2).logpdf(draws["slope"])
    np.testing.assert_allclose(idata["sample_stats"]["lp"], joint)
    names = {"diverging", "energy", "acceptance_rate", "step_size", "n_steps", "tree_depth"}
    assert names <= set(idata["sample_stats"].data_vars)


def test_arviz_takes_the_result_as_it_is(tmp_path):
    import arviz as az

    idata = sample(line(), log_likelihood=True, var_names=["slope"])
    idata.to_netcdf(str(tmp_path / "fit.nc"), engine="h5netcdf")
    for each in idata, az.from_netcdf(tmp_path / "fit.nc"):
        table, ours = az.summary(each, round_to="none"), pg.summary(idata)
        for column in "mean", "sd", "ess_bulk", "r_hat":
            assert table.loc["slope", column] == pytest.approx(ours.loc["slope", column], 1e-3)
    assert list(draws_of(idata)) == ["slope"]


@pytest.mark.slow(optimised=False)
def test_constrained_latents_have_their_priors_moments():
    m = pg.Model()
    m.latent("gamma", dist.Gamma(3, 2))
    m.latent("beta", dist.Beta(2, 5))
    m.latent("cut", dist.TruncatedNormal(1, 2, low=0, high=3))
    m.latent("sorted", dist.Uniform(0, 1), shape=2, support=dist.constraints.ordered_vector)
    m.latent("shares", dist.Flat(), shape=3, support=dist.constraints.simplex)
    exact = {
        "gamma": stats.gamma(3, scale=0.5),
        "beta": stats.beta(2, 5),
        "cut": stats.truncnorm(-0.5, 1, 1, 2),
        "sorted[1]": stats.beta(1, 2),
        "sorted[2]": stats.beta(2, 1),
        "shares[3]": stats.beta(1, 2),
    }
    moments = {name: Moments(x.mean(), x.std()) for name, x in exact.items()}
    assert faults(draws_of(sample(m, draws=4000, target_accept=0.9)), moments) == []


def test_the_seed_alone_fixes_the_draws():
    runs = [sample(normals(40), threads=threads) for threads in (1, 2, 4)]
    for other in runs[1:]:
        np.testing.assert_array_equal(draws_of(other)["x"], draws_of(runs[0])["x"])
    fresh = sample(normals(40), seed=None, draws=2000)
    again = sample(normals(40), seed=int(fresh.attrs["seed"]))
    np.testing.assert_array_equal(draws_of(fresh)["x"][:, :1000], draws_of(again)["x"])
    assert not np.array_equal(draws_of(again)["x"], draws_of(runs[0])["x"])


@pytest.mark.parametrize(("step_size", "most_steps"), [(0.42, 15), (0.1, 63)])
def test_no_u_turn_is_missed_in_a_periodic_orbit(step_size, most_steps):
    idata = unchecked(normals(200), metric="unit", step_size=step_size, warmup=100, draws=300)
    assert idata["sample_stats"]["n_steps"].max() <= most_steps


def test_each_chain_begins_where_it_is_told():
    m = pg.Model()
    m.latent("x", dist.Uniform(0, m.latent("top", dist.Exponential(0.1))))
    init = [{"top": 10, "x": 9}, {"top": 2, "x": 0.5}]
    idata = unchecked(m, init=init, chains=2, warmup=0, draws=1, step_size=1e-9, max_tree_depth=1)
    for name, values in draws_of(idata).items():
        np.testing.assert_allclose(values[:, 0], [start[name] for start in init], 1e-6)


def test_a_start_is_searched_for_far_from_the_prior():
    m = pg.Model()
    m.observe("y", dist.Uniform(0, m.latent("top", dist.Exponential(1))), [30.0])
    assert draws_of(unchecked(m, draws=20))["top"].min() >= 30


def cone():
    m = pg.Model()
    m.factor("cone", -pg.sqrt(pg.sum(m.latent("x", dist.Flat(), shape=2) ** 2)))
    return m


def impossible():
    m = pg.Model()
    m.observe("y", dist.Normal(0, -m.latent("s", dist.HalfNormal(1))), 1.0)
    return m


def discrete():
    m = line()
    m.latent("count", dist.Poisson(3))
    return m


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (cone, {"init": {"x": [0, 0]}}, "the gradient of the log density of factor 'cone'"),
        (impossible, {}, "observed 'y' is -inf .*scale must be a positive number"),
        (impossible, {"init": {"s": -1}}, "init for latent 's'"),
        (discrete, {}, "Latent 'count': It is discrete"),
        (pg.Model, {}, "no continuous latent"),
        (line, {"init": {"slop": 1}}, "no latent named 'slop'"),
        (line, {"init": [{}]}, "1 starts, but there are 4 chains"),
        (line, {"var_names": ["y"]}, "var_names"),
        (line, {"tune": 5}, "warmup="),
        (line, {"random_seed": 5}, "seed="),
        (line, {"num_samples": 5}, "draws="),
        (line, {"chians": 5}, "chains="),
        (line, {"target_accept": 1}, "target_accept"),
        (line, {"sampler": "gibbs"}, "sampler must be one of .*numpyro"),
        (line, {"sampler": "numpyro", "checkpoint": "run.npz"}, "checkpoint has no meaning"),
    ],
)
def test_what_cannot_be_sampled_is_refused_with_the_reason(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample(model(), **options)


def two_modes():
    m = pg.Model()
    x = m.latent("x", dist.Flat())
    m.factor("modes", pg.logaddexp(-0.5 * (x - 20) ** 2, -0.5 * (x + 20) ** 2))
    return m


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (line, {"step_size": 2.0, "metric": "unit"}, "divergence"),
        (line, {"step_size": 1e3, "warmup": 0}, "never moved"),
        (line, {"draws": 50}, "effective sample size is below"),
        (two_modes, {"init": [{"x": 20}, {"x": -20}] * 2, "warmup": 50}, "R-hat is high for x"),
    ],
)
def test_a_bad_fit_is_warned_about(model, options, message):
    with pytest.warns(pg.SamplingWarning) as caught:
        sample(model(), **options)
    assert any(message in str(warning.message) for warning in caught)
    assert {warning.filename for warning in caught} == {__file__}


def test_no_ess_is_claimed_for_stuck_chains():
    assert pg.summary(unchecked(line(), step_size=1e3, warmup=0))["ess_bulk"].isna().all()


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_returns_the_draws_so_far(monkeypatch, threads):
    run, pressed = HamiltonianChain.run, []

    def interrupting(chain, draws, plan):
        for count in run(chain, draws, plan):
            if count > 5000 and not pressed:
                pressed.append(_thread.interrupt_main())
            yield count

    monkeypatch.setattr(HamiltonianChain, "run", interrupting)
    with pytest.warns(pg.SamplingWarning, match="Interrupted"):
        kept = draws_of(sample(line(), draws=1_000_000, threads=threads))["slope"]
    assert 1000 < kept.shape[1] < 1_000_000
    np.testing.assert_array_equal(kept, draws_of(sample(line(), draws=kept.shape[1]))["slope"])


def test_progress_is_shown_unless_declined(capsys):
    sample(line())
    assert capsys.readouterr().err == ""
    sample(line(), progress=True)
    assert "4000/4000" in capsys.readouterr().err


def in_fresh_process(code):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    environment.pop("XLA_FLAGS", None)
    process = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_the_chunk_compiles_to_one_kernel():
    text = in_fresh_process("""
from probgraph import models
from probgraph.inference.mcmc.kernels.chunk import HamiltonianKernel
from probgraph.inference.target import target_of
from probgraph.ppl.density.joint import Density
model = models.seir([3, 8, 26, 76, 225, 298], population=763, kind="prevalence")
print(HamiltonianKernel(target_of(Density(model)), 10, "auto").run.as_text())
""")
    entry = text[text.index("\nENTRY") :]
    assert " while(" in text
    assert " while(" not in entry
    assert entry.count("xla_cpu_small_call") == 1


def test_importing_changes_nothing_and_loads_nothing_heavy():
    output = in_fresh_process("""
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import probgraph
print(before == (dict(jax.config.values), dict(os.environ)))
heavy = {"arviz", "arviz_stats", "numpyro", "hydra", "matplotlib", "xarray", "jax.extend"}
print(heavy & set(sys.modules))
""")
    assert output.split() == ["True", "set()"]
