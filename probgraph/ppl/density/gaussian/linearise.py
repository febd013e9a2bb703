"""Reading the form of a node from its graph, whichever linear ops it is spelt with."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from scipy import sparse

from probgraph import core as pg
from probgraph.core.control_flow.cumulative import Cumsum
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.traversal import dependents, known_value
from probgraph.core.primitives.contraction import Contract
from probgraph.core.primitives.elementwise import (
    GUARD,
    SELECT,
    add,
    divide,
    multiply,
    negative,
    subtract,
)
from probgraph.core.primitives.identity import Identity
from probgraph.core.primitives.indexing import Update, fill
from probgraph.core.primitives.linalg.matrices import LinearSolve
from probgraph.core.primitives.linalg.signal import Convolve
from probgraph.core.primitives.reductions import Sum
from probgraph.core.primitives.shapes import Concatenate
from probgraph.core.primitives.sorting import Interp
from probgraph.core.rewrites.rule import number
from probgraph.ppl.density.gaussian.costs import TooCostlyError
from probgraph.ppl.density.gaussian.degrees import AFFINE, degree_of
from probgraph.ppl.density.gaussian.forms import OFFSET, Atoms, Form, add_forms, stack_forms

MAX_TERMS = 2**25  # of one form
MAX_SPREAD_TERMS = 2**22  # of the copies of long sums, which a whitening can do without
WIDE_ROW = 64  # terms
Places = tuple[np.ndarray, np.ndarray, np.ndarray]


class Lineariser:
    """The forms of nodes that are affine in some sources.

    Args:
        sources: Where the entries of each source start in x.
        atoms: Gains the nodes that the forms' monomials read.
        offsets: Whether the forms have their terms that read no source.
        approximate: Whether to leave out a long sum that many entries read, as in x - mean(x),
            rather than refuse it.
    """

    def __init__(
        self,
        sources: Mapping[Node, int],
        atoms: Atoms,
        offsets: bool = True,
        approximate: bool = False,
    ) -> None:
        self._sources, self._atoms = sources, atoms
        self._offsets, self._approximate = offsets, approximate

    def __call__(self, output: Node) -> Form:
        order = toposort([output], stop=lambda x: x in self._sources or x.is_constant)
        self._readers = dependents(order, self._sources)
        opened = self._opened(order)
        order = toposort([output], stop=lambda x: x not in opened)
        uses = Counter(x for node in order if node in opened for x in node.inputs)
        self._forms: dict[Node, Form] = {}
        with np.errstate(all="ignore"):
            for node in filter(opened.__contains__, order):
                self._forms[node] = self._apply(node)
                uses.subtract(node.inputs)
                for x in (x for x in node.inputs if not uses[x]):
                    self._forms.pop(x, None)
            return self._form(output)

    def _opened(self, order: Sequence[Node]) -> set[Node]:
        """The nodes whose forms come from their inputs'.

        One that reads no source is opened only if it spreads out a few atoms, as sigma[group] does.
        """
        atoms, opened = dict[Node, int](), set[Node]()
        for node in order:
            atoms[node] = 0 if node.is_constant else node.size if not node.type.parts else 1
            if node in self._readers:
                opened |= {node} - self._sources.keys()
            elif atoms[node] and node.inputs and _is_linear_in_one_input(node):
                count = sum(atoms[x] for x in node.inputs)
                if count <= node.size / 2:
                    atoms[node] = count
                    opened.add(node)
        return opened

    def _form(self, node: Node) -> Form:
        if node in self._forms:
            return self._forms[node]
        size, each = node.size, np.arange(node.size)
        if node in self._sources:
            return Form(
                sparse.eye_array(size, format="csr"), self._sources[node] + each, _ones(size)
            )
        if (value := known_value(node)) is not None:
            column = sparse.csr_array(value.astype(float).reshape(size, 1))
            return Form(column, np.array([OFFSET]), _ones(1))
        numbers = self._atoms.numbers(node)[:, None]
        return Form(sparse.eye_array(size, format="csr"), np.full(size, OFFSET), numbers)

    def _operand(self, node: Node, x: Node, places: np.ndarray | None = None) -> Form:
        """Some entries of an input of the node: by default, its broadcast to the node's shape."""
        places = _places(x, node.shape) if places is None else np.ravel(places)
        if not self._offsets and node in self._readers and x not in self._readers:
            return Form(sparse.csr_array((len(places), 0)), np.zeros(0, int), _ones(0))
        form = self._form(x)
        if np.array_equal(places, np.arange(x.size)):
            return form
        widths, copies = form.widths(), np.bincount(places, minlength=x.size)
        is_spread = (widths > WIDE_ROW) & (copies > WIDE_ROW)
        # Means each read their own entries, unlike the rows of a basis.
        if len(form.take(np.flatnonzero(is_spread)).columns) > WIDE_ROW * is_spread.sum():
            if self._approximate:
                form, widths = form.times(1.0 - is_spread), widths * ~is_spread
            _require_room(int((widths * is_spread) @ copies), MAX_SPREAD_TERMS)
        _require_room(int(widths @ copies))
        return form.take(places)

    def _apply(self, node: Node) -> Form:
        op, inputs = node.op, node.inputs
        if op in (add, subtract, negative):
            signs = {add: (1, 1), subtract: (1, -1), negative: (-1,)}[op]
            forms = [self._operand(node, x) for x in inputs]
            return add_forms([x._replace(matrix=x.matrix * sign) for x, sign in zip(forms, signs)])
        if op in (multiply, divide):
            x, scale = inputs if op is divide else self._operand_and_scale(*inputs)
            return self._scale(
                self._operand(node, x), scale, _places(scale, node.shape), op is divide
            )
        if op is GUARD and number(inputs[2]) == -math.inf:  # the density itself still has the guard
            return self._operand(node, inputs[1])
        if op in (SELECT, GUARD):
            branches = zip(inputs[1:], (inputs[0], ~inputs[0]))
            return add_forms([self._mask(self._operand(node, x), on, node) for x, on in branches])
        if isinstance(op, Contract | Convolve):
            return self._contract(op, inputs, node.size)
        if isinstance(op, Interp):
            points, knots = (cast(np.ndarray, known_value(y)) for y in inputs[:2])
            return self._form(inputs[2]).mix(_interpolator(points.ravel(), knots))
        if isinstance(op, LinearSolve):
            matrix, right = inputs
            inverse = op(matrix, pg.broadcast_to(pg.eye(matrix.shape[-1]), matrix.shape))
            batch = tuple(range(3, node.ndim + 1))
            product = Contract((*batch, 0, 1), (*batch, 1, 2), (*batch, 0, 2))
            return self._contract(product, (inverse, right), node.size)
        if isinstance(op, Identity):
            return self._operand(node, inputs[0])
        return self._move(node)

    def _move(self, node: Node) -> Form:
        """The form of a node whose entries are copies or sums of its inputs'."""
        op, (x, *rest) = node.op, node.inputs
        entries, own = np.arange(x.size), np.arange(node.size).reshape(node.shape)
        if isinstance(op, Sum):
            targets = np.broadcast_to(np.expand_dims(own, op.axes), x.shape)
            return self._form(x).mix(_adder(targets, entries, node.size, x.size))
        if isinstance(op, Cumsum):
            _require_room(x.size * x.shape[op.axis])
            (later, earlier), lines = (
                np.tril_indices(x.shape[op.axis]),
                np.moveaxis(own, op.axis, 0),
            )
            return self._form(x).mix(_adder(lines[later], lines[earlier], x.size, x.size))
        if isinstance(op, Concatenate | Update):
            parts = node.inputs if isinstance(op, Concatenate) else node.inputs[:2]
            form = stack_forms([self._operand(node, y, np.arange(y.size)) for y in parts])
            ends = np.cumsum([y.size for y in parts])
            places = [np.arange(end - y.size, end).reshape(y.shape) for y, end in zip(parts, ends)]
            keys = [known_value(y) for y in node.inputs[len(parts) :]]
            if isinstance(op, Concatenate) or not op.adds:
                return form.take(op.evaluate(node, *places, *keys))
            targets = np.append(own, own[fill(op.pattern, keys)])
            return form.mix(_adder(targets, np.arange(ends[-1]), node.size, ends[-1]))
        return self._operand(
            node, x, op.evaluate(node, entries.reshape(x.shape), *map(known_value, rest))
        )

    def _operand_and_scale(self, a: Node, b: Node) -> tuple[Node, Node]:
        """The two sides of a product. The scale is the one that is surely a single monomial."""

        def rank(x: Node) -> tuple[bool, bool, bool]:
            return x in self._readers, not x.is_constant, x in self._forms

        return (a, b) if rank(a) >= rank(b) else (b, a)

    def _scale(self, form: Form, scale: Node, places: np.ndarray, divides: bool = False) -> Form:
        """Each row times, or over, an entry of a node that reads no source."""
        if (value := known_value(scale)) is not None:
            weights, monomials = value.astype(float).ravel(), _ones(scale.size)
        elif scale in self._forms and (own := self._forms[scale]).widths().max() == 1:
            weights, monomials = (
                own.matrix.sum(1),
                np.zeros((scale.size, own.monomials.shape[1]), int),
            )
            monomials[own.widths() == 1] = own.monomials[own.matrix.indices]
        else:
            weights, monomials = np.ones(scale.size), self._atoms.numbers(scale)[:, None]
        weights, monomials = (1 / weights, -monomials) if divides else (weights, monomials)
        return form.times(weights[places], monomials[places])

    def _mask(self, form: Form, condition: Node, node: Node) -> Form:
        places = _places(condition, node.shape)
        if (value := known_value(condition)) is None:
            return self._scale(form, condition, places)
        kept = np.flatnonzero(value.ravel()[places])
        return form.mix(_adder(kept, kept, node.size, node.size))

    def _contract(self, op: Contract | Convolve, inputs: Sequence[Node], size: int) -> Form:
        x, scale = self._operand_and_scale(*inputs)
        if isinstance(op, Convolve):
            in_scale, in_x, targets = _convolution_places(scale, x, size)
        else:
            op = op if scale is inputs[0] else Contract(op.right, op.left, op.out)
            in_scale, in_x, targets = product_places(op, scale, x)
        form = self._form(x)
        _require_room(int(form.widths()[in_x].sum()))
        if (value := known_value(scale)) is not None:
            weights = value.ravel()[in_scale]
            return form.mix(sparse.csr_array((weights, (targets, in_x)), (size, x.size)))
        each = np.arange(len(targets))
        return self._scale(form.take(in_x), scale, in_scale).mix(
            _adder(targets, each, size, len(each))
        )


