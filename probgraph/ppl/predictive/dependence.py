"""How a model's variables lie along its spaces, and what it computes across their entries.

A node that reduces a space is one of two things. If it goes back into the rows, as the mean in
x - x.mean() does, or into a prior, it is a *statistic*: part of how the model was set up, which
keeps its fitted value. Otherwise it is an *aggregate*, such as a total or a matrix product, and is
taken over the entries that are asked for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from probgraph import core as pg
from probgraph.core.graph import rebuild, substitute, users
from probgraph.core.node import Node, toposort
from probgraph.core.ops.reductions import Logsumexp, Sum
from probgraph.core.ops.shapes import Dim, Reshape
from probgraph.core.specialise import size_variables
from probgraph.distributions import Derived
from probgraph.distributions.combinators.independent import finest
from probgraph.distributions.derived.histories import reads
from probgraph.distributions.holders import mapped, nodes_of
from probgraph.distributions.lengths import Series
from probgraph.ppl.alignment import paired_axes
from probgraph.ppl.ledger import Ledger, labels_of, system_dims
from probgraph.ppl.predictive.spaces import Axes, Kind, Space, Spaces, Use, families, merge
from probgraph.ppl.variables import Data, Deterministic, Imputed, Index, Latent, Observed, Variable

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
        uses: What each node, and each variable's distribution, does along spaces.
        statistics: For each statistic, the families that it is taken across.
        outcomes: The families along which something is observed.
        systems: The families of the model's `system_dims`.
    """

    def __init__(self, model: Ledger, variables: Sequence[Variable]) -> None:
        self.variables = variables
        self.dims = {dim: Space(len(x)) for dim, x in labels_of(model).items()}
        self.leaves = {x.node: x for x in variables if not isinstance(x, Deterministic)}
        self.leaves |= {x.node.inputs[0]: x for x in variables if getattr(x, "gaps", None)}
        self._axes = {x.name: self._declared(x) for x in variables}
        sizes = set(
            size_variables([pg.zeros(n) for x in variables for n in _lengths(x) if _is_open(n)])
        )
        sizes.update(size_variables([y for x in variables for y in formulas_of(x)]))
        self.counts = {
            x.node: Space(int(x.value) if x.value.dtype.kind == "i" else None)
            for x in variables
            if isinstance(x, Data) and x.node in sizes and not x.shape
        }
        axes = {leaf: self._axes[x.name] for leaf, x in self.leaves.items()}
        self._spaces = Spaces(axes, self.counts)
        own = {x: self._tie(x) for x in variables if not isinstance(x, Data)}
        self._order = toposort((y for x in own for y in formulas_of(x)), stop=self.is_leaf)
        for node in self._order:
            self._tie_lookups(node)
        found: dict[Any, list[Use]] = {**self._spaces.uses, **own}
        self.uses = {x: [use._replace(space=use.space.root) for use in found[x]] for x in found}
        self.dims = {dim: x.root for dim, x in self.dims.items()}
        self.counts = {leaf: x.root for leaf, x in self.counts.items()}
        self.systems = families(self.dims.get(dim) for dim in system_dims(model))
        self.outcomes = {y for x in variables if is_outcome(x) for y in families(self.axes(x))}
        self.statistics: defaultdict[Node, set[Space]] = defaultdict(set)
        self._in_rows: defaultdict[Node, set[Space]] = defaultdict(set)
        self._find_statistics()

    def axes(self, item: Item) -> Axes:
        """The space of each axis of a variable or a node."""
        if isinstance(item, Node):
            return self._spaces.of(item)
        return tuple(x and x.root for x in self._axes[item.name])

    def counted(self, node: Node) -> Space | None:
        """The space whose length a `Dim` node or a count is."""
        return (
            self.counts.get(node)
            if node in self.leaves
            else self.axes(node.inputs[0])[node.op.axis]
        )

    def is_length(self, node: Node) -> bool:
        """Whether it is an integer that follows from lengths alone."""
        return node in self._spaces.counted

    def is_leaf(self, node: Node) -> bool:
        return node.is_constant or node in self.leaves

    def needed(self, items: Iterable[Item], changing: set[Space]) -> set[Item]:
        """All that must be computed for these, if some families have other entries."""
        found, as_fitted, todo = set[Item](), set[Item](), list(items)
        while todo:
            if (x := todo.pop()) in found:
                continue
            found.add(x)
            is_changing = not changing.isdisjoint(families(self.axes(x)))
            if isinstance(x, Variable):
                todo += formulas_of(x) if is_changing or not isinstance(x, Latent | Imputed) else []
            elif x in self.leaves:
                (todo.append if is_changing else as_fitted.add)(self.leaves[x])
            elif isinstance(x.op, Dim) and getattr(self.counted(x), "length", None) is not None:
                continue
            elif changing.isdisjoint(self.statistics.get(x, ())) or is_changing:
                todo += [] if x.is_constant else x.inputs
            else:
                found.remove(x)
        return found | as_fitted

    def with_fitted_statistics(self, fitted: Mapping[Node, Node]) -> dict[Node, Node]:
        """Each node as a formula whose statistics read the `fitted` values of these leaves."""
        rows = {leaf: self._row_families(self.leaves[leaf]) for leaf in fitted}
        new: dict[Node, Node] = {}
        for node in self._order:
            new[node] = node if self.is_leaf(node) else rebuild(node, [new[x] for x in node.inputs])
            if across := self._in_rows.get(node):
                held = {leaf: x for leaf, x in fitted.items() if rows[leaf] & across}
                (new[node],) = substitute([new[node]], held)
        return new

    def _row_families(self, x: Variable) -> set[Space]:
        """Those of its first axis, and of any along which independent outcomes lie."""
        return families(self.axes(x)[:1]) | (families(self.axes(x)) & self._independent)

    @property
    def _independent(self) -> set[Space]:
        batches = (
            self.axes(x)[: len(x.shape) - event_rank(x)] for x in self.variables if is_outcome(x)
        )
        return {family for axes in batches for family in families(axes)}

    def _declared(self, x: Variable) -> Axes:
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
        for lengths in getattr(x, "lengths", ()), _shape_of(x):
            for space, n in zip(reversed(own), reversed(lengths)):
                merge([space, self._spaces.sized(n) if _is_open(n) else None])

        def unpaired(node: Node) -> dict[int, int | None]:
            is_sized = [n is None and not event_rank(x) for n in node.type.shape]
            known = {i: y.root.length for i, y in enumerate(axes[node]) if y and not is_sized[i]}
            return {i: n for i, n in known.items() if n is not None}

        for holder in x.distribution, getattr(x, "restriction", None):
            for node, i, place in paired_axes(holder, x.shape, unpaired):
                merge([own[place], axes[node][i]])
        series: list[Any] = []
        mapped(x.distribution, (Series, Derived), series.append, settle=False)  # type: ignore[arg-type]
        for i, space in enumerate(own[len(own) - event_rank(x) :]):
            if space:
                uses.append(Use(Kind.ACCUMULATES if series and not i else Kind.COUPLES, space))
        return uses

    def _tie_lookups(self, node: Node) -> None:
        """What an index looks up lies along the dimension that it counts along."""
        for use in self._spaces.uses.get(node, ()):
            if use.kind is Kind.LOOKS_UP and use.operand is not None:
                if isinstance(index := self.leaves.get(use.operand.inputs[0]), Index):
                    merge([self.dims[index.into], use.space])

    def _find_statistics(self) -> None:
        reached: defaultdict[Node, set[Space]] = defaultdict(set)  # the families that it goes into
        scored, in_prior = set[Node](), set[Node]()
        for x in self.variables:
            for node in formulas_of(x):
                reached[node] |= families(self.axes(x))
            scored.update(formulas_of(x) if isinstance(x, Latent | Observed) else ())
            in_prior.update(formulas_of(x) if isinstance(x, Latent | Imputed) else ())
        sizing = set(reads([n for x in self._order for n in x.op.size_operands(x)]))
        readers, independent = users(self._order), self._independent
        for node in reversed(self._order):
            own = families(self.axes(node))
            if node in scored:
                reached[node] |= own
            for use in list(self.uses.get(node, ())):
                family = use.space.family
                is_length = use.operand is None and not node.ndim and node in sizing
                if not _reduces(use) or family in self.systems:
                    continue
                if family in own or is_length:
                    self.uses[node].append(Use(Kind.COUPLES, use.space))
                    self.uses[node] = [
                        x for x in self.uses[node] if x is not use or x.kind is not Kind.REDUCES
                    ]
                elif family in independent or not _is_normaliser(node, readers):
                    is_gather = use.kind is Kind.LOOKS_UP and use.operand.ndim  # type: ignore[union-attr]
                    if family in reached[node] or (node in in_prior and not is_gather):
                        self.statistics[node].add(family)
                        if family in reached[node] or family in self.outcomes:
                            self._in_rows[node].add(family)
            if not (self.is_leaf(node) or isinstance(node.op, Dim)):
                for x in node.inputs:
                    reached[x] |= reached[node]
                scored.update(node.inputs if node in scored else ())
                in_prior.update(node.inputs if node in in_prior else ())
        self.scored = scored


