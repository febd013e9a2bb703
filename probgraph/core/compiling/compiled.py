"""`function`: checking what the user asks to have compiled."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from probgraph.core.choices import check_choice
from probgraph.core.compiling.callable import DONATION, Function
from probgraph.core.compiling.layout import checked_axis
from probgraph.core.devices import Devices
from probgraph.core.graph import traversal
from probgraph.core.graph.leaves import SharedVariable, as_node, placeholder
from probgraph.core.graph.node import ArrayLike, Node, toposort
from probgraph.core.graph.traversal import free_variables
from probgraph.core.graph.types import promote_types, shapes_agree
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.random import KeyState, advanced
from probgraph.core.rewrites.phases import RULES, rule_names

Pairs = Mapping[Any, ArrayLike] | Iterable[tuple[Any, ArrayLike]]


def function(
    inputs: Sequence[Any],
    outputs: Any = None,
    *,
    updates: Pairs | None = None,
    givens: Pairs | None = None,
    allow_input_downcast: bool | None = False,
    on_unused_input: Literal["raise", "warn", "ignore"] = "ignore",
    disable_rules: str | Collection[str] = (),
    no_default_updates: bool = False,
    devices: Devices | None = None,
    split: Sequence[Node] | Mapping[Node, int] = (),
    debug: bool = False,
    name: str | None = None,
) -> Function:
    """Make a callable that takes and returns NumPy arrays.

    It compiles on the first call with each set of shapes, and with each value of a scalar input
    that sets a size.

    Args:
        inputs: The variables that the callable takes, by position or by name. A dict, tuple or
            list of variables is one input, and takes values that are nested as it is.
        outputs: A node, or a list, tuple or dict of them. The results have the same structure.
        updates: For shared variables, the values that they take after each call.
        givens: Replacements to make in the graph first.
        allow_input_downcast: Whether to convert values even if precision is lost.
        on_unused_input: What to do about an input that nothing depends on.
        disable_rules: The names of rewrite rules to switch off, or "loops" or "all".
        no_default_updates: Whether to leave random streams as they are, so that each call makes
            the same draws.
        devices: A count, "all" or a list of JAX devices to divide the work among. The results
            are those of one device, up to rounding.
        split: The inputs to divide among the devices: a list, or a dict that gives each an axis
            other than the first. Each device gets a copy of the rest.
        debug: Whether a NaN in a result is an error, which names the node that made it.
        name: A name for messages.
    """
    inputs, nesting = checked_inputs(inputs), jax.tree.structure(list(inputs))
    axes = _split_axes(inputs, split, devices)
    leaves, structure = jax.tree.flatten(outputs)
    new_values = _replacements(updates, "update")
    if others := [x for x in new_values if not isinstance(x, SharedVariable)]:
        raise TypeError(f"Only a shared variable can be updated, not {others[0]}.")
    results = traversal.substitute(
        [*map(as_node, leaves), *new_values.values()], _replacements(givens, "given")
    )
    # An input may be any node, and the graph is then cut there.
    cuts = {x: placeholder(x.type, x.name) for x in inputs if x.inputs}
    results, inputs = traversal.substitute(results, cuts), [cuts.get(x, x) for x in inputs]
    _report_unused(inputs, results, on_unused_input)
    streams = [x for x in free_variables(results) if isinstance(x.op, KeyState)]
    defaults = {} if no_default_updates else {x: advanced(x) for x in streams}
    return Function(
        jax.tree.unflatten(nesting, inputs),
        jax.tree.unflatten(structure, results[: len(leaves)]),
        defaults | dict(zip(new_values, results[len(leaves) :])),
        bool(allow_input_downcast),
        rule_names(disable_rules, [*RULES, DONATION]),
        debug,
        name,
        devices,
        axes,
    )


def substitute(outputs: Any, replace: Pairs) -> Any:
    """The outputs with some nodes replaced, all at once, each by a value of its shape and dtype."""
    leaves, structure = jax.tree.flatten(outputs)
    nodes = traversal.substitute(
        [as_node(x) for x in leaves], _replacements(replace, "replacement")
    )
    return jax.tree.unflatten(structure, nodes)


def evaluate_once(node: Node, inputs: Mapping[Any, ArrayLike]) -> np.ndarray:
    """The value of a node. The keys of `inputs` are variables or their names."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"eval takes a dict, as in .eval({{x: value}}), not {inputs!r}.")
    variables = [_variable_named(key, node) if isinstance(key, str) else key for key in inputs]
    return _function_for(node, *variables)(*inputs.values())


