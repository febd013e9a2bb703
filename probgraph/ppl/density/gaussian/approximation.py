"""A Gaussian stand-in for terms that are not Gaussian, which warm-up learns from its draws.

The terms f read x through predictors η = Z u, where Z is constant and each entry of u is a monomial
times an entry of x, or times 1. They are approximated by h' u - u' G u / 2, with

    G = Z' W Z,    h = Z' mean(f'(η)) + G mean(u),    W = diag(mean(-f''(η))).

It only sets the sampler's coordinates, so the posterior is exact whatever G and h are.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from probgraph import core as pg
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import substitute
from probgraph.ppl.density.batched import Batch, BatchedGraph
from probgraph.ppl.density.coordinates import unflatten
from probgraph.ppl.density.gaussian.costs import Allowance
from probgraph.ppl.density.gaussian.forms import OFFSET, Atoms, Form
from probgraph.ppl.density.gaussian.polynomials import Polynomial
from probgraph.ppl.density.gaussian.quadratic import cross_products, require_affordable
from probgraph.ppl.density.gaussian.variables import Variables

PROBE = 0.5  # the step of the differences that give f'', in standard deviations of η


class Approximation:
    """The pattern of G and h, and their values for some draws.

    Args:
        terms: The terms.
        predictors: The nodes through which they read x.
        form: That of the predictors, end to end.
        is_diagonal: For each row, whether to leave out how it links two entries of x.
    """

    def __init__(
        self,
        terms: Sequence[Node],
        predictors: Sequence[Node],
        form: Form,
        is_diagonal: np.ndarray,
        allowance: Allowance,
    ) -> None:
        self._terms, self._predictors, self._form = terms, predictors, form
        self._own = own = form.varying()
        self._is_diagonal, self.size = is_diagonal, form.matrix.shape[0]
        rows = np.flatnonzero(~is_diagonal)
        require_affordable(own.take(rows), form.take(rows), allowance)
        pattern = self._cross_products(abs(own.matrix), abs(form.matrix)).tocoo()
        self._pairs = pattern.row, pattern.col
        linear = Polynomial.linear(own, np.zeros(len(own.columns)))
        self.pattern = Polynomial.total([Polynomial.bilinear(own, form, pattern), linear])

    def prepare(self, x: Node, atoms: Atoms, variables: Variables) -> None:
        """Build the graphs that `fit` evaluates, in the latents' values."""
        form, slots = self._form, [placeholder(x.type) for x in self._predictors]
        terms = substitute(self._terms, dict(zip(self._predictors, slots)))
        scores = pg.grad(
            functools.reduce(pg.add, map(pg.sum, terms)), slots, disconnected_inputs="ignore"
        )
        self._eta = pg.tensor("eta", form.matrix.shape[0])
        scores = substitute(scores, unflatten(self._eta, slots))
        u = pg.concatenate([x, pg.ones(1)])[form.columns] * atoms.graph(form.monomials)
        eta, score = (pg.concatenate([*map(pg.ravel, x)]) for x in (self._predictors, scores))
        eta, u, score = variables.in_values([eta, u, score])
        self._inputs, self._score = BatchedGraph([eta, u]), BatchedGraph([score])

    def fit(self, draws: Batch) -> np.ndarray:
        """The values of `pattern`, for draws of the latents.

        f'' comes from a difference of gradients, with a random sign for each entry. That sees a
        kink, and on average leaves out what links two entries, as in a softmax.
        """
        eta, u = self._inputs(draws)
        steps = PROBE * eta.std(axis=0) + 1e-6 * np.abs(eta.mean(axis=0))
        steps = steps * np.random.default_rng(0).choice([-1.0, 1.0], eta.shape)
        (score,), (moved,) = (
            self._score(draws.with_rows({self._eta: x})) for x in (eta, eta + steps)
        )
        weights = np.nan_to_num(((score - moved) / steps).mean(axis=0), posinf=0).clip(0)
        own, form = self._own, self._form
        products = self._cross_products(sparse.diags_array(weights) @ own.matrix, form.matrix)
        linear = own.matrix.T @ np.nan_to_num(score.mean(axis=0)) + products @ u.mean(axis=0)
        values = np.ravel(products[self._pairs]) if len(self._pairs[0]) else np.zeros(0)
        shares = np.where(form.columns[self._pairs[1]] == OFFSET, 1, 0.5)  # the others come twice
        return np.append(-shares * values, linear)

    def _cross_products(self, own: sparse.csr_array, whole: sparse.csr_array) -> sparse.csr_array:
        places, rows = np.flatnonzero(self._form.columns != OFFSET), self._is_diagonal
        squares = own[rows].multiply(whole[rows][:, places]).sum(0)
        diagonal = (squares, (np.arange(len(places)), places)), (len(places), whole.shape[1])
        return cross_products(own[~rows], whole[~rows]) + sparse.csr_array(*diagonal)
