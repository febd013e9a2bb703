"""NumPyro models of each kind that is imported."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints, transforms
from numpyro.infer import reparam

Y = np.array([0.3, 1.9, -1.2, 0.7, 0.1, 1.4])
SEEN = np.array([True, False, True, True, False, True])
HOLED = np.where(SEEN, Y, np.nan)
GROUP = np.array([0, 1, 2, 0, 1, 2])


class Rayleigh(nd.Distribution):
    """It keeps its parameter where NumPyro's pytrees do not look."""

    support = constraints.positive

    def __init__(self, width):
        self.width = width
        super().__init__(jnp.shape(width))

    def log_prob(self, value):
        return jnp.log(value / self.width**2) - (value / self.width) ** 2 / 2

    def sample(self, key, sample_shape=()):
        return self.width * jnp.sqrt(2 * jax.random.exponential(key, self.shape(sample_shape)))


class ScannableRayleigh(Rayleigh):
    arg_constraints = {"width": constraints.positive}  # noqa: RUF012


class Sharper(nd.Normal):
    def log_prob(self, value):
        return 2 * super().log_prob(value)


class Hurdle(nd.Distribution):
    """It scores zeros, which its support leaves out."""

    support = constraints.positive

    def __init__(self, chance):
        self.chance = chance
        super().__init__()

    def log_prob(self, value):
        return jnp.where(value == 0, jnp.log(self.chance), jnp.log1p(-self.chance) - value)


def positive_normal():
    d = nd.Normal(1.0)
    d.support = constraints.positive
    return d


def hurdle():
    sample("y", Hurdle(sample("chance", nd.Beta(2, 2))), obs=GROUP * 1.0)


def padded():
    width = sample("width", nd.HalfNormal())
    with plate("n", 6), handlers.mask(mask=SEEN):
        sample("y", nd.Normal(sample("z", nd.Normal(width * HOLED, width * SEEN))), obs=Y)


def plates():
    tau = sample("tau", nd.HalfCauchy(1))
    with plate("columns", 3, dim=-1), plate("rows", 2, dim=-2):
        z = sample("z", nd.Normal(0, tau))
        w = sample("w", nd.Normal(z[..., None], 1).expand([2, 3, 4]).to_event(1))
        numpyro.deterministic("sum", w.sum(-1))
        sample("y", nd.StudentT(4, w[..., 0], 1), obs=Y.reshape(2, 3))
        sample("repeated", nd.Normal(z, 1), obs=0.5)
        numpyro.factor("pull", -tau)
    v = sample("v", nd.Gamma(2, 1), sample_shape=(2,))
    sample("whole", nd.Normal(v[0], 1).expand([2, 3]).to_event(1), obs=Y.reshape(2, 3))


def masks():
    mu = sample("mu", nd.Normal())
    with plate("n", 6):
        with handlers.mask(mask=SEEN):
            sample("a", nd.Normal(mu), obs=HOLED)
            sample("b", nd.Poisson(jnp.exp(mu)), obs=np.where(SEEN, 2, -1))
            numpyro.factor("c", mu * Y)
        sample("d", nd.Normal(mu).mask(mu * Y > 0), obs=Y)
        sample("e", nd.Normal(mu).mask(False), obs=Y)
    sample("f", nd.Normal(mu).mask(SEEN).to_event(1), obs=HOLED)
    sample(
        "g", nd.Dirichlet(jnp.exp(mu * Y[:2])).mask(SEEN[:2]), obs=np.array([[0.2, 0.8], [0, 0]])
    )


def partly_observed():
    mu = sample("mu", nd.Normal())
    with plate("n", 6):
        sample("y", nd.Normal(mu), obs=HOLED, obs_mask=SEEN)


def imputed():
    mu = sample("mu", nd.Normal())
    gaps = sample("gaps", nd.Normal().expand([2]).mask(False))
    x = jnp.asarray(HOLED).at[np.flatnonzero(~SEEN)].set(gaps)
    sample("x", nd.Normal(mu), obs=x)
    sample("y", nd.Normal(mu * x), obs=Y)


def scaled():
    with handlers.scale(scale=0.5):
        mu = sample("mu", nd.Normal())
        with handlers.scale(scale=np.arange(1.0, 7)):
            sample("y", nd.Normal(mu * numpyro.param("slope", 2.0)), obs=Y)
    with handlers.scale(scale=np.array([1.0, 3.0])):
        sample("rows", nd.Normal(mu, jnp.ones((2, 3))).to_event(1), obs=Y.reshape(2, 3))


