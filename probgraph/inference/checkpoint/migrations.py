"""Bringing the contents of an older checkpoint up to the present version of the format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

# An old key maps to its new one, or to that and the renames within its value.
Renames = Mapping[str, "str | tuple[str, Renames]"]

# The rewrites of a model's density in every release that wrote version 1.
_RULES_OF_VERSION_1 = (
    "choose_centring",
    "group_rows",
    "precompute_data",
    "scale_forward_recursion",
    "separate_known_scale",
    "share_exponentials",
    "skip_root",
    "split_sums",
    "sufficient_statistics",
)

_WARMUP: Renames = {"length": "window_length", "depth": "max_depth", "warp": "yeo_johnson"}
_CHAIN: Renames = {"count": "draw_count", "lp": "log_density"}
_DRAWS: Renames = {"forces": "whitened_gradients", "table": "statistics"}


def _chains(warmup: Renames, state: Renames, draws: Renames) -> Renames:
    chain: Renames = {"mark": ("state", {**_CHAIN, **state}), "columns": ("draws", draws)}
    return {"tuning": ("warmup", warmup), "chains": ("chains", chain)}


_HAMILTONIAN = _chains(
    {**_WARMUP, "recent": ("last_window", _DRAWS)},
    {
        "force": "whitened_gradient",
        "log_step": "log_step_change",
        "reversals": "sign_changes",
        "last_miss": "acceptance_error",
        "ticks": "gradient_count",
        "normals": "momentum_rng",
        "momenta": "momenta_used",
    },
    _DRAWS,
)
_SLICE = _chains(_WARMUP, {"evaluations": "evaluation_count", "moves": "move_count"}, _DRAWS)
_PARTICLE_MCMC = _chains(
    {"spread": "log_likelihood_sd", "proposal": ("proposal", {"share": "independent_share"})},
    {"state": "chain"},
    {"logs": "log_densities", "outcomes": "statistics"},
)
_VECTORIZED: Renames = {
    "tuning": (
        "warmup",
        {
            **_WARMUP,
            "stance": ("chains", {"reversals": "sign_changes", "length": "trajectory_steps"}),
            "recent": ("last_window", {"x": "positions", "g": "gradients"}),
            "errors": "energy_errors",
        },
    ),
    "taken": ("draws", _DRAWS),
}

_NESTED_RUN: Renames = {
    "refill": "live_points",
    "guides": "shape_points",
    "region": ("region", {"seam": "periodic_offset", "kept": "volume_fraction"}),
    "gait": "slice_proposal",
    "contour": "threshold",
    "is_level": "is_plateau",
}
_NESTED_SNAPSHOT: Renames = {
    "progress": (
        "progress",
        {
            "runs": ("runs", _NESTED_RUN),
            "peak": "maximum",
            "stretch": ("batch", {"contour": "threshold", "last_contour": "last_threshold"}),
            "importance": ("importance", {"lost": "missed_mass"}),
            "concerns": "diagnostics",
        },
    ),
    "tally": "counts",
}
_NESTED: Renames = {
    "latest": ("latest", _NESTED_SNAPSHOT),
    "ending": ("ending", _NESTED_SNAPSHOT),
    "answers": "likelihood_cache",
}

_NO_SURVEY: dict[str, Any] = {
    "modes": [],
    "candidates": [],
    **dict.fromkeys(["strays", "trials", "wasted_draws", "searches", "gradient_count"], 0),
    "origin": None,
    "has_searched": False,
    "spectral_gap": 1.0,
    "is_complete": True,
}

_STATES = {
    "nuts": _HAMILTONIAN,
    "hmc": _HAMILTONIAN,
    "slice": _SLICE,
    "vectorized nuts": _VECTORIZED,
    "vectorized hmc": _VECTORIZED,
    "vectorized chees": _VECTORIZED,
    "particle_mcmc": _PARTICLE_MCMC,
    "nested": _NESTED,
}


def migrate(contents: dict[str, Any], version: int) -> dict[str, Any]:
    """The `contents` of a file of this `version`, arrays included, in the present version."""
    for step in (_from_version_1, _from_version_2, _from_version_3)[version - 1 :]:
        contents = step(contents)
    return contents


def _from_version_3(contents: dict[str, Any]) -> dict[str, Any]:
    """Version 3 halved no steps, so its statistics lack the column that counts those."""
    state, sampler = contents["state"], contents["settings"]["sampler"]
    if state is not None and sampler not in ("particle_mcmc", "nested"):
        for draws in filter(None, (chain["draws"] for chain in state.get("chains", [state]))):
            table = draws["statistics"]
            draws["statistics"] = np.insert(table, table.shape[-1], 0, axis=-1)
    return contents


def _from_version_2(contents: dict[str, Any]) -> dict[str, Any]:
    """Version 2 looked for no other modes, and counted the chains that it moved."""
    state, renames = contents["state"], _STATES[contents["settings"]["sampler"]]
    contents["settings"]["mode_starts"] = None
    if state is not None and renames in (_HAMILTONIAN, _VECTORIZED):
        del state["warmup"]["relocated"]
        state["warmup"].update(survey=dict(_NO_SURVEY), earlier_draws=0)
    if state is not None and renames is _HAMILTONIAN and state["warmup"]["phase"] == "finish":
        for chain in state["chains"]:  # the last window kept no gradients, which only refine a fit
            chain["draws"]["whitened_gradients"] = np.zeros_like(chain["draws"]["positions"])
    if state is not None and renames is _NESTED:
        for snapshot in filter(None, (state["latest"], state["ending"])):
            snapshot["progress"]["modes"] = []
    return contents


def _from_version_1(contents: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had other keys, and recorded neither rules nor coordinates."""
    renames = _STATES[contents["settings"]["sampler"]]
    renamed = _rename(contents, {"witnesses": "probes", "state": ("state", renames)})
    if renamed["state"] is not None and renames in (_HAMILTONIAN, _VECTORIZED):
        _regroup_warmup(renamed["state"], is_vectorized=renames is _VECTORIZED)
    if renamed["state"] is not None and renames is _NESTED:
        for snapshot in filter(None, (renamed["state"]["latest"], renamed["state"]["ending"])):
            if snapshot["progress"]["stage"] == "sharpen":
                snapshot["progress"]["stage"] = "importance"
    return {**renamed, "rules": list(_RULES_OF_VERSION_1), "coordinates": None}


