import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density

from benchmarks.epidemics import compare, problem, with_numpyro, with_probgraph


@pytest.mark.slow
def test_both_libraries_are_given_the_same_posterior():
    assert "numpyro/modes/diagonal" in compare.PEERS
    counts = problem.simulate(41)
    at = with_numpyro.start("modes", 40)
    walk = at.pop("z") + np.random.default_rng(0).normal(0, 0.05, (2, 20))
    with jax.enable_x64(True):
        theirs, _ = log_density(with_numpyro.model, (counts, "modes"), {}, at | {"z": walk})
    assert with_probgraph.build(counts).log_density(at | {"walk": walk}) == pytest.approx(
        float(theirs), abs=1e-7
    )
