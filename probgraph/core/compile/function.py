"""`function`: a graph as a callable on NumPy arrays, compiled for each set of shapes."""

from __future__ import annotations

import functools
import operator
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from probgraph.core.compile.checks import Checks, has_nan, raise_at_nan_source
from probgraph.core.compile.program import Program, flat_arguments
from probgraph.core.graph import traversal
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import Constant, SharedVariable, as_node, conform, placeholder
from probgraph.core.graph.node import ArrayLike, Node, bind, toposort
from probgraph.core.graph.printing import outputs_of
from probgraph.core.graph.sizes import Padded, require_static, size_variables
from probgraph.core.graph.traversal import MissingInputError, free_variables
from probgraph.core.graph.types import ShapeError, promote_types, shapes_agree
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.random import KeyState, advance_key
from probgraph.core.rewrites.driver import rewrite
from probgraph.core.rewrites.dynamic_shapes import resolve_windows
from probgraph.core.rewrites.phases import RULES, STABILISE, optimise, rule_names
from probgraph.core.runtime.arguments import check_choice
from probgraph.core.runtime.callbacks import original_errors
from probgraph.core.runtime.devices import (
    Devices,
    abstract_argument,
    constrain,
    mesh_of,
    on_mesh,
    place_argument,
    to_host,
)
from probgraph.core.runtime.xla import Executable, compile_function, double_precision

Pairs = Mapping[Any, ArrayLike] | Iterable[tuple[Any, ArrayLike]]

DONATION = "update_in_place"
_RULES = RULES | {DONATION: "Write a shared variable's new value over its old one."}
_MAX_VERSIONS = 128
# The settings of JAX that can change a graph's results. Reading all would take longer than a call.
_settings = operator.attrgetter(
    "jax_default_device",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_high_dynamic_range_gumbel",
    "jax_threefry_partitionable",
)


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
    inputs, nesting = _flatten_inputs(inputs), jax.tree.structure(list(inputs))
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
    defaults = {} if no_default_updates else {x: advance_key(x) for x in streams}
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


def _flatten_inputs(inputs: Sequence[Any]) -> list[Node]:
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
        axes[x] = _normalise_axis(split[x] if isinstance(split, Mapping) else 0, x.ndim, x)
    return list(axes.values())


def _normalise_axis(axis: Any, ndim: int, name: object) -> int:
    """An axis to divide, counted from the front."""
    if not isinstance(axis, Integral) or isinstance(axis, bool):
        raise TypeError(f"The axis to split {name} along must be a whole number, not {axis!r}.")
    if not -ndim <= int(axis) < ndim:
        raise ShapeError(f"There is no axis {axis} to split {name} along: it has {ndim} axes.")
    return int(axis) % ndim


def _replacements(pairs: Pairs | None, role: str) -> dict[Any, Node]:
    """The pairs as a dict, each value in the type of its key."""
    result: dict[Any, Node] = {}
    for old, value in pairs.items() if isinstance(pairs, Mapping) else pairs or ():
        new = as_node(value)
        if not isinstance(old, Node) or old in result:
            raise ValueError(f"Each {role} needs a node of its own, but one is for {old!r}.")
        if not shapes_agree(old.type.shape, new.type.shape):
            raise TypeError(f"The {role} for {old} has another shape: it is {new.type}.")
        if promote_types((old.dtype, False), (new.dtype, new.type.weak))[0] != old.dtype:
            raise TypeError(f"The {role} for {old} is {new.type}. Convert it with astype.")
        result[old] = astype(new, old.dtype)
    return result


def _report_unused(inputs: Sequence[Node], results: Sequence[Node], action: str) -> None:
    check_choice("on_unused_input", action, ("raise", "warn", "ignore"))
    used = set(toposort(results)) if action != "ignore" else set(inputs)
    if unused := [x for x in inputs if x not in used]:
        if action == "raise":
            raise ValueError(f"Nothing depends on the inputs {unused}.")
        warnings.warn(f"Nothing depends on the inputs {unused}.", stacklevel=3)


