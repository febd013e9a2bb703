"""Rules that translate JAX's first-order primitives into our ops.

A rule takes the equation and its operands. It returns None for a case that it does not cover.

Gathers and scatters read or write a batch of windows. They become NumPy's indexing, with JAX's way
of treating a bad index. Their axes have labels: an operand's is its number, and the batch's is
("batch", number).
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import INT
from probgraph.core.primitives.contraction import contract
from probgraph.core.primitives.linalg.matrices import Cholesky, SolveTriangular
from probgraph.core.rewrites.rule import number
from probgraph.inference.numpyro.jaxprs.values import Equation, fold_if_constant

Rule = Callable[..., Any]

_SAME_NAME = (
    "abs add ceil cos cosh exp exp2 expm1 floor log log1p sign sin sinh sqrt square stop_gradient "
    "tan tanh"
)
_ONE_OP: dict[str, Callable[..., Node]] = {
    **{name: getattr(pg, name) for name in _SAME_NAME.split()},
    **{f"a{f}": getattr(pg, f"arc{f}") for f in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "add_any": pg.add,
    "and": pg.bitwise_and,
    "atan2": pg.arctan2,
    "clamp": lambda low, x, high: pg.clip(x, low, high),
    "copy": lambda x: x,
    "digamma": pg.special.digamma,
    "eq": pg.equal,
    "erf": pg.special.erf,
    "erf_inv": pg.special.erfinv,
    "erfc": pg.special.erfc,
    "ge": pg.greater_equal,
    "gt": pg.greater,
    "is_finite": pg.isfinite,
    "le": pg.less_equal,
    "lgamma": pg.special.gammaln,
    "logistic": pg.sigmoid,
    "lt": pg.less,
    "max": pg.maximum,
    "min": pg.minimum,
    "ne": pg.not_equal,
    "neg": pg.negative,
    "not": pg.invert,
    "or": pg.bitwise_or,
    "pow": pg.power,
    "rsqrt": lambda x: 1 / pg.sqrt(x),
    "sub": pg.subtract,
    "xor": pg.bitwise_xor,
}
_REDUCTIONS: dict[str, Callable[..., Node]] = {
    "reduce_and": pg.all,
    "reduce_max": pg.max,
    "reduce_min": pg.min,
    "reduce_or": pg.any,
    "reduce_prod": pg.prod,
    "reduce_sum": pg.sum,
}


def _shape(equation: Equation) -> tuple[int, ...]:
    return tuple(equation.outvars[0].aval.shape)


def _cast_to_output(equation: Equation, *operands: Node) -> list[Node]:
    """The operands in the output's dtype, which for a product may be wider than theirs."""
    return [pg.astype(x, equation.outvars[0].aval.dtype) for x in operands]


def _entrywise(function: Callable[..., Node], _: Equation, *operands: Node) -> Node:
    return function(*operands)


def _reduce(function: Callable[..., Node], equation: Equation, x: Node) -> Node | None:
    is_bitwise = function in (pg.all, pg.any) and x.dtype != bool
    return None if is_bitwise or not x.size else function(x, tuple(equation.params["axes"]))


def _accumulate(function: Callable[..., Node], equation: Equation, x: Node) -> Node:
    axis = equation.params["axis"]
    if equation.params["reverse"]:
        return pg.flip(function(pg.flip(x, axis), axis), axis)
    return function(x, axis)


def _remainder(_: Equation, a: Node, b: Node) -> Node | None:
    """JAX's has the sign of the dividend, and ours that of the divisor."""
    return pg.sign(a) * (pg.abs(a) % pg.abs(b)) if a.dtype.kind == "i" else None


def _divide(equation: Equation, a: Node, b: Node) -> Node | None:
    if a.type.is_inexact:
        return a / b
    return None if (rest := _remainder(equation, a, b)) is None else (a - rest) // b


def _integer_power(equation: Equation, x: Node) -> Node:
    n = equation.params["y"]
    return pg.square(x) if n == 2 else x**n if n >= 0 else 1 / x**-n


