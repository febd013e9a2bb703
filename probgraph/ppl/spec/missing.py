"""Gaps in observed data: summed out, made latent, or drawn given the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value, substitute
from probgraph.core.graph.types import FLOAT, Type
from probgraph.core.primitives.random import Keys
from probgraph.distributions import (
    Distribution,
    Flat,
    MixtureGeneral,
    MixtureSameFamily,
    Parameter,
    TransformedDistribution,
    constraints,
)
from probgraph.distributions.base.distribution import Pair, draw_from, log_prob_inside
from probgraph.distributions.base.missing import Marginalisable, SamplesMissing, gap_rank
from probgraph.distributions.combinators.independent import unwrap_independent
from probgraph.distributions.combinators.mixture import sample_given
from probgraph.distributions.combinators.transformed import is_entrywise, pull_back, push_forward
from probgraph.distributions.constraints import is_box, last_axes
from probgraph.distributions.derived.loops import reads
from probgraph.distributions.timeseries.base import without_gaps
from probgraph.ppl.labels.dimensions import Dims
from probgraph.ppl.spec.variables import Latent, Observed


class _Gaps(Flat):
    """The flat prior of gaps, which their variable scores. Searches start near its values."""

    near = Parameter(constraints.real)
    reach = Parameter(constraints.nonnegative)

    def _typical_range(self) -> Pair:
        return self.near - self.reach, self.near + self.reach


def can_sum_out(distribution: Distribution, gaps: np.ndarray) -> bool:
    """Whether the entries other than the gaps have a marginal density in closed form."""
    return not _splits(gaps, gap_rank(unwrap_independent(distribution)))


def marginal_log_prob(
    distribution: Distribution, node: Node, value: np.ndarray
) -> tuple[Node, np.ndarray | None]:
    """The log density of the present entries, and a mask of the scored events or None for all."""
    gaps, base = np.isnan(value), unwrap_independent(distribution)
    if not gaps.any():
        return distribution.log_prob(node), None
    present = ~pg.isnan(node)
    if splits_events(base, gaps):
        assert isinstance(base, Marginalisable)
        terms = base.log_prob_observed(node, present)
    else:
        # Another event stands in for a missing one, so that only ordinary numbers are scored.
        events = value[~gaps.any(last_axes(base.event_dim))]
        terms = base.log_prob(pg.where(present, node, events[0] if len(events) else 0))
    terms = pg.where(pg.any(present, last_axes(base.event_dim)), terms, 0)
    terms = pg.sum(terms, last_axes(distribution.event_dim - base.event_dim))
    scored = np.asarray(~gaps.all(last_axes(distribution.event_dim)))
    return (terms, None) if scored.all() else (pg.ravel(terms)[np.flatnonzero(scored)], scored)


def labels_where(mask: np.ndarray, dims: Dims, coords: Mapping[str, Any]) -> Any:
    """The labels of the marked entries of a vector, or else their positions in the flat array."""
    places, dim = np.flatnonzero(mask), dims[0] if mask.ndim == 1 else None
    return coords[dim][places] if dim is not None and dim in coords else places


def require_imputable(distribution: Distribution, value: np.ndarray) -> None:
    """Refuse a predictor whose gaps could not be continuous latents that start among its values."""
    if distribution.support.is_discrete or not is_box(distribution.support):
        raise ValueError(
            f"Only a continuous value with plain bounds can be imputed, and it is "
            f"{distribution.support}. "
            "Declare a latent for the gaps, and put it in with x.at[gaps].set(latent)."
        )
    if value.size and np.isnan(value).all():
        raise ValueError("All of its values are missing. Declare it with Model.latent.")


def as_latent(
    name: str, dim: str, distribution: Distribution, node: Node, value: np.ndarray
) -> tuple[Latent, Node]:
    """A latent along `dim` for the gaps, and the data with that latent put in them."""
    support, gaps = distribution.support, np.isnan(value)
    if support.is_discrete or not is_box(support):
        raise ValueError(
            f"It has a gap at index {np.argwhere(gaps)[0].tolist()}, within a value of "
            f"{type(distribution).__name__}. Such a gap cannot be summed out, and cannot become a "
            f"latent, since the value is {support}. Mark the whole value as missing, or fill it in."
        )
    places = np.nonzero(gaps)
    low, high = (
        x if x is None or not x.ndim else pg.broadcast_to(x, value.shape)[places]
        for x in support.bounds
    )
    near = np.interp(np.flatnonzero(gaps), np.flatnonzero(~gaps), value[~gaps])
    leaf = placeholder(Type(near.shape, FLOAT), name)
    prior, within = _Gaps(near, 0.1 * np.nanstd(value)), constraints.interval(low, high)
    latent = Latent(name, leaf, near.shape, (dim,), log_prob_inside(prior, leaf), prior, within)
    return latent, node.at[places].set(leaf)


def refuse_as_predictors(observed: Sequence[Observed], graph: Node) -> None:
    """Refuse a graph that reads data whose gaps have no values."""
    with_gaps = {x.node: x for x in observed if x.gaps is None and np.isnan(x.value).any()}
    if not with_gaps:
        return
    # A filter or a smoother knows of the gaps, and reads only these.
    aware = {x: placeholder(x.type) for node in with_gaps for x in without_gaps(node)}
    if used := [with_gaps[x] for x in reads(substitute([graph], aware)) if x in with_gaps]:
        raise ValueError(
            f"It depends on {used[0].label}, which has gaps, and a predictor cannot. "
            "Declare it with Model.impute, which makes its gaps latent."
        )


def can_fill(distribution: Distribution, gaps: np.ndarray) -> bool:
    """Whether the gaps can be drawn given the other entries."""
    base = unwrap_independent(distribution)
    if not splits_events(base, gaps):
        return True
    if isinstance(base, TransformedDistribution):
        return is_entrywise(base) and can_fill(base.base_dist, gaps)
    if isinstance(base, MixtureSameFamily | MixtureGeneral):
        return all(can_sum_out(part, gaps) for part in base.parameters.values())
    return isinstance(base, SamplesMissing)


def fill_gaps(distribution: Distribution, rng: Keys, value: Node, gaps: np.ndarray) -> Node:
    """`value`, with its gaps drawn given the other entries."""
    base = unwrap_independent(distribution)
    if not gaps.any():
        return value
    if not can_fill(base, gaps):
        raise NotImplementedError(
            f"Part of a value of {type(base).__name__} cannot be drawn given the rest."
        )
    if not splits_events(base, gaps):
        drawn = draw_from(base, rng, gaps.shape[: gaps.ndim - base.event_dim])
    elif isinstance(base, TransformedDistribution):
        drawn = push_forward(base, fill_gaps(base.base_dist, rng, pull_back(base, value)[0], gaps))
    elif isinstance(base, MixtureSameFamily | MixtureGeneral):
        drawn = _fill_from_component(base, rng, value, gaps)
    else:
        assert isinstance(base, SamplesMissing)
        return base.sample_missing(rng, value, ~gaps)
    return pg.where(gaps, drawn, value)


def _fill_from_component(
    mixture: MixtureSameFamily | MixtureGeneral, rng: Keys, value: Node, gaps: np.ndarray
) -> Node:
    """Draw the component given the entries that are present, and then the gaps given both."""

    def evidence(part: Distribution, x: Node, absent: Node) -> Node:
        base = unwrap_independent(part)
        if isinstance(base, Marginalisable):
            terms = base.log_prob_observed(x, ~absent)
        else:
            terms = pg.where(pg.any(absent, last_axes(base.event_dim)), 0, base.log_prob(x))
        return pg.sum(terms, last_axes(part.event_dim - base.event_dim))

    def complete(part: Distribution, x: Node, absent: Node) -> Node:
        x, absent, _ = pg.broadcast_arrays(x, absent, pg.zeros(part.batch_shape + part.event_shape))
        return fill_gaps(part, rng, x, np.asarray(known_value(absent)))

    return sample_given(mixture, rng, evidence, complete, value, pg.constant(gaps))


def splits_events(distribution: Distribution, gaps: np.ndarray) -> bool:
    """Whether some entries of one event are marked, and others are not."""
    return _splits(gaps, unwrap_independent(distribution).event_dim)


def _splits(gaps: np.ndarray, rank: int) -> bool:
    """Whether some block of the last `rank` axes is missing only in part."""
    axes = last_axes(rank)
    return bool((gaps.any(axes) != gaps.all(axes)).any())
