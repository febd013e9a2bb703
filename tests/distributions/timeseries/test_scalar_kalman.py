"""The filter for one observation a step, against the dense normal and the square-root filter."""

import numpy as np
import pytest
from scipy import linalg

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.control_flow.batching import vectorize
from probgraph.core.graph.traversal import evaluate
from probgraph.distributions.timeseries import kalman, scalar_kalman
from probgraph.distributions.timeseries.transitions import Transition, possible_entries
from tests.distributions.timeseries.test_linear_gaussian import (
    STEPS,
    VARYING,
    given,
    random_parameters,
)

Y = np.array([[0.3], [np.nan], [-0.5], [2.0], [1.2]])
SEEN = ~np.isnan(Y)


def scalar_parameters(seed, lead=(), rank=3):
    p = random_parameters(seed, lead, rank)
    return p | {
        "observation_matrix": p["observation_matrix"][..., :1, :],
        "observation_covariance": p["observation_covariance"][..., :1, :1],
        "observation_offset": p["observation_offset"][..., :1],
    }


def arguments(d, y):
    return d._all_steps, pg.constant(np.nan_to_num(y)), pg.constant(~np.isnan(y))


def is_fast(d, y):
    _, is_accurate = scalar_kalman._forward(*arguments(d, y), scalar_kalman._VAGUE_FILTER)
    return evaluate([is_accurate], {})[0]


@pytest.mark.parametrize("varying", [(), VARYING], ids=["fixed", "varying"])
@pytest.mark.slow_for("varying")
def test_a_batch_has_the_density_and_the_gradients_of_the_dense_normal(varying):
    lead = (STEPS,) * bool(varying)
    p, other = scalar_parameters(0, lead, rank=1), scalar_parameters(1, lead)
    inputs = {name: pg.tensor(name, x.shape) for name, x in p.items()}
    y, ys, weights = pg.tensor("y", (2, *Y.shape)), np.stack([Y, 1 - Y]), np.array([1.0, -3.0])
    d = dist.LinearGaussianStateSpace(**inputs, num_steps=STEPS, time_varying=varying)
    total = d.log_prob_observed(y, SEEN) @ weights
    values = dict(zip([y, *inputs.values()], [ys, *p.values()]))
    value, in_y, *slopes = evaluate([total, *pg.grad(total, list(values))], values)

    def exact(p, ys=ys):
        return weights @ [given(p, y)[0] for y in ys]

    assert is_fast(dist.LinearGaussianStateSpace(**p, num_steps=STEPS, time_varying=varying), Y)
    assert value == pytest.approx(exact(p), rel=1e-11)
    assert in_y.sum() == pytest.approx((exact(p, ys + 1) - exact(p, ys - 1)) / 2, rel=1e-9)
    for (name, way), slope in zip(other.items(), slopes):
        up, down = (exact(p | {name: p[name] + h * way}) for h in (1e-6, -1e-6))
        assert np.sum(slope * way) == pytest.approx((up - down) / 2e-6, rel=1e-5)


@pytest.mark.parametrize("noise", [1.0, 0.0])
@pytest.mark.slow_for("0.0")
def test_smoothed_means_equal_those_of_the_dense_normal(noise):
    p = scalar_parameters(0) | {"observation_covariance": np.array([[noise]])}
    d = dist.LinearGaussianStateSpace(**p, num_steps=STEPS)
    found = evaluate(scalar_kalman.smoothed_means(*arguments(d, Y)), {})
    assert is_fast(d, Y) == bool(noise)
    np.testing.assert_allclose(np.append(*found), given(p, Y)[1], atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moves", "shocks", "noise", "start", "fast"),
    [
        ([[1, 1], [0, 1]], [1e-3, 1e-5], 0.01, 1e8, True),  # a vague start
        ([[1.2, 0.3], [-0.4, 1.3]], [1, 1], 1, 1, True),  # explosive, as any asymmetry would be
        ([[1, 1], [0, 1]], [1e-3, 1e-5], 0.01, 1e20, False),
        ([[0, 0], [1, 0]], [1e12, 1e-3], 1e-3, 1, False),  # a huge variance is seen, and moved on
        ([[0.5, 0.2], [1, 0]], [1, 0], 0, 1, False),  # exact observations
    ],
)
def test_no_digits_are_lost_beside_the_square_root_filter(moves, shocks, noise, start, fast):
    y = np.random.default_rng(0).normal(size=(120, 1))
    d = dist.LinearGaussianStateSpace(
        moves, np.diag(shocks), [[1, 0]], [[noise]], 0, start * np.eye(2), len(y)
    )
    found, exact = evaluate([x.log_prob(*arguments(d, y)) for x in (scalar_kalman, kalman)], {})
    assert is_fast(d, y) == fast
    assert found == pytest.approx(exact, rel=1e-12)


@pytest.mark.slow
def test_second_derivatives_hold_at_a_singular_start():
    p, x = scalar_parameters(0, rank=1), pg.scalar("x")

    def at(x):
        names = "initial_covariance", "transition_covariance", "transition_matrix"
        return p | {name: p[name] + x * np.eye(3) for name in names}

    d = dist.LinearGaussianStateSpace(**at(x), num_steps=STEPS)
    (found,) = evaluate([pg.grad(pg.grad(d.log_prob_observed(Y, SEEN), x), x)], {x: np.zeros(())})
    exact = np.dot([1, -2, 1], [given(at(h), Y)[0] for h in (-1e-4, 0, 1e-4)]) / 1e-8
    assert found == pytest.approx(exact, rel=1e-4)


@pytest.mark.slow(optimised=False)
def test_each_member_of_a_vectorized_batch_takes_its_own_filter():
    p, x = scalar_parameters(0), pg.vector("x", shape=(2,))

    def at(noise):
        return p | {"observation_covariance": noise * np.ones((1, 1))}

    def log_prob(noise):
        return dist.LinearGaussianStateSpace(**at(noise), num_steps=STEPS).log_prob_observed(
            Y, SEEN
        )

    one = pg.scalar("one")
    (each,) = vectorize([log_prob(one)], {one: x})
    values, slopes = evaluate([each, pg.grad(each.sum(), x)], {x: np.array([0.0, 1.0])})
    exact = np.array([[given(at(r + h), Y)[0] for r in (0, 1)] for h in (-1e-6, 0, 1e-6)])
    np.testing.assert_allclose(values, exact[1], rtol=1e-11)
    np.testing.assert_allclose(slopes, (exact[2] - exact[0]) / 2e-6, rtol=1e-5)


def test_zeros_are_followed_through_a_formula_and_skipped_in_products():
    season = np.eye(11, k=-1) - np.eye(11)[:, :1]
    fixed, x = linalg.block_diag([[1, 1], [0, 0]], season), pg.scalar("x")
    matrix = pg.asarray(fixed).at[1, 1].set(pg.exp(x)) + x * np.eye(13, k=12)
    dense = evaluate([matrix], {x: np.ones(())})[0]
    np.testing.assert_array_equal(entries := possible_entries(matrix), dense != 0)
    assert possible_entries(pg.exp(matrix)).all()
    f, other = Transition(matrix, entries), np.random.default_rng(0).normal(size=(2, 13, 13))
    found = evaluate([f @ pg.constant(other), f.mT @ pg.constant(other)], {x: np.ones(())})
    np.testing.assert_allclose(found, [dense @ other, dense.T @ other], atol=1e-14)
