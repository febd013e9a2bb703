"""A node's operators and NumPy-style methods, and NumPy's own functions when called on nodes."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from probgraph.core.control_flow import cumulative
from probgraph.core.graph.node import Node, bind
from probgraph.core.graph.sizes import example_size
from probgraph.core.numpy import indexing, manipulation, mathematics, products, sparse, statistics
from probgraph.core.primitives import elementwise, reductions, shapes, sorting
from probgraph.core.primitives.casting import asarray, astype
from probgraph.core.primitives.identity import Named
from probgraph.core.primitives.indexing import Updater, index

_UFUNC_METHODS: dict[str, Callable[..., Node]] = {
    "add.reduce": reductions.sum,
    "add.accumulate": cumulative.cumsum,
    "multiply.reduce": cumulative.prod,
    "multiply.accumulate": cumulative.cumprod,
    "maximum.reduce": reductions.max,
    "minimum.reduce": reductions.min,
    "logaddexp.reduce": reductions.logsumexp,
}
_counterparts: defaultdict[str, dict[str, Any]] = defaultdict(dict)


def register_counterparts(namespace: Mapping[str, Any], submodule: str = "") -> None:
    """Let a module's public functions stand in for those of NumPy and SciPy with the same names."""
    for name in namespace["__all__"]:
        _counterparts[submodule].setdefault(name, namespace[name])


def _counterpart(function: Any) -> Callable[..., Any]:
    submodule = (getattr(function, "__module__", None) or "").removeprefix("numpy.")
    found = _counterparts.get(submodule, _counterparts[""]).get(function.__name__)
    if found is None:
        raise TypeError(
            f"{function.__name__} has no counterpart in probgraph to build a graph with."
        )
    return found


