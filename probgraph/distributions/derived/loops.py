"""Scores of the histories of loops that draw, and of conditional branches that do."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.control_flow.batching import batch
from probgraph.core.control_flow.cond import Cond
from probgraph.core.control_flow.loop import INDEX, Carry, Loop, LoopSpec
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Batched, Node, toposort
from probgraph.core.graph.sizes import Dim
from probgraph.core.graph.traversal import dependents, evaluate
from probgraph.core.graph.types import Type
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.identity import Identity, Output
from probgraph.core.primitives.indexing import Index, Update
from probgraph.core.primitives.shapes import Concatenate, Reshape
from probgraph.distributions.derived import switches
from probgraph.distributions.derived.derivation import (
    Derivation,
    Kind,
    Rerun,
    Score,
    makes_noise,
    not_derivable,
    rule,
    spread_over_entries,
)


@rule.register
def _(op: Output, node: Node, value: Node, state: Derivation) -> Score:
    (source,) = node.inputs
    if isinstance(source.op, Cond):
        condition, *operands = source.inputs
        a, b = (body(*operands)[op.position] for body in source.op.bodies)
        score = state.score(pg.where(condition, a, b), value)
        state.mark_counted(source, [source])
        return score
    if not isinstance(source.op, Loop):
        raise not_derivable(source, "no rule leads from its value back to the draws")
    return _score_history(node, value, state)


def _score_history(node: Node, value: Node, state: Derivation) -> Score:
    """Score one step given its state, work out every state from the value, and map over steps."""
    (loop,) = node.inputs
    spec = LoopSpec.of(loop).with_fresh_arguments(placeholder(INDEX))
    position = node.op.position - len(spec.carries)
    if not 0 <= position < len(spec.ys):
        raise not_derivable(loop, "its last state hides the earlier ones. Score its whole history")
    if spec.until is not None or not spec.steps.is_full:
        raise not_derivable(loop, "its number of steps is found while it runs")
    if state.is_random(
        spec.steps.bound, *spec.consts.values(), *(x.init for x in spec.carries.values())
    ):
        return switches.sum_out(node, value, state, "it depends on a hidden draw from outside")
    state.mark_counted(loop, [loop] if makes_noise(loop) else [])

    external_draws = frozenset(x for x, rows in spec.xs.items() if state.is_random(rows))
    inner, y = Derivation(external_draws=external_draws), spec.ys[position]
    if not inner.is_random(y):
        raise not_derivable(
            loop, "this output makes no draw of its own. Return what the step draws"
        )
    row = placeholder(Type(y.type.shape, value.dtype, value.type.weak))
    step = inner.score(y, row)
    used = [x for x in spec.xs if x in external_draws and x in inner.counted]
    if not inner.known.keys() >= set(used):
        raise not_derivable(loop, "its output does not settle the draws that it takes as sequences")

    outputs = [step.terms, pg.broadcast_to(step.atoms, row.shape), *(inner.known[x] for x in used)]
    needed = _needed_states(loop, outputs, spec, inner)
    settled = spec.replace(
        consts={x: state.resolve(outer) for x, outer in spec.consts.items()},
        carries={
            x: Carry(state.resolve(carry.init), inner.resolve(carry.update) if x in needed else x)
            for x, carry in spec.carries.items()
        },
        xs={x: state.resolve(rows) for x, rows in spec.xs.items()} | {row: value},
    )
    batched = histories(settled, needed)

    def over_steps(nodes: Sequence[Node]) -> list[Node]:
        return [x.full(value.shape[0]) for x in batch(nodes, batched, value.shape[0])]

    terms, atoms, *drawn = over_steps(outputs)
    for x, rows in zip(used, drawn):
        score = state.score(spec.xs[x], rows)
        if score.kind is not Kind.CONTINUOUS:
            raise not_derivable(loop, "a draw that it takes as a sequence must be continuous")
        terms += spread_over_entries(pg.sum(score.terms, range(1, rows.ndim)), value)

    state.replay.need_whole(value, range(1, value.ndim))
    state.replay.need_prefix(pg.flip(value, 0) if spec.steps.reverse else value, 0)
    state.replay.loops[node] = Rerun(
        spec.replace(xs=spec.xs | {row: value}), position, inner.replay
    )

    # A bound that moves with the state is no bound on the whole history.
    moving = {*spec.carries, *external_draws, row}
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
            raise not_derivable(loop, "one of its states depends on a draw that this output hides")
        outputs = [inner.resolve(x) for x in updates]
    return needed


Rows = dict[Node, Batched]

_COPIES = (Index, Update, Concatenate, Reshape, Cast, Identity)


def reads(outputs: Sequence[Node]) -> list[Node]:
    """The outputs, and the ancestors whose values (not just their shapes) they depend on."""
    return toposort(outputs, stop=lambda node: isinstance(node.op, Dim))


def histories(spec: LoopSpec, needed: Collection[Node]) -> Rows:
    """Each argument of the body across the steps. A state that is not needed keeps its start."""
    rows = {spec.index: Batched(Cast(spec.index.dtype, weak=True)(pg.arange(spec.steps.bound)))}
    rows |= {x: Batched(outer, False) for x, outer in spec.consts.items()}
    rows |= {x: Batched(carry.init, False) for x, carry in spec.carries.items()}
    rows |= {x: Batched(outer) for x, outer in spec.xs.items()}
    left = {x: carry for x, carry in spec.carries.items() if x in needed}
    progress = True
    while progress:
        progress = False
        for x, carry in list(left.items()):
            is_ready = (left.keys() - {x}).isdisjoint(reads([carry.update]))
            if is_ready and (history := _lag_history(x, spec, rows)) is not None:
                rows[x], progress = Batched(history), True
                del left[x]
    if left:  # the loop finds these states alone, and the density is computed outside it
        used = set(toposort(carry.update for carry in left.values())) - {spec.index, *left}
        others = {x: batched for x, batched in rows.items() if x in used}
        consts, xs = (
            {x: y.node for x, y in others.items() if y.batched is b} for b in (False, True)
        )
        ran = spec.replace(consts=consts, carries=left, xs=xs, ys=list(left)).build()
        rows |= dict(zip(left, map(Batched, ran.ys)))
    return rows


def _lag_history(x: Node, spec: LoopSpec, rows: Rows) -> Node | None:
    """The history of a state that only remembers the last few of some known values."""
    (init, update), length = spec.carries[x], spec.steps.bound
    if (written := _ring_write(x, spec)) is not None:
        depth = x.shape[0]
        series = pg.concatenate([init, batch([written], rows, length)[0].full(length)])
        t = pg.arange(length)[:, None]
        return series[t + (pg.arange(depth) - t) % depth]
    if (memory := _memory(x, update)) is None:
        return None
    history = rows[x]
    for _ in range(memory):  # each pass makes one more step of the past right
        after = batch([update], rows | {x: history}, length)[0].full(length)
        if spec.steps.reverse:
            history = Batched(pg.concatenate([after, init[None]])[1:])
        else:
            history = Batched(pg.concatenate([init[None], after])[:-1])
    return history.node


def _memory(x: Node, update: Node) -> int | None:
    """After how many steps the state has forgotten its start, if its entries are only shifted."""
    order = reads([update])
    carried = dependents([node for node in order if not isinstance(node.op, Dim)], [x])
    if update not in carried:
        return 1
    blanks: dict[Node, np.ndarray] = {}
    for node in carried - {x}:
        arrays = (
            len(node.inputs)
            if isinstance(node.op, Concatenate)
            else 1 + isinstance(node.op, Update)
        )
        is_fixed = node.type.is_static and all(each.is_constant for each in node.inputs[arrays:])
        if not isinstance(node.op, _COPIES) or not is_fixed or not x.type.is_static:
            return None
        blanks |= {y: np.zeros(y.shape, y.dtype) for y in node.inputs[:arrays] if y not in carried}
    remains = np.ones(x.shape, x.dtype)
    for memory in range(1, x.size + 1):
        (remains,) = evaluate([update], blanks | {x: remains})
        if not remains.any():
            return memory
    return None


def _ring_write(x: Node, spec: LoopSpec) -> Node | None:
    """What step t writes to the row t % depth, if the state is a ring buffer as deep taps make."""
    update = spec.carries[x].update
    if (
        not isinstance(update.op, Update)
        or spec.steps.reverse
        or not x.ndim
        or x.type.shape[0] is None
    ):
        return None
    written = update.inputs[1]
    is_ring = (
        len(update.inputs) == 3 and written.ndim == x.ndim - 1 and x not in set(reads([written]))
    )
    return written if is_ring and update is x.at[spec.index % x.shape[0]].set(written) else None
