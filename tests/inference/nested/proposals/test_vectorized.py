"""Nested sampling on several devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import xla
from probgraph.core.runtime.devices import mesh_of
from probgraph.inference import hardware
from probgraph.inference.nested.problem import CubeProblem
from probgraph.inference.nested.proposals import pool
from probgraph.inference.nested.proposals.kernel import WalkKernel, WalkRequest
from probgraph.inference.nested.proposals.slicing import directions
from probgraph.inference.nested.proposals.vectorized import VectorizedWalkKernel
from tests.test_cuda_export import assert_exports

slow = pytest.mark.slow(optimised=False)
SIZE, ROWS = 7, 90
X = np.random.default_rng(0).normal(size=(ROWS, SIZE))
Y = X.sum(1) / 2 + np.random.default_rng(1).normal(size=ROWS)
EXACT = stats.multivariate_normal(cov=X @ X.T + np.eye(ROWS)).logpdf(Y)


def regression():
    m = pg.Model()
    m.observe("y", dist.Normal(X @ m.latent("slopes", dist.Normal(0, 1), shape=SIZE), 1), Y)
    return m


def fit(**options):
    return pg.nested_sample(regression(), live_points=404, seed=1, progress=False, **options)


def with_nan_band(u, data):
    """A hill with a band of NaN."""
    return jnp.where(jnp.abs(u[1] - 0.3) < 0.02, jnp.nan, -jnp.sum((u - data[0]) ** 2))


NAN_BAND = CubeProblem(3, with_nan_band, (np.array([0.9, 0.5, 0.1]),), (True, False, False))


@functools.cache
def kernel_on(devices, problem=NAN_BAND.periodic):
    problem = NAN_BAND._replace(periodic=problem)
    return VectorizedWalkKernel(problem, mesh_of(devices), 10) if devices else WalkKernel(problem)


def walked(kernel, request, in_probit=False):
    rng, table = np.random.default_rng(0), np.zeros((kernel.capacity, 4))
    cloud = rng.uniform(0.35, 0.65, (request.count, 3))
    cloud[::2, 0] += 0.3  # two groups, so that some moves are jumps
    cloud[5::9, 1] = 0.3 if request.moves == 0 else 0.5
    cloud[3::9, 2] = 1.5 if request.moves == 0 else 0.5
    table[: len(cloud), :3] = cloud = special.ndtri(cloud) if in_probit else cloud
    lines = directions(cloud, (), rng)
    lines[1::8, -1] = 1
    with xla.double_precision():
        run = kernel.in_probit() if in_probit else kernel.run
        table, done, counts = run(table, lines, np.array(request, float), kernel.data)
    return np.asarray(table)[: int(done)], jax.tree.map(np.asarray, counts)


@pytest.mark.parametrize("devices", [pytest.param(n, marks=slow) for n in (1, 2)] + [4])
@pytest.mark.parametrize(("count", "moves"), [(37, 0), (37, 9), (1, 9)])
def test_vectorized_walkers_match_sequential_ones(devices, count, moves):
    request = WalkRequest(count, moves, -0.7, 10**6, 123)
    rows, counts = walked(kernel_on(devices), request)
    expected, expected_tally = walked(kernel_on(None), request)
    assert len(rows) == count
    np.testing.assert_allclose(rows, expected, rtol=1e-9)
    assert counts[:2] == expected_tally[:2]
    if count > 1:
        np.testing.assert_allclose(counts.nan_position, expected_tally.nan_position)


@slow
def test_vectorized_walkers_match_sequential_ones_in_probit_coordinates():
    request = WalkRequest(21, 9, -0.7, 10**6, 5)
    ours, theirs = (walked(kernel_on(devices, ()), request, True) for devices in (4, None))
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-9)


@pytest.mark.parametrize("moves", [0, 9])
def test_an_allowance_ends_at_the_same_walker(moves):
    for allowance in range(1, 60):
        request = WalkRequest(70, moves, -0.7, allowance, 123)
        (rows, counts), (expected, spent) = (walked(kernel_on(x), request) for x in (4, None))
        assert (len(rows), counts.calls) == (len(expected), spent.calls)


def test_every_device_walks_its_share_and_none_waits_for_another():
    kernel = kernel_on(4)
    (program,) = kernel.run.args
    table, lines, _ = kernel.example_arguments()
    request = np.array(WalkRequest(30, 0, -np.inf, 100, 0), float)
    with xla.double_precision():
        reports = program(*kernel._shard(table + 0.5, lines, request), kernel.data)
    calls = {x.device: np.asarray(x.data)[..., -2].sum() for x in reports.addressable_shards}
    assert calls == dict(zip(jax.devices(), [8, 8, 7, 7], strict=True))
    assert not re.search("all-(gather|reduce|to-all)|collective-", program.as_text())


def test_walks_in_probit_coordinates_export_for_cuda():
    assert_exports(kernel_on(4).in_probit, 4)


def test_python_likelihoods_and_unknown_devices_are_refused():
    m = pg.Model()
    m.factor("peak", pg.wrap_numpy(lambda x: -(x**2))(m.latent("x", dist.Uniform(-5, 5))))
    with pytest.raises(ValueError, match=r"devices= cannot spread .* wrap_numpy"):
        pg.nested_sample(m, devices=2)
    with pytest.raises(ValueError, match="devices must be from 1 to 4"):
        fit(devices=5)


def test_an_accelerator_is_used_unasked_unless_the_model_calls_python(monkeypatch):
    assert hardware.mesh_for(None, calls_host=False) is None
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert hardware.mesh_for(None, calls_host=False) == mesh_of(1)
    assert hardware.mesh_for(None, calls_host=True) is None


@slow
@pytest.mark.parametrize("devices", [1, 2, 4])
def test_the_evidence_is_right(devices, monkeypatch):
    moves, usual = set(), VectorizedWalkKernel._run
    monkeypatch.setattr(
        VectorizedWalkKernel, "_run", lambda *args: moves.add(args[4][1]) or usual(*args)
    )
    result = fit(devices=devices)
    assert min(moves) == 0 < max(moves)  # it both evaluated and walked
    assert abs(result.log_evidence - EXACT) < 4 * result.log_evidence_error < 0.1
    plain = result.plain_log_evidence
    assert abs(plain.value - EXACT) < 4 * plain.error
    mean = result.expectation("slopes")
    exact = np.linalg.solve(X.T @ X + np.eye(SIZE), X.T @ Y)
    assert (np.abs(mean.value - exact) < 4 * mean.error).all()


@slow
def test_a_checkpoint_goes_on_to_the_unbroken_result_and_on_other_devices(tmp_path, monkeypatch):
    unbroken, path = fit(devices=2), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(pool, "CHUNK_SECONDS", 1e-9)
        with pytest.warns(pg.SamplingWarning):
            assert fit(devices=2, checkpoint=path, max_calls=20_001).n_calls <= 20_001
    (tmp_path / "copy").write_bytes(path.read_bytes())
    resume = fit(devices=2, checkpoint=path, threads=1)
    np.testing.assert_array_equal(resume.log_likelihood, unbroken.log_likelihood)
    assert (resume.log_evidence, resume.n_calls) == (unbroken.log_evidence, unbroken.n_calls)
    moved = fit(checkpoint=tmp_path / "copy")
    assert abs(moved.log_evidence - EXACT) < 4 * moved.log_evidence_error
