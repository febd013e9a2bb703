"""Which axes of a model's graph run over the same entries, and what each op does along them."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probgraph import core as pg
from probgraph.core.control_flow.cond import Cond
from probgraph.core.control_flow.cumulative import Cumulative
from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.body import Body
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.sizes import Dim
from probgraph.core.graph.traversal import evaluate, known_length, known_value
from probgraph.core.primitives import indexing
from probgraph.core.primitives.casting import Cast
from probgraph.core.primitives.creation import Iota
from probgraph.core.primitives.identity import Identity, Output
from probgraph.core.primitives.linalg.matrices import Cholesky, Inverse, Solve, SolveTriangular
from probgraph.core.primitives.pointwise import Elementwise
from probgraph.core.primitives.shapes import Concatenate, Reshape, SumTo, ToShape
from probgraph.core.primitives.sorting import Argsort, Interp, Searchsorted, Sort
from probgraph.distributions.derived.loops import reads
from probgraph.ppl.labels.signatures import (
    index_key,
    mask_of,
    reshape_sources,
    signature_of,
)

_PROBE = 10_007  # a length that no offset or multiple leaves as it is
_SQUARE = Cholesky | Inverse | Solve | SolveTriangular


class Space:
    """The entries that some axes run over, such as a table's rows.

    Axes that meet are merged into one space. Spaces whose lengths follow from each other, as a
    series and its differences do, are of one family. Both are found by union-find.

    Attributes:
        length: The fitted number of entries, if it is known.
    """

    def __init__(self, length: int | None = None) -> None:
        self.length = length
        self._parents = {"root": self, "family": self}

    @property
    def root(self) -> Space:
        """The representative of all the spaces that were merged with this one."""
        return self._find("root")

    @property
    def family(self) -> Space:
        """The representative of its family."""
        return self._find("family")

    def _find(self, kind: str) -> Space:
        x = self
        while (parent := x._parents[kind]) is not x:
            x._parents[kind], x = parent._parents[kind], parent
        return x


AxisSpaces = tuple[Space | None, ...]  # None for an axis of length 1, which broadcasts


def merge(spaces: Iterable[Space | None]) -> Space | None:
    """Make one space of those that meet. One whose length differs only broadcasts."""
    roots = sorted((x.root for x in spaces if x), key=lambda x: x.length == 1)
    for x in roots[1:]:
        first = roots[0].root
        if None in (x.length, first.length) or x.length == first.length:
            relate([first, x])
            x.root._parents["root"] = first
            first.length = x.length if first.length is None else first.length
    return roots[0].root if roots else None


def relate(spaces: Iterable[Space | None]) -> None:
    """Put the spaces in one family."""
    for first, second in itertools.pairwise(filter(None, spaces)):
        second.family._parents["family"] = first.family


def families(axes: Iterable[Space | None]) -> set[Space]:
    return {x.family for x in axes if x}


class UseKind(enum.Enum):
    """What an op does along a space, other than to treat each entry by itself."""

    PLAIN = enum.auto()  # it reads a constant array that lies along the space
    REDUCES = enum.auto()  # it computes across the entries
    LOOKS_UP = enum.auto()  # it picks entries by position
    COUPLES = enum.auto()  # an entry of its result may depend on any other
    SHIFTS = enum.auto()  # likewise, and their order matters
    ACCUMULATES = enum.auto()  # an entry depends on its position and on earlier ones alone


ORDERING = UseKind.SHIFTS, UseKind.ACCUMULATES
JOINING = (
    UseKind.LOOKS_UP,
    UseKind.COUPLES,
    *ORDERING,
)  # these need the fitted entries beside new ones


class Use(NamedTuple):
    """What an op does along a space, with the operand and the axis that it does so to."""

    kind: UseKind
    space: Space
    operand: Node | None = None
    axis: int = 0


class Spaces:
    """The spaces of the axes of a graph's nodes. Each node is visited when it is first needed.

    Args:
        leaves: The axes of its variables.
        sizes: For each scalar leaf that is a length, the space that it counts.

    Attributes:
        uses: What each node does along spaces.
        counted: For each integer that follows from lengths alone, the spaces of those.
    """

    def __init__(
        self, leaves: Mapping[Node, AxisSpaces], sizes: Mapping[Node, Space | None]
    ) -> None:
        self._axes: dict[Node, Any] = dict(leaves)  # a node with several results has a list
        self._sizes = dict(sizes)
        self.uses: defaultdict[Node, list[Use]] = defaultdict(list)
        self.counted = {x: {s} for x, s in sizes.items() if s and not x.type.is_inexact}
        self._positions: set[Node] = set()  # arrays that hold just 0, 1, 2, ...

    def of(self, node: Node) -> AxisSpaces:
        """The space of each axis. A constant has none, since unrelated ones are the same node."""
        for x in toposort([node], stop=lambda x: x.is_constant or x in self._axes):
            if x not in self._axes:
                self._axes[x] = (None,) * x.ndim if x.is_constant else self._visit(x)
        return () if node.type.parts else tuple(x and x.root for x in self._axes[node])

    def operand(self, node: Node, uses: list[Use]) -> AxisSpaces:
        """As `of`, but a constant gets spaces for this one use, which is added to `uses`."""
        if node in self._positions:
            uses += [Use(UseKind.ACCUMULATES, x) for x in self.of(node) if x]
        if not node.is_constant:
            return self.of(node)
        axes = _new_spaces(node.type.shape)
        uses += [Use(UseKind.PLAIN, x, node, i) for i, x in enumerate(axes) if x]
        return axes

    def of_length(self, size: Any) -> Space | None:
        """The space whose length is the given int or scalar node."""
        if not isinstance(size, Node) or size.is_constant:
            return _new_spaces([known_length(size) if isinstance(size, Node) else size])[0]
        self.of(size)
        if size not in self._sizes:
            sources = [x for x in reads([size]) if x in self._sizes and _is_source(x)]
            is_same = size in self.counted and _probe_length(size, sources) == _PROBE
            spaces = [self._sizes[x] for x in sources]
            self._sizes[size] = space = merge(spaces) if is_same else Space()
            relate([space, *spaces])
        return self._sizes[size]

    def _visit(self, node: Node) -> Any:
        op, uses = node.op, self.uses[node]
        if isinstance(op, Output):
            found = self._axes[node.inputs[0]][op.position]
            inputs = [x for y in node.inputs[0].inputs for x in self.of(y) if x]
            uses += [Use(UseKind.REDUCES, x) for x in inputs if x.family not in families(found)]
            return found
        if isinstance(op, Dim):
            self._sizes[node] = space = self.of(node.inputs[0])[op.axis]
            self.counted[node] = {space} if space else set()
            return ()
        self._note_lengths(node)
        if isinstance(op, Iota) or self._holds_positions(node):
            self._positions.add(node)
        exempt = self._unordered_positions(node)
        operands = [self.of(x) if x in exempt else self.operand(x, uses) for x in node.inputs]
        if isinstance(op, Loop):
            return self._visit_loop(node, operands)
        if isinstance(op, Cond):
            branches = [
                self._visit_body(node, body, node.inputs[1:], operands[1:]) for body in op.bodies
            ]
            return [tuple(map(merge, zip(*pair))) for pair in zip(*branches)]
        if isinstance(op, indexing.Index | indexing.Update):
            return self._visit_index(node, operands)
        if isinstance(op, Reshape):
            return self._visit_reshape(node, operands[0])
        found = self._visit_by_signature(node, operands)
        if isinstance(op, ToShape):
            found = tuple(merge([x, self.of_length(n)]) for x, n in zip(found, node.inputs[1:]))
        return found

    def _note_lengths(self, node: Node) -> None:
        """Note a length that enters a formula as a number. It is a reduction, as a mean is."""
        varying = [x for x in node.inputs if not x.is_constant]
        counted = {space for x in varying for space in self.counted.get(x, ())}
        if not isinstance(node.op, Elementwise | Cast | Identity):
            return
        if node.type.is_inexact:
            self.uses[node] += [Use(UseKind.REDUCES, x) for x in counted]
        elif not node.ndim and all(x in self.counted for x in varying):
            self.counted[node] = counted
        elif node.ndim and not isinstance(node.op, Identity):
            self.uses[node] += [Use(UseKind.COUPLES, x) for x in counted]

    def _holds_positions(self, node: Node) -> bool:
        """Whether the node only reshapes, casts or adds zero to the array 0, 1, 2, ..."""
        if not node.inputs or node.inputs[0] not in self._positions:
            return False
        if node.op is pg.add:
            return node.inputs[1].is_constant and not np.any(known_value(node.inputs[1]))
        if isinstance(node.op, indexing.Index):  # such as [:, None]
            return set(node.op.pattern) <= {None, Ellipsis, indexing.Span(None, None, None)}
        return isinstance(node.op, Reshape | Cast | indexing.InRange)

    def _unordered_positions(self, node: Node) -> set[Node]:
        """The operands 0, 1, 2, ... whose order does not matter, as in an identity matrix."""
        held = self._positions.intersection(node.inputs)
        if node in self._positions:
            return held
        if isinstance(node.op, indexing.Index | indexing.Update):
            return held.difference(node.inputs[: 1 + isinstance(node.op, indexing.Update)])
        is_diagonal = node.op in (pg.equal, pg.not_equal) and len(held) == 2
        return held if is_diagonal else set()

    def _visit_by_signature(self, node: Node, operands: list[AxisSpaces]) -> Any:
        """The axes of a result, by merging the operands' axes that the op's signature joins."""
        op, uses = node.op, self.uses[node]
        if isinstance(op, Iota):
            return (self.of_length(node.inputs[0]),)
        if isinstance(op, Cumulative) and (along := operands[0][op.axis]):
            uses.append(Use(UseKind.ACCUMULATES, along))
        if isinstance(op, Cast | Identity | Cumulative):
            return operands[0]
        if isinstance(op, indexing.Nonzero):
            relate([kept := Space(), *operands[0]])
            return None, kept
        if (signature := _signature(node)) is None:
            return self._visit_unknown(node, operands)
        keys, result = signature
        meeting = defaultdict(list)
        for x, axes, names in zip(node.inputs, operands, keys):
            for i, (space, key) in enumerate(zip(axes, names)):
                meeting[key].append(space)
                if space and (key is None or key not in result):
                    uses.append(Use(UseKind.REDUCES, space, x, i))
        parts = [x for x in meeting.pop("part", ()) if not x or x.length != 0]
        met = {key: merge(spaces) for key, spaces in meeting.items() if key is not None}
        if isinstance(op, _SQUARE) and (side := met[-2]):
            uses.append(Use(UseKind.COUPLES, side))
        if isinstance(op, Concatenate):
            length = node.type.shape[op.axis]
            met["part"] = parts[0] if len(parts) == 1 else self._shifted_space(node, parts, length)
        blank = _new_spaces(node.type.shape)
        return tuple(met.get(key) or new for key, new in zip(result, blank))

    def _shifted_space(
        self, node: Node, sources: Sequence[Space | None], length: int | None
    ) -> Space | None:
        """A space whose entries are some of those of `sources`, at other positions."""
        relate([space := Space(length), *sources])
        self.uses[node].append(Use(UseKind.SHIFTS, space))
        return None if length == 1 else space

    def _visit_unknown(self, node: Node, operands: list[AxisSpaces]) -> Any:
        """An op with no rule may couple everything. Its results lie along its operands."""
        spaces = [x for axes in operands for x in axes if x]
        self.uses[node] += [Use(UseKind.COUPLES, x) for x in spaces]
        shapes = [x.type.shape for x in node.inputs]
        open_spaces = [x for pair in zip(operands, shapes) for x, n in zip(*pair) if n is None]

        def axes_of(shape: tuple[int | None, ...]) -> AxisSpaces:
            if alike := [axes for axes, other in zip(operands, shapes) if other == shape]:
                return alike[0]
            found = _new_spaces(shape)
            if None in shape:
                relate([*(x for x, n in zip(found, shape) if n is None), *open_spaces])
            return found

        if node.type.parts:
            return [axes_of(x.shape) for x in node.type.parts]
        found = axes_of(node.type.shape)
        self.uses[node] += [
            Use(UseKind.REDUCES, x) for x in spaces if x.family not in families(found)
        ]
        return found

    def _visit_reshape(self, node: Node, old: AxisSpaces) -> AxisSpaces:
        new = [None if known_length(n) == -1 else self.of_length(n) for n in node.inputs[1:]]
        new = [x or y for x, y in zip(new, _new_spaces(node.type.shape))]
        for x, source in zip(new, reshape_sources(node)):
            merge([x, None if source is None else old[source]])
        before, after = ([x.root for x in axes if x] for axes in (old, new))
        lost, gained = ([x for x in a if x not in b] for a, b in [(before, after), (after, before)])
        relate([*lost, *gained])
        if len(gained) > 1:  # as when days are put in weeks
            self.uses[node].append(Use(UseKind.SHIFTS, gained[0]))
        return tuple(new)

    def _visit_index(self, node: Node, operands: list[AxisSpaces]) -> AxisSpaces:
        writes, uses = isinstance(node.op, indexing.Update), self.uses[node]
        key = index_key(node)
        axes_of, source = dict(zip(node.inputs, operands)), enumerate(operands[0])
        kept: list[Space | None] = []
        for item in key:
            if item is None or item is Ellipsis:
                kept += [None] * (item is None)
                continue
            axis, space = next(source)
            if isinstance(item, slice):
                kept.append(space and self._slice_space(node, space, axis, item))
            elif space and (mask := mask_of(item)) is not None and not item.inputs[0].is_constant:
                merge([space, *self.of(mask)])
            elif space and not self._picks_itself(node.inputs[0], axis, space, item):
                uses.append(Use(UseKind.LOOKS_UP, space, item, axis))
                if writes and not item.ndim:
                    uses.append(Use(UseKind.SHIFTS, space))
        arrays = [x for x in key if isinstance(x, Node)]
        columns = itertools.zip_longest(*(reversed(axes_of[x]) for x in arrays))
        where = indexing.array_axes(key)
        picked = (*kept[: where.start], *reversed([*map(merge, columns)]), *kept[where.start :])
        if not writes:
            return picked
        for pair in zip(picked, operands[1]):
            merge(pair)
        for x, axes in (node.inputs[1], where), *((x, range(x.ndim)) for x in arrays):
            uses += [Use(UseKind.REDUCES, space, x, i) for i in axes if (space := axes_of[x][i])]
        return operands[0]

    def _picks_itself(self, source: Node, axis: int, space: Space, key: Node) -> bool:
        """Whether the key is 0, 1, 2, ... along the very axis that it looks up."""
        is_open = source.type.shape[axis] is None
        return key in self._positions and is_open and space.root in self.of(key)

    def _slice_space(self, node: Node, space: Space, axis: int, span: slice) -> Space | None:
        start, stop, step = (0 if x is None else x for x in (span.start, span.stop, span.step))
        bounds = [x for x in (start, stop, step) if isinstance(x, Node)]
        if not bounds and start == 0 and span.stop is None and step in (0, 1):
            return space
        is_fixed = not bounds and step >= 0 and (stop > 0 <= start or start < 0 >= stop)
        if is_fixed and isinstance(node.op, indexing.Index):  # the first few, or the last few
            self.uses[node] += [
                Use(UseKind.REDUCES, space, node.inputs[0] if start < 0 else None, axis),
                Use(UseKind.LOOKS_UP, space),
            ]
            return _new_spaces([len(range(start, stop, step or 1))])[0]
        part = self._shifted_space(node, [space, *map(self.of_length, bounds)], None)
        is_head = isinstance(stop, Node) and span.start is None and span.step is None
        return merge([part, self.of_length(stop)]) if is_head else part

    def _visit_loop(self, node: Node, operands: list[AxisSpaces]) -> list[AxisSpaces]:
        op = node.op
        _, consts, init, xs = op.split_inputs(operands)
        steps = merge([self.of_length(node.inputs[0]), *(x[0] for x in xs)])
        arguments = [(), *consts, *init, *(x[1:] for x in xs)]
        outputs = self._visit_body(node, op.body, [pg.constant(0), *node.inputs[3:]], arguments)
        updates, ys, _ = op.split_outputs(outputs)
        if steps and (init or op.body.arguments[0] in set(reads(op.body.outputs))):
            self.uses[node].append(
                Use(UseKind.SHIFTS if op.reverse else UseKind.ACCUMULATES, steps)
            )
        if steps and node.inputs[0].is_constant:
            self.uses[node].append(Use(UseKind.PLAIN, steps, node.inputs[0]))
        carries = [tuple(map(merge, zip(*pair))) for pair in zip(init, updates)]
        return [*carries, *((steps, *y) for y in ys), ()]

    def _visit_body(
        self, node: Node, body: Body, inputs: Sequence[Node], axes: Sequence[AxisSpaces]
    ) -> list[AxisSpaces]:
        """The axes of a body's outputs. A body is not rewritten, so each use in it couples."""
        counts = [i for i, x in enumerate(inputs) if x in self.counted or i in body.size_positions]
        sizes = {body.arguments[i]: self.of_length(inputs[i]) for i in counts if not inputs[i].ndim}
        inner, uses = Spaces(dict(zip(body.arguments, axes)), sizes), list[Use]()
        outputs = [inner.operand(x, uses) for x in body.outputs]
        for use in itertools.chain(uses, *inner.uses.values()):
            kind = (
                use.kind if use.kind in (UseKind.SHIFTS, UseKind.ACCUMULATES) else UseKind.COUPLES
            )
            self.uses[node].append(Use(kind, use.space))
        return outputs


