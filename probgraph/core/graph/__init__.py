"""Nodes and their types, the leaves of a graph, and ways to walk and print it."""
