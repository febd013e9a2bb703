"""`generate`: from lists of tokens to lists of tokens, by one compiled function."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from probgraph import core as pg
from probgraph.core.runtime.devices import Devices, mesh_of
from probgraph.distributions.streams import RandomStream
from probgraph.models.attention.masks import lengths_to_paddings
from probgraph.models.checks import ArrayLike
from probgraph.models.layers import Params
from probgraph.models.transformers.decoding import Generated
from probgraph.models.transformers.language import CausalLanguageModel, EncoderDecoder


def generate(
    model: CausalLanguageModel | EncoderDecoder,
    params: Params,
    prompts: Sequence[ArrayLike],
    steps: int,
    *,
    source: Sequence[ArrayLike] | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    end_token: int | None = None,
    seed: int | None = None,
    devices: Devices | None = None,
) -> list[np.ndarray]:
    """For each prompt, up to `steps` new tokens, the last being `end_token` if that came.

    The weights, the tokens, the temperature and the seed are arguments of the compiled loop, so it
    is used again when they change.

    Args:
        model: The model that gives the logits.
        params: Its parameters, as arrays.
        prompts: Sequences of token ids, of any lengths.
        steps: The most new tokens for each.
        source: For an `EncoderDecoder`, a sequence of token ids for each prompt.
        temperature: 0 takes the likeliest token. Otherwise they are drawn.
        top_k: If given, only this many of the likeliest tokens can be drawn.
        end_token: The token that ends a sequence.
        seed: A non-negative integer, or None for fresh entropy.
        devices: A count, "all" or a list of JAX devices to divide the prompts among, or the heads
            of a model with `split_heads`.
    """
    if not isinstance(model, CausalLanguageModel | EncoderDecoder):
        raise TypeError(
            f"Only a CausalLanguageModel or an EncoderDecoder generates, not {model!r}."
        )
    if isinstance(model, EncoderDecoder) != (source is not None):
        raise ValueError("An EncoderDecoder needs source=, and no other model takes one.")
    if source is not None and len(source) != len(prompts):
        raise ValueError(f"There are {len(source)} sources for {len(prompts)} prompts.")
    tokens = _pad(prompts, "prompts") + (() if source is None else _pad(source, "source"))
    leaves, structure = jax.tree.flatten(params)
    types = tuple((x.shape, x.dtype) for x in leaves)
    chosen = None if devices is None else tuple(mesh_of(devices).devices.flat)
    run = _compile(model, structure, types, steps, temperature == 0, top_k, end_token, chosen)
    found = run(seed, *leaves, temperature, *tokens)
    return [row[:length] for row, length in zip(*found)]


def _pad(sequences: Sequence[ArrayLike], name: str) -> tuple[np.ndarray, ...]:
    rows = [np.asarray(row) for row in sequences]
    if not rows or any(row.ndim != 1 or not row.size or row.dtype.kind not in "iu" for row in rows):
        raise ValueError(
            f"The {name} must be a list of sequences, each of at least one integer token id, such "
            "as [[5, 2], [7]]."
        )
    lengths = np.array([len(row) for row in rows], np.int64)
    padded = np.zeros((len(rows), lengths.max()), np.int64)
    padded[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
    return padded, lengths


@functools.lru_cache(maxsize=16)
def _compile(
    model: Any,
    structure: Any,
    types: tuple[Any, ...],
    steps: int,
    greedy: bool,
    top_k: int | None,
    end_token: int | None,
    devices: Devices | None,
) -> Callable[..., Generated]:
    leaves = [pg.tensor(None, *type) for type in types]
    temperature, rng = pg.scalar("temperature"), RandomStream()
    prompts, lengths = inputs = [pg.matrix("prompts", "int64"), pg.vector("lengths", "int64")]
    options = {"temperature": 0.0 if greedy else temperature, "top_k": top_k, "rng": rng}
    given = [prompts]
    if isinstance(model, EncoderDecoder):
        source, source_lengths = pg.matrix("source", "int64"), pg.vector("source_lengths", "int64")
        options["source_paddings"] = lengths_to_paddings(source_lengths, source.shape[1])
        given, inputs = [source, prompts], [*inputs, source, source_lengths]
    params = jax.tree.unflatten(structure, leaves)
    found = model.generate(params, *given, steps, lengths=lengths, end_token=end_token, **options)
    split = [] if devices is None or model.split_heads else inputs
    function = pg.function([*leaves, temperature, *inputs], found, devices=devices, split=split)
    lock = threading.Lock()

    def run(seed: int | None, *values: ArrayLike) -> Generated:
        with lock:  # the stream is shared by all callers
            rng.seed(seed)
            return function(*values)

    return run
