"""From a sampler's positions to a result: named variables, and the pointwise log likelihood."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from probgraph.core.compile.program import Program
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import tensor
from probgraph.core.graph.traversal import substitute
from probgraph.core.rewrites.driver import Phase, rewrite
from probgraph.core.rewrites.phases import optimise
from probgraph.core.runtime import xla
from probgraph.distributions.numerics.quadrature import TOLERANCE
from probgraph.inference import memory, options
from probgraph.inference.options import Names
from probgraph.inference.results import diagnostics, inference_data, posteriors
from probgraph.inference.traced import put, read
from probgraph.ppl.density.joint import Density
from probgraph.ppl.density.marginalisation import draw_all
from probgraph.ppl.density.pointwise import Pointwise, log_likelihood_terms
from probgraph.ppl.density.rewrites.constants import precompute_data
from probgraph.ppl.spec.missing import labels_where
from probgraph.ppl.spec.model_spec import (
    ModelBase,
    bind,
    constant_data,
    fit_checks,
    outcomes,
    variables_of,
)
from probgraph.ppl.spec.variables import Deterministic, Latent, Observed, Variable

BLOCK_ROWS, BLOCK_ENTRIES = 1024, 2**22
# Bytes for each draw: the sampler's statistics with their copies, and the work of checking one
# scalar, of which the diagnostics take a few at a time in a long run.
_STATISTICS_BYTES, _CHECKING_BYTES, _CHECKED_AT_ONCE = 220, 52, 6
_CHAIN_BYTES = 2**19  # its buffers of random numbers
_STREAM = 3  # keeps the effects' noise apart from other random numbers of the same seed


class Recorder:
    """Computes what a result holds for each draw.

    Args:
        density: The density that was sampled.
        var_names: The latents and deterministics to keep. None keeps them all.
        log_likelihood: Whether to keep each observation's log density.
    """

    def __init__(self, density: Density, var_names: Names | None, log_likelihood: bool) -> None:
        self._model = model = density.model
        kept = select_variables(variables_of(model, Latent, Deterministic), var_names)
        nodes = {("posterior", x.name): x.node for x in kept}
        self._posterior_count, self.names = len(nodes), [x.name for x in kept]
        self._checks = fit_checks(model)
        self._draws_effects = bool(density.integrated or density.whitened)
        nodes |= {("check", str(i)): value for i, (value, _) in enumerate(self._checks)}
        self._terms = log_likelihood_terms(model) if log_likelihood else {}
        self._keys = [*nodes, *(("log_likelihood", name) for name in self._terms)]
        outputs = bind(model, list(nodes.values())) + [x.node for x in self._terms.values()]
        # A row is a position, and a uniform number for each discrete entry that is drawn again.
        end = density.position.size
        row = tensor("row", end + sum(x.value.size for x in density.summed))
        outputs = draw_all(density.summed, outputs, row[end:])
        outputs, noise = density.draw_effects(outputs)
        outputs = substitute(density.at_position(outputs), {density.position: row[:end]})
        outputs = rewrite(optimise(outputs), [Phase("data", (precompute_data,))], density.disabled)
        self._program = Program([row, noise, density.centring], outputs, embed_up_to=0)

    def compile(self) -> tuple[Callable[..., Any], int]:
        """The executable, and how many positions it takes at once, whatever the run's length."""
        return _compile_rows(self._program.body)

    def bytes_for(self, draws: int) -> int:
        """About the most memory that so many draws take, from the sampler to the checked result."""
        outputs, row = self._program.outputs, self._program.inputs[0]
        kept = sum(x.size * x.dtype.itemsize for x in outputs)
        scalars = sum(x.size for x in outputs[: self._posterior_count])
        checking = _CHECKING_BYTES * min(scalars, _CHECKED_AT_ONCE)
        # The positions are copied when a run is extended or resumed, before anything is kept.
        return draws * (8 * row.size + max(8 * row.size, kept + checking) + _STATISTICS_BYTES)

    def require_memory(
        self, chains: int, draws: int, tuning: int = 0, *, vectorized: bool = False
    ) -> None:
        """Raise `MemoryError` unless there is room for the `tuning` bytes and for the result."""
        outputs = self._program.outputs
        largest = max(range(len(outputs)), key=lambda i: outputs[i].size)
        group, name = self._keys[largest]
        memory.require(
            max(self.bytes_for(chains * draws), tuning)
            + (0 if vectorized else chains * _CHAIN_BYTES),
            f"{chains} chain{'s' * (chains > 1)} of {draws:,} draws",
            f"The largest part of a draw is the {group.replace('_', ' ')} of {name!r}, of size "
            f"{outputs[largest].size:,}. Take fewer draws, or keep less of each with "
            f"{'var_names' if group == 'posterior' else 'log_likelihood=False'}.",
        )

    def posterior(self, positions: np.ndarray, centring: np.ndarray, seed: int) -> list[np.ndarray]:
        """The kept variables alone, each of shape (chain, draw, ...)."""
        return self._values(positions, centring, seed, self._posterior_count)

    def to_arviz(
        self,
        positions: np.ndarray,
        centring: np.ndarray,
        stats: dict[str, np.ndarray],
        attrs: dict[str, Any],
    ) -> Any:
        """The whole result, for positions of shape (chain, draw, size). `attrs` has the seed."""
        model, count = self._model, self._posterior_count
        began, values = time.perf_counter(), self._values(positions, centring, attrs["seed"])
        if self._draws_effects and "sampling_time" in attrs:  # which is a part of sampling them
            attrs = attrs | {"sampling_time": attrs["sampling_time"] + time.perf_counter() - began}
        verdicts = [judge(values.pop(count)) for _, judge in self._checks]
        if any(verdicts):
            attrs = attrs | {diagnostics.MODEL_WARNINGS: "\n".join(filter(None, verdicts))}
        groups = {
            "posterior": {name: x for (_, name), x in zip(self._keys[:count], values)},
            "sample_stats": stats,
            "observed_data": {x.name: x.value.copy() for x in outcomes(model)},
            "constant_data": constant_data(model),
        }
        dims = {x.name: x.dims for x in variables_of(model, Variable)}
        idata = inference_data.to_arviz(groups, dims=dims, coords=model.coords, attrs=attrs)
        return add_terms(model, idata, self._terms, values[count:], attrs) if self._terms else idata

    def _values(
        self, positions: np.ndarray, centring: np.ndarray, seed: int, count: int | None = None
    ) -> list[np.ndarray]:
        chains, draws, size = positions.shape
        if extra := self._program.inputs[0].size - size:
            uniforms = np.random.default_rng(seed).random((draws, chains, extra))
            positions = np.concatenate([positions, uniforms.swapaxes(0, 1)], 2)
        columns = self._rows(positions, centring, seed, count)
        return [rows.reshape(chains, draws, *rows.shape[1:]) for rows in columns]

    def _rows(
        self, positions: np.ndarray, centring: np.ndarray, seed: int, count: int | None
    ) -> list[np.ndarray]:
        """The first `count` outputs, or all of them, at each draw of each chain in turn."""
        (run, block), (chains, draws, size) = self.compile(), positions.shape
        positions, outputs = positions.reshape(chains * draws, size), self._program.outputs[:count]
        columns = [np.empty((len(positions), *x.shape), x.dtype) for x in outputs]
        # Each chain has its own noise, so that a longer run begins with the same draws.
        keys = (np.random.SeedSequence(seed, spawn_key=(_STREAM, 0, i)) for i in range(chains))
        rngs = [*map(np.random.default_rng, keys)]
        noise = np.zeros((block, self._program.inputs[1].size))
        with xla.double_precision():
            constants = jax.device_put((centring, *self._program.constants))
            for start in range(0, len(positions), block):
                rows = positions[start : start + block]
                padded = np.pad(rows, ((0, block - len(rows)), (0, 0)), "edge")
                owners = (start + np.arange(len(rows))) // draws
                for chain, first, length in zip(*np.unique(owners, True, return_counts=True)):
                    rngs[chain].standard_normal(out=noise[first : first + length])
                for column, values in zip(columns, run((padded, noise), len(rows), constants)):
                    column[start : start + block] = np.asarray(values)[: len(rows)]
        return columns


