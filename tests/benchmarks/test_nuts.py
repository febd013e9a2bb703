import os

import numpy as np
import pytest

from benchmarks.nuts import posteriors, with_probgraph
from benchmarks.nuts.__main__ import measure
from benchmarks.nuts.posteriors import Moments, faults
from benchmarks.nuts.report import COLUMNS, report
from benchmarks.nuts.worker import SAMPLERS


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("POSTERIORDB"), reason="POSTERIORDB is not set")
@pytest.mark.parametrize("posterior", sorted(posteriors.POSTERIORDB.keys() - {"radon", "irt"}))
def test_posterior_matches_the_reference_draws(posterior):
    idata = with_probgraph.fit(posterior, posteriors.load_data(posterior), seed=1).idata
    draws = {name: x.values for name, x in idata["posterior"].data_vars.items()}
    assert faults(draws, posteriors.reference(posterior)) == []


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_sampler_runs_in_a_fresh_process(sampler):
    run = measure(sampler, "sir", seed=1, time_limit=600)
    assert run["faults"] == []
    assert 0 < run["compile_time"] + run["sampling_time"] < run["total_time"]


def test_a_run_past_the_time_limit_does_not_count():
    assert measure("probgraph", "sir", 1, time_limit=0.01)["faults"] == [
        "passed the limit of 0.01 s"
    ]


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda x: x + 0.15, "x[2] has mean"),
        (lambda x: x * 1.1, "x[2] has sd"),
        (lambda x: x + np.array([[0.4], [-0.4], [0], [0]]), "x[2] has R-hat"),
        (lambda x: x * np.nan, "x[2] has R-hat nan"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_rule_tells_right_from_wrong(spoil, fault):
    x = np.random.default_rng(0).normal(size=(4, 1000, 2))
    expected = {"x[1]": Moments(0, 1), "x[2]": Moments(0, 1)}
    assert faults({"x": x}, expected) == []
    x[..., 1] = spoil(x[..., 1])
    assert faults({"x": x}, expected)[0].startswith(fault)


def test_the_report_compares_right_runs_with_the_best_peer_on_each_measure():
    def run(posterior, sampler, seconds, rate, faults=()):
        names = {"posterior": posterior, "sampler": sampler, "seed": 1, "faults": faults}
        return dict.fromkeys(COLUMNS, 1) | names | {"total_time": seconds, "ess_per_second": rate}

    text = report(
        [
            run("a", "probgraph", 1, 900),
            run("a", "numpyro-diagonal", 2, 10),
            run("a", "numpyro-dense", 5, 100),
            run("b", "probgraph", 1, 100),
            run("b", "numpyro-diagonal", 8, 100),
            run("b", "numpyro-dense", 0.1, 1e6, ["x has R-hat 1.5"]),
            run("c", "probgraph", 1, 1, ["x has mean 3"]),
            run("c", "numpyro-dense", 1, 1),
        ]
    )
    assert "| a | 2.00 | 9.00 |" in text
    assert "| b | 8.00 | 1.00 |" in text
    assert "| Geometric mean of 2 of 3 | 4.00 | 3.00 |" in text
    assert "Left out: probgraph on c, seed 1: x has mean 3" in text
