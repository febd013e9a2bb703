"""Numerical routines that the families share. None of them knows about distributions."""
