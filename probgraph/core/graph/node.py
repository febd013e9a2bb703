"""Immutable, interned nodes, and the record that describes an op."""

from __future__ import annotations

import itertools
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probgraph.core.graph.origin import Origin, attributed_to, current_origin
from probgraph.core.graph.types import ShapeError, Type
from probgraph.core.numpy.methods import ArrayMethods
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


class Op:
    """One operation: its type rule, its lowering to JAX and its derivative.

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


class PortableOp(Op):
    """An op that is written the same way in NumPy and in `jax.numpy`."""

    def compute(self, xp: ModuleType, node: Node, *args: Any) -> Any:
        raise NotImplementedError

    def lower(self, node: Node, *args: Any) -> Any:
        return self.compute(jnp, node, *args)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return self.compute(np, node, *args)


class Node(ArrayMethods):
    """A symbolic array. It is immutable, and equal expressions are one object.

    Nodes come from `tensor`, `constant` and the array functions, never from this constructor.
    Their operators, methods and properties are public. Their slots, such as `op` and `inputs`, are
    the library's own and may change.
    """

    __slots__ = ("__weakref__", "facts", "inputs", "is_constant", "op", "origin", "serial", "type")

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

    def __repr__(self) -> str:
        return f"<{self.name or self.op.label}: {self.type}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A flat list, since pickle would recurse through a deep graph.
        position = {node: i for i, node in enumerate(toposort([self]))}
        steps = [(n.op, [position[x] for x in n.inputs], n.origin) for n in position]
        return _replay, (steps,)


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
