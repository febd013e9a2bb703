"""Counts by date, from files as people save them.

See docs/experiments/tables.md for what is accepted.
"""

from probgraph.experiments.tables.reader import read_counts
from probgraph.experiments.tables.rows import TableError

__all__ = ["TableError", "read_counts"]
