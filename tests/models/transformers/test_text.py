import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from probgraph.models.transformers import CharacterCorpus

TEXT = "the cat sat on the mat; π ≈ 3 😀\n" * 3 + "then the zebra sat"
CORPUS = CharacterCorpus(TEXT, held_out=0.2)


def test_a_text_file_survives_encoding_and_decoding(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    corpus = CharacterCorpus.read(tmp_path / "text", held_out=0.2)
    assert corpus.decode(corpus.train) + corpus.decode(corpus.held_out) == TEXT
    assert len(corpus.held_out) == round(0.2 * len(TEXT))
    assert corpus.vocab_size == len(set(TEXT))


def test_a_batch_is_training_text_that_follows_the_generator():
    batches = CORPUS.training_batches(batch_size=200, length=5)
    batch, again, other = (batches(np.random.default_rng(seed), 3)["tokens"] for seed in (0, 0, 1))
    assert batch.shape == (200, 6)
    assert all(CORPUS.decode(row) in CORPUS.decode(CORPUS.train) for row in batch)
    np.testing.assert_array_equal(batch, again)
    assert (batch != other).any()


@pytest.mark.parametrize(("size", "length"), [(1, 1), (2, 4), (2, 11), (3, 50)])
def test_held_out_batches_predict_each_character_once(size, length):
    batches = CORPUS.held_out_batches(size, length)
    assert all(batch["weights"].any() for batch in batches)
    targets = np.concatenate([batch["tokens"][batch["weights"] == 1] for batch in batches])
    np.testing.assert_array_equal(targets, CORPUS.held_out[1:])


def test_the_bigram_loss_is_witten_and_bells():
    train, test = CORPUS.decode(CORPUS.train), CORPUS.decode(CORPUS.held_out)

    def chance(a, b):
        after = Counter(y for x, y in pairwise(train) if x == a)
        unigram = (train.count(b) + 1) / (len(train) + CORPUS.vocab_size)
        return (
            (after[b] + len(after) * unigram) / (after.total() + len(after)) if after else unigram
        )

    assert all(math.isclose(sum(chance(a, b) for b in CORPUS.vocabulary), 1) for a in "tz")
    expected = -np.mean([math.log(chance(a, b)) for a, b in pairwise(test)])
    assert CORPUS.bigram_loss() == pytest.approx(expected)


def test_bad_input_is_named(tmp_path):
    (tmp_path / "binary").write_bytes(b"\xff\xfe\x00")
    for build, message in [
        (lambda: CharacterCorpus.read(tmp_path / "binary"), "binary is not utf-8 text"),
        (lambda: CharacterCorpus("abc"), "too short"),
        (lambda: CharacterCorpus(TEXT, 1), "between 0 and 1"),
        (lambda: CORPUS.encode("cat!"), r"\['!'\] are not in the vocabulary"),
        (lambda: CORPUS.decode([-1]), "ids from 0"),
        (lambda: CORPUS.training_batches(1, 500), "too few for length=500"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()
