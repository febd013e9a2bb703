"""Rules that take out of a loop what it does not need, or has twice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence

from probgraph.core.control_flow.loop import Loop, LoopSpec, Results
from probgraph.core.graph.leaves import Constant
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import substitute
from probgraph.core.primitives.elementwise import maximum, minimum
from probgraph.core.primitives.identity import Output
from probgraph.core.primitives.shapes import broadcast_to
from probgraph.core.rewrites.rule import before_broadcast, graph_rule, rule


@graph_rule
def drop_unused_loop_outputs(outputs: Sequence[Node]) -> Mapping[Node, Node]:
    """Drop the ys that nothing reads, and the states that nothing else depends on."""
    read: defaultdict[Node, dict[int, Node]] = defaultdict(dict)
    for node in toposort(outputs):
        if isinstance(node.op, Output) and isinstance(node.inputs[0].op, Loop):
            read[node.inputs[0]][node.op.position] = node
    replacements: dict[Node, Node] = {}
    for node, used in read.items():
        spec = LoopSpec.of(node)
        if spec.until is None and (edge := used.pop(len(node.type.parts) - 1, None)) is not None:
            first, last = spec.steps.start, spec.steps.stop
            replacements[edge] = (
                minimum(first, last) if spec.steps.reverse else maximum(first, last)
            )
        kept = [i for i in range(len(spec.ys)) if len(spec.carries) + i in used]
        smaller = spec.replace(ys=[spec.ys[i] for i in kept])
        states = _needed_states(smaller, [x for i, x in enumerate(spec.carries) if i in used])
        if len(kept) < len(spec.ys) or len(states) < len(spec.carries):
            carries = {x: carry for x, carry in spec.carries.items() if x in states}
            finals, ys, edge = smaller.replace(carries=carries).build()
            stacked = dict(zip(kept, ys))
            new = [*map(finals.get, spec.carries), *map(stacked.get, range(len(spec.ys))), edge]
            replacements |= {old: x for i, old in used.items() if (x := new[i]) is not None}
    return replacements


def _needed_states(spec: LoopSpec, read: Iterable[Node]) -> set[Node]:
    seen: set[Node] = set()
    roots = [*read, *spec.outputs[len(spec.carries) :]]
    while roots:
        found = [x for x in toposort(roots, stop=seen.__contains__) if x not in seen]
        seen.update(found)
        roots = [spec.carries[x].update for x in found if x in spec.carries]
    return seen & spec.carries.keys()


@rule(Loop)
def drop_unused_loop_inputs(node: Node) -> Node | None:
    """Drop the consts and sequences that the body does not read."""
    spec = LoopSpec.of(node)
    used = set(toposort(spec.outputs))
    unused = {*spec.consts, *spec.xs} - used
    return _drop_inputs(spec, unused).build().as_node() if unused else None


def _drop_inputs(spec: LoopSpec, dropped: Container[Node]) -> LoopSpec:
    consts, xs = ({x: g[x] for x in g if x not in dropped} for g in (spec.consts, spec.xs))
    return spec.replace(consts=consts, xs=xs)


@rule(Loop)
def inline_loop_constants(node: Node) -> Node | None:
    """Put inputs that are one number, however often repeated, into the body."""
    spec = LoopSpec.of(node)
    inlined = {}
    for x, outer in (spec.consts | spec.xs).items():
        value = before_broadcast(outer)
        if isinstance(value.op, Constant) and value.ndim == 0 and outer.type.is_static:
            inlined[x] = broadcast_to(value, x.shape)
    return _drop_inputs(spec.substitute(inlined), inlined).build().as_node() if inlined else None


@rule(Loop)
def merge_duplicate_loop_inputs(node: Node) -> Node | None:
    """Pass a const or a sequence once."""
    spec = LoopSpec.of(node)
    merged = _with_distinct_inputs(spec)
    return None if merged is spec else merged.build().as_node()


def _with_distinct_inputs(spec: LoopSpec) -> LoopSpec:
    """The same loop with each const and each sequence passed once."""
    same = _duplicates(spec.consts) | _duplicates(spec.xs)
    return _drop_inputs(spec.substitute(same), same) if same else spec


@rule(Loop)
def merge_equal_loop_outputs(node: Node) -> Node | None:
    """Compute once the states that start and change alike, and stack equal ys once."""
    spec = LoopSpec.of(node)
    same = _equal_states(spec)
    if not same and len(set(spec.ys)) == len(spec.ys):
        return None
    spec = spec.substitute(same)
    ys = list(dict.fromkeys(spec.ys))
    carries = {x: carry for x, carry in spec.carries.items() if x not in same}
    finals, stacked, edge = spec.replace(carries=carries, ys=ys).build()
    history = dict(zip(ys, stacked))
    states = {x: finals[same.get(x, x)] for x in spec.carries}
    return Results(states, [history[y] for y in spec.ys], edge).as_node()


def _equal_states(spec: LoopSpec) -> dict[Node, Node]:
    """For each state that always equals an earlier one, that one.

    By induction: suppose that all states with the same start are equal, and separate those whose
    next values then differ, until none do.
    """
    same = _duplicates({x: carry.init for x, carry in spec.carries.items()})
    while same:
        updates = substitute([carry.update for carry in spec.carries.values()], same)
        refined = _duplicates(
            {x: (id(same.get(x, x)), id(y)) for x, y in zip(spec.carries, updates)}
        )
        if len(refined) == len(same):
            break
        same = refined
    return same


def _duplicates(keys: Mapping[Node, Hashable]) -> dict[Node, Node]:
    """For each node whose key came before, the first node with that key."""
    first: dict[Hashable, Node] = {}
    return {x: other for x, key in keys.items() if (other := first.setdefault(key, x)) is not x}


@graph_rule
def merge_loops(outputs: Sequence[Node]) -> Mapping[Node, Node]:
    """Run as one the independent loops that take the same steps."""
    # Loops with equally long chains of loops above them cannot depend on each other.
    depth: dict[Node, int] = {}
    groups: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in toposort(outputs):
        depth[node] = max((depth[x] for x in node.inputs), default=0) + isinstance(node.op, Loop)
        if isinstance(node.op, Loop):
            groups[depth[node], node.op.stops, LoopSpec.of(node).steps.key].append(node)
    replacements: dict[Node, Node] = {}
    for group in groups.values():
        for i, first in enumerate(group):
            if first not in replacements:
                rest = [node for node in group[i + 1 :] if node not in replacements]
                replacements |= _merge([first, *(n for n in rest if _stop_together(first, n))])
    return replacements


def _join(nodes: Sequence[Node]) -> tuple[LoopSpec, list[LoopSpec]]:
    """One loop with the work of all, and the parts that it is made of."""
    first = LoopSpec.of(nodes[0])
    parts = [first, *(LoopSpec.of(node).with_fresh_arguments(first.index) for node in nodes[1:])]
    joined = first.replace(
        consts={x: outer for part in parts for x, outer in part.consts.items()},
        carries={x: carry for part in parts for x, carry in part.carries.items()},
        xs={x: outer for part in parts for x, outer in part.xs.items()},
        ys=[y for part in parts for y in part.ys],
    )
    return joined, parts


def _stop_together(first: Node, second: Node) -> bool:
    if LoopSpec.of(first).until is None:
        return True
    joined, parts = _join([first, second])
    joined = _with_distinct_inputs(joined.replace(ys=[parts[1].until]))
    joined = joined.substitute(_equal_states(joined))
    return joined.ys[0] is joined.until


def _merge(nodes: Sequence[Node]) -> dict[Node, Node]:
    if len(nodes) == 1:
        return {}
    joined, parts = _join(nodes)
    finals, ys, edge = joined.build()
    stacked = iter(ys)
    return {
        node: Results(
            {x: finals[x] for x in part.carries}, [next(stacked) for _ in part.ys], edge
        ).as_node()
        for node, part in zip(nodes, parts)
        if node is not edge.inputs[0]  # the others added nothing to it
    }
