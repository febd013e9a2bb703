"""`odeint` and `fixed_point`, against SciPy and closed forms."""

import pickle
import warnings

import numpy as np
import pytest
from scipy import integrate, linalg, optimize, special

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.autodiff.grad import drop_accuracy_checks
from probgraph.core.graph.traversal import evaluate

TIMES = np.array([0.0, 0.3, 0.3, 1.0, 2.5, 6.0])
THETA, START = np.array([1.5, 1.0, 3.0, 0.8]), np.array([2.0, 1.0])
TIGHT = {"dopri5": {"rtol": 1e-11, "atol": 1e-11}, "rk4": {"substeps": 2000}}
# Enough for seven digits on an easy problem, in few enough steps to run without compiling.
BRISK = {"dopri5": {"rtol": 1e-8}, "rk4": {"substeps": 50}}
each_method = pytest.mark.parametrize("method", ["dopri5", "rk4"])


def on_host(outputs, values=None):
    return evaluate(outputs, {x: np.asarray(value) for x, value in (values or {}).items()})


def predation(y, t, theta):
    prey, hunters = y[0], y[1]
    return [
        prey * (theta[0] - theta[1] * hunters) + 0.3 * np.sin(t),
        hunters * (theta[3] * prey - theta[2]),
    ]


def by_scipy(func, y0, times, *args, method="DOP853"):
    span, tight = (times[0], times[-1]), {"rtol": 1e-13, "atol": 1e-13, "dense_output": True}
    found = integrate.solve_ivp(lambda t, y: func(y, t, *args), span, y0, method, **tight)
    return found.sol(times).T


def differences(f, x, h=1e-5):
    return np.array([(f(x + h * e) - f(x - h * e)) / (2 * h) for e in np.eye(len(x))])


