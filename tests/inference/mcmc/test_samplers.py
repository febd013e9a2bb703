"""Static HMC and slice sampling, behind `pg.sample`."""

import itertools
import warnings

import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from benchmarks.nuts.posteriors import Moments, faults
from probgraph import distributions as dist
from probgraph.inference.mcmc.backends import threads

pytestmark = pytest.mark.filterwarnings("error::probgraph.SamplingWarning")
either = pytest.mark.parametrize("sampler", ["hmc", "slice"])
SCALES, Y = np.array([1e-3, 1.0, 1e3]), np.array([0.3, 1.9, 1.1, 0.8])


def sample(model, sampler, **options):
    return pg.sample(model, sampler=sampler, **{"seed": 1, "progress": False} | options)


def unchecked(model, sampler, **options):
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        return sample(model, sampler, **options)


def draws_of(idata):
    return {name: x.values for name, x in idata["posterior"].data_vars.items()}


def awkward():
    """Correlations of 0.99, scales a million apart, and a skewed latent."""
    m = pg.Model()
    covariance = (0.99 + 0.01 * np.eye(3)) * np.outer(SCALES, SCALES)
    m.latent("x", dist.MultivariateNormal(SCALES, covariance_matrix=covariance))
    m.latent("rate", dist.Gamma(3, 2))
    return m


def black_box(function):
    m = pg.Model()
    m.factor("y", pg.wrap_numpy(function)(m.latent("mu", dist.Normal(0, 1))))
    return m


def likelihood(mu):
    return -0.5 * np.sum((Y - mu) ** 2)


@pytest.mark.quick_for("hmc")
@either
def test_the_posterior_is_exact(sampler):
    idata = sample(awkward(), sampler, draws=5000)
    draws = draws_of(idata)
    exact = {f"x[{i}]": Moments(scale, scale) for i, scale in enumerate(SCALES, 1)}
    exact["rate"] = Moments(1.5, 0.75**0.5)
    assert faults(draws, exact) == []
    assert stats.kstest(draws["rate"][:, ::10].ravel(), stats.gamma(3, 0, 0.5).cdf).pvalue > 1e-3
    assert idata.attrs["sampler"] == sampler
    assert idata.attrs["metric"] in ("dense", "low_rank")
    last = {name: x[0, -1] for name, x in draws.items()}
    with_jacobian = awkward().log_density(last) + np.log(last["rate"])
    np.testing.assert_allclose(idata["sample_stats"]["lp"][0, -1], with_jacobian)


@either
def test_draws_depend_on_the_seed_but_not_on_threads_or_chunks(sampler, monkeypatch):
    first = draws_of(unchecked(awkward(), sampler, draws=20, warmup=40))["x"]
    other = draws_of(unchecked(awkward(), sampler, draws=20, warmup=40, seed=2))["x"]
    monkeypatch.setattr(threads, "CHUNK_SECONDS", 0.0)
    again = draws_of(unchecked(awkward(), sampler, draws=20, warmup=40, threads=1))["x"]
    np.testing.assert_array_equal(first, again)
    assert not np.isin(first, other).any()


@either
def test_target_ess_extends_the_run(sampler):
    idata = unchecked(awkward(), sampler, draws=50, target_ess=1000)
    assert pg.summary(idata)["ess_bulk"].min() >= 1000


def test_hmc_corrects_a_coarse_fixed_trajectory():
    m = pg.Model()
    m.latent("x", dist.Normal(0, 1))
    # Without the Metropolis test, this step would give a standard deviation of 1.5.
    idata = sample(m, "hmc", leapfrog_steps=3, step_size=1.5, metric="unit", draws=5000)
    assert faults(draws_of(idata), {"x": Moments(0.0, 1.0)}) == []
    assert np.all(idata["sample_stats"]["n_steps"] == 3)


def test_slices_respect_jumps_and_walls():
    m = pg.Model()
    x = m.latent("x", dist.Flat())
    m.factor("steps", pg.where(pg.abs(x) > 1, -np.inf, pg.where(x > 0, np.log(3), 0.0)))
    exact = Moments(0.25, (1 / 3 - 1 / 16) ** 0.5)
    assert faults(draws_of(sample(m, "slice", draws=5000)), {"x": exact}) == []


def test_a_numpy_likelihood_needs_no_gradient():
    idata = sample(black_box(likelihood), "slice", draws=400, chains=2)
    assert faults(draws_of(idata), {"mu": Moments(Y.sum() / 5, 5**-0.5)}) == []


@pytest.mark.parametrize("sampler", ["nuts", "hmc"])
def test_a_missing_gradient_names_the_sampler_that_needs_none(sampler):
    with pytest.raises(NotImplementedError, match=r'sampler="slice".*likelihood has no derivative'):
        sample(black_box(likelihood), sampler)


def failing_after(calls, error):
    count = itertools.count()

    def function(mu):
        if next(count) == calls:
            raise error
        return likelihood(mu)

    return black_box(function)


@pytest.mark.parametrize("calls", [0, 50])
def test_the_users_own_exception_reaches_them(calls):
    with pytest.raises(LookupError, match=r"^no such table$"):
        sample(failing_after(calls, LookupError("no such table")), "slice")


def test_ctrl_c_inside_a_numpy_function_returns_the_draws_so_far():
    model = failing_after(300, KeyboardInterrupt())
    with pytest.warns(pg.SamplingWarning) as caught:
        idata = sample(model, "slice", warmup=0, chains=1)
    assert "Interrupted" in str(caught[0].message)
    assert 0 < idata["posterior"].sizes["draw"] < 300


def test_a_slice_sampler_with_no_start_names_the_term():
    with pytest.raises(ValueError, match=r"finite log density in.*'y' is nan"):
        sample(black_box(lambda mu: np.nan), "slice")


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        ("nuts", {"leapfrog_steps": 5}),
        ("hmc", {"leapfrog_steps": 0}),
        ("slice", {"step_size": 0.1}),
        ("slice", {"target_accept": 0.9}),
        ("slice", {"metric": "low_rank"}),
    ],
)
def test_options_that_do_not_apply_are_refused(sampler, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sample(awkward(), sampler, **options)
