"""Drawing a latent whose prior was given another `support=`."""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.graph import known_value
from probgraph.core.node import Node
from probgraph.core.ops.identity import require
from probgraph.core.ops.noise import Keys
from probgraph.distributions import Distribution, Flat, TruncatedDistribution, Uniform, constraints
from probgraph.distributions.atoms import has_atoms
from probgraph.distributions.bounds import innermost, is_box
from probgraph.distributions.constraints import Bounds, Constraint, last_axes

MOST_TRIES = 10_000


def narrowed(
    prior: Distribution, support: Constraint | None
) -> tuple[Distribution, Constraint | None]:
    """The prior truncated to as much of the support as bounds can say, and the rest of it."""
    if support is None or prior.event_dim:
        return prior, support
    if support == constraints.positive_ordered_vector:
        return narrowed(prior, constraints.positive)[0], constraints.ordered_vector
    if not is_box(support):
        return prior, support
    low, high = closed_bounds(prior, support)
    if not isinstance(prior, Flat):
        return TruncatedDistribution(prior, low, high), None
    return (prior if low is None or high is None else Uniform(low, high)), None


def closed_bounds(prior: Distribution, support: Constraint) -> Bounds:
    """The bounds of a box. For a discrete prior, a strict one moves in to a whole number."""
    support = innermost(support)
    low, high = support.bounds
    if not (prior.support.is_discrete and getattr(support, "strict", False)):
        return low, high
    return None if low is None else pg.floor(low) + 1, None if high is None else pg.ceil(high) - 1


def draw(
    prior: Distribution, support: Constraint | None, rng: Keys, shape: tuple[int, ...]
) -> Node:
    """A draw from the prior, given that it lies in the support."""
    if isinstance(prior, Flat):
        raise ValueError("Its prior is improper, so nothing can be drawn from it.")

    def attempt() -> Node:
        return prior._draw(rng, shape[: len(shape) - prior.event_dim])

    if support is None:
        return attempt()
    if is_sorted_draw(prior, support):
        return pg.sort(attempt(), -1)
    rank = max(support.event_dim, prior.event_dim)

    def fits(x: Node) -> Node:
        return pg.expand_dims(
            pg.all(support.contains(x), last_axes(rank - support.event_dim)), last_axes(rank)
        )

    def goes_on(state: tuple[Node, Node]) -> Node:
        return ~pg.all(fits(state[0])) & (state[1] < MOST_TRIES)

    def retry(state: tuple[Node, Node]) -> tuple[Node, Node]:
        return pg.where(fits(state[0]), state[0], attempt()), state[1] + 1

    x, _ = pg.while_loop(goes_on, retry, (attempt(), 0))
    return require(x, pg.all(fits(x)), f"none of {MOST_TRIES} draws from a prior was {support}")


def is_sorted_draw(prior: Distribution, support: Constraint) -> bool:
    """Whether the entries are alike, independent and never tied, and only need to be in order."""
    may_tie = prior.support.is_discrete or has_atoms(prior.support)
    if support != constraints.ordered_vector or prior.event_dim or may_tie:
        return False
    return pg.zeros(prior.batch_shape).type.shape[-1:] in ((), (1,)) or all(
        isinstance(x, Node) and not prior._declared[name].constraint.event_dim and _is_level(x)
        for name, x in prior.parameters.items()
    )


def _is_level(x: Node) -> bool:
    """Whether an array is known to be the same all along its last axis."""
    if x.type.shape[-1:] in ((), (1,)):
        return True
    return (known := known_value(x)) is not None and bool((known == known[..., :1]).all())
