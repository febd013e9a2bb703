"""The sampler on likelihoods with known evidence. Those on the square share one kernel."""

import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from benchmarks.nested import problems
from benchmarks.nested.accuracy import honesty
from probgraph.core.runtime import callbacks
from probgraph.inference.nested import ImportanceEstimate, diagnostics, evidence, runs, sampler
from probgraph.inference.nested.evidence import live_counts
from probgraph.inference.nested.importance import extension, mixture
from probgraph.inference.nested.problem import CubeProblem, NestedSettings
from probgraph.inference.nested.sampler import run_nested


def bump(u, centre, scale):
    return jnp.sum(-0.5 * ((u - centre) / scale) ** 2 - np.log(scale * np.sqrt(2 * np.pi)))


def on_cube(case):
    return lambda u: case.log_likelihood(jnp, case.from_cube(u))


SQUARE = {
    "bump": (lambda u: bump(u, 0.5, 0.01), 0.0),
    "strip": (lambda u: jnp.where(u[0] < 0.2, np.log(6), 0.0), np.log(2)),
    "stairs": (lambda u: jnp.floor(8 * u[0]) * 2, special.logsumexp(np.arange(8) * 2) - np.log(8)),
    "capped": (lambda u: jnp.minimum(0.0, 10 - 100 * u[0]), np.log(0.11)),
    "needle on a plateau": (lambda u: jnp.where(u[0] < 2e-3, np.log(501), 0.0), np.log(2)),
    "speck": (lambda u: jnp.where((u < 0.1).all(), 0.0, -jnp.inf), np.log(0.01)),
    "speck in -1e300": (lambda u: jnp.where((u < 0.04).all(), 0.0, -1e300), np.log(0.0016)),
    "half NaN": (lambda u: jnp.where(u[0] < 0.5, bump(u, 0.5, 0.01), jnp.nan), np.log(0.5)),
    "corner": (lambda u: -1e4 * (u[0] + 1 - u[1]), np.log(1e-8)),
    "singular": (lambda u: -0.5 * jnp.log(u[0]), np.log(2)),
    "thin ridge": (lambda u: bump(u[0] - u[1], 0.0, 1e-6) + bump(u[0], 0.5, 0.05), 0.0),
    "huge offset": (lambda u: bump(u, 0.5, 0.01) - 1e9, -1e9),
    "unlike modes": (
        lambda u: jnp.logaddexp(bump(u, 0.3, 0.05), bump(u, 0.8, 0.002)) - np.log(2),
        0.0,
    ),
    "spike": (lambda u: jnp.logaddexp(bump(u, 0.5, 0.05), bump(u, 0.5, 1e-6)), np.log(2)),
    **{
        name: (on_cube(case), case.log_evidence)
        for name, case in problems.CASES.items()
        if case.size == 2
    },
}
ODD = {
    "flat": lambda u: -3.0 + 0 * u[0],
    "nowhere": lambda u: jnp.nan * u[0],
    "infinite": lambda u: jnp.where(u[0] < 0.1, jnp.inf, 0.0),
}
AT_DEFAULTS = ("strip", "needle on a plateau", "unlike modes", "eggbox")
FUNCTIONS = {name: function for name, (function, _) in SQUARE.items()} | ODD


def any_on_square(u, data):
    return jax.lax.switch(
        data[0], [lambda u, f=f: f(u) * np.ones(()) for f in FUNCTIONS.values()], u
    )


def run(name, seed=1, is_costly=False, **options):
    data = (np.array(list(FUNCTIONS).index(name)),)
    problem = CubeProblem(2, any_on_square, data, is_costly=is_costly)
    return run_nested(problem, NestedSettings(seed=seed, **{"progress": False} | options))


def two_periodic_modes(u, data):
    """In 12 dimensions, which takes slice moves. Each mode lies across a periodic end."""
    modes = [bump((u - centre + 0.5) % 1, 0.5, 0.01) for centre in data[0]]
    return jnp.logaddexp(modes[0] + np.log(0.25), modes[1] + np.log(0.75))


PERIODIC_MODES = CubeProblem(
    12, two_periodic_modes, (np.array([[0.0, 0.3] * 6, [0.5, 0.0] * 6]),), (True,) * 12
)


