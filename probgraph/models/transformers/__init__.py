"""Transformers, generation from them, and a loader for GPT-2."""

from probgraph.models.transformers.base import TokenModel
from probgraph.models.transformers.decoding import DecoderCache
from probgraph.models.transformers.encoder_decoder import EncoderDecoder
from probgraph.models.transformers.generation import generate
from probgraph.models.transformers.gpt2 import load_gpt2
from probgraph.models.transformers.language import (
    CausalLanguageModel,
    Encoder,
    MaskedLanguageModel,
)
from probgraph.models.transformers.losses import TokenLoss
from probgraph.models.transformers.sampling import Generated, sample_tokens
from probgraph.models.transformers.stack import Transformer
from probgraph.models.transformers.text import CharacterCorpus

__all__ = [
    "CausalLanguageModel",
    "CharacterCorpus",
    "DecoderCache",
    "Encoder",
    "EncoderDecoder",
    "Generated",
    "MaskedLanguageModel",
    "TokenLoss",
    "TokenModel",
    "Transformer",
    "generate",
    "load_gpt2",
    "sample_tokens",
]
