import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

import probgraph as pg
from examples import burgers


def test_the_data_solve_the_planted_equation():
    grid = np.linspace(-10, 10, 256, endpoint=False)
    ik = 2j * np.pi * np.fft.fftfreq(256, 20 / 256)

    def tendency(_, u):
        return np.fft.ifft(0.2 * ik**2 * np.fft.fft(u) - 0.7 * ik * np.fft.fft(u**2 / 2)).real

    path = solve_ivp(tendency, (0, 4), np.exp(-(grid**2)), dense_output=True, rtol=1e-8, atol=1e-10)
    x, t, u = burgers.measure(0.7, 0.2, count=20, noise=0)
    spectral = np.mean(np.fft.fft(path.sol(t).T) * np.exp(ik * (x[:, None] + 10)), axis=1)
    assert_allclose(u, spectral.real, atol=1e-6)


def test_each_candidate_is_what_its_name_says():
    x, points = pg.vector("x"), np.array([0.3, 0.7])
    library = burgers.candidates(pg.exp(2 * x), x).eval({x: points})
    u = np.exp(2 * points)
    values = {"1": u**0, "u": u, "u²": u**2, "u_x": 2 * u, "u_xx": 4 * u, "u_xxx": 8 * u}
    expected = [np.prod([values[part] for part in term.split()], 0) for term in burgers.TERMS]
    assert_allclose(library.T, expected, rtol=1e-13)


@pytest.mark.parametrize("planted", [[], [4], [0, 3, 7]])
def test_the_regression_keeps_the_planted_columns_whatever_their_scale(planted):
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(5000, 8))
    target = columns[:, planted].sum(1) + rng.normal(size=5000)
    assert_array_equal(burgers.sparse_regression(columns * np.logspace(-3, 3, 8), target), planted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("speed", "viscosity", "seed"),
    [
        (0.7, 0.2, 1),
        *(
            pytest.param(*planted, seed, marks=pytest.mark.long)
            for planted in [(1.0, 0.1), (0.7, 0.2), (1.3, 0.15)]
            for seed in (2, 3, 4)
        ),
    ],
)
def test_the_planted_terms_and_coefficients_are_recovered(speed, viscosity, seed):
    found = burgers.discover(*burgers.measure(speed, viscosity, seed=seed), seed=seed)
    assert found == pytest.approx({"u u_x": -speed, "u_xx": viscosity}, rel=0.02)
