"""`grad`: the backward pass over a stabilised graph, with Theano's arguments."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax

from probgraph.core.autodiff.zero_weights import with_linear_weights
from probgraph.core.graph.leaves import as_node, constant
from probgraph.core.graph.node import ArrayLike, BatchContext, Batched, Node, toposort
from probgraph.core.graph.sizes import Dim
from probgraph.core.graph.traversal import substitute, transform
from probgraph.core.graph.types import ShapeError, shapes_agree
from probgraph.core.primitives.backward import Cotangent, backprop
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.creation import zeros_like
from probgraph.core.primitives.identity import Annotation, Identity, RequireAccuracy
from probgraph.core.primitives.shapes import broadcast_to
from probgraph.core.rewrites.driver import Phase, rewrite
from probgraph.core.rewrites.phases import SMOOTH, stabilise
from probgraph.core.rewrites.rule import Rule
from probgraph.core.runtime.arguments import check_choice


class DisconnectedInputError(ValueError):
    """A gradient was asked for in a variable that the cost does not depend on."""


@dataclass(frozen=True)
class _Pinned(Identity):
    """Keeps a node in the graph while it is rewritten, since no rule looks through this op."""

    serial: int
    foldable = False


def grad(
    cost: ArrayLike | None,
    wrt: Any,
    consider_constant: Iterable[Node] | None = None,
    disconnected_inputs: Literal["raise", "warn", "ignore"] = "raise",
    *,
    known_grads: Mapping[Node, ArrayLike] | None = None,
    return_disconnected: Literal["zero", "none"] = "zero",
) -> Any:
    """The gradient of a real scalar, as an ordinary graph.

    Args:
        cost: The scalar. It may be None if `known_grads` are given.
        wrt: A node, or a list, tuple or dict of them. The result has the same structure.
        consider_constant: Nodes through which no gradient passes.
        disconnected_inputs: What to do if the cost does not depend on one of `wrt`.
        known_grads: Gradients in some nodes, which stand in for what the cost would give them.
        return_disconnected: Whether the gradient in a disconnected input is zeros or None.
    """
    check_choice("disconnected_inputs", disconnected_inputs, ("raise", "warn", "ignore"))
    check_choice("return_disconnected", return_disconnected, ("zero", "none"))
    known = list((known_grads or {}).items())
    if cost is None and not known:
        raise ValueError("grad needs a cost or known_grads.")
    seeds = known if cost is None else [*known, _seed(as_node(cost))]
    variables, structure = jax.tree.flatten(wrt)
    if isinstance(consider_constant, Node):
        raise TypeError(f"consider_constant must be a list of nodes, not {consider_constant}.")
    blocked = list(consider_constant or ())
    gradients = pull_cotangents(seeds, variables, blocked, settled=[node for node, _ in known])

    ends = set(blocked)
    reached = set(toposort([n for n, _ in seeds], lambda n: n in ends or isinstance(n.op, Dim)))
    results: list[Node | None] = []
    for x, gradient in zip(variables, gradients):
        if x not in reached:
            _report_disconnected(x, disconnected_inputs)
        absent = x not in reached and return_disconnected == "none"
        results.append(None if absent else zeros_like(x) if gradient is None else gradient)
    return jax.tree.unflatten(structure, results)


def pull_cotangents(
    seeds: Sequence[tuple[Node, ArrayLike]],
    wrt: Sequence[Node],
    blocked: Sequence[Node] = (),
    settled: Sequence[Node] = (),
) -> list[Node | None]:
    """Pull cotangents of some nodes back to `wrt`. None stands for zero.

    The graph is stabilised first: the derivative of a safe form is safe, but a derivative that
    overflows is hard to mend afterwards.
    """
    for x in wrt:
        _check_variable(x)
    pinned = {x for x in (*wrt, *blocked, *settled) if x.inputs}
    order = toposort([*(node for node, _ in seeds), *wrt, *blocked])
    marked = transform(order, lambda old, new: _Pinned(old.serial)(new) if old in pinned else new)
    safe = dict(zip(order, rewrite(stabilise(marked), [SMOOTH])))
    safe = dict(zip(order, with_linear_weights(list(safe.values()), [safe[x] for x in wrt])))
    cotangents = backprop(
        [
            (safe[node], Cotangent.of(_cotangent(node, g)))
            for node, g in seeds
            if node.type.is_inexact
        ],
        [safe[x] for x in wrt],
        {safe[x] for x in blocked},
        {safe[x] for x in settled},
    )
    # Refer to the user's own nodes again, so that they can be replaced or differentiated in.
    originals = {safe[old]: old for old in reversed(order) if safe[old] not in safe}
    found = [g.node for g in cotangents if g is not None]
    gradients = iter(substitute(found, originals))
    return [None if g is None else next(gradients) for g in cotangents]


def _seed(cost: Node) -> tuple[Node, Node]:
    if cost.ndim or cost.dtype.kind == "c":
        raise TypeError(
            f"The cost must be a real scalar, but it is {cost}. Sum it, or use pg.jacobian."
        )
    return cost, constant(1, cost.dtype)


def _cotangent(node: Node, g: ArrayLike) -> Node:
    g = as_node(g)
    if not shapes_agree(g.type.shape, node.type.shape):
        raise ShapeError(f"The cotangent of {node} must have its shape, but is {g}.")
    return broadcast_to(astype(g, node.dtype), node.shape)


def _check_variable(x: object) -> None:
    if not isinstance(x, Node) and not hasattr(x, "__float__"):
        raise TypeError(f"wrt must be a node, or a list, tuple or dict of them, not {x!r}.")
    if not isinstance(x, Node) or x.is_constant:
        raise TypeError(f"A derivative is taken in a variable, not in the constant {x!r}.")
    if not x.type.is_inexact:
        raise TypeError(f"A derivative is taken in a variable of floats, not in {x}.")


def _report_disconnected(x: Node, action: str) -> None:
    message = f"The cost does not depend on {x}. Pass disconnected_inputs='ignore' to get zeros."
    if action == "raise":
        raise DisconnectedInputError(message)
    if action == "warn":
        warnings.warn(message, stacklevel=3)


_DROP = Rule("drop_accuracy_checks", (RequireAccuracy,), lambda node: node.inputs[0])


def drop_accuracy_checks(gradient: Node) -> Node:
    """A gradient without the checks on its accuracy, for fits.

    A fit that left out the points where such a check fails would cut them out of the posterior. An
    inexact gradient only slows a Metropolis sampler down. A variational fit draws its points at
    random, so the repeated eigenvalues that it meets stay repeated nearby, and their gaps add
    nothing.
    """
    return rewrite([gradient], [Phase("unchecked gradient", (_DROP,), needs=RequireAccuracy)])[0]


@dataclass(frozen=True)
class UncheckedGradient(Annotation):
    """x, whose gradient goes through `drop_accuracy_checks`."""

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [drop_accuracy_checks(g)]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return self(inputs[0].node)
