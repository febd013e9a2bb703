"""`logp` and `Derived`: the density of a generating graph, and that graph as a distribution."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import Input, LabelledConstant, as_node, placeholder
from probgraph.core.graph.node import ArrayLike, Node, toposort
from probgraph.core.graph.sizes import with_example_shapes
from probgraph.core.graph.traversal import dependents, free_variables, substitute
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.random import Keys, KeyState
from probgraph.distributions import constraints
from probgraph.distributions.base.atoms import WithAtoms
from probgraph.distributions.base.distribution import (
    Distribution,
    Draw,
    Pair,
    Shape,
    as_events,
    as_float,
)
from probgraph.distributions.constraints import Constraint, last_axes
from probgraph.distributions.derived.derivation import Derivation, Kind, NotDerivableError, Score
from probgraph.distributions.derived.loops import reads
from probgraph.distributions.streams import RandomStream


def logp(variable: Node, value: ArrayLike) -> Node:
    """The log density or mass of a random node at a value, derived from the graph that draws it.

    As with `log_prob`, the result has an entry for each independent part of the variable: trailing
    axes along which its entries depend on each other, as in a time series, are summed. The value
    must have those in full. Along the others it broadcasts, and it may have more axes in front.

    Raises:
        NotDerivableError: If there is no rule for the graph. The message names the op.
    """
    if not isinstance(variable, Node):
        raise TypeError(f"logp takes a node that a RandomStream drew, not {variable!r}.")

    def log_prob(x: Node) -> Node:
        score = _score(variable, x)
        return pg.sum(score.terms, last_axes(score.coupled))

    x = as_float(value)
    result = _for_each(log_prob, variable, x)
    rank = max(x.ndim, variable.ndim) - result.ndim
    x = as_events(x, variable.shape[variable.ndim - rank :], "this variable")
    return pg.where(pg.any(pg.isnan(x), last_axes(rank)), math.nan, result)


class Derived(Distribution):
    """The distribution of the node that `generate(rng)` returns, which it simulates and scores.

    Its event axes are those along which the entries depend on each other. The function may use any
    node from outside, and is called once.

    Args:
        generate: Takes a `RandomStream`, and makes every draw from it.
        support: Where the value lies, if it is more than the graph's bounds show, as it is for a
            product of positive factors. A sampler moves within it.
    """

    def __init__(
        self, generate: Callable[[RandomStream], ArrayLike], *, support: Constraint | None = None
    ) -> None:
        if not callable(generate):
            raise TypeError(f"Derived takes a function such as lambda rng: ..., not {generate!r}.")
        rng = RandomStream(0)
        variable = as_node(generate(rng))
        (stream,) = [x for x in free_variables([rng.next_key()]) if isinstance(x.op, KeyState)]
        # Whatever does not depend on its own draws is a parameter, even another stream's draw.
        order = toposort([variable])
        inner = dependents(order, [stream])
        outer = [x for node in order if node in inner for x in node.inputs if x not in inner]
        if variable not in inner:
            raise NotDerivableError("The function given to Derived draws nothing from its rng.")
        # So is a pandas object, which a model must be able to align.
        labelled = dependents(order, [x for x in order if isinstance(x.op, LabelledConstant)])
        self.operands = [x for x in dict.fromkeys(outer) if not x.is_constant or x in labelled]
        self._body = Body([stream, *self.operands], [variable])
        self._declared_support = support
        super().__init__()

    def __repr__(self) -> str:
        return f"Derived({self._body.outputs[0]!r})"

    @functools.cached_property
    def _template(self) -> tuple[Node, dict[Node, Node]]:
        """The variable on stand-ins for the parameters, and what each of those stands for."""
        operands = [pg.constant(np.zeros(3, "uint32")), *self.operands]  # only shapes need a stream
        stream, *rest = operands
        stand_ins = [placeholder(stream.type), *map(_stand_in, rest)]
        return self._body(*stand_ins)[0], dict(zip(stand_ins, operands))

    def _substitute_operands(self, node: Node) -> Node:
        return substitute([node], self._template[1])[0]

    @functools.cached_property
    def _template_score(self) -> tuple[Node, Score]:
        """A stand-in for the value, and its score."""
        variable = self._template[0]
        value = placeholder(as_float(variable).type)
        return value, _score(variable, value)

    @property
    def _split(self) -> int:
        """The number of batch axes. An axis of length one would broadcast a draw, so is none."""
        shape = self._template[0].type.shape
        return min(
            [
                len(shape) - self._template_score[1].coupled,
                *(i for i, n in enumerate(shape) if n == 1),
            ]
        )

    @property
    def _shape(self) -> Shape:
        return self._substitute_operands(self._template[0]).shape

    def _batch_shapes(self) -> Iterator[Shape]:
        yield self._shape[: self._split]

    def _event_shape(self) -> Shape:
        return self._shape[self._split :]

    @functools.cached_property
    def support(self) -> Constraint:
        (value, score), variable = self._template_score, self._template[0]
        if self._declared_support is not None:
            given = self._declared_support
            return constraints.independent(given, self.event_dim - given.event_dim)
        if score.kind is Kind.SINGULAR:
            return constraints.Described(
                "a value with entries that fix others", self._is_possible, self.event_dim
            )
        # A bound that follows from other entries of the value is no bound on the whole.
        low, high = (
            None
            if x is None or value in set(reads([x]))
            else self._substitute_operands(substitute([x], {value: variable})[0])
            for x in score.bounds
        )
        if variable.dtype.kind != "f":
            return constraints.independent(constraints.integer_interval(low, high), self.event_dim)
        box = constraints.independent(constraints.interval(low, high), self.event_dim)
        return box if score.kind is Kind.CONTINUOUS else WithAtoms(box, self._atoms)

    def _each(self, pick: Callable[[Score], Node], x: Node) -> Node:
        variable, value = self._template[0], placeholder(x.type)
        result = _for_each(lambda row: pick(_score(variable, row)), variable, value)
        return substitute([result], self._template[1] | {value: x})[0]

    def _is_possible(self, x: Node) -> Node:
        return self._log_prob(x) > -math.inf

    def _atoms(self, x: Node) -> Node:
        return self._each(lambda score: pg.broadcast_to(score.atoms, score.terms.shape), x)

    def _log_prob(self, x: Node) -> Node:
        return self._each(lambda score: pg.sum(score.terms, last_axes(self.event_dim)), x)

    def _tail(
        self, inside: Callable[[Node], Node], value: ArrayLike, before: float, after: float
    ) -> Node:
        if self.event_dim or self._template_score[1].tails is None:
            raise self._lacks("a distribution function for this graph")
        x = as_float(value)
        return pg.where(pg.isnan(x), math.nan, inside(x))

    def _log_cdf(self, x: Node) -> Node:
        return self._each(lambda score: pg.logaddexp(_tails(score)[0], score.mass), x)

    def _log_sf(self, x: Node) -> Node:
        return self._each(lambda score: _tails(score)[1], x)

    def _sample(self, rng: Keys, shape: Shape) -> Node:
        def once(*_: Any) -> tuple[None, Node]:
            return None, self._body(_stream(rng), *self.operands)[0]

        outer = shape[: len(shape) - self._split]
        _, draws = pg.loop(once, None, length=math.prod(outer)) if outer else once()
        return pg.reshape(draws, shape + self.event_shape)

    def sample_missing(self, rng: Keys, value: ArrayLike, observed: ArrayLike) -> Node:
        """`value`, simulated onward from the `observed` entries, which must be its first steps."""
        (variable, operands), x = self._template, pg.where(observed, as_float(value), math.nan)

        def once(_: None, row: Node) -> tuple[None, Node]:
            state, given = Derivation(), placeholder(row.type)
            state.score(variable, given)
            fresh = {next(iter(operands)): _stream(rng), given: row}
            return None, substitute([state.replay.complete(variable)], operands | fresh)[0]

        if x.ndim == variable.ndim:
            return once(None, x)[1]
        rows = pg.reshape(x, (math.prod(x.shape[: x.ndim - variable.ndim]), *self._shape))
        return pg.reshape(pg.loop(once, None, rows)[1], x.shape)


def _stream(rng: Keys) -> Node:
    """The state of a new stream, split off from `rng`."""
    return pg.concatenate([rng.next_key(), np.zeros(1, "uint32")])


def _stand_in(x: Node) -> Node:
    if x.is_constant:
        return x
    example = with_example_shapes([x])[0].type
    return Input(x.type, x.name, example.shape if example.is_static else None)()  # type: ignore[arg-type]


def _tails(score: Score) -> Pair:
    assert score.tails is not None
    return score.tails()


def _score(variable: Node, value: Node) -> Score:
    state = Derivation()
    if not state.is_random(variable):
        raise NotDerivableError(f"{variable} is not random: it depends on no draw.")
    return state.score(variable, value)


def _for_each(function: Callable[[Node], Node], variable: Node, value: Node) -> Node:
    """`function` of a value in the variable's shape, mapped over any further axes in front."""
    value, _ = promote(value, variable)
    extra = max(value.ndim - variable.ndim, 0)
    value = pg.broadcast_to(value, value.shape[:extra] + variable.shape)
    if not extra:
        return function(value)
    row = placeholder(value.type.with_shape(variable.type.shape))
    return pg.vectorize(function(row), {row: value})


def count_draws(distribution: Derived) -> int:
    """How many draws its generating graph makes, outside any loop."""
    return sum(isinstance(node.op, Draw) for node in toposort([distribution._template[0]]))
