"""The nodes that a graph starts from: inputs, constants and shared variables."""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import DTypeLike

from probgraph.core.graph.node import ArrayLike, Node, Op, intern
from probgraph.core.graph.types import Shape, ShapeError, Type, as_dtype, shapes_agree
from probgraph.core.runtime.devices import to_devices
from probgraph.core.runtime.hoisting import traced_constant


@dataclass(frozen=True, eq=False)
class Input(Op):
    """A value to be given later. Each one is distinct.

    Attributes:
        example_shape: For a model's variables, the lengths with the present data. They answer
            `len` and `int`, while the graph itself stays open to data of other lengths.
    """

    type: Type
    name: str | None = None
    example_shape: tuple[int, ...] | None = None
    foldable = False

    def infer(self, *inputs: Node) -> Type:
        return self.type


class Constant(Op):
    """A fixed array. Two are equal if their `key` is, which holds the dtype, shape and bytes."""

    def __init__(self, value: np.ndarray, weak: bool = False) -> None:
        self.value = np.array(value, dtype=as_dtype(value.dtype), order="C")
        self.value.flags.writeable = False
        self.type = Type(self.value.shape, self.value.dtype, weak)
        raw = self.value.reshape(-1).view(np.uint8).data
        self.key = self.type, bytes(raw) if len(raw) <= 64 else hashlib.sha256(raw).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.value, self.type.weak)

    @property
    def label(self) -> str:
        return str(self.value) if self.value.ndim == 0 else "constant"

    def infer(self, *inputs: Node) -> Type:
        return self.type

    def lower(self, node: Node, *args: Any) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(self.value.dtype)
        return traced_constant(self.value.astype(dtype, copy=False))

    def evaluate(self, node: Node, *args: Any) -> np.ndarray:
        return self.value


class LabelledConstant(Constant):
    """The entries of a pandas or xarray object. It keeps the labels, by which a model aligns it.

    Attributes:
        indexes: What `indexes_of` gives.
        names: What `names_of` gives.
    """

    def __init__(
        self, value: np.ndarray, indexes: Sequence[Any], names: Sequence[Any] = ()
    ) -> None:
        super().__init__(value)
        self.indexes, self.names = tuple(indexes), tuple(names)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, LabelledConstant)
            and (self.key, self.names) == (other.key, other.names)
            and all(
                a is b or (a is not None and a.identical(b))
                for a, b in zip(self.indexes, other.indexes)
            )
        )

    def __hash__(self) -> int:
        return hash((self.key, "labelled"))


@dataclass(eq=False)
class Shared(Op):
    """An input that brings its own value, and keeps it between calls.

    Attributes:
        mesh: Unless the value is on the host, the devices that each hold it. None is JAX's default.
        indexes: What `indexes_of` gave for the value that was last set.
    """

    type: Type
    value: Any
    name: str | None = None
    mesh: Mesh | None = None
    indexes: Sequence[Any] = ()
    foldable = False

    def __call__(self, *inputs: Node) -> Node:
        return intern(self, inputs, SharedVariable)

    def __getstate__(self) -> dict[str, Any]:
        # A device array would be narrowed to 32 bits when it is loaded.
        return vars(self) | {"value": np.array(self.value), "mesh": None}

    def on_device(self, mesh: Mesh | None = None) -> jax.Array:
        """The value, moved only if it is elsewhere. Call it in double precision."""
        if self.mesh is not mesh or isinstance(self.value, np.ndarray):
            self.value, self.mesh = self.copy_to_device(np.asarray(self.value), mesh), mesh
        return self.value

    def copy_to_device(self, value: np.ndarray, mesh: Mesh | None) -> jax.Array:
        """A copy of `value` on each device of the mesh."""
        return jax.device_put(value, may_alias=False) if mesh is None else to_devices(value, mesh)

    def infer(self, *inputs: Node) -> Type:
        return self.type


class SharedVariable(Node):
    """A node whose value functions read, and may update, on each call. Make one with `shared`."""

    __slots__ = ()
    op: Shared

    def get_value(self, borrow: bool = False) -> np.ndarray:
        """A copy of the present value. Theano's `borrow` is a permission, which is not used."""
        return np.array(self.op.value)

    def set_value(self, value: ArrayLike, borrow: bool = False) -> None:
        """Replace the value by a copy of `value`, even with `borrow`."""
        self.op.value, self.op.indexes = np.array(conform(value, self)), indexes_of(value)


