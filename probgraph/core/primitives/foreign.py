"""Ops that are a function on arrays, and not a graph: `JaxOp`, `wrap_jax` and `wrap_numpy`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from probgraph.core.graph.leaves import as_node, placeholder
from probgraph.core.graph.node import ArrayLike, BatchContext, Batched, Node, Op
from probgraph.core.graph.sizes import with_example_shapes
from probgraph.core.graph.types import ShapeError, Type, as_dtype, common_length
from probgraph.core.primitives.casting import jax_dtype
from probgraph.core.primitives.creation import zeros
from probgraph.core.primitives.custom_gradient import VjpRule, with_gradient
from probgraph.core.primitives.identity import results, stop_gradient
from probgraph.core.runtime import callbacks
from probgraph.core.runtime.xla import double_precision


class JaxOp(Op):
    """An op that takes its derivative and its batching rule from JAX.

    A subclass defines `infer`, and `apply` on JAX arrays, which gives one result or a tuple.
    """

    costly = True

    def apply(self, *args: Any) -> Any:
        raise NotImplementedError

    def lower(self, node: Node, *args: Any) -> Any:
        return self.apply(*args)

    def vjp(self, node: Node, g: Any, wanted: Sequence[bool]) -> Sequence[Node | None]:
        cotangents = g if isinstance(g, list) else [g]
        op = Pullback(self, tuple(wanted), tuple(x is not None for x in cotangents))
        found = iter(results(op(*node.inputs, *(x for x in cotangents if x is not None))))
        return [next(found) if needed else None for needed in wanted]

    def batch(self, node: Node, inputs: Sequence[Batched], batch: BatchContext) -> Node:
        return Vmapped(self, tuple(x.batched for x in inputs))(*(x.node for x in inputs))


class NumpyOp(JaxOp):
    """An op that NumPy and `jax.numpy` both have, so that the host needs no compilation."""

    def compute(self, xp: Any, *args: Any) -> Any:
        raise NotImplementedError

    def apply(self, *args: Any) -> Any:
        return self.compute(jax.numpy, *args)

    def evaluate(self, node: Node, *args: Any) -> Any:
        return self.compute(np, *args)


@dataclass(frozen=True)
class Pullback(JaxOp):
    """(*operands, *cotangents of the `seeded` results) -> the cotangents of `wanted` operands."""

    op: JaxOp
    wanted: tuple[bool, ...]
    seeded: tuple[bool, ...]

    @property
    def label(self) -> str:
        return f"gradient of {self.op.label}"

    def infer(self, *inputs: Node) -> Type:
        operands = itertools.compress(inputs, self.wanted)
        return Type.tuple_of(x.type._replace(weak=False) for x in operands)

    def apply(self, *args: Any) -> Any:
        operands, cotangents = args[: len(self.wanted)], args[len(self.wanted) :]

        def seeded_results(*varied: Any) -> tuple[Any, ...]:
            new = iter(varied)
            found = self.op.apply(*(next(new) if w else x for x, w in zip(operands, self.wanted)))
            return tuple(itertools.compress(jax.tree.leaves(found), self.seeded))

        _, pull = jax.vjp(seeded_results, *itertools.compress(operands, self.wanted))
        return pull(cotangents)


@dataclass(frozen=True)
class Vmapped(JaxOp):
    """`op` for each row of the `batched` operands."""

    op: JaxOp
    batched: tuple[bool, ...]

    @property
    def label(self) -> str:
        return f"batched {self.op.label}"

    def infer(self, *inputs: Node) -> Type:
        lengths = [x.type.shape[0] for x in itertools.compress(inputs, self.batched)]
        length = common_length(lengths, "the batches")
        rows = [
            placeholder(x.type.with_shape(x.type.shape[1:])) if is_batched else x
            for x, is_batched in zip(inputs, self.batched)
        ]
        one = self.op.infer(*rows)
        stacked = [part.with_shape((length, *part.shape)) for part in one.parts or [one]]
        return Type.tuple_of(stacked) if one.parts else stacked[0]

    def apply(self, *args: Any) -> Any:
        return jax.vmap(self.op.apply, tuple(0 if b else None for b in self.batched))(*args)


def live_equations(equations: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """The equations of a jaxpr on which the outputs depend."""
    live, kept = {id(var) for var in outputs}, []
    for equation in reversed(equations):
        if any(id(var) in live for var in equation.outvars):
            live.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


# Samplers run on several threads, and much scientific code first sets the parameters of a shared
# object and then evaluates it. One lock serves all functions, since several may share the object.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True, eq=False)
class _Arguments:
    """The structure of a call, with None in the place of each node."""

    structure: Any
    leaves: tuple[Any, ...]

    def fill(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if x is None else x for x in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


@dataclass(frozen=True)
class Wrapped(JaxOp):
    """A user's JAX function. It has a result for each leaf of what that returns."""

    function: Callable[..., Any]
    arguments: _Arguments
    foldable = False

    @property
    def label(self) -> str:
        return getattr(self.function, "__name__", "JAX function")

    def infer(self, *inputs: Node) -> Type:
        is_static = all(x.type.is_static for x in inputs)
        return Type.tuple_of(
            Type(y.shape if is_static else (None,) * y.ndim, np.dtype(y.dtype), y.weak_type)
            for y in jax.tree.leaves(self.trace_shapes(inputs))
        )

    def trace_shapes(
        self, inputs: Sequence[Node], trace: Callable[..., Any] = jax.eval_shape
    ) -> Any:
        """What `trace` makes of the function: by default, its results as shapes and dtypes."""
        errors = []
        for shapes in _likely_shapes(inputs):
            examples = [
                jax.ShapeDtypeStruct(shape, x.dtype, weak_type=x.type.weak)
                for shape, x in zip(shapes, inputs)
            ]
            try:
                with double_precision():
                    return trace(self._call, *examples)
            except (TypeError, ValueError, IndexError) as error:
                errors.append(error)
        advice = "" if all(x.type.is_static for x in inputs) else " Try declaring their shapes."
        raise ShapeError(f"JAX cannot trace {self.label} on {list(inputs)}.{advice} {errors[0]}")

    def apply(self, *args: Any) -> Any:
        return [jax.numpy.asarray(y) for y in jax.tree.leaves(self._call(*args))]

    def _call(self, *arrays: Any) -> Any:
        args, kwargs = self.arguments.fill([jax.numpy.asarray(x) for x in arrays])
        return self.function(*args, **kwargs)


