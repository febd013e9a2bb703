"""Families of time series, including those with hidden states."""
