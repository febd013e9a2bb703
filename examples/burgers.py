"""Burgers' equation, discovered in noisy data: `python examples/burgers.py` draws `burgers.png`.

The data are scattered values of a solution of u_t = -speed u u_x + viscosity u_xx. A network
u(x, t) is fitted to them, and its own derivatives make a library of twelve candidate terms. The
loss is

    mean (u - data)² + trust * min over c of mean (u_t - library c)²,

so the gradient passes through third derivatives and a linear solve. Between fits, terms that
explain little of u_t are dropped (Chen, Liu and Sun 2021, "Physics-informed learning of governing
equations from scarce data").
"""

import itertools

import numpy as np
from scipy import special
from scipy.optimize import minimize

import probgraph as pg

LAYERS = list(itertools.pairwise([2, 12, 12, 1]))
SIZES = [(inputs + 1) * outputs for inputs, outputs in LAYERS]
POWERS, DERIVATIVES = ["", "u", "u²"], ["", "u_x", "u_xx", "u_xxx"]
TERMS = np.array([f"{p} {d}".strip() or "1" for p in POWERS for d in DERIVATIVES])


def measure(speed, viscosity, count=600, noise=0.01, seed=0):
    """x, t and u at random points, from u = exp(-x²) at t = 0, by the Cole-Hopf transform."""
    rng, y = np.random.default_rng(seed), np.linspace(-10, 10, 2001)[:, None]
    x, t = rng.uniform(-2.5, 4.5, count), rng.uniform(0.1, 4, count)
    action = (x - y) ** 2 / (2 * t) + speed * np.sqrt(np.pi) / 2 * special.erf(y)
    u = np.sum(special.softmax(-action / (2 * viscosity), axis=0) * np.exp(-(y**2)), axis=0)
    return x, t, u + noise * u.std() * rng.normal(size=count)


def network(weights, x, t):
    """A tanh network. Each layer's share of the flat `weights` ends in its biases."""
    h = pg.stack([x - 1, t - 2], axis=-1) / 2
    for depth, part in enumerate(pg.split(weights, np.cumsum(SIZES)[:-1])):
        layer = part.reshape(-1, LAYERS[depth][1])
        h = (pg.tanh(h) if depth else h) @ layer[:-1] + layer[-1]
    return h[:, 0]


def candidates(u, x):
    """The library, (points, terms). Each u depends on its own x alone, so one gradient has all."""
    derivatives = [u]
    for _ in DERIVATIVES[1:]:
        derivatives.append(pg.grad(derivatives[-1].sum(), x))
    factors = [pg.ones_like(u), *derivatives[1:]]
    return pg.stack([u**n * factor for n in range(len(POWERS)) for factor in factors], axis=-1)


def sparse_regression(library, target, tolerance=0.005):
    """The columns that are left once none can go for less than this share of the squared target."""
    kept = np.arange(library.shape[1])
    while kept.size:
        inverse = np.linalg.pinv(library[:, kept])
        rise = (inverse @ target) ** 2 / np.sum(inverse**2, axis=1)  # in the error, without each
        if rise.min() > tolerance * np.sum(target**2):
            break
        kept = np.delete(kept, rise.argmin())
    return kept


def discover(xs, ts, us, steps=600, seed=0):
    """The coefficients of the terms of u_t, by name."""
    x, t = pg.shared(xs), pg.shared(ts)  # variables, so that u can be differentiated in them
    weights, trust, kept = pg.vector("weights"), pg.scalar("trust"), pg.vector("kept", "int64")
    u = network(weights, x, t)
    u_t, library = pg.grad(u.sum(), t), candidates(u, x)
    terms = library[:, kept]
    coefficients = pg.linalg.solve(terms.T @ terms, terms.T @ u_t)
    # The logarithm has the same minimum, and keeps the gradient above the optimiser's tolerance.
    loss = pg.log(pg.mean((u - us) ** 2) + trust * pg.mean((u_t - terms @ coefficients) ** 2))
    objective = pg.function([weights, trust, kept], [loss, pg.grad(loss, weights)])
    regression = pg.function([weights], [library, u_t])

    found, chosen = np.random.default_rng(seed).normal(0, 0.5, sum(SIZES)), np.arange(len(TERMS))
    for level in [0.1, 1.0]:  # of trust in the equation, which rises once it has few terms
        found = minimize(objective, found, (level, chosen), jac=True, options={"maxiter": steps}).x
        chosen = sparse_regression(*regression(found))
    values = coefficients.eval({weights: found, kept: chosen})
    return dict(zip(TERMS[chosen].tolist(), values.tolist()))


def main(speed=1.0, viscosity=0.1):
    from matplotlib import pyplot

    x, t, u = measure(speed, viscosity)
    found = " ".join(f"{value:+.3f} {term}" for term, value in discover(x, t, u).items())
    print(f"Planted: u_t = {viscosity:+.3f} u_xx {-speed:+.3f} u u_x\nFound:   u_t = {found}")

    figure, ax = pyplot.subplots(figsize=(6, 3), layout="constrained")
    figure.colorbar(ax.scatter(x, t, c=u, s=14), label="u")
    ax.set(xlabel="x", ylabel="t", title=f"u_t = {found}")
    figure.savefig("burgers.png", dpi=100)


if __name__ == "__main__":
    main()
