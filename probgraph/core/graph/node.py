"""Immutable, interned nodes, and the base class of the ops that they apply."""

from __future__ import annotations

import enum
import itertools
import math
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from probgraph.core.graph.origin import Origin, attributed_to, current_origin
from probgraph.core.graph.types import ShapeError, Type
from probgraph.core.runtime.xla import double_precision

if TYPE_CHECKING:
    from probgraph.core.graph.body import Body

# A node, or whatever `as_node` makes one of: a number, an array, a nested list.
ArrayLike = Any


class Failure(NamedTuple):
    """A way in which an op can go wrong at run time.

    Attributes:
        happened: Booleans, of which any may be true.
        error: What to raise.
        message: Its text, with `{}` for each of the details.
        details: At most two arrays of integers, which broadcast to those.
    """

    happened: Node
    error: type[Exception]
    message: str
    details: tuple[Node, ...] = ()


class Batched(NamedTuple):
    """A value across a batch: a row for each member if `batched`, and otherwise one for all."""

    node: Node
    batched: bool = True

    def full(self, length: Any) -> Node:
        """The value with a row for each member, in either case."""
        if self.batched:
            return self.node
        # NumPy hands a node on to our own `broadcast_to`, as it does an operator.
        return cast(Node, np.broadcast_to(self.node, (length, *self.node.shape)))

    def aligned(self, ndim: int) -> Node:
        """The value with axes inserted, so that each row broadcasts against one of `ndim` axes."""
        node, missing = self.node, ndim + 1 - self.node.ndim
        if not self.batched or not missing:
            return node
        return node.reshape([node.shape[0], *[1] * missing, *node.shape[1:]])


class BatchContext(NamedTuple):
    """What a batching rule needs besides its operands.

    Attributes:
        length: The number of members: an int or an integer scalar node.
        graph: `(outputs, batched ancestors, length) -> batched outputs`, for an op with bodies.
    """

    length: Any
    graph: Callable[[Sequence[Node], Mapping[Node, Batched], Any], list[Batched]]


class Collective(enum.Enum):
    """What devices must exchange when an op's result does not keep an axis that is sharded."""

    ALL_REDUCE = enum.auto()  # each device reduces its own rows, and they combine the results
    ALL_GATHER = enum.auto()  # each device needs all the rows


class Op:
    """One operation: its type rule, lowering, evaluation, derivative, batching and sharding.

    Subclasses are frozen dataclasses whose fields are the op's parameters, so equal ops are
    interchangeable and can key a cache.

    Attributes:
        foldable: Whether constant inputs make the result a constant.
        moves_entries: Whether each entry of the result is a copy or a sum of input entries.
        repeatable: Whether it may run again, or out of turn, unnoticed.
        calls_host: Whether it calls Python from compiled code.
    """

    foldable: ClassVar[bool] = True
    moves_entries: ClassVar[bool] = False
    repeatable: ClassVar[bool] = True
    calls_host: ClassVar[bool] = False

    @property
    def costly(self) -> bool:
        """Whether a reverse loop should store the result rather than compute it again."""
        return False

    @property
    def label(self) -> str:
        """The op's name in messages."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()

    def __call__(self, *inputs: Node) -> Node:
        """Apply the op. An override may return a simpler node of the same value."""
        return intern(self, inputs)

    def infer(self, *inputs: Any) -> Type:
        """The type of the result, given the input nodes. Raises if they do not fit."""
        raise NotImplementedError

    def lower(self, node: Node, *args: Any) -> Any:
        """Compute the result with JAX. Every length in `node.type` is known by now."""
        raise NotImplementedError

    def evaluate(self, node: Node, *args: Any) -> Any:
        """Compute the result on the host. Override it with NumPy to avoid a compilation."""
        with double_precision():
            return jax.device_get(self.lower(node, *args))

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        """Pull the cotangent `g` of the result back to the `wanted` inputs.

        None stands for zero, and trailing Nones may be left out. For an op with several results,
        `g` is a list with a node or None for each.
        """
        raise NotImplementedError(f"{self.label} has no derivative (built at {node.origin}).")

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Any:
        """The result for a whole batch, given inputs of which at least one is batched.

        Return a node with the batch as its first axis, or a `Batched` if the result may be shared,
        or a list of those for several results. With None, the op runs in a loop over the batch.
        """
        return None

    def shard_axis(self, node: Node, position: int, axis: int) -> int | Collective:
        """The result's axis that a sharded axis of one input becomes, or else the collective."""
        return Collective.ALL_GATHER

    def failure(self, node: Node) -> Failure | None:
        """What `function` should look out for while it runs. Every length is known by now."""
        return None

    def size_operands(self, node: Node) -> Sequence[Node]:
        """The inputs that set a shape, whose values must be known when compiling."""
        return ()

    @property
    def bodies(self) -> Sequence[Body]:
        """The closed graphs among the op's parameters."""
        return ()

    def with_bodies(self, bodies: Sequence[Body]) -> Op:
        """The same op with other bodies of the same meaning."""
        return self


