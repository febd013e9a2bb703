"""One self-contained page about a fit, and the verdict on it. Nothing here imports Hydra."""

from probgraph.experiments.report.outlook import describe_outlook
from probgraph.experiments.report.verdict import Verdict, judge_skill
from probgraph.experiments.report.writing import write_report

__all__ = ["Verdict", "describe_outlook", "judge_skill", "write_report"]
