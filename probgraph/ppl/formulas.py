"""What is done to a formula or a distribution as it enters a model, or meets new data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from probgraph.core.leaves import LabelledConstant, Shared
from probgraph.core.node import Node, toposort
from probgraph.distributions.base.tree import nodes_of, rebuilt
from probgraph.ppl import arithmetic, axes, codes
from probgraph.ppl.alignment import Alignment
from probgraph.ppl.axes import Axes, Axis


class Context(NamedTuple):
    """What is known of a model's leaves.

    Attributes:
        values: A constant for each leaf of data.
        leaves: The axes of each leaf.
        dimensions: The order along each dimension.
        lookups: For each leaf that holds positions, the dimension that they count along.
        safe: The formulas whose arithmetic has been seen to, as keys. It grows.
    """

    values: Mapping[Node, Node]
    leaves: Mapping[Node, Axes]
    dimensions: Mapping[str, Axis]
    lookups: Mapping[Node, str]
    safe: dict[Node, None]

    def prepared(self, holder: Any, own: Axes) -> tuple[Any, Axes]:
        """A node or a distribution that is safe to compute, for a variable with these axes.

        Its operands are aligned by label, and its arithmetic cannot wrap. The axes that are
        returned have gained its labels.
        """
        if self._has_labels(holder, own):
            holder, own = self._alignment().aligned(holder, self._current(own))
        return self.checked(holder), own

    def checked(self, holder: Any) -> Any:
        """A node or a distribution that looks up no missing code, and whose sums cannot wrap."""
        nodes = nodes_of(holder)
        codes.refuse_missing(nodes, self.values)
        safe = nodes
        if arithmetic.is_at_risk(toposort(nodes, stop=self.safe.__contains__), self.safe):
            safe = arithmetic.without_overflow(arithmetic.widened(nodes), self.values)
        self.safe.update(dict.fromkeys(filter(arithmetic.is_final, toposort(safe))))
        changes = {old: new for old, new in zip(nodes, safe) if new is not old}
        return rebuilt(holder, changes) if changes else holder

    def neighbours(self, distribution: Any) -> list[Axis]:
        """The axes whose order the values of an observed variable may take."""
        is_needed = self._has_labels(distribution, ())
        return self._alignment().neighbours(distribution) if is_needed else []

    def _has_labels(self, holder: Any, own: Axes) -> bool:
        """Whether any pandas or xarray object has entered. If not, all goes by position."""
        found = [*own, *(x for y in self.leaves.values() for x in y)]
        return any(x and (x.name or (x.has_index and not x.is_stated)) for x in found) or any(
            isinstance(x.op, LabelledConstant | Shared) and x.op.indexes
            for x in toposort(nodes_of(holder))
        )

    def _alignment(self) -> Alignment:
        leaves = {x: self._current(own) for x, own in self.leaves.items()}
        lookups = {x: self.dimensions[dim] for x, dim in self.lookups.items()}
        stated = {dim for dim, x in self.dimensions.items() if x.is_stated}
        return Alignment(leaves, lookups, stated)

    def _current(self, own: Axes) -> Axes:
        """The axes, with all that has become known of their dimensions."""
        found = [self.dimensions.get(x.dim or "") if x else None for x in own]
        return tuple(axes.filled(x, dim) if x and dim else x for x, dim in zip(own, found))
