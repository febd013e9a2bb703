"""A step that is split into equal parts until it is accurate, and stores nothing for its gradient.

A loop of unknown length needs room for its longest run, which would have to be cleared for every
gradient. So the backward pass computes the parts again. A step that was not split repeats nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from probgraph.core.autodiff.grad import pull_cotangents
from probgraph.core.control_flow.loop import Steps
from probgraph.core.control_flow.tracing import run_loop
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import constant, placeholder
from probgraph.core.graph.node import Node, Op
from probgraph.core.graph.traversal import substitute
from probgraph.core.graph.types import INT, Type
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.creation import zeros_like
from probgraph.core.primitives.elementwise import where
from probgraph.core.primitives.identity import Identity, results, stop_gradient
from probgraph.core.solvers.common import trace_body

# (state, k, n) -> the state after the k-th of n equal parts, and whether that part was accurate
Part = Callable[[list[Node], Node, Node], tuple[list[Node], Node]]

_CHECKPOINT_SPACING = 16  # a power of two


def refine(part: Part, start: list[Node], wanted: Node, max_parts: int) -> tuple[list[Node], Node]:
    """Take a step in 1, 2, 4, ... parts until all are accurate.

    Returns the new state, and whether at most `max_parts` parts were enough. Unless `wanted` holds,
    nothing is computed and the step has failed.
    """
    one = constant(1, INT)

    def flat(arguments: list[Node]) -> list[Node]:
        state, accurate = part(arguments[2:], *arguments[:2])
        return [*state, accurate]

    body, parameters = trace_body(flat, [one, one, *start])

    def attempt(_: Node, states: list[Node], __: object) -> tuple[list[Node], list[Node], Node]:
        count = 2 * states[0] + (states[0] == 0)

        def advance(k: Node, states: list[Node], _: object) -> tuple[list[Node], list[Node], Node]:
            *state, accurate = body(astype(k, INT), count, *states[:-1], *parameters)
            return [*state, accurate], [], ~accurate

        *state, accurate = run_loop(
            advance, Steps.between(0, count, max_parts), [*start, constant(False)]
        )
        return [count, *state, accurate], [], accurate

    tries = max_parts.bit_length()
    first = [constant(0, INT), *start, constant(False)]
    count, *end, accurate = run_loop(
        attempt, Steps.between(0, where(wanted, tries, 0), tries), first
    )
    op = Divided(Body(body.arguments, body.outputs[:-1]), max_parts)
    taken = Stored()(where(accurate, count, 0))
    return results(op(*map(stop_gradient, end), taken, *start, *parameters)), accurate


@dataclass(frozen=True)
class Stored(Identity):
    """A value that a reverse loop reads, so that it need not repeat the search that found it."""

    costly = True


@dataclass(frozen=True)
class Divided(Op):
    """(*end, n, *start, *parameters) -> end, which is the state after n parts from the start.

    Attributes:
        part: (k, n, *state, *parameters) -> the next state.
    """

    part: Body
    max_parts: int

    def infer(self, *inputs: Node) -> Type:
        return Type.tuple_of(x.type for x in inputs[: len(self.part.outputs)])

    def lower(self, node: Node, *args: Any) -> Any:
        return args[: len(self.part.outputs)]

    def evaluate(self, node: Node, *args: Any) -> Any:
        return self.lower(node, *args)

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        """Go back through the parts, reaching each from a checkpoint shortly before it."""
        size = len(self.part.outputs)
        count, *operands = node.inputs[size:]
        start, parameters = operands[:size], operands[size:]
        inner = [placeholder(x.type) for x in (count, count, *operands)]
        seeds, pulled = self._pullback(inner, g, wanted[size + 1 :])

        def back(k: Node, states: list[Node], _: object) -> tuple[list[Node], list[Node], None]:
            k, saved, cotangents = astype(k, INT), states[:size], dict(zip(pulled, states[size:]))
            mark = k & -_CHECKPOINT_SPACING
            is_stale = (k + 1 == count) | (k + 1 == mark + _CHECKPOINT_SPACING)

            def forward(j: Node, states: list[Node], _: object) -> tuple[Any, Any, None]:
                state = self.part(astype(j, INT), count, *states[:size], *parameters)
                kept = [where(j + 1 == mark, *pair) for pair in zip(state, states[size:])]
                return [*state, *kept], [], None

            base = [where(is_stale, *pair) for pair in zip(start, saved)]
            ahead = run_loop(
                forward, Steps.between(where(is_stale, 0, mark), k, self.max_parts), base * 2
            )
            point = dict(zip(inner, [k, count, *ahead[:size], *parameters]))
            point |= {seed: cotangents[i] for i, seed in seeds.items()}
            found = zip(pulled, substitute([*pulled.values()], point))
            return (
                [*ahead[size:], *(x if i < size else cotangents[i] + x for i, x in found)],
                [],
                None,
            )

        first = [zeros_like(operands[i]) if i >= size or g[i] is None else g[i] for i in pulled]
        last = run_loop(
            back, Steps.between(0, count, self.max_parts, reverse=True), [*start, *first]
        )
        found = dict(zip(pulled, last[size:]))
        return [*[None] * (size + 1), *map(found.get, range(len(operands)))]

    def _pullback(
        self, inner: list[Node], g: Any, wanted: Sequence[bool]
    ) -> tuple[dict[int, Node], dict[int, Node]]:
        """One part's derivative: seeds for the states that need one, and cotangents by operand."""
        outputs, operands = self.part(*inner), inner[2:]
        positions = [i for i in range(len(operands)) if i < len(outputs) or wanted[i]]
        live = {i for i, own in enumerate(g) if own is not None}
        while True:
            seeds = {i: placeholder(outputs[i].type) for i in sorted(live)}
            found = pull_cotangents(
                [(outputs[i], x) for i, x in seeds.items()], [operands[i] for i in positions]
            )
            pulled = {i: x for i, x in zip(positions, found) if x is not None}
            if (reached := {i for i in pulled if i < len(outputs)}) <= live:
                return seeds, {i: zeros_like(operands[i]) for i in seeds} | pulled
            live |= reached
