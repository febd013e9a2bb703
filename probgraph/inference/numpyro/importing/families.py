"""NumPyro's distributions as our own families, and our forms of `expand`, `mask` and `scale`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import FLOAT
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.shapes import BroadcastTo
from probgraph.distributions import Distribution, bijectors
from probgraph.distributions.base.distribution import (
    Pair,
    Shape,
    checked_quantile,
    declared_parameters,
    draw_from,
    log_prob_inside,
    typical_range,
)
from probgraph.distributions.combinators.base import Combinator
from probgraph.distributions.constraints import Constraint
from probgraph.distributions.unit_cube import Cube, cube_map, from_cube
from probgraph.inference.numpyro.importing.deferred import Deferred, defer, numpyro_name

# These have the same name, and an attribute for each parameter that ours declares.
_SAME = (
    "Beta BetaBinomial Cauchy Chi2 Dirichlet DirichletMultinomial DiscreteUniform Exponential "
    "Gamma Gumbel HalfCauchy HalfNormal InverseGamma Kumaraswamy Laplace LogNormal LogUniform "
    "Logistic LowRankMultivariateNormal MultivariateStudentT Normal OrderedLogistic Pareto Poisson "
    "StudentT Uniform VonMises Weibull AsymmetricLaplace AsymmetricLaplaceQuantile Gompertz "
    "MatrixNormal"
)
# Our family, and the attributes that are its arguments.
_FAMILIES: dict[str, tuple[type[Distribution], tuple[str, ...]]] = {
    **{
        name: (family := getattr(dist, name), (*declared_parameters(family),))
        for name in _SAME.split()
    },
    **{
        f"{name}{parameter.title()}": (getattr(dist, name), (*counts, parameter))
        for parameter in ("probs", "logits")
        for names, counts in [
            (["Bernoulli", "Categorical", "Geometric"], []),
            (["Binomial", "Multinomial"], ["total_count"]),
        ]
        for name in names
    },
    "BetaProportion": (dist.Beta, ("concentration1", "concentration0")),
    "GaussianRandomWalk": (dist.GaussianRandomWalk, ("scale", "num_steps")),
    "LKJ": (dist.LKJ, ("dimension", "concentration")),
    "LKJCholesky": (dist.LKJCholesky, ("dimension", "concentration")),
    **{
        name: (getattr(dist, name), ("concentration", "scale_tril"))
        for name in ("Wishart", "WishartCholesky", "InverseWishart", "InverseWishartCholesky")
    },
}
_BIJECTORS: dict[str, tuple[Any, ...]] = {
    "AffineTransform": (bijectors.Affine, "loc", "scale"),
    "ExpTransform": (bijectors.Exp,),
    "LowerCholeskyAffine": (bijectors.LowerCholeskyAffine, "loc", "scale_tril"),
    "OrderedTransform": (bijectors.Ordered,),
    "PowerTransform": (bijectors.Power, "exponent"),
    "SigmoidTransform": (bijectors.Sigmoid,),
    "SoftplusTransform": (bijectors.Softplus,),
}


class UnknownFamily(Exception):
    """None of our families equals this distribution."""


def family_of(d: Any) -> Deferred:
    """Our form of a NumPyro distribution, whose batch shape may be smaller but broadcasts."""
    name = numpyro_name(d)
    if name in _FAMILIES:
        family, arguments = _FAMILIES[name]
        return _defer_family(family, d, *arguments)
    if name in _COMPOSED:
        return _COMPOSED[name](d)
    raise UnknownFamily


def _defer_family(family: type[Distribution], d: Any, *names: str) -> Deferred:
    return defer(_family, family, **{name: getattr(d, name) for name in names})


def _family(family: type[Distribution], *parts: Distribution, **arguments: Any) -> Distribution:
    for name in arguments.keys() & declared_parameters(family).keys():
        arguments[name] = _unbroadcast(
            arguments[name], declared_parameters(family)[name].constraint.event_dim
        )
    return family(*parts, **arguments)


def _unbroadcast(value: Any, event_dim: int = 0) -> Node:
    """A parameter without NumPyro's broadcasting, which hides a scalar from the rewrites."""
    x = pg.astype(as_node(value if isinstance(value, Node) else np.asarray(value)), FLOAT)
    event = x.shape[x.ndim - event_dim :]
    while isinstance(x.op, BroadcastTo):
        x = x.inputs[0]
    shape = pg.broadcast_shapes(x.shape, event)
    first = next((i for i, n in enumerate(shape[: len(shape) - event_dim]) if n != 1), None)
    return pg.reshape(pg.broadcast_to(x, shape), event if first is None else shape[first:])


