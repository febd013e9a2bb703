"""Applying rules to a graph, and to the bodies in it, until none applies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from probgraph.core.graph.body import Body, every_node
from probgraph.core.graph.node import Node, Op
from probgraph.core.graph.origin import attributed_to
from probgraph.core.graph.traversal import rebuild
from probgraph.core.rewrites.rule import GraphRule, Rule


@dataclass(frozen=True)
class Phase:
    """Rules that run together. At each node they are tried in order.

    A graph with no op of the class that the phase `needs` skips it.
    """

    name: str
    rules: tuple[Rule | GraphRule, ...]
    needs: type[Op] = Op


def rewrite(
    outputs: Sequence[Node],
    phases: Sequence[Phase],
    disabled: Collection[str] = (),
    fired: Counter[str] | None = None,
) -> list[Node]:
    """Run the phases in order, counting in `fired` how often each rule applied."""
    fired = Counter() if fired is None else fired
    for phase in phases:
        if phase.needs is Op or any(isinstance(x.op, phase.needs) for x in every_node(outputs)):
            rules = [r for r in phase.rules if r.name not in disabled]
            outputs = _Run(rules, fired).graph(outputs)
    return list(outputs)


class _Run:
    """One run of a phase over a graph, with what it has already rewritten."""

    def __init__(self, rules: Sequence[Rule | GraphRule], fired: Counter[str]) -> None:
        self._rules = [r for r in rules if isinstance(r, Rule)]
        self._graph_rules = [r for r in rules if isinstance(r, GraphRule)]
        self._fired = fired
        self._rules_by_kind: dict[object, list[Rule]] = {}
        self._bodies: dict[Body, Body] = {}
        self._finished: set[Node] = set()  # no rule applies to these or their ancestors

    def graph(self, outputs: Sequence[Node]) -> list[Node]:
        outputs = _rewrite_bottom_up(outputs, {}, self._step)
        changed = True
        while changed:
            changed = False
            for rule in self._graph_rules:
                if replacements := rule.apply(outputs):
                    for old, new in replacements.items():
                        self._record(rule.name, old, new)
                    # In two passes, since other rules may well lead back to a replaced node.
                    outputs = _rewrite_bottom_up(
                        _rewrite_bottom_up(outputs, replacements, rebuild), {}, self._step
                    )
                    changed = True
        return list(outputs)

    def _step(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The node after the first change that can be made to it."""
        if (new := rebuild(node, inputs)) is not node or node in self._finished:
            return new
        with attributed_to(node.origin):
            bodies = [self._body(body) for body in node.op.bodies]
            if bodies != list(node.op.bodies):
                return node.op.with_bodies(bodies)(*inputs)
            for rule in self._rules_for(node.op):
                if (result := rule.apply(node)) is not None and result is not node:
                    self._record(rule.name, node, result)
                    return result
        self._finished.add(node)
        return node

    def _body(self, body: Body) -> Body:
        if body not in self._bodies:
            new = Body(body.arguments, self.graph(body.outputs))
            self._bodies[body] = self._bodies[new] = new
        return self._bodies[body]

    def _rules_for(self, op: Op) -> list[Rule]:
        kind = type(op), getattr(op, "__name__", None)
        if kind not in self._rules_by_kind:
            self._rules_by_kind[kind] = [rule for rule in self._rules if rule.is_for(op)]
        return self._rules_by_kind[kind]

    def _record(self, name: str, old: Node, new: Node) -> None:
        if not old.type.accepts(new.type):
            raise RuntimeError(f"The rule {name} turned {old} into {new} ({old.origin}).")
        self._fired[name] += 1


def _rewrite_bottom_up(
    outputs: Sequence[Node],
    replacements: Mapping[Node, Node],
    step: Callable[[Node, Sequence[Node]], Node],
) -> list[Node]:
    """Rewrite from the leaves up. What a rule returns is rewritten in its turn."""
    done: dict[Node, Node] = {}
    becomes = dict(replacements)
    waiting: set[Node] = set()
    stack = list(outputs)
    while stack:
        node = stack[-1]
        if node in done:
            stack.pop()
        elif node in becomes and becomes[node] in done:
            done[node] = done[becomes[node]]
        elif node in becomes:
            if node in waiting:
                raise RuntimeError(f"The rules rewrite {node} without end ({node.origin}).")
            waiting.add(node)
            stack.append(becomes[node])
        elif pending := [x for x in node.inputs if x not in done]:
            stack.extend(pending)
        elif (new := step(node, [done[x] for x in node.inputs])) is node:
            done[node] = node
        else:
            becomes[node] = new
    return [done[node] for node in outputs]
