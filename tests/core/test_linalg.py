"""Linear algebra where the textbook methods fail, against mpmath and SciPy."""

import mpmath
import numpy as np
import pytest

import probgraph as pg


def exact_expm(a):
    with mpmath.workdps(120):
        return np.array(mpmath.expm(mpmath.matrix(a.tolist())).tolist(), float)


def in_units(a, *units):
    return np.array(a, float) * np.array(units)[:, None] / units


HARD_EXPONENTIALS = np.array(
    [
        [[0, 1e16, 0], [-1e-16, 0, 0], [0, 0, 0]],
        in_units([[-1, 2, 0.5], [0.3, -2, 1], [1, -1, 0.1]], 1e-40, 1, 1e30),
        [[-1, 1e20, 0], [0, -2, 1e20], [0, 0, -3]],
        [[-1e30, 0, 0], [1e30, -1, 0], [0, 1, -50]],  # a decay chain with a very fast step
        [[0, 10.7, 0], [-10.7, 0, 0], [0, 0, 1]],
        np.zeros((3, 3)),
    ]
)


def test_expm_and_its_gradient_keep_every_entry():
    a, weights = pg.tensor("a", HARD_EXPONENTIALS.shape), np.arange(1.0, 10).reshape(3, 3)
    y = pg.linalg.expm(a)
    found = pg.function([a], [y, pg.grad(pg.sum(weights * y), a)])(HARD_EXPONENTIALS)
    assert found[0][0, 0, 0] == pytest.approx(np.cos(1), rel=1e-14)
    for x, value, slope in zip(HARD_EXPONENTIALS, *found):
        both = exact_expm(np.block([[x.T, weights], [0 * x, x.T]]))
        np.testing.assert_allclose(value, both[:3, :3].T, rtol=1e-12, atol=1e-100)
        np.testing.assert_allclose(slope, both[:3, 3:], rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "unit", "rtol"), [("float64", 1e8, 1e-11), ("float32", 10, 1e-4)]
)
def test_expm_of_a_long_chain_does_not_depend_on_units(dtype, unit, rtol):
    chain, a = np.eye(24, k=1) + np.eye(24, k=-1) / 4, pg.matrix("a", dtype)
    units, f = unit ** np.arange(24.0), pg.function([a], pg.linalg.expm(a))
    found = f(in_units(chain, *units).astype(dtype))
    np.testing.assert_allclose(
        in_units(found, *1 / units), exact_expm(chain), rtol=rtol, atol=1e-13
    )
    assert not np.isfinite(f(np.full((24, 24), np.inf, dtype))).any()
