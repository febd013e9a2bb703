"""A latent whose prior was given another `support=`: the mass that it loses, and its draws."""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.shapes import BroadcastTo
from probgraph.distributions import (
    Distribution,
    Flat,
    Independent,
    TruncatedDistribution,
    Uniform,
    constraints,
)
from probgraph.distributions.base.atoms import has_atoms
from probgraph.distributions.base.distribution import declared_parameters, draw_from
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.distributions.constraints import (
    Bounds,
    Constraint,
    entry_constraint,
    is_box,
    last_axes,
)
from probgraph.distributions.continuous.location_scale import LocationScale
from probgraph.ppl.checks import Bind

MAX_TRIES = 10_000


def truncate_to_support(
    prior: Distribution, support: Constraint | None
) -> tuple[Distribution, Constraint | None]:
    """The prior truncated to as much of the support as bounds can say, and the rest of it."""
    if support is None or prior.event_dim:
        return prior, support
    if support == constraints.positive_ordered_vector:
        return truncate_to_support(prior, constraints.positive)[0], constraints.ordered_vector
    if not is_box(support):
        return prior, support
    low, high = closed_bounds(prior, support)
    if not isinstance(prior, Flat):
        return TruncatedDistribution(prior, low, high), None
    return (prior if low is None or high is None else Uniform(low, high)), None


def closed_bounds(prior: Distribution, support: Constraint) -> Bounds:
    """The bounds of a box. For a discrete prior, a strict one moves in to a whole number."""
    support = entry_constraint(support)
    low, high = support.bounds
    if not (prior.support.is_discrete and getattr(support, "strict", False)):
        return low, high
    return None if low is None else pg.floor(low) + 1, None if high is None else pg.ceil(high) - 1


def require_constant_mass(prior: Distribution, support: Constraint | None, bind: Bind) -> None:
    """Refuse a support that cuts off a share of the prior which depends on other latents.

    Dividing by that share, as a truncated distribution does, and leaving it, as Stan does, give
    different posteriors, and nothing shows which is meant.
    """
    nodes = nodes_of((prior, support))
    if support is None or all(x.is_constant for x in bind(nodes)):
        return
    prior, support = replace_nodes((prior, support), dict(zip(nodes, bind(nodes))))
    if not _loses_constant_mass(prior, entry_constraint(support)):
        raise ValueError(
            f"The mass that this {type(prior).__name__} has where it is {support} may depend on "
            "other latents, and support= would then pull on them. To renormalise it, use "
            "TruncatedDistribution or a prior that lies there by itself. To keep that pull, as "
            "Stan does, or if you know the mass to be constant, pass unnormalised=True."
        )


def has_constant_mass(prior: Distribution, bounds: Bounds) -> bool:
    """Whether the mass within the bounds is the same at any value of the latents."""
    ends = [x for x in bounds if x is not None and not _is_certain(pg.isinf(x))]
    if cuts_nothing(bounds, prior.support.bounds):
        return True
    if all(x.is_constant for x in [*nodes_of(prior), *ends]):
        return True
    # Like a half normal, whose mass is the same at any scale.
    if not (isinstance(prior, LocationScale) and len(ends) == 1 and _is_equal(ends[0], prior.loc)):
        return False
    skews = (x for name, x in prior.parameters.items() if name not in ("loc", "scale", "df"))
    return all(x.is_constant for x in skews)


def cuts_nothing(bounds: Bounds, inner: Bounds) -> bool:
    return all(
        end is None or (x is not None and (x is end or _is_certain(side * x >= side * end)))
        for end, x, side in zip(bounds, inner, (1, -1))
    )


def _loses_constant_mass(prior: Distribution, support: Constraint) -> bool:
    while isinstance(prior, Independent):
        prior = prior.base_dist
    if isinstance(prior, Flat) or support == entry_constraint(prior.support):
        return True
    if is_box(support):
        low, high = closed_bounds(prior, support)
        # An upper bound on a count is only where its sum stops.
        is_limit = prior.support.is_discrete and prior.support.bounds[1] is None
        return has_constant_mass(prior, (low, None if is_limit else high))
    if support not in (constraints.ordered_vector, constraints.positive_ordered_vector):
        return False
    is_alike = is_sorted_draw(prior, constraints.ordered_vector)
    if support == constraints.positive_ordered_vector:
        return is_alike and has_constant_mass(prior, constraints.positive.bounds)
    return is_alike or _shifts_together(prior)


def _shifts_together(prior: Distribution) -> bool:
    """Whether latents only add the same amount to each entry, which leaves their order alone."""
    if not isinstance(prior, LocationScale):
        return False
    terms = prior.loc.inputs if prior.loc.op in (pg.add, pg.subtract) else [prior.loc]
    others = [x for name, x in prior.parameters.items() if name != "loc"]
    return all(x.is_constant for x in nodes_of(tuple(others))) and all(
        x.is_constant or _is_uniform(x) for x in terms
    )


def _is_equal(a: Node, b: Node) -> bool:
    return a is b or _is_certain(a == b)


def _is_certain(condition: Node) -> bool:
    return (known := known_value(condition)) is not None and bool(known.all())


def draw(
    prior: Distribution, support: Constraint | None, rng: Keys, shape: tuple[int, ...]
) -> Node:
    """A draw from the prior, given that it lies in the support."""
    if isinstance(prior, Flat):
        raise ValueError("Its prior is improper, so nothing can be drawn from it.")

    def attempt() -> Node:
        return draw_from(prior, rng, shape[: len(shape) - prior.event_dim])

    if support is None:
        return attempt()
    if is_sorted_draw(prior, support):
        return pg.sort(attempt(), -1)
    rank = max(support.event_dim, prior.event_dim)

    def fits(x: Node) -> Node:
        return pg.expand_dims(
            pg.all(support.contains(x), last_axes(rank - support.event_dim)), last_axes(rank)
        )

    def should_retry(state: tuple[Node, Node]) -> Node:
        return ~pg.all(fits(state[0])) & (state[1] < MAX_TRIES)

    def retry(state: tuple[Node, Node]) -> tuple[Node, Node]:
        return pg.where(fits(state[0]), state[0], attempt()), state[1] + 1

    x, _ = pg.while_loop(should_retry, retry, (attempt(), 0))
    return require(x, pg.all(fits(x)), f"none of {MAX_TRIES} draws from a prior was {support}")


def is_sorted_draw(prior: Distribution, support: Constraint) -> bool:
    """Whether the entries are alike, independent and never tied, and only need to be in order."""
    may_tie = prior.support.is_discrete or has_atoms(prior.support)
    if support != constraints.ordered_vector or prior.event_dim or may_tie:
        return False
    return pg.zeros(prior.batch_shape).type.shape[-1:] in ((), (1,)) or all(
        isinstance(x, Node)
        and not declared_parameters(prior)[name].constraint.event_dim
        and _is_uniform(x)
        for name, x in prior.parameters.items()
    )


def _is_uniform(x: Node) -> bool:
    """Whether an array is known to be the same all along its last axis."""
    if x.type.shape[-1:] in ((), (1,)):
        return True
    if (known := known_value(x)) is not None:
        return bool((known == known[..., :1]).all())
    return isinstance(x.op, Elementwise | BroadcastTo) and all(map(_is_uniform, x.inputs))
