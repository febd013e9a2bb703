"""Univariate discrete families."""
