"""The logarithm of a formula made of exponentials and distribution functions, without forming it.

Each such formula is read as offset + scale * exp(log). So `ndtr(x)`, `0.5 * (1 + erf(x / √2))` and
`1 - ndtr(-x)` all come to `log_ndtr(x)`, which is exact where the probability rounds to 0 or 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph.core.control_flow.cumulative import Cumprod, Cumsum, Prod
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import known_value
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.elementwise import (
    GUARD,
    SELECT,
    add,
    divide,
    exp,
    expm1,
    log,
    logaddexp,
    multiply,
    negative,
    sigmoid,
    sqrt,
    square,
    subtract,
    tanh,
    where,
)
from probgraph.core.primitives.identity import Annotation, Require
from probgraph.core.primitives.indexing import Index, Update
from probgraph.core.primitives.shapes import BroadcastTo, Concatenate, Reshape, Transpose
from probgraph.core.primitives.special import (
    erf,
    erfc,
    if_possible,
    log1mexp,
    log_cloglog,
    log_expit,
    log_ndtr,
    softplus,
)
from probgraph.core.rewrites.rule import before_broadcast, number, operand, strip_labels

_ROOT_TWO = math.sqrt(2)


class Form(NamedTuple):
    """offset + scale * u, where `log` is log u.

    Attributes:
        signed: Whether u may be negative, as a difference may. `log` is NaN there.
    """

    log: Node
    scale: float = 1.0
    offset: float = 0.0
    signed: bool = False


class _Complement(NamedTuple):
    """log(1 - p) for some log p, and whether p is certain to be at most 1."""

    log: Node
    bounded: bool = True


def log_of(x: Node, signed: bool = False) -> Node | None:
    """log(x) computed in log space, or None. Unless `signed`, x must never be negative."""
    form = _unscale(_form_of(x))
    return None if form is None or (form.signed and not signed) else form.log


def log_of_weight(x: Node) -> Node | None:
    """log(x) if x is a constant that is not negative, and None for any other."""
    value = known_value(before_broadcast(x)) if x.dtype.kind == "f" else None
    return log(x) if value is not None and np.all(value >= 0) else None


def copied_operands(node: Node) -> range:
    """The positions of the operands whose entries the node only selects or rearranges."""
    op = node.op
    if isinstance(op, Annotation | Require | Index | BroadcastTo | Reshape | Transpose):
        return range(1)
    if isinstance(op, Cast):
        return range(node.dtype.kind == node.inputs[0].dtype.kind)
    if isinstance(op, Concatenate):
        return range(len(node.inputs))
    if isinstance(op, Update) and not op.adds:
        return range(2)
    return range(1, 3) if op in (SELECT, GUARD) else range(0)


def with_copied(node: Node, operands: Sequence[Node]) -> Node:
    """The same selection or rearrangement of other operands."""
    if isinstance(node.op, Annotation):
        return operands[0]
    places = copied_operands(node)
    return node.op(*node.inputs[: places.start], *operands, *node.inputs[places.stop :])


def _cached_fact(
    x: Node, name: str, reads: Callable[[Node], Any], find: Callable[[Node], Any]
) -> Any:
    """`find(x)`, cached in `facts` for x and first for each ancestor that `reads` leads to."""
    for node in toposort([x], stop=lambda node: name in node.facts or not reads(node)):
        if name not in node.facts:
            node.facts[name] = find(node) if node.dtype.kind == "f" else None
    return x.facts[name]


# Forms

_LEAVES: dict[object, Callable[[Node], Form]] = {
    exp: Form,
    expm1: lambda x: Form(x, 1, -1),
    sigmoid: lambda x: Form(log_expit(x)),
    tanh: lambda x: Form(log_expit(2 * x), 2, -1),
    erf: lambda x: Form(log_ndtr(_ROOT_TWO * x), 2, -1),
    erfc: lambda x: Form(log_ndtr(-_ROOT_TWO * x), 2),
}
_IN_LOGS: dict[object, Callable[..., Node]] = {
    add: logaddexp,
    multiply: add,
    divide: subtract,
    square: lambda x: 2 * x,
    sqrt: lambda x: 0.5 * x,
}


def _form_of(x: Node) -> Form | None:
    return _cached_fact(x, "log form", _terms, _find_form)


def _terms(node: Node) -> Sequence[Node]:
    """The operands from whose forms that of the node may follow."""
    op = node.op
    if op in _IN_LOGS or op in (subtract, negative):
        return node.inputs
    if isinstance(op, reductions.Sum | Prod | Cumprod):
        return node.inputs
    return [node.inputs[i] for i in copied_operands(node)]


def _find_form(node: Node) -> Form | None:
    if node.op in _LEAVES:
        return _LEAVES[node.op](node.inputs[0])
    terms = _terms(node)
    forms = [term.facts["log form"] for term in terms]
    if not any(forms):
        return None
    if copied_operands(node):
        return _copy_form(node, terms, forms)
    if node.op is negative and (inner := strip_labels(terms[0])).op is subtract:
        return _form_of(inner.inputs[1] - inner.inputs[0])
    if (affine := _affine(node, forms)) is not None:
        return affine
    if node.op is subtract:
        return _difference(terms, forms)
    if node.op is divide and (shares := _share_of_sum(node, _unscale(forms[0]))) is not None:
        return shares
    parts = [part for term, form in zip(terms, forms) if (part := _unscale_or_weight(term, form))]
    signed = sum(part.signed for part in parts)
    # One factor may be negative, since the whole is then negative too.
    if len(parts) < len(terms) or signed > (node.op in (multiply, divide)):
        return None
    logs = [part.log for part in parts]
    if node.op in _IN_LOGS:
        return Form(_IN_LOGS[node.op](*logs), signed=bool(signed))
    if isinstance(node.op, Cumprod):
        return Form(Cumsum(node.op.axis)(*logs))
    reduce = reductions.sum if isinstance(node.op, Prod) else reductions.logsumexp
    return Form(reduce(logs[0], node.op.axes))


def _copy_form(node: Node, terms: Sequence[Node], forms: Sequence[Form | None]) -> Form | None:
    if len(forms) == 1 and (form := forms[0]) is not None:
        # An entry that is left out may be zero or negative, and must not spoil the gradient.
        is_risky = form.signed and isinstance(node.op, Index)
        return form._replace(
            log=with_copied(node, [if_possible(form.log) if is_risky else form.log])
        )
    found = list(map(_unscale_or_weight, terms, forms))
    if node.op in (SELECT, GUARD):
        if not any(map(_unscale, forms)):
            return None
        logs = [log(term) if part is None else part.log for term, part in zip(terms, found)]
        chosen = with_copied(node, logs)
        # Only a choice among link functions counts as unsigned, so that other ratios are kept.
        rest = _complement_of(chosen) if all(part and not part.signed for part in found) else None
        return Form(chosen, signed=rest is None or not rest.bounded)
    if len(parts := list(filter(None, found))) < len(terms):
        return None
    return Form(with_copied(node, [x.log for x in parts]), signed=any(x.signed for x in parts))


def _affine(node: Node, forms: Sequence[Form | None]) -> Form | None:
    """The form of a sum or a product of one form and a number."""
    first = forms[0] is not None
    form = forms[not first]
    c: Any = number(node.inputs[first]) if len(forms) == 2 else None
    if node.op is negative:
        factor, shift = -1.0, 0.0
    elif c is None:
        return None
    elif node.op is multiply or (node.op is divide and first and c):
        factor, shift = c if node.op is multiply else 1 / c, 0.0
    elif node.op in (add, subtract):
        factor, shift = (1.0, c) if node.op is add else (1.0, -c) if first else (-1.0, c)
    else:
        return None
    assert form is not None
    scale, offset = factor * form.scale, factor * form.offset + shift
    is_exact = 1e-30 < abs(scale) < 1e30 and (not offset or 1e-30 < abs(offset) < 1e30)
    return form._replace(scale=scale, offset=offset) if is_exact or node.op is negative else None


def _unscale(form: Form | None) -> Form | None:
    """The same value with a scale of 1 and no offset, if that can be done accurately."""
    if form is None:
        return None
    log_u, scale, offset, signed = form
    if scale > 0 and not offset:
        return Form(_times(scale, log_u), signed=signed)
    if signed or offset <= 0:
        return None
    if scale > 0:
        return Form(logaddexp(math.log(offset), _times(scale, log_u)))
    # The logarithm of a sum is no more exact near 0 than the sum is near 1.
    is_sum = log_u.op is logaddexp or isinstance(log_u.op, reductions.Logsumexp)
    if is_sum or not math.isclose(offset, -scale, rel_tol=4e-16):
        return None
    rest = _complement_of(log_u) or _Complement(log1mexp(log_u), bounded=False)
    return Form(_times(offset, rest.log), signed=not rest.bounded)


def _unscale_or_weight(term: Node, form: Form | None) -> Form | None:
    if (plain := _unscale(form)) is not None:
        return plain
    return None if (known := log_of_weight(term)) is None else Form(known)


def _times(factor: float, log_x: Node) -> Node:
    return log_x if factor == 1 else math.log(factor) + log_x


def _difference(terms: Sequence[Node], forms: Sequence[Form | None]) -> Form | None:
    """a - b. For two probabilities near 1 it is (1 - b) - (1 - a), from their other tails."""
    a, b = forms
    if a is None or b is None or (a.scale, a.offset) != (b.scale, b.offset):
        a, b = map(_unscale_or_weight, terms, forms)
    if a is None or b is None or a.signed or b.signed:
        return None
    larger, smaller = (a.log, b.log) if a.scale > 0 else (b.log, a.log)
    if _complement_of(larger) or _complement_of(smaller):
        is_high = (smaller > math.log(0.5)) & (larger <= 0)
        larger, smaller = (
            where(is_high, _log_complement(smaller), larger),
            where(is_high, _log_complement(larger), smaller),
        )
    gap = where(smaller == -math.inf, -math.inf, smaller - larger)
    found = larger + log1mexp(gap)
    if a.offset == -a.scale / 2:  # near 0, erf and tanh have more digits than their forms
        size, direct = abs(terms[0]) + abs(terms[1]), terms[0] - terms[1]
        found = where((size < 0.5) & (direct > 0), log(abs(direct / a.scale)), found)
    return Form(found, abs(a.scale), signed=True)


def _share_of_sum(ratio: Node, form: Form | None) -> Form | None:
    """x / sum(x) where x is a difference. It is positive if all of x is negative, too."""
    x, total = ratio.inputs
    inner = strip_labels(total.inputs[0] if isinstance(total.op, Reshape | Index) else total)
    is_own_sum = isinstance(inner.op, reductions.Sum) and strip_labels(
        inner.inputs[0]
    ) is strip_labels(x)
    if form is None or not form.signed or not is_own_sum:
        return None
    return Form(where(total > 0, form.log - log(total), log(-x) - log(-total)), signed=True)


# Complements


def _log_complement(log_p: Node) -> Node:
    """log(1 - p) from log p. For a distribution function it is the other tail."""
    found = _complement_of(log_p)
    return log1mexp(log_p) if found is None else found.log


def _complement_of(log_p: Node) -> _Complement | None:
    return _cached_fact(log_p, "complement", copied_operands, _find_complement)


def _find_complement(node: Node) -> _Complement | None:
    if node.op is log_ndtr:
        return _Complement(log_ndtr(-node.inputs[0]))
    if node.op is log_cloglog:
        return _Complement(-exp(node.inputs[0]))
    if node.op is log1mexp:
        return _Complement(node.inputs[0])
    if node.op is negative and (x := operand(node.inputs[0], softplus)) is not None:
        return _Complement(log_expit(x))
    if node.op in (negative, multiply, divide):
        log_hazard = _log_of_negation(node)
        return None if log_hazard is None else _Complement(log_cloglog(log_hazard))
    terms = [node.inputs[i] for i in copied_operands(node)]
    found = [term.facts["complement"] for term in terms]
    if not any(found):
        return None
    parts = [
        own or _Complement(log1mexp(term), _is_never_positive(term))
        for term, own in zip(terms, found)
    ]
    return _Complement(with_copied(node, [x.log for x in parts]), all(x.bounded for x in parts))


def _log_of_negation(x: Node) -> Node | None:
    """log(-x), if x is minus an exponential, which may have a constant factor such as a time."""
    if x.op is negative:
        return log_of(x.inputs[0])
    for sign, other in (x.inputs, x.inputs[::-1]):
        flipped = operand(sign, negative)
        flipped = -sign if flipped is None and sign.is_constant else flipped
        if flipped is not None:
            return log_of(x.op(*((flipped, other) if sign is x.inputs[0] else (other, flipped))))
    return None


def _is_never_positive(x: Node) -> bool:
    value = known_value(x)
    return value is not None and not np.any(value > 0)
