"""Special functions, under SciPy's names."""

from __future__ import annotations

import math

from probgraph.core.graph.node import ArrayLike, Node
from probgraph.core.graph.types import Axes
from probgraph.core.nn import layers
from probgraph.core.primitives import reductions
from probgraph.core.primitives.casting import promote
from probgraph.core.primitives.creation import arange
from probgraph.core.primitives.elementwise import exp, floor, where
from probgraph.core.primitives.elementwise import sigmoid as expit
from probgraph.core.primitives.reductions import logsumexp
from probgraph.core.primitives.special import (
    digamma,
    erf,
    erfc,
    erfcinv,
    erfcx,
    erfinv,
    gammaln,
    log1mexp,
    log_expit,
    log_ndtr,
    logit,
    ndtr,
    ndtri,
    ndtri_exp,
    polygamma,
    softplus,
    xlog1py,
    xlogy,
)
from probgraph.core.special.bessel import i0, i0e, i1, i1e, iv, ive
from probgraph.core.special.incomplete import (
    betainc,
    betaincc,
    betaincinv,
    gammainc,
    gammaincc,
    gammainccinv,
    gammaincinv,
)
from probgraph.core.special.stirling import log_beta

__all__ = [
    "beta", "betainc", "betaincc", "betaincinv", "betaln", "digamma", "erf", "erfc", "erfcinv",
    "erfcx", "erfinv", "expit", "gamma", "gammainc", "gammaincc", "gammainccinv", "gammaincinv",
    "gammaln", "gammasgn", "i0", "i0e", "i1", "i1e", "iv", "ive", "log1mexp", "log_expit",
    "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln", "ndtr", "ndtri", "ndtri_exp",
    "polygamma", "psi", "softmax", "softplus", "xlog1py", "xlogy",
]  # fmt: skip

psi = digamma


def gammasgn(x: ArrayLike, /) -> Node:
    """The sign of Γ(x), which is NaN at a negative whole number."""
    (x,) = promote(x, inexact=True)
    return where(x >= 0, 1, where(x > floor(x), 1 - 2 * (floor(x) % 2), math.nan))


def gamma(z: ArrayLike, /) -> Node:
    """Γ(z)."""
    return gammasgn(z) * exp(gammaln(z))


def multigammaln(a: ArrayLike, d: ArrayLike) -> Node:
    """The log of the multivariate gamma function of dimension d."""
    (a,) = promote(a, inexact=True)
    terms = gammaln(a[..., None] - arange(d) / 2)
    return d * (d - 1) / 4 * math.log(math.pi) + reductions.sum(terms, -1)


def betaln(a: ArrayLike, b: ArrayLike, /) -> Node:
    """log |B(a, b)|, with no cancellation at large arguments."""
    a, b = promote(a, b, inexact=True)
    return where((a > 0) & (b > 0), log_beta(a, b), gammaln(a) + gammaln(b) - gammaln(a + b))


def beta(a: ArrayLike, b: ArrayLike, /) -> Node:
    """B(a, b) = Γ(a) Γ(b) / Γ(a + b)."""
    a, b = promote(a, b, inexact=True)
    return gammasgn(a) * gammasgn(b) * gammasgn(a + b) * exp(betaln(a, b))


def softmax(x: ArrayLike, axis: Axes = None) -> Node:
    """exp(x) / sum(exp(x)). As in SciPy, the default is over all axes."""
    return layers.softmax(x, axis)


def log_softmax(x: ArrayLike, axis: Axes = None) -> Node:
    """x - logsumexp(x). As in SciPy, the default is over all axes."""
    return layers.log_softmax(x, axis)


def __dir__() -> list[str]:
    return __all__