@pytest.mark.quick_for("rk4")
@each_method
def test_values_and_gradients_agree_with_scipy(method):
    theta, y0, t = pg.vector("theta"), pg.vector("y0"), pg.vector("t")
    rates = [theta[i] for i in range(4)]
    y = pg.stack(
        pg.odeint(predation, (y0[0], y0[1]), t, (rates,), method=method, **TIGHT[method]), 1
    )
    f = pg.function([theta, y0, t], [y, *pg.grad(pg.sum(y**2), [theta, y0, t])])

    def cost(theta=THETA, y0=START, t=TIMES):
        return np.sum(by_scipy(predation, y0, t, theta) ** 2)

    found, *slopes = f(THETA, START, TIMES)
    np.testing.assert_allclose(found, by_scipy(predation, START, TIMES, THETA), rtol=1e-8)
    for slope, (name, x) in zip(slopes, {"theta": THETA, "y0": START, "t": TIMES}.items()):
        expected = differences(lambda x, name=name: cost(**{name: x}), x)
        np.testing.assert_allclose(slope, expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(f(THETA, found[-1], TIMES[::-1])[0], found[::-1], rtol=1e-7)


def test_the_adaptive_method_takes_about_as_many_steps_as_scipy():
    _, info = pg.odeint(predation, START, [0.0, 10.0], (THETA,), full_output=True)
    theirs = integrate.solve_ivp(
        lambda t, y: predation(y, t, THETA), (0, 10), START, rtol=1e-6, atol=1e-9
    )
    assert on_host([info.steps])[0] == pytest.approx(theirs.nfev / 6, rel=0.1)


@each_method
def test_pytrees_and_forcing(method):
    rates, times = pg.tensor("rates", 3), np.array([0.0, 1.0, 1.5, 3.5])

    def decay(y, t, row):
        return {"mass": -row["rate"] * y["mass"], "clock": (1, 2 * t)}

    y0 = {"mass": np.array([1, 2]), "clock": (0, 0.0)}
    y = pg.odeint(decay, y0, times, forcing={"rate": rates}, method=method, **BRISK[method])
    outputs = [y["mass"], *y["clock"], pg.grad(pg.log(y["mass"][-1, 0]), rates)]
    mass, clock, square, slope = on_host(outputs, {rates: [1.0, -2.0, 0.5]})
    np.testing.assert_allclose(mass, np.exp([0, -1, 0, -1])[:, None] * [1, 2], rtol=1e-8)
    np.testing.assert_allclose([clock, square], [times, times**2], rtol=1e-10)
    np.testing.assert_allclose(slope, -np.diff(times), rtol=1e-7)


@each_method
def test_batches_and_second_derivatives(method):
    k, batch, ks = pg.scalar("k"), pg.tensor("batch", 2), np.array([0.3, 0.5])
    options = BRISK[method] | {"substeps": 12 if method == "dopri5" else 50}
    end = pg.odeint(lambda y, t: -k * y, 1.0, [0.0, 2.0], method=method, **options)[-1]
    values, curvatures = pg.vectorize([end, pg.hessian(end, k)], {k: batch})
    found = on_host([values, pg.grad(values.sum(), batch), curvatures], {batch: ks})
    np.testing.assert_allclose(found, np.exp(-2 * ks) * [[1], [-2], [4]], rtol=1e-7)


@each_method
@pytest.mark.parametrize(("dtype", "rate"), [("float32", -1.0), ("complex128", 2j)])
def test_the_dtype_is_that_of_the_state(method, dtype, rate):
    y = pg.odeint(lambda y, t: rate * y, np.ones(1, dtype), [0, 1], method=method, substeps=20)
    (found,) = on_host([y])
    assert found.dtype == dtype
    np.testing.assert_allclose(found[:, 0], np.exp([0, rate]), rtol=2e-5)


@each_method
def test_a_single_output_time_returns_the_initial_state(method):
    assert pg.odeint(lambda y, t: y, 3.0, [1.0], method=method).eval().tolist() == [3]


@each_method
def test_full_output_reports_failure_by_a_flag_and_nan(method):
    """dy/dt = a y^2 has the solution 1 / (1 - a t), which blows up at t = 1 / a."""
    a = pg.scalar("a")
    y, info = pg.odeint(
        lambda y, t: a * y**2, 1.0, [0, 1, 2], method=method, substeps=20, full_output=True
    )
    f = pg.function([a], [y, info.success])
    found, success = f(0.25)
    assert success
    np.testing.assert_allclose(found, [1, 4 / 3, 2], rtol=1e-5)
    for bad in (0.7, 1e300, np.inf, np.nan):
        np.testing.assert_equal(f(bad), [np.full(3, np.nan), False])


def test_a_fixed_step_that_is_too_long_fails_in_any_units():
    start, rate = pg.scalar("start"), pg.scalar("rate")
    _, info = pg.odeint(lambda y, t: -rate * y, start, range(5), method="rk4", full_output=True)
    succeeds = pg.function([start, rate], info.success)
    for size in 1e-12, 1e-6, 1.0, 1e6:
        assert (succeeds(size, 0.5), succeeds(size, 3.0)) == (True, False)
    assert succeeds(0.0, 3.0)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_default_tolerance_scales_with_each_entry(dtype):
    """Beside a large constant, a small entry decays, and feeds one that starts at zero."""
    start = tuple(np.array([1e6, 1e-10, 0], dtype))
    _, *small = pg.odeint(lambda y, t: (0, -y[1], y[1] - 2 * y[2]), start, [0, 10])
    expected = 1e-10 * np.exp(-10) * np.array([1, 1 - np.exp(-10)])
    np.testing.assert_allclose(np.array(on_host(small))[:, -1], expected, rtol=1e-4)


def test_small_initial_values_keep_their_relative_accuracy():
    (y,) = on_host([pg.odeint(lambda y, t: -y, 1e-10, [0, 10, 40])])
    np.testing.assert_allclose(y[1:], [4.539993e-15, 4.248354e-28], rtol=1e-4)


HARD_TO_SCALE = {
    "seed": (lambda y, t: 1e-20 + y, [0.0], 46, [1e-20 * np.expm1(46)]),
    "noise": (
        lambda y, t: np.array([0, 1]) * (0.1 * y[0] * 3 - 0.3 * y[0]) - np.array([1, 0]) * y,
        [1.0, 0],
        5,
        [np.exp(-5), 0],
    ),
    "chain": (
        lambda y, t: pg.concatenate([pg.zeros(1), y[:-1]]) - y,
        np.eye(30)[0],
        20,
        np.exp(np.arange(30) * np.log(20) - 20 - special.gammaln(np.arange(1, 31))),
    ),
    "root": (lambda y, t: pg.sqrt(t), [0.0], 4, [16 / 3]),
}


@pytest.mark.slow(optimised=False)
@pytest.mark.ci_for("chain", "noise")
@pytest.mark.parametrize("name", HARD_TO_SCALE)
def test_entries_that_start_at_zero(name):
    func, start, end, expected = HARD_TO_SCALE[name]
    y, info = pg.odeint(func, np.array(start), [0, end], full_output=True)
    found, steps = on_host([y[-1], info.steps])
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-15)
    assert steps < 500


