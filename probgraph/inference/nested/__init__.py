"""Nested sampling: a model's evidence with its error, and the posterior on the way."""

from probgraph.inference.nested.comparison import compare_evidence
from probgraph.inference.nested.result import NestedResult
from probgraph.inference.nested.sampling import nested_sample

__all__ = ["NestedResult", "compare_evidence", "nested_sample"]
