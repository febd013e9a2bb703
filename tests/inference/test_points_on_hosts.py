"""Nested sampling and particle methods in two processes. As a script, it is one of them."""

import json
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import probgraph as pg
from probgraph.core import processes
from tests.inference.checkpoints import cases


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
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    root = Path(__file__).parents[2]
    options = {"env": os.environ | {"PYTHONPATH": str(root)}, "stdout": subprocess.PIPE}
    pair = [
        subprocess.Popen([sys.executable, __file__, address, index, tmp_path / index], **options)
        for index in "01"
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in pair]
    finally:
        for process in pair:
            process.kill()
    assert [process.returncode for process in pair] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert first["agreed"][-1] == "max_seconds"
    assert [(tmp_path / index).exists() for index in "01"] == [True, False]
    np.testing.assert_allclose(first["seeded"], results(tmp_path / "alone")["seeded"], 1e-8)


if __name__ == "__main__":
    address, index, path = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    print(json.dumps(results(path, is_late=processes.is_leader())))