def _select(_: Equation, which: Node, *cases: Node) -> Node:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = pg.where(which if which.dtype == bool else which >= i, case, result)
    return result


def _reshape_to(x: Node, shape: tuple[int, ...]) -> Node:
    """New axes in front are a broadcast, which the rewrites see through."""
    is_broadcast = len(shape) >= x.ndim and shape[len(shape) - x.ndim :] == x.shape
    return pg.broadcast_to(x, shape) if is_broadcast else pg.reshape(x, shape)


def _reshape(equation: Equation, x: Node) -> Node:
    order = equation.params.get("dimensions") if equation.primitive.name == "reshape" else None
    return _reshape_to(x if order is None else pg.transpose(x, order), _shape(equation))


def _broadcast(equation: Equation, x: Node) -> Node:
    shape, axes = _shape(equation), list(equation.params["broadcast_dimensions"])
    lengths = dict(zip(axes, x.shape))
    x = pg.transpose(x, np.argsort(axes).tolist()) if axes else x
    spread = [lengths.get(axis, 1) for axis in range(min(axes, default=len(shape)), len(shape))]
    return pg.broadcast_to(pg.reshape(x, spread), shape)


def _iota(equation: Equation) -> Node:
    shape, axis = _shape(equation), equation.params["dimension"]
    counts = np.arange(shape[axis], dtype=equation.outvars[0].aval.dtype)
    return pg.broadcast_to(counts.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)


def _slice(equation: Equation, x: Node) -> Node:
    p = equation.params
    return x[
        tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))
    ]


def _split(equation: Equation, x: Node) -> list[Node]:
    edges = itertools.accumulate(map(int, equation.params["sizes"][:-1]))
    return pg.split(x, list(edges), equation.params["axis"])


def _unstack(equation: Equation, x: Node) -> list[Node]:
    return [pg.take(x, i, equation.params["axis"]) for i in range(len(equation.outvars))]


def _pad(equation: Equation, x: Node, value: Node) -> Node | None:
    config, shape = equation.params["padding_config"], _shape(equation)
    if any(low < 0 or high < 0 for low, high, _ in config):
        return None
    key = tuple(slice(low, n - high, gap + 1) for (low, high, gap), n in zip(config, shape))
    return pg.broadcast_to(value, shape).at[key].set(x)


