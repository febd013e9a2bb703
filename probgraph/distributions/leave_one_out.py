"""The distribution of each entry of a vector or a series, given all the other observed entries.

If x is normal, with the score g = ∇ log p(x) and the precision matrix Q, then entry i is
N(x[i] + g[i] / Q[i, i], 1 / Q[i, i]) given the rest (Sundararajan and Keerthi 2001). For a series,
g and that diagonal take time linear in its length.
"""

from __future__ import annotations

import numpy as np

from probgraph import core as pg
from probgraph.core.graph.node import Node
from probgraph.core.primitives.random import Keys
from probgraph.distributions.base.distribution import Distribution
from probgraph.distributions.base.missing import has_marginals, score_and_precision
from probgraph.distributions.combinators.transformed import (
    TransformedDistribution,
    is_entrywise,
    pull_back,
    push_forward,
)
from probgraph.distributions.continuous.location_scale import StudentT
from probgraph.distributions.continuous.normal import Normal, normal_at
from probgraph.distributions.multivariate.normal import (
    MultivariateNormal,
    MultivariateStudentT,
)
from probgraph.distributions.timeseries.autoregressive import (
    AR,
    log_prob_given_rest_by_quadrature,
)
from probgraph.distributions.timeseries.hidden_markov import (
    HiddenMarkovModel,
    draw_given_other_steps,
    log_prob_given_other_steps,
)


def log_prob_given_rest(d: Distribution, x: Node, observed: np.ndarray) -> Node | None:
    """log p(x[i] | the other observed entries), or None if the family has no such form.

    The steps of a hidden Markov model count as its entries. Gaps get arbitrary values.
    """
    if isinstance(d, HiddenMarkovModel):
        return log_prob_given_other_steps(d, x, observed)
    if isinstance(d, AR) and not has_marginals(d):
        return None if d.init_dist.event_dim else log_prob_given_rest_by_quadrature(d, x)
    if isinstance(d, TransformedDistribution) and is_entrywise(d):
        path = pull_back(d, x)
        if (terms := log_prob_given_rest(d.base_dist, path[0], observed)) is None:
            return None
        stretch = sum(f.forward_and_log_det(z)[1] for f, z in zip(d.transforms, path))
        return terms - pg.sum(pg.broadcast_to(stretch, x.shape), tuple(range(terms.ndim, x.ndim)))
    x = pg.where(observed, x, 0)
    return None if (each := given_rest(d, x, observed)) is None else each.log_prob(x)


def draw_given_rest(d: Distribution, rng: Keys, x: Node, observed: np.ndarray) -> Node:
    """For each entry by itself, a draw from the density that `log_prob_given_rest` gives."""
    if isinstance(d, TransformedDistribution):
        return push_forward(d, draw_given_rest(d.base_dist, rng, pull_back(d, x)[0], observed))
    if isinstance(d, HiddenMarkovModel):
        return draw_given_other_steps(d, rng, x, observed)
    if (each := given_rest(d, pg.where(observed, x, 0), observed)) is None:
        raise NotImplementedError(
            "An entry of an AR can be drawn given the rest only if its init_dist is normal."
        )
    return each.sample(rng)


def given_rest(d: Distribution, x: Node, observed: np.ndarray) -> Normal | StudentT | None:
    """The entries' own distributions, in a normal or a t family. `x` has zeros in its gaps."""
    if isinstance(d, MultivariateStudentT):
        normal = MultivariateNormal(d.loc, scale_tril=d.scale_tril)
        found = score_and_precision(normal, x, observed)
        assert found is not None
        score, precision = found
        rest = pg.sum(score * (d.loc - x), -1, keepdims=True) - pg.square(score) / precision
        df, others = d.df[..., None], x.shape[-1] - 1
        scale = pg.sqrt((df + rest) / (df + others) / precision)
        return StudentT(df + others, x + score / precision, scale)
    return None if (found := score_and_precision(d, x, observed)) is None else normal_at(x, *found)
