"""The keys under which a checkpoint stores NUTS, HMC, slice and vectorized chains.

Each row is `key="field"`. The keys are the file format, and are documented in
docs/inference/checkpoints.md: changing one takes a new version and a migration.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from probgraph.inference.checkpoint.schema import Many, Nullable, Record, Schema
from probgraph.inference.mcmc.adaptation.covariance import SliceWarmupState
from probgraph.inference.mcmc.backends.buffer import SavedDraws
from probgraph.inference.mcmc.backends.threads import (
    ChainSnapshot,
    SliceSnapshot,
)
from probgraph.inference.mcmc.backends.vectorized import (
    metrics_of,
    shared_metric,
)
from probgraph.inference.mcmc.kernels.metric import DrawsAndGradients, Metric
from probgraph.inference.mcmc.kernels.yeo_johnson import YeoJohnson
from probgraph.inference.mcmc.state import AdaptedState, Mode, Survey, WarmupState

METRIC = Record(Metric, scale="scale", directions="directions", stretch="stretch")
_YEO_JOHNSON = Nullable(Record(YeoJohnson, centre="centre", width="width", skew="skew"))
_DRAWS = Record(
    dict, positions="positions", whitened_gradients="whitened_gradients", statistics="table"
)
_WINDOW = Record(DrawsAndGradients, positions="positions", gradients="gradients")
_TUNED_CHAINS = Record(
    AdaptedState,
    positions="positions",
    log_densities="lp",
    gradients="gradients",
    metrics=("metrics", Many(METRIC)),
    pooled="pooled",
    step_sizes="step_sizes",
    sign_changes="reversals",
    trajectory_steps="max_steps",
    centring="centring",
    yeo_johnson=("transform", _YEO_JOHNSON),
)
_MODE = Record(
    Mode,
    chains=("chains", _TUNED_CHAINS),
    centre="centre",
    shape=("shape", METRIC),
    draws=("draws", _WINDOW),
    log_densities="lp",
    warmup_draws="warmup_draws",
)
_SURVEY = Record(
    Survey,
    modes=("modes", Many(_MODE)),
    candidates=("candidates", Many(Schema())),
    strays="strays",
    origin="origin",
    trials="trials",
    wasted_draws="wasted_draws",
    searches="searches",
    has_searched="has_searched",
    gradient_count="evaluations",
    spectral_gap="gap",
    is_complete="is_complete",
)


def threaded_chains(warmup: Schema, state: Schema, draws: Schema) -> Record:
    """The warm-up before a run of draws, and each chain's state and draws so far in that run."""
    chain = Record(SavedDraws, state=("snapshot", state), draws=("columns", draws))
    chains = "chains", Many(chain)
    return Record(dict, warmup=("warmup", warmup), chains=chains, seconds="seconds")


def _warmup(chains: Record) -> Record:
    """The warm-up of NUTS, HMC and ChEES. Only `chains` depends on the back end."""
    return Record(
        WarmupState,
        chains=("chains", chains),
        survey=("survey", _SURVEY),
        phase="phase",
        earlier_draws="earlier_draws",
        draws="draws",
        window_length="window_length",
        max_depth="max_depth",
        recentrings="recentrings",
        last_window=("recent", Nullable(_WINDOW)),
        energy_errors="recent_errors",
    )


class _Coordinates(NamedTuple):
    """What an `AdaptedState` holds beyond the snapshots of chains on threads."""

    centring: np.ndarray | None  # None is the model as it was written
    transform: YeoJohnson | None


class _VectorizedState(Record):
    """An `AdaptedState`, with one shared metric and a diagonal for each chain."""

    def encode(self, value: AdaptedState) -> dict[str, Any]:
        metric = shared_metric(value) if value.pooled.any() else None
        return super().encode(value._asdict() | {"scales": value.scales, "metric": metric})

    def decode(self, stored: Any) -> AdaptedState:
        fields = super().decode(stored)
        metrics = metrics_of(fields.pop("metric"), fields.pop("scales"), fields["pooled"])
        return AdaptedState(metrics=metrics, **fields)


HAMILTONIAN = threaded_chains(
    _warmup(Record(_Coordinates, centring="centring", yeo_johnson=("transform", _YEO_JOHNSON))),
    Record(
        ChainSnapshot,
        draw_count="count",
        position="position",
        whitened_gradient="whitened_gradient",
        log_density="lp",
        metric=("metric", METRIC),
        step_size="step_size",
        log_step_change="log_step",
        sign_changes="reversals",
        acceptance_error="last_miss",
        gradient_count="ticks",
        momentum_rng="normals",
        momenta_used="momenta",
    ),
    _DRAWS,
)

SLICE = threaded_chains(
    Record(SliceWarmupState, draws="draws", window_length="window_length"),
    Record(
        SliceSnapshot,
        draw_count="count",
        position="position",
        log_density="lp",
        metric=("metric", METRIC),
        evaluation_count="evaluations",
        move_count="moves",
    ),
    _DRAWS,
)

_VECTORIZED_CHAINS = _VectorizedState(
    dict,
    positions="positions",
    scales="scales",
    pooled="pooled",
    step_sizes="step_sizes",
    sign_changes="reversals",
    metric=("metric", Nullable(METRIC)),
    trajectory_steps="max_steps",
    centring="centring",
    yeo_johnson=("transform", _YEO_JOHNSON),
)
_VECTORIZED_DRAWS = Record(dict, counts="counts", positions="positions", statistics="table")
VECTORIZED = Record(
    dict,
    warmup=("warmup", _warmup(_VECTORIZED_CHAINS)),
    gradient_count="gradient_count",
    draws=("draws", Nullable(_VECTORIZED_DRAWS)),
    seconds="seconds",
)
