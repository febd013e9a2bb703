"""Code as Theano's users write it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probgraph as pg
import probgraph.compat as pt

x, a, k, m = pt.vector("x"), pt.scalar("a"), pt.iscalar("k"), pt.matrix("m")


def test_the_scan_tutorial():
    power, _ = pg.scan(lambda p, x: p * x, None, pt.ones_like(x), x, n_steps=k)
    terms, _ = pg.scan(lambda c, n, a: c * a**n, [x, pt.arange(10_000)], non_sequences=a)
    triangular, _ = pg.scan(lambda n, total: total + n, pt.arange(k), pt.constant(0, "int64"))
    doubled, _ = pg.scan(lambda y: (2 * y, pg.until(2 * y > a)), None, 1.0, n_steps=1024)
    placed, _ = pg.scan(
        lambda i, value: pt.set_subtensor(pt.zeros_like(x)[i], value), [np.array([2, 0]), x]
    )
    outputs = [power[-1], terms.sum(), triangular, doubled, placed]
    found = pg.function([x, a, k], outputs)([1, 0, 2], 3, 4)
    expected = [[1, 0, 16], 19, [0, 1, 3, 6], [2, 4], [[0, 0, 1], [0, 0, 0]]]
    assert [y.tolist() for y in found] == expected


def test_a_computed_mask_can_be_set():
    changed = [pt.set_subtensor(x[x < 0], 0), pt.inc_subtensor(x[x > 0], a)]
    assert_array_equal(pg.function([x, a], changed)([1, -2], 5), [[1, 0], [6, -2]])


def test_ifelse_computes_one_branch():
    y = pt.ifelse(k < x.shape[0], x[k] ** 2, a)
    f = pg.function([x, k, a], [y, pg.grad(y, a)])
    assert (f([3.0], 0, 7), f([3.0], 5, 7)) == ([9, 0], [7, 1])


def test_shape_helpers():
    t, values = pt.tensor3("t"), np.arange(12.0).reshape(2, 3, 2)
    outputs = {
        pt.flatten(t, 2): values.reshape(2, 6),
        pt.shape_padleft(pt.shape_padright(t, 2)): values[None, ..., None, None],
        pt.shape_padaxis(t, 1): values[:, None],
        pt.join(1, t, t): np.concatenate([values, values], 1),
        pt.batched_dot(t, t.mT): values @ values.mT,
        pt.specify_shape(t, (None, 3, 2)): values,
    }
    f = pg.function([t], list(outputs))
    for found, expected in zip(f(values), outputs.values(), strict=True):
        assert_array_equal(found, expected, strict=True)
    with pytest.raises(ValueError, match="length 2, not 3"):
        f(values.reshape(2, 2, 3))


def test_the_methods_of_numpys_ufuncs_build_graphs():
    def outputs(m):
        sums = [np.add.reduce(m), np.logaddexp.reduce(m, axis=1), np.multiply.accumulate(m)]
        return [*sums, np.subtract.outer(m, m[0]), *divmod(m, 4), np.size(m) + np.ndim(m)]

    values = np.arange(6.0).reshape(2, 3)
    for found, expected in zip(pg.function([m], outputs(m))(values), outputs(values), strict=True):
        assert_allclose(found, expected)
