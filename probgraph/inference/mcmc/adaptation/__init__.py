"""Warm-up: the rules that tune the metric, the step size and the coordinates."""