def assert_right(outcome, exact):
    plain = evidence.integrate(outcome.points).log_evidence
    assert outcome.log_evidence == pytest.approx(exact, abs=4 * outcome.error)
    assert plain == pytest.approx(exact, abs=4 * evidence.evidence_error(outcome.points))
    assert (outcome.stopped, outcome.diagnostics) == ("converged", ())


def mass(outcome, where):
    return np.exp(evidence.integrate(outcome.points).log_weight[where]).sum()


@pytest.mark.slow_for("eggbox")
@pytest.mark.parametrize("name", SQUARE)
def test_evidence_on_the_square(name):
    outcome = run(
        name, live_points=None if name in AT_DEFAULTS else 300, runs=4 if name in AT_DEFAULTS else 2
    )
    assert_right(outcome, SQUARE[name][1])
    assert outcome.error < 0.1
    assert diagnostics.insertion_p_value(outcome.points) > 1e-4
    assert (outcome.nans > 0) == (name == "half NaN")


def test_walkers_of_the_importance_stage_move_on_a_plateau_at_zero():
    """Where they could not, they added a component of no width, and the evidence was 15% high."""
    for seed in 2, 3:
        assert_right(run("speck", seed, live_points=300, runs=2), SQUARE["speck"][1])


def test_a_flat_likelihood_is_exact_and_stops():
    outcome = run("flat")
    assert (outcome.log_evidence, outcome.error) == pytest.approx((-3, 0), abs=1e-12)
    assert (outcome.stopped, outcome.importance) == ("converged", None)
    assert outcome.calls < 20_000


def test_a_strip_has_its_share_of_the_posterior():
    outcome = run("strip", importance=False)
    error = 1.5 * np.sqrt(0.16 / outcome.live_points)  # binomial, times d mass / d width
    assert mass(outcome, outcome.points.position[:, 0] < 0.2) == pytest.approx(0.6, abs=4 * error)


def test_nans_are_counted_and_never_used():
    outcome = run("half NaN", live_points=200, importance=False)
    assert outcome.nan_position[0] >= 0.5
    assert outcome.nans >= np.sum(outcome.points.log_likelihood == -np.inf) > 50
    assert mass(outcome, outcome.points.position[:, 0] >= 0.5) == 0


def test_without_maximization_a_spike_is_missed(monkeypatch):
    monkeypatch.setattr(sampler, "maximize", lambda starts, *_: starts)
    monkeypatch.setattr(sampler, "find_peaks", lambda *_: [])
    assert run("spike", live_points=1000, importance=False).log_evidence < 0.3


def test_runs_that_lose_a_mode_disagree(monkeypatch):
    monkeypatch.setattr(sampler, "find_peaks", lambda *_: [])
    outcome = run("unlike modes", live_points=4000, runs=16, is_costly=True, importance=False)
    assert outcome.disagreement.is_significant
    assert outcome.error > 1.4 * evidence.evidence_error(outcome.points)


def test_a_proposal_that_misses_a_mode_is_caught(monkeypatch):
    fit = mixture.fit

    def blind(positions, levels, *rest):
        seen = positions[:, 0] < 0.6
        found = fit(positions[seen], levels[seen], *rest)
        shares = found.shares * np.r_[1e-9, 1e-9, np.ones(len(found.shares) - 2)]  # no defence
        return found._replace(shares=shares / shares.sum())

    monkeypatch.setattr(extension, "extend_proposal", lambda proposal, *_: proposal)
    monkeypatch.setattr(mixture, "fit", blind)
    outcome = run("unlike modes")
    assert not outcome.importance.passed
    assert outcome.log_evidence == evidence.integrate(outcome.points).log_evidence


@pytest.mark.slow
def test_slice_moves_cross_periodic_ends_and_weigh_modes():
    outcome = run_nested(PERIODIC_MODES, NestedSettings(seed=1, progress=False))
    assert_right(outcome, 0.0)
    assert outcome.error < 0.02
    assert diagnostics.insertion_p_value(outcome.points) > 1e-4
    first = np.abs(outcome.points.position[:, 1] - 0.3) < 0.15
    assert mass(outcome, first) == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("max_calls", [pytest.param(None, marks=pytest.mark.slow), 100_000])