def tensor(
    name: str | None = None, shape: int | Sequence[int | None] = (), dtype: DTypeLike = "float64"
) -> Node:
    """An input of the given shape, in which None is a length that may differ between calls."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"An input's name must be a string, not {name!r}.")
    if isinstance(dtype, int | tuple | list):
        raise TypeError(f"Expected a dtype, but got {dtype!r}. Give a shape as shape=.")
    return Input(Type(_declared_shape(shape), as_dtype(dtype)), name)()


def scalar(name: str | None = None, dtype: DTypeLike = "float64") -> Node:
    """An input with no axes."""
    return tensor(name, (), dtype)


def vector(
    name: str | None = None,
    dtype: DTypeLike = "float64",
    *,
    shape: int | Sequence[int | None] = (None,),
) -> Node:
    """An input with one axis."""
    return tensor(name, _declared_shape(shape, ndim=1), dtype)


def matrix(
    name: str | None = None,
    dtype: DTypeLike = "float64",
    *,
    shape: Sequence[int | None] = (None, None),
) -> Node:
    """An input with two axes."""
    return tensor(name, _declared_shape(shape, ndim=2), dtype)


def placeholder(type: Type, name: str | None = None) -> Node:
    """A fresh input that stands in for some value of the given type."""
    return Input(type, name)()


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """A copy of `value` as a node. A Python number takes the dtype of what it meets.

    A Python int that is too large for 64 bits counts as a float.
    """
    _refuse_masked(value)
    if hasattr(value, "tocoo"):
        raise TypeError(
            "A sparse matrix can only multiply a node, as in `matrix @ x`. For any other use, "
            "convert it with .toarray()."
        )
    weak = dtype is None and type(value) in (int, float, complex)
    if weak and type(value) is int and not -(2**63) <= value < 2**64:
        value = float(value)  # as in x / 10**30
    if indexes := indexes_of(value):
        return LabelledConstant(
            np.asarray(as_array(value), dtype=dtype), indexes, names_of(value)
        )()
    try:
        return Constant(np.asarray(value, dtype=dtype), weak)()
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            "A graph cannot hold a value that JAX is tracing. To call a function of probgraph "
            "under jit, vmap or grad, use pg.to_jax(function), and pass every array to that."
        ) from None


def shared(
    value: ArrayLike,
    name: str | None = None,
    *,
    shape: Sequence[int | None] | None = None,
    borrow: bool = False,
) -> SharedVariable:
    """A variable that keeps its value between calls, with `get_value()` and `set_value(value)`.

    It holds a copy of `value`, even with Theano's `borrow`. Its lengths may change unless `shape`
    fixes them.
    """
    _refuse_masked(value)
    array = np.asarray(value)
    declared = (None,) * array.ndim if shape is None else _declared_shape(shape)
    variable = Shared(Type(declared, as_dtype(array.dtype)), None, name)()
    assert isinstance(variable, SharedVariable)
    variable.set_value(value)
    return variable


@functools.singledispatch
def as_node(value: ArrayLike) -> Node:
    """A node for a node, a number or an array. `primitives.shapes` adds nested lists of these."""
    if isinstance(value, Node):
        return value
    if value is None or isinstance(value, str | dict) or callable(value):
        advice = " Call it on nodes, and pass what it returns." if callable(value) else ""
        raise TypeError(f"Expected a number, an array or a node, but got {value!r}.{advice}")
    return constant(value)


def indexes_of(value: Any) -> list[Any]:
    """The pandas index along each axis of a pandas or xarray object, or None for an axis with none.

    Any other value gives an empty list.
    """
    if names := names_of(value):
        return [value.indexes.get(dim) for dim in names]
    return list(value.axes) if hasattr(value, "axes") and hasattr(value, "iloc") else []


def names_of(value: Any) -> tuple[Any, ...]:
    """The names by which xarray matches the axes of one of its objects."""
    return tuple(value.dims) if hasattr(value, "dims") and hasattr(value, "indexes") else ()


def as_array(value: Any) -> np.ndarray:
    """`np.asarray`, which also reads pandas' nullable and mixed columns. None and NA become NaN."""
    array = np.asarray(value)
    if array.dtype != object:
        return array
    import pandas as pd

    return np.array(np.where(pd.isna(array), np.nan, array).tolist()).reshape(array.shape)


def has_masked_entries(value: Any) -> bool:
    """Whether a masked array, or one in a nested list, hides any entries."""
    if isinstance(value, list | tuple):
        return any(has_masked_entries(x) for x in value if not isinstance(x, int | float))
    return isinstance(value, np.ma.MaskedArray) and bool(np.ma.is_masked(value))


def conform(value: ArrayLike, variable: Node, allow_downcast: bool = False) -> np.ndarray:
    """`value` as an array of the variable's type, refusing to lose precision unasked."""
    if isinstance(value, Node) or has_masked_entries(value):
        raise TypeError(f"The value for {variable} must be numbers, with none masked.")
    array = np.asarray(value)
    if not shapes_agree(array.shape, variable.type.shape):
        raise ShapeError(f"The value for {variable} has shape {array.shape}.")
    if array.dtype == variable.dtype:
        return array
    if array.dtype.kind not in "biufc" or (array.dtype.kind == "c" and variable.dtype.kind != "c"):
        raise TypeError(f"The value for {variable} has dtype {array.dtype}.")
    with np.errstate(all="ignore"):
        converted = array.astype(variable.dtype)
    if allow_downcast or np.can_cast(array.dtype, variable.dtype):
        return converted
    # Python's numbers have no precision of their own, and whole numbers need only to fit.
    is_python = not hasattr(value, "dtype")
    if is_python and variable.type.is_inexact:
        if np.array_equal(np.isfinite(converted), np.isfinite(array)):
            return converted
    elif (is_python or array.dtype.kind in "iu") and np.array_equal(converted, array):
        return converted
    raise TypeError(
        f"The value for {variable} has dtype {array.dtype}, and converting it could lose "
        "precision. Convert it yourself, or pass allow_input_downcast=True to pg.function."
    )


def _refuse_masked(value: ArrayLike) -> None:
    if has_masked_entries(value):
        raise TypeError("A masked array would lose its mask. Fill the masked entries first.")


def _declared_shape(shape: int | Sequence[int | None], ndim: int | None = None) -> Shape:
    if isinstance(shape, str | type | np.dtype):
        raise TypeError(f"Expected a shape, but got {shape!r}. Give a dtype as dtype=.")
    lengths = shape if isinstance(shape, Sequence) else (shape,)
    result = tuple(None if n is None else operator.index(n) for n in lengths)
    if any(n is not None and n < 0 for n in result):
        raise ShapeError(f"A length cannot be negative, but the shape is {result}.")
    if ndim is not None and len(result) != ndim:
        raise ShapeError(f"Expected a shape with {ndim} entries, but got {result}.")
    return result
