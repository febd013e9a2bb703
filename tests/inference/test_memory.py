import tracemalloc

import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference import memory
from probgraph.inference.results.recording import Recorder
from probgraph.ppl.density.joint import Density
from tests.inference.checkpoint import cases

GB = 10**9
MACHINE = {"proc/meminfo": "MemTotal: 64000000 kB\nMemAvailable: 7812500 kB\nSwapFree: 0 kB\n"}


@pytest.fixture
def system(tmp_path, monkeypatch):
    def having(files):
        for name, text in (MACHINE | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(memory, "ROOT", tmp_path)

    return having


@pytest.mark.parametrize(
    ("files", "expected", "where"),
    [
        ({}, 8 * GB, "machine"),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": f"{4 * GB}\n",
                "sys/fs/cgroup/job/memory.current": f"{3 * GB}\n",
                "sys/fs/cgroup/job/memory.stat": f"anon 5\ninactive_file {GB}\nactive_file 7\n",
            },
            2 * GB + 7,
            "container",
        ),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/a\n4:memory:/docker/unseen\n0::/\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{2 * GB}\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{GB}\n",
                "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 9\n",
            },
            GB + 9,
            "container",
        ),
        (
            {
                "proc/self/limits": f"Max address space   {GB}   unlimited   bytes\n",
                "proc/self/status": "VmPeak: 9 kB\nVmSize:\t 1 kB\n",
            },
            GB - 1024,
            "process",
        ),
    ],
)
def test_the_tightest_limit_counts(files, expected, where, system):
    system(files)
    assert memory.available()[0] == expected
    assert where in memory.available()[1]


def wide(deterministic=1, observations=1):
    m = pg.Model()
    x = m.latent("x", dist.Normal(0, 1))
    m.deterministic("curve", x * pg.arange(deterministic))
    m.observe("y", dist.Normal(x, 1), np.zeros(observations))
    return m


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: pg.sample(wide(10**6)),
            r"1,000 draws would take about 3\d\.\d GB.*8\.0 GB.*'curve'",
        ),
        (lambda: pg.sample(wide(1, 10**4), 10**5, log_likelihood=True), "log_likelihood=False"),
        (lambda: pg.sample(wide(), 10**12), "PB of memory"),
        (lambda: pg.nested_sample(wide(10**6)), "2,000 live points would take about 64.0 GB"),
        (lambda: pg.nested_sample(wide(), live_points=10**9), "GB of memory"),
        (lambda: pg.particle_mcmc(cases.walk(), 10**8), "GB of memory.*'x'"),
    ],
)
def test_too_much_is_refused_with_the_figure(call, message, system):
    system({})
    with pytest.raises(MemoryError, match=message):
        call()


@pytest.mark.slow(optimised=False)
def test_a_target_is_given_up_before_memory_runs_out(system):
    system({"proc/meminfo": "MemAvailable: 1000 kB\n"})
    with pytest.warns(pg.SamplingWarning, match="More would not fit in memory"):
        idata = pg.sample(wide(500), chains=2, target_ess=10**6, seed=1, progress=False)
    assert idata["posterior"].sizes["draw"] == 4000


@pytest.mark.slow
@pytest.mark.parametrize("model", [wide(), wide(30), wide(1000, 1000), cases.groups()])
def test_the_figure_is_near_what_a_fit_takes(model):
    options = {"log_likelihood": True, "seed": 1, "progress": False}
    cases.run("nuts", model, **options)
    tracemalloc.start()
    try:
        cases.run("nuts", model, draws=10_000, chains=4, **options)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.9 < Recorder(Density(model), None, True).bytes_for(40_000) / peak < 1.5
