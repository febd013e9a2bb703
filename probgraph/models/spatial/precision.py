"""Sparse linear algebra on the host, for the precision matrices of maps."""

from __future__ import annotations

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

MAX_EIGENVALUE_WORK = 3e10  # rows² times bandwidth, which a square map reaches at 15,000 areas


class Factorisation:
    """Q = L D L', for a sparse positive definite Q whose rows are reordered to keep L sparse.

    Attributes:
        log_pivots: The logarithm of each row's entry of D. They add up to log det Q.
    """

    def __init__(self, matrix: sparse.sparray) -> None:
        # With no pivoting, the LU factors of a symmetric matrix are L and D L'.
        self._lu = splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        self._places, self._pivots = self._lu.perm_c, self._lu.U.diagonal()
        self.log_pivots = np.log(self._pivots)[self._places]

    def solve(self, b: np.ndarray) -> np.ndarray:
        """Q⁻¹ b."""
        return self._lu.solve(b)

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """Draws from N(0, Q⁻¹), made of standard normal `noise` of shape (..., n)."""
        columns = (noise * np.sqrt(self._pivots)).reshape(-1, len(self._pivots)).T
        return self.solve((self._lu.L @ columns)[self._places]).T.reshape(noise.shape)

    def variances(self) -> np.ndarray:
        """The diagonal of Z = Q⁻¹, at about the cost of the factorisation (Takahashi et al. 1973).

        If column j of L holds l in the rows S below its diagonal, then Z[S, j] = -Z[S, S] l and
        Z[j, j] = 1 / D[j] - l · Z[S, j]. The first of S is j's parent, whose block holds Z[S, S].
        """
        lower, count = sparse.tril(self._lu.L, -1, "csc"), len(self._pivots)
        lower.sort_indices()
        stored, values = (np.split(x, lower.indptr[1:-1]) for x in (lower.indices, lower.data))
        rows, children = list(stored), [list[int]() for _ in range(count + 1)]
        for j in range(count):
            if children[j]:  # restore any entries of L that underflowed
                rows[j] = np.unique(np.concatenate([rows[j], *(rows[i][1:] for i in children[j])]))
            children[rows[j][0] if len(rows[j]) else count].append(j)
        result = np.empty(count)
        # Depth first, so that only the blocks on one path from a root are held.
        stack = [(j, rows[j], np.empty((0, 0))) for j in children[count]]
        while stack:
            j, above, block = stack.pop()
            if len(rows[j]) < len(above):
                kept = above.searchsorted(rows[j])
                block = block[kept[:, None], kept]
            column, grown = np.zeros(len(block)), np.empty((len(block) + 1,) * 2)
            column[rows[j].searchsorted(stored[j])] = values[j]
            grown[1:, 1:] = block
            grown[0, 1:] = grown[1:, 0] = -(block @ column)
            grown[0, 0] = result[j] = 1 / self._pivots[j] - column @ grown[0, 1:]
            own = np.concatenate([[j], rows[j]])
            stack += [(i, own, grown) for i in children[j]]
        return result[self._places]


def eigenvalues(matrix: sparse.csr_array) -> np.ndarray:
    """Those of a symmetric matrix, found from a narrow band into which its rows are reordered."""
    order, count = reverse_cuthill_mckee(matrix, symmetric_mode=True), matrix.shape[0]
    lower = sparse.tril(matrix[order][:, order], format="coo")
    width = int(np.max(lower.row - lower.col))
    if count**2 * width > MAX_EIGENVALUE_WORK:
        raise ValueError(
            f"A map of {count:,} areas with a bandwidth of {width:,} is too large for the "
            "eigenvalues that car needs. Use bym2 or icar, which need none."
        )
    band = np.zeros((width + 1, count))
    band[lower.row - lower.col, lower.col] = lower.data
    return linalg.eigvals_banded(band, lower=True)
