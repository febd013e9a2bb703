import numpy as np
import pytest
from scipy import special, stats

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import problems, runs
from benchmarks.gpu.report import report

GPU = {"platform": "gpu", "kind": "a card", "jax": "1"}


def fake_run(sampler, rate, faults=()):
    key = runs.Key(sampler, "logistic", "float32", "full", 1)
    figures = {"compile_time": 1, "sampling_time": 1, "ess": rate, "ess_per_second": rate}
    return key._asdict() | figures | {"faults": faults}


def test_the_lead_is_over_the_best_peer_that_was_right():
    found = [fake_run("probgraph-nuts", 20), fake_run("probgraph-chees", 40)]
    found += [fake_run("numpyro-diagonal", 10), fake_run("numpyro-dense", 99, ["beta is off"])]
    text = report(found, GPU, "full")
    assert "probgraph-nuts | 2.00 (numpyro-diagonal) | missed" in text
    assert "probgraph-chees | 4.00 (numpyro-diagonal) | met" in text
    assert "Left out: numpyro-dense on logistic in float32, seed 1: beta is off" in text
    assert "| met" not in report(found, GPU, "small")


def test_the_full_sizes_are_refused_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(runs, "device", lambda: GPU | {"platform": "cpu"})
    with pytest.raises(SystemExit):
        command.main(["--samplers", "probgraph-nuts"])
    assert "--small" in capsys.readouterr().err


def grid_moments(log_density, values):
    weights = special.softmax(log_density)
    mean = np.sum(weights * values)
    return mean, np.sqrt(np.sum(weights * (values - mean) ** 2))


def test_the_logistic_reference_matches_a_grid():
    data = problems.simulate("logistic", problems.Size(1, 200, 2))
    beta = np.stack(np.meshgrid(*[np.linspace(-3, 3, 121)] * 2), -1)
    log_density = special.log_expit((2 * data["y"] - 1) * (beta @ data["x"].T)).sum(-1)
    mean, sd = grid_moments(log_density - (beta**2).sum(-1) / 2, beta[..., 1])
    found = problems.reference("logistic", data)["beta[2]"]
    assert abs(found.mean - mean) < 4 * found.mcse_mean
    assert abs(found.sd - sd) < 4 * found.mcse_sd


def test_the_hierarchical_reference_matches_a_grid():
    data = problems.simulate("hierarchical", problems.Size(1, 5))
    mu, tau = np.meshgrid(np.linspace(-12, 12, 200), np.arange(0.025, 12, 0.05))
    scale = np.hypot(tau[..., None], data["sigma"])
    log_density = stats.norm.logpdf(data["y"], mu[..., None], scale).sum(-1)
    log_density += stats.norm.logpdf(mu, 0, 5) + stats.halfnorm.logpdf(tau, 0, 2)
    found = problems.reference("hierarchical", data)
    for name, values in ("mu", mu), ("tau", tau):
        assert found[name][:2] == pytest.approx(grid_moments(log_density, values), rel=1e-3)


@pytest.mark.long
def test_the_small_suite_runs_and_is_right(capsys):
    pytest.importorskip("numpyro")
    assert command.main(["--small", "--dtypes", "float32"]) == 0
    assert capsys.readouterr().out.count("(numpyro-") == 4
