"""The forward algorithm of a hidden Markov model, moved out of log space where that is safe."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from probgraph import core as pg
from probgraph.core.control_flow.cond import choose
from probgraph.core.control_flow.loop import Carry, Loop, LoopSpec
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, known_length, substitute
from probgraph.core.primitives.identity import Output, results
from probgraph.core.primitives.indexing import Index, Span
from probgraph.core.primitives.reductions import Logsumexp
from probgraph.core.primitives.shapes import Reshape
from probgraph.core.rewrites.rule import addends, graph_rule

# If no transition is this much less likely than another, in logs, what underflows in one step is
# below 1e-170 of what every state gets from the likeliest. Otherwise log space is kept.
MAX_LOG_RANGE = 300.0
# With fewer exponentials in all, compiling both forms takes longer than the scaled one saves.
MIN_EXPONENTIALS = 2000


@graph_rule
def scale_forward_recursion(outputs: Sequence[Node]) -> Mapping[Node, Node]:
    """Run a' = logsumexp(a[:, None] + moves, 0) + e as products with a running scale."""
    replacements = {}
    for node in toposort(outputs):
        is_total = isinstance(node.op, Logsumexp) and not node.ndim
        if not (is_total and isinstance(node.inputs[0].op, Output)):
            continue
        (loop,) = node.inputs[0].inputs
        has_one_state = isinstance(loop.op, Loop) and loop.op.n_carry == 1
        is_plain = has_one_state and len(loop.type.parts) == 2 and not loop.op.stops
        if is_plain and (found := _scale_if_safe(loop)) is not None:
            replacements[node] = found
    return replacements


def _hmm_parts(spec: LoopSpec) -> tuple[Node, Node] | None:
    """The log transition matrix (from, to) and the log emissions, if the loop has that form."""
    ((state, carry),) = spec.carries.items()
    order = toposort([carry.update])
    on_state, by_step = dependents(order, [state]), dependents(order, [spec.index, *spec.xs])
    mixed = [x for x in addends(carry.update) if x in on_state]
    if state.ndim != 1 or len(mixed) != 1 or not isinstance(mixed[0].op, Logsumexp):
        return None
    (table,), (count,) = mixed[0].inputs, state.shape
    if count**2 * (known_length(spec.steps.bound) or 0) < MIN_EXPONENTIALS:
        return None
    if table.shape != (count, count) or len(mixed[0].op.axes) != 1:
        return None
    by_rows = mixed[0].op.axes == (0,)
    before = [x for x in addends(table) if x in on_state]
    if len(before) != 1 or not _is_spread(before[0], state, (count, 1) if by_rows else (1, count)):
        return None
    emissions = [x for x in addends(carry.update) if x not in on_state]
    transitions = [pg.zeros((count, count))]
    for x in addends(table):
        turned = pg.atleast_2d(x) if by_rows else pg.atleast_2d(x).T
        if x in on_state:
            continue
        if x not in by_step:
            transitions.append(turned)
        elif turned.shape[0] == 1:
            emissions.append(turned[0])
        else:
            return None
    return functools.reduce(pg.add, transitions), functools.reduce(
        pg.add, emissions, pg.zeros(count)
    )


def _is_spread(x: Node, state: Node, shape: tuple[int, int]) -> bool:
    """Whether `x` is the state with one more axis, of this shape."""
    is_whole = isinstance(x.op, Index) and set(x.op.pattern) == {None, Span(None, None, None)}
    if is_whole or isinstance(x.op, Reshape):
        return x.inputs[0] is state and x.shape == shape
    return x is state and shape[0] == 1


def _scale_if_safe(loop: Node) -> Node | None:
    if (outer := _hmm_parts(spec := LoopSpec.of(loop))) is None:
        return None
    (transitions,) = substitute(outer[:1], spec.consts)
    is_safe = pg.max(transitions) - pg.min(transitions) < MAX_LOG_RANGE
    inner = {x: placeholder(x.type) for x in loop.inputs if x.ndim or not x.is_constant}
    copy = loop.op(*(inner.get(x, x) for x in loop.inputs))
    # The sum is spelled another way here, or this rule would apply to it again.
    in_logs = pg.logsumexp(results(copy)[0][None])
    arguments = {new: old for old, new in inner.items()}
    return choose(is_safe, arguments, [[_scaled_forward(LoopSpec.of(copy))], [in_logs]])[0]


def _scaled_forward(spec: LoopSpec) -> Node:
    parts = _hmm_parts(spec)
    assert parts is not None
    transitions, emissions = parts
    ((state, carry),) = spec.carries.items()
    total = placeholder(state.type.with_shape(()))
    # Any shift gives the same sum, so none needs a gradient.
    best_transition, best_emission = (pg.stop_gradient(pg.max(x)) for x in (transitions, emissions))
    best_emission = pg.where(pg.isfinite(best_emission), best_emission, 0)
    probabilities = pg.exp(transitions - best_transition)
    weights = pg.sum(state[:, None] * probabilities, 0) * pg.exp(emissions - best_emission)
    mass, start = pg.sum(weights), pg.logsumexp(carry.init)
    # A series that is impossible has a log likelihood of -inf, and not NaN.
    first = pg.exp(carry.init - pg.where(start == -math.inf, 0, start))
    carries = {
        state: Carry(first, weights / pg.where(mass == 0, 1, mass)),
        total: Carry(start, total + (pg.log(mass) + best_transition + best_emission)),
    }
    return spec.replace(carries=carries).build().finals[total]
