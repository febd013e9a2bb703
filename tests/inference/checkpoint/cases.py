"""A tiny run of each sampler. As a script, it makes one of them for a test to kill."""

import itertools
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.checkpoint import file
from probgraph.inference.mcmc import threaded
from probgraph.inference.mcmc.backends import threads as chain
from probgraph.inference.nested.proposals import pool
from probgraph.inference.smc import metropolis

STORED = Path(__file__).parents[1] / "checkpoints"


Y = (2.8, 0.8, -0.3, 0.7)


def groups(y=Y, prior=2.0):
    """Its effects are integrated out, or else whitened, or else partly centred."""
    m = pg.Model()
    effects = m.latent("effects", dist.Normal(0, m.latent("tau", dist.HalfNormal(prior))), shape=4)
    m.observe("y", dist.Normal(effects, 1.5), y)
    return m


def signs(y=Y, prior=2.0):
    """It has two modes, of masses 0.38 and 0.62."""
    m = pg.Model()
    root = m.latent("root", dist.Normal(0.5, prior))
    m.observe("y", dist.Normal(root**2 - 3, 0.5), y)
    return m


def pair(y=Y, prior=2.0):
    m = pg.Model()
    means = m.latent("means", dist.Normal(0, prior), shape=2)
    m.observe("y", dist.Normal(means, 0.5), np.reshape(y, (2, 2)))
    return m


def walk(y=Y, prior=2.0, shock=1.0, noise=0.6):
    m = pg.Model()
    drift = m.latent("drift", dist.Normal(0, prior))
    process = pg.MarkovProcess(0.0, lambda rng, x, _: rng.normal(x + drift, shock), steps=4)
    m.observe("y", dist.Normal(m.latent("x", process), noise), y)
    return m


EFFECTS = "integrate_effects", "whiten_effects"
CASES = {
    "nuts": (pg.sample, groups, {"draws": 150, "chains": 3}),
    "hmc": (pg.sample, groups, {"draws": 150, "chains": 3, "sampler": "hmc"}),
    "whitened": (pg.sample, groups, {"draws": 150, "chains": 3, "disable_rules": EFFECTS[:1]}),
    "centred": (pg.sample, groups, {"draws": 150, "chains": 3, "disable_rules": EFFECTS}),
    "slice": (pg.sample, pair, {"draws": 60, "chains": 2, "sampler": "slice", "warmup": 60}),
    "nested": (pg.nested_sample, pair, {"live_points": 80, "target_ess": 600}),
    "particles": (pg.particle_mcmc, walk, {"draws": 30, "chains": 2, "warmup": 60, "thin": 2}),
}


def run(name, model=None, **options):
    sampler, usual, own = CASES[name]
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        return sampler(model or usual(), **{"seed": 1, "progress": False} | own | options)


def numbers(result):
    """All of a result but its timings."""
    if isinstance(result, pg.NestedResult):
        names = "log_evidence", "log_evidence_error", "n_calls", "weights"
        return {name: getattr(result, name) for name in names} | dict(result.samples)
    found = {
        name: x.values
        for group in ("posterior", "sample_stats")
        for name, x in result[group].data_vars.items()
    }
    return found | {k: x for k, x in result.attrs.items() if not k.endswith(("_time", "_at"))}


def assert_same(result, expected):
    np.testing.assert_equal(numbers(result), numbers(expected))


def watch(patch, before=lambda count: None):
    """Cut the work into pieces that no clock sets, and count them. `before` is called on each."""
    counter = itertools.count()

    def watched(function):
        def piece(*args):
            before(next(counter))
            return function(*args)

        return piece

    def controls(self, plan, draws, tick, usual=chain.HamiltonianChain._controls):
        if plan.max_depth > 1:  # and not the evaluation of a single point
            before(next(counter))
        limit = min(tick + 59, len(self._uniforms))  # mostly within a tree
        return usual(self, plan, draws, tick)._replace(tick_limit=limit)

    patch.setattr(chain.HamiltonianChain, "_controls", controls)
    patch.setattr(metropolis, "CHUNK_SECONDS", 0.0)
    patch.setattr(chain.SliceChain, "_affordable_moves", lambda self: 1)
    pieces = ((chain.SliceChain, "_moves"), (metropolis, "step"), (pool.BudgetedLikelihood, "_run"))
    for owner, name in pieces:
        patch.setattr(owner, name, watched(getattr(owner, name)))
    return counter


def write_often(patch):
    for name, value in {"MIN_PAUSE": 0, "MAX_PAUSE": 0, "PAUSE_PER_WRITE": 0.5}.items():
        patch.setattr(file, name, value)
    for module in threaded, pool:
        patch.setattr(module, "REFRESH_SECONDS", 0.002)


def run_until_killed(name, path, threads, moment):
    def before(count):
        if count == moment:
            print("now", flush=True)
        if count >= moment:  # it goes on slowly, and never so far as to finish
            time.sleep(0.002 if count < moment + 8 else 600)

    patch = pytest.MonkeyPatch()
    watch(patch, before)
    write_often(patch)
    run(name, checkpoint=path, threads=threads)


if __name__ == "__main__":
    run_until_killed(*sys.argv[1:3], *map(int, sys.argv[3:]))
