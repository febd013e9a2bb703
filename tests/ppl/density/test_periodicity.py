"""Which latents count as circular. Nothing is compiled."""

from math import pi, tau

import jax.numpy as jnp
import numpy as np
import pytest

import probgraph as pg
from probgraph import distributions as dist
from probgraph.distributions import constraints
from probgraph.ppl.density.joint import Density

T = np.linspace(0, 5, 40) ** 1.5
DAYS = np.arange(40.0)
ANGLES = np.array([3.0, -3.0, 1.0])


def scanned(step, start=0.0, xs=T):
    return pg.loop(step, start, xs)[1]


def circular(prior, formula, **options):
    m = pg.Model()
    a = m.latent("a", dist.Normal(0, 1))
    m.factor("f", formula(m.latent("x", prior, **options), a))
    return [x.name for x in Density(m).circles] == ["x"]


# name: (the range, the latent's shape, a factor of it and of another latent)
PERIODIC = {
    "harmonics": (tau, (), lambda x, a: a * pg.sin(x + T) + pg.cos(3 * x - a) ** 3),
    "hours": (24, (), lambda x, a: pg.cos(2 * pi * (T - x) / 24)),
    "degrees": (360, (), lambda x, a: pg.sin(pg.deg2rad(x - 10 * a))),
    "turns": (1, (), lambda x, a: pg.cos(tau * (a * T + x))),
    "single precision": (float(np.float32(tau)), (), lambda x, a: pg.cos(x)),
    "tangent": (pi, (), lambda x, a: -(pg.tan(x) ** 2)),
    "axial": (pi, (), lambda x, a: pg.cos(x) ** 2 + abs(3 * pg.sin(x)) + pg.cos(2 * x)),
    "remainder": (24, (), lambda x, a: -(((T - x + 12) % 24 - 12) ** 2)),
    "rounded": (tau, (), lambda x, a: -((x - a - tau * pg.round((x - a) / tau)) ** 2)),
    "complex": (tau, (), lambda x, a: abs(pg.exp(1j * x) + a)),
    "aliased frequency": (1, (), lambda x, a: pg.cos(tau * x * DAYS)),
    "location": (tau, (), lambda x, a: dist.VonMises(x + a, 2).log_prob(ANGLES)),
    "chosen": (tau, 2, lambda x, a: pg.cos(pg.where(a > 0, x[0], -x[1]))),
    "branches": (tau, (), lambda x, a: pg.cond(a > 0, lambda: pg.cos(x), lambda: pg.sin(x))),
    "stacked": (tau, (), lambda x, a: (lambda p: p[0] * pg.cos(p[1]))(pg.stack([a, x]))),
    "indexed": (tau, 3, lambda x, a: pg.cos(x[[0, 2, 2, 1]][:, None] + T)),
    "differences": (tau, 5, lambda x, a: pg.cos(x[1:] - x[:-1]) + pg.sin(pg.cumsum(x)[-1])),
    "design": (tau, 2, lambda x, a: pg.cos(np.array([[1.0, -2], [0, 3]]) @ x)),
    "own periods": (np.array([24, 7]), 2, lambda x, a: pg.cos(tau * x / np.array([24, 7]))),
    "forcing": (tau, (), lambda x, a: scanned(lambda c, t: (a * c + pg.cos(t + x), c))),
    "state": (tau, (), lambda x, a: pg.cos(scanned(lambda c, t: (c + pg.sin(c) + x, c), x))),
    "sequence": (tau, 40, lambda x, a: scanned(lambda c, t: (t, pg.cos(t - c)), xs=x)),
    "equation": (
        365,
        (),
        lambda x, a: pg.odeint(lambda y, t: -y * pg.cos(tau * (t - x) / 365), 1.0, T),
    ),
}
NEAR_MISSES = {
    "linear too": (tau, (), lambda x, a: pg.cos(x) + 0.01 * x),
    "half angle": (tau, (), lambda x, a: pg.cos(x / 2)),
    "3.14": (2 * 3.14, (), lambda x, a: pg.cos(x)),
    "half the circle": (pi, (), lambda x, a: pg.cos(x)),
    "unknown frequency": (tau, (), lambda x, a: pg.cos(a * x)),
    "uneven times": (tau, (), lambda x, a: pg.cos(x * T)),
    "chirp": (tau, (), lambda x, a: pg.cos(x * x)),
    "threshold": (tau, (), lambda x, a: pg.where(x > 3, pg.cos(x), 0)),
    "one branch": (tau, (), lambda x, a: pg.where(a > 0, pg.cos(x), x)),
    "other modulus": (24, (), lambda x, a: x % 7),
    "unused": (tau, (), lambda x, a: pg.cos(a)),
    "one entry": (tau, 3, lambda x, a: pg.cos(x) + x[2]),
    "mean": (tau, 2, lambda x, a: pg.cos(x.mean())),
    "contrast": (tau, 2, lambda x, a: pg.cos(x) - (x[0] - x[1]) ** 2),
    "damped state": (tau, (), lambda x, a: pg.cos(scanned(lambda c, t: (c / 2, c), x))),
    "times in a loop": (tau, (), lambda x, a: scanned(lambda c, t: (c, pg.cos(t * x)))),
    "foreign": (tau, (), lambda x, a: pg.cos(x) + pg.wrap_jax(jnp.exp)(x)),
}


@pytest.mark.parametrize("name", PERIODIC | NEAR_MISSES)
def test_a_uniform_latent_is_circular_only_if_the_density_is_periodic(name):
    period, shape, formula = (PERIODIC | NEAR_MISSES)[name]
    assert circular(dist.Uniform(0, period), formula, shape=shape) == (name in PERIODIC)


def test_the_prior_must_be_periodic_too():
    def cosine(x, a):
        return pg.cos(x)

    two_peaks = dist.Mixture(dist.Categorical([0.3, 0.7]), dist.VonMises(np.array([0.0, 3]), 4))
    assert circular(dist.VonMises(10, 3), lambda x, a: a)
    assert circular(two_peaks, cosine)
    assert circular(dist.Flat(), cosine)
    assert circular(dist.Flat(), cosine, support=constraints.interval(0, tau))
    assert not circular(dist.Normal(0, 10), cosine)
    assert not circular(dist.TruncatedNormal(1, 3, low=0, high=tau), cosine)
    assert not circular(dist.VonMises(0, 1), cosine, support=constraints.interval(0, pi))
    assert not circular(dist.VonMises(0, 1), lambda x, a: x * a)


def test_angles_may_set_priors_and_deterministics_but_not_bounds():
    m = pg.Model()
    mu, edge = m.latent("mu", dist.Uniform(-pi, pi)), m.latent("edge", dist.VonMises(0, 1))
    each = m.latent("each", dist.VonMises(mu, m.latent("kappa", dist.Gamma(2, 1))), shape=2)
    which = m.latent("which", dist.Categorical([0.5, 0.5]), shape=3)
    m.latent("near", dist.Uniform(edge - 1, edge + 1))
    m.deterministic("degrees", each * 180 / pi)
    m.observe("y", dist.VonMises(each[which], 5), ANGLES)
    assert [x.name for x in Density(m).circles] == ["mu", "each"]
    assert "Circular: latent 'mu'" in m.explain()
    assert "join_circular_ends (2)" in m.explain()
    assert "ircular" not in m.explain("join_circular_ends")
