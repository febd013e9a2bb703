import os

import numpy as np
import pytest
from scipy import signal, special

from benchmarks.nuts import __main__ as command
from benchmarks.nuts import posteriors, rule, with_probgraph
from benchmarks.nuts.hard.references import quadrature, stored
from benchmarks.nuts.hard.report import ratios, report
from benchmarks.nuts.runs import is_complete, measure, missing_packages

HARD = posteriors.SUITES["hard"]
NORMAL = ["radon_slopes", "pilots", "uk_drivers", pytest.param("insteval", marks=pytest.mark.long)]

needs_data = pytest.mark.skipif(
    not (os.environ.get("POSTERIORDB") and os.environ.get("LME4")),
    reason="POSTERIORDB and LME4 are not both set",
)


def near_the_posterior(posterior, rng):
    point = {}
    for name, entries in stored.load(posterior).items():
        x = entries["centre"] + 0.1 * entries["width"] * rng.normal(size=entries.shape)
        point[name] = np.exp(x, dtype=float) if entries["log"].all() else np.asarray(x, float)
    return point


def numpyro_density(posterior, data):
    numpyro = pytest.importorskip("numpyro")
    import jax

    from benchmarks.nuts.with_numpyro import model_of

    @jax.enable_x64(True)
    def density(point):
        return float(numpyro.infer.util.log_density(model_of(posterior), (data,), {}, point)[0])

    return density


def pymc_density(posterior, data):
    pm = pytest.importorskip("pymc")
    from pymc.model.transform.conditioning import remove_value_transforms

    from benchmarks.nuts.hard import with_nutpie

    with pm.Model() as model:
        getattr(with_nutpie, posterior)(data)
    return remove_value_transforms(model).compile_logp(mode="FAST_COMPILE")


def stan_density(posterior, data):
    pytest.importorskip("stanli")
    from benchmarks.nuts.with_stan import build

    model = build(posterior, data)

    def density(point):
        """Stan's is of the unconstrained point, so its Jacobian is found and taken out."""
        position, log_jacobian = model.unconstrain(point), 0.0
        for name, entries in stored.load(posterior).items():
            if entries["log"].all():
                moved = model.unconstrain(point | {name: point[name] * (1 + 1e-7)}) - position
                log_jacobian += np.log(1e-7 * point[name]).sum() - np.log(moved[moved != 0]).sum()
        return model.log_prob_grad(position)[0] - log_jacobian

    return density


