"""Nested sampling and particle methods in two processes. As a script, it is one of them."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import probgraph as pg
from tests.crowd import crowd, free_port
from tests.inference.checkpoint import cases


def results(path, is_late=False):
    """Numbers that a seed fixes, and numbers that processes must merely agree on."""
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        fixed, fresh = (
            pg.particle_filter(cases.walk(), {"drift": 0.1}, particles=51, runs=2, seed=seed)
            for seed in (1, None)
        )
    hurried = cases.run("nested", seed=None, max_seconds=1e3 if is_late else 1e-3)
    cases.run("nested", checkpoint=path, max_calls=1500)
    nested = cases.run("nested", checkpoint=path)
    chains = cases.run("particles", chains=3, particles=32)["posterior"]["drift"].values
    return {
        "seeded": [*fixed.log_likelihoods, nested.log_evidence, nested.n_calls, *chains[:, -1]],
        "agreed": [fresh.log_likelihood, hurried.log_evidence, hurried.stopped],
    }


@pytest.mark.slow
def test_two_processes_get_the_results_of_one(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with crowd(tmp_path) as start:
        pair = [start(index, __file__, address, index) for index in (0, 1)]
        assert [x.status() for x in pair] == [0, 0], [x.output for x in pair]
    first, second = (json.loads((x.folder / "found.json").read_text()) for x in pair)
    assert first == second
    assert first["agreed"][-1] == "max_seconds"
    assert [(x.folder / "run.npz").exists() for x in pair] == [True, False]
    np.testing.assert_allclose(first["seeded"], results(tmp_path / "alone")["seeded"], 1e-8)


if __name__ == "__main__":
    address, index = sys.argv[1:]
    pg.join_hosts(processes=2, index=int(index), coordinator=address)
    Path("found.json").write_text(json.dumps(results("run.npz", is_late=pg.is_leader())))