def _variable_named(name: str, node: Node) -> Node:
    found = [x for x in free_variables([node]) if x.name == name]
    if not found:
        raise ValueError(f"{node} depends on no variable named {name!r}.")
    if len(found) > 1:
        raise ValueError(f"{len(found)} variables are named {name!r}. Use the nodes as the keys.")
    return found[0]


@functools.lru_cache(maxsize=32)
def _function_for(node: Node, *inputs: Node) -> Function:
    return function(inputs, node)


def checked_inputs(inputs: Sequence[Any]) -> list[Node]:
    """The variables in the inputs, in order."""
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"The inputs of a function must be a list of variables, not {inputs!r}.")
    inputs = jax.tree.leaves(inputs, is_leaf=lambda x: x is None)
    for x in inputs:
        if not isinstance(x, Node) or x.is_constant:
            raise TypeError(f"An input must be a variable, not the constant {x!r}.")
        if isinstance(x, SharedVariable):
            raise TypeError(f"{x} is shared, so it is not an input. Replace it through givens=.")
    if repeated := [x for x, count in Counter(inputs).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is among the inputs twice.")
    return list(inputs)


def _split_axes(inputs: Sequence[Node], split: Any, devices: Devices | None) -> list[int | None]:
    """For each input, the axis to divide, if any."""
    if not isinstance(split, list | tuple | Mapping):
        raise TypeError(f"split must be a list of inputs, or a dict of their axes, not {split!r}.")
    if split and devices is None:
        raise ValueError('split= needs devices= to divide the inputs among, such as "all".')
    axes: dict[Node, int | None] = dict.fromkeys(inputs)
    for x in split:
        if not isinstance(x, Node) or x not in axes:
            hint = " To divide the work on any other node, use pg.shard." * isinstance(x, Node)
            raise ValueError(f"Only an input can be split, and {x!r} is not one of {inputs}.{hint}")
        axes[x] = checked_axis(split[x] if isinstance(split, Mapping) else 0, x.ndim, x)
    return list(axes.values())


def _replacements(pairs: Pairs | None, role: str) -> dict[Any, Node]:
    """The pairs as a dict, each value in the type of its key."""
    result: dict[Any, Node] = {}
    for old, value in pairs.items() if isinstance(pairs, Mapping) else pairs or ():
        new = as_node(value)
        if not isinstance(old, Node) or old in result:
            raise ValueError(f"Each {role} needs a node of its own, but one is for {old!r}.")
        _check_shape(old, new, role)
        if promote_types((old.dtype, False), (new.dtype, new.type.weak))[0] != old.dtype:
            raise TypeError(f"The {role} for {old} is {new.type}. Convert it with astype.")
        result[old] = astype(new, old.dtype)
    return result


def _check_shape(old: Node, new: Node, role: str) -> None:
    if not shapes_agree(old.type.shape, new.type.shape):
        raise TypeError(f"The {role} for {old} has another shape: it is {new.type}.")


def _report_unused(inputs: Sequence[Node], results: Sequence[Node], action: str) -> None:
    check_choice("on_unused_input", action, ("raise", "warn", "ignore"))
    used = set(toposort(results)) if action != "ignore" else set(inputs)
    if unused := [x for x in inputs if x not in used]:
        if action == "raise":
            raise ValueError(f"Nothing depends on the inputs {unused}.")
        warnings.warn(f"Nothing depends on the inputs {unused}.", stacklevel=3)