def formulas_of(x: Variable) -> list[Node]:
    """The nodes that a variable is computed or drawn from."""
    if isinstance(x, Latent | Observed):
        return nodes_of(
            [x.distribution, getattr(x, "restriction", None), getattr(x, "lengths", ())]
        )
    return [x.node] if isinstance(x, Deterministic) else []


def event_rank(x: Variable) -> int:
    """How many of a variable's last axes hold entries that its distribution draws together."""
    return finest(x.distribution).event_dim if isinstance(x, Latent | Observed) else 0


def is_outcome(x: Variable) -> bool:
    return type(x) is Observed


def uses_along(
    dependence: Dependence, items: Collection[Item], family: Space, *kinds: Kind
) -> Iterator[tuple[Item, Use]]:
    """The uses of these kinds that the items make of a family."""
    for x in items:
        for use in dependence.uses.get(x, ()):
            if use.kind in kinds and use.space.family is family:
                yield x, use


def _shape_of(x: Latent | Observed) -> tuple[Any, ...]:
    return x.distribution.batch_shape + x.distribution.event_shape


def _lengths(x: Variable) -> tuple[Any, ...]:
    return (*getattr(x, "lengths", ()), *_shape_of(x)) if isinstance(x, Latent | Observed) else ()


def _is_open(length: Any) -> bool:
    return isinstance(length, Node) and not length.is_constant


def _reduces(use: Use) -> bool:
    """A lookup of a fixed number of entries, such as the first, leaves the space as a sum does."""
    if use.kind is Kind.LOOKS_UP:
        return use.operand is not None and use.operand.type.is_static
    return use.kind is Kind.REDUCES


def _is_normaliser(node: Node, readers: Mapping[Node, list[Node]]) -> bool:
    """Whether it makes shares that add up to 1, as in a softmax. Those must go on doing so."""
    if not isinstance(node.op, Sum):
        return isinstance(node.op, Logsumexp)
    (terms,), kept = node.inputs, [x for x in readers[node] if isinstance(x.op, Reshape)]
    return any(
        x.op is pg.log if x.op is not pg.divide and terms.op is pg.exp else _divides(x, terms)
        for total in (node, *kept)
        for x in readers[total]
    )


def _divides(node: Node, terms: Node) -> bool:
    return node.op is pg.divide and node.inputs[0] is terms
