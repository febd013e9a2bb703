"""Rules that leave only the true recurrence in a loop. The rest is done for all steps at once.

Cheap arithmetic stays, since it is free while a step waits for the one before, and moving it
would cost a pass through memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from probgraph.core.control_flow.batching import batch, has_batch_rule
from probgraph.core.control_flow.loop import Carry, Loop, LoopSpec, Results
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Batched, Node, toposort
from probgraph.core.graph.traversal import dependents, known_length, substitute, users
from probgraph.core.graph.types import INT
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.creation import arange, zeros_like
from probgraph.core.primitives.elementwise import add, masked, subtract
from probgraph.core.primitives.indexing import Update
from probgraph.core.primitives.shapes import BroadcastTo, broadcast_to
from probgraph.core.rewrites.rule import before_broadcast, number, rule

# An array with a row for each step may always have this many entries. A larger one may be this
# many times the rows that the loop holds anyway, so memory grows by a constant factor at most.
_MAX_FREE_SIZE, _MAX_GROWTH = 2**18, 64


@rule(Loop)
def hoist_loop_invariants(node: Node) -> Node | None:
    """Compute before the loop what is the same at every step."""
    spec = LoopSpec.of(node)
    order = toposort(spec.outputs)
    fixed = [x for x in order if not x.op.repeatable]
    varying = dependents(order, [spec.index, *spec.carries, *spec.xs, *fixed])

    def is_invariant(x: Node) -> bool:
        # A broadcast is free where it is used, and would take memory outside.
        return x not in varying and not x.type.parts and not isinstance(x.op, BroadcastTo)

    frontier = toposort(spec.outputs, stop=is_invariant)
    hoisted = [x for x in frontier if is_invariant(x) and x.inputs and not x.is_constant]
    if not hoisted:
        return None
    arguments = {x: placeholder(x.type) for x in hoisted}
    consts = spec.consts | dict(zip(arguments.values(), substitute(hoisted, spec.consts)))
    return spec.substitute(arguments).replace(consts=consts).build().as_node()


@rule(Loop)
def vectorise_map(node: Node) -> Node | None:
    """Compute every step at once, in a loop with no recurrence."""
    spec = LoopSpec.of(node)
    if spec.carries or spec.until is not None or not _is_movable(spec):
        return None
    if _immovable_nodes(spec, toposort(spec.ys)):
        return None
    rows = [_where_visited(spec, y) for y in _for_all_steps(spec, spec.ys)]
    edge = spec.steps.start if spec.steps.reverse else spec.steps.stop
    return Results({}, rows, edge).as_node()


@rule(Loop)
def hoist_sequence_work(node: Node) -> Node | None:
    """Compute before the loop, for every step, costly work that needs no state."""
    spec = LoopSpec.of(node)
    if spec.until is not None or not _is_movable(spec):  # it may stop long before its bound
        return None
    order = toposort(spec.outputs)
    stays = dependents(order, [*spec.carries, *_immovable_nodes(spec, order)])
    by_step = dependents(order, [spec.index, *spec.xs]) - stays
    worthwhile = dependents(order, [x for x in by_step if x.op.costly]) - stays

    def is_hoisted(x: Node) -> bool:
        return x in worthwhile and not x.type.parts and not isinstance(x.op, BroadcastTo)

    hoisted = [x for x in toposort(spec.outputs, stop=is_hoisted) if is_hoisted(x)]
    if not hoisted:
        return None
    arguments = {x: placeholder(x.type) for x in hoisted}
    xs = spec.xs | dict(zip(arguments.values(), _for_all_steps(spec, hoisted)))
    return spec.substitute(arguments).replace(xs=xs).build().as_node()


@rule(Loop)
def sink_accumulated_products(node: Node) -> Node | None:
    """Store the factors of a sum over steps, and make it one matrix product afterwards.

    The gradient in a recurrent network's weights is such a sum. So is a log likelihood, whose
    costly terms move out as well.
    """
    spec = LoopSpec.of(node)
    if spec.until is not None or not spec.steps.is_full or not _is_movable(spec):
        return None
    sums = _accumulators(spec)
    smaller = spec.replace(carries={x: c for x, c in spec.carries.items() if x not in sums})
    inside = _recurrence(smaller)
    chosen = {x: terms for x, terms in sums.items() if _pays_to_sink(spec, terms, inside)}
    if not chosen:
        return None
    smaller = spec.replace(carries={x: c for x, c in spec.carries.items() if x not in chosen})
    terms = [term for terms in chosen.values() for term in terms]
    ran, rows = _after_loop(smaller, terms, inside)
    totals = {term: reductions.sum(row, 0) for term, row in zip(terms, rows)}
    finals = {x: ran.finals.get(x, carry.init) for x, carry in spec.carries.items()}
    for x, own in chosen.items():
        finals[x] = sum((totals[term] for term in own), start=finals[x])
    return Results(finals, ran.ys, ran.edge).as_node()


@rule(Loop)
def sink_accumulated_updates(node: Node) -> Node | None:
    """Add up what each step adds at a fixed index, and put it in its place afterwards.

    The gradient in `w` of a step that reads `w[0]` is such a sum.
    """
    spec = LoopSpec.of(node)
    if not all(x.type.is_static for x in spec.arguments):
        return None
    varying = dependents(toposort(spec.outputs), [spec.index, *spec.carries, *spec.xs])
    for state, terms in _accumulators(spec).items():
        updates = [term for term in terms if _adds_to_zeros(term)]
        fixed = [term for term in updates if varying.isdisjoint(term.inputs[2:])]
        if not fixed:
            continue
        init, sums = spec.carries[state].init, [placeholder(x.inputs[1].type) for x in fixed]
        rest = sum((term for term in terms if term not in set(fixed)), start=state)
        carries = spec.carries | {state: Carry(init, rest)}
        carries |= {s: Carry(zeros_like(s), s + x.inputs[1]) for s, x in zip(sums, fixed)}
        if rest is state:
            del carries[state]
        finals, ys, edge = spec.replace(carries=carries).build()
        total = finals.get(state, init)
        for own, update in zip(sums, fixed):
            total = update.op(total, finals[own], *substitute(update.inputs[2:], spec.consts))
        finals[state] = total
        return Results({x: finals[x] for x in spec.carries}, ys, edge).as_node()
    return None


def _adds_to_zeros(node: Node) -> bool:
    is_addition = isinstance(node.op, Update) and node.op.adds
    return is_addition and number(before_broadcast(node.inputs[0])) == 0


@rule(Loop)
def sink_output_work(node: Node) -> Node | None:
    """Compute after the loop, for every step, costly outputs that no state depends on."""
    spec = LoopSpec.of(node)
    if spec.until is not None or not _is_movable(spec):
        return None
    inside = _recurrence(spec)
    chosen = [y for y in spec.ys if _pays_to_sink(spec, [y], inside)]
    if not chosen:
        return None
    kept = [y for y in spec.ys if y not in set(chosen)]
    ran, rows = _after_loop(spec.replace(ys=kept), chosen, inside)
    history = dict(zip([*kept, *chosen], [*ran.ys, *(_where_visited(spec, y) for y in rows)]))
    return Results(ran.finals, [history[y] for y in spec.ys], ran.edge).as_node()


def _is_movable(spec: LoopSpec) -> bool:
    return bool(known_length(spec.steps.bound)) and all(x.type.is_static for x in spec.arguments)


def _max_row_size(spec: LoopSpec) -> int:
    """The most entries that may be held for each step."""
    held = sum(x.size for x in [*spec.xs, *spec.ys])
    return max(_MAX_FREE_SIZE // (known_length(spec.steps.bound) or 1), _MAX_GROWTH * held)


def _immovable_nodes(spec: LoopSpec, order: Iterable[Node]) -> list[Node]:
    """The nodes of a sorted body that cannot, or should not, be computed for all steps at once."""
    max_size = _max_row_size(spec)
    order = list(order)
    varying = dependents(order, [spec.index, *spec.carries, *spec.xs])
    return [
        x
        for x in order
        if x.inputs
        and (
            not x.op.repeatable
            or (x in varying and (not has_batch_rule(x.op) or x.size > max_size))
        )
    ]


def _for_all_steps(
    spec: LoopSpec, outputs: Sequence[Node], stored: dict[Node, Node] | None = None
) -> list[Node]:
    """Nodes of the body as outer arrays with a row for each step."""
    length = known_length(spec.steps.bound)
    by_step = {spec.index: Cast(INT, weak=True)(arange(length)), **spec.xs, **(stored or {})}
    given = {x: Batched(outer, False) for x, outer in spec.consts.items()}
    given |= {x: Batched(outer) for x, outer in by_step.items()}
    return [batched.full(length) for batched in batch(outputs, given, length)]


def _where_visited(spec: LoopSpec, rows: Node) -> Node:
    visited = spec.steps.visited_mask(rows.ndim - 1)
    return rows if visited is None else masked(visited, rows)


def _recurrence(spec: LoopSpec) -> set[Node]:
    """The states, and what is computed from them on the way to their next values."""
    order = toposort(carry.update for carry in spec.carries.values())
    return {x for x in dependents(order, spec.carries) if not x.type.parts}


def _accumulators(spec: LoopSpec) -> dict[Node, list[Node]]:
    """The terms added to each state that serves only to add them up."""
    used_by, outputs = users(toposort(spec.outputs)), [id(x) for x in spec.outputs]
    found = {}
    for state, carry in spec.carries.items():
        node, terms = state, []
        while len(used_by[node]) == 1 and id(node) not in outputs:
            (total,) = used_by[node]
            first, last = total.inputs[0], total.inputs[-1]
            if total.op is not add and not (total.op is subtract and first is node):
                break
            if total.shape != state.shape:
                break
            term = last if first is node else first
            terms += _movable_terms(broadcast_to(term if total.op is add else -term, state.shape))
            node = total
        is_private = not used_by[node] and outputs.count(id(node)) == 1
        if terms and node is carry.update and is_private and state.type.is_inexact:
            found[state] = terms
    return found


def _movable_terms(total: Node) -> list[Node]:
    """Split a sum into its products and indexed updates, so that each can leave the loop."""
    if total.op is add and any(isinstance(x.op, Contract) for x in total.inputs):
        return [t for x in total.inputs for t in _movable_terms(broadcast_to(x, total.shape))]
    updates = []
    while isinstance(total.op, Update) and total.op.adds and not _adds_to_zeros(total):
        updates.append(total.op(zeros_like(total), *total.inputs[1:]))
        total = total.inputs[0]
    return [total, *updates]


def _pays_to_sink(spec: LoopSpec, outputs: Sequence[Node], inside: set[Node]) -> bool:
    order = toposort(outputs, stop=inside.__contains__)
    varying = dependents(order, [spec.index, *inside, *spec.xs])
    if not any(x.op.costly and x not in inside and x in varying for x in order):
        return False
    # A product that is summed at once is never held for all steps.
    summed = {x for x in outputs if isinstance(x.op, Contract) and x not in set(spec.ys)}
    stored = sum(x.size for x in order if x in inside)
    if stored > _max_row_size(spec):
        return False
    immovable = set(_immovable_nodes(spec, toposort(outputs))).intersection(order) - inside
    return all(
        x in summed and dependents(order, inside | {*spec.xs}) >= {*x.inputs} for x in immovable
    )


def _after_loop(
    spec: LoopSpec, outputs: Sequence[Node], inside: set[Node]
) -> tuple[Results, list[Node]]:
    """Run the loop, storing what `outputs` take from `inside`, and compute them afterwards."""
    stored = [x for x in toposort(outputs, stop=inside.__contains__) if x in inside]
    finals, ys, edge = spec.replace(ys=[*spec.ys, *stored]).build()
    rows = _for_all_steps(spec, outputs, dict(zip(stored, ys[len(spec.ys) :])))
    return Results(finals, ys[: len(spec.ys)], edge), rows
