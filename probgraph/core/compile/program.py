"""A graph of known shapes as a function that JAX can trace."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from probgraph.core.graph.body import Body, every_node
from probgraph.core.graph.leaves import Constant
from probgraph.core.graph.node import Node, toposort
from probgraph.core.graph.sizes import require_static
from probgraph.core.primitives.foreign import JaxOp, Pullback, Vmapped, Wrapped
from probgraph.core.primitives.indexing import mark_checked
from probgraph.core.runtime.devices import is_key
from probgraph.core.runtime.xla import double_precision


class Program:
    """A graph as a function: `program(arguments, program.constants)` gives the outputs.

    Arrays of more than `embed_up_to` entries are passed in rather than compiled in, since XLA
    is slow to compile large ones, and the executable then serves for other values too.

    Attributes:
        body: The outputs as a function of (*inputs, *constants). Programs that differ only in
            `constants` have equal bodies, so it can key a cache of executables.
    """

    def __init__(
        self, inputs: Sequence[Node], outputs: Sequence[Node], embed_up_to: int = 64
    ) -> None:
        require_static(outputs)
        self.inputs, self.outputs = list(inputs), list(outputs)
        order = toposort(outputs)
        sizes = set(toposort(x for node in order for x in node.op.size_operands(node)))
        lifted = {
            node: node.op.value
            for node in order
            if isinstance(node.op, Constant)
            and node.ndim
            and node.size > embed_up_to
            and node not in sizes
        }
        self.constants = tuple(lifted.values())
        self.body = _TracedBody([*inputs, *lifted], mark_checked(outputs, lifted))

    @functools.cached_property
    def calls_host(self) -> bool:
        return any(node.op.calls_host for node in every_node(self.outputs))

    @property
    def calls_users_code(self) -> bool:
        return self.calls_host or any(map(_wrapped_call, every_node(self.outputs)))

    def __call__(self, arguments: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        return self.body.lower(*arguments, *constants)


class _TracedBody(Body):
    """A body that equals another only if the user's JAX functions in them traced alike.

    Such a function may read a global or an attribute that has changed since it was last compiled.
    """

    def __init__(self, arguments: Sequence[Node], outputs: Sequence[Node]) -> None:
        super().__init__(arguments, outputs)
        calls = dict.fromkeys(filter(None, map(_wrapped_call, every_node(self.outputs))))
        self._key += tuple(_digest_of_trace(*call) for call in calls)


def _wrapped_call(node: Node) -> tuple[JaxOp, tuple[Node, ...]] | None:
    """The op and operands of a call of a user's JAX function, if the node is or derives one."""
    op, inputs = node.op, node.inputs
    while isinstance(op, Pullback):
        inputs, op = inputs[: len(op.wanted)], op.op
    innermost = op
    while isinstance(innermost, Pullback | Vmapped):
        innermost = innermost.op
    return (op, inputs) if isinstance(innermost, Wrapped) else None


def _digest_of_trace(op: JaxOp, inputs: Sequence[Node]) -> int:
    with double_precision():
        examples = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        traced = jax.make_jaxpr(lambda *args: op.apply(*args))(*examples)  # JAX caches by function
        digest = hashlib.sha256(str(traced).encode())
        for array in _captured_arrays(traced):
            data = jax.random.key_data(array) if is_key(array) else array
            digest.update(np.asarray(data).tobytes())
    return int.from_bytes(digest.digest())


def _captured_arrays(jaxpr: Any) -> Iterator[Any]:
    """The arrays that a jaxpr's text leaves out: its constants, and those of each nested `jit`."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (x.val for x in equation.invars if hasattr(x, "val") and x.aval.ndim)
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _captured_arrays(inner)


def flat_arguments(inputs: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """A value for each variable in the inputs. A list stays whole where one variable takes it."""
    values = []
    for position, (x, value) in enumerate(zip(inputs, args, strict=True), 1):
        if isinstance(x, Node):
            values.append(value)
            continue
        structure: Any = jax.tree.structure(x)
        try:
            values += structure.flatten_up_to(value)
        except ValueError as error:
            raise TypeError(f"Argument {position} must be nested as {x} is. {error}") from None
    return values
