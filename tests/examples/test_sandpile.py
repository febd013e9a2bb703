import numpy as np
import pytest
from numpy.testing import assert_array_equal

import probgraph as pg
from examples import sandpile


def one_site_at_a_time(grains):
    pile, topplings = grains.copy(), np.zeros_like(grains)
    while pile.max() >= 4:
        i, j = np.unravel_index(pile.argmax(), pile.shape)
        pile[i, j] -= 4
        topplings[i, j] += 1
        for row, column in (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1):
            if 0 <= row < pile.shape[0] and 0 <= column < pile.shape[1]:
                pile[row, column] += 1
    return pile, topplings


@pytest.mark.parametrize("shape", [(7, 10), (2, 5)], ids=str)
def test_toppling_all_at_once_ends_as_toppling_one_site_at_a_time(shape):
    grains, rng = pg.matrix("grains", "int64"), np.random.default_rng(0)
    stabilise = pg.function([grains], sandpile.stabilise(grains))
    for most in 3, 8, 40:
        start = rng.integers(most + 1, size=shape)
        assert_array_equal(stabilise(start), one_site_at_a_time(start), strict=True)


def test_the_identity_is_recurrent_and_leaves_a_recurrent_pile_as_it_is():
    zero = sandpile.identity((6, 9)).eval()
    recurrent, _ = one_site_at_a_time(np.random.default_rng(0).integers(3, 9, size=(6, 9)))
    assert_array_equal(one_site_at_a_time(recurrent + zero)[0], recurrent)
    # Dhar's burning test: with a grain for each edge to the outside, every site topples once.
    border = np.zeros_like(zero)
    border[[0, -1]] += 1
    border[:, [0, -1]] += 1
    assert_array_equal(one_site_at_a_time(zero + border)[1], 1)
