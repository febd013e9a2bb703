"""Loops and branches: their ops, their derivatives, and the functions that build them."""
