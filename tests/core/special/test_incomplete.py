"""Derivatives of the incomplete gamma and beta functions, against mpmath."""

import mpmath
import pytest
from numpy.testing import assert_allclose

import probgraph as pg

x = pg.vector("x")


@pytest.mark.slow(optimised=False)
def test_incomplete_beta_is_differentiable_at_integer_shapes():
    y = pg.special.betainc(x[0], x[1], x[2])
    value, gradient = pg.function([x], [y, pg.grad(y, x)])([2, 3, 0.4])
    assert_allclose([value, *gradient], [0.5248, -0.24086937608756, 0.1563443364136, 1.728], 1e-12)


@pytest.mark.parametrize("point", [(3.0, 9.0), (1.0, 2.5), (0.01, 1e-5), (5e4, 5.1e4)])
def test_incomplete_gamma_is_differentiable_in_its_shape(point):
    with mpmath.workdps(40):
        right = mpmath.diff(lambda s: mpmath.gammainc(s, point[1], regularized=True), point[0])
    found = pg.grad(pg.special.gammaincc(x[0], x[1]), x).eval({x: point})[0]
    assert found == pytest.approx(float(right), rel=1e-9)
