"""A failed import names its site, and a trial point is not mistaken for bad data."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import probgraph as pg

AGES = np.array([0.3, np.nan, -0.2, 1.0, 0.4, 0.1, -1.0, 0.6])


def bad_shapes(a):
    sample(
        "y",
        nd.Normal(a * jnp.ones(3) + jnp.ones(2)),
        obs=0.0,
    )


def outside_its_plate(a):
    with plate("rows", 3):
        sample(f"y{1}", nd.Normal(a * jnp.ones(2)))


def branching(a):
    if a > 0:
        sample("y", nd.Normal())


def changing_carry(a):
    scan(lambda x, _: ((x, sample("x", nd.Normal(a))), None), 0.0, None, 3)


def bad_index_in_a_scan(a):
    def step(_, i):
        x = sample("x", nd.Normal(jnp.stack([a, a])[i - 1]))
        return None, sample("y", nd.Normal(jnp.stack([x, a])[i]), obs=0.0)

    scan(step, None, np.array([1, 2]))


@pytest.mark.quick_for("bad_shapes", "branching")
@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (bad_shapes, TypeError, "Site 'y': add got incompatible shapes"),
        (outside_its_plate, ValueError, "Site 'y1'"),
        (branching, TypeError, "After the site 'a'"),
        (changing_carry, TypeError, "After the site 'x'"),
        (bad_index_in_a_scan, IndexError, "Site 'y': The index 2 is out of range"),
        (lambda a: {}["column"], KeyError, "After the site 'a'"),
    ],
)
def test_a_failed_import_names_its_site(case, error, message):
    with pytest.raises(error, match=message):
        pg.from_numpyro(lambda: case(sample("a", nd.Normal())))


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("centre", [0.0, -2.0])
def test_a_scale_that_can_be_negative_is_not_blamed_on_the_data(centre):
    def model(ages):
        scale = sample("scale", nd.Normal(centre, 1).expand([8]))
        filled = jnp.asarray(ages).at[1].set(sample("gap", nd.Normal()))
        sample("age", nd.Normal(0, scale), obs=filled)

    m, scale = pg.from_numpyro(model, AGES), np.linspace(0.5, 2, 8)
    terms = stats.norm.logpdf(scale, centre) + stats.norm.logpdf(np.nan_to_num(AGES), 0, scale)
    expected = terms.sum() + stats.norm.logpdf(0)
    assert m.log_density({"scale": scale, "gap": 0.0}) == pytest.approx(expected)


@pytest.mark.long  # it empties JAX's caches, which slows the tests after it
def test_an_array_that_a_kept_jaxpr_holds_in_float32_names_its_site():
    x = np.arange(3.0)

    def model():
        sample("y", nd.Normal(sample("b", nd.Normal()) * x), obs=np.ones(3))

    with jax.enable_x64(False):
        kept = jax.make_jaxpr(lambda b: b * x)(1.0)
    with pytest.raises((TypeError, ValueError), match=r"(?s)Site 'y'.*as arguments"):
        pg.from_numpyro(model)
    assert kept.consts[0].dtype == np.float32
