"""What the stored files were made from. All the data are made up."""

import warnings

import numpy as np
import pandas as pd

import probgraph as pg
from probgraph import distributions as dist
from probgraph.models import rl, transformers


def model():
    m = pg.Model(coords={"town": ["Ely", "Åre"], "date": pd.date_range("2024-03-01", periods=3)})
    rate = m.latent("rate", dist.Gamma(2, 1), dims="town")
    size = m.data("size", [1.0, 2.5], dims="town")
    mean = m.deterministic("mean", rate * size, dims="town")
    m.observe("y", dist.Poisson(mean), [[1, 4], [np.nan, 7], [2, 5]], dims=("date", "town"))
    return m


def networks():
    """Each kind of network, and arguments to call it on."""
    sizes = {"width": 4, "heads": 2, "layers": 1, "hidden": 4, "max_length": 3}
    tokens, frames = np.array([[2, 0, 1]]), np.linspace(0, 1, 800, dtype="float32")
    causal = transformers.CausalLanguageModel(3, ngram_buckets=4, shared_embedding=False, **sizes)
    return {
        "causal": (causal, tokens),
        "masked": (transformers.MaskedLanguageModel(3, **sizes), tokens),
        "pair": (transformers.EncoderDecoder(3, source_vocab_size=4, **sizes), tokens, tokens),
        "mlp": (rl.FrameStackMLP(3, 2, width=4), frames[-3:].reshape(1, 1, 3)),
        "atari": (
            rl.AtariNet(2, frames=2, height=20, width=20, hidden=4),
            frames.reshape(1, 2, 20, 20),
        ),
    }


def outputs(params):
    return {name: network(params[name], *args) for name, (network, *args) in networks().items()}


def hmc(chain_method, checkpoint, draws):
    options = {"sampler": "hmc", "chain_method": chain_method, "chains": 4, "progress": False}
    with warnings.catch_warnings(action="ignore", category=pg.SamplingWarning):
        return pg.sample(model(), draws=draws, checkpoint=checkpoint, seed=1, **options)
