"""Linear-Gaussian state-space models against the dense normal of all states and observations."""

import mpmath
import numpy as np
import pytest
from scipy import linalg, special, stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate

STEPS, DRAWS = 5, 20_000
Y = np.array([[0.3, 1.0], [np.nan, -0.5], [np.nan, np.nan], [2.0, 0.1], [1.2, np.nan]])
SEEN = ~np.isnan(Y)
VARYING = [
    f"{part}_{name}"
    for part in ("transition", "observation")
    for name in ("matrix", "covariance", "offset")
]


def random_parameters(seed, lead=(), rank=3):
    """With a low `rank`, the covariances of the states are singular."""
    rng = np.random.default_rng(seed)

    def covariance(*shape):
        root = rng.normal(size=shape)
        return root @ root.mT

    return {
        "transition_matrix": rng.normal(0, 0.5, (*lead, 3, 3)),
        "transition_covariance": covariance(*lead, 3, rank),
        "transition_offset": rng.normal(size=(*lead, 3)),
        "observation_matrix": rng.normal(size=(*lead, 2, 3)),
        "observation_covariance": covariance(*lead, 2, 3),
        "observation_offset": rng.normal(size=(*lead, 2)),
        "initial_mean": rng.normal(size=3),
        "initial_covariance": covariance(3, rank),
    }


def dense(p, steps=STEPS):
    """The mean and the covariance of (all states, all observations)."""
    ranks = {name: 1 if "offset" in name else 2 for name in VARYING}
    f, q, b, h, r, d = (np.broadcast_to(p[k], (steps, *p[k].shape[-n:])) for k, n in ranks.items())
    n = f.shape[-1]
    spread = np.linalg.inv(np.eye(n * steps) - np.pad(linalg.block_diag(*f[:-1]), ((n, 0), (0, n))))
    both = np.vstack([spread, linalg.block_diag(*h) @ spread])
    mean = both @ np.append(p["initial_mean"], b[:-1]) + np.append(np.zeros(n * steps), d)
    covariance = both @ linalg.block_diag(p["initial_covariance"], *q[:-1]) @ both.T
    return mean, covariance + linalg.block_diag(np.zeros((n * steps,) * 2), *r)


def given(p, y):
    """The log density of what is observed, and the moments of everything given that."""
    mean, covariance = dense(p, len(y))
    seen = len(mean) - y.size + np.flatnonzero(~np.isnan(y))
    own, values = covariance[np.ix_(seen, seen)], y[~np.isnan(y)]
    gain = np.linalg.solve(own, covariance[seen]).T
    log_prob = stats.multivariate_normal.logpdf(values, mean[seen], own)
    return log_prob, mean + gain @ (values - mean[seen]), covariance - gain @ covariance[seen]


def state_at(t, mean, covariance):
    rows = slice(3 * t, 3 * t + 3)
    return np.append(mean[rows], covariance[rows, rows])


@pytest.mark.parametrize(("varying", "rank"), [((), 3), ((), 1), (VARYING, 3)])
def test_a_batch_equals_the_dense_normal(varying, rank):
    each = [random_parameters(seed, (STEPS,) * bool(varying), rank) for seed in (0, 1)]
    stacked = {name: np.stack([p[name] for p in each]) for name in each[0]}
    d = dist.LinearGaussianStateSpace(**stacked, num_steps=STEPS, time_varying=varying)
    assert (d.batch_shape, d.event_shape) == ((2,), (STEPS, 2))
    nodes = [d.log_prob_observed(Y, SEEN), d.mean, d.variance, *d.filter(Y), *d.smooth(Y)]
    for p, (log_prob, mean, variance, *states) in zip(each, zip(*evaluate(nodes, {}))):
        exact, *smoothed = given(p, Y)
        np.testing.assert_allclose(log_prob, exact, rtol=1e-11)
        np.testing.assert_allclose(mean.ravel(), dense(p)[0][15:])
        np.testing.assert_allclose(variance.ravel(), np.diag(dense(p)[1])[15:])
        for t in range(STEPS):
            _, *filtered = given(p, np.where(np.arange(STEPS)[:, None] <= t, Y, np.nan))
            found = np.concatenate([x[t].ravel() for x in states])
            np.testing.assert_allclose(
                found, np.append(state_at(t, *filtered), state_at(t, *smoothed)), atol=1e-10
            )


@pytest.mark.parametrize("rank", [3, 1])
def test_gradients_equal_those_of_the_dense_normal(rank):
    p, other = random_parameters(0, rank=rank), random_parameters(1)
    inputs = {name: pg.tensor(name, x.shape) for name, x in p.items()}
    log_prob = dist.LinearGaussianStateSpace(**inputs, num_steps=STEPS).log_prob_observed(Y, SEEN)
    found = evaluate(
        pg.grad(log_prob, list(inputs.values())), dict(zip(inputs.values(), p.values()))
    )
    slopes = dict(zip(p, found))
    for name, way in other.items():
        up, down = (given(p | {name: p[name] + h * way}, Y)[0] for h in (1e-6, -1e-6))
        assert np.sum(slopes[name] * way) == pytest.approx((up - down) / 2e-6, rel=1e-5)


