"""The loop op, and `LoopSpec`, which names a loop's parts for code that builds or edits one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import dtypes, lax

from probgraph.core.graph.body import Body, batched_arguments
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import ArrayLike, BatchContext, Batched, Node, Op, intern
from probgraph.core.graph.traversal import evaluate, known_length, substitute
from probgraph.core.graph.types import INT, ShapeError, Type, common_length, shapes_agree
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.identity import Bundle, results
from probgraph.core.primitives.shapes import as_length, expand_dims, swapaxes

T = TypeVar("T")

INDEX = Type((), INT, weak=True)
UNBOUNDED = 2**31 - 1  # the bound of a while loop that was given none; it fits in any precision


@dataclass(frozen=True)
class Loop(Op):
    """For t from `start` up to `stop`: carry, ys[t] = body(t, consts, carry, xs[t]).

    The inputs are (bound, start, stop, *consts, *init, *xs), with 0 <= start and stop <= bound.
    The results are (*carry, *ys, edge). Each of xs and ys has `bound` rows, and the rows of steps
    that did not run are zero. The edge is where the run ended: the steps that ran are
    [start, edge), or [edge, stop) in reverse. Its derivative is in `loop_gradient.py`.

    Attributes:
        body: (t, *consts, *carry, *x) -> (*carry, *y), and then the stop flag if there is one.
        reverse: Whether t counts down.
        stops: Whether the body has a flag that, when true, makes this step the last.
        truncate: If given, gradients pass through this many of the last steps alone.
    """

    body: Body
    n_consts: int
    n_carry: int
    reverse: bool = False
    stops: bool = False
    truncate: int | None = None
    foldable = False

    def split_inputs(self, inputs: Sequence[T]) -> tuple[Sequence[T], ...]:
        """(bound, start, stop), consts, init and xs."""
        carry, xs = 3 + self.n_consts, 3 + self.n_consts + self.n_carry
        return inputs[:3], inputs[3:carry], inputs[carry:xs], inputs[xs:]

    def split_outputs(self, outputs: Sequence[T]) -> tuple[Sequence[T], ...]:
        """The carry, ys and stop flags (one or none) among the body's outputs."""
        flag = len(outputs) - self.stops
        return outputs[: self.n_carry], outputs[self.n_carry : flag], outputs[flag:]

    def __call__(self, *inputs: Node) -> Node:
        _, consts, init, xs = self.split_inputs(inputs)
        rows = [x.type.with_shape(x.type.shape[1:]) for x in xs]
        types = [INDEX, *(x.type for x in (*consts, *init)), *rows]
        body = self.body.specialise(types, dict(enumerate(consts, start=1)))
        return intern(self.with_bodies([body]), inputs)

    def infer(self, *inputs: Node) -> Type:
        (bound, _, _), _, init, xs = self.split_inputs(inputs)
        lengths = [known_length(bound), *(x.type.shape[0] for x in xs)]
        length = common_length(lengths, "the sequences and the number of steps")
        if length is not None and length < 0:
            raise ShapeError(f"the number of steps cannot be negative, but is {length}")
        updates, ys, _ = self.split_outputs(self.body.outputs)
        for before, after in zip(init, updates):
            if not shapes_agree(before.type.shape, after.type.shape):
                raise ShapeError(f"a step turns a state of {before.type} into {after.type}")
        carry = [after.type.with_shape(before.type.shape) for before, after in zip(init, updates)]
        return Type.tuple_of(
            [*carry, *(y.type.with_shape((length, *y.type.shape)) for y in ys), INDEX]
        )

    def lower(self, node: Node, *args: Any) -> Any:
        (_, start, stop), consts, init, xs = self.split_inputs(args)
        histories = node.type.parts[self.n_carry : -1]
        buffers = [lax.full(y.shape, 0, dtypes.canonicalize_dtype(y.dtype)) for y in histories]
        first = stop if self.reverse else start
        if any(x.shape[0] == 0 for x in (*xs, *buffers)):  # JAX cannot trace a read from these
            return (*init, *buffers, first)

        def running(state: Any) -> Any:
            edge, _, _, flags = state
            more = lax.gt(edge, start) if self.reverse else lax.lt(edge, stop)
            return more & ~flags[0] if self.stops else more

        def step(state: Any) -> Any:
            edge, carry, buffers, _ = state
            t = edge - 1 if self.reverse else edge
            rows = [
                lax.dynamic_index_in_dim(x, t, 0, False, allow_negative_indices=False) for x in xs
            ]
            carry, ys, flags = self.split_outputs(self.body.lower(t, *consts, *carry, *rows))
            buffers = [
                lax.dynamic_update_index_in_dim(buffer, y, t, 0, allow_negative_indices=False)
                for buffer, y in zip(buffers, ys)
            ]
            return t if self.reverse else t + 1, carry, buffers, flags

        state = first, list(init), buffers, [np.False_] * self.stops
        edge, carry, buffers, _ = lax.while_loop(running, step, state)
        return (*carry, *buffers, edge)

    def evaluate(self, node: Node, *args: Any) -> Any:
        (_, start, stop), _, carry, _ = self.split_inputs(args)
        buffers = [np.zeros(y.shape, y.dtype) for y in results(node)[self.n_carry : -1]]
        edge = stop if self.reverse else start
        for t, _, outputs in self.evaluate_steps(*args):
            carry, ys, _ = self.split_outputs(outputs)
            for buffer, y in zip(buffers, ys):
                buffer[t] = y
            edge = t if self.reverse else t + 1
        return (*carry, *buffers, edge)

    def evaluate_steps(self, *args: Any) -> Iterator[tuple[int, dict[Node, Any], list[Any]]]:
        """Run the loop with NumPy, yielding each step's index, arguments and outputs."""
        (_, start, stop), consts, carry, xs = self.split_inputs(args)
        for t in range(start, stop)[:: -1 if self.reverse else 1]:
            values = map(np.asarray, (t, *consts, *carry, *(x[t] for x in xs)))
            arguments: dict[Node, Any] = dict(zip(self.body.arguments, values))
            outputs = evaluate(self.body.outputs, arguments)
            yield t, arguments, outputs
            carry, _, flags = self.split_outputs(outputs)
            if any(flags):
                break

    def size_operands(self, node: Node) -> Sequence[Node]:
        (bound, _, _), consts, _, xs = self.split_inputs(node.inputs)
        has_rows = bool(xs) or len(node.type.parts) > self.n_carry + 1
        sizes = [x for i, x in enumerate(consts, start=1) if i in self.body.size_positions]
        return [bound, *sizes] if has_rows else sizes

    @property
    def bodies(self) -> Sequence[Body]:
        return [self.body]

    def with_bodies(self, bodies: Sequence[Body]) -> Op:
        return dataclasses.replace(self, body=bodies[0])

    def batch(
        self, node: Node, inputs: Sequence[Batched], batch: BatchContext
    ) -> list[Batched] | None:
        """One loop for the whole batch, unless its members would take different steps."""
        spec = LoopSpec.of(node)
        limits, consts, init, xs = self.split_inputs(inputs)
        xs = [Batched(swapaxes(x.node, 0, 1)) if x.batched else x for x in xs]
        rows = [
            Batched(placeholder(x.node.type.with_shape(x.node.type.shape[1:])), x.batched)
            for x in xs
        ]
        while True:  # a state is batched if its start or its update is
            states, constants = batched_arguments(init), batched_arguments(consts)
            inner = [*constants, *states, *rows]
            size = next((x.node.shape[0] for x in inner if x.batched), batch.length)
            outputs = batch.graph(spec.outputs, dict(zip(spec.arguments[1:], inner)), size)
            updates, ys, flags = self.split_outputs(outputs)
            if all(first.batched >= later.batched for first, later in zip(init, updates)):
                break
            init = [
                Batched(x.full(batch.length)) if later.batched else x
                for x, later in zip(init, updates)
            ]
        if any(x.batched for x in (*limits, *flags)):
            return None

        bound, start, stop = (x.node for x in limits)
        finals, stacked, edge = LoopSpec(
            dataclasses.replace(spec.steps, bound=bound, start=start, stop=stop),
            spec.index,
            {x.node: outer.node for x, outer in zip(constants, consts)},
            {
                x.node: Carry(first.node, later.full(size) if x.batched else later.node)
                for x, first, later in zip(states, init, updates)
            },
            {x.node: outer.node for x, outer in zip(rows, xs)},
            [y.node for y in ys],
            next((flag.node for flag in flags), None),
        ).build()
        return [
            *(Batched(finals[x.node], x.batched) for x in states),
            *(
                Batched(swapaxes(h, 0, 1) if y.batched else h, y.batched)
                for h, y in zip(stacked, ys)
            ),
            Batched(edge, False),
        ]


