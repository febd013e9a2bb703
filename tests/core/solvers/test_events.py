"""`odeint` where the right-hand side jumps, bends or peaks, against closed forms."""

from contextlib import nullcontext

import jax
import numpy as np
import pytest
from scipy import integrate

import probgraph as pg
from probgraph.core.graph.traversal import evaluate

T, C = pg.scalar("T"), 1.3


def on_host(outputs, values=None):
    return evaluate(outputs, {x: np.asarray(value, float) for x, value in (values or {}).items()})


def inflow(*windows, end=3.0):
    """y(end) for y' = [t is in a window] - y from 0."""
    return sum(np.exp(min(b, end) - end) - np.exp(min(a, end) - end) for a, b in windows)


def slope_of(f, x, h=1e-6):
    return (f(x + h) - f(x - h)) / (2 * h)


@pytest.mark.parametrize("method", ["dopri5", "rk4"])
def test_an_infusion_between_outputs_is_not_stepped_over(method):
    y = pg.odeint(
        lambda y, t: 200 * ((t > 8) & (t < 8.5)) - 0.1 * y, 0.0, [0, 12, 24], method=method
    )
    assert on_host([y])[0][1] == pytest.approx(68.736087, rel=2e-6)


@pytest.mark.quick_for("dopri5")
@pytest.mark.parametrize("method", ["dopri5", "rk4"])
@pytest.mark.parametrize("times", [[0, 3], [0, 1, 1, 3]], ids=["between", "on_an_output"])
def test_the_derivative_in_a_switch_time(method, times):
    end = pg.odeint(lambda y, t: (t < T) - y, 0.0, times, method=method)[-1]
    assert on_host([pg.grad(end, T)], {T: 1})[0] == pytest.approx(0.13533528, rel=2e-5)


def in_a_loop(t):
    return pg.loop(lambda n, c: (n + (abs(t - c) < 0.01), None), 0.0, T + np.arange(2.0))[0]


def window(c):
    return [(c - 0.01, c + 0.01)]


# Each is 1 in the windows, which move with T.
SPELLINGS = {
    "abs": (lambda t: abs(t - T) < 0.01, window),
    "square": (lambda t: (t - T) ** 2 < 1e-4, window),
    "product": (lambda t: (t - T - 0.01) * (t - T + 0.01) < 0, window),
    "sign": (lambda t: (pg.sign(t - T + 0.01) - pg.sign(t - T - 0.01)) / 2, window),
    "heaviside": (lambda t: pg.heaviside(2 * T - 3 * t, 0.5), lambda c: [(0, 2 * c / 3)]),
    "twice": (lambda t: 0.5 * (t < T) + pg.where(t >= T, 0, 0.5), lambda c: [(0, c)]),
    "cond": (
        lambda t: pg.cond(t > T - 0.01, lambda: 1.0 * (t < T + 0.01), lambda: 0.0),
        window,
    ),
    "mod": (lambda t: t % T < 0.01, lambda c: [(k * c, k * c + 0.01) for k in range(3)]),
    "index": (lambda t: pg.constant([0.0, 1, 0])[pg.astype(t / T, int)], lambda c: [(c, 2 * c)]),
    "searchsorted": (
        lambda t: pg.constant([0.0, 1, 0])[pg.searchsorted(T + np.array([-0.01, 0.01]), t)],
        window,
    ),
    "nearest": (
        lambda t: pg.argmin(abs(t - T - np.array([-0.02, 0, 0.02]))) == 1,
        window,
    ),
    "argsort": (lambda t: pg.argsort(pg.stack([T, t]))[0], lambda c: [(0, c)]),
    "vector": (
        lambda t: pg.sum(abs(t - T * np.array([1, 2])) < 0.01),
        lambda c: window(c) + window(2 * c),
    ),
    "wave": (
        lambda t: pg.cos(5 * (t - T)) > np.cos(0.05),
        lambda c: [x for k in (-1, 0, 1) for x in window(c + k * 2 * np.pi / 5)],
    ),
    "loop": (in_a_loop, lambda c: window(c) + window(c + 1)),
}


@pytest.mark.quick_for("mod")
@pytest.mark.ci_for("mod", "abs", "heaviside", "cond", "index", "searchsorted", "wave")
@pytest.mark.parametrize("name", SPELLINGS)
def test_switch_in_time_is_found_in_every_spelling(name):
    is_on, windows = SPELLINGS[name]
    end = pg.odeint(lambda y, t: is_on(t) - y, 0.0, [0, 3])[-1]
    expected = inflow(*windows(C)), slope_of(lambda c: inflow(*windows(c)), C)
    np.testing.assert_allclose(on_host([end, pg.grad(end, T)], {T: C}), expected, rtol=2e-5)