def _with_full_batch(d: Any) -> Deferred:
    """The family with its full batch shape, as `Independent` and mixtures need."""
    return defer(expand, family_of(d), tuple(d.batch_shape))


def _negative_binomial(concentration: Any, rate: Any) -> Distribution:
    concentration, rate = _unbroadcast(concentration), _unbroadcast(rate)
    is_from_mean = rate.op is pg.divide and _unbroadcast(rate.inputs[0]) is concentration
    mean = rate.inputs[1] if is_from_mean else concentration / rate
    return dist.NegativeBinomial2(mean, concentration)


def _multivariate_normal(d: Any) -> Deferred:
    given = (x for x in ("covariance_matrix", "precision_matrix") if vars(d).get(x) is not None)
    return _defer_family(dist.MultivariateNormal, d, "loc", next(given, "scale_tril"))


def _zero_sum_normal(d: Any) -> Deferred:
    if np.ndim(d.scale):
        raise UnknownFamily
    return _defer_family(dist.ZeroSumNormal, d, "scale", "event_shape")


def _truncated(d: Any) -> Deferred:
    bounds = {name: getattr(d, name) for name in ("low", "high") if name in d.arg_constraints}
    if numpyro_name(base := d.base_dist) == "Normal":
        return defer(_family, dist.TruncatedNormal, loc=base.loc, scale=base.scale, **bounds)
    return defer(_family, dist.TruncatedDistribution, family_of(base), **bounds)


def _folded(d: Any) -> Deferred:
    base, name = d.base_dist, numpyro_name(d.base_dist)
    if name not in ("Normal", "Cauchy", "StudentT"):
        raise UnknownFamily
    if isinstance(base.loc, jax.core.Tracer) or np.any(np.asarray(base.loc)):
        raise UnknownFamily
    if name == "StudentT":
        return defer(_family, dist.HalfStudentT, nu=base.df, sigma=base.scale)
    return _defer_family(getattr(dist, f"Half{name}"), base, "scale")


def _around_base(family: type[Distribution], *names: str) -> Callable[[Any], Deferred]:
    """The conversion of a combinator whose other arguments are the attributes `names`."""
    return lambda d: defer(
        _family, family, family_of(d.base_dist), **{name: getattr(d, name) for name in names}
    )


def _bijector(transform: Any) -> Deferred:
    if (name := numpyro_name(transform)) == "ComposeTransform":
        return defer(bijectors.Chain, [_bijector(part) for part in transform.parts])
    if name not in _BIJECTORS:
        raise UnknownFamily
    kind, *names = _BIJECTORS[name]
    return defer(kind, *(getattr(transform, name) for name in names))


