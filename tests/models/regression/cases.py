"""A table with a column of each kind, and the values of a model's variables at a point."""

import numpy as np
import pandas as pd

from probgraph.core.graph.traversal import evaluate
from probgraph.ppl.spec.model_spec import bind, checked_values, variables_of
from probgraph.ppl.spec.variables import Latent, Observed

RNG, N = np.random.default_rng(0), 48
TABLE = pd.DataFrame(
    {
        "x": RNG.normal(3, 2, N),
        "t": RNG.uniform(1, 10, N),
        "f": np.tile(list("bca"), N // 3),
        "g": np.repeat([30, 10, 40, 20], N // 4),
        "h": np.tile(list("uv"), N // 2),
        "y": RNG.normal(1, 2, N),
        "k": RNG.binomial(9, 0.3, N),
        "n": RNG.integers(9, 12, N),
        "flag": RNG.integers(0, 2, N),
        "share": RNG.uniform(size=N),
        "time": RNG.lognormal(size=N),
        "stars": RNG.choice([1, 2, 4, 5], N),
    }
)


def random_point(model, seed=0):
    rng, point = np.random.default_rng(seed), {}
    for x in variables_of(model, Latent):
        value = rng.normal(0, 0.2, x.shape)
        if x.name.startswith("L_"):
            value = np.tril(value, -1) + np.eye(len(value))
            value /= np.linalg.norm(value, axis=1, keepdims=True)
        elif x.name.startswith("cutpoints"):
            value = np.sort(5 * value)
        elif x.name.startswith("sd") or x.name in ("sigma", "shape", "phi", "nu"):
            value = np.exp(value)
        point[x.name] = value
    return point


def at(model, point, *names):
    """The named variables at a point. An observed one stands for its log likelihood."""
    observed = {x.name: x.log_prob for x in variables_of(model, Observed)}
    nodes = [observed[name] if name in observed else model[name] for name in names]
    return evaluate(bind(model, nodes), checked_values(model, point))
