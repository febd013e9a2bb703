import numpy as np
import pytest
from scipy.signal import lfilter

from probgraph.inference import convergence, results


@pytest.mark.parametrize("shape", [(4, 1000), (2, 101), (3, 24)])
def test_the_diagnostics_are_those_of_arviz(shape):
    noise = np.random.default_rng(0).normal(size=shape)
    series = [lfilter([1], [1, -memory], noise) for memory in (-0.7, 0, 0.6, 0.98)]
    repeated, apart = noise.repeat(2, axis=1)[:, : shape[1]], noise + np.arange(shape[0])[:, None]
    draws = np.stack([*series, repeated, apart, np.round(noise), noise > 0.5])
    found = convergence.diagnose(draws)
    for name, values in found.items():
        np.testing.assert_allclose(values, results.diagnostic(name, draws), 1e-9, err_msg=name)
    np.testing.assert_array_equal(convergence.bulk_ess(draws), found["ess_bulk"])
