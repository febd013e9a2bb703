"""`Model`: named variables, checked as they are declared."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from probgraph.core.graph.leaves import Input, as_node, placeholder
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import evaluate, known_value, substitute
from probgraph.core.graph.types import FLOAT, INT, ShapeError, Type
from probgraph.core.rewrites.phases import stabilise
from probgraph.distributions import Distribution
from probgraph.distributions.base.atoms import has_atoms
from probgraph.distributions.base.distribution import log_prob_inside
from probgraph.distributions.constraints import Constraint, entry_constraint
from probgraph.ppl import checks
from probgraph.ppl.density.gaussian.policy import Policy
from probgraph.ppl.density.joint import Density
from probgraph.ppl.labels import dimensions, groups, indexes
from probgraph.ppl.labels.axes import Axes, Axis
from probgraph.ppl.labels.dimensions import Dims, DimsLike
from probgraph.ppl.spec import missing, restricted
from probgraph.ppl.spec.model_spec import (
    ModelBase,
    add_dimension,
    as_data,
    bind,
    checked_values,
    variables_of,
)
from probgraph.ppl.spec.variables import (
    Data,
    Deterministic,
    Factor,
    GroupIndex,
    Imputed,
    Latent,
    Observed,
    Term,
    Variable,
)


class Model(ModelBase):
    """A joint distribution, built by declaring its variables in order.

    Each method returns a node, from which later variables are built. A declaration that is
    refused leaves the model as it was.

    Args:
        coords: The labels along each named dimension.

    Attributes:
        description: Text that printing the model shows, in place of its variables.
        read_table: None, or a function that turns raw columns into this model's data, for
            `sample_predictive` and `do`. It takes a dict of them and whether they are of new rows,
            and returns a tuple of `data` and `coords`.
    """

    description = ""

    def __init__(self, coords: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        for dim, labels in (coords or {}).items():
            self._add_dimension(dim, dimensions.as_labels(dim, labels))

    def __getitem__(self, name: str) -> Node:
        """The node of the variable with this name."""
        if name not in self._spec.variables:
            raise KeyError(f"The model has no {name!r}. It has {', '.join(self._spec.variables)}.")
        return self._spec.variables[name].node

    def __iter__(self) -> Iterator[str]:
        return iter(self._spec.variables)

    def __repr__(self) -> str:
        if self.description and not self._spec.before_do:
            return self.description
        rows = [f"\n  {x.label}, shape {x.shape}" for x in self._spec.variables.values()]
        return f"<Model{''.join(rows)}>"

    def data(self, name: str, value: ArrayLike, *, dims: DimsLike = None) -> Node:
        """A known array, such as a predictor, which is stored with the result.

        A pandas or xarray object brings its dimensions and labels, and is matched by label along
        a dimension that has some already.
        """
        with self._declaring("data", name):
            found = self._read_array(name, value, dims)
            checks.refuse_nan(array := found.array, "The value")
            node, axes = self._leaf_for(name, found)
            return self._add(Data(name, node, array.shape, axes, array), as_data(array))

    def index(self, name: str, value: Any, *, into: str, dims: DimsLike = None) -> Node:
        """Labels, such as each row's group, as data that hold their positions along a dimension.

        A prediction takes its new value as labels too.

        Args:
            name: Its name in results, which store the positions.
            value: The labels, with none missing.
            into: The dimension that they are labels of. If the model lacks it, it gets the
                categories of a categorical `value`, and otherwise the distinct labels, sorted.
            dims: The names of the axes of `value` itself, as in `data`.
        """
        with self._declaring("index", name):
            dimensions.check_name(into, "dimension")
            if into == name:  # a result would take its positions for that dimension's labels
                raise ValueError(f"It needs another name than its dimension, such as '{into}_of'.")
            if into not in self._spec.coords:
                self._add_dimension(into, groups.levels(into, value))
            found = self._read_array(name, value, dims, groups.as_label_array)
            advice = "Add it in Model(coords=...), or drop its rows."
            array = groups.locate(found.array, into, self._spec.coords[into], advice)
            node, axes = self._leaf_for(name, found._replace(array=array))
            return self._add(GroupIndex(name, node, array.shape, axes, array, into), as_data(array))

    def latent(
        self,
        name: str,
        distribution: Distribution,
        *,
        shape: Any = None,
        dims: DimsLike = None,
        support: Constraint | None = None,
        unnormalised: bool = False,
    ) -> Node:
        """An unknown, with its prior.

        Args:
            name: Its name in results.
            distribution: Its prior, which may depend on earlier variables.
            shape: Its shape, event axes included. The default is that of the distribution.
            dims: The names of its axes, which can stand in for `shape`.
            support: A set to restrict it to. The prior is not renormalised, so the mass that it
                loses must not depend on other latents.
            unnormalised: Allow that mass to depend on them, and so to weigh on them, as in Stan.
        """
        with self._declaring("latent", name):
            checks.require_distribution(distribution)
            batch, event = self._shapes_of(distribution)
            named = dimensions.as_dims(dims)
            lengths = distribution.batch_shape + distribution.event_shape
            if shape is not None:
                lengths = tuple(shape) if isinstance(shape, Sequence) else (shape,)
            elif named is not None:
                lengths = dimensions.shape_from_dims(named, self._spec.coords, batch + event)
            fixed = self._known_lengths(lengths)
            dimensions.check_fits(batch, event, fixed)
            axes = self._check_dims(named, fixed)
            _check_restriction(support, distribution, fixed)
            distribution, orders = self._spec.prepare(
                distribution, _unordered_axes(name, axes, fixed)
            )
            support, orders = self._spec.prepare(support, orders)
            with_data = functools.partial(bind, self)
            checks.require_valid_parameters(distribution, with_data)
            if not unnormalised:
                restricted.require_constant_mass(distribution, support, with_data)

            dtype = INT if distribution.support.is_discrete else FLOAT
            varies = [dim is not None or isinstance(n, Node) for dim, n in zip(axes, lengths)]
            node = _open_input(name, dtype, fixed, varies)
            self._record_axes(node, orders)
            if support is None:
                score = log_prob_inside(distribution, node)
            else:
                score = distribution.log_prob(node)
            latent = Latent(name, node, fixed, axes, score, distribution, support, lengths)
            return self._add(latent, placeholder(Type(fixed, dtype), name))

    def observe(
        self, name: str, distribution: Distribution, value: ArrayLike, *, dims: DimsLike = None
    ) -> Node:
        """Data that were drawn from `distribution`, whose shape must broadcast to theirs.

        NaN marks a gap. Gaps are summed out where that can be done exactly, and other continuous
        ones become the latent `{name}_missing`. Labels are treated as in `data`, and an ordered
        pandas categorical stands for its codes.
        """
        with self._declaring("observed", name):
            categories = self._categories(distribution, value)
            convert: indexes.Converter = checks.as_numbers
            if categories is not None:
                convert = functools.partial(groups.as_codes, categories)
            scored_data = self._read_scored(name, distribution, value, dims, convert)
            distribution, node, axes, array = scored_data
            if not missing.can_sum_out(distribution, np.isnan(array)):
                return self._add_with_gap_latent(Observed, name, distribution, node, axes, array)
            log_prob, scored = missing.marginal_log_prob(distribution, node, array)
            parts = name, node, array.shape, axes, log_prob, distribution, array, scored
            return self._add(Observed(*parts, categories=categories), as_data(array))

    def impute(
        self, name: str, distribution: Distribution, value: ArrayLike, *, dims: DimsLike = None
    ) -> Node:
        """A continuous predictor with gaps, which become the latent `{name}_missing`.

        The node is the predictor with its gaps filled. All of it is scored under `distribution`,
        as in `observe`, but a prediction keeps its values, or takes new ones, as for `data`.
        """
        with self._declaring("imputed", name):
            scored_data = self._read_scored(name, distribution, value, dims, _as_floats)
            distribution, node, axes, array = scored_data
            missing.require_imputable(distribution, array)
            return self._add_with_gap_latent(Imputed, name, distribution, node, axes, array)

    def deterministic(
        self, name: str, value: ArrayLike, *, dims: DimsLike = None, record: bool = True
    ) -> Node:
        """A function of other variables, which is recorded with each draw.

        With `record=False` a fit stores it only if `var_names` lists it. Predictions still give it.
        """
        with self._declaring("deterministic", name):
            node = as_node(value)
            shape = bind(self, [node])[0].shape
            axes = self._check_dims(dims, shape)
            node, orders = self._spec.prepare(node, _unordered_axes(name, axes, shape))
            self._record_axes(None, orders)
            return self._add(Deterministic(name, node, shape, axes, record))

    def factor(self, name: str, log_prob: ArrayLike) -> Node:
        """Add the sum of `log_prob` to the joint log density."""
        with self._declaring("factor", name):
            node = as_node(log_prob)
            if node.dtype.kind not in "iuf":
                raise TypeError(
                    f"A log density must be real numbers, not {node.dtype}. "
                    "For a hard condition, use pg.where(condition, 0, -np.inf)."
                )
            node, _ = self._spec.prepare(node, ())
            shape = bind(self, [node])[0].shape
            return self._add(Factor(name, node, shape, (None,) * len(shape), node))

    def check(self, value: ArrayLike, judge: Callable[[np.ndarray], str | None]) -> None:
        """Have each fit test an assumption of the model, such as that a basis is large enough.

        `judge` gets the draws of `value`, of shape (chain, draw, ...). Any text that it returns
        is stored with the result, and `sample` raises it as a `SamplingWarning`.
        """
        if not callable(judge):
            raise TypeError(f"judge must be a function of the draws, not {judge!r}.")
        node, _ = self._spec.prepare(as_node(value), ())
        bind(self, [node])
        self._spec.checks.append((node, judge))

    def log_density(self, values: Mapping[str, ArrayLike]) -> float:
        """The joint log density at a value for each latent, with every constant and no Jacobian."""
        given = checked_values(self, values)
        latents = variables_of(self, Latent)
        if absent := [x.name for x in latents if x.name not in values]:
            raise ValueError(f"There is no value for the latent {absent[0]!r}.")
        inside = [
            support.contains(x.node)
            for x in latents
            for support in (x.distribution.support, x.restriction)
            if support is not None
        ]
        if not all(holds.all() for holds in evaluate(bind(self, inside), given)):
            return -np.inf
        terms = stabilise(bind(self, [x.log_prob for x in variables_of(self, Term)]))
        return float(sum(term.sum() for term in evaluate(terms, given)))

    def explain(self, disable_rules: str | Collection[str] = ()) -> str:
        """What `sample` would sum out and rewrite in the density, with the names of the rules."""
        return Density(self, disable_rules, effects=Policy()).explain()

    def _add_dimension(self, dim: str, labels: Any) -> None:
        """Name a dimension and its labels. A subclass may do so at any time before it is used."""
        add_dimension(self, dim, labels)

    @contextmanager
    def _declaring(self, kind: str, name: str) -> Iterator[None]:
        """An error in this block names the variable, and leaves the model as it was."""
        dimensions.check_name(name, "variable")
        self._require_free(name)
        before = self._spec.copy()
        try:
            with checks.about(f"{kind} {name!r}"):
                yield
        except BaseException:
            self._spec = before
            raise

    def _require_free(self, name: str) -> None:
        if name in self._spec.variables:
            raise ValueError(f"The name {name!r} is taken, by {self._spec.variables[name].label}.")

    def _read_array(
        self,
        name: str,
        value: Any,
        dims: DimsLike,
        convert: indexes.Converter = checks.as_numbers,
        neighbours: Sequence[Axis] = (),
    ) -> indexes.LabelledArray:
        named = dimensions.as_dims(dims)
        found = indexes.read_array(
            name, value, named, self._spec.coords, self._spec.dimensions, convert, neighbours
        )
        self._spec.coords |= found.coords
        return found

    def _leaf_for(self, name: str, found: indexes.LabelledArray) -> tuple[Node, Dims]:
        """The leaf that stands for a known array, and the names of its axes."""
        array, axes = found.array, self._check_dims(found.dims, found.array.shape)
        node = _open_input(name, array.dtype, array.shape, dimensions.resizable_axes(axes))
        self._record_axes(node, found.axes)
        return node, axes

    def _record_axes(self, leaf: Node | None, orders: Axes) -> None:
        """Record the order of a leaf's entries, and what that shows of their dimensions."""
        if leaf is not None:
            self._spec.leaf_axes[leaf] = indexes.declared_axes(self._spec.dimensions, orders)
        self._spec.dimensions |= indexes.dimension_axes(self._spec.dimensions, orders)

    def _read_scored(
        self,
        name: str,
        distribution: Distribution,
        value: ArrayLike,
        dims: DimsLike,
        convert: indexes.Converter,
    ) -> tuple[Distribution, Node, Dims, np.ndarray]:
        """Check data against their distribution. Return it, and their leaf, dims and values."""
        checks.require_distribution(distribution)
        neighbours = self._spec.neighbours(distribution)
        if isinstance(value, Node):
            found = self._read_formula(name, value, dims, convert)
        else:
            found = self._read_array(name, value, dims, convert, neighbours)
        dimensions.check_fits(*self._shapes_of(distribution), found.array.shape)
        node, axes = self._leaf_for(name, found)
        distribution, orders = self._spec.prepare(distribution, found.axes)
        self._record_axes(None, orders)
        checks.require_valid_parameters(distribution, functools.partial(bind, self))
        checks.require_inside(found.array, distribution.support, functools.partial(bind, self))
        return distribution, node, axes, found.array

    def _read_formula(
        self, name: str, value: Node, dims: DimsLike, convert: indexes.Converter
    ) -> indexes.LabelledArray:
        """Observed values that are a formula of the data, with the labels that it gives them."""
        shape = bind(self, [value])[0].shape
        axes = self._check_dims(dims, shape)
        value, orders = self._spec.prepare(value, _unordered_axes(name, axes, shape))
        return indexes.LabelledArray(convert(self._known_value(value)), axes, {}, orders)

    def _categories(self, distribution: Distribution, value: Any) -> Any:
        """The categories whose codes are the outcome, or None if it is given as numbers."""
        if (categories := groups.ordered_categories(value)) is None:
            return None
        checks.require_distribution(distribution)
        support = entry_constraint(distribution.support)
        bounds = [x for x in support.bounds if x is not None and support.is_discrete]
        ends = [known_value(x) for x in bind(self, bounds)]
        return categories if groups.are_coded(categories, ends) else None

    def _add_with_gap_latent(
        self,
        kind: type[Observed],
        name: str,
        distribution: Distribution,
        node: Node,
        axes: Dims,
        array: np.ndarray,
    ) -> Node:
        """Add data that are scored in full, with a latent in any gaps."""
        self._spec.bindings[node], gaps = as_data(array), None
        if np.isnan(array).any():
            if (dim := f"{name}_gap") in self._spec.coords:
                raise ValueError(f"Its gaps need the dimension {dim!r}, which is taken.")
            self._spec.coords[dim] = missing.labels_where(np.isnan(array), axes, self._spec.coords)
            gaps, node = missing.as_latent(f"{name}_missing", dim, distribution, node, array)
            self._require_free(gaps.name)
            self._add(gaps, placeholder(gaps.node.type, gaps.name))
        log_prob = distribution.log_prob(node)
        return self._add(
            kind(name, node, array.shape, axes, log_prob, distribution, array, gaps=gaps)
        )

    def _add(self, variable: Variable, binding: Node | None = None) -> Node:
        """Check a variable against the rest of the model, and record it."""
        bindings = {} if binding is None else {variable.node: binding}
        if isinstance(variable, Term):
            bind(self, substitute([variable.log_prob], bindings), keep=bindings.values())
            checks.refuse_nan_arrays(variable.log_prob)
        graph = variable.log_prob if isinstance(variable, Term) else variable.node
        missing.refuse_as_predictors(variables_of(self, Observed), graph)
        for name in filter(None, [*self._spec.coords, *variable.dims]):
            namesake = variable if name == variable.name else self._spec.variables.get(name)
            if isinstance(namesake, Latent | Deterministic | Observed):
                raise ValueError(f"{name!r} cannot name both a variable and a dimension.")
        for dim, length in zip(variable.dims, variable.shape):
            if dim is not None:
                self._spec.coords.setdefault(dim, np.arange(length))
                self._spec.dimensions.setdefault(dim, Axis.of_coords(dim, self._spec.coords[dim]))
        self._spec.variables[variable.name] = variable
        self._spec.bindings |= bindings
        return variable.node

    def _known_value(self, node: Node) -> np.ndarray:
        value = known_value(bind(self, [node])[0])
        if value is None:
            raise ValueError(
                f"{node} depends on latents, where data are needed. To score such a value, "
                "use factor(name, distribution.log_prob(value)), and mind the Jacobian."
            )
        return value

    def _known_lengths(self, shape: Sequence[Any]) -> tuple[int, ...]:
        lengths = [self._known_value(n)[()] if isinstance(n, Node) else n for n in shape]
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in lengths):
            raise ShapeError(f"A shape must be whole numbers, none negative, not {tuple(lengths)}.")
        return tuple(map(operator.index, lengths))

    def _shapes_of(self, distribution: Distribution) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The batch and event shapes of a distribution, with the present data."""
        return self._known_lengths(distribution.batch_shape), self._known_lengths(
            distribution.event_shape
        )

    def _check_dims(self, dims: DimsLike, shape: tuple[int, ...]) -> Dims:
        named = dimensions.as_dims(dims)
        axes = (None,) * len(shape) if named is None else named
        dimensions.check_dims(axes, shape, self._spec.coords)
        return axes


def _unordered_axes(name: str, dims: Dims, shape: tuple[int, ...]) -> Axes:
    """Axes with no order of their own, which take that of their dimension or their formula."""
    return tuple(Axis(repr(name), n, dim=dim, is_movable=not dim) for dim, n in zip(dims, shape))


def _as_floats(value: Any) -> np.ndarray:
    array = checks.as_numbers(value)
    return array if array.dtype.kind == "f" else checks.as_numbers(array.astype(FLOAT))


def _open_input(name: str, dtype: np.dtype, shape: tuple[int, ...], varies: Sequence[bool]) -> Node:
    declared = tuple(None if open_ else n for n, open_ in zip(shape, varies))
    return Input(Type(declared, dtype), name, example_shape=shape)()


def _check_restriction(support: object, distribution: Distribution, shape: tuple[int, ...]) -> None:
    if support is None:
        return
    if not isinstance(support, Constraint):
        raise TypeError(f"support must be one of distributions.constraints, not {support!r}.")
    if has_atoms(distribution.support):
        raise ValueError(f"It is {distribution.support}, so it cannot be given another support.")
    if support.is_discrete and not distribution.support.is_discrete:
        raise ValueError(f"A continuous distribution cannot be restricted to {support}.")
    if support.event_dim > len(shape):
        raise ShapeError(f"Its shape is {shape}, so it cannot be {support}. Pass shape= or dims=.")
