"""Rules that replace a formula by an equal one that is more accurate, or cannot overflow."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from probgraph.core.control_flow.cumulative import Prod
from probgraph.core.graph.node import Node, toposort
from probgraph.core.numpy.indexing import diagonal
from probgraph.core.primitives import reductions
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.creation import ones_like
from probgraph.core.primitives.elementwise import (
    abs,
    add,
    divide,
    exp,
    expm1,
    log,
    log1p,
    log2,
    log10,
    multiply,
    sigmoid,
    sign,
    sqrt,
    square,
    subtract,
)
from probgraph.core.primitives.identity import Bundle, results
from probgraph.core.primitives.linalg.matrices import Cholesky, Det, Inverse, Slogdet, Solve
from probgraph.core.primitives.shapes import reshape, transpose
from probgraph.core.primitives.special import (
    erf,
    erfc,
    log1mexp,
    logit,
    softplus,
    times_log,
    xlog1py,
    xlogy,
)
from probgraph.core.rewrites.log_space import log_of, log_of_weight
from probgraph.core.rewrites.rule import (
    Rule,
    both_orders,
    graph_rule,
    number,
    one_plus,
    operand,
    rule,
    strip_labels,
)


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
    inner = strip_labels(node.inputs[0])
    if inner.op is subtract and number(inner.inputs[0]) == 1:
        return log1p(-inner.inputs[1])
    return None if (x := one_plus(inner)) is None else log1p(x)


@rule(log1p)
def log1p_of_exponential(node: Node) -> Node | None:
    """log1p(exp(x)) -> softplus(x); log1p(-ndtr(x)) -> log_ndtr(-x), and so for the other links."""
    (inner,) = node.inputs
    return log_of(1 + inner, signed=True) if (x := log_of(inner)) is None else softplus(x)


@rule(log)
def log_of_expm1(node: Node) -> Node | None:
    """log(expm1(x)) -> x + log1mexp(-x)."""
    return None if (x := operand(node.inputs[0], expm1)) is None else x + log1mexp(-x)


@rule(log)
def log_of_exponentials(node: Node) -> Node | None:
    """log(exp(a) + exp(b)) -> logaddexp(a, b); log(ndtr(b) - ndtr(a)) from the tails; and so on."""
    inner = strip_labels(node.inputs[0])
    if (result := log_of(inner, signed=True)) is not None:
        return result
    if inner.op not in (multiply, divide):
        return None
    # A positive factor comes out of a logarithm whatever the sign of the other is.
    logs = [log_of(x) for x in inner.inputs]
    if all(x is None for x in logs):
        return None
    a, b = (log(x) if known is None else known for x, known in zip(inner.inputs, logs))
    return a + b if inner.op is multiply else a - b


@rule(xlogy, xlog1py, logit, log2, log10)
def other_logarithms(node: Node) -> Node | None:
    """xlogy(a, ndtr(x)) -> a log_ndtr(x), and so for xlog1py, logit, log2 and log10."""
    x = node.inputs[-1]
    if (result := log_of(1 + x if node.op is xlog1py else x)) is None:
        return None
    if node.op is logit:
        return None if (rest := log_of(1 - x)) is None else result - rest
    if node.op in (log2, log10):
        return result / math.log(2 if node.op is log2 else 10)
    return times_log(node.inputs[0], result)


@rule(log)
def log_of_product(node: Node) -> Node | None:
    """log(prod(x)) -> sum(log|x|), also under a square or abs; log(x^2) -> 2 log|x|."""
    inner = strip_labels(node.inputs[0])
    if inner.op is square:
        return 2 * log(abs(inner.inputs[0]))
    product = strip_labels(inner.inputs[0]) if inner.op is abs else inner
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
        if a is top or strip_labels(a) is strip_labels(top):
            own, other = _log_of_term(a), _log_of_term(b)
            if own is not None and other is not None and not bottom.is_constant:
                return sigmoid(own - other)
    if (power := one_plus(bottom)) is not None and (x := operand(power, exp)) is not None:
        return top * sigmoid(-x)
    above, below = log_of(top), log_of(bottom)
    return None if above is None or below is None else exp(above - below)


@rule(sqrt)
def root_of_square(node: Node) -> Node | None:
    """sqrt(x^2) -> |x|."""
    return None if (x := operand(node.inputs[0], square)) is None else abs(x)


def _log_of_term(x: Node) -> Node | None:
    return log_of_weight(x) if (known := log_of(x)) is None else known


SCALAR_RULES = tuple(
    map(
        _on_reals,
        [
            complement,
            log_near_one,
            log1p_of_exponential,
            log_of_expm1,
            log_of_exponentials,
            other_logarithms,
            log_of_product,
            ratio_of_exponentials,
            root_of_square,
        ],
    )
)


# Linear algebra


@rule(Contract)
def inverse_to_solve(node: Node) -> Node | None:
    """inv(A) @ B -> solve(A, B), and likewise from the right."""
    sides, out = (
        list(zip(map(strip_labels, node.inputs), (node.op.left, node.op.right))),
        node.op.out,
    )
    for (inverse, labels), (b, others) in sides, sides[::-1]:
        if not isinstance(inverse.op, Inverse):
            continue
        (a,), (*batch, kept, summed) = inverse.inputs, labels
        if summed in out:
            a, kept, summed = a.mT, summed, kept
        if summed in out or kept in others or not set(batch) <= set(others) & set(out):
            continue
        rest = [label for label in others if label not in labels]
        b = transpose(b, [others.index(label) for label in (*batch, summed, *rest)])
        columns = reshape(b, (*b.shape[: len(batch) + 1], math.prod(b.shape[len(batch) + 1 :])))
        x = reshape(Solve()(a, columns), b.shape)
        return transpose(x, [[*batch, kept, *rest].index(label) for label in out])
    return None


@rule(log)
def log_determinant(node: Node) -> Node | None:
    """log(det(A)) -> slogdet(A), which does not overflow."""
    inner = strip_labels(node.inputs[0])
    determinant = strip_labels(inner.inputs[0]) if inner.op is abs else inner
    if not isinstance(determinant.op, Det):
        return None
    sign, size = results(Slogdet()(*determinant.inputs))
    return size if inner.op is abs else size + log(sign)


@graph_rule
def determinant_by_cholesky(outputs: Sequence[Node]) -> Mapping[Node, Node]:
    """slogdet(A) -> 2 sum(log(diag(L))), where the graph has L = cholesky(A) anyway."""
    order, cholesky = toposort(outputs), Cholesky(checked=True)
    factors = [x for x in order if x.op == cholesky and x.dtype.kind == "f"]
    powers = {x: (x, 1) for x in factors} | {strip_labels(x.inputs[0]): (x, 2) for x in factors}
    replacements = {}
    for node in order:
        if isinstance(node.op, Slogdet) and (found := powers.get(strip_labels(node.inputs[0]))):
            size = found[1] * reductions.sum(log(diagonal(found[0], 0, -2, -1)), -1)
            replacements[node] = Bundle()(ones_like(size), size)
    return replacements
