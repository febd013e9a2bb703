"""Trading time for memory in a gradient, by running a loop as blocks of steps."""

from __future__ import annotations

from probgraph.core.graph.leaves import constant, placeholder
from probgraph.core.graph.node import Node
from probgraph.core.loops.op import INDEX
from probgraph.core.loops.spec import Carry, LoopSpec, Steps
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.elementwise import minimum
from probgraph.core.primitives.shapes import as_length, concatenate, reshape


def in_blocks(spec: LoopSpec, size: int) -> LoopSpec:
    """A forward loop as a loop over blocks of `size` steps, whose ys are each block's last.

    The reverse pass stores the states between blocks, and runs one block again at a time.
    """
    steps = spec.steps
    count = as_length((steps.bound + size - 1) // size)
    block, t, stop = (placeholder(INDEX) for _ in range(3))
    offset = placeholder(INDEX)
    consts = {x: placeholder(x.type) for x in spec.consts}
    states = {x: placeholder(x.type) for x in spec.carries}
    rows = {x: placeholder(x.type.with_shape((size, *x.type.shape))) for x in spec.xs}

    body = spec.substituted({spec.index: offset + t})
    carries = {x: Carry(states[x], carry.update) for x, carry in body.carries.items()}
    stopped = placeholder(constant(False).type)
    if body.until is not None:
        carries[stopped] = Carry(constant(False), body.until)
    finals, ys, edge = body.replace(
        steps=Steps(as_length(size), as_length(0), minimum(stop - block * size, size)),
        index=t,
        consts=consts | {offset: block * size},
        carries=carries,
        xs=rows,
    ).build()

    last_block = count if steps.is_full else as_length((steps.stop + size - 1) // size)
    return LoopSpec(
        Steps(count, as_length(0), last_block),
        block,
        {consts[x]: outer for x, outer in spec.consts.items()} | {stop: steps.stop},
        {states[x]: Carry(carry.init, finals[x]) for x, carry in spec.carries.items()},
        {rows[x]: _blocked(outer, count, size) for x, outer in spec.xs.items()},
        [y[edge - 1] for y in ys],
        finals.get(stopped),
    )


def _blocked(x: Node, count: Node, size: int) -> Node:
    padding = zeros((count * size - x.shape[0], *x.shape[1:]), x.dtype)
    return reshape(concatenate([x, padding]), (count, size, *x.shape[1:]))
