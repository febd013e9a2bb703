import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import eigvals

import probgraph as pg
from probgraph.core.graph.traversal import evaluate
from probgraph.models import (
    SEIR,
    SEIRD,
    Compartments,
    Flow,
    Infection,
    integrate,
    reproduction_number,
)
from probgraph.models.epidemics.compartments import spectral_radius

DAYS, NAMES = 14, [*SEIR.names, *SEIR.flows]


def scipy_seir(rates):
    """The compartments and the daily flows."""
    beta, rho, gamma = rates

    def derivative(t, y):
        flows = beta * y[0] * y[2] / 763, rho * y[1], gamma * y[2]
        return [-flows[0], flows[0] - flows[1], flows[1] - flows[2], flows[2], *flows]

    times, start = np.arange(DAYS + 1), [762, 0, 1, 0, 0, 0, 0]
    y = solve_ivp(derivative, (0, DAYS), start, "LSODA", times, rtol=1e-11, atol=1e-11).y
    return np.vstack([y[:4, 1:], np.diff(y[4:])])


@pytest.fixture(scope="module")
def our_seir():
    """The same as a fit solves it, the gradient of the squared onsets, and as a simulation does."""
    rates = pg.tensor("rates", shape=(3,))
    beta, rho, gamma = rates
    p = {"beta": beta, "latent_period": 1 / rho, "infectious_period": 1 / gamma, "population": 763}
    fixed, refined = (
        integrate(SEIR, {"susceptible": 762, "infectious": 1}, p, DAYS, refine=refine)
        for refine in (False, True)
    )
    gradient = pg.grad(pg.sum(fixed["onsets"] ** 2), rates)
    tables = [pg.stack([path[name] for name in NAMES]) for path in (fixed, refined)]
    return pg.function([rates], [tables[0], gradient, tables[1]])


