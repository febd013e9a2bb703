"""A model's joint density: its coordinates, its marginalisation and its rewrites."""
