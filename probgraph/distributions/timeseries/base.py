"""The base classes of time series, and of those whose density sums out a hidden state."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from probgraph import core as pg
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.identity import require
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.shapes import ShapeLike, as_lengths
from probgraph.distributions.base.distribution import Distribution, Pair, Shape
from probgraph.distributions.base.missing import Marginalisable
from probgraph.distributions.base.parameters import Requirement, checked_length
from probgraph.distributions.base.tree import replace_nodes, tree_map

T = TypeVar("T")


class Series:
    """A distribution whose first event axis is time, and whose steps do not depend on later ones.

    Attributes:
        _length_attribute: The attribute that holds its number of steps.
        _inputs: Any arrays besides its parameters that have a row for each step.
    """

    _length_attribute = "num_steps"
    _inputs: Sequence[Node] = ()
    event_shape: tuple[Any, ...]


def step_inputs(distribution: object) -> Sequence[Node]:
    """The inputs of a series, whose first axis is time whatever the shape of its state."""
    return distribution._inputs if isinstance(distribution, Series) else ()


def time_axis(distribution: object) -> int | None:
    """The axis of time, from the end, if it holds a series whose steps are counted by an int."""
    found: list[Series] = []
    tree_map(distribution, Series, found.append, recompute=False)
    fixed = (x for x in found if isinstance(getattr(x, x._length_attribute), int))
    return next((-len(x.event_shape) for x in fixed), None)


def with_length(distribution: T, length: int, replacements: Mapping[Node, Node] = {}) -> T:
    """A copy with some nodes replaced, in which a series counted by an int has `length` entries."""

    def resized(x: Node | Series) -> Any:
        if isinstance(x, Node):
            return replacements.get(x, x)
        clone, steps = copy.copy(x), getattr(x, x._length_attribute)
        if isinstance(steps, int):
            setattr(clone, x._length_attribute, steps + length - x.event_shape[0])
        return replace_nodes(clone, replacements)

    return tree_map(distribution, (Node, Series), resized)


def without_gaps(value: ArrayLike) -> Pair:
    """`value` with zeros for its NaNs, and which entries were not NaN."""
    observed = ~pg.isnan(value)
    pair = pg.where(observed, value, 0), observed
    if not observed.is_constant:
        return pair
    x, observed = (pg.constant(known_value(node)) for node in pair)  # a model refuses NaN arrays
    return x, observed


class StateSpace(Series, Marginalisable):
    """A series whose first event axis is time.

    A family names its `_ranks`, and defines `_log_prob_observed`, `_sample_states` and
    `_complete`. Those see a value in the shape of the whole batch, with zeros in its gaps, and a
    mask of the same shape.

    Attributes:
        time_varying: The parameters that have an axis of time, between batch axes and their own.
    """

    _ranks: dict[str, int]  # how many axes of its own each parameter has

    def _set_time(self, num_steps: Any, time_varying: str | Collection[str]) -> None:
        self.num_steps = checked_length(self, "num_steps", num_steps)
        self.time_varying = (time_varying,) if isinstance(time_varying, str) else (*time_varying,)
        allowed = [name for name in self._ranks if not name.startswith("initial")]
        if unknown := [name for name in self.time_varying if name not in allowed]:
            raise ValueError(f"time_varying may name some of {allowed}, but not {unknown[0]!r}.")

    def _batch_shapes(self) -> Iterator[Shape]:
        for name, x in self.parameters.items():
            shape = x.batch_shape if isinstance(x, Distribution) else x.shape
            rank = self._ranks[name] + (name in self.time_varying)
            yield shape[: max(len(shape) - rank, 0)]

    @functools.cached_property
    def _requirements(self) -> list[Requirement]:
        """A condition on a parameter that varies must hold at every step."""
        each = super()._requirements
        return [_at_all_times(x) if x.operands.keys() & self.time_varying else x for x in each]

    def _check_shape(self, name: str, x: Node, shape: Shape, own: Shape) -> Node:
        """`x`, once `shape` is known to end in `own`, after the axis of time if `name` has one."""
        wanted = (self.num_steps, *own) if name in self.time_varying else own
        given = shape[max(len(shape) - len(wanted), 0) :]
        where = f"In {type(self).__name__}, the shape of {name}"
        if len(given) < len(wanted) or any(
            isinstance(m, int) and isinstance(n, int) and m != n for m, n in zip(given, wanted)
        ):
            raise ShapeError(f"{where} must end in {wanted}, but it is {shape}.")
        for m, n in zip(given, wanted):
            if m is not n:  # either may be known only at call time
                x = require(x, m == n, where + " has {} where it needs {}", m, n)
        return x

    # What a family defines

    def _sample_states(self, rng: Keys, x: Node, observed: Node) -> Node:
        raise NotImplementedError

    # What every family then offers

    def _log_prob(self, x: Node) -> Node:
        return self._log_prob_observed(*self._with_gaps(x, True))

    def sample_states(self, rng: Keys, value: ArrayLike, shape: ShapeLike = ()) -> Node:
        """Whole paths of states drawn given `value`, in which NaN marks a gap.

        The axes are `shape`, those of the batch, time, and then any that a state has.
        """
        given = self._with_gaps(*without_gaps(value))
        x, mask = (pg.broadcast_to(a, (*as_lengths(shape), *a.shape)) for a in given)
        return self._if_valid(self._sample_states(rng, x, mask))

    def _with_gaps(self, value: ArrayLike, observed: ArrayLike) -> Pair:
        x, mask = super()._with_gaps(value, observed)
        shape = pg.broadcast_shapes(self._batch_of(x), self.batch_shape) + self.event_shape
        return pg.broadcast_to(x, shape), pg.broadcast_to(mask, shape)

    def _batch_of(self, x: Node) -> Shape:
        return x.shape[: x.ndim - self.event_dim]

    def _all_missing(self, batch: Shape) -> Pair:
        shape = batch + self.event_shape
        return pg.zeros(shape, self._dtype), pg.zeros(shape, bool)


def _at_all_times(requirement: Requirement) -> Requirement:
    holds = requirement.holds
    return requirement._replace(holds=pg.all(holds, -1) if holds.ndim else holds)
