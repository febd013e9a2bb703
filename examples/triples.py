"""The (T) correction to a coupled-cluster energy: `python examples/triples.py`.

With occupied spin orbitals i, j, k, m, virtual ones a, b, c, e, and P(i/jk) = 1 - (ij) - (ik),

    W = P(i/jk) P(a/bc) [sum_e t_jk^ae <ei||bc> - sum_m t_im^bc <ma||jk>]
    V = P(i/jk) P(a/bc) t_i^a <jk||bc>
    E = 1/36 sum_ijkabc W (W + V) / (f_i + f_j + f_k - f_a - f_b - f_c)

(Raghavachari et al. 1989, "A fifth-order perturbation comparison of electron correlation
theories"). W and V are antisymmetric, so a loop over i < j < k does a sixth of the work, and a step
needs arrays with three indices in place of six.
"""

import itertools

import numpy as np

import probgraph as pg


def triples_correction(t1, t2, integrals, energies):
    """E, for real canonical orbitals with the occupied ones first.

    Args:
        t1: t_i^a, (occupied, virtual).
        t2: t_ij^ab, (occupied, occupied, virtual, virtual).
        integrals: <pq||rs>, with four axes over all the orbitals.
        energies: f_p, (orbitals,).
    """
    t1, t2, integrals, energies = map(pg.asarray, (t1, t2, integrals, energies))
    occupied = t1.shape[0]
    o, v = slice(occupied), slice(occupied, None)
    vovv, ovoo, oovv = integrals[v, o, v, v], integrals[o, v, o, o], integrals[o, o, v, v]
    virtual_sum = energies[v, None, None] + energies[v, None] + energies[v]

    def connected(i, j, k):
        particles = pg.einsum("ae,ebc->abc", t2[j, k], vovv[:, i])
        return particles - pg.einsum("mbc,ma->abc", t2[i], ovoo[:, :, j, k])

    def disconnected(i, j, k):
        return pg.einsum("a,bc->abc", t1[i], oovv[j, k])

    def add_triple(energy, triple):
        w, u = antisymmetrise(connected, *triple), antisymmetrise(disconnected, *triple)
        return energy + pg.sum(w * (w + u) / (energies[triple].sum() - virtual_sum)) / 6, None

    triples = np.fromiter(itertools.combinations(range(occupied), 3), (int, 3))
    return pg.loop(add_triple, 0.0, triples)[0]


def antisymmetrise(term, i, j, k):
    """P(i/jk) P(a/bc) of a term that gives an array over a, b and c."""
    x = term(i, j, k) - term(j, i, k) - term(k, j, i)
    return x - x.swapaxes(0, 1) - x.swapaxes(0, 2)


def random_system(occupied, virtual, seed=0):
    """Made-up arguments for `triples_correction`, with the symmetries of real ones."""
    rng, orbitals = np.random.default_rng(seed), occupied + virtual

    def antisymmetric(*shape):
        x = rng.normal(0, 0.003, shape)
        x = x - x.swapaxes(0, 1)
        return x - x.swapaxes(2, 3)

    t1 = rng.normal(0, 0.01, (occupied, virtual))
    t2 = antisymmetric(occupied, occupied, virtual, virtual)
    half = antisymmetric(*[orbitals] * 4)
    energies = np.append(rng.uniform(-2, -0.5, occupied), rng.uniform(0.2, 2, virtual))
    return t1, t2, half + half.transpose(2, 3, 0, 1), energies


def main(occupied=10, virtual=28):
    t1, t2, integrals, energies = random_system(occupied, virtual)
    f = pg.vector("energies")
    energy = triples_correction(t1, t2, integrals, f)
    value, slopes = pg.function([f], [energy, pg.grad(energy, f)])(energies)
    print(f"E(T) = {value:.10f} for {occupied} occupied and {virtual} virtual spin orbitals.")
    print(f"By dE/df, it moves {slopes[occupied:].sum():.6f} electrons to virtual orbitals.")


if __name__ == "__main__":
    main()