def product_places(op: Contract, a: Node, b: Node) -> Places:
    """For each product that a contraction sums, its flat places in a, in b and in the result.

    The zeros of a constant `a` make no products.
    """
    lengths = dict(zip(op.left + op.right, a.shape + b.shape))
    others = [label for label in op.right if label not in op.left]
    repeats, value = math.prod(lengths[label] for label in others), known_value(a)
    in_a = np.arange(a.size) if value is None else np.flatnonzero(value)
    _require_room(len(in_a) * repeats)
    joint = (in_a[:, None] * repeats + np.arange(repeats)).ravel()
    labels = [*op.left, *others]

    def flat(wanted: Sequence[int]) -> np.ndarray:
        places = np.zeros(len(joint), int)
        for label in wanted:
            stride = math.prod(lengths[x] for x in labels[labels.index(label) + 1 :])
            places = places * lengths[label] + joint // stride % lengths[label]
        return places

    return in_a.repeat(repeats), flat(op.right), flat(op.out)


def _convolution_places(a: Node, b: Node, size: int) -> Places:
    """The same for the middle `size` entries of the convolution of two vectors."""
    _require_room(a.size * b.size)
    in_a, in_b = np.divmod(np.arange(a.size * b.size), b.size)
    targets = in_a + in_b - (a.size + b.size - 1 - size) // 2
    is_kept = (targets >= 0) & (targets < size)
    return in_a[is_kept], in_b[is_kept], targets[is_kept]