class Function:
    """A compiled graph. Make one with `function`, and call it with a value for each input.

    Attributes:
        name: The name that it was given, if any.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        outputs: Any,
        updates: Mapping[Any, Node],
        allow_input_downcast: bool,
        disabled: frozenset[str],
        debug: bool,
        name: str | None,
        devices: Devices | None = None,
        axes: Sequence[int | None] = (),
    ) -> None:
        self.inputs, self.outputs, self.updates = list(inputs), outputs, dict(updates)
        self.name, self._allow_downcast = name, allow_input_downcast
        self._disabled, self._debug = disabled, debug
        results, self._structure = jax.tree.flatten(outputs)
        self._leaves = jax.tree.leaves(self.inputs)
        self._is_nested = not all(isinstance(x, Node) for x in self.inputs)
        self._results = [*results, *updates.values()]
        # The updated ones come last, as the arguments that can be donated.
        read = [x for x in _shared_variables(self._results, self._leaves) if x not in updates]
        self._shared = [*read, *updates]
        self._variables = [*self._leaves, *self._shared]
        self._mesh = None if devices is None else mesh_of(devices)
        self._devices, self._axes = devices, tuple(axes)
        self._exact = self._preferred = _Form(self._results, self._variables)
        if any(self._exact.sets_size):
            # One compilation serves data[i * n : (i + 1) * n] for every i but a short last batch.
            sliding = _Form(resolve_windows(self._results), self._variables)
            self._preferred = sliding if sliding.sets_size != self._exact.sets_size else self._exact
        self._version = functools.lru_cache(_MAX_VERSIONS)(self._specialise)
        self._latest: _Version | None = None

    def __call__(self, *args: ArrayLike, **kwargs: ArrayLike) -> Any:
        """The outputs for these inputs, given by position or by name. It then makes the updates."""
        values = self._bind(args, kwargs)
        with double_precision():
            values += [x.op.on_device(self._mesh) for x in self._shared]
            try:
                outputs, updated = self._version_for(self._preferred, values).run(values)
            except (ValueError, IndexError):
                if self._preferred is self._exact:
                    raise
                outputs, updated = self._version_for(self._exact, values).run(values)
        for variable, value in zip(self.updates, updated):
            variable.op.value = value
        return jax.tree.unflatten(self._structure, outputs)

    def explain(self, *args: ArrayLike, **kwargs: ArrayLike) -> str:
        """The rules that fired, for these arguments or else for those of the last call.

        Nothing is run. Some rules need to know every length, and so need one or the other.
        """
        fired: Counter[str] = Counter()
        if args or kwargs or not self.inputs:
            values = [*self._bind(args, kwargs), *(x.op.value for x in self._shared)]
            fired = self._version_for(self._preferred, values).fired
        elif self._latest is not None:
            fired = self._latest.fired
        else:
            optimise(self._results, self._disabled, fired)
        lines = [f"{name} ({n}): {_RULES[name]}" for name, n in fired.items() if name in _RULES]
        return "\n".join(lines or ["No rule fired."])

    @property
    def _graph(self) -> list[Node]:
        """The outputs and updates after the rewrites, as the last call ran them."""
        if self._latest is None:
            return optimise(self._results, self._disabled)
        return self._latest.program.outputs

    def __repr__(self) -> str:
        return f"<{self.name or 'function'} of {self.inputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._allow_downcast, self._disabled, self._debug, self.name
        # Devices belong to a process, so only their number can be kept.
        devices = len(self._devices) if isinstance(self._devices, list | tuple) else self._devices
        return Function, (self.inputs, self.outputs, self.updates, *options, devices, self._axes)

    def _bind(self, args: Sequence[ArrayLike], kwargs: Mapping[str, ArrayLike]) -> list[Any]:
        """The arguments in order, and in their inputs' dtypes. `_specialise` checks the shapes."""
        if kwargs or len(args) != len(self.inputs):
            args = self._in_order(args, kwargs)
        if self._is_nested:
            args = flat_arguments(self.inputs, args)
        return [
            value
            if type(value) is np.ndarray and value.dtype is x.type.dtype
            else conform(value, x, self._allow_downcast)
            for value, x in zip(args, self._leaves)
        ]

    def _in_order(self, args: Sequence[ArrayLike], kwargs: Mapping[str, ArrayLike]) -> list[Any]:
        names = [x.name if isinstance(x, Node) else None for x in self.inputs[len(args) :]]
        if len(args) + len(kwargs) != len(self.inputs) or set(names) != kwargs.keys():
            named = f" and {list(kwargs)} by name" if kwargs else ""
            raise TypeError(f"{self} takes {len(self.inputs)} values, but got {len(args)}{named}.")
        return [*args, *(kwargs[str(name)] for name in names)]

    def _version_for(self, form: _Form, values: Sequence[Any]) -> _Version:
        """The version compiled for these shapes, and for the values of those that set sizes."""
        signature = [
            Constant(np.asarray(value)) if sets_size else value.shape
            for value, sets_size in zip(values, form.sets_size)
        ]
        self._latest = version = self._version(form, _settings(jax.config), *signature)
        return version

    def _specialise(self, form: _Form, settings: object, *signature: Any) -> _Version:
        arguments, fixed = [], {}
        for x, key in zip(self._variables, signature):
            shape = key.type.shape if isinstance(key, Constant) else key
            if not shapes_agree(shape, x.type.shape):
                raise ShapeError(f"The value for {x} has shape {shape}.")
            arguments.append(
                x if x.type.is_static else placeholder(x.type.with_shape(shape), x.name)
            )
            fixed[x] = key() if isinstance(key, Constant) else arguments[-1]
        results = traversal.substitute(form.results, fixed)
        for variable, value in zip(reversed(self.updates), reversed(results)):
            if not shapes_agree(variable.type.shape, value.type.shape):
                raise TypeError(f"The update for {variable} has another shape: it is {value.type}.")
        options = self._disabled, self._debug, self._mesh, self._axes
        return _Version(arguments, results, len(self.updates), *options)


