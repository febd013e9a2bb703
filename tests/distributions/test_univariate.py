"""Every univariate distribution of the table, against SciPy, mpmath and its own draws."""

import inspect

import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import known_value
from probgraph.distributions.base.distribution import (
    checked_quantile,
    declared_parameters,
    typical_range,
)
from tests.distributions.univariate_table import TABLE

each_row = pytest.mark.parametrize("row", TABLE, ids=lambda row: row.id)
# These only convert their parameters to another family's, which has the checks in CI.
long_for_converted = pytest.mark.long_for(
    "BetaProportion", "GammaPoisson", "NegativeBinomial", "AsymmetricLaplaceQuantile"
)
METHODS = "log_prob", "log_cdf", "log_sf"
NO_CLOSED_ENTROPY = {
    "SkewNormal",
    "Poisson",
    "NegativeBinomial2",
    "NegativeBinomial",
    "GammaPoisson",
    "Binomial",
    "BetaBinomial",
    "HyperGeometric",
}
MASSES = np.array([1e-3, 0.031, 0.2713, 0.4999, 0.6123, 0.971, 0.9991])


def symbolic(row, length, dtype="float64"):
    parameters = [pg.tensor(name, shape=(length,), dtype=dtype) for name in row.names.split()]
    return row.build(*parameters), parameters


def columns(cases, dtype="float64"):
    return list(np.array(cases, dtype).T)


def test_the_table_holds_every_univariate_family():
    modules = {row.family.__module__ for row in TABLE}
    families = {x for x in vars(dist).values() if inspect.isclass(x) and x.__module__ in modules}
    assert families - {row.family for row in TABLE} == {
        dist.Flat,
        dist.Categorical,
        dist.OrderedLogistic,
        dist.OrderedProbit,
    }


@pytest.mark.slow_for(
    "BetaBinomial",
    "HyperGeometric",
    "Binomial-logits",
    "Chi2",
    "HalfStudentT",
    "InverseGamma",
    "NegativeBinomial",
    "GammaPoisson",
    "BetaProportion",
    "NegativeBinomial2",
    "AsymmetricLaplace",
    "AsymmetricLaplaceQuantile",
    "Gompertz",
    "Rayleigh",
    "VonMises",
)
@each_row
def test_the_bulk_agrees_with_scipy(row):
    family, parameters = symbolic(row, len(row.bulk))
    peers = [row.scipy(*values) for values in row.bulk]
    x = pg.tensor("x", shape=(len(MASSES) + 5, len(peers)))
    outputs = {name: getattr(family, name)(x) for name in METHODS}
    outputs |= {"mean": family.mean, "var": family.variance}
    if row.family.__name__ not in NO_CLOSED_ENTROPY:
        outputs["entropy"] = family.entropy()
    if not family.support.is_discrete:
        outputs["typical"] = pg.stack(pg.broadcast_arrays(*typical_range(family)))
    low, high = np.array([peer.support() for peer in peers], float).T
    inside = np.array([peer.ppf(MASSES) for peer in peers]).T
    outside = [low - 1, high + 1, low - np.inf, high + np.inf, low * np.nan]
    found = pg.function([x, *parameters], outputs)(
        np.vstack([inside, *outside]), *columns(row.bulk)
    )

    density = "logpmf" if family.support.is_discrete else "logpdf"
    for ours, theirs in zip(METHODS, (density, "logcdf", "logsf")):
        expected = np.array([getattr(peer, theirs)(x) for peer, x in zip(peers, inside.T)]).T
        np.testing.assert_allclose(found[ours][:-5], expected, rtol=1e-8, atol=1e-9, err_msg=ours)
    edges = np.array([[-np.inf] * 4, [-np.inf, 0] * 2, [0, -np.inf] * 2])
    for ours, expected in zip(METHODS, edges):
        np.testing.assert_array_equal(found[ours][-5:].T, [[*expected, np.nan]] * len(peers))
    for name in found.keys() & {"mean", "var", "entropy"}:
        expected = [summary(peer, name) for peer in peers]
        np.testing.assert_allclose(found[name], expected, rtol=1e-7, atol=1e-12, err_msg=name)
    if "typical" in found:
        start, stop = found["typical"]
        assert all(0.3 < peer.cdf(b) - peer.cdf(a) < 0.9 for peer, a, b in zip(peers, start, stop))


def summary(peer, name):
    if name != "entropy":
        return getattr(peer, name)()
    if peer.dist.name == "truncnorm":  # whose own formula is NaN at an infinite bound
        return peer.expect(lambda x: -peer.logpdf(x))
    return peer.entropy()


