"""Distributions, constraints and bijectors, written as graphs."""
