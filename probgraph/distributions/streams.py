"""Random draws in a graph, with the interface of NumPy's Generator."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.reductions import as_sum_dtype
from probgraph.core.primitives.shapes import ShapeLike, as_lengths
from probgraph.distributions import constraints
from probgraph.distributions.base.distribution import (
    Distribution,
    as_float,
    draw_from,
    mark_draw,
    requirements_of,
    set_requirements,
)
from probgraph.distributions.base.parameters import Requirement
from probgraph.distributions.base.tree import replace_nodes
from probgraph.distributions.continuous.beta import Beta
from probgraph.distributions.continuous.extreme_value import Gumbel, Weibull
from probgraph.distributions.continuous.gamma import Chi2, Exponential, Gamma
from probgraph.distributions.continuous.location_scale import Cauchy, Laplace, Logistic, StudentT
from probgraph.distributions.continuous.normal import LogNormal, Normal
from probgraph.distributions.continuous.uniform import Uniform
from probgraph.distributions.continuous.von_mises import VonMises
from probgraph.distributions.discrete.binomial import Binomial, HyperGeometric
from probgraph.distributions.discrete.categorical import Categorical, DiscreteUniform
from probgraph.distributions.discrete.poisson import Geometric, NegativeBinomial2, Poisson
from probgraph.distributions.multivariate.dirichlet import Dirichlet, Multinomial
from probgraph.distributions.multivariate.normal import MultivariateNormal
from probgraph.distributions.numerics import variates
from probgraph.distributions.numerics.precision import as_count


class RandomStream(Keys):
    """A source of random nodes. Each call of a compiled function draws them afresh.

    The methods have the arguments and the conventions of `numpy.random.Generator`, and any
    argument may be a node. A draw made in the body of a loop differs at each step.

    Args:
        seed: A non-negative integer, or None for fresh entropy.
    """

    def draw(self, distribution: Distribution, size: ShapeLike = None) -> Node:
        """A draw from any distribution. `size` includes its batch axes, but not its event axes."""
        if not isinstance(distribution, Distribution):
            raise TypeError(f"draw takes a distribution, not {distribution!r}.")
        return draw_from(distribution, self, distribution.batch_shape if size is None else size)

    # Continuous

    def random(self, size: ShapeLike = None, dtype: DTypeLike = "float64") -> Node:
        """Uniform, strictly between 0 and 1."""
        return self.draw(Uniform(_floats(0, dtype), 1), size)

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: ShapeLike = None) -> Node:
        """Uniform between `low` and `high`."""
        low, high = as_float(low), as_float(high)
        rule = Requirement(low <= high, "low must be at most high", {"low": low, "high": high})
        return self.draw(_allow_point_mass(lambda x: Uniform(low, x), high, rule), size)

    def normal(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: ShapeLike = None) -> Node:
        """Normal, with the standard deviation `scale`."""
        return self.draw(_location_scale(Normal, loc, scale), size)

    def standard_normal(self, size: ShapeLike = None, dtype: DTypeLike = "float64") -> Node:
        """Normal(0, 1)."""
        return self.draw(Normal(_floats(0, dtype)), size)

    def lognormal(
        self, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0, size: ShapeLike = None
    ) -> Node:
        """The exponential of Normal(mean, sigma)."""
        return self.draw(_location_scale(LogNormal, mean, sigma, "sigma"), size)

    def laplace(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: ShapeLike = None) -> Node:
        """The double exponential."""
        return self.draw(_location_scale(Laplace, loc, scale), size)

    def logistic(
        self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: ShapeLike = None
    ) -> Node:
        """The logistic distribution."""
        return self.draw(_location_scale(Logistic, loc, scale), size)

    def gumbel(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: ShapeLike = None) -> Node:
        """The Gumbel distribution of a maximum."""
        return self.draw(_location_scale(Gumbel, loc, scale), size)

    def exponential(self, scale: ArrayLike = 1.0, size: ShapeLike = None) -> Node:
        """Exponential, with the mean `scale`."""
        scale = as_float(scale)
        return self.draw(_allow_point_mass(Exponential, 1 / scale, _is_scale(scale)), size)

    def gamma(self, shape: ArrayLike, scale: ArrayLike = 1.0, size: ShapeLike = None) -> Node:
        """Gamma, with the mean `shape * scale`."""
        scale = as_float(scale)
        return self.draw(
            _allow_point_mass(lambda x: Gamma(shape, x), 1 / scale, _is_scale(scale)), size
        )

    def beta(self, a: ArrayLike, b: ArrayLike, size: ShapeLike = None) -> Node:
        """Beta, with the mean a / (a + b)."""
        return self.draw(Beta(a, b), size)

    def chisquare(self, df: ArrayLike, size: ShapeLike = None) -> Node:
        """Chi-square."""
        return self.draw(Chi2(df), size)

    def standard_t(self, df: ArrayLike, size: ShapeLike = None) -> Node:
        """Student's t."""
        return self.draw(StudentT(df), size)

    def standard_cauchy(self, size: ShapeLike = None) -> Node:
        """Cauchy(0, 1)."""
        return self.draw(Cauchy(), size)

    def weibull(self, a: ArrayLike, size: ShapeLike = None) -> Node:
        """Weibull, with the shape `a` and a scale of 1."""
        return self.draw(Weibull(1, a), size)

    def vonmises(self, mu: ArrayLike, kappa: ArrayLike, size: ShapeLike = None) -> Node:
        """An angle between -π and π."""
        return self.draw(VonMises(mu, kappa), size)

    # Counts

    def binomial(self, n: ArrayLike, p: ArrayLike, size: ShapeLike = None) -> Node:
        """The successes in `n` trials."""
        return self.draw(Binomial(n, p), size)

    def poisson(self, lam: ArrayLike = 1.0, size: ShapeLike = None) -> Node:
        """Poisson, with the mean `lam`."""
        return self.draw(Poisson(lam), size)

    def negative_binomial(self, n: ArrayLike, p: ArrayLike, size: ShapeLike = None) -> Node:
        """The failures before the n-th success."""
        n, p = as_float(n), as_float(p)
        for rule in (
            Requirement(n > 0, "n must be positive", {"n": n}),
            Requirement((p > 0) & (p <= 1), "p must be above 0 and at most 1", {"p": p}),
        ):
            rule.enforce("negative_binomial")
        return self.draw(NegativeBinomial2(n * (1 - p) / p, n), size)

    def geometric(self, p: ArrayLike, size: ShapeLike = None) -> Node:
        """The trials up to and including the first success: one more than `Geometric` counts."""
        return self.draw(Geometric(p), size) + 1

    def hypergeometric(
        self, ngood: ArrayLike, nbad: ArrayLike, nsample: ArrayLike, size: ShapeLike = None
    ) -> Node:
        """The good items in a sample taken without replacement."""
        total = as_sum_dtype(ngood, None) + as_sum_dtype(nbad, None)
        return self.draw(HyperGeometric(total, ngood, nsample), size)

    def integers(
        self,
        low: ArrayLike,
        high: ArrayLike = None,
        size: ShapeLike = None,
        dtype: DTypeLike = "int64",
        endpoint: bool = False,
    ) -> Node:
        """Whole numbers from `low` up to `high`, which is left out unless `endpoint` is set."""
        low, high = (_integers(x, "integers") for x in ((0, low) if high is None else (low, high)))
        last = high if endpoint else high - 1
        rule = f"low must be {'at most' if endpoint else 'below'} high"
        low = _enforce(low, Requirement(low <= last, rule, {"low": low, "high": high}), "integers")
        if np.dtype(dtype) != np.int64:
            least, most = (0, 1) if np.dtype(dtype) == bool else _int64_range(np.dtype(dtype))
            fits = (low >= least) & (last <= most)
            rule = f"the range must fit in {np.dtype(dtype)}"
            low = _enforce(low, Requirement(fits, rule, {"low": low, "high": high}), "integers")
        # Drawn in integers, since the floats of a distribution end at 2⁵³.
        shape = pg.broadcast_shapes(low.shape, high.shape) if size is None else size
        value = variates.between(self, low, last, tuple(as_lengths(shape)))
        return pg.astype(mark_draw(value, DiscreteUniform(as_float(low), as_float(last))), dtype)

    # Vectors

    def dirichlet(self, alpha: ArrayLike, size: ShapeLike = None) -> Node:
        """A point of the simplex."""
        return self.draw(Dirichlet(alpha), size)

    def multinomial(self, n: ArrayLike, pvals: ArrayLike, size: ShapeLike = None) -> Node:
        """The counts of each outcome in `n` trials. `pvals` must sum to 1."""
        return self.draw(Multinomial(n, pvals), size)

    def multivariate_normal(self, mean: ArrayLike, cov: ArrayLike, size: ShapeLike = None) -> Node:
        """A normal vector. `cov` must be positive definite."""
        return self.draw(MultivariateNormal(mean, covariance_matrix=cov), size)

    # Selection

    def permutation(self, x: ArrayLike, axis: int = 0) -> Node:
        """`x` shuffled along an axis, or `arange(x)` shuffled if it is a whole number."""
        x = pg.asarray(x)
        order = pg.argsort(variates.uniform(self, (_population(x, axis, "permutation"),)))
        return pg.take(x, order, axis) if x.ndim else order

    def choice(
        self,
        a: ArrayLike,
        size: ShapeLike = None,
        replace: bool = True,
        p: ArrayLike = None,
        axis: int = 0,
    ) -> Node:
        """Entries of `a` along an axis, or of `arange(a)`, uniformly or by the weights `p`."""
        a, shape = pg.asarray(a), () if size is None else tuple(as_lengths(size))
        count = _population(a, axis, "choice")
        if p is not None:
            p = as_float(p)
            if p.ndim != 1:
                raise pg.ShapeError(f"In choice, p must be a vector, not {p}.")
            message = "in choice, p must have {} entries, not {}"
            p = require(p, pg.equal(count, p.shape[0]), message, count, p.shape[0])
        if not replace:
            chosen = self._distinct(count, shape, p)
        elif p is None:
            chosen = self.integers(count, size=shape)
        else:
            chosen = self.draw(Categorical(p), shape)
        return pg.take(a, chosen, axis) if a.ndim else chosen

    def _distinct(self, count: Any, shape: tuple[Any, ...], p: Node | None) -> Node:
        """Positions without replacement: the smallest of exponential draws with the rates `p`."""
        times, wanted, available = (
            -pg.log(variates.uniform(self, (count,))),
            math.prod(shape),
            count,
        )
        if p is not None:
            rule = "p must be non-negative and sum to 1"
            p = _enforce(p, Requirement(constraints.simplex.contains(p), rule, {"p": p}), "choice")
            times, available = times / p, pg.count_nonzero(p)
        message = "choice cannot take {} of {} possible items without replacement"
        times = require(times, pg.less_equal(wanted, available), message, wanted, available)
        return pg.reshape(pg.argsort(times)[pg.arange(wanted)], shape)


