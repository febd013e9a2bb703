"""Theano's spellings, for code that comes from Theano, Aesara or PyTensor.

`import probgraph.compat as pt` stands in for `pytensor.tensor`: beside the names here, it has
every array function of probgraph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from numpy.typing import DTypeLike

from probgraph import core as pg
from probgraph.core.graph import traversal
from probgraph.core.graph.body import enclosing_steps
from probgraph.core.graph.node import ArrayLike, Node, toposort
from probgraph.core.graph.types import shapes_agree
from probgraph.core.nn import losses
from probgraph.core.numpy.indexing import require_labels
from probgraph.core.primitives import identity as checks
from probgraph.core.primitives import indexing

as_tensor, cast, switch = pg.asarray, pg.astype, pg.where
eq, neq = pg.equal, pg.not_equal
lt, le, gt, ge = pg.less, pg.less_equal, pg.greater, pg.greater_equal
and_, or_, xor = pg.bitwise_and, pg.bitwise_or, pg.bitwise_xor
sqr, sgn, neg, pow = pg.square, pg.sign, pg.negative, pg.power
mul, sub, true_div, int_div, floor_div = pg.multiply, pg.subtract, pg.divide, *[pg.floor_divide] * 2
log1pexp, empty, empty_like = pg.softplus, pg.zeros, pg.zeros_like
zero_grad = disconnected_grad = pg.stop_gradient
clone_replace = graph_replace = pg.substitute
Rop, Lop = pg.jvp, pg.vjp
nlinalg = slinalg = pg.linalg
TensorVariable = Node
pi, e, inf, nan, newaxis = math.pi, math.e, math.inf, math.nan, None

_DTYPES = {
    "": "float64",
    "b": "int8",
    "w": "int16",
    "i": "int32",
    "l": "int64",
    "f": "float32",
    "d": "float64",
    "c": "complex64",
    "z": "complex128",
}
_SHAPES: dict[str, tuple[int | None, ...]] = {
    "scalar": (),
    "vector": (None,),
    "matrix": (None, None),
    "row": (1, None),
    "col": (None, 1),
}
_SHAPES |= {f"tensor{ndim}": (None,) * ndim for ndim in range(3, 8)}
_PLURALS = {
    "scalars": "scalar",
    "vectors": "vector",
    "matrices": "matrix",
    "rows": "row",
    "cols": "col",
}


def as_tensor_variable(
    x: ArrayLike, name: str | None = None, dtype: DTypeLike | None = None
) -> Node:
    """A node for a number, an array or a node."""
    node = pg.asarray(x, dtype)
    return node.named(name) if name else node


def alloc(value: ArrayLike, *shape: Any) -> Node:
    """`value`, repeated to fill the shape."""
    return pg.broadcast_to(value, shape)


def dimshuffle(x: ArrayLike, *pattern: Any) -> Node:
    """See `Node.dimshuffle`."""
    return pg.asarray(x).dimshuffle(*pattern)


def shape_padleft(t: ArrayLike, n_ones: int = 1) -> Node:
    """New axes of length 1 in front."""
    return pg.expand_dims(t, range(n_ones))


def shape_padright(t: ArrayLike, n_ones: int = 1) -> Node:
    """New axes of length 1 at the end."""
    return pg.expand_dims(t, range(-n_ones, 0))


def shape_padaxis(t: ArrayLike, axis: int) -> Node:
    """A new axis of length 1."""
    return pg.expand_dims(t, axis)


def specify_shape(x: ArrayLike, shape: Any) -> Node:
    """`x`, checked to have these lengths. None is any length."""
    x, lengths = pg.asarray(x), shape if isinstance(shape, list | tuple) else [shape]
    if len(lengths) != x.ndim:
        raise pg.ShapeError(f"{x} cannot have the shape {shape}.")
    for found, wanted in zip(x.shape, lengths):
        if wanted is not None:
            x = checks.require(x, found == wanted, "an axis has length {}, not {}", found, wanted)
    return pg.reshape(x, [m if n is None else n for m, n in zip(x.shape, lengths)])


def flatten(x: ArrayLike, ndim: int = 1) -> Node:
    """`x` with `ndim` axes, the last of which takes in all later ones."""
    x = pg.asarray(x)
    if not 1 <= ndim <= max(x.ndim, 1):
        raise pg.ShapeError(f"{x} cannot be flattened to {ndim} axes.")
    return pg.reshape(x, (*x.shape[: ndim - 1], math.prod(x.shape[ndim - 1 :])))


def join(axis: int, *tensors: ArrayLike) -> Node:
    """`concatenate`, with the axis first."""
    return pg.concatenate(tensors, axis)


def batched_dot(a: ArrayLike, b: ArrayLike) -> Node:
    """dot(a[i], b[i]) for each i."""
    a, b = pg.asarray(a), pg.asarray(b)
    rows = [pg.tensor(None, x.type.shape[1:], x.dtype) for x in (a, b)]
    return pg.vectorize(pg.dot(*rows), dict(zip(rows, (a, b))))


def ifelse(condition: ArrayLike, then_branch: Any, else_branch: Any) -> Any:
    """One of two nodes, or lists of nodes. Only what the chosen one needs is computed."""
    leaves, structure = jax.tree.flatten([then_branch, else_branch])
    branches = [pg.asarray(x) for x in leaves]
    half, before = len(branches) // 2, max((t.serial for t in enclosing_steps()), default=0)
    common = set(toposort(branches[:half])).intersection(toposort(branches[half:]))
    common.update(toposort([pg.asarray(condition)]))

    def stays_outside(x: Node) -> bool:
        is_needed_anyway = x in common or x.serial < before or not x.inputs
        return is_needed_anyway and not x.is_constant and not x.type.parts

    # The rest is built anew inside `cond`, which makes it lazy.
    variables = list(filter(stays_outside, toposort(branches, stop=stays_outside)))

    def branch(position: int) -> Callable[..., Any]:
        def rebuilt(*inner: Node) -> Any:
            both = traversal.substitute(branches, dict(zip(variables, inner)))
            return jax.tree.unflatten(structure, both)[position]

        return rebuilt

    return pg.cond(condition, branch(0), branch(1), *variables)


def set_subtensor(x: Node, y: ArrayLike) -> Node:
    """For x = a[key], a copy of `a` with `y` at the key."""
    return _at(x).set(y)


def inc_subtensor(x: Node, y: ArrayLike) -> Node:
    """For x = a[key], a copy of `a` with `y` added at the key."""
    return _at(x).add(y)


def _at(x: Node) -> Any:
    if not isinstance(x.op, indexing.Index):
        raise TypeError(f"Expected an indexed array such as a[1:], not {x}. For a[:], use a.at[:].")
    whole, *operands = x.inputs
    masks = {node.inputs[0] for node in toposort(operands) if isinstance(node.op, indexing.Nonzero)}
    for mask in masks:  # as a mask, it may be computed: the size of x then does not matter
        if shapes_agree(mask.type.shape, whole.type.shape[: mask.ndim]) and whole[mask] is x:
            return whole.at[mask]
    return whole.at[indexing.fill(x.op.pattern, operands)]


def _convolution(ndim: int) -> Callable[..., Node]:
    def conv(
        input: ArrayLike,
        filters: ArrayLike,
        *,
        border_mode: Any = "valid",
        subsample: int | Sequence[int] = 1,
        filter_flip: bool = True,
        filter_dilation: int | Sequence[int] = 1,
        num_groups: int = 1,
    ) -> Node:
        x = pg.asarray(input)
        if x.ndim != ndim + 2:
            raise pg.ShapeError(f"conv{ndim}d needs an input with {ndim + 2} axes, not {x}.")
        function = pg.nn.convolve if filter_flip else pg.nn.correlate
        return function(x, filters, border_mode, subsample, filter_dilation, num_groups)

    conv.__name__ = conv.__qualname__ = f"conv{ndim}d"
    conv.__doc__ = f"`nn.convolve` in {ndim}-D, or without `filter_flip`, `nn.correlate`."
    return conv


def categorical_crossentropy(coding_dist: ArrayLike, true_dist: ArrayLike) -> Node:
    """`nn.cross_entropy`, from probabilities. If they are a softmax, it is just as stable."""
    return losses.categorical_loss(pg.log(coding_dist), pg.asarray(true_dist))


def binary_crossentropy(output: ArrayLike, target: ArrayLike) -> Node:
    """`nn.binary_cross_entropy`, from probabilities. If they are a sigmoid, it is as stable."""
    p = pg.asarray(output)
    return losses.binary_loss(pg.log(p), pg.log1p(-p), pg.asarray(target))


def h_softmax(
    x: ArrayLike,
    batch_size: ArrayLike,
    n_outputs: ArrayLike,
    n_classes: ArrayLike,
    n_outputs_per_class: ArrayLike,
    W1: ArrayLike,
    b1: ArrayLike,
    W2: ArrayLike,
    b2: ArrayLike,
    target: ArrayLike = None,
) -> Node:
    """`nn.hierarchical_softmax`, for the first `n_outputs` outputs. Spare ones keep their mass."""
    room = n_classes * n_outputs_per_class
    x = specify_shape(x, (batch_size, None))
    x = checks.require(x, n_outputs <= room, "{} outputs do not fit in {}", n_outputs, room)
    layers = W1, b1, specify_shape(W2, (n_classes, None, n_outputs_per_class)), b2
    if target is None:
        return pg.nn.hierarchical_softmax(x, *layers)[:, :n_outputs]
    return pg.nn.hierarchical_softmax(x, *layers, require_labels(target, n_outputs))


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
nnet = SimpleNamespace(
    **{name: getattr(pg.nn, name) for name in pg.nn.__all__},
    conv1d=conv1d,
    conv2d=conv2d,
    conv3d=conv3d,
    binary_crossentropy=binary_crossentropy,
    categorical_crossentropy=categorical_crossentropy,
    h_softmax=h_softmax,
)


def _constructor(usual_dtype: str, usual_shape: tuple[int | None, ...]) -> Callable[..., Node]:
    def make(name: str | None = None, dtype: DTypeLike | None = None, shape: Any = None) -> Node:
        node = pg.tensor(name, usual_shape if shape is None else shape, dtype or usual_dtype)
        if node.ndim != len(usual_shape):
            raise pg.ShapeError(f"Expected a shape with {len(usual_shape)} entries, not {shape}.")
        return node

    make.__doc__ = f"An input, by default {usual_dtype} of shape {usual_shape}."
    return make


def _several(make: Callable[..., Node]) -> Callable[..., list[Node]]:
    def make_all(*names: Any) -> list[Node]:
        """Several inputs, from a count, one string with a letter for each, or their names."""
        if len(names) == 1:
            names = (None,) * names[0] if isinstance(names[0], int) else tuple(names[0])
        return [make(name) for name in names]

    return make_all


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    letter + kind: _constructor(dtype, shape)
    for letter, dtype in _DTYPES.items()
    for kind, shape in _SHAPES.items()
}
_CONSTRUCTORS |= {
    letter + plural: _several(_CONSTRUCTORS[letter + kind])
    for letter in _DTYPES
    for plural, kind in _PLURALS.items()
}
for _name, _make in _CONSTRUCTORS.items():
    _make.__name__ = _make.__qualname__ = _name

__all__ = [
    "Lop", "Rop", "TensorVariable", "alloc", "and_", "as_tensor", "as_tensor_variable",
    "batched_dot", "cast", "clone_replace", "conv1d", "conv2d", "conv3d", "dimshuffle",
    "disconnected_grad", "e", "empty", "empty_like", "eq", "flatten", "floor_div", "ge",
    "graph_replace", "gt", "ifelse", "inc_subtensor", "inf", "int_div", "join", "le", "log1pexp",
    "lt", "mul", "nan", "neg", "neq", "newaxis", "nlinalg", "nnet", "or_", "pi", "pow",
    "set_subtensor", "sgn", "shape_padaxis", "shape_padleft", "shape_padright", "slinalg",
    "specify_shape", "sqr", "sub", "switch", "true_div", "xor", "zero_grad",
]  # fmt: skip
__all__ += list(_CONSTRUCTORS)


def __getattr__(name: str) -> Any:
    if name in _CONSTRUCTORS:
        return _CONSTRUCTORS[name]
    for namespace in pg, pg.special:
        if name in namespace.__all__:
            return getattr(namespace, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*{*__all__, *pg.__all__, *pg.special.__all__}]
