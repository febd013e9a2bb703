"""Counts by date, from files as people save them.

See docs/experiments/tables.md for what is accepted.
"""

from probgraph.experiments.tables.errors import TableError
from probgraph.experiments.tables.reader import read_counts

__all__ = ["TableError", "read_counts"]
