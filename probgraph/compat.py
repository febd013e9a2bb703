"""Theano's spellings, for code that comes from Theano, Aesara or PyTensor.

`import probgraph.compat as pt` stands in for `pytensor.tensor`: beside the names here, it has
every array function of probgraph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from probgraph import core as pg
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.indexing import Index, fill

as_tensor, cast, switch = pg.asarray, pg.astype, pg.where
eq, neq = pg.equal, pg.not_equal
lt, le, gt, ge = pg.less, pg.less_equal, pg.greater, pg.greater_equal
and_, or_, xor = pg.bitwise_and, pg.bitwise_or, pg.bitwise_xor
sqr, sgn, neg, pow = pg.square, pg.sign, pg.negative, pg.power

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


def set_subtensor(x: Node, y: ArrayLike) -> Node:
    """For x = a[key], a copy of `a` with `y` at the key."""
    return _at(x).set(y)


def inc_subtensor(x: Node, y: ArrayLike) -> Node:
    """For x = a[key], a copy of `a` with `y` added at the key."""
    return _at(x).add(y)


def _at(x: Node) -> Any:
    if not isinstance(x.op, Index):
        raise TypeError(f"Expected an indexed array such as a[1:], not {x}. For a[:], use a.at[:].")
    whole, *operands = x.inputs
    return whole.at[fill(x.op.pattern, operands)]


def _constructor(usual_dtype: str, usual_shape: tuple[int | None, ...]) -> Callable[..., Node]:
    def make(name: str | None = None, dtype: DTypeLike | None = None, shape: Any = None) -> Node:
        node = pg.tensor(name, usual_shape if shape is None else shape, dtype or usual_dtype)
        if node.ndim != len(usual_shape):
            raise pg.ShapeError(f"Expected a shape with {len(usual_shape)} entries, not {shape}.")
        return node

    return make


def _several(make: Callable[..., Node]) -> Callable[..., list[Node]]:
    def make_all(*names: Any) -> list[Node]:
        """Takes a count, one string with a letter for each, or the names."""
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
globals().update(_CONSTRUCTORS)


def __getattr__(name: str) -> Any:
    for namespace in pg, pg.special:
        if name in namespace.__all__:
            return getattr(namespace, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