_COMPOSED: dict[str, Callable[[Any], Deferred]] = {
    **dict.fromkeys(
        ["GammaPoisson", "_HurdleNegativeBinomial2"]
        + [f"NegativeBinomial{end}" for end in ("2", "Probs", "Logits")],
        lambda d: defer(_negative_binomial, d.concentration, d.rate),
    ),
    **{
        f"{side}Truncated{base}": _truncated
        for side in ("Left", "Right", "TwoSided")
        for base in ("Distribution", "Gamma")
    },
    **dict.fromkeys(
        ["HurdleGamma", "HurdleLogNormal", "HurdlePoisson", "HurdleProbs"],
        _around_base(dist.HurdleDistribution, "gate"),
    ),
    "HurdleLogits": _around_base(dist.HurdleDistribution, "gate_logits"),
    "IntervalCensoredDistribution": _around_base(
        dist.IntervalCensoredDistribution, "left_censored", "right_censored"
    ),
    "LeftCensoredDistribution": _around_base(dist.LeftCensoredDistribution, "censored"),
    "RightCensoredDistribution": _around_base(dist.RightCensoredDistribution, "censored"),
    "ExpandedDistribution": lambda d: family_of(d.base_dist),
    "FoldedDistribution": _folded,
    "Independent": lambda d: defer(
        dist.Independent, _with_full_batch(d.base_dist), d.reinterpreted_batch_ndims
    ),
    "MixtureGeneral": lambda d: defer(
        dist.MixtureGeneral,
        family_of(d.mixing_distribution),
        [family_of(part) for part in d.component_distributions],
    ),
    "MixtureSameFamily": lambda d: defer(
        dist.MixtureSameFamily,
        family_of(d.mixing_distribution),
        _with_full_batch(d.component_distribution),
    ),
    "MultivariateNormal": _multivariate_normal,
    "TransformedDistribution": lambda d: defer(
        dist.TransformedDistribution, family_of(d.base_dist), [*map(_bijector, d.transforms)]
    ),
    "ZeroInflatedLogits": _around_base(dist.ZeroInflatedDistribution, "gate_logits"),
    "ZeroInflatedPoisson": _around_base(dist.ZeroInflatedDistribution, "gate"),
    "ZeroInflatedProbs": _around_base(dist.ZeroInflatedDistribution, "gate"),
    "ZeroSumNormal": _zero_sum_normal,
}


class Expanded(Combinator):
    """Independent copies of `base_dist`, in a batch of the given shape."""

    def __init__(self, base_dist: Distribution, shape: Shape) -> None:
        self.base_dist, self.shape = base_dist, tuple(shape)
        super().__init__()

    def _parts(self) -> dict[str, Any]:
        return {"base_dist": self.base_dist}

    def _batch_shapes(self) -> Iterator[Shape]:
        yield from (self.base_dist.batch_shape, self.shape)

    def _event_shape(self) -> Shape:
        return self.base_dist.event_shape

    @property
    def support(self) -> Constraint:
        return self.base_dist.support

    def _log_prob(self, x: Node) -> Node:
        return log_prob_inside(self.base_dist, x)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return draw_from(self.base_dist, rng, shape)

    def _log_tails(self, x: Node) -> Pair:
        return self.base_dist.log_cdf(x), self.base_dist.log_sf(x)

    def _quantile(self, lower: Node, upper: Node) -> Node:
        return checked_quantile(self.base_dist, lower, upper)

    def _typical_range(self) -> Pair | None:
        return typical_range(self.base_dist)


def expand(base: Distribution, shape: Shape) -> Distribution:
    is_whole = pg.broadcast_shapes(base.batch_shape, shape) == base.batch_shape
    return base if is_whole else Expanded(base, shape)


class Weighted(Expanded):
    """The log density of `base_dist` times `weights`, or 0 where they are 0. Draws ignore them."""

    def __init__(self, base_dist: Distribution, weights: Node) -> None:
        self.weights = weights
        super().__init__(base_dist, weights.shape)

    def log_prob(self, value: ArrayLike) -> Node:
        return self._apply_weights(self.base_dist.log_prob(value))

    def _log_prob(self, x: Node) -> Node:
        return self._apply_weights(log_prob_inside(self.base_dist, x))

    def _apply_weights(self, terms: Node) -> Node:
        return pg.where(self.weights != 0, self.weights * terms, 0)


def not_normalised_error() -> ValueError:
    return ValueError(
        "Its prior is masked, scaled or improper, so it is not normalised and the model has no "
        "evidence. Give it a proper prior, and keep masks and scales to the observed sites."
    )


@cube_map.register
def _(distribution: Expanded, cube: Cube, shape: Shape) -> Node:
    if isinstance(distribution, Weighted):
        raise not_normalised_error()
    return from_cube(distribution.base_dist, cube, shape)
