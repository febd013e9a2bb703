"""The state before each step of a loop whose outputs are known. A lag needs no loop for that."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from probgraph import core as pg
from probgraph.core.batching.driver import Lanes, batch
from probgraph.core.graph import dependents, evaluate
from probgraph.core.loops.spec import LoopSpec
from probgraph.core.node import Node, toposort
from probgraph.core.ops.casting import Cast
from probgraph.core.ops.identity import Identity
from probgraph.core.ops.indexing import Index, Update
from probgraph.core.ops.shapes import Concatenate, Dim, Reshape

Rows = dict[Node, Lanes]

_COPIES = (Index, Update, Concatenate, Reshape, Cast, Identity)


def reads(outputs: Sequence[Node]) -> list[Node]:
    """The outputs, and the ancestors whose values (not just their shapes) they depend on."""
    return toposort(outputs, stop=lambda node: isinstance(node.op, Dim))


def histories(spec: LoopSpec, needed: Collection[Node]) -> Rows:
    """Each argument of the body across the steps. A state that is not needed keeps its start."""
    rows = {spec.index: Lanes(Cast(spec.index.dtype, weak=True)(pg.arange(spec.steps.bound)))}
    rows |= {x: Lanes(outer, False) for x, outer in spec.consts.items()}
    rows |= {x: Lanes(carry.init, False) for x, carry in spec.carries.items()}
    rows |= {x: Lanes(outer) for x, outer in spec.xs.items()}
    left = {x: carry for x, carry in spec.carries.items() if x in needed}
    progress = True
    while progress:
        progress = False
        for x, carry in list(left.items()):
            is_ready = (left.keys() - {x}).isdisjoint(reads([carry.update]))
            if is_ready and (history := _lagged(x, spec, rows)) is not None:
                rows[x], progress = Lanes(history), True
                del left[x]
    if left:  # the loop finds these states alone, and the density is computed outside it
        used = set(toposort(carry.update for carry in left.values())) - {spec.index, *left}
        others = {x: lanes for x, lanes in rows.items() if x in used}
        consts, xs = (
            {x: y.node for x, y in others.items() if y.batched is b} for b in (False, True)
        )
        ran = spec.replace(consts=consts, carries=left, xs=xs, ys=list(left)).build()
        rows |= dict(zip(left, map(Lanes, ran.ys)))
    return rows


def _lagged(x: Node, spec: LoopSpec, rows: Rows) -> Node | None:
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
            history = Lanes(pg.concatenate([after, init[None]])[1:])
        else:
            history = Lanes(pg.concatenate([init[None], after])[:-1])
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
