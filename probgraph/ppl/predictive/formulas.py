"""A model's formulas on the working entries: the fitted ones that are needed, and the new ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph import known_value, rebuild, substitute
from probgraph.core.loops.op import Loop
from probgraph.core.node import Node
from probgraph.core.ops.casting import Cast
from probgraph.core.ops.contraction import Contract
from probgraph.core.ops.identity import Output, require
from probgraph.core.ops.indexing import Index, InRange
from probgraph.core.ops.noise import Keys
from probgraph.core.ops.pointwise import Elementwise
from probgraph.core.ops.reductions import Sum
from probgraph.core.ops.shapes import Dim, ToShape, as_length
from probgraph.distributions.derived.histories import reads
from probgraph.ppl import labels
from probgraph.ppl.predictive.dependence import Item
from probgraph.ppl.predictive.entries import Places, UnknownError, gathered, new_among
from probgraph.ppl.predictive.setting import can_grow
from probgraph.ppl.predictive.spaces import Kind, Space, Use, families
from probgraph.ppl.predictive.worlds import Counterfactual, Drawing
from probgraph.ppl.variables import Data

# A fitted entry counts as unchanged within this share of the spread of them all, which leaves room
# for a solver's error and for the rounding in a factorisation.
_TOLERANCE = 1e-4
_INCONSISTENT = (
    "its value at the fitted entries changes when the new ones are joined to them, so the fit "
    "does not determine a prediction. Write it so that no entry depends on later ones, or fit "
    "the model again with the new entries as gaps"
)


class Formulas(Drawing):
    """A world whose spaces have their working entries.

    Statistics keep their values from `fitted`, and aggregates are taken over the asked entries.
    Where an op may carry new entries into fitted ones, each draw checks that it did not.
    """

    def __init__(self, fitted: Counterfactual, rng: Keys) -> None:
        super().__init__(fitted.setting, rng)
        self._fitted, self._dependence = fitted, fitted.setting.dependence
        self._entries, self._changing = self.setting.entries, self.setting.changing
        whole = families(space for space, x in self._entries.items() if x.is_whole)
        self._watched = self._changing - self._dependence.systems - whole
        self._suspect: dict[Node, set[Space]] = {}  # the families along which each is unchecked

    def operand(self, reader: Item, node: Node) -> Node:
        """The value of a node as a reader takes it: checked if it leaves a family unchecked."""
        value = self(node)
        kept = self._dependence.families(reader) if isinstance(reader, Node) else set()
        if isinstance(reader, Node) and not self._dependence.statistics.reads_values(reader):
            kept = self._watched
        is_parts = (isinstance(reader, Node) and reader.type.parts) or node.type.parts
        if not is_parts and (suspect := self._suspect.get(node, set()) - kept):
            if node in self._dependence.statistics.scored or any(
                map(self.setting.selects, suspect)
            ):
                value = self.unchanged(value, self._fitted.of(node), node)
        plain = {
            use.axis: use.space for use in self._uses(reader, Kind.PLAIN) if use.operand is node
        }
        if not (plain and node.ndim):
            return value
        entries = (self._entries.get(plain.get(axis)) for axis in range(node.ndim))  # type: ignore[arg-type]
        return _followed(node, [x and x.working for x in entries])

    def unchanged(self, value: Node, old: Node, item: Item, places: Places | None = None) -> Node:
        """`value`, once its fitted entries are known to equal those of `old`."""
        places = self.setting.places(item, old.shape, value.shape) if places is None else places
        new, was = pg.astype(value, float), pg.astype(gathered(old, places), float)
        finite = pg.where(pg.isfinite(was), was, 0)
        if not finite.size:
            return value
        slack = _TOLERANCE * (finite.max() - finite.min()) + 1e-9 * abs(finite).max()
        holds = ~pg.any((abs(new - was) > slack) & ~new_among(old.shape, places))
        if holds.is_constant and not known_value(holds):
            raise UnknownError(f"{_INCONSISTENT.capitalize()}.")
        return require(value, holds, f"in {self._label}, {_INCONSISTENT}")

    def overlaid(self, node: Node, compute: Any) -> Node:
        """The fitted value of a node, with what `compute` gives at any new entries."""
        old = self._fitted.of(node)
        if self._changing.isdisjoint(self._dependence.families(node)):
            return old
        value = compute()
        places = self.setting.places(node, old.shape, value.shape)
        return pg.where(new_among(old.shape, places), value, gathered(old, places))

    def _computed(self, node: Node) -> Node:
        if not node.inputs:  # a latent that stands for gaps
            return self._fitted(node)
        if isinstance(node.op, Dim) and (length := self._length(node)) is not None:
            return pg.constant(length)
        if not self._changing.isdisjoint(self._dependence.statistics.across(node)):
            return self.overlaid(node, lambda: self._applied(node))
        return self._applied(node)

    def _length(self, node: Node) -> int | None:
        """The value of a `Dim`, if it is known without the array, which may lack its data."""
        if (space := self._dependence.counted(node)) in self._entries:
            return len(self._entries[space].working)  # type: ignore[index]
        return None if space is None or self.setting.is_derived(space) else space.length

    def _uses(self, item: Item, *kinds: Kind) -> list[Use]:
        uses = dict.fromkeys(self._dependence.uses.get(item, ()))
        return [x for x in uses if x.kind in kinds and x.space.family in self._changing]

    def _applied(self, node: Node) -> Node:
        keys = {
            use.operand: use for use in self._uses(node, Kind.LOOKS_UP) if use.operand is not None
        }
        inputs = [
            self._key(node, keys[x]) if x in keys else self.operand(node, x) for x in node.inputs
        ]
        for use in {
            (id(x.operand), x.axis, x.space): x for x in self._uses(node, Kind.REDUCES)
        }.values():
            if use.space.family not in self._dependence.statistics.across(node):
                inputs = self._aggregated(node, use, inputs)
        for place, space in self._fixed_lengths(node):
            inputs[place] = as_length(len(self._entries[space].working))
        own = self._watched if node.type.parts else self._dependence.families(node)
        coupled = families(use.space for use in self._uses(node, Kind.COUPLES, Kind.SHIFTS))
        coupled.update(*(self._suspect.get(x, ()) for x in node.inputs))
        if not isinstance(node.op, Dim):
            self._suspect[node] = coupled & own & self._watched
        if node.op.bodies:
            self._refuse_new_positions(node)
        return rebuild(node, inputs)

    def _fixed_lengths(self, node: Node) -> list[tuple[int, Space]]:
        """The inputs that hold a fitted length as a constant, each with its space."""
        found: list[tuple[int, Any]] = []
        if isinstance(node.op, ToShape):
            found = list(enumerate(self._dependence.axes(node), start=1))
        elif isinstance(node.op, Loop):
            steps = [
                use.space for use in self._uses(node, Kind.PLAIN) if use.operand is node.inputs[0]
            ]
            found = [(i, x) for x in steps for i in (0, 2) if node.inputs[i] is node.inputs[0]]
        return [(i, x) for i, x in found if x in self._entries and node.inputs[i].is_constant]

    def _key(self, node: Node, use: Use) -> Node:
        """The positions of a lookup, along the working entries."""
        key, entries = use.operand, self._entries.get(use.space)
        assert key is not None
        if key.is_constant or entries is None or not isinstance(key.op, InRange):
            return self.operand(node, key)
        positions = self.operand(key, key.inputs[0])
        self._suspect[key] = self._suspect.get(key.inputs[0], set())
        if entries.chosen is None or not self._counts_along_asked(key.inputs[0]):
            return InRange()(positions, as_length(len(entries.working)))
        if any(map(self.setting.selects, self._dependence.families(key))):
            raise UnknownError(_NEW_POSITIONS)
        return pg.constant(entries.chosen)[positions]

    def _counts_along_asked(self, positions: Node) -> bool:
        """New positions do, as do those of a largest entry, and those from the end."""
        if positions.is_constant:
            return bool((known_value(positions) < 0).all())  # type: ignore[operator]
        statistics = self._dependence.statistics
        return any(
            self._is_given(x) or (not statistics.across(x) and self._uses(x, Kind.REDUCES))
            for x in reads([positions])
        )

    def _is_given(self, node: Node) -> bool:
        x = self._dependence.leaves.get(node)
        return (
            type(x) is Data and x.name in self.setting.given and node not in self._dependence.counts
        )

    def _refuse_new_positions(self, node: Node) -> None:
        """Within a loop or a branch, positions cannot be turned into working ones."""
        looked_up = (
            families(x.space for x in self._uses(node, Kind.COUPLES)) - self._dependence.outcomes
        )
        if any(map(self.setting.selects, looked_up)):
            if any(self._is_given(x) and x.dtype.kind == "i" for x in reads([node])):
                raise UnknownError(_NEW_POSITIONS)

    def _aggregated(self, node: Node, use: Use, inputs: Sequence[Node]) -> list[Node]:
        """The inputs of an aggregate, on the asked entries alone."""
        entries, x = self._entries.get(use.space), use.operand
        is_resized = entries is not None and len(entries.asked) != use.space.length
        if is_resized and isinstance(node.op, Sum | Contract) and x.type.shape[use.axis]:  # type: ignore[union-attr]
            if isinstance(node.op, Sum) or any(y.is_constant for y in node.inputs):
                raise UnknownError(
                    "It sums an array whose length was fixed when the model was built, so a mean "
                    "would be off. Give its latents dims=, and declare its arrays with Model.data."
                )
        is_last = isinstance(node.op, Output) and isinstance(node.inputs[0].op, Loop)
        if not self.setting.selects(use.space.family) or is_last:
            return list(inputs)
        if x is None and isinstance(node.op, Index):  # the first few entries
            return list(inputs)
        is_length = x is None and isinstance(node.op, Elementwise | Cast)
        if (entries is None and self.setting.is_derived(use.space)) or (
            x is None and not is_length
        ):
            raise UnknownError(
                "It is computed across entries of which only some are asked for, and those cannot "
                "be told apart in it. Ask for the fitted entries too, before the new ones."
            )
        if entries is None:
            return list(inputs)
        if is_length:
            return [
                self._asked_length(y) if self._dependence.is_length(y) else z
                for y, z in zip(node.inputs, inputs)
            ]
        places = [entries.chosen if axis == use.axis else None for axis in range(x.ndim)]  # type: ignore[union-attr]
        return [gathered(z, places) if y is x else z for y, z in zip(node.inputs, inputs)]

    def _asked_length(self, length: Node) -> Node:
        """An integer that follows from lengths, with those of the asked entries."""
        sources = [
            x for x in reads([length]) if isinstance(x.op, Dim) or x in self._dependence.counts
        ]
        entries = {x: self._entries.get(self._dependence.counted(x)) for x in sources}  # type: ignore[arg-type]
        return substitute(
            [length], {x: pg.constant(len(y.asked)) if y else self(x) for x, y in entries.items()}
        )[0]


_NEW_POSITIONS = (
    "It picks entries by positions that are partly fitted and partly new, along labels that have "
    "moved. Declare the positions with Model.index, or keep the fitted labels first."
)


def _followed(array: Node, places: Places) -> Node:
    """A plain array of the formula, on the working entries."""
    value = known_value(array)
    assert value is not None
    grown = [axis for axis, x in enumerate(places) if x is not None and (x < 0).any()]
    if all(labels.is_uniform(value, axis) for axis in grown):
        return pg.asarray(gathered(array, places))
    if len(grown) == 2 and places[0] is places[1] and can_grow(value, 0):
        return pg.where(np.eye(len(places[0]), dtype=bool), array[0, 0], array[0, 1])  # type: ignore[arg-type]
    raise UnknownError(
        f"It uses a plain array of shape {array.shape}, which has no values for the new entries. "
        "Declare that array with Model.data, and give its new value in data=."
    )
