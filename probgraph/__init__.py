"""Probabilistic modelling and scientific computing on a symbolic graph, compiled through JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from probgraph.imports import importing as _importing
from probgraph.imports import uncollected as _uncollected

with _uncollected():
    from probgraph import core, distributions
    from probgraph.core import *  # noqa: F403
    from probgraph.distributions.derived import NotDerivableError, logp
    from probgraph.distributions.streams import RandomStream
    from probgraph.inference.results.diagnostics import SamplingWarning
    from probgraph.inference.results.display import summary
    from probgraph.inference.sampling import sample
    from probgraph.ppl import Model, NotSummableError

if TYPE_CHECKING:
    from probgraph.core.runtime.archive import ArchiveError
    from probgraph.core.runtime.hosts import join_hosts
    from probgraph.core.runtime.processes import HostsError, is_leader, this_host_alone
    from probgraph.experiments.report import Verdict, write_report
    from probgraph.experiments.tables import TableError, read_counts, read_table
    from probgraph.inference.calibration import Calibration, calibrate
    from probgraph.inference.checkpoint import CheckpointError
    from probgraph.inference.nested import (
        Disagreement,
        Estimate,
        ImportanceEstimate,
        NestedResult,
        PosteriorMode,
        compare_evidence,
        nested_sample,
    )
    from probgraph.inference.numpyro import fit_variational, from_numpyro, to_numpyro
    from probgraph.inference.optimize import ModeError, find_map, laplace
    from probgraph.inference.postfit.log_densities import compute_log_likelihood, compute_log_prior
    from probgraph.inference.postfit.prediction import (
        marginal_effect,
        sample_predictive,
        sample_prior,
    )
    from probgraph.inference.postfit.refits import SamplingWrapper
    from probgraph.inference.smc import (
        FilterResult,
        Guide,
        MarkovProcess,
        particle_filter,
        particle_mcmc,
    )
    from probgraph.ppl.interventions import do

# Each of these is imported at its first use, so that a program waits only for what it runs.
_LAZY = {
    "core.runtime.hosts": ("join_hosts",),
    "core.runtime.processes": ("HostsError", "is_leader", "this_host_alone"),
    "core.runtime.archive": ("ArchiveError",),
    "inference.numpyro": ("fit_variational", "from_numpyro", "to_numpyro"),
    "experiments.report": ("Verdict", "write_report"),
    "experiments.tables": ("TableError", "read_counts", "read_table"),
    "inference.checkpoint": ("CheckpointError",),
    "inference.calibration": ("Calibration", "calibrate"),
    "inference.postfit.log_densities": ("compute_log_likelihood", "compute_log_prior"),
    "inference.optimize": ("ModeError", "find_map", "laplace"),
    "inference.nested": (
        "Disagreement",
        "Estimate",
        "ImportanceEstimate",
        "NestedResult",
        "PosteriorMode",
        "compare_evidence",
        "nested_sample",
    ),
    "inference.smc": (
        "FilterResult",
        "Guide",
        "MarkovProcess",
        "particle_filter",
        "particle_mcmc",
    ),
    "inference.postfit.prediction": ("marginal_effect", "sample_predictive", "sample_prior"),
    "inference.postfit.refits": ("SamplingWrapper",),
    "ppl.interventions": ("do",),
}

__all__ = [
    "ArchiveError",
    "Calibration",
    "CheckpointError",
    "Disagreement",
    "Estimate",
    "FilterResult",
    "Guide",
    "HostsError",
    "ImportanceEstimate",
    "MarkovProcess",
    "ModeError",
    "Model",
    "NestedResult",
    "NotDerivableError",
    "NotSummableError",
    "PosteriorMode",
    "RandomStream",
    "SamplingWarning",
    "SamplingWrapper",
    "TableError",
    "Verdict",
    "calibrate",
    "compare_evidence",
    "compute_log_likelihood",
    "compute_log_prior",
    "distributions",
    "do",
    "find_map",
    "fit_variational",
    "from_numpyro",
    "is_leader",
    "join_hosts",
    "laplace",
    "logp",
    "marginal_effect",
    "nested_sample",
    "particle_filter",
    "particle_mcmc",
    "read_counts",
    "read_table",
    "sample",
    "sample_predictive",
    "sample_prior",
    "summary",
    "this_host_alone",
    "to_numpyro",
    "write_report",
]
__all__ += core.__all__


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            with _importing:
                return getattr(importlib.import_module(f"probgraph.{module}"), name)
    raise AttributeError(f"module 'probgraph' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
