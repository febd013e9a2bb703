"""Exact rewrites of a joint density that make use of the data and of its being a sum."""
