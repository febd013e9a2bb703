import numpy as np
import pytest
from scipy.signal import lfilter

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results import convergence, diagnostics, inference_data


@pytest.mark.parametrize("shape", [(4, 1000), (2, 101), (3, 24)])
def test_the_diagnostics_are_those_of_arviz(shape):
    noise = np.random.default_rng(0).normal(size=shape)
    series = [lfilter([1], [1, -memory], noise) for memory in (-0.7, 0, 0.6, 0.98)]
    repeated, apart = noise.repeat(2, axis=1)[:, : shape[1]], noise + np.arange(shape[0])[:, None]
    nearly_tied = [np.where(noise < -2, -1e300, noise), np.exp(30 * noise)]
    draws = np.stack([*series, repeated, apart, np.round(noise), noise > 0.5, *nearly_tied])
    found = convergence.diagnose(draws)
    for name, values in found.items():
        np.testing.assert_allclose(
            values, inference_data.diagnostic(name, draws), 1e-9, err_msg=name
        )
    np.testing.assert_array_equal(convergence.bulk_ess(draws), found["ess_bulk"])


def problems(**posterior):
    return diagnostics.problems(inference_data.to_arviz({"posterior": posterior}))


def disagreeing(rng, shift=0.0, stretch=1.0):
    x = rng.normal(size=(4, 250))
    x[0] = shift + stretch * x[0]
    return x


def test_many_converged_scalars_give_no_warning():
    rng = np.random.default_rng(0)
    assert problems(x=rng.normal(size=(4, 500, 1000)), constant=np.ones((4, 500, 3))) == []


def test_antithetic_draws_give_no_warning():
    """As under NUTS, their distances from the median mix far more slowly than they do."""
    rng = np.random.default_rng(0)
    slow = lfilter([1], [1, -0.85], rng.normal(size=(4, 1050, 100)), axis=1)[:, 50:]
    x = slow * rng.choice([-1, 1], slow.shape)
    assert convergence.diagnose(np.moveaxis(x, -1, 0))["r_hat"].max() > 1.012
    assert problems(x=x) == []


@pytest.mark.parametrize("fault", [{"shift": 0.7}, {"stretch": 2.0}])
def test_neither_copies_nor_healthy_scalars_hide_a_disagreement(fault):
    rng = np.random.default_rng(0)
    slow = lfilter([1], [1, -0.98], rng.normal(size=(4, 250)))
    many = rng.normal(size=(4, 250, 30, 30))
    many[..., 17, 4] = x = disagreeing(rng, **fault)
    r_hat = inference_data.diagnostic("r_hat", x[None]).item()
    assert 1.032 < r_hat < 1.076
    text = problems(copies=slow[..., None] * np.arange(1, 41), many=many, x=x)[0]
    assert f"x ({r_hat:.3f})" in text
    assert f"many[17, 4] ({r_hat:.3f}" in text
    assert "the worst of 40 entries" in text


def test_every_variable_at_fault_is_named():
    rng = np.random.default_rng(0)
    posterior = {f"v{i}": disagreeing(rng, 3) for i in range(20)}
    posterior["v0"][1, 5] = np.inf
    posterior["v1"] = posterior["v1"] > 1.5
    posterior["v2"] = np.arange(4)[:, None].repeat(250, axis=1)  # R-hat is infinite
    undefined, *texts = problems(**posterior, nan=np.full((4, 250), np.nan))
    assert undefined == "Some draws of nan are NaN."
    assert [all(f" {name} (" in text for name in posterior) for text in texts] == [True, True]


def test_one_separated_chain_among_hundreds_is_detected():
    x = np.random.default_rng(0).normal(size=(1024, 20))
    assert problems(x=x) == []
    x[777] += 30
    assert "stay far from all the others in x" in problems(x=x)[0]


def test_chains_with_low_log_density_are_named():
    lp = np.random.default_rng(0).normal(size=(4, 100)) - [[500], [0], [900], [700]]
    groups = {"posterior": {"x": lp}, "sample_stats": {"lp": lp}}
    text = diagnostics.problems(inference_data.to_arviz(groups))[0]
    assert "Chains 0, 2 and 3 stayed 500 or more below chain 1" in text


@pytest.mark.slow
def test_a_deterministic_does_not_hide_a_rare_mode(monkeypatch):
    """Warm-up's search for modes is off, since its jumps would leave nothing to warn of."""
    monkeypatch.setattr("probgraph.inference.mcmc.warmup.MIN_SEARCH_BUDGET", 10**6)
    m = pg.Model()
    a = m.latent("a", dist.Mixture(dist.Categorical([0.5, 0.5]), dist.Normal([0, 3.6], 1)))
    m.deterministic("multiples", a * np.linspace(1, 2, 40))
    m.latent("x", dist.Mixture(dist.Categorical([0.93, 0.07]), dist.Normal([0, 6], 1)))
    m.deterministic("constant", 0 * a)
    for seed in range(3):
        for var_names in None, ["constant"]:
            with pytest.warns(pg.SamplingWarning) as caught:
                idata = pg.sample(m, seed=seed, var_names=var_names, progress=False)
            texts = [str(each.message) for each in caught]
            assert any(" x (" in text for text in texts)
            assert not any("never moved" in text for text in texts)
            assert diagnostics.problems(idata) == texts  # as the report reads them
