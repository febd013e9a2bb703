"""Nested sampling: a model's evidence with its error, and the posterior on the way."""

from probgraph.inference.nested.diagnostics import Disagreement
from probgraph.inference.nested.evidence import Estimate
from probgraph.inference.nested.from_model import nested_sample
from probgraph.inference.nested.importance.estimate import ImportanceEstimate
from probgraph.inference.nested.result.comparison import compare_evidence
from probgraph.inference.nested.result.modes import PosteriorMode
from probgraph.inference.nested.result.nested_result import NestedResult

__all__ = [
    "Disagreement",
    "Estimate",
    "ImportanceEstimate",
    "NestedResult",
    "PosteriorMode",
    "compare_evidence",
    "nested_sample",
]