def broadcast_axis(node: Node, position: int, axis: int) -> int | Collective:
    """The sharding rule of an op whose inputs line up with its result as in broadcasting."""
    x = node.inputs[position]
    kept = axis + node.ndim - x.ndim
    return kept if kept >= 0 and node.shape[kept] == x.shape[axis] else Collective.ALL_REDUCE


class PortableOp(Op):
    """An op that is written the same way in NumPy and in `jax.numpy`."""

    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        raise NotImplementedError

    def lower(self, node: Node, *args: Any) -> Any:
        return self.compute(jnp, node, *args)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return self.compute(np, node, *args)


class Node:
    """A symbolic array. It is immutable, and equal expressions are one object.

    Nodes come from `tensor`, `constant` and the array functions, never from this constructor.
    Their operators, methods and properties are public. Their slots, such as `op` and `inputs`, are
    the library's own and may change.
    """

    __slots__ = ("__weakref__", "facts", "inputs", "is_constant", "op", "origin", "serial", "type")
    __pandas_priority__ = 5000  # so that `series * node` comes to us

    # These are built on ops, so `numpy.methods` binds them, and `compile.function` binds `eval`.
    shape: tuple[Any, ...]
    at: Any
    T: Node
    mT: Node
    real: Node
    imag: Node
    eval: Callable[..., np.ndarray]
    if TYPE_CHECKING:

        def _method(self, *args: Any, **kwargs: Any) -> Node: ...
        def _operator(self, other: ArrayLike, /) -> Node: ...

        all = any = argmax = argmin = argsort = astype = clip = conj = cumprod = cumsum = _method
        diagonal = dimshuffle = dot = flatten = max = mean = min = named = prod = ravel = _method
        repeat = reshape = round = squeeze = std = sum = swapaxes = take = trace = _method
        transpose = var = __neg__ = __pos__ = __abs__ = __invert__ = _method
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _operator
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _operator
        __rpow__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _operator
        __and__ = __or__ = __xor__ = __rand__ = __ror__ = __rxor__ = __getitem__ = _operator

        def nonzero(self) -> tuple[Node, ...]: ...
        def __eq__(self, other: object) -> Any: ...
        def __ne__(self, other: object) -> Any: ...
        def __hash__(self) -> int: ...
        def __index__(self) -> int: ...
        def __float__(self) -> float: ...
        def __array__(self) -> np.ndarray: ...

    def __init__(self, op: Op, inputs: tuple[Node, ...], type: Type, origin: Origin) -> None:
        self.op: Any = op  # a rule reads the parameters of the kind of op that it was given
        self.inputs = inputs
        self.type = type
        self.origin = origin  # the user's line that first built it
        self.serial = next_serial()  # its place in the order of creation, after all of its inputs
        self.facts: dict[str, Any] = {}  # what analyses found, so that they walk a graph only once
        self.is_constant: bool = op.foldable and all(x.is_constant for x in inputs)

    @property
    def name(self) -> str | None:
        """The name of an input, or the label given by `named`."""
        return getattr(self.op, "name", None)

    @property
    def dtype(self) -> np.dtype:
        """The type of its entries."""
        return self.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.type.shape)

    @property
    def size(self) -> Any:
        """The number of entries: an int if it is known, and otherwise a scalar node."""
        return math.prod(self.shape)

    def __divmod__(self, other: Any) -> tuple[Node, Node]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Node, Node]:
        return other // self, other % self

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

    def __repr__(self) -> str:
        return f"<{self.name or self.op.label}: {self.type}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A flat list, since pickle would recurse through a deep graph.
        position = {node: i for i, node in enumerate(toposort([self]))}
        steps = [(n.op, [position[x] for x in n.inputs], n.origin) for n in position]
        return _replay, (steps,)


def bind(**members: Any) -> None:
    """Give `Node` the methods and properties that it declares."""
    for name, member in members.items():
        setattr(Node, name, member)


next_serial: Callable[[], int] = itertools.count().__next__
_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()  # a weak dictionary's `setdefault` is not atomic


def intern(op: Op, inputs: tuple[Node, ...], cls: type[Node] = Node) -> Node:
    """The one node that applies `op` to `inputs`."""
    key = (op, *map(id, inputs))  # a node keeps its inputs, and so their ids, alive
    if (node := _interned.get(key)) is not None:
        return node
    origin = current_origin()
    try:
        result = op.infer(*inputs)
    except (ShapeError, IndexError) as error:
        operands = ", ".join(map(repr, inputs))
        message = f"In {op.label}, {error}.\n  Operands: {operands}\n  Built at {origin}"
        raise type(error)(message) from None
    with _interning:
        return _interned.setdefault(key, cls(op, inputs, result, origin))


def toposort(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The outputs and their ancestors, each after its inputs.

    A node for which `stop` holds is listed, but its inputs are not visited.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    unvisited = [iter(outputs)]  # of the outputs, and of the inputs of each node on the path
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                unvisited.append(iter(() if stop and stop(node) else node.inputs))
                break
        else:
            unvisited.pop()
            if path:
                order.append(path.pop())
    return order


def _replay(steps: list[tuple[Op, list[int], Origin]]) -> Node:
    nodes: list[Node] = []
    for op, positions, origin in steps:
        with attributed_to(origin):
            nodes.append(op(*(nodes[i] for i in positions)))
    return nodes[-1]
