"""The recursion that scores a value of a random node, and the state that it keeps."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from probgraph import core as pg
from probgraph.core.control_flow.loop import Carry, LoopSpec
from probgraph.core.graph.body import every_node
from probgraph.core.graph.node import Node, Op, toposort
from probgraph.core.graph.sizes import Dim
from probgraph.core.graph.traversal import known_value, rebuild, substitute
from probgraph.core.primitives.casting import Cast, threshold
from probgraph.core.primitives.foreign import Vmapped
from probgraph.core.primitives.identity import Output, require
from probgraph.core.primitives.random import Noise
from probgraph.distributions.base.distribution import Pair, as_float
from probgraph.distributions.constraints import Bounds, last_axes


class NotDerivableError(NotImplementedError):
    """The density of a graph cannot be derived."""


class Kind(enum.Enum):
    """What a log probability is measured against."""

    CONTINUOUS = enum.auto()
    DISCRETE = enum.auto()
    MIXED = enum.auto()  # a mass at some values, and a density at others
    SINGULAR = enum.auto()  # a density on a set with no volume, such as a simplex

    @classmethod
    def common(cls, kinds: Iterable[Kind]) -> Kind:
        found = set(kinds)
        return (
            found.pop() if len(found) == 1 else cls.SINGULAR if cls.SINGULAR in found else cls.MIXED
        )


@dataclass(frozen=True, eq=False)
class Score:
    """How probable a value of a node is.

    Attributes:
        terms: In the node's shape. Summed over the coupled axes, they are log probabilities.
        atoms: Which entries are scored by a mass. It broadcasts to the node's shape.
        bounds: The limits of the node's entries, which do not depend on the value.
        coupled: Along how many trailing axes the entries may depend on each other.
        tails: Gives log P(X < value) and log P(X > value) for each entry, if they can be had.
    """

    terms: Node
    kind: Kind
    atoms: Node
    bounds: Bounds = (None, None)
    coupled: int = 0
    tails: Callable[[], Pair] | None = None

    @property
    def mass(self) -> Node:
        """log P(X = value)."""
        return pg.where(self.atoms, self.terms, -math.inf)


class Rerun(NamedTuple):
    """A loop to simulate again: its spec, which of its outputs is scored, and its step's replay."""

    spec: LoopSpec
    position: int
    step: Replay


@dataclass(eq=False)
class Replay:
    """What a derivation records so that the graph can be simulated onward from its first steps.

    A derivation finds the value of each node on the way back to the draws. With NaN for the steps
    yet to come, those values are NaN just where a node is still random.

    Attributes:
        values: For each node that the value determines, its own value as floats.
        loops: The loop histories among those nodes.
        conditions: What must hold of the gaps, if simulating onward is to be conditioning.
    """

    values: dict[Node, Node] = field(default_factory=dict)
    loops: dict[Node, Rerun] = field(default_factory=dict)
    conditions: list[Node] = field(default_factory=list)

    def include(self, other: Replay) -> None:
        self.values |= other.values
        self.loops |= other.loops
        self.conditions += other.conditions

    def need_whole(self, value: Node, axes: Sequence[int]) -> None:
        """Along these axes, every entry or none must be given."""
        gaps, axes = pg.isnan(value), tuple(axes)
        self.conditions.append(pg.all(pg.any(gaps, axes) == pg.all(gaps, axes)))

    def need_prefix(self, value: Node, axis: int) -> None:
        """Along this axis, no entry may be given after a gap."""
        gaps = pg.moveaxis(pg.isnan(value), axis, 0)
        self.conditions.append(~pg.any(gaps[:-1] & ~gaps[1:]))

    def forbid(self) -> None:
        self.conditions.append(pg.constant(False))

    def complete(self, variable: Node) -> Node:
        """The variable, equal to the value where that is given and drawn onward from there."""
        holds = functools.reduce(pg.logical_and, self.conditions, pg.constant(True))
        message = "a derived distribution can only be simulated onward from its first steps"
        return require(self._condition_on_values([variable])[variable], holds, message)

    def _condition_on_values(self, outputs: Sequence[Node]) -> dict[Node, Node]:
        new: dict[Node, Node] = {}
        for node in toposort(outputs):
            new[node] = rebuild(node, [new[x] for x in node.inputs])
            if node in self.loops:
                spec, position, step = self.loops[node]
                body = step._condition_on_values(spec.outputs)
                new[node] = (
                    spec.replace(
                        consts={x: new[outer] for x, outer in spec.consts.items()},
                        carries={
                            x: Carry(new[c.init], body[c.update]) for x, c in spec.carries.items()
                        },
                        xs={x: new.get(rows, rows) for x, rows in spec.xs.items()},
                        ys=[body[spec.ys[position]]],
                    )
                    .build()
                    .ys[0]
                )
            elif (value := self.values.get(node)) is not None:
                new[node] = pg.where(pg.isnan(value), new[node], as_value_of(node, value))
        return new


