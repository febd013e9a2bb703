"""Rules that make a loop's steps quicker: fewer copies of arrays, and a shorter critical path.

They run last, since they hide from the other rules that an array is read or written row by row.
"""

from __future__ import annotations

from collections.abc import Iterator

from probgraph.core.control_flow.loop import Carry, Loop, LoopSpec, Results
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, known_length, transform
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.elementwise import add, multiply, negative, subtract
from probgraph.core.primitives.indexing import Index, Slot, Span, Update, fill, known_range
from probgraph.core.primitives.shapes import concatenate, stack
from probgraph.core.rewrites.rule import rule

_Term = tuple[int, Node]  # a sign and a value


def _is_large(length: int, row: Node) -> bool:
    """Whether to avoid a copy. A small one is cheap, and a short row costs more to find."""
    return row.size >= 8 and length * row.size >= 2**12


def _row(x: Node) -> tuple[object, ...]:
    """The pattern of x[t], for a t that is known to be in range."""
    return Slot.OPERAND, *[Span(None, None, None)] * (x.ndim - 1)


@rule(Loop)
def share_shifted_histories(node: Node) -> Node | None:
    """Store y[t], y[t - 1] and so on as one array."""
    spec = LoopSpec.of(node)
    length = known_length(spec.steps.bound)
    if not length or spec.until is not None or not spec.steps.is_full or not node.type.is_static:
        return None
    earlier, stacked = {carry.update: x for x, carry in spec.carries.items()}, set(spec.ys)
    for newest in spec.ys:
        chain = [newest]  # each holds what the one before it held a step ago
        while (state := earlier.get(chain[-1])) in stacked - set(chain):
            chain.append(state)
        if len(chain) > 1 and _is_large(length, newest):
            return _with_one_history(spec, chain, length)
    return None


def _with_one_history(spec: LoopSpec, chain: list[Node], length: int) -> Node:
    newest, *states = chain
    depth, blank = len(states), zeros((length, *newest.shape), newest.dtype)
    past = stack([spec.carries[x].init for x in states])
    if spec.steps.reverse:
        first, offsets = concatenate([blank, past]), range(depth + 1)
    else:
        first, offsets = concatenate([past[::-1], blank]), range(depth, -1, -1)
    buffer = placeholder(first.type)
    update = Update(_row(buffer), adds=False)(buffer, newest, spec.index + offsets[0])
    kept = [y for y in spec.ys if y not in set(chain)]
    finals, ys, edge = spec.replace(
        carries=spec.carries | {buffer: Carry(first, update)}, ys=kept
    ).build()
    whole = finals.pop(buffer)
    history = dict(zip(kept, ys)) | {y: whole[i : i + length] for y, i in zip(chain, offsets)}
    return Results(finals, [history[y] for y in spec.ys], edge).as_node()


@rule(Loop)
def read_sequences_in_place(node: Node) -> Node | None:
    """Read a sequence such as x[2:], x[::-1] or 2 * x from x itself."""
    spec = LoopSpec.of(node)
    for row, outer in spec.xs.items():
        if not outer.type.is_static or not _is_large(outer.shape[0], row):
            continue
        inner = {x: placeholder(x.type) for x in outer.inputs}
        if (rows := _rows_taken(outer)) is not None:
            whole = inner[outer.inputs[0]]
            new = Index(_row(whole))(whole, rows.start + rows.step * spec.index)
            consts, xs = {whole: outer.inputs[0]}, {}
        elif (source := _scaled_operand(outer)) is not None:
            inner[source] = placeholder(row.type)
            new = outer.op(*(inner[x] for x in outer.inputs))
            consts, xs = {inner[x]: x for x in inner if x is not source}, {inner[source]: source}
        else:
            continue
        xs |= {x: other for x, other in spec.xs.items() if x is not row}
        spec = spec.substitute({row: new}).replace(consts=spec.consts | consts, xs=xs)
        return spec.build().as_node()
    return None


def _rows_taken(x: Node) -> range | None:
    """The rows of its operand that `x` is, if it is a slice of whole rows."""
    if not isinstance(x.op, Index) or x.op.pattern[1:] != _row(x)[1:]:
        return None
    first = fill(x.op.pattern, x.inputs[1:])[0]
    return known_range(first, x.inputs[0].type.shape[0]) if isinstance(first, slice) else None


def _scaled_operand(x: Node) -> Node | None:
    """The array of which `x` is a multiple or a shift by a scalar."""
    arrays = [operand for operand in x.inputs if operand.ndim]
    return arrays[0] if len(arrays) == 1 and x.op in (add, subtract, multiply, negative) else None


@rule(Loop)
def add_state_last(node: Node) -> Node | None:
    """(a * state + x) + y -> (x + y) + a * state, so that a step waits for one operation only.

    Only a product is moved. It is rounded anyway, so the error stays of the same size, and
    compensated sums are left alone.
    """
    spec = LoopSpec.of(node)
    updates = [carry.update for carry in spec.carries.values()]
    stateful = dependents(toposort(updates), spec.carries)
    # A value's lateness is 2 if it waits for the last step, 1 for an earlier one, and 0 for none.
    lateness = {
        x: 0 if carry.update not in stateful else 1 if carry.update in spec.carries else 2
        for x, carry in spec.carries.items()
    }

    def reorder(_: Node, total: Node) -> Node:
        result = _reorder_sum(total, lateness) if total.dtype.kind == "f" else total
        for x in toposort([result], stop=lateness.__contains__):
            lateness.setdefault(x, max((lateness.get(y, 0) for y in x.inputs), default=0))
        return result

    recurrence = toposort(updates)  # each of these may also feed an output
    pairs = zip(recurrence, transform(recurrence, reorder))
    changed = {old: new for old, new in pairs if new is not old}
    return spec.substitute(changed).build().as_node() if changed else None


def _reorder_sum(total: Node, lateness: dict[Node, int]) -> Node:
    for (sign, inner), last in () if total.ndim else _splits(total):
        for (own, product), first in _splits(inner):
            others = max(lateness[first[1]], lateness[last[1]])
            if product.op is multiply and lateness[product] > others:
                early = _add_terms((sign * first[0], first[1]), last)
                direction, result = _add_terms(early, (sign * own, product))
                return result if direction > 0 else -result
    return total


def _splits(node: Node) -> Iterator[tuple[_Term, _Term]]:
    """The two terms of a sum or a difference, in both orders."""
    if node.op is add or node.op is subtract:
        a, b = (1, node.inputs[0]), (1 if node.op is add else -1, node.inputs[1])
        yield from [(a, b), (b, a)]


def _add_terms(first: _Term, second: _Term) -> _Term:
    (m, a), (n, b) = first, second
    return (m, a + b) if m == n else (1, a - b if m > 0 else b - a)
