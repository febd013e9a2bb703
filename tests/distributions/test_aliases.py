"""A name that NumPyro shares takes the same arguments and means the same."""

import inspect

import jax
import numpy as np
import pytest
from numpyro import distributions as nd

from probgraph import distributions as dist
from probgraph.core.graph.traversal import evaluate
from probgraph.distributions import aliases

SHARED = [x for x in dist.__all__ if x[0].isupper() and x != "Distribution" and hasattr(nd, x)]
CONVERTED = [x for x in SHARED if getattr(dist, x).__module__ == aliases.__name__]
CONVERTED += ["BetaProportion", "GammaPoisson", "NegativeBinomial"]
ARGUMENTS = {
    "probs": 0.3,
    "logits": -0.4,
    "gate": 0.2,
    "gate_logits": 0.7,
    "total_count": 5,
    "mean": 0.6,
    "concentration": 2.5,
    "rate": 1.5,
    "loc": 0.4,
    "scale": 0.8,
    "low": 0.5,
    "high": 4.0,
}


def positional(family):
    is_hidden = isinstance(family, type) and issubclass(family, nd.Distribution)  # by a metaclass
    found = inspect.signature(family.__init__ if is_hidden else family)
    return [x for x in found.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("name", SHARED)
def test_arguments_come_in_numpyros_order_with_its_defaults(name):
    theirs = [x for x in positional(getattr(nd, name)) if x.name not in ("self", "validate_args")]
    for ours, other in zip(positional(getattr(dist, name)), theirs):
        assert ours.name == other.name
        assert other.default is other.empty or ours.default == other.default


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("name", CONVERTED)
def test_the_density_is_numpyros(name):
    names = list(inspect.signature(getattr(dist, name)).parameters)
    given = {key: ARGUMENTS[key] for key in names if key != "base_dist"}
    x = np.array([1, 3] if "Truncated" in name else [0.2, 0.9] if "Beta" in name else [0, 1])
    if name.startswith(("Categorical", "Multinomial")):
        given[names[0]], x = np.array([0.3, 0.7]), x if name[0] == "C" else np.array([1, 4])
    if name == "NegativeBinomial":
        del given["logits"]

    def log_prob(library):
        base = library.Logistic(1.0) if "Truncated" in name else library.Poisson(2.0)
        return getattr(library, name)(*[base] * ("base_dist" in names), **given).log_prob(x)

    with jax.enable_x64(True):
        expected = jax.jit(lambda: log_prob(nd))()
    np.testing.assert_allclose(evaluate([log_prob(dist)], {})[0], expected, rtol=1e-6)
