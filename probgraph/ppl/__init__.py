"""Models and their joint densities."""
