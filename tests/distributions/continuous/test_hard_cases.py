"""Single inputs that other libraries get wrong, and the incomplete gamma and beta functions."""

import numpy as np
import pytest
from scipy import special

import probgraph as pg
from probgraph import distributions as dist


def test_inputs_that_other_libraries_get_wrong():
    loc, zero, phi = pg.scalar("loc"), pg.scalar("zero"), pg.vector("phi")
    cut = dist.TruncatedNormal(loc, 1, low=40, high=42)
    at_zero = [dist.Poisson(zero).log_prob(0), dist.NegativeBinomial2(zero, 3).log_prob(0)]
    checks = [
        (cut.log_prob(40.5), -16.435496519451),
        (pg.grad(cut.log_prob(40.5), loc), 0.47503115279274),
        (
            dist.NegativeBinomial2(5, phi).log_prob(7),
            [-2.2590974740264, -2.2590959755267, -2.2590959740267],
        ),
        *((mass, 0) for mass in at_zero),
        *((pg.grad(mass, zero), -1) for mass in at_zero),
        (dist.Cauchy(loc).log_cdf(-1e18), -42.591261559742),
        (dist.StudentT(4, loc).log_cdf(-1e10), -91.004791431094),
    ]
    mean, *found = pg.function([loc, zero, phi], [cut.mean, *(y for y, _ in checks)])(
        0, 0, [1e6, 1e9, 1e16]
    )
    np.testing.assert_allclose(mean, 40.024968847, rtol=1e-10)
    np.testing.assert_allclose(np.hstack(found), np.hstack([y for _, y in checks]), rtol=1e-12)


@pytest.mark.slow(optimised=False)
def test_the_incomplete_beta_is_differentiable_in_its_shapes():
    a, b = pg.scalar("a"), pg.scalar("b")
    y = pg.special.betainc(a, b, 0.4)
    found = pg.function([a, b], [y, *pg.grad(y, [a, b])])(2, 3)
    np.testing.assert_allclose(found, [0.5248, -0.24086937608756, 0.1563443364136], rtol=1e-12)


@pytest.mark.slow
def test_incomplete_functions_and_their_inverses_agree_with_scipy_at_random_shapes():
    rng = np.random.default_rng(0)
    # Above 1e5 SciPy's gammainc is itself off by up to 1e-6; the table has mpmath there.
    a, b, q = 10 ** rng.uniform([-1.5, -1.5, -8], [5, 6, -0.01], (2000, 3)).T
    x, p = special.gammaincinv(a, q), special.betaincinv(a, b, q)
    arguments = {
        "gammainc": (a, x), "gammaincc": (a, x), "gammaincinv": (a, q), "gammainccinv": (a, q),
        "betainc": (a, b, p), "betaincc": (a, b, p), "betaincinv": (a, b, q),
    }  # fmt: skip
    for name, values in arguments.items():
        inputs = [pg.vector() for _ in values]
        found = pg.function(inputs, getattr(pg.special, name)(*inputs))(*values)
        np.testing.assert_allclose(
            found, getattr(special, name)(*values), 1e-8, 1e-300, err_msg=name
        )


def test_half_of_an_asymmetric_laplace_has_a_constant_mass_only_at_a_known_asymmetry():
    m, half = pg.Model(), dist.constraints.positive
    unknown = m.latent("unknown", dist.LogNormal())
    m.latent("scaled", dist.AsymmetricLaplace(0, unknown, 2), support=half)
    with pytest.raises(ValueError, match="may depend on other latents"):
        m.latent("skewed", dist.AsymmetricLaplace(0, 2, unknown), support=half)
