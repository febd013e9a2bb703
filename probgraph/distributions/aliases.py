"""NumPyro's names for special cases of our families, with its arguments and defaults.

Each returns the general family, so whatever holds for that holds for these.
"""

from __future__ import annotations

from probgraph.core.graph.node import ArrayLike
from probgraph.distributions.base.distribution import Distribution
from probgraph.distributions.combinators.truncated import TruncatedDistribution
from probgraph.distributions.combinators.zero_inflated import (
    HurdleDistribution,
    ZeroInflatedDistribution,
)
from probgraph.distributions.continuous.gamma import Gamma
from probgraph.distributions.continuous.location_scale import Cauchy
from probgraph.distributions.continuous.normal import LogNormal
from probgraph.distributions.discrete.binomial import Bernoulli, Binomial
from probgraph.distributions.discrete.categorical import Categorical
from probgraph.distributions.discrete.poisson import (
    Geometric,
    NegativeBinomial,
    NegativeBinomial2,
    Poisson,
)
from probgraph.distributions.multivariate.dirichlet import Multinomial


def BernoulliProbs(probs: ArrayLike) -> Bernoulli:
    """`Bernoulli`, from the probability of success."""
    return Bernoulli(probs=probs)


def BernoulliLogits(logits: ArrayLike) -> Bernoulli:
    """`Bernoulli`, from the log odds of success."""
    return Bernoulli(logits=logits)


def BinomialProbs(probs: ArrayLike, total_count: ArrayLike = 1) -> Binomial:
    """`Binomial`, from the probability of success and then the number of trials."""
    return Binomial(total_count, probs=probs)


def BinomialLogits(logits: ArrayLike, total_count: ArrayLike = 1) -> Binomial:
    """`Binomial`, from the log odds of success and then the number of trials."""
    return Binomial(total_count, logits=logits)


def GeometricProbs(probs: ArrayLike) -> Geometric:
    """`Geometric`, from the probability of success."""
    return Geometric(probs=probs)


def GeometricLogits(logits: ArrayLike) -> Geometric:
    """`Geometric`, from the log odds of success."""
    return Geometric(logits=logits)


def NegativeBinomialProbs(total_count: ArrayLike, probs: ArrayLike) -> NegativeBinomial:
    """`NegativeBinomial`, from the number of failures and the probability of success."""
    return NegativeBinomial(total_count, probs=probs)


def NegativeBinomialLogits(total_count: ArrayLike, logits: ArrayLike) -> NegativeBinomial:
    """`NegativeBinomial`, from the number of failures and the log odds of success."""
    return NegativeBinomial(total_count, logits=logits)


def CategoricalProbs(probs: ArrayLike) -> Categorical:
    """`Categorical`, from the probabilities of the categories."""
    return Categorical(probs=probs)


def CategoricalLogits(logits: ArrayLike) -> Categorical:
    """`Categorical`, from the logits of the categories."""
    return Categorical(logits=logits)


def MultinomialProbs(probs: ArrayLike, total_count: ArrayLike = 1) -> Multinomial:
    """`Multinomial`, from the probabilities of the categories and then the total."""
    return Multinomial(total_count, probs=probs)


def MultinomialLogits(logits: ArrayLike, total_count: ArrayLike = 1) -> Multinomial:
    """`Multinomial`, from the logits of the categories and then the total."""
    return Multinomial(total_count, logits=logits)


def ZeroInflatedProbs(base_dist: Distribution, gate: ArrayLike) -> ZeroInflatedDistribution:
    """`ZeroInflatedDistribution`, from the probability of an extra zero."""
    return ZeroInflatedDistribution(base_dist, gate=gate)


def ZeroInflatedLogits(base_dist: Distribution, gate_logits: ArrayLike) -> ZeroInflatedDistribution:
    """`ZeroInflatedDistribution`, from the log odds of an extra zero."""
    return ZeroInflatedDistribution(base_dist, gate_logits=gate_logits)


def HurdleProbs(base_dist: Distribution, gate: ArrayLike) -> HurdleDistribution:
    """`HurdleDistribution`, from the probability of a zero."""
    return HurdleDistribution(base_dist, gate=gate)


def HurdleLogits(base_dist: Distribution, gate_logits: ArrayLike) -> HurdleDistribution:
    """`HurdleDistribution`, from the log odds of a zero."""
    return HurdleDistribution(base_dist, gate_logits=gate_logits)


def HurdlePoisson(gate: ArrayLike, rate: ArrayLike = 1.0) -> HurdleDistribution:
    """Zero with probability `gate`, and otherwise a Poisson count above zero."""
    return HurdleDistribution(Poisson(rate), gate=gate)


def HurdleNegativeBinomial2(
    gate: ArrayLike, mean: ArrayLike, concentration: ArrayLike
) -> HurdleDistribution:
    """Zero with probability `gate`, and otherwise a negative binomial count above zero."""
    return HurdleDistribution(NegativeBinomial2(mean, concentration), gate=gate)


def HurdleGamma(
    gate: ArrayLike, concentration: ArrayLike, rate: ArrayLike = 1.0
) -> HurdleDistribution:
    """Zero with probability `gate`, and otherwise gamma."""
    return HurdleDistribution(Gamma(concentration, rate), gate=gate)


def HurdleLogNormal(
    gate: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0
) -> HurdleDistribution:
    """Zero with probability `gate`, and otherwise log-normal."""
    return HurdleDistribution(LogNormal(loc, scale), gate=gate)


def LeftTruncatedDistribution(
    base_dist: Distribution, low: ArrayLike = 0.0
) -> TruncatedDistribution:
    """The base, given that its value is at least `low`."""
    return TruncatedDistribution(base_dist, low=low)


def RightTruncatedDistribution(
    base_dist: Distribution, high: ArrayLike = 0.0
) -> TruncatedDistribution:
    """The base, given that its value is at most `high`."""
    return TruncatedDistribution(base_dist, high=high)


def TwoSidedTruncatedDistribution(
    base_dist: Distribution, low: ArrayLike = 0.0, high: ArrayLike = 1.0
) -> TruncatedDistribution:
    """The base, given that its value lies between `low` and `high`."""
    return TruncatedDistribution(base_dist, low, high)


def TruncatedCauchy(
    loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, *, low: ArrayLike = None, high: ArrayLike = None
) -> TruncatedDistribution:
    """`Cauchy`, given that it lies between `low` and `high`, of which either may be None."""
    return TruncatedDistribution(Cauchy(loc, scale), low, high)


def TruncatedGamma(
    concentration: ArrayLike = 1.0,
    rate: ArrayLike = 1.0,
    *,
    low: ArrayLike = None,
    high: ArrayLike = None,
) -> TruncatedDistribution:
    """`Gamma`, given that it lies between `low` and `high`, of which either may be None."""
    return TruncatedDistribution(Gamma(concentration, rate), low, high)