def _interpolator(x: np.ndarray, knots: np.ndarray) -> sparse.csr_array:
    """The matrix that takes values at the knots to their broken line at x."""
    left = (np.searchsorted(knots, x, "right") - 1).clip(0)
    right = (left + 1).clip(max=len(knots) - 1)
    gaps = knots[right] - knots[left]
    shares = np.where(gaps > 0, (x - knots[left]) / gaps, 0).clip(0)
    places = np.tile(np.arange(len(x)), 2), np.append(left, right)
    return sparse.csr_array((np.append(1 - shares, shares), places), (len(x), len(knots)))


def factors_of(product: Node) -> tuple[Node, Node, Places]:
    """The two sides of a square, a product or a contraction, and its `product_places`."""
    a, b = product.inputs[0], product.inputs[-1]
    if isinstance(product.op, Contract):
        return a, b, product_places(product.op, a, b)
    return a, b, (_places(a, product.shape), _places(b, product.shape), np.arange(product.size))


def _is_linear_in_one_input(node: Node) -> bool:
    is_plain = node.op not in (SELECT, GUARD) or node.inputs[0].is_constant
    operands = [AFFINE if i == (node.op in (SELECT, GUARD)) else 0 for i in range(len(node.inputs))]
    is_plain &= not isinstance(node.op, Cumsum | Convolve)
    return is_plain and degree_of(node, operands) == AFFINE


def _places(x: Node, shape: Sequence[int]) -> np.ndarray:
    return np.broadcast_to(np.arange(x.size).reshape(x.shape), shape).ravel()


def _ones(count: int) -> np.ndarray:
    """So many monomials with no factors."""
    return np.zeros((count, 0), int)


def _adder(targets: np.ndarray, sources: np.ndarray, size: int, width: int) -> sparse.csr_array:
    """The matrix that adds each source entry to its target."""
    places = np.ravel(targets), np.ravel(sources)
    return sparse.csr_array((np.ones(len(places[0])), places), (size, width))


def _require_room(terms: int, room: int = MAX_TERMS) -> None:
    if terms > room:
        raise TooCostlyError(f"its design matrix has more than {room:,} entries")
