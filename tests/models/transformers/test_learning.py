from pathlib import Path

import numpy as np
import pytest

from probgraph.models.training import Loss, Trainer
from probgraph.models.transformers import (
    CausalLanguageModel,
    CharacterCorpus,
    EncoderDecoder,
    generate,
)

optax = pytest.importorskip("optax")
pytestmark = pytest.mark.slow


def train(loss, model, batches, steps, rate):
    schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps)
    trainer = Trainer(loss, model.init(0), optax.adamw(schedule), batches, seed=0)
    trainer.run(steps, progress=False)
    return trainer


def test_the_language_model_beats_bigrams_on_held_out_text():
    corpus = CharacterCorpus.read(Path(__file__).parents[3] / "LICENSE")
    model = CausalLanguageModel(corpus.vocab_size, width=48, layers=1, max_length=16)

    def loss(params, batch, context):
        found = model.loss(params, **batch)
        return Loss(found.mean, found.weight)

    trainer = train(loss, model, corpus.training_batches(32, 16), 300, 1e-2)
    held_out = trainer.evaluate(corpus.held_out_batches(32, 16))["loss"]
    print(f"held out {held_out:.3f}, bigrams {corpus.bigram_loss():.3f}")
    assert held_out < corpus.bigram_loss()


def test_the_encoder_decoder_learns_to_reverse_sequences():
    start, end, longest = 0, 1, 6
    model = EncoderDecoder(12, width=32, layers=1, max_length=longest + 1)

    def sequences(rng, count):
        return [rng.integers(2, 12, rng.integers(1, longest + 1)) for _ in range(count)]

    def batch(rng, step):
        source, target = np.full((32, longest), -1), np.full((32, longest + 2), -1)
        for i, row in enumerate(sequences(rng, 32)):
            source[i, : len(row)], target[i, : len(row) + 2] = row, [start, *row[::-1], end]
        return source, target

    def loss(params, batch, context):
        source, target = batch
        return model.loss(params, *batch, source_paddings=source < 0, paddings=target < 0).mean

    params = train(loss, model, batch, 400, 1e-2).params
    source = sequences(np.random.default_rng(1), 200)
    found = generate(model, params, [[start]] * 200, longest + 1, source=source, end_token=end)
    right = np.mean([x.tolist() == [*row[::-1], end] for x, row in zip(found, source)])
    print(f"{right:.1%} reversed")
    assert right >= 0.98
