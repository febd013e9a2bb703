"""Nested sampling: a model's evidence with its error, and the posterior on the way."""

from probgraph.inference.nested.checks import Disagreement
from probgraph.inference.nested.comparison import compare_evidence
from probgraph.inference.nested.expectations import Estimate
from probgraph.inference.nested.modes import PosteriorMode
from probgraph.inference.nested.outcome import ImportanceEstimate
from probgraph.inference.nested.result import NestedResult
from probgraph.inference.nested.sampling import nested_sample

__all__ = [
    "Disagreement",
    "Estimate",
    "ImportanceEstimate",
    "NestedResult",
    "PosteriorMode",
    "compare_evidence",
    "nested_sample",
]
