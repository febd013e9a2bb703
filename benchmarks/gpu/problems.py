"""The simulated data sets, and their right posteriors by methods that use no Markov chain."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from benchmarks.nuts.posteriors import Data, Moments

IMPORTANCE_DRAWS = 2000


class Size(NamedTuple):
    """The rows are observations, or groups in the hierarchical model."""

    chains: int
    rows: int
    columns: int = 0
    draws: int = 1000


SIZES = {
    "full": {"logistic": Size(64, 10**6, 20), "hierarchical": Size(1024, 50)},
    "small": {"logistic": Size(8, 1000, 4), "hierarchical": Size(32, 12)},
}
KEPT = {"logistic": ["beta"], "hierarchical": ["mu", "tau", "theta"]}


def simulate(problem: str, size: Size) -> Data:
    rng = np.random.default_rng(0)
    if problem == "hierarchical":
        sigma = rng.uniform(1, 3, size.rows)
        return {"y": rng.normal(rng.normal(1, 1, size.rows), sigma), "sigma": sigma}
    shared = rng.normal(size=(size.rows, 1))  # the predictors have a correlation of 0.2
    x = 0.2**0.5 * shared + 0.8**0.5 * rng.normal(size=(size.rows, size.columns))
    x[:, 0] = 1
    beta = rng.normal(size=size.columns) / size.columns**0.5
    return {"x": x, "y": rng.binomial(1, special.expit(x @ beta))}


def reference(problem: str, data: Data) -> dict[str, Moments]:
    """The right moments, under 1-based names such as `theta[1]`."""
    return {"logistic": _logistic, "hierarchical": _hierarchical}[problem](**data)


def _logistic(x: np.ndarray, y: np.ndarray) -> dict[str, Moments]:
    """Importance sampling from the Laplace approximation, for beta ~ Normal(0, 1)."""
    mode = np.zeros(x.shape[1])
    for _ in range(12):  # Newton's method converges in about six steps
        p = special.expit(x @ mode)
        covariance = np.linalg.inv((x.T * (p * (1 - p))) @ x + np.eye(len(mode)))
        mode += covariance @ (x.T @ (y - p) - mode)
    proposal = stats.multivariate_t(mode, covariance, df=100)
    draws = proposal.rvs(IMPORTANCE_DRAWS, random_state=0)
    blocks = np.array_split(draws, IMPORTANCE_DRAWS // 20)
    norms = np.concatenate([np.logaddexp(0, block @ x.T).sum(1) for block in blocks])
    log_density = draws @ (x.T @ y) - norms - (draws**2).sum(1) / 2
    weights = special.softmax(log_density - proposal.logpdf(draws))
    mean = weights @ draws
    squares = (draws - mean) ** 2
    sd = np.sqrt(weights @ squares)
    errors = np.sqrt(weights**2 @ squares), np.sqrt(weights**2 @ (squares - sd**2) ** 2) / (2 * sd)
    return {f"beta[{i}]": Moments(*each) for i, each in enumerate(zip(mean, sd, *errors), 1)}


def _hierarchical(y: np.ndarray, sigma: np.ndarray) -> dict[str, Moments]:
    """Quadrature over tau ~ HalfNormal(2), given which mu ~ Normal(0, 5) and theta are normal."""
    tau = (np.arange(20_000)[:, None] + 0.5) / 1000
    total = sigma**2 + tau**2
    mu_variance = 1 / (1 / 25 + (1 / total).sum(1, keepdims=True))
    mu = mu_variance * (y / total).sum(1, keepdims=True)
    log_likelihood = stats.norm.logpdf(y, mu, np.sqrt(total)).sum(1, keepdims=True)
    weights = special.softmax(log_likelihood - mu**2 / 50 + np.log(mu_variance) / 2 - tau**2 / 8)
    pooling = sigma**2 / total
    means = np.hstack([mu, tau, pooling * mu + (1 - pooling) * y])
    variances = np.hstack([mu_variance, 0 * tau, pooling * tau**2 + pooling**2 * mu_variance])
    mean = (weights * means).sum(0)
    sd = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(0))
    names = "mu", "tau", *(f"theta[{j + 1}]" for j in range(len(y)))
    return {name: Moments(*each) for name, *each in zip(names, mean, sd)}
