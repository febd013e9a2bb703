"""What is computed from a fit: predictions, pointwise log densities and refits."""
