import itertools

import numpy as np
from numpy.testing import assert_allclose
from scipy import special, stats

import probgraph as pg
from examples import rbm

rng = np.random.default_rng(0)
W, A, B = MACHINE = rng.normal(size=(3, 2)), rng.normal(size=3), rng.normal(size=2)
V, H = (np.array(list(itertools.product([0, 1], repeat=n))) for n in W.shape)
JOINT = special.softmax(V @ W @ H.T + (V @ A)[:, None] + H @ B)


def test_the_chain_moves_and_settles_as_enumeration_says():
    chains = 50_000
    path = rbm.gibbs_chain(np.zeros((chains, 3), int), MACHINE, 20, pg.RandomStream(0)).eval()
    states = path @ [4, 2, 1]
    sweep = (JOINT / JOINT.sum(1, keepdims=True)) @ (JOINT / JOINT.sum(0)).T
    # The chains are independent, so counts are multinomial. Pairs show draws shared by two sweeps.
    for found, exact in [
        (states[0], sweep[0]),
        (states[-1], JOINT.sum(1)),
        (8 * states[-2] + states[-1], (JOINT.sum(1)[:, None] * sweep).ravel()),
    ]:
        counts = np.bincount(found, minlength=exact.size)
        low, high = stats.binom.interval(1 - 1e-5, chains, exact)
        assert np.all((low <= counts) & (counts <= high))


def test_the_free_energy_gives_the_enumerated_marginal():
    assert_allclose(special.softmax(-rbm.free_energy(V, MACHINE).eval()), JOINT.sum(1), rtol=1e-12)
