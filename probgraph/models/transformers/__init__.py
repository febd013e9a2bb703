"""Transformers, generation from them, and a loader for GPT-2."""

from probgraph.models.transformers.base import TokenModel
from probgraph.models.transformers.decoding import DecoderCache, Generated, sample_tokens
from probgraph.models.transformers.generation import generate
from probgraph.models.transformers.gpt2 import load_gpt2
from probgraph.models.transformers.language import (
    CausalLanguageModel,
    Encoder,
    EncoderDecoder,
    MaskedLanguageModel,
)
from probgraph.models.transformers.stack import Transformer
from probgraph.models.transformers.text import CharacterCorpus
from probgraph.models.transformers.tokens import TokenLoss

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
