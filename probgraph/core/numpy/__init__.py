"""NumPy's functions that are composed of primitives, and the methods of a node."""
