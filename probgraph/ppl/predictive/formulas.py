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
    """A world whose spaces have their working entries.

    Statistics keep their values from `fitted`, and aggregates are taken over the asked entries.
    Where an op may carry new entries into fitted ones, each draw checks that it did not.
    """

    def __init__(self, fitted: Counterfactual, rng: Keys) -> None:
        super().__init__(fitted.setting, rng)
        self._fitted, self._layout = fitted, fitted.setting.layout
        self._dependence, self._statistics = (
            self.setting.dependence,
            self.setting.dependence.statistics,
        )
        self._watched = self._layout.changing - self._dependence.systems - self._layout.whole
        self._suspect: dict[Node, set[Space]] = {}  # the families along which each is unchecked
        self._totals: set[Node] = set()  # the aggregates, and what reads them

    def _operand(self, reader: Item, node: Node) -> Node:
        """The value of a node as a reader takes it: checked, if its rows go no further."""
        value, suspect = self(node), self._suspect.get(node, set())
        if isinstance(reader, Node):
            is_used = self._statistics.reads_values(reader) and not (
                reader.type.parts or node.type.parts
            )
            suspect = suspect - self._dependence.families(reader) if is_used else set()
        elif event_rank(reader) and node in self._totals:  # its fitted entries are conditioned on
            suspect = self._watched & self._dependence.families(node)
        # A mere report on all of the entries, such as their sum from the end, may be what it is.
        if suspect and (node in self._statistics.scored or any(map(self._layout.selects, suspect))):
            old = self._fitted.of(node)
            value = self._if_unchanged(
                value, value, old, self._places(node, old.shape, value.shape)
            )
        plain = {x.axis: x.space for x in self._uses(reader, UseKind.PLAIN) if x.operand is node}
        return (
            extend_constant(value, self._layout.working(map(plain.get, range(node.ndim))))
            if plain
            else value
        )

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

    def _overlaid(self, node: Node, compute: Callable[[Node], Node]) -> Node:
        """The fitted value of a node, with what `compute` gives at any new entries."""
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
        uses = {
            (x.kind, x.space, id(x.operand), x.axis): x for x in self._dependence.uses.get(item, ())
        }
        return [
            x for x in uses.values() if x.kind in kinds and x.space.family in self._layout.changing
        ]

    def _require_joined(self, item: Item) -> None:
        """The entries suit the variables that are required, and may not suit some other."""
        for use in self._uses(item, *JOINING):
            if not self._layout.suits(use.space.family, is_ordered=use.kind in ORDERING):
                raise UnknownError(
                    "It depends on entries that were not needed. Name it in var_names."
                )

    def _computed(self, node: Node) -> Node:
        if not node.inputs:  # a latent that stands for gaps
            return self._fitted(node)
        if isinstance(node.op, Dim):  # its array may lack data that nothing else needs
            length = self._layout.length(self._dependence.counted(node))
            return node.op(self(node.inputs[0])) if length is None else pg.constant(length)
        is_held = self._statistics.across_rows(node) & self._fitted.changed_rows
        if is_held or self._statistics.across(node) & self._layout.changing:
            return self._overlaid(node, self._applied)
        return self._applied(node)

    def _applied(self, node: Node) -> Node:
        """The node's op on the working entries of its inputs."""
        self._require_joined(node)
        keys = {x.operand: x.space for x in self._uses(node, UseKind.LOOKS_UP)}
        inputs = [
            self._key(node, x, keys[x]) if x in keys else self._operand(node, x)
            for x in node.inputs
        ]
        for use in self._uses(node, UseKind.REDUCES):
            if use.space.family not in self._statistics.across(node):
                inputs = self._aggregated(node, use, inputs)
                self._totals.add(node)
        self._totals.update([] if self._totals.isdisjoint(node.inputs) else [node])
        for place, space in self._fixed_lengths(node).items():
            if space in self._layout.entries and node.inputs[place].is_constant:
                inputs[place] = as_length(self._layout.length(space))
        coupled = families(x.space for x in self._uses(node, UseKind.COUPLES, UseKind.SHIFTS))
        if node.op.bodies:
            self._refuse_new_positions(node, coupled)
        inherited = set[Space]().union(*(self._suspect.get(x, ()) for x in node.inputs))
        own = self._watched if node.type.parts else self._dependence.families(node)
        self._suspect[node] = self._watched & (coupled | (inherited & own))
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

    def _key(self, node: Node, key: Node, space: Space) -> Node:
        """The positions of a lookup, along the working entries of a space."""
        entries = self._layout.entries.get(space)
        if key.is_constant or entries is None or not isinstance(key.op, InRange):
            return self._operand(node, key)
        positions = self._operand(key, key.inputs[0])
        self._suspect[key] = self._suspect.get(key.inputs[0], set())
        if entries.chosen is None or not self._counts_along_asked(key.inputs[0]):
            return InRange()(positions, as_length(len(entries.working)))
        if any(map(self._layout.selects, self._dependence.families(key))):
            raise UnknownError(_NEW_POSITIONS)
        return pg.constant(entries.chosen)[positions]

    def _counts_along_asked(self, positions: Node) -> bool:
        """New positions do, as do those of a largest entry, and those from the end."""
        if (known := known_value(positions)) is not None:
            return bool((known < 0).all())
        return any(
            self._is_given(x) or (self._uses(x, UseKind.REDUCES) and not self._statistics.across(x))
            for x in reads([positions])
        )

    def _is_given(self, node: Node) -> bool:
        x = self._dependence.leaves.get(node)
        return (
            type(x) is Data and x.name in self.setting.given and node not in self._dependence.counts
        )

    def _refuse_new_positions(self, node: Node, coupled: set[Space]) -> None:
        """Within a loop or a branch, positions cannot be turned into working ones."""
        has_moved = any(map(self._layout.selects, coupled - self._dependence.outcomes))
        if has_moved and any(self._is_given(x) and x.dtype.kind == "i" for x in reads([node])):
            raise UnknownError(_NEW_POSITIONS)

    def _aggregated(self, node: Node, use: Use, inputs: list[Node]) -> list[Node]:
        """The inputs of an aggregate, on the asked entries alone."""
        layout, x = self._layout, use.operand
        is_mean = isinstance(node.op, Sum) or (
            isinstance(node.op, Contract) and any(y.is_constant for y in node.inputs)
        )
        is_resized = (
            use.space in layout.entries and len(layout.asked[use.space]) != use.space.length
        )
        if is_mean and is_resized and x is not None and x.type.shape[use.axis]:
            raise UnknownError(
                "It sums an array whose length was fixed when the model was built, so a mean "
                "would be off. Give its latents dims=, and declare its arrays with Model.data."
            )
        # A loop's last state, and the first few entries, are those of all that are computed.
        is_end = (
            isinstance(node.inputs[0].op, Loop)
            if isinstance(node.op, Output)
            else isinstance(node.op, Index)
        )
        if not layout.selects(use.space.family) or (x is None and is_end):
            return inputs
        if layout.is_derived(use.space) or (
            x is None and not isinstance(node.op, Elementwise | Cast)
        ):
            raise UnknownError(
                "It is computed across entries of which only some are asked for, and those cannot "
                "be told apart in it. Ask for the fitted entries too, before the new ones."
            )
        if x is None:
            is_length = self._dependence.is_length
            return [
                self._asked_length(y) if is_length(y) else z for y, z in zip(node.inputs, inputs)
            ]
        places = layout.chosen(use.space if i == use.axis else None for i in range(x.ndim))
        return [gather(z, places) if y is x else z for y, z in zip(node.inputs, inputs)]

    def _asked_length(self, length: Node) -> Node:
        """An integer that follows from lengths, with those of the asked entries."""
        values = {}
        for x in reads([length]):
            if isinstance(x.op, Dim) or x in self._dependence.counts:
                asked = self._layout.asked.get(self._dependence.counted(x))
                values[x] = self(x) if asked is None else pg.constant(len(asked))
        return substitute([length], values)[0]