@pytest.mark.long
@needs_data
@pytest.mark.parametrize("density_of", [numpyro_density, pymc_density, stan_density])
@pytest.mark.parametrize("posterior", HARD)
def test_each_peer_is_given_the_same_density(posterior, density_of):
    data, rng = posteriors.load_data(posterior), np.random.default_rng(0)
    theirs, ours = density_of(posterior, data), with_probgraph.model_of(posterior)(data)
    points = [near_the_posterior(posterior, rng) for _ in range(3)]
    expected = np.diff([ours.log_density(point) for point in points])
    assert np.diff([theirs(point) for point in points]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow(optimised=False)
@needs_data
@pytest.mark.parametrize("posterior", NORMAL)
def test_the_conditional_mean_of_the_quadrature_is_the_models_mode(posterior):
    data = posteriors.load_data(posterior)
    model = with_probgraph.model_of(posterior)(data)
    conditional = quadrature.Conditional(getattr(quadrature, posterior)(data), data["y"])
    point = near_the_posterior(posterior, np.random.default_rng(0))
    mean, sd = conditional(np.log([point[name] for name in conditional.priors]))[1]()

    def joint(x):
        effects = {k: x[at].reshape(point[k].shape) for k, at in conditional.columns.items()}
        return model.log_density(point | effects)

    step = sd * np.random.default_rng(1).normal(size=len(sd))
    assert joint(mean + step) == pytest.approx(joint(mean - step), abs=1e-4)
    assert joint(mean + step) < joint(mean) - 1


@pytest.mark.long
@needs_data
@pytest.mark.parametrize("posterior", HARD)
def test_posterior_matches_the_reference(posterior):
    fit = with_probgraph.fit(posterior, posteriors.load_data(posterior), seed=1)
    assert posteriors.faults_of(posterior, fit.draws) == []


def test_the_map_has_its_known_values():
    reference = stored.load("nyc_bym2")
    assert reference["beta0"]["centre"] == pytest.approx(-6.612, abs=0.003)
    assert np.exp(reference["sigma"]["centre"]) == pytest.approx(1.185, abs=0.005)
    assert np.exp(reference["rho"]["centre"]) == pytest.approx(0.544, abs=0.005)


@pytest.mark.long
def test_the_gibbs_sampler_agrees_with_importance_sampling_on_a_small_horseshoe():
    pytest.importorskip("numba")
    from benchmarks.nuts.hard.references import horseshoe

    rng, count = np.random.default_rng(0), 500_000
    x = rng.normal(size=(14, 1)) + 0.6 * rng.normal(size=(14, 5))
    y = (x[:, 0] > 0).astype(int)
    draws = horseshoe.sample({"X": x, "y": y, "scale_global": 0.05}, 2, 2500, rng)

    beta0, z = 5 * rng.normal(size=(count, 1)), rng.normal(size=(count, 5))
    local, tau = abs(rng.standard_cauchy((count, 5))), abs(0.1 * rng.standard_cauchy((count, 1)))
    c2 = 4 * 50 / rng.gamma(50, size=(count, 1))
    logits = beta0 + z * tau * np.sqrt(c2 * local**2 / (c2 + tau**2 * local**2)) @ x.T
    weights = special.softmax(special.log_expit((2 * y - 1) * logits).sum(axis=1))
    expected = {}
    for name, values in {"beta0": beta0, "z": z, "l": np.log(local), "tau": np.log(tau)}.items():
        for i, column in enumerate(values.T, 1):
            mean = weights @ column
            squares = (column - mean) ** 2
            sd = np.sqrt(weights @ squares)
            errors = np.sqrt([weights**2 @ squares, weights**2 @ (squares - sd**2) ** 2])
            label = f"{name}[{i}]" if values.shape[1] > 1 else name
            expected[label] = rule.Moments(mean, sd, errors[0], errors[1] / (2 * sd))
    logs = {name: np.log(draws[name]) for name in ("l", "tau")}
    assert rule.faults(draws | logs, expected) == []


def correlated_normals(rng, draws, count):
    """Chains in which two draws are worth one."""
    noise = rng.normal(size=(4, draws + 20, count))
    return signal.lfilter([np.sqrt(8 / 9)], [1, -1 / 3], noise, axis=1)[:, 20:]


@pytest.mark.slow(optimised=False)
def test_monte_carlo_errors_equal_arviz():
    arviz = pytest.importorskip("arviz_stats.base").array_stats
    x = correlated_normals(np.random.default_rng(0), 501, 1)[..., 0]
    for draws in x, np.exp(x), x.cumsum(axis=1):
        expected = [float(arviz.mcse(draws, method=method)) for method in ("mean", "sd")]
        assert rule.moments(draws)[2:] == pytest.approx(expected, rel=0.002)


@pytest.mark.slow(optimised=False)
def test_the_rule_is_sound_for_many_scalars_with_no_moments():
    rng = np.random.default_rng(0)

    def cauchy():
        x = correlated_normals(rng, 1000, 600) / correlated_normals(rng, 1000, 600)
        return {"signed": x, "positive": abs(x)}

    def faults(draws):
        rescaled = {name: stored.rescale(x, reference[name]) for name, x in draws.items()}
        return rule.faults(rescaled, stored.expected_moments(reference))

    reference, draws = stored.from_draws(cauchy()), cauchy()
    draws["positive"][..., 6] *= 1.5
    draws["signed"][..., 2] *= 2
    assert [fault.split()[:3] for fault in faults(draws)] == [
        ["signed[3]", "has", "sd"],
        ["positive[7]", "has", "mean"],
    ]


def fake_run(posterior, sampler, rate=None, faults=(), warnings=(), **more):
    names = {"posterior": posterior, "sampler": sampler, "seed": 1, "chains": 4}
    figures = {"bulk_per_second": rate} if rate else {}
    return names | {"faults": faults, "warnings": warnings} | figures | more


def test_the_report_favours_peers_that_are_wrong_or_stopped():
    stopped = {"faults": ["passed the limit"], "max_bulk_per_second": 50}
    cold = {"total_time": 12, "peak_megabytes": 1500, "ess_bulk": 900}
    runs = [
        fake_run("insteval", "probgraph", 200, **cold),
        fake_run("insteval", "earlier", 2),
        fake_run("insteval", "nutpie-diagonal", **stopped),
        fake_run("lsat", "probgraph", 1000, warnings=["3 divergences"]),
        fake_run("lsat", "earlier", 1000),
        fake_run("lsat", "nutpie-diagonal", 5),
        fake_run("lsat", "stan-diagonal", 10, ["beta has R-hat 1.2"]),
        fake_run("lsat", "numpyro-diagonal", **stopped),
        fake_run("pilots", "probgraph", 1e6, ["mu_a has mean 3"]),
        fake_run("pilots", "stan-diagonal", 1),
    ]
    text = report(runs)
    assert "commit | 10 times in geometric mean (2 of 3); worst 1.0 (lsat) |" in text
    assert "peer | > 7.4 times in geometric mean (3 of 3); worst 1.0 (pilots) |" in text
    assert "at the defaults | 1 of 3," in text
    assert "| 12.0 s and 1.50 GB, for an ESS of 900 |" in text
    assert "| lsat | 1.0 | 100 | stan-diagonal† | 20 |" in text
    assert "- probgraph on lsat, seed 1: 3 divergences" in text
    assert ratios(runs)["Over the best peer"] == {"insteval": 4, "lsat": 100, "pilots": 1}


def test_a_stopped_run_is_repeated_only_under_a_longer_limit():
    run = measure(("probgraph", "pilots", 1), time_limit=0.01)
    assert is_complete(run, 0.01, warm=False, second_run=False)
    assert not is_complete(run, 60, warm=False, second_run=False)


@pytest.mark.slow(optimised=False)
def test_the_earlier_sampler_comes_from_its_checkout(tmp_path):
    (tmp_path / "probgraph").mkdir()
    (tmp_path / "probgraph/__init__.py").write_text("raise SystemExit(7)")
    run = measure(("earlier", "sir", 1), time_limit=60, earlier=tmp_path)
    assert run["faults"] == ["exited with status 7"]


@pytest.mark.long
@needs_data
def test_a_peer_that_is_stopped_gets_a_bound_on_its_rate():
    if missing_packages("stan-diagonal"):
        pytest.skip("stanli is not installed")
    run = measure(("stan-diagonal", "election88", 1), time_limit=5, peer_chains=2)
    assert run["max_bulk_per_second"] > 2000 / 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suite", "hard", "--posteriors", "kidiq"], "The suite hard has no kidiq"),
        (["--samplers", "stan-dense"], "The suite small has no stan-dense"),
        (["--samplers", "earlier"], "--earlier must name a checkout"),
    ],
)
def test_a_choice_that_cannot_be_run_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
