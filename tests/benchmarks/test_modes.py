import numpy as np
import pytest
from scipy import stats

from benchmarks.modes import __main__ as command
from benchmarks.modes.family import HIGH, LOW, MIN_WEIGHT, mixture
from benchmarks.modes.report import judge, report
from benchmarks.modes.samplers import from_draws
from benchmarks.nested.runs import Record


@pytest.mark.parametrize("seed", [0, 7, 12, 19])
def test_the_masses_and_the_evidence_agree_with_quadrature(seed):
    problem = mixture(seed)
    count = {1: 4000, 2: 500}[problem.size]
    axes = np.meshgrid(*[(np.arange(count) + 0.5) / count] * problem.size)
    points = problem.from_cube(np.stack(axes, -1).reshape(-1, problem.size))
    likelihoods = np.exp(problem.components().log_likelihood(np, points))
    assert np.log(likelihoods.mean()) == pytest.approx(problem.log_evidence, abs=1e-3)
    masses = np.bincount(problem.assign(points), likelihoods) / likelihoods.sum()
    np.testing.assert_allclose(masses, problem.weights, atol=1e-3)


def test_a_problem_is_as_described_and_its_model_has_that_density():
    problem, rng = mixture(14), np.random.default_rng(0)
    assert (problem.shape, problem.size) == ("skewed", 5)
    assert problem.weights.min() >= MIN_WEIGHT
    draws = problem.draw(1, 20_000, rng)
    assert ((draws > LOW) & (draws < HIGH)).all()
    assert (problem.assign(draws) == 1).all()
    skewness = np.abs(stats.skew(draws @ np.linalg.inv(problem.factors[1]).T))
    assert ((skewness > 0.4) & (skewness < 1.2)).all()
    expected = problem.components().log_likelihood(np, draws[0]) + problem.log_evidence
    assert problem.model().log_density({"x": draws[0]}) == pytest.approx(expected)


def test_runs_are_judged_among_the_modes_that_they_saw():
    problem, rng = mixture(1), np.random.default_rng(0)

    def run(weights, warned=False):
        modes = rng.choice(3, (4, 1000), p=np.divide(weights, sum(weights)))
        figures = from_draws(problem, problem.centres[modes])
        return {"sampler": "nuts", "seed": 1, "warned": warned} | figures

    right, blind = run(problem.weights), run(problem.weights * [1, 1, 0])
    silent, loud = run([1, 1, 1]), run([1, 1, 1], warned=True)
    verdicts = [judge(each, problem) for each in (right, blind, silent)]
    assert [(x.has_unseen, x.is_wrong) for x in verdicts] == [(0, 0), (1, 0), (0, 1)]
    capped = {"sampler": "nuts", "seed": 1, "capped": 10}
    assert "| nuts | 4 of 5 | 25% | 50% | 25% | 25% |" in report(
        [right, blind, silent, loud, capped]
    )


@pytest.mark.slow
@pytest.mark.long_for("tempering", "nested", "numpyro")
@pytest.mark.parametrize("sampler", ["nuts", "tempering", "nested", "numpyro"])
def test_the_command_runs_and_resumes(sampler, tmp_path, capsys):
    path = tmp_path / "runs.jsonl"
    arguments = f"--samplers {sampler} --seeds 1 --record {path}".split()
    command.main(arguments)
    command.main(arguments)
    assert capsys.readouterr().err.count(f"round-2 with {sampler}") == 1
    (run,) = Record(path).runs.values()
    verdict = judge(run, mixture(1))
    assert verdict.warned or not verdict.is_wrong
    assert not verdict.evidence_miss > 4
