import numpy as np
import pytest
from numpy.testing import assert_allclose

from examples import zakharov


@pytest.mark.parametrize("n", [2, 200])
def test_the_known_minimum_is_found(n):
    result = zakharov.solve(np.random.default_rng(n).uniform(-5, 10, n))
    assert result.success
    assert result.nhev > 0
    assert_allclose(result.x, 0, atol=1e-8)
    assert result.fun < 1e-16


def test_the_derivatives_are_those_found_by_hand():
    (x, p), a = np.random.default_rng(0).normal(size=(2, 5)), np.arange(1, 6) / 2
    objective, product = zakharov.compile_derivatives()
    (value, gradient), s = objective(x), a @ x
    assert_allclose(value, np.sum(x**2) + s**2 + s**4, rtol=1e-13)
    assert_allclose(gradient, 2 * x + (2 * s + 4 * s**3) * a, rtol=1e-13)
    assert_allclose(product(x, p), 2 * p + (2 + 12 * s**2) * (a @ p) * a, rtol=1e-13)