def _array_ufunc(self: Node, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if "out" in kwargs:
        raise TypeError("An array cannot hold a node. Write `a = a + x`, not `a += x`.")
    if method == "__call__":
        return _counterpart(ufunc)(*args, **kwargs)
    if method == "outer":
        first, second = map(asarray, args)
        return _counterpart(ufunc)(first[(..., *[None] * second.ndim)], second, **kwargs)
    if (function := _UFUNC_METHODS.get(f"{ufunc.__name__}.{method}")) is None:
        return NotImplemented
    return function(*args, **{"axis": 0} | kwargs)


def _array_function(self: Node, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if function in (np.ndim, np.size) and len(args) == 1 and not kwargs:
        return getattr(self, function.__name__)
    return _counterpart(function)(*args, **kwargs)


def _named(self: Node, name: str) -> Node:
    """The same value, with a label for messages and printed graphs."""
    if not isinstance(name, str):
        raise TypeError(f"A label must be a string, not {name!r}.")
    return Named(name)(self)


def _dimshuffle(self: Node, *pattern: Any) -> Node:
    """Theano's reordering of axes: "x" is a new one, and those left out must have length 1."""
    order = pattern[0] if len(pattern) == 1 and isinstance(pattern[0], list | tuple) else pattern
    kept = [axis for axis in order if axis != "x"]
    dropped = [axis for axis in range(self.ndim) if axis not in kept]
    moved = self.transpose(kept + dropped).squeeze(range(len(kept), self.ndim))
    return shapes.expand_dims(moved, [i for i, axis in enumerate(order) if axis == "x"])


def _reshape(self: Node, *shape: Any) -> Node:
    """The same entries in another shape, given whole or length by length."""
    return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)


def _transpose(self: Node, *axes: Any) -> Node:
    """Reorder the axes, given together or one by one; by default, reverse them."""
    return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def _concrete_value(node: Node, wanted: str, advice: str) -> np.ndarray:
    """The value of a size that follows from a model's present data. Any other node is refused."""
    value = example_size(node)
    if value is None:
        raise TypeError(f"{node} is symbolic, so it cannot be made {wanted} yet. {advice}")
    return value


def _array(self: Node, *args: Any, **kwargs: Any) -> np.ndarray:
    if sparse.is_sparse_product(sys._getframe(1)):
        return np.empty((), object)
    return _concrete_value(self, "an array", _USE_GRAPH)


def _bind_operator(name: str, function: Callable[..., Any], reflected: bool = True) -> None:
    def operator(self: Node, *others: Any) -> Any:
        # As in NumPy, an operand that refuses ufuncs has its own reflected operators.
        if any(getattr(type(x), "__array_ufunc__", True) is None for x in others):
            return NotImplemented
        return function(self, *others)

    bind(**{f"__{name}__": operator})
    if reflected:
        bind(**{f"__r{name}__": lambda self, other: function(other, self)})


_USE_INTS = "Declare the shape, or use pg.loop or pg.arange."
_USE_WHERE = "Use pg.where for `if`, & | ~ for `and`, `or`, `not`, and `is` to compare nodes."
_USE_GRAPH = "Use probgraph's functions on it, or .eval()."

bind(
    shape=property(shapes.shape),
    T=property(shapes.transpose, doc="The array with its axes reversed."),
    mT=property(lambda x: x.swapaxes(-1, -2), doc="The array with its last two axes exchanged."),
    real=property(elementwise.real),
    imag=property(elementwise.imag, doc="The imaginary part."),
    at=property(
        Updater, doc="`x.at[index].set(value)` and `x.at[index].add(value)` give an updated copy."
    ),
    named=_named,
    dimshuffle=_dimshuffle,
    reshape=_reshape,
    transpose=_transpose,
    flatten=shapes.ravel,
    __getitem__=index,
    __index__=lambda x: _concrete_value(x, "an int", _USE_INTS).__index__(),
    __bool__=lambda x: bool(_concrete_value(x, "True or False", _USE_WHERE)),
    __float__=lambda x: float(_concrete_value(x, "a float", _USE_GRAPH)),
    __array__=_array,
    __array_ufunc__=_array_ufunc,
    __array_function__=_array_function,
)

_METHODS: list[Callable[..., Any]] = [
    astype, cumulative.cumprod, cumulative.cumsum, cumulative.prod, elementwise.clip,
    elementwise.conj, indexing.diagonal, indexing.nonzero, indexing.take, manipulation.repeat,
    manipulation.squeeze, mathematics.round, products.dot, products.trace, reductions.all,
    reductions.any, reductions.argmax, reductions.argmin, reductions.max, reductions.min,
    reductions.sum, shapes.ravel, shapes.swapaxes, sorting.argsort, statistics.mean, statistics.std,
    statistics.var,
]  # fmt: skip
bind(**{function.__name__: function for function in _METHODS})

_bind_operator("add", elementwise.add)
_bind_operator("sub", elementwise.subtract)
_bind_operator("mul", sparse.multiply)
_bind_operator("truediv", elementwise.divide)
_bind_operator("floordiv", elementwise.floor_divide)
_bind_operator("mod", elementwise.remainder)
_bind_operator("pow", elementwise.power)
_bind_operator("matmul", sparse.matmul)
_bind_operator("and", elementwise.bitwise_and)
_bind_operator("or", elementwise.bitwise_or)
_bind_operator("xor", elementwise.bitwise_xor)
_bind_operator("neg", elementwise.negative, reflected=False)
_bind_operator("pos", asarray, reflected=False)
_bind_operator("abs", elementwise.abs, reflected=False)
_bind_operator("invert", elementwise.invert, reflected=False)
_bind_operator("lt", elementwise.less, reflected=False)
_bind_operator("le", elementwise.less_equal, reflected=False)
_bind_operator("gt", elementwise.greater, reflected=False)
_bind_operator("ge", elementwise.greater_equal, reflected=False)
_bind_operator("eq", elementwise.equal, reflected=False)
_bind_operator("ne", elementwise.not_equal, reflected=False)
