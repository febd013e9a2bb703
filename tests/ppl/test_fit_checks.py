"""`Model.check`: a model's own test of its fit."""

import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.diagnostics import problems


@pytest.mark.slow(optimised=False)
def test_a_check_sees_draws_that_the_result_leaves_out():
    m = pg.Model()
    a, b = (m.latent(name, dist.Normal(mean, 0.1)) for name, mean in [("a", 0), ("b", 5)])
    m.observe("y", dist.Normal(a, 1), [0.0, 1.0])
    m.check(pg.stack([a, 2 * b]), lambda x: f"{x.shape} near {x[..., 1].mean():.0f}.")
    m.check(a, lambda x: None)
    with pytest.warns(pg.SamplingWarning, match=r"\(2, 1000, 2\) near 10\."):
        idata = pg.sample(m, chains=2, seed=0, var_names="a", log_likelihood=True)
    assert problems(idata) == ["(2, 1000, 2) near 10."]
    assert list(idata["posterior"].data_vars) == ["a"]
    assert idata["log_likelihood"]["y"].shape == (2, 1000, 2)
    with pytest.warns(pg.SamplingWarning, match=r"near 10\."):
        pg.laplace(m, seed=0)


def test_a_check_is_refused_as_it_is_declared():
    m = pg.Model()
    with pytest.raises(ValueError, match="not a variable of this model"):
        m.check(pg.scalar("other"), print)
    with pytest.raises(TypeError, match="function of the draws"):
        m.check(1.0, "too small")
