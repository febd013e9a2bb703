"""Probability distributions as graphs, under the names that NumPyro gives them."""

from probgraph.distributions import bijectors, constraints
from probgraph.distributions.aliases import (
    BernoulliLogits,
    BernoulliProbs,
    BinomialLogits,
    BinomialProbs,
    CategoricalLogits,
    CategoricalProbs,
    GeometricLogits,
    GeometricProbs,
    HurdleGamma,
    HurdleLogits,
    HurdleLogNormal,
    HurdleNegativeBinomial2,
    HurdlePoisson,
    HurdleProbs,
    LeftTruncatedDistribution,
    MultinomialLogits,
    MultinomialProbs,
    NegativeBinomialLogits,
    NegativeBinomialProbs,
    RightTruncatedDistribution,
    TruncatedCauchy,
    TruncatedGamma,
    TwoSidedTruncatedDistribution,
    ZeroInflatedLogits,
    ZeroInflatedProbs,
)
from probgraph.distributions.base.distribution import Distribution
from probgraph.distributions.base.parameters import Parameter
from probgraph.distributions.combinators.censored import (
    Censored,
    IntervalCensored,
    IntervalCensoredDistribution,
    LeftCensoredDistribution,
    RightCensoredDistribution,
)
from probgraph.distributions.combinators.independent import Independent
from probgraph.distributions.combinators.mixture import Mixture, MixtureGeneral, MixtureSameFamily
from probgraph.distributions.combinators.transformed import TransformedDistribution
from probgraph.distributions.combinators.truncated import TruncatedDistribution
from probgraph.distributions.combinators.zero_inflated import (
    HurdleDistribution,
    ZeroInflatedDistribution,
    ZeroInflatedNegativeBinomial2,
    ZeroInflatedPoisson,
)
from probgraph.distributions.continuous.asymmetric_laplace import (
    AsymmetricLaplace,
    AsymmetricLaplaceQuantile,
)
from probgraph.distributions.continuous.beta import Beta, BetaProportion, Kumaraswamy
from probgraph.distributions.continuous.extreme_value import (
    GenExtreme,
    Gompertz,
    Gumbel,
    Pareto,
    Rayleigh,
    Weibull,
)
from probgraph.distributions.continuous.gamma import Chi2, Exponential, Gamma, InverseGamma
from probgraph.distributions.continuous.location_scale import (
    Cauchy,
    HalfCauchy,
    HalfStudentT,
    Laplace,
    Logistic,
    StudentT,
)
from probgraph.distributions.continuous.normal import (
    HalfNormal,
    LogNormal,
    Normal,
    SkewNormal,
    TruncatedNormal,
)
from probgraph.distributions.continuous.uniform import Flat, LogUniform, Uniform
from probgraph.distributions.continuous.von_mises import VonMises
from probgraph.distributions.derived import Derived
from probgraph.distributions.discrete.binomial import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    HyperGeometric,
)
from probgraph.distributions.discrete.categorical import (
    Categorical,
    DiscreteUniform,
    OrderedLogistic,
    OrderedProbit,
)
from probgraph.distributions.discrete.poisson import (
    GammaPoisson,
    Geometric,
    NegativeBinomial,
    NegativeBinomial2,
    Poisson,
)
from probgraph.distributions.divergence import kl_divergence
from probgraph.distributions.multivariate.dirichlet import (
    Dirichlet,
    DirichletMultinomial,
    Multinomial,
)
from probgraph.distributions.multivariate.matrices import (
    LKJ,
    InverseWishart,
    InverseWishartCholesky,
    LKJCholesky,
    Wishart,
    WishartCholesky,
)
from probgraph.distributions.multivariate.normal import (
    LowRankMultivariateNormal,
    MatrixNormal,
    MultivariateNormal,
    MultivariateStudentT,
    ZeroSumNormal,
)
from probgraph.distributions.timeseries.autoregressive import AR, GaussianRandomWalk
from probgraph.distributions.timeseries.hidden_markov import HiddenMarkovModel
from probgraph.distributions.timeseries.kalman import Moments
from probgraph.distributions.timeseries.linear_gaussian import LinearGaussianStateSpace

__all__ = [
    "AR",
    "LKJ",
    "AsymmetricLaplace",
    "AsymmetricLaplaceQuantile",
    "Bernoulli",
    "BernoulliLogits",
    "BernoulliProbs",
    "Beta",
    "BetaBinomial",
    "BetaProportion",
    "Binomial",
    "BinomialLogits",
    "BinomialProbs",
    "Categorical",
    "CategoricalLogits",
    "CategoricalProbs",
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
    "GammaPoisson",
    "GaussianRandomWalk",
    "GenExtreme",
    "Geometric",
    "GeometricLogits",
    "GeometricProbs",
    "Gompertz",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "HiddenMarkovModel",
    "HurdleDistribution",
    "HurdleGamma",
    "HurdleLogNormal",
    "HurdleLogits",
    "HurdleNegativeBinomial2",
    "HurdlePoisson",
    "HurdleProbs",
    "HyperGeometric",
    "Independent",
    "IntervalCensored",
    "IntervalCensoredDistribution",
    "InverseGamma",
    "InverseWishart",
    "InverseWishartCholesky",
    "Kumaraswamy",
    "LKJCholesky",
    "Laplace",
    "LeftCensoredDistribution",
    "LeftTruncatedDistribution",
    "LinearGaussianStateSpace",
    "LogNormal",
    "LogUniform",
    "Logistic",
    "LowRankMultivariateNormal",
    "MatrixNormal",
    "Mixture",
    "MixtureGeneral",
    "MixtureSameFamily",
    "Moments",
    "Multinomial",
    "MultinomialLogits",
    "MultinomialProbs",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial",
    "NegativeBinomial2",
    "NegativeBinomialLogits",
    "NegativeBinomialProbs",
    "Normal",
    "OrderedLogistic",
    "OrderedProbit",
    "Parameter",
    "Pareto",
    "Poisson",
    "Rayleigh",
    "RightCensoredDistribution",
    "RightTruncatedDistribution",
    "SkewNormal",
    "StudentT",
    "TransformedDistribution",
    "TruncatedCauchy",
    "TruncatedDistribution",
    "TruncatedGamma",
    "TruncatedNormal",
    "TwoSidedTruncatedDistribution",
    "Uniform",
    "VonMises",
    "Weibull",
    "Wishart",
    "WishartCholesky",
    "ZeroInflatedDistribution",
    "ZeroInflatedLogits",
    "ZeroInflatedNegativeBinomial2",
    "ZeroInflatedPoisson",
    "ZeroInflatedProbs",
    "ZeroSumNormal",
    "bijectors",
    "constraints",
    "kl_divergence",
]