def _likely_shapes(inputs: Sequence[Node]) -> Iterator[list[tuple[int, ...]]]:
    """Stand-ins for unknown lengths. Only the ranks and dtypes that they lead to are kept."""
    shapes = [x.type.shape for x in with_example_shapes(inputs)]
    known = [n for shape in shapes for n in shape if n is not None]
    guesses = [12, *known, *range(1, 10)] if any(None in shape for shape in shapes) else [0]
    for guess in dict.fromkeys(guesses):
        yield [tuple(guess if n is None else n for n in shape) for shape in shapes]


def wrap_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """A JAX function as one that builds graphs, with JAX's derivatives.

    Nodes may stand anywhere in its arguments, and all else is passed to it unchanged. It may
    return any structure of arrays.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        others = tuple(None if isinstance(x, Node) else x for x in leaves)
        op = Wrapped(function, _Arguments(structure, others))
        nodes = [x for x in leaves if isinstance(x, Node)]
        if not nodes:
            with double_precision():
                return jax.tree.map(as_node, jax.device_get(function(*args, **kwargs)))
        found = results(op(*nodes))
        return jax.tree.unflatten(jax.tree.structure(op.trace_shapes(nodes)), found)

    return wrapped


@dataclass(frozen=True)
class OnHost(Op):
    """(an array of the result's type, *operands) -> a user's NumPy function of the operands."""

    function: Callable[..., Any]
    is_thread_safe: bool
    foldable = False
    costly = True
    calls_host = True

    @property
    def label(self) -> str:
        return getattr(self.function, "__name__", "NumPy function")

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def lower(self, node: Node, *args: Any) -> Any:
        run = functools.partial(self._call_checked, node.shape, node.dtype)
        return callbacks.compute_on_host(run, node.shape, jax_dtype(node), *args[1:])

    def evaluate(self, node: Node, *args: Any) -> Any:
        return self._call_checked(node.shape, node.dtype, *args[1:])

    def vjp(self, node: Node, g: Node, wanted: Sequence[bool]) -> Sequence[Node | None]:
        raise NotImplementedError(
            f"{self.label} has no derivative. Give wrap_numpy a vjp=.\n  Built at {node.origin}"
        )

    def _call_checked(
        self, shape: tuple[int, ...], dtype: np.dtype, *args: np.ndarray
    ) -> np.ndarray:
        with contextlib.nullcontext() if self.is_thread_safe else _ONE_AT_A_TIME:
            result = np.array(self.function(*map(np.array, args)))  # it may reuse its array
        if result.shape != shape or not np.can_cast(result.dtype, dtype, "same_kind"):
            raise TypeError(
                f"{self.label} returned {result.dtype} of shape {result.shape}, but wrap_numpy "
                f"was told {dtype} of shape {shape}."
            )
        return result.astype(dtype)


def wrap_numpy(
    function: Callable[..., Any],
    shape: Any = (),
    dtype: DTypeLike = "float64",
    vjp: VjpRule | None = None,
    *,
    thread_safe: bool = False,
) -> Callable[..., Node]:
    """A function on NumPy arrays, which JAX cannot trace, as one that builds graphs.

    Args:
        function: Takes arrays and returns one. That must depend on its arguments alone.
        shape: The shape of the result, or a function that gives it from the argument nodes.
        dtype: The dtype of the result.
        vjp: Its derivative, on NumPy arrays too: `vjp(g, y, *arguments)` gives, from the cotangent
            `g` of the result `y`, the cotangent of each argument.
        thread_safe: Whether a sampler's threads may call it at the same time. That is quicker if
            it releases the GIL, and wrong if it keeps working state in a shared object.
    """
    op, dtype = OnHost(function, thread_safe), as_dtype(dtype)

    def pull_back(*nodes: Node) -> list[Node | None]:
        assert vjp is not None
        return [
            OnHost(_Part(vjp, i), thread_safe)(zeros(x.shape, x.dtype), *nodes)
            if x.type.is_inexact
            else None
            for i, x in enumerate(nodes[2:])
        ]

    @functools.wraps(function)
    def wrapped(*arguments: ArrayLike) -> Node:
        nodes = [as_node(x) for x in arguments]
        like = zeros(shape(*nodes) if callable(shape) else shape, dtype)
        if vjp is None:
            return op(like, *nodes)
        return with_gradient(op(like, *map(stop_gradient, nodes)), nodes, pull_back)

    return wrapped


@dataclass(frozen=True)
class _Part:
    """One of the cotangents that a rule returns."""

    rule: VjpRule
    position: int
    __name__ = "vjp"

    def __call__(self, *args: np.ndarray) -> Any:
        found = self.rule(*args)
        is_bare = len(args) == 3 and not isinstance(found, list | tuple)
        part = found if is_bare else found[self.position]
        return np.zeros_like(args[2 + self.position]) if part is None else part
