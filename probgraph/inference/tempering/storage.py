"""The keys under which a checkpoint stores a tempering run.

They are the file format, and are documented in docs/inference/checkpoints.md.
"""

from __future__ import annotations

from probgraph.inference.checkpoint.schema import Many, Record
from probgraph.inference.mcmc.storage import METRIC, threaded_chains
from probgraph.inference.tempering.chain import Snapshot, Warmup
from probgraph.inference.tempering.kernel import Ladder, Rungs
from probgraph.inference.tempering.peaks import Peak

_PEAK = Record(Peak, centre="centre", shape=("shape", METRIC), log_mass="log_mass")
_LADDER = Record(
    Ladder,
    inverse_temperatures="betas",
    metrics=("metrics", Many(METRIC)),
    centrings="centrings",
    peaks=("peaks", Many(_PEAK)),
)
_RUNGS = Record(
    Rungs,
    positions="positions",
    log_likelihoods="log_likelihoods",
    last_ends="labels",
    log_step_sizes="log_steps",
    sign_changes="reversals",
    acceptance_errors="last_misses",
)

TEMPERING = threaded_chains(
    Record(
        Warmup,
        ladder=("ladder", _LADDER),
        rounds="rounds",
        draws="draws",
        gradient_count="gradients",
        settled="is_settled",
        done="is_done",
    ),
    Record(Snapshot, draw_count="count", rungs=("rungs", _RUNGS)),
    Record(
        dict,
        positions="positions",
        statistics="table",
        log_likelihoods="log_likelihoods",
        counts="counts",
        moves="moves",
    ),
)
