"""What is done to a formula or a distribution as it enters a model, or meets new data."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from probgraph.core.graph.leaves import LabelledConstant, Shared, SharedVariable, constant
from probgraph.core.graph.node import ArrayLike, Node, toposort
from probgraph.core.graph.sizes import require_static
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.core.graph.types import FLOAT
from probgraph.core.primitives.random import KeyState
from probgraph.core.rewrites.dynamic_shapes import resolve_padding
from probgraph.distributions.base.tree import nodes_of, rebuilt
from probgraph.ppl import checks
from probgraph.ppl.labels import axes, groups
from probgraph.ppl.labels.alignment import Alignment
from probgraph.ppl.labels.axes import Axes, Axis
from probgraph.ppl.spec import arithmetic
from probgraph.ppl.spec.variables import Data, Imputed, Index, Latent, Observed, Variable


class Context(NamedTuple):
    """What is known of a model's leaves.

    Attributes:
        values: A constant for each leaf of data.
        leaves: The axes of each leaf.
        dimensions: The order along each dimension.
        lookups: For each leaf that holds positions, the dimension that they count along.
        safe: The formulas whose arithmetic has been seen to, as keys. It grows.
    """

    values: Mapping[Node, Node]
    leaves: Mapping[Node, Axes]
    dimensions: Mapping[str, Axis]
    lookups: Mapping[Node, str]
    safe: dict[Node, None]

    def prepared(self, holder: Any, own: Axes) -> tuple[Any, Axes]:
        """A node or a distribution that is safe to compute, for a variable with these axes.

        Its operands are aligned by label, and its arithmetic cannot wrap. The axes that are
        returned have gained its labels.
        """
        if self._has_labels(holder, own):
            holder, own = self._alignment().aligned(holder, self._current(own))
        return self.checked(holder), own

    def checked(self, holder: Any) -> Any:
        """A node or a distribution that looks up no missing code, and whose sums cannot wrap."""
        nodes = nodes_of(holder)
        groups.refuse_missing(nodes, self.values)
        safe = nodes
        if arithmetic.is_at_risk(toposort(nodes, stop=self.safe.__contains__), self.safe):
            safe = arithmetic.without_overflow(arithmetic.widened(nodes), self.values)
        self.safe.update(dict.fromkeys(filter(arithmetic.is_final, toposort(safe))))
        changes = {old: new for old, new in zip(nodes, safe) if new is not old}
        return rebuilt(holder, changes) if changes else holder

    def neighbours(self, distribution: Any) -> list[Axis]:
        """The axes whose order the values of an observed variable may take."""
        is_needed = self._has_labels(distribution, ())
        return self._alignment().neighbours(distribution) if is_needed else []

    def _has_labels(self, holder: Any, own: Axes) -> bool:
        """Whether any pandas or xarray object has entered. If not, all goes by position."""
        found = [*own, *(x for y in self.leaves.values() for x in y)]
        return any(x and (x.name or (x.has_index and not x.is_stated)) for x in found) or any(
            isinstance(x.op, LabelledConstant | Shared) and x.op.indexes
            for x in toposort(nodes_of(holder))
        )

    def _alignment(self) -> Alignment:
        leaves = {x: self._current(own) for x, own in self.leaves.items()}
        lookups = {x: self.dimensions[dim] for x, dim in self.lookups.items()}
        stated = {dim for dim, x in self.dimensions.items() if x.is_stated}
        return Alignment(leaves, lookups, stated)

    def _current(self, own: Axes) -> Axes:
        """The axes, with all that has become known of their dimensions."""
        found = [self.dimensions.get(x.dim or "") if x else None for x in own]
        return tuple(axes.filled(x, dim) if x and dim else x for x, dim in zip(own, found))


# What a model has declared, and how the rest of the library reads it.
#
# These are functions, so that a `Model` shows its users only the methods that are theirs.


V = TypeVar("V", bound=Variable)
L = TypeVar("L", bound="Ledger")


class Ledger:
    """The records of a model's variables, and the present values of their leaves."""

    _arguments: Mapping[str, np.ndarray] = {}  # those of the function that it was imported from

    def __init__(self) -> None:
        self._variables: dict[str, Variable] = {}
        # The graphs stay open to data of other lengths. This is what their leaves are at present.
        self._bindings: dict[Node, Node] = {}
        self._coords: dict[str, Any] = {}
        # The order of the entries along each dimension, and along each axis of each leaf.
        self._dimensions: dict[str, Axis] = {}
        self._leaf_axes: dict[Node, Axes] = {}
        self._safe: dict[Node, None] = {}  # see `Context`
        self._replaced: dict[str, Variable] = {}  # what each variable was, before `do` set it

    def __getstate__(self) -> dict[str, Any]:
        """A copy may be given other data, so it checks its formulas afresh."""
        return vars(self) | {"_safe": {}}

    def _simulation_forms(self) -> dict[Node, Node]:
        return {}

    def _system_dims(self) -> tuple[str, ...]:
        return ()


def variables_of(model: Ledger, *kinds: type[V]) -> list[V]:
    """The records of the variables of the given kinds, in the order of declaration."""
    return [x for x in model._variables.values() if isinstance(x, kinds)]


def gap_latents(model: Ledger) -> set[Latent]:
    """The latents that stand for missing data, which have no prior of their own."""
    return {x.gaps for x in variables_of(model, Observed) if x.gaps is not None}


def outcomes(model: Ledger) -> list[Observed]:
    """The observed variables that the model predicts, which leaves out imputed predictors."""
    return [x for x in variables_of(model, Observed) if not isinstance(x, Imputed)]