def add_terms(
    model: ModelBase,
    idata: Any,
    terms: Mapping[str, Pointwise],
    arrays: Sequence[np.ndarray],
    attrs: Mapping[str, Any],
) -> Any:
    """Store the values of the terms, and then of any replicates, with the gaps left out."""
    variables, values = {x.name: x for x in outcomes(model)}, dict(zip(terms, arrays))
    dims = {
        name: [dim or f"{name}_dim_{i}" for i, dim in enumerate(variables[name].dims)]
        for name in terms
    }
    coords = {**model.coords, **posteriors.sample_labels(idata)}
    for name, term in terms.items():
        _break_ties(values[name], 0 if term.is_joint else TOLERANCE / 10)
        if not term.present.all():
            dim = f"{name}_observed"
            coords[dim] = labels_where(term.present, variables[name].dims, model.coords)
            dims[name][: term.present.ndim] = [dim]
            drop_gaps(model, idata, variables[name], term.present)
    for name, drawn in zip(terms, arrays[len(terms) :]):
        group = {name: drawn.reshape(values[name].shape + drawn.shape[3:])}
        made = inference_data.to_arviz({"posterior_predictive": group}, dims=dims, coords=coords)
        array = made["posterior_predictive"][name].assign_attrs(is_joint=int(terms[name].is_joint))
        inference_data.set_variable(idata, "posterior_predictive", array)
    attrs = {**attrs, "is_joint": all(x.is_joint for x in terms.values())}
    inference_data.add_group(idata, "log_likelihood", values, dims=dims, coords=coords, attrs=attrs)
    for name, term in terms.items():
        idata["log_likelihood"][name].attrs["is_joint"] = int(term.is_joint)
    return idata