def _signature(node: Node) -> tuple[list[Any], Any] | None:
    """`signature_of`, with the further ops that keep rows apart."""
    op, ranks = node.op, [x.ndim for x in node.inputs]
    trailing = [range(-n, 0) for n in (*ranks, node.ndim)]
    if isinstance(op, SumTo):
        return trailing[:1], [None if n == 1 else i for i, n in zip(trailing[-1], node.type.shape)]
    if isinstance(op, Searchsorted | Interp):
        where = isinstance(op, Searchsorted)
        return [trailing[i] if i == where else [0] for i in range(len(ranks))], trailing[-1]
    if isinstance(op, _SQUARE):
        columns = -1 if len(ranks) > 1 else -2
        return [[*trailing[0][:-1], -2], *trailing[1:-1]], [*trailing[-1][:-1], columns]
    if isinstance(op, Argsort):
        return None
    if isinstance(op, Sort):  # what comes out is no longer in rows
        kept = [None if i == op.axis else i for i in range(node.ndim)]
        return [kept], kept
    return signature_of(node) if ranks else None


def _new_spaces(shape: Sequence[int | None]) -> AxisSpaces:
    return tuple(None if n == 1 else Space(n) for n in shape)


def _is_source(node: Node) -> bool:
    return isinstance(node.op, Dim) or not node.inputs


def _probe_length(size: Node, sources: Sequence[Node]) -> int | None:
    """What a length would be if those that it follows from were all `_PROBE`."""
    return int(evaluate([size], {x: np.asarray(_PROBE) for x in sources})[0]) if sources else None
