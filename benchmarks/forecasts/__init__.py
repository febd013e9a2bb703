"""Forecasts and nowcasts of real surveillance counts, beside the published ones."""
