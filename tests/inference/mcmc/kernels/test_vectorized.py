"""The vectorized kernels: the same algorithm as on threads, no waiting, and fit for a GPU."""

import functools
import re
import types

import jax
import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.runtime import xla
from probgraph.inference.mcmc import vectorized_sampler
from probgraph.inference.mcmc.backends.vectorized import VectorizedChains, extend_budget
from probgraph.inference.mcmc.kernels import chunk
from probgraph.inference.mcmc.kernels.hamiltonian import DIVERGED, DrawStats
from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.mcmc.kernels.vectorized import random_numbers
from probgraph.inference.mcmc.state import DrawPlan
from probgraph.inference.results import recording
from probgraph.inference.target import target_of
from probgraph.ppl.density.joint import Density
from tests.inference.mcmc import models
from tests.inference.mcmc.models import sample, unchecked
from tests.test_cuda_export import program_of

CHAINS, DEPTH = 32, 6
PLAIN = {"chains": CHAINS, "metric": "unit", "max_tree_depth": DEPTH, "warmup": 0}


def banana():
    """Its trees are of every size, and some diverge."""
    m = pg.Model()
    x = m.latent("x", dist.Flat(), shape=2)
    m.factor("bend", -0.125 * x[0] ** 2 - 2 * (x[1] - 0.5 * x[0] ** 2) ** 2)
    return m


@pytest.mark.quick_for("halved")
@pytest.mark.parametrize(
    ("step", "event"), [(0.25, "diverging"), (0.1, "reached_max_treedepth"), (0.3, "halved")]
)
def test_both_nuts_kernels_make_the_same_draws_from_the_same_random_numbers(
    step, event, monkeypatch
):
    tolerance = 0.5 if event == "halved" else np.inf
    plan = DrawPlan(DEPTH, tolerance=tolerance)
    monkeypatch.setattr(vectorized_sampler, "sampling_plan", lambda *_: plan)
    start = np.array([3.0, 4.5])
    idata = unchecked(banana(), 20, step_size=step, init={"x": start}, **PLAIN)
    positions, stats = idata["posterior"]["x"].values, idata["sample_stats"]
    halved = stats["n_steps"] >= 2 ** stats["tree_depth"]
    assert (halved if event == "halved" else stats[event]).any()
    assert len(np.unique(stats["n_steps"])) > 15

    @jax.jit
    def noise(key, number):
        chain = types.SimpleNamespace(key=key, draws=number, scale=start)
        of_step = functools.partial(random_numbers, chain, types.SimpleNamespace(first_draw=0))
        return jax.vmap(of_step)(np.arange(512))

    target = target_of(Density(banana()))
    threaded = chunk.HamiltonianKernel(target, DEPTH, "unit")
    keys = np.random.SeedSequence(1).generate_state(2 * CHAINS).reshape(-1, 2)
    names = "energy", "acceptance_rate", "n_steps", "max_energy_error", "diverging"
    found = np.stack([stats[name] for name in names], axis=-1)
    with xla.double_precision():
        evaluate, unit = jax.jit(target.evaluate), threaded.pack(Metric.diagonal(np.ones(2)))
        for chain, draw in np.ndindex(positions.shape[:2]):
            x = positions[chain, draw - 1] if draw else start
            lp, gradient = evaluate(x, target.data)
            before = threaded.state_at(x, gradient, lp).with_controls(
                chunk.Cursor(0, 0, 0, 0, 0), chunk.Controls(1, 512, DEPTH, step, 0, 0, 0, tolerance)
            )
            momenta, rows = map(np.asarray, noise(keys[chain], draw))
            momenta, uniforms = np.resize(momenta, (512, 2)), np.resize(rows, chunk.UNIFORMS_SHAPE)
            after = threaded.run(before, unit, momenta, uniforms, threaded.data)
            record = np.asarray(after.records)[0]
            summary = DrawStats(*record[4:])._asdict()
            summary["diverging"] = summary["outcome"] == DIVERGED
            np.testing.assert_allclose(positions[chain, draw], record[:2], 1e-7)
            np.testing.assert_allclose(found[chain, draw], [*map(summary.get, names)], 1e-6, 1e-9)


@pytest.mark.slow(optimised=False)
def test_no_chain_waits_for_the_slowest_tree(monkeypatch):
    ticks, pace = [], VectorizedChains._pace
    monkeypatch.setattr(
        VectorizedChains, "_pace", lambda *args: (ticks.append(args[1]), pace(*args))
    )
    steps = unchecked(banana(), 600, step_size=0.1, **PLAIN)["sample_stats"]["n_steps"].values
    in_step, busiest = steps.max(axis=0).sum(), steps.sum(axis=1).max()
    assert len(ticks) > 2  # so the ends of chunks count too
    assert busiest <= sum(ticks) < 1.02 * busiest < 0.75 * in_step


def test_warm_up_does_not_wait_for_a_straggler():
    def ended(counts):
        buffer = types.SimpleNamespace(counts=np.array(counts), length=40)
        return extend_budget(buffer, 100) == 0

    assert ended([10] + [40] * 19)
    assert not ended([9] + [40] * 19)
    assert not ended([39] * 3 + [40] * 17)
    assert not ended([39, 40, 40, 40])


def series():
    """A recurrence that stays a loop."""
    m = pg.Model()
    rate = m.latent("rate", dist.Normal(0, 1), shape=40)
    path, _ = pg.scan(lambda r, x: pg.tanh(x + r), sequences=rate, outputs_info=pg.zeros(()))
    m.observe("y", dist.Normal(path, 1), np.linspace(0, 1, 40))
    return m


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (series, {"sampler": "nuts", "dtype": "float32", "devices": 2}),
        pytest.param(models.schools, {"sampler": "hmc"}, marks=pytest.mark.slow),
        (models.logistic, {"sampler": "nuts"}),
        (series, {"sampler": "chees", "devices": 4}),
        pytest.param(models.logistic, {"split": "data", "devices": 4}, marks=pytest.mark.slow),
    ],
)
def test_the_programs_export_for_cuda_with_no_callback(model, options):
    program, examples = program_of(lambda: sample(model(), chains=16, **options))
    with xla.double_precision():
        exported = jax.export.export(program, platforms=["cuda"])(*examples)
    text = exported.mlir_module()
    assert exported.platforms == ("cuda",)
    assert exported.nr_devices == options.get("devices", 1)
    assert "stablehlo.while" in text
    assert all("harding" in name for name in re.findall(r"custom_call @(\S+)\(", text))
    assert not re.search(r"callback\w*\(|stablehlo\.(send|recv|infeed|outfeed)", text)
    if model is models.logistic:  # it does no indexing of its own
        assert "stablehlo.gather" not in text
        assert text.count('"stablehlo.scatter"') == 1  # a row of the records
    if "dtype" in options:
        assert not re.search(r"tensor<[\dx]*x\d\d+xf64>", text)


def test_an_accelerator_records_its_rows_at_once(monkeypatch):
    positions = np.random.default_rng(0).normal(size=(2, 3, 10))

    def recorded():
        density = Density(models.schools())
        recorder = recording.Recorder(density, None, log_likelihood=False)
        return recorder.posterior(positions, np.full(density.centring.shape, 0.5), seed=0)

    expected = recorded()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(recording, "_over_rows", None)
    for found, right in zip(recorded(), expected, strict=True):
        np.testing.assert_allclose(found, right, 1e-12)
