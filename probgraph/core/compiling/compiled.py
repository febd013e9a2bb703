"""`function`: a graph as a callable on NumPy arrays, compiled for each set of shapes."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from probgraph.core.backend import compile_function, double_precision
from probgraph.core.compiling.program import Program
from probgraph.core.graph import free_variables, substitute
from probgraph.core.leaves import Constant, SharedVariable, as_node, conform, placeholder
from probgraph.core.node import ArrayLike, Node, toposort
from probgraph.core.ops.casting import astype
from probgraph.core.rewrites.phases import optimise, rule_names
from probgraph.core.specialise import size_variables
from probgraph.core.types import promote_types, shapes_agree

Pairs = Mapping[Any, ArrayLike] | Iterable[tuple[Any, ArrayLike]]

_EXECUTABLES_KEPT = 128


class MissingInputError(ValueError):
    """An output depends on a variable that is not among the inputs."""


class _Executable(NamedTuple):
    run: jax.stages.Compiled
    program: Program
    constants: Any
    fired: Counter[str]


class Function:
    """A compiled graph. Make one with `function`, and call it with a value for each input."""

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Any,
        updates: Mapping[SharedVariable, Node],
        allow_input_downcast: bool,
        disabled: frozenset[str],
        name: str | None,
    ) -> None:
        self.inputs, self.outputs, self.updates = list(inputs), outputs, dict(updates)
        self.name, self._allow_downcast, self._disabled = name, allow_input_downcast, disabled
        results, self._structure = jax.tree.flatten(outputs)
        self._results = [*results, *updates.values()]
        self._shared = _shared_variables(self._results, self.inputs)
        self._variables = [*self.inputs, *self._shared]
        sizes = set(size_variables(self._results))
        self._sets_size = [x in sizes and (x.ndim == 0 or x.dtype == bool) for x in self._variables]
        self._executable = functools.lru_cache(_EXECUTABLES_KEPT)(self._compile)

    def __call__(self, *args: ArrayLike, **kwargs: ArrayLike) -> Any:
        values = [*self._bind(args, kwargs), *(x.op.value for x in self._shared)]
        executable = self._executable(self._signature(values))
        with double_precision():
            results = executable.run(values, executable.constants)
        count = len(results) - len(self.updates)
        outputs = [np.array(x) for x in results[:count]]
        for variable, value in zip(self.updates, results[count:]):
            variable.op.value = value
        return jax.tree.unflatten(self._structure, outputs)

    def __repr__(self) -> str:
        return f"<{self.name or 'function'} of {self.inputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._allow_downcast, self._disabled, self.name
        return Function, (self.inputs, self.outputs, self.updates, *options)

    def _bind(self, args: Sequence[ArrayLike], kwargs: Mapping[str, ArrayLike]) -> list[np.ndarray]:
        names = [x.name for x in self.inputs[len(args) :]]
        if len(args) + len(kwargs) != len(self.inputs) or set(names) != kwargs.keys():
            named = f" and {list(kwargs)} by name" if kwargs else ""
            raise TypeError(f"{self} takes {len(self.inputs)} values, but got {len(args)}{named}.")
        given = [*args, *(kwargs[str(name)] for name in names)]
        return [conform(value, x, self._allow_downcast) for value, x in zip(given, self.inputs)]

    def _signature(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """For each variable its shape, or its very value if that sets a size."""
        return tuple(
            Constant(np.asarray(value)) if sets_size else value.shape
            for value, sets_size in zip(values, self._sets_size)
        )

    def _compile(self, signature: tuple[Any, ...]) -> _Executable:
        arguments, fixed = [], {}
        for x, key in zip(self._variables, signature):
            shape = key.type.shape if isinstance(key, Constant) else key
            arguments.append(
                x if x.type.is_static else placeholder(x.type.with_shape(shape), x.name)
            )
            fixed[x] = key() if isinstance(key, Constant) else arguments[-1]
        fired: Counter[str] = Counter()
        program = Program(
            arguments, optimise(substitute(self._results, fixed), self._disabled, fired)
        )
        for variable, value in zip(reversed(self.updates), reversed(program.outputs)):
            _check_shape(variable, value, "update")
        with double_precision():
            constants = jax.device_put(program.constants)
            examples = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
        return _Executable(
            compile_function(program, examples, constants), program, constants, fired
        )


def function(
    inputs: Sequence[Node],
    outputs: Any = None,
    *,
    updates: Pairs | None = None,
    givens: Pairs | None = None,
    allow_input_downcast: bool | None = False,
    on_unused_input: Literal["raise", "warn", "ignore"] = "ignore",
    disable_rules: str | Collection[str] = (),
    name: str | None = None,
) -> Function:
    """Make a callable that takes and returns NumPy arrays.

    It compiles on the first call with each set of shapes, and with each value of a scalar input
    that sets a size.

    Args:
        inputs: The variables that the callable takes, by position or by name.
        outputs: A node, or a list, tuple or dict of them. The results have the same structure.
        updates: For shared variables, the values that they take after each call.
        givens: Replacements to make in the graph first.
        allow_input_downcast: Whether to convert values even if precision is lost.
        on_unused_input: What to do about an input that nothing depends on.
        disable_rules: The names of rewrite rules to switch off, or "all".
        name: A name for messages.
    """
    inputs = _checked_inputs(inputs)
    leaves, structure = jax.tree.flatten(outputs)
    new_values = _replacements(updates, "update")
    if others := [x for x in new_values if not isinstance(x, SharedVariable)]:
        raise TypeError(f"Only a shared variable can be updated, not {others[0]}.")
    results = substitute(
        [*map(as_node, leaves), *new_values.values()], _replacements(givens, "given")
    )
    # An input may be any node, and the graph is then cut there.
    cuts = {x: placeholder(x.type, x.name) for x in inputs if x.inputs}
    results, inputs = substitute(results, cuts), [cuts.get(x, x) for x in inputs]
    _report_unused(inputs, results, on_unused_input)
    return Function(
        inputs,
        jax.tree.unflatten(structure, results[: len(leaves)]),
        dict(zip(new_values, results[len(leaves) :])),
        bool(allow_input_downcast),
        rule_names(disable_rules),
        name,
    )


def evaluate_once(node: Node, inputs: Mapping[Any, ArrayLike]) -> np.ndarray:
    """The value of a node. The keys of `inputs` are variables or their names."""
    named = {x.name: x for x in free_variables([node])}
    if unknown := [key for key in inputs if isinstance(key, str) and key not in named]:
        raise ValueError(f"{node} depends on no variable named {unknown[0]!r}.")
    variables = [named[key] if isinstance(key, str) else key for key in inputs]
    return _function_for(node, *variables)(*inputs.values())


@functools.lru_cache(maxsize=32)
def _function_for(node: Node, *inputs: Node) -> Function:
    return function(inputs, node)


def _checked_inputs(inputs: Sequence[Node]) -> list[Node]:
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"The inputs of a function must be a list of variables, not {inputs!r}.")
    for x in inputs:
        if not isinstance(x, Node) or x.is_constant:
            raise TypeError(f"An input must be a variable, not the constant {x!r}.")
        if isinstance(x, SharedVariable):
            raise TypeError(f"{x} is shared, so it is not an input. Replace it through givens=.")
    if repeated := [x for x, count in Counter(inputs).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is among the inputs twice.")
    return list(inputs)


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


def _shared_variables(results: Sequence[Node], inputs: Sequence[Node]) -> list[SharedVariable]:
    given, shared = set(inputs), []
    for x in free_variables(results):
        if isinstance(x, SharedVariable):
            shared.append(x)
        elif x not in given:
            raise MissingInputError(f"{x} is needed, but is not an input.\n  Made at {x.origin}")
    return shared


def _report_unused(inputs: Sequence[Node], results: Sequence[Node], action: str) -> None:
    if action not in ("raise", "warn", "ignore"):
        raise ValueError(f"on_unused_input must be 'raise', 'warn' or 'ignore', not {action!r}.")
    used = set(toposort(results)) if action != "ignore" else set(inputs)
    if unused := [x for x in inputs if x not in used]:
        if action == "raise":
            raise ValueError(f"Nothing depends on the inputs {unused}.")
        warnings.warn(f"Nothing depends on the inputs {unused}.", stacklevel=3)
