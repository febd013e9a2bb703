"""Posteriors with several modes: finding them, and jumping between them."""
