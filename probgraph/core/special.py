"""Special functions, under SciPy's names."""

from probgraph.core.ops.elementwise import sigmoid as expit
from probgraph.core.ops.reductions import logsumexp
from probgraph.core.ops.special_functions import (
    digamma,
    erf,
    erfc,
    gammaln,
    log1mexp,
    log_expit,
    logit,
    polygamma,
    softplus,
    xlog1py,
    xlogy,
)

psi = digamma

__all__ = [
    "digamma",
    "erf",
    "erfc",
    "expit",
    "gammaln",
    "log1mexp",
    "log_expit",
    "logit",
    "logsumexp",
    "polygamma",
    "psi",
    "softplus",
    "xlog1py",
    "xlogy",
]
