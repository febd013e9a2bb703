"""What a model has declared, and the functions by which the rest of the library reads it.

They are not methods, so that a `Model` shows its users only the methods that are meant for them.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from probgraph.core.graph.leaves import LabelledConstant, Shared, SharedVariable, constant
from probgraph.core.graph.node import ArrayLike, Node, toposort
from probgraph.core.graph.sizes import require_static
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.core.graph.types import FLOAT
from probgraph.core.primitives.random import KeyState
from probgraph.core.rewrites.dynamic_shapes import resolve_padding
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.ppl import checks
from probgraph.ppl.labels import axes, dimensions, groups
from probgraph.ppl.labels.alignment import Alignment
from probgraph.ppl.labels.axes import Axes, Axis
from probgraph.ppl.spec import arithmetic
from probgraph.ppl.spec.variables import Data, GroupIndex, Imputed, Latent, Observed, Variable

T = TypeVar("T")
V = TypeVar("V", bound=Variable)
M = TypeVar("M", bound="ModelBase")
Judge = Callable[[np.ndarray], str | None]


@dataclass(eq=False)
class ModelSpec:
    """The records of a model's variables, the present values of their leaves, and their labels.

    Attributes:
        variables: The record of each variable by name, in the order of declaration.
        bindings: What each leaf is at present. The graphs stay open to data of other lengths.
        coords: The labels along each dimension, in which times still have their zones.
        dimensions: The order of the entries along each dimension.
        leaf_axes: The order of the entries along each axis of each leaf.
        before_do: The variables that `do` has set, as they were before.
        safe: The nodes that are known not to overflow.
        checks: The values and functions that `Model.check` was given.
        arguments: For a model that was imported from a function, that function's arrays.
        match_fit: For such a model, which holds its new data in place of the fitted data, a hook
            that a prediction calls first, with the model, the fit, `redraw` and the seed. It gives
            the model and the fit to use, and the names of the latents that it has extended.
    """

    variables: dict[str, Variable] = field(default_factory=dict)
    bindings: dict[Node, Node] = field(default_factory=dict)
    coords: dict[str, Any] = field(default_factory=dict)
    dimensions: dict[str, Axis] = field(default_factory=dict)
    leaf_axes: dict[Node, Axes] = field(default_factory=dict)
    before_do: dict[str, Variable] = field(default_factory=dict)
    safe: set[Node] = field(default_factory=set)
    checks: list[tuple[Node, Judge]] = field(default_factory=list)
    arguments: Mapping[str, np.ndarray] = field(default_factory=dict)
    match_fit: Callable[[Any, Any, Any, int], tuple[Any, Any, list[str]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model may be given other data, so it checks its formulas afresh."""
        return vars(self) | {"safe": set()}

    def copy(self) -> ModelSpec:
        """A copy with tables of its own, which a declaration can change."""
        return ModelSpec(**{name: copy.copy(x) for name, x in vars(self).items()})

    @property
    def data(self) -> dict[Node, Node]:
        """The present value of each leaf of data, as a constant."""
        return {leaf: x for leaf, x in self.bindings.items() if x.is_constant}

    def prepare(self, tree: T, target: Axes) -> tuple[T, Axes]:
        """Align a formula or a distribution by label, and then `make_safe` of it.

        `target` has the axes of its variable. They are returned too, with any labels they gained.
        """
        if self._has_labels(tree, target):
            tree, target = self._alignment().align(tree, self._current(target))
        return make_safe(tree, self.data, self.safe), target

    def neighbours(self, distribution: Any) -> list[Axis]:
        """The axes whose order the values of an observed variable may take."""
        is_needed = self._has_labels(distribution, ())
        return self._alignment().neighbours(distribution) if is_needed else []

    def _has_labels(self, tree: Any, target: Axes) -> bool:
        """Whether any pandas or xarray object has entered. If not, arrays meet by position."""
        known = [*target, *(x for each in self.leaf_axes.values() for x in each)]
        return any(x and (x.name or (x.has_index and not x.is_stated)) for x in known) or any(
            isinstance(x.op, LabelledConstant | Shared) and x.op.indexes
            for x in toposort(nodes_of(tree))
        )

    def _alignment(self) -> Alignment:
        leaves = {leaf: self._current(x) for leaf, x in self.leaf_axes.items()}
        indexes = [x for x in self.variables.values() if isinstance(x, GroupIndex)]
        stated = {dim for dim, x in self.dimensions.items() if x.is_stated}
        return Alignment(leaves, {x.node: self.dimensions[x.into] for x in indexes}, stated)

    def _current(self, old: Axes) -> Axes:
        """The axes, with all that has since become known of their dimensions."""
        dims = [self.dimensions.get(x.dim or "") if x else None for x in old]
        return tuple(axes.fill_in(x, dim) if x and dim else x for x, dim in zip(old, dims))