@each_row
def test_an_invalid_constant_is_refused_by_name_and_value(row):
    for position, name in enumerate(row.names.split()):
        allowed = declared_parameters(row.family)[name].constraint
        for bad in (np.nan, -2.5):
            if not known_value(allowed.contains(bad)):
                values = list(row.bulk[0])
                values[position] = bad
                with pytest.raises(
                    ValueError, match=f"{row.family.__name__}, {name} must.*is {bad}"
                ):
                    row.build(*values)


def exact_logs(row, case):
    density, lower, upper = row.exact(*case)
    if lower is None or (upper is not None and upper < lower):
        return density, mp.log1p(-upper), mp.log(upper)
    return density, mp.log(lower), mp.log1p(-lower)


def exact_values(row, cases):
    with mp.workdps(60):
        return np.array(
            [exact_logs(row, [mp.mpf(float(x)) for x in case]) for case in cases], float
        )


def exact_gradients(row, case, position):
    """The slopes of the three logs in one argument, by a difference that stays in its range."""
    # From zero the step is a share of the value, and the digits must resolve however small a one.
    is_tiny = case[position] == 0 and 0 < abs(case[0]) < 1
    with mp.workdps(70 - int(np.log10(abs(case[0]))) if is_tiny else 70):
        here = [mp.mpf(float(x)) for x in case]
        if mp.isinf(here[position]):
            return [0.0] * 3
        moved, step = (
            list(here),
            (abs(here[position]) or min(abs(here[0]) or 1, 1)) / mp.mpf(10) ** 30,
        )
        step = -step if here[position] == 1 else step
        moved[position] += step
        pairs = zip(exact_logs(row, moved), exact_logs(row, here))
        return [float((after - before) / step) for after, before in pairs]


def assert_close(found, expected, allowed, cases, what):
    with np.errstate(invalid="ignore"):
        right = (found == expected) | (
            np.isfinite(expected) & (np.abs(found - expected) <= allowed)
        )
    wrong = [
        (case, float(x), float(y))
        for case, x, y, ok in zip(cases, found, expected, right)
        if not ok
    ]
    assert not wrong, f"{what}: (case, found, expected) = {wrong}"


def check_values(found, expected, cases, tolerance):
    least = np.finfo(found[0].dtype).tiny
    for name, ours, exact in zip(METHODS, found, expected.T):
        floor = tolerance if name == "log_prob" else least  # a log density may cross zero
        assert_close(ours, exact, tolerance * np.abs(exact) + floor, cases, name)


@pytest.mark.slow
@long_for_converted
@each_row
def test_far_tails_their_quantiles_and_all_gradients_agree_with_mpmath(row):
    cases = row.far + row.double
    family, parameters = symbolic(row, len(cases))
    x, lower, upper = (pg.tensor(name, shape=(len(cases),)) for name in ("x", "lower", "upper"))
    is_discrete = family.support.is_discrete
    wrt = {0: x} if not is_discrete else {}
    for position, p in enumerate(parameters, 1):
        if not declared_parameters(row.family)[p.name].constraint.is_discrete:
            wrt[position] = p

    def slopes(y):
        return pg.grad(pg.sum(y), list(wrt.values()), disconnected_inputs="ignore") if wrt else []

    logs = [getattr(family, name)(x) for name in METHODS]
    quantile = checked_quantile(family, lower, upper)
    outputs = logs, [slopes(y) for y in logs], quantile, [] if is_discrete else slopes(quantile)
    expected, arguments = exact_values(row, cases), columns(cases)
    # A discrete quantile jumps at these very masses, so they are moved just inside the step.
    masses = np.exp(expected[:, 1:] + np.array([-1e-10, 1e-10]) * is_discrete)
    found = pg.function([lower, upper, x, *parameters], outputs)(*masses.T, *arguments)
    check_values(found[0], expected, cases, 1e-9)

    tail = 1 + np.argmin(masses, 1), np.arange(len(cases))
    usable = masses.min(1) > 1e-300
    kept = [case for case, keep in zip(cases, usable) if keep]
    with np.errstate(all="ignore"):
        run = np.exp(expected.T[tail] - expected[:, 0])  # the change in x for a unit of log tail
    allowed = 1e-9 * np.abs(arguments[0]) + (0 if is_discrete else 1e-13 * run)
    assert_close(found[2][usable], arguments[0][usable], allowed[usable], kept, "quantile")

    for i, position in enumerate(wrt):
        exact = np.array([exact_gradients(row, case, position) for case in cases]).T
        size = np.where(arguments[position] == 0, 1, np.abs(arguments[position]))
        # At an end of the support, a tail is constant on one side and has no one slope.
        has_slope = [
            np.isfinite(expected[:, 0]),
            *(np.isfinite(expected.T[1:]) & (is_discrete | np.isfinite(expected[:, 1:]).all(1))),
        ]
        for name, ours, right, value, keep in zip(METHODS, found[1], exact, expected.T, has_slope):
            allowed = 1e-6 * np.abs(right) + 1e-12 * (1 + np.abs(value)) / size
            some = [case for case, k in zip(cases, keep) if k]
            assert_close(
                ours[i][keep],
                right[keep],
                allowed[keep],
                some,
                f"d {name} / d {wrt[position].name}",
            )
        if position and not is_discrete:
            with np.errstate(all="ignore"):
                right = exact[tail] * run * np.where(tail[0] == 1, -1, 1)
            # The slope is taken at the quantile as rounded, which may be a part of the tail's run.
            rounding = 1e-15 * np.abs(arguments[0]) / run
            allowed = (1e-6 + rounding) * np.abs(right) + 1e-12 * (
                run + np.abs(arguments[0])
            ) / size
            assert_close(
                found[3][i][usable],
                right[usable],
                allowed[usable],
                kept,
                f"d quantile / d {wrt[position].name}",
            )