@pytest.mark.parametrize("rates", [(4.0, 1.1, 0.53), (1.2, 0.67, 0.4), (0.3, 0.5, 0.6)])
def test_sizes_and_incidence_match_scipy(our_seir, rates):
    fixed, _, refined = our_seir(rates)
    np.testing.assert_allclose(fixed, scipy_seir(rates), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(refined, fixed, rtol=1e-12)


@pytest.mark.parametrize("rates", [(4.0, 1.1, 0.53), (3.0, 90.0, 0.53)], ids=["whole", "divided"])
def test_gradient_matches_differences_of_scipy(our_seir, rates):
    rates, h = np.array(rates), 1e-4

    def cost(x):
        return np.sum(scipy_seir(x)[5] ** 2)

    expected = [(cost(rates + h * e) - cost(rates - h * e)) / (2 * h) for e in np.eye(3)]
    np.testing.assert_allclose(our_seir(rates)[1], expected, rtol=1e-3)


def test_steps_that_are_too_long_are_divided(our_seir):
    for rates in np.exp(np.random.default_rng(0).uniform(-3, 6, (60, 3))):
        fitted, _, simulated = our_seir(rates)
        if rates.max() < 100 or not np.isnan(fitted).all():
            np.testing.assert_allclose(fitted, simulated, rtol=1e-12)
        np.testing.assert_allclose(simulated, scipy_seir(rates), rtol=0.01, atol=0.01)
        np.testing.assert_allclose(simulated[:4].sum(axis=0), 763, rtol=1e-12)
        assert (simulated >= 0).all()


@pytest.mark.long
def test_second_derivatives_pass_through_divided_steps():
    """Of 1,000 exposed, 1000 exp(-rate) are left after a day."""
    rate = pg.scalar("rate")
    p = {"beta": 0.0, "latent_period": 1 / rate, "infectious_period": 1.0, "population": 1e3}
    left = integrate(SEIR, {"exposed": 1e3}, p, 1, steps_per_day=1)["exposed"][0]
    found = evaluate([pg.grad(pg.grad(left, rate), rate)], {rate: np.array(2.0)})
    np.testing.assert_allclose(found, 1e3 * np.exp(-2), rtol=1e-3)


@pytest.mark.slow(optimised=False)
def test_a_rate_may_jump_within_a_day():
    begins = pg.scalar("begins")
    flow = Flow("susceptible", "immune", lambda y, p, t: 0.5 * (t > p["begins"]))
    path = integrate(Compartments({"doses": flow}), {"susceptible": 100}, {"begins": begins}, 3)
    outputs = [path["doses"], pg.grad(path["susceptible"][-1], begins)]
    doses, slope = evaluate(outputs, {begins: np.array(1.3)})
    left = 100 * np.exp([0, 0, -0.35, -0.85])
    np.testing.assert_allclose([*doses, slope], [*-np.diff(left), 0.5 * left[-1]], rtol=1e-6)


def test_a_negative_rate_has_no_solution(our_seir):
    assert np.isnan(our_seir([-1.0, 1.0, 1.0])[2]).all()


def test_stages_groups_branches_and_rates_that_change_match_scipy():
    sizes, contacts = np.array([300.0, 700.0]), np.array([[3.0, 1.0], [0.4, 1.5]])
    beta, fatality = np.linspace(0.9, 0.2, DAYS), np.array([0.1, 0.4])
    waning = Flow("recovered", "susceptible", lambda y, p, t: 0.01 * t)
    model = Compartments({**SEIRD.flows, "waning": waning}, {"exposed": 2, "infectious": 2})
    p = {"latent_period": 2.0, "infectious_period": 4.0, "fatality": fatality}
    p |= {"population": sizes, "contacts": contacts}
    start = {"susceptible": sizes - [5, 0], "exposed": [5, 0]}
    path = integrate(model, start, p, DAYS, daily={"beta": beta})
    ours = pg.stack([path[name] for name in [*model.names, "deaths"]], 1).eval()

    def derivative(t, y, beta):
        s, e1, e2, i1, i2, r, _ = y.reshape(7, 2)
        new, out, back = beta * s * (contacts @ ((i1 + i2) / sizes)), i2 / 2, 0.01 * t * r
        change = back - new, new - e1, e1 - e2, e2 - i1 / 2, i1 / 2 - out
        return np.ravel([*change, (1 - fatality) * out - back, fatality * out])

    y = np.zeros((7, 2))
    y[:2] = list(start.values())
    for day in range(DAYS):
        dead, span = y[6], (day, day + 1)
        y = solve_ivp(derivative, span, y.ravel(), args=[beta[day]], rtol=1e-10, atol=1e-10).y
        y = y[:, -1].reshape(7, 2)
        expected = [y[0], y[1] + y[2], y[3] + y[4], y[5], y[6], y[6] - dead]
        np.testing.assert_allclose(ours[day], expected, rtol=1e-4, atol=1e-4)


def test_the_reproduction_number_is_that_of_f_over_v():
    # Two kinds of susceptible, a mild and a severe course, relapse, and two groups.
    flows = {
        "infections": Flow("s", "e", Infection(mild=0.5, severe=1)),
        "breakthroughs": Flow("v", "mild", Infection(mild=0.1, severe="leak")),
        "mild_onsets": Flow("e", "mild", 0.3),
        "severe_onsets": Flow("e", "severe", "worsen"),
        "improvements": Flow("severe", "mild", 0.25),
        "relapses": Flow("mild", "severe", 0.05),
        "recoveries": Flow("mild", "r", 0.2),
        "waning": Flow("r", "s", 0.01),
    }
    sizes, contacts = np.array([100.0, 400.0]), np.array([[2.0, 1.0], [0.25, 3.0]])
    s, v, worsen = np.array([60.0, 100.0]), np.array([30.0, 250.0]), np.array([0.1, 0.4])
    p = {"beta": 0.3, "leak": 0.2, "worsen": worsen, "population": sizes, "contacts": contacts}
    y = dict.fromkeys(["e", "mild", "severe", "r"], np.zeros(2)) | {"s": s, "v": v}

    one, zero, mixing = np.eye(2), np.zeros((2, 2)), 0.3 * contacts / sizes
    new = np.vstack(
        [np.kron([0, 0.5, 1], s[:, None] * mixing), np.kron([0, 0.1, 0.2], v[:, None] * mixing)]
    )
    moves = [
        [np.diag(0.3 + worsen), zero, zero],
        [-0.3 * one, 0.25 * one, -0.25 * one],
        [-np.diag(worsen), -0.05 * one, 0.25 * one],
    ]
    expected = max(abs(eigvals(np.pad(new, ((0, 2), (0, 0))) @ np.linalg.inv(np.block(moves)))))
    assert reproduction_number(Compartments(flows), y, p).eval() == pytest.approx(expected, 1e-10)


def test_the_spectral_radius_of_awkward_matrices():
    x = pg.tensor("x", shape=(2, 2))
    radius = pg.function([x], spectral_radius(x))
    # Hosts and vectors; groups that never meet; one that infects the other only; nobody.
    for matrix in [[0, 9], [1, 0]], [[2, 0], [0, 2.001]], [[2, 5], [0, 2]], [[0, 0], [0, 0]]:
        assert radius(np.array(matrix, float)) == pytest.approx(max(abs(eigvals(matrix))), 1e-9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Compartments({}), "at least one flow"),
        (lambda: Compartments({"x": Flow("a", "a", 1)}), "between two compartments"),
        (lambda: Compartments({"a": Flow("a", "b", 1)}), "both a flow and a compartment"),
        (lambda: Compartments({"x": Flow("a", "b", Infection(c=1))}), "'c', which is no"),
        (lambda: SEIR.with_stages(recovered=2), "cannot have stages"),
        (lambda: SEIR.with_stages(exposed=0), "positive integer"),
        (lambda: integrate(SEIR, {"ill": 1}, {}, 3), "no compartment 'ill'"),
    ],
)
def test_bad_compartments_are_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()
