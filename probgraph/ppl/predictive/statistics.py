"""Which of the values that a model computes across entries keep their fitted values.

A node that reduces a space is one of two things. If it goes back into the rows, as the mean in
x - x.mean() does, or into a prior, it is a *statistic*: a part of how the model was set up, which
keeps its fitted value. Otherwise it is an *aggregate*, such as a total or a matrix product, and is
taken over the entries that are asked for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from probgraph import core as pg
from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.node import Node
from probgraph.core.graph.sizes import Dim
from probgraph.core.graph.traversal import dependents, users
from probgraph.core.primitives.identity import Identity
from probgraph.core.primitives.indexing import Index, Update
from probgraph.core.primitives.reductions import Logsumexp, Sum
from probgraph.core.primitives.shapes import BroadcastTo, Reshape
from probgraph.distributions.derived.loops import reads
from probgraph.ppl.predictive.spaces import Space, Use, UseKind
from probgraph.ppl.spec.variables import Deterministic, Imputed, Latent, formulas_of, is_outcome

if TYPE_CHECKING:
    from probgraph.ppl.predictive.dependence import Dependence


class Statistics:
    """The statistics of a model. A reduction that is neither kind becomes a coupling in `uses`.

    Attributes:
        scored: The nodes that some distribution reads.
    """

    def __init__(self, dependence: Dependence) -> None:
        self._dependence, order = dependence, dependence.order
        self._across: defaultdict[Node, set[Space]] = defaultdict(set)
        self._reached: dict[Node, set[Space]] = {}  # the families that its value goes into
        self.scored, self._in_prior = set[Node](), set[Node]()
        self._follow_values()
        self._readers = users(order)
        self._sizing = set(reads([n for x in order for n in x.op.size_operands(x)]))
        observed = dependents(order, [y for y, x in dependence.leaves.items() if is_outcome(x)])
        self._random = dependents(
            order, [x.node for x in dependence.variables if isinstance(x, Latent)]
        )
        self._filtered = dependents(order, [x for x in observed if isinstance(x.op, Loop)])
        for node in order:
            uses = dependence.uses.get(node, [])
            dependence.uses[node] = [new for use in uses for new in self._classified(node, use)]

    def across(self, node: Node) -> set[Space]:
        """The families across which a node is a statistic."""
        return self._across.get(node, set())

    def across_rows(self, node: Node) -> set[Space]:
        """Those that are rows. A vector of a prior's settings is none, so a change in it counts."""
        return self.across(node) & (self._reached.get(node, set()) | self._dependence.outcomes)

    def reads_values(self, node: Node) -> bool:
        """Whether the values of its inputs go into a variable, and not just a shape or a check."""
        return node in self._reached and not isinstance(node.op, Dim)

    def _follow_values(self) -> None:
        """Go back from each variable to the nodes whose values it reads."""
        dependence, reached = self._dependence, self._reached
        for x in dependence.variables:
            for node in formulas_of(x):
                reached.setdefault(node, set()).update(dependence.families(x))
            self.scored.update(() if isinstance(x, Deterministic) else formulas_of(x))
            self._in_prior.update(formulas_of(x) if isinstance(x, Latent | Imputed) else ())
        for node in reversed(dependence.order):
            if node not in reached or dependence.is_leaf(node) or isinstance(node.op, Dim):
                continue
            inputs = node.inputs[:1] if isinstance(node.op, Identity) else node.inputs
            if node in self.scored:  # in a mere report, as in a variance, nothing goes back
                reached[node] |= dependence.families(node)
                self.scored.update(inputs)
            self._in_prior.update(inputs if node in self._in_prior else ())
            for operand in inputs:
                reached.setdefault(operand, set()).update(reached[node])

    def _classified(self, node: Node, use: Use) -> Sequence[Use]:
        """The uses that stand for this one, once any statistic is noted."""
        dependence, family = self._dependence, use.space.family
        key = use.operand if use.kind is UseKind.LOOKS_UP else None
        if (key is None and use.kind is not UseKind.REDUCES) or family in dependence.systems:
            return [use]
        kept = [] if key is None else [use]
        if node not in self._reached:  # it is a check, of all the entries that are computed
            return kept
        if (
            isinstance(node.op, Update)
            and key is not None
            and family not in dependence.families(key)
        ):
            return [use]  # the groups that it sums into
        goes_back = family in self._reached[node]
        is_size = use.operand is None and not node.ndim and node in self._sizing
        # A smoother starts from its filter's last step, which is the last of all.
        if family in dependence.families(node) or is_size or (goes_back and node in self._filtered):
            return [*kept, Use(UseKind.COUPLES, use.space)]
        if key is not None and not key.type.is_static:
            return [use]  # such as each row's group, and unlike the first entry or the knots
        if self._is_normaliser(node):
            if family not in dependence.independent:  # shares among the options that are asked for
                return [use]
            if node in self._random:  # the rows compete, so a new one takes from the fitted ones
                return [Use(UseKind.COUPLES, use.space)]
        if goes_back or (node in self._in_prior and (key is None or not key.ndim)):
            self._across[node].add(family)
        return [use]

    def _is_normaliser(self, node: Node) -> bool:
        """Whether it makes shares that add up to 1, as in a softmax. Those must go on doing so."""
        if not isinstance(node.op, Sum | Update):
            return isinstance(node.op, Logsumexp)
        terms = node.inputs[isinstance(node.op, Update)]
        terms = terms.inputs[0] if isinstance(terms.op, BroadcastTo) else terms
        copies = [x for x in self._readers[node] if isinstance(x.op, Reshape | Index)]
        return any(
            (x.op is pg.log and terms.op is pg.exp) or (x.op is pg.divide and x.inputs[0] is terms)
            for total in (node, *copies)
            for x in self._readers[total]
        )
