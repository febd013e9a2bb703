"""Counts by date, and the columns of any table, from files as people save them.

See docs/experiments/tables.md for what is accepted.
"""

from probgraph.experiments.tables.reader import read_counts, read_table
from probgraph.experiments.tables.rows import TableError

__all__ = ["TableError", "read_counts", "read_table"]
