"""How a model's variables lie along its spaces, and what it computes across their entries."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from probgraph import core as pg
from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.sizes import Dim, size_variables
from probgraph.core.graph.traversal import dependents, rebuild, substitute, users
from probgraph.core.primitives.identity import Identity
from probgraph.core.primitives.indexing import Index, Update
from probgraph.core.primitives.linalg.matrices import MatrixOp
from probgraph.core.primitives.reductions import Logsumexp, Sum
from probgraph.core.primitives.shapes import BroadcastTo, Reshape
from probgraph.distributions import Derived
from probgraph.distributions.base.tree import tree_map
from probgraph.distributions.derived.loops import reads
from probgraph.distributions.timeseries.base import Series
from probgraph.ppl.labels.alignment import paired_axes
from probgraph.ppl.predictive.spaces import AxisSpaces, Space, Spaces, Use, UseKind, families, merge
from probgraph.ppl.spec.model_spec import ModelBase, spec_of, system_dims
from probgraph.ppl.spec.variables import (
    Data,
    Deterministic,
    GroupIndex,
    Imputed,
    Latent,
    Observed,
    Variable,
    event_rank,
    formulas_of,
    is_outcome,
)

Item = Node | Variable


class Dependence:
    """The spaces of a model's variables, and the uses that each formula makes of them.

    Args:
        model: The model.
        variables: Its data, latents, observed variables and deterministics, in order.

    Attributes:
        dims: The space of each named dimension.
        counts: The space of each scalar of the data that sets a length.
        leaves: The variable that each leaf stands for.
        order: The nodes of the formulas, each after its inputs.
        uses: What each node, and each variable's distribution, does along spaces.
        outcomes: The families along which something is observed.
        independent: Those along which its entries are independent, given the latents.
        indexed: The spaces that an index counts along.
        systems: The families of the model's `system_dims`.
        statistics: Which of the nodes keep their fitted values.
    """

    def __init__(self, model: ModelBase, variables: Sequence[Variable]) -> None:
        self.variables = variables
        self.dims = {dim: Space(len(x)) for dim, x in spec_of(model).coords.items()}
        self.leaves = {x.node: x for x in variables if not isinstance(x, Deterministic)}
        self.leaves |= {x.node.inputs[0]: x for x in variables if getattr(x, "gaps", None)}
        self._axes = {x.name: self._declared_axes(x) for x in variables}
        self.counts = _length_spaces(variables)
        self._spaces = Spaces({y: self._axes[x.name] for y, x in self.leaves.items()}, self.counts)
        variable_uses = {x: self._merge_variable(x) for x in variables if not isinstance(x, Data)}
        formulas = [node for x in variable_uses for node in formulas_of(x)]
        self.order = toposort(formulas, stop=self.is_leaf)
        self._merge_lookups()
        self._merge_results()
        # Nothing is merged from here on.
        found: dict[Any, list[Use]] = {**self._spaces.uses, **variable_uses}
        self.uses = {x: [use._replace(space=use.space.root) for use in found[x]] for x in found}
        self.dims = {dim: x.root for dim, x in self.dims.items()}
        self.counts = {leaf: x.root for leaf, x in self.counts.items()}
        self.indexed = {self.dims[x.into] for x in variables if isinstance(x, GroupIndex)}
        self.systems = families(self.dims.get(dim) for dim in system_dims(model))
        outcomes = [(self.axes(x), event_rank(x)) for x in variables if is_outcome(x)]
        self.outcomes = families(x for axes, _ in outcomes for x in axes)
        self.independent = families(x for axes, rank in outcomes for x in axes[: len(axes) - rank])
        self.statistics = Statistics(self)

    def axes(self, item: Item) -> AxisSpaces:
        """The space of each axis of a variable or a node."""
        if isinstance(item, Node):
            return self._spaces.of(item)
        return tuple(x and x.root for x in self._axes[item.name])

    def families(self, item: Item) -> set[Space]:
        return families(self.axes(item))

    def counted_space(self, node: Node) -> Space | None:
        """The space whose length a `Dim` node or a count is."""
        if node in self.leaves:
            return self.counts.get(node)
        return self.axes(node.inputs[0])[node.op.axis]

    def is_length(self, node: Node) -> bool:
        """Whether it is an integer that follows from lengths alone."""
        return node in self._spaces.counted

    def is_leaf(self, node: Node) -> bool:
        return node.is_constant or node in self.leaves

    def uses_along(
        self, items: Iterable[Item], family: Space, *kinds: UseKind
    ) -> Iterator[tuple[Item, Use]]:
        """The uses of these kinds that the items make of a family."""
        for x in items:
            for use in self.uses.get(x, ()):
                if use.kind in kinds and use.space.family is family:
                    yield x, use

    def requirements(self, items: Iterable[Item], changing: set[Space]) -> set[Item]:
        """All that these items need, if the `changing` families have other entries than fitted."""
        found, as_fitted, todo = set[Item](), set[Item](), list(items)
        while todo:
            if (x := todo.pop()) in found:
                continue
            is_changing = not changing.isdisjoint(self.families(x))
            if isinstance(x, Variable):
                todo += formulas_of(x) if is_changing or not isinstance(x, Latent | Imputed) else []
            elif x in self.leaves:
                if is_changing:
                    todo.append(self.leaves[x])
                else:
                    as_fitted.add(self.leaves[x])
            elif not is_changing and changing & self.statistics.across(x):
                continue
            elif isinstance(x.op, Dim):  # a variable's length is known without its value
                space = self.counted_space(x)
                todo += x.inputs if space and space.length is None else []
            elif not x.is_constant:
                todo += x.inputs
            found.add(x)
        return found | as_fitted

    def row_families(self, leaf: Node) -> set[Space]:
        """The families of a leaf's rows: its first axis, and any with independent outcomes."""
        return families(self.axes(leaf)[:1]) | (self.families(leaf) & self.independent)

    def is_in_covariance(self, leaf: Node, formulas: Mapping[Node, Node]) -> bool:
        """Whether a covariance between rows reads a leaf's, as a Gaussian process's kernel does."""
        for family in self.row_families(leaf) - self.systems:
            for x, _ in self.uses_along(self.uses, family, UseKind.COUPLES):
                if isinstance(x, Node):
                    is_factor = isinstance(x.op, MatrixOp) and x in self.statistics.scored
                    operands = [x.inputs[0]] if is_factor else []
                else:
                    mean = getattr(getattr(x, "distribution", None), "loc", None)
                    operands = [y for y in formulas_of(x) if y is not mean]
                matrices = [y for y in operands if y.ndim > 1 and family in self.families(y)]
                if leaf in set(reads([formulas.get(y, y) for y in matrices])):
                    return True
        return False

    def with_fitted_statistics(self, fitted: Mapping[Node, Node]) -> dict[Node, Node]:
        """Each node as a formula whose statistics read the `fitted` values of these leaves."""
        rows = {leaf: self.row_families(leaf) for leaf in fitted}
        new: dict[Node, Node] = {}
        for node in self.order:
            new[node] = node if self.is_leaf(node) else rebuild(node, [new[x] for x in node.inputs])
            if across := self.statistics.across_rows(node):
                held = {leaf: x for leaf, x in fitted.items() if rows[leaf] & across}
                (new[node],) = substitute([new[node]], held)
        return new

    def _declared_axes(self, x: Variable) -> AxisSpaces:
        return tuple(
            self.dims[dim] if dim else None if static == 1 else Space(n)
            for dim, n, static in zip(x.dims, x.shape, x.node.type.shape)
        )

    def _merge_variable(self, x: Variable) -> list[Use]:
        """Merge a variable's axes with those of its formulas, and return the uses that it makes."""
        declared, uses = self._axes[x.name], list[Use]()
        axes = {node: self._spaces.operand(node, uses) for node in formulas_of(x)}
        if not isinstance(x, Latent | Observed):
            for pair in zip(declared, axes[x.node]):
                merge(pair)
            return uses
        for shape in _shapes_of(x):
            for space, n in zip(reversed(declared), reversed(shape)):
                merge([space, self._spaces.of_length(n) if _is_open(n) else None])

        def unpaired(node: Node) -> dict[int, int]:
            """The axes that the distribution's shape may not show: fixed ones, and a series'."""
            is_shown = [n is None and not event_rank(x) for n in node.type.shape]
            lengths = {i: y.root.length for i, y in enumerate(axes[node]) if y and not is_shown[i]}
            return {i: n for i, n in lengths.items() if n is not None}

        for tree in x.distribution, getattr(x, "restriction", None):
            for node, i, place in paired_axes(tree, x.shape, unpaired):
                merge([declared[place], axes[node][i]])
        series: list[Any] = []
        tree_map(x.distribution, (Series, Derived), series.append, recompute=False)
        for i, space in enumerate(declared[len(declared) - event_rank(x) :]):
            if space:
                uses.append(
                    Use(UseKind.ACCUMULATES if series and not i else UseKind.COUPLES, space)
                )
        return uses

    def _merge_results(self) -> None:
        """Merge with the rows an axis that has an entry for each, though it was made in pieces."""
        rows = [y for x in self.variables if isinstance(x, Data) for y in self.axes(x)[:1] if y]
        for x in self.variables:
            for space, dim in zip(self.axes(x), x.dims):
                if space and not dim and isinstance(x, Deterministic | Observed):
                    related = [y for y in rows if y.family is space.family]
                    merge([space, next((y for y in related if y.length == space.length), None)])

    def _merge_lookups(self) -> None:
        """Merge each axis that an index looks up with the dimension that the index counts along."""
        for uses in self._spaces.uses.values():
            for kind, space, key, _ in uses:
                index = None if key is None or not key.inputs else self.leaves.get(key.inputs[0])
                if kind is UseKind.LOOKS_UP and isinstance(index, GroupIndex):
                    merge([self.dims[index.into], space])


