"""Ops that are a JAX function, and take their derivatives and batched forms from JAX."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node, Op
from probgraph.core.graph.types import Type, common_length
from probgraph.core.primitives.identity import results


class JaxOp(Op):
    """A subclass defines `infer`, and `apply` on JAX arrays: one result, or a tuple of them."""

    costly = True

    def apply(self, *args: Any) -> Any:
        raise NotImplementedError

    def lower(self, node: Node, *args: Any) -> Any:
        return self.apply(*args)

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        cotangents = g if isinstance(g, list) else [g]
        op = Pullback(self, tuple(wanted), tuple(x is not None for x in cotangents))
        found = iter(results(op(*node.inputs, *(x for x in cotangents if x is not None))))
        return [next(found) if needed else None for needed in wanted]


class NumpyOp(JaxOp):
    """An op that NumPy and `jax.numpy` both have, so that the host needs no compilation."""

    def compute(self, xp: Any, *args: Any) -> Any:
        raise NotImplementedError

    def apply(self, *args: Any) -> Any:
        return self.compute(jax.numpy, *args)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return self.compute(np, *args)


@dataclass(frozen=True)
class Pullback(JaxOp):
    """(*operands, *cotangents of the `seeded` results) -> the cotangents of `wanted` operands."""

    op: JaxOp
    wanted: tuple[bool, ...]
    seeded: tuple[bool, ...]

    @property
    def label(self) -> str:
        return f"gradient of {self.op.label}"

    def infer(self, *inputs: Node) -> Type:
        operands = itertools.compress(inputs, self.wanted)
        return Type.tuple_of(x.type._replace(weak=False) for x in operands)

    def apply(self, *args: Any) -> Any:
        operands, cotangents = args[: len(self.wanted)], args[len(self.wanted) :]

        def seeded_results(*varied: Any) -> tuple[Any, ...]:
            new = iter(varied)
            found = self.op.apply(*(next(new) if w else x for x, w in zip(operands, self.wanted)))
            return tuple(itertools.compress(jax.tree.leaves(found), self.seeded))

        _, pull = jax.vjp(seeded_results, *itertools.compress(operands, self.wanted))
        return pull(cotangents)


@dataclass(frozen=True)
class Vmapped(JaxOp):
    """`op` for each row of the `batched` operands."""

    op: JaxOp
    batched: tuple[bool, ...]

    @property
    def label(self) -> str:
        return f"batched {self.op.label}"

    def infer(self, *inputs: Node) -> Type:
        lengths = [x.type.shape[0] for x in itertools.compress(inputs, self.batched)]
        length = common_length(lengths, "the batches")
        rows = [
            placeholder(x.type.with_shape(x.type.shape[1:])) if is_batched else x
            for x, is_batched in zip(inputs, self.batched)
        ]
        one = self.op.infer(*rows)
        stacked = [part.with_shape((length, *part.shape)) for part in one.parts or [one]]
        return Type.tuple_of(stacked) if one.parts else stacked[0]

    def apply(self, *args: Any) -> Any:
        return jax.vmap(self.op.apply, tuple(0 if b else None for b in self.batched))(*args)


def needed(equations: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """The equations of a jaxpr on which the outputs depend."""
    live, kept = {id(var) for var in outputs}, []
    for equation in reversed(equations):
        if any(id(var) in live for var in equation.outvars):
            live.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]
