"""The derivative of a loop: another loop, over the same steps in the opposite order.

The forward loop is extended to store what the reverse one reads. A rewrite later merges it with
the original, so that a value and its gradient share one forward pass.
"""

from __future__ import annotations

from collections.abc import Sequence

from probgraph.core.control_flow.loop import UNBOUNDED, Carry, Loop, LoopSpec, Results, Steps
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, known_length
from probgraph.core.primitives.backward import (
    Cotangent,
    Cotangents,
    active_nodes,
    backprop,
    cotangent_placeholder,
    live_entries,
    pull_back,
)
from probgraph.core.primitives.creation import zeros_like
from probgraph.core.primitives.elementwise import maximum, minimum
from probgraph.core.primitives.identity import results
from probgraph.core.primitives.pointwise import Elementwise


@pull_back.register
def _loop_pullback(op: Loop, node: Node, gs: Cotangents, wanted: Sequence[bool]) -> Cotangents:
    forward = LoopSpec.of(node)
    if known_length(forward.steps.bound) == UNBOUNDED:
        raise ValueError(
            f"The gradient of a while loop stores each step, so give it max_steps=.\n"
            f"  Built at {node.origin}"
        )
    sources = _active_arguments(forward, wanted[3:])
    final_gs = {x: g for x, g in zip(forward.carries, gs) if x in sources}
    steps = _steps_back(forward, edge=results(node)[-1])
    back = _ReverseLoop(forward, steps)

    y_seeds = [(y, back.read(g, y)) for y, g in zip(forward.ys, gs[op.n_carry :]) if g]
    state_seeds, inner = _step_backward(forward, y_seeds, final_gs, sources)
    for x, seed in state_seeds.items():
        back.carry(seed, final_gs[x], inner.get(x), forward.carries[x].init)
    sums = {
        x: back.accumulate(inner[x], outer) for x, outer in forward.consts.items() if x in inner
    }
    rows = {x: back.stack(inner[x]) for x in forward.xs if x in inner}
    ran = back.build()

    outer: dict[Node, Cotangent] = {x: _final(ran, g) for x, g in sums.items()}
    for x, seed in state_seeds.items():
        outer[x] = _final(ran, seed).within(_reaches_start(forward.steps, steps))
    for x, (value, live) in rows.items():
        g = Cotangent(ran.ys[value], None if live is None else ran.ys[live])
        outer[x] = g.within(steps.visited_mask(x.ndim), zeroed=True)
    return [None, None, None, *(outer.get(x) for x in forward.arguments[1:])]


def _active_arguments(spec: LoopSpec, wanted: Sequence[bool]) -> set[Node]:
    """The arguments whose inputs are wanted, and the states that come to depend on those."""
    sources = {x for x, needed in zip(spec.arguments[1:], wanted) if needed}
    order = toposort(spec.outputs)
    while True:
        active = active_nodes(order, sources)
        reached = {x for x, carry in spec.carries.items() if carry.update in active}
        if reached <= sources:
            return sources
        sources |= reached


def _step_backward(
    spec: LoopSpec,
    y_seeds: list[tuple[Node, Cotangent]],
    final_gs: dict[Node, Cotangent | None],
    sources: set[Node],
) -> tuple[dict[Node, Cotangent], dict[Node, Cotangent]]:
    """The backward pass through one step: each state's seed, and the arguments' cotangents.

    Which states carry a cotangent, and which of those carry a mask too, are found by iteration.
    """
    wrt = [x for x in spec.arguments if x in sources]
    has_mask = {x: g.live is not None for x, g in final_gs.items() if g}
    while True:
        seeds = {
            x: cotangent_placeholder(x.type, has_mask[x]) for x in spec.carries if x in has_mask
        }
        gs = backprop([*y_seeds, *((spec.carries[x].update, seeds[x]) for x in seeds)], wrt)
        inner = {x: g for x, g in zip(wrt, gs) if g}
        found = {
            x: has_mask.get(x, False) or inner[x].live is not None
            for x in spec.carries
            if x in inner
        }
        if found.items() <= has_mask.items():
            return seeds, inner
        has_mask |= found