@dataclass(eq=False)
class Derivation:
    """The state of one derivation.

    Attributes:
        known: The random nodes that the value determines, each as a graph of the value.
        counted: The draws whose probability has been counted.
        external_draws: Leaves that stand for continuous draws, which the caller will score.
        replay: What it takes to simulate the graph onward from a part of the value.
    """

    known: dict[Node, Node] = field(default_factory=dict)
    counted: set[Node] = field(default_factory=set)
    external_draws: frozenset[Node] = frozenset()
    replay: Replay = field(default_factory=Replay)

    def score(self, node: Node, value: Node) -> Score:
        """The score of a float `value` in the shape of `node`, given all that is known."""
        if not self.is_random(node):
            return point_mass(self.resolve(node), value)
        if node in self.external_draws:
            self.mark_counted(node, [node])
            result = Score(pg.zeros_like(value), Kind.CONTINUOUS, pg.constant(False))
        else:
            result = rule(node.op, node, value, self)
        self.learn(node, value)
        return result

    def learn(self, node: Node, value: Node) -> None:
        self.replay.values[node] = value
        self.known[node] = as_value_of(node, value)

    def mark_counted(self, node: Node, sources: Sequence[Node]) -> None:
        """Record that the score of `node` includes the probability of these draws."""
        if not self.counted.isdisjoint(sources):
            raise not_derivable(node, "the draw is used twice")
        self.counted.update(sources)

    def fork(self) -> Derivation:
        """A copy, for a part of the graph that the value may or may not have come from."""
        return Derivation(dict(self.known), set(self.counted), self.external_draws)

    def join(self, *forks: Derivation) -> None:
        """Mark the forks' draws as counted, but keep none of the values that the forks assumed."""
        self.counted.update(*(fork.counted for fork in forks))
        if any(fork.replay.conditions for fork in forks):
            self.replay.forbid()

    def adopt(self, fork: Derivation) -> None:
        """Take over a fork's state, once the value is known to come from that part of the graph."""
        self.known |= fork.known
        self.counted |= fork.counted
        self.replay.include(fork.replay)

    def resolve(self, node: Node) -> Node:
        """A node that is no longer random, as a graph of the value."""
        return substitute([node], self.known)[0]

    def random_nodes(self, *outputs: Node) -> dict[Node, None]:
        """The outputs and ancestors that are still random, each after its inputs."""
        found: dict[Node, None] = {}
        for node in toposort(outputs, stop=self._is_settled):
            if not self._is_settled(node) and (
                any(x in found for x in node.inputs)
                or node in self.external_draws
                or makes_noise(node)
            ):
                found[node] = None
        return found

    def is_random(self, *nodes: Node) -> bool:
        return bool(self.random_nodes(*nodes))

    def _is_settled(self, node: Node) -> bool:
        return node in self.known or isinstance(node.op, Dim)


@functools.singledispatch
def rule(op: Op, node: Node, value: Node, state: Derivation) -> Score:
    """The score of a random node, by the kind of its op."""
    raise not_derivable(node, "no rule leads from its value back to the draws")


def not_derivable(node: Node, reason: str) -> NotDerivableError:
    node = node.inputs[0] if isinstance(node.op, Output) else node
    return NotDerivableError(
        f"No density can be derived through {node.op.label}: {reason}.\n  Built at {node.origin}"
    )


def require_derivable(terms: Node, holds: Node, node: Node, reason: str) -> Node:
    """`terms`, with an error if `holds` is false: now if that is known, and else at run time."""
    if (known := known_value(holds)) is not None and not known:
        raise not_derivable(node, reason)
    return require(terms, holds, f"no density can be derived through {node.op.label}: {reason}")


def same_size(x: Node, node: Node) -> Node:
    """Whether broadcasting `x` to the shape of `node` repeats none of its entries."""
    if x.type.shape == node.type.shape and x.type.is_static:
        return pg.constant(True)
    return pg.equal(x.size, node.size)


def unbroadcast(value: Node, x: Node, node: Node) -> Node:
    """`value`, reshaped from the shape of `node` to that of its random operand `x`."""
    value = require_derivable(
        value, same_size(x, node), node, "it broadcasts one draw to several entries"
    )
    return value[(0,) * (value.ndim - x.ndim)] if x.ndim < value.ndim else value


def spread_over_entries(log_prob: Node, value: Node) -> Node:
    """Log probabilities of whole events, shared equally among their entries."""
    extra = value.ndim - log_prob.ndim
    if extra:
        log_prob = pg.expand_dims(log_prob, last_axes(extra)) / math.prod(value.shape[-extra:])
    return pg.broadcast_to(log_prob, value.shape)


def makes_noise(node: Node) -> bool:
    """Whether the node's own op makes noise, itself or in a body."""
    inner = (x for body in node.op.bodies for x in every_node(body.outputs))
    return is_noise(node.op) or any(is_noise(x.op) for x in inner)


def is_noise(op: Op) -> bool:
    while isinstance(op, Vmapped):
        op = op.op
    return isinstance(op, Noise)


def point_mass(point: Node, value: Node) -> Score:
    """The score of a value that is certain to be `point`."""
    point = as_float(point)
    # The simulation may have rounded differently on its way to the same number.
    coarser = min(point.dtype, value.dtype, key=lambda dtype: dtype.itemsize)
    slack = threshold(lambda limits: 8 * limits.eps, coarser)
    is_here = (value == point) | (pg.abs(value - point) < slack * pg.abs(point))

    def tails() -> Pair:
        below, above = (~is_here & side for side in (point < value, point > value))
        return pg.where(below, 0.0, -math.inf), pg.where(above, 0.0, -math.inf)

    terms = pg.where(is_here, pg.zeros_like(value), -math.inf)
    return Score(terms, Kind.DISCRETE, pg.constant(True), (point, point), tails=tails)


def as_value_of(node: Node, value: Node) -> Node:
    """Floats as values of the node's type. No whole number stands for NaN, so zero does."""
    if node.dtype.kind != "f":
        value = pg.where(pg.isnan(value), 0, pg.rint(value))
    return Cast(node.dtype, node.type.weak)(value)
