"""Sparse regression on all features and all their pairs (Agrawal et al. 2019).

    y ~ N(intercept + Σ_i a[i] x[i] + Σ_{i<j} b[i, j] x[i] x[j], sigma²)
    a[i] ~ N(0, (main_scale k[i])²),        b[i, j] ~ N(0, (pair_scale k[i] k[j])²)

Each feature has one relevance k[i], which a regularised horseshoe pulls towards zero. So a pair is
likely only if both of its features matter. The coefficients are summed out, and the kernel
interaction trick gives the covariance of N rows in N² p steps, where the pairs would take N² p².
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.core.runtime.arguments import require_count
from probgraph.imports import importing
from probgraph.inference.results import inference_data
from probgraph.models.checks import ArrayLike, Priors, override_priors
from probgraph.ppl import Model, checks
from probgraph.ppl.labels import axes, indexes
from probgraph.ppl.spec.model_spec import variables_of
from probgraph.ppl.spec.variables import Observed

if TYPE_CHECKING:
    import pandas as pd

_SCALES = ("relevance", "main_scale", "pair_scale", "sigma")


def interaction_kernel(z: ArrayLike, main_scale: ArrayLike, pair_scale: ArrayLike) -> Node:
    """The covariance of the main effects and pairs, for rows z = k x of shape (N, p).

    For rows u and v, the sum of u[i] u[j] v[i] v[j] over i < j is ((u · v)² - u² · v²) / 2.
    """
    z, squares = pg.asarray(z), pg.square(z)
    linear = z @ z.T
    return main_scale**2 * linear + pair_scale**2 * (linear**2 - squares @ squares.T) / 2


def sparse_interactions(
    x: ArrayLike,
    y: ArrayLike,
    *,
    expected_active: float | None = None,
    priors: Priors | None = None,
) -> Model:
    """The model, with the coefficients summed out. `effects` recovers them from its fit.

        k[i] = slab local[i] / sqrt(slab² + (main_scale local[i])²) / rms(x[i])
        main_scale = shrinkage sigma s / ((p - s) sqrt(N)),     for s = expected_active
        pair_scale = pair_slab (main_scale / slab)²

    So a main effect is at most about `slab`, and a pair at most about `pair_slab`.

    Args:
        x: Of shape (N, p). A data frame's columns name the features. Centre them first, unless
            a main effect should be the slope where all the others are zero.
        y: Of shape (N,), in which NaN marks a gap. A series is matched with `x` by index.
        expected_active: A guess at how many features matter. The default is p / 10, or 5 if less.
        priors: Replacements, by name, for `sigma` ~ HalfNormal(sd y), `shrinkage` and `local` ~
            HalfCauchy(1), and `slab` and `pair_slab` ~ LogNormal(log sd y, 1).
    """
    values, response = checks.as_numbers(x).astype(float), checks.as_numbers(y).astype(float)
    if values.ndim != 2 or response.shape != values.shape[:1] or not values.size:
        raise ValueError(f"x must have a row for each y, not {values.shape} for {response.shape}.")
    (of_x, _), (of_y,) = indexes.axes_of("x", x), indexes.axes_of("y", y)
    if (order := axes.order_like(of_y, of_x)) is not None:
        response = response[order]
    present, count = response[~np.isnan(response)], values.shape[1]
    active = min(count / 10, 5) if expected_active is None else expected_active
    if not 0 < active < count:
        raise ValueError(f"expected_active must be above 0 and below {count}, not {active}.")
    if len(set(present)) < 2 or not values.any(0).all():
        raise ValueError("y must vary, and no column of x may be all zeros.")

    m = Model(coords={"feature": getattr(x, "columns", range(count))})
    rows = m.data("x", values, dims=("row", "feature"))
    spread, rms = present.std(), np.sqrt(np.mean(values**2, 0))
    defaults = {
        "sigma": dist.HalfNormal(spread),
        "shrinkage": dist.HalfCauchy(1.0),
        "slab": dist.LogNormal(np.log(spread), 1.0),
        "pair_slab": dist.LogNormal(np.log(spread), 1.0),
        "local": dist.HalfCauchy(1.0),
    }
    sigma, shrinkage, slab, pair_slab, local = (
        m.latent(name, prior, dims="feature" if name == "local" else ())
        for name, prior in override_priors(defaults, priors).items()
    )
    sparsity = active / (count - active) / np.sqrt(len(present))
    main_scale = m.deterministic("main_scale", shrinkage * sigma * sparsity)
    pair_scale = m.deterministic("pair_scale", pair_slab * (main_scale / slab) ** 2)
    relevance = slab * local / pg.hypot(slab, main_scale * local) / rms
    m.deterministic("relevance", relevance, dims="feature")
    covariance = _covariance(rows * relevance, main_scale, pair_scale, sigma, present)
    m.observe("y", dist.MultivariateNormal(present.mean(), covariance), response, dims="row")
    return m


def effects(
    model: Model, idata: Any, *, level: float = 0.99, candidates: int = 30, draws: int = 200
) -> pd.DataFrame:
    """The posterior of every main effect and of the likely pairs, the clearest first.

    Given one draw of the scales, the coefficient of a column c with prior variance v is normal,
    with mean v c' K⁻¹ (y - E y) and variance v - v² c' K⁻¹ c. These are mixed over the draws.

    Args:
        model: A model from `sparse_interactions`.
        idata: Its fit.
        level: A term is active if the central interval with this mass leaves out zero.
        candidates: Pairs are reported among this many features, the most relevant ones.
        draws: The most posterior draws to use.

    Returns:
        A row for each term, such as "age" or "age:dose", with the columns `mean`, `sd`,
        `p_positive` and `active`.
    """
    import pandas as pd

    with importing:
        from scipy.special import ndtr
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level!r}.")
    if candidates:
        require_count("candidates", candidates)
    require_count("draws", draws)
    posterior = inference_data.group_arrays(idata, "posterior")
    if absent := [name for name in _SCALES if name not in posterior]:
        raise ValueError(
            f"The posterior has no {absent[0]!r}. Fit sparse_interactions, and keep it."
        )
    scales = [np.concatenate(posterior[name].to_numpy()) for name in _SCALES]
    scales = [x[:: -(-len(x) // draws)] for x in scales]

    x = idata["constant_data"]["x"].to_numpy()
    strength = scales[0].mean(0) * np.sqrt(np.mean(x**2, 0))
    likely = np.sort(np.argsort(-strength)[:candidates])
    left, right = (likely[side] for side in np.triu_indices(len(likely), 1))
    means, variances = _coefficients(model, x, left, right, scales)
    with np.errstate(divide="ignore"):
        positive = ndtr(means / np.sqrt(variances)).mean(0)

    names = [str(name) for name in model.coords["feature"]]
    table = pd.DataFrame(
        {"mean": means.mean(0), "sd": np.sqrt(variances.mean(0) + means.var(0))},
        index=pd.Index(
            [*names, *(f"{names[i]}:{names[j]}" for i, j in zip(left, right))], name="term"
        ),
    ).assign(p_positive=positive, active=np.abs(2 * positive - 1) > level)
    return table.iloc[np.argsort(-np.abs(table["mean"] / table["sd"]).to_numpy())]


def _coefficients(
    model: Model, x: np.ndarray, left: np.ndarray, right: np.ndarray, scales: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of each term's coefficient, for each draw of the scales."""
    y = variables_of(model, Observed)[0].value
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    columns = np.column_stack([y - y.mean(), x, x[:, left] * x[:, right]])

    def given(relevance: Node, main_scale: Node, pair_scale: Node, sigma: Node) -> list[Node]:
        factor = pg.linalg.cholesky(_covariance(x * relevance, main_scale, pair_scale, sigma, y))
        whitened = pg.linalg.solve_triangular(factor, columns, lower=True)
        response, terms = whitened[:, 0], whitened[:, 1:]
        pairs = pair_scale * relevance[left] * relevance[right]
        prior = pg.concatenate([main_scale * relevance, pairs]) ** 2
        return [prior * (response @ terms), prior * (1 - prior * pg.sum(terms**2, 0))]

    inputs = [pg.tensor(name, rows.shape[1:]) for name, rows in zip(_SCALES, scales)]
    means, variances = zip(*map(pg.function(inputs, given(*inputs)), *scales))
    return np.array(means), np.array(variances)


def _covariance(z: Node, main_scale: Node, pair_scale: Node, sigma: Node, y: np.ndarray) -> Node:
    """The covariance of y, with the intercept summed out under N(mean y, (2 sd y)²)."""
    noise = sigma**2 * pg.eye(z.shape[0])
    return interaction_kernel(z, main_scale, pair_scale) + 4 * y.var() + noise
