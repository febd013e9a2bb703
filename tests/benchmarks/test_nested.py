import numpy as np
import pytest

from benchmarks.nested import __main__ as command
from benchmarks.nested.accuracy import honesty
from benchmarks.nested.problems import CASES
from benchmarks.nested.report import report
from benchmarks.nested.runs import Record


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.size == 2])
def test_the_exact_values_agree_with_quadrature(name):
    case, axis = CASES[name], (np.arange(1000) + 0.5) / 1000
    values = case.log_likelihood(np, case.from_cube(np.stack(np.meshgrid(axis, axis), -1)))
    assert np.log(np.exp(values).mean()) == pytest.approx(case.log_evidence, abs=1e-5)


def test_honesty_fails_for_bias_and_for_wrong_errors():
    noise, errors = np.random.default_rng(0).standard_normal(50), np.ones(50)
    assert honesty(noise, errors, 0.0).holds
    assert not honesty(noise + 1, errors, 0.0).holds
    assert not honesty(noise, 2 * errors, 0.0).holds


def test_the_report_measures_errors_and_credits_a_peer_that_was_cut_off():
    def run(sampler, seed, miss, **more):
        figures = {"log_evidence": CASES["eggbox"].log_evidence + miss, "error": 0.1, "calls": 100}
        return {"sampler": sampler, "problem": "eggbox", "seed": seed} | figures | more

    runs = [run("probgraph", seed, 0.01, seconds=2.0) for seed in range(3)]
    runs += [run("dynesty", 0, 5.0, seconds=10.0)]
    runs += [{"sampler": "nautilus", "problem": "eggbox", "seed": 0, "limit": 60}]
    text = report(runs, ["eggbox"])
    assert "| dynesty | 5.0 (1 of 1) | 500.0 (1 of 1) | 100.0 (1 of 1) |" in text
    assert "| The best on each problem | 5.0 (1 of 1) | 30.0 (1 of 1) | 100.0 (1 of 1) |" in text


@pytest.mark.slow
def test_the_command_runs_and_resumes(tmp_path, capsys):
    path = tmp_path / "runs.jsonl"
    arguments = f"--problems shells-2 --samplers probgraph --seeds 1 --record {path}".split()
    command.main(arguments)
    command.main(arguments)
    assert capsys.readouterr().err.count("shells-2 with probgraph") == 1
    (run,) = Record(path).runs.values()
    assert run["log_evidence"] == pytest.approx(
        CASES["shells-2"].log_evidence, abs=4 * run["error"]
    )