class _Form:
    """A function's results, with moving slices rewritten or not, and which inputs set sizes."""

    def __init__(self, results: Sequence[Node], variables: Sequence[Node]) -> None:
        sizes = set(size_variables(results))
        self.results = results
        self.sets_size = [x in sizes and (x.ndim == 0 or x.dtype == bool) for x in variables]


class _Version:
    """A function for one set of shapes. The last `updates` arguments and results are its state."""

    def __init__(
        self,
        arguments: list[Node],
        results: list[Node],
        updates: int,
        disabled: frozenset[str],
        debug: bool,
        mesh: Mesh | None,
        axes: Sequence[int | None],
    ) -> None:
        # A program takes its devices from its arguments, so one with none has no mesh.
        self._mesh = mesh if arguments else None
        self._axes = [*axes, *[None] * (len(arguments) - len(axes))]
        self.fired: Counter[str] = Counter()
        results = rewrite(resolve_windows(results), [STABILISE], disabled, self.fired)
        self._count, self._state = len(results), slice(len(results) - updates, len(results))
        outputs = results[: self._state.start]
        self._padded = [i for i, x in enumerate(outputs) if isinstance(x.op, Padded)]
        for i in self._padded:
            results[i], length = results[i].inputs
            results.append(length)
        require_static(results)
        self._debug_graph = results if debug else None

        self._checks = Checks()
        results, record = self._checks.watch(results)
        self.program = Program(
            arguments, optimise([*results, *(record or ())], disabled, self.fired)
        )
        # A call that fails has to leave the old state whole.
        may_fail = record is not None or debug or self.program.calls_host
        pairs = zip(arguments[len(arguments) - updates :], results[self._state])
        same_shapes = all(old.shape == new.shape for old, new in pairs)
        self._donated = updates if same_shapes and not may_fail and DONATION not in disabled else 0
        if self._donated:
            self.fired[DONATION] = self._donated

    @functools.cached_property
    def _compiled(self) -> tuple[Executable, Any]:
        mesh, count = self._mesh, len(self.program.inputs)
        constants = [place_argument(x, mesh) for x in self.program.constants]
        examples = [abstract_argument(x, mesh, i) for x, i in zip(self.program.inputs, self._axes)]
        traced = functools.partial(_lower, self.program.body, mesh, self._state.start)
        # A closure is not cached by identity, which would keep all that the user's code captures.
        function = (lambda *args: traced(*args)) if self.program.calls_users_code else traced
        donated = tuple(range(count - self._donated, count))
        return compile_function(function, *examples, *constants, donate=donated), constants

    def run(self, values: list[Any]) -> tuple[list[np.ndarray], list[jax.Array]]:
        """The outputs, and the new state. Call it in double precision."""
        if not self.program.calls_host:
            return self._run(values)
        with original_errors():
            return self._run(values)

    def _run(self, values: list[Any]) -> tuple[list[np.ndarray], list[jax.Array]]:
        executable, constants = self._compiled
        if self._mesh is None:
            found = executable(*values, *constants)
        else:
            arrays = [place_argument(x, self._mesh, i) for x, i in zip(values, self._axes)]
            found = executable(*arrays, *constants)
            found[: self._state.start] = to_host(found[: self._state.start])
        if self.program.calls_host:
            jax.block_until_ready(found)
            jax.effects_barrier()
        extras = found[self._count :]
        self._checks.raise_for(extras[len(self._padded) :])
        outputs = [np.asarray(x).copy() for x in found[: self._state.start]]
        for i, length in zip(self._padded, extras):
            outputs[i] = outputs[i][: int(length)]
        if self._debug_graph and any(map(has_nan, [*outputs, *found[self._state]])):
            given = dict(zip(self.program.inputs, map(np.asarray, values)))
            raise_at_nan_source(self._debug_graph, given)
        return outputs, found[self._state]


def _lower(body: Body, mesh: Mesh | None, outputs: int, *arrays: Any) -> list[Any]:
    def run(*arrays: Any) -> list[Any]:
        found = body.lower(*arrays)
        return [*found[:outputs], *constrain(found[outputs:], mesh)]  # as the next call expects

    return on_mesh(run, mesh)(*arrays)


def _shared_variables(results: Sequence[Node], inputs: Sequence[Node]) -> list[SharedVariable]:
    given, shared = set(inputs), []
    for x in free_variables(results):
        if isinstance(x, SharedVariable):
            shared.append(x)
        elif x not in given:
            raise MissingInputError(f"{x} is needed, but is not an input.\n  Made at {x.origin}")
    return shared


@outputs_of.register
def _(function: Function) -> list[Node]:
    return function._graph


def _eval(self: Node, inputs: Mapping[Any, Any] | None = None) -> np.ndarray:
    """Compute the value, given a value for each input or for its name."""
    return evaluate_once(self, {} if inputs is None else inputs)


bind(eval=_eval)
