"""Distributions that are made from other distributions."""