def predictors(model: Ledger) -> list[Data | Imputed]:
    """The arrays that a prediction takes as given."""
    return [x for x in model._variables.values() if isinstance(x, Data | Imputed)]


def constant_data(model: Ledger) -> dict[str, np.ndarray]:
    """Copies of the arrays that a result stores as constant data."""
    arrays = {**model._arguments, **{x.name: x.value for x in predictors(model)}}
    return {name: x.copy() for name, x in arrays.items()}


def simulation_forms(model: Ledger) -> dict[Node, Node]:
    """For some nodes, the graphs that a simulation computes in their place.

    A sampler needs a fast gradient, and may reject a point at which a solver gives up. A
    simulation needs no gradient, and cannot reject. The two must agree where both are finite.
    """
    return model._simulation_forms()


def system_dims(model: Ledger) -> tuple[str, ...]:
    """The dimensions whose entries are the parts of one system, such as an epidemic's groups.

    New data along these describe the whole system again, so what is computed across them is too.
    """
    return model._system_dims()


def replaced(model: Ledger) -> Mapping[str, Variable]:
    """The variables that an intervention has set, as they were before it."""
    return model._replaced


def leaf_of(variable: Variable) -> Node:
    """The leaf that stands for a variable, before any latent is put in its gaps."""
    return next(x for x in free_variables([variable.node]) if x.name == variable.name)


def labels_of(model: Ledger) -> Mapping[str, Any]:
    """The labels along each dimension, in which times still have their zones."""
    return model._coords


def context_of(model: Ledger) -> Context:
    """What a formula is checked against: the present data, and their labels."""
    values = {leaf: x for leaf, x in model._bindings.items() if x.is_constant}
    lookups = {x.node: x.into for x in variables_of(model, Index)}
    return Context(values, model._leaf_axes, model._dimensions, lookups, model._safe)


def bind(model: Ledger, outputs: Sequence[Node], keep: Iterable[Node] = ()) -> list[Node]:
    """The graphs with the present data as constants, and latents of known shape.

    This brings out any shapes that do not fit. The leaves in `keep` are left as they are.
    """
    leaves = set(free_variables(outputs)).difference(keep)
    bound = resolve_padding(substitute(outputs, {x: _binding(model, x) for x in leaves}))
    require_static(bound)
    return bound


def checked_values(model: Ledger, values: Mapping[str, ArrayLike]) -> dict[Node, np.ndarray]:
    """Values for some latents, by name, as full arrays for the leaves of bound graphs."""
    result = {}
    for name, value in values.items():
        if not isinstance(latent := model._variables.get(name), Latent):
            names = ", ".join(x.name for x in variables_of(model, Latent))
            raise ValueError(f"The model has no latent named {name!r}. It has {names}.")
        with checks.about(latent.label):
            array = checks.as_numbers(value)
            if np.isnan(array).any() or array.shape not in ((), latent.shape):
                raise ValueError(f"Expected numbers of shape {latent.shape}, not {value!r}.")
            array = np.broadcast_to(array, latent.shape).astype(FLOAT)
        result[model._bindings[latent.node]] = array
    return result


def with_observed(model: L, values: Mapping[str, np.ndarray | Node]) -> L:
    """A copy with other observed data, or leaves for them, of the same shapes and gaps."""
    other = _copied(model)
    for x in variables_of(model, Observed):
        leaf = leaf_of(x)
        if isinstance(value := values[x.name], Node):
            other._bindings[leaf] = value
        else:
            other._bindings[leaf] = as_data(value)
            other._variables[x.name] = dataclasses.replace(x, value=value)
    return other


def with_data(model: L, variables: Sequence[Variable], data: Sequence[Data]) -> L:
    """A copy with other records of its variables, in which `data` replace those of their names."""
    other, new = _copied(model), {x.name: x for x in data}
    other._variables = {x.name: new.get(x.name, x) for x in variables}
    other._bindings |= {x.node: as_data(x.value) for x in data}
    gone = {
        name: x
        for name, x in model._variables.items()
        if name in new or name not in other._variables
    }
    other._replaced = gone | model._replaced
    return other


def as_it_was(model: L, variables: Mapping[str, Variable]) -> L:
    """A copy that lists these earlier records, by which to read a fit that was made with them."""
    other = _copied(model)
    other._variables |= variables
    return other


def without(model: L, names: Collection[str]) -> L:
    """A copy that does not list the named variables. Graphs that read them can still be bound."""
    other = _copied(model)
    other._variables = {name: x for name, x in model._variables.items() if name not in names}
    return other


def as_data(array: np.ndarray) -> Node:
    """A constant that compiled code takes as an argument, as it does any array but no number."""
    return constant(np.atleast_1d(array)).reshape(array.shape)


def _copied(model: L) -> L:
    """A copy with tables of its own, so that a declaration in it leaves the original alone."""
    other = copy.copy(model)
    vars(other).update({name: dict(x) for name, x in vars(model).items() if type(x) is dict})
    return other


def _binding(model: Ledger, leaf: Node) -> Node:
    if isinstance(leaf.op, KeyState):
        raise ValueError("A random draw cannot be part of a model. Declare it as a latent.")
    if isinstance(leaf, SharedVariable):
        return constant(leaf.get_value())
    if leaf not in model._bindings:
        raise ValueError(f"{leaf} is not a variable of this model.\n  Made at {leaf.origin}")
    return model._bindings[leaf]