def supports():
    low = sample("low", nd.ImproperUniform(constraints.less_than(2.0), (), ()))
    above = sample("above", nd.ImproperUniform(constraints.greater_than(low), (2,), ()))
    between = sample("between", nd.Uniform(low, above))
    cuts = sample("cuts", nd.ImproperUniform(constraints.ordered_vector, (), (3,)))
    ball = sample("ball", nd.ImproperUniform(constraints.l1_ball, (2,), (3,)))
    sample("y", nd.OrderedLogistic(between[0] + ball.ravel(), cuts), obs=GROUP)


def transformed():
    scale = sample("scale", nd.TransformedDistribution(nd.Normal(), transforms.SoftplusTransform()))
    ordered = nd.TransformedDistribution(
        nd.Normal(0, scale).expand([3]), transforms.OrderedTransform()
    )
    cuts = sample("cuts", ordered)
    anchored = transforms.SimplexToOrderedTransform(cuts[0])
    other = sample("other", nd.TransformedDistribution(nd.Dirichlet(np.ones(3)), anchored))
    chain = [transforms.AffineTransform(other[0], scale), transforms.ExpTransform()]
    sample("y", nd.TransformedDistribution(nd.Logistic(), chain), obs=np.exp(Y))


def unknown():
    width = sample("width", Rayleigh(2.0))
    with plate("n", 6):
        mu = sample("mu", Sharper(0, width))
        sample("y", Rayleigh(jnp.exp(mu)), obs=np.exp(Y))
        sample("masked", nd.SoftLaplace(mu, 1.0).mask(SEEN), obs=HOLED)


def beyond_our_families():
    """NumPyro scores these, although they break the families' rules."""
    rates = sample("rates", nd.Exponential().expand([3]))
    sample("fractions", nd.Poisson(rates[0], validate_args=False), obs=abs(Y))
    sample("unnormalised", nd.Categorical(rates), obs=GROUP)


@handlers.reparam(
    config={
        "a": reparam.LocScaleReparam(0),
        "b": reparam.LocScaleReparam(),
        "c": reparam.TransformReparam(),
        "angle": reparam.CircularReparam(),
        "direction": reparam.ProjectedNormalReparam(),
    }
)
def reparameterised():
    tau = sample("tau", nd.HalfNormal())
    with plate("n", 3):
        a = sample("a", nd.Normal(1, tau))
        b = sample("b", nd.Normal(a, tau))
        c = sample("c", nd.TransformedDistribution(nd.Normal(), transforms.AffineTransform(b, tau)))
    angle = sample("angle", nd.VonMises(0.0, 2.0))
    direction = sample("direction", nd.ProjectedNormal(np.ones(2)))
    sample("y", nd.Normal(c[GROUP] + angle + direction[0]), obs=Y)


def mixture():
    weights = sample("weights", nd.Dirichlet(jnp.ones(2)))
    means = sample("means", nd.Normal(np.array([-1.0, 1.0]), 1))
    with plate("n", 6):
        z = sample("z", nd.Categorical(weights), infer={"enumerate": "parallel"})
        sample("y", nd.Normal(means[z], 1), obs=Y)


def random_walk(reverse=False):
    scale = sample("scale", nd.HalfNormal())

    def step(last, y):
        x = sample("x", nd.Normal(last, scale))
        sample("y", nd.Normal(x, 0.5), obs=y)
        return x, numpyro.deterministic("move", x - last)

    scan(step, 0.0, Y, reverse=reverse)


def backward_walk():
    random_walk(reverse=True)


def trend():
    """The level comes first, but depends on the slope."""

    def step(carry, row):
        (level, slope, total), (y, seen) = carry, row
        with plate("series", 2):
            level = sample("level", nd.Normal(level + slope))
            slope = sample("slope", nd.Normal(slope))
            total = 0.5 * total + sample("shock", ScannableRayleigh(1.0))
            sample("y", nd.Normal(level + total).mask(seen), obs=y)
        return (level, slope, total), None

    scan(step, (jnp.zeros(2),) * 3, (HOLED.reshape(3, 2), SEEN.reshape(3, 2)))


def coupled():
    def step(carry, _):
        a = sample("a", nd.Normal(carry))
        b = sample("b", nd.Normal(a))
        return b, sample("y", nd.SoftLaplace(b, 1.0))

    with handlers.condition(data={"y": jnp.asarray(Y[:2])}):
        scan(step, 0.0, None, length=2)


def branched():
    mu = sample("mu", nd.Normal())
    x = cond(
        mu > 0, lambda _: sample("x", nd.Normal(mu)), lambda _: sample("x", nd.Normal(-2.0)), None
    )
    sample("y", nd.Normal(x), obs=Y)


def solved():
    from jax.experimental.ode import odeint

    rate = sample("rate", nd.LogNormal())
    path = odeint(lambda y, t, k: -k * y, 1.0, jnp.arange(6.0), rate)
    sample("y", nd.Normal(path), obs=Y)