def _regroup_warmup(state: dict[str, Any], is_vectorized: bool) -> None:
    """Version 1 had a warm-up record of its own for each back end."""
    warmup = state["warmup"]
    chains = warmup.setdefault("chains", {})
    chains.update({key: warmup.pop(key) for key in ("centring", "yeo_johnson")})
    if is_vectorized:
        state["gradient_count"] = warmup.pop("gradient_count")
        if not chains["pooled"].any():
            chains["metric"] = None
        return
    windows, warmup["last_window"], warmup["energy_errors"] = warmup["last_window"], None, None
    if windows:
        keys = "positions", "gradients"
        warmup["last_window"] = {key: np.array([x[key] for x in windows]) for key in keys}
        # The sixth statistic is the largest energy error. The first five draws do not count.
        warmup["energy_errors"] = np.concatenate([x["statistics"][5:, 5] for x in windows])


def _rename(tree: Any, renames: Renames) -> Any:
    """Rename the keys of a record, or of each record in a list. Other keys stay as they are."""
    if tree is None or not renames:
        return tree
    if isinstance(tree, list):
        return [_rename(x, renames) for x in tree]
    renamed = {}
    for old, value in tree.items():
        entry = renames.get(old, old)
        new, within = (entry, {}) if isinstance(entry, str) else entry
        renamed[new] = _rename(value, within)
    return renamed
