"""Probability distributions as graphs, under the names that NumPyro gives them."""

from probgraph.distributions import bijectors, constraints
from probgraph.distributions.bounded import Beta, Uniform
from probgraph.distributions.counts import NegativeBinomial2, Poisson
from probgraph.distributions.distribution import Distribution, Parameter
from probgraph.distributions.positive import Exponential, Gamma, HalfCauchy, HalfNormal, LogNormal
from probgraph.distributions.trials import Bernoulli, Binomial
from probgraph.distributions.truncated_normal import TruncatedNormal
from probgraph.distributions.unbounded import Cauchy, Flat, Normal, StudentT

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Cauchy",
    "Distribution",
    "Exponential",
    "Flat",
    "Gamma",
    "HalfCauchy",
    "HalfNormal",
    "LogNormal",
    "NegativeBinomial2",
    "Normal",
    "Parameter",
    "Poisson",
    "StudentT",
    "TruncatedNormal",
    "Uniform",
    "bijectors",
    "constraints",
]
