"""Numbers that enter a model keep their values, whatever dtype they came in."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import probgraph as pg
from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate, free_variables
from probgraph.inference.results.inference_data import to_arviz
from probgraph.ppl.spec.model_spec import bind

AGES, PEOPLE = [20, 35, 50], np.array([57_000_000, 8_000_000, 330_000_000])
TIMES = 1_700_000_000_000_000_000 + np.array([0, 1, 5, 7, 8, 9])  # nanoseconds


def value_of(formula, *columns, door="data"):
    """The formula of the columns in a model, with any latent at 1."""
    m = pg.Model()
    doors = {
        "data": m.data,
        "observe": lambda name, x: m.observe(name, dist.Flat(), x),
        "constant": lambda name, x: pg.asarray(x),
    }
    one = m.latent("one", dist.Normal())
    nodes = [doors[door](f"x{i}", x) for i, x in enumerate(columns)]
    bound = bind(m, [m.deterministic("result", formula(one, *nodes))])
    return evaluate(bound, dict.fromkeys(free_variables(bound), np.ones(())))[0]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "Int8", "float16"])
def test_a_small_dtype_gives_the_right_slope(dtype):
    m = pg.Model()
    mean = m.latent("b", dist.Flat()) * m.data("age", pd.Series(AGES, dtype=dtype)) ** 2
    m.observe("y", dist.Normal(mean, 1), [400, 1225, 2500])
    assert m.log_density({"b": 1}) == pytest.approx(3 * stats.norm.logpdf(0), abs=1e-14)


@pytest.mark.parametrize("door", ["data", "observe", "constant"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "uint8", "uint64", "UInt16", "float16"])
def test_narrow_and_unsigned_arithmetic(dtype, door):
    a, b = pd.Series(AGES, dtype=dtype), pd.Series(AGES[::-1], dtype=dtype)
    found = value_of(lambda _, a, b: (a - b) * a**6 * np.int8(100), a, b, door=door)
    assert found.tolist() == [(a - b) * a**6 * 100 for a, b in zip(AGES, AGES[::-1])]


def test_narrow_parameters_are_scored_in_double_precision():
    m, scale = pg.Model(), np.array([0.3, 300], "float16")
    m.observe("y", dist.Normal(np.float32(1), scale), [100_001, 3])
    expected = stats.norm(1, scale.astype(float)).logpdf([100_001, 3]).sum()
    assert m.log_density({}) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("door", ["data", "constant"])
def test_booleans_are_counted_and_still_serve_as_masks(door):
    a, b = np.array([True, True, False]), np.array([True, False, False])
    assert value_of(lambda one, a, b: one * (a + b), a, b, door=door).tolist() == [2, 1, 0]
    assert value_of(lambda _, a, b: a @ a + (a + b > 1).sum(), a, b, door=door) == 3
    assert value_of(lambda _, a, b: pg.arange(3)[~(a + b)], a, b, door=door).tolist() == [2]


def in_a_loop(one, x):
    return pg.loop(lambda total, row: (total + one * row**3, ()), 0.0, x)[0]


LARGE = {
    "cubed": (lambda one, x: one * x**3, PEOPLE, PEOPLE.astype(float) ** 3),
    "recorded": (lambda _, x: (x * x * x)[::-1], PEOPLE, PEOPLE[::-1].astype(float) ** 3),
    "compared": (lambda _, x: x**3 > 1e21, PEOPLE, [1, 0, 1]),
    "compared to a whole number": (lambda _, x: x**3 > 0, PEOPLE, [1, 1, 1]),
    "squared": (lambda _, x: pg.sqrt(x @ x / 6), TIMES, 1.7e18),
    "summed": (lambda _, x: x.sum() / 6, TIMES, 1.7e18),
    "differences keep their digits": (lambda _, x: (x - x[0]) ** 2, TIMES, [0, 1, 25, 49, 64, 81]),
    "overflow that cancels": (lambda _, x: x * x - (x - 1) * (x + 1), [2**40 + 1], [1]),
    "in a loop": (in_a_loop, PEOPLE, (PEOPLE.astype(float) ** 3).sum()),
    "beside a latent": (lambda one, x: (x * (one > 0)) ** 3 / 1.0, PEOPLE, PEOPLE**3.0),
    "times a large number": (lambda _, x: x * 10**19, [2], [2e19]),
    "float16 times a number": (lambda _, x: x * 1e5 + 0.1, np.float16([2]), [200_000.1]),
    "beyond int64": (lambda _, x: 1 - x, np.array([2**63], "uint64"), [-(2.0**63)]),
}


@pytest.mark.parametrize("door", ["data", "constant"])
@pytest.mark.parametrize("name", LARGE)
def test_int64_does_not_overflow(name, door):
    formula, column, expected = LARGE[name]
    np.testing.assert_allclose(value_of(formula, column, door=door), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("formula", "column"),
    [
        (lambda _, x: x**3 % 7, PEOPLE),
        (lambda _, x: pg.loop(lambda s, row: (s, row**3), 0, x)[1], PEOPLE),
        (lambda _, x: pg.loop(lambda s, row: (s + row, ()), 0, x)[0], TIMES),
        (lambda _, x: x, np.array([2**64 - 1], "uint64")),
    ],
)
def test_digits_beyond_int64_are_refused(formula, column):
    with pytest.raises(ValueError, match=r"'(result|x0)'.*beyond int64.*astype\(float\)"):
        value_of(formula, column)


def test_new_data_do_not_wrap():
    m = pg.Model()
    m.deterministic("cube", m.latent("b", dist.Normal()) * m.data("x", np.int8([1, 2, 3])) ** 3)
    fit = to_arviz({"posterior": {"b": np.ones((1, 1))}})
    new = pg.sample_predictive(m, fit, data={"x": PEOPLE.astype("uint32")}, seed=1)
    np.testing.assert_allclose(new["posterior_predictive"]["cube"][0, 0], PEOPLE**3.0)


def test_masked_entries_become_gaps_or_are_refused():
    row, m = np.ma.array([1, 99], mask=[0, 1]), pg.Model()
    b = m.latent("b", dist.Flat())
    for use in pg.shared, lambda x: pg.constant([x, x]), lambda x: b * x:
        with pytest.raises(TypeError, match="would lose its mask"):
            use(row)
    m.observe("y", dist.Normal(b, 1), [row, row])
    assert m.log_density({"b": 1}) == pytest.approx(2 * stats.norm.logpdf(0))
