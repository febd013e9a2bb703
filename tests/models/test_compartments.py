import numpy as np
import pytest
from scipy.integrate import solve_ivp

import probgraph as pg
from probgraph.models import runge_kutta
from probgraph.models.compartments import Flow, integrate
from probgraph.models.epidemics import SIR_STEPS

DAYS, START = 14, {"s": 762.0, "e": 0.0, "i": 1.0, "r": 0.0}


def scipy_seir(rates):
    beta, rho, gamma = rates

    def derivative(t, y):
        infections, onsets, removals = beta * y[0] * y[2] / 763, rho * y[1], gamma * y[2]
        return [-infections, infections - onsets, onsets - removals, removals]

    times, start = np.arange(1, DAYS + 1), list(START.values())
    return solve_ivp(derivative, (0, DAYS), start, "LSODA", times, rtol=1e-11, atol=1e-11).y


@pytest.fixture(scope="module")
def our_seir():
    """The compartments by day, and the gradient of the sum of I squared."""
    rates = pg.tensor("rates", shape=(3,))
    beta, rho, gamma = rates
    flows = [
        Flow("s", "e", lambda y: beta * y["i"] / 763),
        Flow("e", "i", rho),
        Flow("i", "r", gamma),
    ]
    sizes = integrate(flows, START, days=DAYS, steps_per_day=SIR_STEPS)
    gradient = pg.grad(pg.sum(sizes["i"] ** 2), rates)
    return pg.function([rates], [pg.stack(list(sizes.values())), gradient])


@pytest.mark.parametrize("rates", [(4.0, 1.1, 0.53), (1.2, 0.67, 0.4), (0.3, 0.5, 0.6)])
def test_solution_matches_scipy_and_conserves_the_population(our_seir, rates):
    sizes, _ = our_seir(rates)
    np.testing.assert_allclose(sizes, scipy_seir(rates), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(sizes.sum(axis=0), 763, rtol=1e-13)


def test_gradient_matches_differences_of_scipy(our_seir):
    rates, h = np.array([4.0, 1.1, 0.53]), 1e-4

    def cost(x):
        return np.sum(scipy_seir(x)[2] ** 2)

    expected = [(cost(rates + h * e) - cost(rates - h * e)) / (2 * h) for e in np.eye(3)]
    np.testing.assert_allclose(our_seir(rates)[1], expected, rtol=1e-3)


def test_any_rates_give_an_accurate_solution_or_none(our_seir):
    accepted = 0
    for rates in np.exp(np.random.default_rng(0).uniform(-3, 5, (200, 3))):
        sizes, _ = our_seir(rates)
        if not np.isnan(sizes).all():
            accepted += 1
            np.testing.assert_allclose(sizes, scipy_seir(rates), rtol=0.01, atol=0.01)
    assert 20 < accepted < 180


def test_a_step_at_the_edge_of_stability_is_rejected():
    # Here a step multiplies y by 1, so the numbers stay finite and plausible, and are wrong.
    path = runge_kutta.solve(
        lambda y: {"y": -2.785293563405 * y["y"]}, {"y": 100.0}, days=3, steps_per_day=1
    )
    assert np.isnan(path["y"].eval()).all()


def test_the_error_is_of_fourth_order():
    def error(steps):
        path = runge_kutta.solve(
            lambda y: {"y": y["y"] * (1 - y["y"])}, {"y": 0.1}, days=2, steps_per_day=steps
        )
        return path["y"].eval()[-1] - 1 / (1 + 9 * np.exp(-2))

    assert np.log2(error(8) / error(16)) == pytest.approx(4, abs=0.1)
