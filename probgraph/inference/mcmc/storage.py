"""The keys under which a checkpoint stores NUTS, HMC, slice and vectorized chains.

Each row is `key="field"`. The keys are the file format, and are documented in
docs/inference/checkpoints.md: changing one takes a new version and a migration.
"""

from __future__ import annotations

from probgraph.inference.checkpoint.schema import Many, Nullable, Record, Schema
from probgraph.inference.mcmc.adaptation import vectorized
from probgraph.inference.mcmc.adaptation.covariance import SliceTuning
from probgraph.inference.mcmc.adaptation.fisher import Pairs
from probgraph.inference.mcmc.adaptation.tuning import Tuning, Window
from probgraph.inference.mcmc.backends.batch import Stance
from probgraph.inference.mcmc.backends.buffer import Filled
from probgraph.inference.mcmc.backends.threads import Mark
from probgraph.inference.mcmc.kernels.metric import Metric
from probgraph.inference.mcmc.kernels.slice import SliceMark
from probgraph.inference.mcmc.kernels.yeo_johnson import Warp

_METRIC = Record(Metric, scale="scale", directions="directions", stretch="stretch")
_YEO_JOHNSON = Nullable(Record(Warp, centre="centre", width="width", skew="skew"))
_DRAWS = Record(dict, positions="positions", whitened_gradients="forces", statistics="table")


def threaded_chains(warmup: Schema, state: Schema, draws: Schema) -> Record:
    """The warm-up before a run of draws, and each chain's state and draws so far in that run."""
    chain = Record(Filled, state=("mark", state), draws=("columns", draws))
    chains = "chains", Many(chain)
    return Record(dict, warmup=("warmup", warmup), chains=chains, seconds="seconds")


HAMILTONIAN = threaded_chains(
    Record(
        Tuning,
        phase="phase",
        draws="draws",
        window_length="length",
        max_depth="depth",
        recentrings="recentrings",
        relocated=("relocated", Many(Schema())),
        last_window=(
            "recent",
            Many(Record(Window, positions="positions", gradients="gradients", statistics="table")),
        ),
        centring="centring",
        yeo_johnson=("warp", _YEO_JOHNSON),
    ),
    Record(
        Mark,
        draw_count="count",
        position="position",
        whitened_gradient="force",
        log_density="lp",
        metric=("metric", _METRIC),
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
    Record(SliceTuning, draws="draws", window_length="length"),
    Record(
        SliceMark,
        draw_count="count",
        position="position",
        log_density="lp",
        metric=("metric", _METRIC),
        evaluation_count="evaluations",
        move_count="moves",
    ),
    _DRAWS,
)

_VECTORIZED_CHAINS = Record(
    Stance,
    positions="positions",
    scales="scales",
    pooled="pooled",
    step_sizes="step_sizes",
    sign_changes="reversals",
    metric=("metric", _METRIC),
    trajectory_steps="length",
)
_VECTORIZED_WARMUP = Record(
    vectorized.Tuning,
    phase="phase",
    draws="draws",
    window_length="length",
    max_depth="depth",
    recentrings="recentrings",
    chains=("stance", _VECTORIZED_CHAINS),
    centring="centring",
    relocated="relocated",
    yeo_johnson=("warp", _YEO_JOHNSON),
    gradient_count="gradient_count",
    last_window=("recent", Nullable(Record(Pairs, positions="x", gradients="g"))),
    energy_errors="errors",
)
_VECTORIZED_DRAWS = Record(dict, counts="counts", positions="positions", statistics="table")
VECTORIZED = Record(
    dict,
    warmup=("warmup", _VECTORIZED_WARMUP),
    draws=("draws", Nullable(_VECTORIZED_DRAWS)),
    seconds="seconds",
)