def test_the_thread_count_does_not_change_the_result(max_calls):
    options = {"seed": 2, "live_points": 160, "max_calls": max_calls, "progress": False}
    one, three = (run_nested(PERIODIC_MODES, NestedSettings(threads=n, **options)) for n in (1, 3))
    np.testing.assert_equal(tuple(one.points), tuple(three.points))
    assert (one.log_evidence, one.calls) == (three.log_evidence, three.calls)
    assert max_calls or abs(one.log_evidence) < 4 * one.error


@pytest.mark.parametrize("name", ["bump", "strip", "speck"])
@pytest.mark.parametrize("target", [{"target_error": 0.06}, {"target_ess": 3000}])
def test_live_points_are_added_up_to_a_target(name, target):
    outcome = run(name, live_points=200, importance=False, **target)
    assert_right(outcome, SQUARE[name][1])
    assert outcome.error <= target.get("target_error", np.inf)
    assert evidence.integrate(outcome.points).ess >= target.get("target_ess", 0)


def test_points_for_the_ess_go_where_the_posterior_is():
    points = run("bump", live_points=200, importance=False, target_ess=3000).points
    counts, weights = live_counts(points), np.exp(evidence.integrate(points).log_weight)
    bulk = np.searchsorted(np.cumsum(weights), 0.5)
    assert counts[0] == 200
    assert counts[bulk] > 600


@pytest.mark.slow(optimised=False)
def test_the_importance_stage_meets_a_tight_target_without_more_points():
    outcome, usual = (run("bump", live_points=200, target_error=x) for x in (2e-3, None))
    assert_right(outcome, 0.0)
    assert outcome.error <= 2e-3 < usual.error
    assert len(outcome.points.birth) == len(usual.points.birth)


def test_the_plain_estimate_is_reported_if_only_it_meets_the_target(monkeypatch):
    monkeypatch.setattr(
        sampler, "importance_sample", lambda *_: ImportanceEstimate(0.0, 0.15, 0.3, 99, 999, "")
    )
    outcome = run("bump", live_points=200, target_error=0.1)
    assert outcome.error <= 0.1
    assert not outcome.importance.passed


def test_a_target_out_of_reach_is_given_up_at_once():
    outcome = run("bump", live_points=200, target_error=1e-7)
    assert "target_error was not reached" in outcome.diagnostics[0]


@pytest.mark.parametrize("max_calls", [80, 1001, 30_000])
def test_a_budget_of_calls_is_kept(max_calls):
    outcome = run("bump", max_calls=max_calls)
    assert outcome.stopped == "max_calls"
    assert 0.9 * max_calls < outcome.calls <= max_calls
    assert np.isfinite([outcome.log_evidence, outcome.error]).all()


def test_an_expired_time_budget_still_gives_a_result():
    outcome = run("bump", max_seconds=1e-9)
    assert outcome.stopped == "max_seconds"
    assert np.isfinite(outcome.log_evidence)


def test_ctrl_c_returns_the_points_so_far(monkeypatch):
    step, once = runs.step, threading.Lock()

    def pressing(heuristics, modes, run, likelihood):
        if run.log_volume < -3 and once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        return step(heuristics, modes, run, likelihood)

    monkeypatch.setattr(sampler, "step", pressing)
    outcome = run("corner")
    assert outcome.stopped == "interrupted"
    assert len(outcome.points.birth) > 2 * outcome.live_points


@pytest.mark.parametrize(
    ("name", "text"), [("nowhere", "none of 32,768 draws.*gave NaN"), ("infinite", "plus infinity")]
)
def test_likelihoods_with_no_evidence_are_refused(name, text):
    with pytest.raises(ValueError, match=text):
        run(name, is_costly=True)


def test_progress_is_shown(capsys):
    run("bump", live_points=80, progress=True)
    assert "log Z = " in capsys.readouterr().err


