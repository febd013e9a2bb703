"""Particles and their chains on several devices."""

import functools
import re
import warnings

import jax
import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import xla
from probgraph.core.runtime.devices import mesh_of
from probgraph.inference.smc import metropolis, resampling, sharded
from probgraph.inference.smc.filter_graph import CompiledFilter, FilterGraph, filter_program
from probgraph.inference.smc.target import NoisyTarget
from probgraph.ppl.spec.model_spec import bind
from tests.inference.smc.test_particles import EXACT, STEPS, autoregression
from tests.test_cuda_export import assert_exports

slow = pytest.mark.slow(optimised=False)


def outbreak():
    """A state of several whole numbers, with draws that loop, and particles that die."""

    def step(rng, x, _):
        infected = rng.binomial(x[0], 1 - pg.exp(-x[1] / 500))
        return pg.stack([x[0] - infected, x[1] + infected - rng.binomial(x[1], 0.4)])

    m = pg.Model()
    x = m.latent("x", pg.MarkovProcess(np.array([500, 10]), step, steps=6))
    m.observe("y", dist.Binomial(x[:, 1], 0.8), [13, 22, 30, 41, 60, 75])
    return m


def assert_same_runs(ours, theirs):
    for name in "log_likelihoods", "effective_particles", "paths", "filtered_mean":
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-9, 1e-12)


@functools.cache
def filtered(devices):
    options = {"particles": 501, "runs": 30, "seed": 1, "devices": devices}
    return pg.particle_filter(autoregression(), {"level": 1.0}, **options)


@slow
@pytest.mark.parametrize("devices", [1, 2, 4])
def test_sharded_filter_matches_one_device(devices):
    found = filtered(devices)
    assert abs(found.log_likelihood - EXACT) < 4 * found.log_likelihood_error < 0.25
    assert (found.effective_particles < 250).any()  # so it resampled
    assert_same_runs(found, filtered(None))


@slow
@pytest.mark.parametrize("particles", [pytest.param(3, marks=pytest.mark.long), 202])
def test_sharded_count_filter_matches_one_device(particles):
    options = {"particles": particles, "runs": 6, "seed": 2}
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        assert_same_runs(*(pg.particle_filter(outbreak(), devices=x, **options) for x in (4, None)))


@slow
def test_each_device_holds_a_quarter_of_the_history():
    graph, mesh = FilterGraph(autoregression()), mesh_of(4)
    (level,) = bind(graph.model, [graph.model["level"]])
    program = CompiledFilter([graph.key, level], graph.run(4002, mesh), mesh).executable
    text = program.as_text()
    assert f"f64[{STEPS},1001]" in text
    assert not re.search(rf"\[{STEPS},400\d\]", text)
    assert program.memory_analysis().temp_size_in_bytes < 12 * STEPS * 4002 / 2


@pytest.mark.parametrize("count", [1, 50])
def test_parallel_resampling_picks_the_particle_under_each_point(count):
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=(40, 50)) ** 3 * (rng.random((40, 50)) < 0.6)
    weights, offsets = weights / weights.sum(1, keepdims=True), rng.random(40)
    with xla.double_precision():
        found = jax.jit(jax.vmap(functools.partial(resampling._parallel, count=count)))(
            weights, offsets
        )
    for parents, own, u in zip(np.asarray(found), weights, offsets):
        points = (np.arange(count) + u) / count
        np.testing.assert_array_equal(parents, np.searchsorted(np.cumsum(own), points))


@slow
def test_a_filter_of_counts_exports_for_cuda():
    assert_exports(lambda: pg.particle_filter(outbreak(), particles=64, devices=4), 4)


@slow
def test_chains_that_a_device_vectorises_equal_single_runs():
    target, mesh = NoisyTarget(autoregression()), mesh_of(2)
    program = filter_program(*target.graphs(16))
    filters = functools.partial(sharded.run_filters, program.body, mesh, 2)
    positions, keys = np.linspace(0, 2, 6)[:, None], np.arange(12, dtype=np.uint32).reshape(6, 2)
    with xla.double_precision():
        numbers, paths = jax.jit(filters)(positions, keys, program.constants)
        assert {x.device for x in paths.addressable_shards} == set(jax.devices()[:2])
        expected = [target.estimator(16)._kernel(*own) for own in zip(positions, keys)]
    for ours, theirs in zip((numbers, paths), zip(*expected)):
        np.testing.assert_allclose(ours, np.array(theirs), 1e-9)


def test_a_step_in_python_is_refused():
    m = pg.Model()
    process = pg.MarkovProcess(0.0, lambda rng, x, _: rng.normal(pg.wrap_numpy(np.sin)(x)), steps=2)
    m.observe("y", dist.Normal(m.latent("x", process), 1), [0.0, 1.0])
    for method in pg.particle_filter, pg.particle_mcmc:
        with pytest.raises(ValueError, match=r"devices= cannot spread .* wrap_numpy"):
            method(m, devices=2)


def fit(**options):
    usual = {"chains": 3, "warmup": 60, "particles": 32, "thin": 2, "seed": 1, "progress": False}
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        return pg.particle_mcmc(autoregression(), 40, **usual | options)


on_threads = functools.cache(fit)


def assert_same_draws(ours, theirs):
    for name in "level", "x":
        np.testing.assert_allclose(ours["posterior"][name], theirs["posterior"][name], 1e-8, 1e-10)


@slow
@pytest.mark.parametrize("devices", [1, 2, 4])
def test_sharded_chains_match_threaded_ones_and_share_their_launches(devices, monkeypatch):
    sizes, usual = [], sharded.ShardedEstimator._run_expected
    monkeypatch.setattr(
        sharded.ShardedEstimator,
        "_run_expected",
        lambda x: sizes.append(len(x._expected)) or usual(x),
    )
    assert_same_draws(fit(devices=devices), on_threads())
    assert sizes[-80:] == [3] * 80
    # The starts, the measurements of noise and the stuck chains have no launches of their own.
    assert sum(sizes) > 2.8 * len(sizes)


@slow
def test_interrupted_chains_go_on_with_other_devices(tmp_path, monkeypatch):
    def step(state, plan, usual=metropolis.step):
        if state.iteration == 121:
            raise KeyboardInterrupt
        return usual(state, plan)

    with monkeypatch.context() as patch:
        patch.setattr(metropolis, "step", step)
        assert fit(devices=4, checkpoint=tmp_path / "run").attrs["interrupted"]
    assert_same_draws(fit(devices=2, checkpoint=tmp_path / "run"), on_threads())