class TableData(NamedTuple):
    """What a model's `read_table` makes of some columns.

    Attributes:
        data: Values for the model's data, by name, and any columns that it has no use for.
        coords: The labels that are asked for along any dimensions that get new ones.
        advice: What to tell a user if a prediction needs more data than these.
    """

    data: Mapping[str, Any]
    coords: Mapping[str, Any] = MappingProxyType({})
    advice: str = ""


class ModelBase:
    """The part of `Model` that densities and predictions read: its spec, and its hooks."""

    read_table: Callable[[Mapping[str, Any], bool], Sequence[Any]] | None = None

    def __init__(self) -> None:
        self._spec = ModelSpec()

    def __copy__(self) -> Self:
        """A copy in which a declaration leaves the original alone. It may be given other data."""
        other = object.__new__(type(self))
        vars(other).update({k: dict(x) if type(x) is dict else x for k, x in vars(self).items()})
        other._spec = dataclasses.replace(self._spec.copy(), safe=set())
        return other

    @property
    def coords(self) -> Mapping[str, Any]:
        """The labels along each named dimension, as a result has them."""
        labels = self._spec.coords
        return MappingProxyType({dim: dimensions.storable_labels(x) for dim, x in labels.items()})

    def _simulation_forms(self) -> dict[Node, Node]:
        """Hook: for some nodes, the graphs that a simulation computes in their place.

        A sampler needs a fast gradient, and may reject a point at which a solver gives up. A
        simulation needs no gradient, and cannot reject. The two must agree where both are finite.
        """
        return {}

    def _system_dims(self) -> tuple[str, ...]:
        """Hook: the dimensions whose entries are parts of one system, as an epidemic's groups are.

        New data along these replace the whole system, so values across them are computed again.
        """
        return ()


def spec_of(model: ModelBase) -> ModelSpec:
    return model._spec


def read_table(model: ModelBase, columns: Mapping[str, Any], new_rows: bool) -> TableData:
    """Raw columns as the model's data. They are those of new rows, or set for the fitted ones."""
    if model.read_table is None or not columns:
        return TableData(columns)
    return TableData(*model.read_table(columns, new_rows))


def add_dimension(model: ModelBase, dim: str, labels: Any) -> None:
    """Name a dimension and its labels, at any time before it is used."""
    model._spec.coords[dim] = labels
    model._spec.dimensions[dim] = Axis.of_coords(dim, labels)


def simulation_forms(model: ModelBase) -> dict[Node, Node]:
    return model._simulation_forms()


def system_dims(model: ModelBase) -> tuple[str, ...]:
    return model._system_dims()


def variables_of(model: ModelBase, *kinds: type[V]) -> list[V]:
    """The records of the variables of the given kinds, in the order of declaration."""
    return [x for x in spec_of(model).variables.values() if isinstance(x, kinds)]


def gap_latents(model: ModelBase) -> set[Latent]:
    """The latents that stand for missing data, which have no prior of their own."""
    return {x.gaps for x in variables_of(model, Observed) if x.gaps is not None}


def outcomes(model: ModelBase) -> list[Observed]:
    """The observed variables that the model predicts, which leaves out imputed predictors."""
    return [x for x in variables_of(model, Observed) if not isinstance(x, Imputed)]


def predictors(model: ModelBase) -> list[Data | Imputed]:
    """The arrays that a prediction takes as given."""
    return [x for x in variables_of(model, Variable) if isinstance(x, Data | Imputed)]


def fit_checks(model: ModelBase) -> list[tuple[Node, Judge]]:
    """The checks of a fit, less those that read a variable which the model no longer lists."""
    listed = set(free_variables([x.node for x in variables_of(model, Variable)]))
    return [
        (value, judge)
        for value, judge in spec_of(model).checks
        if all(x in listed or isinstance(x, SharedVariable) for x in free_variables([value]))
    ]


