"""Reading a model's latents from a result, and computing with them at each draw."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import free_variables, substitute
from probgraph.core.primitives.random import KeyState
from probgraph.inference import memory
from probgraph.inference.results import inference_data
from probgraph.ppl.labels import dimensions
from probgraph.ppl.spec.model_spec import ModelBase, bind, spec_of, variables_of
from probgraph.ppl.spec.variables import Latent

_BATCH_ENTRIES = 4_000_000  # of the outputs that one call computes


def sample_labels(idata: Any) -> dict[str, np.ndarray]:
    """The labels of the posterior's chains and of its draws."""
    if not inference_data.group_arrays(idata, "posterior"):
        raise ValueError(
            "idata must be a result with a posterior group, such as pg.sample returns."
        )
    return {dim: idata["posterior"][dim].to_numpy() for dim in inference_data.SAMPLE_DIMS}


def latent_draws(
    model: ModelBase, idata: Any, names: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    """The draws of the named latents, or of all, as (chain * draw, ...) in the model's order.

    A latent that the posterior lacks is left out. The arrays may be views of the result's.
    """
    count = math.prod(map(len, sample_labels(idata).values()))
    stored, rows = inference_data.group_arrays(idata, "posterior"), {}
    for x in variables_of(model, Latent):
        if x.name not in stored or (names is not None and x.name not in names):
            continue
        array = stored[x.name].transpose(*inference_data.SAMPLE_DIMS, ...)
        if x.dims and set(x.dims) == set(array.dims[2:]):
            array = array.transpose(..., *x.dims)
        if array.shape[2:] != x.shape:
            raise ValueError(
                f"The posterior of {x.name!r} has shape {array.shape[2:]}, but the model's is "
                f"{x.shape}. Pass the model that was fitted, and the new data in data=."
            )
        for dim in [dim for dim in x.dims if dim and dim in array.indexes]:
            places = _places(array.indexes[dim], spec_of(model).coords[dim])
            if (places < 0).any():
                raise ValueError(f"The posterior of {x.name!r} has other labels than the model.")
            if (np.diff(places) != 1).any():
                array = array.isel({dim: places})
        rows[x.name] = array.to_numpy().reshape(count, *x.shape)
    return rows


def at_draws(
    model: ModelBase,
    idata: Any,
    outputs: Sequence[Node],
    given: Mapping[Node, np.ndarray] | None = None,
) -> list[np.ndarray]:
    """The values of bound graphs (see `bind`) at each draw, as (chain, draw, ...).

    `given` has values for any leaves that are not latents. They are arguments of the program.
    A random node is drawn afresh for each draw.
    """
    size = tuple(map(len, sample_labels(idata).values()))
    count, used = math.prod(size), set(free_variables(outputs))
    latents = variables_of(model, Latent)
    leaves = dict(zip([x.name for x in latents], bind(model, [x.node for x in latents])))
    leaves = {name: leaf for name, leaf in leaves.items() if leaf in used}
    draws = latent_draws(model, idata, leaves)
    if absent := [name for name in leaves if name not in draws]:
        raise ValueError(
            f"The posterior has no {absent[0]!r}, which is needed. Sample this model, and keep "
            "every latent in var_names."
        )
    memory.require(
        2 * count * sum(x.size * x.dtype.itemsize for x in outputs),
        f"{count:,} draws",
        "Thin the posterior, or keep less of each draw with var_names.",
    )
    # A loop's work is vectorised where it can be, which takes many times the memory of its outputs.
    length = min(count, max(_BATCH_ENTRIES // max(sum(x.size for x in outputs), 1), 1))
    stacks = [pg.tensor(name, (length, *x.shape), x.dtype) for name, x in leaves.items()]
    places, given = pg.tensor(None, (length,), "uint32"), dict(given or {})

    def step(_: None, row: list[Node]) -> tuple[None, list[Node]]:
        streams = {x: x.at[2].add(row[-1]) for x in used if isinstance(x.op, KeyState)}
        return None, substitute(outputs, dict(zip(leaves.values(), row)) | streams)

    _, stacked = pg.loop(step, None, [*stacks, places], length=length)
    compute = pg.function([*stacks, places, *given], stacked)
    columns = [np.empty((count, *x.shape), x.dtype) for x in outputs]
    for start in (*range(0, count - length, length), count - length):
        rows = np.arange(start, start + length, dtype=np.uint32)
        found = compute(*(draws[name][rows] for name in leaves), rows, *given.values())
        for column, x in zip(columns, found):
            column[rows] = x
    return [x.reshape(size + x.shape[1:]) for x in columns]


def _places(stored: Any, labels: Any) -> np.ndarray:
    """Where each label is in a result. One of format 1 may have times in UTC, with no zone."""
    places = dimensions.positions(stored, labels)
    if (places < 0).any() and getattr(labels, "tz", None) is not None:
        return dimensions.positions(stored, labels.tz_convert(None))
    return places