def _dot(equation: Equation, *operands: Node) -> Node:
    a, b = _cast_to_output(equation, *operands)
    (summed, their_summed), (batch, their_batch) = equation.params["dimension_numbers"]
    partner = dict(zip([*their_summed, *their_batch], [*summed, *batch]))
    left, right = range(a.ndim), [partner.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [label for label in [*left, *right] if label not in partner.values()]
    return contract(a, left, b, right, [*batch, *free])


def _cholesky(_: Equation, a: Node) -> Node:
    """The primitive reads the lower triangle, and ours the symmetric part."""
    if a.op is pg.divide and number(a.inputs[1]) == 2 and a.inputs[0].op is pg.add:
        first, second = a.inputs[0].inputs
        if second is first.mT:  # as jax.numpy makes it
            return Cholesky(checked=False)(first)
    return Cholesky(checked=False)(pg.tril(a) + pg.tril(a, -1).mT)


def _triangular_solve(equation: Equation, a: Node, b: Node) -> Node:
    p = equation.params
    is_transposed = p["transpose_a"] == p["left_side"]
    solve = SolveTriangular(p["lower"], is_transposed, p["unit_diagonal"], checked=False)
    return solve(a, b) if p["left_side"] else solve(a, b.mT).mT


class _Windows:
    """Windows of `sizes` in an array like `x`, moved to lie within it.

    Args:
        starts: For some axes, where each window begins, in the batch's shape. The rest begin at 0.

    Attributes:
        inside: Whether each window was within the array as it was given.
        labels: The axes of what `read` gives and `write` takes.
    """

    def __init__(self, x: Node, starts: Mapping[int, Node], sizes: Sequence[int]) -> None:
        self.inside, spans, arrays = pg.constant(True), {}, {}
        for axis, (length, size) in enumerate(zip(x.shape, sizes)):
            start = pg.astype(starts.get(axis, 0), INT)
            self.inside = fold_if_constant(self.inside & (start >= 0) & (start <= length - size))
            start = fold_if_constant(pg.clip(start, 0, length - size))
            if start.ndim == 0 and (known := known_value(start)) is not None:
                spans[axis] = slice(int(known), int(known) + size)
            else:
                arrays[axis] = start
        wide = [axis for axis in arrays if sizes[axis] != 1]
        rank = max((start.ndim for start in starts.values()), default=0)
        for axis, start in arrays.items():
            arrays[axis] = pg.reshape(start, (*start.shape, *[1] * len(wide)))
            if axis in wide:
                later = len(wide) - wide.index(axis) - 1
                arrays[axis] += np.arange(sizes[axis]).reshape(-1, *[1] * later)
        self._order, self._key = (
            [*arrays, *spans],
            (*map(fold_if_constant, arrays.values()), *spans.values()),
        )
        self.labels: list[Hashable] = [*_batch_labels(rank), *wide, *spans]
        self._x = pg.transpose(x, self._order)

    @property
    def is_inside(self) -> bool | None:
        """Whether they all are, if that is known."""
        return None if (known := known_value(self.inside)) is None else bool(known.all())

    def read(self) -> Node:
        return self._x[self._key]

    def write(self, values: Node, labels: Sequence[Hashable], adds: bool) -> Node:
        values = _rearrange(values, labels, self.labels, self.read().shape)
        target = self._x.at[self._key]
        written = target.add(values) if adds else target.set(values)
        return pg.transpose(written, np.argsort(self._order).tolist())

    def where_inside(self, x: Node, labels: Sequence[Hashable], otherwise: Any) -> Node:
        shape = [n if isinstance(label, tuple) else 1 for n, label in zip(x.shape, labels)]
        inside = pg.reshape(self.inside, shape) if self.inside.ndim else self.inside
        return pg.where(inside, x, pg.constant(otherwise, x.dtype))


def _batch_labels(rank: int) -> list[Hashable]:
    return [("batch", axis) for axis in range(rank)]


def _rearrange(x: Node, old: Sequence[Hashable], new: Sequence[Hashable], shape: Any) -> Node:
    """Transpose from the `old` labels to the `new`. An axis that only one has is of length 1."""
    order = sorted(range(x.ndim), key=lambda axis: new.index(old[axis]) if old[axis] in new else -1)
    long = [axis for axis in order if x.shape[axis] != 1]
    return pg.reshape(x if long == sorted(long) else pg.transpose(x, order), shape)


def _starts(
    indices: Node, axes: Sequence[int], paired: Sequence[int], partners: Sequence[int]
) -> dict[int, Node]:
    """`indices` has a start for each of `axes` last. The `paired` axes follow the batch's."""
    batch = indices.shape[:-1]
    columns = [indices[..., i] for i in range(len(axes))] if len(axes) > 1 else [indices]
    starts = {axis: pg.reshape(column, batch) for axis, column in zip(axes, columns)}
    for axis, partner in zip(paired, partners):
        counts = np.arange(batch[partner]).reshape(-1, *[1] * (len(batch) - partner - 1))
        starts[axis] = pg.broadcast_to(counts, batch)
    return starts


def _layout(rank: int, places: Sequence[int], axes: Sequence[int]) -> list[Hashable]:
    """The labels of an array that has the windows' `axes` at `places`, and the batch elsewhere."""
    own, batch = dict(zip(places, axes)), iter(_batch_labels(rank))
    return [own[place] if place in own else next(batch) for place in range(rank)]


def gather(equation: Equation, x: Node, indices: Node) -> Node | None:
    p, shape = equation.params, equation.outvars[0].aval.shape
    d = p["dimension_numbers"]
    if not (d.start_index_map and x.size and indices.size):
        return None
    starts = _starts(
        indices, d.start_index_map, d.operand_batching_dims, d.start_indices_batching_dims
    )
    windows = _Windows(x, starts, p["slice_sizes"])
    dropped = {*d.collapsed_slice_dims, *d.operand_batching_dims}
    labels = _layout(len(shape), d.offset_dims, [i for i in range(x.ndim) if i not in dropped])
    found = _rearrange(windows.read(), windows.labels, labels, shape)
    if p["mode"] == GatherScatterMode.FILL_OR_DROP and not windows.is_inside:
        return windows.where_inside(found, labels, p["fill_value"])
    return found


def scatter(equation: Equation, x: Node, indices: Node, values: Node, adds: bool) -> Node | None:
    d = equation.params["dimension_numbers"]
    if not (d.scatter_dims_to_operand_dims and x.size and indices.size):
        return None
    dropped = {*d.inserted_window_dims, *d.operand_batching_dims}
    labels = _layout(
        values.ndim, d.update_window_dims, [i for i in range(x.ndim) if i not in dropped]
    )
    lengths = dict(zip(labels, values.shape))
    starts = _starts(
        indices,
        d.scatter_dims_to_operand_dims,
        d.operand_batching_dims,
        d.scatter_indices_batching_dims,
    )
    windows = _Windows(x, starts, [lengths.get(axis, 1) for axis in range(x.ndim)])
    if equation.params["mode"] != GatherScatterMode.CLIP and not windows.is_inside:
        if not adds:
            return None
        values = windows.where_inside(values, labels, 0)
    return windows.write(values, labels, adds)


def dynamic_slice(equation: Equation, x: Node, *starts: Node) -> Node | None:
    if not x.size:
        return None
    sizes = equation.params["slice_sizes"]
    windows = _Windows(x, dict(enumerate(starts)), sizes)
    return _rearrange(windows.read(), windows.labels, range(x.ndim), sizes)


def dynamic_update_slice(_: Equation, x: Node, values: Node, *starts: Node) -> Node | None:
    if not x.size:
        return None
    return _Windows(x, dict(enumerate(starts)), values.shape).write(values, range(x.ndim), False)


ENTRYWISE = {*_ONE_OP, "convert_element_type", "div", "integer_pow", "mul", "rem"}
RULES: dict[str, Rule] = {
    **{name: functools.partial(_entrywise, f) for name, f in _ONE_OP.items()},
    **{name: functools.partial(_reduce, f) for name, f in _REDUCTIONS.items()},
    "broadcast_in_dim": _broadcast,
    "cholesky": _cholesky,
    "concatenate": lambda equation, *xs: pg.concatenate(xs, equation.params["dimension"]),
    "convert_element_type": lambda equation, x: _cast_to_output(equation, x)[0],
    "cumprod": functools.partial(_accumulate, pg.cumprod),
    "cumsum": functools.partial(_accumulate, pg.cumsum),
    "div": _divide,
    "dot_general": _dot,
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update_slice,
    "gather": gather,
    "integer_pow": _integer_power,
    "iota": _iota,
    "mul": lambda equation, *xs: pg.multiply(*_cast_to_output(equation, *xs)),
    "pad": _pad,
    "rem": _remainder,
    "reshape": _reshape,
    "rev": lambda equation, x: pg.flip(x, equation.params["dimensions"]),
    "scatter": functools.partial(scatter, adds=False),
    "scatter-add": functools.partial(scatter, adds=True),
    "scatter_add": functools.partial(scatter, adds=True),
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": lambda equation, *xs: pg.stack(xs, equation.params["axis"]),
    "stage": lambda _, x: x,
    "tile": lambda equation, x: pg.tile(x, equation.params["reps"]),
    "transpose": lambda equation, x: pg.transpose(x, equation.params["permutation"]),
    "triangular_solve": _triangular_solve,
    "unstack": _unstack,
}