def test_a_derivative_is_right_where_the_solution_is_at_rest():
    level, times = pg.scalar("level"), [0, 0.5, 4]

    def slope(**options):
        y = pg.odeint(lambda y, t: 3 * (level - y), 1.0, times, **options)
        return pg.grad(y[1] + y[2], level)

    found = on_host([slope(), slope(method="rk4", substeps=40)], {level: 1.0})
    np.testing.assert_allclose(found, 2 - np.exp(-1.5) - np.exp(-12), rtol=1e-5)
    with pytest.raises(ValueError, match="at rest, but its derivative"):
        slope(method="rk4", substeps=3).eval({level: 1.0})
    in_a_fit = drop_accuracy_checks(slope(method="rk4", substeps=3))  # a fit keeps the point
    assert np.isfinite(on_host([in_a_fit], {level: 1.0})).all()
    small = pg.odeint(lambda y, t: (-y[0] / 9, 3 * (level - y[1])), (1, 1e-9), times, method="rk4")
    with pytest.raises(ValueError, match="at rest, but its derivative"):
        pg.grad(small[1][-1], level).eval({level: 1e-9})


@pytest.mark.slow(optimised=False)
def test_a_derivative_is_right_in_a_coefficient_that_is_zero():
    a = pg.scalar("a")

    def slope(**options):
        y = pg.odeint(lambda y, t: a * pg.cos(20 * t) - 0.01 * y, 1.0, [0, 2], **options)
        return pg.grad(y[-1], a)

    expected = ((np.exp(40j) - np.exp(-0.02)) / (0.01 + 20j)).real
    found = on_host([slope(), slope(method="rk4", substeps=100)], {a: 0.0})
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    with pytest.raises(ValueError, match="coefficient is zero"):
        slope(method="rk4", substeps=5).eval({a: 0.0})


@pytest.mark.parametrize(
    ("func", "start"),
    [
        (lambda y, t: pg.cos(4 * np.pi * t), 1.0),
        (lambda y, t: (0, -3 * y[1]), (1.0, 1e-10)),
        (lambda y, t: (0, 1e-6 - 3 * y[1]), (1.0, 0.0)),
    ],
    ids=["time", "small", "from zero"],
)
def test_rk4_detects_errors_from_fast_time_dependence_and_small_entries(func, start):
    solves = [
        pg.odeint(func, start, range(3), method="rk4", substeps=n, full_output=True)[1].success
        for n in (1, 30)
    ]
    assert on_host(solves) == [False, True]


@pytest.mark.parametrize(
    ("func", "start", "end"),
    [
        (lambda y, t: (y[1], -y[0]), (0.0, 1.0), np.pi),
        (lambda y, t: (y[1] - pg.exp(t), y[1]), (0.0, 1.0), 2.0),
    ],
    ids=["zero at each output", "terms that cancel"],
)
def test_a_fixed_step_accepts_an_entry_near_zero(func, start, end):
    y = pg.odeint(func, start, [0, end], method="rk4", substeps=10)[0]
    assert abs(on_host([y[-1]])[0]) < 1e-3


