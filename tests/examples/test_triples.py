import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probgraph as pg
from examples import triples


def six_index_energy(t1, t2, g, f):
    n = len(t1)

    def permuted(x):
        """P(i/jk) of a term that is antisymmetric in j and k is half the sum over all orders."""
        signs = {
            p: round(np.linalg.det(np.eye(3)[list(p)])) for p in itertools.permutations(range(3))
        }
        pairs = itertools.product(signs, signs)
        return sum(signs[p] * signs[q] * x.transpose(*p, *np.add(q, 3)) for p, q in pairs) / 4

    i, j, k, a, b, c = np.ix_(*[f[:n]] * 3, *[f[n:]] * 3)
    d = i + j + k - a - b - c
    particles = np.einsum("jkae,eibc->ijkabc", t2, g[n:, :n, n:, n:])
    holes = np.einsum("imbc,majk->ijkabc", t2, g[:n, n:, :n, :n])
    connected = permuted(particles - holes) / d
    disconnected = permuted(np.einsum("ia,jkbc->ijkabc", t1, g[:n, :n, n:, n:])) / d
    return np.sum(connected * d * (connected + disconnected)) / 36


@pytest.mark.parametrize(("occupied", "virtual"), [(2, 4), (3, 3), (5, 6)])
def test_the_loop_gives_the_six_index_formula(occupied, virtual):
    system = triples.random_system(occupied, virtual)
    energy = triples.triples_correction(*system).eval()
    assert_allclose(energy, six_index_energy(*system), rtol=1e-12, atol=1e-30)


def test_the_gradient_in_the_orbital_energies_is_that_of_the_formula():
    *given, energies = triples.random_system(4, 5)
    f = pg.vector("f")
    slopes = pg.grad(triples.triples_correction(*given, f), f).eval({f: energies})
    exact = [six_index_energy(*given, energies + 1e-30j * e).imag * 1e30 for e in np.eye(9)]
    assert_allclose(slopes, exact, rtol=1e-11)