PULSES = {
    "gaussian": lambda xp, x: xp.exp(-(x**2)),
    "lorentzian": lambda xp, x: 1 / (1 + x**8),
    "sigmoids": lambda xp, x: xp.tanh(x + 1) - xp.tanh(x - 1),
    "triangle": lambda xp, x: xp.maximum(0, 1 - abs(x)),
    "interp": lambda xp, x: xp.interp(x, np.array([-1.0, 0, 2]), np.array([0.0, 1, 0])),
    "root": lambda xp, x: xp.where(abs(x) < 1, xp.sqrt(1 - x**2) ** 3, 0),
}


@pytest.mark.slow(optimised=False)
@pytest.mark.ci_for("gaussian")
@pytest.mark.parametrize("name", PULSES)
def test_a_narrow_pulse_is_not_stepped_over(name):
    """T is the width."""
    start = pg.scalar("start")
    end = pg.odeint(lambda y, t: PULSES[name](pg, (t - C) / T) - y, start, [0, 3])[-1]

    def gain(width):
        def integrand(x):
            return PULSES[name](np, x) * np.exp(width * x + C - 3)

        with np.errstate(invalid="ignore"):
            return width * integrate.quad(integrand, -30, 30, points=[-1, 0, 1, 2])[0]

    for y0 in 0.0, 1e-3:
        value, slope = on_host([end, pg.grad(end, T)], {T: 1e-3, start: y0})
        assert value == pytest.approx(gain(1e-3) + y0 * np.exp(-3), rel=2e-5)
        assert slope == pytest.approx(slope_of(gain, 1e-3), rel=1e-3)


@pytest.mark.long
def test_a_pulse_may_share_its_formula_with_the_state():
    end = pg.odeint(lambda y, t: pg.exp(-y - ((t - 7) / 0.01) ** 2), 1.0, [0, 20])[-1]
    assert on_host([end])[0] == pytest.approx(np.log(np.e + 0.01 * np.sqrt(np.pi)), rel=1e-5)


@pytest.mark.long
def test_derivative_across_a_switch_at_equilibrium():
    end = pg.odeint(lambda y, t: 5 * (pg.where(t > 8, T, 1) - y), 0.0, [0, 8.3])[-1]
    assert on_host([pg.grad(end, T)], {T: 1})[0] == pytest.approx(-np.expm1(-1.5), rel=1e-5)


@pytest.mark.slow(optimised=False)
def test_switches_that_coincide_each_have_their_derivative():
    stops, weights = pg.vector("stops"), np.array([1.0, 2, 4])
    end = pg.odeint(lambda y, t: pg.sum(weights * (t < stops)) - y, 0.0, [0, 3])[-1]
    found = pg.grad(end, stops).eval({stops: [1.0, 1, 1]})
    np.testing.assert_allclose(found, weights * np.exp(-2), rtol=1e-5)


@pytest.mark.slow(optimised=False)
def test_second_derivatives_in_a_switch_time_and_backwards():
    """From y(3) = 0 back to 0, y' = [t T < 1] + y gives exp(-1 / T) - 1."""
    end = pg.odeint(lambda y, t: (t * T < 1) + y, 0.0, [3, 0], rtol=1e-8, max_steps=100)[-1]
    found = on_host([end, pg.grad(end, T), pg.grad(pg.grad(end, T), T)], {T: C})
    e = np.exp(-1 / C)
    np.testing.assert_allclose(found, [e - 1, e / C**2, e * (1 - 2 * C) / C**4], rtol=1e-6)


def test_a_table_by_day_is_never_read_past_its_end():
    rates = pg.constant([1.0, -2, 0.5])
    paths = [
        pg.odeint(lambda y, t: -rates[pg.astype(t, int)] * y, 1.0, times)[-1]
        for times in ([0, 3, 3], [3, 0])
    ]
    np.testing.assert_allclose(on_host(paths), np.exp([0.5, -0.5]), rtol=1e-5)


@pytest.mark.long
def test_a_switch_time_may_come_from_the_forcing():
    stops = pg.tensor("stops", 3)
    end = pg.odeint(lambda y, t, stop: (t < stop) - y, 0.0, range(4), forcing=stops)[-1]
    value, slopes = on_host([end, pg.grad(end, stops)], {stops: [0.5, 0.2, 2.5]})
    assert value == pytest.approx(inflow((0, 0.5), (2, 2.5)), rel=1e-5)
    np.testing.assert_allclose(slopes, [np.exp(-2.5), 0, np.exp(-0.5)], rtol=1e-5)


