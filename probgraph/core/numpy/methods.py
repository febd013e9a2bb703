"""The operators and NumPy-style methods of a node. Each forwards to a function of the core."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from probgraph.core.late import core

if TYPE_CHECKING:
    from probgraph.core.graph.node import Node
    from probgraph.core.graph.types import Type

_UFUNC_METHODS = {
    "add.reduce": "sum",
    "add.accumulate": "cumsum",
    "multiply.reduce": "prod",
    "multiply.accumulate": "cumprod",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "logaddexp.reduce": "logsumexp",
}


class _Method:
    """The core's function of this name as a method, with its own signature and docstring."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, node: object, owner: object = None) -> Callable[..., Node]:
        function = getattr(core, self._name)
        return function if node is None else MethodType(function, node)


def _operator(name: str) -> Callable[..., Node]:
    return lambda *operands: getattr(core, name)(*operands)


def _reflected(name: str) -> Callable[[Any, Any], Node]:
    return lambda self, other: getattr(core, name)(other, self)


def _counterpart(function: Any) -> Callable[..., Any]:
    """Our function with the name of NumPy's or SciPy's `function`."""
    module = getattr(function, "__module__", None) or ""
    submodule = module.split(".")[1] if module.startswith("numpy.") else ""
    for namespace in getattr(core, submodule, core), core.special:
        if function.__name__ in namespace.__all__:
            return getattr(namespace, function.__name__)
    raise TypeError(f"{function.__name__} has no counterpart in probgraph to build a graph with.")


class ArrayMethods:
    """What makes a node feel like an array."""

    __slots__ = ()
    __pandas_priority__ = 5000  # so that `series * node` comes to us

    if TYPE_CHECKING:
        type: Type

    @property
    def dtype(self) -> np.dtype:
        """The type of its entries."""
        return self.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.type.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        """For each axis its length: an int if it is known, and otherwise a scalar node."""
        return core.shape(self)

    @property
    def size(self) -> Any:
        """The number of entries: an int if it is known, and otherwise a scalar node."""
        return math.prod(self.shape)

    @property
    def T(self) -> Node:
        """The array with its axes reversed."""
        return core.transpose(self)

    @property
    def mT(self) -> Node:
        """The array with its last two axes exchanged."""
        return core.swapaxes(self, -1, -2)

    @property
    def at(self) -> Any:
        """`x.at[index].set(value)` and `x.at[index].add(value)` give an updated copy."""
        return core.primitives.indexing.Updater(cast("Node", self))

    real = property(_operator("real"), doc="The real part.")
    imag = property(_operator("imag"), doc="The imaginary part.")

    def named(self, name: str) -> Node:
        """The same value, with a label for messages and printed graphs."""
        if not isinstance(name, str):
            raise TypeError(f"A label must be a string, not {name!r}.")
        return core.primitives.identity.Named(name)(cast("Node", self))

    def eval(self, inputs: Mapping[Any, Any] | None = None) -> np.ndarray:
        """Compute the value, given a value for each input or for its name."""
        return core.compile.function.evaluate_once(
            cast("Node", self), {} if inputs is None else inputs
        )

    def dimshuffle(self, *pattern: Any) -> Node:
        """Theano's reordering of axes: "x" is a new one, and those left out must have length 1."""
        order = (
            pattern[0] if len(pattern) == 1 and isinstance(pattern[0], list | tuple) else pattern
        )
        kept = [axis for axis in order if axis != "x"]
        dropped = [axis for axis in range(self.ndim) if axis not in kept]
        moved = core.squeeze(core.transpose(self, kept + dropped), range(len(kept), self.ndim))
        return core.expand_dims(moved, [i for i, axis in enumerate(order) if axis == "x"])

    def reshape(self, *shape: Any) -> Node:
        """The same entries in another shape, given whole or length by length."""
        return core.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Node:
        """Reorder the axes, given together or one by one; by default, reverse them."""
        return core.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    all, any = _Method("all"), _Method("any")
    argmax, argmin = _Method("argmax"), _Method("argmin")
    astype, clip, conj = _Method("astype"), _Method("clip"), _Method("conj")
    cumprod, cumsum = _Method("cumprod"), _Method("cumsum")
    dot, take = _Method("dot"), _Method("take")
    flatten, ravel = _Method("ravel"), _Method("ravel")
    max, min = _Method("max"), _Method("min")
    mean, std, var = _Method("mean"), _Method("std"), _Method("var")
    prod, sum = _Method("prod"), _Method("sum")
    argsort, nonzero = _Method("argsort"), _Method("nonzero")
    diagonal, trace = _Method("diagonal"), _Method("trace")
    repeat, round = _Method("repeat"), _Method("round")
    squeeze, swapaxes = _Method("squeeze"), _Method("swapaxes")

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _operator("power"), _reflected("power")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __neg__, __pos__ = _operator("negative"), _operator("asarray")
    __abs__, __invert__ = _operator("abs"), _operator("invert")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__: Callable[..., Any] = _operator("equal")
    __ne__: Callable[..., Any] = _operator("not_equal")
    __hash__ = object.__hash__

    def __divmod__(self, other: Any) -> tuple[Node, Node]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Node, Node]:
        return other // self, other % self

    def __getitem__(self, key: Any) -> Node:
        return core.primitives.indexing.index(cast("Node", self), key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("A node cannot be changed. Use `x = x.at[index].set(value)`.")

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError(f"{self} is a scalar, so it has no length.")
        try:
            return int(self.shape[0])
        except TypeError:
            raise TypeError(
                f"The length of {self} is not known yet, so Python cannot count or iterate over "
                "it. Use .shape[0], pg.sum or pg.loop, or declare its shape."
            ) from None

    def __iter__(self) -> Iterator[Node]:
        return iter([self[i] for i in range(len(self))])

    def __index__(self) -> int:
        return self._now("an int", "Declare the shape, or use pg.loop or pg.arange.").__index__()

    def __bool__(self) -> bool:
        advice = "Use pg.where for `if`, & | ~ for `and`, `or`, `not`, and `is` to compare nodes."
        return bool(self._now("True or False", advice))

    def __float__(self) -> float:
        return float(self._now("a float", "Use probgraph's functions on it, or .eval()."))

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return self._now("an array", "Use probgraph's functions on it, or .eval().")

    def _now(self, wanted: str, advice: str) -> np.ndarray:
        value = core.graph.sizes.example_size(cast("Node", self))
        if value is None:
            raise TypeError(f"{self} is symbolic, so it cannot be made {wanted} yet. {advice}")
        return value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            raise TypeError("An array cannot hold a node. Write `a = a + x`, not `a += x`.")
        if method == "__call__":
            return _counterpart(ufunc)(*args, **kwargs)
        if method == "outer":
            first, second = map(core.asarray, args)
            return _counterpart(ufunc)(first[(..., *[None] * second.ndim)], second, **kwargs)
        if (name := _UFUNC_METHODS.get(f"{ufunc.__name__}.{method}")) is None:
            return NotImplemented
        return getattr(core, name)(*args, **{"axis": 0} | kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.ndim, np.size) and len(args) == 1 and not kwargs:
            return getattr(self, function.__name__)
        return _counterpart(function)(*args, **kwargs)
