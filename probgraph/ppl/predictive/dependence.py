"""How a model's variables lie along its spaces, and what it computes across their entries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from probgraph import core as pg
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.sizes import Dim, size_variables
from probgraph.core.graph.traversal import rebuild, substitute
from probgraph.core.primitives.linalg.matrices import MatrixOp
from probgraph.distributions import Derived
from probgraph.distributions.base.tree import tree_map
from probgraph.distributions.derived.loops import reads
from probgraph.distributions.timeseries.base import Series
from probgraph.ppl.labels.alignment import paired_axes
from probgraph.ppl.predictive.spaces import AxisSpaces, Space, Spaces, Use, UseKind, families, merge
from probgraph.ppl.predictive.statistics import Statistics
from probgraph.ppl.spec.model_spec import ModelBase, spec_of, system_dims
from probgraph.ppl.spec.variables import (
    Data,
    Deterministic,
    Imputed,
    Index,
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
        model: Where the labels are.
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
        self._axes = {x.name: self._declared(x) for x in variables}
        self.counts = _counts(variables)
        self._spaces = Spaces({y: self._axes[x.name] for y, x in self.leaves.items()}, self.counts)
        own = {x: self._tie(x) for x in variables if not isinstance(x, Data)}
        self.order = toposort((y for x in own for y in formulas_of(x)), stop=self.is_leaf)
        self._tie_lookups()
        self._tie_results()
        # Nothing is merged from here on.
        found: dict[Any, list[Use]] = {**self._spaces.uses, **own}
        self.uses = {x: [use._replace(space=use.space.root) for use in found[x]] for x in found}
        self.dims = {dim: x.root for dim, x in self.dims.items()}
        self.counts = {leaf: x.root for leaf, x in self.counts.items()}
        self.indexed = {self.dims[x.into] for x in variables if isinstance(x, Index)}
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

    def counted(self, node: Node) -> Space | None:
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

    def needed(self, items: Iterable[Item], changing: set[Space]) -> set[Item]:
        """All that must be computed or read for these, if some families have other entries."""
        found, as_fitted, todo = set[Item](), set[Item](), list(items)
        while todo:
            if (x := todo.pop()) in found:
                continue
            is_changing = not changing.isdisjoint(self.families(x))
            if isinstance(x, Variable):
                todo += formulas_of(x) if is_changing or not isinstance(x, Latent | Imputed) else []
            elif x in self.leaves:
                (todo.append if is_changing else as_fitted.add)(self.leaves[x])
            elif not is_changing and changing & self.statistics.across(x):
                continue
            elif isinstance(x.op, Dim):  # a variable's length is known without its value
                todo += x.inputs if (space := self.counted(x)) and space.length is None else []
            elif not x.is_constant:
                todo += x.inputs
            found.add(x)
        return found | as_fitted

    def row_families(self, leaf: Node) -> set[Space]:
        """Those of its first axis, and of any other that has independent outcomes."""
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
                matrices = [
                    formulas.get(y, y)
                    for y in operands
                    if y.ndim > 1 and family in self.families(y)
                ]
                if leaf in set(reads(matrices)):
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

    def _declared(self, x: Variable) -> AxisSpaces:
        return tuple(
            self.dims[dim] if dim else None if static == 1 else Space(n)
            for dim, n, static in zip(x.dims, x.shape, x.node.type.shape)
        )

    def _tie(self, x: Variable) -> list[Use]:
        """Merge a variable's axes with those of its formulas, and give its own uses."""
        own, uses = self._axes[x.name], list[Use]()
        axes = {node: self._spaces.operand(node, uses) for node in formulas_of(x)}
        if not isinstance(x, Latent | Observed):
            for pair in zip(own, axes[x.node]):
                merge(pair)
            return uses
        for shape in _shapes_of(x):
            for space, n in zip(reversed(own), reversed(shape)):
                merge([space, self._spaces.sized(n) if _is_open(n) else None])

        def unpaired(node: Node) -> dict[int, int]:
            """The axes that the distribution's shape may not show: fixed ones, and a series'."""
            is_shown = [n is None and not event_rank(x) for n in node.type.shape]
            lengths = {i: y.root.length for i, y in enumerate(axes[node]) if y and not is_shown[i]}
            return {i: n for i, n in lengths.items() if n is not None}

        for holder in x.distribution, getattr(x, "restriction", None):
            for node, i, place in paired_axes(holder, x.shape, unpaired):
                merge([own[place], axes[node][i]])
        series: list[Any] = []
        tree_map(x.distribution, (Series, Derived), series.append, recompute=False)
        for i, space in enumerate(own[len(own) - event_rank(x) :]):
            if space:
                uses.append(
                    Use(UseKind.ACCUMULATES if series and not i else UseKind.COUPLES, space)
                )
        return uses

    def _tie_results(self) -> None:
        """A result with an entry for each row lies along the rows, though it was made in pieces."""
        rows = [y for x in self.variables if isinstance(x, Data) for y in self.axes(x)[:1] if y]
        for x in self.variables:
            for space, dim in zip(self.axes(x), x.dims):
                if space and not dim and isinstance(x, Deterministic | Observed):
                    alike = (
                        y for y in rows if y.family is space.family and y.length == space.length
                    )
                    merge([space, next(alike, None)])

    def _tie_lookups(self) -> None:
        """What an index looks up lies along the dimension that it counts along."""
        for uses in self._spaces.uses.values():
            for kind, space, key, _ in uses:
                index = None if key is None or not key.inputs else self.leaves.get(key.inputs[0])
                if kind is UseKind.LOOKS_UP and isinstance(index, Index):
                    merge([self.dims[index.into], space])


def _counts(variables: Sequence[Variable]) -> dict[Node, Space]:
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
