"""A text as the data of a character-level language model."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from probgraph.core.runtime.arguments import require_count
from probgraph.models.checks import ArrayLike
from probgraph.models.training.data import Batches


class CharacterCorpus:
    """A text as token ids, split into a part to train on and a last part that is held out.

    Args:
        text: Any characters.
        held_out: The share of them to hold out.

    Attributes:
        vocabulary: The text's characters in order. A character's id is its place here.
        train: The ids of the first part.
        held_out: Those of the rest.
    """

    def __init__(self, text: str, held_out: float = 0.1) -> None:
        if not 0 < held_out < 1:
            raise ValueError(f"held_out must be a share between 0 and 1, not {held_out!r}.")
        self.vocabulary = "".join(sorted(set(text)))
        cut = len(text) - round(held_out * len(text))
        if min(cut, len(text) - cut) < 2:
            raise ValueError(f"A text of {len(text)} characters is too short to split.")
        self.train, self.held_out = np.split(self.encode(text), [cut])

    @classmethod
    def read(
        cls, path: str | os.PathLike[str], held_out: float = 0.1, *, encoding: str = "utf-8"
    ) -> CharacterCorpus:
        """The corpus of a text file."""
        try:
            return cls(Path(path).read_text(encoding), held_out)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not {encoding} text: {error}.") from None

    @property
    def vocab_size(self) -> int:
        """The number of distinct characters."""
        return len(self.vocabulary)

    def encode(self, text: str) -> np.ndarray:
        """The id of each character."""
        if unknown := set(text).difference(self.vocabulary):
            raise ValueError(f"The characters {sorted(unknown)} are not in the vocabulary.")
        return np.searchsorted(_code_points(self.vocabulary), _code_points(text)).astype(np.int32)

    def decode(self, ids: ArrayLike) -> str:
        """The text of a sequence of ids."""
        ids = np.asarray(ids)
        if ids.ndim != 1 or np.any((ids < 0) | (ids >= self.vocab_size)):
            raise ValueError(f"Expected one sequence of ids from 0 to {self.vocab_size - 1}.")
        return "".join(self.vocabulary[i] for i in ids)

    def training_batches(self, batch_size: int, length: int) -> Batches:
        """A trainer's `batches`: random windows of the training part, with `length` to predict.

        Each batch has "tokens", (batch_size, length + 1).
        """
        require_count("batch_size", batch_size)
        require_count("length", length)
        if length >= len(self.train):
            raise ValueError(f"{len(self.train)} characters to train on are too few for {length=}.")
        windows = sliding_window_view(self.train, length + 1)
        return lambda rng, step: {"tokens": windows[rng.integers(len(windows), size=batch_size)]}

    def held_out_batches(self, batch_size: int, length: int) -> list[dict[str, np.ndarray]]:
        """A trainer's `evaluation`, which predicts each held-out character but the first, once.

        Each batch has "tokens" and "weights", (batch_size, length + 1). Weights of 0 fill the last.
        """
        require_count("batch_size", batch_size)
        require_count("length", length)
        offsets = length * np.arange(batch_size)[:, None] + np.arange(length + 1)
        last = len(self.held_out) - 1

        def batch(places: np.ndarray) -> dict[str, np.ndarray]:
            weights = (places <= last) & (np.arange(length + 1) > 0)
            tokens = self.held_out[np.minimum(places, last)]
            return {"tokens": tokens, "weights": weights.astype(np.float32)}

        return [batch(start + offsets) for start in range(0, last, batch_size * length)]

    def bigram_loss(self) -> float:
        """The mean loss, in nats, of the same characters under a bigram model of the training part.

        It is P(b | a) = (n(a, b) + k(a) P(b)) / (n(a) + k(a)), where k(a) counts the different
        characters that follow a (Witten and Bell 1991), and P(b) adds one to each count.
        """
        size, train, test = self.vocab_size, self.train.astype(int), self.held_out.astype(int)
        pairs, counts = np.unique(train[:-1] * size + train[1:], return_counts=True)
        before, after = test[:-1], test[1:]
        places = np.minimum(np.searchsorted(pairs, before * size + after), len(pairs) - 1)
        together = np.where(pairs[places] == before * size + after, counts[places], 0)
        unigram = (np.bincount(train, minlength=size) + 1) / (len(train) + size)
        kinds = np.maximum(np.bincount(pairs // size, minlength=size), 1)[before]
        totals = np.bincount(train[:-1], minlength=size)[before]
        return float(-np.mean(np.log((together + kinds * unigram[after]) / (totals + kinds))))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
