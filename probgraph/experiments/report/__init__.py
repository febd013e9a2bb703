"""One self-contained page about a fit, and the verdict on it. Nothing here imports Hydra."""

from probgraph.experiments.report.verdict import Verdict
from probgraph.experiments.report.writing import write_report

__all__ = ["Verdict", "write_report"]
