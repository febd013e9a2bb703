"""Rules that replace a formula by an equal one that neither overflows nor cancels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from probgraph.core.graph import known_value
from probgraph.core.node import Node, toposort
from probgraph.core.ops import reductions
from probgraph.core.ops.cumulative import Prod
from probgraph.core.ops.elementwise import (
    abs,
    add,
    divide,
    exp,
    expm1,
    log,
    log1p,
    logaddexp,
    multiply,
    negative,
    sigmoid,
    sign,
    sqrt,
    square,
    subtract,
)
from probgraph.core.ops.identity import Named
from probgraph.core.ops.indexing import Index
from probgraph.core.ops.shapes import BroadcastTo, Reshape, Transpose
from probgraph.core.ops.special_functions import erf, erfc, log1mexp, log_expit, softplus
from probgraph.core.rewrites.rule import Rule, bare, both_orders, number, one_plus, operand, rule

_REARRANGING = Named, Index, BroadcastTo, Reshape, Transpose


def _on_reals(rule: Rule) -> Rule:
    """These identities fail across the branch cuts of the complex plane."""

    @functools.wraps(rule.apply)
    def apply(node: Node) -> Node | None:
        return rule.apply(node) if node.dtype.kind == "f" else None

    return Rule(rule.name, rule.targets, apply)


@rule(subtract)
def complement(node: Node) -> Node | None:
    """exp(x) - 1 -> expm1(x); 1 - sigmoid(x) -> sigmoid(-x); 1 - erf(x) -> erfc(x)."""
    a, b = node.inputs
    if number(b) == 1 and (x := operand(a, exp)) is not None:
        return expm1(x)
    if number(a) != 1:
        return None
    if (x := operand(b, exp)) is not None:
        return -expm1(x)
    if (x := operand(b, sigmoid)) is not None:
        return sigmoid(-x)
    return None if (x := operand(b, erf)) is None else erfc(x)


@rule(log)
def log_near_one(node: Node) -> Node | None:
    """log(1 + x) -> log1p(x); log(1 - x) -> log1p(-x)."""
    inner = bare(node.inputs[0])
    if inner.op is subtract and number(inner.inputs[0]) == 1:
        return log1p(-inner.inputs[1])
    return None if (x := one_plus(inner)) is None else log1p(x)


@rule(log1p)
def log1p_of_exponential(node: Node) -> Node | None:
    """log1p(exp(x)) -> softplus(x); log1p(-exp(x)) -> log1mexp(x); and likewise for sigmoid."""
    (inner,) = node.inputs
    if (negated := operand(inner, negative)) is None:
        return None if (x := _in_log_space(inner)) is None else softplus(x)
    if (x := operand(negated, sigmoid)) is not None:
        return -softplus(x)
    return None if (x := operand(negated, exp)) is None else log1mexp(x)


@rule(log)
def log_of_expm1(node: Node) -> Node | None:
    """log(-expm1(x)) -> log1mexp(x); log(expm1(x)) -> x + log1mexp(-x)."""
    (inner,) = node.inputs
    if (negated := operand(inner, negative)) is not None:
        return None if (x := operand(negated, expm1)) is None else log1mexp(x)
    return None if (x := operand(inner, expm1)) is None else x + log1mexp(-x)


@rule(log)
def log_of_exponentials(node: Node) -> Node | None:
    """log(exp(a) + exp(b)) -> logaddexp(a, b), and so on for any sums and products of them."""
    inner = bare(node.inputs[0])
    if (result := _in_log_space(inner)) is not None:
        return result
    if inner.op not in (multiply, divide):
        return None
    # A positive factor comes out of a logarithm whatever the sign of the other is.
    logs = [_in_log_space(x) for x in inner.inputs]
    if all(x is None for x in logs):
        return None
    a, b = (log(x) if known is None else known for x, known in zip(inner.inputs, logs))
    return a + b if inner.op is multiply else a - b


@rule(log)
def log_of_product(node: Node) -> Node | None:
    """log(prod(x)) -> sum(log|x|), also under a square or abs; log(x^2) -> 2 log|x|."""
    inner = bare(node.inputs[0])
    if inner.op is square:
        return 2 * log(abs(inner.inputs[0]))
    product = bare(inner.inputs[0]) if inner.op is abs else inner
    if not isinstance(product.op, Prod) or product.inputs[0].op is sign:
        return None
    (x,) = product.inputs
    size = reductions.sum(log(abs(x)), product.op.axes)
    return size if inner.op is abs else size + log(product.op(sign(x)))  # NaN if it is negative


@rule(divide)
def ratio_of_exponentials(node: Node) -> Node | None:
    """1 / (1 + exp(-x)) -> sigmoid(x); exp(x) / sum(exp(x)) -> exp(x - logsumexp(x))."""
    top, bottom = node.inputs
    for a, b in both_orders(bottom, add):
        if a is top or bare(a) is bare(top):
            own, other = _log_of_term(a), _log_of_term(b)
            if own is not None and other is not None and not bottom.is_constant:
                return sigmoid(own - other)
    if (power := one_plus(bottom)) is not None and (x := operand(power, exp)) is not None:
        return top * sigmoid(-x)
    above, below = _in_log_space(top), _in_log_space(bottom)
    return None if above is None or below is None else exp(above - below)


@rule(sqrt)
def root_of_square(node: Node) -> Node | None:
    """sqrt(x^2) -> |x|."""
    return None if (x := operand(node.inputs[0], square)) is None else abs(x)


def _log_of_term(x: Node) -> Node | None:
    if (known := _in_log_space(x)) is not None:
        return known
    return log(x) if _is_weight(x) else None


def _is_weight(x: Node) -> bool:
    """Whether `x` is a constant with a logarithm. At a variable zero, gradients would be lost."""
    value = known_value(x) if x.dtype.kind == "f" else None
    return value is not None and bool(np.all(value >= 0))


def _in_log_space(x: Node) -> Node | None:
    """log(x) with no exponential in it, if `x` is made of exponentials and positive constants."""
    for node in toposort([x], stop=lambda node: "log" in node.facts or not _combine_logs(node)):
        if "log" not in node.facts:
            node.facts["log"] = _log_from_terms(node)
    return x.facts["log"]


def _log_from_terms(node: Node) -> Node | None:
    if node.op is exp and node.dtype.kind == "f":
        return node.inputs[0]
    if node.op is sigmoid:
        return log_expit(node.inputs[0])
    if (combine := _combine_logs(node)) is None:
        return None
    terms = node.inputs[:1] if isinstance(node.op, _REARRANGING) else node.inputs
    logs = [term.facts["log"] for term in terms]
    others = [term for term, known in zip(terms, logs) if known is None]
    if len(others) == len(terms) or not all(map(_is_weight, others)):
        return None
    return combine([log(term) if known is None else known for term, known in zip(terms, logs)])


_LOG_OF: dict[object, Callable[..., Node]] = {
    add: logaddexp,
    multiply: add,
    divide: subtract,
    square: functools.partial(multiply, 2),
    sqrt: functools.partial(multiply, 0.5),
}


def _combine_logs(node: Node) -> Callable[[Sequence[Node]], Node] | None:
    """How the logarithm of a node follows from those of its terms, if it does."""
    op = node.op
    if isinstance(op, _REARRANGING):
        return lambda logs: logs[0] if isinstance(op, Named) else op(logs[0], *node.inputs[1:])
    if isinstance(op, reductions.Sum | Prod):
        reduce = reductions.sum if isinstance(op, Prod) else reductions.logsumexp
        return lambda logs: reduce(logs[0], op.axes)
    return (lambda logs: _LOG_OF[op](*logs)) if op in _LOG_OF else None


RULES = tuple(
    map(
        _on_reals,
        [
            complement,
            log_near_one,
            log1p_of_exponential,
            log_of_expm1,
            log_of_exponentials,
            log_of_product,
            ratio_of_exponentials,
            root_of_square,
        ],
    )
)
