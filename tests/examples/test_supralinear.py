import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from examples import supralinear as ssn

CONTRASTS = np.array([0.5, 10.0, 30.0, 100.0])


def integrated(contrast, coupling):
    """The equations with one full weight matrix, run from rest for three seconds."""
    apart = np.abs(ssn.ANGLES[:, None] - ssn.ANGLES)
    weights = np.kron(coupling, 6 * np.exp(-(np.minimum(apart, 180 - apart) ** 2) / (2 * 32**2)))
    stimulus, tau = np.tile(np.exp(-(ssn.ANGLES**2) / (2 * 30**2)), 2), np.repeat([20, 10], 30)

    def tendency(_, r):
        return (0.04 * np.maximum(weights @ r + contrast * stimulus, 0) ** 2 - r) / tau

    path = solve_ivp(tendency, (0, 3000), np.zeros(60), "LSODA", rtol=1e-11, atol=1e-13)
    return path.y[:, -1].reshape(2, 30)


@pytest.fixture(scope="module")
def responses():
    return ssn.compile_responses()(CONTRASTS, ssn.COUPLING)


def test_the_steady_state_is_where_long_integration_ends(responses):
    expected = [integrated(contrast, ssn.COUPLING) for contrast in CONTRASTS]
    assert_allclose(responses[0], expected, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("i", range(len(CONTRASTS)))
def test_the_gradients_are_finite_differences_of_the_integration(responses, i):
    point, slopes = np.append(CONTRASTS[i], ssn.COUPLING), []
    for step in np.diag(1e-5 * point):
        up, down = (integrated(p[0], p[1:].reshape(2, 2)) for p in (point + step, point - step))
        slopes.append((up - down)[0, ssn.CENTRE] / (2 * step.sum()))
    assert_allclose(np.append(responses[1][i], responses[2][i]), slopes, rtol=1e-5)