@pytest.mark.slow
def test_draws_have_the_exact_moments():
    p, rng = random_parameters(0, rank=1), pg.RandomStream(0)
    d, copies = dist.LinearGaussianStateSpace(**p, num_steps=STEPS), np.tile(Y, (DRAWS, 1, 1))
    nodes = (
        d.sample(rng, DRAWS),
        d.sample_states(rng, Y, DRAWS),
        d.sample_missing(rng, copies, SEEN),
    )
    free, states, filled = (x.reshape(DRAWS, -1) for x in pg.function([], nodes)())
    np.testing.assert_array_equal(filled[:, SEEN.ravel()], copies[:, SEEN])
    gaps, posterior = np.flatnonzero(~SEEN), given(p, Y)[1:]
    for draws, (mean, covariance), rows in [
        (free, dense(p), np.arange(15, 25)),
        (states, posterior, np.arange(15)),
        (filled[:, gaps], posterior, 15 + gaps),
    ]:
        covariance = covariance[np.ix_(rows, rows)]
        sd = np.sqrt(np.diag(covariance))
        assert np.abs((draws.mean(0) - mean[rows]) / sd).max() < 4.5 / np.sqrt(DRAWS)
        assert np.abs((np.cov(draws.T) - covariance) / np.outer(sd, sd)).max() < 4.5 * np.sqrt(
            2 / DRAWS
        )


def local_level(drift, noise, steps, vagueness=100.0):
    one = np.ones((1, 1))
    return dist.LinearGaussianStateSpace(
        one, drift**2 * one, one, noise**2 * one, 0, vagueness * one, steps
    )


def test_a_vague_start_and_exact_observations_lose_no_digits():
    y = np.array([[3.0], [3.002], [2.999]])
    (variances,) = evaluate([local_level(0.0, 1e-3, 3, 1e14).filter(y).covariance], {})
    np.testing.assert_allclose(variances.ravel(), 1e-6 / np.arange(1, 4), rtol=1e-9)
    (walk,) = evaluate([local_level(0.5, 0.0, 3).log_prob(y)], {})
    assert walk == pytest.approx(stats.norm.logpdf([3, 0.002, -0.003], 0, [10, 0.5, 0.5]).sum())


TREND_Y = np.array([1.0, 1.3, 1.5, 1.9, 2.2, 2.4])[:, None]


def trend(level, slope, noise, damping, vagueness):
    moves, start = pg.asarray([[1.0, 1.0], [0.0, damping]]), vagueness * np.eye(2)
    shocks = pg.asarray([[level, 0.0], [0.0, slope]])
    return dist.LinearGaussianStateSpace(moves, shocks, [[1, 0]], [[noise]], 0, start, 6)


