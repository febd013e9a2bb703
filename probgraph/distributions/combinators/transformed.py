"""The distribution of a bijector's output."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.casting import threshold
from probgraph.core.primitives.random import Keys
from probgraph.distributions import bijectors, constraints
from probgraph.distributions.base.atoms import WithAtoms, has_atoms, log_below, log_from
from probgraph.distributions.base.distribution import (
    Distribution,
    Pair,
    Shape,
    checked_quantile,
    draw_from,
    typical_range,
)
from probgraph.distributions.base.parameters import Requirement
from probgraph.distributions.bijectors import Bijector, supports
from probgraph.distributions.combinators.base import Combinator
from probgraph.distributions.constraints import (
    Constraint,
    ends,
    entry_constraint,
    has_volume,
    is_box,
    last_axes,
    static_where,
)


class TransformedDistribution(Combinator):
    """Y = f(X), with p(y) = p_base(x) / |det f'(x)|. A discrete base has no Jacobian.

    Args:
        base_distribution: The distribution of X.
        transforms: A bijector, or a list of them with the first to be applied first.
    """

    def __init__(
        self, base_distribution: Distribution, transforms: Bijector | Sequence[Bijector]
    ) -> None:
        self.base_dist = self._checked(base_distribution, "base_distribution")
        self.transforms = list(_flatten(transforms))
        support = self.base_dist.support
        if has_atoms(support) or (support.is_discrete and not is_entrywise(self)):
            raise ValueError(
                f"A Jacobian has no meaning for {support}. Transform first, then censor or inflate."
            )
        super().__init__()

    @property
    def _is_affine(self) -> bool:
        return all(isinstance(f, bijectors.Affine) for f in self.transforms)

    def _supports(self) -> list[Constraint]:
        """Where the value lies before each transform, and after the last."""
        found = [self.base_dist.support]
        for f in self.transforms:
            before = found[-1]
            rank = f.event_dim + max(before.event_dim - f.domain.event_dim, 0)
            _require_same_space(f, before)
            after = f.codomain
            if is_box(before) and not f.event_dim and not f.domain.event_dim:
                after = constraints.interval(*supports.image(f, before.bounds))
            found.append(constraints.independent(after, rank - after.event_dim))
        return found

    def _relations(self) -> Iterator[Requirement]:
        for f, before in zip(self.transforms, self._supports()):
            if is_box(f.domain):
                is_positive = entry_constraint(before) is constraints.positive_ordered_vector
                bounds = (constraints.positive if is_positive else before).bounds
                low, high = ends(bounds)
                rule = f"the input of {type(f).__name__} must always be {f.domain}"
                operands = {"its least": pg.min(low), "its greatest": pg.max(high)}
                yield Requirement(supports.covers(f, bounds), rule, operands)

    @property
    def support(self) -> Constraint:
        inside = self._supports()[-1]
        is_discrete = self.base_dist.support.is_discrete
        return WithAtoms(inside, lambda x: pg.constant(True)) if is_discrete else inside

    def _shapes(self) -> tuple[Shape, Shape]:
        base = self.base_dist
        shape = push_forward(self, pg.zeros(base.batch_shape + base.event_shape)).shape
        split = len(shape) - self._supports()[-1].event_dim
        return shape[:split], shape[split:]

    def _batch_shapes(self) -> Iterator[Shape]:
        yield self._shapes()[0]

    def _event_shape(self) -> Shape:
        return self._shapes()[1]

    def _log_prob(self, x: Node) -> Node:
        path = pull_back(
            self, pg.broadcast_arrays(x, pg.zeros(self.batch_shape + self.event_shape))[0]
        )
        rank = path[-1].ndim - self.event_dim

        def summed(terms: Node) -> Node:
            return pg.sum(terms, last_axes(terms.ndim - rank))

        density = total = summed(self.base_dist.log_prob(path[0]))
        if not self.base_dist.support.is_discrete:
            for f, before in zip(self.transforms, path):
                total = total - summed(f.forward_and_log_det(before)[1])
        return pg.where(density > -math.inf, total, -math.inf)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        shape += self.event_shape
        for f in reversed(self.transforms):
            shape = f.inverse_shape(shape)
        return push_forward(
            self, draw_from(self.base_dist, rng, shape[: len(shape) - self.base_dist.event_dim])
        )

    @property
    def _is_increasing(self) -> Node:
        return functools.reduce(
            pg.equal, map(supports.increases, self.transforms), pg.constant(True)
        )

    def _log_tails(self, x: Node) -> Pair:
        base, is_increasing, path = self.base_dist, self._is_increasing, pull_back(self, x)
        # A point's own mass belongs to the tail that ends up on the left.
        tails = (
            static_where(is_increasing, base.log_cdf(path[0]), log_below(base, path[0])),
            static_where(is_increasing, base.log_sf(path[0]), log_from(base, path[0])),
        )
        for f, after in zip(self.transforms, path[1:]):
            tails = supports.carry_tails(f, after, tails)
        return tails

    def _quantile(self, lower: Node, upper: Node) -> Node:
        # Seen from the other end, a step whose height is just the mass belongs to the next value.
        is_discrete = self.base_dist.support.is_discrete
        nudge = threshold(lambda limits: float(limits.eps) ** 0.7 * is_discrete, lower.dtype)
        masses = (
            static_where(self._is_increasing, lower, upper * (1 + nudge)),
            static_where(self._is_increasing, upper, lower * (1 - nudge)),
        )
        return push_forward(self, checked_quantile(self.base_dist, *masses))

    def _scale(self, what: str) -> Node:
        if not self._is_affine:
            raise self._lacks(f"{what}, unless every transform is affine")
        return math.prod((f.scale for f in self.transforms), start=pg.constant(1.0))  # type: ignore[attr-defined]

    def _mean(self) -> Node:
        self._scale("a mean")
        return push_forward(self, self.base_dist.mean)

    def _variance(self) -> Node:
        return pg.square(self._scale("a variance")) * self.base_dist.variance

    def _entropy(self) -> Node:
        stretch = pg.log(pg.abs(self._scale("an entropy")))
        if self.base_dist.support.is_discrete:
            return self.base_dist.entropy()
        stretch = pg.broadcast_to(stretch, self.batch_shape + self.event_shape)
        return self.base_dist.entropy() + pg.sum(stretch, last_axes(self.event_dim))

    def _typical_range(self) -> Pair | None:
        if (bulk := typical_range(self.base_dist)) is None or not is_entrywise(self):
            return None
        a, b = (push_forward(self, x) for x in bulk)
        return pg.minimum(a, b), pg.maximum(a, b)


def _require_same_space(f: Bijector, support: Constraint) -> None:
    """Refuse a bijector whose domain is another kind of set. Bounds are checked apart."""
    inner, domain = entry_constraint(support), entry_constraint(f.domain)
    if is_box(domain):
        if not has_volume(support):
            raise ValueError(f"{f!r} has no Jacobian on {support}, which fills no volume.")
    elif inner != domain and not (
        has_volume(domain) and inner is constraints.positive_ordered_vector
    ):
        raise ValueError(f"The input of {f!r} must always be {f.domain}, but it is {support}.")


def _flatten(transforms: object) -> Iterator[Bijector]:
    """The simple bijectors within, each of which then maps the support by itself."""
    if isinstance(transforms, bijectors.Chain):
        transforms = transforms.parts
    elif isinstance(transforms, bijectors.Invert):
        yield from map(bijectors.Invert, reversed(list(_flatten(transforms.base))))
        return
    if isinstance(transforms, Sequence) and not isinstance(transforms, str):
        for part in transforms:
            yield from _flatten(part)
    elif isinstance(transforms, Bijector):
        yield transforms
    else:
        raise TypeError(f"A transform must be one of distributions.bijectors, not {transforms!r}.")


def is_entrywise(d: TransformedDistribution) -> bool:
    """Whether each of its transforms acts entry by entry."""
    return not any(f.event_dim or f.domain.event_dim for f in d.transforms)


def push_forward(d: TransformedDistribution, x: Node) -> Node:
    """A value of the base, after every transform."""
    return functools.reduce(lambda x, f: f.forward(x), d.transforms, x)


def pull_back(d: TransformedDistribution, y: Node) -> list[Node]:
    """The value before each transform, and after the last."""
    path = [y]
    for f in reversed(d.transforms):
        path.insert(0, supports.preimage(f, path[0]))
    if d.base_dist.support.is_discrete:
        path[0] = supports.snap(path[0], y, push_forward(d, pg.rint(path[0])))
    return path
