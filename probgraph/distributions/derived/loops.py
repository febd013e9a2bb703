"""The scores of the histories of loops whose steps draw, and of branches that do."""

from __future__ import annotations

from collections.abc import Sequence

from probgraph import core as pg
from probgraph.core.batching.driver import batch
from probgraph.core.branching import Cond
from probgraph.core.leaves import placeholder
from probgraph.core.loops.op import INDEX, Loop
from probgraph.core.loops.spec import Carry, LoopSpec
from probgraph.core.node import Node
from probgraph.core.ops.identity import Output
from probgraph.core.types import Type
from probgraph.distributions.derived import switches
from probgraph.distributions.derived.derivation import (
    Derivation,
    Kind,
    Score,
    draws,
    refusal,
    rule,
    spread,
)
from probgraph.distributions.derived.histories import histories, reads
from probgraph.distributions.derived.replay import Rerun


@rule.register
def _(op: Output, node: Node, value: Node, state: Derivation) -> Score:
    (source,) = node.inputs
    if isinstance(source.op, Cond):
        condition, *operands = source.inputs
        a, b = (body(*operands)[op.position] for body in source.op.bodies)
        score = state.score(pg.where(condition, a, b), value)
        state.spend(source, [source])
        return score
    if not isinstance(source.op, Loop):
        raise refusal(source, "no rule leads from its value back to the draws")
    return _history(node, value, state)


def _history(node: Node, value: Node, state: Derivation) -> Score:
    """Score one step given its state, work out every state from the value, and map over steps."""
    (loop,) = node.inputs
    spec = LoopSpec.of(loop).renamed(placeholder(INDEX))
    position = node.op.position - len(spec.carries)
    if not 0 <= position < len(spec.ys):
        raise refusal(loop, "its last state hides the earlier ones. Score its whole history")
    if spec.until is not None or not spec.steps.is_full:
        raise refusal(loop, "its number of steps is found while it runs")
    if state.is_random(
        spec.steps.bound, *spec.consts.values(), *(x.init for x in spec.carries.values())
    ):
        return switches.sum_out(node, value, state, "it depends on a hidden draw from outside")
    state.spend(loop, [loop] if draws(loop) else [])

    inflows = frozenset(x for x, rows in spec.xs.items() if state.is_random(rows))
    inner, y = Derivation(inflows=inflows), spec.ys[position]
    if not inner.is_random(y):
        raise refusal(loop, "this output makes no draw of its own. Return what the step draws")
    row = placeholder(Type(y.type.shape, value.dtype, value.type.weak))
    step = inner.score(y, row)
    used = [x for x in spec.xs if x in inflows and x in inner.spent]
    if not inner.known.keys() >= set(used):
        raise refusal(loop, "its output does not settle the draws that it takes as sequences")

    outputs = [step.terms, pg.broadcast_to(step.atoms, row.shape), *(inner.known[x] for x in used)]
    needed = _needed_states(loop, outputs, spec, inner)
    settled = spec.replace(
        consts={x: state.resolved(outer) for x, outer in spec.consts.items()},
        carries={
            x: Carry(state.resolved(carry.init), inner.resolved(carry.update) if x in needed else x)
            for x, carry in spec.carries.items()
        },
        xs={x: state.resolved(rows) for x, rows in spec.xs.items()} | {row: value},
    )
    lanes = histories(settled, needed)

    def over_steps(nodes: Sequence[Node]) -> list[Node]:
        return [x.full(value.shape[0]) for x in batch(nodes, lanes, value.shape[0])]

    terms, atoms, *drawn = over_steps(outputs)
    for x, rows in zip(used, drawn):
        score = state.score(spec.xs[x], rows)
        if score.kind is not Kind.CONTINUOUS:
            raise refusal(loop, "a draw that it takes as a sequence must be continuous")
        terms += spread(pg.sum(score.terms, range(1, rows.ndim)), value)

    state.replay.need_whole(value, range(1, value.ndim))
    state.replay.need_prefix(pg.flip(value, 0) if spec.steps.reverse else value, 0)
    state.replay.loops[node] = Rerun(
        spec.replace(xs=spec.xs | {row: value}), position, inner.replay
    )

    # A bound that moves with the state is no bound on the whole history.
    moving = {*spec.carries, *inflows, row}
    low, high = (
        None
        if x is None or not moving.isdisjoint(reads([x]))
        else x
        if x.is_constant
        else over_steps([pg.broadcast_to(x, row.shape)])[0]
        for x in step.bounds
    )
    return Score(terms, step.kind, atoms, (low, high), node.ndim)


def _needed_states(
    loop: Node, outputs: Sequence[Node], spec: LoopSpec, inner: Derivation
) -> set[Node]:
    """The states that the outputs depend on, now or through later steps."""
    needed: set[Node] = set()
    while new := [x for x in reads(outputs) if x in spec.carries and x not in needed]:
        needed.update(new)
        updates = [spec.carries[x].update for x in new]
        if inner.is_random(*updates):
            raise refusal(loop, "one of its states depends on a draw that this output hides")
        outputs = [inner.resolved(x) for x in updates]
    return needed
