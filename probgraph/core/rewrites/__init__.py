"""Rules that make a graph safer or cheaper, and the driver that applies them."""
