"""Halving keeps the draws exact, reaches a funnel's neck, and leaves easy posteriors alone."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from benchmarks.nuts.posteriors import moments
from probgraph import distributions as dist
from probgraph.core.runtime import xla
from probgraph.inference.mcmc.backends import threads
from probgraph.inference.mcmc.kernels.chunk import HamiltonianKernel
from probgraph.inference.mcmc.kernels.halving import TOLERANCE
from probgraph.inference.mcmc.state import DrawPlan
from probgraph.inference.target import Target, TargetData

pytestmark = pytest.mark.slow


def funnel(position, data):
    """Neal's: v ~ N(0, 3) and x ~ N(0, exp(v / 2)), in just these coordinates."""
    v, x = position
    precision = jnp.exp(-v)
    lp = -(v**2) / 18 - v / 2 - precision * x**2 / 2
    return lp, jnp.stack([-v / 9 - 0.5 + precision * x**2 / 2, -precision * x])


@functools.cache
def kernel():
    return HamiltonianKernel(Target(2, funnel, TargetData(np.ones(0), ()), str), 10, "unit")


def draws_of(count, step_size, tolerance):
    chain = threads.HamiltonianChain(kernel(), np.random.SeedSequence(0))
    plan = DrawPlan(6, tolerance=tolerance)
    draws = threads.HamiltonianBuffer(np.empty((count, 2)), plan)
    with xla.double_precision():
        chain.place(np.ones(2))
        chain.step_size = step_size
        for _ in chain.run(draws, plan):
            pass
    assert chain.gradient_count == 1 + draws.stats()["n_steps"].sum()
    return draws


@pytest.mark.parametrize(("step_size", "tolerance"), [(0.5, TOLERANCE), (1.0, 0.5)])
def test_a_funnel_has_its_known_marginal_even_if_most_steps_are_halved(step_size, tolerance):
    draws = draws_of(200_000, step_size, tolerance)
    v = draws.positions[:, 0].reshape(4, -1)
    assert draws.stats()["diverging"].mean() < 0.002
    for limit in -6, -3, 0, 3:
        share, right = moments(1.0 * (v < limit)), stats.norm(0, 3).cdf(limit)
        assert abs(share.mean - right) < 4 * share.mcse_mean < 0.5 * right


def test_whole_steps_miss_the_neck():
    draws = draws_of(20_000, 0.5, np.inf)
    assert draws.stats()["diverging"].mean() > 0.02
    assert draws.positions[:, 0].min() > -6


def test_where_chunks_end_has_no_effect(monkeypatch):
    expected = draws_of(300, 1.0, 0.5)
    assert expected.draw_stats.extra_steps.sum() > threads.UNIFORMS_SHAPE[0]
    monkeypatch.setattr(threads, "CHUNK_SECONDS", 0.0)
    np.testing.assert_array_equal(draws_of(300, 1.0, 0.5).table, expected.table)


def test_a_normal_is_hardly_ever_halved():
    m = pg.Model()
    m.latent("x", dist.Normal(0, 1), shape=5)
    found = pg.sample(m, seed=0, progress=False)["sample_stats"]
    assert (found["n_steps"] >= 2 ** found["tree_depth"]).mean() < 0.05