@pytest.mark.slow
@long_for_converted
@each_row
def test_float32_keeps_four_digits(row):
    cases = np.array(row.far, "float32")
    family, parameters = symbolic(row, len(cases), "float32")
    x = pg.tensor("x", shape=(len(cases),), dtype="float32")
    outputs = [getattr(family, name)(x) for name in METHODS]
    others = [family.icdf(x), family.mean, family.variance]
    others += [] if family.support.is_discrete else [family.sample(pg.RandomStream(0))]
    assert {y.dtype.name for y in outputs + others} == {"float32"}
    found = pg.function([x, *parameters], outputs)(*cases.T)
    check_values(found, exact_values(row, cases), row.far, 1e-4)


@pytest.mark.slow(optimised=False)
@long_for_converted
@each_row
def test_draws_and_quantiles_follow_the_cdf_and_the_density_integrates_to_one(row):
    count, peers = 4000, [row.scipy(*values) for values in row.bulk]
    family, parameters = symbolic(row, len(peers))
    draws = family.sample(pg.RandomStream(1), count)
    quantiles = family.icdf(np.append(MASSES, [0, 1, 1.5])[:, None])
    points, weights = grid(peers, family.support.is_discrete)
    total = pg.sum(pg.exp(family.log_prob(points)) * weights, 0)
    draws, quantiles, total = pg.function(parameters, [draws, quantiles, total])(*columns(row.bulk))

    np.testing.assert_allclose(total, 1, rtol=1e-7)
    assert draws.dtype == ("int64" if family.support.is_discrete else "float64")
    for peer, x, found in zip(peers, draws.T, quantiles.T):
        np.testing.assert_allclose(found, [*peer.ppf(MASSES), *peer.support(), np.nan], 1e-7, 1e-12)
        ranks = peer.cdf(x)
        if family.support.is_discrete:
            ranks = ranks - np.random.default_rng(0).random(count) * peer.pmf(x)
        assert stats.kstest(ranks, "uniform").pvalue > 1e-4  # there are about 80 such tests


def grid(peers, is_discrete):
    """Points and weights: every whole number that matters, or a double exponential rule."""
    if is_discrete:
        return np.arange(-100.0, 20000)[:, None], 1.0
    t, step = np.linspace(-3.2, 3.2, 400, retstep=True)
    u, slope = np.pi * np.sinh(t), np.pi * np.cosh(t) * step
    halves = []
    for peer in peers:
        middle, spread, parts = peer.median(), peer.ppf(0.75) - peer.ppf(0.25), []
        if peer.dist.name == "laplace_asymmetric":  # the rule must end at its kink
            middle = peer.args[1]
        for end in peer.support():
            if np.isinf(end):
                parts.append(
                    [middle + np.sign(end) * spread * np.exp(u), spread * np.exp(u) * slope]
                )
            else:
                share = 1 / (1 + np.exp(u))
                x = end + (middle - end) * share
                inside = x != end
                parts.append(
                    [
                        np.where(inside, x, middle),
                        abs(middle - end) * share * (1 - share) * slope * inside,
                    ]
                )
        halves.append(np.hstack(parts))
    return np.stack(halves, -1)