class Statistics:
    """Which of the values that a model computes across entries keep their fitted values.

    A node that reduces a space is one of two things. If it goes back into the rows, as the mean in
    x - x.mean() does, or into a prior, it is a *statistic*: a part of how the model was set up,
    which keeps its fitted value. Otherwise it is an *aggregate*, such as a total or a matrix
    product, and is taken over the asked entries. One that is neither becomes a coupling in `uses`.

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
        latents = [x.node for x in dependence.variables if isinstance(x, Latent)]
        self._random = dependents(order, latents)
        self._filtered = dependents(order, [x for x in observed if isinstance(x.op, Loop)])
        # The spaces of entries that are summed into other places, as a sparse matrix's are.
        self._scattered = {
            use.space
            for x in order
            for use in dependence.uses.get(x, ())
            if isinstance(x.op, Update) and use.kind is UseKind.REDUCES
        }
        for node in order:
            uses = dependence.uses.get(node, [])
            dependence.uses[node] = [new for use in uses for new in self._classify(node, use)]

    def across(self, node: Node) -> set[Space]:
        """The families across which a node is a statistic."""
        return self._across.get(node, set())

    def across_rows(self, node: Node) -> set[Space]:
        """The same, for families of rows. A vector of a prior's settings does not have rows."""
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
            if node in self.scored:  # otherwise it is only recorded, and cannot feed the rows
                reached[node] |= dependence.families(node)
                self.scored.update(inputs)
            self._in_prior.update(inputs if node in self._in_prior else ())
            for operand in inputs:
                reached.setdefault(operand, set()).update(reached[node])

    def _classify(self, node: Node, use: Use) -> Sequence[Use]:
        """Note whether a use makes the node a statistic, and return the uses that replace it."""
        dependence, family = self._dependence, use.space.family
        key = use.operand if use.kind is UseKind.LOOKS_UP else None
        if (key is None and use.kind is not UseKind.REDUCES) or family in dependence.systems:
            return [use]
        kept = [] if key is None else [use]
        if node not in self._reached:  # it is a check, of all the entries that are computed
            return kept
        is_scatter = isinstance(node.op, Update)
        if is_scatter and key is not None and family not in dependence.families(key):
            return [use]  # the groups that it sums into
        goes_back = family in self._reached[node]
        is_size = use.operand is None and not node.ndim and node in self._sizing
        # A smoother starts from its filter's last step, which is the last of all.
        if family in dependence.families(node) or is_size or (goes_back and node in self._filtered):
            return [*kept, Use(UseKind.COUPLES, use.space)]
        if key is not None and not key.type.is_static:
            return [use]  # such as each row's group, and unlike the first entry or the knots
        if goes_back and key is not None and self._scattered.intersection(dependence.axes(node)):
            return [use, Use(UseKind.COUPLES, use.space)]  # such as each row's neighbours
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


def _length_spaces(variables: Sequence[Variable]) -> dict[Node, Space]:
    """A space for each scalar of the data that sets a length, or that one follows from."""
    lengths = [n for x in variables for shape in _shapes_of(x) for n in shape if _is_open(n)]
    graphs = [*map(pg.zeros, lengths), *(node for x in variables for node in formulas_of(x))]
    sizes = set(size_variables(graphs))
    return {
        x.node: Space(int(x.value) if x.value.dtype.kind == "i" else None)
        for x in variables
        if isinstance(x, Data) and x.node in sizes and not x.shape
    }


def _shapes_of(x: Variable) -> list[tuple[Any, ...]]:
    """A variable's shape as it was declared, and that of its distribution."""
    if not isinstance(x, Latent | Observed):
        return []
    return [getattr(x, "lengths", ()), x.distribution.batch_shape + x.distribution.event_shape]


def _is_open(length: Any) -> bool:
    return isinstance(length, Node) and not length.is_constant
