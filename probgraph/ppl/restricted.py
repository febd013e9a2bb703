"""Drawing a latent whose prior was given another `support=`."""

from __future__ import annotations

from probgraph import core as pg
from probgraph.core.node import Node
from probgraph.core.ops.identity import require
from probgraph.core.ops.noise import Keys
from probgraph.distributions import Distribution, Flat, TruncatedDistribution, Uniform, constraints
from probgraph.distributions.constraints import Constraint, last_axes
from probgraph.distributions.monotone import is_box

MOST_TRIES = 10_000


def narrowed(
    prior: Distribution, support: Constraint | None
) -> tuple[Distribution, Constraint | None]:
    """The prior truncated to as much of the support as bounds can say, and the rest of it."""
    if support is None or prior.event_dim:
        return prior, support
    if support is constraints.positive_ordered_vector:
        return narrowed(prior, constraints.positive)[0], constraints.ordered_vector
    if not is_box(support):
        return prior, support
    low, high = support.bounds
    if not isinstance(prior, Flat):
        return TruncatedDistribution(prior, low, high), None
    return (prior if low is None or high is None else Uniform(low, high)), None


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
    """Whether the entries are alike and independent, and only their order is restricted."""
    alike = not prior.event_dim and pg.zeros(prior.batch_shape).type.shape[-1:] in ((), (1,))
    return alike and support is constraints.ordered_vector
