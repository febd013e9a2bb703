"""Finite mixtures, with the choice of component summed out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import ShapeError, shapes_agree
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.special import log_both
from probgraph.distributions import constraints
from probgraph.distributions.base.atoms import WithAtoms, atoms_of, dominant_components, has_atoms
from probgraph.distributions.base.distribution import (
    Distribution,
    Pair,
    Shape,
    as_float,
    draw_from,
    is_valid,
    typical_range,
)
from probgraph.distributions.base.parameters import Requirement
from probgraph.distributions.combinators.base import Combinator
from probgraph.distributions.combinators.independent import unwrap_independent
from probgraph.distributions.constraints import (
    Bounds,
    Constraint,
    ends,
    has_volume,
    hull,
    is_box,
    last_axes,
)
from probgraph.distributions.discrete.categorical import Categorical
from probgraph.distributions.numerics.tails import from_smaller

MAX_MIDDLES = 12


class _Mixture(Combinator):
    """p(x) = Σ_k P(K = k) p_k(x). Results for all components have k as their last batch axis."""

    mixing_distribution: Distribution

    @property
    def _count(self) -> Any:
        raise NotImplementedError

    def _map_components(
        self, method: Callable[..., Node], *values: Node, event_dim: int = 0
    ) -> Node:
        """`method(component, *values)` for each one, on an axis before `event_dim` others."""
        raise NotImplementedError

    def _set_mixing(self, mixing: Distribution) -> None:
        self.mixing_distribution = self._checked(mixing, "mixing_distribution", univariate=True)
        low, high = mixing.support.bounds
        if not mixing.support.is_discrete or low is None or high is None or known_value(low) != 0:
            raise ValueError(f"A mixing_distribution is one such as Categorical, not {mixing!r}.")

    def _relations(self) -> Iterator[Requirement]:
        weights, count = ends(self.mixing_distribution.support.bounds)[1] + 1, as_float(self._count)
        operands = {"the number of weights": weights, "that of components": count}
        yield Requirement(weights == count, "each component needs a weight", operands)

    def _runtime_checks(self) -> list[Node]:
        """An invalid component makes the whole mixture invalid, unless its weight is zero."""
        valid = self._map_components(lambda part: pg.broadcast_to(is_valid(part), part.batch_shape))
        if valid.is_constant:
            return super()._runtime_checks()
        return [*super()._runtime_checks(), pg.all(valid | (self._log_weights == -math.inf), -1)]

    @property
    def _log_weights(self) -> Node:
        mixing = self.mixing_distribution
        labels = pg.expand_dims(pg.arange(self._count), last_axes(len(mixing.batch_shape)))
        return pg.moveaxis(mixing.log_prob(labels), 0, -1)

    def _log_terms(self, x: Node) -> Node:
        return self._add_log_weights(lambda part, x: part.log_prob(x), x)

    def _add_log_weights(self, log_probability: Callable[..., Node], x: Node) -> Node:
        """A component that has no weight, or that rules x out, counts for nothing."""
        return log_both(self._log_weights, self._map_components(log_probability, x))

    def _log_prob(self, x: Node) -> Node:
        terms = self._log_terms(x)
        if has_atoms(self.support):
            atoms = self._map_components(_count_atoms, x)
            terms = pg.where(dominant_components(terms, atoms), terms, -math.inf)
        return pg.logsumexp(terms, -1)

    def _log_tails(self, x: Node) -> Pair:
        below = self._add_log_weights(lambda part, x: part.log_cdf(x), x)
        above = self._add_log_weights(lambda part, x: part.log_sf(x), x)
        return from_smaller(pg.logsumexp(below, -1), pg.logsumexp(above, -1))

    def _average(self, values: Node) -> Node:
        weights = pg.expand_dims(pg.exp(self._log_weights), last_axes(self.event_dim))
        return pg.sum(
            weights * pg.where((weights > 0) | pg.isfinite(values), values, 0), -1 - self.event_dim
        )

    def _mean(self) -> Node:
        return self._average(self._map_components(lambda part: part.mean, event_dim=self.event_dim))

    def _variance(self) -> Node:
        def spread(part: Distribution, mean: Node) -> Node:
            return part.variance + pg.square(part.mean - mean)

        return self._average(self._map_components(spread, self._mean(), event_dim=self.event_dim))

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        return self._pick(
            draw_from(self.mixing_distribution, rng, shape), self._draw_each(rng, shape)
        )

    def _pick(self, label: Node, draws: Node) -> Node:
        chosen = pg.expand_dims(
            label[..., None] == pg.arange(self._count), last_axes(self.event_dim)
        )
        return pg.sum(pg.where(chosen, draws, 0), -1 - self.event_dim)

    def _draw_each(self, rng: Keys, shape: Shape) -> Node:
        raise NotImplementedError

    def _union(self, supports: Sequence[Constraint], bounds: Bounds) -> Constraint:
        is_discrete = all(x.is_discrete for x in supports)
        is_mixed = not is_discrete and any(x.is_discrete or has_atoms(x) for x in supports)
        if not is_mixed and not all(map(is_box, supports)):
            if all(x == supports[0] for x in supports) and not is_discrete:
                return supports[0]
            if not is_discrete and not all(map(has_volume, supports)):
                raise ValueError(f"The components lie in sets of different kinds: {supports}.")
        entry = (constraints.integer_interval if is_discrete else constraints.interval)(*bounds)
        box = constraints.independent(entry, self.event_dim)
        return WithAtoms(box, self._is_atom) if is_mixed else box

    def _is_atom(self, x: Node) -> Node:
        def atoms(part: Distribution, x: Node) -> Node:
            is_possible = pg.expand_dims(part.log_prob(x) > -math.inf, last_axes(part.event_dim))
            return is_possible & atoms_of(part.support, x)

        return pg.any(self._map_components(atoms, x, event_dim=self.event_dim), -1 - self.event_dim)


class MixtureSameFamily(_Mixture):
    """A mixture of the members along the last batch axis of `component_distribution`.

    Args:
        mixing_distribution: The distribution of the component's index, such as a `Categorical`.
        component_distribution: A distribution whose last batch axis has one member for each index.
    """

    def __init__(
        self, mixing_distribution: Distribution, component_distribution: Distribution
    ) -> None:
        self._set_mixing(mixing_distribution)
        self.component_distribution = self._checked(
            component_distribution, "component_distribution"
        )
        if not component_distribution.batch_shape:
            raise ShapeError(f"{component_distribution!r} has no batch axis of components.")
        super().__init__()

    def _parts(self) -> dict[str, Any]:
        return {
            "mixing_distribution": self.mixing_distribution,
            "component_distribution": self.component_distribution,
        }

    def _batch_shapes(self) -> Iterator[Shape]:
        yield self.mixing_distribution.batch_shape
        yield self.component_distribution.batch_shape[:-1]

    def _event_shape(self) -> Shape:
        return self.component_distribution.event_shape

    @property
    def _count(self) -> Any:
        return self.component_distribution.batch_shape[-1]

    def _map_components(
        self, method: Callable[..., Node], *values: Node, event_dim: int = 0
    ) -> Node:
        spread = (pg.expand_dims(x, -1 - self.event_dim) for x in values)
        return method(self.component_distribution, *spread)

    def _draw_each(self, rng: Keys, shape: Shape) -> Node:
        return draw_from(self.component_distribution, rng, (*shape, self._count))

    def _widest(self, low: Node | None, high: Node | None) -> Any:
        return tuple(
            x if x is None or x.ndim <= self.event_dim else extreme(x, -1 - self.event_dim)
            for x, extreme in ((low, pg.min), (high, pg.max))
        )

    @property
    def support(self) -> Constraint:
        own = self.component_distribution.support
        return self._union([own], self._widest(*own.bounds))

    def _typical_range(self) -> Pair | None:
        bulk = typical_range(self.component_distribution)
        return None if bulk is None or self.event_dim else self._widest(*bulk)


class MixtureGeneral(_Mixture):
    """A mixture of a list of distributions, of any families but of one event shape.

    Args:
        mixing_distribution: The distribution of the component's index, such as a `Categorical`.
        component_distributions: One distribution for each index.
    """

    def __init__(
        self, mixing_distribution: Distribution, component_distributions: Sequence[Distribution]
    ) -> None:
        self._set_mixing(mixing_distribution)
        if not isinstance(component_distributions, Sequence) or not component_distributions:
            raise TypeError(f"The components must be a list, not {component_distributions!r}.")
        self.component_distributions = [
            self._checked(part, "each component") for part in component_distributions
        ]
        events = [pg.zeros(part.event_shape).type.shape for part in component_distributions]
        if not all(shapes_agree(event, events[0]) for event in events):
            raise ShapeError(f"The components must have one event shape, but have {events}.")
        super().__init__()

    def _parts(self) -> dict[str, Any]:
        parts = {f"component_{k}": x for k, x in enumerate(self.component_distributions)}
        return {"mixing_distribution": self.mixing_distribution, **parts}

    def _event_shape(self) -> Shape:
        return self.component_distributions[0].event_shape

    @property
    def _count(self) -> Any:
        return len(self.component_distributions)

    def _map_components(
        self, method: Callable[..., Node], *values: Node, event_dim: int = 0
    ) -> Node:
        results = [method(part, *values) for part in self.component_distributions]
        return pg.stack(pg.broadcast_arrays(*results), -1 - event_dim)

    def _draw_each(self, rng: Keys, shape: Shape) -> Node:
        return self._map_components(
            lambda part: draw_from(part, rng, shape), event_dim=self.event_dim
        )

    @property
    def support(self) -> Constraint:
        supports = [part.support for part in self.component_distributions]
        return self._union(supports, hull([x.bounds for x in supports]))

    def _typical_range(self) -> Pair | None:
        bulks = [bulk for x in self.component_distributions if (bulk := typical_range(x))]
        return ends(hull(bulks)) if bulks else None


def component_middles(distribution: Distribution) -> list[Node]:
    """The middle of the bulk of each component of a mixture. Other distributions have none."""
    mixture = unwrap_independent(distribution)
    if isinstance(mixture, MixtureGeneral):
        bulks = filter(None, map(typical_range, mixture.component_distributions))
        return [(low + high) / 2 for low, high in bulks]
    if not isinstance(mixture, MixtureSameFamily):
        return []
    components = mixture.component_distribution
    if (bulk := typical_range(components)) is None:
        return []
    middles = pg.broadcast_to(
        (bulk[0] + bulk[1]) / 2, components.batch_shape + components.event_shape
    )
    middles = pg.moveaxis(middles, -1 - mixture.event_dim, 0)
    return [middles[k] for k in range(min(middles.shape[0], MAX_MIDDLES))]


def Mixture(
    mixing_distribution: Distribution,
    component_distributions: Distribution | Sequence[Distribution],
) -> Distribution:
    """`MixtureSameFamily` for one batched distribution, and `MixtureGeneral` for a list.

    Args:
        mixing_distribution: The distribution of the component's index, such as a `Categorical`.
        component_distributions: A list of them, or one whose last batch axis runs over them.
    """
    if isinstance(component_distributions, Distribution):
        return MixtureSameFamily(mixing_distribution, component_distributions)
    return MixtureGeneral(mixing_distribution, component_distributions)


def sample_given(
    mixture: _Mixture,
    rng: Keys,
    log_likelihood: Callable[..., Node],
    draw: Callable[..., Node],
    *data: Node,
) -> Node:
    """Choose a component by its posterior probability given `data`, and take that one's draw.

    Both functions are called as `function(component, *data)`.
    """
    terms = log_both(mixture._log_weights, mixture._map_components(log_likelihood, *data))
    label = Categorical(logits=terms).sample(rng)
    return mixture._pick(label, mixture._map_components(draw, *data, event_dim=mixture.event_dim))


def _count_atoms(part: Distribution, x: Node) -> Node:
    atoms, _ = pg.broadcast_arrays(atoms_of(part.support, x), x)
    return pg.sum(atoms, last_axes(part.event_dim))