def throw(y, t):
    return y[1], -2.0, 1.0 * (y[0] > T)


ON_STATE = {
    "threshold": (
        lambda y, t: pg.where(y > T, -y, -3 * y),
        2.0,
        lambda c: c * np.exp(-3 * (3 - np.log(2 / c))),
    ),
    "empties": (lambda y, t: (pg.where(y[0] > 0, -T, 0), y[0]), (1.0, 0.0), lambda c: 0.5 / c),
    "root": (
        lambda y, t: (pg.where(y[0] > 0, -T * pg.sqrt(y[0]), 0), y[0]),
        (1.0, 0.0),
        lambda c: 2 / (3 * c),
    ),
    "clock": (
        lambda y, t: (1, (abs(y[0] - T) < 0.01) - y[1]),
        (0.0, 0.0),
        lambda c: inflow(*window(c)),
    ),
    "phase": (
        lambda y, t: (10, 1.0 * (pg.sin(y[0]) > T - 0.31)),
        (0.0, 0.0),
        lambda c: np.arccos(c - 0.31),  # 5 windows, each of 2 arccos / 10
    ),
    "grazes": (throw, (0.3001, 2.0, 0.0), lambda c: 2 * np.sqrt(1.3001 - c)),
}


@pytest.mark.slow(optimised=False)
@pytest.mark.ci_for("threshold")
@pytest.mark.parametrize("name", ON_STATE)
def test_derivative_across_a_switch_on_the_state(name):
    func, start, exact = ON_STATE[name]
    path = pg.odeint(func, start, [0, 3])
    end = (path[-1] if isinstance(path, tuple) else path)[-1]
    found = on_host([end, pg.grad(end, T)], {T: C})
    np.testing.assert_allclose(found, [exact(C), slope_of(exact, C, 1e-8)], rtol=1e-4)


@pytest.mark.slow(optimised=False)
def test_jumps_that_cannot_be_located_are_refused():
    with pytest.raises(ValueError, match="both sides of a switch"):
        pg.odeint(lambda y, t: 0.1 - pg.sign(y), 1.0, [0, 3]).eval()
    with pytest.raises(ValueError, match="jump inside wrap_jax"):
        pg.odeint(pg.wrap_jax(lambda y, t: (t > 1) - y), 0.0, [0, 3])
    with pytest.raises(ValueError, match="jump inside a while loop"):
        pg.odeint(lambda y, t: pg.while_loop(lambda s: s > 24, lambda s: s - 24, t), 0.0, [0, 99])
    doses = pg.vector("doses")
    with pytest.raises(ValueError, match="jumps inside a loop"):
        pg.odeint(
            lambda y, t: pg.loop(lambda n, c: (n + (t > c), None), 0.0, doses)[0], 0.0, [0, 1]
        )


def repeat(goes_on, step, start):
    return pg.while_loop(goes_on, step, start, max_steps=50)


@pytest.mark.parametrize(
    ("func", "place"),
    [
        (lambda y: pg.wrap_jax(lambda y, level: 1.0 + (y > level))(y, T), "wrap_jax"),
        (lambda y: repeat(lambda x: x < 5, lambda x: x + 1 + (y > T), 0.0), "a while loop"),
        (lambda y: repeat(lambda n: n < T * y, lambda n: n + 1, 0.0), "a while loop"),
        (lambda y: pg.wrap_jax(jax.nn.softplus)(T * y), None),
        (lambda y: pg.wrap_jax(jax.nn.logsumexp)(pg.stack([T, y])), None),
        (lambda y: repeat(lambda x: abs(x * x - y) > 1e-9, lambda x: (x + y / x) / 2, T), None),
        (lambda y: pg.fixed_point(lambda x: x / 2 + T * y, 0.0), None),
    ],
)
def test_a_hidden_jump_on_the_state_has_no_derivative(func, place):
    end = pg.odeint(lambda y, t: func(y), 1.0, [0, 1], method="rk4")[-1]
    with pytest.raises(ValueError, match=f"jump inside {place}") if place else nullcontext():
        pg.grad(end, T)


@pytest.mark.long
def test_a_stiff_problem_with_a_switch():
    pytest.importorskip("diffrax", reason="stiff problems need Diffrax")

    def func(y, t):
        return (t < T) - y[0], 1e6 * (y[0] - y[1])

    end = pg.odeint(func, (0.0, 0.0), [0, 3], method="kvaerno5")[1][-1]
    found = pg.function([T], [end, pg.grad(end, T)])(1.0)
    np.testing.assert_allclose(found, [inflow((0, 1)), np.exp(-2)], rtol=1e-4)
