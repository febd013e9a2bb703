"""Probabilistic modelling and scientific computing on a symbolic graph, compiled through JAX."""

from probgraph import core, distributions
from probgraph.core import *  # noqa: F403
from probgraph.distributions.derived import NotDerivableError, logp
from probgraph.distributions.streams import RandomStream
from probgraph.inference.diagnostics import SamplingWarning
from probgraph.inference.modes import ModeError, find_map, laplace
from probgraph.inference.prediction import sample_predictive, sample_prior
from probgraph.inference.results import summary
from probgraph.inference.sampling import sample
from probgraph.ppl import Model

__all__ = [
    "ModeError",
    "Model",
    "NotDerivableError",
    "RandomStream",
    "SamplingWarning",
    "distributions",
    "find_map",
    "laplace",
    "logp",
    "sample",
    "sample_predictive",
    "sample_prior",
    "summary",
]
__all__ += core.__all__
