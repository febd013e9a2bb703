"""Forecasts, nowcasts and reproduction numbers from routine surveillance counts."""
