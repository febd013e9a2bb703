import functools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import probgraph as pg
from probgraph.models.transformers import generate, load_gpt2
from tests.host import on_host

safetensors = pytest.importorskip("safetensors.numpy")

NAME = "distilbert/distilgpt2"
# "The capital of France is", and "In probability"
PROMPTS = [[464, 3139, 286, 4881, 318], [818, 12867]]


def reference_logits(tensors, heads, tokens):
    """GPT-2 for one sequence (Radford et al. 2019), straight from a checkpoint's arrays."""
    w = {name.removeprefix("transformer."): x for name, x in tensors.items()}

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    future = np.triu(np.full((len(tokens),) * 2, -np.inf, x.dtype), 1)
    for h in (f"h.{i}" for i in range(sum(name.endswith("ln_1.bias") for name in w))):
        parts = np.hsplit(linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 3 * heads)
        triples = (parts[i::heads] for i in range(heads))
        mixed = [softmax(q @ k.T / q.shape[1] ** 0.5 + future, 1) @ v for q, k, v in triples]
        x = x + linear(f"{h}.attn.c_proj", np.hstack(mixed))
        u = linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        u = u / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (u + 0.044715 * u**3)))
        x = x + linear(f"{h}.mlp.c_proj", u)
    return norm("ln_f", x) @ w.get("lm_head.weight", w["wte.weight"]).T


def tiny_tensors():
    rng, shapes = np.random.default_rng(0), {"wte.weight": (13, 8), "wpe.weight": (6, 8)}
    layers = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 12)}
    layers |= {"mlp.c_proj": (12, 8), "ln_1": (8,), "ln_2": (8,)}
    named = {f"h.{i}.{name}": shape for i in range(2) for name, shape in layers.items()}
    for name, shape in (named | {"ln_f": (8,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}


def save(folder, tensors, **config):
    safetensors.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"n_head": 2} | config))
    return folder


def assert_matches(loaded, tensors):
    (model, params), tokens = loaded, [3, 12, 0, 7, 7]
    logits = on_host(model(params, [tokens]))[0]
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, reference_logits(tensors, 2, tokens), atol=1e-4)


def test_a_folder_and_a_file_load(tmp_path):
    tensors = {f"transformer.{name}": x for name, x in tiny_tensors().items()}
    assert_matches(load_gpt2(save(tmp_path, tensors)), tensors)
    (tmp_path / "config.json").unlink()
    assert_matches(load_gpt2(str(tmp_path / "model.safetensors"), heads=2), tensors)
    with pytest.raises(ValueError, match="Give heads="):
        load_gpt2(tmp_path)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_shards_of_half_precision_with_their_own_softmax_load(tmp_path, dtype):
    tensors = tiny_tensors()
    tensors["lm_head.weight"] = tensors["wte.weight"][::-1]
    tensors = {name: x.astype(dtype, order="C") for name, x in tensors.items()}
    files = {name: f"{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        safetensors.save_file(
            {k: x for k, x in tensors.items() if files[k] == file}, tmp_path / file
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    widened = {name: x.astype(np.float32) for name, x in tensors.items()}
    assert_matches(load_gpt2(tmp_path, heads=2), widened)


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({}, {"activation_function": "relu"}, "activation_function='relu'"),
        ({}, {"model_type": "bert"}, "model_type='bert'"),
        ({}, {"n_layer": 3}, "has 2 layers, but its config.json says 3"),
        ({}, {"tie_word_embeddings": False}, "has no lm_head.weight"),
        ({"h.1.ln_2.bias": None}, {}, "is not GPT-2: it has no h.1.ln_2.bias"),
        ({"ln_f.bias": np.zeros(9, np.float32)}, {}, r"ln_f.bias has the shape \(9,\)"),
        ({"ln_f.bias": np.zeros(8, np.int8)}, {}, "Quantised"),
    ],
)
def test_another_kind_of_model_is_refused(tmp_path, changes, config, message):
    tensors = {name: x for name, x in (tiny_tensors() | changes).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        load_gpt2(save(tmp_path, tensors, **config))


def test_what_is_missing_or_damaged_is_named(tmp_path, monkeypatch):
    for absent in (tmp_path, tmp_path / "absent", "absent.safetensors", "./absent"):
        with pytest.raises(FileNotFoundError, match=r"absent|neither"):
            load_gpt2(absent)
    file = save(tmp_path, tiny_tensors()) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model\.safetensors is not a whole safetensors file"):
        load_gpt2(tmp_path)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"probgraph\[gpt2\]"):
        load_gpt2(tmp_path)


def test_a_name_fetches_only_the_files_that_are_needed(tmp_path, monkeypatch):
    hub, tensors, fetched = pytest.importorskip("huggingface_hub"), tiny_tensors(), []
    errors = pytest.importorskip("huggingface_hub.errors")
    (save(tmp_path, tensors) / "model.safetensors").rename(tmp_path / "shard")
    index = {"weight_map": dict.fromkeys(tensors, "shard")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    def download(name, file, revision):
        if (name, revision) != ("some/model", "v1") or not (tmp_path / file).exists():
            raise errors.LocalEntryNotFoundError(file)
        fetched.append(file)
        return tmp_path / file

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert_matches(load_gpt2("some/model", revision="v1"), tensors)
    assert fetched == ["config.json", "model.safetensors.index.json", "shard"]


def test_a_mistyped_path_is_not_sought_on_the_hub(tmp_path, monkeypatch):
    asked, folder = [], save(tmp_path, tiny_tensors())

    def download(name, file, revision):
        asked.append(name)
        return folder / file

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for path in "models/gpt2", "modles/gpt2", "gpt2", "my_weights":
        with pytest.raises(FileNotFoundError, match=f'no file or folder .*"hf://{path}"'):
            load_gpt2(path)
    assert not asked
    load_gpt2("hf://models/gpt2")
    load_gpt2("distilbert/distilgpt2")
    assert set(asked) == {"models/gpt2", "distilbert/distilgpt2"}


@pytest.fixture(scope="module")
def real():
    """The weights' file; and each prompt's length, its text with 12 greedy tokens, and logits."""
    try:
        weights = pytest.importorskip("huggingface_hub").hf_hub_download(NAME, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{NAME} could not be fetched from the Hugging Face hub: {error}")
    model, params = load_gpt2(NAME)
    texts = [[*a, *b.tolist()] for a, b in zip(PROMPTS, generate(model, params, PROMPTS, 12))]
    tokens, longest = pg.matrix("tokens", "int64"), max(map(len, texts))
    function = pg.function([tokens], model(jax.tree.map(pg.shared, params), tokens))
    logits = function([text + [0] * (longest - len(text)) for text in texts])
    return weights, [(len(a), text, x[: len(text)]) for a, text, x in zip(PROMPTS, texts, logits)]


def assert_agrees(reference, results):
    for start, text, logits in results:
        expected = reference(text)
        print(f"largest difference {np.abs(logits - expected).max():.1e}")
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
        # By induction, greedy decoding with the reference gives the same text.
        assert expected[start - 1 : -1].argmax(1).tolist() == text[start:]


@pytest.mark.slow
def test_distilgpt2_agrees_with_numpy(real):
    weights, results = real
    assert_agrees(functools.partial(reference_logits, safetensors.load_file(weights), 12), results)


@pytest.mark.slow
def test_distilgpt2_agrees_with_transformers(real):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    assert_agrees(lambda text: theirs(torch.tensor([text])).logits[0].detach().numpy(), real[1])
