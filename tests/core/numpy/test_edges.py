"""Edge cases of the array functions against NumPy, and the errors for bad input."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg

VALUES = {
    "x": np.array([3.0, -1, 2, 0]),
    "one": np.array([2.0]),
    "empty": np.zeros(0),
    "gaps": np.array([1, np.nan, np.inf]),
    "m": np.arange(6.0).reshape(2, 3) - 2,
    "t": np.sin(np.arange(24.0)).reshape(2, 3, 4),
    "i": np.array([3, -1, 2, 0]),
    "b": np.array([True, False, True, True]),
    "k": np.array(2),
}
INPUTS = {name: pg.tensor(name, (None,) * x.ndim, x.dtype) for name, x in VALUES.items()}


def computed(text):
    """The value of an expression, built for unknown lengths and compiled."""
    return pg.function(list(INPUTS.values()), eval(text, {"np": np, "pg": pg} | INPUTS))(**VALUES)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "text",
    [
        "7 // i + i // (k - 2) + 7 % i + i**k + 2 ** abs(i)",
        "divmod(7, i)[1]",
        "x / 10**30 + x * -(2**63 + 1) + x * 10**19",
        "np.var(one, ddof=2)",
        "np.std(m, axis=1, ddof=1)",
        "np.median(t, axis=(2, 0), keepdims=True)",
        "np.median(k)",
        "np.quantile(t, [0.1, 0.5], axis=1, keepdims=True)",
        "np.average(m, 0, x[:2], keepdims=True)",
        "np.average(t, (0, 1), t**2)",
        "np.roll(m, np.array([1, 2]), (0, 1)) + np.roll(m, (1, 1)) + np.roll(m, k, (0, 1))",
        "np.tile(x, np.array([2, 3]))",
        "np.diff(m, prepend=0, append=m[:, :2])",
        "np.diff(i, prepend=0)",
        "np.take(x, [])",
        "np.isclose(gaps, gaps, equal_nan=True)",
        "np.linspace(-x[0], x[2], 4, dtype=int)",
        "np.linspace(0, x[0], k, False, dtype='float32')",
        "np.einsum('ii', m[:, :2])",
    ],
)
def test_edge_case_matches_numpy(text):
    assert_allclose(computed(text), eval(text, {"np": np} | VALUES), rtol=1e-14, strict=True)


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("i**-1", ValueError, "negative power -1"),
        ("i ** -x.shape[0]", ValueError, "negative power -4"),
        ("2**i", ValueError, "negative power -1"),
        ("b - b", TypeError, "convert them with astype"),
        ("b // b", TypeError, "convert them with astype"),
        ("x * 1j < 1", TypeError, "real part"),
        ("np.einsum('ii', m)", ValueError, "lengths 2 and 3"),
        ("np.linalg.matrix_power(m, 1)", ValueError, "square matrix"),
        ("x.at[one > 1].set(0)", ValueError, "mask of length 1 indexes an axis of length 4"),
        ("np.take(x, b)", IndexError, "not the mask"),
        ("np.average(m, weights=x[:3])", pg.ShapeError, "one axis to lie along"),
        ("np.median(empty)", ValueError, "at least one entry"),
        ("np.split(x, 0)", ValueError, "at least 1"),
        ("np.roll(t, (1, 2), (0, 1, 2))", ValueError, "one for each of the axes"),
        ("pg.linspace(0, 1, -k)", ValueError, "cannot make -2 values"),
        ("pg.arange(0, 3, k - 2)", ValueError, "cannot be zero"),
        ("np.nonzero(k)", pg.ShapeError, "at least one axis"),
        ("np.triu(k)", pg.ShapeError, "from a matrix"),
        ("sum(x)", TypeError, "length of <x: .*> is not known"),
        ("pg.vector('y', 3)", TypeError, "shape="),
        ("x.eval([1.0])", TypeError, "takes a dict"),
        ("(x + pg.vector('x')).eval({'x': [1.0]})", ValueError, "2 variables are named 'x'"),
        ("pg.grad(pg.sum, x)", TypeError, "Call it on nodes"),
        ("pg.grad(x.sum(), 'x')", TypeError, "wrt must be a node"),
        ("pg.grad(x.sum(), x, one)", TypeError, "list of nodes"),
        ("pg.jvp(x * x, x, 1.0)", pg.ShapeError, "The tangent of <x"),
        ("pg.jvp(x * one, [x, one], [x])", TypeError, "tangents must be nested"),
        ("pg.vectorize(x, {'x': m})", TypeError, "dict from nodes"),
        ("pg.verify_grad(pg.sin, np.ones(2))", TypeError, "value for each argument"),
        ("pg.scan(lambda y: y, x, 0.0)", TypeError, "1 from sequences, then 1 from outputs_info"),
        ("pg.scan(lambda y: y + None, x)", TypeError, "^Expected a number"),
        ("pg.scan(lambda y: {'y': y}, x)", TypeError, "use pg.loop"),
        ("pg.wrap_numpy(np.sin)(x)", TypeError, r"^sin returned float64 of shape \(4,\)"),
        ("pg.wrap_numpy(lambda x: {}['lost'])(x)", KeyError, "lost"),
    ],
)
def test_bad_input_raises_a_clear_error(text, error, words):
    with pytest.raises(error, match=words):
        computed(text)


def test_dtype_none_gives_floats():
    assert pg.zeros(3, None).dtype == pg.ones(3, None).dtype == np.zeros(3, None).dtype


def test_a_mask_updates_the_history_of_a_loop_that_stops_early():
    a = pg.scalar("a")
    powers, _ = pg.scan(lambda y: (a * y, pg.until(a * y > 20)), outputs_info=1.0, n_steps=9)
    assert powers.at[powers > 5].set(0).eval({a: 3.0}).tolist() == [3, 0, 0]


def test_negative_power_check_ignores_steps_not_taken():
    k = INPUTS["k"]
    counts, _ = pg.scan(lambda n: (n + 1, pg.until(n + 1 == k)), outputs_info=0, n_steps=9)
    assert (2 ** (counts - 1)).eval({k: 3}).tolist() == [1, 2, 4]
    with pytest.raises(ValueError, match="negative power -1"):
        (2 ** (counts - 2)).eval({k: 3})


@pytest.mark.parametrize(("num", "endpoint"), [(23, True), (50, True), (49, False), (1, True)])
def test_a_linspace_of_whole_numbers_skips_none(num, endpoint):
    start, stop = pg.scalar("start"), pg.scalar("stop")
    spaced = pg.function([start, stop], pg.linspace(start, stop, num, endpoint, dtype=int))
    assert spaced(0, num - endpoint).tolist() == list(range(num))
    assert spaced(0.5, 0.5 - 3 * (num - endpoint)).tolist() == list(range(0, -3 * num, -3))
