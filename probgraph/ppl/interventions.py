"""`do`: a model in which some variables are set, and no longer follow their distributions."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.traversal import known_value, substitute
from probgraph.core.graph.types import ShapeError
from probgraph.distributions.base.tree import nodes_of, replace_nodes
from probgraph.distributions.derived.loops import reads
from probgraph.ppl import checks
from probgraph.ppl.labels import axes, groups, indexes
from probgraph.ppl.model import Model
from probgraph.ppl.predictive.data import predictive_variables
from probgraph.ppl.predictive.dependence import Dependence
from probgraph.ppl.predictive.request import converter_for
from probgraph.ppl.spec.model_spec import (
    as_data,
    bind,
    leaf_of,
    read_table,
    spec_of,
    variables_of,
    with_variables,
)
from probgraph.ppl.spec.variables import (
    Data,
    Deterministic,
    GroupIndex,
    Latent,
    Observed,
    Variable,
    formulas_of,
)

M = TypeVar("M", bound=Model)


def do(model: M, values: Mapping[str, ArrayLike]) -> M:
    """A copy of the model in which the named variables are set, for the same units (Pearl, 2009).

    Each becomes data, and loses its own term of the density. Statistics that the model takes of
    one, such as the mean by which it is centred, keep their values. The copy can be fitted, or
    given to `sample_predictive` with a fit of the original.

    Args:
        model: It is not changed.
        values: A value for each of some latents, observed variables and data, which broadcasts to
            its shape. It may be a formula of the data, such as `m["dose"] + 1`. An index takes
            labels, and a pandas object is matched by its index.
    """
    if not isinstance(model, Model) or not hasattr(values, "keys"):
        raise TypeError('do takes a model and values by name, as in pg.do(m, {"dose": 1}).')
    known = {x.name: x for x in predictive_variables(model) if not isinstance(x, Deterministic)}
    data, values = [], dict(values)
    for name, value in values.items():
        if isinstance(value, Node):
            with checks.about(known[name].label if name in known else repr(name)):
                values[name] = _formula_value(model, value)
    for name, value in read_table(model, values, new_rows=False).data.items():
        if name not in known:
            raise ValueError(
                f"do sets a latent, an observed variable or data, and {name!r} is none of these. "
                f"They are {list(known)}."
            )
        with checks.about(known[name].label):
            data.append(_as_data(model, known[name], value))
    old = [known[x.name] for x in data]
    # The statistics of data with gaps depend on the posterior, so a prediction fixes those.
    whole = [x for x in old if isinstance(x, Data | Observed) and not np.isnan(x.value).any()]
    changes = _fix_statistics(model, {x.node: pg.constant(x.value) for x in whole})
    leaves = {x.node: leaf_of(x) for x in old}
    changes = dict(zip(changes, substitute(list(changes.values()), leaves))) | leaves
    dropped = {getattr(x, "gaps", None) for x in old}
    rest = [_substitute_in(x, changes) for x in variables_of(model, Variable) if x not in dropped]
    old_spec, spec = spec_of(model), spec_of(other := copy.copy(model))
    spec.variables = {x.name: x for x in [*rest, *data]}
    spec.bindings |= {x.node: as_data(x.value) for x in data}
    gone = {name: x for name, x in old_spec.variables.items() if x in old or x in dropped}
    spec.before_do = gone | old_spec.before_do
    return other


def with_slope(model: M, of: str, by: str, direction: ArrayLike | None) -> tuple[M, str]:
    """A copy with the deterministic d/dε of `of` at `by` + ε `direction`, and the name of that."""
    known = {x.name: x for x in variables_of(model, Variable)}
    outcome, cause = known.get(of), known.get(by)
    if not isinstance(outcome, Observed | Deterministic):
        raise ValueError(f"{of!r} must name an observed variable or a deterministic of the model.")
    if not isinstance(cause, Data | Observed | Latent) or isinstance(cause, GroupIndex):
        raise ValueError(f"{by!r} must name data, an observed variable or a latent of the model.")
    if cause.node.dtype.kind != "f":
        raise TypeError(
            f"{by!r} holds whole numbers, which have no slope. Declare it with floats, or take the "
            "contrast of two predictions under pg.do."
        )
    if direction is None and len(cause.shape) > 1:
        raise ValueError(f"{by!r} has columns. Say which of them rises, as in direction=[0, 1, 0].")
    step = pg.scalar("step")
    shifted = cause.node + step * pg.asarray(1.0 if direction is None else direction)
    # The statistics read a stand-in while the shift is put in, so that they do not move.
    same = placeholder(cause.node.type)
    held = {} if isinstance(cause, Latent) else _fix_statistics(model, {cause.node: same})
    mean = outcome.distribution.mean if isinstance(outcome, Observed) else outcome.node
    (mean,) = substitute([mean], held)
    _require_direct(model, cause, mean, held)
    (mean,) = substitute([mean], {cause.node: shifted})
    slope = pg.jvp(mean, step, 1.0)
    (slope,) = substitute([slope], {shifted: cause.node, same: cause.node, step: pg.constant(0.0)})
    slope = pg.broadcast_to(slope, outcome.node.shape)
    name = f"d{of}_d{by}"
    return with_variables(model, [Deterministic(name, slope, outcome.shape, outcome.dims)]), name


def _require_direct(model: Model, cause: Variable, mean: Node, held: Mapping[Node, Node]) -> None:
    """Refuse an effect that passes through a draw, where a derivative of the formula misses it."""
    if Dependence(model, predictive_variables(model)).is_in_covariance(cause.node, held):
        raise ValueError(
            f"The covariance of the rows reads {cause.name!r}, as in a Gaussian process. Predict "
            "at new inputs that are close together, in one call, and take their difference."
        )
    reached = {cause.node}
    for x in variables_of(model, Latent, Observed):
        if x is not cause and not reached.isdisjoint(reads(substitute(formulas_of(x), held))):
            reached.add(x.node)
            if x.node in set(reads([mean])):
                raise ValueError(
                    f"{cause.name!r} also acts through the distribution of {x.label}. Take the "
                    f"contrast of two predictions, one under pg.do(m, {{{cause.name!r}: "
                    f"m[{cause.name!r}] + 1}})."
                )


def _formula_value(model: Model, formula: Node) -> np.ndarray:
    if (value := known_value(bind(model, [formula])[0])) is None:
        raise ValueError("Its new value depends on latents. It can be a formula of data alone.")
    return value


def _as_data(model: Model, x: Any, value: Any) -> Data:
    if isinstance(x, Observed) and spec_of(model).match_fit is not None:
        raise ValueError(
            "The imported function holds its data as plain numbers. Set it there, with "
            "numpyro.handlers.do, and import that."
        )
    array = _align_value(model, x, value)
    if isinstance(x, GroupIndex):
        advice = "An intervention is on the fitted groups."
        array = groups.locate(array, x.into, spec_of(model).coords[x.into], advice)
    checks.refuse_nan(array, "The new value")
    whole = array.astype(x.node.dtype)
    array = whole if whole.dtype.kind == "f" or (whole == array).all() else array
    is_count = not x.shape and x.node in Dependence(model, predictive_variables(model)).counts
    if is_count and array != x.value:
        raise ShapeError(
            "It sets a length, and an intervention is on the fitted units. For more or fewer, "
            "pass it in data= of sample_predictive."
        )
    array.flags.writeable = False
    if isinstance(x, Data):
        return dataclasses.replace(x, value=array)
    return Data(x.name, leaf_of(x), x.shape, x.dims, array)


def _align_value(model: Model, x: Variable, value: Any) -> np.ndarray:
    """The value in the variable's shape, and in the order of its labels."""
    spec = spec_of(model)
    if hasattr(value, "dims") and set(value.dims) < set(x.dims):  # xarray broadcasts by name
        value = value.expand_dims([dim for dim in x.dims if dim not in value.dims])
    rank = np.ndim(value)
    found = indexes.read_array(
        x.name, value, x.dims[len(x.dims) - rank :], {}, {}, converter_for(x)
    )
    array, leaf_axes = found.array, spec.leaf_axes[leaf_of(x)]
    for place, (axis, fitted) in enumerate(zip(found.axes, leaf_axes[len(leaf_axes) - rank :])):
        wanted = spec.dimensions.get(axis.dim or "", fitted) if axis else None
        if axis and wanted and axis.has_index:
            order = axes.order_like(axis, wanted)
            array = array if order is None else array.take(order, place)
    try:
        return np.broadcast_to(array, x.shape).copy()
    except ValueError:
        raise ShapeError(
            f"A value of shape {array.shape} does not broadcast to its shape, {x.shape}. An "
            "intervention is on the fitted units; others go in data= of sample_predictive."
        ) from None


def _fix_statistics(model: Model, present: Mapping[Node, Node]) -> dict[Node, Node]:
    """The nodes that read a statistic of some leaves, with that taken of their `present` values."""
    found = Dependence(model, predictive_variables(model)).with_fitted_statistics(present)
    return {old: new for old, new in found.items() if old is not new}


def _substitute_in(x: Variable, changes: Mapping[Node, Node]) -> Variable:
    """A variable's record, with the changes made in all its formulas."""
    names = {"log_prob", "distribution", "restriction"}
    if not isinstance(x, Data | Latent | Observed):
        names.add("node")
    fields: dict[str, Any] = {}
    for name in names & vars(x).keys():
        nodes = nodes_of(tree := getattr(x, name))
        new = {old: y for old, y in zip(nodes, substitute(nodes, changes)) if y is not old}
        fields |= {name: replace_nodes(tree, new)} if new else {}
    return dataclasses.replace(x, **fields) if fields else x
