"""The one loop node, its derivative, and the ways to write it."""
