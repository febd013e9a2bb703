"""Rules that save steps and memory when only some rows of a loop's history are read."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from probgraph.core.control_flow.loop import Carry, Loop, LoopSpec, Steps
from probgraph.core.graph.body import every_node
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_length, known_value, users
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.elementwise import where
from probgraph.core.primitives.identity import Output, results
from probgraph.core.primitives.indexing import Index, InRange, fill, known_range
from probgraph.core.primitives.shapes import as_length
from probgraph.core.rewrites.rule import as_slice, graph_rule


class _Read(NamedTuple):
    """An index into a history, and its rows. None is the row of the last step that ran."""

    node: Node
    rows: range | None


# For each result of a loop that is used, its reads; None if it is used in another way.
_Uses = dict[int, list[_Read] | None]


@graph_rule
def run_needed_steps(outputs: Sequence[Node]) -> Mapping[Node, Node]:
    """Stop a loop after the last step whose output is read."""
    replacements = {}
    for node, uses in _loop_uses(outputs):
        spec, window = LoopSpec.of(node), _window([*uses.values()])
        effects = any(not x.op.repeatable for x in every_node(spec.outputs))
        if window is None or effects or not spec.steps.is_full:
            continue
        if spec.steps.reverse and window.start > 0:
            steps = dataclasses.replace(spec.steps, start=as_length(window.start))
            replacements[node] = spec.replace(steps=steps).build().as_node()
        elif not spec.steps.reverse and window.stop < (known_length(spec.steps.bound) or 0):
            xs = {x: outer[: window.stop] for x, outer in spec.xs.items()}
            ys = spec.replace(steps=Steps.counting(window.stop), xs=xs).build().ys
            for position, reads in uses.items():
                history = ys[position - len(spec.carries)]
                replacements |= {r.node: _reread(r, history, 0) for r in reads or ()}
    return replacements


@graph_rule
def keep_read_steps(outputs: Sequence[Node]) -> Mapping[Node, Node]:
    """Store only the rows of a history that are read, so that ys[-1] takes constant memory."""
    for node, uses in _loop_uses(outputs):
        spec = LoopSpec.of(node)
        length = known_length(spec.steps.bound) or 0
        carries, states = dict(spec.carries), {}
        kept: dict[int, range | None] = {}
        for position, reads in uses.items():
            if reads is None:
                continue
            y, window = spec.ys[position - len(spec.carries)], _window([reads])
            final = range(1) if spec.steps.reverse else range(length - 1, length)
            runs_to_end = spec.steps.is_full and spec.until is None
            if all(r.rows is None or (runs_to_end and r.rows == final) for r in reads):
                state = placeholder(y.type)
                carries[state] = Carry(zeros(y.shape, y.dtype), y)
                states[position], kept[position] = state, None
            elif window is not None and 2 * len(window) < length:
                # The rows outside the window are all written to one spare row.
                t, spare = spec.index - window.start, len(window)
                state = placeholder(y.type.with_shape((spare + 1, *y.shape)))
                update = state.at[where((t >= 0) & (t < spare), t, spare)].set(y)
                carries[state] = Carry(zeros(state.shape, y.dtype), update)
                states[position], kept[position] = state, window
        if not states:
            continue
        finals, ys, edge = spec.replace(carries=carries).build()
        new = [*(finals[x] for x in spec.carries), *ys, edge]
        replacements = {old: new[i] for i, old in enumerate(results(node)) if i not in states}
        for position, state in states.items():
            for read in uses[position] or ():
                window = kept[position]
                replacements[read.node] = (
                    _reread(read._replace(rows=range(1)), finals[state][None], 0)
                    if window is None
                    else _reread(read, finals[state], window.start)
                )
        return replacements
    return {}


def _loop_uses(outputs: Sequence[Node]) -> Iterator[tuple[Node, _Uses]]:
    order = toposort(outputs)
    used_by, returned = users(order), set(outputs)
    found: defaultdict[Node, _Uses] = defaultdict(dict)
    for node in order:
        if isinstance(node.op, Output) and isinstance(op := node.inputs[0].op, Loop):
            (loop,) = node.inputs
            is_history = op.n_carry <= node.op.position < len(loop.type.parts) - 1
            reads = [_as_read(user, node) for user in used_by[node]] if is_history else [None]
            whole = node in returned or not loop.type.is_static or not all(reads)
            found[loop][node.op.position] = None if whole else list(filter(None, reads))
    return iter(found.items())


def _as_read(user: Node, history: Node) -> _Read | None:
    if not isinstance(user.op, Index) or any(x is history for x in user.inputs[1:]):
        return None
    first, length = fill(user.op.pattern, user.inputs[1:])[0], history.type.shape[0]
    if isinstance(first, slice) and user.type.is_static and length is not None:
        rows = known_range(first, length)
        return _Read(user, rows) if rows else None
    if not isinstance(first, Node) or first.ndim:
        return None
    if (row := known_length(first)) is not None:
        return _Read(user, range(row, row + 1))
    (loop,) = history.inputs
    is_last = isinstance(first.op, InRange) and known_value(first.inputs[0]) == -1
    is_forward = not loop.op.reverse and known_length(loop.inputs[1]) == 0
    return (
        _Read(user, None)
        if is_last and is_forward and first.inputs[1] is results(loop)[-1]
        else None
    )


def _window(uses: Sequence[list[_Read] | None]) -> range | None:
    """The least range that holds every row that is read, if they are all known."""
    reads = [read.rows for group in uses for read in group or ()]
    if None in uses or not all(reads):
        return None
    ends = [end for rows in reads if rows for end in (rows[0], rows[-1])]
    return range(min(ends), max(ends) + 1)


def _reread(read: _Read, rows: Node, offset: int) -> Node:
    """The same read from an array that holds the history from row `offset` on."""
    first, *rest = fill(read.node.op.pattern, read.node.inputs[1:])
    assert read.rows is not None
    shifted = range(read.rows.start - offset, read.rows.stop - offset, read.rows.step)
    return rows[(as_slice(shifted) if isinstance(first, slice) else shifted.start, *rest)]