def drop_gaps(model: ModelBase, idata: Any, x: Observed, present: np.ndarray) -> None:
    """Leave the gaps of an outcome out of a result's data and replicates.

    ArviZ pairs these with the terms entry by entry, and takes no NaN. The whole replicates,
    which impute the gaps, move to the group `predictions`.
    """
    dim, labels = f"{x.name}_observed", labels_where(present, x.dims, model.coords)
    for group, leading in ("observed_data", 0), ("posterior_predictive", 2):
        whole = inference_data.group_arrays(idata, group).get(x.name)
        if whole is None or dim in whole.dims or whole.shape[leading:] != x.shape:
            continue
        if not leading and (whole.isnull().to_numpy() != np.isnan(x.value)).any():
            return  # it was fitted to other data
        if leading and x.name not in inference_data.group_arrays(idata, "predictions"):
            inference_data.set_variable(idata, "predictions", whole)
        kept = inference_data.select_masked(whole, leading, present, dim, labels)
        inference_data.set_variable(idata, group, kept)


def _break_ties(terms: np.ndarray, noise: float) -> None:
    """Tilt by 1e-11 each term that no draw changes, since ArviZ cannot smooth equal weights."""
    if terms.size:
        with np.errstate(invalid="ignore"):
            is_constant = np.ptp(terms, axis=(0, 1)) <= noise
        level, size = terms[0, 0, is_constant], terms.shape[:2]
        tilt = np.linspace(0, 1e-11, size[0] * size[1]).reshape(*size, 1)
        terms[:, :, is_constant] = level + tilt * (1 + np.abs(level))


def select_variables(variables: list[Any], var_names: Names | None) -> list[Variable]:
    """The variables that `var_names` names, or all that are recorded by default."""
    if var_names is None:
        return [x for x in variables if not isinstance(x, Deterministic) or x.is_recorded]
    known = {x.name: x for x in variables}
    return [known[name] for name in options.select_names(var_names, known)]


def _compile_rows(body: Body) -> tuple[Callable[..., Any], int]:
    xla.prepare()  # before `default_backend` starts XLA
    position, noise, *constants = body.arguments
    width = position.size + noise.size + sum(x.size for x in body.outputs)
    is_serial = jax.default_backend() == "cpu"
    if not is_serial:  # each row then has working arrays of its own, as large as the data
        width += sum(x.size for x in constants) // 8
    block = int(np.clip(BLOCK_ENTRIES // max(width, 1), 1, BLOCK_ROWS))
    with xla.double_precision():
        rows = tuple(jax.ShapeDtypeStruct((block, x.size), x.dtype) for x in (position, noise))
        examples = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in constants)
    over_rows = functools.partial(_over_rows if is_serial else _at_once, body)
    return xla.compile_function(over_rows, rows, 0, examples, one_kernel=True), block


def _at_once(body: Body, rows: Any, count: jax.Array, constants: Any) -> list[jax.Array]:
    """All rows together, since a loop would cost an accelerator a launch for each."""
    return jax.vmap(lambda row: [*map(jax.numpy.asarray, body.lower(*row, *constants))])(rows)


def _over_rows(body: Body, rows: Any, count: jax.Array, constants: Any) -> list[jax.Array]:
    """A loop over rows, which unlike a vmap needs the working memory of only one."""

    def fill(i: jax.Array, columns: list[jax.Array]) -> list[jax.Array]:
        values = body.lower(*(read(x, i) for x in rows), *constants)
        return [put(column, i, x) for column, x in zip(columns, values)]

    empty = [jax.lax.full((len(rows[0]), *x.shape), 0, x.dtype) for x in body.outputs]
    return jax.lax.fori_loop(0, count, fill, empty)
