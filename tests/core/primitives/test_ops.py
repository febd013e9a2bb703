import re
import types

import numpy as np
import pytest

import probgraph as pg
from probgraph.core.graph.traversal import evaluate
from tests.core.primitives.op_table import ARRAYS, REFERENCE, ROWS

OURS = types.SimpleNamespace(
    **vars(pg), updated=lambda x, key, y, adds: x.at[key].add(y) if adds else x.at[key].set(y)
)


def run(row, xp, arrays):
    return eval(row, {"xp": xp, "np": np, **arrays})


def arguments_of(row):
    names = compile(row, "row", "eval").co_names
    return {name: ARRAYS[name] for name in names if name in ARRAYS}


# The rows that take longest to compile. Their values are also checked on the host, which is quick.
COSTLY = """
gammainc gammaincc gammaincinv gammainccinv betainc betaincc betaincinv beta betaln iv expm solve
nuc inv pinv det matrix_power qr svd interp quantile searchsorted nn.convolve average_inc_pad
forward nn.correlate
"""


@pytest.mark.slow_for(*COSTLY.split())
@pytest.mark.long_for("betaincc", "gammaincc", "gammainccinv")  # they share their twins' kernels
@pytest.mark.parametrize("row", ROWS)
def test_value_derivatives_and_batching(row):
    """One compilation gives the value, a gradient, a curvature and a batch, at unknown lengths."""
    values, rng = arguments_of(row), np.random.default_rng(1)
    inputs = {name: pg.tensor(name, (None,) * x.ndim, x.dtype) for name, x in values.items()}
    floats = [name for name, x in values.items() if x.dtype == float]
    expected = np.asarray(run(row, REFERENCE, values))
    steps = {name: rng.normal(size=values[name].shape) for name in floats}
    weights = rng.normal(size=expected.shape) * (1 + 2j if expected.dtype.kind == "c" else 1)

    def moved(h):
        return values | {name: values[name] + h * step for name, step in steps.items()}

    def along(cost):
        wrt = [inputs[name] for name in floats]
        found = pg.grad(cost, wrt, disconnected_inputs="ignore")
        return sum((pg.sum(g * step) for g, step in zip(found, steps.values())), pg.constant(0.0))

    y = run(row, OURS, inputs)
    slope = along(pg.sum(pg.real(weights * y)))
    batches = {inputs[name]: np.stack([values[name], moved(1e-4)[name]]) for name in floats}
    f = pg.function(list(inputs.values()), [y, slope, along(slope), pg.vectorize(y, batches)])
    value, first, second, batch = f(**values)

    assert (value.shape, value.dtype.kind) == (expected.shape, expected.dtype.kind)
    np.testing.assert_allclose(value, expected, rtol=1e-11, atol=1e-12)
    if floats:
        both = [expected, run(row, REFERENCE, moved(1e-4))]
        np.testing.assert_allclose(batch, both, rtol=1e-11, atol=1e-12)
    if expected.dtype.kind in "fc":
        up, down = (np.sum(weights * run(row, REFERENCE, moved(h))).real for h in (1e-6, -1e-6))
        assert first == pytest.approx((up - down) / 2e-6, rel=1e-6, abs=1e-6)
        up, down = (f(**moved(h))[1] for h in (1e-6, -1e-6))
        assert second == pytest.approx((up - down) / 2e-6, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("row", ROWS)
def test_shape_and_value_on_the_host(row):
    values = arguments_of(row)
    y = run(row, OURS, {name: pg.constant(x) for name, x in values.items()})
    expected = np.asarray(run(row, REFERENCE, values))
    assert y.shape == expected.shape
    np.testing.assert_allclose(evaluate([y], {})[0], expected, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("row", ROWS)
def test_float32_stays_float32(row):
    values = {n: x.astype("f") if x.dtype == float else x for n, x in arguments_of(row).items()}
    makes_float64 = re.search(r"float64|xp.(eye|zeros|one_hot)\(", row)
    y = run(row, OURS, {name: pg.constant(x) for name, x in values.items()})
    assert bool(makes_float64) == (y.dtype in ("float64", "complex128"))


def test_the_table_names_every_array_function():
    others = """
    asarray constant tensor scalar vector matrix shared function grad jvp vjp jacobian hessian
    hessian_vector_product custom_gradient stop_gradient verify_grad vectorize substitute loop scan
    scan_checkpoints map reduce foldl foldr until while_loop cond to_jax wrap_jax wrap_numpy dprint
    to_dot debug_print shard shape broadcast_shapes broadcast_arrays linalg fft special nn
    absolute conjugate mod true_divide amax amin around psi sigmoid softplus log1mexp
    power invert bitwise_and bitwise_or bitwise_xor odeint fixed_point require known_value
    """  # not array functions, other names for one in the table, operators, or in test_solvers.py
    named = set(re.findall(r"\w+", " ".join([*ROWS, others])))
    for module in pg.core, pg.special, pg.linalg, pg.fft:
        assert [name for name in module.__all__ if name.islower() and name not in named] == []


def test_booleans_add_at_an_index_as_in_numpy():
    x, at = pg.vector("x", "bool"), np.array([0, 0, 1, 2])
    added = x.at[at].add(np.array([True, True, False, False]))
    assert added.eval({x: [False, True, False]}).tolist() == [True, True, False]


def test_log1mexp_has_a_second_derivative_far_into_its_tail():
    x, at = pg.vector("x"), np.array([-1e-8, -1.0, -700.0, -800.0, -np.inf])
    curvature = pg.grad(pg.grad(pg.special.log1mexp(x).sum(), x).sum(), x)
    np.testing.assert_allclose(curvature.eval({x: at}), -np.exp(at) / np.expm1(at) ** 2)