def _allow_point_mass(
    build: Callable[[Node], Distribution], value: Node, rule: Requirement
) -> Distribution:
    """`build(value)`, with `rule` as the condition on it, so as to allow a width of zero."""
    stand_in = placeholder(value.type)
    strict = build(stand_in)
    rule.enforce(type(strict).__name__)
    distribution = replace_nodes(strict, {stand_in: value})
    others = (
        r for r in requirements_of(strict) if all(x is not stand_in for x in r.operands.values())
    )
    set_requirements(distribution, [*others, rule])
    return distribution


def _is_scale(scale: Node, name: str = "scale") -> Requirement:
    allowed = constraints.nonnegative
    return Requirement(allowed.contains(scale), f"{name} must be {allowed}", {name: scale})


def _location_scale(
    family: type[Distribution], loc: ArrayLike, scale: ArrayLike, name: str = "scale"
) -> Distribution:
    scale = as_float(scale)
    return _allow_point_mass(lambda x: family(loc, x), scale, _is_scale(scale, name))


def _enforce(x: Node, rule: Requirement, method: str) -> Node:
    rule.enforce(method)
    return require(x, pg.all(rule.holds), f"in {method}, {rule.rule}")


def _floats(value: float, dtype: DTypeLike) -> Node:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"The dtype must be float32 or float64, not {np.dtype(dtype)}.")
    return pg.astype(value, dtype)


def _integers(value: ArrayLike, method: str) -> Node:
    x = pg.asarray(value)
    known = known_value(x)
    if x.type.is_inexact and (known is None or np.any(known % 1)):
        raise TypeError(f"{method} takes whole numbers, not {x}.")
    return as_count(x)


def _int64_range(dtype: np.dtype) -> tuple[int, int]:
    if dtype.kind not in "iu":
        raise TypeError(f"The dtype must be an integer type, not {dtype}.")
    return np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.iinfo(np.int64).max)


def _population(x: Node, axis: int, method: str) -> Any:
    """How many items there are to pick from."""
    return x.shape[axis] if x.ndim else _integers(x, method)