@dataclass(frozen=True, eq=False)
class Steps:
    """Which steps a loop takes. `Loop` describes the fields."""

    bound: Node
    start: Node
    stop: Node
    reverse: bool = False
    truncate: int | None = None

    @classmethod
    def counting(cls, length: Node | int, reverse: bool = False) -> Steps:
        """All of `length` steps."""
        return cls.between(0, length, length, reverse)

    @classmethod
    def between(
        cls, start: ArrayLike, stop: ArrayLike, bound: ArrayLike, reverse: bool = False
    ) -> Steps:
        """The steps from `start` up to `stop`, which is at most `bound`."""
        return cls(as_length(bound), as_length(start), as_length(stop), reverse)

    @property
    def is_full(self) -> bool:
        """Whether the steps are certain to span the whole bound."""
        return self.start is as_length(0) and self.stop is self.bound

    def visited_mask(self, row_ndim: int) -> Node | None:
        """Which rows of a sequence the steps cover, or None if that is all of them."""
        if self.is_full:
            return None
        t = expand_dims(arange(self.bound), range(1, row_ndim + 1))
        return (self.start <= t) & (t < self.stop)

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for loops that take the same steps."""
        return id(self.bound), id(self.start), id(self.stop), self.reverse, self.truncate


class Carry(NamedTuple):
    """A state: its first value, outside the loop, and its next value, inside."""

    init: Node
    update: Node


class Results(NamedTuple):
    """What a loop gives: the last value of each state by its argument, the ys, and the edge."""

    finals: dict[Node, Node]
    ys: list[Node]
    edge: Node

    def as_node(self) -> Node:
        """The results as one node, to replace a loop with."""
        return Bundle()(*self.finals.values(), *self.ys, self.edge)


@dataclass(frozen=True, eq=False)
class LoopSpec:
    """The parts of a loop. The keys of the dicts, and `index`, are the arguments of its body.

    Attributes:
        consts: For each argument, the outer node that it is at every step.
        carries: For each argument, the state that it is.
        xs: For each argument, the outer node of which it is a row.
        ys: The nodes of the body that are stacked.
        until: The stop flag, if there is one.
    """

    steps: Steps
    index: Node
    consts: dict[Node, Node]
    carries: dict[Node, Carry]
    xs: dict[Node, Node]
    ys: list[Node]
    until: Node | None = None

    @classmethod
    def of(cls, node: Node) -> LoopSpec:
        """Take a loop node apart."""
        op = node.op
        assert isinstance(op, Loop)
        (bound, start, stop), consts, init, xs = op.split_inputs(node.inputs)
        updates, ys, flags = op.split_outputs(op.body.outputs)
        arguments = iter(op.body.arguments)
        return cls(
            Steps(bound, start, stop, op.reverse, op.truncate),
            next(arguments),
            {next(arguments): x for x in consts},
            {next(arguments): Carry(*pair) for pair in zip(init, updates)},
            {next(arguments): x for x in xs},
            list(ys),
            next(iter(flags), None),
        )

    @property
    def arguments(self) -> list[Node]:
        return [self.index, *self.consts, *self.carries, *self.xs]

    @property
    def outputs(self) -> list[Node]:
        flags = [] if self.until is None else [self.until]
        return [*(carry.update for carry in self.carries.values()), *self.ys, *flags]

    def replace(self, **changes: object) -> LoopSpec:
        """The same loop with some parts changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def substitute(self, replacements: Mapping[Node, Node]) -> LoopSpec:
        """The same loop with replacements made in its body."""
        outputs = iter(substitute(self.outputs, replacements))
        return self.replace(
            carries={x: Carry(carry.init, next(outputs)) for x, carry in self.carries.items()},
            ys=[next(outputs) for _ in self.ys],
            until=next(outputs, None),
        )

    def with_fresh_arguments(self, index: Node) -> LoopSpec:
        """The same loop with the given index and fresh arguments, ready to join another."""
        new = {x: placeholder(x.type) for x in self.arguments} | {self.index: index}
        spec = self.substitute(new)
        return spec.replace(
            index=index,
            consts={new[x]: outer for x, outer in spec.consts.items()},
            carries={new[x]: carry for x, carry in spec.carries.items()},
            xs={new[x]: outer for x, outer in spec.xs.items()},
        )

    def build(self) -> Results:
        """Make the loop node."""
        steps, count = self.steps, len(self.carries)
        body = Body(self.arguments, self.outputs)
        op = Loop(
            body, len(self.consts), count, steps.reverse, self.until is not None, steps.truncate
        )
        init = [carry.init for carry in self.carries.values()]
        limits = map(as_length, (steps.bound, steps.start, steps.stop))
        *values, edge = results(op(*limits, *self.consts.values(), *init, *self.xs.values()))
        return Results(dict(zip(self.carries, values)), values[count:], edge)
