"""Probability distributions as graphs, under the names that NumPyro gives them."""

from probgraph.distributions import bijectors, constraints
from probgraph.distributions.bounded import Beta, Kumaraswamy, LogUniform, Uniform
from probgraph.distributions.categorical import Categorical, OrderedLogistic
from probgraph.distributions.combinators.censored import (
    Censored,
    LeftCensoredDistribution,
    RightCensoredDistribution,
)
from probgraph.distributions.combinators.independent import Independent
from probgraph.distributions.combinators.mixture import Mixture, MixtureGeneral, MixtureSameFamily
from probgraph.distributions.combinators.transformed import TransformedDistribution
from probgraph.distributions.combinators.truncated import TruncatedDistribution
from probgraph.distributions.combinators.zeros import (
    HurdleDistribution,
    ZeroInflatedDistribution,
    ZeroInflatedNegativeBinomial2,
    ZeroInflatedPoisson,
)
from probgraph.distributions.compositions import Dirichlet, DirichletMultinomial, Multinomial
from probgraph.distributions.counts import Geometric, NegativeBinomial2, Poisson
from probgraph.distributions.derived import Derived
from probgraph.distributions.distribution import Distribution, Parameter
from probgraph.distributions.divergence import kl_divergence
from probgraph.distributions.elliptical import (
    LowRankMultivariateNormal,
    MultivariateNormal,
    MultivariateStudentT,
    ZeroSumNormal,
)
from probgraph.distributions.extremes import GenExtreme, Gumbel, Pareto, Weibull
from probgraph.distributions.hidden_markov import HiddenMarkovModel
from probgraph.distributions.kalman import Moments
from probgraph.distributions.linear_gaussian import LinearGaussianStateSpace
from probgraph.distributions.positive import (
    Chi2,
    Exponential,
    Gamma,
    HalfCauchy,
    HalfNormal,
    HalfStudentT,
    InverseGamma,
    LogNormal,
)
from probgraph.distributions.random_matrices import LKJ, LKJCholesky, Wishart, WishartCholesky
from probgraph.distributions.series import AR, GaussianRandomWalk
from probgraph.distributions.skew_normal import SkewNormal
from probgraph.distributions.trials import Bernoulli, Binomial
from probgraph.distributions.truncated_normal import TruncatedNormal
from probgraph.distributions.unbounded import Cauchy, Flat, Laplace, Logistic, Normal, StudentT
from probgraph.distributions.urns import BetaBinomial, DiscreteUniform, HyperGeometric
from probgraph.distributions.von_mises import VonMises

__all__ = [
    "AR",
    "LKJ",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Chi2",
    "Derived",
    "Dirichlet",
    "DirichletMultinomial",
    "DiscreteUniform",
    "Distribution",
    "Exponential",
    "Flat",
    "Gamma",
    "GaussianRandomWalk",
    "GenExtreme",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "HiddenMarkovModel",
    "HurdleDistribution",
    "HyperGeometric",
    "Independent",
    "InverseGamma",
    "Kumaraswamy",
    "LKJCholesky",
    "Laplace",
    "LeftCensoredDistribution",
    "LinearGaussianStateSpace",
    "LogNormal",
    "LogUniform",
    "Logistic",
    "LowRankMultivariateNormal",
    "Mixture",
    "MixtureGeneral",
    "MixtureSameFamily",
    "Moments",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial2",
    "Normal",
    "OrderedLogistic",
    "Parameter",
    "Pareto",
    "Poisson",
    "RightCensoredDistribution",
    "SkewNormal",
    "StudentT",
    "TransformedDistribution",
    "TruncatedDistribution",
    "TruncatedNormal",
    "Uniform",
    "VonMises",
    "Weibull",
    "Wishart",
    "WishartCholesky",
    "ZeroInflatedDistribution",
    "ZeroInflatedNegativeBinomial2",
    "ZeroInflatedPoisson",
    "ZeroSumNormal",
    "bijectors",
    "constraints",
    "kl_divergence",
]
