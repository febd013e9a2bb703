"""New points above a likelihood threshold, from ellipsoids or by slice moves."""
