"""Probability distributions as graphs, under the names that NumPyro gives them."""

from probgraph.distributions import bijectors, constraints
from probgraph.distributions.bounded import Beta, Uniform
from probgraph.distributions.categorical import Categorical, OrderedLogistic
from probgraph.distributions.compositions import Dirichlet, DirichletMultinomial, Multinomial
from probgraph.distributions.counts import NegativeBinomial2, Poisson
from probgraph.distributions.distribution import Distribution, Parameter
from probgraph.distributions.elliptical import (
    LowRankMultivariateNormal,
    MultivariateNormal,
    MultivariateStudentT,
    ZeroSumNormal,
)
from probgraph.distributions.positive import Exponential, Gamma, HalfCauchy, HalfNormal, LogNormal
from probgraph.distributions.random_matrices import LKJ, LKJCholesky, Wishart, WishartCholesky
from probgraph.distributions.series import AR, GaussianRandomWalk
from probgraph.distributions.trials import Bernoulli, Binomial
from probgraph.distributions.truncated_normal import TruncatedNormal
from probgraph.distributions.unbounded import Cauchy, Flat, Normal, StudentT

__all__ = [
    "AR",
    "LKJ",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Dirichlet",
    "DirichletMultinomial",
    "Distribution",
    "Exponential",
    "Flat",
    "Gamma",
    "GaussianRandomWalk",
    "HalfCauchy",
    "HalfNormal",
    "LKJCholesky",
    "LogNormal",
    "LowRankMultivariateNormal",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial2",
    "Normal",
    "OrderedLogistic",
    "Parameter",
    "Poisson",
    "StudentT",
    "TruncatedNormal",
    "Uniform",
    "Wishart",
    "WishartCholesky",
    "ZeroSumNormal",
    "bijectors",
    "constraints",
]