def test_a_failure_is_an_error_that_says_why():
    a, t = pg.scalar("a"), pg.vector("t")
    f = pg.function([a, t], pg.odeint(lambda y, t: a * (y**2 - 1), 2.0, t, max_steps=1000))
    with pytest.raises(ValueError, match=r"past t\[1\].*blows up"):
        f(0.4, [0, 1, 2])
    with pytest.raises(ValueError, match=r"only t\[0\] after max_steps, which is 1000.*stiff"):
        f(-1e6, [0, 1, 2])
    with pytest.raises(ValueError, match="increasing or decreasing"):
        f(-1.0, [0, 2, 1])
    with pytest.raises(ValueError, match="Raise substeps, which is 2"):
        pg.odeint(lambda y, t: -5 * y, 1.0, [0, 1], method="rk4", substeps=2).eval()


def test_nan_in_a_rejected_step_does_not_reach_the_gradient():
    """A long step takes the tank below empty, where the root is NaN."""
    k = pg.scalar("k")
    level = pg.odeint(lambda y, t: -k * pg.sqrt(y), 1.0, [0.0, 1.99], rtol=1e-9, atol=1e-12)[-1]
    found = on_host([level, pg.grad(level, k)], {k: 1.0})
    np.testing.assert_allclose(found, [0.005**2, -1.99 * 0.005], rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"method": "euler"}, ValueError, "method must be one of"),
        ({"t": [0, 2, 1]}, ValueError, "increasing or decreasing"),
        ({"t": [0, np.nan]}, ValueError, "must be finite"),
        ({"t": 3.0}, pg.ShapeError, "t must be a vector"),
        ({"y0": {}}, ValueError, "at least one number"),
        ({"func": lambda y, t: pg.ones(3)}, pg.ShapeError, "but func returns"),
        ({"func": lambda y, t: {"y": y}}, TypeError, "but func returns"),
        ({"func": lambda y, t: 1j * y}, TypeError, "returns complex128"),
        ({"args": 1.0}, TypeError, "args must be a tuple"),
        ({"rtol": -1}, ValueError, "none negative"),
        ({"substeps": 0}, ValueError, "substeps must be a positive"),
        ({"forcing": np.ones(2)}, ValueError, "each of the 1 intervals"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        pg.odeint(**{"func": lambda y, t: y, "y0": np.ones(2), "t": [0, 1]} | change)


@pytest.mark.slow
def test_stiff_problem_agrees_with_scipy_or_raises():
    pytest.importorskip("diffrax", reason="stiff problems need Diffrax")

    def robertson(y, t, k):
        slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 1e7 * k * y[1] ** 2
        return [-slow, slow - fast, fast]

    ks, y0, times = pg.vector("ks"), np.array([1.0, 0, 0]), np.array([0, 0.1, 0.1, 10, 1e3])
    y = pg.odeint(robertson, y0, times, forcing=ks, method="kvaerno5", rtol=1e-9, atol=1e-13)
    f = pg.function([ks], [y, pg.grad(y[-1, 0], ks)])

    def exact(k):
        return by_scipy(robertson, y0, times, *k, method="LSODA")

    found, slopes = f(np.full(4, 3.0))
    np.testing.assert_allclose(found, exact([3.0]), rtol=1e-6)
    expected = differences(lambda k: exact(k)[-1, 0], np.array([3.0]), 1e-3)
    np.testing.assert_allclose(slopes.sum(), expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"past t\[2\]"):
        f([3, 3, np.nan, 3])


@pytest.mark.slow
def test_nuts_rejects_failed_solves():
    """Each path is 1 / (1 - a t), and over a third of the prior blows up before the last time."""
    m, t, y = pg.Model(), np.arange(3.0), np.array([1.0, 1.4, 2.1])
    for i, method in enumerate(["dopri5", "rk4", "fixed_point"]):
        a = m.latent(method, dist.Uniform(0, 0.8))
        if method == "fixed_point":
            path = pg.fixed_point(lambda x, a: 1 + a * t * x, np.zeros(3), (a,))
        else:
            path = pg.odeint(lambda y, t, a: a * y**2, 1.0, t, (a,), method=method, substeps=20)
        m.observe(f"y{i}", dist.Normal(path, 0.5), y)
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        idata = pg.sample(m, chains=2, seed=1, progress=False)
    grid = np.linspace(0, 0.499, 2000)
    weights = special.softmax(-2 * np.sum((1 / (1 - np.outer(grid, t)) - y) ** 2, 1))
    table = pg.summary(idata)
    assert all(idata["posterior"][name].max() < 0.5 for name in table.index)
    assert (abs(table["mean"] - weights @ grid) < 4 * table["mcse_mean"]).all()


def test_a_fixed_point_has_implicit_derivatives_of_any_order():
    """The final size z = 1 - exp(-r z) of an epidemic."""
    r, rs = pg.scalar("r"), np.array([1.3, 2.0, 4.0])
    z = pg.fixed_point(lambda z, r: -pg.expm1(-r * z), 1.0, (r,))
    outputs = [z, pg.grad(1e-30 * z, r) * 1e30, pg.jvp(z, r, 1.0), pg.hessian(z, r)]
    batch = pg.tensor("batch", 3)
    zs = pg.vectorize(z, {r: batch})
    found = on_host([*pg.vectorize(outputs, {r: batch}), pg.grad(zs.sum(), batch)], {batch: rs})

    def exact(r):
        z = optimize.brentq(lambda z: z + np.expm1(-r * z), 0.01, 1, xtol=1e-15)
        return z, z * (1 - z) / (1 - r * (1 - z))

    value, slope = np.transpose([exact(r) for r in rs])
    curvature = [(exact(r + 1e-5)[1] - exact(r - 1e-5)[1]) / 2e-5 for r in rs]
    expected = [value, slope, slope, curvature, slope]
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_a_fixed_point_may_be_a_pytree_of_any_lengths():
    a = pg.matrix("a")
    eye = pg.eye(a.shape[0])

    def update(x):
        return {"cov": a @ x["cov"] @ a.T + eye, "trace": pg.trace(x["cov"])}

    x = pg.fixed_point(update, {"cov": eye, "trace": 0})
    value = np.array([[0.5, 0.3], [-0.2, 0.6]])
    f = pg.function([a], [x["cov"], pg.grad(x["trace"], a)])
    cov, slope = pickle.loads(pickle.dumps(f))(value)

    def exact(a):
        return linalg.solve_discrete_lyapunov(a.reshape(2, 2), np.eye(2))

    np.testing.assert_allclose(cov, exact(value), rtol=1e-9)
    expected = differences(lambda a: np.trace(exact(a)), value.ravel())
    np.testing.assert_allclose(slope.ravel(), expected, rtol=1e-7)


def test_fixed_point_convergence_does_not_depend_on_units():
    rate, limit, start = pg.scalar("rate"), pg.scalar("limit"), pg.scalar("start")
    x, _ = pg.fixed_point(lambda x: (1 - rate) * x + rate * limit, start, full_output=True)
    f = pg.function([rate, limit, start], x)
    for case in (0.5, 1e-20, 0), (0.5, 1e-20, 1), (0.5, 1e20, 0), (0.03, 5, 1), (1.9, 5, 1):
        assert f(*case) == pytest.approx(case[1], rel=5e-11, abs=0)
    assert abs(f(0.05, 0, 1)) < 1e-14
    assert np.isnan(f(1e-12, 5, 1))  # its first step is already within the tolerance


def test_a_fixed_point_that_is_not_found_is_a_flag_or_an_error():
    a = pg.scalar("a")
    x, info = pg.fixed_point(lambda x: 1 + a * x, 0.0, max_steps=100, full_output=True)
    f = pg.function([a], [x, pg.grad(x, a), info.success, info.steps])
    np.testing.assert_allclose(f(0.5)[:3], [2, 4, True])
    np.testing.assert_equal(f(-1.0), [np.nan, np.nan, False, 100])
    np.testing.assert_equal(f(np.nan), [np.nan, np.nan, False, 1])

    x = pg.fixed_point(lambda x: 1 + a * x, -1.0, max_steps=100)
    f = pg.function([a], [x, pg.grad(x, a)])
    with pytest.raises(
        ValueError, match=r"iteration of fixed_point had not converged after max_steps"
    ):
        f(-1.0)
    with pytest.raises(ValueError, match="derivative of fixed_point had not converged"):
        f(2.0)  # it starts at the fixed point, which repels
