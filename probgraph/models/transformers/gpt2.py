"""GPT-2's weights, from the files in which Hugging Face keeps them."""

from __future__ import annotations

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from probgraph.imports import importing
from probgraph.models.layers import Params
from probgraph.models.transformers.language import CausalLanguageModel

_WEIGHTS, _INDEX, _CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
_RELEASED_HEADS = {768: 12, 1024: 16, 1280: 20, 1600: 25}  # by width
_HUB = "hf://"
_ORIGINALS = {
    "distilbert/distilgpt2",
    *(f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")),
}
# The settings that change the arithmetic, with the values that give ours.
_SUPPORTED: dict[str, list[Any]] = {
    "model_type": ["gpt2"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
}


def load_gpt2(
    source: str | os.PathLike[str], *, heads: int | None = None, revision: str | None = None
) -> tuple[CausalLanguageModel, Params]:
    """A model of the GPT-2 family and its float32 parameters. It needs `probgraph[gpt2]`.

    Args:
        source: A safetensors file; a folder with `model.safetensors`, whole or in shards; or
            "hf://owner/name" for a model on the Hugging Face hub. The originals, such as
            "distilbert/distilgpt2" and "openai-community/gpt2", need no prefix.
        heads: Their number, which weights do not show. It is needed only for a model of a width
            that OpenAI did not release, with no `config.json` beside its weights.
        revision: A branch, tag or commit on the hub. With one, no name needs the prefix.
    """
    path = _local_path(source, revision)
    config = _config(path if path.is_dir() else path.parent)
    tensors = _Tensors(path)
    (vocab_size, width), max_length = tensors.shape("wte.weight"), tensors.shape("wpe.weight")[0]
    hidden = tensors.shape("h.0.mlp.c_fc.weight")[1]
    heads = heads if heads is not None else config.get("n_head", _RELEASED_HEADS.get(width))
    if heads is None:
        raise ValueError(f"No {_CONFIG} says how many heads {path} has. Give heads=.")
    layers = config.get("n_layer", tensors.layers)
    if layers != tensors.layers:
        raise ValueError(f"{path} has {tensors.layers} layers, but its {_CONFIG} says {layers}.")

    table = tensors.take("wte.weight", vocab_size, width)
    positions = tensors.take("wpe.weight", max_length, width)
    blocks = {f"block_{i}": _block(tensors, f"h.{i}", width, hidden) for i in range(layers)}
    params: Params = {
        "embedding": {"tokens": {"table": table}, "positions": {"table": positions}},
        "transformer": blocks | {"norm": tensors.norm("ln_f", width)},
    }
    if "lm_head.weight" in tensors.arrays or not config.get("tie_word_embeddings", True):
        softmax = tensors.take("lm_head.weight", vocab_size, width)
        params |= {} if np.array_equal(softmax, table) else {"softmax": {"table": softmax}}
    model = CausalLanguageModel(
        vocab_size,
        width=width,
        heads=heads,
        layers=layers,
        max_length=max_length,
        hidden=hidden,
        shared_embedding="softmax" not in params,
        epsilon=config.get("layer_norm_epsilon", 1e-5),
    )
    return model, params


def _block(tensors: _Tensors, name: str, width: int, hidden: int) -> Params:
    joined = tensors.dense(f"{name}.attn.c_attn", width, 3 * width)
    attention = {
        part: {kind: x[..., i * width : (i + 1) * width].copy() for kind, x in joined.items()}
        for i, part in enumerate(("query", "key", "value"))
    }
    return {
        "attention_norm": tensors.norm(f"{name}.ln_1", width),
        "attention": attention | {"output": tensors.dense(f"{name}.attn.c_proj", width, width)},
        "feed_forward_norm": tensors.norm(f"{name}.ln_2", width),
        "expand": tensors.dense(f"{name}.mlp.c_fc", width, hidden),
        "contract": tensors.dense(f"{name}.mlp.c_proj", hidden, width),
    }


class _Tensors:
    """The arrays of a checkpoint, checked as they are taken out."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.arrays: dict[str, np.ndarray] = {}
        safetensors, reader = _import_extra("safetensors"), _import_extra("safetensors.numpy")
        for file in _weight_files(path):
            try:
                found = reader.load_file(file)
            except safetensors.SafetensorError as error:
                raise ValueError(f"{file} is not a whole safetensors file: {error}") from None
            self.arrays |= {name.removeprefix("transformer."): x for name, x in found.items()}
        self.layers = len({m[0] for name in self.arrays if (m := re.match(r"h\.\d+", name))})

    def shape(self, name: str, ndim: int = 2) -> tuple[int, ...]:
        if name not in self.arrays or self.arrays[name].ndim != ndim:
            raise ValueError(f"{self.path} is not GPT-2: it has no {name} with {ndim} axes.")
        return self.arrays[name].shape

    def take(self, name: str, *shape: int) -> np.ndarray:
        if (found := self.shape(name, len(shape))) != shape:
            raise ValueError(f"In {self.path}, {name} has the shape {found}, and not {shape}.")
        x = self.arrays.pop(name)
        if x.dtype.kind in "biu":
            raise ValueError(
                f"In {self.path}, {name} is {x.dtype}. Quantised weights are not read."
            )
        return x.astype(np.float32, copy=False)

    def dense(self, name: str, inputs: int, outputs: int) -> Params:
        weight = self.take(f"{name}.weight", inputs, outputs)
        return {"weight": weight, "bias": self.take(f"{name}.bias", outputs)}

    def norm(self, name: str, width: int) -> Params:
        return {
            "scale": self.take(f"{name}.weight", width),
            "bias": self.take(f"{name}.bias", width),
        }


def _local_path(source: str | os.PathLike[str], revision: str | None) -> Path:
    """A relative path looks like a name on the hub, so only what cannot be a typo goes there."""
    if isinstance(source, str) and source.startswith(_HUB):
        return _download(source.removeprefix(_HUB), revision)
    path = Path(source).expanduser()
    if path.exists():
        if revision is not None:
            raise ValueError(f"revision is for a name on the hub, but {path} is a local path.")
        return path
    is_name = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)
    if not is_name or path.suffix == ".safetensors":
        raise FileNotFoundError(f"There is no file or folder {source}.")
    if source not in _ORIGINALS and revision is None:
        raise FileNotFoundError(
            f'There is no file or folder {source}. For a model on the hub, write "{_HUB}{source}".'
        )
    return _download(str(source), revision)


def _download(source: str, revision: str | None) -> Path:
    hub = _import_extra("huggingface_hub")
    folder = Path(hub.hf_hub_download(source, _CONFIG, revision=revision)).parent
    _config(folder)  # refuse another kind of model before its weights are fetched
    try:
        hub.hf_hub_download(source, _WEIGHTS, revision=revision)
    except hub.errors.EntryNotFoundError:
        for name in _shards(Path(hub.hf_hub_download(source, _INDEX, revision=revision))):
            hub.hf_hub_download(source, name, revision=revision)
    return folder


def _weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / _WEIGHTS).exists():
        return [path / _WEIGHTS]
    if not (path / _INDEX).exists():
        raise FileNotFoundError(f"{path} has neither {_WEIGHTS} nor {_INDEX}.")
    return [path / name for name in _shards(path / _INDEX)]


def _shards(index: Path) -> list[str]:
    return sorted(set(_json(index).get("weight_map", {}).values()))


def _config(folder: Path) -> dict[str, Any]:
    path = folder / _CONFIG
    config = _json(path) if path.exists() else {}
    for name, values in _SUPPORTED.items():
        if config.get(name, values[0]) not in values:
            raise ValueError(f"{path} has {name}={config[name]!r}, but GPT-2 has {values[0]!r}.")
    return config


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None


def _import_extra(module: str) -> Any:
    try:
        with importing:
            return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Loading GPT-2 needs {module}: pip install 'probgraph[gpt2]'."
        ) from error