def exact_trend(y, level, slope, noise, damping, vagueness):
    """The log density, and the mean and variance of the first slope, from the dense normal."""
    moves, seen = mpmath.matrix([[1, 1], [0, damping]]), np.flatnonzero(~np.isnan(y))
    variances = mpmath.diag([vagueness] * 2 + [level, slope] * 5)
    loads = mpmath.matrix(
        [
            [(moves ** (t - k // 2))[0, k % 2] * (k // 2 <= t) for k in range(12)]
            for t in seen.tolist()
        ]
    )
    total = loads * variances * loads.T + noise * mpmath.eye(len(seen))
    values, cross, inverse = mpmath.matrix(y[seen].tolist()), loads[:, 1] * vagueness, total**-1
    deviance = (values.T * inverse * values)[0] + mpmath.log(mpmath.det(2 * mpmath.pi * total))
    mean, explained = ((cross.T * inverse * x)[0] for x in (values, cross))
    return np.array([-deviance / 2, mean, vagueness - explained])


@pytest.mark.parametrize(("vagueness", "rtol"), [(1e7, 1e-10), (1e15, 1e-6)])
def test_a_trend_is_smoothed_from_a_vague_start(vagueness, rtol):
    d = trend(1e-3, 1e-3, 0.01, 1.0, vagueness)
    log_prob, mean, covariance = evaluate([d.log_prob(TREND_Y), *d.smooth(TREND_Y)], {})
    assert covariance[0, 1, 1] == pytest.approx(0.0018833737, abs=1e-10)
    with mpmath.workdps(60):
        exact = exact_trend(TREND_Y, 1e-3, 1e-3, 0.01, 1, vagueness).astype(float)
    np.testing.assert_allclose([log_prob, mean[0, 1], covariance[0, 1, 1]], exact, rtol=rtol)


@pytest.mark.slow(optimised=False)
def test_derivatives_from_a_vague_start_with_singular_noise_and_a_gap():
    x, y = pg.vector("x", shape=(5,)), np.where(np.arange(6)[:, None] == 1, np.nan, TREND_Y)
    d = trend(*x)
    mean, covariance = d.smooth(y)
    results = d.log_prob_observed(y, ~np.isnan(y)), mean[0, 1], covariance[0, 1, 1]
    f = pg.function([x], pg.jacobian(pg.stack(results), x))
    for point in [1e-3, 1e-3, 0.01, 1, 1e7], [0, 1e-3, 0.01, 0.9, 1e7], [0, 0, 0.01, 1, 1]:
        with mpmath.workdps(80):
            steps = np.eye(5)[:4] * mpmath.mpf("1e-25")
            ends = [exact_trend(y, *point + h) - exact_trend(y, *point - h) for h in steps]
        np.testing.assert_allclose(f(point)[:, :4].T, np.array(ends, float) / 2e-25, rtol=1e-4)
    with pytest.raises(ValueError, match="lost to rounding"):
        f([1e-3, 1e-3, 0.01, 1, 1e16])


@pytest.mark.parametrize(
    ("sensor", "noise", "start"),
    [
        ([[1.0, 0]], [[0.0]], np.zeros((2, 2))),
        ([[0.3, 0.7]], [[0.0]], [[2, 0.1], [0.1, 1]]),  # the first observation fixes the second
        ([[0.3, 0.7], [0.9, 2.1]], [[0.1, 0.3], [0.3, 0.9]], np.eye(2)),  # one is thrice the other
    ],
)
@pytest.mark.slow_for("sensor0", "sensor2")
def test_an_observation_of_variance_zero_has_no_density(sensor, noise, start):
    d = dist.LinearGaussianStateSpace(np.eye(2), np.zeros((2, 2)), sensor, noise, 0, start, 2)
    y = np.zeros((2, len(sensor)))
    assert evaluate([d.log_prob(np.stack([y, y + 1]))], {})[0].tolist() == [-np.inf] * 2
    with pytest.raises(ValueError, match="variance of zero"):
        d.smooth(y).mean.eval()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"transition_covariance": -np.eye(3)}, ValueError, "positive semidefinite"),
        ({"observation_covariance": [[0, 1], [1, 0]]}, ValueError, "positive semidefinite"),
        ({"observation_covariance": [[1, 0.5], [0, 1]]}, ValueError, "symmetric"),
        ({"transition_covariance": [[1.0]]}, pg.ShapeError, r"must end in \(3, 3\)"),
        ({"observation_offset": np.zeros(3)}, pg.ShapeError, r"offset must end in \(2,\)"),
        ({"time_varying": "transition_matrix"}, pg.ShapeError, r"must end in \(5, 3, 3\)"),
    ],
)
def test_bad_parameters_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        dist.LinearGaussianStateSpace(**random_parameters(0) | change, num_steps=STEPS)


def test_a_model_may_smooth_data_with_gaps_but_not_predict_from_them():
    m, p = pg.Model(), random_parameters(0)
    d = dist.LinearGaussianStateSpace(**p, num_steps=STEPS)
    y = m.observe("y", d, Y)
    assert m.log_density({}) == pytest.approx(given(p, Y)[0], rel=1e-11)
    m.deterministic("states", d.smooth(y).mean)
    with pytest.raises(ValueError, match="which has gaps"):
        m.deterministic("residuals", y - d.smooth(y).mean[:, :2])


@pytest.mark.long
def test_a_model_is_fitted_and_forecast():
    y, m = np.array([[0.3], [np.nan], [1.5], [2.9], [2.2]]), pg.Model()
    drift = m.latent("drift", dist.HalfNormal(1))
    m.observe("y", local_level(drift, 0.5, m.data("steps", 5)), y)
    idata = pg.sample(m, 2000, chains=2, seed=1, progress=False)
    future = pg.sample_predictive(m, idata, data={"steps": 7}, seed=1)["posterior_predictive"]

    grid, longer = np.linspace(0.005, 5, 500), np.vstack([y, [[np.nan]] * 2])
    nodes = local_level(1.0, 0.5, 7).parameters
    p = {name: np.atleast_1d(evaluate([x], {})[0]) for name, x in nodes.items()}
    found = [given(p | {"transition_covariance": np.array([[x**2]])}, longer) for x in grid]
    weights = special.softmax([x[0] for x in found] - grid**2 / 2)
    row, ahead = pg.summary(idata).loc["drift"], future["y"].values[..., 6, 0]
    assert abs(row["mean"] - weights @ grid) < 4 * row["mcse_mean"]
    error = ahead.std() / np.sqrt(row["ess_bulk"])
    assert abs(ahead.mean() - weights @ [x[1][-1] for x in found]) < 4 * error
