"""`to_jax`: a graph as a function that JAX can transform."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from probgraph.core.compile.program import flat_arguments
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import Constant, SharedVariable, as_node, conform, placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.sizes import require_static, size_variables
from probgraph.core.graph.traversal import MissingInputError, free_variables, substitute
from probgraph.core.graph.types import ShapeError, Type, as_dtype, shapes_agree
from probgraph.core.primitives.casting import jax_dtype
from probgraph.core.primitives.random import KeyState
from probgraph.core.rewrites.dynamic_shapes import resolve_padding, resolve_windows
from probgraph.imports import importing

if TYPE_CHECKING:
    from probgraph.core.compile.primitive import Call

_ARRAYS = jax.Array, np.ndarray


def to_jax(inputs: Sequence[Any] | Callable[..., Any], outputs: Any = None) -> Callable[..., Any]:
    """A JAX function, on which `jit`, `vmap`, `grad` and `jvp` work.

    `to_jax(inputs, outputs)` takes a graph, and gives a function of its inputs. Shared variables
    must be among them. One that sets a size must be a Python number, or static under `jit`.
    A dict, tuple or list of variables is one input, and takes values that are nested as it is.

    `to_jax(function)` takes a function that builds a graph, and gives one with the same arguments.
    Arrays among them, in any nesting, become inputs, and all else is passed as it is. bfloat16 is
    widened to float32.

    Either computes at the precision that JAX is set to, and its derivatives are the graph's own.
    A graph that draws takes a JAX key as `key=`, so pass any other `key` by position.
    """
    if callable(inputs) != (outputs is None):
        raise TypeError("to_jax takes a list of inputs and the outputs, or a function alone.")
    return _export_function(inputs) if callable(inputs) else _export_graph(inputs, outputs)


def _export_function(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.lru_cache(maxsize=128, typed=True)
    def specialise(structure: Any, *signature: Any) -> Callable[..., Any]:
        leaves = [placeholder(x) if isinstance(x, Type) else x for x in signature]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        inputs = [leaf for leaf, x in zip(leaves, signature) if isinstance(x, Type)]
        return _export_graph(inputs, build(*args, **kwargs))

    @functools.wraps(build, updated=())
    def function(*args: Any, key: jax.Array | None = None, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        if any(isinstance(x, Node) for x in leaves):
            raise TypeError("A function from to_jax takes arrays. Give nodes to the original.")
        signature = [_type(x) if isinstance(x, _ARRAYS) else x for x in leaves]
        arrays = [x for x in leaves if isinstance(x, _ARRAYS)]
        return specialise(structure, *signature)(*arrays, key=key)

    return function


def _type(array: Any) -> Type:
    found = jax.typeof(array)
    if jnp.issubdtype(found.dtype, jax.dtypes.prng_key):
        raise TypeError(
            "A function from to_jax takes a JAX key as key= alone. Where the original wants an "
            "rng, give a pg.RandomStream, whose draws then follow from that key."
        )
    dtype = "float32" if found.dtype == jnp.bfloat16 else found.dtype
    return Type(found.shape, as_dtype(dtype), found.weak_type)


def _export_graph(inputs: Sequence[Any], outputs: Any) -> Callable[..., Any]:
    with importing:
        from probgraph.core.compile.primitive import Call
    flat = jax.tree.leaves(inputs, is_leaf=lambda x: x is None)
    if not isinstance(inputs, list | tuple) or not all(isinstance(x, Node) for x in flat):
        raise TypeError(f"The inputs must be a list of variables, not {inputs!r}.")
    leaves, structure = jax.tree.flatten(outputs)
    cuts = {x: placeholder(x.type, x.name) for x in flat}
    if len(cuts) < len(flat) or any(x.is_constant for x in flat):
        raise ValueError(f"Each input must be a variable, and come once, but they are {inputs}.")
    results, variables = substitute([as_node(y) for y in leaves], cuts), list(cuts.values())
    streams = _streams(results, set(variables))
    sizes = {x for x in size_variables(results) if x.ndim == 0}

    @functools.lru_cache(maxsize=128)
    def specialise(*signature: Any) -> Call:
        new = {
            x: key() if x in sizes else placeholder(x.type.with_shape(key), x.name)
            for x, key in zip(variables, signature)
        }
        found = resolve_padding(resolve_windows(substitute(results, new)))
        require_static(found)
        return Call(Body([*(new[x] for x in variables if x not in sizes), *streams], found))

    def function(*args: Any, key: jax.Array | None = None) -> Any:
        if len(args) != len(inputs):
            raise TypeError(
                f"The function of {inputs} takes {len(inputs)} values, not {len(args)}."
            )
        if streams and key is None:
            raise TypeError("The graph makes random draws, so it needs key=jax.random.key(seed).")
        given: dict[Node, Any] = {
            x: (_size if x in sizes else _array)(x, a)
            for x, a in zip(variables, flat_arguments(inputs, args))
        }
        call = specialise(*(a if x in sizes else a.shape for x, a in given.items()))
        states = jax.random.bits(key, (len(streams), 3), "uint32") if key is not None else ()
        arrays = [a for x, a in given.items() if x not in sizes]
        return jax.tree.unflatten(structure, call(*arrays, *states))

    return function


def _streams(results: Sequence[Node], inputs: set[Node]) -> list[Node]:
    others = [x for x in free_variables(results) if x not in inputs]
    for x in others:
        if not isinstance(x.op, KeyState):
            kind = (
                "A JAX function has no state, so list it"
                if isinstance(x, SharedVariable)
                else "List it"
            )
            raise MissingInputError(
                f"{x} is needed. {kind} among the inputs.\n  Made at {x.origin}"
            )
    return others


def _size(variable: Node, value: Any) -> Constant:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{variable} sets a size, so it cannot be traced. Make it static, or give the "
            "scan max_steps=."
        )
    return Constant(conform(value, variable))


def _array(variable: Node, value: Any) -> jax.Array:
    array, dtype = jnp.asarray(value), jax_dtype(variable)
    if not shapes_agree(array.shape, variable.type.shape):
        raise ShapeError(f"The value for {variable} has shape {array.shape}.")
    if jnp.result_type(array, dtype) != dtype:
        raise TypeError(f"The value for {variable} has dtype {array.dtype}, which would not fit.")
    return jax.lax.convert_element_type(array, dtype)