def constant_data(model: ModelBase) -> dict[str, np.ndarray]:
    """Copies of the arrays that a result stores as constant data."""
    arrays = {**spec_of(model).arguments, **{x.name: x.value for x in predictors(model)}}
    return {name: x.copy() for name, x in arrays.items()}


def leaf_of(variable: Variable) -> Node:
    """The leaf that stands for a variable, before any latent is put in its gaps."""
    return next(x for x in free_variables([variable.node]) if x.name == variable.name)


def bind(model: ModelBase, outputs: Sequence[Node], keep: Iterable[Node] = ()) -> list[Node]:
    """*Bound* graphs: with the present data as constants, and latents of known shape.

    This brings out any shapes that do not fit. The leaves in `keep` are left as they are.
    """
    leaves, spec = set(free_variables(outputs)).difference(keep), spec_of(model)
    bound = resolve_padding(substitute(outputs, {x: _binding(spec, x) for x in leaves}))
    require_static(bound)
    return bound


def bind_tree(model: ModelBase, tree: T) -> T:
    """`bind` for a distribution, or anything else that holds nodes."""
    nodes = nodes_of(tree)
    return replace_nodes(tree, dict(zip(nodes, bind(model, nodes))))


def make_safe(tree: T, data: Mapping[Node, Node], safe: set[Node]) -> T:
    """A formula or a distribution that cannot overflow on the data, nor look up a missing code.

    The nodes in `safe` are not checked again, and it gains those that are checked now.
    """
    new = old = nodes_of(tree)
    groups.refuse_missing_codes(old, data)
    if arithmetic.is_at_risk(toposort(old, stop=safe.__contains__), safe):
        new = arithmetic.without_overflow(arithmetic.widen(old), data)
    safe.update(filter(arithmetic.is_final, toposort(new)))
    changes = {x: y for x, y in zip(old, new) if x is not y}
    return replace_nodes(tree, changes) if changes else tree


def checked_values(model: ModelBase, values: Mapping[str, ArrayLike]) -> dict[Node, np.ndarray]:
    """Values for some latents, by name, as full arrays for the leaves of bound graphs."""
    result, spec = {}, spec_of(model)
    for name, value in values.items():
        if not isinstance(latent := spec.variables.get(name), Latent):
            names = ", ".join(x.name for x in variables_of(model, Latent))
            raise ValueError(f"The model has no latent named {name!r}. It has {names}.")
        with checks.about(latent.label):
            array = checks.as_numbers(value)
            if np.isnan(array).any() or array.shape not in ((), latent.shape):
                raise ValueError(f"Expected numbers of shape {latent.shape}, not {value!r}.")
            array = np.broadcast_to(array, latent.shape).astype(FLOAT)
        result[spec.bindings[latent.node]] = array
    return result


def with_observed(model: M, values: Mapping[str, np.ndarray | Node]) -> M:
    """A copy with other observed data, or leaves for them, of the same shapes and gaps."""
    spec = spec_of(other := copy.copy(model))
    for x in variables_of(model, Observed):
        if isinstance(value := values[x.name], Node):
            spec.bindings[leaf_of(x)] = value
        else:
            spec.bindings[leaf_of(x)] = as_data(value)
            spec.variables[x.name] = dataclasses.replace(x, value=value)
    return other


def with_variables(model: M, variables: Iterable[Variable]) -> M:
    """A copy that lists these records too, in place of any of the same names."""
    other = copy.copy(model)
    spec_of(other).variables |= {x.name: x for x in variables}
    return other


def without_variables(model: M, names: Collection[str]) -> M:
    """A copy that does not list the named variables. Graphs that read them can still be bound."""
    spec = spec_of(other := copy.copy(model))
    spec.variables = {name: x for name, x in spec.variables.items() if name not in names}
    return other


def as_data(array: np.ndarray) -> Node:
    """A constant that compiled code takes as an argument, even if it is a single number."""
    return constant(np.atleast_1d(array)).reshape(array.shape)


def _binding(spec: ModelSpec, leaf: Node) -> Node:
    if isinstance(leaf.op, KeyState):
        raise ValueError("A random draw cannot be part of a model. Declare it as a latent.")
    if isinstance(leaf, SharedVariable):
        return constant(leaf.get_value())
    if leaf not in spec.bindings:
        raise ValueError(f"{leaf} is not a variable of this model.\n  Made at {leaf.origin}")
    return spec.bindings[leaf]
