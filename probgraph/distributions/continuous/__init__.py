"""Univariate continuous families."""
