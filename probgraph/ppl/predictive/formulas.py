"""A model's formulas on the working entries: the fitted ones that are needed, and the new ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from probgraph import core as pg
from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.node import Node
from probgraph.core.graph.sizes import Dim
from probgraph.core.graph.traversal import known_value, rebuild, substitute
from probgraph.core.graph.types import ShapeError
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.identity import Output, require
from probgraph.core.primitives.indexing import Index, InRange
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.random import Keys
from probgraph.core.primitives.reductions import Sum
from probgraph.core.primitives.shapes import ToShape, as_length
from probgraph.distributions.derived.loops import reads
from probgraph.ppl.predictive.dependence import Item
from probgraph.ppl.predictive.entries import Places, UnknownError, extend_constant, gather, new_mask
from probgraph.ppl.predictive.fitted import Counterfactual, Simulation
from probgraph.ppl.predictive.spaces import JOINING, ORDERING, Space, Use, UseKind, families
from probgraph.ppl.spec.variables import Data, event_rank

# A fitted entry counts as unchanged within this share of the spread of them all, which leaves room
# for a solver's error and for the rounding in a factorisation.
_TOLERANCE = 1e-4
_INCONSISTENT = (
    "its value at the fitted entries changes when the new ones are joined to them, so the fit "
    "does not determine a prediction. Write it so that no entry depends on later ones, or fit "
    "the model again with the new entries as gaps"
)
_FIXED_LENGTH = (
    "Some length in it was fixed when the model was built. Let it follow the data, as with dims= "
    "or shape=x.shape[0] - 1."
)
_NEW_POSITIONS = (
    "It picks entries by positions that are partly fitted and partly new, along labels that have "
    "moved. Declare the positions with Model.index, or keep the fitted labels first."
)


class Formulas(Simulation):
    """Evaluates formulas on the working entries of each space.

    Statistics keep their values from `fitted`, and aggregates are taken over the asked entries.
    Where an op may carry new entries into fitted ones, each draw checks that it did not.
    """

    def __init__(self, fitted: Counterfactual, rng: Keys) -> None:
        super().__init__(fitted.new_data, rng)
        self._fitted, self._layout = fitted, fitted.new_data.layout
        self._dependence = dependence = fitted.new_data.dependence
        self._statistics = dependence.statistics
        # The families whose fitted entries must come out as they were fitted.
        self._guarded = self._layout.changing - dependence.systems - self._layout.replaced
        self._unchecked: dict[Node, set[Space]] = {}  # those along which a node may have changed
        self._totals: set[Node] = set()  # the aggregates, and what reads them

    def _operand(self, reader: Item, node: Node) -> Node:
        """The value of a node for one reader, on the working entries and checked if need be."""
        value = self(node)
        if self._needs_check(reader, node):
            old = self._fitted.of(node)
            places = self._places(node, old.shape, value.shape)
            value = self._if_unchanged(value, value, old, places)
        plain = {x.axis: x.space for x in self._uses(reader, UseKind.PLAIN) if x.operand is node}
        if not plain:
            return value
        return extend_constant(value, self._layout.working(map(plain.get, range(node.ndim))))

    def _needs_check(self, reader: Item, node: Node) -> bool:
        """Whether a node's fitted entries may have changed, and this is the last chance to see."""
        unchecked = self._unchecked.get(node, set())
        if isinstance(reader, Node):
            if reader.type.parts or node.type.parts or not self._statistics.reads_values(reader):
                return False
            unchecked = unchecked - self._dependence.families(reader)
        elif event_rank(reader) and node in self._totals:  # its fitted entries are conditioned on
            unchecked = self._guarded & self._dependence.families(node)
        # A deterministic of all the entries, such as their sum from the end, is free to change.
        is_scored = node in self._statistics.scored
        return any(is_scored or self._layout.computes_extra(x) for x in unchecked)

    def _places(self, item: Item, old: Sequence[int], new: Sequence[int]) -> Places:
        static = (item if isinstance(item, Node) else item.node).type.shape
        return self._layout.places(self._dependence.axes(item), static, old, new)

    def _if_unchanged(self, result: Node, value: Node, old: Node, places: Places) -> Node:
        """`result`, once the fitted entries of `value` are known to equal those of `old`."""
        new, was = pg.astype(value, float), pg.astype(gather(old, places), float)
        if new.shape != was.shape:
            raise UnknownError(_FIXED_LENGTH)
        if not (finite := pg.where(pg.isfinite(was), was, 0)).size:
            return result
        slack = _TOLERANCE * (finite.max() - finite.min()) + 1e-9 * abs(finite).max()
        holds = ~pg.any((abs(new - was) > slack) & ~new_mask(old.shape, places))
        if holds.is_constant and not known_value(holds):
            raise UnknownError(f"I{_INCONSISTENT[1:]}.")
        return require(result, holds, f"in {self._label}, {_INCONSISTENT}")

    def _overlay(self, node: Node, compute: Callable[[Node], Node]) -> Node:
        """The fitted value of a node at its fitted entries, and that of `compute` at new ones."""
        old = self._fitted.of(node)
        if not self._is_changing(node):
            return old
        value = compute(node)
        places = self._places(node, old.shape, value.shape)
        return pg.where(new_mask(old.shape, places), value, gather(old, places))

    def _is_changing(self, item: Item) -> bool:
        return not self._layout.changing.isdisjoint(self._dependence.families(item))

    def _uses(self, item: Item, *kinds: UseKind) -> list[Use]:
        """Each of an item's uses of these kinds, along the families that have other entries."""
        uses = [x for x in self._dependence.uses.get(item, ()) if x.kind in kinds]
        distinct = {(x.kind, x.space, id(x.operand), x.axis): x for x in uses}
        return [x for x in distinct.values() if x.space.family in self._layout.changing]

    def _require_joined(self, item: Item) -> None:
        """Refuse an optional variable that couples entries which the required ones left out."""
        for use in self._uses(item, *JOINING):
            if not self._layout.can_couple(use.space.family, is_ordered=use.kind in ORDERING):
                raise UnknownError(
                    "It depends on entries that were not needed. Name it in var_names."
                )

    def _compute(self, node: Node) -> Node:
        if not node.inputs:  # a latent that stands for gaps
            return self._fitted(node)
        if isinstance(node.op, Dim):  # its array may lack data that nothing else needs
            length = self._layout.length(self._dependence.counted_space(node))
            return node.op(self(node.inputs[0])) if length is None else pg.constant(length)
        is_fixed = self._statistics.across_rows(node) & self._fitted.changed_rows
        if is_fixed or self._statistics.across(node) & self._layout.changing:
            return self._overlay(node, self._apply)
        return self._apply(node)

    def _apply(self, node: Node) -> Node:
        """The node's op on the working entries of its inputs."""
        self._require_joined(node)
        keys = {x.operand: x.space for x in self._uses(node, UseKind.LOOKS_UP)}
        inputs = [
            self._working_positions(node, x, keys[x]) if x in keys else self._operand(node, x)
            for x in node.inputs
        ]
        for use in self._uses(node, UseKind.REDUCES):
            if use.space.family not in self._statistics.across(node):
                inputs = self._restrict_to_asked(node, use, inputs)
                self._totals.add(node)
        if not self._totals.isdisjoint(node.inputs):
            self._totals.add(node)
        for place, space in self._fixed_lengths(node).items():
            if space in self._layout.entries and node.inputs[place].is_constant:
                inputs[place] = as_length(self._layout.length(space))
        coupled = families(x.space for x in self._uses(node, UseKind.COUPLES, UseKind.SHIFTS))
        if node.op.bodies:
            self._refuse_new_positions(node, coupled)
        inherited = set[Space]().union(*(self._unchecked.get(x, ()) for x in node.inputs))
        along = self._guarded if node.type.parts else self._dependence.families(node)
        self._unchecked[node] = self._guarded & (coupled | (inherited & along))
        try:
            return rebuild(node, inputs)
        except ShapeError as error:
            raise UnknownError(f"{_FIXED_LENGTH} {error}") from None

    def _fixed_lengths(self, node: Node) -> dict[int, Space | None]:
        """The space whose length each input holds, for those that may be a fitted constant."""
        if isinstance(node.op, ToShape):
            return dict(enumerate(self._dependence.axes(node), start=1))
        if not isinstance(node.op, Loop):
            return {}
        bound, _, stop = node.inputs[:3]
        steps = [x.space for x in self._uses(node, UseKind.PLAIN) if x.operand is bound]
        return {0: steps[0], 2: steps[0] if stop is bound else None} if steps else {}

    def _working_positions(self, node: Node, key: Node, space: Space) -> Node:
        """The positions of a lookup, along the working entries of a space."""
        entries = self._layout.entries.get(space)
        if key.is_constant or entries is None or not isinstance(key.op, InRange):
            return self._operand(node, key)
        positions = self._operand(key, key.inputs[0])
        self._unchecked[key] = self._unchecked.get(key.inputs[0], set())
        if entries.asked_places is None or not self._counts_along_asked(key.inputs[0]):
            return InRange()(positions, as_length(len(entries.working)))
        if any(map(self._layout.computes_extra, self._dependence.families(key))):
            raise UnknownError(_NEW_POSITIONS)
        return pg.constant(entries.asked_places)[positions]

    def _counts_along_asked(self, positions: Node) -> bool:
        """Whether positions count among the asked entries: new data, an argmax, or from the end."""
        if (known := known_value(positions)) is not None:
            return bool((known < 0).all())
        return any(
            self._is_given(x) or (self._uses(x, UseKind.REDUCES) and not self._statistics.across(x))
            for x in reads([positions])
        )

    def _is_given(self, node: Node) -> bool:
        """Whether the node is an array of data that has a new value."""
        x, is_count = self._dependence.leaves.get(node), node in self._dependence.counts
        return type(x) is Data and x.name in self.new_data.given and not is_count

    def _refuse_new_positions(self, node: Node, coupled: set[Space]) -> None:
        """Refuse new positions in a loop or a branch, where they cannot become working ones."""
        has_moved = any(map(self._layout.computes_extra, coupled - self._dependence.outcomes))
        if has_moved and any(self._is_given(x) and x.dtype.kind == "i" for x in reads([node])):
            raise UnknownError(_NEW_POSITIONS)

    def _restrict_to_asked(self, node: Node, use: Use, inputs: list[Node]) -> list[Node]:
        """The inputs of an aggregate, on the asked entries alone."""
        layout, op, x = self._layout, node.op, use.operand
        has_weights = isinstance(op, Contract) and any(y.is_constant for y in node.inputs)
        may_be_mean = has_weights or isinstance(op, Sum)
        entries = layout.entries.get(use.space)
        is_resized = entries is not None and len(entries.asked) != use.space.length
        if may_be_mean and is_resized and x is not None and x.type.shape[use.axis]:
            raise UnknownError(
                "It sums an array whose length was fixed when the model was built, so a mean "
                "would be off. Give its latents dims=, and declare its arrays with Model.data."
            )
        # A loop's last state, and the first few entries, are those of all the working entries.
        is_last_state = isinstance(op, Output) and isinstance(node.inputs[0].op, Loop)
        is_end = x is None and (is_last_state or isinstance(op, Index))
        if is_end or not layout.computes_extra(use.space.family):
            return inputs
        if layout.is_derived(use.space) or (x is None and not isinstance(op, Elementwise | Cast)):
            raise UnknownError(
                "It is computed across entries of which only some are asked for, and those cannot "
                "be told apart in it. Ask for the fitted entries too, before the new ones."
            )
        pairs = zip(node.inputs, inputs)
        if x is None:  # it reads a length as a number
            return [self._asked_length(y) if self._dependence.is_length(y) else z for y, z in pairs]
        places = layout.asked_places(use.space if i == use.axis else None for i in range(x.ndim))
        return [gather(z, places) if y is x else z for y, z in pairs]

    def _asked_length(self, length: Node) -> Node:
        """An integer that follows from lengths, with those of the asked entries."""
        values = {}
        for x in reads([length]):
            if isinstance(x.op, Dim) or x in self._dependence.counts:
                asked = self._layout.asked.get(self._dependence.counted_space(x))
                values[x] = self(x) if asked is None else pg.constant(len(asked))
        return substitute([length], values)[0]