def _final(ran: Results, state: Cotangent) -> Cotangent:
    return Cotangent(
        ran.finals[state.value], None if state.live is None else ran.finals[state.live]
    )


class _ReverseLoop:
    """A builder of the reverse loop. Its sequences, states and outputs are masked cotangents."""

    def __init__(self, forward: LoopSpec, steps: Steps) -> None:
        self.forward = forward
        self.spec = LoopSpec(steps, forward.index, dict(forward.consts), {}, dict(forward.xs), [])

    def read(self, g: Cotangent, row: Node) -> Cotangent:
        """Read an outer cotangent row by row."""
        inner = cotangent_placeholder(row.type, g.live is not None)
        self.spec.xs[inner.value] = g.node
        if inner.live is not None:
            self.spec.xs[inner.live] = live_entries(g, g.value)
        return inner

    def carry(
        self, state: Cotangent, init: Cotangent | None, update: Cotangent | None, like: Node
    ) -> None:
        """Pass a cotangent from step to step. `like` is an outer node of its shape."""
        first = zeros_like(like) if init is None else init.node
        later = zeros_like(state.value) if update is None else update.node
        self.spec.carries[state.value] = Carry(first, later)
        if state.live is not None:
            masks = live_entries(init, like), live_entries(update, state.value)
            self.spec.carries[state.live] = Carry(*masks)

    def accumulate(self, g: Cotangent, like: Node) -> Cotangent:
        """Sum a cotangent over the steps."""
        state = cotangent_placeholder(like.type, g.live is not None)
        live = None if state.live is None else state.live | g.live
        self.carry(state, None, Cotangent(state.value + g.node, live), like)
        return state

    def stack(self, g: Cotangent) -> tuple[int, int | None]:
        """Stack a cotangent. Returns the positions of its value and its mask among the ys."""
        position = len(self.spec.ys)
        self.spec.ys.append(g.node)
        if g.live is None:
            return position, None
        self.spec.ys.append(live_entries(g, g.value))
        return position, position + 1

    def build(self) -> Results:
        """Run the forward loop for the values that are read, and then this one."""
        stored = self._residuals()
        histories = self.forward.replace(ys=[*self.forward.ys, *stored]).build().ys
        rows = {node: placeholder(node.type) for node in stored}
        xs = self.spec.xs | dict(zip(rows.values(), histories[len(self.forward.ys) :]))
        return self.spec.substitute(rows).replace(xs=xs).build()

    def _residuals(self) -> list[Node]:
        """The states, and the costly results that follow from them. The rest is computed again.

        A costly array that only the derivative needs, such as cos(x) for sin(x), is stored in
        place of its operand. A scalar is not: later it is computed for all steps at once.
        """
        forward, order = set(toposort(self.forward.outputs)), toposort(self.spec.outputs)
        varying = dependents(order, self.forward.carries)
        cotangents = dependents(order, set(self.spec.arguments) - set(self.forward.arguments))

        def is_stored(node: Node) -> bool:
            if node in self.forward.carries or node.type.parts:
                return node in self.forward.carries
            is_costly = node in varying and node.op.costly
            if node in forward:
                return is_costly or not node.op.repeatable
            is_entrywise = isinstance(node.op, Elementwise) and node.ndim > 0
            return is_costly and is_entrywise and node not in cotangents

        return [node for node in toposort(self.spec.outputs, stop=is_stored) if is_stored(node)]


def _steps_back(spec: LoopSpec, edge: Node) -> Steps:
    """The steps that ran, or the last few of them if the gradient is truncated."""
    steps = spec.steps
    start, stop = steps.start, steps.stop
    if spec.until is not None:
        start, stop = (edge, stop) if steps.reverse else (start, edge)
    if steps.truncate is not None and steps.reverse:
        stop = minimum(stop, start + steps.truncate)
    elif steps.truncate is not None:
        start = maximum(start, stop - steps.truncate)
    return Steps(steps.bound, start, stop, not steps.reverse)


def _reaches_start(forward: Steps, back: Steps) -> Node | None:
    """Whether the reverse loop gets back to the first step, or None if that is certain."""
    if forward.truncate is None:
        return None
    return back.stop == forward.stop if forward.reverse else back.start == forward.start