def test_a_costly_likelihood_gets_few_calls():
    outcome = run("bump", is_costly=True)
    assert_right(outcome, 0.0)
    assert outcome.calls < 5 * len(outcome.points.birth)  # a slice walk takes about 40
    assert outcome.error < 0.02


def test_calls_of_python_are_counted_exactly_and_its_errors_come_through():
    seen, failure = [], []

    def on_host(u):
        assert ((u > 0) & (u < 1)).all()
        if failure and len(seen) > 200:
            raise failure[0]
        seen.append(u)
        return np.sum(-50 * (u - 0.5) ** 2) if u[0] < 0.7 else np.float64("nan")

    problem = CubeProblem(
        3, lambda u, _: callbacks.compute_on_host(on_host, (), np.dtype(float), u), is_costly=True
    )
    settings = NestedSettings(seed=1, live_points=80, max_calls=400, progress=False)
    outcome = run_nested(problem, settings)
    assert (outcome.calls, outcome.nans) == (len(seen), sum(u[0] >= 0.7 for u in seen))
    seen.clear(), failure.append(KeyboardInterrupt())
    assert run_nested(problem, settings).stopped == "interrupted"
    seen.clear(), failure.insert(0, ZeroDivisionError("mine"))
    with pytest.raises(ZeroDivisionError, match="mine"):
        run_nested(problem, settings)


@pytest.mark.slow
def test_a_ridge_that_is_straight_under_normal_priors():
    rng = np.random.default_rng(0)
    design = rng.standard_normal((8, 8)) * np.logspace(0, 3, 8)[:, None]
    y = design @ rng.standard_normal(8) + rng.standard_normal(8)
    problem = CubeProblem(8, lambda u, _: bump(design @ jax.scipy.special.ndtri(u), y, 1.0))
    outcome = run_nested(problem, NestedSettings(seed=1, progress=False))
    assert_right(outcome, stats.multivariate_normal(cov=design @ design.T + np.eye(8)).logpdf(y))
    assert outcome.error < 0.02


def problem_of(name):
    function = on_cube(case := problems.CASES[name])
    return CubeProblem(case.size, lambda u, _: function(u)), case.log_evidence


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, c in problems.CASES.items() if c.size > 2])
def test_evidence_in_many_dimensions(name):
    problem, exact = problem_of(name)
    outcome = run_nested(problem, NestedSettings(seed=1, progress=False))
    assert outcome.log_evidence == pytest.approx(exact, abs=4 * outcome.error)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shells-10", "eggbox", "rosenbrock-2", "loggamma-2"])
def test_error_bars_are_honest(name):
    """The short form of `python -m benchmarks.nested.accuracy`, with limits to suit its seeds."""
    seeds = range(10)
    if name in SQUARE:
        outcomes, exact = [run(name, seed) for seed in seeds], SQUARE[name][1]
    else:
        problem, exact = problem_of(name)
        outcomes = [
            run_nested(problem, NestedSettings(seed=seed, progress=False)) for seed in seeds
        ]
    low, high = np.sqrt(stats.chi2.ppf([1e-3, 1 - 1e-3], len(seeds) - 1) / (len(seeds) - 1))
    reported = [(each.log_evidence, each.error) for each in outcomes]
    plain = [
        (evidence.integrate(each.points).log_evidence, evidence.evidence_error(each.points))
        for each in outcomes
    ]
    for estimates in reported, plain:
        found = honesty(*zip(*estimates), exact)
        assert found.holds
        assert low < found.scatter < high


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"live_points": 79}, ValueError, "at least 80"),
        ({"live_points": 100.0}, TypeError, "live_points must be an integer"),
        ({"runs": 0}, ValueError, "runs must be at least 1"),
        ({"max_calls": 10}, ValueError, "max_calls must be at least 80"),
        ({"max_seconds": 0}, ValueError, "max_seconds must be positive"),
        ({"target_error": np.nan}, ValueError, "target_error must be positive"),
        ({"target_ess": "many"}, TypeError, "target_ess must be a number"),
        ({"importance": "no"}, TypeError, "importance must be True or False"),
    ],
)
def test_bad_settings_are_refused_by_name(options, error, text):
    with pytest.raises(error, match=text):
        NestedSettings(**options)
