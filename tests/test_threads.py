"""Several threads can use the package at once, from its very first use."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import probgraph as pg
from probgraph.core.primitives import pointwise
from probgraph.core.runtime.thread_warnings import collecting_warnings, ignoring_warnings
from probgraph.core.special import expansions
from probgraph.inference.hardware import _blas, serial_blas

FIRST_USE = """
import gc, sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np, probgraph as pg
from probgraph import distributions as dist

sys.setswitchinterval(1e-4)
warnings.simplefilter("ignore", pg.SamplingWarning)

def model():
    m = pg.Model()
    m.observe("y", dist.Poisson(m.latent("rate", dist.Gamma(2, 1))), [3, 1, 4])
    return m

def imported():
    def program():
        import numpyro, numpyro.distributions as nd
        rate = numpyro.sample("rate", nd.Gamma(2, 1))
        numpyro.sample("y", nd.Poisson(rate), obs=np.array([3, 1, 4]))
    return pg.from_numpyro(program)

def mean(result, group="posterior"):
    return float(result[group]["rate"].mean())

quiet = {"seed": 1, "progress": False}
JOBS = {
    "nested": lambda: mean(pg.nested_sample(model(), **quiet).to_arviz()),
    "sample": lambda: float(pg.summary(pg.sample(model(), **quiet))["mean"].iloc[0]),
    "lanes": lambda: mean(pg.sample(model(), 200, chains=16, sampler="chees", **quiet)),
    "numpyro": lambda: mean(pg.sample(model(), chains=1, sampler="numpyro", **quiet)),
    "variational": lambda: mean(pg.fit_variational(model(), **quiet)),
    "imported": lambda: mean(pg.sample(imported(), **quiet)),
    "laplace": lambda: mean(pg.laplace(model(), seed=1)),
    "prior": lambda: mean(pg.sample_prior(model(), 4000, seed=1), "prior") + 0.5,
}
names = sys.argv[1:]
start = threading.Barrier(len(names))
with ThreadPoolExecutor(len(names)) as pool:
    print(*pool.map(lambda name: (start.wait(), JOBS[name]())[1], names))
assert gc.isenabled()
"""


def first_use(*jobs):
    command = [sys.executable, "-c", FIRST_USE, *jobs]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [float(x) for x in done.stdout.split()]


@pytest.mark.slow(optimised=False)
def test_three_threads_each_run_nested_sampling_in_a_fresh_process():
    first, *others = first_use("nested", "nested", "nested")
    assert others == [first, first]
    assert first == pytest.approx(2.5, abs=0.15)  # Gamma(10, 4), from some 500 effective draws


@pytest.mark.long(optimised=False)
def test_every_kind_of_fit_can_be_the_first_at_once():
    jobs = "nested", "sample", "lanes", "numpyro", "variational", "imported", "laplace", "prior"
    assert first_use(*jobs) == pytest.approx([2.5] * len(jobs), abs=0.25)


def test_an_op_that_two_threads_need_at_once_is_made_once(monkeypatch):
    both, make = threading.Barrier(2), pointwise.transcendental

    def slowly(*args):
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(0.1)
        return make(*args)

    def doubled_in_threads(x):
        return 2 * x

    monkeypatch.setattr(expansions, "transcendental", slowly)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(expansions.iterative_op, [doubled_in_threads] * 2, [1, 1])
    assert first is second


def test_blas_stays_serial_until_the_last_block_ends():
    def counts():
        return {x["num_threads"] for x in _blas().info()}

    with _blas().limit(limits=2):
        before, first, second = counts(), serial_blas(), serial_blas()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert counts() <= {1}
        second.__exit__(None, None, None)
        assert counts() == before


@pytest.mark.parametrize("block", [ignoring_warnings, collecting_warnings])
def test_a_block_takes_the_warnings_of_its_own_thread_alone(block):
    with warnings.catch_warnings(record=True, action="always") as shown:
        before = list(warnings.filters)
        with block() as caught, ThreadPoolExecutor(1) as pool:
            warnings.warn("ours", pg.SamplingWarning, stacklevel=1)
            pool.submit(warnings.warn, "theirs", pg.SamplingWarning).result()
        assert warnings.filters == before
    assert [str(x.message) for x in shown] == ["theirs"]
    assert caught is None or list(map(str, caught)) == ["ours"]
