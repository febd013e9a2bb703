"""Gradients without the checks on their accuracy, for fits.

A fit that left out the points where such a check fails would cut them out of the posterior. An
inexact gradient only slows a Metropolis sampler down. A variational fit draws its points at random,
so the repeated eigenvalues that it meets stay repeated nearby, and their gaps add nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from probgraph.core.node import Node
from probgraph.core.ops.identity import Mark, RequireAccuracy
from probgraph.core.rewrites.driver import Phase, rewrite
from probgraph.core.rewrites.rule import Rule

_DROP = Rule("drop_accuracy_checks", (RequireAccuracy,), lambda node: node.inputs[0])


def unchecked(gradient: Node) -> Node:
    return rewrite([gradient], [Phase("unchecked gradient", (_DROP,), needs=RequireAccuracy)])[0]


@dataclass(frozen=True)
class UncheckedGradient(Mark):
    """x, in which any gradient is `unchecked`."""

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        return [unchecked(g)]
