"""The course of warm-up, on a back end that draws exactly from a normal and compiles nothing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from probgraph.inference.mcmc.kernels.hamiltonian import DrawStats
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients
from probgraph.inference.mcmc.settings import Settings
from probgraph.inference.mcmc.state import AdaptedState, WarmupState, Window
from probgraph.inference.mcmc.warmup import sampling_plan, warm_up
from probgraph.inference.target import Target

SCALES = np.array([0.01, 1, 100])
TARGET = Target(len(SCALES), evaluate=None, data=None, explain_nonfinite=None)


class ExactBackend:
    """`climbers` of its chains always seem to climb, and every energy error is `error`."""

    dtype, data_size = np.dtype("float64"), 0

    def __init__(self, is_vectorized=False, climbers=0, error=0.0):
        self.is_vectorized, self.climbers, self.error = is_vectorized, climbers, error
        self.states, self.lengths, self.plans = [], [], []

    def advance(self, state, length, plan):
        self.states.append(state), self.lengths.append(length), self.plans.append(plan)
        count = len(state.chains.positions)
        z = np.random.default_rng(state.draws).normal(size=(count, length, len(SCALES)))
        stats = DrawStats.of(np.full((count, length, len(DrawStats._fields)), self.error))
        stats.lp[:] = -0.5 * (z**2).sum(axis=2)
        stats.lp[: self.climbers, : length // 2] -= 8
        window = Window(DrawsAndGradients(z * SCALES, -z / SCALES), stats, np.ones(count, bool))
        return state.chains._replace(positions=z[:, -1] * SCALES), window

    def evaluate(self, chains, positions):
        return -0.5 * ((positions / SCALES) ** 2).sum(axis=1), -positions / SCALES**2

    evaluate_many = evaluate

    def probe(self, chains, members):
        """Chain i accepts a step of up to 10^-i."""
        return (chains.step_sizes <= 0.1 ** np.arange(len(members)))[members].astype(float)


def run(backend, **options):
    settings = Settings(**options)
    chains = AdaptedState.at(np.ones((settings.chains, len(SCALES))), np.empty(0))
    lp, gradients = backend.evaluate(chains, chains.positions)
    start = WarmupState(chains._replace(lp=lp, gradients=gradients))
    return warm_up(backend, start, settings, TARGET)


@pytest.mark.parametrize("is_vectorized", [False, True])
def test_warm_up_ends_once_the_metric_has_settled(is_vectorized):
    backend = ExactBackend(is_vectorized)
    end = run(backend)
    assert backend.lengths == [6, 8, 10, 16, 24, 36, 54, 50]
    assert [plan.max_depth for plan in backend.plans] == [5, 5, 5, 6, 7, 8, 9, 10]
    assert (end.phase, end.draws) == ("done", 204)
    assert_allclose(end.chains.scales, np.tile(SCALES, (4, 1)))


@pytest.mark.parametrize("warmup", [0, 7, 20, 150, 1500])
def test_a_given_length_is_used_exactly(warmup):
    backend = ExactBackend()
    assert run(backend, warmup=warmup).draws == sum(backend.lengths) == warmup


def test_warm_up_goes_on_from_any_window_to_the_same_end():
    whole = run(first := ExactBackend())
    for i, state in enumerate(first.states):
        end = warm_up(later := ExactBackend(), state, Settings(), TARGET)
        assert later.lengths == first.lengths[i:]
        np.testing.assert_equal(end, whole)


@pytest.mark.parametrize(
    ("is_vectorized", "climbers", "settles"), [(False, 1, False), (True, 1, True), (True, 8, False)]
)
def test_only_vectorized_chains_may_have_a_few_that_climb(is_vectorized, climbers, settles):
    backend = ExactBackend(is_vectorized, climbers)
    end = run(backend, chains=20, warmup=300, metric="diagonal")
    assert (end.window_length > 100) == settles  # windows grow only while the chains are steady


def test_large_energy_errors_shorten_the_step_unless_the_target_is_low():
    def step_size(error, **options):
        return run(ExactBackend(error=error), warmup=100, **options).chains.step_sizes[0]

    assert step_size(6.0) == pytest.approx(0.55 * step_size(0.0))
    assert step_size(6.0, target_accept=0.6) == step_size(0.0)


def test_a_given_step_size_is_neither_adapted_nor_jittered_at_the_end():
    backend = ExactBackend(error=6.0)
    end = run(backend, step_size=0.123, warmup=100)
    assert (end.chains.step_sizes == 0.123).all()
    assert (backend.plans[-1].jitter, backend.plans[-1].target_accept) == (0, None)
    assert sampling_plan(end, Settings(step_size=0.123)).jitter == 0


def test_a_unit_metric_is_never_fitted():
    assert (run(ExactBackend(), metric="unit", warmup=100).chains.scales == 1).all()


def test_without_warm_up_each_step_size_is_halved_until_it_is_accepted():
    step_sizes = run(ExactBackend(), warmup=0, chains=3).chains.step_sizes
    assert_allclose(step_sizes, 3**-0.25 / np.array([1, 8, 128]))
